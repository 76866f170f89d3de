#include "symmetry.h"

symmetry symmetry_identity(void) {
    symmetry s;
    for (int cell = 0; cell < CELLS; cell++) s.source[cell] = (uint8_t)cell;
    for (int digit = 0; digit <= 9; digit++) s.digit[digit] = (uint8_t)digit;
    return s;
}

// An order of the nine rows, or columns, that keeps each three of a box together.
static void shuffle_lines(rng *generator, int lines[9]) {
    uint8_t groups[3], within[3];
    rng_permutation(generator, groups, 3);
    for (int group = 0; group < 3; group++) {
        rng_permutation(generator, within, 3);
        for (int i = 0; i < 3; i++) lines[3 * group + i] = 3 * groups[group] + within[i];
    }
}

symmetry symmetry_random(rng *generator) {
    symmetry s = {0};
    int rows[9], columns[9];
    shuffle_lines(generator, rows);
    shuffle_lines(generator, columns);
    const bool transposed = rng_below(generator, 2);
    for (int cell = 0; cell < CELLS; cell++) {
        const int row = rows[row_of(cell)], column = columns[column_of(cell)];
        s.source[cell] = (uint8_t)(transposed ? 9 * column + row : 9 * row + column);
    }
    rng_permutation(generator, s.digit + 1, 9);
    for (int digit = 1; digit <= 9; digit++) s.digit[digit]++;
    return s;
}

symmetry symmetry_inverse(const symmetry *s) {
    symmetry inverse = {0};
    for (int cell = 0; cell < CELLS; cell++) inverse.source[s->source[cell]] = (uint8_t)cell;
    for (int digit = 0; digit <= 9; digit++) inverse.digit[s->digit[digit]] = (uint8_t)digit;
    return inverse;
}

board symmetry_apply(const symmetry *s, const board *b) {
    board moved;
    for (int cell = 0; cell < CELLS; cell++) moved.cell[cell] = s->digit[b->cell[s->source[cell]]];
    return moved;
}
