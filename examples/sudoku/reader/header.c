// Tables with a column for each cell. Only the header tells an id or a rating of one digit from the cells beside it.
#include "reader.h"

bool counts_columns(span line) {
    int64_t columns = 0, last = 0;
    for (span token; next_token(&line, &token); columns++) {
        if (columns && small_number(token) != last + 1) return false;
        last = small_number(token);
    }
    return columns >= CELLS;
}

// Whether two columns' names differ only in their numbers, and those fall: "c19" and then "c2".
static bool counts_down(span left, span right) {
    span left_stem = left, right_stem = right;
    while (span_length(left_stem) && is_digit(left_stem.end[-1])) left_stem.end--;
    while (span_length(right_stem) && is_digit(right_stem.end[-1])) right_stem.end--;
    return span_equal(left_stem, right_stem) &&
           small_number((span){left_stem.end, left.end}) > small_number((span){right_stem.end, right.end});
}

// The names of the cells' columns end in a digit (r1c1, cell_0, 17); those of the others do not.
bool read_header(reader *r, span line) {
    const table t = table_of(line);
    if (t.separators < CELLS - 1 || t.separators >= MAX_FIELDS) return true;
    int before = 0, numbered = 0, after = 0;
    int64_t raw_length = 0;
    bool in_order = true;
    for (span name, previous = {0}; next_field(&line, t.separator, &name, &raw_length); previous = name) {
        if (span_length(name) && is_digit(name.end[-1])) {
            if (numbered++ % CELLS && counts_down(previous, name)) in_order = false;
        } else if (numbered) {
            after++;
        } else {
            before++;
        }
    }
    if (!numbered || numbered % CELLS) return true;
    r->leading_ids = before;
    r->trailing_ids = after;
    return in_order ||
           parse_fail(r->error, r->line, "the columns of cells are out of order: sort them by their numbers");
}

span without_id_columns(const reader *r, span line) {
    if (!r->leading_ids && !r->trailing_ids) return line;
    const table t = table_of(line);
    const int64_t cells = t.separators + 1 - r->leading_ids - r->trailing_ids;
    if (cells <= 0 || cells % CELLS) return line;
    for (int left = r->leading_ids; left > 0;) left -= *line.start++ == t.separator;
    for (int left = r->trailing_ids; left > 0;) left -= *--line.end == t.separator;
    return line;
}
