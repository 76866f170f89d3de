// Activation checkpointing. The function's ops are recorded as ever, but then let go of the activations that they
// saved. When the backward pass reaches one of them, the function runs again, and each op takes what its replay saved.
// So the graph is the ordinary one, with its hooks and its errors.
#include "autograd/modes/recompute.h"

#include <stdlib.h>
#include <string.h>

#include "autograd/modes/fingerprint.h"
#include "spool_modes.h"
#include "tensor/device.h"
#include "tensor/watch.h"

typedef struct {
    sp_op *op;  // retained
    uint64_t fingerprint;
} recorded_op;

// One call of sp_recompute.
typedef struct segment {
    spi_object object;  // held by its ops' notes
    sp_recomputed_function *function;
    void *context;
    spi_settings settings;  // its layer's key is retained
    sp_random_state random_state;
    spi_watch reads;   // of the first run
    recorded_op *ops;  // of the latest run, in order: until the first is over, and again from the second on
    size_t op_count, first_op_count;
    // While it runs:
    struct segment *outer;
    spi_fingerprinter fingerprinter;

    int input_count, output_count;
    sp_tensor *tensors[];  // the inputs, retained, and then room for the outputs
} segment;

// On an op that has let go of what it saved.
typedef struct {
    spi_object object;
    segment *segment;  // retained
    size_t position;   // among its ops
    uint64_t fingerprint;
} note;

static _Thread_local segment *innermost;  // of those that are running

bool spi_is_recomputing(void) {
    const segment *s = innermost;
    while (s && !s->first_op_count) s = s->outer;
    return s;
}

static void release_ops(segment *s) {
    while (s->op_count) sp_release(s->ops[--s->op_count].op);
}

static void destroy_segment(void *object) {
    segment *s = object;
    release_ops(s);
    free(s->ops);
    spi_watch_clear(&s->reads);
    sp_release(s->settings.layer);
    for (int i = 0; i < s->input_count; i++) sp_release(s->tensors[i]);
}

static void destroy_note(void *object) { sp_release(((note *)object)->segment); }

// In the current scope. Returns the outputs.
static sp_tensor **call_function(segment *s) {
    sp_tensor **outputs = memset(s->tensors + s->input_count, 0, (size_t)s->output_count * sizeof *outputs);
    s->outer = innermost;
    s->fingerprinter =
        (spi_fingerprinter){.first_serial = innermost ? innermost->fingerprinter.first_serial : spi_next_serial()};
    innermost = s;
    s->function(s->tensors, outputs, s->context);
    innermost = s->outer;
    for (int i = 0; i < s->output_count; i++) {
        if (!outputs[i]) sp_fail("the function left output %d NULL", i);
        spi_check_tensor(outputs[i], "an output");
    }
    return outputs;
}

static void forget_activations(segment *s) {
    for (size_t position = 0; position < s->op_count; position++) {
        sp_op *op = s->ops[position].op;
        note *added = op->freed ? NULL : spi_object_new("a note", sizeof *added, destroy_note);
        if (!added) continue;
        *added = (note){added->object, s, position, s->ops[position].fingerprint};
        sp_retain(s);
        op->note = added;
        spi_op_drop_saved(op);
    }
    s->first_op_count = s->op_count;
    release_ops(s);
}

// ---- The second run ----

static void run_again(segment *s) {
    for (size_t i = 0; i < s->reads.count; i++) {
        if (s->reads.noted[i].storage->version == s->reads.noted[i].version) continue;
        sp_fail("a tensor that the function reads has since been written, by a copy, a load or an optimiser step");
        return;
    }
    sp_scope scope = sp_scope_open();
    if (!scope.id) return;
    sp_random_state later = sp_get_random_state();
    spi_set_random_state(s->random_state);
    s->settings.step = spi_current_settings()->step;
    s->settings.step_writes = spi_current_settings()->step_writes;
    s->settings.stream = spi_current_settings()->stream;
    s->settings.allocator = spi_current_settings()->allocator;
    *spi_current_settings() = s->settings;
    call_function(s);
    spi_set_random_state(later);
    sp_scope_close(scope);
}

// Whether the two runs made this op from inputs of the same shapes and dtypes.
static bool are_alike(const sp_op *op, const sp_op *replay) {
    bool same = op->backward == replay->backward && op->input_count == replay->input_count &&
                strcmp(op->name, replay->name) == 0;
    for (int i = 0; i < op->input_count && same; i++) {
        const spi_edge *a = &op->inputs[i], *b = &replay->inputs[i];
        same = spi_same_shape(a->shape, b->shape) && a->dtype == b->dtype && !a->source == !b->source;
    }
    return same;
}

static void restore_saved(sp_op *op, const note *own) {
    segment *s = own->segment;
    if (!s->op_count) run_again(s);
    if (!sp_error() && (s->op_count != s->first_op_count || !are_alike(op, s->ops[own->position].op)))
        sp_fail("the function ran other ops the second time");
    if (!sp_error() && s->ops[own->position].fingerprint != own->fingerprint)
        sp_fail("the function read other tensors or numbers the second time, in or before its %s", op->name);
    if (sp_error()) {
        release_ops(s);
        return;
    }
    sp_op *replay = s->ops[own->position].op, emptied = *op;
    op->saved = replay->saved;
    op->saved_count = replay->saved_count;
    op->attributes = replay->attributes;  // a program's op may point from them into saved tensors
    replay->saved = emptied.saved;
    replay->saved_count = 0;
    replay->attributes = emptied.attributes;
    op->note = NULL;  // a pass that retains the graph leaves the op as if it had never let go
    sp_release(emptied.note);
}

// ---- Watching the tape ----

static void observe(const spi_event *event) {
    sp_op *op = event->op;
    if (event->kind == SPI_BACKWARD_BEGINS && op->note && !sp_error()) {
        sp_scope scope = sp_scope_open_named("recompute");
        restore_saved(op, op->note);
        sp_scope_close(scope);
    }
    if (!innermost) return;
    spi_fingerprint(&innermost->fingerprinter, event);
    for (segment *s = innermost; s && event->kind == SPI_INPUT_READ; s = s->outer) {
        if (!s->first_op_count) spi_watch_note(&s->reads, event->tensor->storage);
    }
    if (event->kind != SPI_FORWARD_ENDS || !op->recording || !op->output_count) return;
    if (!spi_grow(&innermost->ops, innermost->op_count, sizeof(recorded_op))) return;
    sp_retain(op);
    innermost->ops[innermost->op_count++] = (recorded_op){op, innermost->fingerprinter.hash};
}

static segment *segment_new(sp_recomputed_function *function, sp_tensors inputs, int output_count, void *context) {
    if (inputs.count < 0 || (inputs.count && !inputs.items)) return sp_fail("the list of inputs is NULL");
    for (int i = 0; i < inputs.count; i++) {
        if (inputs.items[i]) spi_check_tensor(inputs.items[i], "an input");
    }
    size_t size = sizeof(segment) + ((size_t)inputs.count + (size_t)output_count) * sizeof(sp_tensor *);
    segment *s = sp_error() ? NULL : spi_own(spi_object_new("a segment", size, destroy_segment));
    if (!s) return NULL;
    *s = (segment){s->object,
                   function,
                   context,
                   *spi_current_settings(),
                   sp_get_random_state(),
                   .input_count = inputs.count,
                   .output_count = output_count};
    sp_retain(s->settings.layer);
    for (int i = 0; i < inputs.count; i++) sp_retain(s->tensors[i] = inputs.items[i]);
    spi_watch_start(&s->reads);
    return s;
}

bool sp_recompute(sp_recomputed_function *function, sp_tensors inputs, int output_count, sp_tensor **outputs,
                  void *context) {
    spi_observe(observe);
    sp_scope scope = sp_scope_open_named("recompute");
    if (!function || !outputs || output_count < 1) sp_fail("wanted a function, and room for at least one output");
    segment *s = sp_error() ? NULL : segment_new(function, inputs, output_count, context);
    sp_tensor **made = s ? call_function(s) : NULL;
    if (s) forget_activations(s);
    // The function may have left scopes of its own open, so the outputs are retained across the closing.
    for (int i = 0; outputs && i < output_count; i++) sp_retain(outputs[i] = made && !sp_error() ? made[i] : NULL);
    sp_scope_close(scope);
    for (int i = 0; outputs && i < output_count; i++) outputs[i] = spi_own(outputs[i]);
    return !sp_error();
}
