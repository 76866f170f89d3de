// Finds the process's GPU, and what it can do or why it cannot be used.
#include <cuda_runtime.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include <algorithm>

#include "tensor/drivers/cuda.h"

spi_cuda_limits spi_cuda_gpu;

namespace {

constexpr int kOldestCapability = 75, kLeastSharedKb = 64;

bool looked_for;
int chosen = -1;  // CUDA's current device, unless one is chosen
int in_use;
char reason[256];

// The driver loads the same version of every kernel. This one's launch bounds tell whether that is sm_90a's.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__global__ __launch_bounds__(64) void probe() {}
#else
__global__ __launch_bounds__(32) void probe() {}
#endif

template <typename... Args>
bool refuse(const char *format, Args... args) {
    snprintf(reason, sizeof reason, format, args...);
    return false;
}

bool check_driver(int &count) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    if (!driver) return refuse("%s", "no NVIDIA driver is installed");
    cudaError_t status = cudaGetDeviceCount(&count);
    if (status == cudaErrorInsufficientDriver)
        return refuse("the NVIDIA driver is too old: it runs CUDA %d.%d, and spool was built with %d.%d", driver / 1000,
                      driver % 1000 / 10, CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
    return status == cudaSuccess || refuse("%s", cudaGetErrorString(status));
}

bool read_limits() {
    int device = 0, major = 0, minor = 0, shared_bytes = 0;
    if (!spi_cuda_enter() || cudaGetDevice(&device) != cudaSuccess)
        return refuse("%s", cudaGetErrorString(cudaGetLastError()));
    in_use = device;
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
    cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
    cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
    int capability = 10 * major + minor;
    if (capability < kOldestCapability)
        return refuse("the GPU is too old: it has compute capability %d.%d, and spool needs 7.5", major, minor);
    cudaFuncAttributes loaded;
    cudaError_t status = cudaFuncGetAttributes(&loaded, reinterpret_cast<const void *>(probe));
    if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
        status == cudaErrorUnsupportedPtxVersion)
        return refuse("this build has no code that the GPU and its driver can run (make CUDA_ARCHS=%d)", capability);
    if (status != cudaSuccess) return refuse("%s", cudaGetErrorString(status));
    spi_cuda_gpu = {std::min(capability, loaded.ptxVersion), size_t(shared_bytes), loaded.maxThreadsPerBlock == 64};
    return true;
}

// Lets one GPU stand in for lesser ones.
bool lower_limits() {
    const char *text = getenv("SPOOL_CUDA_LIMITS");
    if (!text || !*text) return true;
    char *end;
    long capability = strtol(text, &end, 10), shared_kb = *end == ',' ? strtol(end + 1, &end, 10) : 0;
    if (*end || capability < kOldestCapability || shared_kb < kLeastSharedKb)
        return refuse(
            "SPOOL_CUDA_LIMITS is '%.40s', and not a compute capability and KB of shared memory from 75,64 up", text);
    spi_cuda_limits &gpu = spi_cuda_gpu;
    gpu.capability = int(std::min<long>(gpu.capability, capability));
    gpu.hopper_code &= capability >= 90 && shared_kb >= long(gpu.shared_bytes >> 10);  // its kernels take it all
    gpu.shared_bytes = std::min<size_t>(gpu.shared_bytes >> 10, shared_kb) << 10;
    return true;
}

void look_for_gpu() {
    int count = 0;
    looked_for = true;
    if (check_driver(count)) {
        if (chosen > 0) chosen %= count;
        if (read_limits()) lower_limits();
    }
    cudaGetLastError();
}

}  // namespace

bool spi_cuda_choose(int position) {
    if (looked_for) return sp_fail("a GPU was already asked for; call this first");
    chosen = position;
    return true;
}

int spi_cuda_position(void) { return in_use; }

bool spi_cuda_enter(void) { return chosen < 0 || cudaSetDevice(chosen) == cudaSuccess; }

const char *spi_cuda_unavailable_reason(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, look_for_gpu);
    return *reason ? reason : nullptr;
}
