// Convolution: the forward pass is one sweep, and the input's gradient one for each phase of the strides, so that no
// product is spent on the zeros between strided outputs.
#include "kernels/conv.h"

#include "kernels/cpu/conv/sweep.h"

// ---- Weights, between PyTorch's layout and a sweep's ----

// PyTorch's layout as matrices, whose transposes are the sweep's.
typedef struct {
    int64_t count, rows, columns;
} matrices;

static matrices weight_matrices(const sweep *s, bool backwards) {
    const int64_t taps = s->h.all_taps * s->w.all_taps;
    if (is_depthwise(s)) return (matrices){1, s->groups, taps};
    return backwards ? (matrices){s->groups * s->in, s->out, taps} : (matrices){s->groups, s->out, s->in * taps};
}

enum { STRIP = 32 };  // the columns of a matrix that a thread takes at once

static const real *arranged(spi_memory weight, matrices m) {
    const real *from = spi_address(weight);
    if (m.rows == 1 || m.columns == 1) return from;
    const int64_t area = m.rows * m.columns;
    real *to = spk_scratch(SP_CPU, (size_t)(m.count * area) * sizeof(real));
    if (!to) return NULL;
#pragma omp parallel for collapse(2) if (m.count * area >= PARALLEL_ELEMENTS)
    for (int64_t i = 0; i < m.count; i++) {
        for (int64_t j = 0; j < m.columns; j += STRIP) {
            tile_transpose(to + i * area + j * m.rows, m.rows, from + i * area + j, m.columns, m.rows,
                           spi_min(STRIP, m.columns - j));
        }
    }
    return to;
}

static void collect(weight_parts sums, matrices m, spk_gradient gradient) {
    const int64_t area = m.rows * m.columns;
#pragma omp parallel for collapse(2) if (m.count * area >= PARALLEL_ELEMENTS)
    for (int64_t i = 0; i < m.count; i++) {
        for (int64_t j = 0; j < m.columns; j += STRIP) {
            const int64_t width = spi_min(STRIP, m.columns - j), size = width * m.rows;
            real *total = sums.parts + i * area + j * m.rows, *to = (real *)spi_address(gradient.memory) + i * area + j;
            for (int64_t part = 1; part < sums.count; part++) {
                for (int64_t at = 0; at < size; at++) total[at] += total[part * m.count * area + at];
            }
            for (int64_t row = 0; gradient.accumulate && row < m.rows; row++) {
                for (int64_t at = 0; at < width; at++) total[at * m.rows + row] += to[row * m.columns + at];
            }
            tile_transpose(to, m.columns, total, m.rows, width, m.rows);
        }
    }
}

// ---- Plans ----

static sweep_axis forward_axis(spk_window_axis a) {
    return (sweep_axis){a.out,
                        a.taps,
                        .to_size = a.out,
                        .to_step = 1,
                        .from_size = a.in,
                        .from_first = -a.padding,
                        .from_step = a.stride,
                        .from_tap = a.dilation,
                        .all_taps = a.taps,
                        .tap_step = 1};
}

// The inputs phase, phase + stride, ... are all reached by the same taps, which are evenly spaced. They are listed from
// the last, so that they read forwards.
static sweep_axis backward_axis(spk_window_axis a, int64_t phase) {
    sweep_axis axis = {spi_ceil_div(a.in - phase, a.stride),
                       .to_size = a.in,
                       .to_first = phase,
                       .to_step = a.stride,
                       .from_size = a.out,
                       .from_step = 1,
                       .all_taps = a.taps};
    for (int64_t tap = a.taps - 1; tap >= 0; tap--) {
        const int64_t reach = phase + a.padding - tap * a.dilation;
        if (reach % a.stride) continue;
        if (axis.taps == 0) axis.tap_first = tap, axis.from_first = reach / a.stride;
        if (axis.taps == 1) axis.tap_step = tap - axis.tap_first, axis.from_tap = reach / a.stride - axis.from_first;
        axis.taps++;
    }
    return axis;
}

static sweep forward_sweep(const spk_convolution *conv, spi_memory x, spi_memory y) {
    const spk_window *window = &conv->window;
    return (sweep){
        window->batch,  conv->groups,        conv->in, conv->out, forward_axis(window->h), forward_axis(window->w),
        spi_address(x), .to = spi_address(y)};
}

static void run(const sweep *s) {
    (is_depthwise(s) ? depthwise_sweep : winograd_suits(s) ? winograd_sweep : patch_sweep)(s);
}

static void forward(const spk_convolution *conv, spi_memory x, spi_memory weight, spi_memory bias, spi_memory y) {
    sweep s = forward_sweep(conv, x, y);
    s.bias = spi_address(bias);
    s.weights = arranged(weight, weight_matrices(&s, false));
    if (s.weights) run(&s);
}

static void input_gradient(const spk_convolution *conv, spi_memory dy, spi_memory weight, spi_memory bias,
                           spk_gradient dx) {
    const spk_window_axis h = conv->window.h, w = conv->window.w;
    sweep s = {conv->window.batch,
               conv->groups,
               conv->out,
               conv->in,
               backward_axis(h, 0),
               backward_axis(w, 0),
               spi_address(dy),
               spi_address(dx.memory),
               .bias = spi_address(bias),
               .accumulate = dx.accumulate};
    s.weights = arranged(weight, weight_matrices(&s, true));
    for (int64_t i = 0; i < spi_min(h.stride, h.in); i++) {
        for (int64_t j = 0; j < spi_min(w.stride, w.in) && !sp_error(); j++) {
            sp_scope scope = sp_scope_open();  // for the scratch memory of one phase
            s.h = backward_axis(h, i), s.w = backward_axis(w, j);
            if ((s.h.taps && s.w.taps) || s.bias || !s.accumulate) run(&s);
            sp_scope_close(scope);
        }
    }
}

static void weight_gradient(const spk_convolution *conv, spi_memory x, spi_memory dy, spk_gradient dweight) {
    const sweep s = forward_sweep(conv, x, dy);
    const weight_parts sums = is_depthwise(&s)     ? depthwise_weight_gradient(&s)
                              : winograd_suits(&s) ? winograd_weight_gradient(&s)
                                                   : patch_weight_gradient(&s);
    if (sums.parts) collect(sums, weight_matrices(&s, false), dweight);
}

CPU_KERNELS(conv) = {forward, input_gradient, weight_gradient};
