// The linear op. Its inputs are x, the residual, and each Linear's weight and bias. It saves the left factor and each
// weight.
//
// In an MLP the activation is no op of its own. The first op computes it, unrecorded, from its one or two results. The
// second has those as its inputs, saves them too, and takes the activation for its left factor.
#include "autograd/ops/linear.h"

#include "autograd/ops/product.h"
#include "autograd/ops/recorded_gradient.h"
#include "kernels/linear.h"

enum { X, SECOND_X, RESIDUAL, FIRST_WEIGHT };
enum { SAVED_LEFT, SAVED_X, SAVED_SECOND_X, SAVED_WEIGHTS };

typedef struct {
    sp_dtype dtype;
    spk_pointwise_op activation;  // between the inputs and the left factor
} linear_attributes;

// What an op does beside its Linears.
typedef struct {
    int count;
    const spi_affine *linears;
    sp_tensor *residual;           // for an op with one Linear
    spk_pointwise_op activation;   // SPK_OP_copy, except in an MLP
    sp_tensor **activated_output;  // the first op's
    sp_tensor *activated_x, *second_x;
} linear_call;

static int weight_input(int linear) { return FIRST_WEIGHT + 2 * linear; }
static int bias_input(int linear) { return weight_input(linear) + 1; }

static spk_table kernels_for(const sp_tensor *x) { return spk_kernels_for(x->view.device, x->view.dtype); }

static bool run_joint_product(const spk_joint_product *product) {
    const spk_matmul_kernels *kernels = spk_kernels_for(product->x.device, product->x.dtype).matmul;
    return kernels->joint_product && kernels->joint_product(product);
}

// ---- Backward ----

// Whether one kernel has taken all the parameters' gradients. It wants them all in f32, and none of the weights frozen.
static bool add_joint_gradients(sp_op *op, sp_tensor *x, sp_tensor *const *upstreams) {
    if (sp_error() || !sp_numel(x) || sp_stride(x, 1) != 1) return false;
    spk_linear_gradients joint = {.x = x->view, .count = op->output_count};
    for (int i = 0; i < joint.count; i++) {
        if (!upstreams[i] || !sp_numel(upstreams[i]) || !sp_op_wants_grad(op, weight_input(i))) return false;
        for (int input = weight_input(i); input <= bias_input(i); input++) {
            if (sp_op_wants_grad(op, input) && op->inputs[input].dtype != SP_F32) return false;
        }
        joint.upstreams[i] = upstreams[i]->view;
    }
    spk_table table = kernels_for(x);
    bool narrow = table.matmul->joint_gradients && table.matmul->joins_gradients(&joint);
    if (!narrow && !(table.linear && table.linear->takes_parameter_gradients(&joint))) return false;
    for (int i = 0; i < joint.count; i++) {
        joint.weights[i].memory = spi_memory_of(sp_op_grad_buffer(op, weight_input(i), &joint.weights[i].accumulate));
        joint.biases[i].memory = spi_memory_of(sp_op_grad_buffer(op, bias_input(i), &joint.biases[i].accumulate));
    }
    if (!sp_error()) (narrow ? table.matmul->joint_gradients : table.linear->parameter_gradients)(&joint);
    return true;
}

static void add_parameter_gradients(sp_op *op, sp_tensor *const *upstreams, sp_dtype dtype) {
    sp_tensor *x = sp_op_saved(op, SAVED_LEFT) ? spi_as_matrix(spi_saved_factor(op, SAVED_LEFT, dtype)) : NULL;
    if (x && add_joint_gradients(op, x, upstreams)) return;
    for (int i = 0; i < op->output_count; i++) {
        if (!upstreams[i]) continue;
        if (sp_op_wants_grad(op, weight_input(i)))
            spi_multiply_into_grad(op, weight_input(i), spi_transposed(upstreams[i]), x);
        spi_add_row_sum_to_grad(op, bias_input(i), upstreams[i]);
    }
}

// Whether one kernel has taken the terms of all the Linears. It writes a new bf16 gradient, and adds to none.
static bool add_joint_input_gradient(sp_op *op, sp_tensor *const *upstreams, sp_tensor *const *weights) {
    const spk_linear_kernels *kernels = spk_kernels_for(op->device, SP_BF16).linear;
    if (sp_error() || !kernels || spi_gradient_dtype(&op->inputs[X]) != SP_BF16 || spi_gradient_so_far(&op->inputs[X]))
        return false;
    spk_linear_input_gradient joint = {.activation = SPK_OP_copy};
    for (int i = 0; i < op->output_count; i++) {
        if (!upstreams[i]) continue;
        joint.upstreams[joint.count] = upstreams[i]->view;
        joint.weights[joint.count++] = weights[i]->view;
    }
    sp_tensor *grad = sp_empty(sp_op_input_shape(op, X), SP_BF16);
    joint.gradients[0] = spi_memory_of(grad);
    bool done = grad && kernels->input_gradient(&joint);
    if (done) sp_op_add_grad(op, X, grad);
    return done;
}

// Only this op reads the activation's operands, so they have no gradients yet.
static void add_gradients_through(spk_pointwise_op activation, sp_op *op, sp_tensor *upstream, sp_tensor *weight) {
    sp_tensor *a = sp_op_saved(op, SAVED_X), *b = sp_op_saved(op, SAVED_SECOND_X);
    sp_tensor *da = sp_empty(sp_shape_of(a), sp_dtype_of(a)), *db = b ? sp_empty(sp_shape_of(a), sp_dtype_of(a)) : NULL;
    if (sp_error()) return;
    spk_linear_input_gradient large = {1,
                                       {upstream->view},
                                       {weight->view},
                                       activation,
                                       {a->view.memory, spi_memory_of(b)},
                                       {da->view.memory, spi_memory_of(db)}};
    spk_joint_product narrow = {upstream->view,  1, {weight->view}, {{NULL, 0}}, {da->view.memory}, a->view.memory,
                                SPK_THROUGH_GELU};
    const spk_linear_kernels *kernels = kernels_for(a).linear;
    bool fused = a->view.dtype == upstream->view.dtype && ((kernels && kernels->input_gradient(&large)) ||
                                                           (activation == SPK_OP_gelu && run_joint_product(&narrow)));
    if (!fused) {
        spi_multiply(upstream, weight, NULL, NULL, da);
        if (b) spi_map_gradient(activation, SPK_GRAD_B, db, a, b, da);
        spi_map_gradient(activation, SPK_GRAD_A, da, a, b, da);
    }
    sp_op_add_grad(op, X, da);
    sp_op_add_grad(op, SECOND_X, db);
}

// The gradient of x comes last, so that the next op finds it in the cache.
static void linear_backward(sp_op *op) {
    linear_attributes call = *(const linear_attributes *)sp_op_attributes(op);
    sp_op_add_grad(op, RESIDUAL, sp_op_upstream(op, 0));
    sp_tensor *upstreams[SPK_MOST_LINEARS] = {NULL}, *weights[SPK_MOST_LINEARS] = {NULL};
    for (int i = 0; i < op->output_count; i++) {
        if (sp_op_upstream(op, i)) upstreams[i] = spi_as_matrix(spi_contiguous_as(sp_op_upstream(op, i), call.dtype));
    }
    add_parameter_gradients(op, upstreams, call.dtype);
    if (!sp_op_wants_grad(op, X)) return;
    for (int i = 0; i < op->output_count; i++) {
        if (upstreams[i]) weights[i] = spi_saved_factor(op, SAVED_WEIGHTS + i, call.dtype);
    }
    if (call.activation != SPK_OP_copy) {
        add_gradients_through(call.activation, op, upstreams[0], weights[0]);
    } else if (!add_joint_input_gradient(op, upstreams, weights)) {
        for (int i = 0; i < op->output_count; i++) {
            if (upstreams[i]) spi_multiply_into_grad(op, X, upstreams[i], weights[i]);
        }
    }
}

static sp_tensor *recorded_activation(spk_pointwise_op activation, sp_tensor *a, sp_tensor *b) {
    return b ? sp_swiglu(a, b) : activation == SPK_OP_gelu ? sp_gelu(a) : sp_gelu_tanh(a);
}

static void differentiable_linear_backward(sp_op *op) {
    linear_attributes call = *(const linear_attributes *)sp_op_attributes(op);
    sp_op_add_grad(op, RESIDUAL, sp_op_upstream(op, 0));
    sp_tensor *a = sp_op_saved(op, SAVED_X), *b = sp_op_saved(op, SAVED_SECOND_X);
    for (int i = 0; i < op->output_count; i++) {
        if (!sp_op_upstream(op, i)) continue;
        sp_tensor *g = sp_cast(sp_op_upstream(op, i), call.dtype);
        sp_op_add_grad(op, bias_input(i), g);
        if (sp_op_wants_grad(op, weight_input(i))) {
            sp_tensor *x = a ? sp_cast(recorded_activation(call.activation, a, b), call.dtype)
                             : spi_saved_factor(op, SAVED_LEFT, call.dtype);
            sp_op_add_grad(op, weight_input(i), sp_matmul(spi_transposed(spi_as_matrix(g)), spi_as_matrix(x)));
        }
        if (!sp_op_wants_grad(op, X)) continue;
        g = sp_matmul(g, spi_saved_factor(op, SAVED_WEIGHTS + i, call.dtype));
        sp_op_add_grad(op, X, a ? spi_recorded_gradient(call.activation, 0, a, b, g) : g);
        if (b) sp_op_add_grad(op, SECOND_X, spi_recorded_gradient(call.activation, 1, a, b, g));
    }
}

// ---- Forward ----

// Whether the kernels for narrow Linears have taken the products. Of the activations they have GELU.
static bool multiply_jointly(const spk_linears *linears) {
    spk_joint_product joint = {linears->x, linears->count, .other = linears->residual,
                               linears->residual.buffer ? SPK_ADD_RESIDUAL : SPK_STORE};
    if (linears->activation == SPK_OP_gelu) joint.other = linears->activated, joint.epilogue = SPK_ALSO_GELU;
    for (int i = 0; i < joint.count; i++) {
        const spi_view *weight = &linears->weights[i];
        joint.matrices[i] = *weight, joint.biases[i] = linears->biases[i], joint.outs[i] = linears->outs[i];
        for (int axis = 0; axis < 2; axis++)
            joint.matrices[i].size[axis] = weight->size[1 - axis],
            joint.matrices[i].stride[axis] = weight->stride[1 - axis];
    }
    return run_joint_product(&joint);
}

// Fills `outs`, and `activated` unless that is NULL. `weights` are cast.
static void multiply_all(sp_tensor *left, sp_tensor *const *weights, const linear_call *call, sp_tensor *const *outs,
                         sp_tensor *activated) {
    sp_dtype dtype = sp_dtype_of(outs[0]);
    sp_tensor *residual = call->residual ? spi_contiguous_as(call->residual, dtype) : NULL, *biases[SPK_MOST_LINEARS];
    spk_linears linears = {.count = call->count,
                           .residual = spi_memory_of(residual),
                           .activation = activated ? call->activation : SPK_OP_copy,
                           .activated = spi_memory_of(activated)};
    for (int i = 0; i < call->count; i++) {
        sp_tensor *bias = call->linears[i].bias;
        biases[i] = bias ? spi_contiguous_as(spi_cast_cached(bias, dtype), dtype) : NULL;
        linears.weights[i] = weights[i]->view;
        linears.biases[i] = spi_memory_of(biases[i]);
        linears.outs[i] = outs[i]->view.memory;
    }
    left = spi_as_matrix(left);
    if (sp_error()) return;
    linears.x = left->view;
    const spk_linear_kernels *large = kernels_for(left).linear;
    bool fuses = !residual || dtype == SP_F32;
    if (fuses && large && large->forward(&linears)) return;
    bool joint = fuses && multiply_jointly(&linears);
    for (int i = 0; i < call->count && !joint; i++)
        spi_multiply(left, spi_transposed(weights[i]), biases[i], residual, outs[i]);
    if (activated && !(joint && call->activation == SPK_OP_gelu))
        spi_map(call->activation, activated, outs[0], outs[1]);
}

static void record_linears(sp_tensor *x, linear_call call, sp_tensor **outputs) {
    sp_dtype dtype = SP_BOOL;
    for (int i = 0; i < call.count; i++) {
        dtype = spi_promote(dtype, spi_product_dtype(SP_TENSORS(x, call.linears[i].weight, call.linears[i].bias)));
        outputs[i] = NULL;
    }
    sp_op *op = sp_op_begin("linear", linear_backward, SP_TENSORS(x));
    if (!op) return;
    sp_op_add_input(op, call.second_x);
    sp_op_add_input(op, call.residual);
    sp_tensor *weights[SPK_MOST_LINEARS] = {NULL}, *outs[SPK_MOST_LINEARS] = {NULL};
    bool trains_weights = false;
    for (int i = 0; i < call.count; i++) {
        sp_op_add_input(op, call.linears[i].weight);
        sp_op_add_input(op, call.linears[i].bias);
        trains_weights |= sp_op_wants_grad(op, weight_input(i));
        outs[i] = sp_empty(spi_linear_shape(x, call.linears[i].weight, call.linears[i].bias),
                           call.residual ? spi_promote(dtype, call.residual->view.dtype) : dtype);
        weights[i] = spi_cast_cached(call.linears[i].weight, dtype);
    }
    if (call.activated_output) spi_note_arguments(call.activation);
    sp_tensor *given = call.activated_x ? call.activated_x : x, *left = spi_cast_cached(given, dtype);
    sp_tensor *activated = call.activated_output ? sp_empty(sp_shape_of(outs[0]), dtype) : NULL;
    if (!sp_error()) multiply_all(left, weights, &call, outs, activated);
    if (sp_error()) {
        sp_op_end(op, NULL);
        return;
    }

    linear_attributes attributes = {dtype, call.activated_x ? call.activation : SPK_OP_copy};
    sp_op_set_attributes(op, &attributes, sizeof attributes);
    sp_op_set_differentiable_backward(op, differentiable_linear_backward);
    spi_save_factor(op, given, left, trains_weights);
    sp_op_save(op, call.activated_x ? x : NULL);
    sp_op_save(op, call.second_x);
    for (int i = 0; i < call.count; i++)
        spi_save_factor(op, call.linears[i].weight, weights[i], sp_op_wants_grad(op, X));
    if (activated) sp_keep(*call.activated_output = activated);
    for (int i = 0; i < call.count; i++) outputs[i] = (i + 1 < call.count ? sp_op_add_output : sp_op_end)(op, outs[i]);
    for (int i = 0; i < call.count && sp_error(); i++) outputs[i] = NULL;
}

void spi_apply_linears(sp_tensor *x, int count, const spi_affine *linears, sp_tensor **outputs) {
    record_linears(x, (linear_call){.count = count, .linears = linears}, outputs);
}

sp_tensor *spi_apply_linear_onto(sp_tensor *residual, sp_tensor *x, spi_affine linear) {
    sp_tensor *out = NULL;
    record_linears(x, (linear_call){1, &linear, .residual = residual}, &out);
    return out;
}

sp_tensor *spi_apply_mlp_onto(sp_tensor *residual, sp_tensor *x, spk_pointwise_op activation,
                              const spi_affine *linears) {
    sp_scope scope = sp_scope_open_named("mlp");
    int operands = activation == SPK_OP_swiglu ? 2 : 1;
    sp_tensor *inner[2] = {NULL}, *activated = NULL, *out = NULL;
    record_linears(x, (linear_call){operands, linears, .activation = activation, &activated}, inner);
    record_linears(
        inner[0], (linear_call){1, linears + operands, residual, activation, .activated_x = activated, inner[1]}, &out);
    return sp_scope_return(scope, out);
}

sp_tensor *sp_apply_linear(sp_tensor *x, sp_tensor *weight, sp_tensor *bias) {
    return spi_apply_linear_onto(NULL, x, (spi_affine){weight, bias});
}
