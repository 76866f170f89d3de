// Convolution and its gradients, as products with the matrix of an image's windows, which is never written out. Each
// group of channels is a batch.
#include "kernels/conv.h"

#include "kernels/pointwise.h"
#include "kernels/webgpu/matmul/product.h"

static int64_t taps_of(const spk_convolution *c) { return c->window.h.taps * c->window.w.taps; }

// The weight [groups, out, in, taps], with its axes in the order of a product's factor: [groups, taps, in, out], or
// [groups, taps, out, in] for the input's gradient.
static spi_view weight_as_factor(const spk_convolution *c, bool spreads, spi_memory weight) {
    const int64_t taps = taps_of(c), of_out = c->in * taps;
    return (spi_view){.memory = weight,
                      .dtype = SP_F32,
                      .ndim = 4,
                      .size = {c->groups, taps, spreads ? c->out : c->in, spreads ? c->in : c->out},
                      .stride = {c->out * of_out, 1, spreads ? of_out : taps, spreads ? taps : of_out}};
}

static void multiply_patches(const spk_convolution *c, bool spreads, spk_webgpu_product product) {
    const spk_window_axis h = c->window.h, w = c->window.w;
    product.patches =
        ARGUMENTS(spreads ? VEC4(sizes, h.out, w.out, h.in, w.in) : VEC4(sizes, h.in, w.in, h.out, w.out),
                  VEC4(strides_and_padding, h.stride, w.stride, h.padding, w.padding),
                  VEC4(taps, w.taps, 0, h.dilation, w.dilation), FLAG(SPREADS, spreads), FLAG(PATCHES, true));
    spk_webgpu_multiply(&product);
}

static spk_matrices image(const spk_convolution *c, spi_memory memory, int64_t channels, bool by_columns) {
    return (spk_matrices){memory, channels, c->groups * channels, by_columns};
}

static void convolve(const spk_convolution *c, bool spreads, spi_memory from, spi_memory weight, spi_memory bias,
                     spk_gradient to) {
    const spk_window *window = &c->window;
    const int64_t pixels = window->batch * (spreads ? window->h.in * window->w.in : window->h.out * window->w.out);
    const int64_t read = spreads ? c->out : c->in, written = spreads ? c->in : c->out, k = taps_of(c) * read;
    const spi_view factor = weight_as_factor(c, spreads, weight), packed = spk_webgpu_scratch_like(&factor);
    spk_pointwise_webgpu.map(&(spk_map){SPK_OP_copy, SPK_VALUE, SP_F32, &packed, {{.view = &factor}}});
    multiply_patches(c, spreads,
                     (spk_webgpu_product){c->groups, pixels, written, k, image(c, from, read, false),
                                          .b = {packed.memory, k * written, written, false},
                                          image(c, to.memory, written, false), bias, .has_bias_for_each = true,
                                          .addend = to.accumulate ? to.memory : spi_memory_at(NULL)});
}

static void forward(const spk_convolution *c, spi_memory x, spi_memory weight, spi_memory bias, spi_memory y) {
    convolve(c, false, x, weight, bias, (spk_gradient){y, false});
}

static void input_gradient(const spk_convolution *c, spi_memory dy, spi_memory weight, spi_memory bias,
                           spk_gradient dx) {
    convolve(c, true, dy, weight, bias, dx);
}

static void weight_gradient(const spk_convolution *c, spi_memory x, spi_memory dy, spk_gradient dweight) {
    const int64_t pixels = c->window.batch * c->window.h.out * c->window.w.out, m = taps_of(c) * c->in;
    const spi_view factor = weight_as_factor(c, false, dweight.memory), packed = spk_webgpu_scratch_like(&factor);
    multiply_patches(
        c, false,
        (spk_webgpu_product){c->groups, m, c->out, pixels, image(c, x, c->in, true), image(c, dy, c->out, false),
                             .out = {packed.memory, m * c->out, c->out, false}});
    const spk_operand before = {.view = dweight.accumulate ? &factor : NULL};
    spk_pointwise_webgpu.map(&(spk_map){SPK_OP_add, SPK_VALUE, SP_F32, &factor, {{.view = &packed}, before}});
}

const spk_conv_kernels spk_conv_webgpu = {forward, input_gradient, weight_gradient};
