// Copies between views that run along different axes, through tiles in shared memory, so that both the loads and the
// stores of a warp are neighbours.
#pragma once
#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/pointwise.h"

constexpr int kTransposeThreads = 256, kTransposeOwn = 8, kTransposeBits = 11;

// Axis 0 is the one along which the source has a stride of 1, and axis 1 that of the destination. Each counts tiles.
struct Transposition {
    int ndim, bits[2];  // a tile is 2^bits[0] by 2^bits[1], and neither is more than the threads
    int64_t tiles, size[2];
    struct {
        Divisor count;
        int64_t from, to;  // the strides of an element
    } axis[SP_MAX_AXES];
};

template <typename Word>
__global__ void __launch_bounds__(kTransposeThreads)
    transpose_tiles(const __grid_constant__ Transposition t, const Word *from, Word *to) {
    __shared__ Word tile[(1 << kTransposeBits) + kTransposeThreads];
    const int width = 1 << t.bits[0], height = 1 << t.bits[1], pitch = width + 1;
    for (int64_t number = blockIdx.x; number < t.tiles; number += gridDim.x) {
        int64_t rest = number, left = t.axis[0].count.split(rest) * width, top = t.axis[1].count.split(rest) * height;
        const Word *source = from + left + top * t.axis[1].from;
        Word *destination = to + left * t.axis[0].to + top;
#pragma unroll 1
        for (int d = 2; d < t.ndim; d++) {
            int64_t position = t.axis[d].count.split(rest);
            source += position * t.axis[d].from, destination += position * t.axis[d].to;
        }
        int columns = int(min(t.size[0] - left, int64_t(width))), rows = int(min(t.size[1] - top, int64_t(height)));

        // A thread reads down a column of the tile, and writes along a row.
        int row = threadIdx.x >> t.bits[0], column = threadIdx.x & (width - 1), step = kTransposeThreads >> t.bits[0];
        Word own[kTransposeOwn] = {};
        source += row * t.axis[1].from + column;
#pragma unroll
        for (int k = 0; k < kTransposeOwn; k++, source += step * t.axis[1].from)
            if (column < columns && row + k * step < rows) own[k] = *source;
        __syncthreads();
#pragma unroll
        for (int k = 0; k < kTransposeOwn; k++) tile[(row + k * step) * pitch + column] = own[k];
        __syncthreads();
        row = threadIdx.x & (height - 1), column = threadIdx.x >> t.bits[1], step = kTransposeThreads >> t.bits[1];
        destination += column * t.axis[0].to + row;
#pragma unroll
        for (int k = 0; k < kTransposeOwn; k++, destination += step * t.axis[0].to)
            if (row < rows && column + k * step < columns) *destination = tile[row * pitch + column + k * step];
    }
}

// Plans a copy between views of one shape and dtype. False if they run along the same axis, or would leave most of each
// tile empty.
inline bool plan_transposition(const spi_view &to, const spi_view &from, Transposition &t) {
    spi_view views[] = {to, from};
    spi_views_simplify(views, 2);
    const int64_t *size = views->size;
    int last = views->ndim - 1, across = spk_crossing_axis(&views[1]);
    if (across < 0 || views->stride[last] != 1) return false;
    auto bits_for = [](int64_t length) {
        return __builtin_ctz(power_of_two_for(spi_max(length, kTransposeOwn), kTransposeThreads));
    };
    int bits = int(spi_min(bits_for(size[across]), spi_max(5, kTransposeBits - bits_for(size[last]))));
    t = {2, {bits, kTransposeBits - bits}, 1, {size[across], size[last]}};
    for (int d = last; d >= 0; d--) {
        int place = d == across ? 0 : d == last ? 1 : t.ndim++;
        int64_t count = place < 2 ? ceil_div(size[d], 1 << t.bits[place]) : size[d];
        t.axis[place] = {Divisor(count), views[1].stride[d], views[0].stride[d]};
        t.tiles *= count;
    }
    return t.tiles << kTransposeBits <= 4 * spi_view_numel(views);
}

inline void transpose(const Transposition &t, const spi_view &to, const spi_view &from) {
    auto copy_as = [&](auto word) {
        using Word = decltype(word);
        launch(transpose_tiles<Word>, grid_for(t.tiles, 1, 1024), kTransposeThreads, 0, t,
               static_cast<const Word *>(spk_data(&from)), static_cast<Word *>(spk_data(&to)));
    };
    size_t bytes = sp_dtype_size(to.dtype);
    bytes == 8   ? copy_as(uint64_t())
    : bytes == 4 ? copy_as(uint32_t())
    : bytes == 2 ? copy_as(uint16_t())
                 : copy_as(uint8_t());
}
