// text train: the flags, the loop and the report. The step itself is in trainer.c.
#include <inttypes.h>

#include "../cli/clock.h"
#include "../cli/input.h"
#include "../training/loop.h"
#include "commands.h"
#include "corpus.h"
#include "trainer.h"

enum { DEFAULT_SECONDS = 90 };
enum { TRAINED_SELECTOR, RANDOM_SELECTOR, DENSE };
#define ATTENTION_NAMES "trained|random|dense"

// What a preset sets.
typedef struct {
    int64_t context, hidden, blocks, heads, head_width, rotary_width, score_dim, topk, held_out;
    double rope_base;
    recipe recipe;
} settings;

static const settings presets[] = {
    {.context = 256,
     .hidden = 64,
     .blocks = 2,
     .heads = 4,
     .head_width = 16,
     .rotary_width = 16,
     .score_dim = 32,
     .topk = 32,
     .held_out = 50000,
     .rope_base = 1e4,
     .recipe = {.step_tokens = 1024, .first_window = 64, .dense_share = 0.2, .growth_share = 0.2, .rate = 6e-3}},
    {.context = 8192,
     .hidden = 256,
     .blocks = 4,
     .heads = 8,
     .head_width = 96,
     .rotary_width = 32,
     .score_dim = 64,
     .topk = 64,
     .held_out = 1000000,
     .rope_base = 1e4,
     .recipe = {.step_tokens = 16384, .first_window = 512, .dense_share = 0.3, .growth_share = 0.3, .rate = 3e-3}},
};

typedef struct {
    settings settings;
    training_options training;
    int preset, attention;
    int64_t seed;
    const char *file, *encoding, *out;
} options;

static bool read_options(options *o, int argc, char **argv, int *status) {
    *o = (options){.settings = presets[0], .training = TRAINING_DEFAULTS, .out = "text.safetensors"};
    settings *s = &o->settings;
    recipe *r = &s->recipe;
    flag_list files;
    const flag flags[] = {
        {"--preset", "small|large", "sets the flags from --context on; large is for a GPU", .choice = &o->preset},
        {"--attention", ATTENTION_NAMES, "a trained selector, one left at its random start, or all keys",
         .choice = &o->attention},
        {"--seconds", "S", "how long to train (default 90)", .real = &o->training.seconds, .min = 0.001, .max = 1e9},
        {"--steps", "N", "or how many steps", .integer = &o->training.steps, .min = 1, .max = 1e12},
        {"--out", "FILE", "where the weights and the state of the run go", .text = &o->out},
        ENCODING_FLAG(&o->encoding),
        TRAINING_FLAGS(&o->training),
        {"--seed", "N", "for the weights and the windows", .integer = &o->seed, .max = MAX_SEED},
        {"--context", "N", "bytes in a full window", .integer = &s->context, .min = 1, .max = MAX_CONTEXT},
        {"--topk", "N", "bytes that each byte attends to", .integer = &s->topk, .min = 1, .max = MAX_CONTEXT},
        {"--hidden", "N", "the width of a byte's state", .integer = &s->hidden, .min = 1, .max = 16384},
        {"--blocks", "N", "DSA blocks", .integer = &s->blocks, .min = 1, .max = MAX_BLOCKS},
        {"--heads", "N", "query heads; they share one key/value head", .integer = &s->heads, .min = 1, .max = 256},
        {"--head-width", "N", "features of a value", .integer = &s->head_width, .min = 1, .max = 512},
        {"--rotary-width", "N", "further features of a key, for its position; even", .integer = &s->rotary_width,
         .min = 2, .max = 512},
        {"--score-dim", "N", "the width of the selector, a multiple of 4", .integer = &s->score_dim, .min = 4,
         .max = 1024},
        {"--rope-base", "X", "of the rotary positions", .real = &s->rope_base, .min = 1, .max = 1e12},
        {"--step-tokens", "N", "bytes in a step, on each rank, in whole windows", .integer = &r->step_tokens, .min = 1,
         .max = 1e9},
        {"--lr", "RATE", "the peak learning rate", .real = &r->rate, .min = 1e-9, .max = 10},
        {"--dense-share", "X", "the first share of training, with dense attention", .real = &r->dense_share, .max = 1},
        {"--first-window", "N", "bytes in a window during that share", .integer = &r->first_window, .min = 1,
         .max = MAX_CONTEXT},
        {"--growth-share", "X", "the next share, in which windows grow to the context", .real = &r->growth_share,
         .max = 1},
        {"--held-out-bytes", "N", "last bytes never trained on; at most a tenth", .integer = &s->held_out, .min = 2,
         .max = 1e15},
        {0},
    };
    const flag_command command = {
        "text train", "[FLAG]... FILE",
        "Trains a language model on the bytes of FILE (- for standard input), saves its weights,\n"
        "and reports its bits per byte on the end of the file, which is held out.",
        flags, &files};
    if (!flags_read(&command, argc, argv, status)) return false;
    *s = presets[o->preset];
    if (!training_read_flags(&o->training, &command, argc, argv, status)) return false;

    const char *problem = NULL;
    if (s->rotary_width % 2) problem = "--rotary-width must be even";
    if (s->score_dim % 4) problem = "--score-dim must be a multiple of 4";
    if (r->dense_share + r->growth_share > 1) problem = "--dense-share and --growth-share add up to more than 1";
    if (files.count != 1) problem = "name one file to train on";
    if (problem) {
        *status = flags_refuse(&command, problem);
        return false;
    }
    if (o->training.seconds == 0) o->training.seconds = DEFAULT_SECONDS;
    o->file = files.items[0];
    r->train_selector = o->attention == TRAINED_SELECTOR;
    return true;
}

static model_config config_of(const options *o) {
    const settings *s = &o->settings;
    sp_dsa_config block = sp_dsa_defaults(s->hidden);
    block.n_heads = s->heads;
    block.dsa_dim = s->head_width;
    block.dsa_tail_dim = s->rotary_width;
    block.score_dim = s->score_dim;
    block.topk = o->attention == DENSE ? s->context : s->topk;
    block.causal = true;
    block.rope_base = s->rope_base;
    return (model_config){block, s->blocks, s->context};
}

// A point in the training. Taking one waits for the GPU, so that the tokens are those that it has finished.
typedef struct {
    int64_t tokens;
    double seconds;
} timestamp;

static timestamp timestamp_now(const trainer *t) {
    sp_synchronize();
    return (timestamp){t->tokens * sp_rank_count(), seconds_now()};
}

static void print_speed(const char *label, timestamp from, timestamp to) {
    const double seconds = to.seconds - from.seconds;
    printf("%s: %" PRId64 " tokens in %.1f s, %.0f tokens a second\n", label, to.tokens - from.tokens, seconds,
           (double)(to.tokens - from.tokens) / seconds);
}

static void train_steps(trainer *t, training_loop *loop) {
    const timestamp start = timestamp_now(t);
    timestamp grown = {.tokens = -1}, end = start;  // where the last phase began, and the last step ended
    t->steps = loop->state.step;
    while (training_continues(loop)) {
        const double progress = loop->state.progress;
        if (grown.tokens < 0 && progress >= t->recipe.dense_share + t->recipe.growth_share) grown = timestamp_now(t);
        trainer_step(t, progress);
        if (!training_advance(loop)) continue;
        end = timestamp_now(t);
        const trainer_report report = trainer_read(t);
        training_report(loop,
                        (double[]){(double)trainer_window(t, progress), report.bits_per_byte, report.selector_loss});
    }
    if (sp_error() || !loop->steps_made) return;
    print_speed("all steps", start, end);
    if (grown.tokens >= 0) print_speed("at the full context", grown, end);
}

// The shorter contexts show how much the model gains from bytes that are far away.
static void print_held_out(const trainer *t, sp_tensor *held_out) {
    enum { SHORTEST = 32, RATIO = 8 };
    int64_t context = t->model->config.context;
    do {
        const double bits = bits_per_byte(t->model, held_out, context, t->recipe.step_tokens);
        if (!sp_error()) printf("held out: %.4f bits per byte at a context of %" PRId64 "\n", bits, context);
        context /= RATIO;
    } while (context >= SHORTEST);
}

static bool check_outputs(const options *o) {
    output_list outputs = {0};
    return training_add_log(&o->training, &outputs) && outputs_add(&outputs, "--out", o->out, OUTPUT_SAVED) &&
           outputs_check_input(&outputs, o->file);
}

static bool train(const options *o) {
    corpus c;
    if (sp_rank() == 0 && !check_outputs(o)) return false;
    if (!corpus_load(&c, o->file, o->encoding, o->settings.held_out, o->settings.context)) return false;
    sp_seed(sp_rank_seed((uint64_t)o->seed));
    const model m = model_new(config_of(o));
    trainer t = trainer_new(&m, o->settings.recipe, c.training);
    if (sp_error()) return false;
    printf("training %" PRId64 " parameters on %" PRId64 " bytes, with %" PRId64 " more held out (%s)\n",
           sp_module_numel(m.root), sp_numel(c.training), sp_numel(c.held_out), command_settings());

    const training_parts parts = {
        .model = m.root,
        .optimizer = t.optimizer,
        .data_hash = {hash_tensor(hash_tensor(0, c.training), c.held_out), hash_token_sample(c.training)},
        .metrics = {{"window", "window %6.0f"},
                    {"bits_per_byte", "bits per byte %.3f"},
                    {"selector_loss", "selector loss %.3f"}},
        .out = o->out,
        .describe = model_describe,
        .config = &m.config,
    };
    training_loop loop = training_begin(&o->training, parts);
    train_steps(&t, &loop);
    if (!training_end(&loop)) return false;
    printf("saved %s\n", o->out);
    if (loop.is_rank_zero && loop.schedule_done) print_held_out(&t, c.held_out);
    return true;
}

int train_command(int argc, char **argv) {
    options o;
    int status = 0;
    if (!read_options(&o, argc, argv, &status)) return status;
    sp_scope scope = training_open(&o.training);
    return training_close(scope, &o.training, !sp_error() && train(&o));
}
