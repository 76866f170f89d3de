// A .npy file is "\x93NUMPY", two bytes of version, the length of its header (in 2 bytes for version 1, else in 4), the
// header, and then the elements. The header is a Python dict, padded with spaces and ended by a newline:
//
//     {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }
#ifndef SPOOL_NN_FORMATS_NPY_H
#define SPOOL_NN_FORMATS_NPY_H

#include "nn/formats/tensor_file.h"
#include "spool_data.h"

void *spi_npy_read(FILE *file);  // -> sp_tensor

#endif
