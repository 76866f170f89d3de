// Max and average pooling.
#ifndef SPOOL_KERNELS_POOL_H
#define SPOOL_KERNELS_POOL_H

#include "kernels/window.h"

SPK_BEGIN

// x is [batch, h.in, w.in, channels] and y is [batch, h.out, w.out, channels]: contiguous, and aligned only to an
// element. No size is 0, the dilation is 1, each window has a tap inside the image, and an image has under 2^31 pixels.
typedef struct {
    spk_window window;
    int64_t channels;
    sp_dtype dtype;  // of x, y and their gradients
    bool by_max;     // else by the average, in which padding counts as zeros
    // For the maximum: i32 of the shape of y, each row * w.in + column of the winner. That is the first of the largest,
    // or a NaN if there is one. The forward pass writes it unless it is NULL.
    spi_memory winners;
} spk_pooling;

typedef struct spk_pool_kernels {
    void (*forward)(const spk_pooling *pool, spi_memory x, spi_memory y);
    void (*backward)(const spk_pooling *pool, spi_memory dy, spi_memory dx);  // fills all of dx
} spk_pool_kernels;

SPK_END

#endif
