// A folder for a test's files. It is made at the first use, and removed with them when the test's scope closes.
#ifndef SPOOL_TESTS_SUPPORT_SCRATCH_H
#define SPOOL_TESTS_SUPPORT_SCRATCH_H

#include <stddef.h>

// The path of a file in the folder. The text belongs to the current scope, which at the first call is the test's own.
const char *scratch_path(const char *name);
int scratch_file_count(void);

// Reads the start of any file, and returns its length.
size_t read_file(const char *path, char *bytes, size_t capacity);

#endif
