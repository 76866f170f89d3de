// Group norm: each sample on its own as a batch norm in training, whose channels share their statistics in runs.
#ifndef SPOOL_KERNELS_GROUP_NORM_H
#define SPOOL_KERNELS_GROUP_NORM_H

#include "kernels/batch_norm.h"

SPK_BEGIN

// `first` is for the first sample, and has no ReLU. The other samples' x, y and statistics follow its own, as do their
// gradients: those of the weight and the bias too, for the caller to sum. A sample may have a single row.
typedef struct {
    spk_batch_normalisation first;
    int64_t samples, groups;
} spk_group_normalisation;

typedef struct spk_group_norm_kernels {
    void (*forward)(const spk_group_normalisation *norm, spi_memory y);
    void (*backward)(const spk_group_normalisation *norm, const spk_batch_norm_gradients *gradients);
} spk_group_norm_kernels;

SPK_END

#endif
