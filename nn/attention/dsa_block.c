#include "nn/attention/cache.h"
#include "nn/attention/dsa_config.h"
#include "nn/attention/sparse.h"
#include "nn/layers.h"

struct sp_dsa_block {
    sp_module module;
    sp_dsa_config config;
    sp_layer_norm *attention_norm, *ffn_norm;
    sp_linear *q_score, *k_score, *q_proj, *k_proj, *v_proj, *o_proj;
    sp_mlp *ffn;
};

sp_dsa_block *sp_dsa_block_new(sp_module *parent, const char *name, sp_dsa_config config) {
    sp_dsa_block *block = sp_dsa_config_check(config) ? spi_layer_new(parent, name, sizeof *block) : NULL;
    if (!block) return NULL;
    sp_module *module = &block->module;
    int64_t hidden = config.hidden, key_width = spi_dsa_key_width(config);
    block->config = config;
    block->attention_norm = sp_layer_norm_new(module, "attention_norm", hidden, config.layer_norm_eps);
    block->q_score = sp_linear_new(module, "q_score", hidden, config.score_dim);
    block->k_score = sp_linear_new(module, "k_score", hidden, config.score_dim);
    block->q_proj = sp_linear_new(module, "q_proj", hidden, config.n_heads * key_width);
    block->k_proj = sp_linear_new(module, "k_proj", hidden, config.n_kv_heads * key_width);
    block->v_proj = sp_linear_new(module, "v_proj", hidden, config.n_kv_heads * config.dsa_dim);
    block->o_proj = sp_linear_new(module, "o_proj", config.n_heads * config.dsa_dim, hidden);
    block->ffn_norm = sp_layer_norm_new(module, "ffn_norm", hidden, config.layer_norm_eps);
    block->ffn = sp_mlp_new(module, "ffn", hidden, spi_dsa_mlp_width(config));
    return block->ffn ? block : NULL;
}

sp_dsa_config sp_dsa_block_config(const sp_dsa_block *block) {
    if (!block) sp_fail("dsa_block: the block is NULL");
    return block ? block->config : sp_dsa_defaults(0);
}

bool sp_dsa_block_set_topk(sp_dsa_block *block, int64_t topk) {
    if (!spi_present(block, "dsa_block: the block") || !spi_check_count("dsa_block: topk", topk, 1)) return false;
    if (topk != block->config.topk) spi_steps_must_capture_again("dsa_block: changing topk");
    if (!sp_error()) block->config.topk = topk;
    return !sp_error();
}

sp_cache *sp_dsa_block_cache_new(const sp_dsa_block *block, int64_t batch, int64_t capacity) {
    if (!spi_present(block, "dsa_block: the block")) return NULL;
    sp_dsa_config config = block->config;
    const sp_shape shapes[] = {[SPI_CACHED_K] = SP_SHAPE(batch, config.n_kv_heads, capacity, spi_dsa_key_width(config)),
                               [SPI_CACHED_V] = SP_SHAPE(batch, config.n_kv_heads, capacity, config.dsa_dim),
                               [SPI_CACHED_SK] = SP_SHAPE(batch, capacity, config.score_dim)};
    return spi_cache_new(&block->module, SPI_CACHE_PARTS, shapes);
}

// ---- The forward pass ----

static sp_tensor *turned(const sp_dsa_config *config, sp_tensor *x, int64_t width, int64_t first) {
    return config->rope_base > 0 ? sp_rotary(x, width, first, config->rope_base) : x;
}

// From the normalised input and context -> [B, Nq, H * Dv].
static sp_dsa_result attend(const sp_dsa_block *block, sp_tensor *normed, sp_tensor *context,
                            sp_dsa_block_options call) {
    sp_scope scope = sp_scope_open();
    const sp_dsa_config *config = &block->config;
    // Positions count from the first key, and the last query lines up with the last key.
    int64_t first_key = call.cache ? sp_cache_length(call.cache) : 0, keys = first_key + sp_size(context, 1);
    int64_t first_query = keys - sp_size(normed, 1);

    sp_tensor *projected[3], *factors[2];
    spi_project(normed, context, 3, (sp_linear *[]){block->q_proj, block->k_proj, block->v_proj}, projected);
    sp_tensor *q = spi_split_heads(projected[0], config->n_heads);
    sp_tensor *k = spi_split_heads(projected[1], config->n_kv_heads);
    sp_tensor *v = spi_split_heads(projected[2], config->n_kv_heads);
    q = turned(config, q, config->dsa_tail_dim, first_query);
    k = spi_cache_extend(call.cache, SPI_CACHED_K, turned(config, k, config->dsa_tail_dim, first_key));
    v = spi_cache_extend(call.cache, SPI_CACHED_V, v);

    sp_dsa_options options = sp_dsa_options_defaults(config->topk);
    options.causal = config->causal;
    options.return_loss = call.return_loss;
    options.return_indices = call.return_indices;
    // A cache needs the selector's keys even while topk covers them: later tokens will outgrow it.
    if (config->topk < keys || call.return_loss || call.cache) {
        sp_tensor *detached = sp_detach(normed);
        spi_project(detached, context == normed ? detached : sp_detach(context), 2,
                    (sp_linear *[]){block->q_score, block->k_score}, factors);
        options.sq = turned(config, factors[0], config->score_dim / 2, first_query);
        options.sk = turned(config, factors[1], config->score_dim / 2, first_key);
        options.sk = spi_cache_extend(call.cache, SPI_CACHED_SK, options.sk);
    }
    return spi_return_dsa_result(scope, sp_dsa_attention_with(q, k, v, options));
}

sp_dsa_result sp_dsa_block_forward_with(const sp_dsa_block *block, sp_tensor *x, sp_dsa_block_options options) {
    sp_scope scope = spi_scope_open_named("dsa_block");
    if (!spi_present(block, "the block") || !spi_check_tokens(x, options.context, block->config.hidden) ||
        !spi_cache_check(options.cache, &block->module, x, options.context)) {
        return spi_return_dsa_result(scope, (sp_dsa_result){0});
    }
    sp_tensor *normed = spi_layer_norm_forward_for_matmul(block->attention_norm, x);
    sp_tensor *context =
        options.context ? spi_layer_norm_forward_for_matmul(block->attention_norm, options.context) : normed;
    sp_dsa_result result = attend(block, normed, context, options);
    sp_tensor *mixed = spi_linear_forward_onto(x, block->o_proj, result.out);
    result.out = spi_mlp_forward_onto(mixed, block->ffn, spi_layer_norm_forward_for_matmul(block->ffn_norm, mixed));
    result = spi_return_dsa_result(scope, result);
    spi_cache_advance(options.cache, sp_size(x, 1));
    return result;
}

sp_dsa_block_options sp_dsa_block_options_defaults(void) { return (sp_dsa_block_options){0}; }

sp_tensor *sp_dsa_block_forward(const sp_dsa_block *block, sp_tensor *x) {
    return sp_dsa_block_forward_with(block, x, sp_dsa_block_options_defaults()).out;
}
