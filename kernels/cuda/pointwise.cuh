// The formulas of pointwise_ops.h on a GPU.
#pragma once
#include "kernels/arithmetic.h"
#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/ptx.cuh"
#include "kernels/pointwise.h"

#define spk_abs fabs
#define spk_exp exp
#define spk_log log
#define spk_sqrt sqrt
#define spk_sin sin
#define spk_cos cos
#define spk_tanh tanh
#define spk_floor floor
#define spk_round rint
#define spk_log1p log1p
#define spk_expm1 expm1
#define spk_precise_erf erf

__device__ inline double spk_gauss(double x) { return exp(-x * x); }
__device__ inline float spk_gauss(float x) { return exp2_approx(-1.44269504f * x * x); }
__device__ inline double spk_erf(double x) { return erf(x); }

// The CPU's formula (Abramowitz and Stegun, 7.1.26). erff takes twice the instructions, which bf16 GELU would feel.
__device__ inline float spk_erf(float x) {
    float t = reciprocal_approx(1 + 0.3275911f * fabsf(x));
    float series =
        t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    return copysignf(1 - series * spk_gauss(x), x);
}

template <typename T>
__device__ T spk_remainder(T a, T b) {
    return T(spk_real_remainder(a, b));
}
template <typename T>
__device__ T spk_floor_div(T a, T b) {
    return T(spk_real_floor_div(a, b));
}
template <typename T>
__device__ __noinline__ T large_power(T a, T b) {
    return pow(a, b);
}
template <typename T>
__device__ T spk_small_power(T a, T b) {
    int n = abs(int(b));
    T x = b < 0 ? 1 / a : a;
    return SPK_SMALL_POWER(x, n);
}
template <typename T>
__device__ T spk_pow(T a, T b) {
    return b == 2 ? a * a : spk_is_small_whole(b) ? spk_small_power(a, b) : large_power(a, b);
}
__device__ inline int64_t spk_remainder(int64_t a, int64_t b) { return spk_integer_remainder(a, b); }
__device__ inline int64_t spk_floor_div(int64_t a, int64_t b) { return spk_integer_floor_div(a, b); }
__device__ inline int64_t spk_pow(int64_t a, int64_t b) { return spk_integer_pow(a, b); }

// Floor division and remainder work in f64 even for f32. They have a kernel of their own there, lest every op pay for
// their registers.
template <typename T>
__host__ __device__ constexpr bool goes_through_f64(spk_pointwise_op op) {
    return std::is_same_v<T, float> && (op == SPK_OP_floor_div || op == SPK_OP_remainder);
}

// clang-format off
#define VALUE_CASE(name, kind, value, ...) case SPK_OP_##name: return T(value);
#define PARTS_CASE(name, kind, value, reads_a, grad_a, reads_b, grad_b) \
    case SPK_OP_##name: \
        if (goes_through_f64<T>(SPK_OP_##name) != ThroughF64) return 0; \
        return part == SPK_VALUE ? T(value) : part == SPK_GRAD_A ? T(grad_a) : T(grad_b);
// clang-format on

// With constants for `op` and `part`, this shrinks to one expression.
template <typename T, bool ThroughF64 = false>
__device__ __forceinline__ T evaluate(spk_pointwise_op op, spk_pointwise_part part, T a, T b, T g) {
    if constexpr (std::is_integral_v<T>) {
        switch (op) {
            SPK_INTEGER_OPS(VALUE_CASE)
            default: return 0;
        }
    } else {
        T y = a;
        switch (op) {
            SPK_POINTWISE_OPS(PARTS_CASE)
            default: return 0;
        }
    }
}
