// Sums, extremes and sorting.
#include "kernels/reduce.h"
#include "autograd/ops/channels_last.h"
#include "autograd/ops/operands.h"
#include "kernels/sort.h"

// x if kernels take its dtype and it fills its memory in some order of the axes, as a transpose does. Else a contiguous
// copy.
static sp_tensor *packed_for_kernel(sp_tensor *x) {
    if (!x || sp_is_contiguous(x) || x->view.dtype != spk_kernel_dtype(x->view.device, x->view.dtype))
        return spi_for_kernel(x);
    spi_view flat = x->view;
    spi_views_simplify(&flat, 1);
    return flat.ndim == 1 && flat.stride[0] == 1 ? x : spi_for_kernel(x);
}

// Such an x about one axis, or as a single run.
static spk_reduction reduction_of(const sp_tensor *x, int axis) {
    if (axis == SP_ALL_AXES) return (spk_reduction){x->view.dtype, x->view.memory, 1, sp_numel(x), 1};
    spi_view view = spi_around_axis(x, axis);
    if (!sp_is_contiguous(x)) {
        view.size[2] = view.size[1] > 1 ? x->view.stride[axis] : 1;
        view.size[0] = sp_numel(x) / view.size[1] / view.size[2];
    }
    return (spk_reduction){view.dtype, view.memory, view.size[0], view.size[1], view.size[2]};
}

// For the result of that reduction, whose axes are in the order that they have in the memory of x.
static sp_tensor *empty_result(const sp_tensor *x, int axis, sp_shape shape, sp_dtype dtype) {
    sp_tensor *out = sp_empty(shape, dtype);
    for (int i = 0; out && !sp_is_contiguous(x) && i < shape.ndim; i++) {
        int64_t stride = x->view.stride[i + (i >= axis)];
        out->view.stride[i] = stride > x->view.stride[axis] ? stride / x->view.size[axis] : stride;
    }
    return out;
}

// Checks the axis, and makes it positive. Returns the shape that is left.
static sp_shape without_axis(const sp_tensor *x, int *axis) {
    if (spi_is_scalar_axis(x, *axis)) *axis = SP_ALL_AXES;
    if (*axis == SP_ALL_AXES) return SP_NO_AXES;
    sp_shape shape = sp_shape_of(x);
    *axis = spi_axis(*axis, shape.ndim);
    if (*axis < 0) return shape;
    shape.ndim--;
    for (int i = *axis; i < shape.ndim; i++) shape.size[i] = shape.size[i + 1];
    return shape;
}

// ---- Sums ----

// In f32, f64 or i64. x is ready for the kernel.
static sp_tensor *sum_along(sp_tensor *x, int axis, sp_shape shape, double scale) {
    sp_dtype dtype = sp_dtype_of(x);
    sp_tensor *out = empty_result(x, axis, shape, spi_is_half(dtype) ? SP_F32 : dtype);
    if (!out) return NULL;
    spk_reduction reduction = reduction_of(x, axis);
    spk_kernels_for(x->view.device, dtype).reduce->sum(&reduction, scale, false, out->view.memory);
    return spi_contiguous_as(out, out->view.dtype);
}

sp_tensor *spi_sum_to_shape(sp_tensor *x, sp_shape shape) {
    if (!spi_present(x, "a gradient")) return NULL;
    if (spi_same_shape(sp_shape_of(x), shape)) return x;
    sp_shape sizes = sp_shape_of(x), joint;
    if (!spi_broadcast(sizes, shape, &joint) || !spi_same_shape(joint, sizes)) {
        return sp_fail("a gradient of %s for an input of %s", SPI_SHAPE_TEXT(x), spi_shape_text(shape).text);
    }
    if (spi_is_image(x) && !sp_is_contiguous(x) && spi_is_channels_last(x)) {  // is summed where it lies
        sp_shape kept = {.ndim = sizes.ndim};
        for (int axis = 0, added = sizes.ndim - shape.ndim; axis < sizes.ndim; axis++)
            kept.size[axis == 1 ? sizes.ndim - 1 : axis - (axis > 1)] = axis < added ? 1 : shape.size[axis - added];
        return sp_reshape(spi_channels_from_end(spi_sum_to_shape(spi_channels_to_end(x), kept)), shape);
    }
    // Each run of neighbouring axes that has to go takes one pass.
    for (int axis = 0, added = sizes.ndim - shape.ndim; axis < sizes.ndim; axis++) {
        int64_t outer = spi_product(sizes.size, axis), length = 1;
        for (; axis < sizes.ndim && (axis < added || shape.size[axis - added] == 1); axis++) {
            length *= sizes.size[axis];
            sizes.size[axis] = 1;
        }
        int64_t inner = spi_product(sizes.size + axis, sizes.ndim - axis);
        if (length != 1) x = sum_along(sp_reshape(spi_for_kernel(x), SP_SHAPE(outer, length, inner)), 1, sizes, 1);
    }
    return sp_reshape(x, shape);
}

void spi_add_row_sum_to_grad(sp_op *op, int input, sp_tensor *x) {
    if (!sp_op_wants_grad(op, input) || !(x = spi_for_kernel(x))) return;
    if (op->inputs[input].dtype != spi_sum_dtype(x->view.dtype)) {
        sp_op_add_grad(op, input, x);
        return;
    }
    bool accumulate = false;
    sp_tensor *grad = sp_op_grad_buffer(op, input, &accumulate);
    spk_reduction reduction = reduction_of(x, 0);
    if (grad) spk_kernels_for(x->view.device, x->view.dtype).reduce->sum(&reduction, 1, accumulate, grad->view.memory);
}

typedef struct {
    int axis;
    double scale;
} scaled_sum;

static void sum_backward(sp_op *op) {
    const scaled_sum *sum = sp_op_attributes(op);
    sp_tensor *g = sp_op_upstream(op, 0);
    if (sum->scale != 1) g = sp_mul_scalar(g, sum->scale);
    if (sum->axis != SP_ALL_AXES) g = sp_unsqueeze(g, sum->axis);
    sp_op_add_grad(op, 0, sp_expand(g, sp_op_input_shape(op, 0)));
}

static sp_tensor *sum_or_mean(const char *name, sp_tensor *x, int axis, bool mean) {
    sp_op *op = spi_differentiable_op_begin(name, sum_backward, SP_TENSORS(x));
    if (!op) return NULL;
    sp_shape shape = without_axis(x, &axis);
    if (mean && !spi_is_float(x->view.dtype)) x = sp_cast(x, spi_current_settings()->dtype);
    if (sp_error()) return sp_op_end(op, NULL);
    scaled_sum sum = {axis, mean ? 1 / (double)(axis == SP_ALL_AXES ? sp_numel(x) : x->view.size[axis]) : 1};
    spi_note_arguments(axis);
    sp_op_set_attributes(op, &sum, sizeof sum);
    sp_tensor *out = sum_along(packed_for_kernel(x), axis, shape, sum.scale);
    return sp_op_end(op, spi_is_half(x->view.dtype) ? sp_cast(out, x->view.dtype) : out);
}

sp_tensor *sp_sum(sp_tensor *x, int axis) { return sum_or_mean("sum", x, axis, false); }
sp_tensor *sp_mean(sp_tensor *x, int axis) { return sum_or_mean("mean", x, axis, true); }

sp_tensor *sp_any(sp_tensor *x, int axis) {
    sp_op *op = sp_op_begin("any", NULL, SP_TENSORS(x));
    return op ? sp_op_end(op, sp_cast(sp_sum(sp_cast(x, SP_BOOL), axis), SP_BOOL)) : NULL;
}

sp_tensor *sp_all(sp_tensor *x, int axis) {
    sp_op *op = sp_op_begin("all", NULL, SP_TENSORS(x));
    return op ? sp_op_end(op, sp_logical_not(sp_sum(sp_logical_not(x), axis))) : NULL;
}

// ---- Extremes ----

// Makes the extremes and their positions, but for one whose pointer is NULL.
static void find_extremes(sp_tensor *x, int *axis, bool smallest, sp_tensor **values, sp_tensor **positions) {
    sp_shape shape = without_axis(x, axis);
    sp_tensor *in = *axis == SP_ALL_AXES ? spi_for_kernel(x) : packed_for_kernel(x);
    if (sp_error()) return;
    spk_reduction reduction = reduction_of(in, *axis);
    spi_note_arguments(*axis);
    if (!reduction.length) sp_fail("%s has nothing to choose from", SPI_SHAPE_TEXT(x));
    sp_tensor *best = values ? empty_result(in, *axis, shape, in->view.dtype) : NULL;
    sp_tensor *places = positions ? empty_result(in, *axis, shape, SP_I64) : NULL;
    if (sp_error()) return;
    spk_kernels_for(in->view.device, in->view.dtype)
        .reduce->extreme(&reduction, smallest, spi_memory_of(best), spi_memory_of(places));
    if (values) *values = spi_contiguous_as(best, x->view.dtype);
    if (positions) *positions = spi_contiguous_as(places, SP_I64);
}

static sp_tensor *arg_extreme(const char *name, sp_tensor *x, int axis, bool smallest) {
    sp_op *op = sp_op_begin(name, NULL, SP_TENSORS(x));
    if (!op) return NULL;
    sp_tensor *positions = NULL;
    find_extremes(x, &axis, smallest, NULL, &positions);
    return sp_op_end(op, positions);
}

sp_tensor *sp_argmax(sp_tensor *x, int axis) { return arg_extreme("argmax", x, axis, false); }
sp_tensor *sp_argmin(sp_tensor *x, int axis) { return arg_extreme("argmin", x, axis, true); }

static void extreme_backward(sp_op *op) {
    int axis = *(const int *)sp_op_attributes(op);
    sp_shape shape = sp_op_input_shape(op, 0);
    sp_tensor *g = sp_op_upstream(op, 0), *zeros = sp_expand(sp_full(SP_NO_AXES, 0, sp_dtype_of(g)), shape);
    if (axis == SP_ALL_AXES) zeros = sp_reshape(zeros, SP_SHAPE(-1)), axis = 0;
    sp_tensor *grad = sp_scatter_add(zeros, axis, sp_unsqueeze(sp_op_saved(op, 0), axis), sp_unsqueeze(g, axis));
    sp_op_add_grad(op, 0, sp_reshape(grad, shape));
}

static sp_tensor *extreme(const char *name, sp_tensor *x, int axis, bool smallest) {
    sp_op *op = spi_differentiable_op_begin(name, extreme_backward, SP_TENSORS(x));
    if (!op) return NULL;
    sp_tensor *values = NULL, *positions = NULL;
    find_extremes(x, &axis, smallest, &values, sp_op_wants_grad(op, 0) ? &positions : NULL);
    sp_op_save(op, positions);
    sp_op_set_attributes(op, &axis, sizeof axis);
    return sp_op_end(op, values);
}

sp_tensor *sp_max(sp_tensor *x, int axis) { return extreme("max", x, axis, false); }
sp_tensor *sp_min(sp_tensor *x, int axis) { return extreme("min", x, axis, true); }

// ---- Sorting ----

// The first `count` positions of the order, or all of them for SP_END.
static sp_tensor *first_in_order(sp_tensor *x, int axis, bool descending, int64_t count) {
    sp_op *op = sp_op_begin("argsort", NULL, SP_TENSORS(x));
    if (!op) return NULL;
    spi_note_arguments(descending);
    x = spi_for_kernel(sp_transpose(x, axis, -1));
    sp_shape shape = sp_shape_of(x);
    if (shape.ndim > 0) shape.size[shape.ndim - 1] = spi_min(count, shape.size[shape.ndim - 1]);
    sp_tensor *order = sp_empty(shape, SP_I64);
    if (order) {
        spi_view rows = spi_as_rows(x);
        spk_kernels_for(rows.device, rows.dtype)
            .sort->argsort(&rows, descending, spi_min(count, rows.size[1]), order->view.memory);
    }
    return sp_op_end(op, sp_transpose(order, axis, -1));
}

sp_tensor *sp_argsort(sp_tensor *x, int axis, bool descending) { return first_in_order(x, axis, descending, SP_END); }

sp_tensor *sp_topk(sp_tensor *x, int64_t k, int axis, sp_tensor **indices) {
    sp_scope scope = spi_composite_begin("topk", x);
    if (k < 0 || k > sp_size(x, axis)) sp_fail("k is %" PRId64 ", but the axis has %" PRId64, k, sp_size(x, axis));
    sp_tensor *best = sp_contiguous(first_in_order(x, axis, true, k));
    if (indices) sp_keep(best);
    sp_tensor *values = sp_scope_return(scope, sp_gather(x, axis, best));
    if (indices) *indices = values ? best : NULL;
    return values;
}
