// Walks the lines of a file, and pairs its boards into puzzles and solutions.
#include "reader.h"

#include <inttypes.h>
#include <stdlib.h>

board board_from_cells(const char cells[CELLS]) {
    board b;
    for (int cell = 0; cell < CELLS; cell++) b.cell[cell] = is_clue(cells[cell]) ? (uint8_t)(cells[cell] - '0') : 0;
    return b;
}

// Whether a full board belongs to a puzzle. One that repeats most of the clues is meant to, even if it is wrong.
static bool resembles(const board *clues, const board *full) {
    return 4 * board_clues_changed(clues, full) < board_clues(clues);
}

static bool set_solution(reader *r, puzzle *p, board clues, board solution, int64_t line) {
    for (int cell = 0; cell < CELLS; cell++) {
        if (!clues.cell[cell] || clues.cell[cell] == solution.cell[cell]) continue;
        return parse_fail(r->error, line,
                          "the solution does not fit the puzzle: row %d, column %d is %d, but the clue is %d",
                          row_of(cell) + 1, column_of(cell) + 1, solution.cell[cell], clues.cell[cell]);
    }
    p->clues = clues;
    p->solution = solution;
    return true;
}

static bool add_puzzle(reader *r, const board *b, int64_t line, span name) {
    puzzle *p = puzzles_add(r->set);
    if (!p) return parse_fail(r->error, line, "out of memory");
    p->clues = *b;
    p->line = line;
    if (!span_length(name)) return true;
    p->name = calloc((size_t)span_length(name) + 1, 1);
    if (!p->name) return parse_fail(r->error, line, "out of memory");
    memcpy(p->name, name.start, (size_t)span_length(name));
    return true;
}

bool add_board(reader *r, const board *b, const int64_t lines[9]) {
    const bool full = board_clues(b) == CELLS, same_line = lines[0] == r->last_board_line;
    const bool announced = r->solution_announced;
    const span name = r->name;
    r->name = (span){0};
    r->solution_announced = false;
    r->pending_number_line = r->title_clues = r->title_undecoded = 0;
    r->last_board_line = lines[0];

    int first = 0, second = 0;
    if (board_find_clash(b, &first, &second)) {
        return parse_fail(
            r->error, lines[row_of(second)], "%s: two %ds in one %s, at row %d, column %d and row %d, column %d",
            full ? "the solution breaks the rules" : "the clues clash", b->cell[first], shared_unit(first, second),
            row_of(first) + 1, column_of(first) + 1, row_of(second) + 1, column_of(second) + 1);
    }
    puzzle *last = r->set->count > r->first ? &r->set->items[r->set->count - 1] : NULL;
    if (!last || has_solution(last)) return add_puzzle(r, b, lines[0], name);

    const bool last_full = board_clues(&last->clues) == CELLS;
    if (full && !last_full && (same_line || announced || resembles(&last->clues, b))) {
        return set_solution(r, last, last->clues, *b, lines[0]);
    }
    if (!full && last_full && (same_line || resembles(b, &last->clues))) {
        return set_solution(r, last, *b, last->clues, lines[0]);
    }
    if (same_line && full && resembles(&last->clues, b)) return set_solution(r, last, last->clues, *b, lines[0]);
    if (same_line && !full && board_clues(b) > 72 && resembles(&last->clues, b)) {
        return parse_fail(r->error, lines[0], "the solution has blanks");
    }
    return add_puzzle(r, b, lines[0], name);
}

// The end of the line at `start`. A list of cells that opens on the line and closes on a later one, as indented
// JSON writes it, counts as part of the line.
static const char *line_end(const char *start) {
    const char *end = start + strcspn(start, "\n"), *open = end;
    while (open > start && *open != '[' && *open != ']') open--;
    if (*open != '[') return end;
    const char *close = open + 1 + strcspn(open + 1, "[]#");
    span inside = {open + 1, close};
    for (span token; next_token(&inside, &token);) {
        if (!single_cell(token)) return end;
    }
    return *close == ']' ? close + strcspn(close, "[\n") : end;
}

static bool read_lines(reader *r, const char *text) {
    int64_t last_line = 1;
    for (const char *start = text + 1; *start;) {
        last_line = r->line;
        const span line = {start, line_end(start)};
        if (!read_line(r, line)) return false;
        start = line.end + (*line.end == '\n');
        r->line += span_count((span){line.start, start}, "\n");
    }
    if (!grid_flush_rows(r)) return false;
    if (r->open_brackets > 0)
        return parse_fail(r->error, last_line, "the file ends inside a list: a bracket is left open");
    if (r->pending_number_line) return parse_fail(r->error, r->pending_number_line, "a number with no puzzle after it");
    return r->set->count > r->first || parse_fail(r->error, 0, "no puzzles found");
}

bool puzzles_parse(puzzle_set *set, const char *text, parse_error *error) {
    char *plain = plain_text(text, error);
    reader r = {.set = set, .first = set->count, .error = error, .line = 1};
    const bool ok = plain && read_lines(&r, plain);
    free(r.rows);
    free(plain);
    return ok;
}
