// Programmatic dependent launch. A small kernel takes less time to run than to start, so from compute capability 9.0 on
// it may start while those before it in the stream still run, and wait for them inside.
#pragma once
#include "kernels/cuda/device/launch.cuh"

// A kernel that launch_early starts calls this in every thread, before it touches global memory or returns. It must not
// read through __ldg or __restrict__ pointers: those promise data that never changes, so loads may pass the wait.
__device__ __forceinline__ void await_earlier_kernels() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;\ngriddepcontrol.wait;" ::: "memory");
#endif
}

// Starts to bring some bytes into L2; they and their address are multiples of 16. L2 sees every write, so this alone
// may come before the wait.
__device__ __forceinline__ void prefetch_to_l2([[maybe_unused]] const void *global, [[maybe_unused]] unsigned bytes) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes) : "memory");
#endif
}

// Graphs keep such launches from CUDA 12.3 on.
#if defined(__NVCC__) && CUDART_VERSION >= 12030
// A grid that fills the GPU gains nothing, and its waiting blocks would take the room of those that work.
inline bool starts_early(dim3 grid, dim3 block) {
    static const bool has_driver = [] {
        int version = 0;
        return cudaDriverGetVersion(&version) == cudaSuccess && version >= 12030;
    }();
    const int64_t threads = int64_t(grid.x) * grid.y * grid.z * block.x * block.y * block.z;
    return has_driver && spi_cuda_gpu.capability >= 90 && threads > 0 && threads <= 1024 * sm_count();
}
#endif

// `launch`, without dynamic shared memory, for a kernel that calls await_earlier_kernels.
template <typename... Params, typename... Args>
bool launch_early(void (*kernel)(Params...), dim3 grid, dim3 block, Args... args) {
#if defined(__NVCC__) && CUDART_VERSION >= 12030
    if (starts_early(grid, block)) {
        cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
        early.val.programmaticStreamSerializationAllowed = 1;
        cudaLaunchConfig_t config = {grid, block, 0, static_cast<cudaStream_t>(sp_stream()), &early, 1};
        spi_activity()->launches++;
        return cuda_ok(cudaLaunchKernelEx(&config, kernel, args...), "kernel launch");
    }
#endif
    return launch(kernel, grid, block, 0, args...);
}
