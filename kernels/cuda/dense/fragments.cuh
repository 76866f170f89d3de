// What the tensor-core kernels of dense attention do to tiles in registers. mma and wgmma lay them out alike: a warp
// has 16 rows, and a lane has two of them, with two adjacent columns out of every eight.
#pragma once
#include "kernels/cuda/dense/dense.cuh"
#include "kernels/cuda/device/ptx.cuh"

namespace dense {

// nvcc 12.0 to 12.8 crash on an alias template that spells out an array.
template <typename T, int N>
struct Quads {
    using Array = T[N][4];
};
// The lane's element [n][e] of f32 sums is in row lane_row(e / 2) and column lane_column(n) + e % 2.
template <int Columns>
using Sums = typename Quads<float, Columns / 8>::Array;
// The same rows in bf16, as the left operand of a product: [n] has columns 16n .. 16n + 15.
template <int Columns>
using Operand = typename Quads<uint32_t, Columns / 16>::Array;

__device__ __forceinline__ int lane_row(int half) { return threadIdx.x % 32 / 4 + 8 * half; }
__device__ __forceinline__ int lane_column(int n) { return 8 * n + threadIdx.x % 4 * 2; }

// Calls visit(n, e) for each element of `sums`.
template <int N, typename F>
__device__ __forceinline__ void for_elements(const float (&)[N][4], F visit) {
#pragma unroll
    for (int n = 0; n < N; n++)
#pragma unroll
        for (int e = 0; e < 4; e++) visit(n, e);
}

template <int N>
__device__ __forceinline__ void round_to_operand(uint32_t (&operand)[N / 2][4], const float (&sums)[N][4]) {
#pragma unroll
    for (int n = 0; n < N; n++) {
        operand[n / 2][n % 2 * 2] = pack_bf16x2(sums[n][0], sums[n][1]);
        operand[n / 2][n % 2 * 2 + 1] = pack_bf16x2(sums[n][2], sums[n][3]);
    }
}

// What round_to_operand made of sums[n][e].
template <int N>
__device__ __forceinline__ float element_of(const uint32_t (&operand)[N][4], int n, int e) {
    uint32_t pair = operand[n / 2][n % 2 * 2 + e / 2];
    return e % 2 ? high_bf16(pair) : low_bf16(pair);
}

template <int N>
__device__ __forceinline__ void scale_rows(float (&sums)[N][4], const float (&factors)[2]) {
    for_elements(sums, [&](int n, int e) { sums[n][e] *= factors[e / 2]; });
}

// Rounds and writes the warp's rows, as far as they lie before `row_end` and `width`.
template <int N>
__device__ __forceinline__ void store_rows(const float (&sums)[N][4], const Strided &to, int batch, int head,
                                           int first_row, int64_t row_end, int width) {
    // Neighbouring lanes trade halves, so that four lanes write a whole sector of 32 bytes.
    bool odd = threadIdx.x % 2;
    int first_column = odd ? lane_column(1) - 2 : lane_column(0);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        int row = first_row + lane_row(half), columns = row < row_end ? width - first_column : 0;
        bf16 *start = to.at<bf16>(batch, head, row) + first_column;
#pragma unroll
        for (int n = 0; n < N; n += 2) {
            uint32_t left = pack_bf16x2(sums[n][2 * half], sums[n][2 * half + 1]);
            uint32_t right = pack_bf16x2(sums[n + 1][2 * half], sums[n + 1][2 * half + 1]);
            uint32_t traded = __shfl_xor_sync(kFullWarp, odd ? left : right, 1);
            uint2 four = odd ? make_uint2(traded, right) : make_uint2(left, traded);
            if (8 * n < columns) *reinterpret_cast<uint2 *>(start + 8 * n) = four;
        }
    }
}

// Sets a warp's scores to -inf where the packed mask has a zero. Places past the end read the last word that exists.
template <int N>
__device__ __forceinline__ void hide_masked(float (&s)[N][4], const Strided &bits, int batch, int head, int first_row,
                                            int rows, int first_column, int columns) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const uint32_t *row = bits.at<uint32_t>(batch, head, min(first_row + lane_row(half), rows - 1));
#pragma unroll
        for (int w = 0; w < N / 4; w++) {
            uint32_t word = __ldg(row + min(first_column / 32 + w, (columns - 1) / 32) * int(bits.column_stride));
            word >>= lane_column(0);
#pragma unroll
            for (int i = 0; i < 8; i++)
                if (!(word & 1 << (i / 2 * 8 + i % 2))) s[4 * w + i / 2][2 * half + i % 2] = -INFINITY;
        }
    }
}

// Sets a warp's scores to -inf where the key is past the end, or hidden by causal or a bool mask. Rows are keys if
// `ByKey`, and else queries. Queries past the end need no hiding: their q and dO are read as zeros, and their results
// are not written.
template <bool ByKey, int N>
__device__ __forceinline__ void hide_unseen(float (&s)[N][4], const Problem &p, int batch, int head, int first_query,
                                            int first_key) {
    int keys = int(p.keys), reach = int(p.reach), last_key = first_key + (ByKey ? 15 : 8 * N - 1);
    if (p.mask_kind == Mask::kKeep) {
        if (ByKey) hide_masked(s, p.mask_bits, batch, head, first_key, keys, first_query, int(p.queries));
        if (!ByKey) hide_masked(s, p.mask_bits, batch, head, first_query, int(p.queries), first_key, keys);
    }
    if (last_key < keys && last_key <= first_query + reach) return;
    int limit[2];  // the first or last column that a row keeps, counted from the lane's first
#pragma unroll
    for (int half = 0; half < 2; half++) {
        int row = (ByKey ? first_key : first_query) + lane_row(half);
        limit[half] = ByKey ? (row < keys ? row - reach - first_query : 8 * N) : min(row + reach, keys - 1) - first_key;
        limit[half] -= lane_column(0);
    }
    for_elements(s, [&](int n, int e) {
        if (ByKey ? 8 * n + e % 2 < limit[e / 2] : 8 * n + e % 2 > limit[e / 2]) s[n][e] = -INFINITY;
    });
}

// The online softmax of a lane's two rows. Weights are relative to the highest score so far.
struct OnlineSoftmax {
    float highest[2] = {-INFINITY, -INFINITY};
    float sum[2] = {};  // of this lane's columns only
    float shrink[2];    // what the last step did to all earlier weights

    // Turns a tile into weights. Its scores are s * factor, for a positive factor.
    template <int N>
    __device__ __forceinline__ void step(float (&s)[N][4], float factor) {
        float top[2] = {s[0][0], s[0][2]}, base[2];
        for_elements(s, [&](int n, int e) { top[e / 2] = fmaxf(top[e / 2], s[n][e]); });
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float before = highest[half];
            highest[half] = fmaxf(before, warp_max(top[half], 4) * factor);
            base[half] = highest[half] == -INFINITY ? 0 : highest[half];
            shrink[half] = exp2_approx(before - base[half]);
            sum[half] *= shrink[half];
        }
        for_elements(s, [&](int n, int e) {
            s[n][e] = exp2_approx(fmaf(s[n][e], factor, -base[e / 2]));
            sum[e / 2] += s[n][e];
        });
    }

    // Divides the warp's weighted sums of values by the sums of the weights, and writes them and L.
    template <bool Drops, int N>
    __device__ __forceinline__ void write(float (&out)[N][4], const Problem &p, int batch, int head, int first_query) {
        float inverse[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float total = warp_sum(sum[half], 4);
            int query = first_query + lane_row(half);
            if (lane_column(0) == 0 && query < p.queries)
                save_log_sum(p, p.row_index(batch, head, query), highest[half], total);
            inverse[half] = total == 0 ? 0 : __fdividef(Drops ? float(p.dropout.factor) : 1, total);
        }
        scale_rows(out, inverse);
        store_rows(out, p.out, batch, head, first_query, p.queries, p.value_width);
    }
};

// L and delta of 64 queries, which kernels that walk over the queries copy as one piece. Zeros past the last query.
struct alignas(16) RowTerms {
    static constexpr int kRows = 64;
    float log_sum[kRows], delta[kRows];
};

// The place of a query's tile in an array [B, H, ceil(Nq / 64)].
__host__ __device__ inline int64_t query_tile_index(const Problem &p, int64_t batch, int64_t head, int query) {
    return (batch * p.heads + head) * ((int(p.queries) + RowTerms::kRows - 1) / RowTerms::kRows) +
           query / RowTerms::kRows;
}

// Computes a query's (L, delta), by four adjacent lanes together. All of the warp must call it. Under dropout both take
// in its factor; see dropout.cuh.
template <bool Drops>
__device__ __forceinline__ float2 row_terms(const Problem &p, int batch, int head, int query) {
    float log_sum = 0, delta = 0;
    if (query < p.queries) {
        log_sum = static_cast<const float *>(p.log_sums)[p.row_index(batch, head, query)];
        const bf16 *out = p.out.at<bf16>(batch, head, query), *dout = p.dout.at<bf16>(batch, head, query);
#pragma unroll 2
        for (int c = threadIdx.x % 4 * 8; c < p.value_width; c += 32) {
            float a[8], b[8];
            load_vector(a, out + c);
            load_vector(b, dout + c);
#pragma unroll
            for (int i = 0; i < 8; i++) delta += a[i] * b[i];
        }
        if (p.dlse && threadIdx.x % 4 == 0)
            delta -= static_cast<const float *>(p.dlse)[p.row_index(batch, head, query)];
        if (Drops) log_sum -= log2f(float(p.dropout.factor)), delta /= float(p.dropout.factor);
    }
    return make_float2(log_sum, warp_sum(delta, 4));
}

__device__ __forceinline__ void save_row_terms(RowTerms &tile, int query, float2 terms) {
    tile.log_sum[query % RowTerms::kRows] = terms.x;
    tile.delta[query % RowTerms::kRows] = terms.y;
}

}  // namespace dense
