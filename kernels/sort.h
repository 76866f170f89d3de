// Stable sorting of rows.
#ifndef SPOOL_KERNELS_SORT_H
#define SPOOL_KERNELS_SORT_H

#include <string.h>

#include "kernels/family.h"

SPK_BEGIN

// A number's key is an unsigned one that rises with it. NaN has all bits set, and -0 has the key of +0.
SPI_SHARED uint32_t spk_key_of_f32(float x) {
    uint32_t bits = 0;
    memcpy(&bits, &x, sizeof bits);
    return x != x ? UINT32_MAX : x < 0 ? ~bits : bits | 0x80000000U;
}

SPI_SHARED uint64_t spk_key_of_f64(double x) {
    uint64_t bits = 0;
    memcpy(&bits, &x, sizeof bits);
    return x != x ? UINT64_MAX : x < 0 ? ~bits : bits | (uint64_t)1 << 63;
}

SPI_SHARED uint64_t spk_key_of_i64(int64_t x) { return (uint64_t)x ^ (uint64_t)1 << 63; }

typedef struct spk_sort_kernels {
    // x [rows, length] -> i64 order [rows, count], both contiguous: the first `count` positions of each row, sorted by
    // their keys. Ties keep the lower index first, in either direction.
    void (*argsort)(const spi_view *x, bool descending, int64_t count, spi_memory order);
} spk_sort_kernels;

SPK_END

#endif
