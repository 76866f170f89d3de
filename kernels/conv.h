// Convolution, as PyTorch defines it, and its two gradients. A transposed convolution is the input's gradient.
#ifndef SPOOL_KERNELS_CONV_H
#define SPOOL_KERNELS_CONV_H

#include "kernels/window.h"

SPK_BEGIN

// x is [batch, h.in, w.in, groups * in], y is [batch, h.out, w.out, groups * out], and the weight is
// [groups * out, in, h.taps, w.taps]. All are contiguous, and need be aligned only to an element. No size is 0.
typedef struct {
    spk_window window;
    int64_t groups, in, out;  // the channels of one group
    sp_dtype dtype;           // of x, y and their gradients. Biases and the weight's gradient are f32, or f64 for f64.
    sp_dtype weight_dtype;    // the same; or f32 for bf16, and the kernel then rounds the weight as it packs it
} spk_convolution;

// A bias has one value for each channel of the result, or is NULL. Gradients have memory.
typedef struct spk_conv_kernels {
    void (*forward)(const spk_convolution *conv, spi_memory x, spi_memory weight, spi_memory bias, spi_memory y);
    void (*input_gradient)(const spk_convolution *conv, spi_memory dy, spi_memory weight, spi_memory bias,
                           spk_gradient dx);
    void (*weight_gradient)(const spk_convolution *conv, spi_memory x, spi_memory dy, spk_gradient dweight);
} spk_conv_kernels;

SPK_END

#endif
