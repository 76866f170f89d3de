// Data-parallel training. Programs include <spool.h>, which includes this.
//
// `mpirun -n 8 program` starts eight ranks: processes that each hold the whole model and see a share of the data.
// Started plainly, a program is the only rank, and these calls cost nothing. More ranks need a build with MPI=1.
//
// The sp_ranks_ calls are collective: every rank makes them in the same order, on the thread that started. One that
// fails halfway leaves the ranks out of step, and all later ones fail too.
#ifndef SPOOL_RANKS_H
#define SPOOL_RANKS_H

#include "spool_nn.h"

SP_PUBLIC_BEGIN

// Joins the other ranks, and picks the GPU of this one's place on its machine, so it comes before any call that asks
// for a GPU. From then on, waiting for another rank for longer than the timeout is an error.
bool sp_ranks_start(double timeout_seconds);
// Waits for the other ranks, and leaves. With an error pending it returns false at once: print the error and exit with
// a failure, and the launcher ends the others.
bool sp_ranks_finish(void);

int sp_rank(void);        // from 0
int sp_rank_count(void);  // 1 before the start and after the finish
// A seed that gives this rank a random stream of its own. For rank 0 it is `seed`.
uint64_t sp_rank_seed(uint64_t seed);
// This rank's rows of x [rows, ...], as a view. The shares are equal, so up to count - 1 last rows are in none.
sp_tensor *sp_rank_share(sp_tensor *x);
// What sums the gradients on the device: "mpi", "nccl" (from the first broadcast on), or "none" without a launcher.
const char *sp_rank_engine(sp_device device);

// Gives every rank the parameters and buffers of rank 0. Modules that differ in a key, a shape, a dtype, a device or in
// what is frozen are an error on every rank, and then nothing changes.
bool sp_ranks_broadcast(sp_module *module);

// sp_backward, after which each parameter's gradient is the mean over the ranks, with the same bits on all. Gradients
// leave in buckets while the pass still runs. To accumulate, call sp_backward for all batches but the last.
//
// A parameter that has no gradient on some ranks counts as zero there, and one that has none on any keeps none. The
// parameters are on one device, and the same ones are frozen everywhere. Inside a step, NCCL's work is captured, so all
// ranks reset their steps together; where ranks share a GPU, the step is not captured.
bool sp_ranks_backward(sp_module *module, sp_tensor *loss);

// The sum of x over the ranks, for metrics: of its shape, dtype and device, with no gradient. Bools and u8 give i64. It
// goes through the host, so it waits for the GPU if x is there, and is an error inside a step.
sp_tensor *sp_ranks_sum(sp_tensor *x);

SP_PUBLIC_END

#endif
