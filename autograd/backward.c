// The backward pass: it finds the ops behind the outputs, and runs their backward functions from the newest to the
// oldest, so that each has its whole upstream gradient when its turn comes.
#include <stdlib.h>

#include "autograd/tape.h"

typedef struct {
    const spi_gradient_sums *sums;
    struct spi_visit **visits;
    size_t count;
} walk;

// What one walk knows of one vertex. A walk that starts inside a backward function has visits of its own.
typedef struct spi_visit {
    spi_vertex *vertex;
    const walk *walk;
    struct spi_visit *outer;  // the visit of the walk around this one
    int64_t edges_left;       // for a leaf: the ops that have yet to add to its gradient
    sp_tensor *grads[];       // retained sums so far, one for each output
} spi_visit;

static int grad_count(const spi_vertex *vertex) { return vertex->is_leaf ? 1 : ((const sp_op *)vertex)->output_count; }

static sp_tensor **sum_of(const spi_edge *input) { return &input->vertex->visit->grads[input->output]; }

sp_tensor *spi_gradient_so_far(const spi_edge *input) { return *sum_of(input); }

// ---- The calls that a backward function makes ----

static bool is_running_backward(const sp_op *op) {
    return spi_check_op(op) && (op->vertex.visit || sp_fail("this call is for the backward function"));
}

sp_tensor *sp_op_upstream(const sp_op *op, int output) {
    if (!is_running_backward(op)) return NULL;
    if (output < 0 || output >= op->output_count) return sp_fail("there is no output %d", output);
    return op->vertex.visit->grads[output];
}

sp_tensor *sp_op_saved(const sp_op *op, int position) {
    if (!spi_check_op(op)) return NULL;
    if (position < 0 || position >= op->saved_count) return sp_fail("nothing was saved at position %d", position);
    return op->saved[position].tensor;
}

// These two work while an error is pending, as backward functions use their results unchecked.
const void *sp_op_attributes(const sp_op *op) { return spi_is_op(op) ? op->attributes : NULL; }

sp_shape sp_op_input_shape(const sp_op *op, int input) {
    if (spi_is_op(op) && input >= 0 && input < op->input_count) return op->inputs[input].shape;
    sp_fail("there is no input %d", input);
    return SP_NO_AXES;
}

void sp_op_add_grad(sp_op *op, int input, sp_tensor *grad) {
    if (sp_op_wants_grad(op, input) && is_running_backward(op) && spi_present(grad, "a gradient"))
        op->vertex.visit->walk->sums->add(sum_of(&op->inputs[input]), grad, &op->inputs[input]);
}

sp_tensor *sp_op_grad_buffer(sp_op *op, int input, bool *accumulate) {
    if (!sp_op_wants_grad(op, input) || !is_running_backward(op) || !spi_present(accumulate, "accumulate")) return NULL;
    spi_edge *edge = &op->inputs[input];
    sp_tensor **sum = sum_of(edge);
    if (!edge->buffer && spi_is_private(*sum) && (*sum)->view.dtype == edge->dtype &&
        edge->dtype == spi_gradient_dtype(edge)) {
        edge->buffer = *sum;  // it goes back when the backward function returns
        *sum = NULL;
        edge->buffer->storage->version++;
    }
    *accumulate = edge->buffer != NULL;
    if (!edge->buffer) sp_retain(edge->buffer = sp_empty(edge->shape, edge->dtype));
    return edge->buffer;
}

// ---- Finding the ops ----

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

static uint64_t serial_of(const void *visit) {
    const spi_vertex *vertex = (*(spi_visit *const *)visit)->vertex;
    return vertex->is_leaf ? 0 : ((const sp_op *)vertex)->serial;
}

static int newest_first(const void *a, const void *b) {
    return (serial_of(a) < serial_of(b)) - (serial_of(a) > serial_of(b));
}

// ---- Running them ----

static void drop_grads(spi_visit *visit) {
    for (int i = 0; i < grad_count(visit->vertex); i++) {
        sp_release(visit->grads[i]);
        visit->grads[i] = NULL;
    }
}

static void check_saved(const sp_op *op) {
    if (op->freed) sp_fail("the graph was freed by a backward pass inside this one");
    for (int i = 0; i < op->saved_count; i++) {
        const sp_tensor *saved = op->saved[i].tensor;
        if (!saved || saved->storage->version == op->saved[i].version) continue;
        sp_fail("a %s tensor that it saved has since been written, by a copy, a load or an optimiser step",
                SPI_SHAPE_TEXT(saved));
    }
}

static void call_backward(sp_op *op) {
    spi_notify((spi_event){SPI_BACKWARD_BEGINS, .op = op});
    sp_scope scope = spi_op_scope_open(op);
    check_saved(op);
    if (!sp_error()) op->backward(op);
    for (int i = 0; i < op->input_count; i++) {
        spi_edge *edge = &op->inputs[i];
        if (edge->buffer) sp_op_add_grad(op, i, edge->buffer);
        sp_release(edge->buffer);
        edge->buffer = NULL;
    }
    sp_scope_close(scope);
    spi_notify((spi_event){SPI_BACKWARD_ENDS, .op = op});
}

static void complete_leaf(sp_tensor *x) {
    spi_leaf *leaf = spi_leaf_of(x);
    spi_visit *visit = leaf->vertex.visit;
    if (!visit->grads[0] || !leaf->wants_grad) return;
    sp_scope scope = sp_scope_open();
    sp_use_device(x->view.device);
    visit->walk->sums->add_to_leaf(x, visit->grads[0]);
    drop_grads(visit);
    if (leaf->hook && !sp_error()) leaf->hook(x, leaf->hook_context);
    sp_scope_close(scope);
}

static void pass_through(sp_op *op, bool is_root) {
    bool reached = is_root;
    for (int i = 0; i < op->output_count; i++) reached |= op->vertex.visit->grads[i] != NULL;
    if (reached) call_backward(op);
    spi_op_free_saved(op);
    drop_grads(op->vertex.visit);
    for (int i = 0; i < op->input_count && !sp_error(); i++) {
        spi_vertex *vertex = op->inputs[i].vertex;
        if (vertex && vertex->is_leaf && --vertex->visit->edges_left == 0) complete_leaf(op->inputs[i].source);
    }
}

// The walk starts at one more op, whose inputs are the outputs and whose backward function hands out their upstreams.
static void hand_out_upstreams(sp_op *op) {
    for (int i = 0; i < op->input_count; i++) sp_op_add_grad(op, i, sp_op_saved(op, i));
}

void spi_walk_back(sp_tensors outputs, sp_tensors upstreams, const spi_gradient_sums *sums) {
    sp_scope scope = sp_scope_open();
    sp_use_grad(true);
    sp_op *root = sp_op_begin("backward", hand_out_upstreams, outputs);
    for (int i = 0; i < upstreams.count; i++) sp_op_save(root, upstreams.items[i]);
    sp_keep(root);  // it has no output to keep it, and so the graph, alive
    walk walk = {.sums = sums};
    if (root && spi_op_close(root)) visit_all(&walk, root);
    sp_use_grad(false);

    if (walk.count) qsort(walk.visits, walk.count, sizeof(spi_visit *), newest_first);
    for (size_t i = 0; i < walk.count && !walk.visits[i]->vertex->is_leaf && !sp_error(); i++)
        pass_through((sp_op *)walk.visits[i]->vertex, i == 0);

    for (size_t i = 0; i < walk.count; i++) {
        drop_grads(walk.visits[i]);
        walk.visits[i]->vertex->visit = walk.visits[i]->outer;
        free(walk.visits[i]);
    }
    free(walk.visits);
    sp_scope_close(scope);
}
