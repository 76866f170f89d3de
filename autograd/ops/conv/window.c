#include "autograd/ops/conv/window.h"

bool spi_check_images(const sp_tensor *x) {
    if (!spi_check_float(x, "the input")) return false;
    if (x->view.ndim != 3 && x->view.ndim != 4)
        return sp_fail("the input is %s, but must be [B, C, L] or [B, C, H, W]", SPI_SHAPE_TEXT(x));
    int64_t pixels = spi_product(x->view.size + 2, x->view.ndim - 2);
    return (pixels > 0 && pixels <= INT32_MAX) ||
           sp_fail("the input is %s, but an image must have from 1 to 2^31 - 1 pixels", SPI_SHAPE_TEXT(x));
}

bool spi_check_extent(const char *field, int64_t value, int64_t least) {
    return (value >= least && value <= INT32_MAX) ||
           sp_fail("%s is %" PRId64 ", but must be from %" PRId64 " to 2^31 - 1", field, value, least);
}

bool spi_check_conv_options(const sp_conv_options *options, int axes, bool transposed) {
    spi_check_extent("groups", options->groups, 1);
    for (int i = 0; i < axes; i++) {
        spi_check_extent("stride", options->stride[i], 1);
        spi_check_extent("padding", options->padding[i], 0);
        spi_check_extent("dilation", options->dilation[i], 1);
        int64_t extra = options->output_padding[i];
        if (extra && !transposed) sp_fail("output_padding is %" PRId64 ", but only a transpose has any", extra);
        if (extra < 0 || extra >= spi_max(options->stride[i], options->dilation[i]))
            sp_fail("output_padding is %" PRId64 ", but must be at least 0, and below the stride or the dilation",
                    extra);
    }
    return !sp_error();
}

bool spi_count_windows(spk_window_axis *a) {
    if (sp_error()) return false;
    int64_t padded = a->in + 2 * a->padding, span = a->dilation * (a->taps - 1) + 1;
    if (span > padded) return sp_fail("the kernel spans %" PRId64 ", but the padded input only %" PRId64, span, padded);
    a->out = (padded - span) / a->stride + 1;
    return spi_check_extent("the padded size", padded, 1);
}

spk_window spi_new_window(int64_t batch) {
    const spk_window_axis single = {.in = 1, .out = 1, .taps = 1, .stride = 1, .dilation = 1};
    return (spk_window){batch, single, single};
}

sp_shape spi_window_shape(const spk_window *window, int axes, int64_t channels, bool outer) {
    int64_t height = outer ? window->h.out : window->h.in, width = outer ? window->w.out : window->w.in;
    return axes == 1 ? SP_SHAPE(window->batch, channels, width) : SP_SHAPE(window->batch, channels, height, width);
}
