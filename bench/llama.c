// One whole AdamW step of a Llama at SmolLM2-135M's sizes, written with public calls as a user would write it.
#include <stdio.h>

#include "bench/bench.h"

enum { LAYERS = 30, HIDDEN = 576, HEADS = 9, KV_HEADS = 3, WIDTH = 64, INNER = 1536, VOCABULARY = 49152 };

typedef struct {
    sp_rms_norm *norm1, *norm2;
    sp_linear *q, *k, *v, *o, *gate, *up, *down;
} llama_layer;

static struct {
    sp_tensor *table;  // the embedding, and the head's weight
    llama_layer layers[LAYERS];
    sp_rms_norm *norm;
} model;

static llama_layer layer_new(sp_module *parent, int position) {
    char name[16];
    snprintf(name, sizeof name, "%d", position);
    sp_module *module = sp_module_new(parent, name);
    return (llama_layer){
        .norm1 = sp_rms_norm_new(module, "norm1", HIDDEN, 1e-5),
        .norm2 = sp_rms_norm_new(module, "norm2", HIDDEN, 1e-5),
        .q = sp_linear_new_without_bias(module, "q", HIDDEN, HEADS * WIDTH),
        .k = sp_linear_new_without_bias(module, "k", HIDDEN, KV_HEADS * WIDTH),
        .v = sp_linear_new_without_bias(module, "v", HIDDEN, KV_HEADS * WIDTH),
        .o = sp_linear_new_without_bias(module, "o", HEADS * WIDTH, HIDDEN),
        .gate = sp_linear_new_without_bias(module, "gate", HIDDEN, INNER),
        .up = sp_linear_new_without_bias(module, "up", HIDDEN, INNER),
        .down = sp_linear_new_without_bias(module, "down", INNER, HIDDEN),
    };
}

static sp_tensor *layer_forward(const llama_layer *layer, sp_tensor *x) {
    sp_scope scope = sp_scope_open();
    sp_attention_options causal = sp_attention_options_defaults();
    causal.causal = true;
    sp_tensor *qkv[3];
    sp_linear_forward_many(3, (sp_linear *[]){layer->q, layer->k, layer->v},
                           sp_rms_norm_forward_autocast(layer->norm1, x), qkv);
    sp_tensor *q = sp_rotary(sp_split_heads(qkv[0], HEADS), WIDTH, 0, 1e5);
    sp_tensor *k = sp_rotary(sp_split_heads(qkv[1], KV_HEADS), WIDTH, 0, 1e5);
    sp_tensor *mixed = sp_attention_with(q, k, sp_split_heads(qkv[2], KV_HEADS), causal);
    x = sp_linear_forward_onto(layer->o, sp_merge_heads(mixed), x);
    sp_tensor *normed = sp_rms_norm_forward_autocast(layer->norm2, x);
    return sp_scope_return(scope, sp_feed_forward(layer->gate, layer->up, layer->down, sp_silu, normed, x));
}

static void prepare_llama(bench_state *state, const bench_options *options) {
    sp_use_mixed_precision(options->gpu || options->mixed);
    state->module = sp_module_new(NULL, "model");
    model.table = sp_mul_scalar(sp_randn(SP_SHAPE(VOCABULARY, HIDDEN)), 0.02);
    sp_module_add_parameter(state->module, "table", model.table);
    for (int i = 0; i < LAYERS; i++) model.layers[i] = layer_new(state->module, i);
    model.norm = sp_rms_norm_new(state->module, "norm", HIDDEN, 1e-5);
    state->object = sp_adamw_new(state->module, sp_adamw_defaults(1e-4));
    for (int i = 0; i < 2; i++) state->inputs[i] = sp_randint(*(const sp_shape *)state->problem, 0, VOCABULARY);
}

static void step_llama(const bench_state *state) {
    sp_tensor *x = sp_apply_embedding(model.table, state->inputs[0]);
    for (int i = 0; i < LAYERS; i++) x = layer_forward(&model.layers[i], x);
    x = sp_rms_norm_forward_autocast(model.norm, x);
    sp_backward(sp_cross_entropy_of_linear(x, model.table, NULL, state->inputs[1]));
    sp_optimizer_step(state->object);
}

void bench_llama(const bench_options *options) {
    const sp_shape batch = options->gpu ? SP_SHAPE(8, 2048) : SP_SHAPE(1, 256);
    bench_line line = {"llama", "spool", .runs = 5, &batch, prepare_llama, step_llama, .steps_a_run = 1};
    snprintf(line.shape, sizeof line.shape, "%dx%d", (int)batch.size[0], (int)batch.size[1]);
    measure(&line, options);
}
