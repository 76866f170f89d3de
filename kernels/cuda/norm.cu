// LayerNorm and RMSNorm.
#include <float.h>

#include <initializer_list>

#include "kernels/cuda/device/early_launch.cuh"
#include "kernels/cuda/device/ptx.cuh"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/rows.cuh"
#include "kernels/norm.h"

namespace {

constexpr int kForwardBatch = 4, kHeldBatch = 6, kBackwardBatch = 2;

template <typename A>
struct alignas(16) Statistics {
    A unit, centre, scale, offset;

    __device__ A normalised(A x) const { return (x * unit - centre) * scale + offset; }
};

template <typename X>
struct Rows {
    int64_t count, width;
    const X *x;
    const Acc<X> *weight, *bias;
    Statistics<Acc<X>> *statistics;
    bf16 *rounded;
    Acc<X> eps, root_eps;
    bool centred;

    // Rows are taken backwards. Other kernels go forwards, so each then starts on rows that are still in L2.
    __device__ int64_t latest_first(int64_t turn) const { return count - 1 - turn; }
};

template <typename X>
Rows<X> rows_of(const spk_normalisation &norm) {
    using A = Acc<X>;
    return {norm.x->size[0],
            norm.x->size[1],
            static_cast<const X *>(spk_data(norm.x)),
            static_cast<const A *>(spi_address(norm.weight)),
            static_cast<const A *>(spi_address(norm.bias)),
            static_cast<Statistics<A> *>(spi_address(norm.statistics)),
            static_cast<bf16 *>(spi_address(norm.rounded)),
            A(norm.eps),
            A(sqrt(norm.eps)),
            norm.centred};
}

// N values of an optional array.
template <int N, typename T>
__device__ __forceinline__ Vector<T, N> vector_or(const T *array, int64_t offset, float otherwise) {
    Vector<T, N> vector;
#pragma unroll
    for (int i = 0; i < N; i++) vector.at[i] = T(otherwise);
    return array ? vector_at<N>(array + offset) : vector;
}

// The statistics of a row that is not ordinary. Like team_reduce, it is for all teams that share a warp or a barrier.
template <typename X, typename A = Acc<X>>
__device__ __forceinline__ Statistics<A> measure_far_row(const Rows<X> &rows, const X *x, int64_t length) {
    constexpr A kSmallest = sizeof(A) == 8 ? DBL_MIN : FLT_MIN;
    auto fold = [&](auto op, auto term) {
        A total = 0;
#pragma unroll 1
        for (int64_t c = threadIdx.x; c < length; c += blockDim.x) total = op(total, term(A(x[c])));
        return team_reduce(total, op);
    };
    A largest = max(fold(Max(), [](A value) { return fabs(value); }), max(rows.root_eps, kSmallest));
    A unit = ldexp(A(1), -ilogb(min(largest, 1 / kSmallest))), centre = 0, rest = 0;
    // Two passes find the number nearest to the mean, and a third what is left of it.
#pragma unroll 1
    for (int pass = 0; rows.centred && pass < 3; pass++) {
        centre += rest;
        rest = fold(Sum(), [&](A value) { return value * unit - centre; }) / A(rows.width);
    }
    A squares = fold(Sum(), [&](A value) {
        A deviation = value * unit - centre - rest;
        return deviation * deviation;
    });
    // Only eps scales a constant row, and in the row's unit it might underflow.
    if (squares == 0) return {1, centre / unit, 1 / rows.root_eps, 0};
    A scale = rsqrt(squares / A(rows.width) + (rows.root_eps * unit) * (rows.root_eps * unit));
    return {unit, centre, scale, -rest * scale};
}

template <int N, bool Held, typename X, typename Y>
__global__ void __launch_bounds__(kMaxTeam) norm_forward(Rows<X> rows, Y *y) {
    using A = Acc<X>;
    A share = 1 / A(rows.width);
    for_each_row(rows.count, rows.width, [&](int64_t row, int64_t length) {
        row = rows.latest_first(row);
        auto load = [&](int64_t c) { return vector_at<N>(rows.x + row * rows.width + c); };
        RowShare<N, Held ? kHeldBatch : kForwardBatch, Held, decltype(load)> own(length, load);
        A mean = 0, squares = 0;
        if (rows.centred) {
            own.for_each([&](int64_t, Vector<X, N> x) {
#pragma unroll
                for (int i = 0; i < N; i++) mean += A(x.at[i]);
            });
            mean = team_reduce(mean, Sum()) / A(rows.width);
        }
        own.for_each([&](int64_t, Vector<X, N> x) {
#pragma unroll
            for (int i = 0; i < N; i++) squares += (A(x.at[i]) - mean) * (A(x.at[i]) - mean);
        });
        A spread = team_reduce(squares, Sum()) * share + rows.eps;
        Statistics<A> statistics = {1, mean, rsqrt(spread), 0};
        bool far = length > 0 && !SPK_IS_ORDINARY_ROW(mean, spread);
        if (any_team(far)) {
            Statistics<A> exact = measure_far_row(rows, rows.x + row * rows.width, far ? length : 0);
            if (far) statistics = exact;
        }
        if (length > 0 && threadIdx.x == 0) rows.statistics[row] = statistics;
        own.for_each([&](int64_t c, Vector<X, N> x) {
            Vector<A, N> weight = vector_or<N>(rows.weight, c, 1), bias = vector_or<N>(rows.bias, c, 0);
            A out[N];
#pragma unroll
            for (int i = 0; i < N; i++) out[i] = statistics.normalised(A(x.at[i])) * weight.at[i] + bias.at[i];
            store_vector(y + row * rows.width + c, out);
            if (rows.rounded) store_vector(rows.rounded + row * rows.width + c, out);
        });
    });
}

// A single row, as in decoding. A thread takes four columns, and has all its loads in flight at once.
template <typename Y>
__global__ void __launch_bounds__(kMaxTeam) norm_one_row(Rows<float> rows, Y *y) {
    const int width = int(rows.width), column = min(4 * int(threadIdx.x), width - 4);
    const bool is_own = 4 * int(threadIdx.x) < width;
    const float share = 1 / float(width);
    if (threadIdx.x < 2 && (threadIdx.x ? rows.bias : rows.weight))
        prefetch_to_l2(threadIdx.x ? rows.bias : rows.weight, 4 * width);
    await_earlier_kernels();

    const Vector<float> x = vector_at<4>(rows.x + column), weight = vector_or<4>(rows.weight, column, 1),
                        bias = vector_or<4>(rows.bias, column, 0);
    __shared__ float of_warp[2][kMaxTeam / 32];
    auto mean_of = [&](float *sums, float own) {
        own = warp_sum(is_own ? own : 0);
        if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = own;
        __syncthreads();
        return warp_sum(threadIdx.x % 16 < blockDim.x / 32 ? sums[threadIdx.x % 16] : 0, kMaxTeam / 32) * share;
    };
    const float mean = rows.centred ? mean_of(of_warp[0], x.at[0] + x.at[1] + (x.at[2] + x.at[3])) : 0;
    float squares = 0, out[4];
#pragma unroll
    for (float value : x.at) squares += (value - mean) * (value - mean);
    const float spread = mean_of(of_warp[1], squares) + rows.eps;
    Statistics<float> statistics = {1, mean, rsqrtf(spread), 0};
    if (__builtin_expect(!SPK_IS_ORDINARY_ROW(mean, spread), 0)) statistics = measure_far_row(rows, rows.x, width);
#pragma unroll
    for (int i = 0; i < 4; i++) out[i] = statistics.normalised(x.at[i]) * weight.at[i] + bias.at[i];
    if (is_own) store_vector(y + column, out);
    if (is_own && rows.rounded) store_vector(rows.rounded + column, out);
    if (threadIdx.x == 0) *rows.statistics = statistics;
}

template <typename A>
struct ParameterGradients : Summing<A> {
    spk_gradient dweight, dbias;
    int64_t width;

    __device__ void store(A sum, int64_t, int64_t column) const {
        spk_gradient gradient = column < width ? dweight : dbias;
        store_gradient(gradient, column < width ? column : column - width, sum);
    }
};

// With z the normalised x and g = dy weight: dx = unit scale (g - mean(g) - z mean(g z)), dweight = sum of dy z, and
// dbias = sum of dy. A thread keeps to its own columns, so each team sums the last two without atomics, in shared
// memory. The block's totals go to `partials` [blocks, 2, width], where a row too wide for shared memory sums at once,
// or without `partials` to the gradients.
template <int N, typename X, typename Y>
__global__ void __launch_bounds__(kMaxTeam, sizeof(X) == 8 ? 1 : 2)
    norm_backward(Rows<X> rows, const Y *dy, X *dx, const X *addend, ParameterGradients<Acc<X>> gradients,
                  Acc<X> *partials, bool in_shared) {
    using A = Acc<X>;
    struct Loaded {
        Vector<X, N> x, dx;
        Vector<Y, N> dy;
    };
    int64_t width = rows.width;
    A *totals = partials + blockIdx.x * 2 * width, share = 1 / A(width);
    A *sums = in_shared ? dynamic_shared<A>() + threadIdx.y * 2 * width : totals;
    for (int64_t c = threadIdx.x; c < 2 * width; c += blockDim.x) sums[c] = 0;
    __syncthreads();

    for_each_row(rows.count, width, [&](int64_t row, int64_t length) {
        row = rows.latest_first(row);
        Statistics<A> s = rows.statistics[row];
        A mean_g = 0, mean_gz = 0;
        const X *old_dx = nullptr;  // only the second pass reads it
        auto load = [&](int64_t c) {
            c += row * width;
            return Loaded{vector_at<N>(rows.x + c), vector_or<N>(old_dx, c, 0), vector_at<N>(dy + c)};
        };
        for_each_vector<N, kBackwardBatch>(length, load, [&](int64_t c, Loaded in) {
            Vector<A, N> weight = vector_or<N>(rows.weight, c, 1), dweight = vector_at<N>(sums + c),
                         dbias = vector_at<N>(sums + width + c);
#pragma unroll
            for (int i = 0; i < N; i++) {
                A z = s.normalised(A(in.x.at[i])), upstream = A(in.dy.at[i]);
                mean_g += upstream * weight.at[i];
                mean_gz += upstream * weight.at[i] * z;
                dweight.at[i] += upstream * z;
                dbias.at[i] += upstream;
            }
            store_vector(sums + c, dweight.at);
            store_vector(sums + width + c, dbias.at);
        });
        if (!dx) return;
        mean_g = rows.centred ? team_reduce(mean_g, Sum()) * share : 0;
        mean_gz = team_reduce(mean_gz, Sum()) * share;
        A level = mean_g + s.offset * mean_gz, slope = s.scale * mean_gz, factor = s.unit * s.scale;
        old_dx = addend;
        for_each_vector<N, kBackwardBatch>(length, load, [&](int64_t c, Loaded in) {
            Vector<A, N> weight = vector_or<N>(rows.weight, c, 1);
            A out[N];
#pragma unroll
            for (int i = 0; i < N; i++) {
                A deviation = A(in.x.at[i]) * s.unit - s.centre;
                out[i] = A(in.dx.at[i]) + factor * (A(in.dy.at[i]) * weight.at[i] - level - deviation * slope);
            }
            store_vector(dx + row * width + c, out);
            if (rows.rounded) store_vector(rows.rounded + row * width + c, out);
        });
    });

    __syncthreads();
    for (int64_t c = threadIdx.y * blockDim.x + threadIdx.x; in_shared && c < 2 * width; c += blockDim.x * blockDim.y) {
        A total = 0;
        for (unsigned team = 0; team < blockDim.y; team++) total += dynamic_shared<A>()[team * 2 * width + c];
        if (partials) totals[c] = total;
        if (!partials) gradients.store(total, 0, c);
    }
}

// Calls body(x element, y element, n), where n is the widest access that the arrays allow.
template <typename Body>
void with_types(const spk_normalisation &norm, const spi_view *y, const void *dx, Body body) {
    std::integral_constant<int, 1> one;
    if (y->dtype == SP_F64) return body(double(), double(), one);
    bool wide = y->size[1] % 4 == 0;
    for (const void *data : std::initializer_list<const void *>{spk_data(norm.x), spi_address(norm.weight),
                                                                spi_address(norm.bias), spk_data(y), dx})
        wide = wide && is_aligned(data, 16);
    auto with_width = [&](auto x, auto y) { wide ? body(x, y, std::integral_constant<int, 4>()) : body(x, y, one); };
    auto with_y = [&](auto x) { y->dtype == SP_F32 ? with_width(x, float()) : with_width(x, bf16()); };
    norm.x->dtype == SP_F32 ? with_y(float()) : with_y(bf16());
}

void forward(const spk_normalisation *norm, const spi_view *y) {
    with_types(*norm, y, nullptr, [&](auto x_element, auto y_element, auto n) {
        using X = decltype(x_element);
        using Y = decltype(y_element);
        if constexpr (std::is_same_v<X, float> && n.value == 4) {
            if (y->size[0] == 1 && y->size[1] > 0 && y->size[1] <= 4 * kMaxTeam)
                return (void)launch_early(norm_one_row<Y>, 1, unsigned(round_up(y->size[1] / 4, 32)), rows_of<X>(*norm),
                                          static_cast<Y *>(spk_data(y)));
        }
        Rows<X> rows = rows_of<X>(*norm);
        // A row that takes a warp or more is read once, if it fits the registers.
        constexpr bool kCanHold = n.value > 1;
        bool held =
            kCanHold && rows.width > 32 * kForwardBatch * n.value && rows.width <= kMaxTeam * kHeldBatch * n.value;
        dim3 block = teams_for(rows.width / n.value, held ? kHeldBatch : kForwardBatch);
        launch(held ? norm_forward<n.value, kCanHold, X, Y> : norm_forward<n.value, false, X, Y>,
               grid_for(rows.count, block.y), block, 0, rows, static_cast<Y *>(spk_data(y)));
    });
}

void backward(const spk_normalisation *norm, const spi_view *dy, spk_gradient dx, spk_gradient dweight,
              spk_gradient dbias) {
    with_types(*norm, dy, spi_address(dx.memory), [&](auto x_element, auto y_element, auto n) {
        using X = decltype(x_element);
        using Y = decltype(y_element);
        using A = Acc<X>;
        Rows<X> rows = rows_of<X>(*norm);
        dim3 block = teams_for(rows.width / n.value, kBackwardBatch);
        unsigned blocks = grid_for(rows.count, block.y, 1024 / (block.x * block.y));  // as many as run at once
        size_t shared_bytes = block.y * 2 * rows.width * sizeof(A);
        bool in_shared = shared_bytes <= shared_limit() / 4;
        bool unordered = in_shared && takes_sums_unordered(dweight) && takes_sums_unordered(dbias);
        A *partials = nullptr;
        if (!unordered && !(partials = scratch<A>(blocks * 2 * rows.width))) return;
        ParameterGradients<A> gradients = {{}, dweight, dbias, rows.width};
        launch(norm_backward<n.value, X, Y>, blocks, block, in_shared ? shared_bytes : 0, rows,
               static_cast<const Y *>(spk_data(dy)), static_cast<X *>(spi_address(dx.memory)),
               static_cast<const X *>(spi_address(dx.accumulate ? dx.memory : norm->addend)), gradients, partials,
               in_shared);
        if (!unordered && (dweight.memory.buffer || dbias.memory.buffer))
            reduce(gradients, partials, 1, blocks, 2 * rows.width);
    });
}

}  // namespace

const spk_norm_kernels spk_norm_cuda = {forward, backward};
