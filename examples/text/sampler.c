#include "sampler.h"

static void append(sampler *s, sp_tensor *bytes) {
    const int64_t end = s->length + sp_numel(bytes);
    sp_copy_into(sp_slice(s->window, 0, s->length, end), bytes);
    s->length = end;
}

sampler sampler_new(const model *m, sp_tensor *prompt) {
    const int64_t context = m->config.context;
    sampler s = {.model = m, .window = sp_empty(SP_SHAPE(context), SP_I32)};
    for (int i = 0; i < m->config.blocks; i++) s.caches[i] = sp_dsa_block_cache_new(m->blocks[i], 1, context);
    append(&s, sp_slice(prompt, 0, -context, SP_END));
    return s;
}

// The model has met no distance beyond its context, so a full window drops its older half. The rest moves to new
// positions and has to be read again, which costs one pass over half a context for each half context drawn.
static void make_room(sampler *s) {
    sp_tensor *kept = sp_clone(sp_slice(s->window, 0, s->length - s->length / 2, s->length));
    for (int i = 0; i < s->model->config.blocks; i++) sp_cache_truncate(s->caches[i], 0);
    s->length = 0;
    append(s, kept);
}

int sampler_next(sampler *s, double temperature) {
    sp_scope scope = sp_scope_open();
    sp_use_grad(false);
    sp_tensor *unread = sp_unsqueeze(sp_slice(s->window, 0, sp_cache_length(s->caches[0]), s->length), 0);
    const prediction p = model_predict(s->model, unread, (model_extras){.caches = s->caches});
    sp_tensor *logits = sp_cast(sp_select(p.logits, 1, -1), SP_F32);  // [1, 256]
    sp_tensor *next = temperature > 0 ? sp_sample(sp_mul_scalar(logits, 1 / temperature)) : sp_argmax(logits, -1);
    if (s->length == s->model->config.context) make_room(s);
    append(s, next);
    const double byte = sp_item(next);
    sp_scope_close(scope);
    return sp_error() ? -1 : (int)byte;
}
