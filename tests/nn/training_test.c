// Modules, the common layers, optimisers, clipping and schedules.
#include <math.h>

#include "tests/support/support.h"

static sp_tensor *total(sp_tensor *x) { return sp_sum(x, SP_ALL_AXES); }

static sp_tensor *add_pair(sp_module *module, const char *name) {
    return sp_module_add_parameter(module, name, VALUES(SP_SHAPE(2), 1, -2));
}

// ---- Modules ----

START_TEST(keys_are_dotted_paths_without_the_root) {
    sp_module *model = sp_module_new(NULL, "model"), *body = sp_module_new(model, "body");
    sp_mlp *mlp = sp_mlp_new(body, "ffn", 3, 5);
    sp_module_add_buffer(body, "seen", sp_zeros(SP_SHAPE(7)));
    sp_rms_norm_new(model, "norm", 3, 1e-6);
    const char *keys[] = {"body.ffn.fc1.weight", "body.ffn.fc1.bias", "body.ffn.fc2.weight", "body.ffn.fc2.bias",
                          "norm.weight"};
    ck_assert_int_eq(sp_module_parameter_count(model), 5);
    for (int i = 0; i < 5; i++) ck_assert_str_eq(sp_module_parameter_key(model, i), keys[i]);
    ck_assert_int_eq(sp_module_numel(model), 15 + 5 + 15 + 3 + 3);
    ck_assert_ptr_eq(sp_module_get(sp_module_of(mlp), "fc2.weight"), sp_module_parameter(model, 2));
    ck_assert(sp_size(sp_module_parameter(model, 0), 0) == 5 && !sp_requires_grad(sp_module_get(model, "body.seen")));

    assert_refused(sp_module_get(model, "body.fn"), "no key \"body.fn\"");
    assert_refused(sp_module_parameter(model, 5), "no parameter 5");
    assert_refused(sp_linear_new(body, "ffn", 1, 1), "already has something named \"ffn\"");
    assert_refused(sp_module_new(body, ""), "empty");
    assert_refused(sp_linear_new(model, "head", 0, 1), "linear: in is 0");
    ck_assert_ptr_nonnull(sp_linear_new(model, "head", 1, 1));
    assert_refused(sp_module_add_parameter(model, "p", sp_neg(sp_module_parameter(model, 0))), "recorded result");
}
END_TEST

START_TEST(layers_start_as_pytorchs_do) {
    sp_module *model = sp_module_new(NULL, "model");
    sp_linear_new(model, "linear", 100, 200);
    sp_embedding_new(model, "embedding", 100, 200);
    sp_tensor *weight = sp_module_get(model, "linear.weight"), *table = sp_module_get(model, "embedding.weight");
    ck_assert_double_eq_tol(sp_item(sp_max(weight, SP_ALL_AXES)), 0.1, 1e-4);
    ck_assert_double_eq_tol(sp_item(sp_min(weight, SP_ALL_AXES)), -0.1, 1e-4);
    ck_assert_double_eq_tol(sp_item(sp_max(sp_abs(sp_module_get(model, "linear.bias")), 0)), 0.0975, 0.0026);
    ck_assert_double_eq_tol(sp_item(sp_mean(sp_mul(table, table), SP_ALL_AXES)), 1, 0.04);
    sp_tensor *x = VALUES(SP_SHAPE(2), 1, 7);
    assert_close(sp_layer_norm_forward(sp_layer_norm_new(model, "layer_norm", 2, 0), x), VALUES(SP_SHAPE(2), -1, 1),
                 1e-12);
    assert_close(sp_rms_norm_forward(sp_rms_norm_new(model, "rms_norm", 2, 0), x), VALUES(SP_SHAPE(2), 0.2, 1.4),
                 1e-12);
}
END_TEST

START_TEST(a_linear_without_bias_has_only_its_weight) {
    sp_linear *layer = sp_linear_new_without_bias(NULL, "linear", 2, 1);
    ck_assert_int_eq(sp_module_parameter_count(sp_module_of(layer)), 1);
    sp_copy_into(sp_module_get(sp_module_of(layer), "weight"), VALUES(SP_SHAPE(1, 2), 3, -1));
    sp_tensor *x = sp_cast(VALUES(SP_SHAPE(2), 2, 5), SP_F32);
    assert_close(sp_linear_forward(layer, x), VALUES(SP_SHAPE(1), 1), 0);
}
END_TEST

START_TEST(parameters_and_moments_outlive_the_scope_that_made_them) {
    sp_module *model = sp_module_new(NULL, "model");
    sp_scope scope = sp_scope_open();
    sp_tensor *p = add_pair(sp_module_new(model, "inner"), "p");
    sp_optimizer *optimizer = sp_adamw_new(model, sp_adamw_defaults(0.5));
    sp_keep(optimizer);
    sp_scope_close(scope);
    sp_optimizer_tune(optimizer, p, 1, 0);
    sp_backward(total(p));
    sp_optimizer_step(optimizer);
    assert_close(p, VALUES(SP_SHAPE(2), 0.5, -2.5), 1e-7);
    ck_assert_double_eq(sp_item(sp_module_get(sp_optimizer_state(optimizer), "inner.p.step")), 1);
}
END_TEST

// ---- Optimisers ----

// From PyTorch: [1, -2] after three steps on sum(p^3) at a rate of 0.1.
START_TEST(steps_match_pytorch) {
    static const double want[][2] = {{0.4612573, -18.073395200000007},
                                     {-0.14767830387000014, -26.571321889920004},
                                     {-0.18581973039593008, -161.40243159550215},
                                     {0.7015196728668404, -2.2941981615875195}};
    const sp_sgd_config sgd[] = {sp_sgd_defaults(5), {5, 0.9, 0.1, false}, {5, 0.9, 0, true}};
    sp_module *model = sp_module_new(NULL, "model");
    sp_dtype dtype = _i < 4 ? SP_F64 : SP_F32;
    sp_tensor *p = sp_module_add_parameter(model, "p", sp_cast(VALUES(SP_SHAPE(2), 1, -2), dtype));
    sp_optimizer *optimizer = _i % 4 < 3 ? sp_sgd_new(model, sgd[_i % 4]) : sp_adamw_new(model, sp_adamw_defaults(5));
    sp_optimizer_set_rate(optimizer, 0.1);
    for (int step = 0; step < 3; step++) {
        sp_zero_grad(model);
        sp_backward(total(sp_pow(p, sp_integer(3))));
        sp_optimizer_step(optimizer);
    }
    assert_close(p, sp_from_array(want[_i % 4], SP_SHAPE(2), SP_F64), tolerance_of(dtype));
}
END_TEST

// From torch.optim.Muon with its cast to bf16 taken out: three steps on sum(p^3), for a wide and a tall matrix.
START_TEST(muon_matches_pytorch) {
    static const double want[][6] = {{1.015394032379307, -2.10097530292991, 0.4966328430241989, 2.912074482772315,
                                      1.4961377499486759, -1.0051850989286304},
                                     {0.9737982268365382, -2.0235459370661673, 0.5109332769444765, 2.9211745379908938,
                                      1.4252968459447322, -0.9997875428924977}};
    const sp_dtype dtype = _i ? SP_F32 : SP_F64;
    sp_module *model = sp_module_new(NULL, "model");
    sp_tensor *start = sp_cast(VALUES(SP_SHAPE(2, 3), 1, -2, 0.5, 3, 1.5, -1), dtype);
    sp_tensor *unused = sp_module_add_parameter(model, "unused", sp_clone(start));
    sp_tensor *wide = sp_module_add_parameter(model, "wide", sp_clone(start));
    sp_tensor *tall = sp_module_add_parameter(model, "tall", sp_clone(sp_reshape(start, SP_SHAPE(3, 2))));
    sp_tensor *negated = sp_module_add_parameter(model, "negated", sp_neg(start)), *pair = add_pair(model, "pair");
    sp_optimizer *optimizer = sp_adamw_new(model, sp_adamw_defaults(0.1));
    for (int i = 0; i < 4; i++) sp_optimizer_use_muon(optimizer, sp_module_parameter(model, i));
    assert_refused(sp_optimizer_use_muon(optimizer, pair), "pair is [2], and no matrix");
    assert_refused(sp_optimizer_use_muon(sp_sgd_new(model, sp_sgd_defaults(1)), wide), "not AdamW");
    sp_use_mixed_precision(_i == 2);
    for (int step = 0; step < 3; step++) {
        sp_zero_grad(model);
        // The negated one's gradient is scaled too, which Muon takes out again.
        sp_tensor *parts[] = {wide, tall, sp_mul_scalar(negated, -5), pair};
        for (int i = 0; i < 4; i++) sp_backward(total(sp_pow(parts[i], sp_integer(3))));
        sp_optimizer_step(optimizer);
    }
    const double tolerance = _i == 2 ? 5e-3 : tolerance_of(dtype);
    assert_close(wide, sp_from_array(want[0], SP_SHAPE(2, 3), SP_F64), tolerance);
    assert_close(sp_neg(negated), sp_from_array(want[0], SP_SHAPE(2, 3), SP_F64), tolerance);
    assert_close(tall, sp_from_array(want[1], SP_SHAPE(3, 2), SP_F64), tolerance);
    assert_close(pair, VALUES(SP_SHAPE(2), 0.7015196728668404, -2.2941981615875195), 1e-11);
    assert_close(unused, start, 0);
}
END_TEST

// Under mixed precision a GPU pads small matrices into one batch. Each is checked against its own iteration in f64.
START_TEST(muon_takes_matrices_of_many_shapes) {
    static const int64_t shapes[][2] = {{8, 40}, {33, 5}, {1, 9}, {40, 8}, {2, 1030}, {12, 36}};
    enum { COUNT = sizeof shapes / sizeof *shapes };
    sp_module *model = sp_module_new(NULL, "model");
    for (int i = 0; i < COUNT; i++)
        sp_module_add_parameter(model, (char[]){(char)('a' + i), 0}, sp_zeros(SP_SHAPE(shapes[i][0], shapes[i][1])));
    sp_optimizer *optimizer = sp_adamw_new(model, sp_adamw_defaults(1));
    for (int i = 0; i < COUNT; i++) {
        sp_tensor *weight = sp_module_parameter(model, i);
        sp_optimizer_use_muon(optimizer, weight);
        sp_set_grad(weight, sp_mul_scalar(sp_randn(sp_shape_of(weight)), pow(10, i - 3)));
    }
    sp_use_mixed_precision(_i);
    sp_optimizer_step(optimizer);
    for (int i = 0; i < COUNT; i++) {
        sp_tensor *weight = sp_module_parameter(model, i), *x = sp_cast(sp_grad(weight), SP_F64);
        x = sp_div(x, sp_sqrt(total(sp_mul(x, x))));
        for (int round = 0; round < 5; round++) {
            sp_tensor *gram = sp_matmul(x, sp_transpose(x, 0, 1)), *cubed = sp_matmul(gram, x);
            x = sp_add(sp_add(sp_mul_scalar(x, 3.4445), sp_mul_scalar(cubed, -4.775)),
                       sp_mul_scalar(sp_matmul(gram, cubed), 2.0315));
        }
        const double scale = -0.2 * sqrt(fmax((double)shapes[i][0], (double)shapes[i][1]));
        assert_close(weight, sp_mul_scalar(x, scale), _i ? 0.1 : 1e-3);  // five rounds magnify bf16's rounding
    }
}
END_TEST

START_TEST(each_parameter_is_stepped_by_its_own_rules) {
    sp_module *model = sp_module_new(NULL, "model"), *ice = sp_module_new(model, "ice");
    sp_tensor *tied = add_pair(model, "tied"), *unused = add_pair(model, "unused"), *tuned = add_pair(model, "tuned");
    sp_tensor *frozen = add_pair(ice, "frozen"), *start = VALUES(SP_SHAPE(2), 1, -2);
    sp_module_add_parameter(model, "again", tied);
    ck_assert_int_eq(sp_module_parameter_count(model), 4);
    sp_adamw_config config = sp_adamw_defaults(0.5);
    config.weight_decay = 1;
    sp_optimizer *optimizer = sp_adamw_new(model, config);
    sp_optimizer_tune(optimizer, tuned, 0.5, 0);
    sp_backward(total(sp_add(sp_add(tied, tuned), frozen)));
    sp_module_freeze(ice, true);
    sp_optimizer_step(optimizer);
    // AdamW's first step shrinks by rate * decay, and then moves by the rate.
    assert_close(tied, VALUES(SP_SHAPE(2), 0, -1.5), 1e-7);
    assert_close(tuned, VALUES(SP_SHAPE(2), 0.75, -2.25), 1e-7);
    assert_close(unused, start, 0);
    assert_close(frozen, start, 0);
    ck_assert(!sp_requires_grad(sp_neg(frozen)));
    assert_refused(sp_optimizer_tune(optimizer, start, 1, 0), "none of this optimiser's");
}
END_TEST

START_TEST(a_parameter_may_have_any_name_and_be_a_buffer_too) {
    sp_module *model = sp_module_new(NULL, "model");
    sp_tensor *rate = add_pair(model, "learning_rate");
    sp_tensor *tied =
        sp_module_add_parameter(model, "tied", sp_module_add_buffer(model, "buffer", sp_ones(SP_SHAPE(2))));
    ck_assert_int_eq(sp_module_parameter_count(model), 2);
    sp_optimizer *optimizer = sp_sgd_new(model, sp_sgd_defaults(0.5));
    sp_backward(total(sp_add(rate, tied)));
    sp_optimizer_step(optimizer);
    assert_close(rate, VALUES(SP_SHAPE(2), 0.5, -2.5), 0);
    assert_close(tied, VALUES(SP_SHAPE(2), 0.5, 0.5), 0);
    ck_assert_double_eq(sp_item(sp_module_get(sp_optimizer_state(optimizer), "learning_rate.step")), 1);
    sp_module_add_buffer(sp_module_new(model, "a.b"), "c", sp_zeros(SP_NO_AXES));
    add_pair(sp_module_new(model, "a"), "b");
    ck_assert_int_eq(sp_module_parameter_count(sp_module_clone(model)), 3);
}
END_TEST

START_TEST(a_step_is_a_write_that_the_tape_and_the_bf16_copy_notice) {
    sp_use_mixed_precision(_i);
    sp_module *model = sp_module_new(NULL, "model");
    sp_tensor *weight = sp_module_add_parameter(model, "weight", sp_ones(SP_SHAPE(1, 1))),
              *x = leaf_copy(sp_ones(SP_SHAPE(1)));
    sp_optimizer *optimizer = sp_sgd_new(model, sp_sgd_defaults(0.5));
    sp_tensor *stale = sp_apply_linear(x, weight, NULL);
    sp_backward(sp_apply_linear(x, weight, NULL));
    sp_optimizer_step(optimizer);
    ck_assert_double_eq(sp_item(sp_apply_linear(x, weight, NULL)), 0.5);
    assert_refused(sp_backward(stale), "has since been written");
}
END_TEST

START_TEST(no_weight_changes_after_a_failure) {
    sp_module *model = sp_module_new(NULL, "model");
    sp_tensor *p = add_pair(model, "p"), *start = VALUES(SP_SHAPE(2), 1, -2);
    sp_optimizer *optimizer = sp_sgd_new(model, sp_sgd_defaults(1));
    sp_backward(total(p));
    sp_tensor *bad = _i ? sp_index_select(p, 0, sp_full(SP_SHAPE(1), 2, SP_I64)) : sp_reshape(p, SP_SHAPE(3));
    sp_backward(total(bad));
    sp_optimizer_step(optimizer);  // a GPU has not reported the index yet
    ck_assert(!sp_synchronize());
    assert_error(_i ? "index 2 is out of range" : "reshape");
    assert_refused(sp_optimizer_step(optimizer), "call sp_zero_grad");
    assert_close(p, start, 0);

    sp_zero_grad(model);
    sp_backward(total(p));
    sp_optimizer_step(optimizer);
    assert_close(p, VALUES(SP_SHAPE(2), 0, -3), 0);
}
END_TEST

START_TEST(bad_configs_are_refused_by_field) {
    sp_module *model = sp_module_new(NULL, "model");
    sp_adamw_config config = sp_adamw_defaults(1);
    config.beta2 = 1;
    assert_refused(sp_adamw_new(model, config), "adamw: beta2 is 1");
    assert_refused(sp_adamw_new(model, sp_adamw_defaults(NAN)), "rate is nan");
    assert_refused(sp_sgd_new(model, (sp_sgd_config){.nesterov = true}), "momentum");
    assert_refused(sp_optimizer_set_rate(sp_sgd_new(model, sp_sgd_defaults(1)), -1), "the rate is -1");
    assert_refused(sp_sgd_new(NULL, sp_sgd_defaults(1)), "the module is NULL");
    sp_module_add_parameter(model, "half", sp_full(SP_SHAPE(1), 1, SP_BF16));
    assert_refused(sp_adamw_new(model, sp_adamw_defaults(1)), "half is bf16");
}
END_TEST

START_TEST(clipping_scales_all_gradients_together) {
    sp_module *model = sp_module_new(NULL, "model");
    sp_tensor *a = add_pair(model, "a"), *b = add_pair(model, "b");
    add_pair(model, "unused");
    ck_assert_double_eq(sp_item(sp_clip_grad_norm(model, 1)), 0);
    sp_set_grad(a, VALUES(SP_SHAPE(2), 3, -4));
    sp_set_grad(b, VALUES(SP_SHAPE(2), 12, 0));
    ck_assert_double_eq_tol(sp_item(sp_clip_grad_norm(model, 20)), 13, 1e-12);
    assert_close(sp_grad(a), VALUES(SP_SHAPE(2), 3, -4), 0);
    ck_assert_double_eq_tol(sp_item(sp_clip_grad_norm(model, 6.5)), 13, 1e-12);
    assert_close(sp_grad(a), VALUES(SP_SHAPE(2), 1.5, -2), 1e-6);
    assert_close(sp_grad(b), VALUES(SP_SHAPE(2), 6, 0), 1e-6);
}
END_TEST

START_TEST(schedules_have_their_shapes) {
    ck_assert(sp_warmup_schedule(0, 4) == 0.25 && sp_warmup_schedule(3, 4) == 1 && sp_warmup_schedule(9, 4) == 1);
    ck_assert(sp_warmup_schedule(0, 0) == 1 && sp_cosine_schedule(0, 0.25) == 1 && sp_cosine_schedule(2, 0.25) == 0.25);
    ck_assert_double_eq_tol(sp_cosine_schedule(1.0 / 3, 0.2), 0.8, 1e-12);
}
END_TEST

void add_tests(void) {
    add_cpu_test(keys_are_dotted_paths_without_the_root, 1);
    add_device_test(layers_start_as_pytorchs_do, 1);
    add_device_test(a_linear_without_bias_has_only_its_weight, 1);
    add_device_test(parameters_and_moments_outlive_the_scope_that_made_them, 1);
    add_device_test(steps_match_pytorch, 8);
    add_device_test(muon_takes_matrices_of_many_shapes, 2);
    add_device_test(muon_matches_pytorch, 3);
    add_device_test(each_parameter_is_stepped_by_its_own_rules, 1);
    add_device_test(a_step_is_a_write_that_the_tape_and_the_bf16_copy_notice, 2);
    add_device_test(no_weight_changes_after_a_failure, 2);
    add_cpu_test(bad_configs_are_refused_by_field, 1);
    add_device_test(clipping_scales_all_gradients_together, 1);
    add_cpu_test(schedules_have_their_shapes, 1);
    add_device_test(a_parameter_may_have_any_name_and_be_a_buffer_too, 1);
}
