// The hosts' communicator, over MPI. It polls non-blocking collectives, since a blocking one would wait for a lost rank
// for ever.
#include <limits.h>
#include <mpi.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "kernels/collectives/communicator.h"
#include "tensor/allocator.h"
#include "tensor/view.h"

enum { PIECE = 1 << 27 };  // elements in one call: MPI counts them, and in places their bytes, in an int

static struct {
    MPI_Comm all;  // our own, so that a program's messages do not meet ours
    bool program_owns_mpi;
    double timeout_seconds;
    MPI_Request *requests;  // under way
    int request_count;
} mpi;

static bool succeeded(int status) {
    if (status == MPI_SUCCESS) return true;
    char text[MPI_MAX_ERROR_STRING] = "";
    MPI_Error_string(status, text, &(int){0});
    return sp_fail("MPI failed: %s", text);
}

static MPI_Request *next_request(void) {
    if (!spi_grow(&mpi.requests, (size_t)mpi.request_count, sizeof(MPI_Request))) return NULL;
    mpi.requests[mpi.request_count] = MPI_REQUEST_NULL;
    return &mpi.requests[mpi.request_count++];
}

static bool mpi_advance(void) {
    int all_done = 0;
    if (!succeeded(MPI_Testall(mpi.request_count, mpi.requests, &all_done, MPI_STATUSES_IGNORE))) return false;
    if (all_done) mpi.request_count = 0;
    return true;
}

static bool mpi_wait(void) {
    double start = MPI_Wtime();
    while (mpi_advance() && mpi.request_count) {
        double waited = MPI_Wtime() - start;
        if (waited > mpi.timeout_seconds) return sp_fail("another rank did not answer in %g s", mpi.timeout_seconds);
        // The rank that is awaited may need this core.
        if (waited > 1) usleep(50);
        sched_yield();
    }
    return !sp_error();
}

static bool mpi_begin_sum(void *values, int64_t count, sp_dtype dtype) {
    MPI_Datatype type = dtype == SP_F32 ? MPI_FLOAT : dtype == SP_F64 ? MPI_DOUBLE : MPI_INT64_T;
    MPI_Request *request = NULL;
    for (int64_t done = 0; done < count && !sp_error() && (request = next_request()); done += PIECE) {
        succeeded(MPI_Iallreduce(MPI_IN_PLACE, (char *)values + done * sp_dtype_size(dtype),
                                 (int)spi_min(count - done, PIECE), type, MPI_SUM, mpi.all, request));
    }
    return !sp_error();
}

static bool mpi_broadcast(void *data, size_t bytes) {
    MPI_Request *request = NULL;
    for (int64_t done = 0; done < (int64_t)bytes && !sp_error() && (request = next_request()); done += PIECE) {
        int piece = (int)spi_min((int64_t)bytes - done, PIECE);
        succeeded(MPI_Ibcast((char *)data + done, piece, MPI_BYTE, 0, mpi.all, request));
    }
    return !sp_error() && mpi_wait();
}

static bool mpi_gather(const void *own, void *all, size_t bytes) {
    if (bytes > INT_MAX) return sp_fail("a rank cannot send a tensor of 2 GB or more to rank 0");
    MPI_Request *request = next_request();
    return request &&
           succeeded(MPI_Igather(own, (int)bytes, MPI_BYTE, all, (int)bytes, MPI_BYTE, 0, mpi.all, request)) &&
           mpi_wait();
}

static bool mpi_open(spk_rank_place *place) {
    int started = 0;
    MPI_Initialized(&started);
    mpi.program_owns_mpi = started;
    mpi.timeout_seconds = place->timeout_seconds;
    MPI_Comm machine = MPI_COMM_NULL;
    return (started || succeeded(MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &(int){0}))) &&
           succeeded(MPI_Comm_dup(MPI_COMM_WORLD, &mpi.all)) &&
           succeeded(MPI_Comm_set_errhandler(mpi.all, MPI_ERRORS_RETURN)) &&
           succeeded(MPI_Comm_rank(mpi.all, &place->rank)) && succeeded(MPI_Comm_size(mpi.all, &place->count)) &&
           succeeded(MPI_Comm_split_type(mpi.all, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine)) &&
           succeeded(MPI_Comm_rank(machine, &place->local_rank)) && succeeded(MPI_Comm_free(&machine));
}

// MPI_Finalize has no timeout, so it is called only once every rank is known to be on its way there.
static bool mpi_close(void) {
    MPI_Request *request = next_request();
    if (!request || !succeeded(MPI_Ibarrier(mpi.all, request)) || !mpi_wait()) return false;
    free(mpi.requests);
    mpi.requests = NULL;
    return succeeded(MPI_Comm_free(&mpi.all)) && (mpi.program_owns_mpi || succeeded(MPI_Finalize()));
}

const spk_host_communicator spk_mpi_communicator = {
    .open = mpi_open,
    .close = mpi_close,
    .begin_sum = mpi_begin_sum,
    .advance = mpi_advance,
    .wait = mpi_wait,
    .broadcast = mpi_broadcast,
    .gather = mpi_gather,
};
