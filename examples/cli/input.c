#include "input.h"

#include <errno.h>
#include <iconv.h>
#include <spool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FIRST_PART = 1 << 16 };  // the bytes that tell the encoding

const char *input_name(const char *path) { return strcmp(path, "-") == 0 ? "<stdin>" : path; }

static bool starts_with(file_contents file, const char *mark) { return strncmp(file.bytes, mark, strlen(mark)) == 0; }

static size_t line_at(const char *start, const char *place) {
    size_t line = 1;
    for (const char *c = start; c < place; c++) line += *c == '\n';
    return line;
}

// ---- Encodings ----

typedef struct {
    size_t width;      // of a code unit, in bytes
    const char *name;  // as iconv knows it
} encoding;

// ASCII has zeros in the high bytes of its code units, so their places tell the encoding even without a mark.
static encoding encoding_of(file_contents file) {
    const size_t size = file.size < FIRST_PART ? file.size : FIRST_PART;
    size_t zeros[4] = {0};
    for (size_t i = 0; i < size; i++) zeros[i % 4] += !file.bytes[i];
    const size_t even = zeros[0] + zeros[2], odd = zeros[1] + zeros[3], many = size / 8 + 1;
    if (size >= 8 && zeros[3] == size / 4 && zeros[2] >= many) return (encoding){4, "UTF-32LE"};
    if (size >= 8 && zeros[0] >= size / 4 && zeros[1] >= many) return (encoding){4, "UTF-32BE"};
    if (starts_with(file, "\xFF\xFE")) return (encoding){2, "UTF-16LE"};
    if (starts_with(file, "\xFE\xFF")) return (encoding){2, "UTF-16BE"};
    if ((even > many) != (odd > many)) return (encoding){2, odd > many ? "UTF-16LE" : "UTF-16BE"};
    return (encoding){1, "UTF-8"};
}

static bool check_is_text(file_contents file, const char *name) {
    static const char *const formats[][2] = {
        {"\x1F\x8B", "a gzip archive: unpack it"},
        {"PK\3\4", "a zip archive, a workbook or a document: unpack it, or save it as plain text or CSV"},
        {"%PDF-", "a PDF document: save it as plain text"},
        {"{\\rtf", "an RTF document: save it as plain text"},
    };
    for (size_t i = 0; i < sizeof formats / sizeof *formats; i++) {
        if (starts_with(file, formats[i][0])) return sp_fail("%s: not text, but %s", name, formats[i][1]);
    }
    const size_t width = encoding_of(file).width;
    const char *end = file.bytes + file.size;
    for (const char *zero = file.bytes; (zero = memmem(zero, end - zero, "\0\0\0", width)); zero++) {
        if ((zero - file.bytes) % width) continue;
        return sp_fail("%s:%zu: not text: it holds a zero byte. If it is compressed, unpack it; else save it as UTF-8",
                       name, line_at(file.bytes, zero));
    }
    return true;
}

static file_contents to_utf8(file_contents wide, encoding from, const char *name) {
    size_t room = wide.size / 2 * 3;
    char *narrow = calloc(room + 1, 1), *out = narrow;
    iconv_t converter = iconv_open("UTF-8", from.name);
    const bool opened = (intptr_t)converter != -1;
    const bool ok = narrow && opened && iconv(converter, &wide.bytes, &wide.size, &out, &room) != (size_t)-1;
    if (!narrow || !opened) {
        sp_fail("%s: cannot convert it from %s: %s", name, from.name, strerror(errno));
    } else if (!ok) {
        sp_fail("%s:%zu: it starts as %s, but %s", name, line_at(narrow, out), from.name,
                errno == EINVAL ? "ends in the middle of a character" : "is damaged here");
    }
    if (opened) iconv_close(converter);
    if (ok) return (file_contents){narrow, out - narrow};
    free(narrow);
    return (file_contents){0};
}

file_contents decode_text(file_contents file, const char *name) {
    const encoding from = encoding_of(file);
    file_contents text = !check_is_text(file, name) ? (file_contents){0}
                         : from.width > 1           ? to_utf8(file, from, name)
                                                    : file;
    if (text.bytes != file.bytes) free(file.bytes);
    if (!text.bytes) return text;

    size_t kept = 0;
    for (size_t i = starts_with(text, "\xEF\xBB\xBF") ? 3 : 0; i < text.size; i++) {
        if (text.bytes[i] != '\r') {
            text.bytes[kept++] = text.bytes[i];
        } else if (text.bytes[i + 1] != '\n') {
            text.bytes[kept++] = '\n';
        }
    }
    text.bytes[kept] = '\0';
    return (file_contents){text.bytes, kept};
}

// ---- Reading ----

// Reads to the end without asking for the size, so that a pipe works too. A large file that is no text is refused by
// its first part.
static bool read_stream(FILE *stream, file_contents *file, const char *name) {
    for (size_t capacity = FIRST_PART;; capacity *= 2) {
        char *larger = realloc(file->bytes, capacity + 1);
        if (!larger) return sp_fail("%s: out of memory after %zu bytes", name, file->size);
        file->bytes = larger;
        file->size += fread(larger + file->size, 1, capacity - file->size, stream);
        larger[file->size] = '\0';
        if (ferror(stream)) return sp_fail("%s: %s", name, strerror(errno));
        if (feof(stream)) return true;
        if (capacity == FIRST_PART && !check_is_text(*file, name)) return false;
    }
}

file_contents read_text(const char *path) {
    const char *name = input_name(path);
    file_contents file = {0};
    FILE *stream = strcmp(path, "-") == 0 ? stdin : fopen(path, "rb");
    if (!stream) sp_fail("%s: %s", name, strerror(errno));
    const bool ok = stream && read_stream(stream, &file, name);
    if (stream && stream != stdin) fclose(stream);
    if (ok) return decode_text(file, name);
    free(file.bytes);
    return (file_contents){0};
}

// ---- UTF-8 ----

int utf8_size(const char *text) {
    const unsigned char *c = (const unsigned char *)text;
    if (*c < 0x80) return 1;
    if (*c < 0xC2 || *c > 0xF4) return 0;
    const int size = *c < 0xE0 ? 2 : *c < 0xF0 ? 3 : 4;
    int code = *c & (0x7F >> size);
    for (int i = 1; i < size; i++) {
        if (c[i] >> 6 != 2) return 0;
        code = code << 6 | (c[i] & 63);
    }
    const bool overlong = code < (size == 2 ? 0x80 : size == 3 ? 0x800 : 0x10000);
    return overlong || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF) ? 0 : size;
}

void warn_unless_utf8(const char *text, const char *name) {
    const char *first = NULL;
    size_t count = 0;
    for (const char *c = text; *c;) {
        const int size = utf8_size(c);
        if (!size && count++ == 0) first = c;
        c += size ? size : 1;
    }
    if (!first) return;
    fprintf(stderr,
            "%s:%zu: warning: the byte 0x%02X is not UTF-8 (%zu such in all), and is taken as it is. If the text is in "
            "another encoding, such as Windows-1252, save it as UTF-8.\n",
            name, line_at(text, first), (unsigned char)*first, count);
}
