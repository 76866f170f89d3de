// A call's bounds on its keys, as the ranges that the attention kernels take.
#ifndef SPOOL_KERNELS_RANGES_H
#define SPOOL_KERNELS_RANGES_H

#include "kernels/heads.h"

SPK_BEGIN

typedef struct {
    const spi_view *start, *end;  // each NULL, or i32 or i64 [B, Nq] with any strides and values
    spk_range all;                // what holds for every query, within 0 .. Nk
    int64_t reach;                // query i sees no key past i + reach
    int64_t key_block;            // the result counts blocks of so many keys: those of which a query sees any
    const spi_view *ranges;       // the result; see spk_range
} spk_key_bounds;

typedef struct spk_ranges_kernels {
    void (*make)(const spk_key_bounds *bounds);
} spk_ranges_kernels;

SPK_END

#endif
