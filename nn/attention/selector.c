#include "nn/attention/selector.h"

#include <math.h>

#include "kernels/select.h"
#include "nn/attention/external.h"
#include "nn/attention/reference.h"

// ---- Checks ----

// A size of -1 in `wanted` stands for any.
static bool check_part(const sp_tensor *x, const char *name, const char *axes, sp_shape wanted) {
    if (!x || sp_error()) return !sp_error();
    if (!spi_present(x, name)) return false;
    if (x->view.device != sp_current_device())
        return sp_fail("%s is on %s, and the rest on %s", name, sp_device_name(x->view.device),
                       sp_device_name(sp_current_device()));
    int last = wanted.ndim - 1;
    if (wanted.size[last] < 0 && x->view.ndim == wanted.ndim) wanted.size[last] = x->view.size[last];
    if (spi_same_shape(sp_shape_of(x), wanted)) return true;
    return sp_fail("%s is %s, but must be %s = %s", name, SPI_SHAPE_TEXT(x), axes, spi_shape_text(wanted).text);
}

static bool check_factors(const sp_dsa_options *options, const spi_visibility *blocks) {
    sp_tensor *sq = options->sq, *sk = options->sk, *sw = options->sw;
    if (!spi_check_float(sq, "sq") || !spi_check_float(sk, "sk")) return false;
    if (!sw) {
        check_part(sq, "sq", "[B, Nq, S]", SP_SHAPE(blocks->batch, blocks->queries, -1));
    } else if (spi_check_float(sw, "sw") &&
               check_part(sw, "sw", "[B, Nq, J]", SP_SHAPE(blocks->batch, blocks->queries, -1)) &&
               spi_check_count("the number of selector heads", sp_size(sw, 2), 1)) {
        check_part(sq, "sq", "[B, Nq, J, S]", SP_SHAPE(blocks->batch, blocks->queries, sp_size(sw, 2), -1));
    }
    return !sp_error() && spi_check_count("the width of sq", sp_size(sq, -1), 1) &&
           check_part(sk, "sk", options->key_block > 1 ? "[B, blocks, S]" : "[B, Nk, S]",
                      SP_SHAPE(blocks->batch, blocks->keys, sp_size(sq, -1)));
}

static bool check_counts(sp_dsa_options *options, int64_t keys) {
    if (!spi_check_count("key_block", options->key_block, 1) || !spi_check_count("recent", options->recent, 0) ||
        !spi_check_count("sinks", options->sinks, 0)) {
        return false;
    }
    if (options->keys >= 0 && options->keys != keys)
        return sp_fail("keys is %" PRId64 ", but there are %" PRId64, options->keys, keys);
    if (options->indices)
        return !(options->recent || options->sinks) || sp_fail("recent or sinks were given beside indices");
    if (options->causal && options->key_block > 1) options->recent = spi_max(options->recent, 1);
    if (!spi_check_count("topk", options->topk, 1)) return false;
    return options->recent <= options->topk - options->sinks ||
           sp_fail("recent is %" PRId64 " and sinks %" PRId64 ", together more than topk, %" PRId64, options->recent,
                   options->sinks, options->topk);
}

bool spi_check_selector(sp_dsa_options options, int64_t batch, int64_t queries, int64_t keys, spi_selector *selector) {
    spi_visibility seen = {batch, queries, keys, options.causal, NULL};
    if (!check_counts(&options, keys) || !spi_apply_key_ranges(&seen, options.key_start, options.key_end)) return false;
    options.key_block = spi_min(options.key_block, spi_max(keys, 1));
    spi_visibility blocks = spi_visible_blocks(&seen, options.key_block);
    bool has_factors = options.sq || options.sk || options.sw, covers = !options.indices && options.topk >= blocks.keys;
    if (options.scores && (has_factors || options.indices))
        return sp_fail("scores were given beside factors or indices");
    if (options.return_loss && !has_factors) return sp_fail("the selector loss needs the factors sq and sk");
    if (!covers && !options.scores && !has_factors && !options.indices)
        return sp_fail("topk is below the number of keys, but there are no scores, factors or indices");
    if (options.scores && !spi_check_float(options.scores, "scores")) return false;

    check_part(options.scores, "scores", options.key_block > 1 ? "[B, Nq, blocks]" : "[B, Nq, Nk]",
               SP_SHAPE(batch, queries, blocks.keys));
    if (!check_part(options.indices, "indices", "[B, Nq, K]", SP_SHAPE(batch, queries, -1))) return false;
    if (has_factors && !check_factors(&options, &blocks)) return false;
    int64_t listed = options.indices ? sp_size(options.indices, -1) : spi_min(options.topk, blocks.keys);
    if (listed > INT32_MAX / options.key_block) return sp_fail("a query lists more than 2^31 - 1 keys");
    *selector = (spi_selector){options, seen, blocks, listed, covers};
    return true;
}

// ---- The keys ----

// Given scores are ranked as they are, even under mixed precision.
static sp_dtype ranking_dtype(const sp_dsa_options *options) {
    return options->scores ? sp_dtype_of(options->scores) : spi_product_dtype(SP_TENSORS(options->sq, options->sk));
}

static sp_tensor *fused_select(const spi_selector *selector) {
    sp_dsa_options options = selector->options;
    sp_dtype dtype = ranking_dtype(&options);
    sp_op *op = sp_op_begin("select_keys", NULL,
                            options.scores ? SP_TENSORS(options.scores) : SP_TENSORS(options.sq, options.sk));
    if (!op) return NULL;
    sp_op_add_input(op, options.sw);
    sp_op_add_input(op, selector->blocks.ranges);
    spi_note_arguments(options.causal, (double)options.recent, (double)options.sinks);
    sp_tensor *scores = options.scores ? spi_rows_for_kernel(options.scores, dtype) : NULL;
    sp_tensor *sq = scores ? NULL : spi_rows_for_kernel(options.sq, dtype);
    sp_tensor *sk = scores ? NULL : spi_rows_for_kernel(options.sk, dtype);
    sp_tensor *sw = options.sw ? spi_rows_for_kernel(options.sw, spi_sum_dtype(dtype)) : NULL;
    const spi_visibility *blocks = &selector->blocks;
    sp_tensor *ranges = options.recent || options.sinks ? spi_ranges_of(blocks) : blocks->ranges;
    sp_tensor *index;
    if (!spi_room_to_save(SPI_FOR_SELECTION, SP_SHAPE(blocks->batch, blocks->queries, options.topk), SP_I32, &index) &&
        index) {
        spk_selection selection = {spi_view_of(scores), spi_view_of(sq), spi_view_of(sk),
                                   blocks->causal,      &index->view,    spi_view_of(sw),
                                   spi_view_of(ranges), options.recent,  options.sinks};
        spk_kernels_for(op->device, (scores ? scores : sq)->view.dtype).select->select(&selection);
    }
    return sp_op_end(op, index);
}

// Kernels trust their lists, so the user's go through a kernel or a lookup that reports a key that is out of range.
static sp_tensor *checked_keys(sp_tensor *indices, int64_t keys) {
    const spk_select_kernels *kernels = spk_kernels_for(sp_current_device(), SP_F32).select;
    sp_dtype dtype = sp_dtype_of(indices);
    if (!kernels || !kernels->check_keys || (dtype != SP_I32 && dtype != SP_I64)) {
        sp_tensor *index = spi_as_index(indices), *pad = sp_integer(-1), *is_pad = sp_eq(index, pad);
        index = sp_index_select(sp_arange(0, keys, 1), 0, sp_where(is_pad, sp_integer(0), index));
        return sp_where(is_pad, pad, index);
    }
    sp_op *op = sp_op_begin("check_keys", NULL, SP_TENSORS(indices));
    if (!op) return NULL;
    sp_tensor *given = spi_contiguous_as(indices, dtype), *index = sp_empty(sp_shape_of(indices), SP_I32);
    spi_memory state = spi_state_on(op->device);
    if (!sp_error()) kernels->check_keys(&given->view, keys, &index->view, state);
    spi_after_checking_kernel(op->device);
    return sp_op_end(op, index);
}

static sp_tensor *given_keys(sp_tensor *indices, const spi_visibility *seen) {
    sp_tensor *index = checked_keys(indices, spi_max(seen->keys, 1));
    if (spi_external && spi_external->waits) spi_download(sp_current_device(), NULL, spi_memory_of(index), 0);
    if (seen->causal || seen->ranges) index = sp_where(spi_sees(seen, index), index, sp_integer(-1));
    return sp_contiguous(sp_cast(index, SP_I32));
}

static sp_tensor *selected_keys(const spi_selector *selector, bool fused) {
    const sp_dsa_options *options = &selector->options;
    const spi_visibility *blocks = &selector->blocks;
    if (options->indices) return given_keys(options->indices, blocks);
    if (selector->covers && !options->scores) return spi_visible_keys(blocks);
    if (selector->covers) {  // where only -inf counts
        sp_tensor *hidden = sp_number(-INFINITY), *scores = sp_detach(options->scores);
        return spi_reference_select(selector, sp_where(sp_eq(scores, hidden), scores, sp_number(0)));
    }
    if (fused && !spk_kernels_for(sp_current_device(), ranking_dtype(options)).select)
        fused = spi_runs_fused("select_keys", SPI_NO_KERNEL);
    if (fused && blocks->batch && blocks->queries) return fused_select(selector);
    return spi_reference_select(selector, options->scores ? options->scores : spi_reference_scores(options));
}

static spi_key_lists lists_of(sp_tensor *index, bool ordered, const spi_visibility *keys, int64_t key_block) {
    return (spi_key_lists){index, ordered, key_block, key_block > 1 ? spi_ranges_of(keys) : keys->ranges};
}

spi_key_lists spi_select_keys(const spi_selector *selector, bool fused) {
    sp_scope scope = sp_scope_open();
    sp_tensor *index = sp_scope_return(scope, selected_keys(selector, fused));
    return lists_of(index, !selector->options.indices, &selector->keys, selector->options.key_block);
}

spi_key_lists spi_all_keys(const spi_visibility *keys, int64_t key_block) {
    spi_visibility blocks = spi_visible_blocks(keys, key_block);
    return lists_of(spi_visible_keys(&blocks), true, keys, key_block);
}
