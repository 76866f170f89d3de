// What surrounds the steps of a training command: the ranks, the clock, the progress line, the log, saving, resuming
// and Ctrl-C. A command goes like this:
//
//     sp_scope scope = training_open(&options);
//     ... make the model and the optimiser ...
//     training_loop loop = training_begin(&options, parts);
//     while (training_continues(&loop)) {
//         ... make a step, at loop.state.progress of the schedule ...
//         if (training_advance(&loop)) training_report(&loop, metrics);
//     }
//     training_end(&loop);
//     return training_close(scope, &options, ok);
#ifndef EXAMPLES_TRAINING_LOOP_H
#define EXAMPLES_TRAINING_LOOP_H

#include "data_hash.h"
#include "log.h"
#include "options.h"

enum { MAX_METRICS = 4 };

typedef struct {
    const char *column;  // in the log
    const char *format;  // on the progress line, for a double: "loss %.3f"
} metric;

typedef struct {
    sp_module *model, *rank_state;  // as in sp_run
    sp_optimizer *optimizer;
    data_hash data_hash;
    metric metrics[MAX_METRICS];
    bool every_step;  // prints a line for each step

    const char *out;
    // If `out` is a folder, it gets a CHECKPOINT_FILE, and the command saves the weights in its own way.
    bool out_is_folder;
    // If not, the checkpoint is the weights file too, and this adds what the model's loader needs.
    void (*describe)(const void *config, sp_archive *archive);
    const void *config;
} training_parts;

typedef struct {
    sp_run state;
    bool is_rank_zero;            // whether this is rank 0, the one that prints and saves
    int ranks;                    // how many there are
    int64_t steps_made;           // by this process
    double seconds;               // that those took, as of the last report
    bool stopped, schedule_done;  // whether the last step is made, and whether the schedule is then at its end

    // For loop.c:
    const training_options *options;
    training_parts parts;
    training_log log;
    double start, first_progress, shown_at, saved_at;
    int64_t saved_step;  // -1 before the first save
    bool began, terminal, line_due, save_due;
} training_loop;

// command_begin, after joining the other ranks. Only the standard output of rank 0 goes anywhere.
sp_scope training_open(const training_options *o);
// command_end. After Ctrl-C the status is 130, as if that had killed the program.
int training_close(sp_scope scope, const training_options *o, bool ok);

// Gives all ranks one model, or the run to resume, and starts the clock.
training_loop training_begin(const training_options *o, training_parts parts);
static inline bool training_continues(const training_loop *loop) { return !loop->stopped && !sp_error(); }
// Counts a step, without waiting for the GPU. True if training_report has to be called, as it has after the last step.
bool training_advance(training_loop *loop);
// Takes this rank's metrics, as means over the steps since the last report. Prints, logs and saves, as far as is due.
void training_report(training_loop *loop, const double *metrics);
// Whether a save holds the whole run. With --save-every 0, that of a finished run has only the weights.
static inline bool training_keeps_state(const training_loop *loop) {
    return loop->options->save_every > 0 || !loop->schedule_done;
}
// Leaves the other ranks, so that rank 0 may take its time over what follows. False if the run has failed.
bool training_end(training_loop *loop);

#endif
