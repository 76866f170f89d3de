// The reference executors of dense and sparse attention: plain ops on the tape, with Nq x Nk arrays.
#ifndef SPOOL_NN_ATTENTION_REFERENCE_H
#define SPOOL_NN_ATTENTION_REFERENCE_H

#include "nn/attention/heads.h"
#include "nn/attention/selector.h"

// As spk_weight_dropout, which has the rule. Both executors take it, so they drop the same weights.
typedef struct {
    sp_tensor *draws;  // NULL for no dropout
    int32_t threshold;
    double factor;
} spi_weight_dropout;

// -> [B, H, Nq, Dv]. The mask is NULL, bool or additive. Unless `lse` is NULL, the log-sum-exp goes there.
sp_tensor *spi_reference_attention(const spi_heads *heads, const spi_visibility *seen, sp_tensor *mask,
                                   spi_weight_dropout dropout, sp_tensor **lse);
// The factors' scores -> [B, Nq, Nk], summed in f32 (f64 for f64) whatever the settings.
sp_tensor *spi_reference_scores(const sp_dsa_options *options);
// scores [B, Nq, Nk] -> i32 [B, Nq, listed].
sp_tensor *spi_reference_select(const spi_selector *selector, sp_tensor *scores);
// Over the keys in `index`. `out` is [B, H, Nq, Dv], and the loss is a mean over all queries.
sp_dsa_result spi_reference_dsa(const spi_heads *heads, const spi_selector *selector, sp_tensor *index);
// The same over the lists that a fused node was given, with the factors and the wishes in `options`.
sp_dsa_result spi_reference_over_lists(const spi_heads *heads, spi_key_lists lists, sp_dsa_options options);

#endif
