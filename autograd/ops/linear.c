// linear. Its inputs are x, the residual, and each Linear's weight and bias. It saves the left factor, the
// input of a GELU before it, and each weight.
#include "autograd/ops/linear.h"

#include "autograd/ops/product.h"
#include "autograd/ops/recorded_gradient.h"
#include "kernels/matmul.h"

enum { X, RESIDUAL, FIRST_WEIGHT };
enum { SAVED_LEFT, SAVED_BEFORE_GELU, SAVED_WEIGHTS };

// What an op does beside its Linears. All but the first two are for an op with just one.
typedef struct {
    int count;
    const spi_affine *linears;
    sp_tensor *residual;
    sp_tensor **gelu_of_output;  // takes an unrecorded GELU of the result, for the next op's ...
    sp_tensor *gelu_of_x;        // ... left factor, in place of x
} linear_call;

static int weight_input(int linear) { return FIRST_WEIGHT + 2 * linear; }
static int bias_input(int linear) { return weight_input(linear) + 1; }

static bool run_joint_product(const spk_joint_product *product) {
    const spk_matmul_kernels *kernels = spk_kernels_for(product->x.device, product->x.dtype).matmul;
    return kernels->joint_product && kernels->joint_product(product);
}

// ---- Backward ----

// Whether one kernel has taken all the parameters' gradients. It wants them all in f32, and none of the weights frozen.
static bool add_joint_gradients(sp_op *op, sp_tensor *x, sp_tensor *const *upstreams) {
    const spk_matmul_kernels *kernels = spk_kernels_for(op->device, sp_dtype_of(x)).matmul;
    if (sp_error() || !kernels->joint_gradients || !sp_numel(x) || sp_stride(x, 1) != 1) return false;
    spk_linear_gradients joint = {.x = x->view, .count = op->output_count};
    for (int i = 0; i < joint.count; i++) {
        if (!upstreams[i] || !sp_numel(upstreams[i]) || !sp_op_wants_grad(op, weight_input(i))) return false;
        for (int input = weight_input(i); input <= bias_input(i); input++) {
            if (sp_op_wants_grad(op, input) && op->inputs[input].dtype != SP_F32) return false;
        }
        joint.upstreams[i] = upstreams[i]->view;
    }
    if (!kernels->joins_gradients(&joint)) return false;
    for (int i = 0; i < joint.count; i++) {
        joint.weights[i].memory = spi_memory_of(sp_op_grad_buffer(op, weight_input(i), &joint.weights[i].accumulate));
        joint.biases[i].memory = spi_memory_of(sp_op_grad_buffer(op, bias_input(i), &joint.biases[i].accumulate));
    }
    if (!sp_error()) kernels->joint_gradients(&joint);
    return true;
}

// Only this op reads the GELU's input, so it has no gradient yet.
static void add_gradient_through_gelu(sp_op *op, sp_tensor *upstream, sp_tensor *weight, sp_tensor *before_gelu) {
    sp_tensor *grad = sp_empty(sp_shape_of(before_gelu), sp_dtype_of(before_gelu));
    if (!grad) return;
    spk_joint_product joint = {
        upstream->view,  1, {weight->view}, {{NULL, 0}}, {grad->view.memory}, before_gelu->view.memory,
        SPK_THROUGH_GELU};
    if (grad->view.dtype != upstream->view.dtype || !run_joint_product(&joint)) {
        spi_multiply(upstream, weight, NULL, NULL, grad);
        spi_map_gradient(SPK_OP_gelu, grad, before_gelu);
    }
    sp_op_add_grad(op, X, grad);
}

// The gradient of x comes last, so that the next op finds it in the cache.
static void linear_backward(sp_op *op) {
    sp_dtype dtype = *(const sp_dtype *)sp_op_attributes(op);
    sp_op_add_grad(op, RESIDUAL, sp_op_upstream(op, 0));
    sp_tensor *upstreams[SPK_MOST_LINEARS] = {NULL};
    for (int i = 0; i < op->output_count; i++) {
        if (sp_op_upstream(op, i)) upstreams[i] = spi_as_matrix(spi_contiguous_as(sp_op_upstream(op, i), dtype));
    }
    sp_tensor *x = sp_op_saved(op, SAVED_LEFT) ? spi_as_matrix(spi_saved_factor(op, SAVED_LEFT, dtype)) : NULL;
    bool joint = x && add_joint_gradients(op, x, upstreams);
    for (int i = 0; i < op->output_count; i++) {
        if (!upstreams[i]) continue;
        if (!joint && sp_op_wants_grad(op, weight_input(i)))
            spi_multiply_into_grad(op, weight_input(i), spi_transposed(upstreams[i]), x);
        if (!joint) spi_add_row_sum_to_grad(op, bias_input(i), upstreams[i]);
        if (!sp_op_wants_grad(op, X)) continue;
        sp_tensor *weight = spi_saved_factor(op, SAVED_WEIGHTS + i, dtype),
                  *before_gelu = sp_op_saved(op, SAVED_BEFORE_GELU);
        if (before_gelu) add_gradient_through_gelu(op, upstreams[i], weight, before_gelu);
        if (!before_gelu) spi_multiply_into_grad(op, X, upstreams[i], weight);
    }
}

static void differentiable_linear_backward(sp_op *op) {
    sp_dtype dtype = *(const sp_dtype *)sp_op_attributes(op);
    sp_op_add_grad(op, RESIDUAL, sp_op_upstream(op, 0));
    sp_tensor *before_gelu = sp_op_saved(op, SAVED_BEFORE_GELU);
    for (int i = 0; i < op->output_count; i++) {
        if (!sp_op_upstream(op, i)) continue;
        sp_tensor *g = sp_cast(sp_op_upstream(op, i), dtype);
        sp_op_add_grad(op, bias_input(i), g);
        if (sp_op_wants_grad(op, weight_input(i))) {
            sp_tensor *x = before_gelu ? sp_cast(sp_gelu(before_gelu), dtype) : spi_saved_factor(op, SAVED_LEFT, dtype);
            sp_op_add_grad(op, weight_input(i), sp_matmul(spi_transposed(spi_as_matrix(g)), spi_as_matrix(x)));
        }
        if (!sp_op_wants_grad(op, X)) continue;
        g = sp_matmul(g, spi_saved_factor(op, SAVED_WEIGHTS + i, dtype));
        sp_op_add_grad(op, X, before_gelu ? spi_recorded_gradient(SPK_OP_gelu, 0, before_gelu, NULL, g) : g);
    }
}

// ---- Forward ----

// Fills `outs`, and `gelu` unless that is NULL. `weights` are cast.
static void multiply_all(sp_tensor *left, sp_tensor *const *weights, const linear_call *call, sp_tensor *const *outs,
                         sp_tensor *gelu) {
    sp_tensor *matrices[SPK_MOST_LINEARS], *biases[SPK_MOST_LINEARS];
    sp_tensor *residual = call->residual ? spi_contiguous_as(call->residual, sp_dtype_of(outs[0])) : NULL;
    left = spi_as_matrix(left);
    spk_joint_product joint = {.count = call->count,
                               .other = spi_memory_of(residual ? residual : gelu),
                               .epilogue = residual ? SPK_ADD_RESIDUAL
                                           : gelu   ? SPK_ALSO_GELU
                                                    : SPK_STORE};
    for (int i = 0; i < call->count; i++) {
        matrices[i] = spi_transposed(weights[i]);
        biases[i] = call->linears[i].bias ? spi_cast_cached(call->linears[i].bias, sp_dtype_of(outs[i])) : NULL;
        if (biases[i]) biases[i] = spi_contiguous_as(biases[i], sp_dtype_of(outs[i]));
        if (sp_error()) return;
        joint.matrices[i] = matrices[i]->view, joint.biases[i] = spi_memory_of(biases[i]),
        joint.outs[i] = outs[i]->view.memory;
    }
    joint.x = left->view;
    if ((!residual || residual->view.dtype == SP_F32) && run_joint_product(&joint)) return;
    for (int i = 0; i < call->count; i++) spi_multiply(left, matrices[i], biases[i], residual, outs[i]);
    if (gelu) spi_map(SPK_OP_gelu, gelu, outs[0], NULL);
}

static void record_linears(sp_tensor *x, linear_call call, sp_tensor **outputs) {
    sp_dtype dtype = SP_BOOL;
    for (int i = 0; i < call.count; i++) {
        dtype = spi_promote(dtype, spi_product_dtype(SP_TENSORS(x, call.linears[i].weight, call.linears[i].bias)));
        outputs[i] = NULL;
    }
    sp_op *op = sp_op_begin("linear", linear_backward, SP_TENSORS(x));
    if (!op) return;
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
    sp_tensor *left = spi_cast_cached(call.gelu_of_x ? call.gelu_of_x : x, dtype);
    sp_tensor *gelu = call.gelu_of_output ? sp_empty(sp_shape_of(outs[0]), dtype) : NULL;
    if (!sp_error()) multiply_all(left, weights, &call, outs, gelu);
    if (sp_error()) {
        sp_op_end(op, NULL);
        return;
    }

    sp_op_set_attributes(op, &dtype, sizeof dtype);
    sp_op_set_differentiable_backward(op, differentiable_linear_backward);
    spi_save_factor(op, call.gelu_of_x ? call.gelu_of_x : x, left, trains_weights);
    sp_op_save(op, call.gelu_of_x ? x : NULL);
    for (int i = 0; i < call.count; i++)
        spi_save_factor(op, call.linears[i].weight, weights[i], sp_op_wants_grad(op, X));
    if (gelu) sp_keep(*call.gelu_of_output = gelu);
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

sp_tensor *spi_apply_mlp_onto(sp_tensor *residual, sp_tensor *x, spi_affine first, spi_affine second) {
    sp_scope scope = sp_scope_open_named("mlp");
    sp_tensor *inner = NULL, *gelu = NULL, *out = NULL;
    record_linears(x, (linear_call){1, &first, .gelu_of_output = &gelu}, &inner);
    record_linears(inner, (linear_call){1, &second, residual, .gelu_of_x = gelu}, &out);
    return sp_scope_return(scope, out);
}

sp_tensor *sp_apply_linear(sp_tensor *x, sp_tensor *weight, sp_tensor *bias) {
    return spi_apply_linear_onto(NULL, x, (spi_affine){weight, bias});
}
