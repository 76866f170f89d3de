// Dense and top-k sparse attention, and their layers. Programs include <spool.h>, which includes this.
//
// Both take q [B, H, Nq, Dk], k [B, Hkv, Nk, Dk] and v [B, Hkv, Nk, Dv], or [B, N, D] for one head. Query head h reads
// key/value head h / (H / Hkv). Causal means that query i sees keys 0 .. i + Nk - Nq, so decoding against a cache needs
// no mask. A query with no key left gives zeros. Fused, both take memory linear in the tokens.
//
// Both take key ranges: `key_start` and `key_end` are integer tensors that broadcast to [B, Nq], and a query sees the
// keys from the one up to, but without, the other. Any values will do, and either may be NULL. Fused, time follows the
// keys in range, and NaN in a key or value outside every range of its batch row reaches nothing.
//
// Both can return each row's log-sum-exp, [B, H, Nq] or [B, Nq] in f32 (f64 for f64), which is -inf for a row with no
// key and carries gradients. v may be a view of the first features of k, as in latent attention.
#ifndef SPOOL_ATTENTION_H
#define SPOOL_ATTENTION_H

#include "spool_nn.h"

SP_PUBLIC_BEGIN

// How a call would run under the current settings. On bad arguments `reason` is NULL and an error is recorded.
typedef struct {
    sp_executor executor;  // SP_FUSED or SP_REFERENCE
    const char *reason;    // the kernel, or why there is none; static text
} sp_executor_choice;

// ---- Dense attention ----

typedef struct {
    double scale;     // NaN: 1 / sqrt(Dk)
    bool causal;      // false
    sp_tensor *mask;  // NULL. bool (true keeps) or additive; broadcasts to [B, H, Nq, Nk], or [B, Nq, Nk] for one head
    int cpu_tile;     // 256: the keys in a tile on the CPU. It changes nothing but rounding.
    sp_tensor *key_start, *key_end;  // NULL
    sp_tensor **lse;                 // NULL. Otherwise the log-sum-exp goes there, or NULL on failure.
    // 0. The chance that a weight is zeroed after the softmax; the others are divided by 1 - dropout. Leave it 0
    // outside training. A seed gives the same mask in either executor and on any device. It changes no log-sum-exp.
    double dropout;
} sp_attention_options;

sp_attention_options sp_attention_options_defaults(void);
// -> [B, H, Nq, Dv], or [B, Nq, Dv] for one head.
sp_tensor *sp_attention(sp_tensor *q, sp_tensor *k, sp_tensor *v);
sp_tensor *sp_attention_with(sp_tensor *q, sp_tensor *k, sp_tensor *v, sp_attention_options options);
sp_executor_choice sp_attention_executor(sp_tensor *q, sp_tensor *k, sp_tensor *v, sp_attention_options options);

// ---- Sparse attention (DSA) ----
// Each query attends to its `topk` best keys, which one selector ranks for all heads. Selection is exact: ties go to
// the lower index, and keys that score -inf or NaN are never selected. No gradient passes through it. Where topk covers
// all keys the factors are not read, and attention is dense; of given scores only -inf then counts, and hides its key.

typedef struct {
    int64_t topk;
    // The selector: scores, or the factors, or indices. All are NULL by default.
    sp_tensor *scores;    // [B, Nq, Nk]
    sp_tensor *sq, *sk;   // [B, Nq, S] and [B, Nk, S]: ranked by dot products, summed in f32 and never stored
    sp_tensor *indices;   // [B, Nq, K], i32 or i64, in place of topk: -1 pads, and a key listed twice counts twice
    bool causal;          // false
    double scale;         // NaN: 1 / sqrt(Dk)
    bool return_loss;     // false. The selector loss needs sq and sk, beside indices too.
    bool return_indices;  // false
    // NULL. The weights [B, Nq, J] of several selector heads: sq is then [B, Nq, J, S], and a key scores the sum over j
    // of sw[j] * relu(sq[j] . sk).
    sp_tensor *sw;
    sp_tensor *key_start, *key_end;  // NULL
    // 0. Of the keys that a query sees, the last `recent` and the first `sinks` rank above all others, and count in
    // topk. Not beside indices.
    int64_t recent, sinks;
    // 1. Above that, blocks of this many keys are selected: scores and sk have ceil(Nk / key_block) entries for Nk, and
    // topk, recent, sinks and indices count blocks. Under causal `recent` is at least 1, as a block's score may know
    // later keys.
    int64_t key_block;
    bool return_lse;      // false
    bool return_weights;  // false
    // -1. The number of keys, for sp_dsa_select, which has no k and cannot tell it from the blocks.
    int64_t keys;
} sp_dsa_options;

typedef struct {
    sp_tensor *out;
    // If asked for: the mean over queries of KL(attention weights averaged over heads || softmax(sq . sk / sqrt(S))),
    // both over the selected keys. It trains only the selector, which would stay random without it. Queries whose
    // key range is empty do not count.
    sp_tensor *selector_loss;
    sp_tensor *indices;  // if asked for: as from sp_dsa_select
    sp_tensor *lse;      // if asked for
    // If asked for: those averaged weights, one for each of the indices and summed over a block's keys, in f32 (f64 for
    // f64). They are detached: the target for a selector of your own.
    sp_tensor *weights;
} sp_dsa_result;

sp_dsa_options sp_dsa_options_defaults(int64_t topk);
// These three give [B, Nq, H * Dv]. On failure every tensor of the result is NULL.
sp_tensor *sp_dsa_attention(sp_tensor *q, sp_tensor *k, sp_tensor *v, sp_tensor *sq, sp_tensor *sk, int64_t topk);
sp_tensor *sp_indexed_attention(sp_tensor *q, sp_tensor *k, sp_tensor *v, sp_tensor *indices);
sp_dsa_result sp_dsa_attention_with(sp_tensor *q, sp_tensor *k, sp_tensor *v, sp_dsa_options options);
sp_executor_choice sp_dsa_executor(sp_tensor *q, sp_tensor *k, sp_tensor *v, sp_dsa_options options);
// The selection alone -> i32 [B, Nq, min(topk, Nk)]: each query's keys in rising order, then -1 for those it lacks.
// With blocks it needs `keys`.
sp_tensor *sp_dsa_select(sp_dsa_options options);
// The selector loss alone, without axes. It needs sq and sk.
sp_tensor *sp_dsa_selector_loss(sp_tensor *q, sp_tensor *k, sp_dsa_options options);

// ---- The decoding cache ----
// Holds one layer's keys and values for up to `capacity` tokens. A call with a cache appends its tokens and attends to
// all that it holds. No gradient flows into it. It takes the current mixed-precision setting, and belongs to the scope.
// A call that does not fit is an error, and leaves the cache as it was.
//
// Inside an sp_step the length stays on the device, so decoding can be captured. There the keys are the whole capacity,
// with key ranges over the filled part, and a GPU reports a full cache at the next read-back.

typedef struct sp_cache sp_cache;

int64_t sp_cache_length(const sp_cache *cache);           // after a step it is a read-back; not for a step that appends
bool sp_cache_truncate(sp_cache *cache, int64_t length);  // keeps the first `length` tokens, which it must hold

// For an attention layer of your own, which appends to each part and then commits.
// One part for each shape [batch, ..., capacity, width], on the device of the layer's first parameter and in the dtype
// that sp_autocast gives that. The cache keeps the layer alive.
sp_cache *sp_cache_new(const void *layer, int count, const sp_shape *shapes);
// Writes x [batch, ..., N, width] after the tokens that the part holds, and returns a view of them all. With a NULL
// cache it returns x. Inside a step the view is of the whole capacity, and the rest of it may hold NaN.
sp_tensor *sp_cache_append(sp_cache *cache, const void *layer, int part, sp_tensor *x);
// The same for consecutive parts, from `first_part` on. A GPU adds a token to up to four in one launch.
bool sp_cache_append_many(sp_cache *cache, const void *layer, int first_part, sp_tensors xs, sp_tensor **outputs);
// For the selector keys of blocks. Appends to this part, which must be empty, will return the mean of each run of
// `key_block` tokens, the last of which may be short. Only the runs that get tokens are computed.
bool sp_cache_pool(sp_cache *cache, int part, int64_t key_block);
// The places that the next tokens take, i64 [1, tokens]: their rotary positions, and with 1 added a causal key_end.
sp_tensor *sp_cache_positions(const sp_cache *cache, int64_t tokens);
// Counts the appended tokens as held, unless an error is pending. Every part must have got as many. NULL does nothing.
bool sp_cache_commit(sp_cache *cache);

// ---- The DSA block ----
//     n = attention_norm(x);  c = attention_norm(context), or n without a context
//     x = x + o_proj(dsa(q_proj(n), k_proj(c), v_proj(c), q_score(detach n), k_score(detach c)))
//     x = x + ffn.fc2(gelu(ffn.fc1(ffn_norm(x))))

typedef struct {
    int64_t hidden;
    int64_t n_heads, n_kv_heads;    // 12, 1; the first is a multiple of the second
    int64_t dsa_dim, dsa_tail_dim;  // 128, 32: Dk is their sum, and Dv the first
    int64_t score_dim, topk;        // 32, 64
    double mlp_ratio;               // 4: the MLP is round(hidden * mlp_ratio) wide
    double layer_norm_eps;          // 1e-6
    bool causal;                    // false
    // 0: no rotary positions. Otherwise they rotate the tail of q and k, which must be even, and the second half of the
    // selector's factors, so score_dim must be a multiple of 4.
    double rope_base;
    // 0: one selector head, without ReLU. Otherwise q_score is that many times wider, and sw = w_score(detach n).
    int64_t score_heads;
    int64_t recent, sinks;  // 0, 0: as in sp_dsa_options
    int64_t key_block;      // 1. Above that, a block's selector key is the mean of its keys'.
} sp_dsa_config;

sp_dsa_config sp_dsa_defaults(int64_t hidden);
// False, with an error that names the field, for a config that no block can have.
bool sp_dsa_config_check(sp_dsa_config config);
// From a config alone: the elements of a block's parameters, and its multiply-accumulates. -1 on failure.
int64_t sp_dsa_config_numel(sp_dsa_config config);
int64_t sp_dsa_config_macs_per_token(sp_dsa_config config, int64_t keys);  // of the forward pass
// A JSON object of the fields. The text belongs to the current scope.
const char *sp_dsa_config_to_json(sp_dsa_config config);
// Missing fields take their defaults; an unknown field is an error, but for `block_i` and `executor`, which burn's DSA
// block saves. On failure *config stays as it was.
bool sp_dsa_config_from_json(const char *json, sp_dsa_config *config);

typedef struct sp_dsa_block sp_dsa_block;

typedef struct {
    sp_tensor *context;              // NULL. [B, Nk, hidden]: the keys come from it instead of x.
    sp_cache *cache;                 // NULL. Not together with a context.
    bool return_loss;                // false
    bool return_indices;             // false
    sp_tensor *key_start, *key_end;  // NULL. With a cache they count from the first key that it holds.
    // NULL: a token's place among the keys. Integers [B or 1, N] for the rotary positions of x; not with a context.
    sp_tensor *positions;
} sp_dsa_block_options;

sp_dsa_block *sp_dsa_block_new(sp_module *parent, const char *name, sp_dsa_config config);
sp_dsa_config sp_dsa_block_config(const sp_dsa_block *block);
// Training can start dense, with a topk that covers the keys, and turn sparse.
bool sp_dsa_block_set_topk(sp_dsa_block *block, int64_t topk);
sp_cache *sp_dsa_block_cache_new(const sp_dsa_block *block, int64_t batch, int64_t capacity);
sp_dsa_block_options sp_dsa_block_options_defaults(void);
// x [B, N, hidden] -> [B, N, hidden].
sp_tensor *sp_dsa_block_forward(const sp_dsa_block *block, sp_tensor *x);
sp_dsa_result sp_dsa_block_forward_with(const sp_dsa_block *block, sp_tensor *x, sp_dsa_block_options options);

// ---- Multi-head attention ----
//     o_proj(attention(q_proj(x), k_proj(c), v_proj(c))), where c is the context, or x without one

typedef struct {
    int64_t hidden, n_heads;
    int64_t n_kv_heads;  // n_heads
    int64_t head_dim;    // hidden / n_heads
    bool causal;         // false
    double rope_base;    // 0: no rotary positions. Otherwise they rotate all of q and k, so head_dim must be even.
    bool bias;           // true: the four Linears have biases
    double dropout;      // 0. Of the attention weights, in calls that are training.
} sp_multihead_config;

typedef struct {
    sp_tensor *context;  // NULL. [B, Nk, hidden]
    sp_tensor *mask;     // NULL. As in sp_attention_options.
    sp_cache *cache;     // NULL. Not together with a context.
    bool training;       // false: no dropout
    // NULL. As in sp_dsa_block_options.
    sp_tensor *key_start, *key_end, *positions;
} sp_multihead_options;

typedef struct sp_multihead sp_multihead;

sp_multihead_config sp_multihead_defaults(int64_t hidden, int64_t n_heads);
sp_multihead *sp_multihead_new(sp_module *parent, const char *name, sp_multihead_config config);
sp_cache *sp_multihead_cache_new(const sp_multihead *layer, int64_t batch, int64_t capacity);
sp_multihead_options sp_multihead_options_defaults(void);
// x [B, N, hidden] -> [B, N, hidden].
sp_tensor *sp_multihead_forward(const sp_multihead *layer, sp_tensor *x);
sp_tensor *sp_multihead_forward_with(const sp_multihead *layer, sp_tensor *x, sp_multihead_options options);

SP_PUBLIC_END

#endif
