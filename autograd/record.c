// Recording: leaves, and the calls that an op's forward pass makes.
#include <stdlib.h>
#include <string.h>

#include "autograd/tape.h"
#include "tensor/watch.h"

// ---- Leaves ----

static void destroy_leaf(void *object) {
    spi_leaf *leaf = object;
    sp_release(leaf->grad);
    free(leaf->name);
}

sp_tensor *sp_set_requires_grad(sp_tensor *x, bool on) {
    if (!spi_present(x, "set_requires_grad: the tensor")) return NULL;
    if (x->tape && !spi_leaf_of(x)) return sp_fail("set_requires_grad: a recorded result is no leaf; detach it first");
    if (!x->tape && !on) return x;
    if (!spi_is_float(x->view.dtype) || x->is_number) {
        return sp_fail("set_requires_grad: only float tensors have gradients, and this is %s",
                       x->is_number ? "a plain number" : sp_dtype_name(x->view.dtype));
    }
    if (x->tape && sp_requires_grad(x) != on) spi_steps_must_capture_again("freezing or thawing a tensor");
    if (sp_error()) return NULL;
    if (!x->tape) x->tape = spi_object_new(sizeof(spi_leaf), destroy_leaf);
    spi_leaf *leaf = x->tape;
    if (!leaf) return NULL;
    leaf->vertex.is_leaf = true;
    leaf->wants_grad = on;
    return x;
}

bool sp_requires_grad(const sp_tensor *x) { return x && x->tape && (!spi_leaf_of(x) || spi_leaf_of(x)->wants_grad); }

sp_tensor *sp_grad(const sp_tensor *x) {
    if (!spi_present(x, "grad: the tensor")) return NULL;
    if (x->tape && !spi_leaf_of(x))
        return sp_fail("grad: only leaves keep their gradient, and this is a recorded result");
    return x->tape ? spi_share(spi_current_grad(x)) : NULL;
}

sp_tensor *spi_current_grad(const sp_tensor *x) {
    sp_tensor *grad = spi_leaf_of(x)->grad;
    const spi_watch *step = spi_current_settings()->step_writes;
    if (!grad || !step || spi_made_inside(step, grad->storage)) return grad;
    return sp_fail("a gradient dates from before the step; call sp_zero_grad first");
}

void spi_leaf_adopt_grad(sp_tensor *x, sp_tensor *grad) {
    spi_leaf *leaf = spi_leaf_of(x);
    if (grad && spi_current_settings()->step) spi_step_note_grad(spi_current_settings()->step, x);
    sp_release(leaf->grad);
    leaf->grad = grad;
    leaf->thread = spi_thread_id();
    leaf->failure_count = *spi_failure_count();
}

bool spi_grad_is_invalid(const spi_leaf *leaf) {
    return leaf->grad && leaf->thread == spi_thread_id() && leaf->failure_count != *spi_failure_count();
}

static spi_leaf *checked_leaf(const sp_tensor *x) {
    if (!spi_present(x, "the tensor")) return NULL;
    return spi_leaf_of(x) ? spi_leaf_of(x) : sp_fail("the tensor is no leaf that wants a gradient");
}

bool sp_set_grad(sp_tensor *x, sp_tensor *grad) {
    sp_scope scope = spi_scope_open_named("set_grad");
    sp_use_grad(false);
    spi_leaf *leaf = checked_leaf(x);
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

bool sp_set_grad_hook(sp_tensor *x, void (*hook)(sp_tensor *leaf, void *context), void *context) {
    sp_scope scope = spi_scope_open_named("set_grad_hook");
    spi_leaf *leaf = checked_leaf(x);
    if (leaf) {
        leaf->hook = hook;
        leaf->hook_context = context;
    }
    sp_scope_close(scope);
    return leaf;
}

// A view of all of x with nothing in its tape slot, whose one reference is the caller's.
static sp_tensor *untaped(const sp_tensor *x) {
    sp_tensor *view = spi_tensor_new(x->storage, &x->view);
    if (view) view->is_number = x->is_number;
    return view;
}

sp_tensor *sp_detach(sp_tensor *x) { return spi_present(x, "detach: the tensor") ? spi_own(untaped(x)) : NULL; }

bool sp_swap_state(sp_tensor **slot, sp_tensor *next) {
    if (!spi_present(slot, "swap_state: the slot") || !spi_present(next, "swap_state: the tensor")) return false;
    spi_steps_must_capture_again("swapping state");
    sp_tensor *detached = sp_error() ? NULL : untaped(next);
    if (!detached) return false;
    sp_release(*slot);
    *slot = detached;
    return true;
}

// ---- Ops ----

void spi_op_drop_saved(sp_op *op) {
    while (op->saved_count) sp_release(op->saved[--op->saved_count].tensor);
}

void spi_op_free_saved(sp_op *op) {
    spi_op_drop_saved(op);
    sp_release(op->region);
    op->region = NULL;
    op->freed = true;
}

static void destroy_op(void *object) {
    sp_op *op = object;
    spi_op_free_saved(op);
    for (int i = 0; i < op->input_count; i++) sp_release(op->inputs[i].source);
    free(op->inputs);
    free(op->saved);
    free(op->attributes);
    free(op->outputs);
}

sp_scope spi_op_scope_open(const sp_op *op) {
    sp_scope scope = spi_scope_open_named(op->name);
    spi_settings *settings = spi_current_settings();
    if (!scope.id) return scope;
    settings->no_gradients = true;
    settings->mixed_precision = false;
    settings->nan_search = false;  // an op may have a NaN on the way that it masks again
    if (op->has_device) settings->device = op->device;
    return scope;
}

sp_op *sp_op_begin(const char *name, void (*backward)(sp_op *op), sp_tensors inputs) {
    static uint64_t ops_begun;
    if (!spi_present(name, "op_begin: the name")) return NULL;
    sp_op *op = spi_object_new(sizeof *op, destroy_op);
    if (!op) return NULL;
    op->name = name;
    op->backward = spi_current_settings()->no_gradients ? NULL : backward;
    op->sequence = __atomic_add_fetch(&ops_begun, 1, __ATOMIC_RELAXED);
    op->nan_search_from = spi_current_settings()->nan_search ? spi_next_serial() : 0;
    op->scope = spi_op_scope_open(op);
    spi_profile_enter();
    for (int i = 0; i < inputs.count && !sp_error(); i++) {
        if (!inputs.items || !inputs.items[i]) sp_fail("input %d is NULL", i);
        if (!sp_error()) sp_op_add_input(op, inputs.items[i]);
    }
    if (!sp_error()) return op;
    sp_op_end(op, NULL);
    return NULL;
}

void sp_op_add_input(sp_op *op, sp_tensor *input) {
    if (!spi_present(op, "the op") || !spi_grow(&op->inputs, (size_t)op->input_count, sizeof(spi_edge))) return;
    spi_edge *edge = &op->inputs[op->input_count++];
    *edge = (spi_edge){0};
    if (!input) return;

    if (op->has_device && input->view.device != op->device) {
        sp_fail("one input is on %s and another on %s", sp_device_name(op->device), sp_device_name(input->view.device));
        return;
    }
    spi_settings *settings = spi_current_settings();
    if (settings->step) spi_step_check_input(settings->step, input);
    spi_region_note_input(settings->region, input);
    op->has_device = true;
    op->device = settings->device = input->view.device;
    *edge = (spi_edge){.shape = sp_shape_of(input), .dtype = input->view.dtype, .device = op->device};
    edge->uncomputed_storage = input->is_computed ? NULL : input->storage;
    if (!op->backward || !sp_requires_grad(input)) return;

    op->recording = true;
    edge->vertex = input->tape;
    edge->output = input->tape_output;
    edge->source = edge->vertex->is_leaf ? (void *)input : input->tape;
    sp_retain(edge->source);
}

bool sp_op_wants_grad(const sp_op *op, int input) {
    return op && input >= 0 && input < op->input_count && op->inputs[input].source;
}

void sp_op_save(sp_op *op, sp_tensor *x) {
    if (!spi_present(op, "the op") || !op->recording) return;
    if (spi_grow(&op->saved, (size_t)op->saved_count, sizeof(spi_saved))) {
        op->saved[op->saved_count++] = (spi_saved){x ? untaped(x) : NULL, 0};
    }
}

void sp_op_set_attributes(sp_op *op, const void *attributes, size_t size) {
    if (!spi_present(op, "the op") || !spi_present(attributes, "the attributes") || !op->recording) return;
    free(op->attributes);
    op->attributes = spi_calloc(1, size);
    if (op->attributes) memcpy(op->attributes, attributes, size);
}

static void record(sp_op *op, sp_tensor *output) {
    sp_retain(op);
    output->tape = op;
    output->tape_output = op->output_count;
    output->is_computed = true;
    for (int i = 0; i < op->input_count; i++)
        output->is_computed &= op->inputs[i].uncomputed_storage != output->storage;
    if (output->is_computed) __atomic_fetch_add(&output->storage->computed_tensors, 1, __ATOMIC_RELAXED);
}

sp_tensor *sp_op_add_output(sp_op *op, sp_tensor *output) {
    if (!spi_present(op, "the op") || !spi_present(output, "an output")) return NULL;
    if (!spi_grow(&op->outputs, (size_t)op->output_count, sizeof(sp_tensor *))) return NULL;
    // The caller gets a view of its own, as the op may have passed on a tensor that others hold, such as an input.
    output = untaped(output);
    if (!output) return NULL;
    if (op->recording && spi_is_float(output->view.dtype)) record(op, output);
    return op->outputs[op->output_count++] = output;
}

bool spi_op_close(sp_op *op) {
    // A view makes nothing, and may show memory that is still to be filled.
    for (int i = 0; op->nan_search_from && i < op->output_count; i++) {
        if (op->outputs[i]->storage->serial >= op->nan_search_from) spi_search_for_nan(op->outputs[i], "output", i);
    }
    for (int i = 0; i < op->saved_count; i++) {
        if (op->saved[i].tensor) op->saved[i].version = op->saved[i].tensor->storage->version;
    }
    if (op->recording) spi_region_note_op(spi_current_settings()->region, op);
    spi_profile_leave(op->name, false);
    sp_scope_close(op->scope);
    for (int i = 0; i < op->output_count; i++) spi_own(op->outputs[i]);
    sp_release(op);
    return !sp_error();
}

sp_tensor *sp_op_end(sp_op *op, sp_tensor *output) {
    if (!op) return sp_fail("op_end: the op is NULL");
    output = sp_op_add_output(op, output);
    return spi_op_close(op) ? output : NULL;
}
