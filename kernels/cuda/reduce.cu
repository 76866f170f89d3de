// Sums and extremes.
#include "kernels/arithmetic.h"
#include "kernels/cuda/entries.cuh"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/rows.cuh"
#include "kernels/reduce.h"

namespace {

constexpr int kBatch = 4, kLongestForThread = 8, kLongestForTeam = 1 << 15;

// A thread takes a row of a few elements.
template <typename Reducer, typename T>
__global__ void reduce_short_rows(Reducer reducer, const T *x, int64_t rows, int width) {
#pragma unroll 1
    for (int64_t row = grid_thread(); row < rows; row += grid_threads()) {
        typename Reducer::State state = reducer.identity();
#pragma unroll 1
        for (int c = 0; c < width; c += 2) {
            T first = x[row * width + c], second = x[row * width + min(c + 1, width - 1)];
            state = reducer.combine(state, reducer.lift(first, c));
            if (c + 1 < width) state = reducer.combine(state, reducer.lift(second, c + 1));
        }
        reducer.store(state, row, 0);
    }
}

// A team takes a longer one.
template <int N, typename Reducer, typename T>
__global__ void __launch_bounds__(kMaxTeam) reduce_rows(Reducer reducer, const T *x, int64_t rows, int64_t width) {
    using State = typename Reducer::State;
    for_each_row(rows, width, [&](int64_t row, int64_t length) {
        State state = reducer.identity();
        for_each_vector<N, kBatch>(
            length, [&](int64_t c) { return vector_at<N>(x + row * width + c); },
            [&](int64_t c, Vector<T, N> loaded) {
#pragma unroll
                for (int i = 0; i < N; i++) state = reducer.combine(state, reducer.lift(loaded.at[i], c + i));
            });
        state = team_reduce(state, [&](State a, State b) { return reducer.combine(a, b); });
        if (length && threadIdx.x == 0) reducer.store(state, row, 0);
    });
}

// Chooses the kernel, and how many elements it takes in an access: N, or 1.
template <int N, typename Reducer, typename T>
void reduce_middle_axis(Reducer reducer, const T *x, const spk_reduction &shape) {
    bool wide = is_aligned(x, N * sizeof(T)) && (shape.inner == 1 ? shape.length : shape.inner) % N == 0;
    if (shape.inner == 1 && shape.length <= kLongestForThread) {
        launch(reduce_short_rows<Reducer, T>, grid_for(shape.outer, 256), 256, 0, reducer, x, shape.outer,
               int(shape.length));
        return;
    }
    if constexpr (sizeof(typename Reducer::State) <= 8) {  // what a shuffle moves
        if (shape.inner == 1 && shape.length <= kLongestForTeam) {
            // Where the rows alone fill the GPU, smaller teams spend less on meeting.
            int64_t vectors = wide ? shape.length / N : shape.length;
            dim3 block = teams_for(vectors, vectors >= 512 && shape.outer >= 16 * sm_count() ? 4 * kBatch : kBatch);
            launch(wide ? reduce_rows<N, Reducer, T> : reduce_rows<1, Reducer, T>, grid_for(shape.outer, block.y),
                   block, 0, reducer, x, shape.outer, shape.length);
            return;
        }
    }
    (wide && shape.inner > 1 ? reduce<N, Reducer, T> : reduce<1, Reducer, T>)(reducer, x, shape.outer, shape.length,
                                                                              shape.inner);
}

template <typename A>
struct ScaledSum : Summing<A> {
    A *out;
    int64_t inner;
    double scale;
    bool accumulate;

    __device__ void store(A sum, int64_t outer, int64_t column) const {
        if constexpr (std::is_floating_point_v<A>) sum = A(sum * scale);
        A &result = out[outer * inner + column];
        result = accumulate ? result + sum : sum;
    }
};

void sum(const spk_reduction *reduction, double scale, bool accumulate, spi_memory out_memory) {
    void *out = spi_address(out_memory);
    with_number_type(reduction->dtype, [&](auto element) {
        using T = decltype(element);
        constexpr int N = sizeof(T) == 8 ? 1 : 16 / sizeof(T);
        const T *x = static_cast<const T *>(spi_address(reduction->x));
        ScaledSum<Acc<T>> reducer = {{}, static_cast<Acc<T> *>(out), reduction->inner, scale, accumulate};
        reduce_middle_axis<N>(reducer, x, *reduction);
    });
}

// The least entry, of keys that put NaN first.
template <typename T, typename Entry>
struct Extreme {
    using State = Entry;
    const T *x;
    T *values;
    int64_t *positions, length, inner;
    bool smallest;

    __device__ State identity() const { return ~State(0); }
    __device__ State lift(State state, int64_t) const { return state; }
    __device__ State lift(T value, int64_t position) const {
        return make_entry<Entry>(spk_isnan(Acc<T>(value)) ? 0 : key_of(value, !smallest), position);
    }
    __device__ State combine(State a, State b) const { return b < a ? b : a; }
    __device__ void store(State state, int64_t outer, int64_t column) const {
        if (positions) positions[outer * inner + column] = position_of(state);
        if (values) values[outer * inner + column] = x[(outer * length + position_of(state)) * inner + column];
    }
};

void extreme(const spk_reduction *reduction, bool smallest, spi_memory values, spi_memory positions) {
    with_number_type(reduction->dtype, [&](auto element) {
        using T = decltype(element);
        const T *x = static_cast<const T *>(spi_address(reduction->x));
        auto reducer_for = [&](auto entry) {
            return Extreme<T, decltype(entry)>{x,
                                               static_cast<T *>(spi_address(values)),
                                               static_cast<int64_t *>(spi_address(positions)),
                                               reduction->length,
                                               reduction->inner,
                                               smallest};
        };
        if (reduction->length > kLongestRow)
            return reduce_middle_axis<1>(reducer_for(EntryOf<double>()), x, *reduction);
        reduce_middle_axis<sizeof(T) == 8 ? 1 : 4>(reducer_for(EntryOf<T>()), x, *reduction);
    });
}

}  // namespace

const spk_reduce_kernels spk_reduce_cuda = {sum, extreme};
