// A dense attention problem as the GPU kernels see it, and the families of kernels that solve it.
//
// Scores are in base 2, where the hardware has its exponential: S = log2(e) (scale Q K^T + mask), and P = 2^(S - L) for
// each row's log-sum-exp L, the "log-sum". All families save L alike, so any backward pass can follow any forward pass:
//     dV = P^T dO,   dP = dO V^T,   dS = P * (dP - delta),   dQ = scale dS K,   dK = scale dS^T Q,   dmask = dS
// where delta = rowsum(dO * O). Using O for the row sum spares a second pass over the keys. Dropout applies to
// the P in O and in dV, and to dP.
#pragma once
#include <float.h>

#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/warp.cuh"
#include "kernels/dense.h"

namespace dense {

constexpr double kLog2E = 1.4426950408889634;

// [B, H, rows, columns] with any strides. Only a mask has a column stride other than 1.
struct Strided {
    void *data;
    int64_t batch_stride, head_stride, row_stride, column_stride;

    template <typename T>
    __device__ T *at(int64_t batch, int64_t head, int64_t row = 0, int64_t column = 0) const {
        return static_cast<T *>(data) + batch * batch_stride + head * head_stride + row * row_stride +
               column * column_stride;
    }
};

enum class Mask { kNone, kKeep, kAdd };

// An spk_weight_dropout with its words laid out for the tiles: the keys', and each head's queries', padded to whole
// tiles.
struct Dropout {
    static constexpr int kPad = 128;
    const uint32_t *of_keys, *of_queries;  // null without dropout
    int64_t head_stride;
    double factor;
    int32_t threshold;

    // Where word i lies. Of each 16 columns a lane has 2j, 2j + 1, 2j + 8 and 2j + 9, which it then loads at once.
    template <typename Int>
    __device__ static Int place(Int i) {
        return (i & ~Int(14)) | (i & 6) << 1 | (i & 8) >> 2;
    }
};

struct Problem {
    sp_dtype dtype;
    int64_t batches, heads, kv_heads, group, queries, keys;  // group = heads / kv_heads
    int key_width, value_width;
    int64_t reach;  // query i sees keys 0 .. i + reach, which is all of them unless attention is causal
    double scale;
    Mask mask_kind;
    Strided q, k, v, out, mask;
    Strided dq, dk, dv, dout, dmask;  // dmask.data may be null
    Strided mask_bits;                // see pack_mask
    // [B, H, Nq] each. L is +inf for a row with no key, which makes its P zero. Under an additive mask L is kept in two
    // parts, shift + log_sum, because a row that is all -1e9 would round the smaller one away.
    void *log_sums, *shifts;
    int parts = 1;            // of the keys, each with a blockIdx.y and results of its own; see split.cu
    const void *dlse;         // null, or like them: the gradient of the natural log-sum-exp, which is taken from delta
    const spk_range *ranges;  // or null
    int64_t range_stride;     // from one query to the next: 1, or 0 if all of a batch have the same
    Dropout dropout;

    __host__ __device__ bool drops() const { return dropout.of_keys; }
    __device__ const uint32_t *query_words(int64_t batch, int64_t head) const {
        return dropout.of_queries + (batch * heads + head) * dropout.head_stride;
    }
    __device__ const spk_range *range_of(int64_t batch, int64_t query) const {
        return ranges + (range_stride ? batch * queries + query : batch);
    }
    __host__ __device__ int64_t row_index(int64_t batch, int64_t head, int64_t query) const {
        return (batch * heads + head) * queries + query;
    }
    // The queries before `query_end` see this many keys.
    __device__ int64_t keys_seen(int64_t query_end) const { return max(min(query_end + reach, keys), int64_t(0)); }
    __device__ int64_t first_query_seeing(int64_t key) const { return max(key - reach, int64_t(0)); }
};

// This block's part of the keys before `key_end`, in whole steps, and the batch that takes its results.
template <typename Int>
struct KeyPart {
    Int first = 0, end, batch;

    __device__ KeyPart(const Problem &p, Int batch, Int key_end, int step) : end(key_end), batch(batch) {
        if (p.parts == 1) return;
        int64_t steps = ceil_div(key_end, step);
        first = Int(steps * blockIdx.y / p.parts * step);
        end = Int(min(steps * (blockIdx.y + 1) / p.parts * step, int64_t(key_end)));
        this->batch = batch * p.parts + blockIdx.y;
    }
};

// An additive mask's value in base 2. The lowest finite number is a common stand-in for -inf, and has to stay finite.
template <typename A>
__device__ __forceinline__ A mask_in_base_2(A value) {
    constexpr A kLargest = A((sizeof(A) == 8 ? DBL_MAX : FLT_MAX) / 2);
    return value == -INFINITY || !(value < -kLargest) ? value * A(kLog2E) : -kLargest * A(kLog2E);
}

// Saves L for a row whose weights, taken relative to its `highest` score, add up to `sum`.
template <typename A>
__device__ __forceinline__ void save_log_sum(const Problem &p, int64_t row, A highest, A sum) {
    A shift = sum == 0 ? 0 : highest, log_sum = sum == 0 ? A(INFINITY) : log2(sum);
    if (p.mask_kind == Mask::kAdd) static_cast<A *>(p.shifts)[row] = shift;
    static_cast<A *>(p.log_sums)[row] = p.mask_kind == Mask::kAdd ? log_sum : shift + log_sum;
}

// dense.cu: for the tensor-core kernels, packs a bool mask into `mask_bits`, 32 columns to a word. The rows are keys if
// `by_key`, and else queries. What was broadcast stays so. Does nothing for other masks.
bool pack_mask(Problem &p, bool by_key);

// split.cu: how many parts fill the GPU, if a kernel has so many blocks without them.
int parts_for(int64_t blocks, int blocks_per_sm, int64_t keys, int least_keys);
// Points `out`, `log_sums` and `shifts` at scratch memory for B * parts batches.
bool split_results(Problem &p, int parts);
void merge_results(const Problem &split, const Problem &whole);

// general.cu: any dtype and width, on the ordinary arithmetic units.
void general_forward(const Problem &p);
void general_backward(const Problem &p);
// Adds to dmask without atomics. The backward passes add to it with them, which is faster.
void ordered_mask_gradient(const Problem &p);

// mma.cu: bf16 on the tensor cores of sm_80 and later.
bool mma_accepts(const Problem &p);
void mma_forward(Problem p);
void mma_backward(Problem p);

// long_*.cu: part of what mma accepts, in larger tiles. The backward pass is not deterministic.
bool long_accepts(const Problem &p);
void long_forward(Problem p);
bool long_accepts_backward(const Problem &p);
void long_backward(Problem p);

// hopper_*.cu: part of what mma accepts, with wgmma.
bool hopper_accepts(const Problem &p);
void hopper_forward(Problem p);
bool hopper_accepts_backward(const Problem &p);
void hopper_backward(Problem p, bool deterministic);

}  // namespace dense
