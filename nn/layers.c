#include "nn/layers.h"

#include <math.h>

#include "autograd/ops/linear.h"
#include "kernels/matmul.h"

// A constructor checks its sizes before it makes anything, so a refused layer leaves no trace in its parent.
static bool check_sizes(const char *layer, const char *first_name, int64_t first, const char *second_name,
                        int64_t second) {
    sp_scope scope = spi_scope_open_named(layer);
    if (spi_check_count(first_name, first, 1) && spi_check_count(second_name, second, 1))
        spi_checked_numel(SP_SHAPE(first, second));
    sp_scope_close(scope);
    return !sp_error();
}

// ---- Linear ----

struct sp_linear {
    sp_module module;
    sp_tensor *weight, *bias;
};

static sp_tensor *uniform_within(sp_shape shape, double bound) {
    sp_scope scope = sp_scope_open();
    return sp_scope_return(scope, sp_add_scalar(sp_mul_scalar(sp_rand(shape), 2 * bound), -bound));
}

sp_linear *sp_linear_new_without_bias(sp_module *parent, const char *name, int64_t in, int64_t out) {
    sp_linear *layer = check_sizes("linear", "in", in, "out", out) ? spi_layer_new(parent, name, sizeof *layer) : NULL;
    if (!layer) return NULL;
    layer->weight =
        sp_module_add_parameter(&layer->module, "weight", uniform_within(SP_SHAPE(out, in), 1 / sqrt((double)in)));
    return layer->weight ? layer : NULL;
}

sp_linear *sp_linear_new(sp_module *parent, const char *name, int64_t in, int64_t out) {
    sp_linear *layer = sp_linear_new_without_bias(parent, name, in, out);
    if (!layer) return NULL;
    layer->bias = sp_module_add_parameter(&layer->module, "bias", uniform_within(SP_SHAPE(out), 1 / sqrt((double)in)));
    return layer->bias ? layer : NULL;
}

sp_tensor *sp_linear_forward(const sp_linear *layer, sp_tensor *x) {
    return spi_present(layer, "linear: the layer") ? sp_apply_linear(x, layer->weight, layer->bias) : NULL;
}

static spi_affine affine_of(const sp_linear *layer) { return (spi_affine){layer->weight, layer->bias}; }

sp_tensor *spi_linear_forward_onto(sp_tensor *residual, const sp_linear *layer, sp_tensor *x) {
    return spi_apply_linear_onto(residual, x, affine_of(layer));
}

void spi_project(sp_tensor *x, sp_tensor *context, int count, sp_linear *const *layers, sp_tensor **outputs) {
    spi_affine linears[SPK_MOST_LINEARS];
    for (int i = 0; i < count; i++) linears[i] = affine_of(layers[i]);
    spi_apply_linears(x, context == x ? count : 1, linears, outputs);
    if (context != x) spi_apply_linears(context, count - 1, linears + 1, outputs + 1);
}

// ---- Embedding ----

struct sp_embedding {
    sp_module module;
    sp_tensor *weight;
};

sp_embedding *sp_embedding_new(sp_module *parent, const char *name, int64_t count, int64_t width) {
    if (!check_sizes("embedding", "count", count, "width", width)) return NULL;
    sp_embedding *layer = spi_layer_new(parent, name, sizeof *layer);
    if (!layer) return NULL;
    layer->weight = sp_module_add_parameter(&layer->module, "weight", sp_randn(SP_SHAPE(count, width)));
    return layer->weight ? layer : NULL;
}

sp_tensor *sp_embedding_forward(const sp_embedding *layer, sp_tensor *index) {
    return spi_present(layer, "embedding: the layer") ? sp_apply_embedding(layer->weight, index) : NULL;
}

// ---- Norms ----

typedef struct {
    sp_module module;
    sp_tensor *weight, *bias;
    double eps;
} norm_layer;

struct sp_layer_norm {
    norm_layer norm;
};

struct sp_rms_norm {
    norm_layer norm;
};

static void *norm_new(sp_module *parent, const char *name, int64_t width, double eps, bool with_bias) {
    if (!spi_check_count("norm: width", width, 1) || !spi_check_real("norm: eps", eps, 0)) return NULL;
    norm_layer *layer = spi_layer_new(parent, name, sizeof *layer);
    if (!layer) return NULL;
    layer->eps = eps;
    layer->weight = sp_module_add_parameter(&layer->module, "weight", sp_ones(SP_SHAPE(width)));
    if (with_bias) layer->bias = sp_module_add_parameter(&layer->module, "bias", sp_zeros(SP_SHAPE(width)));
    return sp_error() ? NULL : layer;
}

sp_layer_norm *sp_layer_norm_new(sp_module *parent, const char *name, int64_t width, double eps) {
    return norm_new(parent, name, width, eps, true);
}

sp_rms_norm *sp_rms_norm_new(sp_module *parent, const char *name, int64_t width, double eps) {
    return norm_new(parent, name, width, eps, false);
}

sp_tensor *sp_layer_norm_forward(const sp_layer_norm *layer, sp_tensor *x) {
    if (!spi_present(layer, "layer_norm: the layer")) return NULL;
    return sp_apply_layer_norm(x, layer->norm.weight, layer->norm.bias, layer->norm.eps);
}

sp_tensor *spi_layer_norm_forward_for_matmul(const sp_layer_norm *layer, sp_tensor *x) {
    return spi_layer_norm_for_matmul(x, layer->norm.weight, layer->norm.bias, layer->norm.eps);
}

sp_tensor *sp_rms_norm_forward(const sp_rms_norm *layer, sp_tensor *x) {
    return spi_present(layer, "rms_norm: the layer") ? sp_apply_rms_norm(x, layer->norm.weight, layer->norm.eps) : NULL;
}

// ---- MLP ----

struct sp_mlp {
    sp_module module;
    sp_linear *fc1, *fc2;
};

sp_mlp *sp_mlp_new(sp_module *parent, const char *name, int64_t width, int64_t inner) {
    sp_mlp *layer =
        check_sizes("mlp", "width", width, "inner", inner) ? spi_layer_new(parent, name, sizeof *layer) : NULL;
    if (!layer) return NULL;
    layer->fc1 = sp_linear_new(&layer->module, "fc1", width, inner);
    layer->fc2 = sp_linear_new(&layer->module, "fc2", inner, width);
    return layer->fc2 ? layer : NULL;
}

sp_tensor *spi_mlp_forward_onto(sp_tensor *residual, const sp_mlp *layer, sp_tensor *x) {
    return spi_apply_mlp_onto(residual, x, affine_of(layer->fc1), affine_of(layer->fc2));
}

sp_tensor *sp_mlp_forward(const sp_mlp *layer, sp_tensor *x) {
    return spi_present(layer, "mlp: the layer") ? spi_mlp_forward_onto(NULL, layer, x) : NULL;
}
