// Every pointwise op, with its value and its derivatives. One entry serves every dtype and device.
//
//     OP(name, kind, value, what a's gradient reads, that gradient, what b's gradient reads, that gradient)
//
// The kind is NUMBER (keeps the dtype), REAL (turns integers into floats) or TEST (gives bool).
//
// The formulas are of type T: f32, f64, or i64 for the integer ops' values. `a` and `b` are the inputs, `y` is the
// result and `g` the upstream gradient. An op saves only what its wanted gradients read:
//
//     ZERO            nothing: the formula is 0
//     SAME            the formula is g, which is passed on without a kernel
//     G               g alone
//     A, B, AB, Y     g, and those variables
//
// They keep to what C, CUDA and WGSL share, so there is no ?:, no cast, and no != of a NaN. T(x) makes a T of a
// fraction or a comparison, and spk_where(condition, yes, no) chooses. Each back end supplies those two and spk_ abs,
// isnan, exp, log, sqrt, sin, cos, tanh, erf, pow, floor_div, remainder and gauss, the exp(-x^2) inside erf. Values
// also use floor, round, log1p, expm1 and precise_erf, which unlike erf keeps its digits near zero.
#ifndef SPOOL_KERNELS_POINTWISE_OPS_H
#define SPOOL_KERNELS_POINTWISE_OPS_H

// -g a / b^2, in an order in which no step overflows unless the result does.
#define SPK_DIVISOR_GRADIENT(a, b, g) \
    (-(g)*spk_where(spk_abs(b) < 1, (a) / (b), 1) / (b)*spk_where(spk_abs(b) < 1, 1, (a) / (b)))

#define SPK_SIGMOID(x) (1 / (1 + spk_exp(-(x))))
#define SPK_SILU_SLOPE(x) (SPK_SIGMOID(x) * (1 + (x) * (1 - SPK_SIGMOID(x))))
#define SPK_NORMAL_CDF(x) (T(0.5) + T(0.5) * spk_erf(T(0.70710678118654752440) * (x)))
#define SPK_GELU_SLOPE(x) \
    (SPK_NORMAL_CDF(x) + T(0.39894228040143267794) * spk_gauss(T(0.70710678118654752440) * (x)) * (x))
// (1 + tanh(u)) / 2 = sigmoid(2 u), with u = sqrt(2 / pi) (x + 0.044715 x^3).
#define SPK_TANH_CDF(x) SPK_SIGMOID(T(1.59576912160573071176) * (x) * (1 + T(0.044715) * (x) * (x)))
// Past x^2 = 1000 the CDF is exactly 0 or 1. The bound keeps the slope of 2 u finite there, so that it is 0 times that.
#define SPK_TANH_GELU_SLOPE(x)                                         \
    (SPK_TANH_CDF(x) + SPK_TANH_CDF(x) * (1 - SPK_TANH_CDF(x)) * (x) * \
                           (T(1.59576912160573071176) +                \
                            T(1.59576912160573071176 * 0.134145) * spk_where((x) * (x) < 1000, (x) * (x), 1000)))
// Exact at both ends, and constant if a = b. Only with unlike signs could b - a overflow.
#define SPK_LERP(a, b, w)                                 \
    spk_where((a) * (b) < 0, (a) * (1 - (w)) + (b) * (w), \
              spk_where((w) < T(0.5), (a) + (w) * ((b) - (a)), (b) - (1 - (w)) * ((b) - (a))))

// clang-format off
// The ops that integers have too. `where` takes its condition as g; `copy` is the cast.
#define SPK_INTEGER_OPS(OP)                                                                                            \
    OP(copy,        NUMBER, a,                           SAME, g,                        ZERO, 0)                      \
    OP(neg,         NUMBER, -a,                          G,    -g,                       ZERO, 0)                      \
    OP(add,         NUMBER, a + b,                       SAME, g,                        SAME, g)                      \
    OP(sub,         NUMBER, a - b,                       SAME, g,                        G,    -g)                     \
    OP(where,       NUMBER, spk_where(g != 0, a, b),     ZERO, 0,                        ZERO, 0)                      \
    OP(floor_div,   NUMBER, spk_floor_div(a, b),         ZERO, 0,                        ZERO, 0)                      \
    OP(remainder,   NUMBER, spk_remainder(a, b),         SAME, g,                        AB, -g * spk_floor_div(a, b)) \
    OP(mul,         NUMBER, a * b,                       B,    g * b,                    A,    g * a)                  \
    OP(relu,        NUMBER, spk_where(a < 0, 0, a),      A,    spk_where(a <= 0, 0, g),  ZERO, 0)                      \
    OP(at_least,    NUMBER, spk_where(a < b, b, a),      AB,   spk_where(a >= b, g, 0),  ZERO, 0)                      \
    OP(at_most,     NUMBER, spk_where(a > b, b, a),      AB,   spk_where(a <= b, g, 0),  ZERO, 0)                      \
    OP(abs,         NUMBER, spk_where(a <= 0, 0 - a, a), A,    spk_where(a > 0, g, spk_where(a < 0, -g, 0)), ZERO, 0)  \
    OP(sign,        NUMBER, T(a > 0) - T(a < 0),         ZERO, 0,                        ZERO, 0)                      \
    OP(maximum,     NUMBER, spk_where(a < b || spk_isnan(b), b, a),                                                    \
                                                         AB,   spk_where(a == b, g / 2, spk_where(a < b, 0, g)),       \
                                                         AB,   spk_where(a == b, g / 2, spk_where(a > b, 0, g)))       \
    OP(minimum,     NUMBER, spk_where(a > b || spk_isnan(b), b, a),                                                    \
                                                         AB,   spk_where(a == b, g / 2, spk_where(a > b, 0, g)),       \
                                                         AB,   spk_where(a == b, g / 2, spk_where(a < b, 0, g)))       \
    OP(pow,         NUMBER, spk_pow(a, b),               AB,   spk_where(b == 0, 0, g * spk_pow(a, b - 1) * b),        \
                                                  AB, spk_where(a == 0 && b >= 0, 0, g * spk_pow(a, b) * spk_log(a)))  \
    OP(eq,          TEST,   T(a == b),                   ZERO, 0,                        ZERO, 0)                      \
    OP(ne,          TEST,   T(!(a == b)),                ZERO, 0,                        ZERO, 0)                      \
    OP(lt,          TEST,   T(a < b),                    ZERO, 0,                        ZERO, 0)                      \
    OP(le,          TEST,   T(a <= b),                   ZERO, 0,                        ZERO, 0)                      \
    OP(gt,          TEST,   T(a > b),                    ZERO, 0,                        ZERO, 0)                      \
    OP(ge,          TEST,   T(a >= b),                   ZERO, 0,                        ZERO, 0)                      \
    OP(logical_and, TEST,   T(!(a == 0 || b == 0)),      ZERO, 0,                        ZERO, 0)                      \
    OP(logical_or,  TEST,   T(!(a == 0 && b == 0)),      ZERO, 0,                        ZERO, 0)                      \
    OP(logical_not, TEST,   T(a == 0),                   ZERO, 0,                        ZERO, 0)

// `lerp` takes its weight as g. Those after it are parts of losses and reductions; `scaled_square` and `smooth_l1` take a
// constant for b, and `half_gap` is a difference that cannot overflow.
#define SPK_FLOAT_OPS(OP)                                                                                              \
    OP(div,           REAL, a / b,                 B,  g / b,                      AB,   SPK_DIVISOR_GRADIENT(a, b, g)) \
    OP(log,           REAL, spk_log(a),            A,  g / a,                      ZERO, 0)                            \
    OP(sin,           REAL, spk_sin(a),            A,  g * spk_cos(a),             ZERO, 0)                            \
    OP(cos,           REAL, spk_cos(a),            A,  -g * spk_sin(a),            ZERO, 0)                            \
    OP(exp,           REAL, spk_exp(a),            Y,  g * y,                      ZERO, 0)                            \
    OP(sqrt,          REAL, spk_sqrt(a),           Y,  g / (2 * y),                ZERO, 0)                            \
    OP(tanh,          REAL, spk_tanh(a),           Y,  g * (1 - y * y),            ZERO, 0)                            \
    OP(sigmoid,       REAL, SPK_SIGMOID(a),        Y,  g * y * (1 - y),            ZERO, 0)                            \
    OP(silu,          REAL, a * SPK_SIGMOID(a),    A,  g * SPK_SILU_SLOPE(a),      ZERO, 0)                            \
    OP(swiglu,        REAL, a * SPK_SIGMOID(a) * b,                                                                    \
                                                   AB, g * (b * SPK_SILU_SLOPE(a)), A,   g * (a * SPK_SIGMOID(a)))     \
    OP(gelu,          REAL, a * SPK_NORMAL_CDF(a), A,  g * SPK_GELU_SLOPE(a),      ZERO, 0)                            \
    OP(gelu_tanh,     REAL, a * SPK_TANH_CDF(a),   A,  g * SPK_TANH_GELU_SLOPE(a), ZERO, 0)                            \
    OP(rsqrt,         REAL, 1 / spk_sqrt(a),       Y,  T(-0.5) * g * y * y * y,    ZERO, 0)                            \
    OP(log1p,         REAL, spk_log1p(a),          A,  g / (1 + a),                ZERO, 0)                            \
    OP(expm1,         REAL, spk_expm1(a),          A,  g * spk_exp(a),             ZERO, 0)                            \
    OP(erf,           REAL, spk_precise_erf(a),    A,  g * T(1.1283791670955125739) * spk_gauss(a), ZERO, 0)           \
    OP(floor,         REAL, spk_floor(a),          ZERO, 0,                        ZERO, 0)                            \
    OP(round,         REAL, spk_round(a),          ZERO, 0,                        ZERO, 0)                            \
    OP(softplus,      REAL, spk_where(a > 20, a, spk_log1p(spk_exp(a))),                                               \
                                                   A,  spk_where(a > 20, g, g * SPK_SIGMOID(a)), ZERO, 0)              \
    OP(leaky_relu,    REAL, spk_where(a > 0, a, a * b),                                                                \
                                                   AB, spk_where(a > 0, g, g * b), ZERO, 0)                            \
    OP(lerp,          REAL, SPK_LERP(a, b, g),     ZERO, 0,                        ZERO, 0)                            \
    OP(scaled_square, REAL, a * b * a,             AB, g * (2 * b * a),            ZERO, 0)                            \
    OP(half_gap,      REAL, a / 2 - b / 2,         G,  g / 2,                      G,    -g / 2)                       \
    OP(exp_gap,       REAL, spk_exp(a - b),        Y,  g * y,                      Y,    -g * y)                       \
    OP(smooth_l1,     REAL, spk_where(spk_abs(a) < b, a / b * a / 2, spk_abs(a) - b / 2),                              \
                                                   AB, spk_where(a > b, g, spk_where(a < -b, -g, a / b * g)), ZERO, 0) \
    OP(bce,           REAL, a * (T(a > 0) - b) + spk_log1p(spk_exp(-spk_abs(a))),                                      \
                                                   AB, g * (SPK_SIGMOID(a) - b),   A,    -g * a)
// clang-format on

#define SPK_POINTWISE_OPS(OP) SPK_INTEGER_OPS(OP) SPK_FLOAT_OPS(OP)

#endif
