// The only file whose code depends on MPI=1.
#include "kernels/collectives/communicator.h"

#ifdef SPOOL_MPI
const spk_host_communicator *const spk_hosts = &spk_mpi_communicator;
#else
const spk_host_communicator *const spk_hosts = NULL;
#endif

const spk_device_communicator *spk_communicator_of(sp_device device) {
#ifdef SPOOL_NCCL
    if (device == SP_CUDA) return &spk_nccl_communicator;
#endif
    (void)device;
    return NULL;
}
