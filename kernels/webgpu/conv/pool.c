#include "kernels/pool.h"

#include "kernels/webgpu/launch.h"

static void launch(const char *kernel, const spk_pooling *pool, int64_t pixels, spi_memory source, spi_memory result) {
    const spk_window_axis h = pool->window.h, w = pool->window.w;
    spk_limit_in_software("a window", h.taps * w.taps, 60000 * w.taps / (w.taps + 2));  // a row costs two rounds more
    LAUNCH_EACH(kernel, pool->window.batch * pixels * pool->channels, IN(source, source), OUT(result, result),
                OUT_AS(u32, winners, pool->winners), FLAG(BY_MAX, pool->by_max), U32(channels, pool->channels),
                VEC4(sizes, h.in, w.in, h.out, w.out), VEC4(taps, h.taps, w.taps, 0, 0),
                VEC4(strides_and_padding, h.stride, w.stride, h.padding, w.padding));
}

static void forward(const spk_pooling *pool, spi_memory x, spi_memory y) {
    launch("pool.forward", pool, pool->window.h.out * pool->window.w.out, x, y);
}

static void backward(const spk_pooling *pool, spi_memory dy, spi_memory dx) {
    launch("pool.backward", pool, pool->window.h.in * pool->window.w.in, dy, dx);
}

const spk_pool_kernels spk_pool_webgpu = {forward, backward};
