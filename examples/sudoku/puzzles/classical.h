// A classical solver and generator. They make the training data; `sudoku solve` never calls them.
#ifndef SUDOKU_CLASSICAL_H
#define SUDOKU_CLASSICAL_H

#include "board.h"
#include "rng.h"

// Counts the puzzle's solutions, stopping at `limit`, and gives the first one if there is any.
int classical_solve(const board *puzzle, int limit, board *solution);

// Makes a minimal puzzle: it has one solution, and would have more without any one of its clues.
void classical_generate(rng *generator, board *puzzle, board *solution);

#endif
