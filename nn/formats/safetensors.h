// A safetensors file is the length of its header in 8 bytes, the header, and then the tensors' bytes, row-major and
// little-endian, without gaps. The header is a JSON object, whose offsets count from its end:
//
//     {"__metadata__": {"format": "pt"}, "bias": {"dtype": "F32", "shape": [3], "data_offsets": [0, 12]}}
#ifndef SPOOL_NN_FORMATS_SAFETENSORS_H
#define SPOOL_NN_FORMATS_SAFETENSORS_H

#include "nn/formats/archive.h"
#include "nn/formats/tensor_file.h"

enum { SPI_MAX_HEADER_BYTES = 100 * 1000 * 1000 };  // the limit of the safetensors package too

void *spi_safetensors_read(const spi_input *input);  // -> sp_archive
// For spi_replace_file, with an sp_archive.
bool spi_safetensors_write(FILE *file, const void *context);

// ---- For the other formats that hold JSON ----

// The object that these bytes hold, for the caller to release. Errors call it `what`.
json_t *spi_read_json(const spi_input *input, int64_t start, int64_t end, const char *what);
// Where a JSON file's text starts: after its byte order mark, if it has one.
int spi_json_start(const spi_input *input);
// Checks an object of strings, or NULL, and makes it the archive's texts.
bool spi_take_metadata(sp_archive *archive, json_t *metadata);

#endif
