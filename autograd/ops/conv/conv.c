// Convolution. The sum of y * conv(x, weight) is linear in each of the three, and its gradient for one is a product of
// the other two. So one op with three roles is the convolution, its transpose, and all their derivatives.
#include "kernels/conv.h"
#include "autograd/ops/conv/window.h"

typedef enum { X, WEIGHT, Y, ROLES, BIAS = ROLES } role;  // also the positions of the op's inputs

typedef struct {
    const char *name;
    spk_convolution conv;  // but for its dtypes
    int axes;
    sp_dtype dtype;  // to which the factors are rounded
    role result;
} conv_call;

static sp_shape result_shape(const conv_call *call) {
    const spk_convolution *conv = &call->conv;
    int64_t in = conv->groups * conv->in, out = conv->groups * conv->out;
    if (call->result != WEIGHT)
        return spi_window_shape(&conv->window, call->axes, call->result == Y ? out : in, call->result == Y);
    return call->axes == 1 ? SP_SHAPE(out, conv->in, conv->window.w.taps)
                           : SP_SHAPE(out, conv->in, conv->window.h.taps, conv->window.w.taps);
}

// Fills `out`, or adds to it unless it is Y. The images among the factors are channels-last, and of the call's dtype.
static void run_kernel(const conv_call *call, sp_tensor *const *factors, sp_tensor *bias, sp_tensor *out,
                       bool accumulate) {
    spk_convolution conv = call->conv;
    conv.weight_dtype = conv.dtype = spk_kernel_dtype(sp_current_device(), call->dtype);
    spi_memory memory[ROLES] = {{NULL, 0}};
    bool is_empty = !sp_numel(out);
    for (role r = X; r < ROLES && !sp_error(); r++) {
        if (r == call->result) continue;
        sp_tensor *factor = factors[r];
        is_empty |= !sp_numel(factor);
        if (r == WEIGHT && conv.dtype == SP_BF16 && factor->view.dtype == SP_F32) conv.weight_dtype = SP_F32;
        if (r == WEIGHT && conv.weight_dtype == conv.dtype) factor = sp_cast(factor, call->dtype);
        memory[r] = spi_memory_of(r == WEIGHT ? spi_contiguous_as(factor, conv.weight_dtype)
                                              : spi_channels_last_as(factor, conv.dtype));
    }
    if (bias) bias = spi_contiguous_as(bias, spi_sum_dtype(conv.dtype));
    if (sp_error()) return;
    const spk_conv_kernels *kernels = spk_kernels_for(sp_current_device(), conv.dtype).conv;
    spk_gradient to = {out->view.memory, accumulate};
    if (is_empty) {
        sp_tensor *rest = bias ? sp_reshape(bias, (sp_shape){call->axes + 1, {sp_numel(bias), 1, 1}}) : sp_number(0);
        spi_store(out, rest, accumulate);
    } else if (call->result == Y) {
        kernels->forward(&conv, memory[X], memory[WEIGHT], spi_memory_of(bias), to.memory);
    } else if (call->result == X) {
        kernels->input_gradient(&conv, memory[Y], memory[WEIGHT], spi_memory_of(bias), to);
    } else {
        kernels->weight_gradient(&conv, memory[X], memory[Y], to);
    }
}

static void conv_backward(sp_op *op);

// The factor in the place of the result is not read. A weight comes out in f32 at least.
static sp_tensor *product(const conv_call *call, sp_tensor *const *given, sp_tensor *bias) {
    sp_op *op = spi_differentiable_op_begin(call->name, conv_backward, (sp_tensors){0});
    if (!op) return NULL;
    sp_tensor *factors[ROLES];
    for (role r = X; r < ROLES; r++) sp_op_add_input(op, factors[r] = r == call->result ? NULL : given[r]);
    sp_op_add_input(op, bias);
    for (role r = X; r < ROLES; r++) {
        if (factors[r] && r != WEIGHT) factors[r] = spi_channels_last_as(factors[r], call->dtype);
        // A factor is needed for the gradient of the other.
        if (factors[r] && sp_op_wants_grad(op, (int)(X + WEIGHT + Y - r - call->result))) {
            sp_op_save_input(op, r, factors[r]);
        } else {
            sp_op_save(op, NULL);
        }
    }
    spi_note_bytes(&call->conv.window, sizeof call->conv.window);
    sp_op_set_attributes(op, call, sizeof *call);
    bool is_weight = call->result == WEIGHT;
    sp_tensor *out = is_weight ? sp_empty(result_shape(call), spi_sum_dtype(call->dtype))
                               : spi_empty_channels_last(result_shape(call), spk_kernel_dtype(op->device, call->dtype));
    if (out) run_kernel(call, factors, bias, out, false);
    return sp_op_end(op, is_weight ? out : spi_channels_last_as(out, call->dtype));
}

// Where a residual has brought x a gradient already, the kernel adds to that.
static sp_tensor *gradient_to_add_to(const sp_op *op, sp_dtype dtype) {
    sp_tensor *sum = spi_pass_of(op)->options.create_graph ? NULL : spi_gradient_so_far(&op->inputs[X]);
    bool fits = sum && sum->view.dtype == dtype && dtype == spk_kernel_dtype(op->device, dtype) &&
                dtype == spi_gradient_dtype(&op->inputs[X]) && spi_is_image(sum) && spi_is_channels_last(sum);
    return fits && spi_is_sole_owner(sum) && spi_is_sole_owner(sum->storage) ? sum : NULL;
}

// The gradient of x comes last, so that the next op finds it in the cache.
static void conv_backward(sp_op *op) {
    conv_call call = *(const conv_call *)sp_op_attributes(op);
    sp_tensor *factors[ROLES], *g = sp_op_upstream(op, 0);
    if (call.result != WEIGHT) g = spi_channels_last_as(g, call.dtype);
    for (role r = X; r < ROLES; r++) factors[r] = r == call.result ? g : sp_op_saved(op, r);
    if (sp_op_wants_grad(op, BIAS)) sp_op_add_grad(op, BIAS, spi_channels_to_end(g));
    for (int r = Y; r >= X && !sp_error(); r--) {
        if (!sp_op_wants_grad(op, r)) continue;
        call.result = (role)r;
        sp_tensor *sum = r == X ? gradient_to_add_to(op, call.dtype) : NULL;
        if (sum && spi_memory_to_write(sum).buffer) run_kernel(&call, factors, NULL, sum, true);
        if (!sum) sp_op_add_grad(op, r, product(&call, factors, NULL));
    }
}

// ---- The public calls ----

static bool check_channels(const sp_tensor *x, const sp_tensor *weight, const sp_tensor *bias, int64_t groups,
                           bool transposed) {
    const int64_t *size = weight->view.size, channels = x->view.size[1];
    if (weight->view.ndim != x->view.ndim || size[0] % groups || channels % groups ||
        (transposed ? size[0] != channels : size[1] != channels / groups)) {
        return sp_fail("an input of %s and a weight of %s, with groups %" PRId64 ": wanted [B, C, ...] and %s",
                       SPI_SHAPE_TEXT(x), SPI_SHAPE_TEXT(weight), groups,
                       transposed ? "[C, out / groups, ...]" : "[out, C / groups, ...]");
    }
    int64_t out = transposed ? spi_checked_numel(SP_SHAPE(size[1], groups)) : size[0];
    return out >= 0 && (!bias || sp_check_shape(bias, "the bias", SP_SHAPE(out)));
}

static bool plan_axis(spk_window_axis *a, int64_t size, int64_t taps, const sp_conv_options *options, int axis,
                      bool transposed) {
    if (!spi_check_extent("the kernel's size", taps, 1)) return false;
    *a = (spk_window_axis){size, size, taps, options->stride[axis], options->padding[axis], options->dilation[axis]};
    if (!transposed) return spi_count_windows(a);
    int64_t padded = (size - 1) * a->stride + a->dilation * (taps - 1) + options->output_padding[axis] + 1;
    a->in = padded - 2 * a->padding;
    return spi_check_extent("the result's size", a->in, 1) && spi_check_extent("the padded size", padded, 1);
}

static bool plan(conv_call *call, sp_tensor *x, sp_tensor *weight, sp_tensor *bias, const sp_conv_options *options) {
    bool transposed = call->result == X;
    if (!spi_check_images(x) || !spi_check_float(weight, "the weight") || (bias && !spi_check_float(bias, "the bias")))
        return false;
    call->axes = x->view.ndim - 2;
    if (!spi_check_conv_options(options, call->axes, transposed) ||
        !check_channels(x, weight, bias, options->groups, transposed)) {
        return false;
    }
    call->dtype = spi_product_dtype(SP_TENSORS(x, weight, bias));
    call->conv = (spk_convolution){spi_new_window(x->view.size[0]), options->groups, weight->view.size[1],
                                   .out = weight->view.size[0] / options->groups};
    for (int axis = 0; axis < call->axes; axis++) {
        plan_axis(spi_window_axis(&call->conv.window, axis, call->axes), x->view.size[axis + 2],
                  weight->view.size[axis + 2], options, axis, transposed);
    }
    return !sp_error();
}

static sp_tensor *convolve(conv_call call, sp_tensor *x, sp_tensor *weight, sp_tensor *bias, sp_conv_options options) {
    sp_scope scope = sp_scope_open_named(call.name);
    bool is_sound = plan(&call, x, weight, bias, &options);
    sp_scope_close(scope);
    return is_sound ? product(&call, (sp_tensor *[]){x, weight, x}, bias) : NULL;
}

sp_conv_options sp_conv_options_defaults(int64_t stride, int64_t padding) {
    return (sp_conv_options){{stride, stride}, {padding, padding}, .dilation = {1, 1}, .groups = 1};
}

sp_tensor *sp_apply_conv(sp_tensor *x, sp_tensor *weight, sp_tensor *bias, sp_conv_options options) {
    return convolve((conv_call){"conv", .result = Y}, x, weight, bias, options);
}

sp_tensor *sp_apply_conv_transpose(sp_tensor *x, sp_tensor *weight, sp_tensor *bias, sp_conv_options options) {
    return convolve((conv_call){"conv_transpose", .result = X}, x, weight, bias, options);
}
