// Which keys each query sees, under causal and key ranges. The functions are ops on the current device.
#ifndef SPOOL_NN_ATTENTION_VISIBILITY_H
#define SPOOL_NN_ATTENTION_VISIBILITY_H

#include "autograd/ops/operands.h"

typedef struct {
    int64_t batch, queries, keys;
    bool causal;
    sp_tensor *ranges;  // i32 [B, Nq, 2], as spk_range says; NULL if nothing but causal hides a key
} spi_visibility;

// Checks a call's key_start and key_end, of which either may be NULL, and narrows `seen` to them.
bool spi_apply_key_ranges(spi_visibility *seen, sp_tensor *key_start, sp_tensor *key_end);
// The ranges, which are made if there are none.
sp_tensor *spi_ranges_of(const spi_visibility *seen);
// With blocks in the place of keys: a query sees a block if it sees any of its keys.
spi_visibility spi_visible_blocks(const spi_visibility *seen, int64_t key_block);
// For the queries from `first` up to `end` alone. It may leave out last keys that none of them sees.
spi_visibility spi_some_queries(const spi_visibility *seen, int64_t first, int64_t end);

// A query's first key, and the end of its keys. They broadcast to [B, Nq, 1].
sp_tensor *spi_range_start(const spi_visibility *seen);
sp_tensor *spi_range_end(const spi_visibility *seen);
// Whether each query sees these keys, which broadcast to [B, Nq, K] -> bool.
sp_tensor *spi_sees(const spi_visibility *seen, sp_tensor *keys);
// -> i32 [B, Nq, Nk]: every key that a query sees, in rising order, and then -1.
sp_tensor *spi_visible_keys(const spi_visibility *seen);

#endif
