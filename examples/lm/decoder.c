#include "decoder.h"

#include <string.h>

enum { MOST_AHEAD = 4 };

// logits [choices] -> one token.
static sp_tensor *choose(sp_tensor *logits, sampling how) {
    sp_check_finite(sp_max(logits, 0), "the weights are damaged: the largest logit");
    if (how.greedy) return sp_argmax(logits, 0);
    logits = sp_mul_scalar(sp_cast(logits, SP_F32), 1 / how.temperature);
    if (how.top_k == 0 || how.top_k >= sp_numel(logits)) return sp_sample(logits);
    sp_tensor *candidates = NULL, *best = sp_topk(logits, how.top_k, 0, &candidates);
    return sp_index_select(candidates, 0, sp_sample(best));
}

static sp_tensor *penalised(const decoder *d, sp_tensor *logits, sp_tensor *tokens) {
    const double penalty = d->sampling.repetition_penalty;
    if (penalty == 1) return logits;
    sp_copy_into(d->counts, sp_scatter_add(d->counts, 0, sp_select(tokens, 0, 0), sp_ones(SP_SHAPE(1))));
    sp_tensor *factors = sp_where(sp_lt(logits, sp_number(0)), sp_number(penalty), sp_number(1 / penalty));
    return sp_where(sp_gt(d->counts, sp_number(0)), sp_mul(logits, factors), logits);
}

// Adds tokens [1, N] to the cache, and draws the one after them.
static void read_and_draw(decoder *d, sp_tensor *tokens) {
    sp_tensor *states = model_states(d->model, tokens, (pass){.cache = d->cache}, NULL);
    sp_tensor *logits = penalised(d, model_logits(d->model, sp_select(sp_select(states, 0, 0), 0, -1)), tokens);
    sp_copy_into(d->latest, choose(sp_slice(logits, 0, 0, d->sampling.choices), d->sampling));
}

static void take_step(void *context) {
    decoder *d = context;
    read_and_draw(d, d->latest);
}

static int32_t *host_tokens(int64_t count) {
    const sp_device device = sp_current_device();
    sp_use_device(SP_CPU);
    int32_t *tokens = sp_mutable_data(sp_empty(SP_SHAPE(count), SP_I32));
    sp_use_device(device);
    return tokens;
}

bool decoder_init(decoder *d, const model *m, sampling how, sp_tensor *prompt, int64_t capacity) {
    sp_use_grad(false);
    // The CPU attends in f32, so it would widen a bf16 cache again for each token. Nor does it gain from a step, in
    // which the cache's length is a tensor.
    const bool on_cpu = sp_current_device() == SP_CPU;
    sp_use_mixed_precision(m->config.dtype == SP_BF16 && !on_cpu);
    *d = (decoder){m, how, .length = sp_numel(prompt), .capacity = capacity, .starts_over = true};
    d->cache = model_cache_new(m, capacity);
    d->step = on_cpu ? NULL : sp_step_new(take_step, d);
    d->latest = sp_empty(SP_SHAPE(1, 1), SP_I64);
    d->counts = sp_zeros(SP_SHAPE(m->config.vocabulary));
    d->tokens = host_tokens(capacity + 1);
    d->drawn = sp_empty(SP_SHAPE(MOST_AHEAD), SP_I64);
    return sp_to_array(prompt, d->tokens, d->length, SP_I32);
}

// Once the cache is full, the newer half of the tokens moves to the first positions, and is read again.
static void drop_older_half(decoder *d) {
    const int64_t kept = d->capacity / 2 + 1;
    memmove(d->tokens, d->tokens + d->length - kept, kept * sizeof *d->tokens);
    d->length = kept;
    d->starts_over = sp_cache_truncate(d->cache, 0);
}

static void draw_some(decoder *d) {
    if (d->length > d->capacity) drop_older_half(d);
    sp_scope scope = sp_scope_open();
    int64_t count = d->step && !d->starts_over ? MOST_AHEAD : 1;
    if (count > d->capacity + 1 - d->length) count = d->capacity + 1 - d->length;
    for (int64_t i = 0; i < count; i++) {
        if (d->starts_over) {
            read_and_draw(d, sp_from_array(d->tokens, SP_SHAPE(1, d->length), SP_I32));
        } else if (d->step) {
            sp_step_run(d->step);
        } else {
            take_step(d);
        }
        sp_copy_into(sp_slice(d->drawn, 0, i, i + 1), sp_select(d->latest, 0, 0));
    }
    d->starts_over = false;
    if (sp_to_array(sp_slice(d->drawn, 0, 0, count), d->tokens + d->length, count, SP_I32))
        d->length += d->ahead = count;
    sp_scope_close(scope);
}

int32_t decoder_next(decoder *d) {
    if (!d->ahead) draw_some(d);
    return sp_error() ? -1 : d->tokens[d->length - d->ahead--];
}
