// The tape: what it records, frees and refuses; users' ops; and the tools that look inside it.
#include <string.h>

#include "tests/support/support.h"

static sp_tensor *total(sp_tensor *x) { return sp_sum(x, SP_ALL_AXES); }

static sp_tensor *one_two_three(void) { return leaf_copy(VALUES(SP_SHAPE(3), 1, 2, 3)); }

// ---- Gradients ----

START_TEST(gradients_add_up_within_and_across_passes) {
    sp_tensor *x = one_two_three();
    ck_assert(!sp_grad(x) && !sp_error());
    sp_tensor *square = sp_mul(x, x);
    sp_backward(total(sp_add(sp_mul(square, x), square)));  // x^3 + x^2
    sp_tensor *first = sp_grad(x);
    sp_backward(total(x));
    assert_close(first, VALUES(SP_SHAPE(3), 5, 16, 33), 0);  // what the program holds does not change under it
    assert_close(sp_grad(x), VALUES(SP_SHAPE(3), 6, 17, 34), 0);
    sp_set_grad(x, NULL);
    sp_backward(total(sp_mul(x, sp_detach(x))));
    assert_close(sp_grad(x), x, 0);
}
END_TEST

START_TEST(leaves_never_share_a_gradient) {
    sp_tensor *a = one_two_three(), *b = one_two_three(), *upstream = VALUES(SP_SHAPE(3), 1, 1, 1);
    for (int i = 0; i < 2; i++) sp_backward_from(SP_TENSORS(sp_add(a, b)), SP_TENSORS(upstream));
    sp_backward(total(a));
    assert_close(sp_grad(a), VALUES(SP_SHAPE(3), 3, 3, 3), 0);
    assert_close(sp_grad(b), VALUES(SP_SHAPE(3), 2, 2, 2), 0);
    assert_close(upstream, VALUES(SP_SHAPE(3), 1, 1, 1), 0);
}
END_TEST

START_TEST(several_outputs_start_one_pass) {
    sp_tensor *x = one_two_three(), *square = sp_mul(x, x), *upstream = strided_copy(VALUES(SP_SHAPE(3), 1, 0, -1));
    sp_backward_from(SP_TENSORS(square, total(square), x), SP_TENSORS(upstream, VALUES(SP_NO_AXES, 10), upstream));
    assert_close(sp_grad(x), VALUES(SP_SHAPE(3), 23, 40, 53), 0);
    assert_refused(sp_backward_from(SP_TENSORS(x), SP_TENSORS(total(x))), "its upstream gradient is []");
    assert_refused(sp_backward(x), "not one value");
    assert_refused(sp_backward(total(sp_detach(x))), "nothing behind this result wants a gradient");
    assert_refused(sp_set_requires_grad(square, false), "no leaf");
    assert_refused(sp_set_requires_grad(sp_arange(0, 2, 1), true), "i64");
}
END_TEST

START_TEST(gradients_pass_through_expand_and_reshape) {
    sp_tensor *x = one_two_three(), *flat = sp_reshape(sp_transpose(sp_expand(x, SP_SHAPE(2, 3)), 0, 1), SP_SHAPE(6));
    sp_backward_from(SP_TENSORS(flat), SP_TENSORS(VALUES(SP_SHAPE(6), 1, 2, 4, 8, 16, 32)));
    assert_close(sp_grad(x), VALUES(SP_SHAPE(3), 3, 12, 48), 0);
}
END_TEST

// In bf16, 256 + 1 is 256.
START_TEST(a_weight_used_many_times_sums_its_gradient_in_f32) {
    sp_use_mixed_precision(true);
    sp_tensor *x = sp_ones(SP_SHAPE(1, 1)), *weight = leaf_copy(sp_cast(x, _i ? SP_BF16 : SP_F32)), *sum = sp_number(0);
    for (int i = 0; i < 512; i++) sum = sp_add(sum, sp_apply_linear(x, weight, NULL));
    sp_backward(sum);
    ck_assert_int_eq(sp_dtype_of(sp_grad(weight)), sp_dtype_of(weight));
    ck_assert_double_eq(sp_item(sp_grad(weight)), 512);
}
END_TEST

// ---- Never a wrong gradient ----

START_TEST(a_freed_graph_is_not_walked_again) {
    sp_tensor *x = one_two_three(), *y = sp_exp(x);
    sp_backward(total(y));
    sp_set_grad(x, NULL);
    assert_refused(sp_backward(sp_add(total(y), total(x))), "freed by an earlier backward pass");
    ck_assert_ptr_null(sp_grad(x));
}
END_TEST

START_TEST(a_saved_tensor_must_not_be_written) {
    sp_tensor *x = one_two_three(), *factor = VALUES(SP_SHAPE(3), 4, 5, 6);
    sp_tensor *losses[] = {total(sp_mul(x, factor)), total(sp_mul(x, factor))};
    sp_copy_into(x, sp_number(0));  // which the gradient for x does not read
    ck_assert(sp_backward(losses[0]));
    sp_copy_into(sp_slice(factor, 0, 0, 1), sp_number(0));
    assert_refused(sp_backward(losses[1]), "mul: a [3] tensor that it saved has since been written");
}
END_TEST

START_TEST(a_recorded_result_cannot_be_copied_into) {
    sp_tensor *x = one_two_three(), *zero = sp_number(0), *state = NULL;
    sp_scope scope = sp_scope_open();
    sp_tensor *y = sp_neg(x);
    assert_refused(sp_copy_into(y, zero), "recorded result");
    assert_refused(sp_copy_into(sp_slice(sp_detach(y), 0, 0, 1), zero), "recorded result");
    assert_refused(sp_copy_into(sp_slice(x, 0, 0, 1), zero), "recorded result");
    ck_assert(sp_copy_into(sp_slice(sp_detach(x), 0, 0, 1), zero));
    sp_swap_state(&state, y);
    sp_scope_close(scope);
    ck_assert(sp_copy_into(state, zero));  // the result itself is gone
    sp_release(state);
}
END_TEST

// ---- Memory ----

START_TEST(a_chain_of_a_million_ops_needs_no_stack) {
    sp_tensor *x = leaf_copy(sp_ones(SP_NO_AXES));
    sp_scope outer = sp_scope_open();
    sp_tensor *y = x;
    for (int thousand = 0; thousand < 1000; thousand++) {
        sp_scope scope = sp_scope_open();
        for (int i = 0; i < 1000; i++) y = sp_reshape(y, SP_NO_AXES);
        sp_scope_return(scope, y);
    }
    if (_i) sp_backward(y);
    sp_scope_close(outer);
    ck_assert(_i ? sp_item(sp_grad(x)) == 1 : !sp_grad(x));
}
END_TEST

START_TEST(recurrent_state_keeps_memory_flat) {
    sp_tensor *weight = leaf_copy(sp_randn(SP_SHAPE(8, 8))), *state = NULL;
    sp_swap_state(&state, sp_randn(SP_SHAPE(4, 8)));
    size_t after_first = 0;
    for (int turn = 0; turn < 100; turn++) {
        sp_scope scope = sp_scope_open();
        sp_swap_state(&state, sp_tanh(sp_matmul(state, weight)));
        sp_scope_close(scope);
        if (turn == 0) after_first = sp_live_bytes(sp_current_device());
        ck_assert_uint_eq(sp_live_bytes(sp_current_device()), after_first);
    }
    ck_assert(!sp_requires_grad(state));
    sp_release(state);
}
END_TEST

START_TEST(the_backward_pass_frees_what_was_saved) {
    sp_tensor *x = leaf_copy(sp_ones(SP_SHAPE(1000)));
    size_t before = sp_live_bytes(sp_current_device());
    sp_scope scope = sp_scope_open();
    sp_tensor *loss = sp_scope_return(scope, total(sp_sin(sp_exp(sp_cos(x)))));
    ck_assert_uint_eq(sp_live_bytes(sp_current_device()), before + 4000 + 4);  // exp's result, and the loss
    sp_backward(loss);
    sp_set_grad(x, NULL);
    ck_assert_uint_eq(sp_live_bytes(sp_current_device()), before + 4);
}
END_TEST

// ---- Users' ops ----

// (a, b, bias or NULL) -> (scale a b, a + bias). A wrong backward function leaves out the scale.
typedef struct {
    double scale;
    bool wrong, fails;
} pair_options;

static void pair_backward(sp_op *op) {
    const pair_options *options = sp_op_attributes(op);
    if (options->fails) sp_fail("on purpose");
    sp_tensor *g_product = sp_op_upstream(op, 0), *g_sum = sp_op_upstream(op, 1);
    for (int i = 0; i < 2 && g_product; i++) {
        sp_op_add_grad(op, i,
                       sp_mul_scalar(sp_mul(g_product, sp_op_saved(op, 1 - i)), options->wrong ? 1 : options->scale));
    }
    if (g_sum) sp_op_add_grad(op, 0, g_sum);
    if (g_sum) sp_op_add_grad(op, 2, g_sum);
}

static sp_tensor *pair(sp_tensor *a, sp_tensor *b, sp_tensor *bias, pair_options options, sp_tensor **sum) {
    sp_op *op = sp_op_begin("pair \"&lt;\\N", pair_backward, SP_TENSORS(a, b));
    if (!op) return NULL;
    sp_op_add_input(op, bias);
    sp_op_save(op, a);
    sp_op_save(op, b);
    sp_op_set_attributes(op, &options, sizeof options);
    sp_tensor *product = sp_op_add_output(op, sp_mul_scalar(sp_mul(a, b), options.scale));
    *sum = sp_op_end(op, bias ? sp_add(a, bias) : a);
    return *sum ? product : NULL;
}

static sp_tensor *both_of_pair(sp_tensor *const *x, void *options) {
    sp_tensor *sum = NULL, *product = pair(x[0], x[1], x[2], *(pair_options *)options, &sum);
    return sp_mul(product, sum);
}

START_TEST(a_users_op_has_several_inputs_and_outputs) {
    sp_tensors inputs = SP_TENSORS(sp_randn(SP_SHAPE(2, 3)), sp_randn(SP_SHAPE(3)), sp_randn(SP_SHAPE(2, 1)));
    ck_assert_msg(sp_check_grad(both_of_pair, inputs, &(pair_options){.scale = 3}), "%s", sp_error());
    pair_options wrong = {.scale = 3, .wrong = true}, failing = {.scale = 3, .fails = true};
    assert_refused(sp_check_grad(both_of_pair, inputs, &wrong), "input 0, element 0: the backward pass gives");

    sp_tensor *a = one_two_three(), *b = one_two_three(), *sum = NULL;
    pair(a, b, NULL, wrong, &sum);
    sp_backward(total(sum));  // no gradient reaches the product
    assert_close(sp_grad(a), VALUES(SP_SHAPE(3), 1, 1, 1), 0);
    ck_assert(!sp_grad(b) && sp_copy_into(a, b));  // a is still a leaf, though the op passed it on
    assert_refused(sp_backward(total(pair(a, b, NULL, failing, &sum))), "backward: pair \"&lt;\\N: on purpose");
    assert_refused(pair(a, NULL, NULL, wrong, &sum), "input 1 is NULL");
}
END_TEST

// x * weight, computed again in the backward pass, which starts one of its own.
static void recompute_backward(sp_op *op) {
    sp_use_grad(true);
    sp_tensor *x = sp_set_requires_grad(sp_detach(sp_op_saved(op, 0)), true);
    sp_tensor *weight = *(sp_tensor *const *)sp_op_attributes(op);
    sp_backward_from(SP_TENSORS(sp_mul(x, weight)), SP_TENSORS(sp_op_upstream(op, 0)));
    sp_op_add_grad(op, 0, sp_grad(x));
}

static sp_tensor *times_weight(sp_tensor *const *x, void *weight) { return sp_mul(x[0], weight); }

START_TEST(the_gradient_check_leaves_other_gradients_alone) {
    sp_tensor *weight = one_two_three();
    ck_assert_msg(sp_check_grad(times_weight, SP_TENSORS(sp_ones(SP_SHAPE(3))), weight), "%s", sp_error());
    ck_assert_ptr_null(sp_grad(weight));
}
END_TEST

START_TEST(a_backward_pass_can_start_inside_another) {
    sp_tensor *x = one_two_three(), *weight = leaf_copy(VALUES(SP_SHAPE(3), 2, 3, 4)), *before = sp_mul(x, weight);
    sp_op *op = sp_op_begin("recompute", recompute_backward, SP_TENSORS(before));
    sp_op_save(op, before);
    sp_op_set_attributes(op, &weight, sizeof(sp_tensor *));
    sp_backward(total(sp_mul(sp_op_end(op, sp_mul(before, weight)), weight)));  // x weight^3
    assert_close(sp_grad(x), VALUES(SP_SHAPE(3), 8, 27, 64), 0);
    assert_close(sp_grad(weight), VALUES(SP_SHAPE(3), 12, 54, 144), 0);
}
END_TEST

typedef struct {
    sp_tensor *earlier;
    int calls;
    double sum;
    bool earlier_had_grad;
} hook_log;

static void log_hook(sp_tensor *leaf, void *context) {
    hook_log *log = context;
    *log = (hook_log){log->earlier, log->calls + 1, sp_item(total(sp_grad(leaf))), sp_grad(log->earlier) != NULL};
}

START_TEST(a_hook_runs_as_soon_as_a_gradient_is_complete) {
    sp_tensor *late = one_two_three();
    hook_log log = {.earlier = one_two_three()};
    sp_set_grad_hook(late, log_hook, &log);
    sp_backward(total(sp_add(sp_mul(sp_neg(log.earlier), late), late)));
    ck_assert(log.calls == 1 && log.sum == -3 && !log.earlier_had_grad && sp_grad(log.earlier));
}
END_TEST

// ---- Looking inside ----

START_TEST(the_tape_is_drawn_with_names_as_text) {
    sp_tensor *weight = sp_module_add_parameter(sp_module_new(NULL, "m"), "w", VALUES(SP_SHAPE(3), 1, 2, 3)),
              *sum = NULL;
    ck_assert_str_eq(
        sp_tape_to_dot(total(pair(weight, weight, NULL, (pair_options){0}, &sum))),
        "digraph tape {\n  node [shape=box];\n  result [shape=plaintext];\n"
        "  n0 [label=\"sum\"];\n  n0 -> result [label=\" f64 []\"];\n"
        "  n1 [label=\"pair \\\"&amp;lt;\\\\N\"];\n  n1 -> n0 [label=\" f64 [3]\"];\n"
        "  n2 [shape=ellipse, label=\"w\"];\n  n2 -> n1 [label=\" f64 [3]\"];\n  n2 -> n1 [label=\" f64 [3]\"];\n}\n");
}
END_TEST

START_TEST(the_profiler_counts_calls_while_it_runs) {
    sp_tensor *x = leaf_copy(sp_ones(SP_SHAPE(3)));
    sp_exp(x);
    sp_profile_start();
    sp_backward(total(sp_exp(sp_exp(x))));
    sp_profile_stop();
    sp_exp(x);
    sp_profile_entry exp = {0};
    for (int rank = 0; sp_profile_at(rank).op; rank++) {
        if (strcmp(sp_profile_at(rank).op, "exp") == 0) exp = sp_profile_at(rank);
    }
    ck_assert(exp.calls == 2 && exp.backward_calls == 2 && exp.seconds > 0 && exp.fallbacks == 0);
    ck_assert_ptr_nonnull(strstr(sp_profile_report(), "\nexp "));
}
END_TEST

START_TEST(the_profiler_counts_launches_bytes_and_waits) {
    float value = 1;
    sp_profile_start();
    sp_to_array(sp_exp(sp_from_array(&value, SP_NO_AXES, SP_F32)), &value, 1, SP_F32);
    sp_profile_stop();
    const int on_gpu = sp_current_device() != SP_CPU;
    int64_t waits = 0;
    for (int rank = 0; sp_profile_at(rank).op; rank++) {
        const sp_profile_entry line = sp_profile_at(rank);
        ck_assert_int_eq(line.bytes_sent, on_gpu && strcmp(line.op, "from_array") == 0 ? 4 : 0);
        if (strcmp(line.op, "exp") == 0) ck_assert(line.launches == on_gpu && line.waits == 0);
        if (strcmp(line.op, "between ops") == 0) waits = line.waits;
    }
    ck_assert_int_eq(waits, on_gpu);
}
END_TEST

void add_tests(void) {
    add_device_test(gradients_add_up_within_and_across_passes, 1);
    add_device_test(leaves_never_share_a_gradient, 1);
    add_device_test(several_outputs_start_one_pass, 1);
    add_device_test(gradients_pass_through_expand_and_reshape, 1);
    add_device_test(a_weight_used_many_times_sums_its_gradient_in_f32, 2);
    add_device_test(a_freed_graph_is_not_walked_again, 1);
    add_device_test(a_saved_tensor_must_not_be_written, 1);
    add_device_test(a_recorded_result_cannot_be_copied_into, 1);
    add_cpu_test(a_chain_of_a_million_ops_needs_no_stack, 2);
    add_device_test(recurrent_state_keeps_memory_flat, 1);
    add_device_test(the_backward_pass_frees_what_was_saved, 1);
    add_device_test(a_users_op_has_several_inputs_and_outputs, 1);
    add_device_test(a_backward_pass_can_start_inside_another, 1);
    add_device_test(a_hook_runs_as_soon_as_a_gradient_is_complete, 1);
    add_cpu_test(the_tape_is_drawn_with_names_as_text, 1);
    add_device_test(the_profiler_counts_calls_while_it_runs, 1);
    add_device_test(the_profiler_counts_launches_bytes_and_waits, 1);
    add_device_test(the_gradient_check_leaves_other_gradients_alone, 1);
}
