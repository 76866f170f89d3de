// Solving with the network alone. The rules only recognise a finished board; nothing searches or propagates.
#ifndef SUDOKU_SOLVER_H
#define SUDOKU_SOLVER_H

#include "model.h"
#include "puzzles/puzzles.h"
#include "puzzles/symmetry.h"

typedef struct {
    int64_t tries;  // each under another symmetry; the first is the puzzle as it stands
    int64_t loops;  // in a try
    int64_t batch;
    int64_t seed;
} solver_options;

// Starts as {0}.
typedef struct {
    bool solved;
    board guess;           // the network's last
    int64_t tries, loops;  // how many tries that took, and how many loops of the last
} answer;

// Fills in an answer for each puzzle.
bool solve_puzzles(const model *m, const puzzle *puzzles, int64_t count, solver_options options, answer *answers);

// The symmetry of a try, counted from 1. It is the same for every puzzle, so an answer does not depend on the
// puzzle's place in its file.
symmetry symmetry_of_try(solver_options options, int64_t try_number);

// What a model that takes hints gets in a loop of a try: noise [1, 81, 9], again the same for every puzzle.
loop_extras extras_of_loop(const model *m, solver_options options, int64_t try_number, int64_t loop);

// Boards as the model takes them: i32 [count, 81], on the current device.
sp_tensor *boards_to_tensor(const board *boards, int64_t count);

// logits [count, 81, 9] -> the likeliest digit of each cell.
bool guess_boards(sp_tensor *logits, board *guesses, int64_t count);

#endif
