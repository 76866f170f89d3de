// One step of training, and the measure of a model on held-out text.
#ifndef TEXT_TRAINER_H
#define TEXT_TRAINER_H

#include "model.h"

typedef struct {
    int64_t step_tokens;   // a step takes as many whole windows as fit in these, and at least one
    int64_t first_window;  // the window of the dense phase
    double dense_share;    // of the training, at its start: dense attention in short windows
    double growth_share;   // of the training, after that: the window doubles until it is the model's context
    double rate;
    bool train_selector;
} recipe;

// Its parts belong to the scope that was open when it was made.
typedef struct {
    const model *model;
    recipe recipe;
    sp_tensor *text;
    sp_optimizer *optimizer;
    int64_t steps, tokens;
    sp_tensor *metric_sums;  // [2], on the device: the sums of both losses since the last report
    int64_t summed_steps;
} trainer;

// Means over the steps since the last report.
typedef struct {
    double bits_per_byte;
    double selector_loss;  // of a block; 0 where the selector is not trained
} trainer_report;

trainer trainer_new(const model *m, recipe r, sp_tensor *text);
// The length of a step's windows. `progress` goes from 0 to 1 over the training.
int64_t trainer_window(const trainer *t, double progress);
// Queues a step, without waiting for the GPU.
void trainer_step(trainer *t, double progress);
// Waits for the GPU.
trainer_report trainer_read(trainer *t);

// The mean cost of every byte of `text` but the first, in windows of at most `context` bytes. The windows overlap by
// half, so past the first one each byte is predicted from at least half a context. About `tokens` run at once.
double bits_per_byte(const model *m, sp_tensor *text, int64_t context, int64_t tokens);

#endif
