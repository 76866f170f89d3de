// The backward pass: it finds the ops behind the outputs, and runs their backward functions from the newest to the
// oldest, so that each has its whole upstream gradient when its turn comes.
#include <stdlib.h>

#include "autograd/tape.h"

typedef struct {
    const spi_pass *pass;
    uint64_t horizon;  // no target lies behind an op of this serial or a lower one
    struct spi_visit **visits;
    size_t count;
} walk;

// What one walk knows of one vertex. A walk that starts inside a backward function has visits of its own.
typedef struct spi_visit {
    spi_vertex *vertex;
    const walk *walk;
    struct spi_visit *outer;  // the visit of the walk around this one
    int64_t edges_left;       // for a leaf: the ops that have yet to add to its gradient
    bool is_target;           // its gradient is asked for
    bool runs;                // it is an op with a target behind it
    sp_tensor *grads[];       // retained sums so far, one for each output
} spi_visit;

static int grad_count(const spi_vertex *vertex) { return vertex->is_leaf ? 1 : ((const sp_op *)vertex)->output_count; }

static sp_tensor **sum_of(const spi_edge *input) { return &input->vertex->visit->grads[input->output]; }

sp_tensor *spi_gradient_so_far(const spi_edge *input) { return *sum_of(input); }

sp_tensor *spi_take_gradient_so_far(const spi_edge *input) {
    sp_tensor *sum = *sum_of(input);
    *sum_of(input) = NULL;
    return spi_own(sum);
}

bool spi_is_target(const spi_edge *input) {
    const spi_visit *visit = input->vertex ? input->vertex->visit : NULL;
    return visit && visit->is_target && visit->walk->pass->targets.count;
}

static bool is_wanted(const spi_edge *input) {
    return input->vertex && (input->vertex->visit->is_target || input->vertex->visit->runs);
}

// ---- The calls that a backward function makes ----

const spi_pass *spi_pass_of(const sp_op *op) { return op->vertex.visit->walk->pass; }

static bool is_being_recorded(const sp_op *op) { return op->vertex.visit && spi_pass_of(op)->options.create_graph; }

bool sp_op_wants_grad(const sp_op *op, int input) {
    if (!op || !spi_is_op(op) || input < 0 || input >= op->input_count) return false;
    return op->vertex.visit ? is_wanted(&op->inputs[input]) : op->inputs[input].source != NULL;
}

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
    const spi_saved *saved = &op->saved[position];
    sp_tensor *x = saved->tensor;
    if (!x || !is_being_recorded(op) || !spi_is_float(x->view.dtype) || x->is_number) return x;
    if (saved->input >= 0) return spi_attached(&op->inputs[saved->input], x);
    if (saved->output >= 0) return spi_attached_output(op, saved->output, x->view.dtype, x);
    return sp_fail("the tensor saved at position %d is no input or output, so it cannot be differentiated", position);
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
        spi_pass_of(op)->sums->add(sum_of(&op->inputs[input]), grad, &op->inputs[input]);
}

sp_tensor *sp_op_grad_buffer(sp_op *op, int input, bool *accumulate) {
    if (!sp_op_wants_grad(op, input) || !is_running_backward(op) || !spi_present(accumulate, "accumulate")) return NULL;
    if (is_being_recorded(op)) return sp_fail("what is written to a gradient's buffer cannot be differentiated");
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

static uint64_t serial_of(const spi_vertex *vertex) { return vertex->is_leaf ? 0 : ((const sp_op *)vertex)->serial; }

// The list of visits is its own work queue, so no graph is too deep.
static void visit_all(walk *walk, sp_op *root) {
    visit_once(walk, &root->vertex);
    for (size_t next = 0; next < walk->count && !sp_error(); next++) {
        if (serial_of(walk->visits[next]->vertex) <= walk->horizon) continue;
        const sp_op *op = (const sp_op *)walk->visits[next]->vertex;
        for (int i = 0; i < op->input_count; i++) {
            spi_vertex *vertex = op->inputs[i].vertex;
            const spi_view *now = vertex && vertex->is_leaf ? spi_view_of(op->inputs[i].source) : NULL;
            if (now && (now->device != op->inputs[i].device || now->dtype != op->inputs[i].dtype))
                sp_fail("an input of %s has since been moved or cast; run the forward pass again", op->name);
            if (vertex && visit_once(walk, vertex)) vertex->visit->edges_left++;
        }
    }
}

static int newest_first(const void *a, const void *b) {
    uint64_t first = serial_of((*(spi_visit *const *)a)->vertex), second = serial_of((*(spi_visit *const *)b)->vertex);
    return (first < second) - (first > second);
}

// NULL if the walk does not come by x.
static spi_visit *visit_of(const walk *walk, const sp_tensor *x) {
    spi_visit *visit = ((const spi_vertex *)x->tape)->visit;
    return visit && visit->walk == walk ? visit : NULL;
}

// From the oldest to the newest, so that an op's inputs are settled before it is.
static void choose_ops(const walk *walk) {
    sp_tensors targets = walk->pass->targets;
    for (int i = 0; i < targets.count; i++) {
        spi_visit *visit = visit_of(walk, targets.items[i]);
        if (visit) visit->is_target = true;
        if (!visit && !walk->pass->options.allow_unused) sp_fail("no output was computed from input %d", i);
    }
    const sp_op *freed = NULL;
    for (size_t i = walk->count; i-- > 0 && !sp_error();) {
        spi_visit *visit = walk->visits[i];
        visit->is_target |= !targets.count && visit->vertex->is_leaf;
        if (serial_of(visit->vertex) <= walk->horizon) continue;
        const sp_op *op = (const sp_op *)visit->vertex;
        for (int input = 0; input < op->input_count; input++) visit->runs |= is_wanted(&op->inputs[input]);
        if (visit->runs && op->freed) freed = op;
    }
    if (freed)
        sp_fail("the graph was freed by an earlier backward pass, at %s; run the forward pass again", freed->name);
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
        if (op->saved[i].is_for_plain_form && !is_being_recorded(op)) continue;
        sp_fail("a %s tensor that it saved has since been written, by a copy, a load or an optimiser step",
                SPI_SHAPE_TEXT(saved));
    }
}

static void call_backward(sp_op *op) {
    spi_notify((spi_event){SPI_BACKWARD_BEGINS, .op = op});
    sp_scope scope = spi_op_scope_open(op);
    check_saved(op);
    if (is_being_recorded(op) && !op->differentiable_backward)
        sp_fail("the op has no second derivative: it gave neither a differentiable backward function nor a plain form");
    sp_use_grad(is_being_recorded(op));
    if (!sp_error()) (is_being_recorded(op) ? op->differentiable_backward : op->backward)(op);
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
    visit->walk->pass->sums->add_to_leaf(x, visit->grads[0]);
    drop_grads(visit);
    if (leaf->hook && !sp_error()) leaf->hook(x, leaf->hook_context);
    sp_scope_close(scope);
}

static void pass_through(sp_op *op, bool is_root) {
    spi_visit *visit = op->vertex.visit;
    const spi_pass *pass = spi_pass_of(op);
    bool reached = is_root;
    for (int i = 0; i < op->output_count; i++) {
        reached |= visit->grads[i] != NULL;
        if (visit->is_target) spi_share(visit->grads[i]);  // nobody writes to what is shared
    }
    if (visit->runs && reached) call_backward(op);
    if (visit->runs && !pass->options.retain_graph) spi_op_free_saved(op);
    if (!visit->is_target) drop_grads(visit);
    for (int i = 0; i < op->input_count && !pass->targets.count && !sp_error(); i++) {
        spi_vertex *vertex = op->inputs[i].vertex;
        if (vertex && vertex->is_leaf && --vertex->visit->edges_left == 0) complete_leaf(op->inputs[i].source);
    }
}

// The walk starts at one more op, whose inputs are the outputs and whose backward function hands out their upstreams.
static void hand_out_upstreams(sp_op *op) {
    for (int i = 0; i < op->input_count; i++) sp_op_add_grad(op, i, spi_pass_of(op)->upstreams.items[i]);
}

void spi_walk_back(const spi_pass *pass) {
    sp_scope scope = sp_scope_open();
    sp_use_grad(true);
    sp_op *root = sp_op_begin("backward", hand_out_upstreams, pass->outputs);
    if (root) root->differentiable_backward = hand_out_upstreams;
    sp_keep(root);  // it has no output to keep it, and so the graph, alive
    walk walk = {.pass = pass};
    for (int i = 0; i < pass->targets.count; i++) {
        uint64_t serial = serial_of(pass->targets.items[i]->tape);
        if (!i || serial < walk.horizon) walk.horizon = serial;
    }
    if (root && spi_op_close(root)) visit_all(&walk, root);
    sp_use_grad(false);

    if (walk.count) qsort(walk.visits, walk.count, sizeof(spi_visit *), newest_first);
    choose_ops(&walk);
    for (size_t i = 0; i < walk.count && !walk.visits[i]->vertex->is_leaf && !sp_error(); i++)
        pass_through((sp_op *)walk.visits[i]->vertex, i == 0);
    for (int i = 0; i < pass->targets.count; i++) {
        const spi_visit *visit = visit_of(&walk, pass->targets.items[i]);
        sp_retain(pass->grads[i] = visit ? visit->grads[pass->targets.items[i]->tape_output] : NULL);
    }

    for (size_t i = 0; i < walk.count; i++) {
        drop_grads(walk.visits[i]);
        walk.visits[i]->vertex->visit = walk.visits[i]->outer;
        free(walk.visits[i]);
    }
    free(walk.visits);
    sp_scope_close(scope);
}
