// What all code that calls the CUDA runtime shares.
#ifndef SPOOL_TENSOR_DRIVERS_CUDA_H
#define SPOOL_TENSOR_DRIVERS_CUDA_H

#include <cuda_runtime_api.h>

#include "spool_tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

// What kernels may use, once the GPU has been found. SPOOL_CUDA_LIMITS lowers it.
typedef struct {
    int capability;       // as 86 for 8.6: the GPU's, or that of the code which it loaded if that is lower
    size_t shared_bytes;  // of a block, static and dynamic together
    bool hopper_code;     // whether that code is sm_90a's
} spi_cuda_limits;
extern spi_cuda_limits spi_cuda_gpu;

// The driver's `unavailable_reason`, `choose` and `position`.
const char *spi_cuda_unavailable_reason(void);
bool spi_cuda_choose(int position);
int spi_cuda_position(void);
// Puts the calling thread on the process's GPU, since CUDA keeps a current device for each thread.
bool spi_cuda_enter(void);

// Turns a CUDA failure into the thread's error.
static inline bool cuda_ok(cudaError_t status, const char *what) {
    if (status == cudaSuccess) return true;
    cudaGetLastError();  // clears it, so that the program can go on
    sp_fail("%s: %s", what, cudaGetErrorString(status));
    return false;
}

#ifdef __cplusplus
}
#endif

#endif
