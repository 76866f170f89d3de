// The multi-head attention layer.
#include "nn/attention/cache.h"
#include "nn/attention/heads.h"
#include "nn/layers.h"

struct sp_multihead {
    sp_module module;
    sp_multihead_config config;
    sp_linear *q_proj, *k_proj, *v_proj, *o_proj;
};

sp_multihead_config sp_multihead_defaults(int64_t hidden, int64_t n_heads) {
    return (sp_multihead_config){
        .hidden = hidden, .n_heads = n_heads, .n_kv_heads = n_heads, .head_dim = n_heads > 0 ? hidden / n_heads : 0};
}

static bool check_config(sp_multihead_config config) {
    sp_scope scope = spi_scope_open_named("multihead");
    spi_check_count("hidden", config.hidden, 1);
    spi_check_count("n_heads", config.n_heads, 1);
    if (spi_check_count("n_kv_heads", config.n_kv_heads, 1) && config.n_heads % config.n_kv_heads) {
        sp_fail("n_heads is %" PRId64 ", but must be a multiple of n_kv_heads, %" PRId64, config.n_heads,
                config.n_kv_heads);
    }
    spi_check_count("head_dim", config.head_dim, 1);
    if (spi_check_real("rope_base", config.rope_base, 0) && config.rope_base > 0 && config.head_dim % 2) {
        sp_fail("head_dim is %" PRId64 ", but with a rope_base it must be even", config.head_dim);
    }
    spi_checked_numel(SP_SHAPE(config.n_heads, config.head_dim, config.hidden));
    sp_scope_close(scope);
    return !sp_error();
}

sp_multihead *sp_multihead_new(sp_module *parent, const char *name, sp_multihead_config config) {
    sp_multihead *layer = check_config(config) ? spi_layer_new(parent, name, sizeof *layer) : NULL;
    if (!layer) return NULL;
    layer->config = config;
    layer->q_proj = sp_linear_new(&layer->module, "q_proj", config.hidden, config.n_heads * config.head_dim);
    layer->k_proj = sp_linear_new(&layer->module, "k_proj", config.hidden, config.n_kv_heads * config.head_dim);
    layer->v_proj = sp_linear_new(&layer->module, "v_proj", config.hidden, config.n_kv_heads * config.head_dim);
    layer->o_proj = sp_linear_new(&layer->module, "o_proj", config.n_heads * config.head_dim, config.hidden);
    return layer->o_proj ? layer : NULL;
}

sp_cache *sp_multihead_cache_new(const sp_multihead *layer, int64_t batch, int64_t capacity) {
    if (!spi_present(layer, "multihead: the layer")) return NULL;
    sp_shape shape = SP_SHAPE(batch, layer->config.n_kv_heads, capacity, layer->config.head_dim);
    return spi_cache_new(&layer->module, 2, (const sp_shape[]){shape, shape});
}

sp_tensor *sp_multihead_forward_with(const sp_multihead *layer, sp_tensor *x, sp_multihead_options options) {
    sp_scope scope = spi_scope_open_named("multihead");
    if (!spi_present(layer, "the layer") || !spi_check_tokens(x, options.context, layer->config.hidden) ||
        !spi_cache_check(options.cache, &layer->module, x, options.context)) {
        return sp_scope_return(scope, NULL);
    }
    const sp_multihead_config *config = &layer->config;
    // With the cast outside the projections, their gradients for x are summed in bf16, which halves the bytes.
    sp_dtype dtype = spi_product_dtype(SP_TENSORS(x, sp_module_parameter(&layer->module, 0)));
    sp_tensor *input = sp_cast(x, dtype), *context = options.context ? sp_cast(options.context, dtype) : input;
    sp_tensor *projected[3];
    spi_project(input, context, 3, (sp_linear *[]){layer->q_proj, layer->k_proj, layer->v_proj}, projected);
    sp_tensor *q = spi_split_heads(projected[0], config->n_heads);
    sp_tensor *k = spi_split_heads(projected[1], config->n_kv_heads);
    sp_tensor *v = spi_split_heads(projected[2], config->n_kv_heads);
    if (config->rope_base > 0) {
        int64_t first_key = options.cache ? sp_cache_length(options.cache) : 0;
        q = sp_rotary(q, config->head_dim, first_key + sp_size(context, 1) - sp_size(x, 1), config->rope_base);
        k = sp_rotary(k, config->head_dim, first_key, config->rope_base);
    }
    k = spi_cache_extend(options.cache, SPI_CACHED_K, k);
    v = spi_cache_extend(options.cache, SPI_CACHED_V, v);

    sp_attention_options attention = sp_attention_options_defaults();
    attention.causal = config->causal;
    attention.mask = options.mask;
    sp_tensor *out = sp_scope_return(
        scope, sp_linear_forward(layer->o_proj, spi_merge_heads(sp_attention_with(q, k, v, attention))));
    spi_cache_advance(options.cache, sp_size(x, 1));
    return out;
}

sp_multihead_options sp_multihead_options_defaults(void) { return (sp_multihead_options){0}; }

sp_tensor *sp_multihead_forward(const sp_multihead *layer, sp_tensor *x) {
    return sp_multihead_forward_with(layer, x, sp_multihead_options_defaults());
}
