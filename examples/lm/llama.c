// The Llama family: rotary positions, grouped heads, RMSNorm and a gated MLP. The keys are those of transformers.
#include <stdio.h>

#include "model.h"

static void build_block(block *b, sp_module *module, model_config c) {
    const int64_t q_width = c.heads * c.head_width, kv_width = c.kv_heads * c.head_width;
    projection *p = b->projections;
    b->attention_norm = sp_rms_norm_new(module, "input_layernorm", c.width, c.eps);
    sp_module *attention = sp_module_new(module, "self_attn");
    p[Q_PROJ] = projection_new(attention, "q_proj", c.width, q_width, c.qkv_bias, c.dtype);
    p[K_PROJ] = projection_new(attention, "k_proj", c.width, kv_width, c.qkv_bias, c.dtype);
    p[V_PROJ] = projection_new(attention, "v_proj", c.width, kv_width, c.qkv_bias, c.dtype);
    p[O_PROJ] = projection_new(attention, "o_proj", q_width, c.width, c.out_bias, c.dtype);
    b->mlp_norm = sp_rms_norm_new(module, "post_attention_layernorm", c.width, c.eps);
    sp_module *mlp = sp_module_new(module, "mlp");
    p[GATE_PROJ] = projection_new(mlp, "gate_proj", c.width, c.inner, c.mlp_bias, c.dtype);
    p[UP_PROJ] = projection_new(mlp, "up_proj", c.width, c.inner, c.mlp_bias, c.dtype);
    p[DOWN_PROJ] = projection_new(mlp, "down_proj", c.inner, c.width, c.mlp_bias, c.dtype);
}

static sp_tensor *add_table(const model *m, const char *name) {
    sp_tensor *table = sp_full(SP_SHAPE(m->config.vocabulary, m->config.width), 0, m->config.dtype);
    return sp_module_add_parameter(sp_module_new(m->root, name), "weight", table);
}

static void build(model *m) {
    const model_config c = m->config;
    m->token_table = add_table(m, "embed_tokens");
    sp_module *layers = sp_module_new(m->root, "layers");
    for (int i = 0; i < c.layers; i++) {
        char name[16];
        snprintf(name, sizeof name, "%d", i);
        build_block(&m->blocks[i], sp_module_new(layers, name), c);
    }
    m->final_norm = sp_rms_norm_new(m->root, "norm", c.width, c.eps);
    m->head = c.tied ? m->token_table : add_table(m, "lm_head");
    m->frequencies = rope_frequencies(c.rope, c.head_width);
    m->attention_scale *= c.rope.attention_factor * c.rope.attention_factor;
}

static sp_tensor *norm(const void *layer, sp_tensor *x) { return sp_rms_norm_forward_autocast(layer, x); }

static sp_tensor *mlp(const block *b, sp_tensor *normed, sp_tensor *residual) {
    const projection *p = b->projections;
    return project_through(&p[GATE_PROJ], &p[UP_PROJ], &p[DOWN_PROJ], sp_silu, normed, residual);
}

const architecture LLAMA = {build, norm, mlp};
