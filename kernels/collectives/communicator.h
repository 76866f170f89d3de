// What joins the processes of a job: a communicator for host memory, and one for the memory of their GPUs.
//
// All ranks make the same calls in the same order, from one thread. A call that fails records an error. None waits for
// another rank for longer than the timeout.
#ifndef SPOOL_KERNELS_COLLECTIVES_COMMUNICATOR_H
#define SPOOL_KERNELS_COLLECTIVES_COMMUNICATOR_H

#include "tensor/view.h"

typedef struct {
    int rank, count;
    int local_rank;  // among those on its machine
    double timeout_seconds;
} spk_rank_place;

typedef struct {
    bool (*open)(spk_rank_place *place);  // takes the timeout, and fills in the rest
    bool (*close)(void);
    // Starts to sum f32, f64 or i64 values over the ranks, in place. They are not to be touched before `wait` returns.
    bool (*begin_sum)(void *values, int64_t count, sp_dtype dtype);
    bool (*advance)(void);  // moves the sums on, without waiting
    bool (*wait)(void);
    // These two wait. Rank 0 is the source of the first, and alone has the room for `all`, in the order of the ranks.
    bool (*broadcast)(void *data, size_t bytes);
    bool (*gather)(const void *own, void *all, size_t bytes);
} spk_host_communicator;

// Its work is queued and can be captured; the host never waits.
typedef struct {
    bool (*open)(const spk_rank_place *place);  // false, with no error, if two ranks share a GPU
    // Starts after what `stream` has queued so far, and runs beside what it queues next.
    bool (*begin_sum)(spi_memory values, int64_t count, sp_dtype dtype, void *stream);
    // Makes `stream` wait for the sums. Then `error`, an i64 on the GPU, is 0, or SPI_RANKS_LOST if they were given up.
    // This is owed after every begin_sum, so it works while an error is pending, and `error` may have no buffer.
    bool (*wait)(spi_memory error, void *stream);
} spk_device_communicator;

extern const spk_host_communicator spk_mpi_communicator;
extern const spk_device_communicator spk_nccl_communicator;

// Those of this build, or NULL.
extern const spk_host_communicator *const spk_hosts;
const spk_device_communicator *spk_communicator_of(sp_device device);

#endif
