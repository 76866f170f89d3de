#include "autograd/ops/product.h"

#include "kernels/matmul.h"

sp_tensor *spi_as_matrix(sp_tensor *x) {
    return x ? sp_reshape(x, SP_SHAPE(spi_product(x->view.size, x->view.ndim - 1), sp_size(x, -1))) : NULL;
}

sp_shape spi_linear_shape(const sp_tensor *x, const sp_tensor *weight, const sp_tensor *bias) {
    sp_shape shape = sp_shape_of(x);
    if (!spi_present(weight, "the weight")) return shape;
    if (weight->view.ndim != 2 || !shape.ndim || shape.size[shape.ndim - 1] != weight->view.size[1]) {
        sp_fail("an input of %s and a weight of %s: wanted [..., in] and [out, in]", SPI_SHAPE_TEXT(x),
                SPI_SHAPE_TEXT(weight));
    } else if (bias && !spi_same_shape(sp_shape_of(bias), SP_SHAPE(weight->view.size[0]))) {
        sp_fail("a bias of %s for a weight of %s", SPI_SHAPE_TEXT(bias), SPI_SHAPE_TEXT(weight));
    } else if (spi_check_float(weight, "the weight")) {
        shape.size[shape.ndim - 1] = weight->view.size[0];
    }
    return shape;
}

// x [m, n] or [batch, m, n] as the kernel takes it: three axes, and row-major or column-major. Copies if need be.
static bool kernel_matrix(sp_tensor *x, sp_dtype dtype, spi_view *view) {
    x = sp_cast(x, dtype);
    if (!x) return false;
    *view = x->view;
    if (view->ndim == 2) spi_view_expand(view, SP_SHAPE(1, view->size[0], view->size[1]));
    for (int along = 2; along >= 1; along--) {
        int across = 3 - along;
        int64_t run = spi_max(view->size[along], 1);
        if (view->size[along] > 1 && view->stride[along] != 1) continue;
        if (view->size[across] > 1 && view->stride[across] < run) continue;
        view->stride[along] = 1;
        if (view->size[across] <= 1) view->stride[across] = run;
        return true;
    }
    x = sp_clone(x);
    if (x) spi_view_set_contiguous(view, spi_view_shape(view));
    view->memory = spi_memory_of(x);
    return x;
}

void spi_multiply(sp_tensor *a, sp_tensor *b, sp_tensor *bias, sp_tensor *addend, sp_tensor *out) {
    if (sp_error()) return;
    sp_dtype dtype = spk_factor_dtype(a->view.device, a->view.dtype);
    bool direct = out->view.dtype == dtype || out->view.dtype == spi_sum_dtype(dtype);
    sp_tensor *result = direct ? out : sp_empty(sp_shape_of(out), spi_sum_dtype(dtype));
    if (bias) bias = spi_contiguous_as(bias, sp_dtype_of(result));
    if (addend && direct) addend = spi_contiguous_as(addend, sp_dtype_of(result));
    spi_view left, right;
    if (!kernel_matrix(a, dtype, &left) || !kernel_matrix(b, dtype, &right)) return;
    spi_view product = result->view;
    spi_view_set_contiguous(&product, SP_SHAPE(left.size[0], left.size[1], right.size[2]));
    spk_kernels_for(left.device, dtype)
        .matmul->multiply(
            &(spk_product){&left, &right, &product, spi_memory_of(bias), spi_memory_of(direct ? addend : NULL)});
    if (!direct) spi_map(addend ? SPK_OP_add : SPK_OP_copy, out, result, addend);
}

void spi_multiply_into_grad(sp_op *op, int input, sp_tensor *a, sp_tensor *b) {
    bool accumulate = false;
    sp_tensor *grad = sp_op_grad_buffer(op, input, &accumulate);
    if (grad) spi_multiply(a, b, NULL, accumulate ? grad : NULL, grad);
}

// A parameter is saved itself, so that a write to it is noticed, and its bf16 copy is looked up again. Anything else is
// saved as it was cast, which takes less memory.
void spi_save_factor(sp_op *op, sp_tensor *given, sp_tensor *cast, bool needed) {
    sp_tensor *saved = !needed ? NULL : given->storage->bf16_thread && !given->storage->is_exposed ? given : cast;
    int input = spi_op_find_input(op, given);
    if (input >= 0) sp_op_save_input(op, input, saved);
    if (input < 0) sp_op_save(op, saved);
}

sp_tensor *spi_saved_factor(const sp_op *op, int position, sp_dtype dtype) {
    sp_tensor *factor = sp_op_saved(op, position);
    return sp_requires_grad(factor) ? sp_cast(factor, dtype) : spi_cast_cached(factor, dtype);
}
