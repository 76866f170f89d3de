// The geometry that convolution and pooling share: a window that slides over images. Images are contiguous with their
// channels last, and one axis is an image of height 1.
#ifndef SPOOL_KERNELS_WINDOW_H
#define SPOOL_KERNELS_WINDOW_H

#include "kernels/family.h"

// Tap t of the window of output o lies at input o * stride - padding + t * dilation, which may be outside the image on
// either side. An input may be in no window. Each of these, and the extent of the padded axis, is below 2^31.
typedef struct {
    int64_t in, out, taps, stride, padding, dilation;
} spk_window_axis;

typedef struct {
    int64_t batch;
    spk_window_axis h, w;
} spk_window;

#endif
