// Convolution, batch norm and group norm as layers.
#include "autograd/ops/conv/window.h"
#include "nn/module.h"
#include "spool_conv.h"

static void check_groups(const char *field, int64_t channels, int64_t groups) {
    if (spi_check_count(field, channels, 1) && spi_check_count("groups", groups, 1) && channels % groups)
        sp_fail("%s is %" PRId64 ", which does not divide into %" PRId64 " groups", field, channels, groups);
}

// ---- Convolution ----

typedef struct {
    sp_tensor *weight, *bias;
    sp_conv_config config;
} conv_fields;

sp_conv_config sp_conv_defaults(int64_t in, int64_t out, int64_t kernel_size, int64_t stride, int64_t padding) {
    return (sp_conv_config){in,        out,          {kernel_size, kernel_size},
                            .axes = 2, .bias = true, .options = sp_conv_options_defaults(stride, padding)};
}

static sp_shape checked_weight_shape(const sp_conv_config *config) {
    sp_scope scope = sp_scope_open_named("conv");
    int64_t groups = config->options.groups;
    if (config->axes != 1 && config->axes != 2) sp_fail("axes is %d, but must be 1 or 2", config->axes);
    check_groups("in", config->in, groups);
    check_groups("out", config->out, groups);
    sp_shape shape = SP_NO_AXES;
    if (!sp_error() && spi_check_conv_options(&config->options, config->axes, config->transposed)) {
        shape = config->transposed ? SP_SHAPE(config->in, config->out / groups)
                                   : SP_SHAPE(config->out, config->in / groups);
        for (int i = 0; i < config->axes && spi_check_extent("kernel_size", config->kernel_size[i], 1); i++)
            shape.size[shape.ndim++] = config->kernel_size[i];
        spi_checked_numel(shape);
    }
    sp_scope_close(scope);
    return shape;
}

sp_conv *sp_conv_new(sp_module *parent, const char *name, sp_conv_config config) {
    sp_shape shape = checked_weight_shape(&config);
    sp_module *module = sp_error() ? NULL : sp_layer_new(parent, name, "conv", sizeof(conv_fields));
    conv_fields *conv = module ? sp_layer_fields(module, "conv") : NULL;
    if (!conv) return NULL;
    int64_t fan_in = spi_product(shape.size + 1, shape.ndim - 1);
    conv->config = config;
    conv->weight = spi_add_uniform(module, "weight", shape, fan_in);
    if (config.bias) conv->bias = spi_add_uniform(module, "bias", SP_SHAPE(config.out), fan_in);
    return sp_error() ? NULL : (sp_conv *)module;
}

sp_tensor *sp_conv_forward(const sp_conv *layer, sp_tensor *x) {
    sp_scope scope = sp_layer_scope_open(layer);
    const conv_fields *conv = sp_layer_fields(layer, "conv");
    if (!conv) return sp_scope_return(scope, NULL);
    x = (conv->config.transposed ? sp_apply_conv_transpose : sp_apply_conv)(x, conv->weight, conv->bias,
                                                                            conv->config.options);
    return sp_scope_return(scope, x);
}

// ---- Norms ----

typedef struct {
    sp_tensor *weight, *bias;
    int64_t groups;
    sp_batch_norm_options options;  // of which group norm has only eps
} norm_fields;

// NULL on failure.
static sp_module *norm_new(sp_module *parent, const char *name, const char *kind, int64_t channels,
                           norm_fields fields) {
    sp_scope scope = sp_scope_open_named(kind);
    check_groups("channels", channels, fields.groups);
    spi_check_real("eps", fields.options.eps, 0);
    spi_check_zero_to_one("momentum", fields.options.momentum);
    sp_scope_close(scope);
    sp_module *module = sp_error() ? NULL : sp_layer_new(parent, name, kind, sizeof fields);
    if (!module) return NULL;
    fields.weight = sp_module_add_parameter(module, "weight", sp_ones(SP_SHAPE(channels)));
    fields.bias = sp_module_add_parameter(module, "bias", sp_zeros(SP_SHAPE(channels)));
    *(norm_fields *)sp_layer_fields(module, kind) = fields;
    return sp_error() ? NULL : module;
}

sp_batch_norm *sp_batch_norm_new(sp_module *parent, const char *name, int64_t channels, double eps, double momentum) {
    norm_fields fields = {.groups = 1, .options = {.momentum = momentum, .eps = eps}};
    sp_module *module = norm_new(parent, name, "batch_norm", channels, fields);
    if (!module) return NULL;
    sp_batch_norm_options *options = &((norm_fields *)sp_layer_fields(module, "batch_norm"))->options;
    options->running_mean = sp_module_add_buffer(module, "running_mean", sp_zeros(SP_SHAPE(channels)));
    options->running_var = sp_module_add_buffer(module, "running_var", sp_ones(SP_SHAPE(channels)));
    options->num_batches_tracked = sp_module_add_buffer(module, "num_batches_tracked", sp_full(SP_NO_AXES, 0, SP_I64));
    return sp_error() ? NULL : (sp_batch_norm *)module;
}

static sp_tensor *batch_norm(const sp_batch_norm *layer, sp_tensor *x, sp_tensor *residual, bool relu, bool training) {
    sp_scope scope = sp_layer_scope_open(layer);
    const norm_fields *norm = sp_layer_fields(layer, "batch_norm");
    if (!norm) return sp_scope_return(scope, NULL);
    sp_batch_norm_options options = norm->options;
    options.training = training, options.residual = residual, options.relu = relu;
    return sp_scope_return(scope, sp_apply_batch_norm(x, norm->weight, norm->bias, options));
}

sp_tensor *sp_batch_norm_forward(const sp_batch_norm *layer, sp_tensor *x, bool training) {
    return batch_norm(layer, x, NULL, false, training);
}

sp_tensor *sp_batch_norm_forward_relu(const sp_batch_norm *layer, sp_tensor *x, sp_tensor *residual, bool training) {
    return batch_norm(layer, x, residual, true, training);
}

sp_group_norm *sp_group_norm_new(sp_module *parent, const char *name, int64_t groups, int64_t channels, double eps) {
    return (sp_group_norm *)norm_new(parent, name, "group_norm", channels,
                                     (norm_fields){.groups = groups, .options.eps = eps});
}

sp_tensor *sp_group_norm_forward(const sp_group_norm *layer, sp_tensor *x) {
    sp_scope scope = sp_layer_scope_open(layer);
    const norm_fields *norm = sp_layer_fields(layer, "group_norm");
    if (!norm) return sp_scope_return(scope, NULL);
    return sp_scope_return(scope, sp_apply_group_norm(x, norm->groups, norm->weight, norm->bias, norm->options.eps));
}
