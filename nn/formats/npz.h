// A .npz file is a zip file with a member NAME.npy for each array. An archive's texts, if it has any, are a JSON object
// in one more member, "__metadata__", which NumPy gives as bytes.
#ifndef SPOOL_NN_FORMATS_NPZ_H
#define SPOOL_NN_FORMATS_NPZ_H

#include "nn/formats/tensor_file.h"
#include "spool_archive.h"

void *spi_npz_read(const spi_input *input);  // -> sp_archive
bool spi_npz_save(const sp_archive *archive, const char *path, bool compress);

#endif
