// Whether a sudoku has any solution, by a search that stays fast where plain backtracking takes hours.
#ifndef SUDOKU_EXACT_COVER_H
#define SUDOKU_EXACT_COVER_H

#include "board.h"

// Bit d - 1 of allowed[cell] is set if the cell may take the digit d.
bool exact_cover_exists(const uint16_t allowed[CELLS]);

#endif
