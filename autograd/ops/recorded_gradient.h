// The gradients of the pointwise ops as recorded ops, for a pass that is differentiated again.
#ifndef SPOOL_AUTOGRAD_OPS_RECORDED_GRADIENT_H
#define SPOOL_AUTOGRAD_OPS_RECORDED_GRADIENT_H

#include "kernels/pointwise.h"
#include "spool_ops.h"

// The gradient for operand 0 or 1, of the shape of g. `a` is the result if that is what the gradient reads. What it
// does not read may be NULL.
sp_tensor *spi_recorded_gradient(spk_pointwise_op op, int operand, sp_tensor *a, sp_tensor *b, sp_tensor *g);

#endif
