// Zip files, through libzip. It is loaded at the first use, so a program that needs none neither links nor loads it.
// Where it is absent, these calls fail with an error that says what to install.
#ifndef SPOOL_NN_FORMATS_ZIP_FILE_H
#define SPOOL_NN_FORMATS_ZIP_FILE_H

#include "nn/formats/tensor_file.h"

// Gives `take` each member in turn, in a scope with its name. `take` reads all of it, or fails; then its size and its
// checksum are checked.
bool spi_zip_read(const spi_input *input, bool (*take)(const char *name, const spi_input *member, void *context),
                  void *context);

typedef struct {
    const char *name;
    const void *parts[2];  // its bytes: a header, and data
    size_t sizes[2];
} spi_zip_member;

typedef struct {
    const spi_zip_member *members;
    int count;
    bool compress;
} spi_zip_contents;

// For spi_replace_file, with an spi_zip_contents.
bool spi_zip_write(FILE *file, const void *contents);

#endif
