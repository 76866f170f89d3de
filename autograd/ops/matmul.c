// matmul: the shapes, and the tape.
#include "autograd/ops/product.h"

static void matmul_backward(sp_op *op) {
    sp_tensor *g = sp_op_upstream(op, 0);
    sp_dtype dtype = g->view.dtype;
    if (sp_op_wants_grad(op, 0)) spi_multiply_into_grad(op, 0, g, spi_transposed(spi_saved_factor(op, 1, dtype)));
    if (sp_op_wants_grad(op, 1)) spi_multiply_into_grad(op, 1, spi_transposed(spi_saved_factor(op, 0, dtype)), g);
}

static void differentiable_matmul_backward(sp_op *op) {
    sp_tensor *g = sp_op_upstream(op, 0);
    sp_dtype dtype = g->view.dtype;
    if (sp_op_wants_grad(op, 0)) sp_op_add_grad(op, 0, sp_matmul(g, spi_transposed(spi_saved_factor(op, 1, dtype))));
    if (sp_op_wants_grad(op, 1)) sp_op_add_grad(op, 1, sp_matmul(spi_transposed(spi_saved_factor(op, 0, dtype)), g));
}

// [m, k] x [k, n], or the same with one batch axis on both.
static sp_tensor *plain_product(sp_tensor *a, sp_tensor *b) {
    sp_dtype dtype = spi_product_dtype(SP_TENSORS(a, b));
    sp_op *op = sp_op_begin("matmul", matmul_backward, SP_TENSORS(a, b));
    if (!op) return NULL;
    sp_shape shape = sp_shape_of(a);
    shape.size[shape.ndim - 1] = sp_size(b, -1);
    sp_tensor *left = spi_cast_cached(a, dtype), *right = spi_cast_cached(b, dtype), *out = sp_empty(shape, dtype);
    spi_multiply(left, right, NULL, NULL, out);
    sp_op_set_differentiable_backward(op, differentiable_matmul_backward);
    spi_save_factor(op, a, left, sp_op_wants_grad(op, 1));
    spi_save_factor(op, b, right, sp_op_wants_grad(op, 0));
    return sp_op_end(op, out);
}

// x [..., rows, columns] with its batch axes broadcast to `batch`, and then made one.
static sp_tensor *with_one_batch_axis(sp_tensor *x, sp_shape batch) {
    int64_t count = spi_checked_numel(batch), rows = sp_size(x, -2), columns = sp_size(x, -1);
    batch.size[batch.ndim++] = rows;
    batch.size[batch.ndim++] = columns;
    return sp_reshape(sp_expand(x, batch), SP_SHAPE(count, rows, columns));
}

// Checks the shapes, and finds those of the batch and of the result.
static bool product_shape(const sp_tensor *a, const sp_tensor *b, sp_shape *batch, sp_shape *shape) {
    sp_shape left = sp_shape_of(a), right = sp_shape_of(b);
    const char *mismatch = NULL;
    if (!left.ndim || !right.ndim) {
        mismatch = "each needs at least one axis";
    } else if (left.size[left.ndim - 1] != right.size[right.ndim > 1 ? right.ndim - 2 : 0]) {
        mismatch = "inner sizes differ";
    } else if (!spi_broadcast(sp_make_shape((int)spi_max(left.ndim - 2, 0), left.size),
                              sp_make_shape((int)spi_max(right.ndim - 2, 0), right.size), batch)) {
        mismatch = "batch sizes do not broadcast";
    } else if (!spi_is_float(spi_promote(a->view.dtype, b->view.dtype))) {
        mismatch = "neither is of a float dtype";
    }
    if (mismatch) return sp_fail("matmul: %s x %s: %s", SPI_SHAPE_TEXT(a), SPI_SHAPE_TEXT(b), mismatch);
    *shape = *batch;
    if (left.ndim > 1) shape->size[shape->ndim++] = left.size[left.ndim - 2];
    if (right.ndim > 1) shape->size[shape->ndim++] = right.size[right.ndim - 1];
    return true;
}

sp_tensor *sp_matmul(sp_tensor *a, sp_tensor *b) {
    sp_shape batch, shape;
    if (!spi_present(a, "matmul: input 0") || !spi_present(b, "matmul: input 1") ||
        !product_shape(a, b, &batch, &shape)) {
        return NULL;
    }
    if (a->view.ndim == 2 && b->view.ndim == 2) return plain_product(a, b);
    sp_scope scope = sp_scope_open();
    if (b->view.ndim <= 2) {
        // All of a's leading axes are rows of one product.
        a = sp_reshape(a, SP_SHAPE(spi_product(a->view.size, a->view.ndim - 1), b->view.size[0]));
        if (b->view.ndim == 1) b = sp_unsqueeze(b, 1);
    } else {
        a = with_one_batch_axis(a->view.ndim == 1 ? sp_unsqueeze(a, 0) : a, batch);
        b = with_one_batch_axis(b, batch);
    }
    return sp_scope_return(scope, sp_reshape(plain_product(a, b), shape));
}
