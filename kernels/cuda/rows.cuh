// For kernels that make a few passes over each row of a matrix. A team of blockDim.x threads takes a row, and a block
// has blockDim.y teams. Only the first pass comes from memory: the others find the row in the cache.
#pragma once
#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/warp.cuh"

constexpr int kMaxTeam = 512;

// Teams for rows of `vectors` accesses, of which a thread makes `batch` at once. A team is part of a warp, or whole
// warps.
inline dim3 teams_for(int64_t vectors, int batch) {
    int64_t wanted = ceil_div(vectors, batch);
    unsigned team = wanted <= 32 ? power_of_two_for(wanted, 32) : unsigned(spi_min(round_up(wanted, 32), kMaxTeam));
    return dim3(team, team < 256 ? 256 / team : 1);
}

// Calls body(row, length) for the team's rows. Teams of a block share barriers, so one that has run out of rows is
// called too, with a length of 0.
template <typename Body>
__device__ __forceinline__ void for_each_row(int64_t rows, int64_t length, Body body) {
    for (int64_t first = int64_t(blockIdx.x) * blockDim.y; first < rows; first += int64_t(gridDim.x) * blockDim.y) {
        int64_t row = first + threadIdx.y;
        body(min(row, rows - 1), row < rows ? length : 0);
    }
}

// Calls use(column, load(column)) for the thread's share of a row, N columns at a time, with `Batch` loads in flight.
template <int N, int Batch, typename Load, typename Use>
__device__ __forceinline__ void for_each_vector(int64_t length, Load load, Use use) {
    int step = blockDim.x * N;
#pragma unroll 1
    for (int64_t first = threadIdx.x * N; first < length; first += Batch * step) {
        decltype(load(first)) loaded[Batch];
        int last = int(min(length - N - first, int64_t(Batch) * step));
#pragma unroll
        for (int j = 0; j < Batch; j++) loaded[j] = load(first + min(j * step, last));
#pragma unroll
        for (int j = 0; j < Batch; j++)
            if (j * step <= last) use(first + j * step, loaded[j]);
    }
}

// The thread's share of a row, for several passes. If `Held`, it is at most one batch, which is loaded once and stays
// in registers.
template <int N, int Batch, bool Held, typename Load>
class RowShare {
   public:
    __device__ __forceinline__ RowShare(int64_t length, Load load) : length(length), load(load) {
#pragma unroll
        for (int j = 0; j < Batch && Held; j++)
            if (column(j) < int(length)) held[j] = load(column(j));
    }

    template <typename Use>
    __device__ __forceinline__ void for_each(Use use) const {
        if (!Held) for_each_vector<N, Batch>(length, load, use);
#pragma unroll
        for (int j = 0; j < Batch && Held; j++)
            if (column(j) < int(length)) use(column(j), held[j]);
    }

   private:
    __device__ static int column(int j) { return (j * blockDim.x + threadIdx.x) * N; }

    int64_t length;
    Load load;
    std::invoke_result_t<Load, int64_t> held[Batch];
};

template <typename A, typename B>
struct Both {
    A first;
    B second;
};

// Every thread of the block must call this, and each gets its team's result.
template <typename T, typename Op>
__device__ __forceinline__ T team_reduce(T value, Op op) {
    __shared__ T of_warp[kMaxTeam / 32];
    value = warp_reduce(value, op, blockDim.x);
    if (blockDim.x <= 32) return value;
    T *of_team = of_warp + threadIdx.y * (blockDim.x / 32);
    __syncthreads();  // an earlier call may still be reading
    if (threadIdx.x % 32 == 0) of_team[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_team[0];
#pragma unroll 1
    for (unsigned w = 1; w < blockDim.x / 32; w++) value = op(value, of_team[w]);
    return value;
}

// Whether any of the teams that go through team_reduce together says so. Every thread of the block must call this.
__device__ __forceinline__ bool any_team(bool vote) {
    return blockDim.x <= 32 ? __ballot_sync(kFullWarp, vote) != 0 : __syncthreads_or(vote) != 0;
}
