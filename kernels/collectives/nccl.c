// The GPUs' communicator, over NCCL. The sums run on a stream of their own, which forks from the caller's and joins it
// again.
//
// The communicator lasts as long as the process: destroying it would wait for every graph that has captured a sum.
#include <nccl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "kernels/collectives/communicator.h"
#include "tensor/allocator.h"
#include "tensor/device.h"
#include "tensor/drivers/cuda.h"

enum { IDLE, SUMMING, SEEN_SUMMING };

// Pinned host memory, which the watchdog shares with the stream.
typedef struct {
    int64_t activity;  // the stream writes IDLE and SUMMING, and the watchdog SEEN_SUMMING
    int64_t error;
} signals;

static struct {
    ncclComm_t all;
    cudaStream_t stream;
    cudaEvent_t fork, join;
    bool forked;
    double timeout_seconds;
    signals *signals;
    int64_t *activities;  // on the GPU: IDLE and SUMMING, to copy from
} nccl;

static bool cuda_succeeded(cudaError_t status) { return cuda_ok(status, "the GPU failed"); }

static bool nccl_succeeded(ncclResult_t status) {
    return status == ncclSuccess || sp_fail("NCCL failed: %s: %s", ncclGetErrorString(status), ncclGetLastError(NULL));
}

// ---- The watchdog ----

// NCCL's kernels wait for a lost rank for ever, and the host may be stuck behind them inside any CUDA call. So a thread
// that makes no such call times the sums.
static void *watch(void *unused) {
    enum { TICKS_A_SECOND = 10 };
    for (int64_t ticks = 0; (double)ticks < nccl.timeout_seconds * TICKS_A_SECOND || !ticks;) {
        usleep(1000000 / TICKS_A_SECOND);
        int64_t seen = SUMMING;
        __atomic_compare_exchange_n(&nccl.signals->activity, &seen, SEEN_SUMMING, false, __ATOMIC_SEQ_CST,
                                    __ATOMIC_SEQ_CST);
        ticks = seen == SEEN_SUMMING ? ticks + 1 : 0;
    }
    __atomic_store_n(&nccl.signals->error, SPI_RANKS_LOST, __ATOMIC_SEQ_CST);
    ncclCommAbort(nccl.all);
    return unused;
}

static bool tell_watchdog(int activity) {
    return cuda_succeeded(cudaMemcpyAsync(&nccl.signals->activity, &nccl.activities[activity], sizeof(int64_t),
                                          cudaMemcpyDeviceToHost, nccl.stream));
}

static bool start_watchdog(void) {
    const int64_t activities[] = {IDLE, SUMMING};
    if (!cuda_succeeded(cudaMallocHost((void **)&nccl.signals, sizeof(signals))) ||
        !cuda_succeeded(cudaMalloc((void **)&nccl.activities, sizeof activities)) ||
        !spi_upload(SP_CUDA, nccl.activities, activities, sizeof activities))
        return false;
    *nccl.signals = (signals){IDLE, 0};
    pthread_t thread;
    int status = pthread_create(&thread, NULL, watch, NULL);
    return status ? sp_fail("cannot start a thread: %s", strerror(status)) != NULL : pthread_detach(thread) == 0;
}

// ---- Opening ----

// A GPU, as NCCL tells them apart.
typedef struct {
    char machine[256], bus[32];
} gpu_name;

// The answer is rank 0's.
static bool any_gpu_is_shared(const spk_rank_place *place) {
    gpu_name own = {0}, *all = spi_calloc((size_t)place->count, sizeof own);
    const char *machine = getenv("NCCL_HOSTID");
    if (machine) snprintf(own.machine, sizeof own.machine, "%s", machine);
    if (!machine) gethostname(own.machine, sizeof own.machine - 1);
    int device = 0;
    bool shared = false;
    if (all && cuda_succeeded(cudaGetDevice(&device)) &&
        cuda_succeeded(cudaDeviceGetPCIBusId(own.bus, sizeof own.bus, device)) &&
        spk_hosts->gather(&own, all, sizeof own)) {
        for (int i = 0; i < place->count; i++) {
            for (int j = 0; j < i; j++) shared |= memcmp(&all[i], &all[j], sizeof own) == 0;
        }
    }
    free(all);
    return shared;
}

static bool nccl_open(const spk_rank_place *place) {
    struct {
        bool shared;
        ncclUniqueId id;
    } plan = {.shared = any_gpu_is_shared(place)};
    if (!sp_error() && place->rank == 0 && !plan.shared) nccl_succeeded(ncclGetUniqueId(&plan.id));
    if (sp_error() || !spk_hosts->broadcast(&plan, sizeof plan) || plan.shared) return false;

    // At the highest priority, a sum gets multiprocessors as soon as the backward pass frees any.
    int lowest = 0, highest = 0;
    nccl.timeout_seconds = place->timeout_seconds;
    return cuda_succeeded(cudaDeviceGetStreamPriorityRange(&lowest, &highest)) &&
           cuda_succeeded(cudaStreamCreateWithPriority(&nccl.stream, cudaStreamNonBlocking, highest)) &&
           cuda_succeeded(cudaEventCreateWithFlags(&nccl.fork, cudaEventDisableTiming)) &&
           cuda_succeeded(cudaEventCreateWithFlags(&nccl.join, cudaEventDisableTiming)) &&
           nccl_succeeded(ncclCommInitRank(&nccl.all, place->count, plan.id, place->rank)) && start_watchdog();
}

// ---- Sums ----

static bool follow(cudaStream_t follower, cudaStream_t leader, cudaEvent_t event) {
    return cuda_succeeded(cudaEventRecord(event, leader)) && cuda_succeeded(cudaStreamWaitEvent(follower, event, 0));
}

static bool nccl_begin_sum(spi_memory memory, int64_t count, sp_dtype dtype, void *stream) {
    void *values = spi_address(memory);
    if (__atomic_load_n(&nccl.signals->error, __ATOMIC_SEQ_CST))
        return sp_fail("another rank did not answer in %g s", nccl.timeout_seconds);
    bool first = !nccl.forked;
    if (!follow(nccl.stream, stream, nccl.fork)) return false;
    nccl.forked = true;
    return (!first || tell_watchdog(SUMMING)) &&
           nccl_succeeded(ncclAllReduce(values, values, (size_t)count, dtype == SP_F32 ? ncclFloat32 : ncclFloat64,
                                        ncclSum, nccl.all, nccl.stream));
}

static bool nccl_wait(spi_memory flag, void *stream) {
    int64_t *error = spi_address(flag);
    bool joined = !nccl.forked || (tell_watchdog(IDLE) && follow(stream, nccl.stream, nccl.join));
    nccl.forked = false;
    return joined && (!error || cuda_succeeded(cudaMemcpyAsync(error, &nccl.signals->error, sizeof *error,
                                                               cudaMemcpyHostToDevice, stream)));
}

const spk_device_communicator spk_nccl_communicator = {
    .open = nccl_open, .begin_sum = nccl_begin_sum, .wait = nccl_wait};
