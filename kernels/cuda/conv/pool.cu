// Max and average pooling. A thread takes N channels of one pixel of its result, so the backward pass needs no atomics.
#include "kernels/cuda/conv/vectors.cuh"
#include "kernels/pool.h"

namespace {

constexpr int kThreads = 256;

struct Span {
    int first, end;
};

struct Axis {
    int in, out, taps, stride, padding;

    explicit Axis(spk_window_axis axis)
        : in(int(axis.in)),
          out(int(axis.out)),
          taps(int(axis.taps)),
          stride(int(axis.stride)),
          padding(int(axis.padding)) {}
    __device__ Span inputs_of(int output) const {
        int first = output * stride - padding;
        return {max(first, 0), min(first + taps, in)};
    }
    __device__ Span outputs_of(int input) const {
        int padded = input + padding;
        return {padded < taps ? 0 : (padded - taps) / stride + 1, min(padded / stride + 1, out)};
    }
};

struct Pool {
    Axis h, w;
    int64_t channels, items;
    Divisor vectors, width, height;  // of the pass's result
    bool by_max;
    int *winners;
};

// Calls body(place in the result, image, row, column, channel) for the thread's items.
template <int N, typename Body>
__device__ __forceinline__ void for_items(const Pool &p, Body body) {
    for (int64_t item = grid_thread(); item < p.items; item += grid_threads()) {
        int64_t image = item, channel = p.vectors.split(image) * N;
        int column = int(p.width.split(image)), row = int(p.height.split(image));
        body(item * N, image, row, column, channel);
    }
}

template <typename T, int N>
__global__ void __launch_bounds__(kThreads) pool_forward(Pool p, const T *x, T *y) {
    using A = Acc<T>;
    for_items<N>(p, [&](int64_t at, int64_t image, int row, int column, int64_t channel) {
        Span rows = p.h.inputs_of(row), columns = p.w.inputs_of(column);
        const T *pixels = x + image * p.h.in * p.w.in * p.channels + channel;
        A results[N];
        int winners[N];
#pragma unroll
        for (int i = 0; i < N; i++)
            results[i] = p.by_max ? -INFINITY : 0, winners[i] = rows.first * p.w.in + columns.first;
        // Loads go four at a time.
        constexpr int kBatch = 4;
        for (int r = rows.first, c = columns.first; r < rows.end;) {
            int places[kBatch];
            Packed<T, N> loaded[kBatch];
#pragma unroll
            for (int j = 0; j < kBatch; j++) {
                places[j] = r < rows.end ? r * p.w.in + c : -1;
                if (places[j] >= 0) loaded[j] = packed_at<N>(pixels + places[j] * p.channels);
                if (++c == columns.end) c = columns.first, r++;
            }
#pragma unroll
            for (int j = 0; j < kBatch; j++) {
                if (places[j] < 0) break;
#pragma unroll
                for (int i = 0; i < N; i++) {
                    A value = loaded[j][i];
                    if (!p.by_max) results[i] += value;
                    if (p.by_max && (value > results[i] || value != value)) results[i] = value, winners[i] = places[j];
                }
            }
        }
#pragma unroll
        for (int i = 0; i < N; i++)
            if (!p.by_max) results[i] /= A(p.h.taps) * p.w.taps;
        store_vector(y + at, results);
        if (p.by_max && p.winners) store_vector(p.winners + at, winners);
    });
}

template <typename T, int N>
__global__ void __launch_bounds__(kThreads) pool_backward(Pool p, const T *dy, T *dx) {
    using A = Acc<T>;
    A share = p.by_max ? 1 : 1 / (A(p.h.taps) * p.w.taps);
    for_items<N>(p, [&](int64_t at, int64_t image, int row, int column, int64_t channel) {
        Span rows = p.h.outputs_of(row), columns = p.w.outputs_of(column);
        A sums[N] = {};
        for (int r = rows.first; r < rows.end; r++) {
#pragma unroll 1
            for (int c = columns.first; c < columns.end; c++) {
                int64_t output = ((image * p.h.out + r) * p.w.out + c) * p.channels + channel;
                Packed<T, N> upstream = packed_at<N>(dy + output);
                int winners[N] = {};
                if (p.by_max) load_vector(winners, p.winners + output);
#pragma unroll
                for (int i = 0; i < N; i++)
                    if (!p.by_max || winners[i] == row * p.w.in + column) sums[i] += upstream[i] * share;
            }
        }
        store_vector(dx + at, sums);
    });
}

template <bool Backward>
void launch_pass(const spk_pooling *pool, spi_memory from, spi_memory to) {
    Axis h(pool->window.h), w(pool->window.w);
    int height = Backward ? h.in : h.out, width = Backward ? w.in : w.out;
    int *winners = static_cast<int *>(spi_address(pool->winners));
    with_vectors(pool->dtype, pool->channels, {spi_address(from), spi_address(to), winners}, [&](auto element, auto n) {
        using T = decltype(element);
        int64_t vectors = pool->channels / n.value, items = pool->window.batch * height * width * vectors;
        Pool p = {h,      w, pool->channels, items, Divisor(vectors), Divisor(width), Divisor(height), pool->by_max,
                  winners};
        launch(Backward ? pool_backward<T, n.value> : pool_forward<T, n.value>, grid_for(items, kThreads), kThreads, 0,
               p, static_cast<const T *>(spi_address(from)), static_cast<T *>(spi_address(to)));
    });
}

}  // namespace

const spk_pool_kernels spk_pool_cuda = {launch_pass<false>, launch_pass<true>};
