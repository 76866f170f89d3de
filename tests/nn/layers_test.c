// The calls that make layers fast, against the plain ops that they stand for, and a layer of a program's own.
#include <stdio.h>

#include "tests/support/support.h"

enum { WIDTH = 16 };

static sp_tensor *weight_of(void *layer, const char *key) { return sp_module_get(sp_module_of(layer), key); }

static sp_tensor *plain_linear(sp_tensor *x, sp_tensor *weight, sp_tensor *bias) {
    return sp_add(sp_matmul(x, sp_transpose(weight, 0, 1)), bias);
}

// Compares two results, and the gradients that they give x and the parameters.
static void compare(sp_tensor *got, sp_tensor *want, sp_tensor *x, sp_module *model) {
    double tolerance = tolerance_of(sp_current_settings().mixed_precision ? SP_BF16 : SP_F32);
    assert_close(got, want, tolerance);
    sp_tensor *upstream = sp_randn(sp_shape_of(want)), *gradients[2];
    for (int i = 0; i < 2; i++) {
        sp_zero_grad(model);
        sp_set_grad(x, NULL);
        sp_backward_from(SP_TENSORS(i ? want : got), SP_TENSORS(upstream));
        gradients[i] = sp_reshape(sp_grad(x), SP_SHAPE(-1));
        for (int p = 0; p < sp_module_parameter_count(model); p++) {
            sp_tensor *flat = sp_reshape(sp_grad(sp_module_parameter(model, p)), SP_SHAPE(-1));
            gradients[i] = sp_concat(SP_TENSORS(gradients[i], flat), 0);
        }
    }
    assert_close(gradients[0], gradients[1], tolerance);
}

START_TEST(many_linears_of_one_input) {
    enum { MOST = 7 };
    int count = (int[]){1, 3, MOST}[_i / 2];
    sp_use_mixed_precision(_i % 2);
    sp_module *model = sp_module_new(NULL, "model");
    sp_tensor *x = leaf_copy(sp_randn(SP_SHAPE(2, 5, WIDTH))), *got[MOST], *want[MOST];
    sp_linear *layers[MOST];
    for (int i = 0; i < count; i++) {
        layers[i] = sp_linear_new(model, (char[]){(char)('a' + i), 0}, WIDTH, 8 + 4 * i);
        want[i] = plain_linear(x, weight_of(layers[i], "weight"), weight_of(layers[i], "bias"));
    }
    ck_assert(sp_linear_forward_many(count, layers, x, got));
    compare(sp_concat((sp_tensors){count, got}, -1), sp_concat((sp_tensors){count, want}, -1), x, model);

    layers[count - 1] = sp_linear_new(model, "too_wide", WIDTH + 1, 8);
    assert_refused(sp_linear_forward_many(count, layers, x, got), "too_wide: linear: an input of [2, 5, 16]");
    ck_assert_ptr_null(got[0]);
}
END_TEST

START_TEST(many_linears_keep_their_own_dtypes) {
    sp_linear *layers[4];
    sp_tensor *x = sp_randn(SP_SHAPE(2, 3)), *got[4];
    for (int i = 0; i < 4; i++) layers[i] = sp_linear_new(NULL, "linear", 3, 2);
    ck_assert(sp_module_cast(sp_module_of(layers[1]), SP_F64) && sp_linear_forward_many(4, layers, x, got));
    for (int i = 0; i < 4; i++) {
        ck_assert_int_eq(sp_dtype_of(got[i]), i == 1 ? SP_F64 : SP_F32);
        assert_close(got[i], plain_linear(x, weight_of(layers[i], "weight"), weight_of(layers[i], "bias")), 1e-6);
    }
}
END_TEST

static sp_tensor *squared_relu(sp_tensor *x) { return sp_pow(sp_relu(x), sp_number(2)); }

// The residual has the result's shape, or is one row.
START_TEST(an_mlp_of_any_activation_onto_a_residual) {
    sp_tensor *(*activation)(sp_tensor *) = (sp_tensor * (*[])(sp_tensor *)){sp_gelu, sp_silu, squared_relu}[_i / 4];
    sp_use_mixed_precision(_i & 1);
    sp_mlp *mlp = sp_mlp_new_with_activation(NULL, "mlp", WIDTH, 24, activation);
    sp_tensor *x = leaf_copy(sp_randn(SP_SHAPE(6, WIDTH))), *residual[2];
    for (int i = 0; i < 2; i++) residual[i] = _i & 2 ? sp_select(x, 0, 0) : sp_sin(x);
    sp_tensor *inner = activation(plain_linear(x, weight_of(mlp, "fc1.weight"), weight_of(mlp, "fc1.bias")));
    sp_tensor *want =
        sp_add(residual[0], plain_linear(inner, weight_of(mlp, "fc2.weight"), weight_of(mlp, "fc2.bias")));
    compare(sp_mlp_forward_onto(mlp, x, residual[1]), want, x, sp_module_of(mlp));
}
END_TEST

static sp_tensor *plain_layer(sp_linear *layer, sp_tensor *x) {
    return plain_linear(x, weight_of(layer, "weight"), weight_of(layer, "bias"));
}

// There is no gate, or one as wide as `up`, or one of a single output. The residual is NULL, whole, or one row.
START_TEST(a_feed_forward_of_any_activation) {
    sp_tensor *(*activation)(sp_tensor *) = (sp_tensor * (*[])(sp_tensor *)){sp_gelu_tanh, sp_silu}[_i / 18];
    sp_use_mixed_precision(_i % 2);
    const int gates = _i / 2 % 3, adds = _i / 6 % 3;
    sp_module *model = sp_module_new(NULL, "model");
    sp_linear *gate = gates ? sp_linear_new(model, "gate", WIDTH, gates == 1 ? 24 : 1) : NULL;
    sp_linear *up = sp_linear_new(model, "up", WIDTH, 24), *down = sp_linear_new(model, "down", 24, 8);
    sp_tensor *x = leaf_copy(sp_randn(SP_SHAPE(2, 3, WIDTH)));
    sp_tensor *residual = adds ? sp_randn(adds == 1 ? SP_SHAPE(2, 3, 8) : SP_SHAPE(8)) : NULL;
    sp_tensor *inner = activation(plain_layer(gate ? gate : up, x));
    sp_tensor *want = plain_layer(down, gate ? sp_mul(inner, plain_layer(up, x)) : inner);
    compare(sp_feed_forward(gate, up, down, activation, x, residual), adds ? sp_add(residual, want) : want, x, model);
    assert_refused(sp_feed_forward(gate, up, up, activation, x, residual), "up: linear: an input of [2, 3, 24]");
    assert_refused(sp_feed_forward(gate, down, down, activation, x, residual), "down: linear: an input of [2, 3, 16]");
}
END_TEST

START_TEST(a_linear_onto_a_residual) {
    sp_linear *linear = sp_linear_new(NULL, "linear", WIDTH, 4);
    sp_tensor *x = leaf_copy(sp_randn(SP_SHAPE(6, WIDTH)));
    sp_tensor *residual = (sp_tensor *[]){sp_randn(SP_SHAPE(6, 4)), sp_randn(SP_SHAPE(3, 1, 4)), sp_number(2)}[_i];
    sp_tensor *want = sp_add(residual, plain_linear(x, weight_of(linear, "weight"), weight_of(linear, "bias")));
    compare(sp_linear_forward_onto(linear, x, residual), want, x, sp_module_of(linear));
    assert_refused(sp_linear_forward_onto(linear, x, x), "do not broadcast");
}
END_TEST

START_TEST(a_norm_writes_what_autocast_would) {
    sp_use_mixed_precision(_i);
    sp_layer_norm *layer = sp_layer_norm_new(NULL, "layer", WIDTH, 1e-5);
    sp_rms_norm *rms = sp_rms_norm_new(NULL, "rms", WIDTH, 1e-5);
    sp_tensor *x = sp_randn(SP_SHAPE(3, WIDTH));
    assert_close(sp_layer_norm_forward_autocast(layer, x), sp_autocast(sp_layer_norm_forward(layer, x)), 0);
    assert_close(sp_rms_norm_forward_autocast(rms, x), sp_autocast(sp_rms_norm_forward(rms, x)), 0);
    ck_assert_int_eq(sp_dtype_of(sp_rms_norm_forward_autocast(rms, x)), _i ? SP_BF16 : SP_F32);
    ck_assert_int_eq(sp_dtype_of(sp_rms_norm_forward(rms, x)), SP_F32);
}
END_TEST

START_TEST(heads_split_and_merge_as_views) {
    sp_tensor *x = sp_reshape(sp_arange(0, 12, 1), SP_SHAPE(1, 2, 6)), *heads = sp_split_heads(x, 3);
    assert_close(heads, VALUES(SP_SHAPE(1, 3, 2, 2), 0, 1, 6, 7, 2, 3, 8, 9, 4, 5, 10, 11), 0);
    assert_close(sp_merge_heads(heads), x, 0);
    ck_assert_ptr_eq(sp_data(sp_merge_heads(heads)), sp_data(x));
    assert_refused(sp_split_heads(x, 4), "does not divide into 4 heads");
    assert_refused(sp_split_heads(x, 0), "does not divide into 0 heads");
    assert_refused(sp_merge_heads(x), "merge_heads: the input is [1, 2, 6]");
}
END_TEST

START_TEST(multihead_attention_can_go_without_biases) {
    sp_multihead_config config = sp_multihead_defaults(WIDTH, 2);
    sp_multihead *biased = sp_multihead_new(NULL, "biased", config);
    config.bias = false;
    sp_multihead *layer = sp_multihead_new(NULL, "layer", config);
    ck_assert_int_eq(sp_module_parameter_count(sp_module_of(layer)), 4);
    for (int i = 0; i < 4; i++) {
        sp_copy_into(sp_module_parameter(sp_module_of(biased), 2 * i), sp_module_parameter(sp_module_of(layer), i));
        sp_copy_into(sp_module_parameter(sp_module_of(biased), 2 * i + 1), sp_number(0));
    }
    sp_tensor *x = sp_randn(SP_SHAPE(2, 5, WIDTH));
    assert_close(sp_multihead_forward(layer, x), sp_multihead_forward(biased, x), 1e-6);
}
END_TEST

// ---- A program's own attention layer: one latent row a token is both its key and its value ----

typedef struct {
    sp_linear *q_proj, *latent_proj;
} latent_fields;

static sp_module *latent_new(sp_module *parent, const char *name) {
    sp_module *layer = sp_layer_new(parent, name, "latent", sizeof(latent_fields));
    *(latent_fields *)sp_layer_fields(layer, "latent") =
        (latent_fields){sp_linear_new(layer, "q_proj", WIDTH, 32), sp_linear_new(layer, "latent_proj", WIDTH, 8)};
    return layer;
}

static sp_tensor *latent_forward(const sp_module *layer, sp_tensor *x, sp_cache *cache) {
    sp_scope scope = sp_layer_scope_open(layer);
    const latent_fields *self = sp_layer_fields(layer, "latent");
    if (!self) return sp_scope_return(scope, NULL);
    sp_tensor *rows = sp_cache_append(cache, layer, 0, sp_split_heads(sp_linear_forward(self->latent_proj, x), 1));
    sp_attention_options causal = sp_attention_options_defaults();
    causal.causal = true;
    sp_tensor *out = sp_attention_with(sp_split_heads(sp_linear_forward(self->q_proj, x), 4), rows, rows, causal);
    sp_cache_commit(cache);
    return sp_scope_return(scope, sp_merge_heads(out));
}

START_TEST(a_programs_own_attention_decodes_with_a_cache) {
    sp_module *layer = latent_new(NULL, "layer");
    sp_shape part = SP_SHAPE(2, 1, 5, 8);
    sp_cache *cache = sp_cache_new(layer, 1, &part);
    sp_tensor *x = sp_randn(SP_SHAPE(2, 5, WIDTH)), *whole = latent_forward(layer, x, NULL);
    for (int64_t first = 0, end = 2; end <= 5; first = end++)
        assert_close(latent_forward(layer, sp_slice(x, 1, first, end), cache), sp_slice(whole, 1, first, end), 1e-5);
    assert_refused(latent_forward(layer, x, cache), "layer: the cache holds 5 of 5 tokens");

    cache = sp_cache_new(layer, 2, (sp_shape[]){part, part});
    assert_refused(sp_cache_append(cache, layer, 0, sp_zeros(SP_SHAPE(2, 1, 1, 1))), "must be [2, 1, -1, 8]");
    assert_refused(sp_cache_append(cache, layer, 2, x), "no part 2");
    assert_refused(latent_forward(layer, x, cache), "part 0 got 5 tokens, and part 1 got 0");
    ck_assert_int_eq(sp_cache_length(cache), 0);
}
END_TEST

// ---- Errors, and many parameters ----

START_TEST(an_error_names_the_innermost_layer) {
    sp_module *encoder = sp_module_new(sp_module_new(NULL, "model"), "encoder"), *own = latent_new(encoder, "own");
    sp_tensor *narrow = sp_ones(SP_SHAPE(1, 9, 3));
    assert_refused(latent_forward(own, narrow, NULL), "encoder.own.latent_proj: linear: ");
    assert_refused(sp_embedding_forward(sp_embedding_new(encoder, "a", 2, 2), narrow), "encoder.a: embedding: ");
    assert_refused(sp_layer_norm_forward(sp_layer_norm_new(encoder, "b", 2, 0), narrow), "encoder.b: layer_norm: ");
    assert_refused(sp_rms_norm_forward(sp_rms_norm_new(encoder, "c", 2, 0), narrow), "encoder.c: rms_norm: ");
    assert_refused(sp_mlp_forward(sp_mlp_new(encoder, "d", 2, 2), narrow), "encoder.d.fc1: ");
    assert_refused(sp_dsa_block_forward(sp_dsa_block_new(encoder, "e", sp_dsa_defaults(2)), narrow), "encoder.e: ");
    sp_multihead *multihead = sp_multihead_new(encoder, "f", sp_multihead_defaults(2, 1));
    assert_refused(sp_multihead_forward(multihead, narrow), "encoder.f: the input is [1, 9, 3]");
    sp_grid_layer *grid = sp_grid_layer_new(encoder, "g", sp_grid_layer_defaults(2));
    assert_refused(sp_grid_layer_forward(grid, sp_grid_plan_new(sp_grid_defaults(3, 3)), narrow, NULL).out,
                   "encoder.g: ");
    assert_refused(sp_linear_forward((sp_linear *)own, narrow), "is of the kind latent, and not linear");

    sp_tensor *out = latent_forward(own, leaf_copy(sp_ones(SP_SHAPE(1, 2, WIDTH))), NULL);
    sp_copy_into(weight_of(own, "q_proj.weight"), sp_number(0));
    ck_assert(!sp_backward(sp_sum(out, SP_ALL_AXES)));
    ck_assert_str_eq(sp_error(),
                     "backward: encoder.own.q_proj: linear: a [32, 16] tensor that it saved has since been "
                     "written, by a copy, a load or an optimiser step");
    sp_clear_error();
}
END_TEST

START_TEST(each_of_many_parameters_is_found) {
    enum { COUNT = 10000 };
    sp_module *model = sp_module_new(NULL, "model"), *experts = sp_module_new(model, "experts");
    char key[32];
    for (int i = 0; i < COUNT; i++) {
        snprintf(key, sizeof key, "%d", i);
        sp_linear_new_without_bias(experts, key, 1, 1);
    }
    sp_module_add_parameter(model, "tied", sp_module_get(model, "experts.7.weight"));
    sp_optimizer *optimizer = sp_sgd_new(model, sp_sgd_defaults(1));
    ck_assert_int_eq(sp_module_parameter_count(model), COUNT);
    for (int i = 0; i < COUNT; i++) {
        snprintf(key, sizeof key, "experts.%d.weight", i);
        sp_tensor *weight = sp_module_get(model, key);
        sp_copy_into(weight, sp_number(0));
        sp_set_grad(weight, sp_ones(SP_SHAPE(1, 1)));
        sp_optimizer_tune(optimizer, weight, i, 0);
    }
    sp_optimizer_step(optimizer);
    for (int i = 0; i < COUNT; i += 99) ck_assert_double_eq(sp_item(sp_module_parameter(model, i)), -i);
    assert_refused(sp_module_new(experts, "9999"), "already has something named");
}
END_TEST

void add_tests(void) {
    add_device_test(many_linears_of_one_input, 6);
    add_device_test(a_feed_forward_of_any_activation, 36);
    add_device_test(an_mlp_of_any_activation_onto_a_residual, 12);
    add_device_test(a_linear_onto_a_residual, 3);
    add_device_test(a_norm_writes_what_autocast_would, 2);
    add_cpu_and_cuda_test(heads_split_and_merge_as_views, 1);
    add_device_test(multihead_attention_can_go_without_biases, 1);
    add_device_test(a_programs_own_attention_decodes_with_a_cache, 1);
    add_device_test(an_error_names_the_innermost_layer, 1);
    add_cpu_test(each_of_many_parameters_is_found, 1);
    add_cpu_test(many_linears_keep_their_own_dtypes, 1);
}
