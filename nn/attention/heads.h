// What the dense and sparse attention nodes share: checking q, k and v, and readying them for a kernel.
#ifndef SPOOL_NN_ATTENTION_HEADS_H
#define SPOOL_NN_ATTENTION_HEADS_H

#include "kernels/heads.h"
#include "nn/attention/executor.h"
#include "nn/attention/visibility.h"

// Checked inputs, with four axes each.
typedef struct {
    sp_tensor *q, *k, *v;  // v is NULL if only the weights are wanted
    int64_t batch, heads, queries, keys, key_width, value_width;
    sp_dtype dtype;  // that attention runs in: bf16 under mixed precision
    double scale;
} spi_heads;

// Gives [B, N, D] inputs a head axis, and makes their device the current one. A scale of NaN is 1 / sqrt(Dk).
bool spi_check_heads(sp_tensor *q, sp_tensor *k, sp_tensor *v, double scale, spi_heads *heads);
bool spi_heads_are_empty(const spi_heads *heads);
// Views of the sizes and dtype that a kernel would get, with no data, for asking about its path.
spk_heads spi_heads_outline(const spi_heads *heads, spi_view views[3]);

// x rounded to `dtype`, and laid out as kernels/heads.h promises. Copies only if it must.
sp_tensor *spi_rows_for_kernel(sp_tensor *x, sp_dtype dtype);

// A node's inputs are q, k and v, which it saves in that order, followed by its outputs.
enum { SPI_Q, SPI_K, SPI_V, SPI_OUT, SPI_HEAD_TENSORS, SPI_LSE = SPI_HEAD_TENSORS };

// Sets k and v to spi_rows_for_kernel of each. A v that views the first features of k goes on doing so.
void spi_keys_for_kernel(const spi_heads *heads, sp_tensor *tensors[SPI_HEAD_TENSORS]);
// Room for the log-sum-exp, if it is wanted.
sp_tensor *spi_empty_lse(const spi_heads *heads, bool wanted);
// Saves q, k and v as the kernel took them, the output, and the log-sum-exp or NULL.
void spi_save_heads(sp_op *op, sp_tensor *const tensors[SPI_HEAD_TENSORS], sp_tensor *lse);
// Ends a node with `out`, and then with *lse and *weights, of which either may be missing, and which it replaces.
sp_tensor *spi_end_attention(sp_op *op, sp_tensor *out, sp_tensor **lse, sp_tensor **weights);

static inline spk_heads spi_head_views(sp_tensor *const tensors[SPI_HEAD_TENSORS]) {
    return (spk_heads){spi_view_of(tensors[SPI_Q]), spi_view_of(tensors[SPI_K]), spi_view_of(tensors[SPI_V]),
                       spi_view_of(tensors[SPI_OUT])};
}

// In a backward function: fetches what was saved, and makes room for dq, dk and dv beside the upstream gradient.
bool spi_begin_head_gradients(const sp_op *op, sp_tensor *saved[SPI_HEAD_TENSORS],
                              sp_tensor *gradients[SPI_HEAD_TENSORS]);

// The upstream gradient of the log-sum-exp, for a kernel; none if no gradient reached it.
spi_memory spi_lse_gradient(const sp_op *op);

// The fused dense node, or its reference executor, on checked inputs -> [B, H, Nq, Dv]. `seen` stands for the options'
// causal and key ranges.
sp_tensor *spi_dense_attention(const spi_heads *heads, const spi_visibility *seen, sp_attention_options options);
spk_path spi_dense_path(const spi_heads *heads, const spi_visibility *seen, sp_attention_options options);

#endif
