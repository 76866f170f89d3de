// Checks a command's outputs before its work starts: each can be written, and is neither an input nor another output.
#ifndef EXAMPLES_OUTPUTS_H
#define EXAMPLES_OUTPUTS_H

#include <limits.h>
#include <stdbool.h>

typedef enum {
    OUTPUT_SAVED,    // as the library saves: a new file is renamed over the one that the path leads to
    OUTPUT_STREAM,   // written in place, as a log is
    OUTPUT_FOLDER,   // made if it is absent
    OUTPUT_MOVED_IN  // a file in an OUTPUT_FOLDER, which replaces a link and not what that leads to
} output_kind;

enum { MAX_OUTPUTS = 12 };

// Starts as {0}.
typedef struct {
    struct {
        const char *flag;
        char path[PATH_MAX];  // absolute, if the file is yet to be made
    } items[MAX_OUTPUTS];
    int count;
} output_list;

// These fail with an error that names the flag and the path. They do nothing for a NULL path, or after an error.

// Tries the output without leaving anything behind, and compares it with the earlier ones and with standard output.
bool outputs_add(output_list *outputs, const char *flag, const char *path, output_kind kind);
// Refuses an input that is one of the outputs so far, by any path or link. "-" is standard input.
bool outputs_check_input(const output_list *outputs, const char *path);

// Whether both paths lead to one file or folder that exists.
bool is_same_file(const char *path, const char *other_path);

#endif
