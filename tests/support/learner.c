#include "tests/support/learner.h"

enum { HIDDEN = 16, TOKENS = 6, CLASSES = 4 };

static void *layer_new(learner_kind kind, sp_module *model) {
    if (kind == MLP_LEARNER) return sp_mlp_new(model, "layer", HIDDEN, HIDDEN);
    if (kind == DENSE_LEARNER) return sp_multihead_new(model, "layer", sp_multihead_defaults(HIDDEN, 2));
    if (kind == GRID_LEARNER) return sp_grid_layer_new(model, "layer", sp_grid_layer_defaults(HIDDEN));
    sp_dsa_config config = sp_dsa_defaults(HIDDEN);
    config.n_heads = 2;
    config.dsa_dim = config.score_dim = config.dsa_tail_dim = 16;
    config.topk = 3;
    config.mlp_ratio = 1;
    config.causal = true;
    config.rope_base = 100;
    return sp_dsa_block_new(model, "layer", config);
}

learner learner_new(learner_kind kind, int64_t sequences, double rate) {
    learner l = {.kind = kind, .model = sp_module_new(NULL, "model")};
    l.embedding = sp_embedding_new(l.model, "embedding", CLASSES, HIDDEN);
    l.layer = layer_new(kind, l.model);
    l.norm = sp_rms_norm_new(l.model, "norm", HIDDEN, 1e-5);
    l.head = sp_linear_new(l.model, "head", HIDDEN, CLASSES);
    if (kind == GRID_LEARNER) l.plan = sp_grid_plan_new(sp_grid_defaults(2, TOKENS / 2));
    l.optimizer = sp_adamw_new(l.model, sp_adamw_defaults(rate));
    if (kind == DENSE_LEARNER) sp_optimizer_use_muon(l.optimizer, sp_module_get(l.model, "layer.o_proj.weight"));
    l.tokens = sp_randint(SP_SHAPE(sequences, TOKENS), 0, CLASSES);
    l.labels = sp_sub(sp_integer(CLASSES - 1), l.tokens);
    l.record = sp_zeros(SP_SHAPE(2));
    return l;
}

static void run_mlp(sp_tensor *const *inputs, sp_tensor **outputs, void *layer) {
    outputs[0] = sp_dropout(sp_mlp_forward(layer, inputs[0]), 0.1, true);
}

// Adds to *loss what the layer has for it.
static sp_tensor *run_layer(const learner *l, sp_tensor *x, sp_tensor **loss) {
    if (l->kind == DSA_LEARNER) {
        sp_dsa_block_options options = sp_dsa_block_options_defaults();
        options.return_loss = true;
        sp_dsa_result result = sp_dsa_block_forward_with(l->layer, x, options);
        *loss = sp_add(*loss, result.selector_loss);
        return result.out;
    }
    sp_tensor *change = NULL;
    if (l->kind == MLP_LEARNER) sp_recompute(run_mlp, SP_TENSORS(x), 1, &change, l->layer);
    if (l->kind == DENSE_LEARNER) change = sp_multihead_forward(l->layer, x);
    if (l->kind == GRID_LEARNER) {
        change =
            sp_grid_layer_forward(l->layer, l->plan, x, sp_grid_layer_forward(l->layer, l->plan, x, NULL).state).out;
    }
    return sp_add(x, change);
}

void learner_step(void *context) {
    const learner *l = context;
    sp_scope scope = sp_scope_open();
    sp_tensor *loss = sp_number(0), *x = run_layer(l, sp_embedding_forward(l->embedding, l->tokens), &loss);
    loss = sp_add(loss, sp_cross_entropy(sp_linear_forward(l->head, sp_rms_norm_forward(l->norm, x)), l->labels));
    sp_check_finite(loss, "the loss");
    sp_zero_grad(l->model);
    sp_backward(loss);
    sp_copy_into(l->record, sp_stack(SP_TENSORS(loss, sp_clip_grad_norm(l->model, 1)), 0));
    sp_optimizer_step(l->optimizer);
    sp_scope_close(scope);
}
