// A block's selector: a small scorer of keys, which learns which of them the block's attention weighs most.
#ifndef LM_SELECTOR_H
#define LM_SELECTOR_H

#include "projection.h"

// The widest that a GPU ranks on its tensor cores.
enum { SELECTOR_WIDTH = 128 };
// The first tokens of a text, which attention weighs whatever they are, so that selections and windows keep them.
enum { SINK_TOKENS = 4 };

typedef struct {
    int64_t width;  // of its queries and keys, which have one head
    int64_t key_block;
    int64_t topk, recent, sinks;  // in blocks, as in sp_dsa_options
} selector_config;

typedef struct {
    const selector_config *config;
    sp_module *module;
    projection q, k;
    sp_tensor *frequencies;  // [width / 2], for rotary positions
} selector;

// What a block's attention works on.
typedef struct {
    sp_tensor *normed;     // [B, N, width]: the input of its projections
    sp_tensor *q, *k, *v;  // [B, heads or kv_heads, N, head_width], rotated
    double scale;
    sp_tensor *positions;  // [B or 1, N]
} attention_inputs;

// For a query that attends to `keys` tokens, which are at least two whole blocks.
selector_config selector_config_for(int64_t width, int64_t keys, int64_t key_block);
// The config has to outlive it.
selector selector_new(sp_module *parent, const char *name, const selector_config *config, int64_t width,
                      sp_dtype dtype);

// Makes it score roughly as the attention with these projections does. `frequencies` is NULL without rotary positions.
void selector_start_from(const selector *s, const projection *q, const projection *k, int64_t head_width,
                         sp_tensor *frequencies, double scale);

// Its queries and keys, each [B, N, width].
void selector_factors(const selector *s, sp_tensor *normed, sp_tensor *positions, sp_tensor **queries,
                      sp_tensor **keys);
// Those keys -> their means [B, blocks, width].
sp_tensor *selector_pool(const selector *s, sp_tensor *keys);

// The cross-entropy of its scores against the attention weights, averaged over heads, of some queries that are drawn
// at random. It trains the selector alone.
sp_tensor *selector_sampled_loss(const selector *s, attention_inputs in, int64_t queries);

#endif
