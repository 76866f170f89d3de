#include "board.h"

#include <stddef.h>

const char *shared_unit(int a, int b) {
    if (row_of(a) == row_of(b)) return "row";
    if (column_of(a) == column_of(b)) return "column";
    return box_of(a) == box_of(b) ? "box" : NULL;
}

int board_clues(const board *b) {
    int clues = 0;
    for (int cell = 0; cell < CELLS; cell++) clues += b->cell[cell] != 0;
    return clues;
}

bool board_find_clash(const board *b, int *first, int *second) {
    unsigned rows[9] = {0}, columns[9] = {0}, boxes[9] = {0};  // bit d: the digit d was seen
    for (int cell = 0; cell < CELLS; cell++) {
        const unsigned digit = (1U << b->cell[cell]) & ~1U;
        if ((rows[row_of(cell)] | columns[column_of(cell)] | boxes[box_of(cell)]) & digit) {
            *first = 0;
            *second = cell;
            while (b->cell[*first] != b->cell[cell] || !shared_unit(*first, cell)) ++*first;
            return true;
        }
        rows[row_of(cell)] |= digit;
        columns[column_of(cell)] |= digit;
        boxes[box_of(cell)] |= digit;
    }
    return false;
}

int board_clues_changed(const board *puzzle, const board *other) {
    int changed = 0;
    for (int cell = 0; cell < CELLS; cell++) changed += puzzle->cell[cell] && puzzle->cell[cell] != other->cell[cell];
    return changed;
}

bool board_solves(const board *answer, const board *puzzle) {
    int first = 0, second = 0;
    return board_clues(answer) == CELLS && !board_clues_changed(puzzle, answer) &&
           !board_find_clash(answer, &first, &second);
}

char *board_format(const board *b, char text[CELLS + 1]) {
    for (int cell = 0; cell < CELLS; cell++) text[cell] = ".123456789"[b->cell[cell]];
    text[CELLS] = '\0';
    return text;
}
