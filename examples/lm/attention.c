// A block's attention, dense or sparse, and the cache that it decodes with.
#include "model.h"

enum { CACHED_K, CACHED_V, CACHED_SK, MOST_PARTS };

static int parts_of_a_block(const model *m) { return m->selectors ? CACHED_SK + 1 : CACHED_V + 1; }

// With one cache for all blocks, a captured step checks and moves one length. Its layer is a norm, whose
// weight is always f32, so that mixed precision alone decides its dtype.
sp_cache *model_cache_new(const model *m, int64_t capacity) {
    const int parts = parts_of_a_block(m), count = parts * (int)m->config.layers;
    sp_shape shapes[MOST_PARTS * MAX_LAYERS] = {0};
    for (int i = 0; i < count; i++) {
        shapes[i] = i % parts == CACHED_SK ? SP_SHAPE(1, capacity, m->selector_config.width)
                                           : SP_SHAPE(1, m->config.kv_heads, capacity, m->config.head_width);
    }
    sp_cache *cache = sp_cache_new(m->final_norm, count, shapes);
    for (int i = CACHED_SK; m->selectors && i < count; i += parts)
        sp_cache_pool(cache, i, m->selector_config.key_block);
    return cache;
}

// A selection of nothing but forced keys.
static sp_dsa_options window_options(int64_t keys, sp_tensor *q, sp_tensor *k) {
    sp_dsa_options options = sp_dsa_options_defaults(keys);
    options.sinks = keys > SINK_TOKENS ? SINK_TOKENS : keys - 1;
    options.recent = keys - options.sinks;
    options.sq = sp_zeros(SP_SHAPE(sp_size(q, 0), sp_size(q, 2), 1));
    options.sk = sp_zeros(SP_SHAPE(sp_size(k, 0), sp_size(k, 2), 1));
    return options;
}

// With each token's own selector key.
static sp_dsa_options selected_options(const block *b, attention_inputs in) {
    sp_scope scope = sp_scope_open();
    sp_use_grad(false);  // no gradient passes through a selection
    const selector_config *c = b->selector.config;
    sp_dsa_options options = sp_dsa_options_defaults(c->topk);
    options.key_block = c->key_block;
    options.recent = c->recent;
    options.sinks = c->sinks;
    selector_factors(&b->selector, in.normed, in.positions, &options.sq, &options.sk);
    sp_keep(options.sq);
    sp_scope_return(scope, options.sk);
    return options;
}

sp_tensor *attend(const block *b, attention_inputs in, const pass *p) {
    const model *m = b->model;
    const bool selects = m->selectors && p->attention == ATTEND_SELECTED;
    sp_dsa_options sparse = selects ? selected_options(b, in) : sp_dsa_options_defaults(0);
    sp_tensor *const added[] = {in.k, in.v, sparse.sk};
    sp_tensor *all[MOST_PARTS];
    sp_cache_append_many(p->cache, m->final_norm, (int)(b - m->blocks) * parts_of_a_block(m),
                         (sp_tensors){CACHED_SK + selects, added}, all);
    sp_tensor *k = all[CACHED_K], *v = all[CACHED_V];
    if (!m->selectors || p->attention == ATTEND_DENSE) {
        sp_attention_options dense = sp_attention_options_defaults();
        dense.scale = in.scale;
        dense.causal = !p->key_end;
        dense.key_start = p->key_start;
        dense.key_end = p->key_end;
        return sp_merge_heads(sp_attention_with(in.q, k, v, dense));
    }
    if (selects) sparse.sk = p->cache ? all[CACHED_SK] : selector_pool(&b->selector, sparse.sk);
    if (!selects) sparse = window_options(m->selector_config.topk * m->selector_config.key_block, in.q, k);
    sparse.scale = in.scale;
    sparse.causal = !p->key_end;
    sparse.key_start = p->key_start;
    sparse.key_end = p->key_end;
    return sp_dsa_attention_with(in.q, k, v, sparse).out;
}
