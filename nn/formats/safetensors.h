// A safetensors file is the length of its header in 8 bytes, the header, and then the tensors' bytes, row-major and
// little-endian, without gaps. The header is a JSON object, whose offsets count from its end:
//
//     {"__metadata__": {"format": "pt"}, "bias": {"dtype": "F32", "shape": [3], "data_offsets": [0, 12]}}
#ifndef SPOOL_NN_FORMATS_SAFETENSORS_H
#define SPOOL_NN_FORMATS_SAFETENSORS_H

#include "nn/formats/tensor_file.h"
#include "spool_archive.h"

enum { SPI_MAX_HEADER_BYTES = 100 * 1000 * 1000 };  // the limit of the safetensors package too

void *spi_safetensors_read(FILE *file);  // -> sp_archive

#endif
