// The formulas of pointwise_ops.h on a GPU.
#pragma once
#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/ptx.cuh"
#include "kernels/pointwise.h"

#define spk_exp exp
#define spk_log log
#define spk_sqrt sqrt
#define spk_sin sin
#define spk_cos cos
#define spk_tanh tanh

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

// As in Python, the remainder has the divisor's sign. Integer division by zero gives zero.
template <typename T>
__device__ T spk_remainder(T a, T b) {
    T rest;
    if constexpr (std::is_integral_v<T>) {
        rest = b == 0 || b == -1 ? 0 : a % b;
    } else {
        rest = fmod(a, b);
    }
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <typename T>
__device__ T spk_floor_div(T a, T b) {
    if constexpr (std::is_integral_v<T>) {
        if (b == 0 || b == -1) return T(uint64_t(a) * uint64_t(b));
        return a / b - (a % b != 0 && (a < 0) != (b < 0));
    } else {
        if (b == 0) return a / b;
        T rest = fmod(a, b);
        return round((a - rest) / b) - T(rest != 0 && (rest < 0) != (b < 0));
    }
}

template <typename T>
__device__ T spk_pow(T a, T b) {
    if constexpr (std::is_integral_v<T>) {
        if (b < 0) return a == 1 || a == -1 ? (b & 1 ? a : 1) : 0;
        uint64_t power = 1;
        for (uint64_t square = a; b > 0; b >>= 1, square *= square) power *= b & 1 ? square : 1;
        return T(power);
    } else {
        return b == 2 ? a * a : pow(a, b);
    }
}

// clang-format off
#define VALUE_CASE(name, kind, value, ...) case SPK_OP_##name: return T(value);
#define PARTS_CASE(name, kind, value, grad_a, grad_b) \
    case SPK_OP_##name: return part == SPK_VALUE ? T(value) : part == SPK_GRAD_A ? T(grad_a) : T(grad_b);
// clang-format on

// With constants for `op` and `part`, this shrinks to one expression.
template <typename T>
__device__ __forceinline__ T evaluate(spk_pointwise_op op, spk_pointwise_part part, T a, T b, T g) {
    if constexpr (std::is_integral_v<T>) {
        switch (op) {
            SPK_INTEGER_OPS(VALUE_CASE)
            default: return 0;
        }
    } else {
        switch (op) {
            SPK_POINTWISE_OPS(PARTS_CASE)
            default: return 0;
        }
    }
}
