// The reference executors of dense and sparse attention: plain ops on the tape, with Nq x Nk arrays.
#ifndef SPOOL_NN_ATTENTION_REFERENCE_H
#define SPOOL_NN_ATTENTION_REFERENCE_H

#include "nn/attention/heads.h"

// -> [B, H, Nq, Dv]. The mask is NULL, bool or additive.
sp_tensor *spi_reference_attention(const spi_heads *heads, sp_tensor *mask, bool causal);
// sq . sk -> [B, Nq, Nk], summed in f32 (f64 for f64) whatever the settings.
sp_tensor *spi_reference_scores(sp_tensor *sq, sp_tensor *sk);
// scores [B, Nq, Nk] -> i32 [B, Nq, topk], for topk <= Nk.
sp_tensor *spi_reference_select(sp_tensor *scores, int64_t topk, bool causal);
// index [B, Nq, K] -> an additive mask [B, 1, Nq, Nk] that leaves the listed keys.
sp_tensor *spi_reference_mask(sp_tensor *index, int64_t keys, sp_dtype dtype);
sp_tensor *spi_reference_selector_loss(const spi_heads *heads, sp_tensor *sq, sp_tensor *sk, sp_tensor *mask);

// The last key that causal lets each query see -> i64 [queries, 1].
sp_tensor *spi_last_visible_key(int64_t queries, int64_t keys);

#endif
