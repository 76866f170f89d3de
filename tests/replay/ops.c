// What each op name of a case means.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "tests/replay/replay.h"

sp_tensor *optional_input(const replay_case *c, const char *name) {
    for (int i = 0; i < sp_archive_count(c->file); i++) {
        if (strcmp(sp_archive_name(c->file, i), name) == 0) return c->inputs[i];
    }
    return NULL;
}

static sp_tensor *input(const replay_case *c, const char *name) {
    sp_tensor *x = optional_input(c, name);
    return x ? x : sp_fail("the case lacks the tensor \"%s\"", name);
}

static const char *text(const replay_case *c, const char *name) {
    const char *value = sp_archive_text(c->file, name);
    if (!value) sp_fail("the case lacks the attribute \"%s\"", name);
    return value ? value : "";
}

static double real(const replay_case *c, const char *name) {
    const char *start = text(c, name);
    char *end;
    double value = strtod(start, &end);
    if (end == start || *end) sp_fail("the attribute \"%s\" is no number: \"%s\"", name, start);
    return value;
}

static int integer(const replay_case *c, const char *name) {
    double value = real(c, name);
    if (value == trunc(value) && fabs(value) <= INT32_MAX) return (int)value;
    sp_fail("the attribute \"%s\" is no 32-bit integer: %g", name, value);
    return 0;
}

static double real_or(const replay_case *c, const char *name, double fallback) {
    return sp_archive_text(c->file, name) ? real(c, name) : fallback;
}

static int64_t integer_or(const replay_case *c, const char *name, int64_t fallback) {
    return sp_archive_text(c->file, name) ? integer(c, name) : fallback;
}

static sp_tensor *gelu(replay_case *c) {
    const char *form = text(c, "approximate");
    if (strcmp(form, "tanh") == 0) return sp_gelu_tanh(input(c, "x"));
    return strcmp(form, "none") == 0 ? sp_gelu(input(c, "x")) : sp_fail("no GELU has the form \"%s\"", form);
}

static sp_tensor *linear(replay_case *c) {
    return sp_apply_linear(input(c, "x"), input(c, "weight"), optional_input(c, "bias"));
}

static sp_tensor *layer_norm(replay_case *c) {
    return sp_apply_layer_norm(input(c, "x"), input(c, "weight"), input(c, "bias"), real(c, "eps"));
}

static sp_tensor *rms_norm(replay_case *c) {
    return sp_apply_rms_norm(input(c, "x"), input(c, "weight"), real(c, "eps"));
}

static sp_tensor *topk(replay_case *c) { return sp_topk(input(c, "x"), integer(c, "k"), integer(c, "axis"), &c->out1); }

static sp_tensor *cross_entropy(replay_case *c) {
    sp_cross_entropy_options options = sp_cross_entropy_options_defaults();
    options.weight = optional_input(c, "class_weight");
    options.label_smoothing = real_or(c, "smoothing", 0);
    if (integer_or(c, "each", false)) options.reduction = SP_REDUCE_NONE;
    return sp_cross_entropy_with(input(c, "logits"), input(c, "target"), options);
}

static sp_tensor *bce_with_logits(replay_case *c) {
    return sp_bce_with_logits(input(c, "logits"), input(c, "target"), SP_REDUCE_MEAN);
}

static sp_tensor *huber(replay_case *c) {
    return sp_huber_loss(input(c, "prediction"), input(c, "target"), real(c, "delta"), SP_REDUCE_MEAN);
}

static sp_tensor *var(replay_case *c) {
    sp_var_options options = sp_var_options_defaults(SP_SHAPE(integer(c, "axis")));
    options.correction = real(c, "correction");
    return sp_var_with(input(c, "x"), options);
}

static sp_tensor *slice_scatter(replay_case *c) {
    int axis = integer(c, "axis");
    int64_t start = integer(c, "start"), stop = start + sp_size(input(c, "source"), axis);
    return sp_slice_scatter(input(c, "x"), input(c, "source"), axis, start, stop, 1);
}

static sp_tensor *pad(replay_case *c) {
    const char *const modes[] = {"constant", "reflect", "replicate", "circular"};
    int axis = integer(c, "axis");
    sp_tensor *x = sp_transpose(input(c, "x"), axis, -1);
    for (sp_pad_mode mode = SP_PAD_CONSTANT; mode <= SP_PAD_CIRCULAR; mode++) {
        if (strcmp(text(c, "mode"), modes[mode]) != 0) continue;
        return sp_transpose(sp_pad(x, SP_SHAPE(integer(c, "before"), integer(c, "after")), mode, 0), axis, -1);
    }
    return sp_fail("no padding has the mode \"%s\"", text(c, "mode"));
}

// One step for each grads[i].
static sp_tensor *adamw(replay_case *c) {
    sp_module *module = sp_module_new(NULL, "model");
    sp_tensor *parameter = sp_module_add_parameter(module, "param", sp_clone(sp_detach(input(c, "param"))));
    sp_tensor *grads = sp_detach(input(c, "grads"));
    sp_adamw_config config = sp_adamw_defaults(real(c, "lr"));
    config.beta1 = real(c, "beta1");
    config.beta2 = real(c, "beta2");
    config.eps = real(c, "eps");
    config.weight_decay = real(c, "weight_decay");
    sp_optimizer *optimizer = sp_adamw_new(module, config);
    for (int64_t step = 0; !sp_error() && step < sp_size(grads, 0); step++) {
        sp_set_grad(parameter, sp_select(grads, 0, step));
        sp_optimizer_step(optimizer);
    }
    return sp_detach(parameter);
}

static sp_tensor *attention(replay_case *c) {
    sp_attention_options options = sp_attention_options_defaults();
    options.scale = real_or(c, "scale", options.scale);
    options.causal = integer_or(c, "causal", false);
    options.mask = optional_input(c, "mask");
    options.key_start = optional_input(c, "key_start");
    options.key_end = optional_input(c, "key_end");
    if (integer_or(c, "return_lse", false)) options.lse = &c->out1;
    return sp_attention_with(input(c, "q"), input(c, "k"), input(c, "v"), options);
}

static sp_dsa_options dsa_options(const replay_case *c) {
    sp_dsa_options options = sp_dsa_options_defaults(integer(c, "topk"));
    options.scores = optional_input(c, "scores");
    options.sq = optional_input(c, "sq");
    options.sk = optional_input(c, "sk");
    options.scale = real_or(c, "scale", options.scale);
    options.sw = optional_input(c, "sw");
    options.causal = integer_or(c, "causal", false);
    options.key_start = optional_input(c, "key_start");
    options.key_end = optional_input(c, "key_end");
    options.recent = integer_or(c, "recent", options.recent);
    options.sinks = integer_or(c, "sinks", options.sinks);
    options.key_block = integer_or(c, "key_block", options.key_block);
    options.return_lse = integer_or(c, "return_lse", false);
    return options;
}

static sp_tensor *dsa_attention(replay_case *c) {
    sp_tensor *k = input(c, "k"), *v = optional_input(c, "v");
    if (!v) v = sp_slice(k, -1, 0, integer(c, "value_width"));
    sp_dsa_result result = sp_dsa_attention_with(input(c, "q"), k, v, dsa_options(c));
    c->out1 = result.lse;
    return result.out;
}

static sp_tensor *dsa_weights(replay_case *c) {
    sp_dsa_options options = dsa_options(c);
    options.return_weights = options.return_indices = true;
    sp_dsa_result result = sp_dsa_attention_with(input(c, "q"), input(c, "k"), input(c, "v"), options);
    c->out1 = result.indices;
    return result.weights;
}

static sp_tensor *rotary(replay_case *c) {
    sp_tensor *frequencies = input(c, "frequencies");
    sp_rotary_options options = sp_rotary_options_defaults(2 * sp_numel(frequencies));
    options.positions = input(c, "positions");
    options.frequencies = frequencies;
    options.interleaved = integer_or(c, "interleaved", false);
    return sp_rotary_with(input(c, "x"), options);
}

static sp_tensor *selector_loss(replay_case *c) {
    return sp_dsa_selector_loss(input(c, "q"), input(c, "k"), dsa_options(c));
}

static sp_dsa_config dsa_config(const replay_case *c) {
    sp_dsa_config config = sp_dsa_defaults(sp_size(input(c, "x"), -1));
    config.n_heads = integer_or(c, "n_heads", config.n_heads);
    config.n_kv_heads = integer_or(c, "n_kv_heads", config.n_kv_heads);
    config.dsa_dim = integer_or(c, "dsa_dim", config.dsa_dim);
    config.dsa_tail_dim = integer_or(c, "dsa_tail_dim", config.dsa_tail_dim);
    config.score_dim = integer_or(c, "score_dim", config.score_dim);
    config.topk = integer_or(c, "topk", config.topk);
    config.mlp_ratio = real_or(c, "mlp_ratio", config.mlp_ratio);
    config.layer_norm_eps = real_or(c, "layer_norm_eps", config.layer_norm_eps);
    config.causal = integer_or(c, "causal", config.causal);
    config.rope_base = real_or(c, "rope_base", config.rope_base);
    config.score_heads = integer_or(c, "score_heads", config.score_heads);
    config.recent = integer_or(c, "recent", config.recent);
    config.sinks = integer_or(c, "sinks", config.sinks);
    config.key_block = integer_or(c, "key_block", config.key_block);
    return config;
}

// The inputs with dotted names are the block's checkpoint.
static sp_tensor *dsa_block(replay_case *c) {
    sp_dsa_block *block = sp_dsa_block_new(NULL, "block", dsa_config(c));
    sp_archive *weights = sp_archive_new();
    for (int i = 0; i < sp_archive_count(c->file); i++) {
        const char *name = sp_archive_name(c->file, i);
        if (!strchr(name, '.')) continue;
        sp_archive_add(weights, name, c->inputs[i]);
        c->inputs[i] = sp_module_get(sp_module_of(block), name);
    }
    sp_archive_restore_module(weights, sp_module_of(block), sp_restore_options_defaults());
    sp_dsa_block_options options = sp_dsa_block_options_defaults();
    options.context = optional_input(c, "context");
    options.key_start = optional_input(c, "key_start");
    options.key_end = optional_input(c, "key_end");
    options.return_loss = true;
    sp_dsa_result result = sp_dsa_block_forward_with(block, input(c, "x"), options);
    c->out1 = result.selector_loss;
    return result.out;
}

static sp_tensor *grid_rho(replay_case *c) {
    sp_grid_config config = sp_grid_defaults(integer(c, "height"), integer(c, "width"));
    config.radius = integer(c, "radius");
    config.diagonals = integer(c, "diagonals");
    config.self_edges = integer(c, "self_edges");
    sp_grid_result result = sp_grid_memory(sp_grid_plan_new(config), input(c, "q"), input(c, "v"),
                                           optional_input(c, "rho"), input(c, "decay"));
    c->out1 = result.state;
    return result.out;
}

// One number for both axes, or one for each with a comma between. `pair` keeps its values if the case has none.
static void read_pair(const replay_case *c, const char *name, int64_t pair[2]) {
    const char *given = sp_archive_text(c->file, name);
    char *end = NULL;
    if (!given) return;
    pair[0] = pair[1] = strtoll(given, &end, 10);
    if (end != given && *end == ',' && end[1]) pair[1] = strtoll(end + 1, &end, 10);
    if (end == given || *end) sp_fail("the attribute \"%s\" is not one or two integers: \"%s\"", name, given);
}

static sp_tensor *conv(replay_case *c) {
    sp_conv_options options = sp_conv_options_defaults(1, 0);
    read_pair(c, "stride", options.stride);
    read_pair(c, "padding", options.padding);
    read_pair(c, "dilation", options.dilation);
    read_pair(c, "output_padding", options.output_padding);
    options.groups = integer_or(c, "groups", 1);
    sp_tensor *x = input(c, "x"), *weight = input(c, "weight"), *bias = optional_input(c, "bias");
    return (strcmp(text(c, "op"), "conv") == 0 ? sp_apply_conv : sp_apply_conv_transpose)(x, weight, bias, options);
}

static sp_tensor *pool(replay_case *c) {
    sp_pool_options options = sp_pool_options_defaults(0, 0, 0);
    read_pair(c, "kernel_size", options.kernel_size);
    read_pair(c, sp_archive_text(c->file, "stride") ? "stride" : "kernel_size", options.stride);
    read_pair(c, "padding", options.padding);
    return (strcmp(text(c, "op"), "max_pool") == 0 ? sp_max_pool_with : sp_avg_pool_with)(input(c, "x"), options);
}

// The second result is the running mean and variance afterwards.
static sp_tensor *batch_norm(replay_case *c) {
    sp_batch_norm_options options = sp_batch_norm_options_defaults(integer(c, "training"));
    options.momentum = real(c, "momentum");
    options.eps = real(c, "eps");
    options.running_mean = sp_detach(input(c, "running_mean"));
    options.running_var = sp_detach(input(c, "running_var"));
    sp_tensor *out =
        sp_apply_batch_norm(input(c, "x"), optional_input(c, "weight"), optional_input(c, "bias"), options);
    c->out1 = sp_stack(SP_TENSORS(options.running_mean, options.running_var), 0);
    return out;
}

// Each op has one of the three functions.
static const struct {
    const char *name;
    sp_tensor *(*run)(replay_case *c);
    sp_tensor *(*along_axis)(sp_tensor *x, int axis);
    sp_tensor *(*binary)(sp_tensor *first, sp_tensor *second);
    const char *first, *second;
} OPS[] = {
    {"add", .binary = sp_add, "a", "b"},
    {"mul", .binary = sp_mul, "a", "b"},
    {"div", .binary = sp_div, "a", "b"},
    {"matmul", .binary = sp_matmul, "a", "b"},
    {"embedding", .binary = sp_apply_embedding, "weight", "index"},
    {"sum", .along_axis = sp_sum},
    {"mean", .along_axis = sp_mean},
    {"softmax", .along_axis = sp_softmax},
    {"log_softmax", .along_axis = sp_log_softmax},
    {"cumsum", .along_axis = sp_cumsum},
    {"logsumexp", .along_axis = sp_logsumexp},
    {"var", .run = var},
    {"pad", .run = pad},
    {"slice_scatter", .run = slice_scatter},
    {"cross_entropy", .run = cross_entropy},
    {"bce_with_logits", .run = bce_with_logits},
    {"huber", .run = huber},
    {"gelu", .run = gelu},
    {"linear", .run = linear},
    {"layer_norm", .run = layer_norm},
    {"rms_norm", .run = rms_norm},
    {"topk", .run = topk},
    {"adamw", .run = adamw},
    {"attention", .run = attention},
    {"dsa_attention", .run = dsa_attention},
    {"dsa_weights", .run = dsa_weights},
    {"rotary", .run = rotary},
    {"selector_loss", .run = selector_loss},
    {"dsa_block", .run = dsa_block},
    {"grid_rho", .run = grid_rho},
    {"conv", .run = conv},
    {"conv_transpose", .run = conv},
    {"max_pool", .run = pool},
    {"avg_pool", .run = pool},
    {"batch_norm", .run = batch_norm},
};

void run_op(replay_case *c) {
    const char *name = text(c, "op");
    for (size_t i = 0; i < sizeof OPS / sizeof *OPS; i++) {
        if (strcmp(name, OPS[i].name) != 0) continue;
        if (OPS[i].run) c->out = OPS[i].run(c);
        if (OPS[i].along_axis) c->out = OPS[i].along_axis(input(c, "x"), integer(c, "axis"));
        if (OPS[i].binary) c->out = OPS[i].binary(input(c, OPS[i].first), input(c, OPS[i].second));
        return;
    }
    sp_fail("no op is named \"%s\"", name);
}
