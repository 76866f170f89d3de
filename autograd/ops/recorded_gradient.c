// The gradients of kernels/pointwise_ops.h once more, made of ops that have gradients themselves. That gives
// derivatives of every order. The op table's tests hold each to its kernel.
#include "autograd/ops/recorded_gradient.h"

#include <math.h>

#include "autograd/ops/operands.h"

#define N sp_number

static double value_of(const sp_tensor *number) {
    const void *data = spi_host_data(number);
    return number->view.dtype == SP_F64 ? *(const double *)data : (double)*(const int64_t *)data;
}

static sp_tensor *one_minus(sp_tensor *x) { return sp_sub(N(1), x); }
static sp_tensor *only_if(sp_tensor *condition, sp_tensor *x) { return sp_where(condition, x, N(0)); }
static sp_tensor *unless(sp_tensor *condition, sp_tensor *x) { return sp_where(condition, N(0), x); }
static sp_tensor *gauss(sp_tensor *x) { return sp_exp(sp_neg(sp_mul(x, x))); }

// The slope of x sigmoid(u), given u and x du/dx.
static sp_tensor *gated_slope(sp_tensor *u, sp_tensor *x_slope) {
    sp_tensor *gate = sp_sigmoid(u);
    return sp_add(gate, sp_mul(sp_mul(gate, one_minus(gate)), x_slope));
}

static sp_tensor *gelu_slope(sp_tensor *x) {
    sp_tensor *z = sp_mul(x, N(sqrt(0.5))), *cdf = sp_mul(sp_add(sp_erf(z), N(1)), N(0.5));
    return sp_add(cdf, sp_mul(sp_mul(gauss(z), N(M_2_SQRTPI / 2)), z));
}

static sp_tensor *gelu_tanh_slope(sp_tensor *x) {
    x = sp_clamp(x, -100, 100);  // the slope is constant out there, but x^3 may overflow
    sp_tensor *linear = sp_mul(x, N(M_2_SQRTPI * M_SQRT2)), *cubic = sp_mul(linear, sp_mul(sp_mul(x, x), N(0.044715)));
    return gated_slope(sp_add(linear, cubic), sp_add(linear, sp_mul(cubic, N(3))));
}

// A plain exponent stays one, so that the derivatives of a whole power end in zeros, even at 0.
static sp_tensor *base_gradient(sp_tensor *a, sp_tensor *b, sp_tensor *g) {
    if (!b->is_number) return unless(sp_eq(b, N(0)), sp_mul(sp_mul(g, sp_pow(a, sp_sub(b, N(1)))), b));
    return value_of(b) == 0 ? NULL : sp_mul(sp_mul(g, sp_pow(a, N(value_of(b) - 1))), b);
}

// For maximum and minimum, which share a tie.
static sp_tensor *winner_gradient(sp_tensor *a, sp_tensor *b, sp_tensor *loses, sp_tensor *g) {
    return sp_where(sp_eq(a, b), sp_mul(g, N(0.5)), unless(loses, g));
}

// These two give NULL for zeros. Gradients that are g itself never get here.
static sp_tensor *gradient_of_a(spk_pointwise_op op, sp_tensor *a, sp_tensor *b, sp_tensor *g) {
    sp_tensor *y = a;
    switch (op) {
        case SPK_OP_floor_div:
        case SPK_OP_sign:
        case SPK_OP_floor:
        case SPK_OP_round: return NULL;
        case SPK_OP_neg: return sp_neg(g);
        case SPK_OP_mul: return sp_mul(g, b);
        case SPK_OP_div: return sp_div(g, b);
        case SPK_OP_relu: return unless(sp_le(a, N(0)), g);
        case SPK_OP_at_least: return only_if(sp_ge(a, b), g);
        case SPK_OP_at_most: return only_if(sp_le(a, b), g);
        case SPK_OP_abs: return sp_mul(g, sp_sign(a));
        case SPK_OP_maximum: return winner_gradient(a, b, sp_lt(a, b), g);
        case SPK_OP_minimum: return winner_gradient(a, b, sp_gt(a, b), g);
        case SPK_OP_pow: return base_gradient(a, b, g);
        case SPK_OP_log: return sp_div(g, a);
        case SPK_OP_log1p: return sp_div(g, sp_add(a, N(1)));
        case SPK_OP_sin: return sp_mul(g, sp_cos(a));
        case SPK_OP_cos: return sp_mul(sp_neg(g), sp_sin(a));
        case SPK_OP_exp:
        case SPK_OP_exp_gap: return sp_mul(g, y);
        case SPK_OP_expm1: return sp_mul(g, sp_exp(a));
        case SPK_OP_sqrt: return sp_div(g, sp_mul(y, N(2)));
        case SPK_OP_rsqrt: return sp_mul(sp_mul(sp_mul(sp_mul(g, N(-0.5)), y), y), y);
        case SPK_OP_erf: return sp_mul(sp_mul(g, N(M_2_SQRTPI)), gauss(a));
        case SPK_OP_tanh: return sp_mul(g, one_minus(sp_mul(y, y)));
        case SPK_OP_sigmoid: return sp_mul(sp_mul(g, y), one_minus(y));
        case SPK_OP_silu: return sp_mul(g, gated_slope(a, a));
        case SPK_OP_swiglu: return sp_mul(g, sp_mul(b, gated_slope(a, a)));
        case SPK_OP_gelu: return sp_mul(g, gelu_slope(a));
        case SPK_OP_gelu_tanh: return sp_mul(g, gelu_tanh_slope(a));
        case SPK_OP_softplus: return sp_where(sp_gt(a, N(20)), g, sp_mul(g, sp_sigmoid(a)));
        case SPK_OP_leaky_relu: return sp_where(sp_gt(a, N(0)), g, sp_mul(g, b));
        case SPK_OP_scaled_square: return sp_mul(g, sp_mul(a, N(2 * value_of(b))));
        case SPK_OP_half_gap: return sp_mul(g, N(0.5));
        case SPK_OP_smooth_l1: return sp_mul(g, sp_clamp(sp_div(a, b), -1, 1));
        case SPK_OP_bce: return sp_mul(g, sp_sub(sp_sigmoid(a), b));
        default: return sp_fail("it has no second derivative");
    }
}

static sp_tensor *gradient_of_b(spk_pointwise_op op, sp_tensor *a, sp_tensor *b, sp_tensor *g) {
    sp_tensor *y = a;
    switch (op) {
        case SPK_OP_floor_div: return NULL;
        case SPK_OP_sub: return sp_neg(g);
        case SPK_OP_mul: return sp_mul(g, a);
        case SPK_OP_div: return sp_mul(sp_neg(g), sp_div(sp_div(a, b), b));
        case SPK_OP_remainder: return sp_mul(sp_neg(g), sp_floor_div(a, b));
        case SPK_OP_maximum: return winner_gradient(a, b, sp_gt(a, b), g);
        case SPK_OP_minimum: return winner_gradient(a, b, sp_lt(a, b), g);
        case SPK_OP_pow:
            return unless(sp_logical_and(sp_eq(a, N(0)), sp_ge(b, N(0))), sp_mul(sp_mul(g, sp_pow(a, b)), sp_log(a)));
        case SPK_OP_swiglu: return sp_mul(g, sp_silu(a));
        case SPK_OP_half_gap: return sp_mul(g, N(-0.5));
        case SPK_OP_exp_gap: return sp_mul(sp_neg(g), y);
        case SPK_OP_bce: return sp_mul(sp_neg(g), a);
        default: return sp_fail("it has no second derivative");
    }
}

sp_tensor *spi_recorded_gradient(spk_pointwise_op op, int operand, sp_tensor *a, sp_tensor *b, sp_tensor *g) {
    sp_scope scope = spi_composite_begin(NULL, g);
    sp_dtype dtype = spi_sum_dtype(sp_dtype_of(g));
    sp_use_dtype(dtype);
    if (a && !a->is_number) a = sp_cast(a, dtype);
    if (b && !b->is_number) b = sp_cast(b, dtype);
    g = sp_cast(g, dtype);
    sp_tensor *grad = sp_error() ? NULL : (operand ? gradient_of_b : gradient_of_a)(op, a, b, g);
    return sp_scope_return(scope, grad || sp_error() ? grad : sp_zeros(sp_shape_of(g)));
}
