// Dropout of the weights in the tensor-core kernels. spk_weight_dropout has the rule.
//
// Their loops only zero weights. The factor f for the kept ones goes into the output as it is written, and into the
// backward pass through each query's terms: L - log2(f) gives f P, and dS = f P * (kept dP - delta / f).
#pragma once
#include "kernels/cuda/dense/fragments.cuh"

namespace dense {

// The mask of a warp's 16 rows, `Columns` at a time. The rows are keys if `ByKey`, and else queries. Without `Drops`
// all of it compiles to nothing.
template <bool Drops, bool ByKey, int Columns>
class DropoutMask {
   public:
    // `first` is a multiple of 16, within the padded words.
    __device__ __forceinline__ void set_rows(const Problem &p, int batch, int head, int first) {
        if constexpr (Drops) {
            const uint32_t *words = ByKey ? p.dropout.of_keys : p.query_words(batch, head);
            words += unsigned(first + Dropout::place(lane_row(0)));
            rows[0] = __ldg(words), rows[1] = __ldg(words + Dropout::place(8));
        }
    }

    // `first` is a multiple of Columns. Call it early. The loads are plain, since ptxas would move an __ldg down to its
    // use.
    __device__ __forceinline__ void set_columns(const Problem &p, int batch, int head, int first) {
        if constexpr (Drops) {
            static_assert(Columns % 32 == 0 && Dropout::kPad % Columns == 0);
            const uint32_t *words = ByKey ? p.query_words(batch, head) : p.dropout.of_keys;
            const uint4 *own = reinterpret_cast<const uint4 *>(words + unsigned(first + threadIdx.x % 4 * 4));
#pragma unroll
            for (int i = 0; i < Columns / 16; i++) columns[i] = own[4 * i];
        }
    }

    // x if element [n][e] is kept, and else 0.
    __device__ __forceinline__ float kept(const Problem &p, float x, int n, int e) const {
        if constexpr (Drops) {
            const uint4 &four = columns[n / 2];
            uint32_t column = n % 2 ? (e % 2 ? four.w : four.z) : (e % 2 ? four.y : four.x);
            if (!spk_keeps_weight(rows[e / 2], column, p.dropout.threshold)) x = 0;
        }
        return x;
    }

    __device__ __forceinline__ void apply(const Problem &p, Sums<Columns> &x) const {
        if constexpr (Drops) for_elements(x, [&](int n, int e) { x[n][e] = kept(p, x[n][e], n, e); });
    }

   private:
    uint32_t rows[2];
    uint4 columns[Columns / 16];
};

// All of that at once, for kernels that have other warps to run while the words arrive.
template <bool Drops, bool ByKey, int N>
__device__ __forceinline__ void drop(float (&x)[N][4], const Problem &p, int batch, int head, int first_row,
                                     int first_column) {
    DropoutMask<Drops, ByKey, 8 * N> mask;
    mask.set_rows(p, batch, head, first_row);
    mask.set_columns(p, batch, head, first_column);
    mask.apply(p, x);
}

// Calls body(Drops) with a constant.
template <typename Body>
auto with_dropout(const Problem &p, Body body) {
    return p.drops() ? body(std::true_type()) : body(std::false_type());
}

}  // namespace dense
