// The common layers. A pointer to one is a pointer to its module, which holds its fields.
#include <math.h>

#include "autograd/ops/linear.h"
#include "autograd/ops/product.h"
#include "kernels/matmul.h"
#include "nn/module.h"

// A constructor checks its sizes before it makes anything, so a refused layer leaves no trace in its parent.
static bool check_sizes(const char *layer, const char *first_name, int64_t first, const char *second_name,
                        int64_t second) {
    sp_scope scope = sp_scope_open_named(layer);
    if (spi_check_count(first_name, first, 1) && spi_check_count(second_name, second, 1))
        spi_checked_numel(SP_SHAPE(first, second));
    sp_scope_close(scope);
    return !sp_error();
}

// ---- Linear ----

sp_tensor *spi_add_uniform(sp_module *module, const char *name, sp_shape shape, int64_t in) {
    sp_scope scope = sp_scope_open();
    double bound = 1 / sqrt((double)in);
    sp_tensor *value = sp_add_scalar(sp_mul_scalar(sp_rand(shape), 2 * bound), -bound);
    return sp_module_add_parameter(module, name, sp_scope_return(scope, value));
}

static sp_linear *linear_new(sp_module *parent, const char *name, int64_t in, int64_t out, bool with_bias) {
    if (!check_sizes("linear", "in", in, "out", out)) return NULL;
    sp_module *module = sp_layer_new(parent, name, "linear", sizeof(spi_affine));
    spi_affine *linear = sp_layer_fields(module, "linear");
    if (!linear) return NULL;
    linear->weight = spi_add_uniform(module, "weight", SP_SHAPE(out, in), in);
    if (with_bias) linear->bias = spi_add_uniform(module, "bias", SP_SHAPE(out), in);
    return sp_error() ? NULL : (sp_linear *)module;
}

sp_linear *sp_linear_new(sp_module *parent, const char *name, int64_t in, int64_t out) {
    return linear_new(parent, name, in, out, true);
}

sp_linear *sp_linear_new_without_bias(sp_module *parent, const char *name, int64_t in, int64_t out) {
    return linear_new(parent, name, in, out, false);
}

static spi_affine affine_of(const sp_linear *layer) {
    const spi_affine *linear = sp_layer_fields(layer, "linear");
    return linear ? *linear : (spi_affine){NULL, NULL};
}

// The shape of the layer's result, or an error that names the layer.
static sp_shape result_shape(const sp_linear *layer, const sp_tensor *x) {
    sp_scope scope = sp_layer_scope_open(layer);
    sp_scope_open_named("linear");
    spi_affine linear = affine_of(layer);
    sp_shape shape = spi_linear_shape(x, linear.weight, linear.bias);
    sp_scope_close(scope);
    return shape;
}

static sp_dtype result_dtype(spi_affine linear, sp_tensor *x) {
    return spi_product_dtype(SP_TENSORS(x, linear.weight, linear.bias));
}

// Whether the product's own pass can add the residual.
static bool can_fuse(const sp_tensor *residual, sp_shape result) {
    return spi_present(residual, "the residual") && spi_same_shape(sp_shape_of(residual), result);
}

sp_tensor *sp_linear_forward(const sp_linear *layer, sp_tensor *x) {
    sp_scope scope = sp_layer_scope_open(layer);
    return sp_scope_return(scope, spi_apply_linear_onto(NULL, x, affine_of(layer)));
}

sp_tensor *sp_linear_forward_onto(const sp_linear *layer, sp_tensor *x, sp_tensor *residual) {
    sp_scope scope = sp_layer_scope_open(layer);
    if (!can_fuse(residual, result_shape(layer, x)))
        return sp_scope_return(scope, sp_add(residual, sp_linear_forward(layer, x)));
    return sp_scope_return(scope, spi_apply_linear_onto(residual, x, affine_of(layer)));
}

bool sp_linear_forward_many(int count, sp_linear *const *layers, sp_tensor *x, sp_tensor **outputs) {
    spi_check_count("linear: count", count, 1);
    if (spi_check_pointer(outputs, "linear: the array for the outputs"))
        spi_check_pointer(layers, "linear: the list of layers");
    for (int first = 0, together = 0; first < count && !sp_error(); first += together) {
        spi_affine linears[SPK_MOST_LINEARS];
        for (together = 0; together < spi_min(count - first, SPK_MOST_LINEARS); together++) {
            result_shape(layers[first + together], x);
            linears[together] = affine_of(layers[first + together]);
            if (result_dtype(linears[together], x) != result_dtype(linears[0], x)) break;
        }
        spi_apply_linears(x, together, linears, outputs + first);
    }
    for (int i = 0; outputs && i < count && sp_error(); i++) outputs[i] = NULL;
    return !sp_error();
}

// ---- Embedding ----

sp_embedding *sp_embedding_new(sp_module *parent, const char *name, int64_t count, int64_t width) {
    if (!check_sizes("embedding", "count", count, "width", width)) return NULL;
    sp_module *module = sp_layer_new(parent, name, "embedding", sizeof(sp_tensor *));
    sp_tensor **weight = sp_layer_fields(module, "embedding");
    if (weight) *weight = sp_module_add_parameter(module, "weight", sp_randn(SP_SHAPE(count, width)));
    return sp_error() ? NULL : (sp_embedding *)module;
}

sp_tensor *sp_embedding_forward(const sp_embedding *layer, sp_tensor *index) {
    sp_scope scope = sp_layer_scope_open(layer);
    sp_tensor **weight = sp_layer_fields(layer, "embedding");
    return sp_scope_return(scope, weight ? sp_apply_embedding(*weight, index) : NULL);
}

// ---- Norms: LayerNorm is centred, and has a bias ----

typedef struct {
    sp_tensor *weight, *bias;
    double eps;
} norm_fields;

static const char *norm_kind(bool centred) { return centred ? "layer_norm" : "rms_norm"; }

static void *norm_new(sp_module *parent, const char *name, int64_t width, double eps, bool centred) {
    if (!spi_check_count("norm: width", width, 1) || !spi_check_real("norm: eps", eps, 0)) return NULL;
    sp_module *module = sp_layer_new(parent, name, norm_kind(centred), sizeof(norm_fields));
    norm_fields *norm = sp_layer_fields(module, norm_kind(centred));
    if (!norm) return NULL;
    norm->eps = eps;
    norm->weight = sp_module_add_parameter(module, "weight", sp_ones(SP_SHAPE(width)));
    if (centred) norm->bias = sp_module_add_parameter(module, "bias", sp_zeros(SP_SHAPE(width)));
    return sp_error() ? NULL : module;
}

static sp_tensor *norm_forward(const void *layer, sp_tensor *x, bool centred, bool autocast) {
    sp_scope scope = sp_layer_scope_open(layer);
    const norm_fields *norm = sp_layer_fields(layer, norm_kind(centred));
    return sp_scope_return(scope,
                           norm ? spi_normalise(centred, x, norm->weight, norm->bias, norm->eps, autocast) : NULL);
}

sp_layer_norm *sp_layer_norm_new(sp_module *parent, const char *name, int64_t width, double eps) {
    return norm_new(parent, name, width, eps, true);
}

sp_rms_norm *sp_rms_norm_new(sp_module *parent, const char *name, int64_t width, double eps) {
    return norm_new(parent, name, width, eps, false);
}

sp_tensor *sp_layer_norm_forward(const sp_layer_norm *layer, sp_tensor *x) {
    return norm_forward(layer, x, true, false);
}
sp_tensor *sp_rms_norm_forward(const sp_rms_norm *layer, sp_tensor *x) { return norm_forward(layer, x, false, false); }

sp_tensor *sp_layer_norm_forward_autocast(const sp_layer_norm *layer, sp_tensor *x) {
    return norm_forward(layer, x, true, true);
}

sp_tensor *sp_rms_norm_forward_autocast(const sp_rms_norm *layer, sp_tensor *x) {
    return norm_forward(layer, x, false, true);
}

// ---- MLP ----

// The pointwise op that the Linears' own passes can apply for this activation, or SPK_OP_copy.
static spk_pointwise_op fused_activation(sp_tensor *(*activation)(sp_tensor *x), bool gated) {
    if (gated) return activation == sp_silu ? SPK_OP_swiglu : SPK_OP_copy;
    return activation == sp_gelu ? SPK_OP_gelu : activation == sp_gelu_tanh ? SPK_OP_gelu_tanh : SPK_OP_copy;
}

// Whether the layers fit each other. Where they do not, their own calls broadcast, or say what is wrong.
static bool can_fuse_mlp(const sp_linear *gate, const sp_linear *up, const sp_linear *down, const sp_tensor *x,
                         const sp_tensor *residual) {
    sp_shape shape = result_shape(up, x);
    const sp_tensor *weight = affine_of(down).weight;
    if ((gate && !spi_same_shape(result_shape(gate, x), shape)) || sp_error() || sp_ndim(weight) != 2) return false;
    int64_t inner = shape.size[shape.ndim - 1];
    shape.size[shape.ndim - 1] = sp_size(weight, 0);
    return sp_size(weight, 1) == inner && (!residual || can_fuse(residual, shape));
}

sp_tensor *sp_feed_forward(const sp_linear *gate, const sp_linear *up, const sp_linear *down,
                           sp_tensor *(*activation)(sp_tensor *x), sp_tensor *x, sp_tensor *residual) {
    if (!activation) return sp_fail("feed_forward: the activation is NULL");
    sp_scope scope = sp_scope_open();
    spk_pointwise_op fused = fused_activation(activation, gate);
    if (fused != SPK_OP_copy && can_fuse_mlp(gate, up, down, x, residual)) {
        spi_affine linears[] = {affine_of(gate ? gate : up), affine_of(up), affine_of(down)};
        return sp_scope_return(scope, spi_apply_mlp_onto(residual, x, fused, linears + !gate));
    }
    sp_tensor *inner = sp_linear_forward(gate ? gate : up, x);
    if (inner) inner = activation(inner);
    if (gate) inner = sp_mul(inner, sp_linear_forward(up, x));
    return sp_scope_return(scope,
                           residual ? sp_linear_forward_onto(down, inner, residual) : sp_linear_forward(down, inner));
}

typedef struct {
    sp_linear *fc1, *fc2;
    sp_tensor *(*activation)(sp_tensor *x);
} mlp_fields;

sp_mlp *sp_mlp_new_with_activation(sp_module *parent, const char *name, int64_t width, int64_t inner,
                                   sp_tensor *(*activation)(sp_tensor *x)) {
    if (!activation) return sp_fail("mlp: the activation is NULL");
    if (!check_sizes("mlp", "width", width, "inner", inner)) return NULL;
    sp_module *module = sp_layer_new(parent, name, "mlp", sizeof(mlp_fields));
    mlp_fields *mlp = sp_layer_fields(module, "mlp");
    if (!mlp) return NULL;
    mlp->fc1 = sp_linear_new(module, "fc1", width, inner);
    mlp->fc2 = sp_linear_new(module, "fc2", inner, width);
    mlp->activation = activation;
    return sp_error() ? NULL : (sp_mlp *)module;
}

sp_mlp *sp_mlp_new(sp_module *parent, const char *name, int64_t width, int64_t inner) {
    return sp_mlp_new_with_activation(parent, name, width, inner, sp_gelu);
}

static sp_tensor *mlp_forward(const sp_mlp *layer, sp_tensor *x, sp_tensor *residual) {
    sp_scope scope = sp_layer_scope_open(layer);
    const mlp_fields *mlp = sp_layer_fields(layer, "mlp");
    return sp_scope_return(scope, mlp ? sp_feed_forward(NULL, mlp->fc1, mlp->fc2, mlp->activation, x, residual) : NULL);
}

sp_tensor *sp_mlp_forward(const sp_mlp *layer, sp_tensor *x) { return mlp_forward(layer, x, NULL); }

sp_tensor *sp_mlp_forward_onto(const sp_mlp *layer, sp_tensor *x, sp_tensor *residual) {
    return spi_present(residual, "mlp: the residual") ? mlp_forward(layer, x, residual) : NULL;
}
