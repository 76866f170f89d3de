// Linears that are large and in bf16, or have a single row, each pass with the pointwise op next to it. Where a
// device lacks these, or they decline a problem, matmul.h and pointwise.h do the work.
#ifndef SPOOL_KERNELS_LINEAR_H
#define SPOOL_KERNELS_LINEAR_H

#include "kernels/matmul.h"
#include "kernels/pointwise.h"

SPK_BEGIN

// An activation is SPK_OP_copy for none, or any other pointwise op, whose operands are the results of one or two
// Linears. All that is no view below is contiguous, and a product is rounded to bf16 before anything reads it.

// outs[i] = x weights[i]^T + biases[i].
typedef struct {
    spi_view x;  // [rows, in]
    int count;
    spi_view weights[SPK_MOST_LINEARS];   // [out, in]
    spi_memory biases[SPK_MOST_LINEARS];  // [out] of the dtype of the result, or NULL
    spi_memory outs[SPK_MOST_LINEARS];    // [rows, out]
    spi_memory residual;                  // NULL, or f32 that is added to the one result, which is then f32 too
    spk_pointwise_op activation;
    spi_memory activated;  // takes activation(outs)
} spk_linears;

// The gradient of x is the sum of upstreams[i] weights[i]. Where x = activation(operands), it goes on to those.
typedef struct {
    int count;
    spi_view upstreams[SPK_MOST_LINEARS], weights[SPK_MOST_LINEARS];  // [rows, out] and [out, in]
    spk_pointwise_op activation;
    spi_memory operands[2], gradients[2];  // bf16 [rows, in]
} spk_linear_input_gradient;

typedef struct spk_linear_kernels {
    // These two return false, with nothing done, for a problem that they do not take.
    bool (*forward)(const spk_linears *linears);
    bool (*input_gradient)(const spk_linear_input_gradient *gradient);
    // As joins_gradients and joint_gradients in matmul.h.
    bool (*takes_parameter_gradients)(const spk_linear_gradients *gradients);
    void (*parameter_gradients)(const spk_linear_gradients *gradients);
} spk_linear_kernels;

SPK_END

#endif
