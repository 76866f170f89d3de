// Copies with the elements in other places: padded, flipped, rolled, repeated, or with a part replaced.
#include "autograd/ops/channels_last.h"
#include "autograd/ops/operands.h"

// ---- Flipping and rolling, each of which is its own gradient ----

static void flip_backward(sp_op *op) {
    sp_op_add_grad(op, 0, sp_flip(sp_op_upstream(op, 0), *(const int *)sp_op_attributes(op)));
}

sp_tensor *sp_flip(sp_tensor *x, int axis) {
    sp_op *op = spi_differentiable_op_begin("flip", flip_backward, SP_TENSORS(x));
    if (!op) return NULL;
    sp_op_set_attributes(op, &axis, sizeof axis);
    if (spi_is_scalar_axis(x, axis)) return sp_op_end(op, sp_clone(x));
    return sp_op_end(op, sp_index_select(x, axis, sp_arange(sp_size(x, axis) - 1, -1, -1)));
}

typedef struct {
    int axis;
    int64_t shift;
} rolling;

static void roll_backward(sp_op *op) {
    const rolling *how = sp_op_attributes(op);
    sp_op_add_grad(op, 0, sp_roll(sp_op_upstream(op, 0), -how->shift, how->axis));
}

sp_tensor *sp_roll(sp_tensor *x, int64_t shift, int axis) {
    sp_op *op = spi_differentiable_op_begin("roll", roll_backward, SP_TENSORS(x));
    if (!op) return NULL;
    shift %= spi_max(sp_size(x, axis), 1);
    spi_note_arguments(axis, (double)shift);
    sp_op_set_attributes(op, &(rolling){axis, shift}, sizeof(rolling));
    return sp_op_end(op, sp_concat(SP_TENSORS(sp_slice(x, axis, -shift, SP_END), sp_slice(x, axis, 0, -shift)), axis));
}

// ---- Padding ----

// What amounts (before, after) for the last axis, then for the one before it, and so on, say of one axis.
typedef struct {
    int64_t before, after;
} margins;

static margins margins_of(sp_shape amounts, int axis) {
    int pair = -2 * (axis + 1);
    return (margins){amounts.size[pair], amounts.size[pair + 1]};
}

static sp_shape negated(sp_shape amounts) {
    for (int i = 0; i < amounts.ndim; i++) amounts.size[i] = -amounts.size[i];
    return amounts;
}

// A view of x without what the negative amounts take away.
static sp_tensor *cropped(sp_tensor *x, sp_shape amounts) {
    for (int axis = -amounts.ndim / 2; axis < 0; axis++) {
        margins m = margins_of(amounts, axis);
        if (m.before < 0 || m.after < 0) x = sp_slice(x, axis, spi_max(-m.before, 0), m.after < 0 ? m.after : SP_END);
    }
    return x;
}

static void frame_backward(sp_op *op) {
    sp_op_add_grad(op, 0, cropped(sp_op_upstream(op, 0), negated(*(const sp_shape *)sp_op_attributes(op))));
}

// x with the constant around it, by the positive amounts.
static sp_tensor *framed(sp_tensor *x, sp_shape amounts, double value) {
    sp_op *op = spi_differentiable_op_begin("pad", frame_backward, SP_TENSORS(x));
    if (!op) return NULL;
    spi_note_bytes(amounts.size, (size_t)amounts.ndim * sizeof *amounts.size);
    sp_shape shape = sp_shape_of(x);
    for (int i = 0; i < amounts.ndim; i++) shape.size[shape.ndim - 1 - i / 2] += spi_max(amounts.size[i], 0);
    sp_tensor *out = spi_empty_like(shape, x->view.dtype, SP_TENSORS(x));
    spi_store(out, spi_is_float(x->view.dtype) ? sp_number(value) : sp_full(SP_NO_AXES, value, x->view.dtype), false);
    spi_store(cropped(out, negated(amounts)), x, false);
    sp_op_set_attributes(op, &amounts, sizeof amounts);
    return sp_op_end(op, out);
}

// The positions along an axis of `size` from which the `count` places before it, or after it, are filled.
static sp_tensor *border(int64_t size, int64_t count, bool after, sp_pad_mode mode) {
    if (count <= 0) return sp_arange(0, 0, 1);
    if (count > (mode == SP_PAD_REFLECT ? size - 1 : size) && (mode != SP_PAD_REPLICATE || !size))
        return sp_fail("an axis of %" PRId64 " is too short to fill %" PRId64 " places in this mode", size, count);
    if (mode == SP_PAD_REFLECT) return after ? sp_arange(size - 2, size - 2 - count, -1) : sp_arange(count, 0, -1);
    if (mode == SP_PAD_CIRCULAR) return after ? sp_arange(0, count, 1) : sp_arange(size - count, size, 1);
    return sp_expand(after ? sp_arange(size - 1, size, 1) : sp_arange(0, 1, 1), SP_SHAPE(count));
}

// x with its own elements around it. As in PyTorch, a circle wraps what a crop leaves, while the other modes may read
// what it takes away.
static sp_tensor *bordered(sp_tensor *x, sp_shape amounts, sp_pad_mode mode) {
    sp_tensor *out = x;
    for (int axis = -1; axis >= -amounts.ndim / 2; axis--) {
        margins m = margins_of(amounts, axis);
        if (!m.before && !m.after) continue;
        int64_t first = spi_max(-m.before, 0), end = sp_size(x, axis) + spi_min(m.after, 0);
        if (mode == SP_PAD_CIRCULAR) out = sp_slice(out, axis, first, end), end -= first, first = 0;
        int64_t size = sp_size(out, axis);
        sp_tensor *before = border(size, m.before, false, mode), *after = border(size, m.after, true, mode);
        out = sp_index_select(out, axis, sp_concat(SP_TENSORS(before, sp_arange(first, end, 1), after), 0));
    }
    return out == x ? sp_clone(x) : out;
}

// A batch of images takes one pass, and not one an axis: the positions within an image are padded, and then looked up.
static sp_tensor *bordered_batch(sp_tensor *x, sp_shape amounts, sp_pad_mode mode) {
    sp_shape flat = sp_shape_of(x);
    int leading = flat.ndim - amounts.ndim / 2;
    if (amounts.ndim < 4 || spi_product(flat.size, leading) < 8) return bordered(x, amounts, mode);
    sp_shape image = sp_make_shape(flat.ndim - leading, flat.size + leading);
    flat.ndim = leading + 1;
    flat.size[leading] = spi_product(image.size, image.ndim);
    sp_tensor *positions = bordered(sp_reshape(sp_arange(0, flat.size[leading], 1), image), amounts, mode);
    return sp_index_select(sp_reshape(x, flat), leading, positions);
}

// The same for a convolution's result, whose channels stay last in memory.
static sp_tensor *bordered_images(sp_tensor *x, sp_shape amounts, sp_pad_mode mode) {
    sp_shape moved = SP_SHAPE(0, 0);
    for (int i = 0; i < amounts.ndim; i++) moved.size[moved.ndim++] = amounts.size[i];
    return spi_as_images(bordered(spi_channels_to_end(x), moved, mode));
}

static bool check_padding(const sp_tensor *x, sp_shape amounts, sp_pad_mode mode, double value) {
    if ((unsigned)mode > SP_PAD_CIRCULAR) return sp_fail("%d is no sp_pad_mode", (int)mode);
    if (mode != SP_PAD_CONSTANT && value != 0) return sp_fail("the value is %g, but only a constant has one", value);
    if (amounts.ndim < 0 || amounts.ndim % 2 || amounts.ndim > spi_min(2L * sp_ndim(x), SP_MAX_AXES))
        return sp_fail("%d amounts for %s: wanted two for each padded axis, and %d at most", amounts.ndim,
                       SPI_SHAPE_TEXT(x), SP_MAX_AXES);
    for (int axis = -amounts.ndim / 2; axis < 0; axis++) {
        margins m = margins_of(amounts, axis);
        int64_t size = sp_size(x, axis);
        if (m.before < -size || m.after < -size - spi_min(m.before, 0))
            return sp_fail("%s crops more than %s has", spi_shape_text(amounts).text, SPI_SHAPE_TEXT(x));
        if (spi_max(m.before, m.after) > (INT64_MAX - size) / 2)
            return sp_fail("the amounts %s overflow", spi_shape_text(amounts).text);
    }
    return true;
}

sp_tensor *sp_pad(sp_tensor *x, sp_shape amounts, sp_pad_mode mode, double value) {
    sp_scope scope = spi_composite_begin("pad", x);
    if (sp_error() || !check_padding(x, amounts, mode, value)) return sp_scope_return(scope, NULL);
    if (mode == SP_PAD_CONSTANT) return sp_scope_return(scope, framed(cropped(x, amounts), amounts, value));
    bool pads_images = spi_is_image(x) && amounts.ndim / 2 <= x->view.ndim - 2 && amounts.ndim < SP_MAX_AXES;
    return sp_scope_return(scope, (pads_images ? bordered_images : bordered_batch)(x, amounts, mode));
}

// ---- Repeating ----

sp_tensor *sp_repeat(sp_tensor *x, sp_shape counts) {
    sp_scope scope = spi_composite_begin("repeat", x);
    if (counts.ndim < sp_ndim(x))
        sp_fail("%s has fewer counts than %s has axes", spi_shape_text(counts).text, SPI_SHAPE_TEXT(x));
    if (sp_error() || spi_checked_numel(counts) < 0) return sp_scope_return(scope, NULL);
    while (x && x->view.ndim < counts.ndim) x = sp_unsqueeze(x, 0);
    // Each count is an axis in front of the one that it repeats. Where that makes too many, they take several turns.
    sp_shape shape = sp_shape_of(x);
    if (!counts.ndim) x = sp_clone(x);
    for (int end = counts.ndim, first = 0; x && end > 0; end = first) {
        first = (int)spi_max(end - 3, 0);
        sp_shape spaced = SP_SHAPE(spi_product(shape.size, first)), repeated = spaced;
        for (int axis = first; axis < end; axis++) {
            spaced.size[spaced.ndim++] = 1, repeated.size[repeated.ndim++] = counts.size[axis];
            spaced.size[spaced.ndim++] = repeated.size[repeated.ndim++] = shape.size[axis];
            if (__builtin_mul_overflow(shape.size[axis], counts.size[axis], &shape.size[axis]))
                sp_fail("the counts %s overflow", spi_shape_text(counts).text);
        }
        spaced.size[spaced.ndim++] = repeated.size[repeated.ndim++] = spi_product(shape.size + end, shape.ndim - end);
        x = sp_reshape(sp_clone(sp_expand(sp_reshape(x, spaced), repeated)), shape);
    }
    return sp_scope_return(scope, x);
}

// ---- Replacing a part ----

static sp_tensor *triangle(const char *name, sp_tensor *x, int64_t diagonal,
                           sp_tensor *(*keeps)(sp_tensor *column, sp_tensor *diagonals_column)) {
    sp_scope scope = spi_composite_begin(name, x);
    if (sp_ndim(x) < 2) sp_fail("the input is %s, not [..., rows, columns]", SPI_SHAPE_TEXT(x));
    int64_t rows = sp_size(x, -2), columns = sp_size(x, -1);
    diagonal = spi_max(-rows, spi_min(diagonal, columns));
    sp_tensor *kept = keeps(sp_arange(0, columns, 1), sp_unsqueeze(sp_arange(diagonal, diagonal + rows, 1), 1));
    return sp_scope_return(scope, sp_where(kept, x, sp_full(SP_NO_AXES, 0, sp_dtype_of(x))));
}

sp_tensor *sp_tril(sp_tensor *x, int64_t diagonal) { return triangle("tril", x, diagonal, sp_le); }
sp_tensor *sp_triu(sp_tensor *x, int64_t diagonal) { return triangle("triu", x, diagonal, sp_ge); }

typedef struct {
    int axis;
    int64_t start, stop, step;
} slice;

static void slice_scatter_backward(sp_op *op) {
    const slice *s = sp_op_attributes(op);
    sp_tensor *g = sp_op_upstream(op, 0);
    if (sp_op_wants_grad(op, 0))
        sp_op_add_grad(op, 0, sp_slice_scatter(g, sp_integer(0), s->axis, s->start, s->stop, s->step));
    if (sp_op_wants_grad(op, 1)) sp_op_add_grad(op, 1, sp_slice_step(g, s->axis, s->start, s->stop, s->step));
}

sp_tensor *sp_slice_scatter(sp_tensor *x, sp_tensor *source, int axis, int64_t start, int64_t stop, int64_t step) {
    sp_op *op = spi_differentiable_op_begin("slice_scatter", slice_scatter_backward, SP_TENSORS(x));
    if (!op) return NULL;
    if (!spi_present(source, "the source")) return sp_op_end(op, NULL);
    sp_op_add_input(op, source->is_number ? NULL : source);
    spi_note_bytes((const int64_t[]){axis, start, stop, step}, 4 * sizeof(int64_t));
    if (spi_axis(axis, x->view.ndim) < 0 || !spi_check_count("the step", step, 1)) return sp_op_end(op, NULL);
    sp_tensor *out = sp_clone(x);
    spi_store(sp_slice_step(out, axis, start, stop, step), source, false);
    sp_op_set_attributes(op, &(slice){axis, start, stop, step}, sizeof(slice));
    return sp_op_end(op, out);
}
