// Launching kernels: the GPU's limits, grids, scratch memory and the error flag.
#pragma once
#include <cuda_runtime.h>

#include "kernels/cuda/device/sizes.cuh"
#include "kernels/cuda/table.h"
#include "tensor/drivers/cuda.h"

template <cudaDeviceAttr Attribute>
int device_attribute() {
    static thread_local int value;
    int device = 0;
    if (!value && cudaGetDevice(&device) == cudaSuccess) cudaDeviceGetAttribute(&value, Attribute, device);
    return value;
}

inline int sm_count() { return device_attribute<cudaDevAttrMultiProcessorCount>(); }
// The most shared memory that a block can have, static and dynamic together.
inline size_t shared_limit() { return spi_cuda_gpu.shared_bytes; }
// Whether mma_bf16 exists. Kernels that use it must not be launched otherwise.
inline bool has_bf16_tensor_cores() { return spi_cuda_gpu.capability >= 80; }

// Lets a kernel use all of shared_limit(), and not only the first 48 KB.
inline bool raise_shared_limit(const void *kernel) {
    static thread_local const void *raised[251];  // a collision only repeats the calls below
    const void *&slot = raised[reinterpret_cast<uintptr_t>(kernel) % 251];
    if (slot == kernel) return true;
    cudaFuncAttributes attributes;
    if (!cuda_ok(cudaFuncGetAttributes(&attributes, kernel), "kernel launch")) return false;
    int bytes = static_cast<int>(shared_limit() - attributes.sharedSizeBytes);
    if (!cuda_ok(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes), "kernel launch"))
        return false;
    slot = kernel;
    return true;
}

// Queues a kernel on the thread's stream. An empty grid does nothing. A failure sets the thread's error.
template <typename... Params, typename... Args>
bool launch(void (*kernel)(Params...), dim3 grid, dim3 block, size_t shared_bytes, Args... args) {
    if (grid.x == 0 || grid.y == 0 || grid.z == 0) return true;
    if (shared_bytes > 0 && !raise_shared_limit(reinterpret_cast<const void *>(kernel))) return false;
    spi_activity()->launches++;
    cudaLaunchConfig_t config = {grid, block, shared_bytes, static_cast<cudaStream_t>(sp_stream()), nullptr, 0};
    return cuda_ok(cudaLaunchKernelEx(&config, kernel, args...), "kernel launch");
}

// A grid for `items` at `per_block` each, up to `blocks_per_sm` on every SM. The kernel strides over the rest.
inline unsigned grid_for(int64_t items, int64_t per_block, int blocks_per_sm = 64) {
    int64_t wanted = ceil_div(items, per_block), most = int64_t(sm_count()) * blocks_per_sm;
    return static_cast<unsigned>(wanted < most ? wanted : most);
}

__device__ __forceinline__ int64_t grid_thread() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ __forceinline__ int64_t grid_threads() { return int64_t(gridDim.x) * blockDim.x; }

// Device memory until the end of the op; NULL, with an error, on failure.
template <typename T>
T *scratch(int64_t count) {
    return static_cast<T *>(spk_scratch(SP_CUDA, count * sizeof(T)));
}

// Queues the zeroing of device memory.
inline bool clear_memory(void *memory, size_t bytes) {
    return cuda_ok(cudaMemsetAsync(memory, 0, bytes, static_cast<cudaStream_t>(sp_stream())), "clearing memory");
}

inline void *zeroed_scratch(size_t bytes) {
    void *memory = spk_scratch(SP_CUDA, bytes);
    return memory && clear_memory(memory, bytes) ? memory : nullptr;
}

// Keeps the first bad index for the next read-back.
__device__ inline void report_bad_index(spi_device_state *state, int64_t index, int64_t limit) {
    if (atomicCAS(reinterpret_cast<unsigned long long *>(&state->error), 0ull, SPI_BAD_INDEX) != 0) return;
    state->bad_index = index;
    state->limit = limit;
}
