// Second derivatives of the fused nodes and the layers. A product of the Hessian and a vector is compared with finite
// differences of the gradients that the nodes' own backward kernels give.
#include <math.h>

#include "tests/support/support.h"

enum { MOST_INPUTS = 6 };
enum { Q, K, V, SQ, SK, SW };

typedef sp_tensor *function(sp_tensor *const *x, int variant);

// Of a result that may hold the -inf of a row with no key.
static sp_tensor *bent(sp_tensor *y) {
    y = sp_where(sp_eq(y, sp_number(-INFINITY)), sp_number(0), sp_cast(y, sp_current_settings().dtype));
    return sp_sum(sp_sin(sp_add_scalar(y, 0.5)), SP_ALL_AXES);
}

// ---- The functions ----

static sp_tensor *bounds(double first, double second) { return sp_cast(VALUES(SP_SHAPE(2, 1), first, second), SP_I64); }

static sp_tensor *dense(sp_tensor *const *x, int variant) {
    sp_attention_options options = sp_attention_options_defaults();
    sp_tensor *lse = NULL;
    options.causal = variant == 0;
    if (variant == 1) options.mask = sp_expand(sp_select(x[SK], 2, 0), SP_SHAPE(5, 2, 6));
    if (variant == 1) options.mask = sp_unsqueeze(sp_transpose(options.mask, 0, 1), 1);
    if (variant == 2) options.key_start = bounds(1, 4), options.key_end = bounds(5, 4), options.scale = 0.3;
    if (variant >= 2) options.lse = &lse;
    sp_tensor *out = sp_attention_with(x[Q], x[K], variant == 3 ? sp_slice(x[K], -1, 0, 4) : x[V], options);
    return variant == 4 ? bent(lse) : lse ? sp_add(bent(out), bent(lse)) : bent(out);
}

static sp_dsa_options selector(sp_tensor *const *x, int variant) {
    sp_dsa_options options = sp_dsa_options_defaults(variant == 4 ? 6 : variant == 2 ? 2 : 3);
    options.sq = variant == 3 ? x[SQ] : sp_select(x[SQ], 2, 0);
    options.sk = variant == 2 ? sp_slice(x[SK], 1, 0, 3) : x[SK];
    options.sw = variant == 3 ? x[SW] : NULL;
    options.causal = variant % 2 == 0;
    options.key_block = variant == 2 ? 2 : 1;
    if (variant == 1) options.key_start = bounds(1, 4), options.key_end = bounds(6, 4);
    return options;
}

// The selector's factors are held fixed, since nudging them could change the selection.
static sp_tensor *fixed[MOST_INPUTS];

static sp_tensor *sparse(sp_tensor *const *x, int variant) {
    sp_dsa_options options = selector(fixed, variant);
    options.return_lse = variant % 2;
    options.return_weights = variant < 2;
    sp_dsa_result result = sp_dsa_attention_with(x[Q], x[K], variant == 3 ? sp_slice(x[K], -1, 0, 4) : x[V], options);
    return result.lse ? sp_add(bent(result.out), bent(result.lse)) : bent(result.out);
}

// Its target is detached, so q and k are held fixed.
static sp_tensor *selector_loss(sp_tensor *const *x, int variant) {
    return bent(sp_dsa_selector_loss(fixed[Q], fixed[K], selector(x, variant)));
}

static sp_tensor *grid(sp_tensor *const *x, int variant) {
    sp_tensor *q = sp_slice(x[K], -1, 0, 3), *v = variant ? sp_slice(x[V], 1, 0, 1) : x[V];
    sp_tensor *state = sp_mul(sp_unsqueeze(sp_slice(x[K], -1, 3, 6), -1), sp_unsqueeze(x[V], -2));
    sp_tensor *decay = sp_select(sp_select(x[SW], 0, 0), 0, 0);
    if (variant == 2) q = sp_slice(fixed[K], -1, 0, 3), decay = sp_number(0.5);  // the state is then not saved
    sp_grid_result result =
        sp_grid_memory(sp_grid_plan_new(sp_grid_defaults(2, 3)), q, v, variant == 1 ? NULL : state, decay);
    return sp_add(bent(sp_mul_scalar(result.out, 0.25)), bent(result.state));
}

static sp_tensor *fused_loss(sp_tensor *const *x, int variant) {
    sp_tensor *weight = sp_select(sp_select(x[K], 0, 0), 0, 0), *bias = sp_select(sp_select(x[SK], 0, 0), 1, 0);
    sp_tensor *target = sp_expand(sp_cast(VALUES(SP_SHAPE(5), 0, 5, SP_IGNORE, 2, 2), SP_I64), SP_SHAPE(2, 4, 5));
    return bent(sp_cross_entropy_of_linear(x[Q], weight, variant ? bias : NULL, target));
}

static sp_tensor *rotary(sp_tensor *const *x, int variant) {
    sp_rotary_options options = sp_rotary_options_defaults(4);
    options.interleaved = variant;
    options.positions = sp_cast(VALUES(SP_SHAPE(1, 5), 3, 0, 7, 1, 9), SP_I32);
    options.frequencies = strided_copy(sp_cast(VALUES(SP_SHAPE(2), 1, 0.25), SP_F32));
    return bent(sp_rotary_with(x[Q], options));
}

static const struct {
    function *run;
    int variant;
} CASES[] = {{dense, 0},         {dense, 1},         {dense, 2},         {dense, 3},         {dense, 4},
             {sparse, 0},        {sparse, 1},        {sparse, 2},        {sparse, 3},        {sparse, 4},
             {selector_loss, 0}, {selector_loss, 1}, {selector_loss, 2}, {selector_loss, 3}, {selector_loss, 4},
             {grid, 0},          {grid, 1},          {grid, 2},          {fused_loss, 0},    {fused_loss, 1},
             {rotary, 0},        {rotary, 1}};

// ---- The check ----

static sp_tensor *joined(sp_tensor **parts, int count) {
    for (int i = 0; i < count; i++) parts[i] = sp_reshape(parts[i], SP_SHAPE(-1));
    return sp_concat((sp_tensors){count, parts}, 0);
}

static sp_tensor *gradient_of(sp_tensor *y, sp_tensors x, bool recorded) {
    sp_tensor *grads[64];
    ck_assert_int_le(x.count, 64);
    sp_gradients_options options = {.retain_graph = true, .create_graph = recorded, .allow_unused = true};
    ck_assert_msg(sp_gradients(SP_TENSORS(y), (sp_tensors){0}, x, grads, options), "%s", sp_error());
    return joined(grads, x.count);
}

// Moves the leaves by `size` along a direction that has an element for each of theirs.
static void move(sp_tensors x, sp_tensor *direction, double size) {
    for (int64_t i = 0, start = 0; i < x.count; start += sp_numel(x.items[i++])) {
        sp_tensor *part =
            sp_reshape(sp_slice(direction, 0, start, start + sp_numel(x.items[i])), sp_shape_of(x.items[i]));
        sp_copy_into(x.items[i], sp_add(sp_detach(x.items[i]), sp_mul_scalar(part, size)));
    }
}

// Each call of the function draws the same random numbers.
static sp_tensor *value_of(function *run, sp_tensors x, int variant) {
    sp_seed(5);
    return run(x.items, variant);
}

// Returns the product, and the direction.
static sp_tensor *check_hessian(function *run, sp_tensors x, int variant, sp_tensor **direction) {
    sp_tensor *y = value_of(run, x, variant), *from_kernels = gradient_of(y, x, false);
    assert_close(gradient_of(y, x, false), from_kernels, 1e-12);  // the graph was retained
    sp_tensor *recorded = gradient_of(y, x, true), *sides[2];
    assert_close(recorded, from_kernels, 1e-11);
    *direction = sp_randn(sp_shape_of(recorded));
    sp_tensor *product = gradient_of(sp_mul(recorded, *direction), x, false);
    const double step = 1e-6;
    for (int side = 0; side < 2; side++) {
        move(x, *direction, side ? -2 * step : step);
        sides[side] = gradient_of(value_of(run, x, variant), x, false);
    }
    move(x, *direction, step);
    ck_assert_double_gt(sp_item(sp_max(sp_abs(product), 0)), 1e-3);
    assert_close(product, sp_mul_scalar(sp_sub(sides[0], sides[1]), 0.5 / step), 1e-6);
    return product;
}

START_TEST(fused_nodes_are_differentiated_twice) {
    const sp_shape shapes[MOST_INPUTS] = {SP_SHAPE(2, 4, 5, 8), SP_SHAPE(2, 2, 6, 8), SP_SHAPE(2, 2, 6, 4),
                                          SP_SHAPE(2, 5, 2, 4), SP_SHAPE(2, 6, 4),    SP_SHAPE(2, 5, 2)};
    sp_tensor *values[MOST_INPUTS], *x[MOST_INPUTS], *direction = NULL, *want = NULL;
    for (int i = 0; i < MOST_INPUTS; i++) values[i] = sp_cast(sp_randn(shapes[i]), SP_BF16);
    const sp_dtype dtypes[] = {SP_F64, SP_F32, SP_F32};
    for (int way = 0; way < 3; way++) {
        sp_use_dtype(dtypes[way]);
        sp_use_mixed_precision(way == 2);
        for (int i = 0; i < MOST_INPUTS; i++) {
            fixed[i] = sp_cast(values[i], dtypes[way]);
            x[i] = sp_set_requires_grad(way ? strided_copy(fixed[i]) : sp_clone(fixed[i]), true);
        }
        sp_tensors all = {MOST_INPUTS, x};
        if (!way) want = check_hessian(CASES[_i].run, all, CASES[_i].variant, &direction);
        sp_tensor *recorded = gradient_of(value_of(CASES[_i].run, all, CASES[_i].variant), all, true);
        assert_close(gradient_of(sp_mul(recorded, direction), all, false), want,
                     4 * tolerance_of(way == 2 ? SP_BF16 : SP_F32));
    }
}
END_TEST

// ---- Layers, with their fused Linears ----

static sp_mlp *mlp;
static sp_multihead *multihead;

static sp_tensor *transformer_block(sp_tensor *const *x, int variant) {
    (void)variant;
    sp_tensor *h = sp_multihead_forward(multihead, x[0]);
    return bent(sp_mlp_forward_onto(mlp, h, x[0]));
}

START_TEST(layers_are_differentiated_twice) {
    sp_use_dtype(SP_F64);
    sp_module *model = sp_module_new(NULL, "model");
    multihead = sp_multihead_new(model, "attention", sp_multihead_defaults(8, 2));
    mlp = sp_mlp_new(model, "mlp", 8, 12);
    sp_tensor *x[32] = {leaf_copy(sp_randn(SP_SHAPE(2, 3, 8)))}, *direction = NULL;
    int count = 1;
    if (_i) sp_module_freeze(model, true);
    for (int i = 0; !_i && i < sp_module_parameter_count(model); i++) x[count++] = sp_module_parameter(model, i);
    check_hessian(transformer_block, (sp_tensors){count, x}, 0, &direction);
}
END_TEST

static sp_linear *gate, *up, *down;

static sp_tensor *feed_forward(sp_tensor *const *x, int gated) {
    return bent(sp_feed_forward(gated ? gate : NULL, up, down, gated ? sp_silu : sp_gelu_tanh, x[0], x[0]));
}

START_TEST(a_feed_forward_is_differentiated_twice) {
    sp_use_dtype(SP_F64);
    sp_module *model = sp_module_new(NULL, "model");
    gate = _i ? sp_linear_new(model, "gate", 4, 6) : NULL;
    up = sp_linear_new(model, "up", 4, 6), down = sp_linear_new(model, "down", 6, 4);
    sp_tensor *x[7] = {leaf_copy(sp_randn(SP_SHAPE(3, 4)))}, *direction = NULL;
    int count = 1;
    for (int i = 0; i < sp_module_parameter_count(model); i++) x[count++] = sp_module_parameter(model, i);
    check_hessian(feed_forward, (sp_tensors){count, x}, _i, &direction);
}
END_TEST

// ---- Latent attention ----

// A kernel may add the gradient of v to that of k, which no one must see who asks for either, or for a view between.
START_TEST(latent_keys_and_values_keep_their_gradients_apart) {
    sp_tensor *q = sp_randn(SP_SHAPE(1, 2, 5, 8)), *rows = leaf_copy(sp_randn(SP_SHAPE(1, 6, 1, 8))), *grads[2];
    sp_tensor *sq = sp_randn(SP_SHAPE(1, 5, 4)), *sk = sp_randn(SP_SHAPE(1, 6, 4));
    for (int reference = 0; reference < 2; reference++) {
        sp_use_executor(reference ? SP_REFERENCE : SP_FUSED);
        sp_tensor *first = sp_slice(rows, -1, 0, 4), *k = sp_transpose(rows, 1, 2), *v = sp_transpose(first, 1, 2);
        sp_tensor *targets[] = {rows, first, k, v};
        grads[reference] =
            gradient_of(bent(sp_dsa_attention(q, k, v, sq, sk, 3)), SP_TENSORS(targets[_i], rows), false);
    }
    assert_close(grads[0], grads[1], tolerance_of(SP_F32));
}
END_TEST

void add_tests(void) {
    add_device_test(fused_nodes_are_differentiated_twice, sizeof CASES / sizeof *CASES);
    add_device_test(layers_are_differentiated_twice, 2);
    add_device_test(a_feed_forward_is_differentiated_twice, 2);
    add_device_test(latent_keys_and_values_keep_their_gradients_apart, 4);
}
