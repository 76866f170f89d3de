// The tape: leaf.c keeps the gradients of leaves, record.c records ops, and backward.c walks them.
//
// A tensor's `tape` slot holds a leaf record, or the op that made it. References run one way, from results to ops to
// their inputs' ops and to leaf tensors, and an op saves detached views. So there are no cycles, and a graph dies with
// its last result. A pass that records attaches such a view again by a new op, which points at the old ones.
#ifndef SPOOL_AUTOGRAD_TAPE_H
#define SPOOL_AUTOGRAD_TAPE_H

#include "autograd/observer.h"
#include "tensor/tensor.h"

// What leaves and ops start with.
typedef struct {
    spi_object object;
    bool is_leaf;
    struct spi_visit *visit;  // what the innermost running walk knows of this vertex
} spi_vertex;

// ---- Leaves ----

typedef struct {
    spi_vertex vertex;
    bool wants_grad;
    spi_key *key;     // retained: a parameter's; else NULL
    sp_tensor *grad;  // retained, and contiguous
    // The thread that started `grad`, and its spi_failure_count at the time.
    uint64_t thread, failure_count;
    void (*hook)(sp_tensor *leaf, void *context);
    void *hook_context;
} spi_leaf;

// NULL unless x is, or was, a leaf that wants a gradient.
static inline spi_leaf *spi_leaf_of(const sp_tensor *x) {
    return x->tape && ((spi_vertex *)x->tape)->is_leaf ? x->tape : NULL;
}

// The same, with an error for any other tensor.
spi_leaf *spi_checked_leaf(const sp_tensor *x);
// The leaf's gradient, to read or add to; NULL if it has none, or on failure.
sp_tensor *spi_current_grad(const sp_tensor *leaf);
// Gives the leaf a gradient, or none, taking over the caller's reference.
void spi_leaf_adopt_grad(sp_tensor *leaf, sp_tensor *grad);
// Whether a failure since the leaf's gradient was started may have left it wrong.
bool spi_grad_is_invalid(const spi_leaf *leaf);

// ---- Ops ----

// One input of an op.
typedef struct {
    void *source;        // retained: the leaf tensor, or the op that made the input; NULL if no gradient is wanted
    spi_vertex *vertex;  // that leaf's record, or that op
    int output;          // which of that op's
    sp_shape shape;
    sp_dtype dtype;
    sp_device device;
    sp_tensor *buffer;  // what sp_op_grad_buffer gave the running backward function
    // Forward pass only: the input, or NULL; and what lets an output that views a leaf be told from a computed one.
    sp_tensor *tensor;
    const spi_storage *uncomputed_storage;
} spi_edge;

typedef struct {
    sp_tensor *tensor;          // retained, or NULL
    uint64_t version;           // of its storage, when the op ended
    int input, output;          // which of the op's it stands for, or -1
    bool is_for_plain_form;     // no other pass reads it
    const sp_tensor *original;  // forward pass only
} spi_saved;

struct sp_op {
    spi_vertex vertex;
    const char *name;
    spi_key *layer;               // retained: the key of the layer that called it, for errors; or NULL
    void (*backward)(sp_op *op);  // NULL if gradients are off
    // For a pass that records; either may be NULL.
    void (*differentiable_backward)(sp_op *op);
    sp_plain_form *plain_form;
    uint64_t serial;  // later ops and storages have higher ones
    sp_device device;
    bool has_device, recording, freed;
    int input_count, saved_count, output_count;
    spi_edge *inputs;
    spi_saved *saved;
    void *attributes;
    void *note;  // an object of an observer's, released with what the op saved; or NULL
    // Forward pass only.
    sp_scope scope;
    sp_tensor **outputs;
};

// False, with an error, for NULL or another object. The second is also false while an error is pending.
bool spi_is_op(const sp_op *op);
static inline bool spi_check_op(const sp_op *op) { return spi_is_op(op) && !sp_error(); }
// Opens the scope in which an op's forward or backward function runs.
sp_scope spi_op_scope_open(const sp_op *op);
// sp_op_end without a last output. An op that writes in place ends so, and then cannot fail after its write.
bool spi_op_close(sp_op *op);
// Which input x is, or -1. Forward pass only.
int spi_op_find_input(const sp_op *op, const sp_tensor *x);
void spi_op_drop_saved(sp_op *op);
// The same for good: the op cannot be walked again.
void spi_op_free_saved(sp_op *op);
// The backward function of an op that only moves, casts or broadcasts its input, all of which sp_op_add_grad undoes.
void spi_pass_gradient(sp_op *op);
// A view of `values` that stands for this input, and sends its gradient there. They have its shape, and any dtype.
sp_tensor *spi_attached(const spi_edge *input, sp_tensor *values);
// The same for an output of this dtype.
sp_tensor *spi_attached_output(const sp_op *op, int output, sp_dtype dtype, sp_tensor *values);

// ---- The backward pass ----

// A pass's arithmetic on gradients. The tape lies below the ops, so whoever starts a walk brings it: ops/gradients.c
// has sums in place, and recorded ones.
typedef struct {
    // Gives `grad` the device, shape and dtype of the input, and adds it to *sum, which is retained and NULL at first.
    void (*add)(sp_tensor **sum, sp_tensor *grad, const spi_edge *input);
    // Adds a leaf's whole sum to its gradient.
    void (*add_to_leaf)(sp_tensor *leaf, sp_tensor *sum);
} spi_gradient_sums;

// A bf16 weight that is used many times still sums its gradient in f32.
static inline sp_dtype spi_gradient_dtype(const spi_edge *input) {
    return input->vertex->is_leaf ? spi_sum_dtype(input->dtype) : input->dtype;
}

// Checked arguments. A pass with no targets adds to the gradients of all leaves.
typedef struct {
    sp_tensors outputs, upstreams, targets;
    sp_tensor **grads;  // takes the targets' gradients, retained, where one reached them
    sp_gradients_options options;
    const spi_gradient_sums *sums;
} spi_pass;

void spi_walk_back(const spi_pass *pass);
// In a backward function: the pass that runs it.
const spi_pass *spi_pass_of(const sp_op *op);
// During a walk: whether the gradient of this input may be one that the caller asked for.
bool spi_is_target(const spi_edge *input);
// During a walk: the gradient so far of an input that wants one, or NULL.
sp_tensor *spi_gradient_so_far(const spi_edge *input);
// Hands that sum to the current scope. The running backward function must include it in what it adds.
sp_tensor *spi_take_gradient_so_far(const spi_edge *input);

#endif
