// The training step. It trains a few loops on a batch of boards, then carries each unsolved board's state, detached,
// into the next step. So the network learns to go on improving for many more loops than a gradient ever spans.
//
// Hard puzzles need guesses, and hints teach the network to make them. A hint is unit noise for each digit of each
// cell, which on some steps leans from the network's belief towards the solution. So the network learns to follow the
// noise where it is unsure, and to back out when that leads to a clash. In solving there is only the noise.
#ifndef SUDOKU_TRAINER_H
#define SUDOKU_TRAINER_H

#include "model.h"
#include "puzzles/puzzles.h"

enum { OPTIMIZER_ADAMW, OPTIMIZER_MUON };
#define OPTIMIZER_NAMES "adamw|muon"

typedef struct {
    int64_t batch;
    int64_t loops;           // in a step
    int64_t carries;         // about how many steps an unsolved board stays in the batch
    int64_t selector_loops;  // the last ones of a step, in which the selectors learn; 0 for all
    double hint;             // how far a hint leans, for a model that takes them
    double revealed;         // the largest share of a board's blanks that may be given away
    double rate;             // at its peak
    double dense_share;      // of the training, at its start, in which DSA attends to all cells
    int optimizer;           // of the blocks' matrices; the other parameters are always AdamW's
} recipe;

// The tensors are made once and then only copied into: each step runs the same ops on the same memory, and never
// waits for the device. They belong to the scope in which the trainer was made.
typedef struct {
    const model *model;
    recipe recipe;
    const puzzle_set *puzzles;
    uint64_t seed;
    sp_optimizer *optimizer;
    sp_step *captured_step;
    int64_t steps, summed_steps;

    sp_tensor *boards;  // [batch, 2, 81]: the clues (0 for a blank), and the solution (0 to 8)
    sp_tensor *fresh;   // the same: what replaces each board if it is done with
    sp_tensor *age;     // [batch]: the steps that each board has had
    model_state state;
    sp_module *carried;  // lists what one step hands to the next, for checkpoints: the boards, ages and state
    // [2]: the loops' cross-entropies and the steps' shares of boards solved, summed since the last read.
    sp_tensor *metric_sums;
} trainer;

typedef struct {
    double loss, solved;
} trainer_report;

// The puzzles need their solutions. The trainer must not move afterwards: its step points to it.
void trainer_init(trainer *t, const model *m, recipe r, const puzzle_set *puzzles, uint64_t seed);

// `progress` goes from 0 to 1 over the training.
void trainer_step(trainer *t, double progress);

// Means over the steps since the last call. Waits for the device.
trainer_report trainer_read(trainer *t);

#endif
