// The search for the op that made a NaN. It is off inside an op, so it looks only at the outermost ones.
#include "autograd/ops/operands.h"

// Raises an error if x, which may be NULL, holds a NaN. `what` is its place in the op.
static void search(const sp_op *op, sp_tensor *x, const char *what, int position) {
    if (!x || !spi_is_float(x->view.dtype) || sp_error()) return;
    sp_scope scope = spi_op_scope_open(op);
    sp_tensor *any = sp_any(sp_ne(x, x), SP_ALL_AXES);
    bool found = false;
    if (any && spi_download(any->view.device, &found, any->view.memory, 1) && found)
        sp_fail("made a NaN in %s %d, which is %s", what, position, SPI_SHAPE_TEXT(x));
    sp_scope_close(scope);
}

static void observe(const spi_event *event) {
    if (!spi_current_settings()->nan_search) return;
    const sp_op *op = event->op;
    // A view makes nothing, and may show memory that is still to be filled.
    for (int i = 0; event->kind == SPI_FORWARD_ENDS && i < op->output_count; i++) {
        if (op->outputs[i]->storage->serial > op->serial) search(op, op->outputs[i], "output", i);
    }
    for (int i = 0; event->kind == SPI_BACKWARD_ENDS && i < op->input_count; i++) {
        if (op->inputs[i].vertex) search(op, spi_gradient_so_far(&op->inputs[i]), "the gradient of input", i);
    }
}

void sp_use_nan_search(bool on) {
    spi_observe(observe);
    spi_current_settings()->nan_search = on;
}
