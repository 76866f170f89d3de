#include "nn/attention/sparse.h"

#include <math.h>

#include "kernels/select.h"
#include "kernels/selector_loss.h"
#include "kernels/sparse.h"
#include "nn/attention/reference.h"

// ---- Selection ----

spi_key_lists spi_fused_select(sp_dsa_options options) {
    // Given scores are ranked as they are, even under mixed precision.
    sp_dtype dtype =
        options.scores ? sp_dtype_of(options.scores) : spi_product_dtype(SP_TENSORS(options.sq, options.sk));
    sp_op *op = sp_op_begin("select_keys", NULL,
                            options.scores ? SP_TENSORS(options.scores) : SP_TENSORS(options.sq, options.sk));
    if (!op) return (spi_key_lists){0};
    spi_note_arguments(options.causal);
    sp_tensor *scores = options.scores ? spi_rows_for_kernel(options.scores, dtype) : NULL;
    sp_tensor *sq = scores ? NULL : spi_rows_for_kernel(options.sq, dtype);
    sp_tensor *sk = scores ? NULL : spi_rows_for_kernel(options.sk, dtype);
    sp_tensor *rows = scores ? scores : sq;
    sp_tensor *index = sp_empty(SP_SHAPE(sp_size(rows, 0), sp_size(rows, 1), options.topk), SP_I32);
    if (index) {
        spk_selection selection = {spi_view_of(scores), spi_view_of(sq), spi_view_of(sk), options.causal, &index->view};
        spk_kernels_for(op->device, rows->view.dtype).select->select(&selection);
    }
    return (spi_key_lists){sp_op_end(op, index), true};
}

spi_key_lists spi_all_keys(int64_t batch, int64_t queries, int64_t keys, bool causal) {
    sp_scope scope = sp_scope_open();
    sp_tensor *index = sp_arange(0, keys, 1);
    if (causal) index = sp_where(sp_le(index, spi_last_visible_key(queries, keys)), index, sp_integer(-1));
    index = spi_copy_as(sp_expand(index, SP_SHAPE(batch, queries, keys)), SP_I32);
    return (spi_key_lists){sp_scope_return(scope, index), true};
}

// ---- Attention over listed keys ----

enum { SAVED_INDEX = SPI_HEAD_TENSORS, SAVED_BY_KERNEL };

spk_path spi_sparse_path(const spi_heads *heads, int64_t listed, bool ordered) {
    spi_view views[3], index = {.dtype = SP_I32, .device = heads->q->view.device};
    spi_view_set_contiguous(&index, SP_SHAPE(heads->batch, heads->queries, listed));
    spk_sparse_problem problem = {spi_heads_outline(heads, views), heads->scale, &index, ordered, {NULL, 0}};
    const spk_sparse_kernels *kernels = spk_kernels_for(views->device, views->dtype).sparse;
    return kernels ? kernels->path(&problem) : SPI_NO_KERNEL;
}

static void sparse_backward(sp_op *op) {
    sp_tensor *saved[SPI_HEAD_TENSORS], *gradients[SPI_HEAD_TENSORS];
    if (!spi_begin_head_gradients(op, saved, gradients)) return;
    spk_sparse_problem problem = *(const spk_sparse_problem *)sp_op_attributes(op);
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

sp_tensor *spi_fused_sparse(const spi_heads *heads, spi_key_lists lists, sp_tensor *mean_weights) {
    sp_op *op = sp_op_begin("sparse_attention", sparse_backward, SP_TENSORS(heads->q, heads->k, heads->v, lists.index));
    if (!op) return NULL;
    spi_note_arguments(heads->scale);
    sp_tensor *tensors[SPI_HEAD_TENSORS] = {heads->q, heads->k, heads->v};
    for (int i = SPI_Q; i <= SPI_V; i++) tensors[i] = spi_rows_for_kernel(tensors[i], heads->dtype);
    sp_dtype dtype = sp_dtype_of(tensors[SPI_Q]);
    tensors[SPI_OUT] =
        sp_transpose(sp_empty(SP_SHAPE(heads->batch, heads->queries, heads->heads, heads->value_width), dtype), 1, 2);
    if (sp_error()) return sp_op_end(op, NULL);

    const spk_sparse_kernels *kernels = spk_kernels_for(op->device, dtype).sparse;
    spk_sparse_problem problem = {spi_head_views(tensors), heads->scale, &lists.index->view, lists.ordered, {NULL, 0}};
    size_t saved_bytes = op->recording ? kernels->saved_bytes(&problem) : 0;
    sp_tensor *saved_by_kernel = saved_bytes ? sp_empty(SP_SHAPE((int64_t)saved_bytes), SP_BOOL) : NULL;
    problem.saved = spi_memory_of(saved_by_kernel);
    if (!sp_error()) kernels->forward(&problem, spi_memory_of(mean_weights));
    for (int i = SPI_Q; i <= SPI_OUT; i++) sp_op_save(op, tensors[i]);
    sp_op_save(op, lists.index);
    sp_op_save(op, saved_by_kernel);
    sp_op_set_attributes(op, &problem, sizeof problem);  // the backward function renews its views
    return sp_op_end(op, sp_cast(tensors[SPI_OUT], heads->dtype));
}

// ---- The selector loss ----
// Its kernel finds the gradients while it has the weights at hand, so the node saves those and not the weights.

typedef struct {
    sp_tensor *q, *k, *sq, *sk;  // ready for kernels; q and k only if the weights have to be found
    double scale;
    sp_tensor *losses, *dsq, *dsk;
} loss_parts;

static spk_selector_problem loss_problem(const loss_parts *parts) {
    return (spk_selector_problem){.sq = &parts->sq->view,
                                  .sk = &parts->sk->view,
                                  .scale = 1 / sqrt((double)sp_size(parts->sq, -1)),
                                  .losses = parts->losses->view.memory,
                                  .dsq = spi_memory_of(parts->dsq),
                                  .dsk = spi_memory_of(parts->dsk)};
}

static void add_losses(const loss_parts *parts, spi_key_lists lists, sp_tensor *mean_weights) {
    if (!mean_weights) {
        mean_weights = sp_empty(sp_shape_of(lists.index), sp_dtype_of(parts->losses));
        if (sp_error()) return;
        spk_sparse_problem problem = {
            {&parts->q->view, &parts->k->view, NULL, NULL}, parts->scale, &lists.index->view, lists.ordered, {NULL, 0}};
        spk_kernels_for(sp_current_device(), parts->q->view.dtype).sparse->forward(&problem, mean_weights->view.memory);
    }
    if (sp_error()) return;
    spk_selector_problem problem = loss_problem(parts);
    problem.index = &lists.index->view;
    problem.ordered = lists.ordered;
    problem.target = mean_weights->view.memory;
    spk_kernels_for(sp_current_device(), parts->sq->view.dtype).selector_loss->over_listed_keys(&problem);
}

// Over all keys the lists would be Nq x Nk. Where no kernel does without them, they are made for a few queries at a
// time.
static void add_losses_over_all_keys(const loss_parts *whole, bool causal) {
    if (sp_error()) return;
    const spk_selector_loss_kernels *kernels =
        spk_kernels_for(sp_current_device(), whole->sq->view.dtype).selector_loss;
    spk_selector_problem problem = loss_problem(whole);
    spk_heads heads = {&whole->q->view, &whole->k->view, NULL, NULL};
    if (kernels->over_all_keys && kernels->over_all_keys(&problem, &heads, whole->scale, causal)) return;

    enum { LISTED_AT_ONCE = 1 << 22 };
    int64_t batch = sp_size(whole->sq, 0), queries = sp_size(whole->sq, 1), keys = sp_size(whole->sk, 1);
    int64_t step = spi_max(1, LISTED_AT_ONCE / spi_max(1, batch * keys));
    for (int64_t first = 0; first < queries && !sp_error(); first += step) {
        sp_scope scope = sp_scope_open();
        int64_t end = spi_min(first + step, queries), seen = causal ? keys - (queries - end) : keys;
        loss_parts part = *whole;
        part.q = sp_slice(whole->q, 2, first, end);
        part.sq = sp_slice(whole->sq, 1, first, end);
        part.losses = sp_full(SP_SHAPE(batch, end - first), 0, sp_dtype_of(whole->losses));
        if (whole->dsq) part.dsq = sp_full(sp_shape_of(part.sq), 0, sp_dtype_of(whole->dsq));
        if (seen > 0) add_losses(&part, spi_all_keys(batch, end - first, seen, causal), NULL);
        spi_store(sp_slice(whole->losses, 1, first, end), part.losses, false);
        if (whole->dsq) spi_store(sp_slice(whole->dsq, 1, first, end), part.dsq, false);
        sp_scope_close(scope);
    }
}

// Both gradients are saved end to end, so one pass scales them.
static sp_tensor *part_of(sp_tensor *both, const sp_op *op, int input) {
    int64_t split = spi_checked_numel(sp_op_input_shape(op, 0));
    return sp_reshape(sp_slice(both, 0, input ? split : 0, input ? SP_END : split), sp_op_input_shape(op, input));
}

static void selector_loss_backward(sp_op *op) {
    sp_shape shape = sp_op_input_shape(op, 0);
    sp_tensor *factor = sp_mul_scalar(sp_op_upstream(op, 0), 1 / (double)(shape.size[0] * shape.size[1]));
    sp_tensor *saved = sp_op_saved(op, 0);
    sp_tensor *both = sp_empty(sp_shape_of(saved), spi_promote(op->inputs[0].dtype, op->inputs[1].dtype));
    spi_map(SPK_OP_mul, both, saved, factor);
    for (int i = 0; i < 2; i++) sp_op_add_grad(op, i, part_of(both, op, i));
}

sp_tensor *spi_fused_selector_loss(const spi_heads *heads, sp_dsa_options options, spi_key_lists lists,
                                   sp_tensor *mean_weights) {
    sp_dtype dtype = spi_product_dtype(SP_TENSORS(options.sq, options.sk)), sum_dtype = spi_sum_dtype(heads->dtype);
    if (spi_sum_dtype(dtype) != sum_dtype) dtype = sum_dtype;  // the weights and the factors meet in one kernel
    sp_op *op = sp_op_begin("selector_loss", selector_loss_backward, SP_TENSORS(options.sq, options.sk));
    if (!op) return NULL;
    spi_note_arguments(heads->scale, options.causal);
    // The target comes from these, which get no gradient.
    sp_op_add_input(op, sp_detach(heads->q));
    sp_op_add_input(op, sp_detach(heads->k));
    sp_op_add_input(op, lists.index);
    loss_parts parts = {.sq = spi_rows_for_kernel(options.sq, dtype),
                        .sk = spi_rows_for_kernel(options.sk, dtype),
                        .scale = heads->scale};
    if (!mean_weights) parts.q = spi_rows_for_kernel(heads->q, heads->dtype);
    if (!mean_weights) parts.k = spi_rows_for_kernel(heads->k, heads->dtype);
    parts.losses = sp_empty(SP_SHAPE(heads->batch, heads->queries), sum_dtype);
    if (op->recording) {
        sp_tensor *both = sp_empty(SP_SHAPE(sp_numel(options.sq) + sp_numel(options.sk)), sum_dtype);
        parts.dsq = part_of(both, op, 0), parts.dsk = part_of(both, op, 1);
        spi_store(parts.dsk, sp_number(0), false);
        sp_op_save(op, both);
    }
    if (lists.index) {
        add_losses(&parts, lists, mean_weights);
    } else {
        add_losses_over_all_keys(&parts, options.causal);
    }
    return sp_op_end(op, sp_mean(parts.losses, SP_ALL_AXES));
}
