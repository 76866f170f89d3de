// The call that returns gradients, and what a user's op must do to be differentiated twice. ops_test.c has the higher
// derivatives of the built-in ops.
#include <math.h>

#include "tests/support/failing.h"
#include "tests/support/support.h"

static const sp_tensors ONES = {0};

static sp_tensor *total(sp_tensor *x) { return sp_sum(x, SP_ALL_AXES); }
static sp_tensor *three(double a, double b, double c) { return VALUES(SP_SHAPE(3), a, b, c); }
static sp_tensor *one_two_three(void) { return leaf_copy(three(1, 2, 3)); }

// ---- The call ----

static void count_calls(sp_tensor *leaf, void *calls) {
    (void)leaf;
    ++*(int *)calls;
}

START_TEST(leaves_and_recorded_results_get_gradients_and_keep_their_own) {
    sp_tensor *x = one_two_three(), *w = leaf_copy(three(2, 0, -1)), *h = sp_mul(x, w), *grads[4];
    int calls = 0;
    sp_set_grad(x, three(7, 7, 7));
    sp_set_grad_hook(w, count_calls, &calls);
    sp_tensor *y = sp_add(sp_mul(h, h), sp_add(h, x));  // the gradient of h is passed on as it is, and then added to
    ck_assert(sp_gradients(SP_TENSORS(y, total(h)), SP_TENSORS(three(1, 1, 2), VALUES(SP_NO_AXES, 10)),
                           SP_TENSORS(h, x, y, h), grads, sp_gradients_options_defaults()));
    assert_close(grads[0], three(15, 11, 0), 0);
    assert_close(grads[1], three(31, 1, 2), 0);
    assert_close(grads[2], three(1, 1, 2), 0);
    assert_close(grads[3], grads[0], 0);
    assert_close(sp_grad(x), three(7, 7, 7), 0);
    ck_assert(!sp_grad(w) && !calls && !sp_requires_grad(grads[0]));
    assert_refused(sp_gradient(y, x), "freed by an earlier backward pass");
}
END_TEST

START_TEST(only_the_ops_on_the_way_run_or_are_freed) {
    sp_tensor *x = one_two_three(), *w = one_two_three(), *h = sp_mul(x, x), *other = sp_mul(w, w), *grad = NULL;
    sp_gradients(SP_TENSORS(sp_mul(h, other)), ONES, SP_TENSORS(h), &grad, sp_gradients_options_defaults());
    assert_close(grad, three(1, 4, 9), 0);
    sp_backward(total(sp_add(h, other)));
    assert_close(sp_grad(x), three(2, 4, 6), 0);
    assert_close(sp_gradient(sp_mul(h, other), h), three(1, 4, 9), 0);  // what lies behind h is gone, and not needed
}
END_TEST

START_TEST(gradients_are_differentiated_again) {
    sp_tensor *x = one_two_three(), *y = sp_pow(sp_add_scalar(x, -1), sp_integer(3));
    sp_tensor *wanted[] = {three(0, 3, 12), three(0, 6, 12), three(6, 6, 6), three(0, 0, 0), three(0, 0, 0)};
    for (int order = 0; order < 5; order++) assert_close(y = sp_gradient(y, x), wanted[order], 0);
    assert_close(sp_gradient(sp_gradient(sp_relu(x), x), x), three(0, 0, 0), 0);
    y = sp_mul(x, sp_mul(x, sp_detach(x)));  // the two factors share their storage, but not their gradient
    assert_close(sp_gradient(sp_gradient(y, x), x), three(2, 4, 6), 0);
    sp_use_grad(false);
    ck_assert(!sp_requires_grad(sp_gradient(y, x)) && !sp_error());
}
END_TEST

// J v, as the gradient of (u J) . v with respect to u.
START_TEST(upstream_gradients_are_differentiated_too) {
    sp_tensor *x = one_two_three(), *y = sp_mul(x, total(x)), *u = leaf_copy(three(0, 0, 0)), *grad = NULL;
    sp_gradients_options options = {.create_graph = true};
    sp_gradients(SP_TENSORS(y), SP_TENSORS(u), SP_TENSORS(x), &grad, options);
    sp_gradients(SP_TENSORS(grad), SP_TENSORS(three(1, 0, 0)), SP_TENSORS(u), &grad, options);
    assert_close(grad, three(7, 2, 3), 0);
}
END_TEST

START_TEST(slips_are_refused) {
    sp_tensor *x = one_two_three(), *unused = leaf_copy(sp_ones(SP_SHAPE(2))), *y = sp_exp(x), *grads[2] = {x, x};
    sp_gradients_options options = sp_gradients_options_defaults();
    assert_refused(sp_gradients(SP_TENSORS(y), ONES, SP_TENSORS(x, unused), grads, options),
                   "gradient: no output was computed from input 1");
    ck_assert(!grads[0] && !grads[1]);
    assert_refused(sp_gradient(x, y), "no output was computed from input 0");
    assert_refused(sp_gradient(y, sp_detach(x)), "input 0 wants no gradient");
    assert_refused(sp_gradient(sp_detach(y), x), "nothing behind this result wants a gradient");
    assert_refused(sp_gradients(SP_TENSORS(y), SP_TENSORS(unused), SP_TENSORS(x), grads, options), "is [2]");
    assert_refused(sp_gradients(SP_TENSORS(y), ONES, ONES, grads, options), "there is no input");
    assert_refused(sp_gradients(ONES, ONES, SP_TENSORS(x), grads, options), "there is no output");
    options.allow_unused = true;
    ck_assert(sp_gradients(SP_TENSORS(y), ONES, SP_TENSORS(x, unused), grads, options));
    assert_close(grads[0], y, 0);
    assert_close(grads[1], sp_zeros(SP_SHAPE(2)), 0);

    sp_tensor *slope = sp_gradient(sp_sin(x), x);
    ck_assert(sp_copy_into(x, sp_number(0)));
    assert_refused(sp_backward(total(slope)), "has since been written");
}
END_TEST

START_TEST(second_derivatives_of_saturated_functions_are_finite) {
    sp_tensor *(*const functions[])(sp_tensor *) = {sp_sigmoid, sp_tanh, sp_silu, sp_gelu, sp_gelu_tanh, sp_softplus};
    sp_tensor *x = leaf_copy(sp_cast(VALUES(SP_SHAPE(6), -1e30, -1e15, -200, 200, 1e15, 1e30), SP_F32));
    sp_tensor *second = sp_gradient(sp_gradient(functions[_i](x), x), x);
    ck_assert_msg(sp_item(total(sp_abs(second))) < 1e-20, "%s", sp_to_string(second));
}
END_TEST

// ---- Users' ops ----

typedef enum { SILENT, FROM_OUTPUT, FROM_TEMPORARY, INTO_BUFFER, PLAIN_FORM, WRONG_FORM } manner;

static void power_backward(sp_op *op) {
    bool accumulate = false;
    if (*(const manner *)sp_op_attributes(op) == INTO_BUFFER) sp_op_grad_buffer(op, 0, &accumulate);
    sp_tensor *g = sp_mul(sp_op_upstream(op, 0), sp_op_saved(op, 0));
    sp_op_add_grad(op, 0, sp_mul(g, sp_op_saved(op, 2)));
    sp_op_add_grad(op, 1, sp_mul(g, sp_op_saved(op, 1)));
    sp_op_add_grad(op, 2, g);
}

static void power_form(const sp_op *op, sp_tensor *const *inputs, sp_tensor **outputs) {
    outputs[0] = sp_exp(sp_add(sp_mul(inputs[0], inputs[1]), inputs[2]));
    if (op && *(const manner *)sp_op_attributes(op) == WRONG_FORM) outputs[0] = total(outputs[0]);
}

// exp(a b + c), which does not save c.
static sp_tensor *power(sp_tensor *a, sp_tensor *b, sp_tensor *c, manner how) {
    sp_op *op = sp_op_begin("power", power_backward, SP_TENSORS(a, b, c));
    if (!op) return NULL;
    sp_tensor *y = NULL;
    power_form(NULL, (sp_tensor *[]){a, b, c}, &y);
    if (how >= PLAIN_FORM) sp_op_set_plain_form(op, power_form);
    if (how < PLAIN_FORM && how != SILENT) sp_op_set_differentiable_backward(op, power_backward);
    sp_op_save(op, how == FROM_TEMPORARY ? sp_clone(y) : y);
    sp_op_save_input(op, 0, sp_clone(a));
    sp_op_save(op, b);
    sp_op_set_attributes(op, &how, sizeof how);
    return sp_op_end(op, y);
}

// Each input is behind the next, and the op must still give partial derivatives.
static sp_tensor *slope_of_power(sp_tensor *const *x, void *how) {
    sp_scope scope = sp_scope_open();
    sp_use_grad(true);
    sp_tensor *y = sp_add(power(x[0], sp_sin(x[0]), x[1], *(manner *)how), power(x[0], x[0], x[0], *(manner *)how));
    return sp_scope_return(scope, sp_mul(sp_gradient(y, x[0]), sp_gradient(y, x[1])));
}

START_TEST(a_users_op_is_differentiated_twice_once_it_says_how) {
    manner how = _i ? PLAIN_FORM : FROM_OUTPUT;
    sp_tensor *a = leaf_copy(three(0.5, -1, 0.25)), *c = leaf_copy(three(1, 0, -1));
    ck_assert_msg(sp_check_grad(slope_of_power, SP_TENSORS(a, c), &how), "%s", sp_error());
    sp_tensor *y = power(a, a, c, how);
    assert_close(sp_gradient(y, a), sp_mul(sp_mul_scalar(a, 2), y), 1e-15);
}
END_TEST

START_TEST(a_users_op_that_does_not_is_named) {
    sp_tensor *x = one_two_three(), *w = one_two_three();
    assert_refused(sp_gradient(power(x, x, x, SILENT), x), "gradient: power: the op has no second derivative");
    assert_refused(sp_gradient(power(x, x, x, FROM_TEMPORARY), x), "power: the tensor saved at position 0 is no input");
    assert_refused(sp_gradient(power(x, x, x, INTO_BUFFER), x), "power: what is written to a gradient's buffer");
    assert_refused(sp_gradient(power(x, x, x, WRONG_FORM), x), "power: an output of the plain form is []");
    // It may lie off the way, and be passed by the last pass, which is not recorded.
    sp_tensor *y = power(w, w, w, SILENT);
    ck_assert(sp_backward(total(sp_gradient(sp_mul(x, y), x))));
    assert_close(sp_grad(w), sp_mul(y, three(3, 5, 7)), 1e-15);
}
END_TEST

START_TEST(only_a_recorded_pass_minds_a_write_to_what_the_plain_form_keeps) {
    sp_tensor *x = one_two_three(), *c = three(0, 0, 0), *y = power(x, x, c, PLAIN_FORM);
    sp_copy_into(c, sp_number(1));
    assert_refused(sp_gradient(y, x), "has since been written");
    ck_assert(sp_backward(total(y)));
}
END_TEST

// ---- With the modes ----

static void bend(sp_tensor *const *x, sp_tensor **outputs, void *inner_gradient) {
    sp_tensor *h = sp_apply_layer_norm(sp_dropout(sp_tanh(sp_matmul(x[0], x[1])), 0.25, true), NULL, NULL, 0.5);
    outputs[0] = inner_gradient ? sp_mul(h, sp_gradient(sp_sin(h), x[0])) : h;
}

static sp_tensor *penalty_gradient(sp_tensor *x, sp_tensor *w, bool recomputed, void *inner_gradient) {
    sp_tensor *y = NULL;
    sp_seed(3);
    sp_set_grad(w, NULL);
    if (recomputed) sp_recompute(bend, SP_TENSORS(x, w), 1, &y, inner_gradient);
    if (!recomputed) bend((sp_tensor *[]){x, w}, &y, inner_gradient);
    sp_tensor *slope = sp_gradient(sp_exp(y), x);
    sp_backward(total(sp_add(sp_mul(slope, sp_gradient(sp_cos(y), x)), y)));
    return sp_grad(w);
}

START_TEST(a_recomputed_function_is_differentiated_twice) {
    sp_use_dtype(SP_F64);
    sp_tensor *x = leaf_copy(sp_randn(SP_SHAPE(3, 4))), *w = leaf_copy(sp_randn(SP_SHAPE(4, 4)));
    void *inner_gradient = _i ? x : NULL;
    sp_tensor *want = penalty_gradient(x, w, false, inner_gradient);
    assert_close(penalty_gradient(x, w, true, inner_gradient), want, 1e-13);
}
END_TEST

static void fail_somewhere(void *context) {
    sp_tensor *const *x = context;
    penalty_gradient(x[0], x[1], true, NULL);
    sp_set_grad(x[0], NULL);
    sp_set_grad(x[1], NULL);
}

START_TEST(two_passes_survive_the_failure_of_any_allocation) {
    sp_tensor *x[] = {leaf_copy(sp_randn(SP_SHAPE(2, 2))), leaf_copy(sp_randn(SP_SHAPE(2, 2)))};
    ck_assert_int_gt(fail_each_allocation(fail_somewhere, NULL, x, false), 0);
}
END_TEST

typedef struct {
    sp_tensor *x, *second;
} curvature;

static void find_curvature(void *context) {
    curvature *c = context;
    sp_tensor *y = sp_div(sp_pow(c->x, sp_integer(4)), sp_slice(c->x, 0, 0, 3));
    sp_copy_into(c->second, sp_gradient(sp_gradient(y, c->x), c->x));
}

START_TEST(a_step_takes_second_derivatives) {
    curvature c = {one_two_three(), three(0, 0, 0)};
    sp_step *step = sp_step_new(find_curvature, &c);
    for (int run = 1; run <= 3; run++) {
        sp_copy_into(c.x, three(run, 2, -1));
        sp_step_run(step);
        assert_close(c.second, three(6 * run, 12, -6), 1e-13);
    }
}
END_TEST

void add_tests(void) {
    add_device_test(leaves_and_recorded_results_get_gradients_and_keep_their_own, 1);
    add_device_test(only_the_ops_on_the_way_run_or_are_freed, 1);
    add_device_test(gradients_are_differentiated_again, 1);
    add_device_test(upstream_gradients_are_differentiated_too, 1);
    add_device_test(slips_are_refused, 1);
    add_device_test(second_derivatives_of_saturated_functions_are_finite, 6);
    add_device_test(a_users_op_is_differentiated_twice_once_it_says_how, 2);
    add_device_test(a_users_op_that_does_not_is_named, 1);
    add_device_test(only_a_recorded_pass_minds_a_write_to_what_the_plain_form_keeps, 1);
    add_device_test(a_recomputed_function_is_differentiated_twice, 2);
    add_cpu_test(two_passes_survive_the_failure_of_any_allocation, 1);
    add_device_test(a_step_takes_second_derivatives, 1);
}
