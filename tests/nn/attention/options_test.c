// Key ranges, the log-sum-exp, latent values, selector heads, forced keys, blocks and the returned weights, in drawn
// combinations. Plain f64 loops check the reference executor's values, and it checks the fused values and gradients.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/support/property.h"

enum { Q, K, V, MASK, SCORES, SQ, SK, SW, INDICES, KEY_START, KEY_END };
enum { OUT, LSE, LOSS, SELECTED, WEIGHTS };

// ---- A drawn call ----

typedef struct {
    int64_t batch, heads, kv_heads, queries, keys, key_width, value_width;
    bool dense;
    int cpu_tile;
    sp_dsa_options options;  // without its tensors. Dense attention takes causal, scale and return_lse from it.
} call;

static void run_call(sp_tensor *const *inputs, const void *given, sp_tensor **outputs) {
    const call *c = given;
    sp_tensor *v = inputs[V] ? inputs[V] : sp_slice(inputs[K], -1, 0, c->value_width);
    if (c->dense) {
        sp_attention_options options = sp_attention_options_defaults();
        options.causal = c->options.causal, options.scale = c->options.scale, options.cpu_tile = c->cpu_tile;
        options.mask = inputs[MASK], options.key_start = inputs[KEY_START], options.key_end = inputs[KEY_END];
        options.lse = c->options.return_lse ? &outputs[LSE] : NULL;
        outputs[OUT] = sp_attention_with(inputs[Q], inputs[K], v, options);
        return;
    }
    sp_dsa_options options = c->options;
    options.scores = inputs[SCORES], options.indices = inputs[INDICES];
    options.sq = inputs[SQ], options.sk = inputs[SK], options.sw = inputs[SW];
    options.key_start = inputs[KEY_START], options.key_end = inputs[KEY_END];
    sp_dsa_result result = sp_dsa_attention_with(inputs[Q], inputs[K], v, options);
    outputs[OUT] = sp_transpose(sp_reshape(result.out, SP_SHAPE(c->batch, c->queries, c->heads, -1)), 1, 2);
    outputs[LSE] = result.lse, outputs[LOSS] = result.selector_loss;
    outputs[SELECTED] = result.indices, outputs[WEIGHTS] = result.weights;
}

static sp_tensor *sprinkled(sp_tensor *x, double share, double value) {
    return sp_where(sp_lt(sp_rand(sp_shape_of(x)), sp_number(share)), sp_number(value), x);
}

enum { NO_RANGES, PADDED, DOCUMENTS, WINDOW, ISLANDS, ANY_VALUES, RANGE_KINDS };

static void draw_ranges(problem *p, const call *c, int kind) {
    sp_shape rows = SP_SHAPE(c->batch, c->queries);
    sp_tensor *own_key = sp_arange(c->keys - c->queries, c->keys, 1), *start = NULL, *end = NULL;
    sp_tensor *length = sp_integer(draw_length(c->keys));
    if (kind == PADDED) {
        int64_t sides = 1 + draw_below(3);
        if (sides & 1) start = sp_randint(SP_SHAPE(c->batch, 1), 0, c->keys / 2 + 1);
        if (sides & 2) end = sp_randint(SP_SHAPE(c->batch, 1), c->keys / 3, c->keys + 1);
    } else if (kind == DOCUMENTS) {
        start = sp_mul(sp_floor_div(own_key, length), length), end = sp_add(start, length);
    } else if (kind == WINDOW) {
        start = sp_cast(sp_sub(own_key, length), SP_I32);
    } else if (kind == ISLANDS) {  // neighbouring queries see keys far apart, and nobody those between
        start = sp_mul(sp_randint(rows, 0, 3), sp_integer(c->keys / 3 + 1));
        end = sp_add(start, sp_randint(rows, 0, c->keys / 4 + 2));
    } else if (kind == ANY_VALUES) {
        sp_tensor *extreme = sp_eq(sp_randint(rows, 0, 5), sp_integer(0));
        start = sp_where(extreme, sp_integer(INT64_MIN), sp_randint(rows, -9, c->keys + 9));
        end = sp_where(sp_eq(sp_randint(rows, 0, 5), sp_integer(0)), sp_integer(INT64_MAX),
                       sp_randint(rows, -9, c->keys + 9));
    }
    p->inputs[KEY_START] = start, p->inputs[KEY_END] = end;
}

static void draw_heads(problem *p, call *c, int64_t most_queries, int64_t most_keys, int ranges) {
    *c = (call){DRAW_FROM(1, 2), .kv_heads = DRAW_FROM(1, 1, 2), .options = sp_dsa_options_defaults(1)};
    c->heads = c->kv_heads * DRAW_FROM(1, 2, 3, 4, 17);
    c->queries = draw_below(6) ? draw_length(most_queries) : DRAW_FROM(1, 1, 3);
    c->keys = draw_below(3) ? draw_length(most_keys) : c->queries;
    c->key_width = DRAW_FROM(1, 7, 16, 24, 64, 72, 264);
    c->value_width = DRAW_FROM(c->key_width, c->key_width, 1 + draw_below(c->key_width));
    while (c->batch * c->heads * c->queries * c->keys * (c->key_width + 32) > 6000000 && c->queries > 1)
        c->queries /= 2;
    c->options.causal = draw_below(2);
    c->options.return_lse = draw_below(2);
    if (draw_below(4) == 0) c->options.scale = DRAW_FROM(-1, 0, 2) / 16.0;
    *p = (problem){run_call, c, {NULL}, ""};
    p->inputs[Q] = draw_normal(SP_SHAPE(c->batch, c->heads, c->queries, c->key_width));
    p->inputs[K] = draw_normal(SP_SHAPE(c->batch, c->kv_heads, c->keys, c->key_width));
    if (draw_below(4)) p->inputs[V] = draw_normal(SP_SHAPE(c->batch, c->kv_heads, c->keys, c->value_width));
    draw_ranges(p, c, ranges);
    sp_use_deterministic(draw_below(4) == 0);
    (void)snprintf(p->description, sizeof p->description, "B %d, H %d/%d, N %d/%d, D %d/%d, ranges %d", (int)c->batch,
                   (int)c->heads, (int)c->kv_heads, (int)c->queries, (int)c->keys, (int)c->key_width,
                   (int)c->value_width, ranges);
}

static void draw_dense(problem *p, call *c, int64_t most_queries, int ranges) {
    draw_heads(p, c, most_queries, 300, ranges);
    c->dense = true;
    c->cpu_tile = (int)DRAW_FROM(1, 33, 256, 256);
    sp_shape shape = SP_SHAPE(1, DRAW_FROM(1, c->heads), DRAW_FROM(1, c->queries),
                              c->options.return_lse ? DRAW_FROM(1, c->keys, c->keys) : c->keys);
    sp_tensor *keep = sp_lt(sp_rand(shape), sp_number(0.7));
    int64_t mask = draw_below(4);
    if (mask < 2) p->inputs[MASK] = mask ? keep : sp_where(keep, draw_normal(shape), sp_number(-INFINITY));
}

static void draw_sparse(problem *p, call *c, int64_t most_queries, int ranges) {
    draw_heads(p, c, most_queries, draw_below(3) ? 140 : 600, ranges);
    sp_dsa_options *o = &c->options;
    if (draw_below(3) == 0) o->key_block = DRAW_FROM(2, 5, 16, 64, 1000);
    int64_t blocks = (c->keys + o->key_block - 1) / o->key_block, kind = draw_below(6);
    o->topk = draw_below(5) ? draw_length(blocks / 2 + 1) : blocks + draw_below(2);
    o->return_indices = true;
    o->return_weights = draw_below(2);
    if (kind == 0) {
        p->inputs[INDICES] = sp_randint(SP_SHAPE(c->batch, c->queries, draw_length(12)), -1, blocks);
    } else if (draw_below(2)) {
        o->sinks = draw_below(o->topk);
        o->recent = draw_below(3) ? draw_below(o->topk - o->sinks + 1) : o->topk - o->sinks;
    }
    if (kind == 1 || kind == 2) {
        sp_tensor *scores = sprinkled(draw_coarse(SP_SHAPE(c->batch, c->queries, blocks)), 0.3, INFINITY);
        p->inputs[SCORES] = sprinkled(sprinkled(scores, 0.1, NAN), draw_below(3) ? 0.1 : 0.9, -INFINITY);
        return;
    }
    int64_t width = DRAW_FROM(1, 8, 32, 33, 130), heads = DRAW_FROM(0, 0, 0, 1, 4, 5, 35);
    sp_shape sq = heads ? SP_SHAPE(c->batch, c->queries, heads, width) : SP_SHAPE(c->batch, c->queries, width);
    p->inputs[SQ] = sp_mul_scalar(draw_coarse(sq), 0.25);
    p->inputs[SK] = draw_coarse(SP_SHAPE(c->batch, blocks, width));
    if (heads) p->inputs[SW] = draw_coarse(SP_SHAPE(c->batch, c->queries, heads));
    o->return_loss = draw_below(3);
}

// ---- The same in loops ----

typedef struct {
    const call *c;
    const double *in[MOST_INPUTS];  // bounds and the mask are expanded
    int64_t key_block, blocks, listed, selector_heads, selector_width;
} arrays;

static arrays arrays_of(const problem *p) {
    const call *c = p->options;
    arrays a = {c, .key_block = c->options.key_block};
    a.blocks = (c->keys + a.key_block - 1) / a.key_block;
    for (int i = 0; i < MOST_INPUTS; i++) {
        sp_tensor *x = i == V && !p->inputs[V] ? sp_slice(p->inputs[K], -1, 0, c->value_width) : p->inputs[i];
        if (x && i >= KEY_START) x = sp_expand(x, SP_SHAPE(c->batch, c->queries));
        if (x && i == MASK && sp_dtype_of(x) == SP_BOOL) x = sp_log(sp_cast(x, SP_F64));
        if (x && i == MASK) x = sp_expand(x, SP_SHAPE(c->batch, c->heads, c->queries, c->keys));
        if (x) a.in[i] = values_of(x);
    }
    a.listed =
        p->inputs[INDICES] ? sp_size(p->inputs[INDICES], 2) : (int64_t)fmin((double)c->options.topk, (double)a.blocks);
    if (p->inputs[SW]) a.selector_heads = sp_size(p->inputs[SW], 2);
    if (p->inputs[SK]) a.selector_width = sp_size(p->inputs[SK], 2);
    return a;
}

// `row` counts the queries of all batches.
static bool in_range(const arrays *a, int64_t row, int64_t key) {
    return key < a->c->keys && (!a->in[KEY_START] || (double)key >= a->in[KEY_START][row]) &&
           (!a->in[KEY_END] || (double)key < a->in[KEY_END][row]);
}

static bool sees(const arrays *a, int64_t row, int64_t key) {
    return in_range(a, row, key) && (!a->c->options.causal || key <= row % a->c->queries + a->c->keys - a->c->queries);
}

static bool sees_block(const arrays *a, int64_t row, int64_t block) {
    for (int64_t key = block * a->key_block; block >= 0 && key < (block + 1) * a->key_block; key++) {
        if (sees(a, row, key)) return true;
    }
    return false;
}

static double dot(const double *x, const double *y, int64_t width) {
    double sum = 0;
    for (int64_t i = 0; i < width; i++) sum += x[i] * y[i];
    return sum;
}

static double score_of(const arrays *a, int64_t row, int64_t block) {
    if (a->in[SCORES]) return a->in[SCORES][row * a->blocks + block];
    int64_t width = a->selector_width;
    const double *sk = a->in[SK] + (row / a->c->queries * a->blocks + block) * width;
    if (!a->in[SW]) return dot(a->in[SQ] + row * width, sk, width);
    double sum = 0;
    for (int64_t j = row * a->selector_heads; j < (row + 1) * a->selector_heads; j++)
        sum += a->in[SW][j] * fmax(dot(a->in[SQ] + j * width, sk, width), 0);
    return sum;
}

// Fills `listed` places with blocks and -1. A block is taken if fewer than topk beat it.
static void select_row(const arrays *a, int64_t row, double *index) {
    const sp_dsa_options *o = &a->c->options;
    for (int64_t i = 0; i < a->listed; i++) {
        double given = a->in[INDICES] ? a->in[INDICES][row * a->listed + i] : -1;
        index[i] = sees_block(a, row, (int64_t)given) ? given : -1;
    }
    if (a->in[INDICES]) return;
    int64_t seen[a->blocks], count = 0, taken = 0, recent = o->recent ? o->recent : o->causal && a->key_block > 1;
    double scores[a->blocks];
    for (int64_t block = 0; block < a->blocks; block++) {
        if (sees_block(a, row, block)) seen[count] = block, scores[count++] = score_of(a, row, block);
    }
    for (int64_t i = 0; i < count; i++) {
        int64_t better = 0;
        bool forced = i < o->sinks || i >= count - recent;
        for (int64_t j = 0; j < count; j++) {
            bool other_forced = j < o->sinks || j >= count - recent;
            if (scores[j] > -INFINITY && !forced)
                better += other_forced || scores[j] > scores[i] || (scores[j] == scores[i] && j < i);
        }
        if (o->topk >= a->blocks ? scores[i] != -INFINITY : scores[i] > -INFINITY && better < o->topk)
            index[taken++] = (double)seen[i];
    }
}

// One head of a query over the listed blocks. Adds its share to `weights`, and returns the log-sum-exp.
static double attend_row(const arrays *a, int64_t row, int64_t head, const double *index, double *out,
                         double *weights) {
    const call *c = a->c;
    int64_t batch = row / c->queries, own = (batch * c->heads + head) * c->queries + row % c->queries;
    int64_t first_key = (batch * c->kv_heads + head / (c->heads / c->kv_heads)) * c->keys;
    double scale = isnan(c->options.scale) ? 1 / sqrt((double)c->key_width) : c->options.scale;
    double total = 0, of_slot[a->listed];
    out += own * c->value_width;
    for (int64_t i = 0; i < a->listed; i++) {
        of_slot[i] = 0;
        for (int64_t key = (int64_t)index[i] * a->key_block;
             index[i] >= 0 && key < ((int64_t)index[i] + 1) * a->key_block; key++) {
            if (!sees(a, row, key)) continue;
            double logit =
                scale * dot(a->in[Q] + own * c->key_width, a->in[K] + (first_key + key) * c->key_width, c->key_width);
            double weight = exp(logit + (a->in[MASK] ? a->in[MASK][own * c->keys + key] : 0));
            for (int64_t d = 0; d < c->value_width; d++)
                out[d] += weight * a->in[V][(first_key + key) * c->value_width + d];
            of_slot[i] += weight, total += weight;
        }
    }
    for (int64_t d = 0; total > 0 && d < c->value_width; d++) out[d] /= total;
    for (int64_t i = 0; total > 0 && i < a->listed; i++) weights[i] += of_slot[i] / total / (double)c->heads;
    return log(total);
}

static double divergence(const arrays *a, int64_t row, const double *index, const double *weights) {
    double total = 0, sum = 0, scale = 1 / sqrt((double)a->selector_width);
    for (int64_t i = 0; i < a->listed; i++)
        total += index[i] < 0 ? 0 : exp(scale * score_of(a, row, (int64_t)index[i]));
    for (int64_t i = 0; i < a->listed; i++) {
        if (weights[i] > 0) sum += weights[i] * (log(weights[i] * total) - scale * score_of(a, row, (int64_t)index[i]));
    }
    return sum;
}

static void check_against_loops(const problem *p) {
    const call *c = p->options;
    arrays a = arrays_of(p);
    if (c->dense) a.listed = 1, a.key_block = c->keys;  // one block of all keys
    sp_scope scope = sp_scope_open();
    sp_use_device(SP_CPU);
    sp_use_dtype(SP_F64);
    sp_shape lists = SP_SHAPE(c->batch, c->queries, a.listed);
    sp_tensor *want[MOST_OUTPUTS] = {sp_zeros(SP_SHAPE(c->batch, c->heads, c->queries, c->value_width)),
                                     sp_zeros(SP_SHAPE(c->batch, c->heads, c->queries)), sp_zeros(SP_NO_AXES),
                                     sp_zeros(lists), sp_zeros(lists)};
    double *lse = sp_mutable_data(want[LSE]), *loss = sp_mutable_data(want[LOSS]), counted = 0;
    for (int64_t row = 0; row < c->batch * c->queries; row++) {
        double *index = (double *)sp_mutable_data(want[SELECTED]) + row * a.listed;
        double *weights = (double *)sp_mutable_data(want[WEIGHTS]) + row * a.listed;
        if (!c->dense) select_row(&a, row, index);
        for (int64_t h = 0; h < c->heads; h++) {
            lse[(row / c->queries * c->heads + h) * c->queries + row % c->queries] =
                attend_row(&a, row, h, index, sp_mutable_data(want[OUT]), weights);
        }
        if (c->options.return_loss) *loss += divergence(&a, row, index, weights);
        bool has_range = false;
        for (int64_t key = 0; key < c->keys; key++) has_range |= in_range(&a, row, key);
        counted += has_range;
    }
    *loss /= fmax(counted, 1);

    sp_tensor *inputs[MOST_INPUTS] = {NULL}, *got[MOST_OUTPUTS] = {NULL};
    for (int i = 0; i < MOST_INPUTS; i++) inputs[i] = p->inputs[i] ? sp_to_device(p->inputs[i], SP_CPU) : NULL;
    sp_use_executor(SP_REFERENCE);
    run_call(inputs, c, got);
    const sp_dsa_options *o = &c->options;
    const bool asked[] = {true, o->return_lse, o->return_loss, o->return_indices, o->return_weights};
    for (int i = 0; i < MOST_OUTPUTS; i++) {
        ck_assert_msg(!got[i] == !asked[i], "%s: output %d: %s", p->description, i, sp_error());
        double error = asked[i] ? relative_error(got[i], want[i]) : 0;
        ck_assert_msg(error <= 1e-11, "%s: output %d is off by %g", p->description, i, error);
    }
    sp_scope_close(scope);
}

START_TEST(drawn_options_match_plain_loops) {
    sp_seed(4000 + (uint64_t)_i);
    problem p;
    call c;
    (_i % 3 ? draw_sparse : draw_dense)(&p, &c, _i % 3 ? 100 : 200, _i / 3 % RANGE_KINDS);
    check_against_loops(&p);
    check_against_reference(&p);
}
END_TEST

// ---- NaN outside the ranges ----

// The outputs, and then the gradients of the sum of the squares of those that are finite.
static void run_both_passes(const problem *p, sp_dtype dtype, sp_tensor **results) {
    sp_tensor *inputs[MOST_INPUTS], *sum = sp_number(0);
    for (int i = 0; i < MOST_INPUTS; i++) {
        inputs[i] = p->inputs[i];
        if (inputs[i] && sp_dtype_of(inputs[i]) <= SP_BF16) inputs[i] = leaf_copy(sp_cast(inputs[i], dtype));
    }
    run_call(inputs, p->options, results);
    for (int i = OUT; i <= LOSS; i++) {
        if (!results[i]) continue;
        // Its gradient at the -inf of a row with no key is NaN.
        sp_tensor *square = sp_mul(results[i], results[i]);
        sum = sp_add(sum, sp_sum(sp_where(sp_lt(square, sp_number(INFINITY)), square, sp_number(0)), SP_ALL_AXES));
    }
    sp_backward(sum);
    for (int i = 0; i < MOST_INPUTS; i++)
        results[MOST_OUTPUTS + i] = sp_requires_grad(inputs[i]) ? sp_grad(inputs[i]) : NULL;
}

START_TEST(nan_outside_every_range_reaches_nothing) {
    sp_seed(5000 + (uint64_t)_i);
    problem clean;
    call c;
    (_i % 2 ? draw_sparse : draw_dense)(&clean, &c, 150, _i / 2 % 2 ? ISLANDS : PADDED);
    arrays a = arrays_of(&clean);
    double *poison = calloc((size_t)(c.batch * c.keys), sizeof *poison);
    for (int64_t i = 0; i < c.batch * c.keys; i++) {
        poison[i] = NAN;
        for (int64_t query = 0; query < c.queries; query++) {
            if (in_range(&a, i / c.keys * c.queries + query, i % c.keys)) poison[i] = 0;
        }
    }
    sp_tensor *by_key = sp_from_array(poison, SP_SHAPE(c.batch, c.keys, 1), SP_F64);
    free(poison);
    problem poisoned = clean;
    for (int i = K; i <= V && clean.inputs[i]; i++)
        poisoned.inputs[i] = sp_add(clean.inputs[i], sp_unsqueeze(by_key, 1));
    if (clean.inputs[SK] && a.key_block == 1) poisoned.inputs[SK] = sp_add(clean.inputs[SK], by_key);

    sp_use_executor(SP_FUSED);
    for (sp_dtype dtype = SP_F32; dtype <= SP_BF16; dtype++) {
        if (!fuses(dtype)) continue;
        sp_tensor *want[MOST_OUTPUTS + MOST_INPUTS] = {NULL}, *got[MOST_OUTPUTS + MOST_INPUTS] = {NULL};
        run_both_passes(&clean, dtype, want);
        run_both_passes(&poisoned, dtype, got);
        for (int i = 0; i < MOST_OUTPUTS + MOST_INPUTS; i++) {
            if (!want[i]) continue;
            assert_close(got[i], want[i], tolerance_of(dtype));
            ck_assert(sp_item(sp_all(sp_eq(got[i], got[i]), SP_ALL_AXES)) == 1);
        }
    }
}
END_TEST

// ---- Selection over several chunks and slabs of keys ----

START_TEST(long_selections_match_plain_loops) {
    sp_seed(6000 + (uint64_t)_i);
    call c = {DRAW_FROM(1, 2),         1, 1, draw_length(9),
              2100 + draw_below(2400), 1, 1, .options = sp_dsa_options_defaults(draw_length(300))};
    problem p = {run_call, &c, {NULL, draw_normal(SP_SHAPE(c.batch, 1, c.keys, 1))}, ""};
    sp_dsa_options *o = &c.options;
    o->causal = draw_below(2);
    o->key_block = _i % 4 ? 1 : 2;
    o->keys = c.keys;
    o->sinks = draw_below(o->topk), o->recent = draw_below(o->topk - o->sinks + 1);
    draw_ranges(&p, &c, _i % RANGE_KINDS);
    int64_t heads = DRAW_FROM(0, 3, 26), width = DRAW_FROM(8, 72);
    p.inputs[SQ] =
        draw_coarse(heads ? SP_SHAPE(c.batch, c.queries, heads, width) : SP_SHAPE(c.batch, c.queries, width));
    p.inputs[SK] = draw_coarse(SP_SHAPE(c.batch, (c.keys + o->key_block - 1) / o->key_block, width));
    if (heads) p.inputs[SW] = draw_coarse(SP_SHAPE(c.batch, c.queries, heads));

    arrays a = arrays_of(&p);
    double index[c.batch * c.queries * a.listed];
    for (int64_t row = 0; row < c.batch * c.queries; row++) select_row(&a, row, index + row * a.listed);
    sp_tensor *want = sp_from_array(index, SP_SHAPE(c.batch, c.queries, a.listed), SP_F64);
    o->key_start = p.inputs[KEY_START], o->key_end = p.inputs[KEY_END];
    sp_use_executor(SP_FUSED);
    for (sp_dtype dtype = SP_F32; dtype <= SP_BF16; dtype++) {
        if (!fuses(dtype)) continue;
        o->sq = sp_cast(p.inputs[SQ], dtype), o->sk = sp_cast(p.inputs[SK], dtype);
        o->sw = heads ? sp_cast(p.inputs[SW], dtype) : NULL;
        assert_close(sp_dsa_select(*o), want, 0);
    }
}
END_TEST

// ---- Uses, memory and refusals ----

START_TEST(two_attentions_merge_by_their_log_sum_exps) {
    sp_use_dtype(widest_fused_dtype());
    sp_tensor *q = leaf_copy(sp_randn(SP_SHAPE(2, 9, 8))), *k = sp_randn(SP_SHAPE(2, 30, 8)),
              *v = sp_randn(SP_SHAPE(2, 30, 4));
    sp_tensor *outs[2], *lses[2];
    for (int i = 0; i < 2; i++) {
        sp_attention_options options = sp_attention_options_defaults();
        *(i ? &options.key_start : &options.key_end) = sp_integer(11);
        options.lse = &lses[i];
        outs[i] = sp_attention_with(q, k, v, options);
    }
    sp_tensor *share = sp_unsqueeze(sp_sigmoid(sp_sub(lses[0], lses[1])), -1);
    sp_tensor *merged = sp_add(outs[1], sp_mul(share, sp_sub(outs[0], outs[1])));
    sp_tensor *same_q = leaf_copy(q);
    sp_tensor *whole =
        sp_matmul(sp_softmax(sp_mul_scalar(sp_matmul(same_q, sp_transpose(k, 1, 2)), 1 / sqrt(8)), -1), v);
    assert_close(merged, whole, fused_tolerance(1e-12));
    sp_backward(sp_add(sp_sum(sp_sin(merged), SP_ALL_AXES), sp_sum(sp_sin(whole), SP_ALL_AXES)));
    assert_close(sp_grad(q), sp_grad(same_q), fused_tolerance(1e-12));
}
END_TEST

static sp_tensor *lse_alone(sp_tensor *const *inputs, void *sparse) {
    sp_dsa_options options = sp_dsa_options_defaults(sparse ? 3 : 5);
    options.sq = options.sk = sp_reshape(sp_cast(sp_arange(-2, 3, 1), SP_F64), SP_SHAPE(1, 5, 1));
    options.return_lse = true;
    return sp_dsa_attention_with(inputs[0], inputs[1], inputs[1], options).lse;
}

START_TEST(the_log_sum_exp_alone_has_the_gradient_of_finite_differences) {
    sp_tensor *q = sp_randn(SP_SHAPE(1, 2, 5, 3)), *k = sp_randn(SP_SHAPE(1, 1, 5, 3));
    ck_assert_msg(sp_check_grad(lse_alone, SP_TENSORS(q, k), _i ? q : NULL), "%s", sp_error());
}
END_TEST

START_TEST(one_query_a_head_matches_plain_loops) {
    sp_seed(7000 + (uint64_t)_i);
    problem p;
    call c;
    draw_dense(&p, &c, 1, _i % RANGE_KINDS);
    check_against_loops(&p);
    check_against_reference(&p);
}
END_TEST

START_TEST(a_decoding_step_copies_no_cache) {
    enum { KEYS = 8192, WIDTH = 64 };
    const sp_dtype dtype = fuses(SP_BF16) ? SP_BF16 : SP_F32;
    sp_tensor *cache = sp_cast(sp_randn(SP_SHAPE(2, 1, 2, KEYS + 50, WIDTH)), dtype);
    sp_tensor *k = sp_slice(sp_select(cache, 0, 0), 2, 0, KEYS), *v = sp_slice(sp_select(cache, 0, 1), 2, 0, KEYS);
    sp_tensor *q = sp_cast(sp_randn(SP_SHAPE(1, 6, 1, WIDTH)), dtype);
    sp_tensor *indices = sp_randint(SP_SHAPE(1, 1, 70), -1, KEYS);
    size_t before = sp_live_bytes(sp_current_device());
    sp_reset_peak_bytes(sp_current_device());
    sp_tensor *out = sp_indexed_attention(q, k, v, indices);
    ck_assert_uint_lt(sp_peak_bytes(sp_current_device()) - before, (size_t)sp_numel(k) / 4);
    sp_use_executor(SP_REFERENCE);
    assert_close(out, sp_indexed_attention(sp_cast(q, SP_F64), sp_cast(k, SP_F64), sp_cast(v, SP_F64), indices),
                 tolerance_of(dtype));
}
END_TEST

START_TEST(memory_is_linear_with_every_option) {
    enum { TOKENS = 4096, DOCUMENT = 256 };  // one f32 Nq x Nk array would take 64 MiB
    sp_tensor *x = leaf_copy(sp_randn(SP_SHAPE(1, TOKENS, 8))), *place = sp_arange(0, TOKENS, 1);
    sp_dsa_options options = sp_dsa_options_defaults(_i ? 4 : TOKENS);
    options.key_start = sp_sub(place, sp_remainder(place, sp_integer(DOCUMENT)));
    options.causal = options.return_lse = true;
    options.return_loss = options.return_weights = _i > 0;
    options.sinks = 1;
    options.key_block = _i == 2 ? 2 : 1;
    options.sq = sp_reshape(x, SP_SHAPE(1, TOKENS, 2, 4)), options.sw = sp_slice(x, 2, 0, 2);
    options.sk = sp_slice_step(sp_slice(x, 2, 0, 4), 1, 0, SP_END, options.key_block);
    sp_reset_peak_bytes(SP_CPU);
    sp_dsa_result result = sp_dsa_attention_with(x, x, x, options);
    sp_tensor *loss = sp_add(sp_sum(result.out, SP_ALL_AXES), sp_sum(result.lse, SP_ALL_AXES));
    ck_assert(sp_backward(_i ? sp_add(loss, result.selector_loss) : loss));
    ck_assert_uint_lt(sp_peak_bytes(SP_CPU), 12 << 20);
}
END_TEST

START_TEST(sizes_of_zero_are_ordinary) {
    int64_t batch = _i == 0 ? 0 : 2, queries = _i == 1 ? 0 : 3, keys = _i == 2 ? 0 : 9;
    sp_tensor *q = leaf_copy(sp_randn(SP_SHAPE(batch, 2, queries, 4))), *k = sp_randn(SP_SHAPE(batch, 1, keys, 4));
    sp_dsa_options options = sp_dsa_options_defaults(2);
    options.causal = options.return_loss = options.return_lse = options.return_weights = true;
    options.key_block = 3, options.sinks = 1, options.key_start = sp_integer(1);
    options.sq = sp_randn(SP_SHAPE(batch, queries, 2, 5)), options.sw = sp_randn(SP_SHAPE(batch, queries, 2));
    options.sk = sp_randn(SP_SHAPE(batch, keys / 3, 5));
    sp_dsa_result result = sp_dsa_attention_with(q, k, k, options);
    assert_close(result.out, sp_zeros(SP_SHAPE(batch, queries, 8)), 0);
    assert_close(result.lse, sp_full(SP_SHAPE(batch, 2, queries), -INFINITY, SP_F32), 0);
    assert_close(result.weights, sp_zeros(SP_SHAPE(batch, queries, keys ? 2 : 0)), 0);
    ck_assert(sp_item(result.selector_loss) == 0 && sp_backward(sp_sum(result.lse, SP_ALL_AXES)));
    assert_close(sp_grad(q), sp_zeros(sp_shape_of(q)), 0);
}
END_TEST

typedef struct {
    int option, runs;
    bool changes;  // whether the second run gives that option another value
} changing_call;

static void attend_with_option(sp_tensor *const *inputs, sp_tensor **outputs, void *context) {
    changing_call *c = context;
    int64_t value = 1 + (c->changes && c->runs++);
    sp_tensor *x = inputs[0], *other = sp_detach(x);
    sp_dsa_options options = sp_dsa_options_defaults(c->option == 1 ? 8 : 3);
    options.sq = options.sk = other;
    options.return_weights = c->option == 5;
    if (c->option <= 1) options.key_start = sp_integer(value);
    if (c->option == 2) options.recent = value;
    if (c->option == 3) options.sinks = value;
    if (c->option == 4) options.indices = sp_full(SP_SHAPE(1, 8, 2), (double)value, SP_I64);
    if (c->option == 5) options.scale = (double)value;
    sp_dsa_result result = sp_dsa_attention_with(c->option == 5 ? other : x, other, other, options);
    outputs[0] = c->option == 5 ? sp_mul(result.weights, x) : result.out;
}

START_TEST(a_recomputation_with_other_options_is_an_error) {
    for (int changes = 0; changes < 2; changes++) {
        sp_tensor *x = leaf_copy(sp_randn(SP_SHAPE(1, 8, 3))), *out = NULL;
        changing_call c = {_i, .changes = changes};
        ck_assert(sp_recompute(attend_with_option, SP_TENSORS(x), 1, &out, &c));
        ck_assert(sp_backward(sp_sum(out, SP_ALL_AXES)) == !changes);
        if (changes) assert_error("read other tensors or numbers");
    }
}
END_TEST

START_TEST(bad_options_are_refused_by_name) {
    sp_tensor *x = sp_randn(SP_SHAPE(2, 6, 4)), *lse = x;
    sp_attention_options dense = sp_attention_options_defaults();
    dense.lse = &lse;
    dense.key_start = sp_zeros(SP_SHAPE(2, 6));
    assert_refused(sp_attention_with(x, x, x, dense), "key_start is f32, but must be i32 or i64");
    ck_assert(!lse);
    dense.key_start = sp_arange(0, 2, 1);
    assert_refused(sp_attention_with(x, x, x, dense), "key_start is [2], which does not broadcast to [B, Nq] = [2, 6]");

    sp_dsa_options good = sp_dsa_options_defaults(2), bad;
    good.sq = good.sk = x;
#define ASSERT_REFUSED_WITH(changes, text) \
    bad = good, (void)(changes);           \
    assert_refused(sp_dsa_attention_with(x, x, x, bad).out, text)
    ASSERT_REFUSED_WITH(bad.key_block = 0, "key_block is 0");
    ASSERT_REFUSED_WITH(bad.recent = -1, "recent is -1");
    ASSERT_REFUSED_WITH(bad.sinks = -1, "sinks is -1");
    ASSERT_REFUSED_WITH(bad.sinks = bad.recent = INT64_MAX, "more than topk");
    ASSERT_REFUSED_WITH((bad.sinks = 2, bad.causal = true, bad.key_block = 2), "recent is 1 and sinks 2");
    ASSERT_REFUSED_WITH(bad.key_block = 4, "sk is [2, 6, 4], but must be [B, blocks, S] = [2, 2, 4]");
    ASSERT_REFUSED_WITH(bad.sw = x, "sq is [2, 6, 4], but must be [B, Nq, J, S]");
    ASSERT_REFUSED_WITH(bad.sw = sp_slice(x, 1, 0, 5), "sw is [2, 5, 4]");
    ASSERT_REFUSED_WITH(bad.sw = sp_slice(x, 2, 0, 0), "selector heads is 0");
    ASSERT_REFUSED_WITH(bad.keys = 5, "keys is 5, but there are 6");
    ASSERT_REFUSED_WITH((bad.indices = sp_randint(SP_SHAPE(2, 6, 1), 0, 6), bad.sinks = 1), "beside indices");
    good.key_block = 2;
    assert_refused(sp_dsa_select(good), "`keys` must give the number of keys");
}
END_TEST

void add_tests(void) {
    add_device_test(drawn_options_match_plain_loops, 180);
    add_device_test(nan_outside_every_range_reaches_nothing, 48);
    add_device_test(long_selections_match_plain_loops, 18);
    add_device_test(two_attentions_merge_by_their_log_sum_exps, 1);
    add_cpu_and_cuda_test(the_log_sum_exp_alone_has_the_gradient_of_finite_differences, 2);
    add_device_test(one_query_a_head_matches_plain_loops, 36);
    add_device_test(a_decoding_step_copies_no_cache, 1);
    add_cpu_test(memory_is_linear_with_every_option, 3);
    add_device_test(sizes_of_zero_are_ordinary, 3);
    add_cpu_test(a_recomputation_with_other_options_is_an_error, 6);
    add_cpu_test(bad_options_are_refused_by_name, 1);
}
