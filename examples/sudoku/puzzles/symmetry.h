// The symmetries of the game: they turn a puzzle into one that looks different and is exactly as hard.
#ifndef SUDOKU_SYMMETRY_H
#define SUDOKU_SYMMETRY_H

#include "board.h"
#include "rng.h"

typedef struct {
    uint8_t source[CELLS];  // the cell that each cell takes its digit from
    uint8_t digit[10];      // what each digit becomes; a blank stays a blank
} symmetry;

symmetry symmetry_identity(void);

// Shuffles the digits, the bands and the rows in each, the stacks and the columns in each, and may transpose.
symmetry symmetry_random(rng *generator);

symmetry symmetry_inverse(const symmetry *s);

board symmetry_apply(const symmetry *s, const board *b);

#endif
