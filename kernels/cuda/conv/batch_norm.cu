// Batch norm. Each pass is three kernels: blocks sum their share of the rows, a block for each channel finishes those
// sums, and the last writes the result. The first walks the rows backwards and the last forwards, so that each starts
// with what the kernel before it left in L2.
#include <float.h>

#include "kernels/batch_norm.h"
#include "kernels/cuda/conv/vectors.cuh"
#include "kernels/cuda/device/warp.cuh"

namespace {

constexpr int kThreads = 256, kBatch = 4;

template <typename T>
T *array(spi_memory memory) {
    return static_cast<T *>(spi_address(memory));
}

// The rows of the statistics. Normalised, x is (x unit - centre) scale + offset, as in kernels/norm.h.
enum { kUnit, kCentre, kScale, kOffset };

template <typename T, typename A = Acc<T>>
struct Norm {
    int64_t rows, channels;
    const T *x;
    const A *weight, *bias;
    A *statistics;
    bool training, relu;
    int chunks, lanes;  // the blocks that share a channel, and the rows that each takes at once

    __device__ A &statistic(int kind, int64_t channel) const { return statistics[kind * channels + channel]; }
    // Blocks take turns at the rows, from the last. This is the first that a chunk sums.
    __device__ int64_t first_row(int chunk) const { return rows - 1 - int64_t(chunk) * lanes; }
    __device__ int64_t rows_of(int chunk) const {
        int64_t round = int64_t(chunks) * lanes, rest = rows % round - int64_t(chunk) * lanes;
        return rows / round * lanes + min(max(rest, int64_t(0)), int64_t(lanes));
    }
};

// A block is (x: vectors of N channels, y: rows), and so is the grid.
template <int N>
__device__ __forceinline__ int64_t own_channel() {
    return grid_thread() * N;
}

// Calls use(at, load(at)) for the place of the thread's channels in each of its rows, with `Batch` loads in flight.
template <int N, int Batch, bool Backwards, typename T, typename Load, typename Use>
__device__ __forceinline__ void for_rows(const Norm<T> &norm, Load load, Use use) {
    int64_t round = gridDim.y * blockDim.y, row = blockIdx.y * blockDim.y + threadIdx.y;
    int64_t at = (Backwards ? norm.rows - 1 - row : row) * norm.channels + own_channel<N>();
    int64_t step = (Backwards ? -round : round) * norm.channels;
#pragma unroll 1
    for (; row < norm.rows; row += Batch * round, at += Batch * step) {
        decltype(load(at)) loaded[Batch];
#pragma unroll
        for (int j = 0; j < Batch; j++) loaded[j] = load(row + j * round < norm.rows ? at + j * step : at);
#pragma unroll
        for (int j = 0; j < Batch; j++)
            if (row + j * round < norm.rows) use(at + j * step, loaded[j]);
    }
}

// Adds up two sums a channel over the block's rows, into [channels, chunks].
template <int N, typename A>
__device__ __forceinline__ void store_parts(const A (&sums)[2][N], int64_t channels, Vector<A, 2> *parts) {
    __shared__ Vector<A, N> of_thread[2][kThreads];
    unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
    store_vector(of_thread[0][thread].at, sums[0]);
    store_vector(of_thread[1][thread].at, sums[1]);
    __syncthreads();
    int64_t channel = int64_t(blockIdx.x) * blockDim.x * N + thread;
    if (thread >= blockDim.x * N || channel >= channels) return;
    Vector<A, 2> total = {};
    for (unsigned y = 0; y < blockDim.y; y++)
        for (int i = 0; i < 2; i++) total.at[i] += of_thread[i][y * blockDim.x + thread / N].at[thread % N];
    parts[channel * gridDim.y + blockIdx.y] = total;
}

// What a thread knows of its channels: before the residual and the ReLU, y = deviation gain + shift.
template <int N, typename T, typename A = Acc<T>>
struct Channels {
    A unit[N], centre[N], gain[N], shift[N];

    __device__ explicit Channels(const Norm<T> &norm) {
        int64_t first = own_channel<N>();
        Packed<A, N> weight = packed_if<N>(norm.weight, first), bias = packed_if<N>(norm.bias, first);
        load_vector(unit, &norm.statistic(kUnit, first));
        load_vector(centre, &norm.statistic(kCentre, first));
        load_vector(gain, &norm.statistic(kScale, first));
        load_vector(shift, &norm.statistic(kOffset, first));
#pragma unroll
        for (int i = 0; i < N; i++) {
            A factor = norm.weight ? weight[i] : 1;
            gain[i] *= factor;
            shift[i] = fma(shift[i], factor, bias[i]);
        }
    }
    __device__ A deviation(int i, A x) const { return fma(x, unit[i], -centre[i]); }
    __device__ A result(int i, A x) const { return fma(deviation(i, x), gain[i], shift[i]); }
};

// ---- Forward ----

// Sums x and its square, both about the block's first row.
template <typename T, int N>
__global__ void __launch_bounds__(kThreads, 2) sum_moments(Norm<T> norm, Vector<Acc<T>, 2> *parts) {
    Acc<T> origin[N], sums[2][N] = {};
    if (own_channel<N>() < norm.channels) {
        load_vector(origin, norm.x + norm.first_row(blockIdx.y) * norm.channels + own_channel<N>());
        auto load = [&](int64_t at) { return packed_at<N>(norm.x + at); };
        for_rows<N, 2 * kBatch, true>(norm, load, [&](int64_t, Packed<T, N> x) {
#pragma unroll
            for (int i = 0; i < N; i++) {
                Acc<T> deviation = x[i] - origin[i];
                sums[0][i] += deviation;
                sums[1][i] += deviation * deviation;
            }
        });
    }
    store_parts(sums, norm.channels, parts);
}

// Finishes a channel's statistics, in f64.
template <typename T, typename A = Acc<T>>
__global__ void __launch_bounds__(kThreads) finish_statistics(Norm<T> norm, const Vector<A, 2> *parts, double eps,
                                                              A *running_mean, A *running_variance, double momentum) {
    for (int64_t channel = blockIdx.x; channel < norm.channels; channel += gridDim.x) {
        auto x = [&](int64_t row) { return double(A(norm.x[row * norm.channels + channel])); };
        // In the channel's unit, the mean is origin + rest.
        double unit = 1, origin = norm.training ? x(norm.rows - 1) : running_mean[channel], rest = 0, variance = 0;
        double sum = 0, squares = 0;
        auto find_moments = [&] {
            rest = block_sum(sum) / double(norm.rows);
            variance = block_sum(squares) / double(norm.rows) - rest * rest;
            if (variance < 0) variance = 0;
        };
        if (norm.training) {
            for (int chunk = threadIdx.x; chunk < norm.chunks; chunk += blockDim.x) {
                Vector<A, 2> part = parts[channel * norm.chunks + chunk];
                double apart = x(norm.first_row(chunk)) - origin, moved = apart * double(norm.rows_of(chunk));
                sum += part.at[0] + moved;
                squares += part.at[1] + apart * (2.0 * part.at[0] + moved);
            }
            find_moments();
        } else {
            variance = running_variance[channel];
        }
        // Where the squares have left the dtype's range, the channel is summed again in a unit that brings it near 1.
        if (norm.training && !(variance + eps > 0x1p-100 && variance + eps < 0x1p100)) {
            constexpr double kSmallest = sizeof(A) == 8 ? DBL_MIN : FLT_MIN;
            double largest = fmax(sqrt(eps), kSmallest);
            for (int64_t row = threadIdx.x; row < norm.rows; row += blockDim.x) largest = fmax(largest, fabs(x(row)));
            unit = ldexp(1.0, -ilogb(fmin(block_reduce(largest, Max()), 1 / kSmallest)));
            origin *= unit;
            sum = squares = 0;
            for (int64_t row = threadIdx.x; row < norm.rows; row += blockDim.x) {
                double deviation = x(row) * unit - origin;
                sum += deviation;
                squares += deviation * deviation;
            }
            find_moments();
        }
        if (threadIdx.x > 0) continue;
        A centre = A(origin + rest);
        double scale = rsqrt(variance + eps * unit * unit);
        norm.statistic(kUnit, channel) = A(unit);
        norm.statistic(kCentre, channel) = centre;
        norm.statistic(kScale, channel) = A(scale);
        norm.statistic(kOffset, channel) = A((centre - origin - rest) * scale);
        if (!norm.training || !running_mean) continue;
        double unbiased = variance / unit / unit * (double(norm.rows) / double(norm.rows - 1));
        running_mean[channel] = A((1 - momentum) * running_mean[channel] + momentum * ((origin + rest) / unit));
        running_variance[channel] = A((1 - momentum) * running_variance[channel] + momentum * unbiased);
    }
}

template <typename T, int N>
__global__ void __launch_bounds__(kThreads, 2) normalise(Norm<T> norm, const T *residual, T *y) {
    using A = Acc<T>;
    struct Loaded {
        Packed<T, N> x, residual;
    };
    if (own_channel<N>() >= norm.channels) return;
    Channels<N, T> channels(norm);
    auto load = [&](int64_t at) { return Loaded{packed_at<N>(norm.x + at), packed_if<N>(residual, at)}; };
    for_rows<N, 3 * kBatch / 2, false>(norm, load, [&](int64_t at, const Loaded &in) {
        A out[N];
#pragma unroll
        for (int i = 0; i < N; i++) {
            out[i] = channels.result(i, in.x[i]) + in.residual[i];
            if (norm.relu && out[i] < 0) out[i] = 0;
        }
        store_vector(y + at, out);
    });
}

// ---- Backward ----
//
// With z the normalised x, and g what the ReLU lets through of dy: dbias = sum of g, dweight = sum of g z, and
// dx = unit gain (g - mean(g) - z mean(g z)), in which the means count only in training.

template <int N, typename T, typename A = Acc<T>>
struct Upstream {
    Packed<T, N> x, dy, y;

    __device__ A passed(int i, const Norm<T> &norm, const Channels<N, T> &channels, bool has_y) const {
        return norm.relu && (has_y ? y[i] : channels.result(i, x[i])) <= 0 ? 0 : dy[i];
    }
};

// Sums g and g times the deviation, and stores g if that is the residual's gradient.
template <typename T, int N>
__global__ void __launch_bounds__(kThreads, 2)
    sum_gradients(Norm<T> norm, const T *dy, const T *y, T *dresidual, Vector<Acc<T>, 2> *parts) {
    Acc<T> sums[2][N] = {};
    if (own_channel<N>() < norm.channels) {
        Channels<N, T> channels(norm);
        auto load = [&](int64_t at) {
            return Upstream<N, T>{packed_at<N>(norm.x + at), packed_at<N>(dy + at), packed_if<N>(y, at)};
        };
        for_rows<N, kBatch, true>(norm, load, [&](int64_t at, const Upstream<N, T> &in) {
            Acc<T> g[N];
#pragma unroll
            for (int i = 0; i < N; i++) {
                g[i] = in.passed(i, norm, channels, y);
                sums[0][i] += g[i];
                sums[1][i] += g[i] * channels.deviation(i, in.x[i]);
            }
            if (dresidual) store_vector(dresidual + at, g);
        });
    }
    store_parts(sums, norm.channels, parts);
}

// Also leaves `line` [2, channels], such that mean(g) + z mean(g z) = line[0] + deviation line[1].
template <typename T, typename A = Acc<T>>
__global__ void __launch_bounds__(kThreads)
    finish_gradients(Norm<T> norm, const Vector<A, 2> *parts, A *dweight, A *dbias, A *line) {
    for (int64_t channel = blockIdx.x; channel < norm.channels; channel += gridDim.x) {
        A scale = norm.statistic(kScale, channel), offset = norm.statistic(kOffset, channel), g = 0, gz = 0;
        for (int chunk = threadIdx.x; chunk < norm.chunks; chunk += blockDim.x) {
            Vector<A, 2> part = parts[channel * norm.chunks + chunk];
            g += part.at[0];
            gz += part.at[1] * scale + part.at[0] * offset;
        }
        g = block_sum(g), gz = block_sum(gz);
        if (threadIdx.x > 0) continue;
        if (dweight) dweight[channel] = gz;
        if (dbias) dbias[channel] = g;
        line[channel] = (g + offset * gz) / A(norm.rows);
        line[norm.channels + channel] = scale * (gz / A(norm.rows));
    }
}

template <typename T, int N>
__global__ void __launch_bounds__(kThreads, 2)
    input_gradient(Norm<T> norm, const T *dy, const T *y, const Acc<T> *line, T *dx) {
    using A = Acc<T>;
    if (own_channel<N>() >= norm.channels) return;
    Channels<N, T> channels(norm);
    Packed<A, N> level = packed_if<N>(line, own_channel<N>()),
                 slope = packed_if<N>(line, norm.channels + own_channel<N>());
    auto load = [&](int64_t at) {
        return Upstream<N, T>{packed_at<N>(norm.x + at), packed_at<N>(dy + at), packed_if<N>(y, at)};
    };
    for_rows<N, kBatch, false>(norm, load, [&](int64_t at, const Upstream<N, T> &in) {
        A out[N];
#pragma unroll
        for (int i = 0; i < N; i++) {
            A g = in.passed(i, norm, channels, y);
            if (line) g -= level[i] + channels.deviation(i, in.x[i]) * slope[i];
            out[i] = g * channels.gain[i] * channels.unit[i];
        }
        store_vector(dx + at, out);
    });
}

// ---- Launches ----

template <typename T>
struct Plan {
    Norm<T> norm;
    dim3 grid, block;
    unsigned finishing_grid, finishing_block;

    Plan(const spk_batch_normalisation &b, int n) {
        using A = Acc<T>;
        int64_t vectors = b.channels / n, tiles = ceil_div(vectors, 32);
        block.x = unsigned(ceil_div(vectors, tiles));
        block.y = kThreads / block.x;
        int64_t at_once = (n == 1 ? 4 : 2) * sm_count();
        grid =
            dim3(unsigned(tiles), unsigned(spi_min(ceil_div(b.rows, block.y * kBatch), spi_max(at_once / tiles, 1))));
        finishing_grid = grid_for(b.channels, 1);
        finishing_block = unsigned(spi_min(round_up(grid.y, 32), kThreads));
        norm = {b.rows,     b.channels, array<T>(b.x), array<A>(b.weight), array<A>(b.bias), array<A>(b.statistics),
                b.training, b.relu,     int(grid.y),   int(block.y)};
    }
    Vector<Acc<T>, 2> *new_parts() const { return scratch<Vector<Acc<T>, 2>>(norm.channels * norm.chunks); }
};

// Calls body(element, n) with the widest access that the norm's arrays and these allow.
template <typename Body, typename... Memory>
void with_types(const spk_batch_normalisation &b, Body body, Memory... others) {
    with_vectors(b.dtype, b.channels,
                 {spi_address(b.x), spi_address(b.weight), spi_address(b.bias), spi_address(b.statistics),
                  spi_address(others)...},
                 body);
}

void forward(const spk_batch_normalisation *b, const spk_running_statistics *running, spi_memory residual,
             spi_memory y) {
    auto launch_as = [&](auto element, auto n) {
        using T = decltype(element);
        using A = Acc<T>;
        Plan<T> plan(*b, n.value);
        Vector<A, 2> *parts = nullptr;
        if (b->training && !(parts = plan.new_parts())) return;
        if (b->training) launch(sum_moments<T, n.value>, plan.grid, plan.block, 0, plan.norm, parts);
        launch(finish_statistics<T>, plan.finishing_grid, plan.finishing_block, 0, plan.norm, parts, b->eps,
               array<A>(running->mean), array<A>(running->variance), running->momentum);
        launch(normalise<T, n.value>, plan.grid, plan.block, 0, plan.norm, array<T>(residual), array<T>(y));
    };
    with_types(*b, launch_as, residual, y);
}

void backward(const spk_batch_normalisation *b, const spk_batch_norm_gradients *g) {
    auto launch_as = [&](auto element, auto n) {
        using T = decltype(element);
        using A = Acc<T>;
        Plan<T> plan(*b, n.value);
        T *dy = array<T>(g->dy), *y = array<T>(g->y), *dresidual = array<T>(g->dresidual);
        A *line = nullptr;
        if (b->training || dresidual || g->dweight.buffer || g->dbias.buffer) {
            Vector<A, 2> *parts = plan.new_parts();
            if (!parts || !(line = scratch<A>(2 * b->channels))) return;
            launch(sum_gradients<T, n.value>, plan.grid, plan.block, 0, plan.norm, dy, y, dresidual, parts);
            launch(finish_gradients<T>, plan.finishing_grid, plan.finishing_block, 0, plan.norm, parts,
                   array<A>(g->dweight), array<A>(g->dbias), line);
        }
        if (dresidual) dy = dresidual, y = nullptr, plan.norm.relu = false;  // which spares reading y again
        if (g->dx.buffer)
            launch(input_gradient<T, n.value>, plan.grid, plan.block, 0, plan.norm, dy, y, b->training ? line : nullptr,
                   array<T>(g->dx));
    };
    with_types(*b, launch_as, g->dy, g->y, g->dx, g->dresidual);
}

}  // namespace

const spk_batch_norm_kernels spk_batch_norm_cuda = {forward, backward};
