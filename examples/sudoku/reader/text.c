// Replaces Unicode's spaces, dashes and frames by ASCII, so that the other stages meet one kind of each.
#include <stdlib.h>

#include "../../cli/input.h"
#include "reader.h"

// The character at `c`, whose `size` is that of utf8_size.
static uint32_t code_at(const char *c, int size) {
    uint32_t code = (uint8_t)*c & (size == 1 ? 0x7FU : 0x7FU >> size);
    for (int i = 1; i < size; i++) code = code << 6 | (c[i] & 0x3FU);
    return code;
}

// The ASCII that a character means in a puzzle, or NULL.
static const char *plain_form(uint32_t code) {
    static const struct {
        uint32_t first, last;
        const char *plain;
    } forms[] = {
        // Line ends, page breaks, and DOS's end of file.
        {'\v', '\r', "\n"},
        {0x1A, 0x1A, "\n"},
        {0x85, 0x85, "\n"},
        {0x2028, 0x2029, "\n"},
        // Spaces, then marks with no width.
        {0xA0, 0xA0, " "},
        {0x2000, 0x200A, " "},
        {0x202F, 0x202F, " "},
        {0x3000, 0x3000, " "},
        {0x200B, 0x200F, ""},
        {0x2060, 0x2060, ""},
        {0xFEFF, 0xFEFF, ""},
        // Blanks, and what word processors make of dots, dashes and quotes.
        {0xB7, 0xB7, "."},
        {0x2022, 0x2022, "."},
        {0x2219, 0x2219, "."},
        {0x22C5, 0x22C5, "."},
        {0x30FB, 0x30FB, "."},
        {0x25A0, 0x25A2, "."},
        {0xD7, 0xD7, "x"},
        {0x2026, 0x2026, "..."},
        {0x2010, 0x2015, "-"},
        {0x2212, 0x2212, "-"},
        {0x2018, 0x2019, "'"},
        {0x201C, 0x201E, "\""},
        // Box drawing: the upright strokes, then all the rest.
        {0xA6, 0xA6, "|"},
        {0x2502, 0x2503, "|"},
        {0x2506, 0x2507, "|"},
        {0x250A, 0x250B, "|"},
        {0x254E, 0x254F, "|"},
        {0x2551, 0x2551, "|"},
        {0x2500, 0x257F, "="},
    };
    for (size_t i = 0; i < sizeof forms / sizeof *forms; i++) {
        if (code >= forms[i].first && code <= forms[i].last) return forms[i].plain;
    }
    return NULL;
}

static char *put_code(char *out, uint32_t code) {
    if (code >= 0xFF01 && code <= 0xFF5E) code -= 0xFF01 - '!';  // the full-width copy of ASCII
    if ((code >= ' ' && code < 0x7F) || code == '\n' || code == '\t') {
        *out++ = (char)code;
        return out;
    }
    const char *plain = plain_form(code);
    if (plain) {
        while (*plain) *out++ = *plain++;
        return out;
    }
    if (code < 0xA0) code = 0xFFFD;  // a control code
    const int more = code >= 0x10000 ? 3 : code >= 0x800 ? 2 : 1;
    *out++ = (char)(0xFF80U >> more | code >> 6 * more);
    for (int i = more - 1; i >= 0; i--) *out++ = (char)(0x80 | (code >> 6 * i & 0x3F));
    return out;
}

// The length of a terminal's colour code at `c`, such as ESC [1;32m, or 0. The text may end inside it.
static size_t colour_length(const char *c) {
    if (*c != 0x1B) return 0;
    const size_t length = 1 + strspn(c + 1, "[;" DIGITS);
    return c[length] == 'm' || !c[length] ? length + (c[length] == 'm') : 0;
}

// Whether the text ends before the UTF-8 character that starts at `c` does.
static bool is_cut_short(const char *c) {
    const uint8_t first = (uint8_t)*c;
    size_t size = 1;
    while (size < 4 && (c[size] & 0xC0) == 0x80) size++;
    return first >= 0xC2 && !c[size] && size < (first >= 0xF0 ? 4U : first >= 0xE0 ? 3U : 2U);
}

char *plain_text(const char *text, parse_error *error) {
    char *plain = calloc(strlen(text) + 1, 3), *out = plain;  // a byte becomes three at most
    if (!plain) {
        parse_fail(error, 0, "out of memory");
        return NULL;
    }
    *out++ = '\n';
    bool is_utf8 = false;
    for (const char *c = text; *c;) {
        if (is_utf8 && is_cut_short(c)) {
            parse_fail(error, span_count((span){plain, out}, "\n"), "the file ends in the middle of a character");
            free(plain);
            return NULL;
        }
        const size_t colour = colour_length(c);
        const int size = utf8_size(c);
        if (!size) *out++ = *c;
        if (size && !colour) out = put_code(out, code_at(c, size));
        is_utf8 |= size > 1;
        c += colour ? colour : size ? (size_t)size : 1;
    }
    return plain;
}
