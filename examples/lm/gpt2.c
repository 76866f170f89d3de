// GPT-2: learnt positions, LayerNorm, an MLP with GELU, biases throughout, and the token embedding again as the head.
#include <math.h>
#include <stdio.h>

#include "model.h"

model_config gpt2_config(int64_t vocabulary, int64_t positions, int64_t layers, int64_t width, int64_t heads) {
    return (model_config){&GPT2, vocabulary,    positions,          layers,      width,           heads,
                          heads, width / heads, .inner = 4 * width, .eps = 1e-5, .dtype = SP_F32, .tied = true};
}

static void build_block(block *b, sp_module *module, model_config c) {
    static const char *const names[] = {"q_proj", "k_proj", "v_proj", "o_proj"};
    b->attention_norm = sp_layer_norm_new(module, "ln_1", c.width, c.eps);
    sp_module *attention = sp_module_new(module, "attn");
    for (int i = Q_PROJ; i <= O_PROJ; i++)
        b->projections[i] = projection_new(attention, names[i], c.width, c.width, true, c.dtype);
    b->mlp_norm = sp_layer_norm_new(module, "ln_2", c.width, c.eps);
    b->projections[UP_PROJ] = projection_new(module, "widen", c.width, c.inner, true, c.dtype);
    b->projections[DOWN_PROJ] = projection_new(module, "narrow", c.inner, c.width, true, c.dtype);
}

// Matrix products are much faster if the vocabulary is padded to a multiple of 64. The padding's logits get a bias of
// -inf, so it is never predicted, changes no loss and gets no gradient.
static void build(model *m) {
    const model_config c = m->config;
    const int64_t padded = (c.vocabulary + 63) / 64 * 64;
    m->head = m->token_table = sp_module_add_parameter(m->root, "wte", sp_full(SP_SHAPE(padded, c.width), 0, c.dtype));
    m->head_bias = sp_full(SP_SHAPE(padded), 0, c.dtype);
    sp_copy_into(sp_slice(m->head_bias, 0, c.vocabulary, SP_END), sp_number(-INFINITY));
    m->position_table = sp_module_add_parameter(m->root, "wpe", sp_zeros(SP_SHAPE(c.positions, c.width)));
    for (int i = 0; i < c.layers; i++) {
        char name[16];
        snprintf(name, sizeof name, "%d", i);
        build_block(&m->blocks[i], sp_module_new(m->root, name), c);
    }
    m->final_norm = sp_layer_norm_new(m->root, "ln_f", c.width, c.eps);
}

static sp_tensor *norm(const void *layer, sp_tensor *x) { return sp_layer_norm_forward_autocast(layer, x); }

static sp_tensor *mlp(const block *b, sp_tensor *normed, sp_tensor *residual) {
    return project_through(NULL, &b->projections[UP_PROJ], &b->projections[DOWN_PROJ], sp_gelu_tanh, normed, residual);
}

const architecture GPT2 = {build, norm, mlp};
