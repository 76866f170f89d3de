// The exponential, logarithm and sine of an f64 by Taylor's series, within 2 ulp or so. Unlike libm's, they vectorise.
#ifndef SPOOL_KERNELS_CPU_MATHS_F64_H
#define SPOOL_KERNELS_CPU_MATHS_F64_H

#include <float.h>
#include <math.h>
#include <string.h>

#include "kernels/cpu/real.h"

// Adding this rounds to an integer, and leaves that in the low bits.
#define F64_ROUNDER 0x1.8p52
// The first part is short, so its multiples are exact.
#define LOG_2_HIGH 0x1.62E42FEEp-1
#define LOG_2_LOW 0x1.A39EF35793C76p-33

ALWAYS_INLINE uint64_t bits_of_f64(double x) {
    uint64_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

ALWAYS_INLINE double f64_of_bits(uint64_t bits) {
    double x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

// 2^n, for shifted = n + F64_ROUNDER.
ALWAYS_INLINE double power_of_two(double shifted) { return f64_of_bits((bits_of_f64(shifted) + 1023) << 52); }

ALWAYS_INLINE double exp_f64(double x) {
    // x = n log 2 + r. 2^n comes in two factors, so that it reaches the denormals and infinity.
    double bounded = x > 710 ? 710 : x, n = (bounded * 1.4426950408889634 + F64_ROUNDER) - F64_ROUNDER;
    double r = bounded - n * LOG_2_HIGH - n * LOG_2_LOW, z = r * r, half = n * 0.5 + F64_ROUNDER;
    double even =
        1.0 / 2 + z * (1.0 / 24 + z * (1.0 / 720 + z * (1.0 / 40320 + z * (1.0 / 3628800 + z * (1.0 / 479001600)))));
    double odd = 1.0 / 6 + z * (1.0 / 120 +
                                z * (1.0 / 5040 + z * (1.0 / 362880 + z * (1.0 / 39916800 + z * (1.0 / 6227020800)))));
    double power =
        (1 + (r + z * (even + r * odd))) * power_of_two(half) * power_of_two(n - (half - F64_ROUNDER) + F64_ROUNDER);
    return x < -746 ? 0 : power;
}

ALWAYS_INLINE double log_f64(double x) {
    // x = 2^n (1 + f), with 1 + f within a factor of sqrt(2) of 1, and log(1 + f) = 2 atanh(s) = f - s f + 2 s^3 / 3 +
    // ...
    uint64_t bits = bits_of_f64(x * (x < DBL_MIN ? 0x1p54 : 1)), exponent = (bits + 0x95F619980C433) >> 52;
    double n = f64_of_bits(bits_of_f64(0x1p52) | exponent) - 0x1p52 - (x < DBL_MIN ? 1023.0 + 54 : 1023.0);
    double f = f64_of_bits(bits - ((exponent - 1023) << 52)) - 1, s = f / (2 + f), z = s * s, w = z * z;
    double even = 2.0 / 3 + w * (2.0 / 7 + w * (2.0 / 11 + w * (2.0 / 15 + w * (2.0 / 19))));
    double odd = 2.0 / 5 + w * (2.0 / 9 + w * (2.0 / 13 + w * (2.0 / 17 + w * (2.0 / 21))));
    double of_positive = n * LOG_2_HIGH + (f - (s * (f - z * (even + z * odd)) - n * LOG_2_LOW));
    return x == 0 ? -INFINITY : x < 0 ? NAN : x < INFINITY ? of_positive : x;
}

// Up to here, multiples of the parts of pi below are exact.
#define is_near_angle(x) ((x) > -0x1p23 && (x) < 0x1p23)

// The r of at most pi / 2 for which sin(r) = sin(x + pi phase). The phase is 0 or 1 / 2, and x is_near_angle.
ALWAYS_INLINE double reduced_angle(double x, double phase) {
    double shifted = (x * 0.318309886183790672 + phase) + F64_ROUNDER, turns = shifted - F64_ROUNDER - phase;
    double r = x - turns * 0x1.921FB54p1;
#ifdef REAL_IS_FLOAT
    r -= turns * 0x1.10B4611A62633p-29;
#else
    r = r - turns * 0x1.10B46118p-29 - turns * 0x1.313198Ap-60 - turns * 0x1.701B839A25204p-91;
#endif
    return f64_of_bits(bits_of_f64(r) ^ bits_of_f64(shifted) << 63);
}

// Of a reduced angle.
ALWAYS_INLINE double sin_f64(double r) {
    double z = r * r, w = z * z;
    double even = 1.0 / 120 +
                  w * (1.0 / 362880 + w * (1.0 / 6227020800 + w * (1 / 355687428096e3 + w * (1 / 5109094217170944e4))));
    double odd = 1.0 / 5040 + w * (1.0 / 39916800 + w * (1.0 / 1307674368e3 + w * (1 / 121645100408832e3)));
    double sine = r + r * z * (z * (even - z * odd) - 1.0 / 6);
    return r == 0 ? r : sine > 1 ? 1 : sine < -1 ? -1 : sine;
}

#endif
