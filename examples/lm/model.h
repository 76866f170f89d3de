// GPT-2: token and position embeddings, causal transformer blocks, and the token embedding again as the head.
#ifndef GPT2_MODEL_H
#define GPT2_MODEL_H

#include <spool.h>

enum { GPT2_MAX_LAYERS = 256 };

typedef struct {
    int64_t vocabulary, positions;
    int64_t layers, width, heads;  // the width is a multiple of the heads
    int64_t inner;                 // the width inside the MLP
    double eps;                    // of the norms
} gpt2_config;

// The smallest published model, with 124,439,808 parameters.
#define GPT2_SMALL ((gpt2_config){50257, 1024, 12, 768, 12, 3072, 1e-5})

typedef struct {
    sp_layer_norm *attention_norm, *mlp_norm;
    sp_multihead *attention;
    sp_linear *widen, *narrow;
} gpt2_block;

// Its parts belong to the scope that was open when it was made.
typedef struct {
    gpt2_config config;
    sp_module *root;
    // Matrix products are much faster if the vocabulary is padded to a multiple of 64. The padding's logits get a bias
    // of -inf, so it is never predicted, changes no loss and gets no gradient.
    sp_tensor *token_table;     // [padded, width]
    sp_tensor *padding_bias;    // [padded]
    sp_tensor *position_table;  // [positions, width]
    gpt2_block blocks[GPT2_MAX_LAYERS];
    sp_layer_norm *final_norm;
} gpt2;

// The keys and values of the tokens read so far, for one sequence.
typedef struct {
    sp_cache *layers[GPT2_MAX_LAYERS];
} gpt2_cache;

// The weights are still to be loaded, or drawn by gpt2_randomize.
gpt2 gpt2_new(gpt2_config config);
void gpt2_randomize(const gpt2 *model);
int64_t gpt2_parameter_count(const gpt2 *model);  // without the padding

gpt2_cache gpt2_cache_new(const gpt2 *model, int64_t capacity);

// tokens [B, N] -> [B, N, width]. With a cache, which may be NULL, the tokens follow those in it and are added to it.
sp_tensor *gpt2_states(const gpt2 *model, sp_tensor *tokens, const gpt2_cache *cache);
// states [..., width] -> [..., padded].
sp_tensor *gpt2_logits(const gpt2 *model, sp_tensor *states);
// The mean cross-entropy. tokens and targets: [B, N].
sp_tensor *gpt2_loss(const gpt2 *model, sp_tensor *tokens, sp_tensor *targets);

#endif
