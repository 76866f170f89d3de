// Dropout inside dense attention: what it computes, the statistics of its mask, and its place in the random stream.
#include <math.h>

#include "tests/support/property.h"

enum { Q, K, V, MASK };

static sp_attention_options with_dropout(double p) {
    sp_attention_options options = sp_attention_options_defaults();
    options.dropout = p;
    return options;
}

// Under equal weights, the share of the values' columns that each row of [B, H, Nq] keeps.
static sp_tensor *kept_share(int64_t batch, int64_t heads, int64_t queries, sp_tensor *values, double p) {
    sp_tensor *q = sp_zeros(SP_SHAPE(batch, heads, queries, 1));
    sp_tensor *k = sp_zeros(SP_SHAPE(batch, 1, sp_size(values, 0), 1));
    sp_tensor *v = sp_expand(values, SP_SHAPE(batch, 1, sp_size(values, 0), sp_size(values, 1)));
    return sp_mul_scalar(sp_attention_with(q, k, v, with_dropout(p)), 1 - p);
}

// The next call's mask, as bool [B, H, Nq, Nk].
static sp_tensor *next_mask(sp_shape shape, double p) {
    sp_tensor *keys = sp_arange(0, shape.size[3], 1), *identity = sp_cast(sp_eq(keys, sp_unsqueeze(keys, 1)), SP_F32);
    return sp_gt(kept_share(shape.size[0], shape.size[1], shape.size[2], identity, p), sp_number(0));
}

// ---- What it computes ----

START_TEST(kept_weights_are_scaled_up_and_the_lse_stays) {
    sp_use_executor(_i ? SP_REFERENCE : SP_FUSED);
    sp_use_dtype(widest_fused_dtype());
    sp_tensor *q = sp_randn(SP_SHAPE(2, 3, 37, 4)), *k = sp_randn(SP_SHAPE(2, 1, 70, 4));
    sp_tensor *v = sp_randn(SP_SHAPE(2, 1, 70, 5)), *lse = NULL;
    sp_attention_options options = with_dropout(0.25);
    options.lse = &lse, options.cpu_tile = 16;
    sp_seed(5);
    sp_tensor *out = sp_attention_with(q, k, v, options);
    sp_seed(5);
    sp_tensor *kept = next_mask(SP_SHAPE(2, 3, 37, 70), 0.25);
    sp_tensor *logits = sp_mul_scalar(sp_matmul(q, sp_transpose(k, 2, 3)), 0.5);
    sp_tensor *weights = sp_where(kept, sp_mul_scalar(sp_softmax(logits, -1), 4.0 / 3), sp_number(0));
    assert_close(out, sp_matmul(weights, v), fused_tolerance(1e-12));
    assert_close(lse, sp_log(sp_sum(sp_exp(logits), -1)), fused_tolerance(1e-12));
}
END_TEST

// With the same mask at each call.
static void attend(sp_tensor *const *inputs, const void *given, sp_tensor **outputs) {
    sp_attention_options options = *(const sp_attention_options *)given;
    options.mask = inputs[MASK], options.lse = &outputs[1];
    if (options.key_start) options.key_start = sp_to_device(options.key_start, sp_current_device());
    sp_random_state later = sp_get_random_state();
    sp_seed(7);
    outputs[0] = sp_attention_with(inputs[Q], inputs[K], inputs[V], options);
    sp_set_random_state(later);
}

static sp_tensor *output_and_lse(sp_tensor *const *inputs, void *options) {
    sp_tensor *outputs[2];
    attend(inputs, options, outputs);
    return sp_concat(SP_TENSORS(outputs[0], sp_unsqueeze(outputs[1], -1)), -1);
}

START_TEST(gradients_match_finite_differences) {
    sp_use_executor(_i ? SP_REFERENCE : SP_FUSED);
    sp_attention_options options = with_dropout(0.4);
    options.causal = true;
    sp_tensor *q = sp_randn(SP_SHAPE(1, 2, 5, 3)), *k = sp_randn(SP_SHAPE(1, 1, 6, 3));
    sp_tensor *v = sp_randn(SP_SHAPE(1, 1, 6, 2)), *mask = sp_randn(SP_SHAPE(5, 6));
    ck_assert_msg(sp_check_grad(output_and_lse, SP_TENSORS(q, k, v, mask), &options), "%s", sp_error());
}
END_TEST

START_TEST(second_derivatives_use_the_same_mask) {
    sp_use_dtype(widest_fused_dtype());
    sp_attention_options options = with_dropout(0.4);
    sp_tensor *x = leaf_copy(sp_randn(SP_SHAPE(1, 2, 9, 3))), *second[2];
    for (int i = 0; i < 2; i++) {
        sp_use_executor(i ? SP_REFERENCE : SP_FUSED);
        sp_tensor *first = sp_gradient(output_and_lse((sp_tensor *[]){x, x, x, NULL}, &options), x);
        second[i] = sp_gradient(sp_mul(first, first), x);
    }
    assert_close(second[0], second[1], fused_tolerance(1e-12));
}
END_TEST

// The reference runs on the CPU, so the devices agree too.
START_TEST(executors_drop_the_same_weights) {
    sp_seed(100 + (uint64_t)_i);
    int64_t queries = _i % 4 ? draw_length(130) : 1 + _i / 4, keys = _i % 4 ? draw_length(200) : 600;
    int64_t width = DRAW_FROM(3, 8, 64, 72);
    sp_attention_options options = with_dropout(_i % 2 ? 0.1 : 0.6);
    options.causal = draw_below(2);
    options.cpu_tile = (int)DRAW_FROM(16, 33, 256);
    if (_i % 3 == 1) options.key_start = sp_randint(SP_SHAPE(2, queries), 0, keys);
    sp_use_deterministic(_i % 2);
    problem drawn = {attend, &options, {NULL}, "dropout"};
    drawn.inputs[Q] = draw_normal(SP_SHAPE(2, 4, queries, width));
    drawn.inputs[K] = draw_normal(SP_SHAPE(2, 2, keys, width));
    drawn.inputs[V] = draw_normal(SP_SHAPE(2, 2, keys, 8));
    if (_i % 5 == 1) drawn.inputs[MASK] = draw_normal(SP_SHAPE(queries, keys));
    if (_i % 5 == 3) drawn.inputs[MASK] = sp_gt(sp_rand(SP_SHAPE(queries, keys)), sp_number(0.3));
    check_against_reference(&drawn);
}
END_TEST

START_TEST(a_chance_of_one_leaves_zeros) {
    sp_use_executor(_i == 2 ? SP_REFERENCE : SP_FUSED);
    sp_use_dtype(_i == 1 ? SP_BF16 : SP_F32);
    sp_tensor *x = leaf_copy(sp_randn(SP_SHAPE(1, 100, 64))), *out = sp_attention_with(x, x, x, with_dropout(1));
    ck_assert(sp_backward(sp_sum(out, SP_ALL_AXES)));
    ck_assert_double_eq(sp_item(sp_max(sp_abs(out), SP_ALL_AXES)), 0);
    ck_assert_double_eq(sp_item(sp_max(sp_abs(sp_grad(x)), SP_ALL_AXES)), 0);
}
END_TEST

START_TEST(bad_chances_are_refused) {
    const double p = ((const double[]){-0.1, 1.5, NAN})[_i];
    sp_tensor *x = sp_zeros(SP_SHAPE(1, 2, 4));
    assert_refused(sp_attention_with(x, x, x, with_dropout(p)), "must be from 0 to 1");
    sp_multihead_config config = sp_multihead_defaults(4, 1);
    config.dropout = p;
    assert_refused(sp_multihead_new(NULL, "layer", config), "multihead: dropout is");
}
END_TEST

START_TEST(memory_is_linear_in_the_tokens) {
    sp_tensor *x = leaf_copy(sp_randn(SP_SHAPE(1, 8192, 4)));  // a bit for each weight would take 8 MiB
    sp_reset_peak_bytes(SP_CPU);
    ck_assert(sp_backward(sp_sum(sp_attention_with(x, x, x, with_dropout(0.1)), SP_ALL_AXES)));
    ck_assert_uint_lt(sp_peak_bytes(SP_CPU), 4 << 20);
}
END_TEST

// ---- The mask's statistics. Each bound is five standard deviations of independent draws. ----

START_TEST(the_rate_is_right_for_small_chances_too) {
    const double p = ((const double[]){0.9, 0.1, 1e-3, 1e-5})[_i], weights = 4.0 * 4096 * 2048;
    sp_use_dtype(SP_F64);
    double dropped =
        1 - sp_item(sp_mean(kept_share(1, 4, 4096, sp_full(SP_SHAPE(2048, 1), 1, SP_F64), p), SP_ALL_AXES));
    ck_assert_double_eq_tol(dropped, p, 5 * sqrt(p * (1 - p) / weights));
}
END_TEST

// Of mean 0 and variance 1.
static sp_tensor *standard_mask(sp_shape shape, double p) {
    return sp_mul_scalar(sp_add_scalar(sp_cast(next_mask(shape, p), SP_F64), p - 1), 1 / sqrt(p * (1 - p)));
}

static void assert_mean_is_zero(sp_tensor *x) {
    ck_assert_double_eq_tol(sp_item(sp_mean(x, SP_ALL_AXES)), 0, 5 / sqrt((double)sp_numel(x)));
}

static sp_tensor *from(sp_tensor *x, int axis, int64_t lag) { return sp_slice(x, axis, lag, SP_END); }
static sp_tensor *until(sp_tensor *x, int axis, int64_t lag) { return sp_slice(x, axis, 0, -lag); }
static sp_tensor *lagged_product(sp_tensor *x, int axis, int64_t lag) {
    return sp_mul(from(x, axis, lag), until(x, axis, lag));
}

START_TEST(neighbours_are_independent) {
    const sp_shape shape = SP_SHAPE(2, 4, 256, 256);
    const double p = _i ? 0.1 : 0.5;
    sp_tensor *x = standard_mask(shape, p);
    assert_mean_is_zero(sp_mul(x, standard_mask(shape, p)));  // the next call
    assert_mean_is_zero(lagged_product(x, 0, 1));
    assert_mean_is_zero(lagged_product(x, 1, 1));
    assert_mean_is_zero(
        sp_mul(sp_slice(until(x, 3, 128), 2, 128, 256), sp_transpose(until(from(x, 3, 128), 2, 128), 2, 3)));
    for (int64_t lag = 1; lag <= 128; lag *= 2) {
        sp_scope scope = sp_scope_open();
        assert_mean_is_zero(lagged_product(x, 2, lag));
        assert_mean_is_zero(lagged_product(x, 3, lag));
        assert_mean_is_zero(sp_mul(from(from(x, 2, lag), 3, lag), until(until(x, 2, lag), 3, lag)));
        assert_mean_is_zero(sp_mul(from(until(x, 2, lag), 3, lag), until(from(x, 2, lag), 3, lag)));
        assert_mean_is_zero(lagged_product(lagged_product(x, 2, lag), 3, lag));  // the corners of a square
        sp_scope_close(scope);
    }
}
END_TEST

// A sum or an xor of the two words would pass the test above on average, and still give rows that are nearly the same.
START_TEST(no_two_rows_or_keys_are_alike) {
    enum { N = 512 };
    sp_tensor *x = sp_reshape(standard_mask(SP_SHAPE(1, 2, N / 2, N), 0.5), SP_SHAPE(N, N)),
              *order = sp_arange(0, N, 1);
    if (_i) x = sp_transpose(x, 0, 1);
    sp_tensor *pairs =
        sp_where(sp_lt(order, sp_unsqueeze(order, 1)), sp_matmul(x, sp_transpose(x, 0, 1)), sp_number(0));
    const double count = N * (N - 1.0) / 2;
    ck_assert_double_eq_tol(sp_item(sp_sum(sp_mul(pairs, pairs), SP_ALL_AXES)) / N / count, 1, 5 * sqrt(2 / count));
    ck_assert_double_lt(sp_item(sp_max(sp_abs(pairs), SP_ALL_AXES)), 6 * sqrt(N));  // one more, for so many pairs
    sp_tensor *sums = sp_sum(x, 1);
    ck_assert_double_eq_tol(sp_item(sp_mean(sp_mul(sums, sums), 0)) / N, 1, 5 * sqrt(2.0 / N));
}
END_TEST

// ---- The random stream ----

typedef struct {
    sp_multihead *layer;
    sp_tensor *x, *out;
} model;

static model model_with_dropout(void) {
    sp_multihead_config config = sp_multihead_defaults(16, 2);
    config.dropout = 0.5;
    sp_tensor *x = sp_randn(SP_SHAPE(2, 9, 16));
    return (model){sp_multihead_new(NULL, "layer", config), x, sp_zeros(sp_shape_of(x))};
}

static sp_tensor *train(const model *m, sp_tensor *x) {
    sp_multihead_options options = sp_multihead_options_defaults();
    options.training = true;
    return sp_multihead_forward_with(m->layer, x, options);
}

START_TEST(the_layer_drops_only_in_training) {
    sp_seed(3);
    model m = model_with_dropout();
    sp_seed(3);
    sp_randn(SP_NO_AXES);
    sp_multihead *plain = sp_multihead_new(NULL, "layer", sp_multihead_defaults(16, 2));
    uint64_t draws = sp_get_random_state().draws;
    assert_close(sp_multihead_forward(m.layer, m.x), train(&(model){.layer = plain}, m.x), 0);
    ck_assert_uint_eq(sp_get_random_state().draws, draws);
    ck_assert_double_gt(relative_error(train(&m, m.x), sp_multihead_forward(m.layer, m.x)), 0.05);
}
END_TEST

static void train_into_out(void *context) {
    const model *m = context;
    sp_copy_into(m->out, train(m, m->x));
}

START_TEST(a_replayed_step_gets_new_masks) {
    enum { RUNS = 4 };
    model m = model_with_dropout();
    sp_tensor *want[RUNS];
    sp_seed(3);
    for (int run = 0; run < RUNS; run++) want[run] = train(&m, m.x);
    ck_assert_double_gt(relative_error(want[RUNS - 1], want[RUNS - 2]), 0.05);
    sp_seed(3);
    sp_step *step = sp_step_new(train_into_out, &m);
    for (int run = 0; run < RUNS; run++) {
        ck_assert_msg(sp_step_run(step), "%s", sp_error());
        assert_close(m.out, want[run], 1e-6);
    }
    ck_assert(sp_step_is_captured(step) == (sp_current_device() == SP_CUDA));
}
END_TEST

static void train_twice(sp_tensor *const *inputs, sp_tensor **outputs, void *context) {
    outputs[0] = train(context, train(context, inputs[0]));
}

START_TEST(a_recomputed_function_gets_the_same_masks) {
    sp_use_executor(_i ? SP_REFERENCE : SP_FUSED);
    model m = model_with_dropout();
    sp_tensor *plain = leaf_copy(m.x), *recomputed = leaf_copy(m.x), *out = NULL;
    sp_seed(3);
    train_twice(&plain, &out, &m);
    ck_assert(sp_backward(sp_sum(out, SP_ALL_AXES)));
    sp_seed(3);
    ck_assert(sp_recompute(train_twice, SP_TENSORS(recomputed), 1, &out, &m));
    sp_seed(4);
    ck_assert_msg(sp_backward(sp_sum(out, SP_ALL_AXES)), "%s", sp_error());
    assert_close(sp_grad(recomputed), sp_grad(plain), 1e-6);
}
END_TEST

void add_tests(void) {
    add_device_test(kept_weights_are_scaled_up_and_the_lse_stays, 2);
    add_cpu_and_cuda_test(gradients_match_finite_differences, 2);
    add_device_test(second_derivatives_use_the_same_mask, 1);
    add_device_test(executors_drop_the_same_weights, 12);
    add_device_test(a_chance_of_one_leaves_zeros, 3);
    add_cpu_test(bad_chances_are_refused, 3);
    add_cpu_test(memory_is_linear_in_the_tokens, 1);
    add_cpu_test(the_rate_is_right_for_small_chances_too, 4);
    add_cpu_test(neighbours_are_independent, 2);
    add_cpu_test(no_two_rows_or_keys_are_alike, 2);
    add_device_test(the_layer_drops_only_in_training, 1);
    add_device_test(a_replayed_step_gets_new_masks, 1);
    add_device_test(a_recomputed_function_gets_the_same_masks, 2);
}
