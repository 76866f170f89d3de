// Reading a text file, as any editor may have saved it.
#ifndef EXAMPLES_INPUT_H
#define EXAMPLES_INPUT_H

#include <stddef.h>

typedef struct {
    char *bytes;  // followed by a zero. The caller frees them.
    size_t size;
} file_contents;

// The file with LF line ends and no byte order mark. UTF-16 and UTF-32 become UTF-8; other bytes stay as they are. "-"
// is standard input. For a file that is no text, as for any failure, `bytes` is NULL and the error names the file.
file_contents read_text(const char *path);
// The same from the bytes of a file, which it takes over.
file_contents decode_text(file_contents file, const char *name);

// What messages call the file: "<stdin>" for "-".
const char *input_name(const char *path);

// The bytes of the UTF-8 character at `text`, or 0 if there is none.
int utf8_size(const char *text);
// Prints a warning to standard error if some bytes are not UTF-8.
void warn_unless_utf8(const char *text, const char *name);

#endif
