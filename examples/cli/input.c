#include "input.h"

#include <errno.h>
#include <iconv.h>
#include <spool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FIRST_PART = 1 << 16 };  // the bytes by which a large file that is no text is refused

const char *input_name(const char *path) { return strcmp(path, "-") == 0 ? "<stdin>" : path; }

static bool starts_with(file_contents file, const char *mark, size_t size) {
    return file.size >= size && memcmp(file.bytes, mark, size) == 0;
}

static size_t line_at(const char *start, const char *place) {
    size_t line = 1;
    for (const char *c = start; c < place; c++) line += *c == '\n';
    return line;
}

// ---- Encodings ----

#define UTF8_MARK "\xEF\xBB\xBF"

// The encoding to convert from: the byte order mark's, or else the one that was named. NULL leaves the bytes alone.
static const char *encoding_of(file_contents file, const char *named) {
    if (starts_with(file, "\xFF\xFE\0\0", 4)) return "UTF-32LE";
    if (starts_with(file, "\0\0\xFE\xFF", 4)) return "UTF-32BE";
    if (starts_with(file, "\xFF\xFE", 2)) return "UTF-16LE";
    if (starts_with(file, "\xFE\xFF", 2)) return "UTF-16BE";
    return starts_with(file, UTF8_MARK, 3) ? NULL : named;
}

// Works on the start of a file too. In any encoding, seven zero bytes in a row include a zero character.
static bool check_is_text(file_contents file, const char *name, const char *encoding) {
    static const char *const formats[][2] = {
        {"\x1F\x8B", "a gzip archive: unpack it"},
        {"PK\3\4", "a zip archive, a workbook or a document: unpack it, or save it as plain text or CSV"},
        {"%PDF-", "a PDF document: save it as plain text"},
        {"{\\rtf", "an RTF document: save it as plain text"},
    };
    for (size_t i = 0; i < sizeof formats / sizeof *formats; i++) {
        if (starts_with(file, formats[i][0], strlen(formats[i][0])))
            return sp_fail("%s: not text, but %s", name, formats[i][1]);
    }
    const char *zero = memmem(file.bytes, file.size, (char[7]){0}, encoding ? 7 : 1);
    return !zero || sp_fail(
                        "%s:%zu: not text: it holds a zero byte. If it is UTF-16 or UTF-32 without a byte order mark, "
                        "name that, as in --encoding UTF-16LE; if it is compressed, unpack it",
                        name, line_at(file.bytes, zero));
}

static file_contents to_utf8(file_contents file, const char *name, const char *encoding) {
    iconv_t converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)converter == -1) {
        sp_fail("--encoding %s: unknown; 'iconv -l' lists the names", encoding);
        return (file_contents){0};
    }
    size_t room = 4 * file.size;
    char *text = calloc(room + 1, 1), *end = text;
    // The second call flushes a last letter that was held back in case an accent followed.
    const bool ok = text && iconv(converter, &file.bytes, &file.size, &end, &room) != (size_t)-1 &&
                    iconv(converter, NULL, NULL, &end, &room) != (size_t)-1;
    if (!ok) {
        sp_fail("%s:%zu: read as %s, it %s", name, line_at(text, end), encoding,
                errno == EINVAL   ? "ends in the middle of a character"
                : errno == EILSEQ ? "has an invalid character here"
                                  : "does not fit in memory");
        free(text);
    }
    iconv_close(converter);
    return ok ? (file_contents){text, end - text} : (file_contents){0};
}

file_contents decode_text(file_contents file, const char *name, const char *encoding) {
    encoding = encoding_of(file, encoding);
    file_contents text = !check_is_text(file, name, encoding) ? (file_contents){0}
                         : encoding                           ? to_utf8(file, name, encoding)
                                                              : file;
    if (text.bytes != file.bytes) free(file.bytes);
    if (!text.bytes || (encoding && !check_is_text(text, name, NULL))) {
        free(text.bytes);
        return (file_contents){0};
    }

    size_t kept = 0;
    for (size_t i = starts_with(text, UTF8_MARK, 3) ? 3 : 0; i < text.size; i++) {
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

// Reads to the end without asking for the size, so that a pipe works too.
static bool read_stream(FILE *stream, file_contents *file, const char *name, const char *encoding) {
    for (size_t capacity = FIRST_PART;; capacity *= 2) {
        char *larger = realloc(file->bytes, capacity + 1);
        if (!larger) return sp_fail("%s: out of memory after %zu bytes", name, file->size);
        file->bytes = larger;
        file->size += fread(larger + file->size, 1, capacity - file->size, stream);
        larger[file->size] = '\0';
        if (ferror(stream)) return sp_fail("%s: %s", name, strerror(errno));
        if (feof(stream)) return true;
        if (capacity == FIRST_PART && !check_is_text(*file, name, encoding_of(*file, encoding))) return false;
    }
}

file_contents read_text(const char *path, const char *encoding) {
    const char *name = input_name(path);
    file_contents file = {0};
    FILE *stream = strcmp(path, "-") == 0 ? stdin : fopen(path, "rb");
    if (!stream) sp_fail("%s: %s", name, strerror(errno));
    const bool ok = stream && read_stream(stream, &file, name, encoding);
    if (stream && stream != stdin) fclose(stream);
    if (ok) return decode_text(file, name, encoding);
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
            "another encoding, name that, as in --encoding WINDOWS-1252.\n",
            name, line_at(text, first), (unsigned char)*first, count);
}
