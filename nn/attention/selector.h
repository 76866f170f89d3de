// The selector of sparse attention: its checks, and the keys that it gives each query. With a key_block, what is said
// of the selector's keys holds for blocks.
#ifndef SPOOL_NN_ATTENTION_SELECTOR_H
#define SPOOL_NN_ATTENTION_SELECTOR_H

#include "nn/attention/visibility.h"
#include "spool_attention.h"

// A checked call.
typedef struct {
    sp_dsa_options options;  // with the `recent` that causal blocks need, and a key_block of at most Nk
    spi_visibility keys;
    spi_visibility blocks;  // what is selected from: the same as `keys` at a key_block of 1
    int64_t listed;         // for each query
    bool covers;            // topk covers them all, so nothing is ranked
} spi_selector;

// Each query's keys.
typedef struct {
    sp_tensor *index;  // i32 [B, Nq, K], contiguous, of keys in sight and -1
    bool ordered;      // rising keys and then pads, as a selection leaves them
    int64_t key_block;
    sp_tensor *ranges;  // as in spk_sparse_problem
} spi_key_lists;

bool spi_check_selector(sp_dsa_options options, int64_t batch, int64_t queries, int64_t keys, spi_selector *selector);
// Unless `fused`, it ranks by the reference executor.
spi_key_lists spi_select_keys(const spi_selector *selector, bool fused);
// Every key that a query sees.
spi_key_lists spi_all_keys(const spi_visibility *keys, int64_t key_block);

#endif
