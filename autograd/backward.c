// The backward pass: it finds the ops behind the outputs, and runs their backward functions from the newest to the
// oldest, so that each has its whole upstream gradient when its turn comes.
#include <stdlib.h>

#include "autograd/ops/operands.h"

// What one walk knows of one vertex. A walk that starts inside a backward function has visits of its own.
typedef struct spi_visit {
    spi_vertex *vertex;
    const struct walk *walk;
    struct spi_visit *outer;  // the visit of the walk around this one
    int64_t edges_left;       // for a leaf: the ops that have yet to add to its gradient
    sp_tensor *grads[];       // retained sums so far, one for each output
} spi_visit;

typedef struct walk {
    spi_visit **visits;
    size_t count;
} walk;

static int grad_count(const spi_vertex *vertex) { return vertex->is_leaf ? 1 : ((const sp_op *)vertex)->output_count; }

// ---- Adding gradients ----

// Whether nothing but its slot can see the tensor, so that it may be added to in place, or handed to a leaf.
static bool is_private(const sp_tensor *x) {
    return x && spi_is_sole_owner(x) && spi_is_sole_owner(x->storage) && spi_view_is_contiguous(&x->view) &&
           x->storage->block->pool;  // a wrapped array has none
}

static void replace(sp_tensor **slot, sp_tensor *value) {
    if (!value) return;
    sp_retain(value);
    sp_release(*slot);
    *slot = value;
}

// A first gradient is taken as it is. Sums are made in `dtype`.
static void add_to(sp_tensor **slot, sp_tensor *grad, sp_dtype dtype) {
    if (!*slot) {
        replace(slot, grad);
    } else if (is_private(*slot) && (*slot)->view.dtype == dtype) {
        spi_store(*slot, grad, true);
    } else if (grad) {
        sp_tensor *sum = sp_empty(sp_shape_of(grad), dtype);
        spi_map(SPK_OP_add, sum, *slot, grad);
        replace(slot, sp_error() ? NULL : sum);
    }
}

// A bf16 weight that is used many times still sums its gradient in f32.
static sp_dtype sum_dtype_of(const spi_edge *edge) {
    return edge->vertex->is_leaf ? spi_sum_dtype(edge->dtype) : edge->dtype;
}

static sp_tensor **slot_of(const spi_edge *edge) { return &edge->vertex->visit->grads[edge->output]; }

static bool is_running_backward(const sp_op *op) {
    return spi_present(op, "the op") && (op->vertex.visit || sp_fail("this call is for the backward function"));
}

void sp_op_add_grad(sp_op *op, int input, sp_tensor *grad) {
    if (!sp_op_wants_grad(op, input) || !is_running_backward(op) || !spi_present(grad, "a gradient")) return;
    const spi_edge *edge = &op->inputs[input];
    sp_scope scope = sp_scope_open();
    sp_use_grad(false);
    sp_use_device(edge->device);
    grad = spi_sum_to_shape(sp_to_device(grad->tape ? sp_detach(grad) : grad, edge->device), edge->shape);
    if (grad && grad->view.dtype != sum_dtype_of(edge) && !*slot_of(edge)) grad = sp_cast(grad, edge->dtype);
    add_to(slot_of(edge), grad, sum_dtype_of(edge));
    sp_scope_close(scope);
}

sp_tensor *sp_op_grad_buffer(sp_op *op, int input, bool *accumulate) {
    if (!sp_op_wants_grad(op, input) || !is_running_backward(op) || !spi_present(accumulate, "accumulate")) return NULL;
    spi_edge *edge = &op->inputs[input];
    sp_tensor **slot = slot_of(edge);
    if (!edge->buffer && is_private(*slot) && (*slot)->view.dtype == edge->dtype && edge->dtype == sum_dtype_of(edge)) {
        edge->buffer = *slot;  // it goes back when the backward function returns
        *slot = NULL;
        edge->buffer->storage->version++;
    }
    *accumulate = edge->buffer != NULL;
    if (!edge->buffer) replace(&edge->buffer, sp_empty(edge->shape, edge->dtype));
    return edge->buffer;
}

sp_tensor *sp_op_upstream(const sp_op *op, int output) {
    if (!is_running_backward(op)) return NULL;
    if (output < 0 || output >= op->output_count) return sp_fail("there is no output %d", output);
    return op->vertex.visit->grads[output];
}

sp_tensor *sp_op_saved(const sp_op *op, int position) {
    if (!spi_present(op, "the op")) return NULL;
    if (position < 0 || position >= op->saved_count) return sp_fail("nothing was saved at position %d", position);
    return op->saved[position].tensor;
}

const void *sp_op_attributes(const sp_op *op) { return op ? op->attributes : sp_fail("the op is NULL"); }

sp_shape sp_op_input_shape(const sp_op *op, int input) {
    if (op && input >= 0 && input < op->input_count) return op->inputs[input].shape;
    sp_fail("there is no input %d", input);
    return SP_NO_AXES;
}

// ---- The walk ----

static bool visit_once(walk *walk, spi_vertex *vertex) {
    if (vertex->visit && vertex->visit->walk == walk) return true;
    spi_visit *visit = spi_calloc(1, sizeof *visit + (size_t)grad_count(vertex) * sizeof(sp_tensor *));
    if (!visit || !spi_grow(&walk->visits, walk->count, sizeof(spi_visit *))) {
        free(visit);
        return false;
    }
    *visit = (spi_visit){.vertex = vertex, .walk = walk, .outer = vertex->visit};
    vertex->visit = walk->visits[walk->count++] = visit;
    return true;
}

// The list of visits is its own work queue, so no graph is too deep.
static void visit_all(walk *walk, sp_op *root) {
    visit_once(walk, &root->vertex);
    for (size_t next = 0; next < walk->count && !sp_error(); next++) {
        if (walk->visits[next]->vertex->is_leaf) continue;
        const sp_op *op = (const sp_op *)walk->visits[next]->vertex;
        if (op->freed)
            sp_fail("the graph was freed by an earlier backward pass, at %s; run the forward pass again", op->name);
        for (int i = 0; i < op->input_count; i++) {
            spi_vertex *vertex = op->inputs[i].vertex;
            if (vertex && visit_once(walk, vertex)) vertex->visit->edges_left++;
        }
    }
}

static uint64_t sequence_of(const void *visit) {
    const spi_vertex *vertex = (*(spi_visit *const *)visit)->vertex;
    return vertex->is_leaf ? 0 : ((const sp_op *)vertex)->sequence;
}

static int newest_first(const void *a, const void *b) {
    return (sequence_of(a) < sequence_of(b)) - (sequence_of(a) > sequence_of(b));
}

static void drop_grads(spi_visit *visit) {
    for (int i = 0; i < grad_count(visit->vertex); i++) {
        sp_release(visit->grads[i]);
        visit->grads[i] = NULL;
    }
}

static void complete_leaf(sp_tensor *x) {
    spi_leaf *leaf = spi_leaf_of(x);
    sp_tensor *grad = leaf->vertex.visit->grads[0];
    if (!grad || !leaf->wants_grad) return;
    sp_scope scope = sp_scope_open();
    sp_use_device(x->view.device);
    if (spi_current_grad(x)) {
        add_to(&leaf->grad, grad, x->view.dtype);
    } else if (!sp_error()) {
        // Clipping writes to a leaf's gradient, so it is a copy unless nothing else holds it.
        if (!is_private(grad) || grad->view.dtype != x->view.dtype) grad = spi_copy_as(grad, x->view.dtype);
        sp_retain(grad);
        spi_leaf_adopt_grad(x, grad);
    }
    drop_grads(leaf->vertex.visit);
    if (leaf->hook && !sp_error()) leaf->hook(x, leaf->hook_context);
    sp_scope_close(scope);
}

static void call_backward(sp_op *op) {
    bool nan_search = spi_current_settings()->nan_search;
    sp_scope scope = spi_op_scope_open(op);
    if (op->freed) sp_fail("the graph was freed by a backward pass inside this one");
    if (op->region && !sp_error()) spi_restore_saved(op);
    for (int i = 0; i < op->saved_count; i++) {
        const sp_tensor *saved = op->saved[i].tensor;
        if (saved && saved->storage->version != op->saved[i].version) {
            sp_fail("a %s tensor that it saved has since been written, by a copy, a load or an optimiser step",
                    SPI_SHAPE_TEXT(saved));
        }
    }
    if (!sp_error()) op->backward(op);
    for (int i = 0; i < op->input_count; i++) {
        spi_edge *edge = &op->inputs[i];
        if (edge->buffer) sp_op_add_grad(op, i, edge->buffer);
        sp_release(edge->buffer);
        edge->buffer = NULL;
    }
    for (int i = 0; nan_search && i < op->input_count; i++) {
        if (op->inputs[i].vertex) spi_search_for_nan(*slot_of(&op->inputs[i]), "the gradient of input", i);
    }
    sp_scope_close(scope);
}

static void run(sp_op *op, bool is_root) {
    bool reached = is_root;
    for (int i = 0; i < op->output_count; i++) reached |= op->vertex.visit->grads[i] != NULL;
    spi_profile_enter();
    if (reached) call_backward(op);
    spi_op_free_saved(op);
    drop_grads(op->vertex.visit);
    for (int i = 0; i < op->input_count && !sp_error(); i++) {
        spi_vertex *vertex = op->inputs[i].vertex;
        if (vertex && vertex->is_leaf && --vertex->visit->edges_left == 0) complete_leaf(op->inputs[i].source);
    }
    spi_profile_leave(op->name, true);
}

static void walk_from(sp_op *root) {
    walk walk = {0};
    visit_all(&walk, root);
    if (walk.count) qsort(walk.visits, walk.count, sizeof(spi_visit *), newest_first);
    for (size_t i = 0; i < walk.count && !walk.visits[i]->vertex->is_leaf && !sp_error(); i++) {
        run((sp_op *)walk.visits[i]->vertex, i == 0);
    }
    for (size_t i = 0; i < walk.count; i++) {
        drop_grads(walk.visits[i]);
        walk.visits[i]->vertex->visit = walk.visits[i]->outer;
        free(walk.visits[i]);
    }
    free(walk.visits);
}

// ---- Starting it ----

// The walk starts at one more op, whose inputs are the outputs and whose backward function hands out their upstreams.
static void hand_out_upstreams(sp_op *op) {
    for (int i = 0; i < op->input_count; i++) sp_op_add_grad(op, i, sp_op_saved(op, i));
}

static void check_start(sp_tensors outputs, sp_tensors upstreams) {
    if (outputs.count != upstreams.count)
        sp_fail("%d outputs but %d upstream gradients", outputs.count, upstreams.count);
    if (!spi_present(outputs.items, "the list of outputs") || !spi_present(upstreams.items, "the list of upstreams"))
        return;
    bool any_wanted = false;
    for (int i = 0; i < outputs.count; i++) {
        sp_tensor *output = outputs.items[i], *upstream = upstreams.items[i];
        if (!spi_present(output, "an output") || !spi_present(upstream, "an upstream gradient")) return;
        if (!spi_same_shape(sp_shape_of(output), sp_shape_of(upstream)) ||
            output->view.device != upstream->view.device) {
            sp_fail("an output is %s on %s, but its upstream gradient is %s on %s", SPI_SHAPE_TEXT(output),
                    sp_device_name(output->view.device), SPI_SHAPE_TEXT(upstream),
                    sp_device_name(upstream->view.device));
        }
        any_wanted |= sp_requires_grad(output);
    }
    if (!any_wanted)
        sp_fail("nothing behind this result wants a gradient: were gradients off, or is all of it frozen?");
}

bool sp_backward_from(sp_tensors outputs, sp_tensors upstreams) {
    sp_scope scope = spi_scope_open_named("backward");
    check_start(outputs, upstreams);
    if (!sp_error()) {
        sp_use_grad(true);
        spi_current_settings()->region = NULL;
        sp_op *root = sp_op_begin("backward", hand_out_upstreams, outputs);
        for (int i = 0; i < upstreams.count; i++) sp_op_save(root, upstreams.items[i]);
        sp_tensor *anchor = sp_op_end(root, sp_number(0));  // keeps the op, and so the graph, alive
        sp_use_grad(false);
        if (anchor) walk_from(root);
    }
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
