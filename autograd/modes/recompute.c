// Activation checkpointing. The function's ops are recorded as ever, but then let go of the activations that they
// saved. When the backward pass reaches one of them, the function runs again, and each op takes what its twin saved.
// So the graph is the ordinary one, with its hooks and its errors.
#include <stdlib.h>
#include <string.h>

#include "autograd/ops/operands.h"
#include "tensor/watch.h"

typedef struct spi_region {
    spi_object object;  // held by its ops
    sp_recomputed_function *function;
    void *context;
    spi_settings settings;
    sp_random_state random_state;
    spi_watch reads;
    // The ops of the latest run, in order. Retained, until the first run is over and again from the second on.
    sp_op **ops;
    size_t op_count, first_op_count;
    int input_count, output_count;
    sp_tensor *tensors[];  // the inputs, retained, and then room for the outputs
} spi_region;

static void release_ops(spi_region *region) {
    while (region->op_count) sp_release(region->ops[--region->op_count]);
}

static void destroy_region(void *object) {
    spi_region *region = object;
    release_ops(region);
    free(region->ops);
    spi_watch_clear(&region->reads);
    for (int i = 0; i < region->input_count; i++) sp_release(region->tensors[i]);
}

void spi_region_note_input(spi_region *region, const sp_tensor *input) {
    if (region && !region->first_op_count) spi_watch_note(&region->reads, input->storage);
}

void spi_region_note_op(spi_region *region, sp_op *op) {
    if (!region || !spi_grow(&region->ops, region->op_count, sizeof(sp_op *))) return;
    sp_retain(op);
    region->ops[region->op_count++] = op;
}

// In the current scope. Returns the outputs.
static sp_tensor **run(spi_region *region) {
    sp_tensor **outputs =
        memset(region->tensors + region->input_count, 0, (size_t)region->output_count * sizeof *outputs);
    spi_current_settings()->region = region;
    region->function(region->tensors, outputs, region->context);
    for (int i = 0; i < region->output_count; i++) {
        if (!outputs[i]) sp_fail("the function left output %d NULL", i);
    }
    return outputs;
}

static void forget_activations(spi_region *region) {
    for (size_t place = 0; place < region->op_count; place++) {
        sp_op *op = region->ops[place];
        sp_retain(op->region = region);
        op->place = place;
        spi_op_drop_saved(op);
    }
    region->first_op_count = region->op_count;
    release_ops(region);
}

static void run_again(spi_region *region) {
    for (size_t i = 0; i < region->reads.count; i++) {
        if (region->reads.noted[i].storage->version == region->reads.noted[i].version) continue;
        sp_fail(
            "a tensor that the recomputed function reads has since been written, by a copy, a load or an optimiser "
            "step");
        return;
    }
    sp_scope scope = spi_scope_open_named("recompute");
    if (!scope.id) return;
    sp_random_state later = sp_get_random_state();
    spi_set_random_state(region->random_state);
    region->settings.step = spi_current_settings()->step;
    region->settings.step_writes = spi_current_settings()->step_writes;
    *spi_current_settings() = region->settings;
    run(region);
    spi_set_random_state(later);
    sp_scope_close(scope);
}

// Whether the two runs made this op from inputs of the same shapes and dtypes.
static bool are_twins(const sp_op *op, const sp_op *twin) {
    bool same =
        op->backward == twin->backward && op->input_count == twin->input_count && strcmp(op->name, twin->name) == 0;
    for (int i = 0; i < op->input_count && same; i++) {
        const spi_edge *a = &op->inputs[i], *b = &twin->inputs[i];
        same = spi_same_shape(a->shape, b->shape) && a->dtype == b->dtype && !a->source == !b->source;
    }
    return same;
}

void spi_restore_saved(sp_op *op) {
    spi_region *region = op->region;
    if (!region->op_count) run_again(region);
    if (!sp_error() && (region->op_count != region->first_op_count || !are_twins(op, region->ops[op->place]))) {
        sp_fail("the recomputed function ran other ops the second time");
    }
    if (sp_error()) {
        release_ops(region);
        return;
    }
    sp_op *twin = region->ops[op->place], emptied = *op;
    op->saved = twin->saved;
    op->saved_count = twin->saved_count;
    op->attributes = twin->attributes;  // they may point into saved tensors
    twin->saved = emptied.saved;
    twin->saved_count = 0;
    twin->attributes = emptied.attributes;
}

bool sp_recompute(sp_recomputed_function *function, sp_tensors inputs, int output_count, sp_tensor **outputs,
                  void *context) {
    sp_scope scope = spi_scope_open_named("recompute");
    if (!function || !outputs || output_count < 1) sp_fail("wanted a function, and room for at least one output");
    if (inputs.count < 0 || (inputs.count && !inputs.items)) sp_fail("the list of inputs is NULL");
    size_t size = sizeof(spi_region) + ((size_t)inputs.count + (size_t)output_count) * sizeof(sp_tensor *);
    spi_region *region = sp_error() ? NULL : spi_own(spi_object_new(size, destroy_region));
    sp_tensor **made = NULL;
    if (region) {
        *region = (spi_region){region->object,
                               function,
                               context,
                               *spi_current_settings(),
                               sp_get_random_state(),
                               .input_count = inputs.count,
                               .output_count = output_count};
        for (int i = 0; i < inputs.count; i++) sp_retain(region->tensors[i] = inputs.items[i]);
        spi_watch_start(&region->reads);
        made = run(region);
        forget_activations(region);
    }
    // The function may have left scopes of its own open, so the outputs are retained across the closing.
    for (int i = 0; outputs && i < output_count; i++) sp_retain(outputs[i] = made && !sp_error() ? made[i] : NULL);
    sp_scope_close(scope);
    for (int i = 0; outputs && i < output_count; i++) outputs[i] = spi_own(outputs[i]);
    return !sp_error();
}
