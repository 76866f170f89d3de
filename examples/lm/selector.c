#include "selector.h"

#include <math.h>

#include "rope.h"

// A quarter of the keys are the recent ones. A query's own block may hold just itself, so that does not count as whole.
selector_config selector_config_for(int64_t width, int64_t keys, int64_t key_block) {
    const int64_t topk = keys / key_block, sinks = (SINK_TOKENS + key_block - 1) / key_block;
    const int64_t recent = topk < 4 ? 1 : topk / 4 + (key_block > 1);
    return (selector_config){width, key_block, topk, recent, sinks < topk - recent ? sinks : topk - recent - 1};
}

selector selector_new(sp_module *parent, const char *name, const selector_config *config, int64_t width,
                      sp_dtype dtype) {
    selector s = {.config = config, .module = sp_module_new(parent, name)};
    s.q = projection_new(s.module, "q_score", width, config->width, true, dtype);
    s.k = projection_new(s.module, "k_score", width, config->width, true, dtype);
    s.frequencies = sp_module_add_buffer(s.module, "frequencies", sp_zeros(SP_SHAPE(config->width / 2)));
    return s;
}

// Copies some rows of an attention's weight and bias, averaged over the heads that share a key.
static void copy_rows(const projection *to, const projection *from, sp_tensor *rows, int64_t kv_heads,
                      int64_t head_width, double scale) {
    const sp_module *source = sp_module_of(from->linear), *target = sp_module_of(to->linear);
    sp_copy_into(sp_module_get(target, "bias"), sp_number(0));
    for (int i = 0; i < sp_module_parameter_count(source); i++) {
        sp_tensor *x = sp_module_parameter(source, i), *destination = sp_module_parameter(target, i);
        const int64_t columns = i ? 1 : sp_size(x, 1);
        x = sp_mean(sp_reshape(x, SP_SHAPE(kv_heads, -1, head_width, columns)), 1);
        x = sp_index_select(sp_reshape(x, SP_SHAPE(-1, columns)), 0, rows);
        sp_copy_into(destination, sp_reshape(sp_mul_scalar(x, scale), sp_shape_of(destination)));
    }
}

// It takes the rotary pairs that turn slowest, from each key head in turn: those find distant keys, and the near ones
// are selected anyway. Its score is then a sum of the heads' scores, which is halved, since their average weight is
// flatter.
void selector_start_from(const selector *s, const projection *q, const projection *k, int64_t head_width,
                         sp_tensor *frequencies, double scale) {
    if (sp_error()) return;
    sp_scope scope = sp_scope_open();
    sp_use_grad(false);
    const int64_t kv_heads = sp_size(projection_weight(k), 0) / head_width, half = head_width / 2;
    sp_tensor *numbers = sp_arange(0, s->config->width / 2, 1), *heads = sp_integer(kv_heads);
    sp_tensor *pairs = sp_clamp(sp_sub(sp_integer(half - 1), sp_floor_div(numbers, heads)), 0, INFINITY);
    sp_tensor *rows = sp_add(sp_mul(sp_remainder(numbers, heads), sp_integer(head_width)), pairs);
    rows = sp_concat(SP_TENSORS(rows, sp_add(rows, sp_integer(half))), 0);
    copy_rows(&s->q, q, rows, kv_heads, head_width, scale * sqrt((double)s->config->width) / 2);
    copy_rows(&s->k, k, rows, kv_heads, head_width, 1);
    if (frequencies) sp_copy_into(s->frequencies, sp_index_select(frequencies, 0, pairs));
    sp_scope_close(scope);
}

// ---- Scoring ----

void selector_factors(const selector *s, sp_tensor *normed, sp_tensor *positions, sp_tensor **queries,
                      sp_tensor **keys) {
    sp_tensor *factors[2];
    project((projection[]){s->q, s->k}, 2, normed, factors);
    *queries = rope_rotate(factors[0], s->frequencies, positions);
    *keys = rope_rotate(factors[1], s->frequencies, positions);
}

static sp_tensor *one_factor(const selector *s, const projection *p, sp_tensor *normed, sp_tensor *positions) {
    return rope_rotate(project_one(p, normed), s->frequencies, positions);
}

// A short last block is filled up with zeros. Its score does not matter: a query that sees it has it among its recent.
static sp_tensor *means_of_blocks(sp_tensor *x, int axis, int64_t key_block) {
    if (key_block == 1 || sp_error()) return x;
    sp_shape shape = sp_shape_of(x);
    shape.size[axis] = (key_block - shape.size[axis] % key_block) % key_block;
    if (shape.size[axis]) x = sp_concat(SP_TENSORS(x, sp_full(shape, 0, sp_dtype_of(x))), axis);
    shape = axis == 1 ? SP_SHAPE(shape.size[0], -1, key_block, shape.size[2])
                      : SP_SHAPE(shape.size[0], shape.size[1], -1, key_block);
    return sp_mean(sp_reshape(x, shape), axis + 1);
}

sp_tensor *selector_pool(const selector *s, sp_tensor *keys) { return means_of_blocks(keys, 1, s->config->key_block); }

// ---- Learning ----

// first and last [B or 1, Q] -> bool [B or 1, Q, count]
static sp_tensor *is_between(sp_tensor *first, sp_tensor *last, int64_t count) {
    sp_tensor *places = sp_arange(0, count, 1);
    return sp_logical_and(sp_ge(places, sp_unsqueeze(first, 2)), sp_le(places, sp_unsqueeze(last, 2)));
}

// Dense attention's, of the queries at rows [Q], averaged over heads -> [B, Q, N].
static sp_tensor *attention_weights(attention_inputs in, sp_tensor *rows, sp_tensor *is_seen) {
    sp_scope scope = sp_scope_open();
    sp_use_grad(false);
    const int64_t batch = sp_size(in.q, 0), heads = sp_size(in.q, 1), keys = sp_size(in.k, 2);
    sp_tensor *q = sp_index_select(sp_transpose(in.q, 1, 2), 1, rows);  // as it lies, which spares a copy
    q = sp_mul_scalar(sp_transpose(q, 1, 2), in.scale);
    q = sp_reshape(q, SP_SHAPE(batch, sp_size(in.k, 1), -1, sp_size(q, 3)));  // a group's heads, one below the other
    sp_tensor *scores = sp_reshape(sp_matmul(q, sp_transpose(in.k, 2, 3)), SP_SHAPE(batch, heads, -1, keys));
    sp_tensor *mask = sp_cast(sp_where(is_seen, sp_number(0), sp_number(-INFINITY)), sp_dtype_of(scores));
    scores = sp_add(scores, sp_unsqueeze(mask, 1));  // faster than a choice for each head
    return sp_scope_return(scope, sp_mean(sp_softmax(scores, 3), 1));
}

// The library's selector loss is over all selected keys. But most of the weight is on the sinks and the recent keys,
// which are selected whatever they score, so this one leaves them out, and all that is learnt serves the choice.
sp_tensor *selector_sampled_loss(const selector *s, attention_inputs in, int64_t queries) {
    sp_scope scope = sp_scope_open();
    const selector_config *c = s->config;
    const int64_t length = sp_size(in.normed, 1), budget = c->topk * c->key_block;
    // Queries within the budget see few enough keys to need no choice.
    sp_tensor *rows = sp_randint(SP_SHAPE(queries), length > budget ? budget : 0, length);
    sp_tensor *positions = sp_index_select(in.positions, 1, rows), *last = sp_unsqueeze(rows, 0);
    sp_tensor *first = sp_sub(last, positions), *size = sp_integer(c->key_block), *normed = sp_detach(in.normed);

    sp_tensor *keys = selector_pool(s, one_factor(s, &s->k, normed, in.positions));
    sp_tensor *sq = one_factor(s, &s->q, sp_index_select(normed, 1, rows), positions);
    sp_tensor *scores = sp_matmul(sp_mul_scalar(sq, 1 / sqrt((double)c->width)), sp_transpose(keys, 1, 2));
    sp_tensor *is_choice = is_between(sp_add(sp_floor_div(first, size), sp_integer(c->sinks)),
                                      sp_sub(sp_floor_div(last, size), sp_integer(c->recent)), sp_size(keys, 1));
    sp_tensor *log_p = sp_log_softmax(sp_where(is_choice, sp_cast(scores, SP_F32), sp_number(-1e9)), 2);
    sp_tensor *target = means_of_blocks(attention_weights(in, rows, is_between(first, last, length)), 2, c->key_block);
    target = sp_where(is_choice, sp_cast(target, SP_F32), sp_number(0));
    target = sp_div(target, sp_neg(sp_clamp(sp_sum(target, SP_ALL_AXES), 1e-9, INFINITY)));
    return sp_scope_return(scope, sp_sum(sp_mul(target, log_p), SP_ALL_AXES));
}
