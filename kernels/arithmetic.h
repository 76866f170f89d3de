// The arithmetic of pointwise_ops.h that the CPU and CUDA share: Python's // and %, and powers of integers.
#ifndef SPOOL_KERNELS_ARITHMETIC_H
#define SPOOL_KERNELS_ARITHMETIC_H

#include <math.h>

#include "kernels/family.h"

#define spk_where(condition, yes, no) ((condition) ? (yes) : (no))
#define spk_isnan(x) ((x) != (x))

// Whole exponents from -8 to 8 are worth multiplying out: x^n for n = 0 .. 8, of the base or of its reciprocal. No
// product that is used overflows unless the result does.
#define spk_is_small_whole(b) ((int)((b) >= -8 && (b) <= 8 ? (b) : 0) == (b))
#define SPK_SQUARE(x) ((x) * (x))
#define SPK_SMALL_POWER(x, n)                                                                    \
    (((n)&1 ? (x) : 1) * ((n)&2 ? SPK_SQUARE(x) : 1) * ((n)&4 ? SPK_SQUARE(SPK_SQUARE(x)) : 1) * \
     ((n)&8 ? SPK_SQUARE(SPK_SQUARE(SPK_SQUARE(x))) : 1))

// The quotient rounds down, and the remainder, even a zero, has the sign of the divisor. f32 goes through these too: in
// its own precision a quotient past 2^22 could be off by one.
SPI_SHARED double spk_real_remainder(double a, double b) {
    double rest = fmod(a, b);
    return rest == 0 ? copysign(0.0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

// From the remainder, which is exact: floor(1 / 0.1) is 10, but 1 // 0.1 is 9.
SPI_SHARED double spk_real_floor_div(double a, double b) {
    if (b == 0) return a / b;
    double rest = fmod(a, b), quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
    if (quotient == 0) return copysign(0.0, a) * copysign(1.0, b);
    double whole = floor(quotient);  // the quotient is whole but for its rounding
    return whole + (quotient - whole > 0.5);
}

// Division by zero gives zero, and results wrap around.
SPI_SHARED int64_t spk_integer_remainder(int64_t a, int64_t b) {
    int64_t rest = b == 0 || b == -1 ? 0 : a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

SPI_SHARED int64_t spk_integer_floor_div(int64_t a, int64_t b) {
    if (b == 0 || b == -1) return (int64_t)((uint64_t)a * (uint64_t)b);
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

SPI_SHARED int64_t spk_integer_pow(int64_t base, int64_t exponent) {
    if (exponent < 0) return base != 1 && base != -1 ? 0 : exponent & 1 ? base : 1;
    uint64_t power = 1;
    for (uint64_t square = (uint64_t)base; exponent > 0; exponent >>= 1, square *= square) {
        if (exponent & 1) power *= square;
    }
    return (int64_t)power;
}

#endif
