// Gathering and scattering, each of which is the other's gradient.
#include "kernels/index.h"
#include "autograd/ops/operands.h"

typedef enum { GATHER, SCATTER, SCATTER_ADD } indexing_kind;

// `table` is contiguous. `index` has its axes, or has one axis and picks whole slices.
static void launch_indexing(indexing_kind kind, sp_tensor *table, int axis, sp_tensor *index, sp_tensor *picked) {
    if (sp_error()) return;
    spi_note_arguments(axis);
    spi_view table_view = spi_around_axis(table, axis), picked_view = picked->view;
    int64_t outer = table_view.size[0], inner = table_view.size[2];
    bool whole_slices = index->view.ndim == 1;
    sp_shape shape = SP_SHAPE(outer, index->view.size[whole_slices ? 0 : axis], inner);
    index = whole_slices ? sp_expand(sp_unsqueeze(index, 1), shape) : sp_reshape(index, shape);
    spi_view_set_contiguous(&picked_view, shape);
    spk_indexing indexing = {&table_view, spi_view_of(index), &picked_view, spi_state_on(table_view.device)};
    if (sp_error()) return;
    const spk_index_kernels *kernels = spk_kernels_for(table_view.device, table_view.dtype).index;
    (kind == GATHER ? kernels->gather : kind == SCATTER ? kernels->scatter : kernels->scatter_add)(&indexing);
    spi_after_checking_kernel(table_view.device);
}

// The part of x that a full index addresses: it may be shorter than x along the other axes.
static sp_tensor *addressed_part(sp_tensor *x, int axis, const sp_tensor *index) {
    for (int other = 0; index && index->view.ndim > 1 && other < index->view.ndim; other++) {
        if (other != axis && index->view.size[other] != sp_size(x, other))
            x = sp_slice(x, other, 0, index->view.size[other]);
    }
    return x;
}

static sp_tensor *gathered(sp_tensor *x, int axis, sp_tensor *index, sp_shape shape) {
    sp_tensor *picked = sp_empty(shape, sp_dtype_of(x));
    launch_indexing(GATHER, sp_contiguous(addressed_part(x, axis, index)), axis, index, picked);
    return picked;
}

// Adds in place, by way of a copy where the kernel cannot take the table as it is.
static void scatter_into(sp_tensor *table, int axis, sp_tensor *index, sp_tensor *source) {
    sp_dtype dtype = spi_is_float(sp_dtype_of(table)) ? spi_sum_dtype(sp_dtype_of(table)) : SP_I64;
    sp_tensor *part = addressed_part(table, axis, index), *sums = spi_contiguous_as(part, dtype);
    launch_indexing(SCATTER_ADD, sums, axis, index, spi_contiguous_as(source, dtype));
    if (sums != part) spi_store(part, sums, false);
}

bool spi_index_copy_into(sp_tensor *table, int axis, sp_tensor *index, sp_tensor *source) {
    sp_op *op = sp_op_begin("index_copy_into", NULL, SP_TENSORS(table, index, source));
    if (!op) return false;
    source = spi_contiguous_as(source, table->view.dtype);
    if (spi_memory_to_write(table).buffer) launch_indexing(SCATTER, table, axis, index, source);
    return spi_op_close(op);
}

static void gather_backward(sp_op *op) {
    bool accumulate = false;
    sp_tensor *grad = sp_op_grad_buffer(op, 0, &accumulate);
    if (!accumulate) spi_store(grad, sp_number(0), false);
    scatter_into(grad, *(const int *)sp_op_attributes(op), sp_op_saved(op, 0), sp_op_upstream(op, 0));
}

static sp_tensor *end_gather(sp_op *op, sp_tensor *x, int axis, sp_tensor *index, sp_shape shape);

static void ungather_backward(sp_op *op) {
    sp_tensor *g = sp_op_upstream(op, 0), *index = sp_op_saved(op, 0);
    sp_op *gather = sp_op_begin("gather", gather_backward, SP_TENSORS(g, index));
    if (gather) g = end_gather(gather, g, *(const int *)sp_op_attributes(op), index, sp_op_input_shape(op, 0));
    sp_op_add_grad(op, 0, g);
}

// gather_backward as one more op, whose own gradient is the gather.
static void differentiable_gather_backward(sp_op *op) {
    sp_tensor *g = sp_op_upstream(op, 0), *index = sp_op_saved(op, 0);
    const int *axis = sp_op_attributes(op);
    sp_op *ungather = spi_differentiable_op_begin("gather_backward", ungather_backward, SP_TENSORS(g, index));
    if (!ungather) return;
    sp_tensor *grad = sp_full(sp_op_input_shape(op, 0), 0, g->view.dtype);
    scatter_into(grad, *axis, index, g);
    sp_op_save(ungather, index);
    sp_op_set_attributes(ungather, axis, sizeof *axis);
    sp_op_add_grad(op, 0, sp_op_end(ungather, grad));
}

static sp_tensor *end_gather(sp_op *op, sp_tensor *x, int axis, sp_tensor *index, sp_shape shape) {
    sp_op_set_differentiable_backward(op, differentiable_gather_backward);
    sp_op_save(op, index);
    sp_op_set_attributes(op, &axis, sizeof axis);
    return sp_op_end(op, sp_error() ? NULL : gathered(x, axis, index, shape));
}

// Returns the axis, made positive.
static int check_full_index(const sp_tensor *x, int axis, const sp_tensor *index) {
    axis = spi_axis(axis, x->view.ndim);
    bool fits = index->view.ndim == x->view.ndim;
    for (int i = 0; i < x->view.ndim && fits; i++) fits = i == axis || index->view.size[i] <= x->view.size[i];
    if (!fits) sp_fail("indices of %s do not fit %s along axis %d", SPI_SHAPE_TEXT(index), SPI_SHAPE_TEXT(x), axis);
    return axis;
}

sp_tensor *sp_gather(sp_tensor *x, int axis, sp_tensor *index) {
    sp_op *op = sp_op_begin("gather", gather_backward, SP_TENSORS(x, index));
    if (!op) return NULL;
    axis = check_full_index(x, axis, index);
    return end_gather(op, x, axis, spi_as_index(index), sp_shape_of(index));
}

static sp_tensor *end_index_select(sp_op *op, sp_tensor *x, int axis, sp_tensor *index) {
    axis = spi_axis(axis, x->view.ndim);
    int64_t sizes[2 * SP_MAX_AXES];
    int ndim = 0;
    for (int i = 0; i < x->view.ndim; i++) {
        if (i != axis) sizes[ndim++] = x->view.size[i];
        for (int j = 0; i == axis && j < index->view.ndim; j++) sizes[ndim++] = index->view.size[j];
    }
    return end_gather(op, x, axis, sp_reshape(spi_as_index(index), SP_SHAPE(sp_numel(index))),
                      sp_make_shape(ndim, sizes));
}

sp_tensor *sp_index_select(sp_tensor *x, int axis, sp_tensor *index) {
    sp_op *op = sp_op_begin("index_select", gather_backward, SP_TENSORS(x, index));
    return op ? end_index_select(op, x, axis, index) : NULL;
}

sp_tensor *sp_apply_embedding(sp_tensor *weight, sp_tensor *index) {
    sp_op *op = sp_op_begin("embedding", gather_backward, SP_TENSORS(weight, index));
    if (!op) return NULL;
    if (weight->view.ndim != 2) return spi_op_fail(op, "the weight is %s, not [count, width]", SPI_SHAPE_TEXT(weight));
    return end_index_select(op, weight, 0, index);
}

static void scatter_add_backward(sp_op *op) {
    sp_tensor *g = sp_op_upstream(op, 0), *index = sp_op_saved(op, 0);
    sp_op_add_grad(op, 0, g);
    if (sp_op_wants_grad(op, 2)) sp_op_add_grad(op, 2, sp_gather(g, *(const int *)sp_op_attributes(op), index));
}

sp_tensor *sp_scatter_add(sp_tensor *x, int axis, sp_tensor *index, sp_tensor *source) {
    sp_op *op = spi_differentiable_op_begin("scatter_add", scatter_add_backward, SP_TENSORS(x, index));
    if (!op) return NULL;
    if (!spi_present(source, "the source")) return sp_op_end(op, NULL);
    sp_op_add_input(op, source->is_number ? NULL : source);
    axis = check_full_index(x, axis, index);
    index = spi_as_index(index);
    sp_dtype dtype = source->is_number ? x->view.dtype : spi_promote(x->view.dtype, source->view.dtype);
    sp_tensor *out = spi_copy_as(x, dtype), *addends = source;
    if (source->is_number || source->view.dtype != dtype || !spi_same_shape(sp_shape_of(source), sp_shape_of(index)))
        spi_store(addends = sp_empty(sp_shape_of(index), dtype), source, false);
    scatter_into(out, axis, index, addends);
    sp_op_save(op, index);
    sp_op_set_attributes(op, &axis, sizeof axis);
    return sp_op_end(op, out);
}
