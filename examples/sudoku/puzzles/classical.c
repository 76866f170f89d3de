// Depth-first search on bit boards. A band is three rows; its 27 cells are the low bits of a word, row by row, so
// that in octal each digit is one row of one box.
#include "classical.h"

#include "exact_cover.h"
#include "symmetry.h"

enum { WHOLE_BAND = 0777777777, FIRST_ROW = 0777, FIRST_BOX = 0007007007, FIRST_COLUMN = 0001001001 };

typedef struct {
    uint32_t places[3][9];   // [band][digit - 1]: the cells where the digit may still stand
    uint32_t checked[3][9];  // `places` when narrow_digit last saw it
    uint32_t open[3];        // the cells with no digit yet
} candidates;

typedef struct {
    int found, limit;
    board *first;
    int64_t nodes_left;  // below 0, the search has given up
    bool prune;          // enter only the branches that exact_cover_exists finds a solution in
} solutions;

// Rules the digit out of the cell's row and box. narrow_digit then draws the other consequences.
static void place(candidates *c, int band, int digit, int cell) {
    const uint32_t row = (uint32_t)FIRST_ROW << (cell / 9 * 9), box = (uint32_t)FIRST_BOX << (cell % 9 / 3 * 3);
    c->places[band][digit] &= ~(row | box) | 1U << cell;
}

static uint32_t rotate_rows(uint32_t band) { return (band >> 9 | band << 18) & WHOLE_BAND; }
static uint32_t rotate_boxes(uint32_t band) { return (band >> 3 & 0077077077) | (band << 6 & 0700700700); }

// A digit takes each row and each box of a band once. So it can use the three cells where a row meets a box only
// if the other two rows can share out the other two boxes.
static uint32_t keep_possible(uint32_t places) {
    const uint32_t meets = (places | places >> 1 | places >> 2) & 0111111111;
    const uint32_t next_box = rotate_boxes(meets), last_box = rotate_boxes(next_box);
    const uint32_t shared = (next_box & rotate_rows(last_box)) | (last_box & rotate_rows(next_box));
    return places & rotate_rows(shared) * 7;
}

// The columns that are the only one left to the digit in their box.
static uint32_t forced_columns(uint32_t places) {
    const uint32_t used = (places | places >> 9 | places >> 18) & FIRST_ROW;
    const uint32_t crowded = ((used & used >> 1) | (used & used >> 2) | (used >> 1 & used >> 2)) & 0111;
    return (used & ~(crowded * 7)) * FIRST_COLUMN;
}

// The cells that are the only one left to the digit in their row. Every row must have one at least.
static uint32_t forced_cells(uint32_t places) {
    const uint32_t beyond_first = places & (places - FIRST_COLUMN);
    const uint32_t crowded = (beyond_first | ((beyond_first & 0377377377) + 0377377377)) >> 8 & FIRST_COLUMN;
    return places & ~(crowded * FIRST_ROW);
}

// Draws what follows from one digit's places in one band. False on a contradiction.
static bool narrow_digit(candidates *c, int band, int digit) {
    const uint32_t places = keep_possible(c->places[band][digit]);
    if (!places) return false;
    const uint32_t columns = forced_columns(places), filled = forced_cells(places);
    for (int other = 0; other < 3; other++) c->places[other][digit] &= ~columns;
    for (int other = 0; other < 9; other++) c->places[band][other] &= ~filled;
    c->open[band] &= ~filled;
    c->places[band][digit] = c->checked[band][digit] = places;
    return true;
}

static bool narrow_digits(candidates *c) {
    for (;;) {
        uint32_t changed = 0;  // bit 9 * band + digit
        for (int band = 0; band < 3; band++) {
            for (int digit = 0; digit < 9; digit++) {
                changed |= (uint32_t)(c->places[band][digit] != c->checked[band][digit]) << (9 * band + digit);
            }
        }
        if (!changed) return true;
        for (; changed; changed &= changed - 1) {
            if (!narrow_digit(c, __builtin_ctz(changed) / 9, __builtin_ctz(changed) % 9)) return false;
        }
    }
}

// Fills forced cells until there are none, and finds the cells with two digits left. False on a contradiction.
static bool deduce(candidates *c, uint32_t pairs[3]) {
    for (bool again = true; again;) {
        if (!narrow_digits(c)) return false;
        again = false;
        for (int band = 0; band < 3; band++) {
            uint32_t one = 0, two = 0, three = 0;  // the cells with at least so many digits left
            for (int digit = 0; digit < 9; digit++) {
                three |= two & c->places[band][digit];
                two |= one & c->places[band][digit];
                one |= c->places[band][digit];
            }
            if (one != WHOLE_BAND) return false;
            pairs[band] = two & ~three;
            const uint32_t singles = c->open[band] & ~two;
            for (int digit = 0; singles && digit < 9; digit++) {
                for (uint32_t left = singles & c->places[band][digit]; left; left &= left - 1) {
                    place(c, band, digit, __builtin_ctz(left));
                }
                again = true;
            }
        }
    }
    return true;
}

static void record_solution(const candidates *c, solutions *s) {
    if (s->found++ > 0) return;
    for (int band = 0; band < 3; band++) {
        for (int digit = 0; digit < 9; digit++) {
            for (uint32_t left = c->places[band][digit]; left; left &= left - 1) {
                s->first->cell[27 * band + __builtin_ctz(left)] = (uint8_t)(digit + 1);
            }
        }
    }
}

// Of the `choices`, the cell that sees most open cells: a guess there has the most consequences.
static int busiest_cell(const candidates *c, const uint32_t choices[3]) {
    int best = 0, best_seen = -1;
    for (int band = 0; band < 3; band++) {
        for (uint32_t left = choices[band]; left; left &= left - 1) {
            const int cell = __builtin_ctz(left);
            const uint32_t row = (uint32_t)FIRST_ROW << (cell / 9 * 9), box = (uint32_t)FIRST_BOX << (cell % 9 / 3 * 3);
            const uint32_t column = (uint32_t)FIRST_COLUMN << (cell % 9);
            const uint32_t beyond = (c->open[(band + 1) % 3] & column) << 1 | (c->open[(band + 2) % 3] & column);
            const int seen = __builtin_popcountll((uint64_t)beyond << 32 | (c->open[band] & (row | box)));
            if (seen <= best_seen) continue;
            best_seen = seen;
            best = 27 * band + cell;
        }
    }
    return best;
}

static bool is_solvable(const candidates *c) {
    uint16_t allowed[CELLS] = {0};
    for (int cell = 0; cell < CELLS; cell++) {
        for (int digit = 0; digit < 9; digit++)
            allowed[cell] |= (c->places[cell / 27][digit] >> cell % 27 & 1) << digit;
    }
    return exact_cover_exists(allowed);
}

static void search(candidates *c, solutions *s) {
    uint32_t pairs[3];
    if (--s->nodes_left < 0 || !deduce(c, pairs) || (s->prune && !is_solvable(c))) return;
    if (!(c->open[0] | c->open[1] | c->open[2])) {
        record_solution(c, s);
        return;
    }
    const int guess = busiest_cell(c, pairs[0] | pairs[1] | pairs[2] ? pairs : c->open);
    const int band = guess / 27, cell = guess % 27;
    for (int digit = 0; digit < 9 && s->found < s->limit; digit++) {
        if (!(c->places[band][digit] >> cell & 1)) continue;
        candidates next = *c;
        place(&next, band, digit, cell);
        search(&next, s);
    }
}

static candidates candidates_of(const board *puzzle) {
    candidates c = {.open = {WHOLE_BAND, WHOLE_BAND, WHOLE_BAND}};
    for (int band = 0; band < 3; band++) {
        uint32_t holding[10] = {0};  // the cells that hold each digit, and the blanks
        for (int cell = 0; cell < 27; cell++) holding[puzzle->cell[27 * band + cell]] |= 1U << cell;
        for (int digit = 0; digit < 9; digit++) {
            c.places[band][digit] = holding[0] | holding[digit + 1];
            c.checked[band][digit] = ~0U;
            for (uint32_t left = holding[digit + 1]; left; left &= left - 1)
                place(&c, band, digit, __builtin_ctz(left));
        }
    }
    return c;
}

// Pruning makes a node far dearer, so it waits until plain search has taken more nodes than hard puzzles need. The
// solutions come in the same order either way.
int classical_solve(const board *puzzle, int limit, board *solution) {
    enum { PLAIN_NODES = 5000 };
    candidates c = candidates_of(puzzle);
    solutions s = {.limit = limit, .first = solution, .nodes_left = PLAIN_NODES};
    search(&c, &s);
    if (s.nodes_left >= 0) return s.found;
    c = candidates_of(puzzle);
    s = (solutions){.limit = limit, .first = solution, .nodes_left = INT64_MAX, .prune = true};
    search(&c, &s);
    return s.found;
}

// Whether the puzzle can be solved with anything but `digit` in the blank `cell`.
static bool has_other_solution(const board *puzzle, int cell, int digit) {
    board other;
    candidates c = candidates_of(puzzle);
    solutions s = {.limit = 1, .first = &other, .nodes_left = INT64_MAX};
    c.places[cell / 27][digit - 1] &= ~(1U << cell % 27);
    search(&c, &s);
    return s.found > 0;
}

// The three boxes on the diagonal do not constrain each other, and any way to fill them can be completed.
static board random_solution(rng *generator) {
    board diagonal = {0}, full = {0};
    for (int box = 0; box < 3; box++) {
        uint8_t digits[9];
        rng_permutation(generator, digits, 9);
        for (int i = 0; i < 9; i++) diagonal.cell[30 * box + i / 3 * 9 + i % 3] = digits[i] + 1;
    }
    classical_solve(&diagonal, 1, &full);
    const symmetry transform = symmetry_random(generator);  // removes the solver's preference for low digits
    return symmetry_apply(&transform, &full);
}

void classical_generate(rng *generator, board *puzzle, board *solution) {
    *puzzle = *solution = random_solution(generator);
    uint8_t order[CELLS];
    rng_permutation(generator, order, CELLS);
    for (int i = 0; i < CELLS; i++) {
        const int cell = order[i];
        puzzle->cell[cell] = 0;
        if (has_other_solution(puzzle, cell, solution->cell[cell])) puzzle->cell[cell] = solution->cell[cell];
    }
}
