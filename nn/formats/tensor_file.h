// What the two file formats, safetensors and .npy, share. Every failure records an error.
#ifndef SPOOL_NN_FORMATS_TENSOR_FILE_H
#define SPOOL_NN_FORMATS_TENSOR_FILE_H

#include <stdio.h>

#include "spool_tensor.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tensors are read and written as they lie in memory");

typedef enum { SPI_AS_IS, SPI_FLAG, SPI_SIGNED, SPI_UNSIGNED, SPI_SMALL_FLOAT } spi_encoding;

// How a file holds an element.
typedef struct {
    const char *safetensors_name, *npy_name;  // "F32", "f4"; the second is "" where NumPy has no such dtype
    int bytes;
    sp_dtype dtype;  // what it becomes
    spi_encoding encoding;
    int fraction_bits;  // of a small float
    bool lacks_infinity;
} spi_file_dtype;

// An sp_dtype is the position of its own entry. The last entry has no names.
extern const spi_file_dtype SPI_FILE_DTYPES[];

// Opens a regular file, and returns the object that `read` makes of it, for the current scope. Errors name the path.
void *spi_read_file(const char *path, void *(*read)(FILE *file));

// These take any stream that can seek, so fmemopen lets a test or a fuzzer feed them from memory.
int64_t spi_file_size(FILE *file);  // -1 on failure
bool spi_read_bytes(FILE *file, int64_t offset, void *bytes, size_t count);
// A new tensor on the CPU, from elements in row-major order.
sp_tensor *spi_read_elements(FILE *file, int64_t offset, sp_shape shape, const spi_file_dtype *type, bool big_endian);

// What a file that starts with these bytes seems to be, as in "a gzip file", or NULL.
const char *spi_guess_format(const char start[8]);

bool spi_write_bytes(FILE *file, const void *bytes, size_t count);
// Writes any view in row-major order.
bool spi_write_elements(FILE *file, sp_tensor *x);

#endif
