// What all code that calls the CUDA runtime shares.
#ifndef SPOOL_TENSOR_DRIVERS_CUDA_H
#define SPOOL_TENSOR_DRIVERS_CUDA_H

#include <cuda_runtime_api.h>

#include "spool_tensor.h"

// Turns a CUDA failure into the thread's error.
static inline bool cuda_ok(cudaError_t status, const char *what) {
    if (status == cudaSuccess) return true;
    cudaGetLastError();  // clears it, so that the program can go on
    sp_fail("%s: %s", what, cudaGetErrorString(status));
    return false;
}

#endif
