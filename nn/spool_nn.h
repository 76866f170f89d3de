// Modules, the common layers and optimisers. Programs include <spool.h>, which includes this.
#ifndef SPOOL_NN_H
#define SPOOL_NN_H

#include "spool_ops.h"

SP_PUBLIC_BEGIN

// ---- Modules ----
// A module is a named group of parameters, buffers and other modules. The names along the way make a dotted key, such
// as "block.q_proj.weight", which leaves out the name of the module that is asked. A module with a NULL parent is a
// root and belongs to the current scope; the rest belong to their parent. Tensors that these calls return are borrowed
// from the module.

typedef struct sp_module sp_module;

// A name is not empty, and is unique under its parent.
sp_module *sp_module_new(sp_module *parent, const char *name);
// Every layer is a module too. This changes the pointer's type, and refuses what is no layer.
sp_module *sp_module_of(void *layer);

// Makes a contiguous float leaf a parameter, and returns it. A tensor added twice (tied weights) is listed, stepped and
// saved once, under its first key.
sp_tensor *sp_module_add_parameter(sp_module *module, const char *name, sp_tensor *value);
// A tensor that is saved and loaded but not trained. Change it with sp_copy_into.
sp_tensor *sp_module_add_buffer(sp_module *module, const char *name, sp_tensor *value);

// The parameters of the module and of all below it, in the order they were added. sp_grad gives their gradients.
// A position outside 0 .. count - 1 is an error.
int sp_module_parameter_count(const sp_module *module);
sp_tensor *sp_module_parameter(const sp_module *module, int position);
const char *sp_module_parameter_key(const sp_module *module, int position);
int64_t sp_module_numel(const sp_module *module);  // the elements of all of them
// The parameter or buffer with this key; an unknown key is an error.
sp_tensor *sp_module_get(const sp_module *module, const char *key);
// The same for a module below it. Cast the pointer to the type of layer that it is.
sp_module *sp_module_child(const sp_module *module, const char *key);

// Frozen parameters get no gradient and are never stepped, but are saved. sp_set_requires_grad freezes a single one.
bool sp_module_freeze(sp_module *module, bool frozen);
// Drops the gradients. Works while an error is pending.
void sp_zero_grad(sp_module *module);
// Scales all gradients together so that their norm is at most `max_norm`. Returns the norm before that, as a tensor,
// so that nothing waits for the GPU.
sp_tensor *sp_clip_grad_norm(sp_module *module, double max_norm);

// ---- Copying, moving and averaging modules ----

// A new root with copies of all below the module, tied and frozen as they are, without gradients or hooks. In layers'
// fields, pointers to its tensors, modules and fields then lead to their copies. Any other pointer is copied as it is,
// and not followed: keep a list of layers in the fields themselves.
sp_module *sp_module_clone(const sp_module *module);
// These change the parameters, their gradients and the buffers in place, so pointers to them stay good; a cast leaves
// out integers and bools. After a failure nothing has changed. Earlier views keep the old values, and an earlier
// optimiser or graph that no longer fits is an error to use.
bool sp_module_to_device(sp_module *module, sp_device device);
bool sp_module_cast(sp_module *module, sp_dtype dtype);
// average = decay * average + (1 - decay) * source for the parameters (an EMA), while the buffers are copied, as in
// PyTorch's AveragedModel. A decay of 0 copies all. The two have the same keys and shapes, but any dtypes and devices.
bool sp_module_average(sp_module *average, const sp_module *source, double decay);

// ---- A layer of your own ----
// The library's layers are made with these calls too. nn/attention/multihead.c is a whole one, to copy and change.

// A module with `size` zeroed bytes for its fields. `kind` names the type of layer, and must outlive it.
sp_module *sp_layer_new(sp_module *parent, const char *name, const char *kind, size_t size);
// Those fields. NULL, with an error, unless the layer is of this kind. It works while an error is pending.
void *sp_layer_fields(const void *layer, const char *kind);
// A scope for the layer's forward pass. Errors inside it, and in the backward functions of its ops, name the layer's
// key.
sp_scope sp_layer_scope_open(const void *layer);

// ---- Layers ----
// Parameters go on the current device in the current float dtype, with PyTorch's names and initialisation.
// A layer is owned as a module is. A size below 1 or a bad field is refused by name, and leaves the parent as it was;
// running out of memory may leave part of the layer in it.

// weight [out, in] and bias [out]. x [..., in] -> [..., out].
typedef struct sp_linear sp_linear;
sp_linear *sp_linear_new(sp_module *parent, const char *name, int64_t in, int64_t out);
sp_linear *sp_linear_new_without_bias(sp_module *parent, const char *name, int64_t in, int64_t out);
sp_tensor *sp_linear_forward(const sp_linear *layer, sp_tensor *x);
// residual + linear(x): in one pass, if the residual has the result's shape.
sp_tensor *sp_linear_forward_onto(const sp_linear *layer, sp_tensor *x, sp_tensor *residual);
// outputs[i] = layers[i](x), which casts x once, and may run them in one kernel. All are NULL on failure.
bool sp_linear_forward_many(int count, sp_linear *const *layers, sp_tensor *x, sp_tensor **outputs);
// residual + down(activation(gate(x)) * up(x)), or with no gate, residual + down(activation(up(x))). The residual may
// be NULL too. sp_silu with a gate (SwiGLU), and sp_gelu and sp_gelu_tanh without, run inside the products' kernels.
sp_tensor *sp_feed_forward(const sp_linear *gate, const sp_linear *up, const sp_linear *down,
                           sp_tensor *(*activation)(sp_tensor *x), sp_tensor *x, sp_tensor *residual);

// weight [count, width]. index [...] -> [..., width].
typedef struct sp_embedding sp_embedding;
sp_embedding *sp_embedding_new(sp_module *parent, const char *name, int64_t count, int64_t width);
sp_tensor *sp_embedding_forward(const sp_embedding *layer, sp_tensor *index);

// weight and bias [width], over the last axis. PyTorch's eps is 1e-5.
typedef struct sp_layer_norm sp_layer_norm;
sp_layer_norm *sp_layer_norm_new(sp_module *parent, const char *name, int64_t width, double eps);
sp_tensor *sp_layer_norm_forward(const sp_layer_norm *layer, sp_tensor *x);
// sp_autocast of that, in one pass: for a result that goes only into Linears.
sp_tensor *sp_layer_norm_forward_autocast(const sp_layer_norm *layer, sp_tensor *x);

// weight [width], over the last axis.
typedef struct sp_rms_norm sp_rms_norm;
sp_rms_norm *sp_rms_norm_new(sp_module *parent, const char *name, int64_t width, double eps);
sp_tensor *sp_rms_norm_forward(const sp_rms_norm *layer, sp_tensor *x);
sp_tensor *sp_rms_norm_forward_autocast(const sp_rms_norm *layer, sp_tensor *x);

// fc2(gelu(fc1(x))): [..., width] -> [..., inner] -> [..., width].
typedef struct sp_mlp sp_mlp;
sp_mlp *sp_mlp_new(sp_module *parent, const char *name, int64_t width, int64_t inner);
// The same with any function in place of sp_gelu, such as sp_relu or one of your own, that keeps the shape.
sp_mlp *sp_mlp_new_with_activation(sp_module *parent, const char *name, int64_t width, int64_t inner,
                                   sp_tensor *(*activation)(sp_tensor *x));
sp_tensor *sp_mlp_forward(const sp_mlp *layer, sp_tensor *x);
sp_tensor *sp_mlp_forward_onto(const sp_mlp *layer, sp_tensor *x, sp_tensor *residual);  // residual + mlp(x)

// ---- Optimisers ----
// An optimiser steps the parameters that its module has when it is made, all on one device, as PyTorch's does. It
// belongs to the current scope, and keeps the module alive. f16 is stepped in f32, with f32 moments, and then rounded.
// bf16 is refused, since its 8 bits would lose most steps.

typedef struct sp_optimizer sp_optimizer;

typedef struct {
    double rate;
    double beta1, beta2;  // 0.9, 0.999
    double eps;           // 1e-8
    double weight_decay;  // 0.01
} sp_adamw_config;

sp_adamw_config sp_adamw_defaults(double rate);
sp_optimizer *sp_adamw_new(sp_module *module, sp_adamw_config config);

typedef struct {
    double rate;
    double momentum;      // 0
    double weight_decay;  // 0; added to the gradient
    bool nesterov;        // false
} sp_sgd_config;

sp_sgd_config sp_sgd_defaults(double rate);
sp_optimizer *sp_sgd_new(sp_module *module, sp_sgd_config config);

// Steps each parameter that has a gradient; the others stay untouched, decay included.
bool sp_optimizer_step(sp_optimizer *optimizer);
bool sp_optimizer_set_rate(sp_optimizer *optimizer, double rate);
// Gives one parameter a multiplier of the rate and a weight decay of its own.
bool sp_optimizer_tune(sp_optimizer *optimizer, const sp_tensor *parameter, double rate_scale, double weight_decay);
// Has AdamW step one matrix by Muon, which often learns hidden layers in far fewer steps; leave embeddings and the last
// layer out. It is torch.optim.Muon with "match_rms_adamw", so the rate and the decay keep their meaning, and with
// beta1 as its momentum. Under mixed precision its products run in bf16. Fails for SGD, and for a tensor that is no
// matrix.
bool sp_optimizer_use_muon(sp_optimizer *optimizer, const sp_tensor *matrix);
// The state as a module of buffers, borrowed, to save and load like any other: "learning_rate", and for each parameter
// "KEY.step" with "KEY.exp_avg" and "KEY.exp_avg_sq" (AdamW) or "KEY.momentum_buffer" (SGD).
sp_module *sp_optimizer_state(sp_optimizer *optimizer);

// ---- Schedules: factors to multiply the rate by ----

// Rises in a line to 1 over the first `warmup_steps` steps, which count from 0.
double sp_warmup_schedule(int64_t step, int64_t warmup_steps);
// Falls along half a cosine from 1 to `final_factor` as `progress` goes from 0 to 1.
double sp_cosine_schedule(double progress, double final_factor);

SP_PUBLIC_END

#endif
