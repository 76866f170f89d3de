// The multi-head attention layer. It uses the public header alone, so a copy of this file is as fast.
#include <inttypes.h>
#include <math.h>
#include <spool.h>

#define KIND "multihead"

typedef struct {
    sp_multihead_config config;
    sp_linear *q_proj, *k_proj, *v_proj, *o_proj;
} fields;

enum { CACHED_K, CACHED_V, CACHE_PARTS };

sp_multihead_config sp_multihead_defaults(int64_t hidden, int64_t n_heads) {
    return (sp_multihead_config){.hidden = hidden,
                                 .n_heads = n_heads,
                                 .n_kv_heads = n_heads,
                                 .head_dim = n_heads > 0 ? hidden / n_heads : 0,
                                 .bias = true};
}

static bool is_positive(const char *field, int64_t value) {
    return value >= 1 || sp_fail(KIND ": %s is %" PRId64 ", but must be at least 1", field, value);
}

static bool check_config(sp_multihead_config c) {
    if (!is_positive("hidden", c.hidden) || !is_positive("n_heads", c.n_heads) ||
        !is_positive("n_kv_heads", c.n_kv_heads) || !is_positive("head_dim", c.head_dim))
        return false;
    if (c.n_heads % c.n_kv_heads)
        return sp_fail(KIND ": n_heads is %" PRId64 ", but must be a multiple of n_kv_heads, %" PRId64, c.n_heads,
                       c.n_kv_heads);
    if (!(c.rope_base >= 0 && isfinite(c.rope_base)))
        return sp_fail(KIND ": rope_base is %g, but must be finite and at least 0", c.rope_base);
    if (c.rope_base > 0 && c.head_dim % 2)
        return sp_fail(KIND ": head_dim is %" PRId64 ", but with a rope_base it must be even", c.head_dim);
    if (!(c.dropout >= 0 && c.dropout <= 1)) return sp_fail(KIND ": dropout is %g, but must be from 0 to 1", c.dropout);
    return (double)c.n_heads * (double)c.head_dim * (double)c.hidden < 0x1p59 ||
           sp_fail(KIND ": hidden, n_heads and head_dim together overflow");
}

sp_multihead *sp_multihead_new(sp_module *parent, const char *name, sp_multihead_config config) {
    sp_module *module = check_config(config) ? sp_layer_new(parent, name, KIND, sizeof(fields)) : NULL;
    fields *self = sp_layer_fields(module, KIND);
    if (!self) return NULL;
    sp_linear *(*linear_new)(sp_module *, const char *, int64_t, int64_t) =
        config.bias ? sp_linear_new : sp_linear_new_without_bias;
    self->config = config;
    self->q_proj = linear_new(module, "q_proj", config.hidden, config.n_heads * config.head_dim);
    self->k_proj = linear_new(module, "k_proj", config.hidden, config.n_kv_heads * config.head_dim);
    self->v_proj = linear_new(module, "v_proj", config.hidden, config.n_kv_heads * config.head_dim);
    self->o_proj = linear_new(module, "o_proj", config.n_heads * config.head_dim, config.hidden);
    return sp_error() ? NULL : (sp_multihead *)module;
}

sp_cache *sp_multihead_cache_new(const sp_multihead *layer, int64_t batch, int64_t capacity) {
    const fields *self = sp_layer_fields(layer, KIND);
    if (!self) return NULL;
    sp_shape shape = SP_SHAPE(batch, self->config.n_kv_heads, capacity, self->config.head_dim);
    return sp_cache_new(layer, CACHE_PARTS, (const sp_shape[]){shape, shape});
}

// ---- The forward pass ----

static bool check_call(const fields *self, const sp_tensor *x, sp_multihead_options options) {
    if (!self || !sp_check_shape(x, "the input", SP_SHAPE(-1, -1, self->config.hidden))) return false;
    if (options.context && options.cache) return sp_fail("a call takes a context or a cache, not both");
    if (options.context && options.positions) return sp_fail("a call takes a context or positions, not both");
    return !options.context ||
           sp_check_shape(options.context, "the context", SP_SHAPE(sp_size(x, 0), -1, self->config.hidden));
}

sp_tensor *sp_multihead_forward_with(const sp_multihead *layer, sp_tensor *x, sp_multihead_options options) {
    sp_scope scope = sp_layer_scope_open(layer);
    const fields *self = sp_layer_fields(layer, KIND);
    if (!check_call(self, x, options)) return sp_scope_return(scope, NULL);
    const sp_multihead_config *config = &self->config;

    // With the cast outside the projections, their gradients for x are summed in bf16, which halves the bytes.
    sp_linear *const projections[] = {self->q_proj, self->k_proj, self->v_proj};
    sp_tensor *qkv[3];
    sp_linear_forward_many(options.context ? 1 : 3, projections, sp_autocast(x), qkv);
    if (options.context) sp_linear_forward_many(2, projections + 1, sp_autocast(options.context), qkv + 1);
    sp_tensor *q = sp_split_heads(qkv[0], config->n_heads);
    sp_tensor *k = sp_split_heads(qkv[1], config->n_kv_heads);
    sp_tensor *v = sp_split_heads(qkv[2], config->n_kv_heads);
    // Inside a step only the device knows the cache's length, so positions are a tensor, and ranges stand for causal.
    bool in_step = options.cache && sp_current_settings().in_step;
    sp_tensor *places = in_step ? sp_cache_positions(options.cache, sp_size(x, 1)) : NULL;
    if (config->rope_base > 0) {
        sp_rotary_options rotary = sp_rotary_options_defaults(config->head_dim);
        rotary.base = config->rope_base;
        rotary.positions = options.positions ? options.positions : places;
        rotary.first = options.cache && !rotary.positions ? sp_cache_length(options.cache) : 0;
        k = sp_rotary_with(k, rotary);
        rotary.first += sp_size(k, 2) - sp_size(q, 2);  // the last query lines up with the last key
        q = sp_rotary_with(q, rotary);
    }
    sp_tensor *held[2];
    sp_cache_append_many(options.cache, layer, CACHED_K, SP_TENSORS(k, v), held);
    k = held[CACHED_K], v = held[CACHED_V];

    sp_attention_options attention = sp_attention_options_defaults();
    attention.causal = config->causal && !in_step;
    attention.key_start = options.key_start;
    attention.key_end = options.key_end;
    if (in_step) {
        sp_tensor *end = sp_add(config->causal ? places : sp_slice(places, 1, -1, SP_END), sp_integer(1));
        attention.key_end = options.key_end ? sp_minimum(options.key_end, end) : end;
    }
    attention.mask = options.mask;
    attention.dropout = options.training ? config->dropout : 0;
    sp_tensor *mixed = sp_merge_heads(sp_attention_with(q, k, v, attention));
    sp_tensor *out = sp_scope_return(scope, sp_linear_forward(self->o_proj, mixed));
    sp_cache_commit(options.cache);
    return out;
}

sp_multihead_options sp_multihead_options_defaults(void) { return (sp_multihead_options){0}; }

sp_tensor *sp_multihead_forward(const sp_multihead *layer, sp_tensor *x) {
    return sp_multihead_forward_with(layer, x, sp_multihead_options_defaults());
}
