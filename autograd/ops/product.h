// What matmul and linear share. Under mixed precision the casts happen inside those ops, so an f32 weight gets its
// gradient in f32, straight from the kernel.
#ifndef SPOOL_AUTOGRAD_OPS_PRODUCT_H
#define SPOOL_AUTOGRAD_OPS_PRODUCT_H

#include "autograd/ops/operands.h"

static inline sp_tensor *spi_transposed(sp_tensor *x) { return sp_transpose(x, -2, -1); }

// x [..., in] as [rows, in].
sp_tensor *spi_as_matrix(sp_tensor *x);
// The shape of x weight^T + bias, or an error if they do not fit.
sp_shape spi_linear_shape(const sp_tensor *x, const sp_tensor *weight, const sp_tensor *bias);

// out = a b + bias + addend, for a [m, k] and b [k, n] of one dtype, or batches of them. `out` is contiguous, with any
// shape of the right size, and the addend has that shape; it may be `out`. The bias and the addend may be NULL.
void spi_multiply(sp_tensor *a, sp_tensor *b, sp_tensor *bias, sp_tensor *addend, sp_tensor *out);
// Adds a b to the gradient of an op's input.
void spi_multiply_into_grad(sp_op *op, int input, sp_tensor *a, sp_tensor *b);

// Saves a factor, as it was given and as it was cast, if another's gradient needs it; NULL if not.
void spi_save_factor(sp_op *op, sp_tensor *given, sp_tensor *cast, bool needed);
sp_tensor *spi_saved_factor(const sp_op *op, int position, sp_dtype dtype);

#endif
