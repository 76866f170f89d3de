// The GPU kernel of main.c's op. It needs two things of the library: its stream, and its way to raise an error.
#include <cuda_runtime.h>
#include <spool.h>

static __global__ void arctan_kernel(const double *x, double *y, int64_t count) {
    int64_t i = blockIdx.x * int64_t{blockDim.x} + threadIdx.x;
    if (i < count) y[i] = atan(x[i]);
}

extern "C" void arctan_on_gpu(const double *x, double *y, int64_t count) {
    if (count == 0) return;
    cudaLaunchConfig_t launch = {};
    launch.blockDim = 256;
    launch.gridDim = static_cast<unsigned>((count + 255) / 256);
    launch.stream = static_cast<cudaStream_t>(sp_stream());
    cudaError_t status = cudaLaunchKernelEx(&launch, arctan_kernel, x, y, count);
    if (status != cudaSuccess) sp_fail("%s", cudaGetErrorString(status));
}
