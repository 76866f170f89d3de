// Softmax and cross-entropy.
#include "kernels/cuda/device/ptx.cuh"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/rows.cuh"
#include "kernels/softmax.h"

namespace {

constexpr int kBatch = 4;

// For x <= 0. The rounding of the product grows with -x, where the result no longer counts.
__device__ inline float exp_below_one(float x) { return exp2_approx(x * 1.44269504f); }
__device__ inline double exp_below_one(double x) { return exp(x); }

// log(sum(exp(x))) = shift + log(sum). A row of nothing but -inf has 0 for both.
template <typename A>
struct Exponentials {
    A shift, sum;
};

// In one pass: a thread rescales its sum whenever its maximum rises. It also fills `copy`, unless that is NULL.
template <int N, typename T>
__device__ __forceinline__ Exponentials<Acc<T>> sum_exponentials(const T *row, int64_t length, T *copy = nullptr) {
    using A = Acc<T>;
    auto shift_for = [](A top) { return top == -INFINITY ? A(0) : top; };
    A top = -INFINITY, sum = 0;
    for_each_vector<N, kBatch>(
        length, [&](int64_t c) { return vector_at<N>(row + c); },
        [&](int64_t c, Vector<T, N> x) {
            if (copy) *reinterpret_cast<Vector<T, N> *>(copy + c) = x;
            A before = top;
#pragma unroll
            for (int i = 0; i < N; i++) top = max(top, A(x.at[i]));
            A shift = shift_for(top), fresh = 0;
#pragma unroll
            for (int i = 0; i < N; i++) fresh += exp_below_one(A(x.at[i]) - shift);
            sum = sum * exp_below_one(before - shift) + fresh;
        });
    A shift = shift_for(team_reduce(top, Max()));
    return {shift, team_reduce(sum * exp_below_one(top - shift), Sum())};
}

// to[c] = value(c, from[c]) along a row.
template <int N, typename T, typename Value>
__device__ __forceinline__ void map_row(T *to, const T *from, int64_t length, Value value) {
    for_each_vector<N, kBatch>(
        length, [&](int64_t c) { return vector_at<N>(from + c); },
        [&](int64_t c, Vector<T, N> x) {
            Acc<T> out[N];
#pragma unroll
            for (int i = 0; i < N; i++) out[i] = value(c + i, Acc<T>(x.at[i]));
            store_vector(to + c, out);
        });
}

template <int N, typename T>
__global__ void __launch_bounds__(kMaxTeam)
    softmax_forward(int64_t rows, int64_t width, const T *x, T *y, bool take_log) {
    using A = Acc<T>;
    for_each_row(rows, width, [&](int64_t row, int64_t length) {
        Exponentials<A> total = sum_exponentials<N>(x + row * width, length);
        A factor = total.sum == 0 ? 0 : take_log ? log(total.sum) : 1 / total.sum;
        map_row<N>(y + row * width, x + row * width, length, [&](int64_t, A value) {
            return take_log ? value - total.shift - factor : exp_below_one(value - total.shift) * factor;
        });
    });
}

template <int N, typename T>
__global__ void __launch_bounds__(kMaxTeam)
    softmax_backward(int64_t rows, int64_t width, const T *y, const T *dy, T *dx, bool take_log) {
    using A = Acc<T>;
    using Loaded = Both<Vector<T, N>, Vector<T, N>>;
    for_each_row(rows, width, [&](int64_t row, int64_t length) {
        auto load = [&](int64_t c) {
            return Loaded{vector_at<N>(y + row * width + c), vector_at<N>(dy + row * width + c)};
        };
        A sum = 0;
        for_each_vector<N, kBatch>(length, load, [&](int64_t, Loaded in) {
#pragma unroll
            for (int i = 0; i < N; i++) sum += A(in.second.at[i]) * (take_log ? 1 : A(in.first.at[i]));
        });
        sum = team_reduce(sum, Sum());
        for_each_vector<N, kBatch>(length, load, [&](int64_t c, Loaded in) {
            A out[N];
#pragma unroll
            for (int i = 0; i < N; i++) {
                A value = A(in.first.at[i]), upstream = A(in.second.at[i]);
                out[i] = take_log ? upstream - exp_below_one(value) * sum : value * (upstream - sum);
            }
            store_vector(dx + row * width + c, out);
        });
    });
}

template <typename A>
struct MeanLoss {
    struct State {
        A loss;  // times SPK_LOSS_UNIT
        int64_t count;
    };
    A *totals;
    int64_t divisor;

    __device__ State identity() const { return {0, 0}; }
    __device__ State lift(State state, int64_t) const { return state; }
    __device__ State combine(State a, State b) const { return {a.loss + b.loss, a.count + b.count}; }
    __device__ void store(State state, int64_t, int64_t) const {
        totals[0] = state.loss / A(divisor ? divisor : state.count) / SPK_LOSS_UNIT;
        totals[1] = A(state.count);
    }
};

// to = scale (softmax(from) - one_hot(target)) along a row, or zeros for a target that is no class.
template <int N, typename T, typename A>
__device__ __forceinline__ void store_logit_gradients(T *to, const T *from, int64_t length, int64_t target,
                                                      Vector<A, 2> statistics, A scale) {
    if (target < 0 || target >= length) return map_row<N>(to, from, length, [](int64_t, A) { return A(0); });
    for_each_vector<N, kBatch>(
        length, [&](int64_t c) { return vector_at<N>(from + c); },
        [&](int64_t c, Vector<T, N> x) {
            A out[N];
            int hot = uint64_t(target - c) < N ? int(target - c) : N;
#pragma unroll
            for (int i = 0; i < N; i++)
                out[i] = scale * (exp_below_one(A(x.at[i]) - statistics.at[0] - statistics.at[1]) - A(i == hot));
            store_vector(to + c, out);
        });
}

// With `gradients`, a second pass writes those of the summed loss. Long rows would leave the cache before it, so it
// finds them in shared memory if `kept`.
template <int N, typename T>
__global__ void __launch_bounds__(kMaxTeam, sizeof(T) == 8 ? 1 : 2)
    row_losses(int64_t rows, int64_t classes, const T *logits, spk_cross_entropy loss,
               typename MeanLoss<Acc<T>>::State *losses, T *gradients, bool kept) {
    using A = Acc<T>;
    T *copy = kept ? dynamic_shared<T>() + threadIdx.y * classes : nullptr;
    for_each_row(rows, 1, [&](int64_t row, bool present) {
        int64_t length = present ? classes : 0;
        const T *from = logits + row * classes;
        int64_t target = static_cast<const int64_t *>(spi_address(loss.target))[row];
        bool counts = target >= 0 && target < length;
        A chosen = counts && threadIdx.x == 0 ? A(from[target]) : 0;
        Exponentials<A> total = sum_exponentials<N>(from, counts ? classes : 0, copy);
        Vector<A, 2> statistics = {{total.shift, total.sum == 0 ? 0 : log(total.sum)}};
        if (gradients)
            store_logit_gradients<N>(gradients + row * classes, kept ? copy : from, length, target, statistics, A(1));
        if (!present || threadIdx.x > 0) return;
        if (!counts && target != SPK_IGNORED_TARGET)
            report_bad_index(static_cast<spi_device_state *>(spi_address(loss.state)), target, classes);
        static_cast<Vector<A, 2> *>(spi_address(loss.statistics))[row] = statistics;
        A gap = total.shift * SPK_LOSS_UNIT - chosen * SPK_LOSS_UNIT;
        losses[row] = {gap + statistics.at[1] * SPK_LOSS_UNIT, counts};
    });
}

template <int N, typename T>
__global__ void __launch_bounds__(kMaxTeam)
    logit_gradients(int64_t rows, int64_t classes, const T *logits, spk_cross_entropy loss, const Acc<T> *upstream,
                    T *dlogits) {
    using A = Acc<T>;
    A scale = *upstream / static_cast<const A *>(spi_address(loss.totals))[1];
    for_each_row(rows, classes, [&](int64_t row, int64_t length) {
        int64_t target = static_cast<const int64_t *>(spi_address(loss.target))[row];
        store_logit_gradients<N>(dlogits + row * classes, logits + row * classes, length, target,
                                 static_cast<const Vector<A, 2> *>(spi_address(loss.statistics))[row], scale);
    });
}

// Calls body(element, n, launch_rows), where n is the widest access that the rows of x and of the other arrays allow,
// and launch_rows(kernel, arguments...) launches kernel(rows, width, x, arguments...). A team gets `team_bytes` of
// shared memory.
template <typename Body>
void with_rows(const spi_view *x, const void *second, const void *third, Body body, size_t team_bytes = 0) {
    with_float_type(x->dtype, [&](auto element) {
        using T = decltype(element);
        constexpr int kWide = sizeof(T) == 8 ? 1 : 16 / sizeof(T);
        int64_t rows = x->size[0], width = x->size[1];
        bool wide =
            width % kWide == 0 && is_aligned(spk_data(x), 16) && is_aligned(second, 16) && is_aligned(third, 16);
        dim3 block = teams_for(wide ? width / kWide : width, kBatch);
        auto launch_rows = [&](auto kernel, auto... arguments) {
            launch(kernel, grid_for(rows, block.y), block, block.y * team_bytes, rows, width,
                   static_cast<const T *>(spk_data(x)), arguments...);
        };
        wide ? body(element, std::integral_constant<int, kWide>(), launch_rows)
             : body(element, std::integral_constant<int, 1>(), launch_rows);
    });
}

void forward(const spi_view *x, bool take_log, spi_memory y_memory) {
    void *y = spi_address(y_memory);
    with_rows(x, y, nullptr, [&](auto element, auto n, auto launch_rows) {
        using T = decltype(element);
        launch_rows(softmax_forward<n.value, T>, static_cast<T *>(y), take_log);
    });
}

void backward(const spi_view *y, bool take_log, spi_memory dy_memory, spi_memory dx_memory) {
    const void *dy = spi_address(dy_memory);
    void *dx = spi_address(dx_memory);
    with_rows(y, dy, dx, [&](auto element, auto n, auto launch_rows) {
        using T = decltype(element);
        launch_rows(softmax_backward<n.value, T>, static_cast<const T *>(dy), static_cast<T *>(dx), take_log);
    });
}

template <bool InPlace>
void cross_entropy(const spk_cross_entropy *loss) {
    constexpr size_t kLongRow = 16 << 10;
    size_t row_bytes = loss->logits->size[1] * sp_dtype_size(loss->logits->dtype);
    bool kept = InPlace && row_bytes >= kLongRow && row_bytes + 1024 <= shared_limit() / 2;  // two blocks share an SM
    with_rows(
        loss->logits, nullptr, nullptr,
        [&](auto element, auto n, auto launch_rows) {
            using T = decltype(element);
            int64_t rows = loss->logits->size[0];
            auto *losses = scratch<typename MeanLoss<Acc<T>>::State>(rows);
            if (!losses) return;
            launch_rows(row_losses<n.value, T>, *loss, losses,
                        InPlace ? static_cast<T *>(spk_data(loss->logits)) : nullptr, kept);
            reduce(MeanLoss<Acc<T>>{static_cast<Acc<T> *>(spi_address(loss->totals)), loss->divisor}, losses, 1, rows,
                   1);
        },
        kept ? row_bytes : 0);
}

void cross_entropy_backward(const spk_cross_entropy *loss, spi_memory upstream_memory, spi_memory dlogits_memory) {
    const void *upstream = spi_address(upstream_memory);
    void *dlogits = spi_address(dlogits_memory);
    with_rows(loss->logits, dlogits, nullptr, [&](auto element, auto n, auto launch_rows) {
        using T = decltype(element);
        launch_rows(logit_gradients<n.value, T>, *loss, static_cast<const Acc<T> *>(upstream),
                    static_cast<T *>(dlogits));
    });
}

}  // namespace

const spk_softmax_kernels spk_softmax_cuda = {forward, backward,           cross_entropy<false>, cross_entropy_backward,
                                              false,   cross_entropy<true>};
