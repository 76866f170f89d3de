// The public calls of sparse attention: they choose the nodes that do the work.
#include <math.h>

#include "nn/attention/reference.h"
#include "nn/attention/sparse.h"

// Up to this many keys, listing them all is cheap, and the sparse kernel then gives the selector loss its weights for
// free, where the dense kernel would leave them to be computed again.
enum { SHORT_CONTEXT = 128 };

static bool check_call(sp_tensor *q, sp_tensor *k, sp_tensor *v, sp_dsa_options options, spi_heads *heads,
                       spi_selector *selector) {
    return spi_check_heads(q, k, v, options.scale, heads) &&
           spi_check_selector(options, heads->batch, heads->queries, heads->keys, selector);
}

// ---- The executors ----

// Weights are returned by list, and blocks' scores would make a mask much larger than they are.
static bool goes_dense(const spi_selector *selector) {
    const sp_dsa_options *options = &selector->options;
    return selector->covers && !(options->return_loss && selector->keys.keys <= SHORT_CONTEXT) &&
           !options->return_weights && !(options->scores && options->key_block > 1);
}

static sp_attention_options dense_options(const spi_selector *selector) {
    sp_attention_options options = sp_attention_options_defaults();
    sp_tensor *scores = selector->options.scores;
    if (scores) options.mask = sp_unsqueeze(sp_ne(scores, sp_number(-INFINITY)), 1);
    return options;
}

static bool is_empty(const spi_heads *heads, const spi_selector *selector) {
    return spi_heads_are_empty(heads) || !selector->listed;
}

static spk_path path_of(const spi_heads *heads, const spi_selector *selector) {
    bool wants_loss = selector->options.return_loss;
    if (wants_loss && !spk_kernels_for(sp_current_device(), heads->dtype).selector_loss) return SPI_NO_KERNEL;
    spk_path sparse = spi_sparse_path(heads, selector);
    if (!goes_dense(selector) || !heads->v || (wants_loss && !sparse.accepts)) return sparse;
    return spi_dense_path(heads, &selector->keys, dense_options(selector));
}

static sp_dsa_result run_fused(const spi_heads *heads, const spi_selector *selector) {
    const sp_dsa_options *options = &selector->options;
    sp_dsa_result result = {0};
    spi_key_lists lists = {0};
    sp_tensor **lse = options->return_lse ? &result.lse : NULL;
    if (goes_dense(selector)) {
        sp_attention_options dense = dense_options(selector);
        dense.lse = lse;
        if (heads->v) result.out = spi_dense_attention(heads, &selector->keys, dense);
        if (options->return_indices) result.indices = spi_select_keys(selector, true).index;
    } else {
        lists = spi_select_keys(selector, true);
        result.indices = lists.index;
        sp_tensor **weights = options->return_loss || options->return_weights ? &result.weights : NULL;
        if (heads->v) result.out = spi_fused_sparse(heads, lists, lse, weights);
    }
    if (options->return_loss) result.selector_loss = spi_fused_selector_loss(heads, selector, lists, result.weights);
    return result;
}

// Turns the loss's mean over all queries into one over those with a key range, to whom causal does not matter.
static sp_tensor *without_padding(sp_tensor *loss, const spi_selector *selector) {
    spi_visibility seen = {selector->keys.batch, selector->keys.queries, selector->keys.keys, false, NULL};
    if (!spi_apply_key_ranges(&seen, selector->options.key_start, selector->options.key_end)) return NULL;
    sp_tensor *count = sp_sum(sp_lt(spi_range_start(&seen), spi_range_end(&seen)), SP_ALL_AXES);
    count = sp_cast(sp_maximum(count, sp_integer(1)), sp_dtype_of(loss));
    return sp_mul(loss, sp_div(sp_number((double)(seen.batch * seen.queries)), count));
}

// Without v there is only the loss.
static sp_dsa_result attend(sp_tensor *q, sp_tensor *k, sp_tensor *v, sp_dsa_options options) {
    spi_heads heads;
    spi_selector selector;
    if (!check_call(q, k, v, options, &heads, &selector)) return (sp_dsa_result){0};
    bool fused = !is_empty(&heads, &selector) && spi_runs_fused("sparse_attention", path_of(&heads, &selector));
    sp_dsa_result result = fused ? run_fused(&heads, &selector)
                                 : spi_reference_dsa(&heads, &selector, spi_select_keys(&selector, false).index);
    if (v) result.out = sp_merge_heads(result.out);
    if (options.return_loss && selector.keys.ranges)
        result.selector_loss = without_padding(result.selector_loss, &selector);
    if (options.return_lse && q->view.ndim == 3) result.lse = sp_squeeze(result.lse, 1);
    if (!options.return_indices) result.indices = NULL;
    if (!options.return_weights) result.weights = NULL;
    return result;
}

// ---- The public calls ----

// sp_scope_return for all of a result.
static sp_dsa_result return_result(sp_scope scope, sp_dsa_result result) {
    sp_keep(result.selector_loss);
    sp_keep(result.indices);
    sp_keep(result.lse);
    sp_keep(result.weights);
    return sp_scope_return(scope, result.out) ? result : (sp_dsa_result){0};
}

sp_dsa_options sp_dsa_options_defaults(int64_t topk) {
    return (sp_dsa_options){.topk = topk, .scale = NAN, .key_block = 1, .keys = -1};
}

sp_dsa_result sp_dsa_attention_with(sp_tensor *q, sp_tensor *k, sp_tensor *v, sp_dsa_options options) {
    sp_scope scope = sp_scope_open_named("dsa_attention");
    spi_present(v, "v");
    return return_result(scope, attend(q, k, v, options));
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
    options.return_indices = options.return_lse = options.return_weights = false;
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
    int64_t keys = options.scores ? sp_size(options.scores, -1) : sp_size(options.sk, 1);
    if (options.key_block > 1) keys = options.keys;
    if (keys < 0) sp_fail("with a key_block, `keys` must give the number of keys");
    if (keys > INT32_MAX) sp_fail("there are more than 2^31 - 1 keys");
    spi_selector selector;
    if (sp_error() || !spi_check_selector(options, sp_size(rows, 0), sp_size(rows, 1), keys, &selector))
        return sp_scope_return(scope, NULL);
    return sp_scope_return(scope, spi_select_keys(&selector, spi_current_settings()->executor != SP_REFERENCE).index);
}

sp_executor_choice sp_dsa_executor(sp_tensor *q, sp_tensor *k, sp_tensor *v, sp_dsa_options options) {
    sp_scope scope = sp_scope_open_named("dsa_attention");
    spi_heads heads;
    spi_selector selector;
    sp_executor_choice choice = {SP_REFERENCE, NULL};
    if (spi_present(v, "v") && check_call(q, k, v, options, &heads, &selector)) {
        choice = is_empty(&heads, &selector) ? SPI_EMPTY_PROBLEM : spi_choose_executor(path_of(&heads, &selector));
    }
    sp_scope_close(scope);
    return choice;
}
