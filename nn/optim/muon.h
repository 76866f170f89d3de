// Muon's update (Jordan et al., 2024): a matrix's momentum with its singular values brought near 1.
#ifndef SPOOL_NN_OPTIM_MUON_H
#define SPOOL_NN_OPTIM_MUON_H

#include "spool_ops.h"

// For matrices of one shape and dtype, with their momenta from before this step -> [count, rows, columns] of that
// dtype, scaled to the size of an AdamW update. The products run in `product_dtype`.
sp_tensor *spi_muon_updates(sp_tensors gradients, sp_tensors momenta, double beta, sp_dtype product_dtype);

#endif
