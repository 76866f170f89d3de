// Lines that do not write their blanks, so that only a digit's place tells its cell.
#include "reader.h"

table table_of(span line) {
    table best = {0};
    for (const char *c = ",;\t|"; *c; c++) {
        const int64_t uses = span_count(line, (char[]){*c, '\0'});
        if (uses > best.separators) best = (table){*c, uses};
    }
    return best;
}

bool next_field(span *rest, char separator, span *field, int64_t *raw_length) {
    if (rest->start > rest->end) return false;
    const char *found = memchr(rest->start, separator, (size_t)span_length(*rest));
    const span raw = {rest->start, found ? found : rest->end};
    *field = span_trim(raw, " \"'");
    *raw_length = span_length(raw);
    rest->start = raw.end + 1;
    return true;
}

bool find_odd_field(span line, span *odd) {
    const table t = table_of(line);
    const char separator = (char)(t.separators >= 8 ? t.separator : ' ');
    int64_t raw_length = 0, fields = 0, cells = 0, others = 0;
    for (span field; next_field(&line, separator, &field, &raw_length);) {
        if (!span_length(field)) {
            fields += separator != ' ';
        } else if (single_cell(field)) {
            fields++;
            cells++;
        } else if (!is_one_of(*field.start, "|!")) {
            fields++;
            others++;
            *odd = field;
        }
    }
    return others == 1 && cells >= 2 && (fields == 9 || fields == CELLS);
}

// "5,,8,,4,,,," or "| 5 |   | 8 || ...". Fields that are no cells may stand before the cells and after them.
static int read_fields(span line, table t, char cells[MAX_FIELDS]) {
    const span framed = span_trim(line, " ");
    bool padded = false;
    if (t.separator == '|' && t.separators > 9 && t.separators != CELLS - 1 && *framed.start == '|' &&
        framed.end[-1] == '|') {
        line = (span){framed.start + 1, framed.end - 1};
        padded = span_count(line, " ") > 0;
    }
    int count = 0;
    bool titled = false;
    int64_t raw_length = 0;
    for (span field; count < MAX_FIELDS && next_field(&line, t.separator, &field, &raw_length);) {
        if (padded && !raw_length) continue;  // the middle of a double bar
        const char cell = (char)(span_length(field) ? single_cell(field) : EMPTY);
        const bool counts_rows = cell == '0' && count == 0 && t.separators == 9;
        if ((is_one_of(cell, BLANKS) && !counts_rows) || span_length(field) >= CELLS - 9)
            return 0;  // blanks are written after all
        if (cell) {
            cells[count++] = cell;
        } else if (count) {
            return span_count(line, CLUES) >= 17 ? 0 : count;  // the rest is a rating or a note, if it is short
        } else {
            titled |= span_length(field) > 2;
        }
    }
    return titled && span_count((span){cells, cells + count}, CLUES) == 0 ? 0 : count;  // "Grid 1,,,,,,,,,"
}

// "| 5   8 |   4   |       |", with or without the outer bars. The middle box gives the spacing.
static int read_boxes(span line, int64_t bars, char cells[9]) {
    const char *left = memchr(line.start, '|', (size_t)span_length(line));
    if (bars == 4) left = memchr(left + 1, '|', (size_t)(line.end - left - 1));
    const int64_t width = (const char *)memchr(left + 1, '|', (size_t)(line.end - left - 1)) - left - 1;
    if (width < 3 || width % 2 == 0) return 0;
    int64_t clues = 0;
    for (int i = 0; i < 9; i++) {
        const int64_t box = left - line.start - width + i / 3 * (width + 1);
        const int64_t at = box + width / 2 + (i % 3 - 1) * ((width + 1) / 3);
        cells[i] = (char)(at >= 0 && at < span_length(line) && is_clue(line.start[at]) ? line.start[at] : EMPTY);
        clues += cells[i] != EMPTY;
    }
    return clues + span_count(line, "|: ") == span_length(line) ? 9 : 0;
}

// "5 8 4    ": a character a cell, or in a row a cell at every other character.
static int read_characters(span line, char cells[MAX_FIELDS]) {
    const int64_t length = span_length(line), step = length == 17 ? 2 : 1, count = (length + step - 1) / step;
    if (count != 9 && count != CELLS) return 0;
    for (int64_t i = 0; i < count; i++) cells[i] = line.start[i * step];
    const int64_t clues = span_count((span){cells, cells + count}, CLUES);
    return clues < count && clues + span_count(line, " ") == length ? (int)count : 0;
}

int read_sparse_line(span line, char cells[MAX_FIELDS]) {
    if (memchr(line.start, '[', (size_t)span_length(line))) return 0;  // a list writes every item
    const table t = table_of(line);
    if (!t.separator) return read_characters(line, cells);
    if (t.separator == '|' && (t.separators == 2 || t.separators == 4)) return read_boxes(line, t.separators, cells);

    const int fields = read_fields(line, t, cells);
    if (fields == 10 && memchr(cells, EMPTY, 10)) return 10;
    const int count = fields >= 2 * CELLS ? 2 * CELLS : fields >= CELLS ? CELLS : 9;
    if (fields < count || !memchr(cells, EMPTY, (size_t)count)) return 0;
    return span_count((span){cells + count, cells + fields}, " ") == fields - count ? count : 0;
}
