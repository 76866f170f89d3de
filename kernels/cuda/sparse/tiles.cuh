// 16 x 16 pieces of matrix products on the tensor cores, for a warp, and the bf16 tiles in shared memory that feed
// them.
#pragma once
#include "kernels/cuda/device/ptx.cuh"
#include "kernels/cuda/sparse/sparse.cuh"

// A left operand.
struct Operand {
    uint32_t tiles[4];
};

// A result. With g = lane / 4 and t = lane % 4, a lane holds rows g and g + 8, and in each columns 2t, 2t + 1, 2t + 8
// and 2t + 9. Its own numbers for those are r = 0 .. 1 and c = 0 .. 3.
struct Fragment {
    float halves[2][4] = {};

    __device__ static int row(int r) { return lane_id() / 4 + 8 * r; }
    __device__ static int column(int c) { return lane_id() % 4 * 2 + c % 2 + c / 2 * 8; }
    __device__ float &at(int r, int c) { return halves[c / 2][2 * r + c % 2]; }

    // Calls step(value, r, c) for the lane's eight values.
    template <typename Step>
    __device__ __forceinline__ void each(Step step) {
#pragma unroll
        for (int i = 0; i < 8; i++) step(at(i / 4, i % 4), i / 4, i % 4);
    }
    __device__ Operand rounded() const {
        return {{pack_bf16x2(halves[0][0], halves[0][1]), pack_bf16x2(halves[0][2], halves[0][3]),
                 pack_bf16x2(halves[1][0], halves[1][1]), pack_bf16x2(halves[1][2], halves[1][3])}};
    }
};

// Over the four lanes that share a fragment's row.
__device__ __forceinline__ float row_sum(float x) { return warp_sum(x, 4); }
__device__ __forceinline__ float row_max(float x) { return warp_max(x, 4); }

__host__ __device__ constexpr int padded_width(int width) { return (width + 15) & ~15; }

struct Tile {
    bf16 *data;
    int pitch;

    // An odd number of 16-byte pieces a row keeps ldmatrix free of bank conflicts.
    __host__ __device__ static constexpr int pitch_for(int width) { return padded_width(width) + 8; }
    static constexpr size_t bytes(int rows, int width) { return size_t(rows) * pitch_for(width) * sizeof(bf16); }
    // Takes a tile off the front of `memory`.
    __device__ static Tile take(bf16 *&memory, int rows, int width) {
        Tile tile = {memory, pitch_for(width)};
        memory += rows * tile.pitch;
        return tile;
    }

    __device__ Tile from(int row, int column = 0) const { return {data + row * pitch + column, pitch}; }
    // The lane's address for an ldmatrix that walks the four quarters of a 16 x 16 downwards first, or across first.
    __device__ const bf16 *downwards() const { return from(lane_id() % 16, lane_id() / 16 * 8).data; }
    __device__ const bf16 *across() const { return from(lane_id() % 8 + lane_id() / 16 * 8, lane_id() & 8).data; }

    __device__ Operand operand() const {
        Operand a;
        ldmatrix_x4(a.tiles, downwards());
        return a;
    }
    __device__ Operand transposed_operand() const {
        Operand a;
        ldmatrix_x4_trans(a.tiles, across());
        return a;
    }
    __device__ void store(const Operand &a) const {
#pragma unroll
        for (int i = 0; i < 4; i++)
            *reinterpret_cast<uint32_t *>(from(Fragment::row(i % 2), Fragment::column(i & 2)).data) = a.tiles[i];
    }
};

// sum += a b
__device__ __forceinline__ void add_product(Fragment &sum, const Operand &a, Tile b) {
    uint32_t tiles[4];
    ldmatrix_x4_trans(tiles, b.downwards());
    mma_bf16(sum.halves[0], a.tiles, tiles[0], tiles[1]);
    mma_bf16(sum.halves[1], a.tiles, tiles[2], tiles[3]);
}

// sum += a b^T
__device__ __forceinline__ void add_dots(Fragment &sum, const Operand &a, Tile b) {
    uint32_t tiles[4];
    ldmatrix_x4(tiles, b.across());
    mma_bf16(sum.halves[0], a.tiles, tiles[0], tiles[1]);
    mma_bf16(sum.halves[1], a.tiles, tiles[2], tiles[3]);
}

// The dot products of 16 rows of a with 16 N rows of b.
template <int N>
__device__ __forceinline__ void dot_rows(Fragment (&dots)[N], Tile a, Tile b, int width) {
#pragma unroll 2
    for (int column = 0; column < width; column += 16) {
        Operand left = a.from(0, column).operand();
#pragma unroll
        for (int i = 0; i < N; i++) add_dots(dots[i], left, b.from(16 * i, column));
    }
}

__device__ __forceinline__ Fragment dot_rows(Tile a, Tile b, int width) {
    Fragment dots[1];
    dot_rows(dots, a, b, width);
    return dots[0];
}

// sums += a b, for 16 rows of b that are up to 16 N wide.
template <int N>
__device__ __forceinline__ void add_products(Fragment (&sums)[N], const Operand &a, Tile b, int width) {
    if (width > 16 * (N - 1)) {  // without branches between them, the products overlap
#pragma unroll
        for (int i = 0; i < N; i++) add_product(sums[i], a, b.from(0, 16 * i));
    } else {
#pragma unroll
        for (int i = 0; i < N - 1; i++)
            if (16 * i < width) add_product(sums[i], a, b.from(0, 16 * i));
    }
}

// Copies move four rows at a time, with eight lanes on each. This is the lane's row in step i of four.
__device__ __forceinline__ int copied_row(int i) { return 4 * i + lane_id() / 8; }

// Eight lanes start to copy a row of up to 256 columns. If it is not present it becomes zeros, as do the columns up to
// the padded width.
//
// The way to the L2 cache is bound by requests, and each line that the lanes touch together is one. So their columns
// follow the lines and not the row, and those that would start before the row take its end instead.
__device__ __forceinline__ void start_row(bf16 *to, const bf16 *from, int width, bool present) {
    int column = lane_id() % 8 * 8 - int(reinterpret_cast<uintptr_t>(from) % 128 / sizeof(bf16));
    int first = column < 0 ? column + ((width + 63) & ~63) : column, filled = present ? width : 0;
    cp_async_16_if(first < padded_width(width), to + first, from + first, first < filled);
    if (width <= 64) return;
#pragma unroll
    for (int skip = 64; skip < 256; skip += 64)
        cp_async_16_if(skip < width && column + skip < padded_width(width), to + column + skip, from + column + skip,
                       column + skip < filled);
}

// A warp starts to copy 16 rows, of which the first `count` are present. That may be more than 16 or fewer than 1.
__device__ __forceinline__ void start_first_rows(Tile to, const bf16 *rows, int64_t stride, int width, int count) {
    rows += copied_row(0) * stride;
#pragma unroll 1
    for (int row = copied_row(0); row < 16; row += 4, rows += 4 * stride)
        start_row(to.from(row).data, rows, width, row < count);
}

// A warp writes the first `count` rows of its results, by way of a tile of its own so that it writes whole sectors.
template <int N>
__device__ __forceinline__ void store_rows(bf16 *rows, int64_t stride, int width, int count,
                                           const Fragment (&results)[N], Tile through) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < N; i++)
        if (16 * i < width) through.from(0, 16 * i).store(results[i].rounded());
    __syncwarp();
#pragma unroll 1
    for (int column = lane_id() % 8 * 8; column < width; column += 64) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (copied_row(i) < count)
                *reinterpret_cast<uint4 *>(rows + copied_row(i) * stride + column) =
                    *reinterpret_cast<const uint4 *>(through.from(copied_row(i), column).data);
    }
    __syncwarp();
}

// What the backward pass knows of a lane's two softmax rows.
struct SoftmaxRows {
    float log_sum[2], delta[2];  // delta = sum(dO O)
    bool present[2];

    // For the first `count` of 16 rows.
    __device__ SoftmaxRows(int count, const float *log_sums, int stride) {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            present[r] = Fragment::row(r) < count;
            log_sum[r] = present[r] ? log_sums[Fragment::row(r) * stride] : 0;
        }
    }

    __device__ void find_deltas(Tile upstream, Tile out, int width) {
        delta[0] = delta[1] = 0;
        dot_rows(upstream, out, width).each([&](float x, int r, int c) {
            if (Fragment::row(r) == Fragment::column(c)) delta[r] = x;
        });
        for (float &x : delta) x = row_sum(x);
    }

    // The gradient of a log-sum-exp reaches each score in proportion to its weight, as -delta does.
    __device__ void add_lse_gradient(const float *dlse, int64_t stride) {
#pragma unroll
        for (int r = 0; r < 2; r++)
            if (present[r]) delta[r] -= dlse[Fragment::row(r) * stride];
    }

    // Turns q . k into the weights P, and dO . v into the gradients of q . k. Both are zero unless listed(r, c).
    template <typename Listed>
    __device__ __forceinline__ void differentiate(Fragment &weights, Fragment &gradients, float scale,
                                                  Listed listed) const {
        weights.each([&](float &weight, int r, int c) {
            bool counts = present[r] & listed(r, c);
            float p = exp2_approx(weight * (scale * float(M_LOG2E)) - log_sum[r]);
            float gradient = p * (gradients.at(r, c) - delta[r]) * scale;
            weight = counts ? p : 0;
            gradients.at(r, c) = counts ? gradient : 0;
        });
    }
};
