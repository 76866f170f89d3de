// What the collective calls share.
#ifndef SPOOL_NN_TRAIN_RANKS_H
#define SPOOL_NN_TRAIN_RANKS_H

#include "kernels/collectives/communicator.h"
#include "spool_ranks.h"

// Whether the process has joined a job, even one of a single rank.
bool spi_ranks_are_linked(void);

// A collective lies between these two. The first is false if it must not begin, and the second is then not called.
bool spi_collective_begin(void);
bool spi_collective_end(void);

// Inside a collective: the link for this device's memory, or NULL if that has to go through the host.
const spi_gpu_link *spi_ranks_gpu_link(sp_device device);

// Collective. Rank 0 gets each rank's x, on the CPU, in `all`; the other ranks get NULLs.
bool spi_ranks_gather(sp_tensor *x, sp_tensor **all);

#endif
