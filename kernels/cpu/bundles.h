// Sparse attention in bundles of four narrow heads, for sparse.c.
#ifndef SPOOL_KERNELS_CPU_BUNDLES_H
#define SPOOL_KERNELS_CPU_BUNDLES_H

#include "kernels/cpu/real.h"
#include "kernels/sparse.h"

#define suits_bundles CPU_NAME(spk_suits_bundles)
#define bundles_saved_bytes CPU_NAME(spk_bundles_saved_bytes)
#define bundles_forward CPU_NAME(spk_bundles_forward)
#define bundles_backward CPU_NAME(spk_bundles_backward)

// By the sizes alone, so both passes agree.
bool suits_bundles(const spk_sparse_problem *problem);
size_t bundles_saved_bytes(const spk_sparse_problem *problem);
void bundles_forward(const spk_sparse_problem *problem, real *mean_weights);
void bundles_backward(const spk_sparse_problem *problem, const spk_heads *gradients);

#endif
