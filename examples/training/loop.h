// What surrounds the steps of a training command: the ranks, the clock, the progress line, the log, saving, resuming
// and Ctrl-C. A command goes like this:
//
//     sp_scope scope = run_open(&options);
//     ... make the model and the optimiser ...
//     run r = run_begin(&options, parts);
//     while (run_continues(&r)) {
//         ... make a step, at r.state.progress of the schedule ...
//         if (run_advance(&r)) run_report(&r, figures);
//     }
//     run_end(&r);
//     return run_close(scope, &options, ok);
#ifndef EXAMPLES_TRAINING_LOOP_H
#define EXAMPLES_TRAINING_LOOP_H

#include "log.h"
#include "options.h"

enum { MOST_FIGURES = 4 };

typedef struct {
    const char *column;  // in the log
    const char *format;  // on the progress line, for a double: "loss %.3f"
} figure;

typedef struct {
    sp_module *model, *rank_state;  // as in sp_run
    sp_optimizer *optimizer;
    uint64_t data_hash;  // a run is resumed only on the data that it had
    figure figures[MOST_FIGURES];
    bool every_step;  // prints a line for each step

    const char *out;
    // If `out` is a folder, it gets a RUN_FILE, and the command saves the weights in its own way.
    bool out_is_folder;
    // If not, the checkpoint is the weights file too, and this adds what the model's loader needs.
    void (*describe)(const void *config, sp_archive *archive);
    const void *config;
} run_parts;

typedef struct {
    sp_run state;
    bool leads;           // whether this is rank 0, the one that prints and saves
    int ranks;            // how many there are
    int64_t steps_made;   // by this process
    double seconds;       // that those took, as of the last report
    bool over, finished;  // whether the last step is made, and whether the schedule is then at its end

    // For run.c:
    const run_options *options;
    run_parts parts;
    run_log log;
    double start, first_progress, shown_at, saved_at;
    int64_t saved_step;  // -1 before the first save
    bool began, terminal, line_due, save_due;
} run;

// command_begin, after joining the other ranks. Only the standard output of rank 0 goes anywhere.
sp_scope run_open(const run_options *o);
// command_end. After Ctrl-C the status is 130, as if that had killed the program.
int run_close(sp_scope scope, const run_options *o, bool ok);

// Gives all ranks one model, or the run to resume, and starts the clock.
run run_begin(const run_options *o, run_parts parts);
static inline bool run_continues(const run *r) { return !r->over && !sp_error(); }
// Counts a step, without waiting for the GPU. True if run_report has to be called, as it has after the last step.
bool run_advance(run *r);
// Takes this rank's figures, as means over the steps since the last report. Prints, logs and saves, as far as is due.
void run_report(run *r, const double *figures);
// Leaves the other ranks, so that rank 0 may take its time over what follows. False if the run has failed.
bool run_end(run *r);

// For data_hash. Start from 0.
uint64_t run_hash(uint64_t hash, const void *bytes, size_t count);
// That of a text [tokens]: of its length, and of up to a million tokens at even distances.
uint64_t run_hash_of_text(sp_tensor *text);

#endif
