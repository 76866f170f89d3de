// Rotary positions.
#include <math.h>

#include "autograd/ops/operands.h"
#include "kernels/rotary.h"

static sp_tensor *rotated(sp_tensor *x, const spk_rotation *rotation) {
    sp_shape shape = sp_shape_of(x);
    int64_t tokens = sp_size(x, -2), width = sp_size(x, -1), heads = shape.ndim > 2 ? sp_size(x, -3) : 1;
    int64_t batch = spi_product(shape.size, shape.ndim - 3);
    sp_dtype dtype = spk_kernel_dtype(x->view.device, x->view.dtype);
    sp_tensor *from = sp_reshape(sp_cast(x, dtype), SP_SHAPE(batch, heads, tokens, width));
    if (from && from->view.stride[3] != 1) from = sp_clone(from);
    sp_tensor *to = spi_empty_heads_like(from, width);
    if (to) spk_kernels_for(x->view.device, dtype).rotary->rotate(rotation, &from->view, &to->view);
    return sp_reshape(sp_cast(to, x->view.dtype), shape);
}

static void rotary_backward(sp_op *op) { sp_op_add_grad(op, 0, rotated(sp_op_upstream(op, 0), sp_op_attributes(op))); }

sp_tensor *sp_rotary(sp_tensor *x, int64_t width, int64_t first, double base) {
    sp_op *op = sp_op_begin("rotary", rotary_backward, SP_TENSORS(x));
    if (!op) return NULL;
    if (x->view.ndim < 2) return spi_op_fail(op, "the input is %s, not [..., N, D]", SPI_SHAPE_TEXT(x));
    if (width < 0 || width % 2 || width > sp_size(x, -1)) {
        return spi_op_fail(op, "the width is %" PRId64 ", but must be even and within %s", width, SPI_SHAPE_TEXT(x));
    }
    if (!(base > 0 && isfinite(base))) return spi_op_fail(op, "the base is %g, but must be finite and above 0", base);
    if (!spi_check_float(x, "the input")) return sp_op_end(op, NULL);
    spi_note_arguments((double)width, (double)first, base);
    sp_op_set_attributes(op, &(spk_rotation){width, first, base, true}, sizeof(spk_rotation));
    return sp_op_end(op, rotated(x, &(spk_rotation){width, first, base, false}));
}
