// Stable sorting of rows.
#ifndef SPOOL_KERNELS_SORT_H
#define SPOOL_KERNELS_SORT_H

#include "kernels/family.h"

SPK_BEGIN

typedef struct spk_sort_kernels {
    // x [rows, length] -> i64 order [rows, length], both contiguous. NaN is above every number, and -0 ties with +0.
    // Ties keep the lower index first, in either direction.
    void (*argsort)(const spi_view *x, bool descending, spi_memory order);
} spk_sort_kernels;

SPK_END

#endif
