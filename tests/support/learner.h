// A small model of each kind of layer, with its data and its optimiser.
#ifndef SPOOL_TESTS_SUPPORT_LEARNER_H
#define SPOOL_TESTS_SUPPORT_LEARNER_H

#include <spool.h>

typedef enum { MLP_LEARNER, DSA_LEARNER, DENSE_LEARNER, GRID_LEARNER, LEARNER_KINDS } learner_kind;

typedef struct {
    learner_kind kind;
    sp_module *model;
    sp_embedding *embedding;
    void *layer;
    sp_rms_norm *norm;
    sp_linear *head;
    sp_grid_plan *plan;
    sp_optimizer *optimizer;
    sp_tensor *tokens, *labels;
    sp_tensor *record;  // the loss and the gradients' norm of the latest step
} learner;

// All of it belongs to the current scope. A sequence has 6 tokens.
learner learner_new(learner_kind kind, int64_t sequences, double rate);
// One training step, in a scope of its own.
void learner_step(void *context);

#endif
