// The public calls of sparse attention: they check the selector, and choose the nodes that do the work.
#include <math.h>

#include "nn/attention/reference.h"
#include "nn/attention/sparse.h"
#include "nn/module.h"

// Up to this many keys, listing them all is cheap, and the sparse kernel then gives the selector loss its weights for
// free, where the dense kernel would leave them to be computed again.
enum { SHORT_CONTEXT = 128 };

// A checked call.
typedef struct {
    sp_dsa_options options;
    int64_t batch, queries, keys;
    int64_t listed;  // keys for each query
    bool covers;     // topk covers all keys, so the selector is not read
} call;

// ---- Checks ----

// A size of -1 in `wanted` stands for any.
static bool check_part(const sp_tensor *x, const char *name, const char *axes, sp_shape wanted) {
    if (!x || sp_error()) return !sp_error();
    if (!spi_present(x, name)) return false;
    if (x->view.device != sp_current_device())
        return sp_fail("%s is on %s, and the rest on %s", name, sp_device_name(x->view.device),
                       sp_device_name(sp_current_device()));
    if (wanted.size[2] < 0 && x->view.ndim == 3) wanted.size[2] = x->view.size[2];
    if (spi_same_shape(sp_shape_of(x), wanted)) return true;
    return sp_fail("%s is %s, but must be %s = %s", name, SPI_SHAPE_TEXT(x), axes, spi_shape_text(wanted).text);
}

static bool check_selector(call *call) {
    const sp_dsa_options *options = &call->options;
    bool has_factors = options->sq || options->sk;
    if (!options->indices && !spi_check_count("topk", options->topk, 1)) return false;
    call->covers = !options->indices && options->topk >= call->keys;
    if (options->scores && (has_factors || options->indices))
        return sp_fail("scores were given beside factors or indices");
    if (options->return_loss && !has_factors) return sp_fail("the selector loss needs the factors sq and sk");
    if (!call->covers && !options->scores && !has_factors && !options->indices) {
        return sp_fail("topk is below the number of keys, but there are no scores, factors or indices");
    }
    if (options->scores && !spi_check_float(options->scores, "scores")) return false;
    if (has_factors && !(spi_check_float(options->sq, "sq") && spi_check_float(options->sk, "sk"))) return false;

    check_part(options->scores, "scores", "[B, Nq, Nk]", SP_SHAPE(call->batch, call->queries, call->keys));
    check_part(options->indices, "indices", "[B, Nq, K]", SP_SHAPE(call->batch, call->queries, -1));
    if (has_factors && check_part(options->sq, "sq", "[B, Nq, S]", SP_SHAPE(call->batch, call->queries, -1))) {
        spi_check_count("the width of sq", sp_size(options->sq, 2), 1);
        check_part(options->sk, "sk", "[B, Nk, S]", SP_SHAPE(call->batch, call->keys, sp_size(options->sq, 2)));
    }
    call->listed = options->indices ? sp_size(options->indices, -1) : spi_min(options->topk, call->keys);
    return !sp_error();
}

static bool check_call(sp_tensor *q, sp_tensor *k, sp_tensor *v, sp_dsa_options options, spi_heads *heads,
                       call *checked) {
    if (!spi_check_heads(q, k, v, options.scale, heads)) return false;
    *checked = (call){.options = options, .batch = heads->batch, .queries = heads->queries, .keys = heads->keys};
    return check_selector(checked);
}

// ---- The keys ----

// Kernels trust their lists, so the user's go through a lookup, which reports a key that is out of range.
static spi_key_lists given_keys(const call *call) {
    sp_tensor *index = spi_as_index(call->options.indices), *pad = sp_integer(-1), *is_pad = sp_eq(index, pad);
    index = sp_index_select(sp_arange(0, spi_max(call->keys, 1), 1), 0, sp_where(is_pad, sp_integer(0), index));
    if (call->options.causal)
        is_pad = sp_logical_or(is_pad, sp_gt(index, spi_last_visible_key(call->queries, call->keys)));
    return (spi_key_lists){sp_cast(sp_where(is_pad, pad, index), SP_I32), false};
}

static spi_key_lists keys_of(const call *call, bool fused) {
    const sp_dsa_options *options = &call->options;
    if (options->indices) return given_keys(call);
    if (call->covers) return spi_all_keys(call->batch, call->queries, call->keys, options->causal);
    if (fused && !spk_kernels_for(sp_current_device(), SP_F32).select) {
        fused = spi_runs_fused("select_keys", SPI_NO_KERNEL);
    }
    if (fused && call->batch && call->queries) return spi_fused_select(*options);
    sp_tensor *scores = options->scores ? options->scores : spi_reference_scores(options->sq, options->sk);
    return (spi_key_lists){spi_reference_select(scores, options->topk, options->causal), true};
}

// ---- The executors ----

static bool goes_dense(const call *call) {
    return call->covers && !(call->options.return_loss && call->keys <= SHORT_CONTEXT);
}

static sp_attention_options dense_options(const call *call) {
    sp_attention_options options = sp_attention_options_defaults();
    options.causal = call->options.causal;
    return options;
}

static bool is_empty(const spi_heads *heads, const call *call) { return spi_heads_are_empty(heads) || !call->listed; }

static spk_path path_of(const spi_heads *heads, const call *call) {
    if (call->options.return_loss && !spk_kernels_for(sp_current_device(), heads->dtype).selector_loss)
        return SPI_NO_KERNEL;
    spk_path sparse = spi_sparse_path(heads, call->listed, !call->options.indices);
    if (!goes_dense(call) || !heads->v || (call->options.return_loss && !sparse.accepts)) return sparse;
    return spi_dense_path(heads, dense_options(call));
}

static sp_dsa_result run_reference(const spi_heads *heads, const call *call) {
    sp_dsa_result result = {.indices = keys_of(call, false).index};
    sp_tensor *mask = spi_reference_mask(result.indices, call->keys, heads->dtype);
    if (heads->v) result.out = spi_reference_attention(heads, mask, false);
    if (call->options.return_loss)
        result.selector_loss = spi_reference_selector_loss(heads, call->options.sq, call->options.sk, mask);
    return result;
}

static sp_dsa_result run_fused(const spi_heads *heads, const call *call) {
    sp_dsa_result result = {0};
    spi_key_lists lists = {0};
    sp_tensor *mean_weights = NULL;
    if (goes_dense(call)) {
        if (heads->v) result.out = spi_dense_attention(heads, dense_options(call));
        if (call->options.return_indices) result.indices = keys_of(call, true).index;
    } else {
        lists = keys_of(call, true);
        result.indices = lists.index;
        if (heads->v && call->options.return_loss)
            mean_weights = sp_empty(sp_shape_of(lists.index), spi_sum_dtype(heads->dtype));
        if (heads->v) result.out = spi_fused_sparse(heads, lists, mean_weights);
    }
    if (call->options.return_loss)
        result.selector_loss = spi_fused_selector_loss(heads, call->options, lists, mean_weights);
    return result;
}

// Without v there is only the loss.
static sp_dsa_result attend(sp_tensor *q, sp_tensor *k, sp_tensor *v, sp_dsa_options options) {
    spi_heads heads;
    call call;
    if (!check_call(q, k, v, options, &heads, &call)) return (sp_dsa_result){0};
    bool fused = !is_empty(&heads, &call) && spi_runs_fused("sparse_attention", path_of(&heads, &call));
    sp_dsa_result result = fused ? run_fused(&heads, &call) : run_reference(&heads, &call);
    if (v) result.out = sp_merge_heads(result.out);
    if (!options.return_indices) result.indices = NULL;
    return result;
}

// ---- The public calls ----

sp_dsa_result spi_return_dsa_result(sp_scope scope, sp_dsa_result result) {
    sp_keep(result.selector_loss);
    sp_keep(result.indices);
    return sp_scope_return(scope, result.out) ? result : (sp_dsa_result){0};
}

sp_dsa_options sp_dsa_options_defaults(int64_t topk) { return (sp_dsa_options){.topk = topk, .scale = NAN}; }

sp_dsa_result sp_dsa_attention_with(sp_tensor *q, sp_tensor *k, sp_tensor *v, sp_dsa_options options) {
    sp_scope scope = sp_scope_open_named("dsa_attention");
    spi_present(v, "v");
    return spi_return_dsa_result(scope, attend(q, k, v, options));
}

sp_tensor *sp_dsa_attention(sp_tensor *q, sp_tensor *k, sp_tensor *v, sp_tensor *sq, sp_tensor *sk, int64_t topk) {
    sp_dsa_options options = sp_dsa_options_defaults(topk);
    options.sq = sq;
    options.sk = sk;
    return sp_dsa_attention_with(q, k, v, options).out;
}

sp_tensor *sp_indexed_attention(sp_tensor *q, sp_tensor *k, sp_tensor *v, sp_tensor *indices) {
    sp_dsa_options options = sp_dsa_options_defaults(0);
    options.indices = indices;
    return spi_present(indices, "indexed_attention: the tensor of indices")
               ? sp_dsa_attention_with(q, k, v, options).out
               : NULL;
}

sp_tensor *sp_dsa_selector_loss(sp_tensor *q, sp_tensor *k, sp_dsa_options options) {
    sp_scope scope = sp_scope_open_named("selector_loss");
    options.return_loss = true;
    options.return_indices = false;
    return sp_scope_return(scope, attend(q, k, NULL, options).selector_loss);
}

sp_tensor *sp_dsa_select(sp_dsa_options options) {
    sp_scope scope = sp_scope_open_named("dsa_select");
    const sp_tensor *rows = options.scores ? options.scores : options.sq;
    if (options.indices || !rows || (!options.scores && !options.sk)) {
        return sp_scope_return(scope, sp_fail("wanted either scores, or the factors sq and sk"));
    }
    sp_use_device(sp_device_of(rows));
    options.return_loss = false;
    call call = {.options = options, .batch = sp_size(rows, 0), .queries = sp_size(rows, 1)};
    call.keys = options.scores ? sp_size(options.scores, -1) : sp_size(options.sk, 1);
    if (call.keys > INT32_MAX) sp_fail("there are more than 2^31 - 1 keys");
    bool fused = spi_current_settings()->executor != SP_REFERENCE;
    return sp_scope_return(scope, check_selector(&call) ? keys_of(&call, fused).index : NULL);
}

sp_executor_choice sp_dsa_executor(sp_tensor *q, sp_tensor *k, sp_tensor *v, sp_dsa_options options) {
    sp_scope scope = sp_scope_open_named("dsa_attention");
    spi_heads heads;
    call call;
    sp_executor_choice choice = {SP_REFERENCE, NULL};
    if (spi_present(v, "v") && check_call(q, k, v, options, &heads, &call)) {
        choice = is_empty(&heads, &call) ? SPI_EMPTY_PROBLEM : spi_choose_executor(path_of(&heads, &call));
    }
    sp_scope_close(scope);
    return choice;
}
