// Adding a token to a cache.
#include "kernels/cuda/decode/decode.cuh"
#include "kernels/cuda/device/early_launch.cuh"
#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/warp.cuh"

namespace {

constexpr int kThreads = 256, kMeanLanes = 8, kLoadsInFlight = 8;

struct Parts {
    struct Part {
        void *tokens, *x, *means;
        int64_t elements, capacity, blocks;
        Divisor width, key_block;
    } of[SPK_MOST_CACHE_PARTS];
};

// A row of the grid takes a part. Several lanes take an element of x, and share its block's earlier tokens.
template <typename T, typename A = Acc<T>>
__global__ void __launch_bounds__(kThreads) append_kernel(const __grid_constant__ Parts parts, const int64_t *length) {
    const Parts::Part p = parts.of[blockIdx.y];
    const int64_t element = min(grid_thread() / kMeanLanes, p.elements - 1), width = p.width.value;
    const int lane = threadIdx.x % kMeanLanes;
    const bool writes = lane == 0 && grid_thread() / kMeanLanes < p.elements;
    int64_t row = element, feature = p.width.split(row);
    T *column = static_cast<T *>(p.tokens) + row * p.capacity * width + feature;
    await_earlier_kernels();

    const T x = static_cast<const T *>(p.x)[element];
    const int64_t place = *length;
    if (writes && place < p.capacity) column[place * width] = x;
    if (!p.means || place >= p.capacity) return;
    int64_t block = place, earlier = p.key_block.split(block);
    A sum = 0;
    for (int64_t first = place - earlier + lane; first < place; first += kLoadsInFlight * kMeanLanes) {
        T loaded[kLoadsInFlight];
#pragma unroll
        for (int i = 0; i < kLoadsInFlight; i++) loaded[i] = column[min(first + i * kMeanLanes, place - 1) * width];
#pragma unroll
        for (int i = 0; i < kLoadsInFlight; i++) sum += first + i * kMeanLanes < place ? A(loaded[i]) : 0;
    }
    sum = warp_sum(sum, kMeanLanes) + A(x);
    if (writes) static_cast<T *>(p.means)[(row * p.blocks + block) * width + feature] = T(sum / A(earlier + 1));
}

}  // namespace

void append_token(const spk_cache_part *given, int count, sp_dtype dtype, spi_memory length) {
    Parts parts = {};
    int64_t most = 0;
    for (int i = 0; i < count; i++) {
        const spk_cache_part &p = given[i];
        parts.of[i] = {spi_address(p.tokens), spi_address(p.x),    spi_address(p.means),
                       p.rows * p.width,      p.capacity,          ceil_div(p.capacity, p.key_block),
                       Divisor(p.width),      Divisor(p.key_block)};
        most = spi_max(most, parts.of[i].elements);
    }
    with_float_type(dtype, [&](auto element) {
        launch_early(append_kernel<decltype(element)>, dim3(unsigned(ceil_div(most * kMeanLanes, kThreads)), count),
                     kThreads, parts, static_cast<const int64_t *>(spi_address(length)));
    });
}
