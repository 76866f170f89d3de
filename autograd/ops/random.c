// Random tensors, dropout, and arange, which the same kernel fills.
#include "kernels/random.h"
#include "autograd/ops/channels_last.h"
#include "autograd/ops/operands.h"

static sp_tensor *fill(const char *name, sp_shape shape, sp_dtype dtype, spk_draw draw) {
    sp_op *op = sp_op_begin(name, NULL, (sp_tensors){0});
    if (!op) return NULL;
    sp_device device = sp_current_device();
    sp_tensor *out = sp_empty(shape, spi_is_half(dtype) ? SP_F32 : dtype);
    sp_random_state from = draw.distribution == SPK_COUNTING ? (sp_random_state){0} : sp_get_random_state();
    const uint64_t arguments[] = {from.seed, from.draws, (uint64_t)draw.low, draw.span};
    spi_note_bytes(arguments, sizeof arguments);
    draw.state = spi_state_on(device);
    if (out && draw.distribution != SPK_COUNTING) draw.draw = spi_next_draw(device);
    if (out && !sp_error()) spk_kernels_for(device, dtype).random->fill(&draw, &out->view);
    return sp_op_end(op, sp_cast(out, dtype));
}

sp_tensor *sp_arange(int64_t start, int64_t stop, int64_t step) {
    if (step == 0) return sp_fail("arange: the step is 0");
    __int128_t count = ((__int128_t)stop - start + step - (step > 0 ? 1 : -1)) / step;
    sp_shape shape = SP_SHAPE(count < 0 ? 0 : count > INT64_MAX ? INT64_MAX : (int64_t)count);
    return fill("arange", shape, SP_I64,
                (spk_draw){.distribution = SPK_COUNTING, .low = start, .span = (uint64_t)step});
}

sp_tensor *sp_rand(sp_shape shape) {
    sp_dtype dtype = spi_current_settings()->dtype;
    int bits = dtype == SP_F64 ? 53 : dtype == SP_F32 ? 24 : dtype == SP_F16 ? 11 : 8;
    return fill("rand", shape, dtype, (spk_draw){.distribution = SPK_UNIFORM, .bits = bits});
}

sp_tensor *sp_randn(sp_shape shape) {
    return fill("randn", shape, spi_current_settings()->dtype, (spk_draw){.distribution = SPK_NORMAL});
}

sp_tensor *sp_randint(sp_shape shape, int64_t low, int64_t high) {
    if (low >= high) return sp_fail("randint: nothing lies in %" PRId64 " .. %" PRId64 " - 1", low, high);
    spk_draw draw = {.distribution = SPK_INTEGERS, .low = low, .span = (uint64_t)high - (uint64_t)low};
    return fill("randint", shape, SP_I64, draw);
}

sp_tensor *sp_randperm(int64_t count) {
    sp_scope scope = sp_scope_open_named("randperm");
    return sp_scope_return(scope, sp_argsort(sp_randint(SP_SHAPE(count), 0, INT64_MAX), 0, false));
}

// The largest of the logits plus Gumbel noise is distributed as their softmax.
sp_tensor *sp_sample(sp_tensor *logits) {
    sp_op *op = sp_op_begin("sample", NULL, SP_TENSORS(logits));
    if (!op) return NULL;
    if (!logits->view.ndim) return spi_op_fail(op, "the logits have no axis of classes");
    spi_check_float(logits, "the logits");
    sp_dtype dtype = spi_sum_dtype(logits->view.dtype);
    sp_tensor *noise = fill("gumbel", sp_shape_of(logits), dtype, (spk_draw){.distribution = SPK_GUMBEL});
    // A NaN counts as largest, so a row is sound if its peak is finite. A lookup reports one that is not, and waits for
    // no GPU.
    sp_tensor *best = sp_unsqueeze(sp_argmax(logits, -1), -1);
    sp_tensor *peak = sp_cast(sp_gather(logits, -1, best), dtype), *size = sp_abs(peak);
    sp_gather(logits, -1, sp_where(sp_lt(size, sp_number(INFINITY)), best, sp_integer(SPI_NO_CLASS)));
    // Far from zero the sum would round the noise away. Other rows stay as they are, so that a seed keeps its samples.
    sp_tensor *shift = sp_where(sp_gt(size, sp_number(1024)), peak, sp_number(0));
    return sp_op_end(op, sp_argmax(sp_add(sp_sub(logits, shift), noise), -1));
}

static sp_tensor *dropped(sp_tensor *x, sp_tensor *key, double p);

static void dropout_backward(sp_op *op) {
    sp_op_add_grad(op, 0, dropped(sp_op_upstream(op, 0), sp_op_saved(op, 0), *(const double *)sp_op_attributes(op)));
}

// The mask follows from the key, so none is saved.
static sp_tensor *dropped(sp_tensor *x, sp_tensor *key, double p) {
    sp_op *op = spi_differentiable_op_begin("dropout", dropout_backward, SP_TENSORS(x, key));
    if (!op) return NULL;
    spi_note_arguments(p);
    sp_tensor *in = spi_for_kernel(x), *out = sp_empty(sp_shape_of(in), sp_dtype_of(in));
    spk_dropout dropout = {key->view.memory, (uint32_t)(ceil(p * 0x1p32) - 1), p < 1 ? 1 / (1 - p) : 0};
    if (out) spk_kernels_for(in->view.device, in->view.dtype).random->drop(&dropout, &in->view, out->view.memory);
    sp_op_save(op, key);
    sp_op_set_attributes(op, &p, sizeof p);
    return sp_op_end(op, sp_cast(out, x->view.dtype));
}

sp_tensor *sp_dropout(sp_tensor *x, double p, bool training) {
    sp_scope scope = spi_composite_begin("dropout", x);
    spi_check_zero_to_one("p", p);
    if (spi_check_float(x, "the input") && training && p > 0) {
        sp_tensor *key = sp_randint(SP_NO_AXES, INT64_MIN, INT64_MAX);
        x = spi_is_image(x) ? spi_as_images(dropped(spi_channels_to_end(x), key, p)) : dropped(x, key, p);
    }
    return sp_scope_return(scope, x);
}
