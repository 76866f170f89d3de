// sudoku train: the flags, the puzzles and the loop. The step itself is in trainer.c.
#include <inttypes.h>

#include "../cli/input.h"
#include "../training/loop.h"
#include "commands.h"
#include "trainer.h"

enum { DEFAULT_SECONDS = 180, DEFAULT_PUZZLES = 12000 };

static const struct {
    model_config model;
    recipe recipe;
} presets[] = {
    // clang-format off
    {{.hidden = 64, .blocks = 1, .topk = 32, .kv_heads = 1, .state_scale = 1},  // small
     {.batch = 16, .loops = 8, .carries = 1, .revealed = 0.5, .dense_share = 0.3,
      .rate = 8e-3, .optimizer = OPTIMIZER_MUON}},
    {{.hidden = 128, .blocks = 2, .topk = 32, .kv_heads = 1, .state_scale = 1},  // large
     {.batch = 256, .loops = 8, .carries = 4, .revealed = 0.5, .dense_share = 0.1,
      .rate = 2e-3, .optimizer = OPTIMIZER_ADAMW}},
    {{.hidden = 64, .blocks = 2, .topk = 32, .kv_heads = 4, .state_scale = 4},  // quick
     {.batch = 16, .loops = 4, .carries = 2, .revealed = 0.5, .selector_loops = 1,
      .rate = 5e-3, .optimizer = OPTIMIZER_MUON}},
    {{.hidden = 128, .blocks = 4, .topk = 32, .kv_heads = 4, .state_scale = 4},  // best
     {.batch = 256, .loops = 6, .carries = 10, .revealed = 0.5, .selector_loops = 1, .hint = 0.24,
      .rate = 2.5e-3, .optimizer = OPTIMIZER_MUON}},
    // clang-format on
};

typedef struct {
    model_config model;
    recipe recipe;
    training_options training;
    int preset;
    int64_t generate;  // -1 if not given
    int64_t seed;
    flag_list data;
    const char *encoding, *out;
} options;

static bool read_options(options *o, int argc, char **argv, int *status) {
    *o = (options){.model = presets[0].model,
                   .recipe = presets[0].recipe,
                   .training = TRAINING_DEFAULTS,
                   .generate = -1,
                   .out = "sudoku.safetensors"};
    const flag flags[] = {
        {"--preset", "small|large|quick|best", "sets the flags from --hidden on; large and best are for a GPU",
         .choice = &o->preset},
        {"--model", MIXER_NAMES, "sparse attention, dense attention or grid memory", .choice = &o->model.mixer},
        {"--seconds", "S", "how long to train (default 180)", .real = &o->training.seconds, .min = 0.001, .max = 1e9},
        {"--steps", "N", "or how many steps", .integer = &o->training.steps, .min = 1, .max = 1e12},
        {"--data", "FILE", "puzzles to train on; may be repeated", .list = &o->data},
        ENCODING_FLAG(&o->encoding),
        {"--generate", "N", "puzzles to generate (default 12000, or 0 with --data)", .integer = &o->generate,
         .max = 1e8},
        {"--out", "FILE", "where the weights and the state of the run go", .text = &o->out},
        TRAINING_FLAGS(&o->training),
        {"--seed", "N", "for the weights, the puzzles and their order", .integer = &o->seed, .max = MAX_SEED},
        {"--hidden", "N", "the width of a cell's state", .integer = &o->model.hidden, .min = 1, .max = MAX_HIDDEN},
        {"--blocks", "N", "blocks in a loop", .integer = &o->model.blocks, .min = 1, .max = MAX_BLOCKS},
        {"--topk", "N", "cells that each cell attends to, for dsa", .integer = &o->model.topk, .min = 1, .max = CELLS},
        {"--kv-heads", "N", "1, 2 or 4 heads of keys and values, for dsa", .integer = &o->model.kv_heads, .min = 1,
         .max = HEADS},
        {"--state-scale", "X", "the state's size at the start, where a digit's is 1", .real = &o->model.state_scale,
         .min = 1, .max = 100},
        {"--batch", "N", "boards in a step, on each rank", .integer = &o->recipe.batch, .min = 1, .max = 1e6},
        {"--loops", "N", "loops in a step", .integer = &o->recipe.loops, .min = 1, .max = 1e4},
        {"--carries", "N", "about how many steps a board gets", .integer = &o->recipe.carries, .min = 1, .max = 1e6},
        {"--selector-loops", "N", "the last loops of a step, in which selectors learn; 0 for all",
         .integer = &o->recipe.selector_loops, .max = 1e4},
        {"--hint", "X", "how far the noise between loops leans to the solution; 0 for no noise",
         .real = &o->recipe.hint, .max = 10},
        {"--revealed", "X", "the largest share of a board's blanks that is given away", .real = &o->recipe.revealed,
         .max = 1},
        {"--optimizer", OPTIMIZER_NAMES, "of the blocks' matrices", .choice = &o->recipe.optimizer},
        {"--lr", "RATE", "the peak learning rate", .real = &o->recipe.rate, .min = 1e-9, .max = 10},
        {"--dense-share", "X", "the first share of training, where dsa is dense", .real = &o->recipe.dense_share,
         .max = 1},
        {0},
    };
    const flag_command command = {"sudoku train", "[FLAG]...",
                                  "Trains a network to solve sudoku, and saves its weights.", flags, NULL};
    if (!flags_read(&command, argc, argv, status)) return false;
    o->model = presets[o->preset].model;
    o->recipe = presets[o->preset].recipe;
    if (!training_read_flags(&o->training, &command, argc, argv, status)) return false;

    if (!o->generate && !o->data.count) *status = flags_refuse(&command, "--generate 0 needs --data");
    if (HEADS % o->model.kv_heads) *status = flags_refuse(&command, "--kv-heads: wanted 1, 2 or 4");
    o->model.takes_hints = o->recipe.hint > 0;
    if (o->training.seconds == 0) o->training.seconds = DEFAULT_SECONDS;
    if (o->generate < 0) o->generate = o->data.count ? 0 : DEFAULT_PUZZLES;
    return *status == 0;
}

static bool check_outputs(const options *o) {
    output_list outputs = {0};
    training_add_log(&o->training, &outputs);
    outputs_add(&outputs, "--out", o->out, OUTPUT_SAVED);
    for (int i = 0; i < o->data.count; i++) outputs_check_input(&outputs, o->data.items[i]);
    return !sp_error();
}

static bool gather_puzzles(const options *o, puzzle_set *set) {
    for (int i = 0; i < o->data.count; i++) {
        if (!puzzles_load(set, o->data.items[i], o->encoding, true)) return false;
    }
    return puzzles_generate(set, o->generate, (uint64_t)o->seed) || sp_fail("out of memory for the puzzles");
}

static data_hash hash_of(const puzzle_set *puzzles) {
    data_hash hash = {0};
    for (const puzzle *p = puzzles->items; p < puzzles->items + puzzles->count; p++) {
        hash.whole = hash_bytes(hash_bytes(hash.whole, &p->clues, sizeof(board)), &p->solution, sizeof(board));
        hash.partial = hash_bytes(hash.partial, &p->clues, sizeof(board));
    }
    return hash;
}

static bool train(const options *o, const puzzle_set *puzzles) {
    const uint64_t seed = sp_rank_seed((uint64_t)o->seed);
    sp_seed(seed);
    const model m = model_new(o->model);
    trainer t;
    trainer_init(&t, &m, o->recipe, puzzles, seed);
    if (sp_error()) return false;
    printf("training %" PRId64 " parameters on %" PRId64 " puzzles (%s)\n", sp_module_numel(m.root), puzzles->count,
           command_settings());

    const training_parts parts = {
        .model = m.root,
        .optimizer = t.optimizer,
        .rank_state = t.carried,
        .data_hash = hash_of(puzzles),
        .metrics = {{"loss", "loss %.3f"}, {"percent_solved", "boards solved %5.1f%%"}},
        .out = o->out,
        .describe = model_describe,
        .config = &m.config,
    };
    training_loop loop = training_begin(&o->training, parts);
    t.steps = loop.state.step;
    while (training_continues(&loop)) {
        trainer_step(&t, loop.state.progress);
        if (!training_advance(&loop)) continue;
        const trainer_report report = trainer_read(&t);
        training_report(&loop, (double[]){report.loss, 100 * report.solved});
    }
    if (!training_end(&loop)) return false;
    const double step_seconds = loop.steps_made ? loop.seconds / (double)loop.steps_made : 0;
    if (loop.steps_made) printf("%.0f boards a second\n", (double)(loop.ranks * o->recipe.batch) / step_seconds);
    printf("saved %s after %" PRId64 " steps, %.1f ms a step\n", o->out, t.steps, 1e3 * step_seconds);
    return true;
}

int train_command(int argc, char **argv) {
    options o;
    int status = 0;
    if (!read_options(&o, argc, argv, &status)) return status;
    sp_scope scope = training_open(&o.training);
    puzzle_set puzzles = {0};
    const bool ok =
        !sp_error() && (sp_rank() || check_outputs(&o)) && gather_puzzles(&o, &puzzles) && train(&o, &puzzles);
    puzzles_free(&puzzles);
    return training_close(scope, &o.training, ok);
}
