// A causal transformer. model.c and attention.c have what all share; gpt2.c and llama.c each add an architecture.
#ifndef LM_MODEL_H
#define LM_MODEL_H

#include "projection.h"
#include "rope.h"
#include "selector.h"

enum { MAX_LAYERS = 256 };

typedef struct architecture architecture;
typedef struct model model;

typedef struct {
    const architecture *architecture;
    int64_t vocabulary, positions;
    int64_t layers, width;
    int64_t heads, kv_heads, head_width;  // the first is a multiple of the second
    int64_t inner;                        // the width inside the MLP
    double eps;                           // of the norms
    sp_dtype dtype;                       // of the matrices
    // For the Llama family:
    bool tied;  // whether the head is the token embedding
    bool qkv_bias, out_bias, mlp_bias;
    rope_config rope;
} model_config;

// GPT-2's function at these sizes. Its smallest published model has 124,439,808 parameters.
model_config gpt2_config(int64_t vocabulary, int64_t positions, int64_t layers, int64_t width, int64_t heads);
#define GPT2_SMALL gpt2_config(50257, 1024, 12, 768, 12)

enum { Q_PROJ, K_PROJ, V_PROJ, O_PROJ, GATE_PROJ, UP_PROJ, DOWN_PROJ, PROJECTIONS };

typedef struct {
    const model *model;
    void *attention_norm, *mlp_norm;
    projection projections[PROJECTIONS];  // an MLP without a gate leaves that one {0}
    selector selector;                    // if the model has selectors
} block;

// Its parts belong to the scope that was open when it was made. They point back to it, so it stays where it is.
struct model {
    model_config config;
    sp_module *root;
    int weight_count;  // the first parameters of the root, which are the architecture's own
    // The rows of these three may be padded past the vocabulary. The bias may be NULL.
    sp_tensor *token_table, *head, *head_bias;
    sp_tensor *position_table;  // [positions, width], or NULL
    sp_tensor *frequencies;     // [head_width / 2] for rotary positions, or NULL
    double attention_scale;
    block blocks[MAX_LAYERS];
    void *final_norm;

    sp_module *adapters, *selectors;  // below the root, or NULL
    selector_config selector_config;
};

struct architecture {
    void (*build)(model *m);  // adds the parameters to the root
    sp_tensor *(*norm)(const void *layer, sp_tensor *x);
    sp_tensor *(*mlp)(const block *b, sp_tensor *normed, sp_tensor *residual);  // residual + mlp(normed)
};

extern const architecture GPT2, LLAMA;

// ---- Building ----

// The weights are still to be loaded, or drawn by model_randomize.
bool model_init(model *m, model_config config);
void model_randomize(const model *m);
// Without the padding, adapters and selectors.
int64_t model_parameter_count(const model *m);
// LoRA: freezes all that there is, and gives each projection of each block an adapter.
void model_add_adapters(model *m, int64_t rank);
// Adds the adapters to the weights, after which they change nothing.
void model_merge_adapters(const model *m);
// They start from the weights of their blocks' attention.
void model_add_selectors(model *m, selector_config config);
// For the keys and values of one sequence, in all layers.
sp_cache *model_cache_new(const model *m, int64_t capacity);

// ---- Running ----

// A model without selectors is dense. The window has as many keys as they select: the sinks, and the latest.
typedef enum { ATTEND_SELECTED, ATTEND_DENSE, ATTEND_WINDOW } attention_kind;

// How tokens go through the model. {0} is the plain way.
typedef struct {
    attention_kind attention;
    sp_cache *cache;  // the tokens follow those in it, and are added to it
    // Integers [B or 1, N], not with a cache: each token's place in its document, before which it sees nothing.
    sp_tensor *positions;
    bool recompute;  // keeps only each block's input for the backward pass. Not with a cache or another attention.
    sp_tensor *key_start, *key_end;  // model_embed fills in these, and the positions
} pass;

// tokens [B, N] -> [B, N, width]. While the selectors are being trained, *selector_loss gets the mean of their losses,
// unless it is NULL.
sp_tensor *model_states(const model *m, sp_tensor *tokens, pass p, sp_tensor **selector_loss);
// states [..., width] -> [..., vocabulary].
sp_tensor *model_logits(const model *m, sp_tensor *states);
// The mean cross-entropy. targets: [B, N].
sp_tensor *model_loss(const model *m, sp_tensor *states, sp_tensor *targets);

// The parts of model_states: the embedding, and then the two halves of each block.
sp_tensor *model_embed(const model *m, sp_tensor *tokens, pass *p);
attention_inputs block_attention_inputs(const block *b, sp_tensor *x, const pass *p);
sp_tensor *block_output(const block *b, sp_tensor *x, attention_inputs in, const pass *p);

// For block_output -> [B, N, heads * head_width].
sp_tensor *attend(const block *b, attention_inputs in, const pass *p);

#endif
