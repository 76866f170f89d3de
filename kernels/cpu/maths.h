// Functions of one real. Those that training leans on have no branches or calls, so that a loop under `#pragma omp
// simd` turns them into vector code; the rest come from libm.
#ifndef SPOOL_KERNELS_CPU_MATHS_H
#define SPOOL_KERNELS_CPU_MATHS_H

#include <float.h>
#include <math.h>
#include <string.h>

#include "kernels/arithmetic.h"
#include "kernels/cpu/maths_f64.h"
#include "kernels/series.h"

#define spk_gauss(x) spk_exp(-(x) * (x))

#ifdef REAL_IS_FLOAT

#define LIBM(name) name##f
#define REAL_MIN FLT_MIN
#define REAL_MAX FLT_MAX

// Within 2 ulp. Results below 2^-125 become zero, which also keeps slow denormals out of a softmax.
ALWAYS_INLINE float spk_exp(float x) {
    // x = n log 2 + r. Adding 1.5 * 2^23 rounds to an integer, and leaves that in the low bits.
    const float rounder = 12582912.0F;
    float bounded = x > 89.0F ? 89.0F : x;
    float shifted = bounded * 1.44269504F + rounder, n = shifted - rounder;
    float r = bounded - n * 0.693359375F + n * 2.12194440e-4F;
    float tail = 0.5F + r * (0.166665770F + r * (0.0416665547F + r * (0.00836317307F + r * 0.00139261761F)));
    uint32_t bits;
    memcpy(&bits, &shifted, sizeof bits);
    bits = (bits + 126) << 23;  // 2^(n - 1), which still fits at n = 128
    float power;
    memcpy(&power, &bits, sizeof power);
    return x < -86.6F ? 0.0F : (2 + r * (2 + 2 * r * tail)) * power;
}

ALWAYS_INLINE float spk_log(float x) {
    spk_scaled parts = spk_split(x < FLT_MIN ? x * 0x1p24F : x);
    parts.exponent -= x < FLT_MIN ? 24.0F : 0.0F;
    float of_positive = spk_log_of(parts);
    return x == 0 ? -INFINITY : x < 0 ? NAN : x < INFINITY ? of_positive : x;
}

// In f64, so that it rounds to 1 at the top.
ALWAYS_INLINE float sin_of_reduced(double r) {
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
    return (float)(r * SPK_SINC(double, MULTIPLY_ADD, r *r));
}

// Within 3e-7, absolute (Abramowitz and Stegun, 7.1.26): enough for GELU, which adds it to 1.
ALWAYS_INLINE float spk_erf(float x) {
    float t = 1 / (1 + 0.3275911F * fabsf(x));
    float series =
        t * (0.254829592F + t * (-0.284496736F + t * (1.421413741F + t * (-1.453152027F + t * 1.061405429F))));
    return copysignf(1 - series * spk_gauss(x), x);
}

ALWAYS_INLINE float spk_tanh(float x) {
    // Near zero the quotient cancels, and the Taylor series takes over.
    float s = x * x;
    float near_zero = x + x * s * (-1.0F / 3 + s * (2.0F / 15 + s * (-17.0F / 315 + s * (62.0F / 2835))));
    return s < 0.09F ? near_zero : copysignf(1 - 2 / (spk_exp(2 * fabsf(x)) + 1), x);
}

#else

#define LIBM(name) name
#define REAL_MIN DBL_MIN
#define REAL_MAX DBL_MAX
#define spk_exp exp_f64
#ifdef __AVX2__
#define spk_log log_f64
#else
#define spk_log log  // whose table beats a series in two lanes
#endif
#define sin_of_reduced sin_f64
#define spk_erf erf
#define spk_tanh tanh

#endif

#define spk_abs LIBM(fabs)
#define spk_sqrt LIBM(sqrt)

// Sines and powers call libm for rare arguments, which keeps a loop scalar. A loop that has looked at its arguments
// says what it knows by shadowing KNOWN_ARGUMENTS.
typedef enum { ANY_ARGUMENTS, COMMON_ARGUMENTS, ONE_SMALL_EXPONENT } known_arguments;
enum { KNOWN_ARGUMENTS = ANY_ARGUMENTS };
#define KNOWS(kind) ((int)KNOWN_ARGUMENTS == (kind))

#define spk_sin(x) (KNOWS(COMMON_ARGUMENTS) || is_near_angle(x) ? sin_of_reduced(reduced_angle(x, 0)) : LIBM(sin)(x))
#define spk_cos(x) (KNOWS(COMMON_ARGUMENTS) || is_near_angle(x) ? sin_of_reduced(reduced_angle(x, 0.5)) : LIBM(cos)(x))

#define spk_floor LIBM(floor)
#define spk_round LIBM(rint)

#ifdef REAL_IS_FLOAT

// The second term is what rounding took from u.
ALWAYS_INLINE float spk_log1p(float x) {
    float u = 1 + x, inside = spk_log_of(spk_split(u)) + (x - (u - 1)) / u;
    return u > 0 ? (u < INFINITY ? inside : u) : (u == 0 ? -INFINITY : NAN);
}

// These two take their Taylor series near zero.
ALWAYS_INLINE float spk_expm1(float x) {
    float tail = 1.0F / 24 + x * (1.0F / 120 + x * (1.0F / 720 + x * (1.0F / 5040 + x * (1.0F / 40320))));
    return fabsf(x) < 0.5F ? x * (1 + x * (0.5F + x * (1.0F / 6 + x * tail))) : spk_exp(x) - 1;
}

ALWAYS_INLINE float spk_precise_erf(float x) {
    float s = x * x, tail = -1.0F / 42 + s * (1.0F / 216 + s * (-1.0F / 1320 + s * (1.0F / 9360)));
    return s < 0.4F ? 1.12837917F * x * (1 + s * (-1.0F / 3 + s * (0.1F + s * tail))) : spk_erf(x);
}

#else

#define spk_log1p log1p
#define spk_expm1 expm1
#define spk_precise_erf erf

#endif

#ifdef SPK_VARIANT_i64

#define spk_remainder spk_integer_remainder
#define spk_floor_div spk_integer_floor_div
#define spk_pow spk_integer_pow

#else

static inline real spk_remainder(real a, real b) { return (real)spk_real_remainder(a, b); }
static inline real spk_floor_div(real a, real b) { return (real)spk_real_floor_div(a, b); }

ALWAYS_INLINE real small_power(real base, real exponent) {
    if (exponent == 2) return base * base;
    real x = exponent < 0 ? 1 / base : base;
    int n = (int)spk_abs(exponent);
    return SPK_SMALL_POWER(x, n);
}

// Of f32, with a base that has no minus sign, and a finite exponent.
ALWAYS_INLINE real common_power(real base, real exponent) {
    real power = (real)exp_f64(exponent * log_f64(base));
    return exponent == 0 ? 1 : power;
}

#define spk_pow(a, b)                                                          \
    (KNOWS(COMMON_ARGUMENTS)                              ? common_power(a, b) \
     : KNOWS(ONE_SMALL_EXPONENT) || spk_is_small_whole(b) ? small_power(a, b)  \
                                                          : LIBM(pow)(a, b))

#endif

#endif
