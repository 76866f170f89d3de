#include "autograd/ops/channels_last.h"

#include "autograd/ops/operands.h"

static spi_view with_channels_last(spi_view view) {
    int64_t stride = view.size[1];
    for (int axis = view.ndim - 1; axis > 1; axis--) view.stride[axis] = stride, stride *= view.size[axis];
    view.stride[0] = stride, view.stride[1] = 1;
    return view;
}

bool spi_is_channels_last(const sp_tensor *x) {
    spi_view wanted = with_channels_last(x->view);
    for (int axis = 0; axis < wanted.ndim; axis++) {
        if (wanted.size[axis] != 1 && wanted.stride[axis] != x->view.stride[axis]) return false;
    }
    return true;
}

sp_tensor *spi_empty_channels_last(sp_shape shape, sp_dtype dtype) {
    sp_tensor *x = sp_empty(shape, dtype);
    if (!x || shape.ndim < 3) return x;
    x->view = with_channels_last(x->view);
    x->storage->holds_images = true;
    return x;
}

sp_tensor *spi_empty_like(sp_shape shape, sp_dtype dtype, sp_tensors operands) {
    for (int i = 0; i < operands.count; i++) {
        const sp_tensor *x = operands.items[i];
        if (x && spi_is_image(x) && x->view.ndim == shape.ndim) return spi_empty_channels_last(shape, dtype);
    }
    return sp_empty(shape, dtype);
}

sp_tensor *spi_channels_last_as(sp_tensor *x, sp_dtype dtype) {
    if (!spi_present(x, "a tensor")) return NULL;
    if (x->view.dtype == dtype && spi_is_channels_last(x)) return x;
    sp_op *op = spi_differentiable_op_begin(x->view.dtype == dtype ? "channels_last" : "cast", spi_pass_gradient,
                                            SP_TENSORS(x));
    if (!op) return NULL;
    sp_tensor *copy = spi_empty_channels_last(sp_shape_of(x), dtype);
    spi_store(copy, x, false);
    return sp_op_end(op, copy);
}

static void to_end_backward(sp_op *op) { sp_op_add_grad(op, 0, spi_as_images(sp_op_upstream(op, 0))); }

sp_tensor *spi_channels_to_end(sp_tensor *x) {
    sp_op *op = spi_differentiable_op_begin("permute", to_end_backward, SP_TENSORS(x));
    if (!op) return NULL;
    sp_shape axes = {.ndim = sp_ndim(x)};
    for (int axis = 1; axis < axes.ndim; axis++) axes.size[axis] = axis + 1 < axes.ndim ? axis + 1 : 1;
    return sp_op_end(op, sp_permute(x, axes));
}

sp_tensor *spi_channels_from_end(sp_tensor *x) {
    sp_shape axes = {.ndim = sp_ndim(x)};
    for (int axis = 1; axis < axes.ndim; axis++) axes.size[axis] = axis == 1 ? axes.ndim - 1 : axis - 1;
    return sp_permute(x, axes);
}

sp_tensor *spi_as_images(sp_tensor *x) {
    if (x && x->view.ndim > 2 && sp_is_contiguous(x)) x->storage->holds_images = true;
    return spi_channels_from_end(x);
}
