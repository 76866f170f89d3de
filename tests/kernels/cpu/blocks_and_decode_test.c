// The edges of the CPU's kernels for blocks and for decoding: tiles that split a block or a query's heads, ranges with
// gaps, and parts that have no key.
#include <math.h>
#include <omp.h>
#include <stdio.h>
#include <string.h>

#include "tests/support/property.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

typedef struct {
    int64_t batch, heads, kv_heads, queries, keys, key_width, value_width;
    int threads;
    int64_t key_block, listed;  // 0 for dense attention
} sizes;

static const sizes shapes[] = {
    {1, 1, 1, 100, 100, 5, 3, 1, 32, 2},    {2, 6, 2, 70, 150, 33, 17, 3, 33, 3},  // rounds, and a short last block
    {1, 7, 1, 40, 700, 16, 70, 4, 300, 2},  // several tiles a block, and more threads than blocks
    {1, 13, 1, 9, 200, 24, 8, 5, 64, 2},    // tiles that end among a query's heads
    {3, 2, 2, 90, 260, 64, 64, 2, 128, 2},

    {1, 1, 1, 1, 1, 1, 1, 1, 0, 0},         {1, 1, 1, 1, 1300, 64, 70, 3, 0, 0},  // one head on several threads
    {2, 8, 2, 1, 777, 33, 17, 7, 0, 0},     {1, 13, 1, 4, 600, 40, 24, 2, 0, 0},
    {1, 2, 1, 2, 8201, 130, 128, 2, 0, 0},   // too long to stay cached, for few heads
    {1, 13, 1, 2, 8201, 130, 128, 2, 0, 0},  // and for many
    {2, 9, 3, 3, 2, 16, 16, 4, 0, 0},        // under causal, a query before all keys
};

enum { Q, K, V, SELECTOR, KEY_START, KEY_END };
enum { PLAIN, CAUSAL, RANGES, VARIANTS };

typedef struct {
    const sizes *shape;
    int variant;
} setting;

// SELECTOR is the mask of dense attention; of blocks, the scores under causal and otherwise the indices.
static void attend(sp_tensor *const *inputs, const void *context, sp_tensor **outputs) {
    const setting *s = context;
    if (!s->shape->key_block) {
        sp_attention_options options = sp_attention_options_defaults();
        options.causal = s->variant == CAUSAL, options.mask = inputs[SELECTOR], options.lse = &outputs[1];
        options.key_start = inputs[KEY_START], options.key_end = inputs[KEY_END];
        outputs[0] = sp_attention_with(inputs[Q], inputs[K], inputs[V], options);
        return;
    }
    sp_dsa_options options = sp_dsa_options_defaults(s->shape->listed);
    options.causal = s->variant == CAUSAL, options.key_block = s->shape->key_block;
    *(options.causal ? &options.scores : &options.indices) = inputs[SELECTOR];
    options.key_start = inputs[KEY_START], options.key_end = inputs[KEY_END];
    options.return_lse = options.return_weights = true;
    const sp_executor_choice choice = sp_dsa_executor(inputs[Q], inputs[K], inputs[V], options);
    ck_assert(choice.executor == SP_REFERENCE || strstr(choice.reason, "each block"));
    const sp_dsa_result result = sp_dsa_attention_with(inputs[Q], inputs[K], inputs[V], options);
    outputs[0] = result.out, outputs[1] = result.lse, outputs[2] = result.weights;
}

// No range holds this key.
static int64_t gap_of(const sizes *s) { return s->keys * 2 / 5; }

static problem problem_of(const setting *setting) {
    const sizes *s = setting->shape;
    problem p = {attend,
                 setting,
                 {draw_normal(SP_SHAPE(s->batch, s->heads, s->queries, s->key_width)),
                  draw_normal(SP_SHAPE(s->batch, s->kv_heads, s->keys, s->key_width)),
                  draw_normal(SP_SHAPE(s->batch, s->kv_heads, s->keys, s->value_width))},
                 ""};
    snprintf(p.description, sizeof p.description, "N %d/%d, variant %d", (int)s->queries, (int)s->keys,
             setting->variant);
    if (s->key_block) {  // indices have pads anywhere, and repeats
        const int64_t blocks = (s->keys + s->key_block - 1) / s->key_block;
        p.inputs[SELECTOR] = setting->variant == CAUSAL
                                 ? draw_coarse(SP_SHAPE(s->batch, s->queries, blocks))
                                 : sp_randint(SP_SHAPE(s->batch, s->queries, s->listed), -1, blocks);
    } else if (setting->variant == PLAIN) {  // which hides whole parts of the keys
        sp_tensor *mask = draw_normal(SP_SHAPE(s->heads, s->queries, s->keys));
        p.inputs[SELECTOR] =
            sp_where(sp_lt(sp_arange(0, s->keys, 1), sp_integer(s->keys / 2)), sp_number(-INFINITY), mask);
    }
    if (setting->variant != RANGES) return p;
    const sp_shape rows = SP_SHAPE(s->batch, s->queries);
    sp_tensor *before = sp_lt(sp_rand(rows), sp_number(0.4)), *gap = sp_integer(gap_of(s));
    sp_tensor *a = sp_randint(rows, 0, s->keys / 2 + 1), *b = sp_randint(rows, s->keys / 3, s->keys + 1);
    p.inputs[KEY_START] = sp_where(before, a, sp_maximum(a, sp_integer(gap_of(s) + 1)));
    p.inputs[KEY_END] = sp_where(before, sp_minimum(b, gap), b);
    return p;
}

START_TEST(fused_matches_the_reference) {
    sp_seed(_i);
    const setting setting = {&shapes[_i / VARIANTS], _i % VARIANTS};
    const problem p = problem_of(&setting);
    const int usual = omp_get_max_threads();
    omp_set_num_threads(setting.shape->threads);
    check_against_reference(&p);
    omp_set_num_threads(usual);
}
END_TEST

// The output and the gradients in f32, end to end.
static sp_tensor *all_results(const problem *p) {
    sp_tensor *inputs[MOST_INPUTS], *outputs[MOST_OUTPUTS], *results[SELECTOR + 1];
    for (int i = 0; i < MOST_INPUTS; i++) inputs[i] = i <= V ? leaf_copy(sp_cast(p->inputs[i], SP_F32)) : p->inputs[i];
    p->run(inputs, p->options, outputs);
    sp_backward(sp_sum(sp_sin(outputs[0]), SP_ALL_AXES));
    for (int i = 0; i < COUNT(results); i++)
        results[i] = sp_reshape(i <= V ? sp_grad(inputs[i]) : sp_detach(outputs[0]), SP_SHAPE(-1));
    return sp_concat((sp_tensors){COUNT(results), results}, 0);
}

START_TEST(bits_repeat_with_fewer_threads_and_nan_in_a_gap) {
    sp_seed(_i);
    const setting setting = {&shapes[_i], RANGES};
    const problem p = problem_of(&setting);
    const int usual = omp_get_max_threads(), levels = omp_get_max_active_levels();
    omp_set_num_threads(setting.shape->threads);
    sp_tensor *first = all_results(&p);
    omp_set_max_active_levels(0);  // every team has one thread
    assert_close(all_results(&p), first, 0);
    omp_set_max_active_levels(levels);
    for (int i = K; i <= V; i++) sp_copy_into(sp_select(p.inputs[i], 2, gap_of(setting.shape)), sp_number(NAN));
    assert_close(all_results(&p), first, 0);
    omp_set_num_threads(usual);
}
END_TEST

void add_tests(void) {
    add_cpu_test(fused_matches_the_reference, VARIANTS * COUNT(shapes));
    add_cpu_test(bits_repeat_with_fewer_threads_and_nan_in_a_gap, COUNT(shapes));
}
