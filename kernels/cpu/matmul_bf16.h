// The part of matmul.c's family that takes bf16 factors. Only the f32 variants have it.
#ifndef SPOOL_KERNELS_CPU_MATMUL_BF16_H
#define SPOOL_KERNELS_CPU_MATMUL_BF16_H

#include "kernels/cpu/real.h"
#include "kernels/matmul.h"

#define multiply_bf16 CPU_NAME(spk_multiply_bf16)
void multiply_bf16(const spk_product *product);  // whose result is not empty

#endif
