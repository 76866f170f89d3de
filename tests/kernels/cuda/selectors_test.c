// The edges of the GPU's kernels for selectors with several heads and for blocks, against the reference executor in f64
// on the CPU. Factors are multiples of a quarter, so that every dtype and order selects the same keys.
#include <math.h>
#include <string.h>

#include "tests/support/support.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

typedef enum { ALL_KEYS, CAUSAL, RANGES } visibility;

static sp_tensor *quarters(sp_shape shape, int64_t most) {
    return sp_cast(sp_div(sp_randint(shape, -most, most + 1), sp_number(4)), SP_BF16);
}

static sp_tensor *on_this_device(sp_tensor *x, sp_dtype dtype) {
    return x ? sp_to_device(dtype == SP_F64 && sp_dtype_of(x) == SP_BF16 ? sp_cast(x, dtype) : x, sp_current_device())
             : NULL;
}

// Ranges anywhere in the middle third and the last, some of them empty. Keys of the first third may then hold NaN.
static void draw_ranges(sp_dsa_options *options, int64_t batch, int64_t queries, int64_t keys) {
    options->key_start = sp_randint(SP_SHAPE(batch, queries), keys / 3, 2 * keys / 3);
    options->key_end = sp_randint(SP_SHAPE(batch, queries), keys / 2, keys + 9);
}

static sp_dsa_options moved(sp_dsa_options options, sp_dtype dtype) {
    sp_tensor **tensors[] = {&options.sq,      &options.sk,        &options.sw,
                             &options.indices, &options.key_start, &options.key_end};
    for (int i = 0; i < COUNT(tensors); i++) *tensors[i] = on_this_device(*tensors[i], dtype);
    return options;
}

// ---- Selection ----

static const struct selection_case {
    int batch, queries, keys, heads, width, topk, levels;  // factors of few levels tie often
    visibility seen;
} SELECTIONS[] = {
    {2, 20, 150, 64, 128, 40, 8, CAUSAL},   // a query's heads in two lanes
    {1, 7, 70, 100, 72, 9, 8, RANGES},      // in four
    {2, 103, 130, 3, 64, 20, 8, RANGES},    // eight queries a lane, and two blocks of queries
    {1, 50, 40, 7, 8, 5, 2, CAUSAL},        // queries that see no key
    {1, 25, 700, 12, 24, 33, 8, ALL_KEYS},  // the keys are split between blocks
    {1, 18, 65, 20, 128, 64, 8, CAUSAL},    {2, 18, 2100, 2, 8, 128, 8, CAUSAL},  // a block for each row of scores
    {1, 18, 2050, 2, 16, 2049, 8, RANGES},                                        // rows with fewer keys than topk
    {1, 17, 8200, 1, 8, 2000, 1, ALL_KEYS}, {1, 17, 16400, 2, 8, 300, 8, RANGES},
    {1, 17, 32800, 1, 8, 130, 0, CAUSAL},  // too long for registers, and all tied
    {1, 17, 32800, 2, 8, 500, 8, RANGES},
};

START_TEST(selection_equals_the_reference) {
    const struct selection_case *c = &SELECTIONS[_i];
    sp_dsa_options options = sp_dsa_options_defaults(c->topk);
    options.sq = sp_transpose(quarters(SP_SHAPE(c->batch, c->heads, c->queries, c->width), c->levels), 1, 2);
    options.sk = quarters(SP_SHAPE(c->batch, c->keys, c->width), c->levels);
    options.sw = quarters(SP_SHAPE(c->batch, c->queries, c->heads), 4);
    sp_copy_into(sp_slice_step(options.sk, 1, 5, SP_END, 11), sp_number(NAN));
    options.causal = c->seen == CAUSAL;
    if (c->seen == RANGES) draw_ranges(&options, c->batch, c->queries, c->keys), options.recent = 3, options.sinks = 2;
    sp_tensor *got = sp_dsa_select(options);
    sp_use_device(SP_CPU);
    sp_use_executor(SP_REFERENCE);
    assert_close(got, sp_dsa_select(moved(options, SP_F64)), 0);
}
END_TEST

// ---- Attention, the selector loss, and their gradients ----

static const struct attention_case {
    int batch, heads, kv_heads, queries, keys, key_width, value_width;
    int key_block, topk, score_heads, score_width;
    visibility seen;
    int given;  // slots of given indices, which are pads but for about `topk`; 0 selects
} ATTENTIONS[] = {
    // Blocks.
    {1, 4, 2, 300, 300, 128, 128, 128, 2, 0, 8, CAUSAL, 0},
    {2, 3, 1, 70, 200, 64, 40, 32, 3, 0, 8, RANGES, 0},       // three heads a query, in steps of 64 rows
    {1, 2, 2, 64, 700, 24, 72, 200, 2, 2, 8, ALL_KEYS, 0},    // two tiles a block
    {1, 8, 1, 280, 130, 8, 8, 128, 1, 0, 8, CAUSAL, 0},       // queries that see no key
    {1, 16, 1, 140, 129, 16, 16, 128, 1, 0, 8, ALL_KEYS, 0},  // two jobs for a tile
    {1, 4, 2, 66, 256, 64, 64, 64, 5, 0, 8, RANGES, 5},       // blocks listed twice
    {2, 8, 2, 64, 256, 72, 8, 128, 2, 0, 8, CAUSAL, 300},     // more partial results than the emulator has room for
    // Selector heads.
    {2, 2, 1, 5, 200, 8, 8, 1, 150, 64, 128, CAUSAL, 0},
    {2, 2, 1, 4, 300, 8, 8, 1, 250, 37, 72, ALL_KEYS, 330},
    {1, 2, 1, 9, 90, 8, 8, 1, 40, 48, 40, RANGES, 0},
    {1, 2, 1, 9, 90, 8, 8, 1, 40, 4, 40, RANGES, 0},
    {1, 2, 1, 3, 140, 8, 8, 1, 130, 100, 8, ALL_KEYS, 0},
    {1, 2, 1, 6, 40, 8, 8, 1, 50, 20, 64, ALL_KEYS, 70},
    {1, 2, 1, 20, 150, 8, 8, 1, 150, 3, 16, CAUSAL, 0},  // over all keys
};

enum { Q, K, V, SQ, SK, SW, LEAVES, OUT = LEAVES, LSE, LOSS, WEIGHTS, RESULTS };

typedef struct {
    sp_tensor *qkv[3], *upstream, *lse_upstream;
    sp_dsa_options options;
} inputs;

static inputs draw_inputs(const struct attention_case *c) {
    int64_t blocks = (c->keys + c->key_block - 1) / c->key_block;
    inputs x = {{sp_transpose(quarters(SP_SHAPE(c->batch, c->queries, c->heads, c->key_width), 6), 1, 2),
                 quarters(SP_SHAPE(c->batch, c->kv_heads, c->keys, c->key_width), 6),
                 quarters(SP_SHAPE(c->batch, c->kv_heads, c->keys, c->value_width), 6)},
                quarters(SP_SHAPE(c->batch, c->queries, (int64_t)c->heads * c->value_width), 6),
                quarters(SP_SHAPE(c->batch, c->heads, c->queries), 6),
                sp_dsa_options_defaults(c->topk)};
    sp_dsa_options *o = &x.options;
    o->sq = quarters(c->score_heads ? SP_SHAPE(c->batch, c->queries, c->score_heads, c->score_width)
                                    : SP_SHAPE(c->batch, c->queries, c->score_width),
                     4);
    o->sk = quarters(SP_SHAPE(c->batch, blocks, c->score_width), 4);
    if (c->score_heads) o->sw = quarters(SP_SHAPE(c->batch, c->queries, c->score_heads), 2);
    o->key_block = c->key_block;
    o->causal = c->seen == CAUSAL;
    o->return_loss = o->return_lse = o->return_weights = true;
    if (c->seen == RANGES) draw_ranges(o, c->batch, c->queries, c->keys);
    for (int i = K; i <= V && c->seen == RANGES; i++)
        sp_copy_into(sp_slice(x.qkv[i], 2, 0, c->keys / 3), sp_number(NAN));
    sp_shape slots = SP_SHAPE(c->batch, c->queries, c->given);
    if (c->given) {
        sp_tensor *is_pad = sp_gt(sp_rand(slots), sp_number((double)c->topk / c->given));
        o->indices = sp_where(is_pad, sp_integer(-1), sp_randint(slots, 0, blocks));
    }
    return x;
}

// Returns the executor's reason.
static const char *attend(const inputs *given, sp_dtype dtype, sp_tensor *results[RESULTS]) {
    sp_dsa_options o = moved(given->options, dtype);
    sp_tensor *x[LEAVES] = {[SQ] = o.sq, o.sk, o.sw};
    for (int i = Q; i <= V; i++) x[i] = on_this_device(given->qkv[i], dtype);
    for (int i = 0; i < LEAVES; i++) x[i] = x[i] ? sp_set_requires_grad(sp_detach(x[i]), true) : NULL;
    o.sq = x[SQ], o.sk = x[SK], o.sw = x[SW];
    sp_dsa_result r = sp_dsa_attention_with(x[Q], x[K], x[V], o);
    sp_backward_from(SP_TENSORS(r.out, r.lse, r.selector_loss),
                     SP_TENSORS(on_this_device(given->upstream, dtype), on_this_device(given->lse_upstream, dtype),
                                sp_ones(SP_NO_AXES)));
    for (int i = 0; i < LEAVES; i++) results[i] = x[i] ? sp_grad(x[i]) : NULL;
    results[OUT] = r.out, results[LSE] = r.lse, results[LOSS] = r.selector_loss, results[WEIGHTS] = r.weights;
    return sp_dsa_executor(x[Q], x[K], x[V], o).reason;
}

START_TEST(attention_equals_the_reference) {
    const struct attention_case *c = &ATTENTIONS[_i];
    inputs x = draw_inputs(c);
    sp_tensor *got[RESULTS], *want[RESULTS];
    sp_use_executor(SP_FUSED);
    const char *path = attend(&x, SP_BF16, got);
    if (sp_current_device() == SP_CUDA && c->key_block > 1 && gpu_has_wgmma())
        ck_assert_msg(strstr(path, "for each block"), "took \"%s\"", path);
    sp_use_device(SP_CPU);
    sp_use_executor(SP_REFERENCE);
    for (int i = K; i <= V; i++)
        x.qkv[i] = sp_where(sp_eq(x.qkv[i], x.qkv[i]), x.qkv[i], sp_number(0));  // only fused kernels pass over NaN
    attend(&x, SP_F64, want);
    for (int i = 0; i < RESULTS; i++) {
        if (want[i])
            ck_assert_msg(relative_error(got[i], want[i]) <= tolerance_of(SP_BF16), "result %d is off by %g", i,
                          relative_error(got[i], want[i]));
    }
}
END_TEST

void add_tests(void) {
    add_device_test(selection_equals_the_reference, COUNT(SELECTIONS));
    add_device_test(attention_equals_the_reference, COUNT(ATTENTIONS));
}
