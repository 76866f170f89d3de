// One whole AdamW step of GPT-2 124M, with the model of examples/lm.
#include <stdio.h>

#include "bench/bench.h"
#include "examples/lm/model.h"

static model m;

static sp_shape batch_shape(const bench_options *options) {
    return options->gpu ? SP_SHAPE(16, 1024) : SP_SHAPE(4, 64);
}

static void prepare_gpt2(bench_state *state, const bench_options *options) {
    sp_use_mixed_precision(options->gpu || options->mixed);
    if (model_init(&m, GPT2_SMALL)) model_randomize(&m);
    state->module = m.root;
    state->object = sp_adamw_new(m.root, sp_adamw_defaults(1e-4));
    for (int i = 0; i < 2; i++) state->inputs[i] = sp_randint(batch_shape(options), 0, m.config.vocabulary);
}

static void step_gpt2(const bench_state *state) {
    sp_backward(model_loss(&m, model_states(&m, state->inputs[0], (pass){0}, NULL), state->inputs[1]));
    sp_optimizer_step(state->object);
}

void bench_gpt2(const bench_options *options) {
    bench_line line = {"gpt2", "spool", .runs = 5, .prepare = prepare_gpt2, .step = step_gpt2};
    const sp_shape shape = batch_shape(options);
    snprintf(line.shape, sizeof line.shape, "%dx%d", (int)shape.size[0], (int)shape.size[1]);
    measure(&line, options);
}
