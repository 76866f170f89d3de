// The table of pointwise ops: what its gradients read, its formulas far from zero, and Python's // and %.
#include <math.h>

#include "autograd/ops/operands.h"
#include "tests/support/far.h"

// ---- What the gradients read ----

#define READS(name, kind, value, reads_a, grad_a, reads_b, grad_b) {#name, {SPK_READS_##reads_a, SPK_READS_##reads_b}},
static const struct {
    const char *name;
    spk_pointwise_reads reads[2];
} table[] = {SPK_POINTWISE_OPS(READS)};

static double kernel_gradient(spk_pointwise_op op, int input, double a_or_y, double b, double g) {
    sp_tensor *out = sp_empty(SP_NO_AXES, SP_F64);
    spk_map map = {op, SPK_GRAD_A + input, SP_F64, &out->view, {{.real = a_or_y}, {.real = b}, {.real = g}}};
    spk_kernels_for(out->view.device, SP_F64).pointwise->map(&map);
    return sp_item(out);
}

static bool differ(double a, double b) { return a != b && !(isnan(a) && isnan(b)); }

START_TEST(gradients_read_what_the_table_says) {
    const double points[] = {-0.75, 0.5, 2.25};
    for (int input = 0; input < 2; input++) {
        bool reads_first = false, reads_b = false, is_zero = true, is_g = true;
        for (int i = 0; i < 9; i++) {
            double a = points[i / 3], b = points[i % 3], gradient = kernel_gradient(_i, input, a, b, 3);
            reads_first |= differ(gradient, kernel_gradient(_i, input, points[1], b, 3));
            reads_b |= differ(gradient, kernel_gradient(_i, input, a, points[1], 3));
            is_zero &= gradient == 0;
            is_g &= gradient == 3;
        }
        spk_pointwise_reads said = table[_i].reads[input];
        ck_assert_msg(reads_first == !!(said & (SPK_READS_A | SPK_READS_Y)) && reads_b == !!(said & SPK_READS_B) &&
                          is_zero == (said == SPK_READS_ZERO) && is_g == (said == SPK_READS_SAME),
                      "%s: the gradient for input %d reads other variables", table[_i].name, input);
    }
}
END_TEST

// ---- Far from zero ----

// The slack is for results that are differences from 1, and so exact only to its rounding.
typedef struct {
    double value, slope_a, slope_b, value_slack, slope_slack;
} truth;

static double logistic(double x) { return 1 / (1 + exp(-x)); }

static truth true_gelu_tanh(double x) {
    double c = sqrt(2 / M_PI), t = tanh(c * (x + 0.044715 * x * x * x));
    double slope = (1 + t) / 2 + x * (1 - t * t) / 2 * c * (1 + 3 * 0.044715 * x * x);
    return (truth){x * (1 + t) / 2, slope, 0, fmin(fabs(x), 1), 1};
}

static truth true_gelu(double x) {
    double cdf = erfc(-x / sqrt(2)) / 2;
    return (truth){x * cdf, cdf + x * exp(-x * x / 2) / sqrt(2 * M_PI), 0, fmin(fabs(x), 1), 1};
}

// clang-format off
#define UNARY_OPS(OP)                                                                       \
    OP(exp, (truth){exp(a), exp(a), 0, 0, 0})                                               \
    OP(log, (truth){log(a), 1 / a, 0, 0, 0})                                                \
    OP(sqrt, (truth){sqrt(a), 0.5 / sqrt(a), 0, 0, 0})                                      \
    OP(sin, (truth){sin(a), cos(a), 0, 0, 0})                                               \
    OP(cos, (truth){cos(a), -sin(a), 0, 0, 0})                                              \
    OP(tanh, (truth){tanh(a), 1 / (cosh(a) * cosh(a)), 0, 0, 1})                            \
    OP(sigmoid, (truth){logistic(a), logistic(a) * logistic(-a), 0, 0, 1})                  \
    OP(silu, (truth){a * logistic(a), logistic(a) * (1 + a * logistic(-a)), 0, 0, 1})       \
    OP(abs, (truth){fabs(a), (a > 0) - (a < 0), 0, 0, 0})                                   \
    OP(relu, (truth){fmax(a, 0), a > 0, 0, 0, 0})                                           \
    OP(rsqrt, (truth){1 / sqrt(a), -0.5 / (a * sqrt(a)), 0, 0, 0})                          \
    OP(log1p, (truth){log1p(a), 1 / (1 + a), 0, 0, 0})                                      \
    OP(expm1, (truth){expm1(a), exp(a), 0, 0, 0})                                           \
    OP(erf, (truth){erf(a), M_2_SQRTPI * exp(-a * a), 0, 0, 0})                             \
    OP(softplus, (truth){a > 20 ? a : log1p(exp(a)), a > 20 ? 1 : logistic(a), 0, 0, 0})    \
    OP(floor, (truth){floor(a), 0, 0, 0, 0})                                                \
    OP(round, (truth){rint(a), 0, 0, 0, 0})                                                 \
    OP(gelu, true_gelu(a))                                                                  \
    OP(gelu_tanh, true_gelu_tanh(a))
#define BINARY_OPS(OP)                                                                      \
    OP(swiglu, (truth){a * logistic(a) * b, b * logistic(a) * (1 + a * logistic(-a)),       \
                       a * logistic(a), 1e-30 * fabs(b) /* silu underflows */, fabs(b)})    \
    OP(add, (truth){a + b, 1, 1, 0, 0})                                                     \
    OP(sub, (truth){a - b, 1, -1, 0, 0})                                                    \
    OP(mul, (truth){a * b, b, a, 0, 0})                                                     \
    OP(div, (truth){a / b, 1 / b, -a / b / b, 0, 0})                                        \
    OP(pow, (truth){pow(a, b), b * pow(a, b) / a, pow(a, b) * log(a), 0, 0})

#define DEFINE_TRUTH(name, ...) static truth truth_of_##name(double a, double b) { (void)b; return __VA_ARGS__; }
#define LIST_UNARY(name, ...) {#name, truth_of_##name, .unary = sp_##name},
#define LIST_BINARY(name, ...) {#name, truth_of_##name, .binary = sp_##name},
UNARY_OPS(DEFINE_TRUTH)
BINARY_OPS(DEFINE_TRUTH)
static const struct {
    const char *name;
    truth (*truth_at)(double a, double b);
    sp_tensor *(*unary)(sp_tensor *);
    sp_tensor *(*binary)(sp_tensor *, sp_tensor *);
} ops[] = {UNARY_OPS(LIST_UNARY) BINARY_OPS(LIST_BINARY)};
// clang-format on

START_TEST(values_and_gradients_far_from_zero) {
    enum { ROWS = 256, WIDTH = 8, COUNT = ROWS * WIDTH };
    sp_seed(_i);
    sp_dtype dtype = float_dtype(_i);
    const char *name = ops[_i / 3].name;
    sp_tensor *a = draw_far_rows(ROWS, WIDTH, dtype), *b = draw_far_rows(ROWS, WIDTH, dtype);
    if (ops[_i / 3].binary == sp_pow) a = sp_abs(a), b = sp_cast(sp_randn(SP_SHAPE(ROWS, WIDTH)), dtype);
    a = leaf_copy(a), b = leaf_copy(b);
    sp_tensor *y = ops[_i / 3].unary ? ops[_i / 3].unary(a) : ops[_i / 3].binary(a, b);
    sp_tensor *upstream = sp_cast(sp_randn(sp_shape_of(y)), dtype);
    sp_backward_from(SP_TENSORS(y), SP_TENSORS(upstream));

    const double *as = values_of(a), *bs = values_of(b), *g = values_of(upstream);
    double *value = doubles(COUNT), *da = doubles(COUNT), *db = doubles(COUNT);
    double *slack = doubles(COUNT), *grad_slack = doubles(COUNT);
    for (int i = 0; i < COUNT; i++) {
        truth t = ops[_i / 3].truth_at(as[i], bs[i]);
        bool fits = fabs(t.value) < 3e38;  // else nothing is promised of the gradients
        value[i] = t.value, slack[i] = t.value_slack, grad_slack[i] = t.slope_slack * fabs(g[i]);
        da[i] = fits && fabs(t.slope_a) < 1e37 ? g[i] * t.slope_a : NAN;
        db[i] = fits ? g[i] * t.slope_b : NAN;
    }
    ck_assert_int_gt(assert_elements(name, y, value, slack, dtype), COUNT / 3);
    ck_assert_int_gt(assert_elements(name, sp_grad(a), da, grad_slack, dtype), COUNT / 3);
    if (ops[_i / 3].binary) ck_assert_int_gt(assert_elements(name, sp_grad(b), db, NULL, dtype), COUNT / 3);
}
END_TEST

START_TEST(a_divisors_gradient_overflows_in_no_step) {
    sp_tensor *a = sp_cast(VALUES(SP_SHAPE(4), 1e38, 1, 1e-30, 1), SP_F32);
    sp_tensor *b = leaf_copy(sp_cast(VALUES(SP_SHAPE(4), 1e5, 1e-20, 1e-10, 1e-30), SP_F32));
    sp_backward_from(SP_TENSORS(sp_div(a, b)), SP_TENSORS(sp_cast(VALUES(SP_SHAPE(4), 1e10, 1e-10, 1e30, 0), SP_F32)));
    ck_assert_int_eq(assert_elements("div", sp_grad(b), (double[]){-1e38, -1e30, -1e20, 0}, NULL, SP_F32), 4);
}
END_TEST

// Where a series hands over to another formula, and on both sides.
START_TEST(functions_keep_their_digits_near_zero) {
    enum { COUNT = 4001 };
    const struct {
        sp_tensor *(*op)(sp_tensor *);
        double (*truth)(double);
    } functions[] = {{sp_log1p, log1p}, {sp_expm1, expm1}, {sp_erf, erf}};
    sp_tensor *x = sp_pow(sp_linspace(-0.99, 1.5, COUNT), sp_integer(3));
    const double *xs = values_of(x), *ys = values_of(functions[_i].op(x));
    for (int i = 0; i < COUNT; i++) {
        double want = functions[_i].truth(xs[i]);
        if (!(fabs(ys[i] - want) <= 1e-6 * fabs(want))) ck_abort_msg("at %.9g: %.9g, not %.9g", xs[i], ys[i], want);
    }
}
END_TEST

START_TEST(lerp_is_exact_at_its_ends_and_never_overflows_between) {
    sp_seed(_i);
    sp_tensor *a = draw_far_rows(256, 8, float_dtype(_i)), *b = draw_far_rows(256, 8, float_dtype(_i));
    sp_tensor *weight = sp_cast(sp_rand(SP_SHAPE(256, 8)), float_dtype(_i));
    ck_assert(sp_item(sp_all(sp_eq(sp_lerp(a, b, sp_number(0)), a), SP_ALL_AXES)) == 1);
    ck_assert(sp_item(sp_all(sp_eq(sp_lerp(a, b, sp_number(1)), b), SP_ALL_AXES)) == 1);
    ck_assert(sp_item(sp_all(sp_eq(sp_lerp(a, a, weight), a), SP_ALL_AXES)) == 1);
    const double *as = values_of(a), *bs = values_of(b), *w = values_of(weight);
    double *want = doubles(2048), *slack = doubles(2048);
    for (int i = 0; i < 2048; i++) {
        want[i] = as[i] * (1 - w[i]) + bs[i] * w[i];
        slack[i] = fabs(as[i] * (1 - w[i])) + fabs(bs[i] * w[i]);
    }
    ck_assert_int_gt(assert_elements("lerp", sp_lerp(a, b, weight), want, slack, float_dtype(_i)), 1500);
}
END_TEST

// ---- // and % ----

static void assert_same(sp_tensor *got, double want, const char *what, const double *operands) {
    double value = sp_item(got), rounded = sp_item(sp_cast(VALUES(SP_NO_AXES, want), sp_dtype_of(got)));
    ck_assert_msg(isnan(want) ? isnan(value) : value == rounded && !signbit(value) == !signbit(rounded),
                  "%.17g %s %.17g is %.17g, wanted %.17g", operands[0], what, operands[1], value, rounded);
}

// a, b, a // b and a % b, from Python; for a divisor of zero, which it refuses, from NumPy.
static const double divisions[][4] = {
    {-4, 2, -2, 0},
    {4, -2, -2, -0.0},
    {0, -3, -0.0, -0.0},
    {-0.0, 3, -0.0, 0},
    {-0.0, -3, 0, -0.0},
    {0, 3, 0, 0},
    {-1, -3, 0, -1},
    {1, 3, 0, 1},
    {7.5, -2, -4, -0.5},
    {-7.5, 2, -4, 0.5},
    {1, INFINITY, 0, 1},
    {-1, INFINITY, -1, INFINITY},
    {1, -INFINITY, -1, -INFINITY},
    {-1, -INFINITY, 0, -1},
    {0, -INFINITY, -0.0, -0.0},
    {INFINITY, 2, NAN, NAN},
    {INFINITY, INFINITY, NAN, NAN},
    {1, 0, INFINITY, NAN},
    {1, -0.0, -INFINITY, NAN},
    {0, 0, NAN, NAN},
    {0x1p100, 3, 4.2255020007607644e+29, 1},
    {-0x1p-100, 1, -1, 1},
    {0x1p-120, 0x1p120, 0, 0x1p-120},
    {0x1p120, -0x1p-120, -0x1p240, -0.0},
    {11954978, 1.5, 7969985, 0.5},
    {-16777215, 1.25, -13421772, 0},
    {1, 0.1, 9, 0.09999999999999995},
    {1e+308, 1e-308, INFINITY, 3.498445546245627e-309},
    {5404319552844595, 1.5, 3602879701896396, 1},
    {1e+17, -7, -1.4285714285714288e+16, -2},
};

START_TEST(floats_divide_as_in_python) {
    int tried = 0;
    for (size_t i = 0; i < sizeof divisions / sizeof *divisions; i++) {
        const double *row = divisions[i];
        sp_tensor *a = sp_cast(VALUES(SP_SHAPE(1), row[0]), float_dtype(_i));
        sp_tensor *b = sp_cast(VALUES(SP_SHAPE(1), row[1]), float_dtype(_i));
        if (sp_item(a) != row[0] || sp_item(b) != row[1]) continue;  // the dtype cannot hold them
        assert_same(sp_floor_div(a, b), row[2], "//", row);
        assert_same(sp_remainder(a, b), row[3], "%", row);
        assert_same(sp_floor_div(a, sp_number(row[1])), row[2], "//", row);
        tried++;
    }
    ck_assert_int_ge(tried, 20);
}
END_TEST

// Whole numbers below 2^24, over quarters: i64 gives the exact answer.
START_TEST(large_quotients_are_exact) {
    enum { COUNT = 4000 };
    sp_tensor *a = sp_randint(SP_SHAPE(COUNT), -(1 << 24), 1 << 24), *quarters = sp_randint(SP_SHAPE(COUNT), -20, 20);
    quarters = sp_where(sp_eq(quarters, sp_integer(0)), sp_integer(7), quarters);
    sp_tensor *x = sp_cast(a, SP_F32), *y = sp_mul_scalar(quarters, 0.25);
    const double *as = values_of(a), *bs = values_of(quarters);
    const double *quotients = values_of(sp_floor_div(x, y)), *rests = values_of(sp_remainder(x, y));
    for (int i = 0; i < COUNT; i++) {
        int64_t top = 4 * (int64_t)as[i], bottom = (int64_t)bs[i], rest = (top % bottom + bottom) % bottom;
        int64_t quotient = (top - rest) / bottom;
        if (quotients[i] != (float)quotient || rests[i] != (double)rest / 4)
            ck_abort_msg("%.0f // %g", as[i], bs[i] / 4);
    }
}
END_TEST

START_TEST(integers_divide_as_in_python) {
    const int64_t low = _i ? INT64_MIN : INT32_MIN, high = -(low + 1);
    const int64_t cases[4][10] = {{7, -7, 7, -7, -6, 5, low, low, high, -1},
                                  {2, 2, -2, -2, 3, 0, -1, high, low, high},
                                  {3, -4, -4, 3, -2, 0, low, -2, -1, -1},  // the quotient of low and -1 wraps around
                                  {1, 1, -1, -1, 0, 0, 0, high - 1, -1, high - 1}};
    sp_tensor *rows = sp_cast(sp_from_array(cases, SP_SHAPE(4, 10), SP_I64), _i ? SP_I64 : SP_I32);
    sp_tensor *a = sp_select(rows, 0, 0), *b = sp_select(rows, 0, 1);
    ck_assert(sp_item(sp_all(sp_eq(sp_floor_div(a, b), sp_select(rows, 0, 2)), 0)) == 1);
    ck_assert(sp_item(sp_all(sp_eq(sp_remainder(a, b), sp_select(rows, 0, 3)), 0)) == 1);
}
END_TEST

START_TEST(bounds_keep_nan) {
    sp_tensor *x = sp_cast(VALUES(SP_SHAPE(4), NAN, -1, 2, -NAN), SP_F32), *zeros = sp_zeros(SP_SHAPE(4));
    sp_tensor *above = VALUES(SP_SHAPE(4), NAN, 0, 2, NAN), *below = VALUES(SP_SHAPE(4), NAN, -1, 0, NAN);
    assert_close(sp_relu(x), above, 0);
    assert_close(sp_clamp(x, 0, 2), above, 0);
    assert_close(sp_maximum(x, zeros), above, 0);
    assert_close(sp_maximum(zeros, x), above, 0);
    assert_close(sp_minimum(x, zeros), below, 0);
    assert_close(sp_minimum(zeros, x), below, 0);
}
END_TEST

void add_tests(void) {
    add_device_test(bounds_keep_nan, 1);
    add_device_test(gradients_read_what_the_table_says, SPK_OP_COUNT);
    add_device_test(values_and_gradients_far_from_zero, 3 * sizeof ops / sizeof *ops);
    add_device_test(a_divisors_gradient_overflows_in_no_step, 1);
    add_device_test(functions_keep_their_digits_near_zero, 3);
    add_device_test(lerp_is_exact_at_its_ends_and_never_overflows_between, 3);
    add_device_test(floats_divide_as_in_python, 3);
    add_device_test(large_quotients_are_exact, 1);
    add_device_test(integers_divide_as_in_python, 2);
}
