// Cuts rows into boards. Some lines can be judged only among their neighbours: "---------" is a row of blanks in one
// grid and part of the frame in another, and a spreadsheet saves the empty line between two grids as a row.
#include <inttypes.h>
#include <stdlib.h>

#include "reader.h"

static span cells_of(const grid_row *row) { return (span){row->cells, row->cells + 9}; }

static bool has_clue(const grid_row *row) { return span_count(cells_of(row), CLUES) > 0; }

// A row that may lie outside the grids: it has no clue, or it numbers the columns.
static bool may_be_padding(const grid_row *row) {
    return (!has_clue(row) && is_one_of(row->cells[0], "-_* ")) || memcmp(row->cells, "123456789", 9) == 0 ||
           memcmp(row->cells, "012345678", 9) == 0;
}

// Drops the rows of dashes, stars and the like, unless the rows with clues write their blanks that way.
// Returns whether any row has a clue; without one there is nothing to go by, and nothing is dropped.
static bool drop_frame_lines(reader *r) {
    bool in_use[128] = {false}, any_clue = false;
    for (int64_t i = 0; i < r->row_count; i++) {
        if (!has_clue(&r->rows[i])) continue;
        any_clue = true;
        for (int cell = 0; cell < 9; cell++) in_use[r->rows[i].cells[cell] & 127] = true;
    }
    if (!any_clue) return false;
    int64_t kept = 0;
    for (int64_t i = 0; i < r->row_count; i++) {
        const grid_row row = r->rows[i];
        if (in_use[row.cells[0] & 127] || !may_be_padding(&row)) r->rows[kept++] = row;
    }
    r->row_count = kept;
    return true;
}

static board board_at(const grid_row *rows) {
    char cells[CELLS];
    for (int64_t row = 0; row < 9; row++) memcpy(cells + 9 * row, rows[row].cells, 9);
    return board_from_cells(cells);
}

// Where the grids lie among the rows: after `lead` rows of padding, with `spacing` more between two, and any number
// last.
typedef struct {
    int lead, spacing;
    int64_t grids;
} placement;

// Counts the grids, and leaves none if they would clash or if a row outside them is no padding.
static placement try_placement(const reader *r, int lead, int spacing) {
    int64_t needed = r->row_count;
    while (needed > 0 && may_be_padding(&r->rows[needed - 1])) needed--;
    placement p = {lead, spacing, 0};
    for (int64_t i = 0; i < needed;) {
        int first = 0, second = 0;
        const bool outside = i < lead + p.grids * (9 + spacing);
        if (outside ? !may_be_padding(&r->rows[i]) : i + 9 > r->row_count) return (placement){0};
        if (!outside) {
            const board b = board_at(&r->rows[i]);
            if (board_find_clash(&b, &first, &second)) return (placement){0};
            p.grids++;
        }
        i += outside ? 1 : 9;
    }
    // Empty rows above the first grid but none between grids is no layout, but a file that has lost some rows.
    return lead && !spacing && p.grids > 1 && !has_clue(r->rows) && r->rows->cells[0] == EMPTY ? (placement){0} : p;
}

static bool find_placement(reader *r, placement *found) {
    enum { MAX_PADDING = 3 };
    const bool whole = r->row_count % 9 == 0;
    *found = whole ? try_placement(r, 0, 0) : (placement){0};
    if (found->grids) return true;
    for (int lead = 0; lead <= MAX_PADDING; lead++) {
        placement p = {0};
        for (int spacing = 0; spacing <= MAX_PADDING && !p.grids; spacing++) p = try_placement(r, lead, spacing);
        if (p.grids && found->grids) {
            return parse_fail(r->error, r->rows[0].line,
                              "cannot tell which empty rows belong to the grid: delete the others");
        }
        if (p.grids) *found = p;
    }
    if (found->grids) return true;
    found->grids = r->row_count / 9;
    if (whole) return true;  // add_board will name the clash
    const bool cut_short = r->rows_before_gap % 3 != 0 || r->row_count - r->rows_before_gap == 9;
    const int64_t rows = cut_short ? r->rows_before_gap : r->row_count;
    return parse_fail(r->error, r->rows[0].line,
                      "the grid from here to line %" PRId64 " has %" PRId64 " row%s, wanted 9%s",
                      r->rows[rows - 1].line, rows, rows == 1 ? "" : "s", rows > 12 ? " for each board" : "");
}

static bool differ(int64_t a, int64_t b) { return a && b && a != b; }

static bool add_grid(reader *r, const grid_row *rows) {
    int64_t lines[9];
    for (int i = 0; i < 9; i++) lines[i] = rows[i].line;
    for (int i = 1; i < 9; i++) {
        const grid_row *above = &rows[i - 1], *row = &rows[i];
        if (differ(above->items, row->items) || differ(above->width, row->width)) {
            return parse_fail(r->error, row->line, "this row and the one above it have different numbers of cells");
        }
        if (above->number && row->number && row->number != above->number + (above->number != EMPTY)) {
            return parse_fail(r->error, above->line, "10 cells, wanted 9 in a row of a grid");
        }
    }
    const board b = board_at(rows);
    return add_board(r, &b, lines);
}

// If each row of ten fields ends in an empty one, it is that one that is spare, and not the first.
static void drop_trailing_fields(reader *r) {
    for (int64_t i = 0; i < r->row_count; i++) {
        if (r->rows[i].number && r->rows[i].cells[8] != EMPTY) return;
    }
    for (grid_row *row = r->rows; row < r->rows + r->row_count; row++) {
        if (!row->number) continue;
        memmove(row->cells + 1, row->cells, 8);
        row->cells[0] = row->number;
        row->number = '\0';
    }
}

bool grid_flush_rows(reader *r) {
    if (!r->row_count) return true;
    drop_trailing_fields(r);
    bool all_padding = !drop_frame_lines(r);
    for (int64_t i = 0; i < r->row_count; i++) all_padding = all_padding && may_be_padding(&r->rows[i]);
    if (r->rows_before_gap > r->row_count) r->rows_before_gap = 0;
    placement p = {0};
    bool ok = all_padding || find_placement(r, &p);
    for (int64_t i = 0; ok && i < p.grids; i++) ok = add_grid(r, &r->rows[p.lead + i * (9 + p.spacing)]);
    r->row_count = r->rows_before_gap = 0;
    return ok;
}

bool grid_add_gap(reader *r) {
    drop_frame_lines(r);
    if (r->row_count >= 9) return grid_flush_rows(r);
    r->rows_before_gap = r->row_count;
    return true;
}

bool grid_add_row(reader *r, grid_row row) {
    if (r->row_count == r->row_capacity) {
        const int64_t capacity = 2 * r->row_capacity + 16;
        grid_row *rows = realloc(r->rows, (size_t)capacity * sizeof *rows);
        if (!rows) return parse_fail(r->error, row.line, "out of memory");
        r->rows = rows;
        r->row_capacity = capacity;
    }
    r->rows[r->row_count++] = row;
    return true;
}
