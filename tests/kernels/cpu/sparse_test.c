// The edges of the CPU's selection, sparse attention and selector loss: their chunks, their vectors' tails, and each
// way of sharing the keys' gradients among threads.
#include <float.h>
#include <math.h>
#include <omp.h>
#include <stdio.h>

#include "tests/support/property.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

static const sp_dtype dtypes[] = {SP_F32, SP_F64};

// ---- Selection ----

// By a stable sort, which shares nothing with the kernel. `scores` is [1, Nq, Nk].
static sp_tensor *sorted_selection(sp_tensor *scores, int64_t topk, bool causal) {
    const int64_t queries = sp_size(scores, 1), keys = sp_size(scores, 2);
    const double *values = values_of(scores), *order = values_of(sp_argsort(scores, -1, true));
    sp_tensor *index = sp_full(SP_SHAPE(1, queries, topk), -1, SP_I32);
    for (int64_t i = 0; i < queries; i++) {
        bool *taken = sp_mutable_data(sp_full(SP_SHAPE(keys), 0, SP_BOOL));
        for (int64_t rank = 0, count = 0; rank < keys && count < topk; rank++) {
            const int64_t key = (int64_t)order[i * keys + rank];
            taken[key] = values[i * keys + key] > -INFINITY && (!causal || key <= i + keys - queries);
            count += taken[key];
        }
        int32_t *row = (int32_t *)sp_mutable_data(index) + i * topk;
        for (int32_t key = 0; key < keys; key++) {
            if (taken[key]) *row++ = key;
        }
    }
    return index;
}

enum { RANDOM, FEW_VALUES, ZEROS, RISING, FALLING, ONE_GROUP_WINS, MOSTLY_HIDDEN, EXTREMES, ALL_MAGNITUDES, PATTERNS };

static double pattern_score(int pattern, int64_t key, double random) {
    static const double extremes[] = {NAN, INFINITY, -INFINITY, FLT_MAX, -FLT_MAX, FLT_TRUE_MIN, -FLT_TRUE_MIN, 0};
    switch (pattern) {
        case FEW_VALUES: return floor(random * 5);
        case ZEROS: return random < 0.5 ? 0.0 : -0.0;
        case RISING: return (double)key;
        case FALLING: return (double)-key;
        case ONE_GROUP_WINS: return random + (key % 128 < 3);
        case MOSTLY_HIDDEN: return random < 0.98 ? -INFINITY : random;
        case EXTREMES: return extremes[(int)(random * random * COUNT(extremes))];
        case ALL_MAGNITUDES: return (key % 2 ? 1 : -1) * exp2(270 * random - 145);
        default: return random;
    }
}

static const struct {
    int64_t queries, keys, topk;
} selections[] = {{7, 2, 1},     {81, 81, 32},  {70, 65, 64},   {7, 255, 64},    {7, 256, 64}, {13, 2049, 1},
                  {7, 2048, 64}, {7, 6200, 33}, {3, 5000, 600}, {2, 2500, 2499}, {800, 130, 5}};

START_TEST(selection_from_scores_is_exact) {
    for (int i = 0; i < COUNT(selections); i++) {
        sp_scope scope = sp_scope_open();
        const int64_t keys = selections[i].keys;
        sp_tensor *scores = sp_cast(sp_rand(SP_SHAPE(1, selections[i].queries, keys)), SP_F64);
        double *values = sp_mutable_data(scores);
        for (int64_t j = 0; j < sp_numel(scores); j++) values[j] = pattern_score(_i % PATTERNS, j % keys, values[j]);

        sp_dsa_options options = sp_dsa_options_defaults(selections[i].topk);
        options.scores = sp_cast(scores, dtypes[_i / PATTERNS]);
        for (int causal = 0; causal < 2; causal++) {
            options.causal = causal;
            assert_close(sp_dsa_select(options), sorted_selection(options.scores, options.topk, causal), 0);
        }
        sp_scope_close(scope);
    }
}
END_TEST

// Small integers make the products exact, and full of ties.
START_TEST(selection_from_factors_is_exact) {
    const int64_t width = 1 + 5 * (int64_t)_i;
    sp_dsa_options options = sp_dsa_options_defaults(selections[_i].topk);
    sp_tensor *sq = sp_randint(SP_SHAPE(1, selections[_i].queries, width), -3, 4);
    sp_tensor *sk = sp_randint(SP_SHAPE(1, selections[_i].keys, width), -3, 4);
    sp_tensor *scores = sp_sum(sp_mul(sp_unsqueeze(sq, 2), sp_unsqueeze(sk, 1)), -1);
    for (int variant = 0; variant < 4; variant++) {
        options.sq = sp_cast(sq, dtypes[variant / 2]), options.sk = sp_cast(sk, dtypes[variant / 2]);
        options.causal = variant % 2;
        assert_close(sp_dsa_select(options), sorted_selection(scores, options.topk, options.causal), 0);
    }
}
END_TEST

// Threads share the keys of a few queries, with one selector head or several, and with ranges and forced keys.
START_TEST(selection_for_few_queries_is_exact) {
    sp_seed(_i);
    const int64_t batch = 1 + _i / 4, queries = _i / 2 % 2 ? 7 : 1, keys = DRAW_FROM(2049, 2560, 4001);
    sp_dsa_options options = sp_dsa_options_defaults(70);
    options.sq = sp_cast(draw_coarse(_i % 2 ? SP_SHAPE(batch, queries, 5, 9) : SP_SHAPE(batch, queries, 9)), SP_F32);
    options.sk = sp_cast(draw_coarse(SP_SHAPE(batch, keys, 9)), SP_F32);
    if (_i % 2) options.sw = sp_cast(draw_coarse(SP_SHAPE(batch, queries, 5)), SP_F32);
    const int usual = omp_get_max_threads();
    omp_set_num_threads(5);
    for (int ranges = 0; ranges < 2; ranges++) {
        options.causal = !ranges;
        if (ranges) {
            options.key_start = sp_randint(SP_SHAPE(batch, queries), 0, keys / 2);
            options.key_end = sp_randint(SP_SHAPE(batch, queries), keys / 3, keys + 1);
            options.recent = 3, options.sinks = 2;
        }
        sp_use_executor(SP_REFERENCE);
        sp_tensor *want = sp_dsa_select(options);
        sp_use_executor(SP_FUSED);
        assert_close(sp_dsa_select(options), want, 0);
    }
    omp_set_num_threads(usual);
}
END_TEST

// ---- Attention and the loss ----

typedef struct {
    int64_t batch, heads, kv_heads, queries, keys, listed, key_width, value_width, score_width;
    int threads;
} sizes;

static const sizes shapes[] = {
    {1, 1, 1, 1, 2, 1, 1, 1, 1, 1},          {2, 4, 1, 81, 81, 32, 48, 32, 32, 2},  // a batch entry a thread
    {3, 6, 2, 50, 70, 17, 33, 17, 7, 4},      // parts that begin inside a head, and run on into the next
    {1, 7, 1, 300, 60, 15, 65, 9, 17, 5},     // several copies of one head's gradients
    {1, 13, 1, 40, 300, 33, 160, 128, 8, 3},  // prefetching
    {2, 3, 3, 30, 120, 100, 7, 15, 3, 2},     // too many weights to save
    {1, 2, 1, 450, 2000, 9, 90, 50, 4, 12},   // too many threads for a copy each
    {1, 12, 1, 2, 200, 150, 96, 64, 16, 7},   // more threads than queries
    {3, 16, 2, 37, 50, 13, 80, 16, 48, 5},    // narrow heads, and parts that begin inside one
    {1, 4, 1, 9, 200, 190, 128, 112, 16, 1},  // the same at their widest
    {3, 4, 4, 81, 81, 32, 32, 32, 32, 2},     // the same, with lists that are inverted once for all heads
    {2, 6, 2, 230, 90, 19, 16, 80, 16, 3},    // the same, with more queries than are taken together
};

enum { Q, K, V, SQ, SK, INDICES };
// Selected under a causal mask; given, with pads anywhere and repeats; the same, shared by runs of queries.
enum { SELECTED, GIVEN, SHARED, LISTS };

static void attend(sp_tensor *const *inputs, const void *shape, sp_tensor **outputs) {
    sp_dsa_options options = sp_dsa_options_defaults(((const sizes *)shape)->listed);
    options.sq = inputs[SQ], options.sk = inputs[SK], options.indices = inputs[INDICES];
    options.causal = !options.indices, options.return_loss = true;
    const sp_dsa_result result = sp_dsa_attention_with(inputs[Q], inputs[K], inputs[V], options);
    outputs[0] = result.out, outputs[1] = result.selector_loss;
}

static problem problem_of(const sizes *s, int lists) {
    problem p = {attend,
                 s,
                 {sp_transpose(draw_normal(SP_SHAPE(s->batch, s->queries, s->heads, s->key_width)), 1, 2),
                  draw_normal(SP_SHAPE(s->batch, s->kv_heads, s->keys, s->key_width)),
                  draw_normal(SP_SHAPE(s->batch, s->kv_heads, s->keys, s->value_width)),
                  draw_coarse(SP_SHAPE(s->batch, s->queries, s->score_width)),
                  draw_coarse(SP_SHAPE(s->batch, s->keys, s->score_width))},
                 ""};
    snprintf(p.description, sizeof p.description, "%d queries on %d threads", (int)s->queries, s->threads);
    if (lists == SELECTED) return p;
    sp_tensor *keys = sp_randint(SP_SHAPE(s->batch, s->queries, s->listed), 1, s->keys);  // never key 0
    sp_tensor *share = sp_add_scalar(sp_mul_scalar(sp_rand(SP_SHAPE(s->batch, s->queries, 1)), 1.4), -0.1);
    keys = sp_where(sp_lt(sp_rand(sp_shape_of(keys)), share), keys, sp_integer(-1));
    sp_tensor *rows = sp_floor_div(sp_arange(0, s->queries, 1), sp_integer(lists == SHARED ? 17 : 1));
    p.inputs[INDICES] = sp_index_select(keys, 1, rows);
    return p;
}

START_TEST(fused_matches_the_reference) {
    const problem p = problem_of(&shapes[_i / LISTS], _i % LISTS);
    const int usual = omp_get_max_threads();
    omp_set_num_threads(shapes[_i / LISTS].threads);
    check_against_reference(&p);
    omp_set_num_threads(usual);
}
END_TEST

static void attend_latent(sp_tensor *const *inputs, const void *shape, sp_tensor **outputs) {
    sp_tensor *v = sp_slice(inputs[K], -1, 0, (sp_size(inputs[K], -1) + 1) * 2 / 3);
    attend((sp_tensor *[]){inputs[Q], inputs[K], v, inputs[SQ], inputs[SK], inputs[INDICES]}, shape, outputs);
}

START_TEST(values_inside_keys_match_the_reference) {
    problem p = problem_of(&shapes[_i], GIVEN);
    p.run = attend_latent;
    const int usual = omp_get_max_threads();
    omp_set_num_threads(shapes[_i].threads);
    check_against_reference(&p);
    omp_set_num_threads(usual);
}
END_TEST

// The outputs and the gradients in f32, end to end.
static sp_tensor *all_results(const problem *p) {
    const int usual = omp_get_max_threads();
    omp_set_num_threads(((const sizes *)p->options)->threads);
    sp_tensor *inputs[INDICES + 1] = {[INDICES] = p->inputs[INDICES]}, *results[2 + INDICES];
    for (int i = 0; i < INDICES; i++) inputs[i] = sp_set_requires_grad(sp_cast(p->inputs[i], SP_F32), true);
    p->run(inputs, p->options, results);
    sp_backward(sp_add(sp_sum(sp_sin(results[0]), SP_ALL_AXES), results[1]));
    omp_set_num_threads(usual);
    for (int i = 0; i < INDICES; i++) results[2 + i] = sp_grad(inputs[i]);
    for (int i = 0; i < COUNT(results); i++) results[i] = sp_reshape(sp_detach(results[i]), SP_SHAPE(-1));
    return sp_concat((sp_tensors){COUNT(results), results}, 0);
}

START_TEST(bits_repeat_whatever_threads_are_given) {
    const problem p = problem_of(&shapes[_i], SELECTED);
    sp_tensor *first = all_results(&p);
    const int levels = omp_get_max_active_levels();
    for (int turn = 0; turn < 4; turn++) {
        omp_set_max_active_levels(turn == 0 ? 0 : levels);  // at first, every team has one thread
        assert_close(all_results(&p), first, 0);
    }
}
END_TEST

START_TEST(keys_that_are_not_listed_are_not_read) {
    const problem p = problem_of(&shapes[_i], GIVEN);
    sp_tensor *clean = all_results(&p);
    const int of_keys[] = {K, V, SK};
    for (int i = 0; i < COUNT(of_keys); i++) sp_copy_into(sp_select(p.inputs[of_keys[i]], -2, 0), sp_number(NAN));
    assert_close(all_results(&p), clean, 0);
}
END_TEST

// Threads share the heads of one query, whose keys are f32, or bf16 and widened as they are read.
START_TEST(decoding_matches_the_reference) {
    const int64_t kv_heads = 1 + _i % 2;
    const sp_dtype dtype = _i / 2 ? SP_BF16 : SP_F32;
    sp_tensor *q = draw_normal(SP_SHAPE(1, 20 * kv_heads, 1, 72)), *k = draw_normal(SP_SHAPE(1, kv_heads, 300, 72));
    sp_tensor *v = draw_normal(SP_SHAPE(1, kv_heads, 300, 40)), *indices = sp_randint(SP_SHAPE(1, 1, 150), -1, 300);
    sp_use_executor(SP_REFERENCE);
    sp_tensor *want = sp_indexed_attention(q, k, v, indices);
    sp_use_executor(SP_FUSED);
    const int usual = omp_get_max_threads();
    omp_set_num_threads(7);
    assert_close(sp_indexed_attention(sp_cast(q, dtype), sp_cast(k, dtype), sp_cast(v, dtype), indices), want,
                 tolerance_of(dtype));
    omp_set_num_threads(usual);
}
END_TEST

static size_t peak_bytes_on(int threads) {
    const sizes shape = {1, 4, 1, 8192, 8192, 8, 64, 64, 32, threads};
    sp_scope scope = sp_scope_open();
    const problem p = problem_of(&shape, GIVEN);
    const size_t before = sp_live_bytes(SP_CPU);
    sp_reset_peak_bytes(SP_CPU);
    all_results(&p);
    sp_scope_close(scope);
    return sp_peak_bytes(SP_CPU) - before;
}

START_TEST(many_threads_take_little_more_memory) { ck_assert_uint_lt(peak_bytes_on(64), peak_bytes_on(1) * 3 / 2); }
END_TEST

void add_tests(void) {
    add_cpu_test(selection_from_scores_is_exact, 2 * PATTERNS);
    add_cpu_test(selection_from_factors_is_exact, COUNT(selections));
    add_cpu_test(selection_for_few_queries_is_exact, 8);
    add_cpu_test(decoding_matches_the_reference, 4);
    add_cpu_test(fused_matches_the_reference, LISTS * COUNT(shapes));
    add_cpu_test(values_inside_keys_match_the_reference, COUNT(shapes));
    add_cpu_test(bits_repeat_whatever_threads_are_given, COUNT(shapes));
    add_cpu_test(keys_that_are_not_listed_are_not_read, COUNT(shapes));
    add_cpu_test(many_threads_take_little_more_memory, 1);
}
