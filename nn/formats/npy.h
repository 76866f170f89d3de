// A .npy file is "\x93NUMPY", two bytes of version, the length of its header (in 2 bytes for version 1, else in 4), the
// header, and then the elements. The header is a Python dict, padded with spaces and ended by a newline:
//
//     {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }
#ifndef SPOOL_NN_FORMATS_NPY_H
#define SPOOL_NN_FORMATS_NPY_H

#include "nn/formats/tensor_file.h"
#include "tensor/text.h"

void *spi_npy_read(const spi_input *input);  // -> sp_tensor

// x in a dtype that NumPy has.
sp_tensor *spi_for_npy(sp_tensor *x);
// All that comes before the elements of such a tensor; NULL on failure.
const spi_text *spi_npy_header(const sp_tensor *x);

#endif
