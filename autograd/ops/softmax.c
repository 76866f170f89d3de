// Softmax, and the fused cross-entropy.
#include "kernels/softmax.h"
#include "autograd/ops/operands.h"
#include "autograd/ops/plain.h"

static bool lacks_kernels(const sp_tensor *x) {
    return x && spi_is_float(sp_dtype_of(x)) && !sp_error() && !spk_kernels_for(x->view.device, x->view.dtype).softmax;
}

// ---- Softmax: the kernels work along the last axis, to which another is swapped unless they take columns ----

typedef struct {
    int axis;
    bool take_log;
    int worked_axis;  // -1; or the axis itself, made positive
} softmax_form;

static spi_view for_kernel(const sp_tensor *x, const softmax_form *form) {
    return form->worked_axis < 0 ? spi_as_rows(x) : spi_around_axis(x, form->worked_axis);
}

// Columns pay if there are enough side by side to fill a vector.
static int axis_to_work_along(const sp_tensor *x, int axis) {
    if (sp_error() || !x->view.ndim || !sp_is_contiguous(x) || (axis = spi_axis(axis, x->view.ndim)) < 0) return -1;
    bool takes_columns = spk_kernels_for(x->view.device, x->view.dtype).softmax->takes_columns;
    return takes_columns && spi_around_axis(x, axis).size[2] >= 16 ? axis : -1;
}

static void softmax_backward(sp_op *op) {
    const softmax_form *form = sp_op_attributes(op);
    sp_tensor *y = sp_op_saved(op, 0);
    sp_tensor *dy = spi_for_kernel(sp_transpose(sp_op_upstream(op, 0), form->axis, form->worked_axis));
    sp_tensor *dx = sp_empty(sp_shape_of(y), y->view.dtype);
    if (!dx) return;
    spi_view rows = for_kernel(y, form);
    spk_kernels_for(rows.device, rows.dtype).softmax->backward(&rows, form->take_log, dy->view.memory, dx->view.memory);
    sp_op_add_grad(op, 0, sp_transpose(dx, form->axis, form->worked_axis));
}

// dx = y (g - sum(g y)), or for the logarithm g - exp(y) sum(g). The input is gone, so no plain form could run.
static void differentiable_softmax_backward(sp_op *op) {
    const softmax_form *form = sp_op_attributes(op);
    sp_dtype dtype = op->inputs->dtype;
    sp_tensor *y = spi_attached_output(op, 0, dtype, sp_transpose(op->saved->tensor, form->axis, form->worked_axis));
    sp_tensor *g = sp_cast(sp_op_upstream(op, 0), spi_sum_dtype(dtype));
    y = sp_cast(y, spi_sum_dtype(dtype));
    sp_tensor *sum = sp_sum(form->take_log ? g : sp_mul(g, y), form->axis);
    if (sp_ndim(y)) sum = sp_unsqueeze(sum, form->axis);
    sp_op_add_grad(op, 0, form->take_log ? sp_sub(g, sp_mul(sp_exp(y), sum)) : sp_mul(y, sp_sub(g, sum)));
}

static sp_tensor *softmax(const char *name, sp_tensor *x, softmax_form form) {
    if (lacks_kernels(x)) {
        sp_scope scope = spi_fallback_begin(name, x);
        return sp_scope_return(scope, spi_plain_softmax(x, form.axis, form.take_log));
    }
    sp_op *op = sp_op_begin(name, softmax_backward, SP_TENSORS(x));
    if (!op) return NULL;
    spi_check_float(x, "the input");
    spi_note_arguments(form.axis);
    form.worked_axis = axis_to_work_along(x, form.axis);
    sp_tensor *swapped = spi_for_kernel(sp_transpose(x, form.axis, form.worked_axis));
    sp_tensor *y = sp_empty(sp_shape_of(swapped), sp_dtype_of(swapped));
    if (!y) return sp_op_end(op, NULL);
    spi_view rows = for_kernel(swapped, &form);
    spk_kernels_for(rows.device, rows.dtype).softmax->forward(&rows, form.take_log, y->view.memory);
    sp_op_save(op, y);
    sp_op_set_differentiable_backward(op, differentiable_softmax_backward);
    sp_op_set_attributes(op, &form, sizeof form);
    return sp_op_end(op, sp_transpose(sp_cast(y, x->view.dtype), form.axis, form.worked_axis));
}

sp_tensor *sp_softmax(sp_tensor *x, int axis) { return softmax("softmax", x, (softmax_form){axis, false, -1}); }
sp_tensor *sp_log_softmax(sp_tensor *x, int axis) { return softmax("log_softmax", x, (softmax_form){axis, true, -1}); }

// ---- Cross-entropy ----

_Static_assert(SP_IGNORE == SPK_IGNORED_TARGET, "the kernels ignore the public value");

static void cross_entropy_backward(sp_op *op) {
    sp_tensor *logits = sp_op_saved(op, 0), *g = sp_op_upstream(op, 0);
    spi_view rows = spi_as_rows(logits);
    spk_cross_entropy loss = {&rows, spi_memory_of(sp_op_saved(op, 1)), spi_memory_of(sp_op_saved(op, 2)),
                              spi_memory_of(sp_op_saved(op, 3)), .state = spi_state_on(rows.device)};
    sp_tensor *dlogits = sp_empty(sp_shape_of(logits), rows.dtype);
    if (dlogits)
        spk_kernels_for(rows.device, rows.dtype)
            .softmax->cross_entropy_backward(&loss, g->view.memory, dlogits->view.memory);
    sp_op_add_grad(op, 0, dlogits);
}

static void plain_cross_entropy(const sp_op *op, sp_tensor *const *inputs, sp_tensor **outputs) {
    (void)op;
    outputs[0] = spi_plain_cross_entropy(inputs[0], inputs[1]);
}

static bool check_targets(const sp_tensor *logits, const sp_tensor *target) {
    if (!spi_check_float(logits, "the logits") || !spi_present(target, "the target")) return false;
    int ndim = logits->view.ndim;
    if (ndim && spi_same_shape(sp_make_shape(ndim - 1, logits->view.size), sp_shape_of(target))) return true;
    return sp_fail("logits of %s and targets of %s: wanted [..., classes] and [...]", SPI_SHAPE_TEXT(logits),
                   SPI_SHAPE_TEXT(target));
}

sp_tensor *sp_cross_entropy(sp_tensor *logits, sp_tensor *target) {
    if (target && spi_is_float(sp_dtype_of(target)))
        return sp_cross_entropy_with(logits, target, sp_cross_entropy_options_defaults());
    if (lacks_kernels(logits)) {
        sp_scope scope = spi_fallback_begin("cross_entropy", logits);
        return sp_scope_return(
            scope, check_targets(logits, target) ? spi_plain_cross_entropy(logits, spi_as_index(target)) : NULL);
    }
    sp_op *op = sp_op_begin("cross_entropy", cross_entropy_backward, SP_TENSORS(logits, target));
    if (!op) return NULL;
    if (!check_targets(logits, target)) return sp_op_end(op, NULL);
    sp_dtype dtype = spi_sum_dtype(logits->view.dtype);
    sp_tensor *statistics = sp_empty(SP_SHAPE(sp_numel(target), 2), dtype), *totals = sp_empty(SP_SHAPE(2), dtype);
    spi_memory state = spi_state_on(logits->view.device);
    logits = spi_for_kernel(logits);
    target = sp_contiguous(spi_as_index(target));
    if (sp_error()) return sp_op_end(op, NULL);

    spi_view rows = spi_as_rows(logits);
    spk_cross_entropy loss = {&rows, target->view.memory, statistics->view.memory, totals->view.memory, .state = state};
    spk_kernels_for(rows.device, rows.dtype).softmax->cross_entropy(&loss);
    spi_after_checking_kernel(rows.device);
    sp_op_set_plain_form(op, plain_cross_entropy);
    sp_op_save_input(op, 0, logits);
    sp_op_save_input(op, 1, target);
    sp_op_save(op, statistics);
    sp_op_save(op, totals);
    return sp_op_end(op, sp_select(totals, 0, 0));
}
