// LayerNorm and RMSNorm over contiguous rows.
#ifndef SPOOL_KERNELS_NORM_H
#define SPOOL_KERNELS_NORM_H

#include "kernels/family.h"

SPK_BEGIN

// Whatever is no view here is f32, or f64 for f64. On a GPU, x and y may differ: each is f32 or bf16.
typedef struct {
    const spi_view *x;        // [rows, width]
    spi_memory weight, bias;  // [width], or NULL
    bool centred;             // LayerNorm subtracts the mean; RMSNorm takes it for zero
    double eps;
    spi_memory statistics;  // [rows, 2]: the mean and 1 / sqrt(variance + eps), written by the forward pass
    spi_memory rounded;     // NULL; or on a GPU [rows, width] of bf16, which takes a copy of the pass's result, y or dx
} spk_normalisation;

typedef struct spk_norm_kernels {
    // The variance is taken about the mean, not from the mean of squares, which fails far from zero.
    void (*forward)(const spk_normalisation *norm, const spi_view *y);
    // dy is of the dtype of y, and dx of the dtype of x.
    void (*backward)(const spk_normalisation *norm, const spi_view *dy, spk_gradient dx, spk_gradient dweight,
                     spk_gradient dbias);
} spk_norm_kernels;

SPK_END

#endif
