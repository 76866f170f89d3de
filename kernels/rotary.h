// Rotary positions.
#ifndef SPOOL_KERNELS_ROTARY_H
#define SPOOL_KERNELS_ROTARY_H

#include "kernels/family.h"

SPK_BEGIN

typedef struct {
    int64_t width;     // the last `width` features rotate, in pairs; the rest are copied
    int64_t first;     // row n is at position first + n, or at first + positions[b, n]
    double base;       // pair i rotates by position * base^(-2 i / width), an angle that needs f64 at long contexts
    bool inverse;      // rotates the other way, which is the gradient
    bool interleaved;  // pair i is features 2 i and 2 i + 1, and not i and i + width / 2
    const spi_view *positions;    // NULL, or i64 [B or 1, N], contiguous
    const spi_view *frequencies;  // NULL, or f32 or f64 [width / 2], contiguous: in place of the powers of `base`
} spk_rotation;

typedef struct spk_rotary_kernels {
    // x and out are [B, H, N, D] of one dtype, with a last stride of 1.
    void (*rotate)(const spk_rotation *rotation, const spi_view *x, const spi_view *out);
} spk_rotary_kernels;

SPK_END

#endif
