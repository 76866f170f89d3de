// One AdamW step of two convolutional networks. On a GPU the step is captured, as its peer's is.
#include <stdio.h>

#include "bench/bench.h"

typedef struct {
    sp_conv *conv;
    sp_batch_norm *norm;
} normed_conv;

typedef struct {
    normed_conv first, second, skip;  // the skip has no layers where the stride is 1
} residual_block;

static struct {
    normed_conv stem, second;
    residual_block blocks[3];
    sp_linear *head;
} model;

static normed_conv normed_conv_new(sp_module *parent, int64_t in, int64_t out, int64_t stride, int64_t size) {
    char name[16];
    snprintf(name, sizeof name, "%d", sp_module_parameter_count(parent));
    sp_module *module = sp_module_new(parent, name);
    sp_conv_config config = sp_conv_defaults(in, out, size, stride, size / 2);
    config.bias = false;
    return (normed_conv){sp_conv_new(module, "conv", config), sp_batch_norm_new(module, "norm", out, 1e-5, 0.1)};
}

static sp_tensor *with_relu(normed_conv layer, sp_tensor *x, sp_tensor *residual) {
    sp_scope scope = sp_scope_open();
    return sp_scope_return(scope,
                           sp_batch_norm_forward_relu(layer.norm, sp_conv_forward(layer.conv, x), residual, true));
}

static void prepare_images(bench_state *state, const bench_options *options, int64_t features) {
    const sp_shape shape = *(const sp_shape *)state->problem;
    sp_use_mixed_precision(options->gpu || options->mixed);
    model.head = sp_linear_new(state->module, "head", features, 10);
    state->object = sp_adamw_new(state->module, sp_adamw_defaults(1e-3));
    state->inputs[0] = sp_permute(sp_clone(sp_permute(sp_randn(shape), SP_SHAPE(0, 2, 3, 1))), SP_SHAPE(0, 3, 1, 2));
    state->inputs[1] = sp_randint(SP_SHAPE(shape.size[0]), 0, 10);
}

static void learn_from(const bench_state *state, sp_tensor *features) {
    sp_tensor *logits = sp_linear_forward(model.head, sp_reshape(features, SP_SHAPE(sp_size(features, 0), -1)));
    sp_backward(sp_cross_entropy(logits, state->inputs[1]));
    sp_optimizer_step(state->object);
}

static void prepare_small(bench_state *state, const bench_options *options) {
    state->module = sp_module_new(NULL, "small");
    model.stem = normed_conv_new(state->module, 1, 32, 1, 3);
    model.second = normed_conv_new(state->module, 32, 64, 1, 3);
    prepare_images(state, options, 3136);
}

static void step_small(const bench_state *state) {
    sp_scope scope = sp_scope_open();
    sp_tensor *x = sp_max_pool(with_relu(model.stem, state->inputs[0], NULL), 2);
    learn_from(state, sp_scope_return(scope, sp_max_pool(with_relu(model.second, x, NULL), 2)));
}

static void prepare_resnet(bench_state *state, const bench_options *options) {
    state->module = sp_module_new(NULL, "resnet");
    model.stem = normed_conv_new(state->module, 3, 64, 1, 3);
    for (int64_t i = 0, in = 64, out = 64; i < COUNT_OF(model.blocks); i++, in = out, out *= 2) {
        model.blocks[i].first = normed_conv_new(state->module, in, out, out / in, 3);
        model.blocks[i].second = normed_conv_new(state->module, out, out, 1, 3);
        if (in != out) model.blocks[i].skip = normed_conv_new(state->module, in, out, 2, 1);
    }
    prepare_images(state, options, 256);
}

static void step_resnet(const bench_state *state) {
    sp_scope scope = sp_scope_open();
    sp_tensor *x = with_relu(model.stem, state->inputs[0], NULL);
    for (const residual_block *block = model.blocks; block < model.blocks + COUNT_OF(model.blocks); block++) {
        sp_tensor *skip = x;
        if (block->skip.conv)
            skip = sp_batch_norm_forward(block->skip.norm, sp_conv_forward(block->skip.conv, x), true);
        x = with_relu(block->second, with_relu(block->first, x, NULL), skip);
    }
    learn_from(state, sp_scope_return(scope, sp_avg_pool(x, 8)));
}

void bench_conv(const bench_options *options) {
    bench_options graphed = *options;
    graphed.graph = options->gpu;
    const sp_shape shapes[] = {SP_SHAPE(128, 1, 28, 28), SP_SHAPE(options->gpu ? 512 : 16, 3, 32, 32)};
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        const int64_t *size = shapes[i].size;
        bench_line line = {"conv",
                           "spool",
                           .runs = 9,
                           &shapes[i],
                           i ? prepare_resnet : prepare_small,
                           i ? step_resnet : step_small,
                           .steps_a_run = 1};
        snprintf(line.shape, sizeof line.shape, "%s %dx%dx%dx%d", i ? "resnet" : "small", (int)size[0], (int)size[1],
                 (int)size[2], (int)size[3]);
        measure(&line, &graphed);
    }
}
