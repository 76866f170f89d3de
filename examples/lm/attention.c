// A block's attention, dense or sparse, and the cache that it decodes with.
#include "model.h"

enum { CACHED_K, CACHED_V, CACHED_SK, MOST_PARTS };
enum { WINDOW_SINKS = 4 };

static int parts_of_a_block(const model *m) { return m->selectors ? CACHED_SK + 1 : CACHED_V + 1; }

// With one cache for all blocks, a captured step checks and moves one length. Its layer is a norm, whose
// weight is always f32, so that mixed precision alone decides its dtype.
sp_cache *model_cache_new(const model *m, int64_t capacity) {
    const int parts = parts_of_a_block(m), count = parts * (int)m->config.layers;
    sp_shape shapes[MOST_PARTS * MAX_LAYERS];
    for (int i = 0; i < count; i++) {
        shapes[i] = i % parts == CACHED_SK ? SP_SHAPE(1, capacity, m->selector_config.width)
                                           : SP_SHAPE(1, m->config.kv_heads, capacity, m->config.head_width);
    }
    return sp_cache_new(m->final_norm, count, shapes);
}

// x with the cache's earlier tokens before it.
static sp_tensor *cached(const block *b, const pass *p, int part, sp_tensor *x) {
    const model *m = b->model;
    return sp_cache_append(p->cache, m->final_norm, (int)(b - m->blocks) * parts_of_a_block(m) + part, x);
}

// A selection of nothing but forced keys.
static sp_dsa_options window_options(int64_t keys, sp_tensor *q, sp_tensor *k) {
    sp_dsa_options options = sp_dsa_options_defaults(keys);
    options.sinks = keys > WINDOW_SINKS ? WINDOW_SINKS : keys - 1;
    options.recent = keys - options.sinks;
    options.sq = sp_zeros(SP_SHAPE(sp_size(q, 0), sp_size(q, 2), 1));
    options.sk = sp_zeros(SP_SHAPE(sp_size(k, 0), sp_size(k, 2), 1));
    return options;
}

static sp_dsa_options selected_options(const block *b, attention_inputs in, const pass *p) {
    sp_scope scope = sp_scope_open();
    sp_use_grad(false);  // no gradient passes through a selection
    const selector_config *c = b->selector.config;
    sp_dsa_options options = sp_dsa_options_defaults(c->topk);
    options.key_block = c->key_block;
    options.recent = c->recent;
    options.sinks = c->sinks;
    options.sq = selector_queries(&b->selector, in.normed, in.positions);
    sp_tensor *keys = cached(b, p, CACHED_SK, selector_keys(&b->selector, in.normed, in.positions));
    if (p->key_end && options.key_block > 1) {  // the free part of the cache may hold NaN, which would hide a block
        sp_tensor *is_held = sp_lt(sp_arange(0, sp_size(keys, 1), 1), sp_slice(p->key_end, 1, -1, SP_END));
        keys = sp_where(sp_unsqueeze(is_held, 2), keys, sp_number(0));
    }
    options.sk = selector_pool(&b->selector, keys);
    sp_keep(options.sq);
    sp_scope_return(scope, options.sk);
    return options;
}

sp_tensor *attend(const block *b, attention_inputs in, const pass *p) {
    const selector_config *c = &b->model->selector_config;
    sp_tensor *k = cached(b, p, CACHED_K, in.k), *v = cached(b, p, CACHED_V, in.v);
    if (!b->model->selectors || p->attention == ATTEND_DENSE) {
        sp_attention_options dense = sp_attention_options_defaults();
        dense.scale = in.scale;
        dense.causal = !p->key_end;
        dense.key_start = p->key_start;
        dense.key_end = p->key_end;
        return sp_merge_heads(sp_attention_with(in.q, k, v, dense));
    }
    sp_dsa_options sparse =
        p->attention == ATTEND_WINDOW ? window_options(c->topk * c->key_block, in.q, k) : selected_options(b, in, p);
    sparse.scale = in.scale;
    sparse.causal = !p->key_end;
    sparse.key_start = p->key_start;
    sparse.key_end = p->key_end;
    return sp_dsa_attention_with(in.q, k, v, sparse).out;
}
