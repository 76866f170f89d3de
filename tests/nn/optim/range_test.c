// Optimisers and clipping with gradients from all over the range, against plain f64 loops.
#include <math.h>

#include "tests/support/far.h"

enum { COUNT = 600, STEPS = 4 };

static sp_dtype parameter_dtype(int turn) { return turn % 2 ? SP_F64 : SP_F32; }

// Each element has a size of its own, up to 10^most.
static sp_tensor *draw_gradient(double most, sp_dtype dtype) {
    double *g = doubles(COUNT);
    const double *u = values_of(sp_rand(SP_SHAPE(2, COUNT)));
    for (int i = 0; i < COUNT; i++) g[i] = copysign(pow(10, most - (i % 2 ? 2 : 55) * u[i]), u[COUNT + i] - 0.5);
    return sp_cast(sp_from_array(g, SP_SHAPE(COUNT), SP_F64), dtype);
}

// At 2e20 the second moment still fits f32, though the gradient's square does not.
START_TEST(adamw) {
    sp_seed(_i);
    sp_dtype dtype = parameter_dtype(_i);
    sp_module *model = sp_module_new(NULL, "model");
    sp_tensor *weight = sp_module_add_parameter(model, "weight", sp_full(SP_SHAPE(COUNT), 1, dtype));
    sp_adamw_config c = sp_adamw_defaults(0.25);
    sp_optimizer *optimizer = sp_adamw_new(model, c);
    double *moved = doubles(COUNT), *m = doubles(COUNT), *v = doubles(COUNT), *slack = doubles(COUNT);
    for (int step = 1; step <= STEPS; step++) {
        sp_tensor *grad = draw_gradient(step % 2 ? 20.3 : 0, dtype);
        const double *g = values_of(grad);
        sp_set_grad(weight, grad);
        sp_optimizer_step(optimizer);
        for (int i = 0; i < COUNT; i++) {
            m[i] = c.beta1 * m[i] + (1 - c.beta1) * g[i];
            v[i] = c.beta2 * v[i] + (1 - c.beta2) * g[i] * g[i];
            double direction = m[i] / (1 - pow(c.beta1, step)) / (sqrt(v[i] / (1 - pow(c.beta2, step))) + c.eps);
            moved[i] = (step == 1 ? 1 : moved[i]) * (1 - c.rate * c.weight_decay) - c.rate * direction;
            slack[i] = 1;
        }
        ck_assert_int_eq(assert_elements("the weight", weight, moved, slack, dtype), COUNT);
    }
}
END_TEST

START_TEST(sgd) {
    sp_seed(_i);
    sp_dtype dtype = parameter_dtype(_i);
    sp_module *model = sp_module_new(NULL, "model");
    sp_tensor *weight = sp_module_add_parameter(model, "weight", sp_full(SP_SHAPE(COUNT), 0, dtype));
    sp_sgd_config c = {.rate = 1e-3, .momentum = 0.9, .weight_decay = 0.1, .nesterov = _i / 2};
    sp_optimizer *optimizer = sp_sgd_new(model, c);
    double *moved = doubles(COUNT), *velocity = doubles(COUNT), *slack = doubles(COUNT);
    for (int step = 1; step <= STEPS; step++) {
        sp_tensor *grad = draw_gradient(37.8, dtype);
        const double *g = values_of(grad);
        sp_set_grad(weight, grad);
        sp_optimizer_step(optimizer);
        for (int i = 0; i < COUNT; i++) {
            double direction = g[i] + c.weight_decay * moved[i];
            velocity[i] = c.momentum * velocity[i] + direction;
            moved[i] -= c.rate * (c.nesterov ? direction + c.momentum * velocity[i] : velocity[i]);
            slack[i] += c.rate * fabs(g[i]);
        }
        ck_assert_int_eq(assert_elements("the weight", weight, moved, slack, dtype), COUNT);
    }
}
END_TEST

// The singular values of a diagonal matrix are its elements, so Newton-Schulz is a loop over each.
START_TEST(muon) {
    enum { SIDE = 6 };
    sp_dtype dtype = parameter_dtype(_i);
    const double size = (const double[]){1e-30, 1e-8, 1, 5e19, 3e37}[_i / 2];
    sp_module *model = sp_module_new(NULL, "model");
    sp_tensor *weight = sp_module_add_parameter(model, "weight", sp_full(SP_SHAPE(SIDE, SIDE), 0, dtype));
    sp_adamw_config c = sp_adamw_defaults(1);
    sp_optimizer *optimizer = sp_adamw_new(model, c);
    sp_optimizer_use_muon(optimizer, weight);
    double grad[SIDE][SIDE] = {{0}}, want[SIDE][SIDE] = {{0}}, squares = 0, share = 1 - c.beta1 * c.beta1;
    for (int i = 0; i < SIDE; i++) {
        grad[i][i] = size * (i + 1);
        squares += pow(share * grad[i][i], 2);
    }
    for (int i = 0; i < SIDE; i++) {
        double x = share * grad[i][i] / fmax(sqrt(squares), 1e-7);
        for (int round = 0; round < 5; round++) x = 3.4445 * x - 4.775 * pow(x, 3) + 2.0315 * pow(x, 5);
        want[i][i] = -0.2 * sqrt(SIDE) * x;
    }
    sp_set_grad(weight, sp_cast(sp_from_array(grad, SP_SHAPE(SIDE, SIDE), SP_F64), dtype));
    sp_optimizer_step(optimizer);
    assert_elements("the weight", weight, *want, NULL, dtype);
}
END_TEST

// Gradients are ordinary ones times a power of two, whose norm is known at the ends of f64 too.
START_TEST(clipping) {
    enum { LONG = 20000 };
    sp_dtype dtype = parameter_dtype(_i);
    const int powers[][2] = {{-100, -900}, {0, 0}, {70, 600}, {125, 1010}}, power = powers[_i / 2 % 4][_i % 2];
    const double max_norm = _i < 8 ? 1 : 1e-7;
    sp_module *model = sp_module_new(NULL, "model");
    sp_tensor *noise = sp_cast(sp_randn(SP_SHAPE(2, LONG)), dtype), *weights[2];
    for (int i = 0; i < 2; i++) {
        weights[i] = sp_module_add_parameter(model, i ? "b" : "a", sp_full(SP_SHAPE(LONG), 0, dtype));
        sp_set_grad(weights[i], sp_mul_scalar(sp_select(noise, 0, i), ldexp(1, power)));
    }
    double norm = sp_item(sp_clip_grad_norm(model, max_norm)), squares = 0, *want = doubles(2L * LONG);
    const double *g = values_of(noise);
    for (int i = 0; i < 2 * LONG; i++) squares += g[i] * g[i];
    double true_norm = ldexp(sqrt(squares), power);
    if (dtype == SP_F32 && true_norm > 3.5e38) {
        ck_assert(norm == INFINITY);  // but the gradients are clipped all the same
    } else {
        ck_assert_double_eq_tol(norm / true_norm, 1, tolerance_of(dtype));
    }
    for (int i = 0; i < 2 * LONG; i++)
        want[i] = g[i] * fmin(ldexp(1, power), max_norm / (sqrt(squares) + ldexp(1e-6, -power)));
    for (int64_t i = 0; i < 2; i++) assert_elements("a gradient", sp_grad(weights[i]), want + i * LONG, NULL, dtype);
}
END_TEST

void add_tests(void) {
    add_device_test(adamw, 4);
    add_device_test(sgd, 4);
    add_device_test(muon, 10);
    add_device_test(clipping, 16);
}
