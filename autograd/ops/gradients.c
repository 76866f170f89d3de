// The calls that start a backward pass or set a gradient, and the sums that such a pass makes, in place where it can.
#include "autograd/ops/operands.h"

// ---- Sums ----

static void replace(sp_tensor **sum, sp_tensor *value) {
    if (!value) return;
    sp_retain(value);
    sp_release(*sum);
    *sum = value;
}

// A first gradient is taken as it is. Sums are made in `dtype`.
static void add_to(sp_tensor **sum, sp_tensor *grad, sp_dtype dtype) {
    if (!*sum) {
        replace(sum, grad);
    } else if (spi_is_private(*sum) && (*sum)->view.dtype == dtype) {
        spi_store(*sum, grad, true);
    } else if (grad) {
        sp_tensor *total = sp_empty(sp_shape_of(grad), dtype);
        spi_map(SPK_OP_add, total, *sum, grad);
        replace(sum, sp_error() ? NULL : total);
    }
}

static void add(sp_tensor **sum, sp_tensor *grad, const spi_edge *input) {
    sp_scope scope = sp_scope_open();
    sp_use_grad(false);
    sp_use_device(input->device);
    grad = spi_sum_to_shape(sp_to_device(grad->tape ? sp_detach(grad) : grad, input->device), input->shape);
    if (grad && grad->view.dtype != spi_gradient_dtype(input) && !*sum) grad = sp_cast(grad, input->dtype);
    add_to(sum, grad, spi_gradient_dtype(input));
    sp_scope_close(scope);
}

static void add_to_leaf(sp_tensor *x, sp_tensor *sum) {
    if (spi_current_grad(x)) {
        add_to(&spi_leaf_of(x)->grad, sum, x->view.dtype);
    } else if (!sp_error()) {
        // Clipping writes to a leaf's gradient, so it is a copy unless nothing else holds it.
        if (!spi_is_private(sum) || sum->view.dtype != x->view.dtype) sum = spi_copy_as(sum, x->view.dtype);
        sp_retain(sum);
        spi_leaf_adopt_grad(x, sum);
    }
}

static const spi_gradient_sums sums_in_place = {add, add_to_leaf};

// ---- The public calls ----

static bool check_start(sp_tensors outputs, sp_tensors upstreams) {
    if (outputs.count != upstreams.count)
        return sp_fail("%d outputs but %d upstream gradients", outputs.count, upstreams.count);
    if (!spi_present(outputs.items, "the list of outputs") || !spi_present(upstreams.items, "the list of upstreams"))
        return false;
    bool any_wanted = false;
    for (int i = 0; i < outputs.count; i++) {
        sp_tensor *output = outputs.items[i], *upstream = upstreams.items[i];
        if (!spi_present(output, "an output") || !spi_present(upstream, "an upstream gradient")) return false;
        if (!spi_same_shape(sp_shape_of(output), sp_shape_of(upstream)) ||
            output->view.device != upstream->view.device) {
            return sp_fail("an output is %s on %s, but its upstream gradient is %s on %s", SPI_SHAPE_TEXT(output),
                           sp_device_name(output->view.device), SPI_SHAPE_TEXT(upstream),
                           sp_device_name(upstream->view.device));
        }
        any_wanted |= sp_requires_grad(output);
    }
    return any_wanted ||
           sp_fail("nothing behind this result wants a gradient: were gradients off, or is all of it frozen?");
}

bool sp_backward_from(sp_tensors outputs, sp_tensors upstreams) {
    sp_scope scope = sp_scope_open_named("backward");
    if (check_start(outputs, upstreams)) spi_walk_back(outputs, upstreams, &sums_in_place);
    sp_scope_close(scope);
    if (sp_error()) ++*spi_failure_count();
    return !sp_error();
}

bool sp_backward(sp_tensor *loss) {
    sp_scope scope = sp_scope_open();
    sp_tensor *one = NULL;
    if (spi_present(loss, "backward: the loss") && sp_numel(loss) != 1) {
        sp_fail("backward: the loss is %s, not one value; reduce it, or use sp_backward_from", SPI_SHAPE_TEXT(loss));
    } else if (!sp_error()) {
        sp_use_device(loss->view.device);
        one = sp_full(sp_shape_of(loss), 1, loss->view.dtype);
    }
    sp_backward_from(SP_TENSORS(loss), SP_TENSORS(one));
    sp_scope_close(scope);
    return !sp_error();
}

bool sp_set_grad(sp_tensor *x, sp_tensor *grad) {
    sp_scope scope = sp_scope_open_named("set_grad");
    sp_use_grad(false);
    spi_leaf *leaf = spi_checked_leaf(x);
    if (leaf && grad && !spi_same_shape(sp_shape_of(grad), sp_shape_of(x))) {
        sp_fail("a gradient of %s for a leaf of %s", SPI_SHAPE_TEXT(grad), SPI_SHAPE_TEXT(x));
    }
    if (leaf && grad) grad = sp_clone(sp_cast(sp_to_device(grad, x->view.device), x->view.dtype));
    if (leaf && !sp_error()) {
        sp_retain(grad);
        spi_leaf_adopt_grad(x, grad);
    }
    sp_scope_close(scope);
    return !sp_error();
}
