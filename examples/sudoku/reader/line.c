// Decides what a line is: whole boards, rows of a grid, a frame, a title, a comment, or a damaged puzzle.
#include <inttypes.h>

#include "../../cli/input.h"
#include "reader.h"

// What the token groups of a line add up to.
typedef struct {
    int64_t tokens, words, cells, boards;
    int64_t board_token;  // how many tokens stand before the first board
    token_group longest;  // the group with most cells
    token_group damaged;  // the first that looks like a board and is none
} line_summary;

// A digit beside separate cells is an id or a rating if its separator is unlike theirs, or if it is one too many and
// counts the puzzles.
static token_group without_id(const reader *r, token_group cells) {
    if (cells.tokens != cells.cells || cells.cells < CELLS || cells.cells % CELLS > 1) return cells;
    span rest = cells.text, first, second, third, last, before_last;
    next_token(&rest, &first);
    next_token(&rest, &second);
    next_token(&rest, &third);
    for (last = before_last = third; rest.start < rest.end; next_token(&rest, &last)) before_last = last;
    const bool one_too_many = cells.cells % CELLS == 1;
    const char *ignored = one_too_many ? "" : " \n";
    const span usual = span_trim((span){second.end, third.start}, ignored);
    if (!span_equal(span_trim((span){first.end, second.start}, ignored), usual) ||
        (one_too_many && small_number(first) == r->set->count - r->first + 1)) {
        return (token_group){{second.start, last.end}, cells.tokens - 1, cells.cells - 1};
    }
    if (span_equal(span_trim((span){before_last.end, last.start}, ignored), usual)) return cells;
    return (token_group){{first.start, before_last.end}, cells.tokens - 1, cells.cells - 1};
}

static bool holds_boards(token_group x) {
    return x.cells && x.cells % CELLS == 0 && CELLS % (x.cells / x.tokens) == 0 && !is_frame_line(x.text);
}

// What a spreadsheet leaves of 81 digits: "4.3007E+78".
static bool is_huge_number(span word) {
    return span_length(word) >= 5 && is_digit(word.end[-5]) && is_one_of(word.end[-4], "eE") && word.end[-3] == '+' &&
           is_one_of(word.end[-2], "45678") && is_digit(word.end[-1]);
}

// Or what it writes for them in a format with decimals, or with points between the thousands.
static bool is_formatted_number(span word) {
    const int64_t points = span_count(word, "."), length = span_length(word);
    if (length <= CELLS + 1 || points + span_count(word, DIGITS) != length) return false;
    return (points == 1 && span_trim(word, "0").end[-1] == '.') || (points == (length - 1) / 4 && word.end[-4] == '.');
}

// The bounds lie above what ids, hashes and ratings reach.
static bool is_damaged_board(token_group x) {
    const int64_t length = span_length(x.text);
    if (x.cells) return (x.cells > 40 || x.cells / x.tokens > 24) && !is_frame_line(x.text);
    if (length <= 20) return is_huge_number(x.text);
    const int64_t digits = span_count(x.text, DIGITS), letters = length - span_count(x.text, DIGITS BLANKS);
    if (length == CELLS && digits >= 17 && span_count(x.text, "-_") < 2) return true;
    if (length > 64) return digits >= 8 && 4 * letters < length;
    return is_huge_number(x.text) || (digits && letters <= 2 && 2 * span_count(x.text, "0.") > length);
}

static line_summary summarize_line(const reader *r, span line) {
    line_summary s = {0};
    for (token_group x; next_group(&line, &x); s.tokens += x.tokens) {
        const token_group cells = without_id(r, x);
        s.words += !x.cells;
        s.cells += x.cells;
        if (x.cells > s.longest.cells) s.longest = x;
        if (holds_boards(cells)) {
            if (!s.boards) s.board_token = s.tokens;
            s.boards += cells.cells / CELLS;
        } else if (!s.damaged.tokens && is_damaged_board(x)) {
            s.damaged = cells;
        }
    }
    return s;
}

static bool refuse_count(reader *r, int64_t cells) {
    return parse_fail(r->error, r->line, "%" PRId64 " cell%s, wanted 81 in a puzzle or 9 in a row of a grid", cells,
                      cells == 1 ? "" : "s");
}

static int shown_length(span s) {
    if (span_length(s) <= 24) return (int)span_length(s);
    int length = 24;
    while (length > 1 && (s.start[length] & 0xC0) == 0x80) length--;  // whole UTF-8 characters
    return length;
}

static bool refuse_cell(reader *r, span cell) {
    return parse_fail(r->error, r->line, "a cell is '%.*s', wanted a digit or a blank (0 . _ - * x o ?)",
                      shown_length(cell), cell.start);
}

static bool refuse_number(reader *r, span number) {
    return parse_fail(r->error, r->line,
                      "a spreadsheet took the board for the number %.*s%s: import its column as text",
                      shown_length(number), number.start, shown_length(number) < span_length(number) ? "..." : "");
}

static bool refuse_damaged(reader *r, token_group x) {
    if (is_huge_number(x.text) || is_formatted_number(x.text)) return refuse_number(r, x.text);
    if (x.cells) return refuse_count(r, x.cells);
    const char *odd = x.text.start;
    while (is_one_of(*odd, CLUES BLANKS)) odd++;
    int length = 1;
    while ((odd[length] & 0xC0) == 0x80) length++;  // all of a UTF-8 character
    return refuse_cell(r, (span){odd, odd + length});
}

static bool add_line_board(reader *r, const char cells[CELLS]) {
    enum { KEPT = 15 };  // a spreadsheet keeps so many digits of a number, and writes zeros for the rest
    if (is_clue(cells[0]) && cells[KEPT] == '0' && !memcmp(cells + KEPT, cells + KEPT + 1, CELLS - KEPT - 1)) {
        return refuse_number(r, (span){cells, cells + CELLS});
    }
    int64_t lines[9];
    for (int row = 0; row < 9; row++) lines[row] = r->line;
    const board b = board_from_cells(cells);
    return grid_flush_rows(r) && add_board(r, &b, lines);
}

static bool names_solution(span text) { return span_has_word(text, "solution") || span_has_word(text, "answer"); }

static void note_announcement(reader *r, span text) { r->solution_announced |= names_solution(text); }

static bool read_boards(reader *r, span line, const line_summary *s) {
    r->board_separators = table_of(line).separators;
    const bool lone_in_table = s->boards == 1 && r->board_separators && r->board_separators == r->solution_separators;
    r->board_token = s->board_token;
    char cells[CELLS];
    for (token_group x; next_group(&line, &x);) {
        if (!x.cells && r->last_board_line != r->line) note_announcement(r, x.text);
        x = without_id(r, x);
        if (!holds_boards(x)) continue;
        while (next_cells(&x.text, cells, CELLS)) {
            if (lone_in_table && span_count((span){cells, cells + CELLS}, CLUES) == CELLS) {
                return parse_fail(r->error, r->line, "this line of the table has a solution but no puzzle");
            }
            if (!add_line_board(r, cells)) return false;
        }
    }
    return true;
}

static bool add_row(reader *r, const char cells[9], grid_row row) {
    memcpy(row.cells, cells, 9);
    row.line = r->line;
    return grid_add_row(r, row);
}

// Whether the line's longest group is one or more rows. Several must be in brackets: else they may be grids side by
// side.
static bool holds_rows(span line, const line_summary *s) {
    const token_group x = s->longest;
    if (!x.cells || 9 % (x.cells / x.tokens) != 0) return false;
    if (is_frame_line(line) && (s->cells != 9 || s->words || span_count(line, "+="))) return false;
    const bool titled = s->words && x.text.start - span_trim(line, " \t").start > 4 && !span_count(line, "[|");
    if (titled && x.tokens == 1) return false;  // "Puzzle 123456789"
    return x.cells == 9 || (x.cells == 10 && is_digit(*x.text.start)) ||
           (x.cells % 9 == 0 && span_count(x.text, "[({"));
}

static bool starts_with_word(span line) {
    token_group first;
    return next_group(&line, &first) && !first.cells;
}

static bool read_rows(reader *r, span line, const line_summary *s) {
    if (starts_with_word(line)) r->board_token = 1;
    span rest = s->longest.text;
    char number = '\0', cells[9];
    if (s->longest.cells == 10) next_cells(&rest, &number, 1);
    if (s->words) note_announcement(r, line);
    const int64_t items = s->words && !number ? 0 : 9 + s->tokens - s->longest.tokens + (number != 0);
    while (next_cells(&rest, cells, 9)) {
        if (!add_row(r, cells, (grid_row){.items = items, .number = number})) return false;
    }
    return true;
}

// Whether a line with no board has a few cells where the last line with one had its board. They may be the number of
// a title, as in "Grid 12", unless the file breaks off there.
static bool has_truncated_board(const reader *r, span line, span *fragment) {
    const bool breaks_off = *line.end == '\0' && !span_has_word(line, "total");
    for (int64_t i = 0; i <= r->board_token; i++) {
        if (!next_token(&line, fragment)) return false;
    }
    if (!r->board_token || is_frame_line(*fragment) || span_count(*fragment, DIGITS BLANKS) != span_length(*fragment))
        return false;
    return breaks_off || (span_length(*fragment) >= 5 && small_number(*fragment) < 1000);
}

// The bytes that are not UTF-8.
static int64_t count_undecoded(span line) {
    int64_t count = 0;
    for (const char *c = line.start; c < line.end;) {
        const int size = utf8_size(c);
        count += !size;
        c += size ? size : 1;
    }
    return count;
}

// Blanks or frames in another encoding look like letters, and would make a whole puzzle pass for titles.
static bool check_titles_hide_no_puzzle(reader *r, span line) {
    enum { FEWEST_CLUES = 17, FEWEST_UNDECODED = 3 };
    const int64_t undecoded = count_undecoded(line);
    if (!undecoded) return true;
    r->title_undecoded += undecoded;
    r->title_clues += span_count(line, CLUES);
    return r->title_clues < FEWEST_CLUES || r->title_undecoded < FEWEST_UNDECODED ||
           parse_fail(r->error, r->line, "digits among bytes that are not UTF-8 may be a puzzle: give --encoding");
}

// A line with words and no board is a title, unless it is a damaged row, or a table's line that lacks its puzzle.
static bool read_title(reader *r, span line, const line_summary *s) {
    span fragment = line;
    if (has_truncated_board(r, line, &fragment)) return refuse_count(r, span_length(fragment));
    const table t = table_of(line);
    const bool in_table = t.separators == r->board_separators && table_of(span_trim(line, " \t,;|")).separators;
    if (in_table && s->cells && !span_has_word(line, "total") && !span_count(line, ":")) {
        return parse_fail(r->error, r->line, "this line of the table has no puzzle");
    }
    if (!grid_flush_rows(r) || !check_titles_hide_no_puzzle(r, line)) return false;
    note_announcement(r, line);
    if (!t.separators && !span_count(line, "\"[=")) r->name = span_trim(line, " :");
    if (t.separators && !s->cells && names_solution(line)) r->solution_separators = t.separators;
    return read_header(r, line);
}

// A number on its own may count the puzzles, at the top, or number the next one. Any other is a puzzle cut short.
static bool read_number(reader *r, span line, const line_summary *s) {
    const bool decorated = s->tokens == 3 && is_one_of(*line.start, "-*") && *line.start == line.end[-1];  // "-- 7 --"
    const span digits = decorated ? span_trim(line, "-* ") : s->longest.text;
    const int64_t number = s->tokens == 1 || decorated ? small_number(digits) : -1;
    if (number >= 0 && r->row_count >= 9 && !grid_flush_rows(r)) return false;
    const int64_t so_far = r->set->count - r->first;
    const bool in_order = so_far == 0 || number == so_far + 1 || number == r->last_number + 1;
    if (number < 0 || r->row_count || !in_order || (*digits.start == '0' && span_length(digits) > 3)) {
        const table t = table_of(line);
        const bool has_empty_fields = t.separator != '|' && t.separators >= s->tokens && s->tokens == s->cells;
        return refuse_count(r, has_empty_fields ? t.separators + 1 : s->cells);
    }
    r->last_number = number;
    r->pending_number_line = r->line;
    return true;
}

// Whether the '#' at `mark` begins an id ("#12"), a field of a table, or a spreadsheet's error ("#N/A", "#REF!").
static bool is_data(const char *mark, bool starts_line) {
    const size_t digits = strspn(mark + 1, DIGITS), capitals = strspn(mark + 1, "ABCDEFILMNRUV/0");
    if (strncmp(mark, "#N/A", 4) == 0 || (capitals >= 3 && is_one_of(mark[1 + capitals], "!?"))) return true;
    if (!starts_line) return is_one_of(mark[-1], ",;\"");
    return digits > 0 && digits <= 7 && !is_one_of(mark[1 + digits], BLANKS);
}

// Where a comment starts in the line, or the line's end.
static const char *comment_start(span line) {
    const char *first = span_trim(line, " \t").start;
    for (const char *c = first; c < line.end; c++) {
        if (*c == '#' && !is_data(c, c == first)) return c;
        if ((*c == '%' && c == first) || (*c == '/' && c[1] == '/' && c[-1] != ':')) return c;
    }
    return line.end;
}

// The item of a list in Markdown or YAML: "- [5, 3, 0, ...]" or "- 530070000".
static span without_bullet(span line) {
    const span item = span_trim(line, " ");
    if (span_length(item) < 6 || !is_one_of(item.start[0], "-*") || item.start[1] != ' ') return line;
    return item.start[2] == '[' || !memchr(item.start + 2, ' ', 4) ? (span){item.start + 2, line.end} : line;
}

// How many more brackets the line opens than it closes. Those in a string that ends on the line are part of a name.
static int64_t brackets_opened(span line) {
    int64_t outside = 0, inside = 0;
    bool quoted = false;
    for (const char *c = line.start; c < line.end; c++) {
        if (*c == '\\' && quoted && c + 1 < line.end && is_one_of(c[1], "\"\\")) {
            c++;
        } else if (*c == '"') {
            quoted = !quoted;
            inside = 0;
        }
        *(quoted ? &inside : &outside) += (*c == '[' || *c == '{') - (*c == ']' || *c == '}');
    }
    // In Shift JIS and GBK, the second byte of a letter may be that of a bracket.
    return outside + inside > 0 && count_undecoded(line) ? 0 : outside + inside;
}

static bool read_content(reader *r, span line) {
    r->open_brackets += brackets_opened(line);
    line = without_id_columns(r, without_bullet(line));
    char cells[MAX_FIELDS];
    const int sparse = read_sparse_line(line, cells);
    if (sparse) r->board_token = starts_with_word(line);
    if (sparse == 9 || sparse == 10) {
        const int64_t separators = table_of(line).separators;
        const grid_row row = {.number = (char)(sparse == 10 ? cells[0] : '\0'),
                              .width = separators ? separators : span_length(line)};
        return add_row(r, cells + sparse - 9, row);
    }
    if (sparse && span_count((span){cells, cells + sparse}, " ") == sparse) return grid_add_gap(r);
    if (sparse) return add_line_board(r, cells) && (sparse == CELLS || add_line_board(r, cells + CELLS));

    const line_summary s = summarize_line(r, line);
    if (!s.boards && counts_columns(line)) return grid_flush_rows(r) && read_header(r, line);
    if (s.boards) return s.damaged.tokens ? refuse_damaged(r, s.damaged) : read_boards(r, line, &s);
    if (holds_rows(line, &s)) return read_rows(r, line, &s);
    span odd;
    if (find_odd_field(line, &odd)) return refuse_cell(r, odd);
    if (s.damaged.tokens) return refuse_damaged(r, s.damaged);
    if (s.words) return s.cells > 60 && !is_frame_line(line) ? refuse_count(r, s.cells) : read_title(r, line, &s);
    if (is_frame_line(line)) return true;
    if (!span_length(span_trim(line, " \t,;\"'"))) return grid_add_gap(r);
    if (s.cells == 9 && next_cells(&line, cells, 9))
        return add_row(r, cells, (grid_row){.items = 9});  // spaced unevenly
    return !s.cells || read_number(r, line, &s);
}

bool read_line(reader *r, span line) {
    const span before = {line.start, comment_start(line)};
    if (before.end == line.end) return read_content(r, line);
    if (!span_length(span_trim(before, " \t"))) {
        if (r->row_count >= 9 && !grid_add_gap(r)) return false;  // the grid above keeps its own name
        if (!r->row_count) r->name = span_trim(line, " \t#/%");
        return true;
    }
    // In "Book #3,..." the puzzle is yet to come, and in one line of JSON there may be more.
    const line_summary s = summarize_line(r, before);
    const bool is_comment =
        s.boards ? !span_count(before, "{") : !summarize_line(r, line).boards && (s.cells || !s.words);
    return read_content(r, is_comment ? before : line);
}
