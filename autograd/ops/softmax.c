// Softmax and the losses.
#include "kernels/softmax.h"
#include "autograd/ops/operands.h"

// ---- Softmax: the kernels work along the last axis, to which another is first swapped ----

typedef struct {
    int axis;
    bool take_log;
} softmax_form;

static void softmax_backward(sp_op *op) {
    const softmax_form *form = sp_op_attributes(op);
    sp_tensor *y = sp_op_saved(op, 0);
    sp_tensor *dy = spi_for_kernel(sp_transpose(sp_op_upstream(op, 0), form->axis, -1));
    sp_tensor *dx = sp_empty(sp_shape_of(y), y->view.dtype);
    if (!dx) return;
    spi_view rows = spi_as_rows(y);
    spk_softmax(rows.device, rows.dtype)->backward(&rows, form->take_log, dy->view.data, dx->view.data);
    sp_op_add_grad(op, 0, sp_transpose(dx, form->axis, -1));
}

static sp_tensor *softmax(const char *name, sp_tensor *x, softmax_form form) {
    sp_op *op = sp_op_begin(name, softmax_backward, SP_TENSORS(x));
    if (!op) return NULL;
    spi_check_float(x, "the input");
    sp_tensor *swapped = spi_for_kernel(sp_transpose(x, form.axis, -1));
    sp_tensor *y = sp_empty(sp_shape_of(swapped), sp_dtype_of(swapped));
    if (!y) return sp_op_end(op, NULL);
    spi_view rows = spi_as_rows(swapped);
    spk_softmax(rows.device, rows.dtype)->forward(&rows, form.take_log, y->view.data);
    sp_op_save(op, y);
    sp_op_set_attributes(op, &form, sizeof form);
    return sp_op_end(op, sp_transpose(sp_cast(y, x->view.dtype), form.axis, -1));
}

sp_tensor *sp_softmax(sp_tensor *x, int axis) { return softmax("softmax", x, (softmax_form){axis, false}); }
sp_tensor *sp_log_softmax(sp_tensor *x, int axis) { return softmax("log_softmax", x, (softmax_form){axis, true}); }

// ---- Losses ----

_Static_assert(SP_IGNORE == SPK_IGNORED_TARGET, "the kernels ignore the public value");

static void cross_entropy_backward(sp_op *op) {
    sp_tensor *logits = sp_op_saved(op, 0), *g = sp_op_upstream(op, 0);
    spi_view rows = spi_as_rows(logits);
    spk_cross_entropy loss = {&rows, sp_data(sp_op_saved(op, 1)), spi_data_of(sp_op_saved(op, 2)),
                              spi_data_of(sp_op_saved(op, 3)), spi_state_on(rows.device)};
    sp_tensor *dlogits = sp_empty(sp_shape_of(logits), rows.dtype);
    if (dlogits) spk_softmax(rows.device, rows.dtype)->cross_entropy_backward(&loss, g->view.data, dlogits->view.data);
    sp_op_add_grad(op, 0, dlogits);
}

sp_tensor *sp_cross_entropy(sp_tensor *logits, sp_tensor *target) {
    sp_op *op = sp_op_begin("cross_entropy", cross_entropy_backward, SP_TENSORS(logits, target));
    if (!op) return NULL;
    if (!logits->view.ndim ||
        !spi_same_shape(sp_make_shape(logits->view.ndim - 1, logits->view.size), sp_shape_of(target))) {
        return spi_op_fail(op, "logits of %s and targets of %s: wanted [..., classes] and [...]",
                           SPI_SHAPE_TEXT(logits), SPI_SHAPE_TEXT(target));
    }
    spi_check_float(logits, "the logits");
    sp_dtype dtype = spi_sum_dtype(logits->view.dtype);
    sp_tensor *log_sums = sp_empty(sp_shape_of(target), dtype), *totals = sp_empty(SP_SHAPE(2), dtype);
    spi_device_state *state = spi_state_on(logits->view.device);
    logits = spi_for_kernel(logits);
    target = sp_contiguous(spi_as_index(target));
    if (sp_error()) return sp_op_end(op, NULL);

    spi_view rows = spi_as_rows(logits);
    spk_cross_entropy loss = {&rows, target->view.data, log_sums->view.data, totals->view.data, state};
    spk_softmax(rows.device, rows.dtype)->cross_entropy(&loss);
    spi_after_checking_kernel(rows.device);
    sp_op_save(op, logits);
    sp_op_save(op, target);
    sp_op_save(op, log_sums);
    sp_op_save(op, totals);
    return sp_op_end(op, sp_select(totals, 0, 0));
}

sp_tensor *sp_mse(sp_tensor *prediction, sp_tensor *target) {
    sp_scope scope = spi_composite_begin("mse", prediction);
    if (spi_present(target, "the target") && !spi_same_shape(sp_shape_of(prediction), sp_shape_of(target))) {
        sp_fail("a prediction of %s and a target of %s", SPI_SHAPE_TEXT(prediction), SPI_SHAPE_TEXT(target));
    }
    sp_tensor *difference = sp_sub(sp_cast(prediction, spi_sum_dtype(sp_dtype_of(prediction))), target);
    return sp_scope_return(scope, sp_mean(sp_mul(difference, difference), SP_ALL_AXES));
}
