// The edges of the GPU's dense attention kernels: each instance, partial tiles, and blocks that take several jobs.
#include <math.h>
#include <stdio.h>

#include "tests/support/property.h"

enum { Q, K, V, MASK };
enum { OVER_BATCH = 1, OVER_HEADS = 2, OVER_QUERIES = 4, OVER_KEYS = 8 };

typedef struct {
    int batch, heads, kv_heads, queries, keys, key_width, value_width;
    bool causal;
    enum { NO_MASK, KEEP, ADD } mask;
    int broadcast;  // the mask's axes of size 1
} edge;

// Hides a fifth of the keys and, where it has rows of its own, all keys of a fifth of the queries.
static sp_tensor *draw_mask(edge e) {
    if (e.mask == NO_MASK) return NULL;
    sp_shape shape = SP_SHAPE(e.batch, e.heads, e.queries, e.keys);
    for (int axis = 0; axis < 4; axis++) {
        if (e.broadcast >> axis & 1) shape.size[axis] = 1;
    }
    sp_tensor *keep = sp_gt(sp_rand(shape), sp_number(0.2));
    if (shape.size[2] > 1) keep = sp_logical_and(keep, sp_gt(sp_rand(SP_SHAPE(shape.size[2], 1)), sp_number(0.2)));
    return e.mask == KEEP ? keep : sp_where(keep, draw_normal(shape), sp_number(-INFINITY));
}

static void attend(sp_tensor *const *inputs, const void *given, sp_tensor **outputs) {
    sp_attention_options options = *(const sp_attention_options *)given;
    options.mask = inputs[MASK];
    outputs[0] = sp_attention_with(inputs[Q], inputs[K], inputs[V], options);
}

static problem draw(edge e, sp_attention_options *options) {
    *options = sp_attention_options_defaults();
    options->causal = e.causal;
    problem drawn = {attend, options, {NULL}, ""};
    drawn.inputs[Q] = draw_normal(SP_SHAPE(e.batch, e.heads, e.queries, e.key_width));
    drawn.inputs[K] = draw_normal(SP_SHAPE(e.batch, e.kv_heads, e.keys, e.key_width));
    drawn.inputs[V] = draw_normal(SP_SHAPE(e.batch, e.kv_heads, e.keys, e.value_width));
    drawn.inputs[MASK] = draw_mask(e);
    (void)snprintf(drawn.description, sizeof drawn.description, "N %d/%d, D %d/%d", e.queries, e.keys, e.key_width,
                   e.value_width);
    return drawn;
}

static const edge edges[] = {
    // The general kernels: several slices of the results, and several tiles of the widths.
    {2, 2, 1, 65, 130, 13, 129, true, NO_MASK, 0},
    {1, 2, 1, 20, 70, 200, 136, false, ADD, 0},
    {1, 1, 1, 5, 9, 1024, 1024, false, NO_MASK, 0},
    // The mask's gradient, summed over each kind of axis.
    {2, 2, 1, 66, 67, 4, 4, true, ADD, OVER_BATCH | OVER_HEADS},
    {2, 2, 1, 66, 67, 8, 8, true, ADD, OVER_BATCH | OVER_QUERIES},
    // Each instance of the mma kernels, full or padded.
    {2, 2, 2, 81, 81, 32, 32, false, NO_MASK, 0},
    {1, 2, 1, 150, 70, 8, 24, true, KEEP, 0},
    {1, 2, 1, 33, 140, 56, 64, true, ADD, OVER_HEADS},
    {1, 1, 1, 129, 65, 96, 72, false, KEEP, OVER_QUERIES},
    {1, 2, 1, 17, 129, 104, 128, true, NO_MASK, 0},
    {1, 3, 1, 50, 64, 160, 128, false, NO_MASK, 0},
    {1, 1, 1, 70, 33, 192, 8, true, NO_MASK, 0},
    // One query, whose heads become rows.
    {2, 12, 2, 1, 100, 160, 128, true, ADD, OVER_BATCH},
    {2, 4, 2, 1, 70, 8, 8, true, ADD, OVER_HEADS},
    // Keys split into parts, of which some are hidden from a query.
    {1, 8, 2, 1, 1100, 128, 128, true, NO_MASK, 0},
    {2, 3, 1, 1, 777, 40, 24, false, ADD, OVER_HEADS},
    {1, 2, 1, 7, 769, 64, 64, true, KEEP, 0},
    {1, 1, 1, 64, 1540, 16, 8, true, NO_MASK, 0},
    {1, 2, 1, 3, 600, 5, 130, true, ADD, OVER_KEYS},
    // Each instance of the wgmma kernels, or without them the long ones, with rings that wrap around and whole tiles of
    // queries that see no key.
    {1, 1, 1, 384, 640, 64, 64, false, NO_MASK, 0},
    {1, 2, 1, 400, 130, 40, 56, true, NO_MASK, 0},
    {1, 2, 1, 129, 300, 128, 128, true, NO_MASK, 0},
    {1, 1, 1, 300, 129, 72, 120, false, NO_MASK, 0},
    {1, 2, 1, 140, 270, 160, 128, true, NO_MASK, 0},
    {1, 1, 1, 65, 513, 32, 16, true, NO_MASK, 0},
    // Groups of heads cut into parts for the backward pass.
    {1, 6, 1, 260, 200, 64, 40, true, NO_MASK, 0},
    {2, 4, 2, 256, 100, 72, 128, false, KEEP, 0},
    // Masks packed into bits, by query and by key.
    {2, 2, 1, 150, 161, 64, 64, false, KEEP, 0},
    {2, 2, 2, 97, 130, 128, 128, true, KEEP, OVER_HEADS | OVER_QUERIES},
    {2, 2, 1, 130, 97, 192, 128, false, KEEP, OVER_BATCH | OVER_KEYS},
};
enum { EDGES = sizeof edges / sizeof *edges };

START_TEST(edges_match_the_reference) {
    sp_attention_options options;
    problem drawn = draw(edges[_i], &options);
    check_against_reference(&drawn);
}
END_TEST

// The output and the gradients, end to end.
static sp_tensor *all_results(const problem *drawn, sp_executor executor, sp_dtype dtype) {
    sp_tensor *inputs[MASK + 1], *out = NULL;
    for (int i = Q; i <= MASK; i++) {
        sp_tensor *x = drawn->inputs[i];
        inputs[i] = x && sp_dtype_of(x) != SP_BOOL ? leaf_copy(sp_cast(x, dtype)) : x;
    }
    sp_use_executor(executor);
    sp_seed(2);
    attend(inputs, drawn->options, &out);
    sp_backward_from(SP_TENSORS(out), SP_TENSORS(sp_cast(draw_normal(sp_shape_of(out)), dtype)));
    sp_tensor *all = sp_reshape(sp_detach(out), SP_SHAPE(-1));
    for (int i = Q; i <= MASK; i++) {
        if (inputs[i] && sp_requires_grad(inputs[i]))
            all = sp_concat(SP_TENSORS(all, sp_reshape(sp_grad(inputs[i]), SP_SHAPE(-1))), 0);
    }
    return all;
}

START_TEST(deterministic_results_are_right_and_repeat) {
    sp_attention_options options;
    problem drawn = draw(edges[_i], &options);
    sp_use_deterministic(true);
    sp_dtype dtype = edges[_i].key_width % 8 ? SP_F32 : SP_BF16;
    sp_tensor *first = all_results(&drawn, SP_FUSED, dtype);
    assert_close(all_results(&drawn, SP_FUSED, dtype), first, 0);
    assert_close(first, all_results(&drawn, SP_REFERENCE, SP_F64), tolerance_of(dtype));
}
END_TEST

START_TEST(dropout_matches_the_reference) {
    sp_attention_options options;
    problem drawn = draw(edges[_i], &options);
    options.dropout = 0.3;
    sp_dtype dtype = edges[_i].key_width % 8 ? SP_F32 : SP_BF16;
    sp_tensor *want = all_results(&drawn, SP_REFERENCE, SP_F64);
    assert_close(all_results(&drawn, SP_FUSED, dtype), want, tolerance_of(dtype));
    sp_use_deterministic(true);
    assert_close(all_results(&drawn, SP_FUSED, dtype), want, tolerance_of(dtype));
}
END_TEST

// More tiles than a Hopper GPU has SMs, so that a wgmma block goes from job to job.
START_TEST(blocks_take_several_jobs) {
    sp_attention_options options;
    problem drawn = draw((edge){3, 46, 46, 64, 130, 40 + 48 * (_i % 3), 8, _i % 2, NO_MASK, 0}, &options);
    options.dropout = _i == 3 ? 0.3 : 0;
    assert_close(all_results(&drawn, SP_FUSED, SP_BF16), all_results(&drawn, SP_REFERENCE, SP_F32),
                 tolerance_of(SP_BF16));
}
END_TEST

// A huge finite number hides nothing where a whole row has it: the row's weights are then equal.
START_TEST(a_row_of_the_lowest_number_is_uniform) {
    sp_attention_options options;
    problem drawn = draw((edge){1, 1, 1, 2, 40, 8, 8, false, NO_MASK, 0}, &options);
    drawn.inputs[MASK] = sp_add(VALUES(SP_SHAPE(2, 1), 0, -0x1.fep127), sp_zeros(SP_SHAPE(40)));
    check_against_reference(&drawn);
}
END_TEST

// The wgmma kernels leave these to others, because they find the highest score before they scale.
START_TEST(scales_that_are_not_positive) {
    sp_attention_options options;
    problem drawn = draw((edge){1, 1, 1, 70, 130, 64, 64, true, NO_MASK, 0}, &options);
    options.scale = -0.1 * _i;
    check_against_reference(&drawn);
}
END_TEST

static void attend_to_shared_keys(sp_tensor *const *inputs, const void *options, sp_tensor **outputs) {
    sp_tensor *k = sp_expand(sp_slice(inputs[K], 0, 0, 1), sp_shape_of(inputs[K]));
    attend((sp_tensor *[]){inputs[Q], k, inputs[V], NULL}, options, outputs);
}

static void attend_and_sum_queries(sp_tensor *const *inputs, const void *options, sp_tensor **outputs) {
    attend(inputs, options, outputs);
    outputs[0] = sp_sum(outputs[0], 2);
}

// TMA takes no stride of zero, be it in an input or in the upstream gradient.
START_TEST(expanded_axes) {
    sp_attention_options options;
    problem drawn = draw((edge){2, 1, 1, 70, 130, 64, 64, true, NO_MASK, 0}, &options);
    drawn.run = _i ? attend_and_sum_queries : attend_to_shared_keys;
    check_against_reference(&drawn);
}
END_TEST

// Keys past the end read as zeros, and the weight for a score of zero overflows where all real ones are far below it.
START_TEST(padding_stays_hidden_beside_low_scores) {
    sp_attention_options options;
    problem drawn = draw((edge){1, 1, 1, 64, _i ? 130 : 20, 64, 64, false, NO_MASK, 0}, &options);
    sp_copy_into(sp_slice(drawn.inputs[Q], 3, 0, 1), sp_number(256));
    sp_copy_into(sp_slice(drawn.inputs[K], 3, 0, 1), sp_number(-4));
    assert_close(all_results(&drawn, SP_FUSED, SP_BF16), all_results(&drawn, SP_REFERENCE, SP_F64),
                 tolerance_of(SP_BF16));
}
END_TEST

void add_tests(void) {
    add_device_test(edges_match_the_reference, EDGES);
    add_device_test(deterministic_results_are_right_and_repeat, EDGES);
    add_device_test(dropout_matches_the_reference, EDGES);
    add_device_test(blocks_take_several_jobs, 4);
    add_device_test(a_row_of_the_lowest_number_is_uniform, 1);
    add_device_test(scales_that_are_not_positive, 2);
    add_device_test(expanded_axes, 2);
    add_device_test(padding_stays_hidden_beside_low_scores, 2);
}
