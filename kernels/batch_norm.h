// Batch norm over the columns of a matrix, with what follows it in most networks:
//
//     y = relu((x - mean) / sqrt(variance + eps) * weight + bias + residual)
#ifndef SPOOL_KERNELS_BATCH_NORM_H
#define SPOOL_KERNELS_BATCH_NORM_H

#include "kernels/family.h"

SPK_BEGIN

enum { SPK_BATCH_NORM_STATISTICS = 4 };

// Arrays are contiguous, and aligned only to an element. x, y, the residual and their gradients are [rows, channels] of
// `dtype`; the rest is f32, or f64 for f64. No size is 0, and in training there are two rows at least.
typedef struct {
    int64_t rows, channels;
    sp_dtype dtype;
    bool training;  // whether the mean and variance are the batch's, or else the running ones
    bool relu;      // which passes NaN on
    double eps;
    spi_memory x;
    spi_memory weight, bias;  // [channels], or NULL
    // [SPK_BATCH_NORM_STATISTICS, channels]: what the forward pass leaves for the backward, in a form of its choosing.
    spi_memory statistics;
} spk_batch_normalisation;

// [channels]. Training moves each by `momentum` of the way to the batch's mean or unbiased variance, and allows NULL
// for both.
typedef struct {
    spi_memory mean, variance;
    double momentum;
} spk_running_statistics;

typedef struct {
    spi_memory dy;
    // The result, if there were both a ReLU and a residual. Else NULL, and x tells where a ReLU was open.
    spi_memory y;
    // NULL if not wanted, and never added to. Without a ReLU the residual's is dy, and is not asked for.
    spi_memory dx, dresidual, dweight, dbias;
} spk_batch_norm_gradients;

typedef struct spk_batch_norm_kernels {
    // The residual may be NULL. The variance is not taken from the plain mean of squares, which fails far from zero.
    void (*forward)(const spk_batch_normalisation *norm, const spk_running_statistics *running, spi_memory residual,
                    spi_memory y);
    void (*backward)(const spk_batch_normalisation *norm, const spk_batch_norm_gradients *gradients);
} spk_batch_norm_kernels;

SPK_END

#endif
