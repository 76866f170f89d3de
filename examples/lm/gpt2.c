#include "model.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

// ---- Building ----

static gpt2_block block_new(sp_module *root, int index, gpt2_config config) {
    char name[16];
    snprintf(name, sizeof name, "%d", index);
    sp_module *module = sp_module_new(root, name);
    sp_multihead_config attention = sp_multihead_defaults(config.width, config.heads);
    attention.causal = true;

    gpt2_block block;
    block.attention_norm = sp_layer_norm_new(module, "ln_1", config.width, config.eps);
    block.attention = sp_multihead_new(module, "attn", attention);
    block.mlp_norm = sp_layer_norm_new(module, "ln_2", config.width, config.eps);
    block.widen = sp_linear_new(module, "widen", config.width, config.inner);
    block.narrow = sp_linear_new(module, "narrow", config.inner, config.width);
    return block;
}

gpt2 gpt2_new(gpt2_config config) {
    const int64_t padded = (config.vocabulary + 63) / 64 * 64;
    gpt2 model = {.config = config, .root = sp_module_new(NULL, "gpt2")};
    model.token_table = sp_module_add_parameter(model.root, "wte", sp_zeros(SP_SHAPE(padded, config.width)));
    model.position_table =
        sp_module_add_parameter(model.root, "wpe", sp_zeros(SP_SHAPE(config.positions, config.width)));
    for (int i = 0; i < config.layers; i++) model.blocks[i] = block_new(model.root, i, config);
    model.final_norm = sp_layer_norm_new(model.root, "ln_f", config.width, config.eps);
    model.padding_bias = sp_zeros(SP_SHAPE(padded));
    sp_copy_into(sp_slice(model.padding_bias, 0, config.vocabulary, SP_END), sp_number(-INFINITY));
    return model;
}

// As in transformers: normal matrices and zero biases. The matrices that add to the residual stream start smaller, so
// that its variance does not grow with the depth.
void gpt2_randomize(const gpt2 *model) {
    for (int i = 0; !sp_error() && i < sp_module_parameter_count(model->root); i++) {
        sp_scope scope = sp_scope_open();
        sp_use_grad(false);
        sp_tensor *parameter = sp_module_parameter(model->root, i);
        const char *key = sp_module_parameter_key(model->root, i);
        if (parameter == model->token_table) parameter = sp_slice(parameter, 0, 0, model->config.vocabulary);
        if (sp_ndim(parameter) == 2) {
            const bool residual = strstr(key, "o_proj") || strstr(key, "narrow");
            const double deviation = residual ? 0.02 / sqrt(2 * (double)model->config.layers) : 0.02;
            sp_copy_into(parameter, sp_mul_scalar(sp_randn(sp_shape_of(parameter)), deviation));
        } else if (strstr(key, "bias")) {
            sp_copy_into(parameter, sp_number(0));
        }
        sp_scope_close(scope);
    }
}

int64_t gpt2_parameter_count(const gpt2 *model) {
    const int64_t padding = sp_size(model->token_table, 0) - model->config.vocabulary;
    return sp_module_numel(model->root) - padding * model->config.width;
}

gpt2_cache gpt2_cache_new(const gpt2 *model, int64_t capacity) {
    gpt2_cache cache = {0};
    for (int i = 0; i < model->config.layers; i++) {
        cache.layers[i] = sp_multihead_cache_new(model->blocks[i].attention, 1, capacity);
    }
    return cache;
}

// ---- Running ----

// x [B, N, width] -> [B, N, width].
static sp_tensor *block_forward(const gpt2_block *block, sp_tensor *x, sp_cache *cache) {
    sp_scope scope = sp_scope_open();
    sp_multihead_options options = sp_multihead_options_defaults();
    options.cache = cache;
    x = sp_add(x,
               sp_multihead_forward_with(block->attention, sp_layer_norm_forward(block->attention_norm, x), options));
    sp_tensor *inner = sp_gelu_tanh(sp_linear_forward(block->widen, sp_layer_norm_forward(block->mlp_norm, x)));
    return sp_scope_return(scope, sp_add(x, sp_linear_forward(block->narrow, inner)));
}

sp_tensor *gpt2_states(const gpt2 *model, sp_tensor *tokens, const gpt2_cache *cache) {
    sp_scope scope = sp_scope_open();
    const int64_t first = cache ? sp_cache_length(cache->layers[0]) : 0;
    sp_tensor *positions = sp_slice(model->position_table, 0, first, first + sp_size(tokens, 1));
    sp_tensor *x = sp_add(sp_apply_embedding(model->token_table, tokens), positions);
    for (int i = 0; i < model->config.layers; i++) {
        x = block_forward(&model->blocks[i], x, cache ? cache->layers[i] : NULL);
    }
    return sp_scope_return(scope, sp_layer_norm_forward(model->final_norm, x));
}

sp_tensor *gpt2_logits(const gpt2 *model, sp_tensor *states) {
    return sp_apply_linear(states, model->token_table, model->padding_bias);
}

sp_tensor *gpt2_loss(const gpt2 *model, sp_tensor *tokens, sp_tensor *targets) {
    sp_scope scope = sp_scope_open();
    sp_tensor *states = gpt2_states(model, tokens, NULL);
    return sp_scope_return(scope, sp_cross_entropy_of_linear(states, model->token_table, model->padding_bias, targets));
}
