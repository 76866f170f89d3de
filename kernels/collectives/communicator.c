// The only file whose code depends on MPI=1.
#include "kernels/collectives/communicator.h"

#ifdef SPOOL_MPI
const spi_host_link *const spi_link_of_hosts = &spi_mpi_link;
#else
const spi_host_link *const spi_link_of_hosts = NULL;
#endif

#ifdef SPOOL_NCCL
const spi_gpu_link *const spi_link_of_gpus = &spi_nccl_link;
#else
const spi_gpu_link *const spi_link_of_gpus = NULL;
#endif
