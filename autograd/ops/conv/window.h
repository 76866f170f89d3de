// Checks that convolution and pooling share. Each is false, with an error, for what it refuses.
#ifndef SPOOL_AUTOGRAD_OPS_WINDOW_H
#define SPOOL_AUTOGRAD_OPS_WINDOW_H

#include "autograd/ops/channels_last.h"
#include "autograd/ops/operands.h"
#include "kernels/window.h"
#include "spool_conv_ops.h"

// Floats [B, C, L] or [B, C, H, W], with pixels.
bool spi_check_images(const sp_tensor *x);
// From `least` to 2^31 - 1.
bool spi_check_extent(const char *field, int64_t value, int64_t least);
// The options of the first `axes` axes.
bool spi_check_conv_options(const sp_conv_options *options, int axes, bool transposed);

// Sets a->out from the rest, which have been checked.
bool spi_count_windows(spk_window_axis *a);

// A window of one tap over one pixel. An op then sets each of its `axes` axes.
spk_window spi_new_window(int64_t batch);
static inline spk_window_axis *spi_window_axis(spk_window *window, int axis, int axes) {
    return axis + 1 < axes ? &window->h : &window->w;
}

// [B, channels, ...] on the inner or the outer side of the window.
sp_shape spi_window_shape(const spk_window *window, int axes, int64_t channels, bool outer);

#endif
