// A thread's place in its warp, and reductions over a warp or a block. All its threads must call those, and all get the
// same bits.
#pragma once
#include <cuda_runtime.h>

constexpr unsigned kFullWarp = 0xffffffffu;

__device__ __forceinline__ int lane_id() { return threadIdx.x % 32; }
__device__ __forceinline__ int warp_id() { return threadIdx.x / 32; }
// The same as warp_id, but the shuffle shows the compiler that the lanes agree. What follows from it, such as a wgmma
// descriptor, can then stay in uniform registers.
__device__ __forceinline__ int warp_index() { return __shfl_sync(kFullWarp, threadIdx.x / 32, 0); }

struct Sum {
    template <typename T>
    __device__ T operator()(T a, T b) const {
        return a + b;
    }
};
struct Max {  // passes over NaN
    template <typename T>
    __device__ T operator()(T a, T b) const {
        return max(a, b);
    }
};

// Over each aligned group of `width` lanes, a power of two.
template <typename T, typename Op>
__device__ __forceinline__ T warp_reduce(T value, Op op, int width = 32) {
#pragma unroll
    for (int flip = 16; flip > 0; flip /= 2)
        if (flip < width) value = op(value, __shfl_xor_sync(kFullWarp, value, flip));
    return value;
}

// For one-dimensional blocks of whole warps.
template <typename T, typename Op>
__device__ __forceinline__ T block_reduce(T value, Op op) {
    __shared__ T of_warp[32];
    value = warp_reduce(value, op);
    if (blockDim.x == 32) return value;
    __syncthreads();  // an earlier call may still be reading
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warp[0];
    for (unsigned w = 1; w < blockDim.x / 32; w++) value = op(value, of_warp[w]);
    return value;
}

template <typename T>
__device__ __forceinline__ T warp_sum(T value, int width = 32) {
    return warp_reduce(value, Sum(), width);
}
template <typename T>
__device__ __forceinline__ T warp_max(T value, int width = 32) {
    return warp_reduce(value, Max(), width);
}
template <typename T>
__device__ __forceinline__ T block_sum(T value) {
    return block_reduce(value, Sum());
}

// Over a whole warp, for 32-bit integers: one instruction from compute capability 8.0 on.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
__device__ __forceinline__ int warp_sum_int(int value) { return warp_sum(value); }
__device__ __forceinline__ unsigned warp_max_unsigned(unsigned value) { return warp_max(value); }
__device__ __forceinline__ unsigned warp_or(unsigned value) {
    return warp_reduce(value, [](unsigned a, unsigned b) { return a | b; });
}
#else
__device__ __forceinline__ int warp_sum_int(int value) { return __reduce_add_sync(kFullWarp, value); }
__device__ __forceinline__ unsigned warp_max_unsigned(unsigned value) { return __reduce_max_sync(kFullWarp, value); }
__device__ __forceinline__ unsigned warp_or(unsigned value) { return __reduce_or_sync(kFullWarp, value); }
#endif

// The sum of `value` over the lanes below.
__device__ __forceinline__ int sum_below(int value) {
    int sum = value;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
        int before = __shfl_up_sync(kFullWarp, sum, step);
        if (threadIdx.x % 32 >= step) sum += before;
    }
    return sum - value;
}
