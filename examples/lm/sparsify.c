// lm sparsify: gives each block of a frozen model a selector, and teaches it which keys the block's attention weighs.
#include <inttypes.h>
#include <math.h>

#include "../cli/input.h"
#include "../huggingface/tokenizer.h"
#include "commands.h"
#include "folder_training.h"

#define FINAL_RATE_FACTOR 0.05
#define BIAS_RATE_FACTOR 10

// The model's forward pass is the larger cost, so each window serves several steps of each selector.
enum { STEPS_A_WINDOW = 3, QUERIES_A_STEP = 256, WARMUP_WINDOWS = 2 };
enum { DEFAULT_SECONDS = 900, DEFAULT_CONTEXT = 2048, DEFAULT_HELD_OUT = 30000 };

typedef struct {
    const char *model, *text, *encoding, *out;
    training_options training;
    int64_t context, topk, key_block, held_out, seed;
    double rate;
    bool every_step;
} options;

// ---- The steps ----

// The blocks' inputs differ much in size, so the matrices' rate is per standard deviation of theirs.
static void fit_rates(const selector *s, sp_optimizer *optimizer, sp_tensor *normed) {
    sp_tensor *x = sp_cast(sp_select(normed, 0, 0), SP_F32), *centred = sp_sub(x, sp_mean(x, 0));
    const double variance = sp_item(sp_ranks_sum(sp_mean(sp_mul(centred, centred), SP_ALL_AXES))) / sp_rank_count();
    for (int i = 0; i < sp_module_parameter_count(s->module); i++) {
        const sp_tensor *parameter = sp_module_parameter(s->module, i);
        sp_optimizer_tune(optimizer, parameter,
                          sp_ndim(parameter) == 2 ? 1 / sqrt(fmax(variance, 1e-4)) : BIAS_RATE_FACTOR, 0);
    }
}

// Returns the loss from before the steps, when the selector had not met this window.
static sp_tensor *teach(const selector *s, sp_optimizer *optimizer, attention_inputs in) {
    sp_tensor *first_loss = NULL;
    fit_rates(s, optimizer, in.normed);
    for (int step = 0; step < STEPS_A_WINDOW; step++) {
        sp_scope scope = sp_scope_open();
        sp_use_grad(true);
        sp_tensor *loss = selector_sampled_loss(s, in, QUERIES_A_STEP);
        sp_check_finite(loss, "the loss");
        sp_ranks_backward(s->module, loss);
        sp_optimizer_step(optimizer);  // the other selectors have no gradients, so they stay as they are
        sp_zero_grad(s->module);
        if (!step) sp_keep(first_loss = sp_detach(loss));
        sp_scope_close(scope);
    }
    return first_loss;
}

// Runs the dense model on tokens [1, N], and teaches each selector on the way. Returns the mean of their losses.
static double take_step(const model *m, sp_optimizer *optimizer, sp_tensor *tokens) {
    pass p = {.attention = ATTEND_DENSE};
    sp_tensor *x = NULL, *sum = sp_number(0);
    sp_swap_state(&x, model_embed(m, tokens, &p));
    for (int i = 0; i < m->config.layers && !sp_error(); i++) {
        sp_scope scope = sp_scope_open();
        const block *b = &m->blocks[i];
        const attention_inputs in = block_attention_inputs(b, x, &p);
        sp_keep(sum = sp_add(sum, teach(&b->selector, optimizer, in)));
        if (i + 1 < m->config.layers) sp_swap_state(&x, block_output(b, x, in, &p));
        sp_scope_close(scope);
    }
    sp_release(x);
    return sp_item(sum) / (double)m->config.layers;
}

static void train_steps(const model *m, training_loop *loop, sp_tensor *text, const options *o) {
    double sum = 0, count = 0;
    while (training_continues(loop)) {
        sp_scope scope = sp_scope_open();
        sp_use_grad(false);
        const sp_run *at = &loop->state;
        sp_optimizer_set_rate(at->optimizer, o->rate * sp_warmup_schedule(at->step, WARMUP_WINDOWS) *
                                                 sp_cosine_schedule(at->progress, FINAL_RATE_FACTOR));
        sp_tensor *start = sp_randint(SP_SHAPE(1, 1), 0, sp_numel(text) - o->context + 1);
        sp_tensor *tokens = sp_index_select(text, 0, sp_add(start, sp_arange(0, o->context, 1)));
        sum += take_step(m, at->optimizer, tokens);
        count++;
        sp_scope_close(scope);
        if (!training_advance(loop)) continue;
        training_report(loop, &(double){sum / count});
        sum = count = 0;
    }
}

// ---- The command ----

static bool report_perplexities(const language_model *lm, sp_tensor *held_out, const options *o) {
    const struct {
        attention_kind attention;
        const char *name;
    } kinds[] = {{ATTEND_DENSE, "dense"}, {ATTEND_SELECTED, "selector"}, {ATTEND_WINDOW, "sliding window"}};
    printf("scoring the %" PRId64 " tokens that were held out\n", sp_numel(held_out));
    double dense = 0;
    for (int i = 0; i < 3 && fflush(stdout) == 0; i++) {
        const double loss = language_model_loss(lm, held_out, o->context, kinds[i].attention);
        if (sp_error()) return false;
        if (!i) dense = loss;
        printf(i ? "%-16sperplexity %.3f  %+.2f%%\n" : "%-16sperplexity %.3f\n", kinds[i].name, exp(loss),
               100 * expm1(loss - dense));
    }
    return true;
}

static bool check_outputs(const options *o) {
    output_list outputs = {0};
    return training_add_log(&o->training, &outputs) && language_model_add_outputs(&outputs, o->out) &&
           outputs_check_input(&outputs, o->text) && language_model_check_source(&outputs, o->model, NULL);
}

// Selectors that the model already has go on from their weights.
static void set_up_selectors(model *m, const options *o) {
    if (m->selectors) {
        m->selector_config = selector_config_for(m->selector_config.width, o->topk, o->key_block);
        return;
    }
    const int64_t key_width = m->config.kv_heads * m->config.head_width;
    const int64_t width = key_width < SELECTOR_WIDTH ? key_width + key_width % 2 : SELECTOR_WIDTH;
    model_add_selectors(m, selector_config_for(width, o->topk, o->key_block));
}

// A checkpoint holds only the selectors, so the model that they learn from counts as data.
static data_hash hash_of(const model *m, sp_tensor *text) {
    uint64_t hash = hash_tensor(0, text);
    for (int i = 0; i < m->weight_count; i++) hash = hash_tensor(hash, sp_module_parameter(m->root, i));
    return (data_hash){.whole = hash};
}

static bool sparsify(language_model *lm, void *given) {
    options *o = given;
    sp_seed(sp_rank_seed((uint64_t)o->seed));
    if ((sp_rank() == 0 && !check_outputs(o)) || !language_model_load(lm, o->model, SP_F32) ||
        !language_model_check_context(lm, o->context))
        return false;
    const int64_t positions = lm->model.config.positions;
    if (!o->context) o->context = positions < DEFAULT_CONTEXT ? positions : DEFAULT_CONTEXT;
    if (o->topk >= o->context)
        return sp_fail("--topk must be below --context, which is %" PRId64 ", or there is nothing to choose",
                       o->context);
    sp_tensor *text =
        language_model_check_tokens(lm, encode_file(&lm->vocabulary, o->text, o->encoding), input_name(o->text));
    if (!text) return false;
    const int64_t tokens = sp_numel(text);
    if (o->held_out < 0) o->held_out = tokens / 2 < DEFAULT_HELD_OUT ? tokens / 2 : DEFAULT_HELD_OUT;
    if (tokens - o->held_out < o->context) {
        return sp_fail("%s: too short: its %" PRId64 " tokens are less than --context %" PRId64
                       " and --held-out-tokens %" PRId64,
                       input_name(o->text), tokens, o->context, o->held_out);
    }
    sp_tensor *training_text = sp_slice(text, 0, 0, tokens - o->held_out);

    model *m = &lm->model;
    set_up_selectors(m, o);
    sp_adamw_config adamw = sp_adamw_defaults(o->rate);
    adamw.beta2 = 0.99;
    const training_parts parts = {
        .model = m->selectors,
        .optimizer = sp_adamw_new(m->selectors, adamw),
        .data_hash = hash_of(m, training_text),
        .metrics = {{"loss", "loss %.4f"}},
        .every_step = o->every_step,
        .out = o->out,
        .out_is_folder = true,
    };
    if (sp_error()) return false;
    printf("training selectors of %" PRId64 " parameters on %" PRId64 " tokens, %" PRId64 " a step (%s)\n",
           sp_module_numel(m->selectors), sp_numel(training_text), o->context, command_settings());
    training_loop loop = training_begin(&o->training, parts);
    train_steps(m, &loop, training_text, o);
    if (!folder_training_end(&loop, lm)) return false;
    return !loop.is_rank_zero || !loop.schedule_done || o->held_out < 2 ||
           report_perplexities(lm, sp_slice(text, 0, -o->held_out, SP_END), o);
}

// Returns what is wrong with the flags, or NULL.
static const char *complete_options(options *o) {
    if (!o->model) return "--model is needed";
    if (!o->text) return "--text is needed";
    if (!o->out) return "--out is needed";
    if (o->training.seconds == 0 && !o->training.steps) o->training.seconds = DEFAULT_SECONDS;
    const bool fits = o->topk % o->key_block == 0 && o->topk >= 2 * o->key_block;
    return fits ? NULL : "--topk counts tokens, so it must be a multiple of --key-block, and at least twice that";
}

int sparsify_command(int argc, char **argv) {
    options o = {.training = TRAINING_DEFAULTS, .topk = 256, .key_block = 1, .held_out = -1, .rate = 1e-3};
    const flag flags[] = {
        MODEL_FLAG(&o.model),
        {"--text", "FILE", "long documents; - for standard input", .text = &o.text},
        ENCODING_FLAG(&o.encoding),
        {"--out", "DIR", "the folder for the model with its selectors", .text = &o.out},
        {"--context", "N", "tokens in a window (default up to 2048)", .integer = &o.context, .min = 3, .max = 1 << 24},
        {"--topk", "N", "the tokens that a query attends to", .integer = &o.topk, .min = 2, .max = 1 << 24},
        {"--key-block", "N", "choose them in blocks of this many", .integer = &o.key_block, .min = 1, .max = 1 << 24},
        {"--seconds", "S", "how long to train, without the scoring (default 900)", .real = &o.training.seconds,
         .min = 0.001, .max = 1e9},
        {"--steps", "N", "or on how many windows", .integer = &o.training.steps, .min = 1, .max = 1e12},
        {"--held-out-tokens", "N", "the last tokens, which are only scored (default 30000, or half the text)",
         .integer = &o.held_out, .max = 1e12},
        {"--lr", "RATE", "the peak learning rate", .real = &o.rate, .min = 1e-9, .max = 10},
        {"--every-step", NULL, "print each step's loss", .on = &o.every_step},
        {"--seed", "N", "for the windows", .integer = &o.seed, .max = MAX_SEED},
        TRAINING_FLAGS(&o.training),
        {0},
    };
    const flag_command command = {
        "lm sparsify", "--model DIR --text FILE --out DIR [FLAG]...",
        "Trains a selector of keys for each layer, and leaves the model as it is. Then prints the held-out\n"
        "perplexity of dense attention, of the selectors, and of a sliding window with as many keys.",
        flags, NULL};
    int status = 0;
    if (!flags_read(&command, argc, argv, &status) || !training_read_flags(&o.training, &command, argc, argv, &status))
        return status;
    const char *problem = complete_options(&o);
    return problem ? flags_refuse(&command, problem) : folder_training_main(&o.training, sparsify, &o);
}
