// The DSA block. It uses the public header alone, so a copy of this file is as fast.
#include <math.h>
#include <spool.h>

#define KIND "dsa_block"

typedef struct {
    sp_dsa_config config;
    sp_layer_norm *attention_norm, *ffn_norm;
    sp_linear *q_score, *k_score, *w_score, *q_proj, *k_proj, *v_proj, *o_proj;
    sp_mlp *ffn;
} fields;

enum { CACHED_K, CACHED_V, CACHED_SK, CACHE_PARTS };

sp_dsa_block *sp_dsa_block_new(sp_module *parent, const char *name, sp_dsa_config config) {
    sp_module *module = sp_dsa_config_check(config) ? sp_layer_new(parent, name, KIND, sizeof(fields)) : NULL;
    fields *self = sp_layer_fields(module, KIND);
    if (!self) return NULL;
    int64_t hidden = config.hidden, key_width = config.dsa_dim + config.dsa_tail_dim;
    self->config = config;
    self->attention_norm = sp_layer_norm_new(module, "attention_norm", hidden, config.layer_norm_eps);
    self->q_score =
        sp_linear_new(module, "q_score", hidden, (config.score_heads ? config.score_heads : 1) * config.score_dim);
    self->k_score = sp_linear_new(module, "k_score", hidden, config.score_dim);
    if (config.score_heads) self->w_score = sp_linear_new(module, "w_score", hidden, config.score_heads);
    self->q_proj = sp_linear_new(module, "q_proj", hidden, config.n_heads * key_width);
    self->k_proj = sp_linear_new(module, "k_proj", hidden, config.n_kv_heads * key_width);
    self->v_proj = sp_linear_new(module, "v_proj", hidden, config.n_kv_heads * config.dsa_dim);
    self->o_proj = sp_linear_new(module, "o_proj", config.n_heads * config.dsa_dim, hidden);
    self->ffn_norm = sp_layer_norm_new(module, "ffn_norm", hidden, config.layer_norm_eps);
    self->ffn = sp_mlp_new(module, "ffn", hidden, llround((double)hidden * config.mlp_ratio));
    return sp_error() ? NULL : (sp_dsa_block *)module;
}

sp_dsa_config sp_dsa_block_config(const sp_dsa_block *block) {
    const fields *self = sp_layer_fields(block, KIND);
    return self ? self->config : sp_dsa_defaults(0);
}

bool sp_dsa_block_set_topk(sp_dsa_block *block, int64_t topk) {
    fields *self = sp_layer_fields(block, KIND);
    if (!self) return false;
    sp_dsa_config config = self->config;
    config.topk = topk;
    if (sp_dsa_config_check(config) && topk != self->config.topk && sp_invalidate_steps(KIND ": changing topk"))
        self->config = config;
    return !sp_error();
}

sp_cache *sp_dsa_block_cache_new(const sp_dsa_block *block, int64_t batch, int64_t capacity) {
    sp_dsa_config c = sp_dsa_block_config(block);
    const sp_shape shapes[] = {[CACHED_K] = SP_SHAPE(batch, c.n_kv_heads, capacity, c.dsa_dim + c.dsa_tail_dim),
                               [CACHED_V] = SP_SHAPE(batch, c.n_kv_heads, capacity, c.dsa_dim),
                               [CACHED_SK] = SP_SHAPE(batch, capacity, c.score_dim)};
    sp_cache *cache = sp_cache_new(block, CACHE_PARTS, shapes);
    return sp_cache_pool(cache, CACHED_SK, c.key_block) ? cache : NULL;
}

// ---- The forward pass ----

// sp_scope_return for all of a result.
static sp_dsa_result return_result(sp_scope scope, sp_dsa_result result) {
    sp_keep(result.selector_loss);
    sp_keep(result.indices);
    return sp_scope_return(scope, result.out) ? result : (sp_dsa_result){0};
}

// The first Linear is of the queries' tokens, and the rest of the keys', which may be the same.
static void project(sp_linear *const *linears, int count, sp_tensor *queries, sp_tensor *keys, sp_tensor **outputs) {
    sp_linear_forward_many(keys == queries ? count : 1, linears, queries, outputs);
    if (keys != queries) sp_linear_forward_many(count - 1, linears + 1, keys, outputs + 1);
}

// Row n of x is at position first + n, unless there are positions.
static sp_tensor *rotated(const sp_dsa_config *config, sp_tensor *x, int64_t width, int64_t first,
                          sp_tensor *positions) {
    sp_rotary_options options = sp_rotary_options_defaults(width);
    options.base = config->rope_base;
    options.first = positions ? 0 : first;
    options.positions = positions;
    return config->rope_base > 0 ? sp_rotary_with(x, options) : x;
}

// [B, N, S] -> [B, ceil(N / key_block), S]
static sp_tensor *block_means(sp_tensor *x, int64_t key_block) {
    int64_t tokens = sp_size(x, 1), whole = tokens / key_block;
    if (key_block == 1 || !tokens) return x;
    sp_tensor *means[2];
    int count = 0;
    if (whole) {
        sp_shape shape = SP_SHAPE(sp_size(x, 0), whole, key_block, sp_size(x, 2));
        means[count++] = sp_mean(sp_reshape(sp_slice(x, 1, 0, whole * key_block), shape), 2);
    }
    if (tokens % key_block) means[count++] = sp_unsqueeze(sp_mean(sp_slice(x, 1, whole * key_block, SP_END), 1), 1);
    return sp_concat((sp_tensors){count, means}, 1);
}

// Keeps queries at these places in a cache from its free part, and under causal from later keys.
static void end_ranges_at(sp_dsa_options *options, sp_tensor *places) {
    sp_tensor *end = sp_add(options->causal ? places : sp_slice(places, 1, -1, SP_END), sp_integer(1));
    options->key_end = options->key_end ? sp_minimum(options->key_end, end) : end;
    if (options->causal && options->key_block > 1 && !options->recent) options->recent = 1;
    options->causal = false;
}

// From the normalised input and context -> [B, Nq, H * Dv].
static sp_dsa_result attend(const sp_dsa_block *block, sp_tensor *normed, sp_tensor *context,
                            sp_dsa_block_options call) {
    sp_scope scope = sp_scope_open();
    const fields *self = sp_layer_fields(block, KIND);
    const sp_dsa_config *config = &self->config;
    // Positions count from the first key, and the last query lines up with the last key.
    // Inside a step only the device knows the cache's length, so they are a tensor, and ranges stand for causal.
    bool in_step = call.cache && sp_current_settings().in_step;
    int64_t first_key = call.cache && !in_step ? sp_cache_length(call.cache) : 0,
            keys = first_key + sp_size(context, 1);
    int64_t first_query = keys - sp_size(normed, 1);
    sp_tensor *places = in_step ? sp_cache_positions(call.cache, sp_size(normed, 1)) : NULL;
    if (!call.positions) call.positions = places;

    sp_tensor *qkv[3], *factors[2];
    project((sp_linear *[]){self->q_proj, self->k_proj, self->v_proj}, 3, normed, context, qkv);
    sp_tensor *q =
        rotated(config, sp_split_heads(qkv[0], config->n_heads), config->dsa_tail_dim, first_query, call.positions);
    sp_tensor *k =
        rotated(config, sp_split_heads(qkv[1], config->n_kv_heads), config->dsa_tail_dim, first_key, call.positions);
    sp_tensor *v = sp_split_heads(qkv[2], config->n_kv_heads);
    sp_tensor *held[2];
    sp_cache_append_many(call.cache, block, CACHED_K, SP_TENSORS(k, v), held);

    sp_dsa_options options = sp_dsa_options_defaults(config->topk);
    options.causal = config->causal;
    options.recent = config->recent;
    options.sinks = config->sinks;
    options.key_block = config->key_block;
    options.key_start = call.key_start;
    options.key_end = call.key_end;
    if (in_step) end_ranges_at(&options, places);
    options.return_loss = call.return_loss;
    options.return_indices = call.return_indices;
    // A cache needs the selector's keys even while topk covers them: later tokens will outgrow it.
    if (config->topk <= (keys - 1) / config->key_block || call.return_loss || call.cache) {
        sp_tensor *detached = sp_detach(normed);
        project((sp_linear *[]){self->q_score, self->k_score}, 2, detached,
                context == normed ? detached : sp_detach(context), factors);
        sp_tensor *sq = self->w_score ? sp_split_heads(factors[0], config->score_heads) : factors[0];
        sq = rotated(config, sq, config->score_dim / 2, first_query, call.positions);
        options.sq = self->w_score ? sp_transpose(sq, 1, 2) : sq;
        options.sw = self->w_score ? sp_linear_forward(self->w_score, detached) : NULL;
        sp_tensor *sk = rotated(config, factors[1], config->score_dim / 2, first_key, call.positions);
        sk = sp_cache_append(call.cache, block, CACHED_SK, sk);
        options.sk = call.cache ? sk : block_means(sk, config->key_block);
    }
    return return_result(scope, sp_dsa_attention_with(q, held[CACHED_K], held[CACHED_V], options));
}

static bool check_call(const fields *self, const sp_tensor *x, sp_dsa_block_options options) {
    if (!self || !sp_check_shape(x, "the input", SP_SHAPE(-1, -1, self->config.hidden))) return false;
    if (options.context && options.cache) return sp_fail("a call takes a context or a cache, not both");
    if (options.context && options.positions) return sp_fail("a call takes a context or positions, not both");
    return !options.context ||
           sp_check_shape(options.context, "the context", SP_SHAPE(sp_size(x, 0), -1, self->config.hidden));
}

sp_dsa_result sp_dsa_block_forward_with(const sp_dsa_block *block, sp_tensor *x, sp_dsa_block_options options) {
    sp_scope scope = sp_layer_scope_open(block);
    const fields *self = sp_layer_fields(block, KIND);
    if (!check_call(self, x, options)) return return_result(scope, (sp_dsa_result){0});

    sp_tensor *normed = sp_layer_norm_forward_autocast(self->attention_norm, x);
    sp_tensor *context =
        options.context ? sp_layer_norm_forward_autocast(self->attention_norm, options.context) : normed;
    sp_dsa_result result = attend(block, normed, context, options);
    x = sp_linear_forward_onto(self->o_proj, result.out, x);
    result.out = sp_mlp_forward_onto(self->ffn, sp_layer_norm_forward_autocast(self->ffn_norm, x), x);

    result = return_result(scope, result);
    sp_cache_commit(options.cache);
    return result;
}

sp_dsa_block_options sp_dsa_block_options_defaults(void) { return (sp_dsa_block_options){0}; }

sp_tensor *sp_dsa_block_forward(const sp_dsa_block *block, sp_tensor *x) {
    return sp_dsa_block_forward_with(block, x, sp_dsa_block_options_defaults()).out;
}
