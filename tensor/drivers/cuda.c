// The CUDA driver: memory, streams, copies and graphs.
#include "tensor/drivers/cuda.h"

#include <string.h>

#include "tensor/drivers/driver.h"

static void *cuda_allocate(size_t bytes) {
    void *memory = NULL;
    if (cudaMalloc(&memory, bytes ? bytes : 1) == cudaSuccess) return memory;
    cudaGetLastError();
    return NULL;
}

// cudaFree waits for the device. It fails only after an earlier failure, or while the process ends.
static void cuda_free(void *memory) { cudaFree(memory); }

// A large copy from pageable memory would wait for the stream, so uploads pass through a ring of pinned slabs. The
// host waits only when it is a whole ring ahead of the GPU.
enum { SLABS = 4, SLAB_BYTES = 2 << 20 };

static _Thread_local struct {
    cudaStream_t stream;  // the thread's own, which alone the ring serves
    char *memory;
    cudaEvent_t drained[SLABS];  // follows the last copy out of each slab
    size_t slab, used;
} ring;

static bool ring_open(void) {
    for (int i = 0; i < SLABS; i++) {
        if (!ring.drained[i] && !cuda_ok(cudaEventCreateWithFlags(&ring.drained[i], cudaEventDisableTiming), "upload"))
            return false;
    }
    return cuda_ok(cudaMallocHost((void **)&ring.memory, (size_t)SLABS * SLAB_BYTES), "upload");
}

static void ring_close(void) {
    for (int i = 0; i < SLABS; i++) {
        if (ring.drained[i]) cudaEventDestroy(ring.drained[i]);
    }
    if (ring.memory) cudaFreeHost(ring.memory);
    memset(&ring, 0, sizeof ring);
}

// Room for up to a slab of bytes; NULL on failure.
static char *ring_take(size_t bytes, cudaStream_t stream) {
    if (!ring.memory && !ring_open()) return NULL;
    if (ring.used + bytes > SLAB_BYTES) {
        size_t next = (ring.slab + 1) % SLABS;
        if (!cuda_ok(cudaEventRecord(ring.drained[ring.slab], stream), "upload")) return NULL;
        if (!cuda_ok(cudaEventSynchronize(ring.drained[next]), "upload")) return NULL;
        ring.slab = next;
        ring.used = 0;
    }
    char *room = ring.memory + ring.slab * SLAB_BYTES + ring.used;
    ring.used += (bytes + 255) / 256 * 256;
    return room;
}

static bool cuda_synchronize(void *stream) { return cuda_ok(cudaStreamSynchronize(stream), "the GPU failed"); }

static bool cuda_upload(spi_memory to, const void *host, size_t bytes, void *stream) {
    char *device = spi_address(to);
    if (stream != ring.stream)
        return cuda_ok(cudaMemcpyAsync(device, host, bytes, cudaMemcpyHostToDevice, stream), "upload") &&
               cuda_synchronize(stream);  // the host's memory may be pinned, and is then read only later
    for (size_t done = 0; done < bytes; done += SLAB_BYTES) {
        size_t piece = bytes - done < SLAB_BYTES ? bytes - done : SLAB_BYTES;
        char *staged = ring_take(piece, stream);
        if (!staged) return false;
        memcpy(staged, (const char *)host + done, piece);
        if (!cuda_ok(cudaMemcpyAsync(device + done, staged, piece, cudaMemcpyHostToDevice, stream), "upload"))
            return false;
    }
    return true;
}

static bool cuda_download(void *host, spi_memory from, size_t bytes, void *stream) {
    return cuda_ok(cudaMemcpyAsync(host, spi_address(from), bytes, cudaMemcpyDeviceToHost, stream), "download") &&
           cuda_synchronize(stream);
}

static void *cuda_stream_new(void) {
    spi_cuda_enter();
    bool made = cuda_ok(cudaStreamCreateWithFlags(&ring.stream, cudaStreamNonBlocking), "starting the GPU");
    return made ? ring.stream : NULL;
}

// A thread has one stream, so its ring goes with it.
static void cuda_stream_free(void *stream) {
    cudaStreamSynchronize(stream);
    cudaStreamDestroy(stream);
    ring_close();
}

// Relaxed, so that the allocator may call cudaMalloc meanwhile, and other threads whatever they like.
static bool cuda_capture_begin(void *stream) {
    return cuda_ok(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "capturing");
}

static void *cuda_capture_end(void *stream) {
    cudaGraph_t graph = NULL;
    cudaGraphExec_t executable = NULL;
    if (!cuda_ok(cudaStreamEndCapture(stream, &graph), "capturing")) return NULL;
    bool made = !sp_error() && cuda_ok(cudaGraphInstantiate(&executable, graph, 0), "capturing");
    cudaGraphDestroy(graph);
    return made ? executable : NULL;
}

static bool cuda_graph_launch(void *graph, void *stream) {
    return cuda_ok(cudaGraphLaunch(graph, stream), "replaying");
}

static void cuda_graph_free(void *graph) { cudaGraphExecDestroy(graph); }

const spi_driver spi_cuda_driver = {
    .name = "cuda",
    .has_addresses = true,
    .unavailable_reason = spi_cuda_unavailable_reason,
    .choose = spi_cuda_choose,
    .position = spi_cuda_position,
    .allocate = cuda_allocate,
    .free = cuda_free,
    .stream_new = cuda_stream_new,
    .stream_free = cuda_stream_free,
    .upload = cuda_upload,
    .download = cuda_download,
    .synchronize = cuda_synchronize,
    .capture_begin = cuda_capture_begin,
    .capture_end = cuda_capture_end,
    .graph_launch = cuda_graph_launch,
    .graph_free = cuda_graph_free,
};
