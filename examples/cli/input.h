// Reading a text file.
#ifndef EXAMPLES_INPUT_H
#define EXAMPLES_INPUT_H

#include <stddef.h>

typedef struct {
    char *bytes;  // followed by a zero. The caller frees them.
    size_t size;
} file_contents;

// A row for a table of flags.
#define ENCODING_FLAG(encoding) \
    { "--encoding", "NAME", "of input without a byte order mark, such as UTF-16LE or LATIN1", .text = (encoding) }

// The file with LF line ends and no byte order mark; "-" is standard input. It is converted to UTF-8 from the encoding
// that the mark names, or else `encoding` (a name of iconv's, or NULL); with neither, its bytes stay as they are.
// For a file that is no text, as for any failure, `bytes` is NULL and the error names the file.
file_contents read_text(const char *path, const char *encoding);
// The same from the bytes of a file, which it takes over.
file_contents decode_text(file_contents file, const char *name, const char *encoding);

// What messages call the file: "<stdin>" for "-".
const char *input_name(const char *path);

// The bytes of the UTF-8 character at `text`, or 0 if there is none.
int utf8_size(const char *text);
// Prints a warning to standard error if some bytes are not UTF-8.
void warn_unless_utf8(const char *text, const char *name);

#endif
