// Sums that many queries add to: the gradients of keys, values and selector keys.
//
// Float atomics are the fast way, but their order, and so their rounding, changes from run to run. With the
// deterministic switch on, a kernel runs twice: first to measure its largest term, and then to add its terms as 64-bit
// integers in units that just avoid overflow. Integer sums are the same in any order.
#pragma once
#include <initializer_list>

#include "kernels/cuda/device/ptx.cuh"
#include "kernels/cuda/sparse/sparse.cuh"

enum class Pass { kFloat, kMeasure, kInteger };

template <typename A>
struct KeySums {
    static constexpr int kExponentBias = 2048, kLargestShift = sizeof(A) == 4 ? 126 : 1022;

    A *floats;
    int64_t count;
    int term_bits;  // of a term as an integer, which leaves room to add up `most_terms` of them
    unsigned long long *integers = nullptr;
    int *exponent = nullptr;  // every finite term is below 2^(*exponent - kExponentBias)
    Pass pass = Pass::kFloat;

    KeySums(A *floats, int64_t count, int64_t most_terms)
        : floats(floats), count(count), term_bits(62 - (64 - __builtin_clzll(most_terms))) {}

    __device__ A integers_per_one() const {
        return ldexp(A(1), min(term_bits - (*exponent - kExponentBias), int(kLargestShift)));
    }
    // Integers have no vector atomics. Transposing each 8 x 4 of them keeps eight lanes that add four each side by
    // side.
    __device__ unsigned long long *integer(int64_t at) const {
        return integers + (at & ~31) + (int(at) & 3) * 8 + (int(at) >> 2 & 7);
    }
};

// One thread's access to the sums. Whole warps must call report_largest.
template <typename A>
class KeyAdder {
   public:
    __device__ explicit KeyAdder(const KeySums<A> &sums)
        : sums(sums), factor(sums.pass == Pass::kInteger ? sums.integers_per_one() : 0) {}

    // Adds N terms side by side, where `at` is a multiple of N.
    template <int N>
    __device__ __forceinline__ void add(int64_t at, const A (&terms)[N]) {
        if (sums.pass == Pass::kFloat) return add_in<Pass::kFloat>(at, terms);
        sums.pass == Pass::kMeasure ? add_in<Pass::kMeasure>(at, terms) : add_in<Pass::kInteger>(at, terms);
    }

    // The same for a kernel that is compiled for one pass.
    template <Pass P, int N>
    __device__ __forceinline__ void add_in(int64_t at, const A (&terms)[N]) {
        if constexpr (P == Pass::kFloat && std::is_same_v<A, float> && N == 4) {
            red_add_f32x4(sums.floats + at, terms[0], terms[1], terms[2], terms[3]);
        } else {
#pragma unroll
            for (int i = 0; i < N; i++) {
                bool finite = fabs(terms[i]) < A(INFINITY);  // the others stay floats, whose sum no order changes
                if (P == Pass::kMeasure)
                    largest = max(largest, finite ? fabs(terms[i]) : A(0));
                else if (P == Pass::kInteger && finite)
                    atomicAdd(sums.integer(at) + 8 * i, static_cast<unsigned long long>(llrint(terms[i] * factor)));
                else
                    atomicAdd(sums.floats + at + i, terms[i]);
            }
        }
    }

    __device__ void report_largest() {
        if (sums.pass != Pass::kMeasure) return;
        A of_warp = warp_max(largest);
        if (threadIdx.x % 32 == 0 && of_warp > 0) atomicMax(sums.exponent, ilogb(of_warp) + 1 + sums.kExponentBias);
    }

   private:
    const KeySums<A> &sums;
    A factor, largest = 0;
};

template <typename A>
__global__ void fold_integers(KeySums<A> sums) {
    A unit = 1 / sums.integers_per_one();
    for (int64_t at = grid_thread(); at < sums.count; at += grid_threads()) {
        sums.floats[at] += A(static_cast<long long>(*sums.integer(at))) * unit;
        *sums.integer(at) = 0;
    }
}

// Calls `body`, which launches a kernel that adds to `all`, once or twice. Afterwards their floats hold the totals, and
// more can be added in the same way.
template <typename A, typename Body>
bool sum_by_key(std::initializer_list<KeySums<A> *> all, Body body) {
    if (!spi_current_settings()->deterministic) return body();
    for (KeySums<A> *sums : all) {
        if (sums->integers) continue;
        int64_t padded = round_up(sums->count, 32);
        sums->integers = static_cast<unsigned long long *>(zeroed_scratch((padded + 1) * sizeof *sums->integers));
        if (!sums->integers) return false;
        sums->exponent = reinterpret_cast<int *>(sums->integers + padded);
    }
    for (Pass pass : {Pass::kMeasure, Pass::kInteger}) {
        for (KeySums<A> *sums : all) sums->pass = pass;
        if (!body()) return false;
    }
    for (KeySums<A> *sums : all)
        if (!launch(fold_integers<A>, grid_for(sums->count, 256), 256, 0, *sums)) return false;
    return true;
}

// dK and dV while they are summed: [B, Hkv, rows, pitch], where the pitch is the width rounded up to 32, so that rows
// start on cache lines. Each key has a row, and any spare rows follow.
template <typename T>
struct KeyGradients {
    int64_t rows;
    int key_pitch, value_pitch;
    KeySums<Acc<T>> k, v;

    // `parts` is the number of tasks that share a query and a key/value head.
    KeyGradients(const Sparse<T> &p, int64_t parts, int spare_rows = 0)
        : rows(p.keys + spare_rows),
          key_pitch(int(round_up(p.key_width, 32))),
          value_pitch(int(round_up(p.value_width, 32))),
          k(nullptr, p.batches * p.kv_heads * rows * key_pitch, p.queries * parts * (p.ordered ? 1 : p.slots)),
          v(k) {
        v.count = k.count / key_pitch * value_pitch;
        k.floats = static_cast<Acc<T> *>(zeroed_scratch((k.count + v.count) * sizeof(Acc<T>)));
        if (k.floats) v.floats = k.floats + k.count;
    }

    // As sum_by_key.
    template <typename Body>
    bool sum(Body body) {
        return k.floats && sum_by_key<Acc<T>>({&k, &v}, body);
    }
    __device__ int64_t first_row(const Sparse<T> &p, const QueryTask &task) const {
        return (task.batch * p.kv_heads + task.kv_head) * rows;
    }
};
