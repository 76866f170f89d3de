// The gradient tape, and the calls that make an op. Programs include <spool.h>, which includes this.
#ifndef SPOOL_TAPE_H
#define SPOOL_TAPE_H

#include "spool_tensor.h"

SP_PUBLIC_BEGIN

// A borrowed list of tensors. SP_TENSORS(a, b) makes one that lasts for the call that it is passed to.
typedef struct {
    int count;
    sp_tensor *const *items;
} sp_tensors;

// ---- Gradients ----

// Makes a float tensor a leaf that wants a gradient, or stops it wanting one. Returns x. Refuses a recorded result.
sp_tensor *sp_set_requires_grad(sp_tensor *x, bool on);
// True for such a leaf, and for a recorded result: one that an op made from a tensor that wants a gradient.
bool sp_requires_grad(const sp_tensor *x);
// The leaf's gradient, of its shape and dtype. NULL, with no error, if it has none. It is the gradient itself and
// no copy; the current scope shares it. Refuses a recorded result.
sp_tensor *sp_grad(const sp_tensor *leaf);
// Replaces the leaf's gradient by a copy of `grad`, of its shape, or drops it if `grad` is NULL.
bool sp_set_grad(sp_tensor *leaf, sp_tensor *grad);
// Calls `hook` in each backward pass that reaches the leaf, as soon as its gradient is complete. NULL removes it.
bool sp_set_grad_hook(sp_tensor *leaf, void (*hook)(sp_tensor *leaf, void *context), void *context);

// Adds the gradient of a one-element result to every leaf behind it, and frees what the ops saved. Walking a freed
// graph again, or one whose saved tensors were since written, is an error. After an error, optimisers refuse the
// gradients that exist until they are dropped.
bool sp_backward(sp_tensor *loss);
// The same from several outputs, each with an upstream gradient of its shape.
bool sp_backward_from(sp_tensors outputs, sp_tensors upstreams);

// A view of x through which no gradient flows.
sp_tensor *sp_detach(sp_tensor *x);
// For recurrent state: releases *slot (NULL at first) and puts there a retained, detached view of `next`. On failure
// the slot keeps what it had. Release the slot at the end.
bool sp_swap_state(sp_tensor **slot, sp_tensor *next);

// ---- Making an op ----
// Every op of the library is made this way too:
//
//     static void square_backward(sp_op *op) {
//         sp_op_add_grad(op, 0, sp_mul(sp_op_upstream(op, 0), sp_mul_scalar(sp_op_saved(op, 0), 2)));
//     }
//     sp_tensor *square(sp_tensor *x) {
//         sp_op *op = sp_op_begin("square", square_backward, SP_TENSORS(x));
//         if (!op) return NULL;
//         sp_op_save(op, x);
//         return sp_op_end(op, sp_mul(x, x));
//     }
//
// Between begin and end, and in the backward function, a scope is open whose current device is that of the inputs,
// and in which nothing is recorded or cast. sp_fail raises an error from either.

typedef struct sp_op sp_op;

// Returns NULL if an error is pending, an input is NULL, or the inputs are on two devices. `name` must outlive the
// graph. With no `backward` the op's outputs want no gradient.
sp_op *sp_op_begin(const char *name, void (*backward)(sp_op *op), sp_tensors inputs);
// Adds one more input, before anything is saved. It may be NULL, and takes the next position either way.
void sp_op_add_input(sp_op *op, sp_tensor *input);
// Whether a gradient is wanted for the input at this position; in the forward pass too.
bool sp_op_wants_grad(const sp_op *op, int input);
// Keeps a tensor (or NULL) for the backward function, at the next position. Free if no gradient is wanted.
void sp_op_save(sp_op *op, sp_tensor *x);
// Keeps a copy of `size` bytes for the backward function.
void sp_op_set_attributes(sp_op *op, const void *attributes, size_t size);
// For an op with several outputs: declares the next one, and returns the tensor to give to the caller.
sp_tensor *sp_op_add_output(sp_op *op, sp_tensor *output);
// Declares the last output, closes the op's scope, and returns the tensor to give to the caller: NULL on an error.
sp_tensor *sp_op_end(sp_op *op, sp_tensor *output);

// In the backward function. What these return is borrowed until it returns, and a position that the op lacks is an
// error.
sp_tensor *sp_op_upstream(const sp_op *op, int output);  // any view; NULL for an output that no gradient reached
sp_tensor *sp_op_saved(const sp_op *op, int position);
const void *sp_op_attributes(const sp_op *op);
sp_shape sp_op_input_shape(const sp_op *op, int input);
// Adds to an input's gradient, if it wants one. `grad` is summed over axes that the input was broadcast along, and
// cast to the input's dtype.
void sp_op_add_grad(sp_op *op, int input, sp_tensor *grad);
// The other way to do that, which spares a pass: a contiguous tensor of the input's shape and dtype. The op adds its
// share to it if *accumulate is set, and fills it if not. NULL if the input wants no gradient.
sp_tensor *sp_op_grad_buffer(sp_op *op, int input, bool *accumulate);

// Compares the gradients of `function` with central finite differences, on f64 copies of the float inputs, for every
// input element. Returns false on a mismatch, with an error that names the input, the element and both values.
bool sp_check_grad(sp_tensor *(*function)(sp_tensor *const *inputs, void *context), sp_tensors inputs, void *context);

// ---- Activation checkpointing ----

typedef void sp_recomputed_function(sp_tensor *const *inputs, sp_tensor **outputs, void *context);

// Runs `function`, which fills `output_count` outputs, and keeps its inputs but none of its activations. The backward
// pass runs it again, with the same random numbers and settings, so `context` must last until then. Gradients are those
// of a plain call, for parameters that it reaches through the context too. It is an error if it runs other ops the
// second time, or if a tensor that it reads has been written.
bool sp_recompute(sp_recomputed_function *function, sp_tensors inputs, int output_count, sp_tensor **outputs,
                  void *context);

// ---- Steps ----
// A step is a function that a program runs again and again. On a GPU its second run is captured as a CUDA graph, which
// later runs replay without calling it; on the CPU it is just called. So that the two agree:
//   - Changing values enter only by copies into tensors made beforehand, and results leave the same way. The plain
//     numbers and shapes that the function uses are taken to be fixed: after changing one, call sp_step_reset.
//   - Gradients last for one run. The step drops those that it made.
//   - What a replay would leave out is an error inside a step on both devices: reading back, sp_from_array, a swap of
//     state, a decoding cache, making a module, and setting a seed, a learning rate or a topk.
// Replays draw new random numbers, and see a new learning rate. Other settings, a changed topk, a frozen parameter or a
// swap of state between runs make the step capture again. Gradient hooks run only when the function does.

typedef struct sp_step sp_step;

// The step runs on the current device, on this thread, and belongs to the current scope.
sp_step *sp_step_new(void (*function)(void *context), void *context);
// The function runs in a scope of its own.
bool sp_step_run(sp_step *step);
// Drops the graph and its memory.
void sp_step_reset(sp_step *step);
bool sp_step_is_captured(const sp_step *step);

// ---- Looking inside ----
// Returned text belongs to the current scope.

// The graph behind x in Graphviz's dot language: ops, leaves and shapes.
const char *sp_tape_to_dot(const sp_tensor *x);

// One line of the profile. The ops that an op calls count as part of it, so the times add up.
typedef struct {
    const char *op;
    int64_t calls, backward_calls;
    int64_t fallbacks;  // calls that no fused kernel took
    double seconds, backward_seconds;
} sp_profile_entry;

// Starts this thread's profile afresh. While it runs, each op waits for the GPU.
void sp_profile_start(void);
void sp_profile_stop(void);
// The line at this position, slowest first; `op` is NULL past the last.
sp_profile_entry sp_profile_at(int position);
// The whole profile as a table.
const char *sp_profile_report(void);

SP_PUBLIC_END

#ifdef __cplusplus
template <int Count>
struct sp_tensor_array {
    sp_tensor *items[Count];
    operator sp_tensors() const { return {Count, items}; }
};
template <typename... Tensors>
inline sp_tensor_array<sizeof...(Tensors)> SP_TENSORS(Tensors... tensors) {
    return {{tensors...}};
}
#else
#define SP_TENSORS(...) \
    ((sp_tensors){sizeof((sp_tensor *[]){__VA_ARGS__}) / sizeof(sp_tensor *), (sp_tensor *[]){__VA_ARGS__}})
#endif

#endif
