// For the suites of ops on images, which compare them with plain f64 loops.
#ifndef SPOOL_TESTS_SUPPORT_IMAGES_H
#define SPOOL_TESTS_SUPPORT_IMAGES_H

#include "tests/support/property.h"

// An f64 tensor on the CPU, to read and write by hand as [n, channels, height, width]. With one axis the height is 1.
typedef struct {
    sp_tensor *tensor;
    double *values;
    int64_t n, channels, height, width;
} array;

array array_of(sp_tensor *x);  // a copy
array zeros_array(sp_shape shape);
static inline double *element(array a, int64_t n, int64_t c, int64_t y, int64_t x) {
    return &a.values[((n * a.channels + c) * a.height + y) * a.width + x];
}

// [n, channels, height, width], without the height if there is one axis.
sp_shape image_shape(int axes, int64_t n, int64_t channels, int64_t height, int64_t width);
// The values on the current device, in a drawn layout: contiguous, channels-last, or with gaps.
sp_tensor *placed(array a, sp_dtype dtype);
sp_tensor *placed_leaf(array a, sp_dtype dtype);
bool has_channels_last(const sp_tensor *x);

// Checks the first derivatives of `function`, and those of its gradients, against finite differences.
void check_twice(sp_tensor *(*function)(sp_tensor *const *inputs, void *context), sp_tensors inputs, void *context);

#endif
