// The model of examples/lm at SmolLM2-135M's sizes, with random weights: decoding, and dense attention against blocks.
#include <stdio.h>

#include "bench/bench.h"
#include "examples/lm/decoder.h"

enum { TOPK = 256, KEY_BLOCK = 64 };
enum { DECODING_RUNS = 5, TOKENS_A_RUN = 20, WARMUP_TOKENS = 8 };

typedef struct {
    int64_t tokens;
    sp_dtype dtype;  // of the matrices
    bool sparse;
} lm_problem;

static model m;
static decoder d;

static void make_model(bench_state *state, const bench_options *options) {
    const lm_problem *p = state->problem;
    const model_config config = {&LLAMA,
                                 .vocabulary = 49152,
                                 .positions = 1 << 20,
                                 .layers = 30,
                                 .width = 576,
                                 .heads = 9,
                                 .kv_heads = 3,
                                 .head_width = 64,
                                 .inner = 1536,
                                 .eps = 1e-5,
                                 .dtype = p->dtype,
                                 .tied = true,
                                 .rope = {.base = 1e5, .attention_factor = 1}};
    sp_use_mixed_precision(options->gpu);
    if (model_init(&m, config)) model_randomize(&m);
    if (p->sparse) model_add_selectors(&m, selector_config_for(SELECTOR_WIDTH, TOPK, KEY_BLOCK));
    for (int i = 0; i < 2; i++) state->inputs[i] = sp_randint(SP_SHAPE(1, p->tokens), 0, config.vocabulary);
}

static void prepare_decoding(bench_state *state, const bench_options *options) {
    make_model(state, options);
    const int64_t capacity = sp_numel(state->inputs[0]) + WARMUP_TOKENS + DECODING_RUNS * TOKENS_A_RUN;
    decoder_init(&d, &m, (sampling){.greedy = true, .repetition_penalty = 1, .choices = m.config.vocabulary},
                 state->inputs[0], capacity);
    decoder_next(&d);
}

// As in `lm generate`, the tokens are read back.
static void step_decoding(const bench_state *state) {
    (void)state;
    decoder_next(&d);
}

static void prepare_training(bench_state *state, const bench_options *options) {
    make_model(state, options);
    state->module = m.root;
    state->object = sp_adamw_new(m.root, sp_adamw_defaults(1e-4));
}

static void step_training(const bench_state *state) {
    sp_tensor *selector_loss = NULL;
    sp_tensor *loss = model_loss(&m, model_states(&m, state->inputs[0], (pass){0}, &selector_loss), state->inputs[1]);
    sp_backward(selector_loss ? sp_add(loss, selector_loss) : loss);
    sp_optimizer_step(state->object);
}

// As when a prompt is read: only the last token gets logits.
static void step_forward(const bench_state *state) {
    sp_use_grad(false);
    model_logits(&m, sp_select(model_states(&m, state->inputs[0], (pass){0}, NULL), 1, -1));
}

static void measure_decoding(lm_problem problem, bench_options options) {
    options.graph = false;  // the decoder has a step of its own
    bench_line line = {"lm",
                       problem.sparse ? "spool blocks" : "spool dense",
                       .runs = DECODING_RUNS,
                       &problem,
                       prepare_decoding,
                       step_decoding,
                       TOKENS_A_RUN};
    snprintf(line.shape, sizeof line.shape, "decode %s after %d", sp_dtype_name(problem.dtype), (int)problem.tokens);
    measure(&line, &options);
}

void bench_lm(const bench_options *options) {
    measure_decoding((lm_problem){32, SP_F32, false}, *options);
    measure_decoding((lm_problem){32, SP_BF16, false}, *options);
    for (int sparse = 0; sparse < 2 && options->gpu; sparse++)
        measure_decoding((lm_problem){32768, SP_BF16, sparse}, *options);
    for (int i = 0; i < 4; i++) {
        const bool trains = i < 2;
        const lm_problem problem = {(trains ? 8192 : 32768) / (options->gpu ? 1 : 16), SP_F32, i % 2};
        bench_line line = {"lm",
                           problem.sparse ? "spool blocks" : "spool dense",
                           .runs = 3,
                           &problem,
                           trains ? prepare_training : make_model,
                           trains ? step_training : step_forward,
                           1,
                           .slow = !options->gpu};
        snprintf(line.shape, sizeof line.shape, "%s %d", trains ? "train" : "forward", (int)problem.tokens);
        measure(&line, options);
    }
}
