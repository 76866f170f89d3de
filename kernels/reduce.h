// Reductions along the middle axis of a contiguous [outer, length, inner].
#ifndef SPOOL_KERNELS_REDUCE_H
#define SPOOL_KERNELS_REDUCE_H

#include "kernels/family.h"

SPK_BEGIN

typedef struct {
    sp_dtype dtype;
    spi_memory x;
    int64_t outer, length, inner;
} spk_reduction;

// Outputs are contiguous [outer, inner]. Results repeat bit for bit.
typedef struct spk_reduce_kernels {
    // out = scale * sum, added to `out` if `accumulate`. `out` is f32 for bf16, else of the dtype of x. Rounding must
    // not grow with the length as a running sum's does. i64 ignores the scale.
    void (*sum)(const spk_reduction *reduction, double scale, bool accumulate, spi_memory out);
    // The first NaN, else the first largest (or smallest) element, and its i64 position. Either output may be NULL. The
    // length is at least 1.
    void (*extreme)(const spk_reduction *reduction, bool smallest, spi_memory values, spi_memory positions);
} spk_reduce_kernels;

SPK_END

#endif
