// Dense attention as one node. It saves each row's log-sum-exp, from which the backward kernel recomputes the weights.
#include "kernels/dense.h"

#include <math.h>

#include "nn/attention/external.h"
#include "nn/attention/reference.h"

enum { MASK_INPUT = SPI_V + 1, RANGES_INPUT, DRAWS_INPUT };
enum { SAVED_MASK = SPI_LSE + 1, SAVED_LOG_SUMS, SAVED_RANGES, SAVED_DRAWS };

// A mask, or its gradient, as [B, H, Nq, Nk].
static const spi_view *expanded(const sp_tensor *mask, const spk_heads *heads, spi_view *view) {
    if (!mask) return NULL;
    *view = mask->view;
    spi_view_expand(view, SP_SHAPE(heads->q->size[0], heads->q->size[1], heads->q->size[2], heads->k->size[2]));
    return view;
}

static sp_dtype kernel_mask_dtype(const sp_tensor *mask, sp_dtype dtype) {
    return mask->view.dtype == SP_BOOL ? SP_BOOL : spi_sum_dtype(dtype);
}

// sp_cast, without writing out the axes along which x was expanded.
static sp_tensor *cast_compactly(sp_tensor *x, sp_dtype dtype) {
    for (int axis = 0; axis < sp_ndim(x); axis++) {
        if (sp_stride(x, axis) == 0) x = sp_slice(x, axis, 0, 1);
    }
    return sp_cast(x, dtype);
}

static void dense_backward(sp_op *op) {
    sp_tensor *saved[SPI_HEAD_TENSORS], *gradients[SPI_HEAD_TENSORS], *mask = sp_op_saved(op, SAVED_MASK);
    sp_tensor *dmask =
        sp_op_wants_grad(op, MASK_INPUT) ? sp_full(sp_op_input_shape(op, MASK_INPUT), 0, mask->view.dtype) : NULL;
    spi_view mask_view, dmask_view;
    spk_dense_problem problem = *(const spk_dense_problem *)sp_op_attributes(op);
    problem.dlse = spi_lse_gradient(op);
    if (!spi_begin_head_gradients(op, saved, gradients)) return;
    problem.ranges = spi_view_of(sp_op_saved(op, SAVED_RANGES));
    problem.heads = spi_head_views(saved);
    problem.mask = expanded(mask, &problem.heads, &mask_view);
    problem.log_sums = spi_memory_of(sp_op_saved(op, SAVED_LOG_SUMS));
    problem.dropout.draws = spi_memory_of(sp_op_saved(op, SAVED_DRAWS));
    spk_heads gradient_views = spi_head_views(gradients);
    spk_kernels_for(op->device, problem.heads.q->dtype)
        .dense->backward(&problem, &gradient_views, expanded(dmask, &problem.heads, &dmask_view));
    for (int i = SPI_Q; i <= SPI_V; i++) sp_op_add_grad(op, i, gradients[i]);
    if (dmask) sp_op_add_grad(op, MASK_INPUT, dmask);
}

static void plain_form(const sp_op *op, sp_tensor *const *inputs, sp_tensor **outputs) {
    const spk_dense_problem *problem = sp_op_attributes(op);
    spi_heads heads;
    if (!spi_check_heads(inputs[SPI_Q], inputs[SPI_K], inputs[SPI_V], problem->scale, &heads)) return;
    spi_visibility seen = {heads.batch, heads.queries, heads.keys, problem->causal, inputs[RANGES_INPUT]};
    spi_weight_dropout dropout = {inputs[DRAWS_INPUT], problem->dropout.threshold, problem->dropout.factor};
    outputs[0] =
        spi_reference_attention(&heads, &seen, inputs[MASK_INPUT], dropout, op->output_count > 1 ? &outputs[1] : NULL);
}

static spk_dense_problem problem_of(const spi_heads *heads, const spi_visibility *seen, int cpu_tile) {
    return (spk_dense_problem){
        .scale = heads->scale, .causal = seen->causal, .cpu_tile = cpu_tile, .ranges = spi_view_of(seen->ranges)};
}

// The draws are an ordinary random tensor: new in a replayed graph, and the same in a recomputed function.
static spi_weight_dropout draw_dropout(const spi_heads *heads, double p) {
    if (p == 0 || spi_heads_are_empty(heads)) return (spi_weight_dropout){0};
    sp_shape shape = SP_SHAPE(heads->batch * heads->heads * heads->queries + heads->keys);
    return (spi_weight_dropout){
        .draws = spi_external ? spi_external_draws(shape) : sp_randint(shape, INT32_MIN / 2, -(INT32_MIN / 2)),
        .threshold = (int32_t)fmin(INT32_MIN + round(p * 0x1p32), INT32_MAX),
        .factor = p < 1 ? 1 / (1 - p) : 1};
}

static sp_tensor *fused_dense(const spi_heads *heads, const spi_visibility *seen, spi_weight_dropout dropout,
                              sp_attention_options options) {
    sp_op *op = sp_op_begin("dense_attention", dense_backward, SP_TENSORS(heads->q, heads->k, heads->v));
    if (!op) return NULL;
    sp_op_add_input(op, options.mask);
    sp_op_add_input(op, seen->ranges);
    sp_op_add_input(op, dropout.draws);
    spi_note_arguments(heads->scale, seen->causal, options.dropout);
    sp_tensor *tensors[SPI_HEAD_TENSORS] = {spi_rows_for_kernel(heads->q, heads->dtype)};
    spi_keys_for_kernel(heads, tensors);
    tensors[SPI_OUT] = spi_empty_heads_like(tensors[SPI_Q], heads->value_width);
    sp_tensor *mask = options.mask ? cast_compactly(options.mask, kernel_mask_dtype(options.mask, heads->dtype)) : NULL;
    sp_tensor *log_sums, *lse = spi_empty_lse(heads, options.lse);
    bool is_known = spi_room_to_save(SPI_FOR_KERNEL, SP_SHAPE(2, heads->batch, heads->heads, heads->queries),
                                     spi_sum_dtype(heads->dtype), &log_sums);
    if (is_known) spi_external_results(&tensors[SPI_OUT], &lse);
    if (sp_error()) return sp_op_end(op, NULL);

    spi_view mask_view;
    spk_dense_problem problem = problem_of(heads, seen, options.cpu_tile);
    problem.dropout = (spk_weight_dropout){spi_memory_of(dropout.draws), dropout.threshold, dropout.factor};
    sp_op_set_attributes(op, &problem, sizeof problem);  // the backward function renews its views
    problem.heads = spi_head_views(tensors);
    problem.mask = expanded(mask, &problem.heads, &mask_view);
    problem.log_sums = spi_memory_of(log_sums);
    problem.lse = spi_memory_of(lse);
    if (!is_known) spk_kernels_for(op->device, problem.heads.q->dtype).dense->forward(&problem);
    spi_save_heads(op, tensors, lse);
    sp_op_set_plain_form(op, plain_form);
    sp_op_save_input(op, MASK_INPUT, mask && op->recording ? sp_expand(mask, sp_shape_of(options.mask)) : NULL);
    sp_op_save(op, log_sums);
    sp_op_save(op, seen->ranges);
    sp_op_save(op, dropout.draws);
    if (options.lse) *options.lse = lse;
    return spi_end_attention(op, sp_cast(tensors[SPI_OUT], heads->dtype), options.lse, NULL);
}

spk_path spi_dense_path(const spi_heads *heads, const spi_visibility *seen, sp_attention_options options) {
    spi_view views[3], mask_view;
    spk_dense_problem problem = problem_of(heads, seen, options.cpu_tile);
    problem.heads = spi_heads_outline(heads, views);
    problem.mask = expanded(options.mask, &problem.heads, &mask_view);
    if (options.mask) mask_view.dtype = kernel_mask_dtype(options.mask, heads->dtype);
    problem.dropout.factor = options.dropout > 0;  // a path is chosen without the draws
    const spk_dense_kernels *kernels = spk_kernels_for(views->device, views->dtype).dense;
    return kernels ? kernels->path(&problem) : SPI_NO_KERNEL;
}

sp_tensor *spi_dense_attention(const spi_heads *heads, const spi_visibility *seen, sp_attention_options options) {
    spi_weight_dropout dropout = draw_dropout(heads, options.dropout);
    if (!spi_heads_are_empty(heads) && spi_runs_fused("dense_attention", spi_dense_path(heads, seen, options))) {
        return fused_dense(heads, seen, dropout, options);
    }
    return spi_reference_attention(heads, seen, options.mask, dropout, options.lse);
}

// ---- The public calls ----

static bool check_call(sp_tensor *q, sp_tensor *k, sp_tensor *v, sp_attention_options *options, spi_heads *heads,
                       spi_visibility *seen) {
    if (!spi_present(v, "v") || !spi_check_heads(q, k, v, options->scale, heads) ||
        !spi_check_count("cpu_tile", options->cpu_tile, 1) || !spi_check_zero_to_one("dropout", options->dropout)) {
        return false;
    }
    *seen = (spi_visibility){heads->batch, heads->queries, heads->keys, options->causal, NULL};
    if (!spi_apply_key_ranges(seen, options->key_start, options->key_end)) return false;
    sp_tensor *mask = options->mask;
    if (!mask || !spi_present(mask, "the mask")) return !mask;
    if (mask->view.dtype != SP_BOOL && !spi_is_float(mask->view.dtype)) {
        return sp_fail("the mask is %s, but must be bool or of a float dtype", sp_dtype_name(mask->view.dtype));
    }
    bool one_head = q->view.ndim == 3;
    sp_shape logits = one_head ? SP_SHAPE(heads->batch, heads->queries, heads->keys)
                               : SP_SHAPE(heads->batch, heads->heads, heads->queries, heads->keys);
    spi_view view = mask->view;
    if (!spi_view_expand(&view, logits)) {
        return sp_fail("a mask of %s does not broadcast to %s", SPI_SHAPE_TEXT(mask), spi_shape_text(logits).text);
    }
    if (one_head && mask->view.ndim == 3) options->mask = sp_unsqueeze(mask, 1);
    return !sp_error();
}

sp_attention_options sp_attention_options_defaults(void) {
    return (sp_attention_options){.scale = NAN, .cpu_tile = 256};
}

sp_tensor *sp_attention(sp_tensor *q, sp_tensor *k, sp_tensor *v) {
    return sp_attention_with(q, k, v, sp_attention_options_defaults());
}

sp_tensor *sp_attention_with(sp_tensor *q, sp_tensor *k, sp_tensor *v, sp_attention_options options) {
    sp_scope scope = sp_scope_open_named("attention");
    spi_heads heads;
    spi_visibility seen;
    sp_tensor *out = NULL, *lse = NULL, **callers_lse = options.lse;
    if (callers_lse) options.lse = &lse;
    if (check_call(q, k, v, &options, &heads, &seen)) out = spi_dense_attention(&heads, &seen, options);
    if (out && q->view.ndim == 3) {
        out = sp_squeeze(out, 1);
        if (lse) lse = sp_squeeze(lse, 1);
    }
    if (!sp_error()) sp_keep(lse);
    out = sp_scope_return(scope, out);
    if (callers_lse) *callers_lse = out ? lse : NULL;
    return out;
}

sp_executor_choice sp_attention_executor(sp_tensor *q, sp_tensor *k, sp_tensor *v, sp_attention_options options) {
    sp_scope scope = sp_scope_open_named("attention");
    spi_heads heads;
    sp_executor_choice choice = {SP_REFERENCE, NULL};
    spi_visibility seen;
    if (check_call(q, k, v, &options, &heads, &seen)) {
        choice = spi_heads_are_empty(&heads) ? SPI_EMPTY_PROBLEM
                                             : spi_choose_executor(spi_dense_path(&heads, &seen, options));
    }
    sp_scope_close(scope);
    return choice;
}
