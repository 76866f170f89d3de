// Short contexts, where it is faster to multiply by all keys and mask than to gather: what attention and the selector
// loss share. Here a warp's rows are 16 queries.
#pragma once
#include "kernels/cuda/sparse/tiles.cuh"

constexpr int kMostMaskedKeys = 128, kMostMaskedWidth = 64;
// One block sums a key's gradient over all queries, which is too slow if they are many.
constexpr int kMostMaskedQueries = 512;

inline bool is_short_context(int64_t queries, int64_t keys, int64_t slots, bool ordered) {
    return ordered && queries <= kMostMaskedQueries && keys <= kMostMaskedKeys && slots <= kMostMaskedKeys;
}

// Kernels are compiled for 2, 4, 6 and 8 tiles of 16 keys.
inline int key_tiles_for(int64_t keys) { return int(ceil_div(keys, 32)) * 2; }

template <typename Body>
void with_key_tiles(int64_t keys, Body body) {
    switch (key_tiles_for(keys)) {
        case 2: return body(std::integral_constant<int, 2>());
        case 4: return body(std::integral_constant<int, 4>());
        case 6: return body(std::integral_constant<int, 6>());
        default: return body(std::integral_constant<int, 8>());
    }
}

// One bit for each of the lane's values in a row of fragments: whether its query lists its key.
template <int Tiles>
struct KeyMask {
    uint32_t rows[2] = {};

    KeyMask() = default;
    // From the lists of the first `count` queries, each of which the four lanes of its row read between them.
    __device__ KeyMask(const int *lists, int length, int count) {
        uint32_t words[2][Tiles / 2] = {};  // of 32 keys
        for (int first = lane_id() % 4; first < length; first += 32) {
            int keys[16];
#pragma unroll
            for (int i = 0; i < 16; i++) {
                int row = Fragment::row(i % 2), slot = first + i / 2 * 4;
                keys[i] = row < count && slot < length ? lists[row * length + slot] : -1;
            }
#pragma unroll
            for (int i = 0; i < 8 * Tiles; i++)
                if (keys[i % 16] >> 5 == i / 16) words[i % 2][i / 16] |= 1u << (keys[i % 16] & 31);
        }
#pragma unroll
        for (int i = 0; i < Tiles; i++) {
            uint32_t word = warp_reduce(
                words[i % 2][i / 2], [](uint32_t a, uint32_t b) { return a | b; }, 4);
            // The lane has two bits of each byte, which the product gathers in its top byte.
            rows[i % 2] |= (word >> lane_id() % 4 * 2 & 0x03030303) * 0x01041040 >> 24 << i / 2 * 8;
        }
    }
    __device__ bool has(int tile, int r, int c) const { return rows[r] >> (4 * tile + c) & 1; }
    __device__ KeyMask from(int tile) const {
        KeyMask rest;
        for (int r = 0; r < 2; r++) rest.rows[r] = rows[r] >> 4 * tile;
        return rest;
    }
};

// Calls step(value, tile, r, c) for all of a lane's values.
template <int Tiles, typename Step>
__device__ __forceinline__ void each_of(Fragment (&fragments)[Tiles], Step step) {
#pragma unroll
    for (int tile = 0; tile < Tiles; tile++) fragments[tile].each([&](float &x, int r, int c) { step(x, tile, r, c); });
}

// Turns dot products into logits in base 2, less their row's peak, and -inf for the keys that are not listed.
template <int Tiles>
__device__ __forceinline__ void shifted_logits(Fragment (&dots)[Tiles], float (&peak)[2], const KeyMask<Tiles> &mask,
                                               float scale_log2) {
    peak[0] = peak[1] = -INFINITY;
    each_of(dots, [&](float &x, int tile, int r, int c) {
        x = mask.has(tile, r, c) ? x * scale_log2 : -INFINITY;
        peak[r] = max(peak[r], x);
    });
    for (float &x : peak) {
        x = row_max(x);
        if (x == -INFINITY) x = 0;
    }
    each_of(dots, [&](float &x, int, int r, int) { x -= peak[r]; });
}

// Turns those into softmax weights. Gives log2 of each row's denominator, or +inf.
template <int Tiles>
__device__ __forceinline__ void softmax_of_shifted(Fragment (&logits)[Tiles], float (&log_sum)[2]) {
    float sum[2] = {};
    each_of(logits, [&](float &x, int, int r, int) { sum[r] += x = exp2_approx(x); });
#pragma unroll
    for (int r = 0; r < 2; r++) {
        float total = row_sum(sum[r]);
        log_sum[r] = total == 0 ? INFINITY : log2f(total);
        sum[r] = total == 0 ? 0 : 1 / total;
    }
    each_of(logits, [&](float &x, int, int r, int) { x *= sum[r]; });
}

// Both steps, with the denominator of the logits as they were.
template <int Tiles>
__device__ __forceinline__ void masked_softmax(Fragment (&dots)[Tiles], float (&log_sum)[2], const KeyMask<Tiles> &mask,
                                               float scale_log2) {
    float peak[2];
    shifted_logits(dots, peak, mask, scale_log2);
    softmax_of_shifted(dots, log_sum);
    for (int r = 0; r < 2; r++) log_sum[r] += peak[r];
}

// start_first_rows for widths up to 64, in a fifth of the instructions.
__device__ __forceinline__ void start_narrow_rows(Tile to, const bf16 *rows, int64_t stride, int width, int count) {
    int column = lane_id() % 8 * 8;
    rows += copied_row(0) * stride + column;
#pragma unroll
    for (int i = 0; i < 4; i++, rows += 4 * stride)
        cp_async_16_if(column < padded_width(width), to.from(copied_row(i), column).data, rows,
                       copied_row(i) < count && column < width);
}

// The block starts to copy a context's rows, and zeros up to `tiles` whole tiles.
template <bool Narrow = true>
__device__ __forceinline__ void start_context(Tile to, const bf16 *rows, int64_t stride, int width, int count,
                                              int tiles) {
    for (int first = 16 * warp_id(); first < 16 * tiles; first += blockDim.x / 2)
        (Narrow ? start_narrow_rows : start_first_rows)(to.from(first), rows + first * stride, stride, width,
                                                        count - first);
}

// sums += factors^T rows, over `count` queries, for the warp's 16 keys.
template <int N>
__device__ __forceinline__ void add_over_queries(Fragment (&sums)[N], Tile factors, Tile rows, int width, int count) {
#pragma unroll 2
    for (int first = 0; first < count; first += 16)
        add_products(sums, factors.from(first, 16 * warp_id()).transposed_operand(), rows.from(first), width);
}
