// LayerNorm and RMSNorm.
#include "kernels/norm.h"
#include "autograd/ops/operands.h"
#include "autograd/ops/plain.h"

enum { X, WEIGHT, BIAS };

typedef struct {
    bool centred, mixed;
    double eps;
} norm_call;

enum { SAVED_X, SAVED_WEIGHT, SAVED_STATISTICS };

// The kernel adds straight into a gradient of its own dtype. For any other it fills a spare, which is added afterwards.
static sp_tensor *gradient_for(sp_op *op, int input, sp_dtype dtype, spk_gradient *gradient) {
    if (!sp_op_wants_grad(op, input)) return NULL;
    sp_tensor *grad = op->inputs[input].dtype == dtype ? sp_op_grad_buffer(op, input, &gradient->accumulate)
                                                       : sp_empty(sp_op_input_shape(op, input), dtype);
    gradient->memory = spi_memory_of(grad);
    return grad;
}

// A gradient so far that someone else holds too cannot be added to in place, but the kernel can read it in passing.
static sp_tensor *take_addend(sp_op *op) {
    const sp_tensor *sum = spi_gradient_so_far(&op->inputs[X]);
    bool fits = sum && sum->view.dtype == SP_F32 && spi_view_is_contiguous(&sum->view) &&
                (uintptr_t)spi_address(sum->view.memory) % 16 == 0;
    return fits ? spi_take_gradient_so_far(&op->inputs[X]) : NULL;
}

static void norm_backward(sp_op *op) {
    norm_call call = *(const norm_call *)sp_op_attributes(op);
    spi_view x = spi_as_rows(sp_op_saved(op, SAVED_X));
    spk_normalisation norm = {&x, spi_memory_of(sp_op_saved(op, SAVED_WEIGHT)), .centred = call.centred, call.eps,
                              spi_memory_of(sp_op_saved(op, SAVED_STATISTICS))};
    sp_tensor *upstream = spi_for_kernel(sp_op_upstream(op, 0)), *grads[3];
    spk_gradient to[3] = {{{NULL, 0}, false}};
    for (int input = X; input <= BIAS; input++)
        grads[input] = gradient_for(op, input, input == X ? x.dtype : spi_sum_dtype(x.dtype), &to[input]);
    // In a residual stream the next op back is a Linear.
    if (call.mixed) norm.rounded = spi_prepare_cast(grads[X]);
    if (norm.rounded.buffer && !to[X].accumulate) norm.addend = spi_memory_of(take_addend(op));
    if (sp_error()) return;
    spi_view dy = spi_as_rows(upstream);
    spk_kernels_for(x.device, x.dtype).norm->backward(&norm, &dy, to[X], to[WEIGHT], to[BIAS]);
    for (int input = X; input <= BIAS; input++) {
        if (grads[input] && grads[input] != op->inputs[input].buffer) sp_op_add_grad(op, input, grads[input]);
    }
}

static void plain_form(const sp_op *op, sp_tensor *const *inputs, sp_tensor **outputs) {
    const norm_call *call = sp_op_attributes(op);
    outputs[0] = spi_plain_norm(call->centred, inputs[X], inputs[WEIGHT], inputs[BIAS], call->eps);
}

static bool check_per_feature(const sp_tensor *vector, const char *what, const sp_tensor *x) {
    return !vector || spi_same_shape(sp_shape_of(vector), SP_SHAPE(sp_size(x, -1))) ||
           sp_fail("a %s of %s for an input of %s", what, SPI_SHAPE_TEXT(vector), SPI_SHAPE_TEXT(x));
}

static bool check_arguments(const sp_tensor *x, const sp_tensor *weight, const sp_tensor *bias, double eps) {
    if (!spi_check_float(x, "the input")) return false;
    if (!x->view.ndim) return sp_fail("the input has no axis");
    return spi_check_real("eps", eps, 0) && check_per_feature(weight, "weight", x) &&
           check_per_feature(bias, "bias", x);
}

sp_tensor *spi_normalise(bool centred, sp_tensor *x, sp_tensor *weight, sp_tensor *bias, double eps, bool autocast) {
    const char *name = centred ? "layer_norm" : "rms_norm";
    bool mixed = spi_current_settings()->mixed_precision;
    sp_dtype dtype = spi_product_dtype(SP_TENSORS(x, weight, bias)), sum_dtype = spi_sum_dtype(dtype);
    if (mixed && !autocast) dtype = sum_dtype;
    if (x && !sp_error() && !spk_kernels_for(x->view.device, sum_dtype).norm) {
        sp_scope scope = spi_fallback_begin(name, x);
        x = check_arguments(x, weight, bias, eps) ? spi_plain_norm(centred, x, weight, bias, eps) : NULL;
        return sp_scope_return(scope, sp_cast(x, dtype));
    }
    sp_op *op = sp_op_begin(name, norm_backward, SP_TENSORS(x));
    if (!op) return NULL;
    sp_op_add_input(op, weight);
    sp_op_add_input(op, bias);
    if (!check_arguments(x, weight, bias, eps)) return sp_op_end(op, NULL);

    spi_note_arguments(eps);
    if (weight) weight = spi_contiguous_as(weight, sum_dtype);
    if (bias) bias = spi_contiguous_as(bias, sum_dtype);
    x = spi_for_kernel(dtype == SP_F64 ? sp_cast(x, SP_F64) : x);
    if (!x) return sp_op_end(op, NULL);
    spi_view rows = spi_as_rows(x);
    sp_tensor *statistics = sp_empty(SP_SHAPE(rows.size[0], SPK_NORM_STATISTICS), sum_dtype);
    sp_tensor *y = sp_empty(sp_shape_of(x), spk_kernel_dtype(rows.device, dtype));
    spi_memory rounded = spi_prepare_cast(mixed ? y : NULL);
    if (sp_error()) return sp_op_end(op, NULL);

    spk_normalisation norm = {&rows, spi_memory_of(weight),   spi_memory_of(bias), centred,
                              eps,   statistics->view.memory, .rounded = rounded};
    spi_view y_rows = spi_as_rows(y);
    spk_kernels_for(rows.device, rows.dtype).norm->forward(&norm, &y_rows);
    sp_op_set_attributes(op, &(norm_call){centred, mixed, eps}, sizeof(norm_call));
    sp_op_save_input(op, X, x);
    sp_op_save_input(op, WEIGHT, weight);
    sp_op_save(op, statistics);
    sp_op_save_input(op, BIAS, NULL);
    sp_op_set_plain_form(op, plain_form);
    return sp_op_end(op, sp_cast(y, dtype));
}

sp_tensor *sp_apply_layer_norm(sp_tensor *x, sp_tensor *weight, sp_tensor *bias, double eps) {
    return spi_normalise(true, x, weight, bias, eps, false);
}

sp_tensor *sp_apply_rms_norm(sp_tensor *x, sp_tensor *weight, double eps) {
    return spi_normalise(false, x, weight, NULL, eps, false);
}
