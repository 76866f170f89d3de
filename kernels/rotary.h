// Rotary positions.
#ifndef SPOOL_KERNELS_ROTARY_H
#define SPOOL_KERNELS_ROTARY_H

#include "kernels/family.h"

SPK_BEGIN

typedef struct {
    int64_t width;  // the last `width` features rotate, the first half of them with the second; the rest are copied
    int64_t first;  // the position of row 0
    double base;    // pair i rotates by position * base^(-2 i / width), an angle that needs f64 at long contexts
    bool inverse;   // rotates the other way, which is the gradient
} spk_rotation;

typedef struct spk_rotary_kernels {
    // x and out are [B, H, N, D] of one dtype, with a last stride of 1.
    void (*rotate)(const spk_rotation *rotation, const spi_view *x, const spi_view *out);
} spk_rotary_kernels;

SPK_END

#endif
