// Batch norm and group norm.
#include "autograd/modes/recompute.h"
#include "autograd/ops/channels_last.h"
#include "autograd/ops/operands.h"
#include "autograd/ops/plain.h"
#include "kernels/group_norm.h"
#include "spool_conv_ops.h"

static bool check_per_channel(const sp_tensor *vector, const char *what, const sp_tensor *x) {
    return !vector || (spi_check_float(vector, what) && sp_check_shape(vector, what, SP_SHAPE(x->view.size[1])));
}

static bool check_norm(const sp_tensor *x, const sp_tensor *weight, const sp_tensor *bias, double eps) {
    if (!spi_check_float(x, "the input")) return false;
    if (x->view.ndim < 2) return sp_fail("the input is %s, but must be [B, C, ...]", SPI_SHAPE_TEXT(x));
    return spi_check_real("eps", eps, 0) && check_per_channel(weight, "the weight", x) &&
           check_per_channel(bias, "the bias", x);
}

static int64_t pixels_of(const sp_tensor *x) { return spi_product(x->view.size + 2, x->view.ndim - 2); }

// x is [B, ..., C].
static sp_tensor *affine(sp_tensor *x, sp_tensor *weight, sp_tensor *bias) {
    if (weight) x = sp_mul(x, weight);
    return bias ? sp_add(x, bias) : x;
}

// ---- What the two share ----

enum { X, WEIGHT, BIAS, RESIDUAL, MEAN, VARIANCE };  // the last two are inputs only outside training
enum { SAVED_STATISTICS = BIAS + 1, SAVED_Y };

typedef struct {
    int64_t groups;  // 0 for batch norm
    bool training, relu;
    double eps;
} norm_call;

// `ready` has x, the weight, the bias and the statistics as the kernels take them. Batch norm has one sample.
static spk_group_normalisation normalisation_of(const norm_call *call, sp_tensor *const *ready) {
    const spi_view *x = &ready[X]->view;
    return (spk_group_normalisation){.first = {.rows = (call->groups ? 1 : x->size[0]) * pixels_of(ready[X]),
                                               .channels = x->size[1],
                                               .dtype = x->dtype,
                                               .training = call->training,
                                               .relu = call->relu,
                                               .eps = call->eps,
                                               .x = x->memory,
                                               .weight = spi_memory_of(ready[WEIGHT]),
                                               .bias = spi_memory_of(ready[BIAS]),
                                               .statistics = ready[SAVED_STATISTICS]->view.memory},
                                     .samples = call->groups ? x->size[0] : 1,
                                     .groups = call->groups};
}

// Readies and saves what both passes read. Returns the result for the kernel to fill, or NULL on failure.
static sp_tensor *prepare(sp_op *op, norm_call call, sp_tensor *const *inputs, sp_dtype dtype,
                          spk_group_normalisation *norm) {
    sp_tensor *x = inputs[X], *y = spi_empty_channels_last(sp_shape_of(x), spk_kernel_dtype(op->device, dtype));
    if (!y) return NULL;
    sp_dtype wide = spi_sum_dtype(dtype);
    sp_shape statistics = SP_SHAPE(call.groups ? x->view.size[0] : 1, SPK_BATCH_NORM_STATISTICS, x->view.size[1]);
    sp_tensor *ready[] = {spi_channels_last_as(x, y->view.dtype),
                          inputs[WEIGHT] ? spi_contiguous_as(inputs[WEIGHT], wide) : NULL,
                          inputs[BIAS] ? spi_contiguous_as(inputs[BIAS], wide) : NULL, sp_empty(statistics, wide)};
    spi_note_arguments((double)call.groups, call.training, call.relu, call.eps);
    sp_op_set_attributes(op, &call, sizeof call);
    for (int i = X; i <= BIAS; i++) sp_op_save_input(op, i, ready[i]);
    sp_op_save(op, ready[SAVED_STATISTICS]);
    sp_op_save(op, call.relu && inputs[RESIDUAL] ? y : NULL);
    if (sp_error()) return NULL;
    *norm = normalisation_of(&call, ready);
    return y;
}

static void norm_backward(sp_op *op) {
    const norm_call *call = sp_op_attributes(op);
    sp_tensor *saved[SAVED_Y + 1], *grads[RESIDUAL + 1] = {NULL};
    for (int i = 0; i <= SAVED_Y; i++) saved[i] = sp_op_saved(op, i);
    if (sp_error()) return;
    spk_group_normalisation norm = normalisation_of(call, saved);
    sp_dtype dtype = norm.first.dtype;
    sp_tensor *g = spi_channels_last_as(sp_op_upstream(op, 0), dtype);
    for (int i = X; i <= RESIDUAL; i++) {
        if (!sp_op_wants_grad(op, i) || (i == RESIDUAL && !call->relu)) continue;
        grads[i] = i == X || i == RESIDUAL
                       ? spi_empty_channels_last(sp_op_input_shape(op, i), dtype)
                       : sp_empty(SP_SHAPE(norm.samples, norm.first.channels), spi_sum_dtype(dtype));
        if (!norm.first.rows) spi_store(grads[i], sp_number(0), false);
    }
    if (sp_error()) return;
    spk_batch_norm_gradients to = {g->view.memory,
                                   spi_memory_of(saved[SAVED_Y]),
                                   spi_memory_of(grads[X]),
                                   spi_memory_of(grads[RESIDUAL]),
                                   .dweight = spi_memory_of(grads[WEIGHT]),
                                   .dbias = spi_memory_of(grads[BIAS])};
    spk_table kernels = spk_kernels_for(op->device, dtype);
    if (sp_numel(g) && call->groups) kernels.group_norm->backward(&norm, &to);
    if (sp_numel(g) && !call->groups) kernels.batch_norm->backward(&norm.first, &to);
    if (!call->relu) grads[RESIDUAL] = g;
    for (int i = X; i <= RESIDUAL; i++) sp_op_add_grad(op, i, grads[i]);
}

// ---- Group norm ----

// LayerNorm of each group's values, side by side.
static sp_tensor *plain_group_norm(sp_tensor *const *inputs, const norm_call *call) {
    if (sp_error()) return NULL;
    int64_t batch = sp_size(inputs[X], 0), pixels = pixels_of(inputs[X]), groups = call->groups;
    int64_t width = sp_size(inputs[X], 1) / groups;
    sp_tensor *x = spi_channels_to_end(sp_cast(inputs[X], spi_sum_dtype(sp_dtype_of(inputs[X]))));
    sp_shape shape = sp_shape_of(x);
    x = sp_transpose(sp_reshape(x, SP_SHAPE(batch, pixels, groups, width)), 1, 2);
    x = sp_apply_layer_norm(sp_reshape(x, SP_SHAPE(batch, groups, pixels * width)), NULL, NULL, call->eps);
    x = sp_transpose(sp_reshape(x, SP_SHAPE(batch, groups, pixels, width)), 1, 2);
    return spi_as_images(affine(sp_reshape(sp_contiguous(x), shape), inputs[WEIGHT], inputs[BIAS]));
}

static void group_norm_form(const sp_op *op, sp_tensor *const *inputs, sp_tensor **outputs) {
    outputs[0] = plain_group_norm(inputs, sp_op_attributes(op));
}

static bool check_group_norm(sp_tensor *const *inputs, const norm_call *call) {
    if (!check_norm(inputs[X], inputs[WEIGHT], inputs[BIAS], call->eps)) return false;
    return (call->groups >= 1 && sp_size(inputs[X], 1) % call->groups == 0) ||
           sp_fail("the channels of %s do not divide into %" PRId64 " groups", SPI_SHAPE_TEXT(inputs[X]), call->groups);
}

sp_tensor *sp_apply_group_norm(sp_tensor *x, int64_t groups, sp_tensor *weight, sp_tensor *bias, double eps) {
    sp_tensor *inputs[] = {x, weight, bias, NULL};
    norm_call call = {groups, .training = true, .eps = eps};
    sp_dtype dtype = spi_product_dtype(SP_TENSORS(x, weight, bias));
    if (spi_current_settings()->mixed_precision) dtype = spi_sum_dtype(dtype);
    if (x && !sp_error() && !spk_kernels_for(x->view.device, spi_sum_dtype(dtype)).group_norm) {
        sp_scope scope = spi_fallback_begin("group_norm", x);
        return sp_scope_return(
            scope, check_group_norm(inputs, &call) ? sp_cast(plain_group_norm(inputs, &call), dtype) : NULL);
    }
    sp_op *op = sp_op_begin("group_norm", norm_backward, SP_TENSORS(x));
    if (!op) return NULL;
    sp_op_add_input(op, weight);
    sp_op_add_input(op, bias);
    spk_group_normalisation norm;
    sp_tensor *y = check_group_norm(inputs, &call) ? prepare(op, call, inputs, dtype, &norm) : NULL;
    if (y && sp_numel(y)) spk_kernels_for(op->device, y->view.dtype).group_norm->forward(&norm, y->view.memory);
    sp_op_set_plain_form(op, group_norm_form);
    return sp_op_end(op, spi_channels_last_as(y, dtype));
}

// ---- Batch norm ----

static void plain_batch_norm(const sp_op *op, sp_tensor *const *inputs, sp_tensor **outputs) {
    const norm_call *call = sp_op_attributes(op);
    sp_dtype wide = spi_sum_dtype(sp_dtype_of(inputs[X]));
    sp_tensor *x = spi_channels_to_end(inputs[X]);
    if (call->training) {
        sp_shape rows = SP_SHAPE(sp_size(inputs[X], 0) * pixels_of(inputs[X]), sp_size(x, -1)), shape = sp_shape_of(x);
        x = spi_plain_norm(true, sp_transpose(sp_reshape(x, rows), 0, 1), NULL, NULL, call->eps);
        x = sp_reshape(sp_transpose(x, 0, 1), shape);
    } else {
        x = sp_sub(x, sp_cast(inputs[MEAN], wide));
        x = sp_div(x, sp_sqrt(sp_add_scalar(sp_cast(inputs[VARIANCE], wide), call->eps)));
    }
    x = spi_channels_from_end(affine(x, inputs[WEIGHT], inputs[BIAS]));
    if (inputs[RESIDUAL]) x = sp_add(x, inputs[RESIDUAL]);
    outputs[0] = call->relu ? sp_relu(x) : x;
}

static void check_buffer(const sp_tensor *buffer, const char *what, const sp_tensor *x, bool is_written) {
    if (!buffer || !spi_present(buffer, what)) return;
    if (sp_requires_grad(buffer)) sp_fail("%s wants a gradient, but gets none", what);
    if (buffer->view.device != x->view.device) {
        sp_fail("%s is on %s, and the input on %s", what, sp_device_name(buffer->view.device),
                sp_device_name(x->view.device));
    }
    if (is_written && spi_write_obstacle(buffer)) sp_fail("%s: %s", what, spi_write_obstacle(buffer));
}

static bool check_options(const sp_tensor *x, const sp_batch_norm_options *o) {
    if (!spi_check_zero_to_one("momentum", o->momentum)) return false;
    if (!o->running_mean != !o->running_var || (!o->training && !o->running_mean))
        return sp_fail("wanted both running_mean and running_var, or in training neither");
    if (o->training && x->view.size[0] * pixels_of(x) == 1)
        return sp_fail("the input is %s, but training needs more than one value for each channel", SPI_SHAPE_TEXT(x));
    check_per_channel(o->running_mean, "running_mean", x);
    check_per_channel(o->running_var, "running_var", x);
    check_buffer(o->running_mean, "running_mean", x, o->training);
    check_buffer(o->running_var, "running_var", x, o->training);
    check_buffer(o->num_batches_tracked, "num_batches_tracked", x, o->training);
    if (o->num_batches_tracked && !sp_error() && sp_dtype_of(o->num_batches_tracked) != SP_I64)
        sp_fail("num_batches_tracked is %s, but must be i64", sp_dtype_name(sp_dtype_of(o->num_batches_tracked)));
    if (o->residual && spi_check_float(o->residual, "the residual"))
        sp_check_shape(o->residual, "the residual", sp_shape_of(x));
    return !sp_error();
}

// A buffer as a kernel takes it. A recomputed function's second run works on a copy, which is then dropped.
static sp_tensor *working_buffer(sp_tensor *buffer, sp_dtype dtype) {
    return !buffer ? NULL : spi_is_recomputing() ? spi_copy_as(buffer, dtype) : spi_contiguous_as(buffer, dtype);
}

static void write_back(sp_tensor *buffer, sp_tensor *working) {
    if (!buffer || spi_is_recomputing()) return;
    if (working == buffer) spi_memory_to_write(buffer);
    if (working != buffer) spi_store(buffer, working, false);
}

static void run_forward(const spk_batch_normalisation *norm, const sp_batch_norm_options *o, sp_tensor *y) {
    sp_dtype wide = spi_sum_dtype(norm->dtype);
    sp_tensor *residual = o->residual ? spi_channels_last_as(o->residual, norm->dtype) : NULL;
    sp_tensor *mean = working_buffer(o->running_mean, wide), *variance = working_buffer(o->running_var, wide);
    sp_tensor *count = o->training ? working_buffer(o->num_batches_tracked, SP_I64) : NULL;
    sp_tensor *one = count ? sp_integer(1) : NULL;
    if (sp_error()) return;
    spk_running_statistics running = {spi_memory_of(mean), spi_memory_of(variance), o->momentum};
    spk_kernels_for(y->view.device, norm->dtype)
        .batch_norm->forward(norm, &running, spi_memory_of(residual), y->view.memory);
    if (!o->training) return;
    if (count) spi_store(count, one, true);
    write_back(o->running_mean, mean);
    write_back(o->running_var, variance);
    write_back(o->num_batches_tracked, count);
}

sp_batch_norm_options sp_batch_norm_options_defaults(bool training) {
    return (sp_batch_norm_options){training, .momentum = 0.1, .eps = 1e-5};
}

sp_tensor *sp_apply_batch_norm(sp_tensor *x, sp_tensor *weight, sp_tensor *bias, sp_batch_norm_options options) {
    sp_op *op = sp_op_begin("batch_norm", norm_backward, SP_TENSORS(x));
    if (!op) return NULL;
    sp_tensor *inputs[] = {x, weight, bias, options.residual, options.running_mean, options.running_var};
    for (int i = WEIGHT; i <= (options.training ? RESIDUAL : VARIANCE); i++) sp_op_add_input(op, inputs[i]);
    if (!check_norm(x, weight, bias, options.eps) || !check_options(x, &options)) return sp_op_end(op, NULL);
    sp_dtype dtype = options.residual ? spi_promote(x->view.dtype, options.residual->view.dtype) : x->view.dtype;
    spk_group_normalisation norm;
    sp_tensor *y = prepare(op, (norm_call){0, options.training, options.relu, options.eps}, inputs, dtype, &norm);
    if (!options.relu) sp_op_save_input(op, RESIDUAL, NULL);
    sp_op_set_plain_form(op, plain_batch_norm);
    if (y && sp_numel(y)) run_forward(&norm.first, &options, y);
    return sp_op_end(op, spi_channels_last_as(y, dtype));
}
