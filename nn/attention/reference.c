#include "nn/attention/reference.h"

#include <math.h>

static sp_tensor *hide_unless(sp_tensor *keep, sp_tensor *logits) {
    return sp_where(keep, logits, sp_number(-INFINITY));
}

static sp_tensor *is_not_hidden(sp_tensor *logits) { return sp_gt(logits, sp_number(-INFINITY)); }

// ---- Dense attention ----

// [B, Hkv, N, D] -> [B, H, N, D]: a copy of its key/value head for each query head.
static sp_tensor *for_each_head(const spi_heads *heads, sp_tensor *x) {
    int64_t groups = sp_size(x, 1), group_size = heads->heads / spi_max(groups, 1), width = sp_size(x, 3);
    x = sp_expand(sp_unsqueeze(sp_cast(x, heads->dtype), 2), SP_SHAPE(-1, -1, group_size, -1, -1));
    return sp_reshape(x, SP_SHAPE(heads->batch, heads->heads, heads->keys, width));
}

// scale q k^T + mask -> [B, H, Nq, Nk]
static sp_tensor *attention_logits(const spi_heads *heads, const spi_visibility *seen, sp_tensor *mask) {
    sp_tensor *logits = sp_matmul(sp_cast(heads->q, heads->dtype), sp_transpose(for_each_head(heads, heads->k), 2, 3));
    logits = sp_mul_scalar(logits, heads->scale);
    if (mask && sp_dtype_of(mask) == SP_BOOL) logits = hide_unless(mask, logits);
    if (mask && sp_dtype_of(mask) != SP_BOOL) logits = sp_add(logits, mask);
    if (!seen->causal && !seen->ranges) return logits;
    return hide_unless(sp_unsqueeze(spi_sees(seen, sp_arange(0, seen->keys, 1)), 1), logits);
}

// Over the last axis. A row with no key gives -inf, and no gradient.
static sp_tensor *log_sum_exp(const spi_heads *heads, sp_tensor *logits) {
    sp_dtype dtype = spi_sum_dtype(heads->dtype);
    if (!heads->keys) return sp_add_scalar(sp_sum(sp_cast(logits, dtype), -1), -INFINITY);
    logits = sp_cast(logits, dtype);
    sp_tensor *peak = sp_max(sp_detach(logits), -1), *has_keys = sp_ne(peak, sp_number(-INFINITY));
    peak = sp_where(has_keys, peak, sp_number(0));
    sp_tensor *sum = sp_sum(sp_exp(sp_sub(logits, sp_unsqueeze(peak, -1))), -1);
    return hide_unless(has_keys, sp_add(peak, sp_log(sp_where(has_keys, sum, sp_number(1)))));
}

// A weight is kept if its row's word times its key's, which wraps around in i32, is above the threshold.
static sp_tensor *drop_weights(const spi_heads *heads, sp_tensor *weights, spi_weight_dropout dropout) {
    if (!dropout.draws) return weights;
    int64_t rows = heads->batch * heads->heads * heads->queries;
    sp_tensor *words = sp_cast(sp_add(sp_add(dropout.draws, dropout.draws), sp_integer(1)), SP_I32);
    sp_tensor *of_rows =
        sp_reshape(sp_slice(words, 0, 0, rows), SP_SHAPE(heads->batch, heads->heads, heads->queries, 1));
    sp_tensor *kept = sp_gt(sp_mul(of_rows, sp_slice(words, 0, rows, SP_END)), sp_integer(dropout.threshold));
    return sp_mul_scalar(sp_mul(weights, kept), dropout.factor);
}

static sp_tensor *mix_values(const spi_heads *heads, sp_tensor *weights) {
    return sp_matmul(sp_cast(weights, heads->dtype), for_each_head(heads, heads->v));
}

sp_tensor *spi_reference_attention(const spi_heads *heads, const spi_visibility *seen, sp_tensor *mask,
                                   spi_weight_dropout dropout, sp_tensor **lse) {
    sp_tensor *logits = attention_logits(heads, seen, mask);
    if (lse) *lse = log_sum_exp(heads, logits);
    return mix_values(heads, drop_weights(heads, sp_softmax(logits, -1), dropout));
}

// ---- Selection ----

sp_tensor *spi_reference_scores(const sp_dsa_options *options) {
    sp_dtype dtype = spi_product_dtype(SP_TENSORS(options->sq, options->sk)), exact = spi_sum_dtype(dtype);
    sp_scope scope = sp_scope_open();
    sp_use_mixed_precision(false);
    sp_use_tf32(false);
    sp_tensor *sq = sp_cast(sp_cast(options->sq, dtype), exact);
    sp_tensor *sk = sp_transpose(sp_cast(sp_cast(options->sk, dtype), exact), 1, 2);
    if (!options->sw) return sp_scope_return(scope, sp_matmul(sq, sk));
    sp_tensor *by_head = sp_relu(sp_matmul(sq, sp_unsqueeze(sk, 1)));  // [B, Nq, J, Nk]
    return sp_scope_return(scope, sp_sum(sp_mul(by_head, sp_unsqueeze(sp_cast(options->sw, exact), -1)), 2));
}

sp_tensor *spi_reference_select(const spi_selector *selector, sp_tensor *scores) {
    const spi_visibility *seen = &selector->blocks;
    int64_t sinks = spi_min(selector->options.sinks, seen->keys),
            recent = spi_min(selector->options.recent, seen->keys);
    sp_tensor *keys = sp_arange(0, seen->keys, 1), *none = sp_integer(seen->keys);
    sp_tensor *live = sp_logical_and(spi_sees(seen, keys), is_not_hidden(scores));  // NaN is above nothing
    sp_tensor *order = sp_argsort(hide_unless(live, sp_detach(scores)), -1, true);
    if (sinks || recent) {  // a second stable sort moves the forced keys to the front
        sp_tensor *forced = sp_logical_or(sp_lt(sp_sub(keys, spi_range_start(seen)), sp_integer(sinks)),
                                          sp_le(sp_sub(spi_range_end(seen), keys), sp_integer(recent)));
        order = sp_gather(order, -1, sp_argsort(sp_gather(sp_logical_and(forced, live), -1, order), -1, true));
    }
    sp_tensor *best = sp_slice(order, -1, 0, selector->listed);
    best = sp_where(sp_gather(live, -1, best), best, none);
    best = sp_gather(best, -1, sp_argsort(best, -1, false));
    return sp_contiguous(sp_cast(sp_where(sp_eq(best, none), sp_integer(-1), best), SP_I32));
}

// ---- Sparse attention is dense attention under a mask ----

// KL(target || softmax(scores / sqrt(S) + mask)), averaged over the queries.
static sp_tensor *selector_loss(const sp_dsa_options *options, sp_tensor *target, sp_tensor *mask) {
    sp_tensor *scores = sp_mul_scalar(spi_reference_scores(options), 1 / sqrt((double)sp_size(options->sq, -1)));
    sp_tensor *log_p = sp_log_softmax(hide_unless(is_not_hidden(mask), sp_add(scores, mask)), -1);
    sp_tensor *counts = sp_gt(target, sp_number(0)), *zero = sp_number(0);  // 0 log 0 is 0
    sp_tensor *log_ratio = sp_sub(sp_where(counts, sp_log(target), zero), sp_where(counts, log_p, zero));
    sp_tensor *sum = sp_sum(sp_mul(target, log_ratio), SP_ALL_AXES);
    return sp_mul_scalar(sum, 1 / (double)spi_max(1, sp_size(target, 0) * sp_size(target, 1)));
}

sp_dsa_result spi_reference_dsa(const spi_heads *heads, const spi_selector *selector, sp_tensor *index) {
    const sp_dsa_options *options = &selector->options;
    sp_dtype dtype = spi_sum_dtype(heads->dtype);
    // These have a column for each block, after a first one for the pads.
    sp_tensor *zeros = sp_full(SP_SHAPE(heads->batch, heads->queries, 1 + selector->blocks.keys), 0, dtype);
    sp_tensor *listed_column = sp_add(index, sp_integer(1));
    sp_tensor *key_column =
        sp_add(sp_floor_div(sp_arange(0, heads->keys, 1), sp_integer(options->key_block)), sp_integer(1));
    // The mask is the logarithm of how often each is listed.
    sp_tensor *counts = sp_scatter_add(zeros, -1, listed_column, sp_number(1)), *mask = sp_log(counts);
    sp_tensor *logits =
        attention_logits(heads, &selector->keys, sp_unsqueeze(sp_index_select(mask, -1, key_column), 1));

    sp_dsa_result result = {.indices = index};
    if (heads->v) result.out = mix_values(heads, sp_softmax(logits, -1));
    if (options->return_lse) result.lse = log_sum_exp(heads, logits);
    if (!options->return_loss && !options->return_weights) return result;
    sp_tensor *weights = sp_mean(sp_cast(sp_softmax(sp_detach(logits), -1), dtype), 1);
    weights = sp_scatter_add(zeros, -1, sp_expand(key_column, sp_shape_of(weights)), weights);
    if (options->return_weights)
        result.weights = sp_div(sp_gather(weights, -1, listed_column), sp_gather(counts, -1, listed_column));
    if (options->return_loss)
        result.selector_loss = selector_loss(options, sp_slice(weights, -1, 1, SP_END), sp_slice(mask, -1, 1, SP_END));
    return result;
}

sp_dsa_result spi_reference_over_lists(const spi_heads *heads, spi_key_lists lists, sp_dsa_options options) {
    spi_selector selector = {options,
                             {heads->batch, heads->queries, heads->keys, false, lists.ranges},
                             .blocks.keys = spi_ceil_div(heads->keys, lists.key_block)};
    selector.options.key_block = lists.key_block;
    return spi_reference_dsa(heads, &selector, lists.index);
}
