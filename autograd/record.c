// Recording: the calls that an op's forward pass makes.
#include <stdlib.h>
#include <string.h>

#include "autograd/tape.h"

static const char op_kind[] = "an op";

bool spi_is_op(const sp_op *op) { return spi_check_object(op, op_kind, "the op"); }

void spi_op_drop_saved(sp_op *op) {
    while (op->saved_count) sp_release(op->saved[--op->saved_count].tensor);
}

void spi_op_free_saved(sp_op *op) {
    spi_op_drop_saved(op);
    sp_release(op->note);
    op->note = NULL;
    op->freed = true;
}

static void destroy_op(void *object) {
    sp_op *op = object;
    spi_op_free_saved(op);
    for (int i = 0; i < op->input_count; i++) sp_release(op->inputs[i].source);
    sp_release(op->layer);
    free(op->inputs);
    free(op->saved);
    free(op->attributes);
    free(op->outputs);
}

sp_scope spi_op_scope_open(const sp_op *op) {
    return spi_scope_open_for_op(op->name, op->layer, op->has_device ? op->device : sp_current_device());
}

sp_op *sp_op_begin(const char *name, void (*backward)(sp_op *op), sp_tensors inputs) {
    sp_op *op = spi_present(name, "op_begin: the name") ? spi_object_new(op_kind, sizeof *op, destroy_op) : NULL;
    if (!op) return NULL;
    op->name = name;
    sp_retain(op->layer = spi_current_settings()->layer);
    op->backward = spi_current_settings()->no_gradients ? NULL : backward;
    op->serial = spi_next_serial();
    spi_notify((spi_event){SPI_FORWARD_BEGINS, .op = op});
    op->scope = spi_op_scope_open(op);
    for (int i = 0; i < inputs.count && !sp_error(); i++) {
        if (!inputs.items || !inputs.items[i]) sp_fail("input %d is NULL", i);
        if (!sp_error()) sp_op_add_input(op, inputs.items[i]);
    }
    return sp_error() ? (void *)sp_op_end(op, NULL) : op;
}

void sp_op_add_input(sp_op *op, sp_tensor *input) {
    if (!spi_check_op(op) || !spi_grow(&op->inputs, (size_t)op->input_count, sizeof(spi_edge))) return;
    spi_edge *edge = &op->inputs[op->input_count++];
    *edge = (spi_edge){0};
    if (!input || !spi_present(input, "an input")) return;
    if (op->has_device && input->view.device != op->device) {
        sp_fail("one input is on %s and another on %s", sp_device_name(op->device), sp_device_name(input->view.device));
        return;
    }
    spi_notify((spi_event){SPI_INPUT_READ, .tensor = input});
    op->has_device = true;
    op->device = spi_current_settings()->device = input->view.device;
    *edge = (spi_edge){.shape = sp_shape_of(input), .dtype = input->view.dtype, .device = op->device, .tensor = input};
    edge->uncomputed_storage = input->is_computed ? NULL : input->storage;
    if (!op->backward || !sp_requires_grad(input)) return;

    op->recording = true;
    edge->vertex = input->tape;
    edge->output = input->tape_output;
    edge->source = edge->vertex->is_leaf ? (void *)input : input->tape;
    sp_retain(edge->source);
}

int spi_op_find_input(const sp_op *op, const sp_tensor *x) {
    int input = x ? op->input_count - 1 : -1;
    while (input >= 0 && op->inputs[input].tensor != x) input--;
    return input;
}

static void save(sp_op *op, sp_tensor *x, int input, bool is_for_plain_form) {
    if ((x && !spi_present(x, "a tensor to save")) || !op->recording) return;
    if (!spi_grow(&op->saved, (size_t)op->saved_count, sizeof(spi_saved))) return;
    int output = x && x->tape == op ? x->tape_output : -1;
    op->saved[op->saved_count++] = (spi_saved){x ? spi_detached(x) : NULL, 0, input, output, is_for_plain_form, x};
}

void sp_op_save(sp_op *op, sp_tensor *x) {
    if (spi_check_op(op)) save(op, x, spi_op_find_input(op, x), false);
}

void sp_op_save_input(sp_op *op, int input, sp_tensor *x) {
    sp_shape shape = sp_op_input_shape(op, input);
    if (x && !spi_same_shape(sp_shape_of(x), shape))
        sp_fail("%s cannot stand for an input of %s", SPI_SHAPE_TEXT(x), spi_shape_text(shape).text);
    if (spi_check_op(op)) save(op, x, input, false);
}

static void save_for_plain_form(sp_op *op) {
    for (int input = 0; input < op->input_count && !sp_error(); input++) {
        bool is_missing = op->inputs[input].tensor;
        for (int i = 0; i < op->saved_count; i++) is_missing &= op->saved[i].input != input;
        if (is_missing) save(op, op->inputs[input].tensor, input, true);
    }
}

void sp_op_set_differentiable_backward(sp_op *op, void (*backward)(sp_op *op)) {
    if (spi_check_op(op) && !(op->differentiable_backward = backward)) sp_fail("the backward function is NULL");
}

void sp_op_set_attributes(sp_op *op, const void *attributes, size_t size) {
    if (!spi_check_op(op) || !spi_present(attributes, "the attributes") || !op->recording) return;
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
    if (!spi_check_op(op) || !spi_present(output, "an output")) return NULL;
    if (!spi_grow(&op->outputs, (size_t)op->output_count, sizeof(sp_tensor *))) return NULL;
    for (spi_saved *saved = op->saved; saved && saved < op->saved + op->saved_count; saved++) {
        if (saved->original == output && saved->tensor->storage == output->storage) saved->output = op->output_count;
    }
    // The caller gets a view of its own, as the op may have passed on a tensor that others hold, such as an input.
    output = spi_detached(output);
    if (!output) return NULL;
    if (op->recording && spi_is_float(output->view.dtype)) record(op, output);
    return op->outputs[op->output_count++] = output;
}

bool spi_op_close(sp_op *op) {
    if (op->plain_form && op->recording) save_for_plain_form(op);
    for (int i = 0; i < op->saved_count; i++) {
        if (op->saved[i].tensor) op->saved[i].version = op->saved[i].tensor->storage->version;
    }
    sp_scope_close(op->scope);
    spi_notify((spi_event){SPI_FORWARD_ENDS, .op = op});
    for (int i = 0; i < op->output_count; i++) spi_own(op->outputs[i]);
    sp_release(op);
    return !sp_error();
}

sp_tensor *sp_op_end(sp_op *op, sp_tensor *output) {
    if (!spi_is_op(op)) return NULL;
    output = sp_op_add_output(op, output);
    return spi_op_close(op) ? output : NULL;
}

// ---- Attaching what was saved to the graph again ----

void spi_pass_gradient(sp_op *op) { sp_op_add_grad(op, 0, sp_op_upstream(op, 0)); }

sp_tensor *spi_attached(const spi_edge *input, sp_tensor *values) {
    if (!input->source) return values;
    sp_op *op = sp_op_begin("saved", spi_pass_gradient, SP_TENSORS(values));
    if (!op) return NULL;
    sp_release(op->inputs->source);
    *op->inputs = *input;
    sp_retain(input->source);
    op->inputs->uncomputed_storage = values->storage;
    op->differentiable_backward = op->backward;
    op->recording = op->backward;
    return sp_op_end(op, values);
}

sp_tensor *spi_attached_output(const sp_op *op, int output, sp_dtype dtype, sp_tensor *values) {
    spi_edge edge = {(void *)op, (spi_vertex *)op, output, sp_shape_of(values), dtype, .device = sp_device_of(values)};
    return spi_attached(&edge, values);
}
