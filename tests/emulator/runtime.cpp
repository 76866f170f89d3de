// The host side of the emulated runtime: one device of compute capability 9.0, whose streams finish their work at once.
#include <sys/mman.h>

#include <cstdlib>
#include <map>
#include <mutex>
#include <vector>

#include "cuda_runtime.h"

struct CUgraph_st {
    std::vector<std::function<void()>> work;
};

namespace emulator {
namespace {

constexpr size_t kPage = 4096, kDeviceBytes = size_t(16) << 30;

std::recursive_mutex device_mutex;
// Never destroyed, because exit handlers may still free device memory.
auto &allocations = *new std::map<const char *, size_t>;
auto &shared_limits = *new std::map<const void *, size_t>;
thread_local cudaGraph_t capture;

// Where the CPU has protection keys, host code that touches device memory crashes, as it would with a GPU.
const int device_key = pkey_alloc(0, PKEY_DISABLE_ACCESS);

size_t round_up(size_t n, size_t step) { return (n + step - 1) / step * step; }
char *page_of(const void *pointer) { return (char *)((uintptr_t)pointer / kPage * kPage); }

cudaError_t wait_for_device() {
    if (capture) fail("waiting for the device while a graph is being captured");
    return cudaSuccess;
}

}  // namespace

char *map_guarded(size_t bytes, size_t alignment) {
    size_t used = round_up(bytes, alignment), mapped = round_up(used, kPage);
    char *pages = (char *)mmap(nullptr, mapped + kPage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return nullptr;
    mprotect(pages + mapped, kPage, PROT_NONE);
    return (char *)memset(pages + mapped - used, 0xff, used);
}

void require_device_memory(const void *pointer, size_t bytes, const char *what) {
    std::lock_guard lock(device_mutex);
    auto block = allocations.upper_bound((const char *)pointer);
    if (bytes &&
        (block == allocations.begin() || (--block, (const char *)pointer + bytes > block->first + block->second)))
        fail(what);
}

void enqueue(std::function<void()> work) {
    if (capture) return capture->work.push_back(std::move(work));
    std::lock_guard lock(device_mutex);
    if (device_key >= 0) pkey_set(device_key, 0);
    work();
    if (device_key >= 0) pkey_set(device_key, PKEY_DISABLE_ACCESS);
}

cudaError_t launch(const cudaLaunchConfig_t &config, const void *kernel, const std::function<void()> &thread_body) {
    std::lock_guard lock(device_mutex);
    dim3 grid = config.gridDim, block = config.blockDim;
    uint64_t threads = uint64_t(block.x) * block.y * block.z;
    if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535 || !threads ||
        threads > 1024 || block.z > 64)
        return cudaErrorInvalidConfiguration;
    if (config.dynamicSmemBytes > shared_limits.try_emplace(kernel, 48 << 10).first->second)
        return cudaErrorInvalidValue;
    enqueue([=] { run_grid(config, thread_body); });
    return cudaSuccess;
}

}  // namespace emulator

using namespace emulator;

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
        case cudaSuccess: return "no error";
        case cudaErrorMemoryAllocation: return "out of memory";
        case cudaErrorInvalidConfiguration: return "invalid configuration argument";
        case cudaErrorInvalidDevice: return "invalid device ordinal";
        default: return "invalid argument";
    }
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaGetDeviceCount(int *count) { return *count = 1, cudaSuccess; }
cudaError_t cudaGetDevice(int *device) { return *device = 0, cudaSuccess; }
cudaError_t cudaSetDevice(int device) { return device ? cudaErrorInvalidDevice : cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return wait_for_device(); }

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int) {
    // Few SMs and a small L2 cache let small tests reach the paths that large problems take.
    const int values[] = {3, 1 << 20, 9, 0, kMaxSharedBytes, 228 << 10};  // in the order of cudaDeviceAttr
    return *value = values[attribute], cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *) {
    return *attributes = {0, 64, 90}, cudaSuccess;  // what the probe of sm_90a code has
}

cudaError_t cudaFuncSetAttribute(const void *kernel, cudaFuncAttribute attribute, int value) {
    std::lock_guard lock(device_mutex);
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
    if (size_t(value) > kMaxSharedBytes) return cudaErrorInvalidValue;
    return shared_limits[kernel] = value, cudaSuccess;
}

cudaError_t cudaMalloc(void **pointer, size_t bytes) {
    std::lock_guard lock(device_mutex);
    char *memory = bytes && bytes <= kDeviceBytes ? map_guarded(bytes, 256) : nullptr;
    *pointer = memory;
    if (!memory) return bytes ? cudaErrorMemoryAllocation : cudaSuccess;
    if (device_key >= 0) pkey_mprotect(page_of(memory), round_up(bytes, kPage), PROT_READ | PROT_WRITE, device_key);
    return allocations[memory] = bytes, cudaSuccess;
}

cudaError_t cudaFree(void *pointer) {
    std::lock_guard lock(device_mutex);
    auto block = allocations.find((char *)pointer);
    if (block == allocations.end()) return pointer ? cudaErrorInvalidValue : cudaSuccess;
    munmap(page_of(pointer), round_up(block->second, kPage) + kPage);
    allocations.erase(block);
    return wait_for_device();
}

cudaError_t cudaMallocHost(void **pointer, size_t bytes) {
    return (*pointer = malloc(bytes)) ? cudaSuccess : cudaErrorMemoryAllocation;
}
cudaError_t cudaFreeHost(void *pointer) { return free(pointer), cudaSuccess; }

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind, cudaStream_t) {
    if (kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice)
        require_device_memory(to, bytes, "a copy writes outside device memory");
    if (kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice)
        require_device_memory(from, bytes, "a copy reads outside device memory");
    if (bytes) enqueue([=] { memcpy(to, from, bytes); });
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind kind) {
    return wait_for_device(), cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}

cudaError_t cudaMemsetAsync(void *to, int byte, size_t bytes, cudaStream_t) {
    require_device_memory(to, bytes, "a memset outside device memory");
    if (bytes) enqueue([=] { memset(to, byte, bytes); });
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
    static char identities[4096];
    static unsigned count;
    std::lock_guard lock(device_mutex);
    return *stream = (cudaStream_t)&identities[count++ % sizeof identities], cudaSuccess;
}
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return wait_for_device(); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) { return cudaStreamCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return wait_for_device(); }

cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) {
    return capture = new CUgraph_st, cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t *graph) {
    return *graph = capture, capture = nullptr, cudaSuccess;
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long) {
    return *executable = new CUgraph_st(*graph), cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t) {
    for (const auto &work : executable->work) enqueue(work);
    return cudaSuccess;
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return delete executable, cudaSuccess; }
