// A sharded checkpoint is safetensors files, and a JSON index that says which of them has each tensor:
//
//     {"metadata": {"total_size": 12}, "weight_map": {"bias": "model-00001-of-00002.safetensors"}}
#ifndef SPOOL_NN_FORMATS_SHARDS_H
#define SPOOL_NN_FORMATS_SHARDS_H

#include "nn/formats/tensor_file.h"

void *spi_shards_read(const spi_input *index);  // -> sp_archive

#endif
