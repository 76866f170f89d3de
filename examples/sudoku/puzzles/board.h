// A 9x9 board and the rules of the game.
#ifndef SUDOKU_BOARD_H
#define SUDOKU_BOARD_H

#include <stdbool.h>
#include <stdint.h>

enum { CELLS = 81 };

typedef struct {
    uint8_t cell[CELLS];  // row by row; 1 to 9, or 0 for a blank
} board;

static inline int row_of(int cell) { return cell / 9; }
static inline int column_of(int cell) { return cell % 9; }
static inline int box_of(int cell) { return cell / 27 * 3 + cell % 9 / 3; }

// "row", "column" or "box" if the two cells lie in the same one, or NULL.
const char *shared_unit(int a, int b);

int board_clues(const board *b);

// Finds two cells, *first before *second, that hold one digit twice in a row, column or box.
bool board_find_clash(const board *b, int *first, int *second);

// The number of the puzzle's clues that `other` does not repeat.
int board_clues_changed(const board *puzzle, const board *other);

// Whether `answer` is full, obeys the rules and keeps the puzzle's clues.
bool board_solves(const board *answer, const board *puzzle);

// 81 characters, with '.' for a blank. Returns `text`.
char *board_format(const board *b, char text[CELLS + 1]);

#endif
