// With few clues, a contradiction may involve a handful of cells, and backtracking finds it again under every way to
// fill the others. So this search counts how often each constraint fails, branches on those that fail most, and
// restarts now and then: the dom/wdeg heuristic of constraint solvers.
#include "exact_cover.h"

// A choice is a digit in a cell: 9 * cell + digit - 1. A constraint wants exactly one of nine choices: a digit for a
// cell, or a place for a digit in a row, in a column or in a box.
enum { KINDS = 4, CONSTRAINTS = KINDS * CELLS, CHOICES = 9 * CELLS };

typedef struct {
    uint16_t open[CONSTRAINTS];  // a bit for each of its choices that is not ruled out
} cover;

typedef struct {
    int constraint, bit;
} membership;

typedef struct {
    membership of_choice[CHOICES][KINDS];
    int choices[CONSTRAINTS][9];
    int64_t failures[CONSTRAINTS];
    int64_t nodes_left;  // before the next restart
} search_state;

static void index_constraints(search_state *s) {
    for (int choice = 0; choice < CHOICES; choice++) {
        const int cell = choice / 9, digit = choice % 9, row = row_of(cell), column = column_of(cell);
        const membership all[KINDS] = {{cell, digit},
                                       {CELLS + 9 * row + digit, column},
                                       {2 * CELLS + 9 * column + digit, row},
                                       {3 * CELLS + 9 * box_of(cell) + digit, row % 3 * 3 + column % 3}};
        for (int kind = 0; kind < KINDS; kind++) {
            s->of_choice[choice][kind] = all[kind];
            s->choices[all[kind].constraint][all[kind].bit] = choice;
        }
    }
}

static bool take(search_state *s, cover *c, int choice);

// This and `take` draw all consequences, and return false on a contradiction.
static bool rule_out(search_state *s, cover *c, int choice) {
    const membership *all = s->of_choice[choice];
    if (!(c->open[all->constraint] >> all->bit & 1)) return true;
    for (const membership *m = all; m < all + KINDS; m++) {
        if (c->open[m->constraint] &= ~(1U << m->bit)) continue;
        s->failures[m->constraint]++;
        return false;
    }
    for (const membership *m = all; m < all + KINDS; m++) {
        const unsigned open = c->open[m->constraint];
        if (!(open & (open - 1)) && !take(s, c, s->choices[m->constraint][__builtin_ctz(open)])) return false;
    }
    return true;
}

static bool take(search_state *s, cover *c, int choice) {
    for (const membership *m = s->of_choice[choice]; m < s->of_choice[choice] + KINDS; m++) {
        for (unsigned rivals = c->open[m->constraint] & ~(1U << m->bit); rivals; rivals &= rivals - 1) {
            if (!rule_out(s, c, s->choices[m->constraint][__builtin_ctz(rivals)])) return false;
        }
    }
    return true;
}

// The undecided constraint with the fewest choices for each failure, or -1.
static int tightest_constraint(const search_state *s, const cover *c) {
    int best = -1;
    int64_t best_choices = 1, best_weight = 0;
    for (int i = 0; i < CONSTRAINTS; i++) {
        const int64_t choices = __builtin_popcount(c->open[i]), weight = 1 + s->failures[i];
        if (choices < 2 || choices * best_weight >= best_choices * weight) continue;
        best = i;
        best_choices = choices;
        best_weight = weight;
    }
    return best;
}

// False too if it ran out of nodes. It leaves in `c` what it has proved.
static bool search(search_state *s, cover *c) {
    for (int constraint; (constraint = tightest_constraint(s, c)) >= 0;) {
        if (--s->nodes_left < 0) return false;
        const int choice = s->choices[constraint][__builtin_ctz(c->open[constraint])];
        cover next = *c;
        if (take(s, &next, choice) && search(s, &next)) return true;
        if (s->nodes_left < 0 || !rule_out(s, c, choice)) return false;
    }
    return true;
}

bool exact_cover_exists(const uint16_t allowed[CELLS]) {
    search_state s = {0};
    index_constraints(&s);
    cover c;
    for (int i = 0; i < CONSTRAINTS; i++) c.open[i] = 0777;
    for (int choice = 0; choice < CHOICES; choice++) {
        if (!(allowed[choice / 9] >> choice % 9 & 1) && !rule_out(&s, &c, choice)) return false;
    }
    for (int64_t nodes = 100;; nodes += nodes / 4) {
        s.nodes_left = nodes;
        if (search(&s, &c)) return true;
        if (s.nodes_left >= 0) return false;
    }
}
