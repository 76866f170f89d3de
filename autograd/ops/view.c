// Views, and the ops that join tensors.
#include "autograd/ops/channels_last.h"
#include "autograd/ops/operands.h"
#include "kernels/index.h"

// ---- Reshaping ----

static void reshape_backward(sp_op *op) {
    sp_op_add_grad(op, 0, sp_reshape(sp_op_upstream(op, 0), sp_op_input_shape(op, 0)));
}

static sp_tensor *reshaped(sp_tensor *x, sp_shape shape) {
    int64_t count = sp_numel(x);
    sp_shape asked = shape;
    int free_axis = -1;
    for (int axis = 0; axis < shape.ndim && axis < SP_MAX_AXES; axis++) {
        if (shape.size[axis] != -1) continue;
        if (free_axis >= 0) return sp_fail("%s: only one size can be -1", spi_shape_text(asked).text);
        shape.size[free_axis = axis] = 1;
    }
    int64_t known = spi_checked_numel(shape);
    if (known < 0) return NULL;
    if (free_axis < 0 ? known != count : known == 0 || count % known != 0) {
        return sp_fail("%s cannot become %s", SPI_SHAPE_TEXT(x), spi_shape_text(asked).text);
    }
    if (free_axis >= 0) shape.size[free_axis] = count / known;

    spi_view view = x->view;
    if (spi_view_reshape(&view, shape)) return spi_alias(x, &view);
    sp_tensor *copy = spi_copy_as(x, x->view.dtype);
    if (copy) spi_view_set_contiguous(&copy->view, shape);
    return copy;
}

sp_tensor *sp_reshape(sp_tensor *x, sp_shape shape) {
    sp_op *op = spi_differentiable_op_begin("reshape", reshape_backward, SP_TENSORS(x));
    return op ? sp_op_end(op, reshaped(x, shape)) : NULL;
}

sp_tensor *sp_squeeze(sp_tensor *x, int axis) {
    sp_op *op = spi_differentiable_op_begin("squeeze", reshape_backward, SP_TENSORS(x));
    if (!op) return NULL;
    sp_shape shape = sp_shape_of(x);
    if (!spi_is_scalar_axis(x, axis) && (axis = spi_axis(axis, shape.ndim)) >= 0 && shape.size[axis] == 1) {
        for (shape.ndim--; axis < shape.ndim; axis++) shape.size[axis] = shape.size[axis + 1];
    }
    return sp_op_end(op, reshaped(x, shape));
}

sp_tensor *sp_unsqueeze(sp_tensor *x, int axis) {
    sp_op *op = spi_differentiable_op_begin("unsqueeze", reshape_backward, SP_TENSORS(x));
    if (!op) return NULL;
    sp_shape shape = sp_shape_of(x);
    axis = spi_axis(axis, ++shape.ndim);
    if (axis >= 0 && shape.ndim <= SP_MAX_AXES) {
        for (int later = shape.ndim - 1; later > axis; later--) shape.size[later] = shape.size[later - 1];
        shape.size[axis] = 1;
    }
    return sp_op_end(op, reshaped(x, shape));
}

sp_tensor *sp_expand(sp_tensor *x, sp_shape shape) {
    sp_op *op = spi_differentiable_op_begin("expand", spi_pass_gradient, SP_TENSORS(x));
    if (!op) return NULL;
    spi_view view = x->view;
    for (int axis = 0, added = shape.ndim - view.ndim; axis < view.ndim && added >= 0 && shape.ndim <= SP_MAX_AXES;
         axis++) {
        if (shape.size[added + axis] == -1) shape.size[added + axis] = view.size[axis];
    }
    if (spi_checked_numel(shape) < 0 || !spi_view_expand(&view, shape)) {
        return spi_op_fail(op, "%s does not broadcast to %s", SPI_SHAPE_TEXT(x), spi_shape_text(shape).text);
    }
    return sp_op_end(op, spi_alias(x, &view));
}

// ---- Moving axes ----

static void permute_backward(sp_op *op) {
    sp_op_add_grad(op, 0, sp_permute(sp_op_upstream(op, 0), *(const sp_shape *)sp_op_attributes(op)));
}

static sp_tensor *end_permute(sp_op *op, sp_tensor *x, sp_shape axes) {
    spi_view view = x->view;
    if (axes.ndim != view.ndim) return spi_op_fail(op, "%d axes were given for %s", axes.ndim, SPI_SHAPE_TEXT(x));
    sp_shape inverse = axes;
    bool taken[SP_MAX_AXES] = {false};
    for (int to = 0; to < axes.ndim; to++) {
        int from = spi_axis((int)spi_max(INT32_MIN, spi_min(axes.size[to], INT32_MAX)), view.ndim);
        if (from < 0 || taken[from]) return spi_op_fail(op, "%s names an axis twice", spi_shape_text(axes).text);
        taken[from] = true;
        view.size[to] = x->view.size[from];
        view.stride[to] = x->view.stride[from];
        inverse.size[from] = to;
    }
    sp_op_set_attributes(op, &inverse, sizeof inverse);
    return sp_op_end(op, spi_alias(x, &view));
}

sp_tensor *sp_permute(sp_tensor *x, sp_shape axes) {
    sp_op *op = spi_differentiable_op_begin("permute", permute_backward, SP_TENSORS(x));
    return op ? end_permute(op, x, axes) : NULL;
}

sp_tensor *sp_transpose(sp_tensor *x, int axis, int other_axis) {
    sp_op *op = spi_differentiable_op_begin("transpose", permute_backward, SP_TENSORS(x));
    if (!op) return NULL;
    sp_shape axes = {.ndim = x->view.ndim};
    if (spi_is_scalar_axis(x, axis) && spi_is_scalar_axis(x, other_axis)) return end_permute(op, x, axes);
    axis = spi_axis(axis, axes.ndim);
    other_axis = spi_axis(other_axis, axes.ndim);
    for (int i = 0; i < axes.ndim; i++) axes.size[i] = i == axis ? other_axis : i == other_axis ? axis : i;
    return end_permute(op, x, axes);
}

// ---- Slicing ----

typedef struct {
    int axis;
    int64_t start, stop, step;
} slice;

static void slice_backward(sp_op *op) {
    const slice *part = sp_op_attributes(op);
    bool accumulate = false;
    sp_tensor *g = sp_op_upstream(op, 0);
    sp_tensor *whole = spi_is_image(g) ? spi_empty_channels_last(sp_op_input_shape(op, 0), g->view.dtype)
                                       : sp_op_grad_buffer(op, 0, &accumulate);
    if (!accumulate) spi_store(whole, sp_number(0), false);
    spi_store(sp_slice_step(whole, part->axis, part->start, part->stop, part->step), g, accumulate);
    if (spi_is_image(g)) sp_op_add_grad(op, 0, whole);
}

static void unslice_backward(sp_op *op) {
    const slice *part = sp_op_attributes(op);
    sp_op_add_grad(op, 0, sp_slice_step(sp_op_upstream(op, 0), part->axis, part->start, part->stop, part->step));
}

// The same as one more op, whose own gradient is the slice.
static void differentiable_slice_backward(sp_op *op) {
    const slice *part = sp_op_attributes(op);
    sp_tensor *g = sp_op_upstream(op, 0);
    sp_op *unslice = spi_differentiable_op_begin("slice_backward", unslice_backward, SP_TENSORS(g));
    if (!unslice) return;
    sp_tensor *whole = sp_full(sp_op_input_shape(op, 0), 0, g->view.dtype);
    spi_store(sp_slice_step(whole, part->axis, part->start, part->stop, part->step), g, false);
    sp_op_set_attributes(unslice, part, sizeof *part);
    sp_op_add_grad(op, 0, sp_op_end(unslice, whole));
}

static int64_t clamped_bound(int64_t bound, int64_t size) {
    return bound < 0 ? spi_max(bound + size, 0) : spi_min(bound, size);
}

sp_tensor *sp_slice_step(sp_tensor *x, int axis, int64_t start, int64_t stop, int64_t step) {
    sp_op *op = sp_op_begin("slice", slice_backward, SP_TENSORS(x));
    if (!op) return NULL;
    spi_view view = x->view;
    axis = spi_axis(axis, view.ndim);
    if (axis < 0 || !spi_check_count("the step", step, 1)) return sp_op_end(op, NULL);
    start = clamped_bound(start, view.size[axis]);
    stop = clamped_bound(stop, view.size[axis]);
    view.size[axis] = stop > start ? (stop - start - 1) / step + 1 : 0;
    if (spi_view_numel(&view)) view.memory.offset += start * view.stride[axis] * (int64_t)sp_dtype_size(view.dtype);
    if (view.size[axis] > 1) view.stride[axis] *= step;
    sp_op_set_attributes(op, &(slice){axis, start, stop, step}, sizeof(slice));
    sp_op_set_differentiable_backward(op, differentiable_slice_backward);
    return sp_op_end(op, spi_alias(x, &view));
}

sp_tensor *sp_slice(sp_tensor *x, int axis, int64_t start, int64_t stop) {
    return sp_slice_step(x, axis, start, stop, 1);
}

static bool is_same_input(const spi_edge *a, const spi_edge *b) {
    return a->vertex && a->vertex == b->vertex && a->output == b->output;
}

static const sp_op *maker_of(const spi_edge *edge) {
    return edge->vertex && !edge->vertex->is_leaf ? (const sp_op *)edge->vertex : NULL;
}

static int64_t features_of(const spi_edge *edge) {
    return edge->shape.ndim ? edge->shape.size[edge->shape.ndim - 1] : -1;
}

// Whether two ops move the other axes in the same way, and leave the last alone.
static bool move_axes_alike(const spi_edge *a, const spi_edge *b) {
    const sp_op *of_a = maker_of(a), *of_b = maker_of(b);
    if (!of_a || !of_b || of_a->backward != of_b->backward || a->shape.ndim == 0) return false;
    if (of_a->backward == reshape_backward)
        return features_of(a) == features_of(of_a->inputs) && features_of(b) == features_of(of_b->inputs);
    if (of_a->backward != permute_backward) return false;
    const sp_shape *axes = of_a->attributes;
    return spi_same_shape(*axes, *(const sp_shape *)of_b->attributes) && axes->size[axes->ndim - 1] == axes->ndim - 1;
}

bool spi_is_first_features_of(const spi_edge *part, const spi_edge *whole) {
    sp_shape widened = part->shape;
    if (widened.ndim) widened.size[widened.ndim - 1] = features_of(whole);
    if (!spi_same_shape(widened, whole->shape)) return false;
    while (!is_same_input(part, whole) && move_axes_alike(part, whole)) {
        if (spi_is_target(part) || spi_is_target(whole)) return false;
        part = maker_of(part)->inputs;
        whole = maker_of(whole)->inputs;
    }
    if (is_same_input(part, whole)) return true;
    const sp_op *op = maker_of(part);
    if (!op || spi_is_target(part) || op->backward != slice_backward || !is_same_input(op->inputs, whole)) return false;
    const slice *range = op->attributes;
    return range->axis == part->shape.ndim - 1 && range->start == 0 && range->step == 1;
}

sp_tensor *sp_select(sp_tensor *x, int axis, int64_t position) {
    sp_scope scope = spi_composite_begin("select", x);
    int64_t size = sp_size(x, axis);
    if (position < -size || position >= size) {
        return sp_scope_return(scope,
                               sp_fail("position %" PRId64 " is out of range for a size of %" PRId64, position, size));
    }
    if (position < 0) position += size;
    return sp_scope_return(scope, sp_squeeze(sp_slice(x, axis, position, position + 1), axis));
}

bool sp_split(sp_tensor *x, int axis, int count, const int64_t *sizes, sp_tensor **parts) {
    sp_scope scope = spi_composite_begin("split", x);
    int64_t size = sp_size(x, axis), start = 0;
    if (spi_present(parts, "the array for the parts") && count < 1)
        sp_fail("%d parts: there must be at least 1", count);
    for (int i = 0; i < count && parts; i++) {
        int64_t length = sizes ? sizes[i] : size / count;
        if (length < 0 || length > size - start || (i == count - 1 && length != size - start)) {
            sp_fail("an axis of %" PRId64 " does not divide into %d %s", size, count,
                    sizes ? "parts of these sizes" : "equal parts");
            length = 0;
        }
        parts[i] = sp_slice(x, axis, start, start + length);
        sp_keep(parts[i]);
        start += length;
    }
    for (int i = 0; i < count && parts && sp_error(); i++) parts[i] = NULL;
    sp_scope_close(scope);
    return !sp_error();
}

// ---- Heads ----

sp_tensor *sp_split_heads(sp_tensor *x, int64_t heads) {
    sp_scope scope = sp_scope_open_named("split_heads");
    if (sp_check_shape(x, "the input", SP_SHAPE(-1, -1, -1)) && (heads < 1 || sp_size(x, 2) % heads))
        sp_fail("the last axis of %s does not divide into %" PRId64 " heads", SPI_SHAPE_TEXT(x), heads);
    if (!sp_error()) x = sp_reshape(x, SP_SHAPE(sp_size(x, 0), sp_size(x, 1), heads, sp_size(x, 2) / heads));
    return sp_scope_return(scope, sp_transpose(x, 1, 2));
}

sp_tensor *sp_merge_heads(sp_tensor *x) {
    sp_scope scope = sp_scope_open_named("merge_heads");
    sp_check_shape(x, "the input", SP_SHAPE(-1, -1, -1, -1));
    sp_shape merged = SP_SHAPE(sp_size(x, 0), sp_size(x, 2), sp_size(x, 1) * sp_size(x, 3));
    return sp_scope_return(scope, sp_reshape(sp_transpose(x, 1, 2), merged));
}

// ---- Joining ----

typedef struct {
    int axis, count;
    bool stacked;  // each part takes one place along a new axis
} joint;

// The place of a part in the joined tensor. Moves *start past it.
static sp_tensor *place_in(sp_tensor *joined, const joint *how, sp_shape part, int64_t *start) {
    int64_t first = *start;
    *start += how->stacked ? 1 : part.size[how->axis];
    return sp_reshape(sp_slice(joined, how->axis, first, *start), part);
}

static void join_backward(sp_op *op) {
    const joint *how = sp_op_attributes(op);
    int64_t start = 0;
    for (int i = 0; i < how->count; i++) {
        sp_op_add_grad(op, i, place_in(sp_op_upstream(op, 0), how, sp_op_input_shape(op, i), &start));
    }
}

// False, with nothing done, unless the device has the kernel, and the parts have many plain rows that are not short.
static bool join_by_rows(sp_tensors parts, int axis, sp_tensor *out) {
    if (!out || !sp_is_contiguous(out)) return false;
    const spk_index_kernels *kernels = spk_kernels_for(out->view.device, out->view.dtype).index;
    int64_t rows = spi_product(out->view.size, axis);
    bool pays = kernels->join && rows >= 64 && sp_numel(out) / rows >= 16L * parts.count;
    for (int i = 0; i < parts.count && pays; i++)
        pays = sp_is_contiguous(parts.items[i]) && parts.items[i]->view.dtype == out->view.dtype;
    spi_view *views = pays ? spk_scratch(SP_CPU, (parts.count + 1) * sizeof *views) : NULL;
    if (!views) return false;
    for (int i = 0; i <= parts.count; i++) {
        views[i] = (i < parts.count ? parts.items[i] : out)->view;
        spi_view_set_contiguous(&views[i], SP_SHAPE(rows, spi_view_numel(&views[i]) / rows));
    }
    kernels->join(views, parts.count, &views[parts.count]);
    return true;
}

static sp_tensor *join(const char *name, sp_tensors parts, int axis, bool stacked) {
    sp_op *op = spi_differentiable_op_begin(name, join_backward, parts);
    if (!op) return NULL;
    if (parts.count < 1) return spi_op_fail(op, "there is nothing to join");
    sp_tensor *first = parts.items[0];
    joint how = {spi_axis(axis, first->view.ndim + stacked), parts.count, stacked};
    sp_shape shape = sp_shape_of(stacked ? sp_unsqueeze(first, axis) : first);
    if (sp_error()) return sp_op_end(op, NULL);

    sp_dtype dtype = first->view.dtype;
    for (int i = 1; i < parts.count; i++) {
        sp_shape part = sp_shape_of(parts.items[i]), wanted = sp_shape_of(first);
        if (!stacked) wanted.size[how.axis] = part.size[how.axis];
        if (!spi_same_shape(part, wanted) ||
            __builtin_add_overflow(shape.size[how.axis], stacked ? 1 : part.size[how.axis], &shape.size[how.axis])) {
            return spi_op_fail(op, "%s and %s do not fit along axis %d", SPI_SHAPE_TEXT(first),
                               spi_shape_text(part).text, axis);
        }
        dtype = spi_promote(dtype, parts.items[i]->view.dtype);
    }
    spi_note_arguments(how.axis);
    sp_tensor *out = spi_empty_like(shape, dtype, parts);
    int64_t start = 0;
    bool is_joined = join_by_rows(parts, how.axis, out);
    for (int i = 0; i < parts.count && !is_joined; i++) {
        spi_store(place_in(out, &how, sp_shape_of(parts.items[i]), &start), parts.items[i], false);
    }
    sp_op_set_attributes(op, &how, sizeof how);
    return sp_op_end(op, out);
}

sp_tensor *sp_concat(sp_tensors parts, int axis) { return join("concat", parts, axis, false); }
sp_tensor *sp_stack(sp_tensors parts, int axis) { return join("stack", parts, axis, true); }
