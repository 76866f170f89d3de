// What the mma kernels of dense attention share: rows in shared memory, and a warp's products with them. A warp has M
// tiles of 16 rows. Shared memory's bandwidth bounds these products, and each further tile reuses what was read.
#pragma once
#include "kernels/cuda/dense/fragments.cuh"

namespace dense {

// The padding puts the eight rows of an ldmatrix in different banks.
template <int Width>
struct alignas(16) Row {
    bf16 at[Width + 8];
};

// The block starts to copy `count` rows of a head, with zeros past `row_end` and `width`, and in those of the first
// 64 that have a bit in `unseen`.
template <int Width>
__device__ __forceinline__ void copy_rows(Row<Width> *to, int count, const Strided &from, int batch, int head,
                                          int first, int64_t row_end, int width, uint64_t unseen = 0) {
    const bf16 *start = from.at<bf16>(batch, head);
    for (unsigned i = threadIdx.x; i < count * (Width / 8u); i += blockDim.x) {
        int row = i / (Width / 8), column = i % (Width / 8) * 8;
        bool inside = first + row < int(row_end) && column < width && !(unseen >> row % 64 & 1);
        cp_async_16(&to[row].at[column], inside ? start + (first + row) * from.row_stride + column : start, inside);
    }
}

// The same without `unseen` for a whole array, by the block's first `Threads`, in a few instructions a copy. Eight
// lanes take a row, and the rows that the threads take at once must span less than 2^32 elements.
constexpr int64_t kMostTileStride = 1 << 26;
template <int Threads, int Count, int Width>
__device__ __forceinline__ void copy_tile(Row<Width> (&to)[Count], const Strided &from, int batch, int head, int first,
                                          int64_t row_end, int width) {
    constexpr int kRowsAtOnce = Threads / 8;
    static_assert(Count % kRowsAtOnce == 0 && Width % 64 == 0);
    const int own_row = threadIdx.x / 8, own_column = threadIdx.x % 8 * 8;
    const bf16 *source = from.at<bf16>(batch, head, first) + (own_row * unsigned(from.row_stride) + own_column);
#pragma unroll
    for (int skip = 0; skip < Count; skip += kRowsAtOnce, source += kRowsAtOnce * from.row_stride) {
        bool present = skip < int(row_end) - first - own_row;
#pragma unroll
        for (int c = 0; c < Width; c += 64)
            cp_async_16_if(true, to[own_row + skip].at + own_column + c, source + c, present && own_column + c < width);
    }
}

// The same for the terms of `count` queries, which go to the start of `to`.
__device__ __forceinline__ void copy_terms(RowTerms &to, int count, const RowTerms *all_terms, const Problem &p,
                                           int batch, int head, int first) {
    const RowTerms &terms = all_terms[query_tile_index(p, batch, head, first)];
    if (int row = 4 * threadIdx.x; row < count) {
        cp_async_16(&to.log_sum[row], &terms.log_sum[first % RowTerms::kRows + row], first + row < p.queries);
        cp_async_16(&to.delta[row], &terms.delta[first % RowTerms::kRows + row], first + row < p.queries);
    }
}

__device__ __forceinline__ void await_own_copies() {
    cp_async_commit();
    cp_async_wait<0>();
}

// After this all copies have arrived, and no warp still reads what it read before.
__device__ __forceinline__ void await_copies() {
    await_own_copies();
    __syncthreads();
}

// The lane's address for an ldmatrix that walks the four quarters of a 16 x 16 downwards first, or across first.
template <int Width>
__device__ __forceinline__ const bf16 *downwards(const Row<Width> *rows, int column) {
    return &rows[threadIdx.x % 16].at[column + threadIdx.x % 32 / 16 * 8];
}
template <int Width>
__device__ __forceinline__ const bf16 *across(const Row<Width> *rows, int column) {
    return &rows[threadIdx.x % 32 / 16 * 8 + threadIdx.x % 8].at[column + (threadIdx.x & 8)];
}

// dots[16M, 8N] = own[16M, Width] * others[8N, Width]^T.
template <int M, int N, int Width>
__device__ __forceinline__ void dot_rows(float (&dots)[M][N][4], const Row<Width> *own, const Row<Width> *others) {
#pragma unroll
    for (int m = 0; m < M; m++) for_elements(dots[m], [&](int n, int e) { dots[m][n][e] = 0; });
#pragma unroll
    for (int c = 0; c < Width; c += 16) {
        uint32_t a[M][4], b[4];
#pragma unroll
        for (int m = 0; m < M; m++) ldmatrix_x4(a[m], downwards(own + 16 * m, c));
#pragma unroll
        for (int n = 0; n < N; n += 2) {
            ldmatrix_x4(b, across(others + 8 * n, c));
#pragma unroll
            for (int m = 0; m < M; m++) {
                mma_bf16(dots[m][n], a[m], b[0], b[1]);
                mma_bf16(dots[m][n + 1], a[m], b[2], b[3]);
            }
        }
    }
}

template <int M, int N>
__device__ __forceinline__ void round_to_operands(uint32_t (&operands)[M][N / 2][4], const float (&sums)[M][N][4]) {
#pragma unroll
    for (int m = 0; m < M; m++) round_to_operand(operands[m], sums[m]);
}

// sums[16M, 8N] += weights[16M, 16R] * others[16R, 8N], of whose columns the first is `column`.
template <int M, int N, int R, int Width>
__device__ __forceinline__ void add_weighted_rows(float (&sums)[M][N][4], const uint32_t (&weights)[M][R][4],
                                                  const Row<Width> *others, int column = 0) {
#pragma unroll
    for (int r = 0; r < R; r++) {
#pragma unroll
        for (int n = 0; n < N; n += 2) {
            uint32_t b[4];
            ldmatrix_x4_trans(b, downwards(others + 16 * r, column + 8 * n));
#pragma unroll
            for (int m = 0; m < M; m++) {
                mma_bf16(sums[m][n], weights[m][r], b[0], b[1]);
                mma_bf16(sums[m][n + 1], weights[m][r], b[2], b[3]);
            }
        }
    }
}

// The same for weights that have yet to be rounded.
template <int M, int N, int R, int Width>
__device__ __forceinline__ void add_weighted_rows(float (&sums)[M][N][4], const float (&weights)[M][R][4],
                                                  const Row<Width> *others) {
    Operand<8 * R> rounded[M];
    round_to_operands(rounded, weights);
    add_weighted_rows(sums, rounded, others);
}

// The rows that a block of `warps` warps owns, and those of this warp.
struct Place {
    int batch, head, first, count;  // the block's
    int offset, warp_first;         // the warp's first row, within the block and within the head

    // Under causal the last queries and the first keys have the most work, and should start first.
    __device__ Place(int64_t heads, int64_t rows, bool last_first, unsigned warps, int warp_rows) {
        count = warps * warp_rows;
        unsigned tiles = (unsigned(rows) + count - 1) / count, tile = blockIdx.x % tiles;
        batch = blockIdx.x / tiles / unsigned(heads);
        head = blockIdx.x / tiles % unsigned(heads);
        first = (last_first ? tiles - 1 - tile : tile) * count;
        offset = threadIdx.x / 32 * warp_rows;
        warp_first = first + offset;
    }
};

}  // namespace dense
