// Published selectors, and documents packed into one row.
#include <stdio.h>

#include "bench/bench.h"

enum { Q, K, V, SQ, SK, SW, KEY_START };

// ---- DeepSeek-V3.2's indexer: causal selection alone, by several heads ----

typedef struct {
    int heads, width, tokens, topk;
} indexer_size;

static void prepare_indexer(bench_state *state, const bench_options *options) {
    const indexer_size *size = state->problem;
    state->inputs[SQ] = random_values(SP_SHAPE(1, size->tokens, size->heads, size->width), options->dtype);
    state->inputs[SK] = random_values(SP_SHAPE(1, size->tokens, size->width), options->dtype);
    state->inputs[SW] = random_values(SP_SHAPE(1, size->tokens, size->heads), options->dtype);
}

static sp_dsa_options causal_selector(const bench_state *state, int64_t topk) {
    sp_dsa_options options = sp_dsa_options_defaults(topk);
    options.causal = true;
    options.sq = state->inputs[SQ];
    options.sk = state->inputs[SK];
    options.sw = state->inputs[SW];
    options.key_start = state->inputs[KEY_START];
    return options;
}

static void step_indexer(const bench_state *state) {
    sp_dsa_select(causal_selector(state, ((const indexer_size *)state->problem)->topk));
}

void bench_indexer(const bench_options *options) {
    static const indexer_size on_gpu[] = {{64, 128, 8192, 2048}, {64, 128, 32768, 2048}, {4, 64, 32768, 256}};
    static const indexer_size on_cpu = {4, 64, 4096, 256};
    for (int i = 0; i < (options->gpu ? COUNT_OF(on_gpu) : 1); i++) {
        const indexer_size *size = options->gpu ? &on_gpu[i] : &on_cpu;
        bench_line line = {"indexer", "spool", .runs = 5, size, prepare_indexer, step_indexer, .steps_a_run = 1};
        snprintf(line.shape, sizeof line.shape, "%dx%d %d top %d", size->heads, size->width, size->tokens, size->topk);
        measure(&line, options);
    }
}

// ---- Selector heads and latent attention, forward and backward, without the selector loss and with it ----

typedef struct {
    indexer_size selector;
    int heads, key_width, value_width;
    bool with_loss;
} selected_size;

static void prepare_selected(bench_state *state, const bench_options *options) {
    const selected_size *s = state->problem;
    prepare_indexer(state, options);
    for (int i = SQ; i <= SW; i++) sp_set_requires_grad(state->inputs[i], true);
    state->inputs[Q] = random_leaf(SP_SHAPE(1, s->selector.tokens, s->heads, s->key_width), options->dtype);
    state->inputs[K] = random_leaf(SP_SHAPE(1, 1, s->selector.tokens, s->key_width), options->dtype);
    state->upstreams[0] =
        random_values(SP_SHAPE(1, s->selector.tokens, (int64_t)s->heads * s->value_width), options->dtype);
    state->upstreams[1] = sp_ones(SP_NO_AXES);
}

static void step_selected(const bench_state *state) {
    const selected_size *s = state->problem;
    sp_dsa_options options = causal_selector(state, s->selector.topk);
    options.return_loss = s->with_loss;
    sp_tensor *k = state->inputs[K], *v = sp_slice(k, -1, 0, s->value_width);
    sp_dsa_result result = sp_dsa_attention_with(sp_transpose(state->inputs[Q], 1, 2), k, v, options);
    sp_tensor *outputs[] = {result.out, result.selector_loss};
    sp_backward_from((sp_tensors){1 + s->with_loss, outputs}, (sp_tensors){1 + s->with_loss, state->upstreams});
}

void bench_selector_loss(const bench_options *options) {
    static const selected_size on_gpu[] = {{{64, 128, 8192, 2048}, 64, 576, 512, false},
                                           {{4, 32, 32768, 64}, 12, 160, 128, false}};
    static const selected_size on_cpu[] = {{{64, 128, 512, 256}, 64, 576, 512, false},
                                           {{4, 32, 4096, 64}, 12, 160, 128, false}};
    for (int i = 0; i < 2 * COUNT_OF(on_gpu); i++) {
        selected_size s = (options->gpu ? on_gpu : on_cpu)[i / 2];
        s.with_loss = i % 2;
        bench_line line = {"selector-loss",
                           i % 2 ? "spool" : "spool without the loss",
                           .runs = 5,
                           &s,
                           prepare_selected,
                           step_selected,
                           1};
        snprintf(line.shape, sizeof line.shape, "%d heads of %d, %dx%d %d top %d", s.heads, s.key_width,
                 s.selector.heads, s.selector.width, s.selector.tokens, s.selector.topk);
        measure(&line, options);
    }
}

// ---- Causal attention, forward and backward ----

typedef struct {
    int64_t batch, tokens, heads, kv_heads, key_width, value_width;
    int64_t topk, key_block, score_width;  // a topk of 0 is dense attention
    int64_t document;                      // the tokens of each that a row packs; 0 for one a row
} causal_size;

static void prepare_causal(bench_state *state, const bench_options *options) {
    const causal_size *s = state->problem;
    sp_dtype dtype = options->dtype;
    state->inputs[Q] = random_leaf(SP_SHAPE(s->batch, s->tokens, s->heads, s->key_width), dtype);
    state->inputs[K] = random_leaf(SP_SHAPE(s->batch, s->kv_heads, s->tokens, s->key_width), dtype);
    state->inputs[V] = random_leaf(SP_SHAPE(s->batch, s->kv_heads, s->tokens, s->value_width), dtype);
    state->upstreams[0] = random_values(SP_SHAPE(s->batch, s->tokens, s->heads * s->value_width), dtype);
    if (s->topk) {
        state->inputs[SQ] = random_values(SP_SHAPE(s->batch, s->tokens, s->score_width), dtype);
        state->inputs[SK] = random_values(SP_SHAPE(s->batch, s->tokens / s->key_block, s->score_width), dtype);
    }
    if (s->document) {
        sp_tensor *place = sp_arange(0, s->tokens, 1);
        state->inputs[KEY_START] = sp_sub(place, sp_remainder(place, sp_integer(s->document)));
    }
}

static void step_causal(const bench_state *state) {
    const causal_size *size = state->problem;
    sp_tensor *q = sp_transpose(state->inputs[Q], 1, 2), *k = state->inputs[K], *v = state->inputs[V];
    if (size->topk) {
        sp_dsa_options options = causal_selector(state, size->topk);
        options.key_block = size->key_block;
        backward_from(sp_dsa_attention_with(q, k, v, options).out, state->upstreams[0]);
    } else {
        sp_attention_options options = sp_attention_options_defaults();
        options.causal = true;
        options.key_start = state->inputs[KEY_START];
        backward_from(sp_merge_heads(sp_attention_with(q, k, v, options)), state->upstreams[0]);
    }
}

void bench_blocks(const bench_options *options) {
    static const causal_size on_gpu = {1, 32768, 32, 8, 128, 128, .topk = 16, .key_block = 128, .score_width = 64};
    static const causal_size on_cpu = {1, 8192, 8, 2, 64, 64, .topk = 4, .key_block = 128, .score_width = 64};
    const causal_size *s = options->gpu ? &on_gpu : &on_cpu;
    bench_line line = {"blocks", "spool", .runs = 5, s, prepare_causal, step_causal, .steps_a_run = 1};
    snprintf(line.shape, sizeof line.shape, "%d/%dx%d %d top %d of %d", (int)s->heads, (int)s->kv_heads,
             (int)s->key_width, (int)s->tokens, (int)s->topk, (int)s->key_block);
    measure(&line, options);
}

// Three ways for a query to attend, selection included: to all keys, to single tokens, and to blocks of 128.
void bench_patterns(const bench_options *options) {
    static const int groups[][2] = {{32, 8}, {16, 1}, {64, 1}}, lengths[] = {4096, 16384, 65536};
    static const struct {
        const char *name;
        int topk, key_block;
    } patterns[] = {{"spool dense", 0, 1},
                    {"spool 512 tokens", 512, 1},
                    {"spool 2048 tokens", 2048, 1},
                    {"spool 16 blocks", 16, 128}};
    for (int i = 0; i < COUNT_OF(groups) * COUNT_OF(lengths); i++) {
        const int *group = groups[i / COUNT_OF(lengths)];
        int tokens = lengths[i % COUNT_OF(lengths)] / (options->gpu ? 1 : 16);
        for (int p = 0; p < COUNT_OF(patterns); p++) {
            causal_size size = {1,  tokens, group[0], group[1], 128, 128, patterns[p].topk, patterns[p].key_block,
                                64, 0};
            bench_line line = {"patterns", patterns[p].name, .runs = 3, &size, prepare_causal, step_causal, 1};
            snprintf(line.shape, sizeof line.shape, "%d/%dx128 %d", group[0], group[1], tokens);
            measure(&line, options);
        }
    }
}

// The same documents as the rows of a batch, and packed into one row.
void bench_packed(const bench_options *options) {
    int documents = options->gpu ? 16 : 4, tokens = options->gpu ? 2048 : 1024;
    sp_dsa_config c = sp_dsa_defaults(1);
    const causal_size batches[] = {{documents, tokens, 16, 16, 128, 128, .topk = 0},
                                   {documents, tokens, c.n_heads, c.n_kv_heads, c.dsa_dim + c.dsa_tail_dim, c.dsa_dim,
                                    .topk = c.topk, .key_block = 1, .score_width = c.score_dim}};
    for (int i = 0; i < 2 * COUNT_OF(batches); i++) {
        causal_size size = batches[i / 2];
        if (i % 2) size.batch = 1, size.tokens *= documents, size.document = tokens;
        bench_line line = {"packed",   i % 2 ? "spool" : "spool in a batch", .runs = 5, &size, prepare_causal,
                           step_causal};
        snprintf(line.shape, sizeof line.shape, "%dx%d %s", documents, tokens, size.topk ? "sparse" : "dense 16x128");
        measure(&line, options);
    }
}
