#include "model.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

// ---- Building ----

bool model_init(model *m, model_config config) {
    *m = (model){config, sp_module_new(NULL, "model"), .attention_scale = 1 / sqrt((double)config.head_width)};
    for (int i = 0; i < config.layers; i++) m->blocks[i].model = m;
    config.architecture->build(m);
    m->weight_count = sp_error() ? 0 : sp_module_parameter_count(m->root);
    return !sp_error();
}

// As for transformers' GPT-2: normal matrices and zero biases. The matrices that add to the residual stream start
// smaller, so that its variance does not grow with the depth.
void model_randomize(const model *m) {
    for (int i = 0; !sp_error() && i < m->weight_count; i++) {
        sp_scope scope = sp_scope_open();
        sp_use_grad(false);
        sp_tensor *parameter = sp_module_parameter(m->root, i);
        const char *key = sp_module_parameter_key(m->root, i);
        if (parameter == m->token_table) parameter = sp_slice(parameter, 0, 0, m->config.vocabulary);
        if (sp_ndim(parameter) == 2) {
            const bool residual = strstr(key, "o_proj") || strstr(key, "narrow") || strstr(key, "down_proj");
            const double deviation = residual ? 0.02 / sqrt(2 * (double)m->config.layers) : 0.02;
            sp_copy_into(parameter, sp_mul_scalar(sp_randn(sp_shape_of(parameter)), deviation));
        } else if (strstr(key, "bias")) {
            sp_copy_into(parameter, sp_number(0));
        }
        sp_scope_close(scope);
    }
}

int64_t model_parameter_count(const model *m) {
    int64_t count = (m->config.vocabulary - sp_size(m->token_table, 0)) * m->config.width;
    for (int i = 0; i < m->weight_count; i++) count += sp_numel(sp_module_parameter(m->root, i));
    return count;
}

void model_add_adapters(model *m, int64_t rank) {
    static const char *const names[PROJECTIONS] = {"q", "k", "v", "o", "gate", "up", "down"};
    sp_module_freeze(m->root, true);
    m->adapters = sp_module_new(m->root, "adapters");
    for (int i = 0; i < m->config.layers * PROJECTIONS && !sp_error(); i++) {
        projection *p = &m->blocks[i / PROJECTIONS].projections[i % PROJECTIONS];
        char name[32];
        snprintf(name, sizeof name, "%d.%s_proj", i / PROJECTIONS, names[i % PROJECTIONS]);
        if (p->linear) projection_add_adapter(p, sp_module_new(m->adapters, name), rank);
    }
}

void model_merge_adapters(const model *m) {
    for (int i = 0; i < m->config.layers * PROJECTIONS; i++)
        projection_merge_adapter(&m->blocks[i / PROJECTIONS].projections[i % PROJECTIONS]);
}

void model_add_selectors(model *m, selector_config config) {
    m->selector_config = config;
    m->selectors = sp_module_new(m->root, "selectors");
    for (int i = 0; i < m->config.layers && !sp_error(); i++) {
        char name[16];
        snprintf(name, sizeof name, "%d", i);
        block *b = &m->blocks[i];
        b->selector = selector_new(m->selectors, name, &m->selector_config, m->config.width, m->config.dtype);
        selector_start_from(&b->selector, &b->projections[Q_PROJ], &b->projections[K_PROJ], m->config.head_width,
                            m->frequencies, m->attention_scale);
    }
}

// ---- Running ----

enum { SELECTOR_QUERIES = 64 };  // of each row, in a step that trains the model too

sp_tensor *model_embed(const model *m, sp_tensor *tokens, pass *p) {
    const int64_t length = sp_size(tokens, 1);
    if (p->cache) {
        p->positions = sp_cache_positions(p->cache, length);
        // Inside a step only the device knows how full the cache is, so a range stands for causal.
        if (sp_current_settings().in_step) p->key_end = sp_add(p->positions, sp_integer(1));
    } else if (p->positions) {
        p->key_start = sp_sub(sp_arange(0, length, 1), p->positions);
    } else {
        p->positions = sp_unsqueeze(sp_arange(0, length, 1), 0);
    }
    sp_tensor *x = sp_cast(sp_apply_embedding(m->token_table, tokens), SP_F32);
    return m->position_table ? sp_add(x, sp_apply_embedding(m->position_table, p->positions)) : x;
}

attention_inputs block_attention_inputs(const block *b, sp_tensor *x, const pass *p) {
    const model *m = b->model;
    sp_tensor *normed = m->config.architecture->norm(b->attention_norm, x), *qkv[3];
    project(&b->projections[Q_PROJ], 3, normed, qkv);
    return (attention_inputs){
        .normed = normed,
        .q = rope_rotate(sp_split_heads(qkv[0], m->config.heads), m->frequencies, p->positions),
        .k = rope_rotate(sp_split_heads(qkv[1], m->config.kv_heads), m->frequencies, p->positions),
        .v = sp_split_heads(qkv[2], m->config.kv_heads),
        .scale = m->attention_scale,
        .positions = p->positions,
    };
}

sp_tensor *block_output(const block *b, sp_tensor *x, attention_inputs in, const pass *p) {
    const architecture *a = b->model->config.architecture;
    x = project_onto(&b->projections[O_PROJ], attend(b, in, p), x);
    return a->mlp(b, a->norm(b->mlp_norm, x), x);
}

static bool trains_selectors(const model *m) { return m->selectors && !m->adapters; }

// `selector_loss` may be NULL.
static sp_tensor *block_forward(const block *b, sp_tensor *x, const pass *p, sp_tensor **selector_loss) {
    sp_scope scope = sp_scope_open();
    const attention_inputs in = block_attention_inputs(b, x, p);
    if (selector_loss) sp_keep(*selector_loss = selector_sampled_loss(&b->selector, in, SELECTOR_QUERIES));
    return sp_scope_return(scope, block_output(b, x, in, p));
}

// The same for sp_recompute. A context has to last until the backward pass, so it is the block, and the pass goes by
// way of the inputs: x, the positions, and in packed rows key_start.
static void recompute_block(pass p, sp_tensor *x, sp_tensor **outputs, const block *b) {
    outputs[0] = block_forward(b, x, &p, trains_selectors(b->model) ? &outputs[1] : NULL);
}

static void recompute_plain(sp_tensor *const *inputs, sp_tensor **outputs, void *b) {
    recompute_block((pass){.positions = inputs[1]}, inputs[0], outputs, b);
}

static void recompute_packed(sp_tensor *const *inputs, sp_tensor **outputs, void *b) {
    recompute_block((pass){.positions = inputs[1], .key_start = inputs[2]}, inputs[0], outputs, b);
}

sp_tensor *model_states(const model *m, sp_tensor *tokens, pass p, sp_tensor **selector_loss) {
    sp_scope scope = sp_scope_open();
    const bool with_loss = (selector_loss || p.recompute) && trains_selectors(m);
    sp_tensor *x = model_embed(m, tokens, &p), *losses[MAX_LAYERS] = {0};
    for (int i = 0; i < m->config.layers && !sp_error(); i++) {
        sp_tensor *const inputs[] = {x, p.positions, p.key_start};
        sp_tensor *outputs[2] = {0};
        if (p.recompute) {
            sp_recompute(p.key_start ? recompute_packed : recompute_plain, (sp_tensors){p.key_start ? 3 : 2, inputs},
                         1 + with_loss, outputs, (void *)&m->blocks[i]);
        } else {
            outputs[0] = block_forward(&m->blocks[i], x, &p, with_loss ? &outputs[1] : NULL);
        }
        losses[i] = outputs[1];
        x = outputs[0];
    }
    sp_cache_commit(p.cache);
    if (selector_loss) {
        sp_keep(*selector_loss =
                    with_loss ? sp_mean(sp_stack((sp_tensors){(int)m->config.layers, losses}, 0), 0) : NULL);
    }
    return sp_scope_return(scope, m->config.architecture->norm(m->final_norm, x));
}

sp_tensor *model_logits(const model *m, sp_tensor *states) {
    return sp_slice(sp_apply_linear(operand_for(m->config.dtype, states), m->head, m->head_bias), -1, 0,
                    m->config.vocabulary);
}

sp_tensor *model_loss(const model *m, sp_tensor *states, sp_tensor *targets) {
    return sp_cross_entropy_of_linear(states, m->head, m->head_bias, targets);
}
