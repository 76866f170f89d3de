// The fused forms of sp_apply_linear, for the layers.
#ifndef SPOOL_AUTOGRAD_OPS_LINEAR_H
#define SPOOL_AUTOGRAD_OPS_LINEAR_H

#include "kernels/pointwise.h"
#include "spool_ops.h"

typedef struct {
    sp_tensor *weight, *bias;
} spi_affine;

// Up to SPK_MOST_LINEARS Linears of one input, as one op, which may take one pass each way. NULLs on failure.
void spi_apply_linears(sp_tensor *x, int count, const spi_affine *linears, sp_tensor **outputs);
// residual + linear(x), where the residual has the result's shape, or is NULL.
sp_tensor *spi_apply_linear_onto(sp_tensor *residual, sp_tensor *x, spi_affine linear);
// The same with linears[1](activation(linears[0](x))), for gelu or gelu_tanh. swiglu takes the results of two Linears
// of one shape, and the third follows it.
sp_tensor *spi_apply_mlp_onto(sp_tensor *residual, sp_tensor *x, spk_pointwise_op activation,
                              const spi_affine *linears);
// sp_cross_entropy_of_linear, with room for about this many logits at a time.
sp_tensor *spi_cross_entropy_in_chunks(sp_tensor *x, spi_affine linear, sp_tensor *target, int64_t most_logits);

#endif
