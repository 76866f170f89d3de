// The fused nodes of sparse attention, on checked inputs with no size of zero. dsa.c chooses among them.
#ifndef SPOOL_NN_ATTENTION_SPARSE_H
#define SPOOL_NN_ATTENTION_SPARSE_H

#include "nn/attention/heads.h"

// Each query's keys.
typedef struct {
    sp_tensor *index;  // i32 [B, Nq, K], contiguous, of keys in range and -1
    bool ordered;      // rising keys and then pads, as a selection leaves them
} spi_key_lists;

// From options.scores or the factors, for topk < Nk.
spi_key_lists spi_fused_select(sp_dsa_options options);
// Every key that a query sees.
spi_key_lists spi_all_keys(int64_t batch, int64_t queries, int64_t keys, bool causal);

spk_path spi_sparse_path(const spi_heads *heads, int64_t listed, bool ordered);
// -> [B, H, Nq, Dv]. Unless NULL, `mean_weights` [B, Nq, K] takes the weights averaged over the heads.
sp_tensor *spi_fused_sparse(const spi_heads *heads, spi_key_lists lists, sp_tensor *mean_weights);

// The selector loss over listed keys, or over all that a query sees if there is no index. `mean_weights` may be NULL.
sp_tensor *spi_fused_selector_loss(const spi_heads *heads, sp_dsa_options options, spi_key_lists lists,
                                   sp_tensor *mean_weights);

// sp_scope_return for all three tensors, from the current scope.
sp_dsa_result spi_return_dsa_result(sp_scope scope, sp_dsa_result result);

#endif
