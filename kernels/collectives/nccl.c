// The GPUs' communicator, over NCCL. The sums run on a stream of their own, which forks from the caller's and joins it
// again.
//
// NCCL lets a communicator be aborted only if it is non-blocking, and while no thread is inside NCCL. So every call
// holds a mutex, and none is made once the watchdog has given up.
//
// The communicator lasts as long as the process: destroying it would wait for every graph that has captured a sum.
#include <nccl.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "kernels/collectives/communicator.h"
#include "tensor/allocator.h"
#include "tensor/device.h"
#include "tensor/drivers/cuda.h"

enum { IDLE, SUMMING, SEEN_SUMMING };
enum { START_SECONDS = 120 };  // added to the timeout while NCCL starts, which alone can take many seconds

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

    pthread_mutex_t mutex;  // for NCCL's calls, and the fields below
    bool started;
    int64_t call_activity;  // like the stream's, for a call that NCCL completes in the background
    char failure[256];      // empty while all is well
} nccl = {.mutex = PTHREAD_MUTEX_INITIALIZER};

static bool cuda_succeeded(cudaError_t status) { return cuda_ok(status, "the GPU failed"); }

// ---- Calls ----

// These two need the mutex. Returns whether the call is still in progress.
static bool note_status(ncclResult_t status) {
    if (status != ncclSuccess && status != ncclInProgress)
        snprintf(nccl.failure, sizeof nccl.failure, "NCCL failed: %s: %s", ncclGetErrorString(status),
                 ncclGetLastError(NULL));
    return status == ncclInProgress;
}

static bool poll_status(void) {
    ncclResult_t state = ncclSuccess;
    if (*nccl.failure) return false;
    ncclResult_t status = ncclCommGetAsyncError(nccl.all, &state);
    return note_status(status == ncclSuccess ? state : status);
}

// Takes the mutex held, and releases it once NCCL has completed the call that returned `status`, or has failed.
static bool complete_call(ncclResult_t status) {
    nccl.call_activity = SUMMING;
    for (bool in_progress = note_status(status); in_progress; in_progress = poll_status()) {
        pthread_mutex_unlock(&nccl.mutex);
        sched_yield();
        pthread_mutex_lock(&nccl.mutex);
    }
    nccl.call_activity = IDLE;
    bool succeeded = !*nccl.failure || sp_fail("%s", nccl.failure);
    nccl.started |= succeeded;
    pthread_mutex_unlock(&nccl.mutex);
    return succeeded;
}

// ---- The watchdog ----

// Whether the sum under way is the one that was under way at the last look.
static bool is_same_sum(int64_t *activity) {
    int64_t seen = SUMMING;
    __atomic_compare_exchange_n(activity, &seen, SEEN_SUMMING, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
    return seen == SEEN_SUMMING;
}

// NCCL's kernels wait for a lost rank for ever, and the host may be stuck behind them inside any CUDA call. So a thread
// that makes no such call times the sums, and asks for the errors that NCCL finds in the background.
static void *watch(void *unused) {
    enum { TICKS_A_SECOND = 10 };
    bool failed = false;
    for (int64_t ticks = 0; !failed;) {
        usleep(1000000 / TICKS_A_SECOND);
        pthread_mutex_lock(&nccl.mutex);
        bool same_sum = is_same_sum(&nccl.signals->activity), same_call = is_same_sum(&nccl.call_activity);
        ticks = same_sum || same_call ? ticks + 1 : 0;
        double limit = nccl.timeout_seconds + (nccl.started ? 0 : START_SECONDS);
        poll_status();
        if (!*nccl.failure && ticks && (double)ticks >= limit * TICKS_A_SECOND)
            snprintf(nccl.failure, sizeof nccl.failure, "another rank did not answer in %g s", limit);
        failed = *nccl.failure;
        pthread_mutex_unlock(&nccl.mutex);
    }
    __atomic_store_n(&nccl.signals->error, SPI_RANKS_LOST, __ATOMIC_SEQ_CST);
    if (nccl.all) ncclCommAbort(nccl.all);
    return unused;
}

static bool tell_watchdog(int activity) {
    return cuda_succeeded(cudaMemcpyAsync(&nccl.signals->activity, &nccl.activities[activity], sizeof(int64_t),
                                          cudaMemcpyDeviceToHost, nccl.stream));
}

static bool make_signals(void) {
    const int64_t activities[] = {IDLE, SUMMING};
    if (!cuda_succeeded(cudaMallocHost((void **)&nccl.signals, sizeof(signals))) ||
        !cuda_succeeded(cudaMalloc((void **)&nccl.activities, sizeof activities)))
        return false;
    *nccl.signals = (signals){IDLE, 0};
    return spi_upload(SP_CUDA, spi_memory_at(nccl.activities), activities, sizeof activities);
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

static bool join_ranks(const spk_rank_place *place, ncclUniqueId id) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    pthread_t watchdog;
    pthread_mutex_lock(&nccl.mutex);
    int status = pthread_create(&watchdog, NULL, watch, NULL);
    if (status) snprintf(nccl.failure, sizeof nccl.failure, "cannot start a thread: %s", strerror(status));
    if (!status) pthread_detach(watchdog);
    return complete_call(status ? ncclSuccess
                                : ncclCommInitRankConfig(&nccl.all, place->count, id, place->rank, &config));
}

static bool nccl_open(const spk_rank_place *place) {
    struct {
        bool shared;
        ncclUniqueId id;
    } plan = {.shared = any_gpu_is_shared(place)};
    if (!sp_error() && place->rank == 0 && !plan.shared) note_status(ncclGetUniqueId(&plan.id));  // no watchdog yet
    if (*nccl.failure) return sp_fail("%s", nccl.failure);
    if (sp_error() || !spk_hosts->broadcast(&plan, sizeof plan) || plan.shared) return false;

    // At the highest priority, a sum gets multiprocessors as soon as the backward pass frees any.
    int lowest = 0, highest = 0;
    nccl.timeout_seconds = place->timeout_seconds;
    return cuda_succeeded(cudaDeviceGetStreamPriorityRange(&lowest, &highest)) &&
           cuda_succeeded(cudaStreamCreateWithPriority(&nccl.stream, cudaStreamNonBlocking, highest)) &&
           cuda_succeeded(cudaEventCreateWithFlags(&nccl.fork, cudaEventDisableTiming)) &&
           cuda_succeeded(cudaEventCreateWithFlags(&nccl.join, cudaEventDisableTiming)) && make_signals() &&
           join_ranks(place, plan.id);
}

// ---- Sums ----

static bool follow(cudaStream_t follower, cudaStream_t leader, cudaEvent_t event) {
    return cuda_succeeded(cudaEventRecord(event, leader)) && cuda_succeeded(cudaStreamWaitEvent(follower, event, 0));
}

static bool nccl_begin_sum(spi_memory memory, int64_t count, sp_dtype dtype, void *stream) {
    void *values = spi_address(memory);
    bool first = !nccl.forked;
    if (!follow(nccl.stream, stream, nccl.fork)) return false;
    nccl.forked = true;
    if (first && !tell_watchdog(SUMMING)) return false;
    ncclDataType_t type = dtype == SP_F32 ? ncclFloat32 : ncclFloat64;
    pthread_mutex_lock(&nccl.mutex);
    return complete_call(*nccl.failure
                             ? ncclSuccess
                             : ncclAllReduce(values, values, (size_t)count, type, ncclSum, nccl.all, nccl.stream));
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
