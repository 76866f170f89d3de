#include "autograd/ops/operands.h"

sp_scope spi_composite_begin(const char *name, const sp_tensor *x) {
    sp_scope scope = spi_scope_open_opaque(name);
    if (spi_present(x, "the input")) spi_current_settings()->device = x->view.device;
    return scope;
}

sp_scope spi_fallback_begin(const char *name, const sp_tensor *x) {
    spi_note_fallback(name);
    return spi_composite_begin(name, x);
}

sp_op *spi_differentiable_op_begin(const char *name, void (*backward)(sp_op *op), sp_tensors inputs) {
    sp_op *op = sp_op_begin(name, backward, inputs);
    if (op) sp_op_set_differentiable_backward(op, backward);
    return op;
}

bool spi_check_float(const sp_tensor *x, const char *what) {
    if (!spi_present(x, what)) return false;
    return spi_is_float(x->view.dtype) ||
           sp_fail("%s is %s, but must be of a float dtype", what, sp_dtype_name(x->view.dtype));
}

void spi_store(sp_tensor *out, sp_tensor *source, bool accumulate) {
    if (accumulate) {
        spi_map(SPK_OP_add, out, out, source);
    } else {
        spi_map(SPK_OP_copy, out, source, NULL);
    }
}

sp_tensor *spi_contiguous_as(sp_tensor *x, sp_dtype dtype) {
    if (!spi_present(x, "a tensor")) return NULL;
    return x->view.dtype == dtype && spi_view_is_contiguous(&x->view) ? x : spi_copy_as(x, dtype);
}

sp_tensor *spi_for_kernel(sp_tensor *x) {
    return spi_contiguous_as(x, spk_kernel_dtype(sp_device_of(x), sp_dtype_of(x)));
}

spi_view spi_as_rows(const sp_tensor *x) {
    spi_view view = x->view;
    int leading = view.ndim ? view.ndim - 1 : 0;
    spi_view_set_contiguous(&view, SP_SHAPE(spi_product(view.size, leading), view.ndim ? view.size[leading] : 1));
    return view;
}

spi_view spi_around_axis(const sp_tensor *x, int axis) {
    spi_view view = x->view;
    int64_t before = spi_product(view.size, axis), after = spi_product(view.size + axis + 1, view.ndim - axis - 1);
    spi_view_set_contiguous(&view, SP_SHAPE(before, view.size[axis], after));
    return view;
}

sp_tensor *spi_empty_heads_like(const sp_tensor *x, int64_t width) {
    if (!spi_present(x, "a tensor")) return NULL;
    const int64_t *size = x->view.size;
    if (x->view.stride[1] >= x->view.stride[2])
        return sp_empty(SP_SHAPE(size[0], size[1], size[2], width), x->view.dtype);
    return sp_transpose(sp_empty(SP_SHAPE(size[0], size[2], size[1], width), x->view.dtype), 1, 2);
}

sp_tensor *spi_as_index(sp_tensor *index) {
    sp_dtype dtype = sp_dtype_of(index);
    if (!spi_is_integer(dtype)) return sp_fail("the indices are %s, but must be u8, i32 or i64", sp_dtype_name(dtype));
    return sp_cast(index, SP_I64);
}
