// Fused ops as their plain ops, for a device that lacks their kernels. The arguments have been checked.
#ifndef SPOOL_AUTOGRAD_OPS_PLAIN_H
#define SPOOL_AUTOGRAD_OPS_PLAIN_H

#include "spool_ops.h"

sp_tensor *spi_plain_softmax(sp_tensor *x, int axis, bool take_log);
sp_tensor *spi_plain_cross_entropy(sp_tensor *logits, sp_tensor *target);
// LayerNorm if `centred`, else RMSNorm. The weight and the bias may be NULL.
sp_tensor *spi_plain_norm(bool centred, sp_tensor *x, sp_tensor *weight, sp_tensor *bias, double eps);

#endif
