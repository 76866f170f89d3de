// The one matrix product behind matmul, Linears and convolution.
#ifndef SPOOL_KERNELS_WEBGPU_MATMUL_PRODUCT_H
#define SPOOL_KERNELS_WEBGPU_MATMUL_PRODUCT_H

#include "kernels/matmul.h"
#include "kernels/webgpu/launch.h"

// [batch, rows, columns], as runs of neighbouring elements: each a row, or each a column.
typedef struct {
    spi_memory memory;
    int64_t batch_stride, run_stride;
    bool by_columns;
} spk_matrices;

// out = epilogue(a b + bias + addend).
typedef struct {
    int64_t batch, m, n, k;
    spk_matrices a, b, out;        // `out` is by rows
    spi_memory bias;               // [n], or NULL
    bool has_bias_for_each;        // it is [batch, n]
    spi_memory addend;             // laid out as `out`, or NULL
    spi_memory gelu, before_gelu;  // likewise: the first takes gelu(out), and gelu' of the second multiplies `out`
    spk_gradient row_sums;         // [m], of the rows of a, in a batch of one
    // None; or the arguments of patches.wgsl, and then a's runs are the windows of an image. Its strides are then
    // the channels of a group, and those of a pixel.
    spk_argument patches;
} spk_webgpu_product;

void spk_webgpu_multiply(const spk_webgpu_product *product);

#endif
