// The calls that start a backward pass or set a gradient, and the sums that such a pass makes: in place where it can,
// or recorded.
#include "autograd/ops/channels_last.h"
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
        sp_tensor *total = spi_empty_like(sp_shape_of(grad), dtype, SP_TENSORS(*sum, grad));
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
        // A leaf's gradient stays contiguous, so it must not take an image's layout.
        add_to(&spi_leaf_of(x)->grad, spi_is_image(sum) ? sp_contiguous(sum) : sum, x->view.dtype);
    } else if (!sp_error()) {
        // Clipping writes to a leaf's gradient, so it is a copy unless nothing else holds it.
        if (!spi_is_private(sum) || sum->view.dtype != x->view.dtype) sum = spi_copy_as(sum, x->view.dtype);
        sp_retain(sum);
        spi_leaf_adopt_grad(x, sum);
    }
}

static const spi_gradient_sums sums_in_place = {add, add_to_leaf};

// ---- Recorded sums ----

static void expand_upstream(sp_op *op) {
    sp_op_add_grad(op, 0, sp_expand(sp_op_upstream(op, 0), sp_op_input_shape(op, 0)));
}

static void add_recorded(sp_tensor **sum, sp_tensor *grad, const spi_edge *input) {
    sp_scope scope = sp_scope_open();
    sp_use_grad(true);
    grad = sp_to_device(grad, input->device);
    if (grad && !spi_same_shape(sp_shape_of(grad), input->shape)) {
        sp_op *op = spi_differentiable_op_begin("sum", expand_upstream, SP_TENSORS(grad));
        grad = op ? sp_op_end(op, spi_sum_to_shape(grad, input->shape)) : NULL;
    }
    grad = sp_cast(grad, spi_gradient_dtype(input));
    replace(sum, *sum ? sp_add(*sum, grad) : grad);
    sp_scope_close(scope);
}

static const spi_gradient_sums recorded_sums = {add_recorded, NULL};

// ---- Passes that add to the leaves ----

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
    if (check_start(outputs, upstreams)) spi_walk_back(&(spi_pass){outputs, upstreams, .sums = &sums_in_place});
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

// ---- Passes that return gradients ----

// A list of NULLs that belongs to the current scope.
static sp_tensor **new_list(int count) {
    size_t size = sizeof(spi_object) + (size_t)count * sizeof(sp_tensor *);
    spi_object *list = sp_error() ? NULL : spi_own(spi_object_new("a list", size, NULL));
    return list ? (sp_tensor **)(list + 1) : NULL;
}

// The gradients go to the current scope.
static void walk_to_targets(spi_pass pass) {
    pass.options.retain_graph |= pass.options.create_graph;
    pass.sums = pass.options.create_graph ? &recorded_sums : &sums_in_place;
    spi_walk_back(&pass);
    for (int i = 0; i < pass.targets.count; i++) pass.grads[i] = spi_own(pass.grads[i]);
}

static sp_tensor *full_like(const sp_tensor *x, double value) {
    sp_scope scope = spi_composite_begin(NULL, x);
    return sp_scope_return(scope, sp_full(sp_shape_of(x), value, sp_dtype_of(x)));
}

static sp_tensors ones_for(sp_tensors outputs) {
    if (outputs.count < 1) sp_fail("there is no output");
    sp_tensor **ones = spi_present(outputs.items, "the list of outputs") ? new_list(outputs.count) : NULL;
    for (int i = 0; ones && i < outputs.count && spi_present(outputs.items[i], "an output"); i++)
        ones[i] = full_like(outputs.items[i], 1);
    return (sp_tensors){outputs.count, ones};
}

static bool check_targets(sp_tensors inputs) {
    if (inputs.count < 1) return sp_fail("there is no input");
    for (int i = 0; i < inputs.count && spi_present(inputs.items, "the list of inputs"); i++) {
        if (spi_present(inputs.items[i], "an input") && !sp_requires_grad(inputs.items[i]))
            sp_fail("input %d wants no gradient: give it to sp_set_requires_grad before computing with it", i);
    }
    return !sp_error();
}

// A gradient is a function of all that the outputs were computed from, even where it is constant, as that of a ReLU is.
// With them behind it, its own gradient is then zeros, and no error.
static sp_tensor *in_front_of(sp_tensors outputs, sp_tensor *grad) {
    sp_op *op = spi_differentiable_op_begin("gradient", spi_pass_gradient, SP_TENSORS(grad));
    if (!op) return NULL;
    for (int i = 0; i < outputs.count; i++) {
        op->has_device = false;  // no values are read, so any device will do
        sp_op_add_input(op, outputs.items[i]);
    }
    op->device = grad->view.device;
    return sp_op_end(op, grad);
}

sp_gradients_options sp_gradients_options_defaults(void) { return (sp_gradients_options){0}; }

bool sp_gradients(sp_tensors outputs, sp_tensors upstreams, sp_tensors inputs, sp_tensor **grads,
                  sp_gradients_options options) {
    sp_scope scope = sp_scope_open_named("gradient");
    sp_use_grad(options.create_graph);
    if (!upstreams.count) upstreams = ones_for(outputs);
    sp_tensor **found = NULL;  // `grads` may be the very array of the inputs or the outputs
    if (spi_present(grads, "the array for the gradients") && check_targets(inputs) && check_start(outputs, upstreams))
        found = new_list(inputs.count);
    if (found) walk_to_targets((spi_pass){outputs, upstreams, inputs, found, .options = options});
    for (int i = 0; found && i < inputs.count && !sp_error(); i++) {
        found[i] = found[i] ? sp_cast(found[i], sp_dtype_of(inputs.items[i])) : full_like(inputs.items[i], 0);
        if (options.create_graph) found[i] = in_front_of(outputs, found[i]);
        sp_keep(found[i]);
    }
    for (int i = 0; grads && i < inputs.count; i++) grads[i] = found && !sp_error() ? found[i] : NULL;
    sp_scope_close(scope);
    return !sp_error();
}

sp_tensor *sp_gradient(sp_tensor *y, sp_tensor *x) {
    sp_gradients_options options = {.retain_graph = true, .create_graph = !spi_current_settings()->no_gradients};
    sp_gradients(SP_TENSORS(y), (sp_tensors){0}, SP_TENSORS(x), &x, options);
    return x;
}

// ---- Plain forms ----

// Each input gets a place of its own in the graph, so that a pass that ends there finds partial derivatives.
static void attach_inputs(const sp_op *op, sp_tensor **inputs) {
    for (int position = 0; position < op->saved_count; position++) {
        const spi_saved *saved = &op->saved[position];
        if (saved->input < 0 || !op->inputs[saved->input].tensor) continue;
        const spi_edge *input = &op->inputs[saved->input];
        sp_tensor *values = saved->tensor;
        if (!values && !inputs[saved->input]) values = sp_expand(sp_full(SP_NO_AXES, 0, input->dtype), input->shape);
        if (values) inputs[saved->input] = spi_attached(input, values);
    }
}

static void differentiate_plain_form(sp_op *op) {
    sp_tensor **inputs = new_list(op->input_count), **grads = new_list(op->input_count);
    sp_tensor **outputs = new_list(op->output_count), **upstreams = new_list(op->output_count);
    if (!sp_error()) attach_inputs(op, inputs);
    if (!sp_error()) op->plain_form(op, inputs, outputs);

    spi_pass pass = {{0, outputs}, {0, upstreams}, {0, inputs}, grads, .options = {true, true, true}};
    for (int i = 0; i < op->output_count && !sp_error(); i++) {
        sp_tensor *upstream = sp_op_upstream(op, i);
        if (!upstream || !spi_present(outputs[i], "an output of the plain form") ||
            !sp_check_shape(outputs[i], "an output of the plain form", sp_shape_of(upstream))) {
            continue;
        }
        outputs[pass.outputs.count++] = outputs[i];
        upstreams[pass.upstreams.count++] = upstream;
    }
    if (sp_error()) return;
    for (int i = 0; i < op->input_count; i++) {
        if (sp_op_wants_grad(op, i)) inputs[pass.targets.count++] = inputs[i];
    }
    walk_to_targets(pass);
    for (int i = 0, target = 0; i < op->input_count; i++) {
        sp_tensor *grad = sp_op_wants_grad(op, i) ? grads[target++] : NULL;
        if (grad) sp_op_add_grad(op, i, grad);
    }
}

void sp_op_set_plain_form(sp_op *op, sp_plain_form *form) {
    if (!spi_check_op(op)) return;
    if (!form) sp_fail("the plain form is NULL");
    op->plain_form = form;
    op->differentiable_backward = differentiate_plain_form;
}
