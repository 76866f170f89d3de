#include "nn/attention/reference.h"

#include <math.h>

static sp_tensor *hide_unless(sp_tensor *keep, sp_tensor *logits) {
    return sp_where(keep, logits, sp_number(-INFINITY));
}

sp_tensor *spi_last_visible_key(int64_t queries, int64_t keys) {
    return sp_unsqueeze(sp_arange(keys - queries, keys, 1), 1);
}

static sp_tensor *hide_future(sp_tensor *logits) {
    int64_t queries = sp_size(logits, -2), keys = sp_size(logits, -1);
    return hide_unless(sp_le(sp_arange(0, keys, 1), spi_last_visible_key(queries, keys)), logits);
}

// ---- Dense attention ----

// [B, Hkv, N, D] -> [B, H, N, D]: a copy of its key/value head for each query head.
static sp_tensor *for_each_head(const spi_heads *heads, sp_tensor *x) {
    int64_t groups = sp_size(x, 1), group_size = heads->heads / spi_max(groups, 1), width = sp_size(x, 3);
    x = sp_expand(sp_unsqueeze(sp_cast(x, heads->dtype), 2), SP_SHAPE(-1, -1, group_size, -1, -1));
    return sp_reshape(x, SP_SHAPE(heads->batch, heads->heads, heads->keys, width));
}

// softmax(scale q k^T + mask) -> [B, H, Nq, Nk]
static sp_tensor *attention_weights(const spi_heads *heads, sp_tensor *mask, bool causal) {
    sp_tensor *logits = sp_matmul(sp_cast(heads->q, heads->dtype), sp_transpose(for_each_head(heads, heads->k), 2, 3));
    logits = sp_mul_scalar(logits, heads->scale);
    if (mask && sp_dtype_of(mask) == SP_BOOL) logits = hide_unless(mask, logits);
    if (mask && sp_dtype_of(mask) != SP_BOOL) logits = sp_add(logits, mask);
    return sp_softmax(causal ? hide_future(logits) : logits, -1);
}

sp_tensor *spi_reference_attention(const spi_heads *heads, sp_tensor *mask, bool causal) {
    return sp_matmul(sp_cast(attention_weights(heads, mask, causal), heads->dtype), for_each_head(heads, heads->v));
}

// ---- Sparse attention is dense attention under a mask ----

sp_tensor *spi_reference_scores(sp_tensor *sq, sp_tensor *sk) {
    sp_dtype dtype = spi_product_dtype(SP_TENSORS(sq, sk)), exact = spi_sum_dtype(dtype);
    sp_scope scope = sp_scope_open();
    sp_use_mixed_precision(false);
    sp_use_tf32(false);
    sq = sp_cast(sp_cast(sq, dtype), exact);
    sk = sp_cast(sp_cast(sk, dtype), exact);
    return sp_scope_return(scope, sp_matmul(sq, sp_transpose(sk, 1, 2)));
}

sp_tensor *spi_reference_select(sp_tensor *scores, int64_t topk, bool causal) {
    scores = sp_detach(scores);
    scores = hide_unless(sp_eq(scores, scores), causal ? hide_future(scores) : scores);  // NaN is not itself
    sp_tensor *best = NULL, *none = sp_integer(sp_size(scores, -1));
    sp_tensor *is_key = sp_gt(sp_topk(scores, topk, -1, &best), sp_number(-INFINITY));
    best = sp_where(is_key, best, none);
    best = sp_gather(best, -1, sp_argsort(best, -1, false));
    return sp_cast(sp_where(sp_eq(best, none), sp_integer(-1), best), SP_I32);
}

// The logarithm of how often each key is listed. The pads are counted in a first column, which is then cut off.
sp_tensor *spi_reference_mask(sp_tensor *index, int64_t keys, sp_dtype dtype) {
    sp_tensor *counts = sp_full(SP_SHAPE(sp_size(index, 0), sp_size(index, 1), 1 + keys), 0, spi_sum_dtype(dtype));
    counts = sp_scatter_add(counts, -1, sp_add(index, sp_integer(1)), sp_number(1));
    return sp_unsqueeze(sp_log(sp_slice(counts, -1, 1, SP_END)), 1);
}

sp_tensor *spi_reference_selector_loss(const spi_heads *heads, sp_tensor *sq, sp_tensor *sk, sp_tensor *mask) {
    sp_tensor *target = sp_detach(sp_mean(attention_weights(heads, mask, false), 1));
    sp_tensor *scores = sp_mul_scalar(spi_reference_scores(sq, sk), 1 / sqrt((double)sp_size(sq, -1)));
    mask = sp_squeeze(mask, 1);
    sp_tensor *log_p = sp_log_softmax(hide_unless(sp_gt(mask, sp_number(-INFINITY)), sp_add(scores, mask)), -1);
    sp_tensor *log_ratio = sp_where(sp_gt(target, sp_number(0)), sp_sub(sp_log(target), log_p), sp_number(0));
    return sp_mean(sp_sum(sp_mul(target, log_ratio), -1), SP_ALL_AXES);
}
