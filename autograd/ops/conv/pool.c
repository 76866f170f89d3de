// Pooling, and nearest upsampling.
#include "kernels/pool.h"
#include "autograd/ops/conv/window.h"

typedef struct {
    spk_window window;
    int axes;
    bool by_max;
} pool_call;

static const char *name_of(const pool_call *call) { return call->by_max ? "max_pool" : "avg_pool"; }

// Pools x, or with `backwards` spreads a gradient over the windows. Ends the op.
static sp_tensor *end_pooling(sp_op *op, const pool_call *call, sp_tensor *x, sp_tensor *winners, bool backwards) {
    if (sp_error()) return sp_op_end(op, NULL);
    spk_pooling pool = {call->window, sp_size(x, 1), spk_kernel_dtype(op->device, x->view.dtype), call->by_max,
                        spi_memory_of(winners)};
    sp_tensor *from = spi_channels_last_as(x, pool.dtype);
    sp_tensor *to =
        spi_empty_channels_last(spi_window_shape(&pool.window, call->axes, pool.channels, !backwards), pool.dtype);
    if (!sp_error() && sp_numel(to)) {
        const spk_pool_kernels *kernels = spk_kernels_for(op->device, pool.dtype).pool;
        (backwards ? kernels->backward : kernels->forward)(&pool, from->view.memory, to->view.memory);
    }
    spi_note_bytes(&call->window, sizeof call->window);
    sp_op_set_attributes(op, call, sizeof *call);
    sp_op_save(op, winners);
    return sp_op_end(op, spi_channels_last_as(to, x->view.dtype));
}

static void pool_backward(sp_op *op);

static sp_tensor *pixels_in_a_row(sp_tensor *x) {
    sp_shape shape = sp_shape_of(x);
    return sp_reshape(x, SP_SHAPE(shape.size[0], shape.size[1], spi_product(shape.size + 2, shape.ndim - 2)));
}

// Spreading is linear, and its own gradient is a pooling again: with the same winners, for the maximum.
static void spread_backward(sp_op *op) {
    const pool_call *call = sp_op_attributes(op);
    sp_tensor *g = sp_op_upstream(op, 0), *winners = sp_op_saved(op, 0);
    if (winners) {
        g = sp_reshape(sp_gather(pixels_in_a_row(g), 2, pixels_in_a_row(winners)), sp_shape_of(winners));
    } else {
        sp_op *again = spi_differentiable_op_begin(name_of(call), pool_backward, SP_TENSORS(g));
        g = again ? end_pooling(again, call, g, NULL, false) : NULL;
    }
    sp_op_add_grad(op, 0, g);
}

static void pool_backward(sp_op *op) {
    const pool_call *call = sp_op_attributes(op);
    sp_tensor *g = sp_op_upstream(op, 0), *winners = sp_op_saved(op, 0);
    sp_op *spread = spi_differentiable_op_begin("unpool", spread_backward, SP_TENSORS(g));
    if (spread) sp_op_add_grad(op, 0, end_pooling(spread, call, g, winners, true));
}

static sp_tensor *pool(sp_tensor *x, sp_pool_options options, bool by_max) {
    pool_call call = {.by_max = by_max};
    sp_op *op = spi_differentiable_op_begin(name_of(&call), pool_backward, SP_TENSORS(x));
    if (!op) return NULL;
    if (!spi_check_images(x)) return sp_op_end(op, NULL);
    call.axes = x->view.ndim - 2;
    call.window = spi_new_window(x->view.size[0]);
    for (int i = 0; i < call.axes; i++) {
        spk_window_axis *a = spi_window_axis(&call.window, i, call.axes);
        *a =
            (spk_window_axis){x->view.size[i + 2], 0, options.kernel_size[i], options.stride[i], options.padding[i], 1};
        spi_check_extent("kernel_size", a->taps, 1);
        spi_check_extent("stride", a->stride, 1);
        if (spi_check_extent("padding", a->padding, 0) && a->padding > a->taps / 2)
            sp_fail("padding is %" PRId64 ", but must be at most half of kernel_size %" PRId64, a->padding, a->taps);
        spi_count_windows(a);
    }
    sp_shape shape = spi_window_shape(&call.window, call.axes, x->view.size[1], true);
    bool keeps_winners = by_max && sp_op_wants_grad(op, 0);
    return end_pooling(op, &call, x, keeps_winners ? spi_empty_channels_last(shape, SP_I32) : NULL, false);
}

sp_pool_options sp_pool_options_defaults(int64_t kernel_size, int64_t stride, int64_t padding) {
    return (sp_pool_options){{kernel_size, kernel_size}, {stride, stride}, {padding, padding}};
}

sp_tensor *sp_max_pool_with(sp_tensor *x, sp_pool_options options) { return pool(x, options, true); }
sp_tensor *sp_avg_pool_with(sp_tensor *x, sp_pool_options options) { return pool(x, options, false); }

sp_tensor *sp_max_pool(sp_tensor *x, int64_t kernel_size) {
    return pool(x, sp_pool_options_defaults(kernel_size, kernel_size, 0), true);
}

sp_tensor *sp_avg_pool(sp_tensor *x, int64_t kernel_size) {
    return pool(x, sp_pool_options_defaults(kernel_size, kernel_size, 0), false);
}

// ---- Upsampling ----

// Pixel i comes from floor(i * from / to), with PyTorch's rounding in f32.
static sp_tensor *nearest_pixels(int64_t from, int64_t to) {
    sp_tensor *places = sp_mul_scalar(sp_cast(sp_arange(0, to, 1), SP_F32), (float)from / (float)to);
    return sp_minimum(sp_cast(places, SP_I64), sp_integer(from - 1));
}

// x is [B, ..., C]. Whole multiples need no indices: each pixel gets a new axis after it, and is broadcast along that.
static sp_tensor *resampled(sp_tensor *x, sp_shape size) {
    if (!x) return NULL;
    sp_shape shape = sp_shape_of(x), spaced = {1, {shape.size[0]}}, repeated = spaced;
    for (int i = 0; i < size.ndim; i++) {
        int64_t from = shape.size[i + 1], to = shape.size[i + 1] = size.size[i];
        if (to % from) x = sp_index_select(x, i + 1, nearest_pixels(from, to)), from = to;
        spaced.size[spaced.ndim++] = from, spaced.size[spaced.ndim++] = 1;
        repeated.size[repeated.ndim++] = from, repeated.size[repeated.ndim++] = to / from;
    }
    spaced.size[spaced.ndim++] = repeated.size[repeated.ndim++] = shape.size[size.ndim + 1];
    return sp_reshape(sp_clone(sp_expand(sp_reshape(x, spaced), repeated)), shape);
}

sp_tensor *sp_upsample_nearest_to(sp_tensor *x, sp_shape size) {
    sp_scope scope = spi_composite_begin("upsample_nearest", x);
    if (spi_check_images(x) && size.ndim != x->view.ndim - 2)
        sp_fail("%d sizes for an input of %s", size.ndim, SPI_SHAPE_TEXT(x));
    for (int i = 0; i < size.ndim && !sp_error(); i++) spi_check_extent("a size", size.size[i], 1);
    if (sp_error()) return sp_scope_return(scope, NULL);
    return sp_scope_return(scope, spi_as_images(resampled(spi_channels_to_end(x), size)));
}

sp_tensor *sp_upsample_nearest(sp_tensor *x, int64_t scale) {
    sp_scope scope = sp_scope_open_named("upsample_nearest");
    sp_shape size = SP_NO_AXES;
    if (spi_check_images(x) && spi_check_extent("the scale", scale, 1)) {
        for (; size.ndim < x->view.ndim - 2; size.ndim++) size.size[size.ndim] = scale * x->view.size[size.ndim + 2];
    }
    sp_scope_close(scope);
    return sp_upsample_nearest_to(x, size);
}
