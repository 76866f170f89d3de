// LayerNorm and RMSNorm.
#include <math.h>

#include "autograd/ops/operands.h"
#include "kernels/norm.h"

enum { X, WEIGHT, BIAS };

typedef struct {
    spk_normalisation norm;  // its pointers, but for x, are into saved tensors
    bool mixed;
} norm_call;

// The kernel adds straight into a gradient of its own dtype. For any other it fills a spare, which is added afterwards.
static sp_tensor *gradient_for(sp_op *op, int input, sp_dtype dtype, spk_gradient *gradient) {
    if (!sp_op_wants_grad(op, input)) return NULL;
    sp_tensor *grad = op->inputs[input].dtype == dtype ? sp_op_grad_buffer(op, input, &gradient->accumulate)
                                                       : sp_empty(sp_op_input_shape(op, input), dtype);
    gradient->data = spi_data_of(grad);
    return grad;
}

static void norm_backward(sp_op *op) {
    norm_call call = *(const norm_call *)sp_op_attributes(op);
    spi_view x = spi_as_rows(sp_op_saved(op, 0));
    call.norm.x = &x;
    sp_tensor *upstream = spi_for_kernel(sp_op_upstream(op, 0)), *grads[3];
    spk_gradient to[3] = {{NULL, false}};
    for (int input = X; input <= BIAS; input++)
        grads[input] = gradient_for(op, input, input == X ? x.dtype : spi_sum_dtype(x.dtype), &to[input]);
    // In a residual stream the next op back is a Linear.
    call.norm.rounded = call.mixed ? spi_room_for_cast(grads[X]) : NULL;
    if (sp_error()) return;
    spi_view dy = spi_as_rows(upstream);
    spk_norm(x.device, x.dtype)->backward(&call.norm, &dy, to[X], to[WEIGHT], to[BIAS]);
    for (int input = X; input <= BIAS; input++) {
        if (grads[input] && grads[input] != op->inputs[input].buffer) sp_op_add_grad(op, input, grads[input]);
    }
}

static sp_tensor *per_feature(sp_tensor *vector, const char *what, const sp_tensor *x, sp_dtype dtype) {
    if (!vector) return NULL;
    if (spi_same_shape(sp_shape_of(vector), SP_SHAPE(sp_size(x, -1)))) return spi_contiguous_as(vector, dtype);
    return sp_fail("a %s of %s for an input of %s", what, SPI_SHAPE_TEXT(vector), SPI_SHAPE_TEXT(x));
}

// Under mixed precision the result is of `mixed_dtype`.
static sp_tensor *normalise(bool centred, sp_tensor *x, sp_tensor *weight, sp_tensor *bias, double eps,
                            sp_dtype mixed_dtype) {
    bool mixed = spi_current_settings()->mixed_precision;
    sp_op *op = sp_op_begin(centred ? "layer_norm" : "rms_norm", norm_backward, SP_TENSORS(x));
    if (!op) return NULL;
    sp_op_add_input(op, weight);
    sp_op_add_input(op, bias);
    if (!x->view.ndim) return spi_op_fail(op, "the input has no axis");
    if (!(eps >= 0 && isfinite(eps))) return spi_op_fail(op, "eps is %g, but must be finite and at least 0", eps);
    spi_check_float(x, "the input");
    sp_dtype dtype = spi_product_dtype(SP_TENSORS(x, weight, bias)), sum_dtype = spi_sum_dtype(dtype);
    if (mixed && dtype != SP_F64) dtype = mixed_dtype;

    weight = per_feature(weight, "weight", x, sum_dtype);
    bias = per_feature(bias, "bias", x, sum_dtype);
    x = spi_for_kernel(dtype == SP_F64 ? sp_cast(x, SP_F64) : x);
    if (!x) return sp_op_end(op, NULL);
    spi_view rows = spi_as_rows(x);
    sp_tensor *statistics = sp_empty(SP_SHAPE(rows.size[0], 2), sum_dtype);
    sp_tensor *y = sp_empty(sp_shape_of(x), spk_kernel_dtype(rows.device, dtype));
    void *rounded = mixed ? spi_room_for_cast(y) : NULL;
    if (sp_error()) return sp_op_end(op, NULL);

    spk_normalisation norm = {&rows,  spi_data_of(weight), spi_data_of(bias), centred, eps, statistics->view.data,
                              rounded};
    spi_view y_rows = spi_as_rows(y);
    spk_norm(rows.device, rows.dtype)->forward(&norm, &y_rows);
    norm.bias = NULL;  // the backward pass does not read it
    sp_op_set_attributes(op, &(norm_call){norm, mixed}, sizeof(norm_call));
    sp_op_save(op, x);
    sp_op_save(op, weight);
    sp_op_save(op, statistics);
    return sp_op_end(op, sp_cast(y, dtype));
}

sp_tensor *sp_apply_layer_norm(sp_tensor *x, sp_tensor *weight, sp_tensor *bias, double eps) {
    return normalise(true, x, weight, bias, eps, SP_F32);
}

sp_tensor *spi_layer_norm_for_matmul(sp_tensor *x, sp_tensor *weight, sp_tensor *bias, double eps) {
    return normalise(true, x, weight, bias, eps, SP_BF16);
}

sp_tensor *sp_apply_rms_norm(sp_tensor *x, sp_tensor *weight, double eps) {
    return normalise(false, x, weight, NULL, eps, SP_F32);
}
