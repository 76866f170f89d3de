// Muon's update (Jordan et al., 2024): a matrix's momentum with its singular values brought near 1.
#ifndef SPOOL_NN_OPTIM_MUON_H
#define SPOOL_NN_OPTIM_MUON_H

#include "spool_ops.h"

// Sets updates[i] for each gradients[i] that is not NULL, from its momentum before this step. An update has their shape
// and dtype, and the size of AdamW's. With `mixed`, f32 is multiplied in bf16.
void spi_muon_updates(int count, sp_tensor *const *gradients, sp_tensor *const *momenta, double beta, bool mixed,
                      sp_tensor **updates);

#endif
