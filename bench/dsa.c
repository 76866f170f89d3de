// Sparse attention: selection from factors, attention and its backward pass; alone and in the block.
#include <inttypes.h>
#include <stdio.h>

#include "bench/bench.h"

typedef struct {
    int64_t batch, tokens;
} size;

// ---- The op ----

typedef enum {
    RANDOM,
    SKEWED,  // every query ranks the keys alike, so all pick the same few
    TIED,
    RISING  // each key scores more than the one before it
} score_pattern;

// Zeros stand for the default config.
typedef struct {
    const char *name;
    int64_t heads, kv_heads, key_width, value_width, topk;
    score_pattern scores;
    bool causal, selector_loss, deterministic, f32, selection_alone;
    bool tiny, forward_alone;
    bool dense;  // topk covers the keys, so the dense kernel runs
} variant;

typedef struct {
    size size;
    variant variant;
} dsa_problem;

enum { Q, K, V, SQ, SK };

static sp_tensor *rising_factors(sp_shape shape, sp_dtype dtype) {
    // A position's digits in base 32 are exact in bf16, and so are those digits times their place values.
    sp_tensor *positions = sp_unsqueeze(sp_arange(0, shape.size[1], 1), 1), *factors = sp_full(shape, 0, dtype);
    for (int64_t feature = 0, place = 1; place < shape.size[1]; feature++, place *= 32) {
        sp_tensor *digits = sp_remainder(sp_floor_div(positions, sp_integer(place)), sp_integer(32));
        sp_copy_into(sp_slice(factors, 2, feature, feature + 1), sp_mul(digits, sp_integer(place)));
    }
    return factors;
}

static sp_tensor *selector_factors(score_pattern scores, int input, sp_shape shape, sp_dtype dtype) {
    sp_scope scope = sp_scope_open();
    sp_tensor *factors = scores == RANDOM || (scores == SKEWED && input == SK) ? random_values(shape, dtype)
                         : scores == RISING && input == SK                     ? rising_factors(shape, dtype)
                                                                               : sp_full(shape, 1, dtype);
    return sp_scope_return(scope, factors);
}

static void prepare_dsa(bench_state *state, const bench_options *options) {
    const dsa_problem *problem = state->problem;
    const variant *v = &problem->variant;
    int64_t batch = problem->size.batch, tokens = problem->size.tokens;
    sp_dtype dtype = v->f32 ? SP_F32 : options->dtype;
    sp_use_deterministic(v->deterministic);
    for (int input = SQ; input <= SK; input++) {
        sp_shape shape = SP_SHAPE(batch, tokens, sp_dsa_defaults(1).score_dim);
        state->inputs[input] = sp_set_requires_grad(selector_factors(v->scores, input, shape, dtype), v->selector_loss);
    }
    if (v->selection_alone) return;
    // q lies as a projection leaves it, with a token's heads side by side.
    state->inputs[Q] = random_leaf(SP_SHAPE(batch, tokens, v->heads, v->key_width), dtype);
    state->inputs[K] = random_leaf(SP_SHAPE(batch, v->kv_heads, tokens, v->key_width), dtype);
    state->inputs[V] = random_leaf(SP_SHAPE(batch, v->kv_heads, tokens, v->value_width), dtype);
    state->upstreams[0] = random_values(SP_SHAPE(batch, tokens, v->heads * v->value_width), dtype);
    state->upstreams[1] = sp_ones(SP_NO_AXES);
}

static void step_dsa(const bench_state *state) {
    const variant *v = &((const dsa_problem *)state->problem)->variant;
    sp_dsa_options options = sp_dsa_options_defaults(v->topk);
    options.sq = state->inputs[SQ];
    options.sk = state->inputs[SK];
    options.causal = v->causal;
    options.return_loss = v->selector_loss;
    if (v->selection_alone) {
        sp_dsa_select(options);
        return;
    }
    sp_use_grad(!v->forward_alone);
    sp_tensor *q = sp_transpose(state->inputs[Q], 1, 2);
    sp_dsa_result result = sp_dsa_attention_with(q, state->inputs[K], state->inputs[V], options);
    sp_tensor *outputs[] = {result.out, result.selector_loss};
    int count = v->selector_loss ? 2 : 1;
    if (!v->forward_alone) sp_backward_from((sp_tensors){count, outputs}, (sp_tensors){count, state->upstreams});
}

static void measure_dsa(const char *workload, size size, variant v, const bench_options *options) {
    sp_dsa_config defaults = sp_dsa_defaults(1);
    if (!v.heads) v.heads = defaults.n_heads;
    if (!v.kv_heads) v.kv_heads = defaults.n_kv_heads;
    if (!v.key_width) v.key_width = defaults.dsa_dim + defaults.dsa_tail_dim;
    if (!v.value_width) v.value_width = defaults.dsa_dim;
    if (!v.topk) v.topk = v.dense ? size.tokens : defaults.topk;
    dsa_problem problem = {size, v};
    const char *peer = v.selection_alone ? "spool selection alone" : v.dense ? "spool dense" : "spool";
    bench_line line = {workload, peer, .runs = 5, &problem, prepare_dsa, step_dsa};
    line.steps_a_run = v.tiny ? 200 : 0;
    line.slow = v.dense && size.tokens >= 32768;
    if (line.slow) line.runs = size.tokens > 65536 ? 1 : 3;
    snprintf(line.shape, sizeof line.shape, "%" PRId64 "x%" PRId64 "%s%s", size.batch, size.tokens, v.name ? " " : "",
             v.name ? v.name : "");
    measure(&line, options);
}

void bench_dsa(const bench_options *options) {
    static const size on_gpu[] = {{32, 1024}, {8, 4096}, {1, 32768}, {1, 131072}}, on_cpu[] = {{4, 1024}, {1, 4096}};
    for (int i = 0; i < (options->gpu ? COUNT_OF(on_gpu) : COUNT_OF(on_cpu)); i++) {
        size size = options->gpu ? on_gpu[i] : on_cpu[i];
        measure_dsa("dsa", size, (variant){.selection_alone = true}, options);
        measure_dsa("dsa", size, (variant){0}, options);
    }
}

// So little work that the time is that of a call.
void bench_tiny(const bench_options *options) {
    measure_dsa("tiny", (size){1, 16}, (variant){"forward", .topk = 8, .tiny = true, .forward_alone = true}, options);
    measure_dsa("tiny", (size){1, 16}, (variant){.topk = 8, .tiny = true}, options);
}

// Sparse against dense as the context grows. A batch has a fixed number of tokens, until one context holds more.
void bench_scaling(const bench_options *options) {
    int64_t batch_tokens = options->gpu ? 32768 : 2048, longest = options->gpu ? 131072 : 4096;
    for (int64_t tokens = 128; tokens <= longest; tokens *= 2) {
        size size = {tokens < batch_tokens ? batch_tokens / tokens : 1, tokens};
        measure_dsa("scaling", size, (variant){0}, options);
        measure_dsa("scaling", size, (variant){.dense = true}, options);
    }
}

static const variant VARIANTS[] = {
    {.name = "default"},
    {"causal", .causal = true},
    {"skewed", .scores = SKEWED},
    {"tied", .scores = TIED},
    {"rising", .scores = RISING},
    {"selector loss", .selector_loss = true},
    {"deterministic", .deterministic = true},
    {"deterministic skewed", .deterministic = true, .scores = SKEWED},
    {"f32", .f32 = true},
    {"heads 4/1", .heads = 4},
    {"heads 16/1", .heads = 16},
    {"heads 64/1", .heads = 64},
    {"heads 32/8", .heads = 32, .kv_heads = 8},
    {"heads 12/4", .kv_heads = 4},
    {"heads 12/12", .kv_heads = 12},
    {"widths 48/32", .key_width = 48, .value_width = 32},
    {"widths 64/64", .key_width = 64, .value_width = 64},
    {"widths 128/128", .key_width = 128},
    {"widths 192/128", .key_width = 192},
    {"topk 16", .topk = 16},
    {"topk 256", .topk = 256},
    {"topk 2048", .topk = 2048},
    {"default", .selection_alone = true},
    {"causal", .selection_alone = true, .causal = true},
    {"tied", .selection_alone = true, .scores = TIED},
    {"rising", .selection_alone = true, .scores = RISING},
    {"f32", .selection_alone = true, .f32 = true},
    {"topk 256", .selection_alone = true, .topk = 256},
    {"topk 2048", .selection_alone = true, .topk = 2048},
};

void bench_dsa_variants(const bench_options *options) {
    for (int i = 0; i < COUNT_OF(VARIANTS); i++) {
        if (!options->gpu && (VARIANTS[i].f32 || VARIANTS[i].deterministic)) continue;  // the CPU's default is both
        measure_dsa("dsa-variants", (size){1, options->gpu ? 32768 : 4096}, VARIANTS[i], options);
    }
}

// ---- The default block at hidden 768: f32 parameters, mixed precision on a GPU, no selector loss ----

enum { HIDDEN = 768 };

static void prepare_block(bench_state *state, const bench_options *options) {
    const size *size = state->problem;
    state->object = sp_dsa_block_new(NULL, "block", sp_dsa_defaults(HIDDEN));
    state->module = sp_module_of(state->object);
    state->inputs[0] = random_leaf(SP_SHAPE(size->batch, size->tokens, HIDDEN), SP_F32);
    state->upstreams[0] = random_values(SP_SHAPE(size->batch, size->tokens, HIDDEN), SP_F32);
    sp_use_mixed_precision(options->gpu || options->mixed);
}

static void step_block(const bench_state *state) {
    // In training the weights change between steps, so each step pays for casting them to bf16, as the peer's does.
    for (int i = 0; sp_current_device() != SP_WEBGPU && i < sp_module_parameter_count(state->module); i++)
        sp_mutable_data(sp_module_parameter(state->module, i));
    backward_from(sp_dsa_block_forward(state->object, state->inputs[0]), state->upstreams[0]);
}

void bench_block(const bench_options *options) {
    static const size on_gpu[] = {{32, 1024}, {1, 32768}}, on_cpu[] = {{1, 2048}};
    for (int i = 0; i < (options->gpu ? COUNT_OF(on_gpu) : COUNT_OF(on_cpu)); i++) {
        const size *size = options->gpu ? &on_gpu[i] : &on_cpu[i];
        bench_line line = {"block", "spool", .runs = 5, size, prepare_block, step_block};
        snprintf(line.shape, sizeof line.shape, "%" PRId64 "x%" PRId64, size->batch, size->tokens);
        measure(&line, options);
    }
}
