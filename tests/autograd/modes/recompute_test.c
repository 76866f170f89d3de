// Recomputed functions give the gradient of a plain call, or an error. step_test.c trains with one.
#include "tests/support/support.h"

typedef struct {
    sp_tensor *offset;
    int depth;
    bool nests;
} chain;

static void sines(sp_tensor *const *inputs, sp_tensor **outputs, void *context) {
    static chain inner;
    const chain *c = context;
    outputs[0] = sp_add(inputs[0], c->offset);
    for (int i = 0; i < c->depth; i++) outputs[0] = sp_sin(outputs[0]);
    if (c->nests) inner = (chain){c->offset, c->depth, false};
    if (c->nests) sp_recompute(sines, SP_TENSORS(outputs[0]), 1, outputs, &inner);
}

static sp_tensor *recomputed_sines(sp_tensor *const *inputs, void *context) {
    sp_tensor *out = NULL;
    sp_recompute(sines, SP_TENSORS(inputs[0]), 1, &out, context);
    return out;
}

START_TEST(recomputing_keeps_no_activations) {
    sp_tensor *x = leaf_copy(sp_randn(SP_SHAPE(1000)));
    chain c = {sp_ones(SP_NO_AXES), 20, false};
    size_t before = sp_live_bytes(sp_current_device());
    sp_tensor *out = recomputed_sines(&x, &c);
    ck_assert_uint_eq(sp_live_bytes(sp_current_device()), before + 4000);
    ck_assert(sp_backward_from(SP_TENSORS(out), SP_TENSORS(out)));
    ck_assert_uint_eq(sp_live_bytes(sp_current_device()), before + 8000);  // and the gradient
    c = (chain){c.offset, 2, true};
    ck_assert_msg(sp_check_grad(recomputed_sines, SP_TENSORS(sp_randn(SP_SHAPE(3))), &c), "%s", sp_error());
}
END_TEST

START_TEST(a_function_that_would_recompute_differently_is_refused) {
    sp_tensor *x = leaf_copy(sp_randn(SP_SHAPE(1)));
    chain c = {sp_ones(SP_NO_AXES), 2, false};
    sp_tensor *out = recomputed_sines(&x, &c);
    if (_i) c.depth++;
    if (!_i) sp_copy_into(c.offset, sp_number(2));  // which no op saved
    assert_refused(sp_backward(out), _i ? "ran other ops" : "has since been written");
}
END_TEST

// ---- Functions that read something else the second time ----

// What a function reaches through its context. It has its second values when `changed` is set.
typedef struct {
    int use;
    bool changed, nests;
    sp_tensor *tensors[2];
} surroundings;

enum { USES = 22 };

// [1, 4, 4] -> [1, 4, 4]
static sp_tensor *use_surroundings(sp_tensor *x, const surroundings *s) {
    int i = s->changed;
    sp_tensor *plain = sp_detach(x), *outside = s->tensors[i], *index = sp_argsort(s->tensors[0], 1, false);
    sp_attention_options dense = sp_attention_options_defaults();
    sp_dsa_options sparse = sp_dsa_options_defaults(2);
    sparse.sq = sparse.sk = s->tensors[0];
    switch (s->use) {
        case 0: return sp_mul(x, outside);
        case 1: return sp_mul(x, sp_exp(outside));  // through an op that is not recorded
        case 2: return sp_mul(x, sp_select(s->tensors[0], 1, i));
        case 3: return sp_mul_scalar(x, 2 + i);
        case 4: return sp_mul(x, sp_full(SP_SHAPE(4), 2 + i, SP_F32));
        case 5: return sp_mul(x, sp_from_array((float[]){1, 2, 3, 4 + (float)i}, SP_SHAPE(4), SP_F32));
        case 6: return sp_mul(x, sp_arange(i, 4 + i, 1));
        case 7: return sp_mul_scalar(x, sp_item(sp_sum(outside, SP_ALL_AXES)));
        case 8: return sp_mul(x, (sp_tensor *[]){sp_sin(plain), sp_cos(plain)}[i]);
        case 9: return sp_softmax(x, 1 + i);
        case 10: return sp_mul(x, sp_sum(plain, 1 + i));
        case 11: return sp_mul(x, sp_argmax(plain, 1 + i));
        case 12: return sp_mul(x, sp_argsort(plain, 1, i));
        case 13: return sp_gather(x, 1 + i, index);
        case 14: return sp_apply_layer_norm(x, NULL, NULL, 1 + i);
        case 15: return sp_rotary(x, 4, i, 100);
        case 16: return dense.causal = i, sp_attention_with(x, x, x, dense);
        case 17: return sparse.scale = 1 + i, sp_dsa_attention_with(x, x, x, sparse).out;
        case 18: return sp_dropout(x, 0.2 + 0.3 * i, true);
        case 19: return sp_slice(sp_slice(sp_softmax(sp_repeat(x, SP_SHAPE(1, 4, 4)), 1 + i), 1, 0, 4), 2, 0, 4);
        case 20: return x = sp_select(x, 1, 0), sp_stack(SP_TENSORS(x, x, x, x), 1 + i);
        default: plain = sp_zeros(sp_shape_of(x)); return sp_copy_into(plain, outside), sp_mul(x, plain);
    }
}

static void use_then_square(sp_tensor *const *inputs, sp_tensor **outputs, void *context) {
    outputs[0] = sp_pow(use_surroundings(inputs[0], context), sp_number(2));
}

// The inner function wants no gradient, so only the outer one can notice what it read.
static void outer(sp_tensor *const *inputs, sp_tensor **outputs, void *context) {
    if (((const surroundings *)context)->nests) {
        sp_recompute(use_then_square, SP_TENSORS(sp_detach(inputs[0])), 1, outputs, context);
        outputs[0] = sp_mul(outputs[0], inputs[0]);
    } else {
        use_then_square(inputs, outputs, context);
    }
}

START_TEST(reading_something_else_is_refused_and_reading_the_same_is_not) {
    surroundings s = {_i / 2, false, _i % 2, {sp_randn(SP_SHAPE(1, 4, 4)), sp_randn(SP_SHAPE(1, 4, 4))}};
    sp_tensor *x = leaf_copy(sp_randn(SP_SHAPE(1, 4, 4))), *out = NULL;
    sp_seed(2);
    outer(&x, &out, &s);
    sp_backward(sp_sum(out, SP_ALL_AXES));
    sp_tensor *of_plain_call = sp_grad(x);
    sp_set_grad(x, NULL);

    sp_seed(2);
    sp_recompute(outer, SP_TENSORS(x), 1, &out, &s);
    sp_backward(sp_sum(out, SP_ALL_AXES));
    assert_close(sp_grad(x), of_plain_call, 1e-6);

    sp_recompute(outer, SP_TENSORS(x), 1, &out, &s);
    s.changed = true;
    assert_refused(sp_backward(sp_sum(out, SP_ALL_AXES)), "other tensors or numbers the second time");
}
END_TEST

START_TEST(a_write_under_a_nested_function_is_refused) {
    surroundings s = {0, false, true, {sp_ones(SP_SHAPE(1, 4, 4))}};
    sp_tensor *x = leaf_copy(sp_ones(SP_SHAPE(1, 4, 4))), *out = NULL;
    sp_recompute(outer, SP_TENSORS(x), 1, &out, &s);
    sp_copy_into(s.tensors[0], sp_number(100));
    assert_refused(sp_backward(sp_sum(out, SP_ALL_AXES)), "has since been written");
}
END_TEST

// ---- Functions whose runs differ in ways that change no value ----

typedef struct {
    sp_tensor *table;  // retained: made by the first run
    sp_linear *linear;
    int runs;
} lazy_layer;

static void use_lazy_layer(sp_tensor *const *inputs, sp_tensor **outputs, void *context) {
    lazy_layer *layer = context;
    if (!layer->table) sp_retain(layer->table = sp_sin(sp_arange(0, 8, 1)));
    sp_item(sp_add_scalar(sp_number(1), layer->runs++));  // as for a log
    if (layer->runs % 2) sp_check_finite(inputs[0], "the input");
    sp_tensor *by_hand = sp_to_device(sp_zeros(SP_SHAPE(8)), SP_CPU);
    ck_assert_msg(by_hand, "%s", sp_error());
    *(float *)sp_mutable_data(by_hand) = 1;
    sp_tensor *shift = sp_add(layer->table, sp_to_device(by_hand, sp_current_device()));
    outputs[0] = sp_mul(sp_linear_forward(layer->linear, sp_autocast(inputs[0])), shift);
}

// Under mixed precision, only the first run casts the weight, and takes the bf16 copy that the norm has left.
START_TEST(what_only_the_first_run_makes_does_no_harm) {
    sp_use_mixed_precision(true);
    lazy_layer layer = {.linear = sp_linear_new(NULL, "linear", 8, 8)};
    sp_tensor *x = leaf_copy(sp_randn(SP_SHAPE(3, 8))), *grads[2];
    for (int plain = 0; plain < 2; plain++) {
        sp_tensor *normed = sp_apply_layer_norm(x, NULL, NULL, 1e-5), *out = NULL;
        if (plain) use_lazy_layer(&normed, &out, &layer);
        if (!plain) sp_recompute(use_lazy_layer, SP_TENSORS(normed), 1, &out, &layer);
        sp_backward(sp_sum(out, SP_ALL_AXES));
        grads[plain] = sp_grad(x);
        sp_set_grad(x, NULL);
    }
    assert_close(grads[0], grads[1], 0);
    sp_release(layer.table);
}
END_TEST

void add_tests(void) {
    add_device_test(recomputing_keeps_no_activations, 1);
    add_device_test(a_function_that_would_recompute_differently_is_refused, 2);
    add_device_test(reading_something_else_is_refused_and_reading_the_same_is_not, 2 * USES);
    add_device_test(a_write_under_a_nested_function_is_refused, 1);
    add_device_test(what_only_the_first_run_makes_does_no_harm, 1);
}
