// Sums, and the positions of extremes.
#include "kernels/cuda/reduce.cuh"
#include "kernels/reduce.h"

namespace {

template <typename A>
struct ScaledSum : Summing<A> {
    A *out;
    int64_t inner;
    double scale;
    bool accumulate;

    __device__ void store(A sum, int64_t outer, int64_t column) const {
        if constexpr (std::is_floating_point_v<A>) sum = A(sum * scale);
        A &result = out[outer * inner + column];
        result = accumulate ? result + sum : sum;
    }
};

void sum(const spk_reduction *reduction, double scale, bool accumulate, spi_memory out_memory) {
    void *out = spi_address(out_memory);
    with_number_type(reduction->dtype, [&](auto element) {
        using T = decltype(element);
        constexpr int N = sizeof(T) == 8 ? 1 : 16 / sizeof(T);
        const T *x = static_cast<const T *>(spi_address(reduction->x));
        ScaledSum<Acc<T>> reducer = {{}, static_cast<Acc<T> *>(out), reduction->inner, scale, accumulate};
        if (reduction->inner % N == 0 && is_aligned(x, 16)) {
            reduce<N>(reducer, x, reduction->outer, reduction->length, reduction->inner);
        } else {
            reduce(reducer, x, reduction->outer, reduction->length, reduction->inner);
        }
    });
}

template <typename A>
struct Extreme {
    struct State {
        A value;
        int64_t position;  // -1 before the first element
    };
    int64_t *out;
    int64_t inner;
    bool smallest;

    __device__ State identity() const { return {0, -1}; }
    __device__ State lift(State state, int64_t) const { return state; }
    template <typename T>
    __device__ State lift(T x, int64_t position) const {
        return {A(x), position};
    }
    __device__ bool beats(A a, A b) const { return b == b && (a != a || (smallest ? a < b : a > b)); }
    __device__ State combine(State a, State b) const {
        if (a.position < 0 || b.position < 0) return a.position < 0 ? b : a;
        return beats(b.value, a.value) || (!beats(a.value, b.value) && b.position < a.position) ? b : a;
    }
    __device__ void store(State state, int64_t outer, int64_t column) const {
        out[outer * inner + column] = state.position;
    }
};

void arg_extreme(const spk_reduction *reduction, bool smallest, spi_memory out_memory) {
    int64_t *out = static_cast<int64_t *>(spi_address(out_memory));
    with_number_type(reduction->dtype, [&](auto element) {
        using T = decltype(element);
        reduce(Extreme<Acc<T>>{out, reduction->inner, smallest}, static_cast<const T *>(spi_address(reduction->x)),
               reduction->outer, reduction->length, reduction->inner);
    });
}

}  // namespace

const spk_reduce_kernels spk_reduce_cuda = {sum, arg_extreme};
