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

// The gradient of the sum of y with respect to x, which is a leaf that wants a gradient or a recorded result. It leaves
// the graph and the leaves' own gradients as they are. Unless gradients are off, the result is recorded like that of an
// op, so sp_gradient(sp_gradient(y, x), x) is a second derivative, and a loss can be made of it.
sp_tensor *sp_gradient(sp_tensor *y, sp_tensor *x);

typedef struct {
    bool retain_graph;  // false: what the ops on the way saved is freed, as by sp_backward
    bool create_graph;  // false. If set, the gradients are recorded results, and the graph is retained.
    bool allow_unused;  // false: an input that is behind no output is an error. If set, its gradient is zeros.
} sp_gradients_options;

sp_gradients_options sp_gradients_options_defaults(void);
// The long form. Each output has an upstream gradient of its shape; an empty list stands for ones. `grads` has room for
// a tensor for each input, of its shape and dtype; they are all NULL on failure, and may share storage. Only the ops
// between the inputs and the outputs run, and no hook does.
bool sp_gradients(sp_tensors outputs, sp_tensors upstreams, sp_tensors inputs, sp_tensor **grads,
                  sp_gradients_options options);

// A view of x through which no gradient flows.
sp_tensor *sp_detach(sp_tensor *x);

// ---- Making an op ----
// The built-in ops record themselves this way too:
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
// Whether a gradient is wanted for the input at this position; in the forward pass too. sp_gradients may want fewer.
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

// ---- Second derivatives of an op ----
// A pass that records its work refuses an op, by name, unless that made one of these two calls before it ended.

// `backward` is made of ops, and such a pass runs it in place of the op's own, which it may be:
//
//     sp_op_set_differentiable_backward(op, square_backward);
//
// Gradients are then on inside it, and sp_op_saved gives the inputs and outputs that were saved attached to the graph,
// as tensors of the current scope. Asking for any other float tensor is an error, since its dependence on the inputs is
// unknown, and so is sp_op_grad_buffer.
void sp_op_set_differentiable_backward(sp_op *op, void (*backward)(sp_op *op));

// For an op with kernels of its own: `form` fills `outputs` from `inputs` by other ops, and such a pass differentiates
// those. It may read sp_op_attributes. The op keeps for it whatever inputs it has not saved.
typedef void sp_plain_form(const sp_op *op, sp_tensor *const *inputs, sp_tensor **outputs);
void sp_op_set_plain_form(sp_op *op, sp_plain_form *form);

// sp_op_save for a tensor that stands for an input in both of those: a copy in another layout or dtype. With NULL the
// op says that no wanted gradient depends on the input's values, as for a bias, and its plain form gets zeros.
void sp_op_save_input(sp_op *op, int input, sp_tensor *x);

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
