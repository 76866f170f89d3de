// The other ways of sparse attention, to which sparse.c hands the problems that suit them.
#ifndef SPOOL_KERNELS_CPU_SPARSE_PATHS_H
#define SPOOL_KERNELS_CPU_SPARSE_PATHS_H

#include "kernels/cpu/real.h"
#include "kernels/sparse.h"

typedef struct {
    const char *name;
    bool (*suits)(const spk_sparse_problem *problem);  // by sizes alone, so both passes get the same answer
    size_t (*saved_bytes)(const spk_sparse_problem *problem);
    void (*forward)(const spk_sparse_problem *problem, real *mean_weights);
    void (*backward)(const spk_sparse_problem *problem, const spk_heads *gradients);
} sparse_path;

#define blocks_path CPU_NAME(spk_blocks_path)
#define narrow_path CPU_NAME(spk_narrow_path)
extern const sparse_path blocks_path, narrow_path;

#endif
