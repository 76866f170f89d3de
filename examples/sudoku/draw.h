// Boards drawn side by side on standard output.
#ifndef SUDOKU_DRAW_H
#define SUDOKU_DRAW_H

#include "puzzles/puzzles.h"

typedef struct {
    char title[64];  // one of more than 25 characters pushes its right-hand neighbour's aside
    char cells[CELLS + 1];
    bool bright[CELLS];  // coloured, on a terminal
} panel;

// The board's digits, bright where `before` has another.
panel panel_of(const board *b, const board *before);

void draw_panels(const panel *panels, int count);

// The puzzle's name, or else its line.
void draw_heading(const puzzle *p);

#endif
