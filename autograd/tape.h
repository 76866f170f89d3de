// The tape's own structs. A tensor's `tape` slot holds a leaf record, or the op that made it.
//
// References run one way, from results to ops to their inputs' ops and to leaf tensors, and an op saves detached views,
// so there are no cycles and a graph dies with its last result.
#ifndef SPOOL_AUTOGRAD_TAPE_H
#define SPOOL_AUTOGRAD_TAPE_H

#include "spool_ops.h"
#include "tensor/tensor.h"

typedef struct {
    spi_object object;
    bool is_leaf;
    struct spi_visit *visit;  // what the innermost running walk knows of this vertex
} spi_vertex;

typedef struct {
    spi_vertex vertex;
    bool wants_grad;
    char *name;       // a parameter's key, for pictures; else NULL
    sp_tensor *grad;  // contiguous
    // The thread that started `grad`, and that thread's spoil count at the time.
    uint64_t thread, failure_count;
    void (*hook)(sp_tensor *leaf, void *context);
    void *hook_context;
} spi_leaf;

// One input of an op.
typedef struct {
    void *source;  // retained: the leaf tensor, or the op that made the input; NULL if no gradient is wanted
    spi_vertex *vertex;
    int output;  // of that op
    sp_shape shape;
    sp_dtype dtype;
    sp_device device;
    sp_tensor *buffer;  // what sp_op_grad_buffer gave the running backward function
    // Forward pass only: lets an output that views a leaf be told from one that was computed.
    const spi_storage *uncomputed_storage;
} spi_edge;

typedef struct {
    sp_tensor *tensor;
    uint64_t version;
} spi_saved;

struct sp_op {
    spi_vertex vertex;
    const char *name;
    void (*backward)(sp_op *op);  // NULL if gradients are off
    uint64_t sequence;            // later ops have higher ones
    sp_device device;
    bool has_device, recording, freed;
    int input_count, saved_count, output_count;
    spi_edge *inputs;
    spi_saved *saved;
    void *attributes;
    // For an op of a recomputed function, which has let go of what it saved: that function, and its place there.
    struct spi_region *region;
    size_t place;
    // Forward pass only.
    sp_scope scope;
    sp_tensor **outputs;
    uint64_t nan_search_from;  // the first serial of the storages that the op made; 0 without a search
};

// NULL unless x is, or was, a leaf that wants a gradient.
static inline spi_leaf *spi_leaf_of(const sp_tensor *x) {
    return x->tape && ((spi_vertex *)x->tape)->is_leaf ? x->tape : NULL;
}

// Gives the leaf a gradient, or none, taking over the caller's reference.
void spi_leaf_adopt_grad(sp_tensor *leaf, sp_tensor *grad);
// The leaf's gradient, to read or add to; NULL if it has none. Inside a step, one from before that is an error.
sp_tensor *spi_current_grad(const sp_tensor *leaf);
// Whether a failure since the leaf's gradient was started may have left it wrong.
bool spi_grad_is_invalid(const spi_leaf *leaf);

// Opens the scope in which an op's forward or backward function runs.
sp_scope spi_op_scope_open(const sp_op *op);
// sp_op_end without a last output. An op that writes in place ends so, and then cannot fail after its write.
bool spi_op_close(sp_op *op);
void spi_op_drop_saved(sp_op *op);
// The same for good: the op cannot be walked again.
void spi_op_free_saved(sp_op *op);

// recompute.c. The first two do nothing to a NULL region.
void spi_region_note_input(struct spi_region *region, const sp_tensor *input);
void spi_region_note_op(struct spi_region *region, sp_op *op);
void spi_restore_saved(sp_op *op);

// step.c
void spi_step_check_input(const sp_step *step, const sp_tensor *input);
void spi_step_note_grad(sp_step *step, sp_tensor *leaf);
// For work on the host that every run needs: the step is then never captured. Does nothing to NULL.
void spi_step_forbid_capture(sp_step *step);
// For a change on the host that a captured step may have built on. Inside a step, such a change is an error.
void spi_steps_must_capture_again(const char *cause);

// finite.c
// The fault of the current device's state, as a tensor to compute with.
sp_tensor *spi_device_error_flag(void);
// Raises an error if x, which may be NULL, holds a NaN. `what` is its place in the running op.
void spi_search_for_nan(sp_tensor *x, const char *what, int position);

// profile.c, which times the outermost op between the first two.
void spi_profile_enter(void);
void spi_profile_leave(const char *op, bool backward);
void spi_profile_fallback(const char *op);
bool spi_profile_is_running(void);

#endif
