// What the collective calls share.
#ifndef SPOOL_NN_TRAIN_RANKS_H
#define SPOOL_NN_TRAIN_RANKS_H

#include "kernels/collectives/communicator.h"
#include "spool_ranks.h"

// Whether the process has joined a job, even one of a single rank.
bool spi_ranks_have_joined(void);

// A collective lies between these two. The first is false if it must not begin, and the second is then not called.
bool spi_collective_begin(void);
bool spi_collective_end(void);

// Inside a collective: the communicator for this device's memory, or NULL if that has to go through the host.
const spk_device_communicator *spi_ranks_communicator(sp_device device);

// Collective. Rank 0 gets each rank's x, on the CPU, in `all`; the other ranks get NULLs.
bool spi_ranks_gather(sp_tensor *x, sp_tensor **all);

#endif
