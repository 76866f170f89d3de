// The WebGPU driver: buffers, pipelines, copies, and launches gathered into batches.
//
// wgpu-native aborts if it is handed a batch that has failed, or waits on a lost device, so each of those calls comes
// after a look at the failures.
#include "tensor/drivers/webgpu.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <wgpu.h>

#include "tensor/allocator.h"

typedef struct {
    WGPUBuffer handle;
    uint64_t batch;  // the last that uses it
} buffer;

struct spi_webgpu_pipeline {
    WGPUComputePipeline handle;
    WGPUBindGroupLayout layout;
    int count;
    unsigned writable;
};

typedef struct {
    WGPUBindGroup handle;
    const spi_webgpu_pipeline *pipeline;
    void *buffers[SPI_WEBGPU_ARRAYS];
} binding;

// After a wait the device is idle, so batches start short and double.
enum { SHORTEST_BATCH = 4, LONGEST_BATCH = 64, BATCHES_AHEAD = 32 };
enum { BINDINGS = 8192, PARAMETER_ALIGNMENT = 256, PIECE_BYTES = 16 << 20 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;  // of all that follows
static struct {
    WGPUQueue handle;
    pid_t process;
    WGPUBuffer parameters, absent[2], readback;  // `absent` stands for NULL, read-only and writable
    spi_webgpu_pipeline *patch;
    WGPUSubmissionIndex submitted[BATCHES_AHEAD];
    binding bindings[BINDINGS];  // a loop gets the same blocks from the allocator each time round
    bool has_bindings;
} queue;
static struct {
    uint64_t number;
    WGPUCommandEncoder encoder;
    WGPUComputePassEncoder pass;
    int launches, length;
    uint32_t used;
    char parameters[LONGEST_BATCH * SPI_WEBGPU_PARAMETER_BYTES];
} batch = {.number = 1, .length = SHORTEST_BATCH};

static bool succeeded(const char *what) {
    const char *failure = spi_webgpu_take_failure();
    return !failure || sp_fail("webgpu: %s: %s", what, failure);
}

static bool unlocked(bool result) {
    pthread_mutex_unlock(&lock);
    return result;
}

// ---- Batches ----

static WGPUCommandEncoder encoder(void) {
    if (!batch.encoder) batch.encoder = wgpuDeviceCreateCommandEncoder(spi_webgpu.device, NULL);
    return batch.encoder;
}

static void end_pass(void) {
    if (batch.pass) wgpuComputePassEncoderEnd(batch.pass), wgpuComputePassEncoderRelease(batch.pass);
    batch.pass = NULL;
}

static bool submit(void) {
    end_pass();
    if (batch.used) wgpuQueueWriteBuffer(queue.handle, queue.parameters, 0, batch.parameters, batch.used);
    WGPUCommandBuffer commands = wgpuCommandEncoderFinish(encoder(), NULL);
    const bool is_sound = succeeded("submitting work");
    WGPUSubmissionIndex *oldest = &queue.submitted[batch.number++ % BATCHES_AHEAD];
    if (is_sound && *oldest) wgpuDevicePoll(spi_webgpu.device, true, oldest);
    if (is_sound) *oldest = wgpuQueueSubmitForIndex(queue.handle, 1, &commands);
    wgpuCommandBufferRelease(commands);
    wgpuCommandEncoderRelease(batch.encoder);
    batch.encoder = NULL;
    batch.launches = 0, batch.used = 0;
    batch.length = (int)spi_min(2 * (int64_t)batch.length, LONGEST_BATCH);
    return is_sound;
}

static bool wait_for_submitted(void) {
    wgpuDevicePoll(spi_webgpu.device, true, NULL);
    memset(queue.submitted, 0, sizeof queue.submitted);
    batch.length = SHORTEST_BATCH;
    return succeeded("waiting");
}

static bool synchronize(void *stream) {
    (void)stream;
    pthread_mutex_lock(&lock);
    return unlocked(submit() && wait_for_submitted());
}

// ---- Memory ----

static WGPUBuffer new_handle(size_t bytes, WGPUBufferUsage usage) {
    const WGPUBufferDescriptor descriptor = {.usage = usage | WGPUBufferUsage_CopyDst, .size = bytes};
    WGPUBuffer handle = wgpuDeviceCreateBuffer(spi_webgpu.device, &descriptor);
    if (!spi_webgpu_take_failure()) return handle;
    wgpuBufferRelease(handle);
    return NULL;
}

static void *allocate(size_t bytes) {
    if (bytes > (size_t)spi_webgpu.binding_bytes) {
        return sp_fail("out of memory on webgpu: a buffer of %zu bytes is past the adapter's binding limit of %" PRId64,
                       bytes, spi_webgpu.binding_bytes);
    }
    const size_t size = (size_t)spi_round_up((int64_t)(bytes + !bytes), 16);
    const WGPUBufferUsage usage = WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc;
    WGPUBuffer handle = new_handle(size, usage);
    if (!handle && synchronize(NULL)) handle = new_handle(size, usage);  // queued work holds on to freed buffers
    buffer *made = handle ? calloc(1, sizeof *made) : NULL;
    if (made) made->handle = handle;
    if (handle && !made) wgpuBufferRelease(handle);
    return made;
}

static void release(void *freed) {
    pthread_mutex_lock(&lock);
    for (binding *b = queue.bindings; queue.has_bindings && b < queue.bindings + BINDINGS; b++) {
        if (b->handle) wgpuBindGroupRelease(b->handle), b->handle = NULL;
    }
    queue.has_bindings = false;
    pthread_mutex_unlock(&lock);
    wgpuBufferRelease(((buffer *)freed)->handle);
    free(freed);
}

// ---- Launches ----

spi_webgpu_pipeline *spi_webgpu_compile(const char *name, const char *source, int count, unsigned writable) {
    WGPUBindGroupLayoutEntry entries[1 + SPI_WEBGPU_ARRAYS];
    for (int i = 0; i <= count; i++) {
        entries[i] = (WGPUBindGroupLayoutEntry){.binding = (uint32_t)i, .visibility = WGPUShaderStage_Compute};
        entries[i].buffer.hasDynamicOffset = i == 0;
        entries[i].buffer.type = i == 0                    ? WGPUBufferBindingType_Uniform
                                 : writable >> (i - 1) & 1 ? WGPUBufferBindingType_Storage
                                                           : WGPUBufferBindingType_ReadOnlyStorage;
    }
    WGPUDevice device = spi_webgpu.device;
    WGPUBindGroupLayout group = wgpuDeviceCreateBindGroupLayout(
        device, &(WGPUBindGroupLayoutDescriptor){.entryCount = (size_t)count + 1, .entries = entries});
    WGPUPipelineLayout layout = wgpuDeviceCreatePipelineLayout(
        device, &(WGPUPipelineLayoutDescriptor){.bindGroupLayoutCount = 1, .bindGroupLayouts = &group});
    WGPUShaderSourceWGSL text = {{.sType = WGPUSType_ShaderSourceWGSL}, {source, WGPU_STRLEN}};
    WGPUShaderModule module = wgpuDeviceCreateShaderModuleTrusted(
        device, &(WGPUShaderModuleDescriptor){.nextInChain = &text.chain}, WGPUShaderRuntimeChecks_None);
    WGPUComputePipeline handle = wgpuDeviceCreateComputePipeline(
        device, &(WGPUComputePipelineDescriptor){.layout = layout,
                                                 .compute = {.module = module, .entryPoint = {"main", WGPU_STRLEN}}});
    wgpuShaderModuleRelease(module);
    wgpuPipelineLayoutRelease(layout);
    spi_webgpu_pipeline *pipeline = succeeded(name) ? spi_calloc(1, sizeof *pipeline) : NULL;
    if (pipeline)
        *pipeline = (spi_webgpu_pipeline){handle, group, count, writable};
    else
        wgpuComputePipelineRelease(handle), wgpuBindGroupLayoutRelease(group);
    return pipeline;
}

static WGPUBindGroup bind(const spi_webgpu_pipeline *pipeline, void *const *buffers) {
    const size_t bytes = (size_t)pipeline->count * sizeof *buffers;
    uint64_t hash = (uintptr_t)pipeline;
    for (int i = 0; i < pipeline->count; i++) hash = (hash ^ hash >> 29 ^ (uintptr_t)buffers[i]) * 0x9E3779B97F4A7C15U;
    binding *slot = &queue.bindings[(hash >> 32) % BINDINGS];
    if (slot->handle && slot->pipeline == pipeline && memcmp(slot->buffers, buffers, bytes) == 0) return slot->handle;

    WGPUBindGroupEntry entries[1 + SPI_WEBGPU_ARRAYS] = {
        {.buffer = queue.parameters, .size = SPI_WEBGPU_PARAMETER_BYTES}};
    for (int i = 0; i < pipeline->count; i++) {
        WGPUBuffer handle = buffers[i] ? ((buffer *)buffers[i])->handle : queue.absent[pipeline->writable >> i & 1];
        entries[i + 1] = (WGPUBindGroupEntry){.binding = (uint32_t)i + 1, .buffer = handle, .size = WGPU_WHOLE_SIZE};
    }
    WGPUBindGroup handle = wgpuDeviceCreateBindGroup(
        spi_webgpu.device,
        &(WGPUBindGroupDescriptor){
            .layout = pipeline->layout, .entryCount = (size_t)pipeline->count + 1, .entries = entries});
    if (!succeeded("binding arrays")) return wgpuBindGroupRelease(handle), NULL;
    if (slot->handle) wgpuBindGroupRelease(slot->handle);
    *slot = (binding){handle, pipeline, {0}};
    memcpy(slot->buffers, buffers, bytes);
    queue.has_bindings = true;
    return handle;
}

bool spi_webgpu_dispatch(const spi_webgpu_pipeline *pipeline, void *const *buffers, const void *parameters,
                         size_t bytes, int64_t groups) {
    const int64_t rows = spi_ceil_div(groups, spi_webgpu.most_groups);
    if (rows > spi_webgpu.most_groups)
        return sp_fail("webgpu: %" PRId64 " workgroups are past the adapter's dispatch limit", groups);
    pthread_mutex_lock(&lock);
    WGPUBindGroup group = bind(pipeline, buffers);
    if (!group) return unlocked(false);
    if (!batch.pass) batch.pass = wgpuCommandEncoderBeginComputePass(encoder(), NULL);
    wgpuComputePassEncoderSetPipeline(batch.pass, pipeline->handle);
    wgpuComputePassEncoderSetBindGroup(batch.pass, 0, group, 1, &batch.used);
    wgpuComputePassEncoderDispatchWorkgroups(batch.pass, (uint32_t)spi_ceil_div(groups, rows), (uint32_t)rows, 1);
    memcpy(batch.parameters + batch.used, parameters, bytes);
    batch.used += (uint32_t)spi_round_up((int64_t)bytes, PARAMETER_ALIGNMENT);
    for (int i = 0; i < pipeline->count; i++) {
        if (buffers[i]) ((buffer *)buffers[i])->batch = batch.number;
    }
    return unlocked(++batch.launches < batch.length ? succeeded("launching") : submit());
}

// ---- Copies, which WebGPU makes in whole words ----

static const char patch_source[] =
    "@group(0) @binding(0) var<uniform> p: vec4u;"
    "@group(0) @binding(1) var<storage, read_write> words: array<u32>;"
    "@compute @workgroup_size(1) fn main() { words[p.x] = insertBits(words[p.x], p.y, p.z, p.w); }";

// Writes fewer than four bytes into one word.
static bool patch(spi_memory to, const char *host, size_t bytes) {
    if (!bytes) return true;
    pthread_mutex_lock(&lock);
    if (!queue.patch) queue.patch = spi_webgpu_compile("an upload", patch_source, 1, 1);
    uint32_t parameters[4] = {(uint32_t)to.offset / 4, 0, (uint32_t)to.offset % 4 * 8, (uint32_t)bytes * 8};
    memcpy(&parameters[1], host, bytes);
    return unlocked(queue.patch) && spi_webgpu_dispatch(queue.patch, &to.buffer, parameters, sizeof parameters, 1);
}

static bool upload(spi_memory to, const void *from, size_t bytes, void *stream) {
    (void)stream;
    const char *host = from;
    const size_t head = (size_t)spi_min(-to.offset & 3, (int64_t)bytes), end = head + (bytes - head) / 4 * 4;
    const buffer *target = to.buffer;
    pthread_mutex_lock(&lock);
    bool ok = target->batch != batch.number || submit();  // a write goes ahead of the batch
    for (size_t at = head, piece; ok && at < end; at += piece) {
        piece = (size_t)spi_min((int64_t)(end - at), PIECE_BYTES);
        wgpuQueueWriteBuffer(queue.handle, target->handle, (uint64_t)to.offset + at, host + at, piece);
        ok = succeeded("upload") && (piece < PIECE_BYTES / 16 || submit());  // which frees its staging memory soon
    }
    return unlocked(ok) && patch(to, host, head) && patch(spi_memory_after(to, (int64_t)end), host + end, bytes - end);
}

static void on_map(WGPUMapAsyncStatus status, WGPUStringView message, void *is_mapped, void *unused) {
    (void)message, (void)unused;
    *(bool *)is_mapped = status == WGPUMapAsyncStatus_Success;
}

static bool download_piece(char *host, spi_memory from, size_t bytes) {
    static bool is_mapped;
    const size_t skipped = (size_t)from.offset % 4, size = (skipped + bytes + 3) / 4 * 4;
    end_pass();
    wgpuCommandEncoderCopyBufferToBuffer(encoder(), ((buffer *)from.buffer)->handle, (uint64_t)from.offset - skipped,
                                         queue.readback, 0, size);
    if (!submit()) return false;
    is_mapped = false;
    wgpuBufferMapAsync(queue.readback, WGPUMapMode_Read, 0, size,
                       (WGPUBufferMapCallbackInfo){NULL, WGPUCallbackMode_AllowSpontaneous, on_map, &is_mapped, NULL});
    if (!succeeded("download") || !wait_for_submitted()) return false;
    if (!is_mapped) return sp_fail("webgpu: download: the memory could not be mapped");
    memcpy(host, (const char *)wgpuBufferGetConstMappedRange(queue.readback, 0, size) + skipped, bytes);
    wgpuBufferUnmap(queue.readback);
    return true;
}

static bool download(void *host, spi_memory from, size_t bytes, void *stream) {
    (void)stream;
    pthread_mutex_lock(&lock);
    bool ok = true;
    for (int64_t at = 0; ok && at < (int64_t)bytes; at += PIECE_BYTES) {
        ok = download_piece((char *)host + at, spi_memory_after(from, at),
                            (size_t)spi_min((int64_t)bytes - at, PIECE_BYTES));
    }
    return unlocked(ok);
}

// ---- The queue, which is every thread's stream ----

// A software adapter's threads must not be running while its library is taken down.
static void finish_at_exit(void) {
    if (getpid() == queue.process && !spi_webgpu_take_failure()) synchronize(NULL);
}

static void *stream_new(void) {
    pthread_mutex_lock(&lock);
    if (!queue.parameters) queue.parameters = new_handle(sizeof batch.parameters, WGPUBufferUsage_Uniform);
    if (!queue.readback) queue.readback = new_handle(PIECE_BYTES + 4, WGPUBufferUsage_MapRead);
    for (int i = 0; i < 2; i++) {
        if (!queue.absent[i]) queue.absent[i] = new_handle(16, WGPUBufferUsage_Storage);
    }
    if (!queue.handle && queue.parameters && queue.readback && queue.absent[0] && queue.absent[1]) {
        queue.handle = wgpuDeviceGetQueue(spi_webgpu.device);
        queue.process = getpid();
        if (spi_webgpu.is_software) (void)atexit(finish_at_exit);
    }
    return unlocked(queue.handle) ? &queue : succeeded("starting") ? sp_fail("out of memory on webgpu") : NULL;
}

static void stream_free(void *stream) { (void)stream; }

static bool is_software(void) { return spi_webgpu.is_software; }
static int64_t largest_buffer(void) { return spi_webgpu.binding_bytes; }

const spi_driver spi_webgpu_driver = {
    .name = "webgpu",
    .lacks_dtype = {[SP_F64] = true, [SP_BF16] = true, [SP_F16] = true},
    .unavailable_reason = spi_webgpu_unavailable_reason,
    .is_software = is_software,
    .has_one_stream = true,
    .allocate = allocate,
    .largest_buffer = largest_buffer,
    .free = release,
    .upload = upload,
    .download = download,
    .stream_new = stream_new,
    .stream_free = stream_free,
    .synchronize = synchronize,
};
