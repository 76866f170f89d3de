// lm train: AdamW on windows of a text, from a folder's weights or from random ones.
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "../cli/input.h"
#include "../huggingface/added_tokens.h"
#include "../huggingface/files.h"
#include "../huggingface/tokenizer.h"
#include "../training/metrics.h"
#include "../training/windows.h"
#include "commands.h"
#include "documents.h"
#include "folder_training.h"

#define FINE_TUNING_RATE 5e-5
#define ADAPTER_RATE 5e-4
#define NEW_MODEL_RATE 6e-4
#define FINAL_RATE_FACTOR 0.1
#define MAX_GRADIENT_NORM 1.0

enum { DEFAULT_STEPS = 100 };

typedef struct {
    const char *model, *tokenizer, *text, *encoding, *out;
    model_config config;  // of a new model
    training_options training;
    int64_t batch, context, warmup, seed, lora;
    double rate, weight_decay;
    bool in_order, every_step, pack, recompute;
} options;

// ---- The steps ----

typedef struct {
    const model *model;
    sp_module *trained;  // all of the model, or its adapters
    sp_optimizer *optimizer;
    sp_tensor *text;     // [tokens]
    packed_rows packed;  // with --pack
    // [2]: the losses and gradient norms since the last report, summed where no step waits for them.
    sp_tensor *metric_sums;
    int64_t summed_steps;
} trainer;

// Documents end where generate would, and at <|endoftext|>, which a chat model has but does not stop at.
static packed_rows pack_text(const language_model *lm, sp_tensor *text, int64_t context) {
    const vocabulary *v = &lm->vocabulary;
    bool *is_end = calloc(v->size, sizeof *is_end);
    if (!is_end) sp_fail("out of memory");
    for (int32_t id = 0; is_end && id < v->size; id++) {
        is_end[id] = language_model_is_end_token(lm, id) ||
                     (v->tokens[id].added && strcmp(v->tokens[id].text, END_OF_TEXT) == 0);
    }
    const packed_rows rows = pack_documents(text, is_end, context);
    free(is_end);
    return rows;
}

static trainer trainer_new(language_model *lm, sp_tensor *text, const options *o) {
    model *m = &lm->model;
    if (o->lora) model_add_adapters(m, o->lora);
    trainer t = {m, o->lora ? m->adapters : m->root, .text = text, .metric_sums = sp_zeros(SP_SHAPE(2))};
    t.optimizer = sp_adamw_new(t.trained, sp_adamw_defaults(o->rate));
    for (int i = 0; t.optimizer && i < sp_module_parameter_count(t.trained); i++) {
        const sp_tensor *parameter = sp_module_parameter(t.trained, i);
        sp_optimizer_tune(t.optimizer, parameter, 1, sp_ndim(parameter) == 2 ? o->weight_decay : 0);
    }
    if (o->pack) t.packed = pack_text(lm, text, o->context);
    return t;
}

// -> [batch]: this rank's share of the step, when `count` rows or windows are taken in order.
static sp_tensor *next_in_order(int64_t step, int64_t count, const options *o) {
    const int64_t all_ranks_batch = o->batch * sp_rank_count();
    sp_tensor *numbers = sp_rank_share(sp_arange(step * all_ranks_batch, (step + 1) * all_ranks_batch, 1));
    return sp_remainder(numbers, sp_integer(count));
}

// With --pack it sets the positions too.
static windows next_batch(const trainer *t, int64_t step, const options *o, sp_tensor **positions) {
    if (o->pack) {
        const int64_t count = sp_size(t->packed.inputs, 0);
        sp_tensor *rows = o->in_order ? next_in_order(step, count, o) : sp_randint(SP_SHAPE(o->batch), 0, count);
        *positions = sp_index_select(t->packed.positions, 0, rows);
        return (windows){sp_index_select(t->packed.inputs, 0, rows), sp_index_select(t->packed.targets, 0, rows)};
    }
    const int64_t tokens = sp_numel(t->text);
    sp_tensor *starts = o->in_order ? sp_mul(next_in_order(step, (tokens - 1) / o->context, o), sp_integer(o->context))
                                    : sp_randint(SP_SHAPE(o->batch), 0, tokens - o->context);
    return windows_at(t->text, sp_unsqueeze(starts, 1), o->context);
}

static void take_step(trainer *t, const sp_run *at, const options *o) {
    sp_scope scope = sp_scope_open();
    const double factor = sp_warmup_schedule(at->step, o->warmup) * sp_cosine_schedule(at->progress, FINAL_RATE_FACTOR);
    sp_optimizer_set_rate(t->optimizer, o->rate * factor);

    pass p = {.recompute = o->recompute};
    const windows batch = next_batch(t, at->step, o, &p.positions);
    sp_tensor *selector_loss = NULL;
    sp_tensor *loss = model_loss(t->model, model_states(t->model, batch.inputs, p, &selector_loss), batch.targets);
    sp_check_finite(loss, "the loss");
    sp_ranks_backward(t->trained, selector_loss ? sp_add(loss, selector_loss) : loss);
    sp_tensor *norm = sp_clip_grad_norm(t->trained, MAX_GRADIENT_NORM);
    sp_check_finite(norm, "the gradient");
    sp_optimizer_step(t->optimizer);
    sp_zero_grad(t->trained);

    sp_use_grad(false);
    sp_copy_into(t->metric_sums, sp_add(t->metric_sums, sp_stack(SP_TENSORS(loss, sp_cast(norm, SP_F32)), 0)));
    t->summed_steps++;
    sp_scope_close(scope);
}

static void report(trainer *t, training_loop *loop) {
    double means[2];
    take_metric_means(t->metric_sums, &t->summed_steps, means);
    training_report(loop, means);
}

static void train_steps(trainer *t, training_loop *loop, const options *o) {
    while (training_continues(loop)) {
        take_step(t, &loop->state, o);
        if (training_advance(loop)) report(t, loop);
    }
    if (sp_error() || !loop->steps_made) return;
    const double seconds = loop->seconds / (double)loop->steps_made;
    printf("%.1f ms a step, %.0f tokens a second\n", 1e3 * seconds,
           (double)(loop->ranks * o->batch * o->context) / seconds);
}

// ---- The command ----

// Fills in the sizes that depend on the device, the model and the text.
static bool fit_windows(options *o, int64_t positions, int64_t tokens) {
    const bool gpu = sp_current_device() == SP_CUDA;
    if (tokens < 2) return sp_fail("%s: too short: training takes at least 2 tokens", input_name(o->text));
    if (o->context >= tokens && !o->pack) {
        return sp_fail("%s: too short for --context %" PRId64 ": its %" PRId64 " tokens allow at most %" PRId64,
                       input_name(o->text), o->context, tokens, tokens - 1);
    }
    if (!o->batch) o->batch = gpu ? 16 : 4;
    if (!o->context) {
        o->context = gpu ? 1024 : 64;
        if (o->context > positions) o->context = positions;
        if (o->context >= tokens) o->context = tokens - 1;
    }
    return true;
}

static bool check_outputs(const options *o) {
    output_list outputs = {0};
    training_add_log(&o->training, &outputs);
    language_model_add_outputs(&outputs, o->out);
    return outputs_check_input(&outputs, o->text) && language_model_check_source(&outputs, o->model, o->out) &&
           language_model_check_source(&outputs, o->tokenizer, NULL);
}

static bool train(language_model *lm, void *given) {
    options *o = given;
    sp_seed(sp_rank_seed((uint64_t)o->seed));
    if (sp_rank() == 0 && !check_outputs(o)) return false;
    if (!(o->model ? language_model_load(lm, o->model, SP_F32) : vocabulary_load(&lm->vocabulary, o->tokenizer)))
        return false;
    if (json_is_set(lm->config, "attention_dropout"))
        return sp_fail("%s: attention_dropout is set, which training does not support",
                       path_in(o->model, "config.json").text);
    sp_tensor *text = encode_file(&lm->vocabulary, o->text, o->encoding);
    if (!text || (!o->model && !language_model_randomize(lm, o->config, text))) return false;
    if (!language_model_check_tokens(lm, text, input_name(o->text)) || !language_model_check_context(lm, o->context) ||
        !fit_windows(o, lm->model.config.positions, sp_numel(text)))
        return false;

    trainer t = trainer_new(lm, text, o);
    if (sp_error()) return false;
    printf("training %" PRId64 " parameters on %" PRId64 " tokens, %" PRId64 " x %" PRId64 " a step (%s)\n",
           o->lora ? sp_module_numel(t.trained) : model_parameter_count(&lm->model), sp_numel(text), o->batch,
           o->context, command_settings());
    if (o->pack) printf("the documents fill %" PRId64 " rows\n", sp_size(t.packed.inputs, 0));

    const bool pretrained = o->model != NULL;  // the default rate depends on it, so it counts as data
    const training_parts parts = {
        .model = lm->model.root,
        .optimizer = t.optimizer,
        .data_hash = {hash_tensor(pretrained, text), hash_token_sample(text) + pretrained},
        .metrics = {{"loss", "loss %.5f"}, {"gradient_norm", "gradient norm %.3f"}},
        .every_step = o->every_step,
        .out = o->out,
        .out_is_folder = true,
    };
    training_loop loop = training_begin(&o->training, parts);
    train_steps(&t, &loop, o);
    return folder_training_end(&loop, lm);
}

// Fills in the defaults that depend on other flags. Returns what is wrong with the flags, or NULL.
static const char *complete_options(options *o) {
    model_config *c = &o->config;
    if (!o->text) return "--text is needed";
    if (!o->out) return "--out is needed";
    if (o->model && (o->tokenizer || c->layers || c->width || c->heads || c->positions || c->vocabulary)) {
        return "--tokenizer, --blocks, --hidden, --heads, --positions and --vocabulary describe a new model, so they "
               "do not go with --model";
    }
    if (o->lora && !o->model) return "--lora adapts a model, so it needs --model";
    if (o->training.seconds == 0 && !o->training.steps) o->training.steps = DEFAULT_STEPS;
    if (o->rate == 0) o->rate = o->lora ? ADAPTER_RATE : o->model ? FINE_TUNING_RATE : NEW_MODEL_RATE;
    if (!c->layers) c->layers = GPT2_SMALL.layers;
    if (!c->width) c->width = GPT2_SMALL.width;
    if (!c->heads) c->heads = c->width % 64 ? 1 : c->width / 64;
    if (!c->positions) c->positions = GPT2_SMALL.positions;
    if (!c->vocabulary && !o->tokenizer) c->vocabulary = GPT2_SMALL.vocabulary;
    *c = gpt2_config(c->vocabulary, c->positions, c->layers, c->width, c->heads);
    return c->width % c->heads ? "--hidden must be a multiple of --heads" : NULL;
}

int train_command(int argc, char **argv) {
    options o = {.training = TRAINING_DEFAULTS, .warmup = 10, .weight_decay = 0.01};
    o.training.alias = called_as_gpt2 ? "lm train" : "gpt2 train";
    model_config *c = &o.config;
    const flag flags[] = {
        {"--model", "DIR", "the Hugging Face folder to start from; without it, a new GPT-2", .text = &o.model},
        {"--text", "FILE", "- for standard input; <|endoftext|> may separate documents", .text = &o.text},
        ENCODING_FLAG(&o.encoding),
        {"--out", "DIR", "the folder for the result, which may be --model's", .text = &o.out},
        {"--steps", "N", "how many steps to take (default 100)", .integer = &o.training.steps, .min = 1, .max = 1e12},
        {"--seconds", "S", "or how long to train", .real = &o.training.seconds, .min = 0.001, .max = 1e9},
        {"--batch", "N", "windows in a step, on each rank (default 16 with CUDA, or 4)", .integer = &o.batch, .min = 1,
         .max = 1e6},
        {"--context", "N", "tokens in a window (default up to 1024 with CUDA, or 64)", .integer = &o.context, .min = 1,
         .max = 1 << 24},
        {"--in-order", NULL, "take the windows one after another, not from random places", .on = &o.in_order},
        {"--pack", NULL, "fill rows with whole documents, none of which attends to another", .on = &o.pack},
        {"--recompute", NULL, "run each block again in the backward pass, to save memory", .on = &o.recompute},
        {"--lora", "RANK", "train low-rank adapters alone, and merge them on saving", .integer = &o.lora, .min = 1,
         .max = 4096},
        {"--lr", "RATE", "the peak learning rate (default 5e-5; 5e-4 for adapters, 6e-4 for a new model)",
         .real = &o.rate, .min = 1e-9, .max = 10},
        {"--warmup", "N", "steps in which the rate rises", .integer = &o.warmup, .max = 1e12},
        {"--weight-decay", "X", "of the matrices", .real = &o.weight_decay, .max = 10},
        {"--every-step", NULL, "print each step's loss", .on = &o.every_step},
        {"--seed", "N", "for the windows and a new model's weights", .integer = &o.seed, .max = MAX_SEED},
        TRAINING_FLAGS(&o.training),
        {"--tokenizer", "DIR", "for a new model; without it, a token for each byte", .text = &o.tokenizer},
        {"--blocks", "N", "of a new model (default 12)", .integer = &c->layers, .min = 1, .max = MAX_LAYERS},
        {"--hidden", "N", "of a new model (default 768)", .integer = &c->width, .min = 1, .max = 16384},
        {"--heads", "N", "of a new model (default --hidden / 64 if that is whole, or 1)", .integer = &c->heads,
         .min = 1, .max = 16384},
        {"--positions", "N", "the most tokens that a new model reads (default 1024)", .integer = &c->positions,
         .min = 1, .max = 1 << 24},
        {"--vocabulary", "N", "the least tokens of a new model (default --tokenizer's, or 50257)",
         .integer = &c->vocabulary, .min = 1, .max = 1 << 24},
        {0},
    };
    const flag_command command = {COMMAND_NAME("train"), "[--model DIR] --text FILE --out DIR [FLAG]...",
                                  "Trains on a text, and saves a folder that transformers loads too.", flags, NULL};
    int status = 0;
    if (!flags_read(&command, argc, argv, &status) || !training_read_flags(&o.training, &command, argc, argv, &status))
        return status;
    const char *problem = complete_options(&o);
    return problem ? flags_refuse(&command, problem) : folder_training_main(&o.training, train, &o);
}
