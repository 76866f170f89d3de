// Replacing a file whole or not at all.
#ifndef SPOOL_NN_FORMATS_REPLACE_FILE_H
#define SPOOL_NN_FORMATS_REPLACE_FILE_H

#include <stdbool.h>
#include <stdio.h>

// Has `fill` write a temporary file beside the target, flushes that to the disk and renames it, so that a full disk or
// a crash leaves the old file. Symbolic links are followed, and the old file's permissions are kept. A device such as
// /dev/null is written directly. `fill` records an error when it returns false.
bool spi_replace_file(const char *path, bool (*fill)(FILE *file, const void *context), const void *context);

#endif
