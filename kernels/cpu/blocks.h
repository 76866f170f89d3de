// Sparse attention a block of keys at a time. sparse.c hands over the problems that suit it.
#ifndef SPOOL_KERNELS_CPU_BLOCKS_H
#define SPOOL_KERNELS_CPU_BLOCKS_H

#include "kernels/cpu/real.h"
#include "kernels/sparse.h"

#define suits_blocks CPU_NAME(spk_suits_blocks)
#define blocks_saved_bytes CPU_NAME(spk_blocks_saved_bytes)
#define blocks_forward CPU_NAME(spk_blocks_forward)
#define blocks_backward CPU_NAME(spk_blocks_backward)

// It goes by sizes alone, so both passes get the same answer.
bool suits_blocks(const spk_sparse_problem *problem);
size_t blocks_saved_bytes(const spk_sparse_problem *problem);
void blocks_forward(const spk_sparse_problem *problem, real *mean_weights);
void blocks_backward(const spk_sparse_problem *problem, const spk_heads *gradients);

#endif
