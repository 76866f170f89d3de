// Reduces the middle axis of a contiguous [outer, length, inner], in an order that depends on the shape alone.
//
// A pass cuts the length into chunks, and where there are several, another pass reduces their results. No thread takes
// more than a short run of elements, so rounding grows as in a tree. A `Reducer` has
//     State, identity(), combine(State, State),
//     lift(element, position)       the State of one element; given a State, it returns that
//     store(State, outer, inner)    stores a result
#pragma once
#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/warp.cuh"

constexpr int kReduceThreads = 256, kReduceBatch = 8;

// A block is (x: vectors across the inner axis, y: along the length, z: items). An item is (outer, chunk, tile of x).
struct ReducePass {
    int64_t length, inner, chunk_length, items;
    Divisor tiles, chunks;
};

template <int N, typename Reducer, typename T>
__global__ void __launch_bounds__(kReduceThreads)
    reduce_pass(Reducer reducer, const T *x, ReducePass pass, typename Reducer::State *partials) {
    using State = typename Reducer::State;
    __shared__ State shared[N][kReduceThreads];
    int lane = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
    for (int64_t first = int64_t(blockIdx.x) * blockDim.z; first < pass.items;
         first += int64_t(gridDim.x) * blockDim.z) {
        int64_t outer = first + threadIdx.z;
        int64_t column = (pass.tiles.split(outer) * blockDim.x + threadIdx.x) * N, chunk = pass.chunks.split(outer);
        bool active = first + threadIdx.z < pass.items && column < pass.inner;
        int64_t end = active ? min(pass.length, (chunk + 1) * pass.chunk_length) : 0;
        const T *top = x + outer * pass.length * pass.inner + column;

        State state[N];
#pragma unroll
        for (int i = 0; i < N; i++) state[i] = reducer.identity();
        for (int64_t row = chunk * pass.chunk_length + threadIdx.y; row < end; row += kReduceBatch * blockDim.y) {
            Vector<T, N> batch[kReduceBatch];
#pragma unroll
            for (int j = 0; j < kReduceBatch; j++)
                batch[j] = vector_at<N>(top + min(row + j * blockDim.y, end - 1) * pass.inner);
#pragma unroll
            for (int j = 0; j < kReduceBatch; j++) {
#pragma unroll
                for (int i = 0; i < N; i++)
                    if (row + j * blockDim.y < end)
                        state[i] = reducer.combine(state[i], reducer.lift(batch[j].at[i], row + j * blockDim.y));
            }
        }

        // In each round the upper half of the rows hands its states to the lower half.
        for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
#pragma unroll
            for (int i = 0; i < N; i++)
                if (threadIdx.y >= half && threadIdx.y < 2 * half) shared[i][lane] = state[i];
            __syncthreads();
#pragma unroll
            for (int i = 0; i < N; i++)
                if (threadIdx.y < half) state[i] = reducer.combine(state[i], shared[i][lane + half * blockDim.x]);
        }
        __syncthreads();
        if (!active || threadIdx.y > 0) continue;
#pragma unroll
        for (int i = 0; i < N; i++) {
            if (partials) {
                partials[(outer * pass.chunks.value + chunk) * pass.inner + column + i] = state[i];
            } else {
                reducer.store(state[i], outer, column + i);
            }
        }
    }
}

// Takes N elements in each access, which must divide the inner size. Later passes are small, and take one.
template <int N = 1, typename Reducer, typename T>
void reduce(Reducer reducer, const T *x, int64_t outer, int64_t length, int64_t inner) {
    using State = typename Reducer::State;
    if (outer == 0 || inner == 0) return;
    // Tiles are 128 bytes wide. With few columns in all, 32 bytes spread them over more threads.
    int tile_bytes = N == 1 && outer * inner <= 4096 ? 32 : 128;
    dim3 block;
    block.x = power_of_two_for(inner / N, int(spi_max(1, tile_bytes / (N * sizeof(T)))));
    block.y = power_of_two_for(ceil_div(length, kReduceBatch), kReduceThreads / block.x);
    block.z = unsigned(spi_min(64, kReduceThreads / (block.x * block.y)));
    int64_t tiles = ceil_div(inner / N, block.x), batches = ceil_div(length, block.y * kReduceBatch), chunks = 1;
    if (batches > 4) {
        int64_t to_fill_gpu = ceil_div(8 * sm_count(), outer * tiles);
        chunks = spi_max(spi_min(to_fill_gpu, batches), ceil_div(batches, 16));
    }
    int64_t chunk_length = spi_max(1, ceil_div(batches, chunks)) * block.y * kReduceBatch;
    chunks = spi_max(1, ceil_div(length, chunk_length));

    State *partials = nullptr;
    if (chunks > 1 && !(partials = scratch<State>(outer * chunks * inner))) return;
    ReducePass pass = {length, inner, chunk_length, outer * chunks * tiles, Divisor(tiles), Divisor(chunks)};
    launch(reduce_pass<N, Reducer, T>, grid_for(pass.items, block.z), block, 0, reducer, x, pass, partials);
    if (partials) reduce(reducer, partials, outer, chunks, inner);
}

// All of a Reducer that sums, but for `store`.
template <typename A>
struct Summing {
    using State = A;
    __device__ A identity() const { return 0; }
    __device__ A combine(A a, A b) const { return a + b; }
    template <typename T>
    __device__ A lift(T x, int64_t) const {
        return A(x);
    }
};

// Whether blocks may add their sums to the gradient in any order, which spares the reduction's launch. That is the case
// of a weight that is used again and again.
inline bool takes_sums_unordered(spk_gradient gradient) {
    return !spi_current_settings()->deterministic && (!gradient.memory.buffer || gradient.accumulate);
}

// For a `store`. Even where one thread alone adds to an element, an atomic spares it the wait for the old value.
template <typename A>
__device__ __forceinline__ void store_gradient(spk_gradient gradient, int64_t at, A sum) {
    A *to = static_cast<A *>(spi_address(gradient.memory));
    if (to && gradient.accumulate) atomicAdd(to + at, sum);
    if (to && !gradient.accumulate) to[at] = sum;
}
