// Cuts text into tokens, and groups the tokens that are cells.
#include <ctype.h>
#include <stdlib.h>

#include "reader.h"

enum { LETTER, SEPARATOR, CELL };

static int class_of(char c) {
    static const uint8_t classes[256] = {
        [' '] = SEPARATOR, ['\t'] = SEPARATOR, ['\n'] = SEPARATOR, [','] = SEPARATOR, [';'] = SEPARATOR,
        ['|'] = SEPARATOR, ['!'] = SEPARATOR,  [':'] = SEPARATOR,  ['/'] = SEPARATOR, ['\\'] = SEPARATOR,
        ['"'] = SEPARATOR, ['\''] = SEPARATOR, ['`'] = SEPARATOR,  ['='] = SEPARATOR, ['+'] = SEPARATOR,
        ['['] = SEPARATOR, [']'] = SEPARATOR,  ['{'] = SEPARATOR,  ['}'] = SEPARATOR, ['('] = SEPARATOR,
        [')'] = SEPARATOR, ['<'] = SEPARATOR,  ['>'] = SEPARATOR,  ['&'] = SEPARATOR, ['~'] = SEPARATOR,
        ['#'] = SEPARATOR, ['0'] = CELL,       ['1'] = CELL,       ['2'] = CELL,      ['3'] = CELL,
        ['4'] = CELL,      ['5'] = CELL,       ['6'] = CELL,       ['7'] = CELL,      ['8'] = CELL,
        ['9'] = CELL,      ['.'] = CELL,       ['_'] = CELL,       ['-'] = CELL,      ['*'] = CELL,
        ['x'] = CELL,      ['X'] = CELL,       ['o'] = CELL,       ['O'] = CELL,      ['?'] = CELL,
    };
    return classes[(uint8_t)c];
}

span span_trim(span s, const char *unwanted) {
    while (s.start < s.end && is_one_of(*s.start, unwanted)) s.start++;
    while (s.start < s.end && is_one_of(s.end[-1], unwanted)) s.end--;
    return s;
}

bool span_equal(span a, span b) {
    return span_length(a) == span_length(b) && memcmp(a.start, b.start, (size_t)span_length(a)) == 0;
}

int64_t span_count(span s, const char *wanted) {
    bool is_wanted[256] = {false};
    while (*wanted) is_wanted[(uint8_t)*wanted++] = true;
    int64_t count = 0;
    for (const char *c = s.start; c < s.end; c++) count += is_wanted[(uint8_t)*c];
    return count;
}

// Whether the text at `start` has the form of the pattern, in which 'd' is any digit and letters have either case.
static bool starts_like(const char *start, const char *end, const char *pattern) {
    for (; *pattern; pattern++, start++) {
        if (start == end || !(*pattern == 'd' ? is_digit(*start) : tolower((uint8_t)*start) == *pattern)) return false;
    }
    return true;
}

static bool is_like(span s, const char *pattern) {
    return span_length(s) == (int64_t)strlen(pattern) && starts_like(s.start, s.end, pattern);
}

bool span_has_word(span s, const char *lower_case) {
    for (; s.start < s.end; s.start++) {
        if (starts_like(s.start, s.end, lower_case)) return true;
    }
    return false;
}

// The length of the "" or " " at the start of `s`, which is how a list of strings writes a blank; or 0.
static int empty_string_length(span s) {
    if ((*s.start != '"' && *s.start != '\'') || !is_one_of(s.start[-1], ",;[( \t\n")) return 0;
    const int length = span_length(s) > 2 && s.start[1] == ' ' ? 3 : 2;
    if (span_length(s) < length || s.start[length - 1] != *s.start) return 0;
    return span_length(s) == length || is_one_of(s.start[length], ",;]) \t\n") ? length : 0;
}

// The length of the date with slashes at the start of `s`, or 0.
static int slashed_date_length(span s) {
    if (span_length(s) < 10 || (s.start[2] != '/' && s.start[4] != '/')) return 0;
    return starts_like(s.start, s.end, "dd/dd/dddd") || starts_like(s.start, s.end, "dddd/dd/dd") ? 10 : 0;
}

bool next_token(span *rest, span *token) {
    const char *at = rest->start;
    int length = 0;
    for (; at < rest->end && class_of(*at) == SEPARATOR; at++) {
        length = empty_string_length((span){at, rest->end});
        if (length) break;
        if (*at == '\\' && at + 1 < rest->end && at[1] == 'n') at++;  // a line end inside a string
    }
    token->start = at;
    if (!length) length = slashed_date_length((span){at, rest->end});
    at += length;
    // The sign of an exponent belongs to its number.
    while (!length && at < rest->end && (class_of(*at) != SEPARATOR || (*at == '+' && is_one_of(at[-1], "eE")))) at++;
    rest->start = token->end = at;
    return token->start < token->end;
}

// "5.", "5.0" or "5.000e+00", as NumPy and pandas write a digit.
static bool is_real_digit(span token) {
    if (is_like(token, "de+00")) return true;
    if (!starts_like(token.start, token.end, "d.")) return false;
    token.start += 2;
    while (token.start < token.end && *token.start == '0') token.start++;
    return token.start == token.end || is_like(token, "e+00");
}

char single_cell(span token) {
    if (span_length(token) == 1) return (char)(class_of(*token.start) == CELL ? *token.start : '\0');
    if (is_real_digit(token)) return *token.start;
    if (span_length(token) > 4) return '\0';
    static const char *const nothing[] = {"null", "none", "nil", "nan", "na", "\"\"", "''", "\" \"", "' '"};
    for (size_t i = 0; i < sizeof nothing / sizeof *nothing; i++) {
        if (is_like(token, nothing[i])) return EMPTY;
    }
    return '\0';
}

// How many cells a token has: none if it is a word or a date.
static int64_t cells_in(span token) {
    if (single_cell(token)) return 1;
    for (const char *c = token.start; c < token.end; c++) {
        if (class_of(*c) != CELL) return 0;
    }
    const bool date = is_like(token, "dddd-dd-dd") || is_like(token, "dd-dd-dddd") || is_like(token, "dd.dd.dddd");
    return date ? 0 : span_length(token);
}

bool next_group(span *rest, token_group *r) {
    span token;
    if (!next_token(rest, &token)) return false;
    const int64_t width = cells_in(token);
    *r = (token_group){token, 1, width};
    int64_t length = 0;  // of the group's tokens, so that a rating of 5.0 does not join the cells before it
    for (span ahead = *rest; width; *rest = ahead) {
        if (single_cell(token) != EMPTY) length = span_length(token);
        if (!next_token(&ahead, &token) || cells_in(token) != width) break;
        if (length && span_length(token) != length && single_cell(token) != EMPTY) break;
        const bool list_ends = memchr(r->text.end, ']', (size_t)(token.start - r->text.end));
        if (list_ends && r->cells % 3 != 0) break;  // a short row must not borrow from a long one
        *r = (token_group){{r->text.start, token.end}, r->tokens + 1, r->cells + width};
    }
    return true;
}

bool next_cells(span *rest, char *cells, int count) {
    span token;
    for (int filled = 0; filled < count;) {
        if (!next_token(rest, &token)) return false;
        const char single = single_cell(token);
        if (single) {
            cells[filled++] = single;
        } else {
            for (const char *c = token.start; c < token.end && filled < count; c++) cells[filled++] = *c;
        }
    }
    return true;
}

int64_t small_number(span token) {
    if (span_length(token) > 1 && token.end[-1] == '.') token.end--;
    if (!span_length(token) || span_length(token) > 7 || span_count(token, DIGITS) != span_length(token)) return -1;
    return strtol(token.start, NULL, 10);
}

bool is_frame_line(span text) { return span_count(text, "-_*=+") > 0 && span_count(text, DIGITS) == 0; }
