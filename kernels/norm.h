// LayerNorm and RMSNorm over contiguous rows.
#ifndef SPOOL_KERNELS_NORM_H
#define SPOOL_KERNELS_NORM_H

#include "kernels/family.h"

SPK_BEGIN

// A row's statistics are unit, centre, scale and offset: normalised, x is (x unit - centre) scale + offset. In an
// ordinary row they are 1, the mean, 1 / sqrt(variance + eps) and 0. A row whose mean is far from zero, or whose
// squares leave the dtype's range, takes more passes: then the unit is the power of two that brings it near 1, and the
// offset makes up for the rounding of the centre.
enum { SPK_NORM_STATISTICS = 4 };

// `spread` is variance + eps. False for NaN.
#define SPK_IS_ORDINARY_ROW(mean, spread) \
    ((spread) > 0x1p-100F && (spread) < 0x1p100F && (mean) * (mean) <= 64 * (spread))

// Whatever is no view here is f32, or f64 for f64. On a GPU, x and y may differ: each is f32 or bf16.
typedef struct {
    const spi_view *x;        // [rows, width]
    spi_memory weight, bias;  // [width], or NULL
    bool centred;             // LayerNorm subtracts the mean; RMSNorm takes it for zero
    double eps;
    spi_memory statistics;  // [rows, SPK_NORM_STATISTICS], written by the forward pass
    spi_memory rounded;     // NULL; or on a GPU [rows, width] of bf16, which takes a copy of the pass's result, y or dx
    spi_memory addend;      // NULL; or with `rounded`, what a dx that does not accumulate starts from, aligned to 16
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
