// Drawn shapes, strides, masks and options for dense and sparse attention.
#include <math.h>
#include <stdio.h>

#include "tests/support/property.h"

enum { Q, K, V, MASK = 3, SCORES = 3, SQ, SK, INDICES };

typedef struct {
    int64_t batch, heads, queries, keys;
} sizes;

// Draws q, k and v, of sizes that keep the reference executor quick.
static sizes draw_heads(problem *problem, int64_t most_queries, int64_t most_keys) {
    int64_t groups = DRAW_FROM(1, 1, 2, 3), group_size = DRAW_FROM(1, 1, 2, 3, 4, 12, 17);
    int64_t key_width = DRAW_FROM(1, 7, 8, 24, 32, 48, 64, 64, 100, 128, 160, 192);
    int64_t value_width = draw_below(2) ? key_width : DRAW_FROM(1, 5, 16, 32, 64, 128);
    sizes size = {DRAW_FROM(1, 1, 2, 3), groups * group_size, draw_length(most_queries), draw_length(most_keys)};
    if (draw_below(3) == 0) size.queries = size.keys = draw_length(most_queries);
    while (size.batch * size.heads * size.queries * size.keys * (key_width + value_width + 64) > 30000000)
        size.queries /= 2;
    size.queries += !size.queries;
    problem->inputs[Q] = draw_normal(SP_SHAPE(size.batch, size.heads, size.queries, key_width));
    problem->inputs[K] = draw_normal(SP_SHAPE(size.batch, groups, size.keys, key_width));
    problem->inputs[V] = draw_normal(SP_SHAPE(size.batch, groups, size.keys, value_width));
    (void)snprintf(problem->description, sizeof problem->description, "B %d, H %d/%d, N %d/%d, D %d/%d",
                   (int)size.batch, (int)size.heads, (int)groups, (int)size.queries, (int)size.keys, (int)key_width,
                   (int)value_width);
    return size;
}

static void run_dense(sp_tensor *const *inputs, const void *given, sp_tensor **outputs) {
    sp_attention_options options = *(const sp_attention_options *)given;
    options.mask = inputs[MASK];
    outputs[0] = sp_attention_with(inputs[Q], inputs[K], inputs[V], options);
}

START_TEST(dense_attention_matches_the_reference) {
    sp_seed(1000 + (uint64_t)_i);
    sp_attention_options options = sp_attention_options_defaults();
    problem problem = {run_dense, &options, {NULL}, ""};
    sizes size = draw_heads(&problem, 270, 300);
    options.causal = draw_below(2);
    options.cpu_tile = (int)DRAW_FROM(1, 16, 33, 256, 256);
    if (draw_below(4) == 0) options.scale = draw_below(3) ? 0.07 : -0.1;
    sp_use_deterministic(draw_below(4) == 0);

    sp_shape mask = SP_SHAPE(DRAW_FROM(1, size.batch), DRAW_FROM(1, size.heads),
                             DRAW_FROM(1, size.queries, size.queries), size.keys);
    sp_tensor *keep = sp_lt(sp_rand(mask), sp_number(draw_below(2) ? 0.7 : 0.03));  // the latter leaves rows empty
    if (_i % 4 == 1) problem.inputs[MASK] = keep;
    if (_i % 4 == 2) problem.inputs[MASK] = sp_where(keep, draw_normal(mask), sp_number(-INFINITY));
    check_against_reference(&problem);
}
END_TEST

static void run_sparse(sp_tensor *const *inputs, const void *given, sp_tensor **outputs) {
    sp_dsa_options options = *(const sp_dsa_options *)given;
    options.scores = inputs[SCORES];
    options.sq = inputs[SQ];
    options.sk = inputs[SK];
    options.indices = inputs[INDICES];
    sp_dsa_result result = sp_dsa_attention_with(inputs[Q], inputs[K], inputs[V], options);
    outputs[0] = result.out;
    outputs[1] = result.selector_loss;
    outputs[2] = result.indices;
}

static sp_tensor *sprinkled(sp_tensor *x, double share, double value) {
    return sp_where(sp_lt(sp_rand(sp_shape_of(x)), sp_number(share)), sp_number(value), x);
}

START_TEST(sparse_attention_matches_the_reference) {
    sp_seed(2000 + (uint64_t)_i);
    sp_dsa_options options = sp_dsa_options_defaults(1);
    problem problem = {run_sparse, &options, {NULL}, ""};
    sizes size = draw_heads(&problem, 140, _i % 3 ? 130 : 700);
    options.topk = draw_below(6) ? draw_length(size.keys) : size.keys + draw_below(2);
    options.causal = draw_below(2);
    options.return_indices = true;
    sp_use_deterministic(draw_below(4) == 0);

    if (_i % 5 == 0) {
        sp_tensor *scores = draw_coarse(SP_SHAPE(size.batch, size.queries, size.keys));
        problem.inputs[SCORES] =
            sprinkled(sprinkled(sprinkled(scores, 0.05, INFINITY), 0.1, NAN), draw_below(2) ? 0.1 : 0.9, -INFINITY);
    } else {
        int64_t width = DRAW_FROM(1, 4, 8, 16, 32, 32, 33, 64);
        problem.inputs[SQ] = sp_mul_scalar(draw_coarse(SP_SHAPE(size.batch, size.queries, width)), 0.5);
        problem.inputs[SK] = draw_coarse(SP_SHAPE(size.batch, size.keys, width));
        options.return_loss = draw_below(3);
    }
    // With repeats, and pads anywhere.
    if (_i % 5 == 1)
        problem.inputs[INDICES] = sp_randint(SP_SHAPE(size.batch, size.queries, draw_length(70)), -1, size.keys);
    check_against_reference(&problem);
}
END_TEST

START_TEST(selection_is_exact) {
    sp_seed(3000 + (uint64_t)_i);
    int64_t batch = DRAW_FROM(1, 2), queries = draw_length(70), keys = 2 + draw_below(_i % 2 ? 300 : 5000);
    int64_t width = DRAW_FROM(1, 8, 16, 32, 32, 40, 128);
    sp_dsa_options options = sp_dsa_options_defaults(draw_below(4) ? draw_length(keys - 1) : 1 + draw_below(keys - 1));
    options.causal = draw_below(2);
    sp_tensor *sq = draw_coarse(SP_SHAPE(batch, queries, width)), *sk = draw_coarse(SP_SHAPE(batch, keys, width));
    sp_tensor *position = sp_unsqueeze(sp_floor_div(sp_arange(0, keys, 1), sp_integer(1 + keys / 200)), 1);
    if (_i % 6 == 2) sk = sp_mul_scalar(sk, 0);                    // all tie, at -0 and +0
    if (_i % 6 == 3) sk = sp_add(sp_mul_scalar(sk, 0), position);  // rising for some queries, falling for others
    if (_i % 6 == 4) sk = sprinkled(sprinkled(sk, 0.1 / (double)width, NAN), 0.1 / (double)width, INFINITY);

    sp_device device = sp_current_device();
    sp_use_executor(SP_REFERENCE);
    options.sq = sp_to_device(sq, SP_CPU);
    options.sk = sp_to_device(sk, SP_CPU);
    sp_tensor *want = sp_dsa_select(options);
    sp_use_executor(SP_FUSED);
    for (sp_dtype dtype = SP_F32; dtype <= SP_BF16; dtype++) {
        if (!fuses(dtype)) continue;
        options.sq = sp_cast(sp_to_device(sq, device), dtype);
        options.sk = sp_cast(sp_to_device(sk, device), dtype);
        assert_close(sp_dsa_select(options), want, 0);
    }
}
END_TEST

void add_tests(void) {
    add_device_test(dense_attention_matches_the_reference, 80);
    add_device_test(sparse_attention_matches_the_reference, 100);
    add_device_test(selection_is_exact, 36);
}
