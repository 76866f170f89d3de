// Convolution with a thread for each sum, for groups of few channels. A thread takes N channels of the result: one, or
// 16 bytes of them where each group has one channel on both sides.
#include "kernels/cuda/conv/conv.cuh"
#include "kernels/cuda/conv/vectors.cuh"
#include "kernels/pointwise.h"

namespace conv {
namespace {

constexpr int kThreads = 256;

struct Divisors {
    Divisor vectors, out, width, height;  // of the result

    Divisors(const Problem &p, int n)
        : vectors(p.groups * p.out / n), out(p.out), width(p.w.results), height(p.h.results) {}
    // The first of the source's channels that go into this one of the result.
    __device__ int64_t first_source(const Problem &p, int64_t channel) const {
        out.split(channel);
        return channel * p.in;
    }
};

template <int N, typename T>
__device__ __forceinline__ void add_products(Acc<T> (&sums)[N], const T *a, const T *b) {
    Packed<T, N> left = packed_at<N>(a), right = packed_at<N>(b);
#pragma unroll
    for (int i = 0; i < N; i++) sums[i] += left[i] * right[i];
}

// `weight` is [taps, in, groups * out].
template <typename T, int N>
__global__ void __launch_bounds__(kThreads) convolve(Problem p, Divisors by, const T *weight, Result result) {
    using A = Acc<T>;
    int64_t channels = p.groups * p.out, source_channels = p.groups * p.in, in = N > 1 ? 1 : p.in;
    for (int64_t item = grid_thread(); item < p.result_pixels() * by.vectors.value; item += grid_threads()) {
        int64_t image = item, channel = by.vectors.split(image) * N;
        int column = int(by.width.split(image)), row = int(by.height.split(image));
        Phase h(p.h, row % p.h.phases), w(p.w, column % p.w.phases);
        int top = row / p.h.phases * p.h.step + h.origin, left = column / p.w.phases * p.w.step + w.origin;
        const T *source = static_cast<const T *>(p.source) + by.first_source(p, channel);
        A sums[N] = {};
        for (int a = 0; a < h.taps; a++) {
            unsigned y = top + a * h.jump;
            if (y >= unsigned(p.h.sources)) continue;
            const T *line = source + (image * p.h.sources + y) * p.w.sources * source_channels;
            const T *tap = weight + (int64_t(h.first + a * p.h.period) * p.w.taps + w.first) * in * channels + channel;
            for (int b = 0; b < w.taps; b++, tap += p.w.period * in * channels) {
                unsigned x = left + b * w.jump;
                if (x >= unsigned(p.w.sources)) continue;
#pragma unroll 1
                for (int64_t c = 0; c < in; c++) add_products(sums, line + x * source_channels + c, tap + c * channels);
            }
        }
        T *to = static_cast<T *>(result.data) + item * N;
        Packed<T, N> old = packed_if<N>(result.accumulate ? to : nullptr, 0);
        Packed<A, N> bias = packed_if<N>(static_cast<const A *>(result.bias), channel);
#pragma unroll
        for (int i = 0; i < N; i++) sums[i] += bias[i] + old[i];
        store_vector(to, sums);
    }
}

// A thread sums one tap and source channel over a run of pixels. Its neighbours have the other taps, and so find its
// loads in the cache.
template <typename T, int N>
__global__ void __launch_bounds__(kThreads)
    sum_weight_parts(Problem p, Divisors by, const T *dy, int64_t run, int64_t runs, Acc<T> *parts) {
    int64_t channels = p.groups * p.out, filter = p.taps() * p.in;
    for (int64_t item = grid_thread(); item < runs * by.vectors.value * filter; item += grid_threads()) {
        int64_t k = item % filter, part = item / filter, channel = by.vectors.split(part) * N, tap = k / p.in;
        int top = p.h.origin + int(tap / p.w.taps) * p.h.jump, left = p.w.origin + int(tap % p.w.taps) * p.w.jump;
        const T *source = static_cast<const T *>(p.source) + by.first_source(p, channel) + k % p.in;
        int64_t image = part * run, end = min((part + 1) * run, p.result_pixels());
        int column = int(by.width.split(image)), row = int(by.height.split(image));
        Acc<T> sums[N] = {};
        for (int64_t pixel = part * run; pixel < end; pixel++) {
            unsigned y = top + row * p.h.step, x = left + column * p.w.step;
            if (y < unsigned(p.h.sources) && x < unsigned(p.w.sources))
                add_products(sums, source + ((image * p.h.sources + y) * p.w.sources + x) * (p.groups * p.in),
                             dy + pixel * channels + channel);
            if (++column == p.w.results) column = 0, row++;
            if (row == p.h.results) row = 0, image++;
        }
#pragma unroll
        for (int i = 0; i < N; i++) parts[(part * channels + channel + i) * filter + k] = sums[i];
    }
}

template <typename Body>
void with_types(const Problem &p, const void *result, const void *bias, Body body) {
    with_vectors(p.dtype, p.in == 1 && p.out == 1 ? p.groups : 1, {p.source, result, bias}, body);
}

}  // namespace

void convolve_directly(const Problem &p, const spi_view &weight, Result result) {
    int64_t channels = p.groups * p.out;
    void *memory = scratch<char>(spi_view_numel(&weight) * sp_dtype_size(p.dtype));
    if (!memory) return;
    spi_view packed = {spi_memory_at(memory),
                       p.dtype,
                       SP_CUDA,
                       4,
                       {p.groups, p.out, p.taps(), p.in},
                       {p.out, 1, p.in * channels, channels}};
    spk_map copy = {SPK_OP_copy, SPK_VALUE, spi_sum_dtype(p.dtype), &packed, {{&weight}}};
    spk_pointwise_cuda.map(&copy);
    with_types(p, result.data, result.bias, [&](auto element, auto n) {
        using T = decltype(element);
        launch(convolve<T, n.value>, grid_for(p.result_pixels() * channels / n.value, kThreads), kThreads, 0, p,
               Divisors(p, n.value), static_cast<const T *>(memory), result);
    });
}

Parts weight_parts_directly(const Problem &p, const void *dy) {
    Parts parts = {nullptr, 0, p.in};
    with_types(p, dy, nullptr, [&](auto element, auto n) {
        using T = decltype(element);
        int64_t weights = p.groups * p.out * p.taps() * p.in, threads = weights / n.value;
        int64_t run = spi_max(32, ceil_div(p.result_pixels(), ceil_div(4096 * sm_count(), threads)));
        parts.count = ceil_div(p.result_pixels(), run);
        Acc<T> *sums = scratch<Acc<T>>(parts.count * weights);
        if (sums && launch(sum_weight_parts<T, n.value>, grid_for(parts.count * threads, kThreads), kThreads, 0, p,
                           Divisors(p, n.value), static_cast<const T *>(dy), run, parts.count, sums))
            parts.sums = sums;
    });
    return parts;
}

}  // namespace conv
