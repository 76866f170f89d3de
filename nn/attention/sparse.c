// Attention over listed keys, as one node.
#include "nn/attention/sparse.h"

#include "kernels/sparse.h"
#include "nn/attention/external.h"
#include "nn/attention/reference.h"

enum { INDEX_INPUT = SPI_V + 1, RANGES_INPUT };
enum { SAVED_INDEX = SPI_LSE + 1, SAVED_BY_KERNEL, SAVED_RANGES };

static spk_sparse_problem problem_of(spk_heads heads, double scale, spi_key_lists lists) {
    return (spk_sparse_problem){heads,
                                scale,
                                spi_view_of(lists.index),
                                lists.ordered,
                                .ranges = spi_view_of(lists.ranges),
                                .key_block = lists.key_block};
}

spk_path spi_sparse_path(const spi_heads *heads, const spi_selector *selector) {
    spi_view views[3], index = {.dtype = SP_I32, .device = heads->q->view.device};
    spi_view_set_contiguous(&index, SP_SHAPE(heads->batch, heads->queries, selector->listed));
    // With blocks there are always ranges, and the blocks' own stand in for them here.
    spi_key_lists lists = {NULL, !selector->options.indices, selector->options.key_block, selector->blocks.ranges};
    spk_sparse_problem problem = problem_of(spi_heads_outline(heads, views), heads->scale, lists);
    problem.index = &index;
    const spk_sparse_kernels *kernels = spk_kernels_for(views->device, views->dtype).sparse;
    return kernels ? kernels->path(&problem) : SPI_NO_KERNEL;
}

static void sparse_backward(sp_op *op) {
    sp_tensor *saved[SPI_HEAD_TENSORS], *gradients[SPI_HEAD_TENSORS];
    spk_sparse_problem problem = *(const spk_sparse_problem *)sp_op_attributes(op);
    problem.dlse = spi_lse_gradient(op);
    if (!spi_begin_head_gradients(op, saved, gradients)) return;
    problem.ranges = spi_view_of(sp_op_saved(op, SAVED_RANGES));
    problem.heads = spi_head_views(saved);
    problem.index = spi_view_of(sp_op_saved(op, SAVED_INDEX));
    problem.saved = spi_memory_of(sp_op_saved(op, SAVED_BY_KERNEL));
    const spk_sparse_kernels *kernels = spk_kernels_for(op->device, problem.heads.q->dtype).sparse;
    bool joined = kernels->joins_gradients && kernels->joins_gradients(&problem) &&
                  spi_is_first_features_of(&op->inputs[SPI_V], &op->inputs[SPI_K]);
    spk_heads gradient_views = spi_head_views(gradients);
    if (joined) gradient_views.v = NULL;
    kernels->backward(&problem, &gradient_views);
    for (int i = SPI_Q; i <= (joined ? SPI_K : SPI_V); i++) sp_op_add_grad(op, i, gradients[i]);
}

static void plain_form(const sp_op *op, sp_tensor *const *inputs, sp_tensor **outputs) {
    const spk_sparse_problem *problem = sp_op_attributes(op);
    spi_heads heads;
    if (!spi_check_heads(inputs[SPI_Q], inputs[SPI_K], inputs[SPI_V], problem->scale, &heads)) return;
    spi_key_lists lists = {inputs[INDEX_INPUT], problem->ordered, problem->key_block, inputs[RANGES_INPUT]};
    // The weights, which may be the second output, get no gradient.
    sp_dsa_options options = {.return_lse = op->output_count > 1 && sp_op_upstream(op, 1)};
    sp_dsa_result result = spi_reference_over_lists(&heads, lists, options);
    outputs[0] = result.out;
    if (options.return_lse) outputs[1] = result.lse;
}

// Whether k and v are bf16, and the queries list fewer rows of them than there are, as in a decoding step.
static bool reads_few_bf16_rows(const spi_heads *heads, spi_key_lists lists) {
    const spi_view *k = &heads->k->view, *v = &heads->v->view;
    return k->dtype == SP_BF16 && v->dtype == SP_BF16 && k->stride[3] == 1 && v->stride[3] == 1 &&
           heads->queries * sp_size(lists.index, 2) < heads->keys / lists.key_block;
}

sp_tensor *spi_fused_sparse(const spi_heads *heads, spi_key_lists lists, sp_tensor **lse, sp_tensor **weights) {
    sp_op *op = sp_op_begin("sparse_attention", sparse_backward, SP_TENSORS(heads->q, heads->k, heads->v, lists.index));
    if (!op) return NULL;
    sp_op_add_input(op, lists.ranges);
    spi_note_arguments(heads->scale, (double)lists.key_block);
    sp_dtype dtype = spk_kernel_dtype(op->device, heads->dtype);
    const spk_sparse_kernels *kernels = spk_kernels_for(op->device, dtype).sparse;
    sp_tensor *tensors[SPI_HEAD_TENSORS] = {spi_rows_for_kernel(heads->q, heads->dtype), heads->k, heads->v};
    if (!kernels->widens_keys || !reads_few_bf16_rows(heads, lists)) spi_keys_for_kernel(heads, tensors);
    tensors[SPI_OUT] =
        sp_transpose(sp_empty(SP_SHAPE(heads->batch, heads->queries, heads->heads, heads->value_width), dtype), 1, 2);
    sp_tensor *log_sum_exp = spi_empty_lse(heads, lse);
    sp_tensor *mean_weights = weights ? sp_empty(sp_shape_of(lists.index), spi_sum_dtype(dtype)) : NULL;
    if (sp_error()) return sp_op_end(op, NULL);

    spk_sparse_problem problem = problem_of(spi_head_views(tensors), heads->scale, lists);
    sp_op_set_attributes(op, &problem, sizeof problem);  // the backward function renews its views
    size_t saved_bytes = op->recording ? kernels->saved_bytes(&problem) : 0;
    sp_tensor *saved_by_kernel = NULL;
    bool is_known = saved_bytes
                        ? spi_room_to_save(SPI_FOR_KERNEL, SP_SHAPE((int64_t)saved_bytes), SP_BOOL, &saved_by_kernel)
                        : spi_is_external_backward();
    if (is_known) spi_external_results(&tensors[SPI_OUT], &log_sum_exp);
    if (is_known) weights = NULL;  // they are not written, so a loss that needs them finds them itself
    problem.saved = spi_memory_of(saved_by_kernel);
    problem.lse = spi_memory_of(log_sum_exp);
    if (!sp_error() && !is_known) kernels->forward(&problem, spi_memory_of(mean_weights));
    sp_op_set_plain_form(op, plain_form);
    spi_save_heads(op, tensors, log_sum_exp);
    sp_op_save(op, lists.index);
    sp_op_save(op, saved_by_kernel);
    sp_op_save(op, lists.ranges);
    if (lse) *lse = log_sum_exp;
    if (weights) *weights = mean_weights;
    sp_tensor *out = spi_end_attention(op, sp_cast(tensors[SPI_OUT], heads->dtype), lse, weights);
    if (weights) *weights = sp_detach(*weights);
    return out;
}

sp_tensor *spi_mean_weights(sp_tensor *q, sp_tensor *k, double scale, spi_key_lists lists) {
    sp_tensor *weights = sp_empty(sp_shape_of(lists.index), spi_sum_dtype(sp_dtype_of(q)));
    if (sp_error()) return NULL;
    spk_sparse_problem problem = problem_of((spk_heads){&q->view, &k->view, NULL, NULL}, scale, lists);
    spk_kernels_for(sp_current_device(), q->view.dtype).sparse->forward(&problem, weights->view.memory);
    return weights;
}
