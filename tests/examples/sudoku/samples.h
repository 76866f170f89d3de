// Three well-known puzzles with their published solutions, for the sudoku suites.
#ifndef SPOOL_TESTS_EXAMPLES_SUDOKU_SAMPLES_H
#define SPOOL_TESTS_EXAMPLES_SUDOKU_SAMPLES_H

#include "examples/sudoku/puzzles/board.h"

// Wikipedia's example.
#define EASY "53..7....6..195....98....6.8...6...34..8.3..17...2...6.6....28....419..5....8..79"
#define EASY_SOLVED "534678912672195348198342567859761423426853791713924856961537284287419635345286179"
// Arto Inkala's puzzle of 2012.
#define HARD "8..........36......7..9.2...5...7.......457.....1...3...1....68..85...1..9....4.."
#define HARD_SOLVED "812753649943682175675491283154237896369845721287169534521974368438526917796318452"
// 17 clues, and an empty first row, which looks like a frame or an empty line in some layouts.
#define SPARSE "..............3.85..1.2.......5.7.....4...1...9.......5......73..2.1........4...9"
#define SPARSE_SOLVED "987654321246173985351928746128537694634892157795461832519286473472319568863745219"

static inline board board_of(const char *text) {
    board b;
    for (int cell = 0; cell < CELLS; cell++) b.cell[cell] = text[cell] == '.' ? 0 : (uint8_t)(text[cell] - '0');
    return b;
}

#endif
