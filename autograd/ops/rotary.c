// Rotary positions.
#include <math.h>

#include "autograd/ops/operands.h"
#include "kernels/rotary.h"

enum { X, FREQUENCIES, POSITIONS };
enum { SAVED_POSITIONS, SAVED_FREQUENCIES };

static sp_tensor *rotated(sp_tensor *x, spk_rotation rotation, const sp_tensor *positions,
                          const sp_tensor *frequencies) {
    sp_shape shape = sp_shape_of(x);
    int64_t tokens = sp_size(x, -2), width = sp_size(x, -1), heads = shape.ndim > 2 ? sp_size(x, -3) : 1;
    int64_t batch = spi_product(shape.size, shape.ndim - 3);
    if (positions && sp_size(positions, 0) != 1) {
        batch = shape.size[0];
        heads = spi_product(shape.size + 1, shape.ndim - 3);
    }
    sp_dtype dtype = spk_kernel_dtype(x->view.device, x->view.dtype);
    sp_tensor *from = sp_reshape(sp_cast(x, dtype), SP_SHAPE(batch, heads, tokens, width));
    if (from && from->view.stride[3] != 1) from = sp_clone(from);
    sp_tensor *to = spi_empty_heads_like(from, width);
    rotation.positions = spi_view_of(positions);
    rotation.frequencies = spi_view_of(frequencies);
    if (to) spk_kernels_for(x->view.device, dtype).rotary->rotate(&rotation, &from->view, &to->view);
    return sp_reshape(sp_cast(to, x->view.dtype), shape);
}

static sp_tensor *end_rotation(sp_op *op, sp_tensor *x, spk_rotation rotation, sp_tensor *positions,
                               sp_tensor *frequencies) {
    sp_op_save_input(op, POSITIONS, positions);
    sp_op_save_input(op, FREQUENCIES, frequencies);
    sp_op_set_attributes(op, &rotation, sizeof rotation);
    return sp_op_end(op, rotated(x, rotation, positions, frequencies));
}

// The gradient is the opposite rotation: the same op again, and so it can be differentiated.
static void rotary_backward(sp_op *op) {
    spk_rotation rotation = *(const spk_rotation *)sp_op_attributes(op);
    rotation.inverse = !rotation.inverse;
    sp_tensor *g = sp_op_upstream(op, 0);
    sp_tensor *positions = sp_op_saved(op, SAVED_POSITIONS), *frequencies = sp_op_saved(op, SAVED_FREQUENCIES);
    sp_op *back = spi_differentiable_op_begin("rotary", rotary_backward, SP_TENSORS(g));
    if (!back) return;
    sp_op_add_input(back, frequencies);
    sp_op_add_input(back, positions);
    sp_op_add_grad(op, X, end_rotation(back, g, rotation, positions, frequencies));
}

static bool check_positions(const sp_tensor *positions, const sp_tensor *x) {
    const spi_view *view = &positions->view;
    if (!spi_is_integer(view->dtype))
        return sp_fail("the positions are %s, but must be u8, i32 or i64", sp_dtype_name(view->dtype));
    int64_t batch = x->view.ndim > 2 ? sp_size(x, 0) : 1;
    if (view->ndim == 2 && (view->size[0] == 1 || view->size[0] == batch) && view->size[1] == sp_size(x, -2))
        return true;
    return sp_fail("the positions are %s, but must be [B or 1, N] for an input of %s", SPI_SHAPE_TEXT(positions),
                   SPI_SHAPE_TEXT(x));
}

static bool check_rotation(const sp_tensor *x, const sp_rotary_options *options) {
    int64_t width = options->width;
    if (x->view.ndim < 2) return sp_fail("the input is %s, not [..., N, D]", SPI_SHAPE_TEXT(x));
    if (width < 0 || width % 2 || width > sp_size(x, -1))
        return sp_fail("the width is %" PRId64 ", but must be even and within %s", width, SPI_SHAPE_TEXT(x));
    if (!(options->base > 0 && isfinite(options->base)))
        return sp_fail("the base is %g, but must be finite and above 0", options->base);
    if (!spi_check_float(x, "the input") || (options->positions && !check_positions(options->positions, x)))
        return false;
    const sp_tensor *frequencies = options->frequencies;
    if (frequencies && !spi_same_shape(sp_shape_of(frequencies), SP_SHAPE(width / 2)))
        return sp_fail("the frequencies are %s, but must be [%" PRId64 "], half the width", SPI_SHAPE_TEXT(frequencies),
                       width / 2);
    return !frequencies || spi_check_float(frequencies, "the tensor of frequencies");
}

sp_rotary_options sp_rotary_options_defaults(int64_t width) {
    return (sp_rotary_options){.width = width, .base = 10000};
}

sp_tensor *sp_rotary_with(sp_tensor *x, sp_rotary_options options) {
    sp_op *op = spi_differentiable_op_begin("rotary", rotary_backward, SP_TENSORS(x));
    if (!op) return NULL;
    sp_tensor *positions = options.positions, *frequencies = options.frequencies;
    sp_op_add_input(op, frequencies);
    if (sp_op_wants_grad(op, FREQUENCIES))
        sp_fail("the frequencies want a gradient, which this op does not give; detach them");
    sp_op_add_input(op, positions);
    if (sp_error() || !check_rotation(x, &options)) return sp_op_end(op, NULL);
    spi_note_arguments((double)options.width, (double)options.first, options.base, options.interleaved);
    if (positions) positions = spi_contiguous_as(positions, SP_I64);
    if (frequencies) frequencies = spi_contiguous_as(frequencies, spi_sum_dtype(frequencies->view.dtype));
    spk_rotation rotation = {options.width, options.first, options.base, .interleaved = options.interleaved};
    return end_rotation(op, x, rotation, positions, frequencies);
}

sp_tensor *sp_rotary(sp_tensor *x, int64_t width, int64_t first, double base) {
    return sp_rotary_with(x, (sp_rotary_options){.width = width, .first = first, .base = base});
}
