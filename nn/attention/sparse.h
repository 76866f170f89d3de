// The fused nodes of sparse attention, on checked inputs with no size of zero. dsa.c chooses among them.
#ifndef SPOOL_NN_ATTENTION_SPARSE_H
#define SPOOL_NN_ATTENTION_SPARSE_H

#include "nn/attention/heads.h"
#include "nn/attention/selector.h"

spk_path spi_sparse_path(const spi_heads *heads, const spi_selector *selector);
// -> [B, H, Nq, Dv]. Unless these are NULL, the log-sum-exp goes to `lse`, and the weights [B, Nq, K], averaged over
// the heads and detached, to `weights`.
sp_tensor *spi_fused_sparse(const spi_heads *heads, spi_key_lists lists, sp_tensor **lse, sp_tensor **weights);
// Inside an op: those mean weights alone, from a q and k that are ready for kernels.
sp_tensor *spi_mean_weights(sp_tensor *q, sp_tensor *k, double scale, spi_key_lists lists);

// The selector loss over listed keys, or over all that a query sees if there is no index, as a mean over all queries.
// `mean_weights` may be NULL.
sp_tensor *spi_fused_selector_loss(const spi_heads *heads, const spi_selector *selector, spi_key_lists lists,
                                   sp_tensor *mean_weights);

#endif
