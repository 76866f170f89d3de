// Optimiser steps and gradient clipping, over all parameters at once.
#ifndef SPOOL_KERNELS_OPTIMIZER_H
#define SPOOL_KERNELS_OPTIMIZER_H

#include "kernels/family.h"

SPK_BEGIN

// Contiguous arrays of `count` elements in device memory, all f32 or all f64.
typedef struct {
    spi_memory value, grad;
    spi_memory first_moment, second_moment;  // SGD has the first only, and only with momentum
    spi_memory step;                         // i64: the steps made so far; a step adds one
    int64_t count;
    double rate_scale, weight_decay;
    spi_memory direction;  // NULL; or AdamW moves its moments as ever, but the value by the rate times this
    spi_memory rounded;    // NULL; or on a device that takes bf16, a copy of the value in that, which follows it
} spk_parameter;

// PyTorch's two rules. SGD's momentum is beta1.
typedef struct {
    bool adamw, nesterov;
    double beta1, beta2, eps;
    spi_memory rate;  // one f64, or f32 on a device that has none
    // The spi_device_state. While its error flag is set, a step changes nothing, not even the step counts.
    spi_memory state;
} spk_update_rule;

// The squares of f32 always fit f64, but those of f64 may not. From a norm taken as it comes, this gives 1, or the
// power of two by which to multiply the elements for a second try.
SPI_SHARED double spk_unit_for_norm(double norm) { return norm > 0x1p500 ? 0x1p-600 : norm < 0x1p-450 ? 0x1p600 : 1; }

// Muon takes a smaller norm of a matrix for this.
#define SPK_MUON_LEAST_NORM 1e-7

typedef struct {
    spi_memory gradient, momentum, update;  // contiguous f32 [rows, columns]
    int64_t rows, columns;
} spk_muon_matrix;

typedef struct {
    const spk_muon_matrix *matrices;
    const spi_view *wide;  // bf16 [count, rows, columns]: each matrix, transposed if it is tall, and padded with zeros
} spk_muon_batch;

typedef struct spk_optimizer_kernels {
    void (*step)(sp_dtype dtype, const spk_parameter *parameters, int count, const spk_update_rule *rule);
    // Writes the norm of all the gradients to `norm`, one value of the dtype, and scales them in place by
    // min(1, max_norm / (norm + 1e-6)). Reads only `grad` and `count`. Results repeat bit for bit.
    void (*clip)(sp_dtype dtype, const spk_parameter *parameters, int count, double max_norm, spi_memory norm);
    // Optional, for a device on which small matrices cost little but launches. The first fills the batch with mixtures
    // of momentum and gradient, each scaled to this norm. The second makes the updates of it, times `scale` and the
    // root of their longer side.
    void (*pack_for_muon)(const spk_muon_batch *batch, double momentum_share, double norm);
    void (*unpack_from_muon)(const spk_muon_batch *batch, double scale);
} spk_optimizer_kernels;

SPK_END

#endif
