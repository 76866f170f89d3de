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

// A warp's table, in shared memory, of where each of its queries lists each key.
class SlotTable {
   public:
    static constexpr int kPitch = kMostMaskedKeys + 16, kBytes = 16 * kPitch;

    // Takes a table for each warp off the front of `memory`.
    __device__ explicit SlotTable(bf16 *&memory) : slots(reinterpret_cast<int8_t *>(memory) + warp_id() * kBytes) {
        memory += blockDim.x / 32 * kBytes / sizeof(bf16);
    }

    // From the lists of the first `count` queries.
    __device__ void fill(const int *lists, int length, int count) {
        __syncwarp();
        for (int i = lane_id(); i < kBytes / 16; i += 32)
            reinterpret_cast<int4 *>(slots)[i] = make_int4(-1, -1, -1, -1);
        __syncwarp();
        for (int slot = lane_id(); slot < length; slot += 32) {
            int keys[16];
            const int *at = lists + slot;
#pragma unroll
            for (int row = 0; row < 16; row++, at += length) keys[row] = row < count ? *at : -1;
#pragma unroll
            for (int row = 0; row < 16; row++)
                if (keys[row] >= 0) slots[row * kPitch + keys[row]] = int8_t(slot);
        }
        __syncwarp();
    }

    // For the lane's value (r, c) of a tile's fragment; -1 if that key is not listed.
    __device__ int slot(int tile, int r, int c) const {
        return slots[Fragment::row(r) * kPitch + 16 * tile + Fragment::column(c)];
    }

   private:
    int8_t *slots;
};

// The same as one bit for each of the lane's values, in registers.
template <int Tiles>
struct KeyMask {
    uint32_t rows[2] = {};

    __device__ explicit KeyMask(const SlotTable &table) {
#pragma unroll
        for (int i = 0; i < 8 * Tiles; i++) rows[i % 2] |= uint32_t(table.slot(i / 8, i % 2, i / 2 % 4) >= 0) << i / 2;
    }
    __device__ bool has(int tile, int r, int c) const { return rows[r] >> (4 * tile + c) & 1; }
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
