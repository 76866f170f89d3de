// What joins the processes of a job: a link for host memory, and one for the memory of their GPUs.
//
// All ranks make the same calls in the same order, from one thread. A call that fails records an error. None waits for
// another rank for longer than the timeout.
#ifndef SPOOL_KERNELS_COLLECTIVES_COMMUNICATOR_H
#define SPOOL_KERNELS_COLLECTIVES_COMMUNICATOR_H

#include "spool_tensor.h"

typedef struct {
    int rank, count;
    int local_rank;  // among those on its machine
    double timeout_seconds;
} spi_place;

typedef struct {
    bool (*open)(spi_place *place);  // takes the timeout, and fills in the rest
    bool (*close)(void);
    // Starts to sum f32, f64 or i64 values over the ranks, in place. They are not to be touched before `wait` returns.
    bool (*begin_sum)(void *values, int64_t count, sp_dtype dtype);
    bool (*advance)(void);  // moves the sums on, without waiting
    bool (*wait)(void);
    // These two wait. Rank 0 is the source of the first, and alone has the room for `all`, in the order of the ranks.
    bool (*broadcast)(void *data, size_t bytes);
    bool (*gather)(const void *own, void *all, size_t bytes);
} spi_host_link;

// Its work is queued and can be captured; the host never waits.
typedef struct {
    bool (*open)(const spi_place *place);  // false, with no error, if two ranks share a GPU
    // Starts after what `stream` has queued so far, and runs beside what it queues next.
    bool (*begin_sum)(void *values, int64_t count, sp_dtype dtype, void *stream);
    // Makes `stream` wait for the sums. Then *fault, on the GPU, is 0, or SPI_RANKS_LOST if they were given up. This is
    // owed after every begin_sum, so it works while an error is pending, and `fault` may be NULL.
    bool (*wait)(int64_t *fault, void *stream);
} spi_gpu_link;

extern const spi_host_link spi_mpi_link;
extern const spi_gpu_link spi_nccl_link;

// Those of this build, or NULL.
extern const spi_host_link *const spi_link_of_hosts;
extern const spi_gpu_link *const spi_link_of_gpus;

#endif
