// What the formats of tensor files share. Every failure records an error.
#ifndef SPOOL_NN_FORMATS_TENSOR_FILE_H
#define SPOOL_NN_FORMATS_TENSOR_FILE_H

#include <stdio.h>

#include "spool_data.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tensors are read and written as they lie in memory");

typedef enum { SPI_AS_IS, SPI_FLAG, SPI_SIGNED, SPI_UNSIGNED, SPI_SMALL_FLOAT } spi_encoding;

// How a file holds an element.
typedef struct {
    const char *safetensors_name, *npy_name;  // "F32", "f4"; the second is "" where NumPy has no such dtype
    int bytes;
    sp_dtype dtype;  // what it becomes, unless it is kept as it is
    spi_encoding encoding;
    int fraction_bits;  // of a small float
    bool lacks_infinity;
} spi_file_dtype;

// An sp_dtype is the position of its own entry. The last entry has no names.
extern const spi_file_dtype SPI_FILE_DTYPES[];

// The bytes that a reader is given: a file, or a member of a zip file.
typedef struct {
    int64_t size;
    bool (*read)(void *source, int64_t offset, void *bytes, size_t count);
    void *source;
    bool is_sequential;  // each read must start where the last one ended
    sp_load_options options;
    const char *path;  // NULL unless spi_read_file made it
} spi_input;

typedef void *spi_reader(const spi_input *input);

// Opens a regular file, and returns the object that `read` makes of it, for the current scope. Errors name the path.
void *spi_read_file(const char *path, sp_load_options options, spi_reader *read);
// The same for any stream that can seek, so fmemopen lets a test or a fuzzer feed a reader from memory.
void *spi_read_stream(FILE *file, const char *path, sp_load_options options, spi_reader *read);

static inline bool spi_read_bytes(const spi_input *input, int64_t offset, void *bytes, size_t count) {
    return input->read(input->source, offset, bytes, count);
}

// A new tensor on the CPU, from elements in row-major order.
sp_tensor *spi_read_elements(const spi_input *input, int64_t offset, sp_shape shape, const spi_file_dtype *type,
                             bool big_endian);

// What a file that starts with these bytes seems to be, as in "a gzip file", or NULL.
const char *spi_guess_format(const char start[8]);

bool spi_write_bytes(FILE *file, const void *bytes, size_t count);
// Writes any view in row-major order.
bool spi_write_elements(FILE *file, sp_tensor *x);

#endif
