// The f32 logarithm and sine as polynomials, without branches or calls. Each rounding is written out, so every device
// and instruction set gets the same bits.
#ifndef SPOOL_KERNELS_SERIES_H
#define SPOOL_KERNELS_SERIES_H

#include <math.h>
#include <string.h>

#include "tensor/view.h"

SPI_SHARED float spk_fma(float a, float b, float c) {
#if defined(__x86_64__) && !defined(__FMA__) && !defined(__CUDA_ARCH__)
    return (float)((double)a * b + c);  // differs once in 2^29 times, where fmaf would be a slow call
#else
    return fmaf(a, b, c);
#endif
}

// 2^exponent (1 + fraction), where 1 + fraction is within a factor of sqrt(2) of 1.
typedef struct {
    float exponent, fraction;
} spk_scaled;

// Of a positive, normal and finite x.
SPI_SHARED spk_scaled spk_split(float x) {
    int32_t bits = 0;
    memcpy(&bits, &x, sizeof bits);
    int32_t exponent = (bits - 0x3F3504F3) >> 23;
    bits -= exponent * (1 << 23);
    memcpy(&x, &bits, sizeof x);
    spk_scaled parts = {(float)exponent, x - 1};
    return parts;
}

// Within 1.5 ulp.
SPI_SHARED float spk_log_of(spk_scaled x) {
    float f = x.fraction, tail = spk_fma(0.0873483633F, f, -0.143075190F);
    tail = spk_fma(spk_fma(spk_fma(tail, f, 0.149179747F), f, -0.165705086F), f, 0.199620721F);
    tail = spk_fma(spk_fma(spk_fma(tail, f, -0.250017552F), f, 0.333339502F), f, -0.499999916F);
    return spk_fma(x.exponent, 0.693147181F, spk_fma(tail * f, f, f));
}

// sin(r) / r for r^2 = z, where |r| <= pi / 2, within 7e-9. `fma` is that of the type T.
#define SPK_SINC(T, fma, z)                                                                                          \
    fma(fma(fma(fma((T)2.605765654e-6, z, (T)-1.98095964944e-4), z, (T)8.33306616426e-3), z, (T)-0.166666595475), z, \
        (T)1)

#endif
