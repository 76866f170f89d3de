// What dense and sparse attention have in common.
#ifndef SPOOL_KERNELS_HEADS_H
#define SPOOL_KERNELS_HEADS_H

#include "kernels/family.h"

// The widest Dk and Dv that the fused kernels must take.
enum { SPK_MAX_HEAD_WIDTH = 1024 };

// Views of one dtype, with B, H, Nq, Nk, Dk and Dv all at least 1. Last strides are 1, and the others anything. On a
// GPU every row of a bf16 view whose width is a multiple of 8 starts at a multiple of 16 bytes.
//
// Query head h reads key/value head h / (H / Hkv). Gradients come in the same struct: `out` is the upstream one, and
// the kernel fills the other three.
typedef struct {
    const spi_view *q;    // [B, H, Nq, Dk]
    const spi_view *k;    // [B, Hkv, Nk, Dk]
    const spi_view *v;    // [B, Hkv, Nk, Dv]
    const spi_view *out;  // [B, H, Nq, Dv]; zeros for a query with no key
} spk_heads;

// A query sees the keys from `start` up to, but without, `end`, with 0 <= start <= end <= Nk. Problems have them as a
// contiguous i32 view [B, Nq, 2], which already leaves out what causal hides. A key outside every range of its batch
// row may hold NaN, as padding and the free part of a cache do, and that must reach no result.
typedef struct {
    int32_t start, end;
} spk_range;

// The least range that holds both, where an empty one adds nothing. Start from {INT32_MAX, 0}.
SPI_SHARED spk_range spk_join_ranges(spk_range hull, spk_range range) {
    if (range.start < range.end && range.start < hull.start) hull.start = range.start;
    if (range.start < range.end && range.end > hull.end) hull.end = range.end;
    return hull;
}

SPI_SHARED const spk_range *spk_ranges(const spi_view *view) { return view ? (const spk_range *)spk_data(view) : NULL; }

#endif
