// Finding a WebGPU adapter, what it can do, and its failures.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <wgpu.h>

#include "tensor/drivers/webgpu.h"

spi_webgpu_adapter spi_webgpu;
static char reason[256];

// wgpu-native calls back before the call that fails, or that asks for something, returns.
static _Thread_local char failure[1536];
static _Thread_local bool has_failed;
static bool is_lost;

static void on_error(const WGPUDevice *device, WGPUErrorType type, WGPUStringView message, void *a, void *b) {
    (void)device, (void)type, (void)a, (void)b;
    if (!has_failed) (void)snprintf(failure, sizeof failure, "%.*s", (int)message.length, message.data);
    has_failed = true;
}

static void on_loss(const WGPUDevice *device, WGPUDeviceLostReason why, WGPUStringView message, void *a, void *b) {
    (void)device, (void)why, (void)message, (void)a, (void)b;
    __atomic_store_n(&is_lost, true, __ATOMIC_RELAXED);
}

const char *spi_webgpu_take_failure(void) {
    const char *found = has_failed ? failure : NULL;
    has_failed = false;
    return __atomic_load_n(&is_lost, __ATOMIC_RELAXED) ? "the device was lost" : found;
}

static void on_adapter(WGPURequestAdapterStatus status, WGPUAdapter adapter, WGPUStringView message, void *to,
                       void *unused) {
    (void)message, (void)unused;
    if (status == WGPURequestAdapterStatus_Success)
        *(WGPUAdapter *)to = adapter;
    else
        strcpy(reason, "no Vulkan, Metal or Direct3D 12 driver offers an adapter");
}

static void on_device(WGPURequestDeviceStatus status, WGPUDevice device, WGPUStringView message, void *a, void *b) {
    (void)a, (void)b;
    if (status == WGPURequestDeviceStatus_Success)
        spi_webgpu.device = device;
    else
        (void)snprintf(reason, sizeof reason, "the adapter does not start: %.*s", (int)message.length, message.data);
}

static void open_device(WGPUAdapter adapter, bool least) {
    WGPUAdapterInfo info = WGPU_ADAPTER_INFO_INIT;
    wgpuAdapterGetInfo(adapter, &info);
    spi_webgpu.is_software = info.adapterType == WGPUAdapterType_CPU;
    wgpuAdapterInfoFreeMembers(info);

    const WGPUNativeFeature wanted[] = {WGPUNativeFeature_Subgroup, WGPUNativeFeature_ShaderFloat32Atomic,
                                        WGPUNativeFeature_ShaderInt64};
    bool *has[] = {&spi_webgpu.has_subgroups, &spi_webgpu.has_float_atomics, &spi_webgpu.has_int64};
    WGPUFeatureName features[3];
    size_t count = 0;
    for (int i = 0; i < 3 && !least; i++) {
        features[count] = (WGPUFeatureName)wanted[i];
        count += *has[i] = wgpuAdapterHasFeature(adapter, features[count]);
    }

    WGPULimits limits = WGPU_LIMITS_INIT;
    wgpuAdapterGetLimits(adapter, &limits);
    if (least) limits.maxComputeWorkgroupStorageSize = 16 << 10, limits.maxComputeInvocationsPerWorkgroup = 256;
    spi_webgpu.binding_bytes =
        spi_min(spi_min((int64_t)limits.maxStorageBufferBindingSize, (int64_t)limits.maxBufferSize), INT32_MAX) & ~15;
    spi_webgpu.shared_bytes = limits.maxComputeWorkgroupStorageSize;
    spi_webgpu.most_groups = limits.maxComputeWorkgroupsPerDimension;
    spi_webgpu.most_arrays = spi_min(limits.maxStorageBuffersPerShaderStage, SPI_WEBGPU_ARRAYS);

    const WGPUCallbackMode mode = WGPUCallbackMode_AllowSpontaneous;
    const WGPUDeviceDescriptor descriptor = {.requiredFeatureCount = count,
                                             .requiredFeatures = features,
                                             .requiredLimits = &limits,
                                             .deviceLostCallbackInfo = {.mode = mode, .callback = on_loss},
                                             .uncapturedErrorCallbackInfo = {.callback = on_error}};
    wgpuAdapterRequestDevice(adapter, &descriptor,
                             (WGPURequestDeviceCallbackInfo){.mode = mode, .callback = on_device});
}

static void find_adapter(void) {
    const char *limits = getenv("SPOOL_WEBGPU_LIMITS");
    if (limits && *limits && strcmp(limits, "least") != 0) {
        (void)snprintf(reason, sizeof reason, "SPOOL_WEBGPU_LIMITS is '%.40s', and not 'least'", limits);
        return;
    }
    WGPUInstanceExtras extras = {.chain.sType = (WGPUSType)WGPUSType_InstanceExtras,
                                 .backends = WGPUInstanceBackend_Primary,
                                 .flags = WGPUInstanceFlag_DiscardHalLabels};
    WGPUInstance instance = wgpuCreateInstance(&(WGPUInstanceDescriptor){.nextInChain = &extras.chain});
    WGPUAdapter adapter = NULL;
    wgpuInstanceRequestAdapter(
        instance, &(WGPURequestAdapterOptions){.powerPreference = WGPUPowerPreference_HighPerformance},
        (WGPURequestAdapterCallbackInfo){NULL, WGPUCallbackMode_AllowSpontaneous, on_adapter, &adapter, NULL});
    if (adapter) open_device(adapter, limits && *limits), wgpuAdapterRelease(adapter);
    wgpuInstanceRelease(instance);
}

const char *spi_webgpu_unavailable_reason(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_adapter);
    return spi_webgpu.device ? NULL : reason;
}
