// Batched matrix products.
#ifndef SPOOL_KERNELS_MATMUL_H
#define SPOOL_KERNELS_MATMUL_H

#include "kernels/family.h"

SPK_BEGIN

// out = a b + bias + addend.
typedef struct {
    // [batch, m, k] and [batch, k, n], of one dtype. Each matrix is row-major or column-major: one of its strides is 1
    // and the other at least the length of those runs, along axes of size 1 too. The batch stride may be 0, and the
    // data need be aligned only to an element.
    const spi_view *a, *b;
    const spi_view *out;  // [batch, m, n], contiguous, of their dtype; or f32 for bf16 and f16
    spi_memory bias;      // [n] of the dtype of `out`, or NULL
    spi_memory addend;    // laid out as `out`, which it may be; or NULL
} spk_product;

enum { SPK_MOST_LINEARS = 3 };

// What a joint product does with y = x b + bias, rounded to the dtype of x.
typedef enum {
    SPK_STORE,         // out = y
    SPK_ADD_RESIDUAL,  // out = other + y, both f32
    SPK_ALSO_GELU,     // out = y, and other = gelu(y)
    SPK_THROUGH_GELU   // out = y gelu'(other): the gradient of GELU's input
} spk_epilogue;

// The products of one x with a few matrices; with one only, unless they are just stored.
typedef struct {
    spi_view x;  // [rows, in], with any strides
    int count;
    spi_view matrices[SPK_MOST_LINEARS];       // [in, out], of the dtype of x, with any strides
    spi_memory biases[SPK_MOST_LINEARS];       // [out] of the dtype of the result, or NULL
    spi_memory outs[SPK_MOST_LINEARS], other;  // [rows, out], contiguous
    spk_epilogue epilogue;
} spk_joint_product;

// The parameters' gradients of Linears that share an input x: upstream^T x, and the sum of the upstream's rows.
typedef struct {
    spi_view x;  // [rows, in], with a last stride of 1; no size is 0
    int count;
    spi_view upstreams[SPK_MOST_LINEARS];                              // [rows, out], contiguous, of the dtype of x
    spk_gradient weights[SPK_MOST_LINEARS], biases[SPK_MOST_LINEARS];  // f32 [out, in] and [out]
} spk_linear_gradients;

typedef struct spk_matmul_kernels {
    void (*multiply)(const spk_product *product);
    // A back end need not have the rest, which spare narrow Linears launches and passes.
    bool (*joint_product)(const spk_joint_product *product);  // false, with nothing done, if it would not be faster
    // The first says whether the second is faster than a product and a sum for each Linear; it reads no pointer.
    bool (*joins_gradients)(const spk_linear_gradients *gradients);
    void (*joint_gradients)(const spk_linear_gradients *gradients);
    bool takes_bf16;  // `multiply` does, though the device's other kernels do not
} spk_matmul_kernels;

SPK_END

#endif
