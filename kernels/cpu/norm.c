#include "kernels/norm.h"

#include "kernels/cpu/maths.h"

// The given [width] vector, or one of `value` in its place, which spares the loops a case.
static const real *or_constant(spi_memory given, int64_t width, real value) {
    if (given.buffer) return spi_address(given);
    real *vector = spk_scratch(SP_CPU, (size_t)width * sizeof *vector);
    for (int64_t i = 0; vector && i < width; i++) vector[i] = value;
    return vector;
}

// The mean of x - centre, or of its square. Summing in stretches keeps a wide row from drifting.
ALWAYS_INLINE real moment(const real *x, int64_t width, real centre, bool squared) {
    enum { STRETCH = 1024 };
    real total = 0;
    for (int64_t first = 0; first < width; first += STRETCH) {
        int64_t end = spi_min(first + STRETCH, width);
        real sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t i = first; i < end; i++) sum += squared ? (x[i] - centre) * (x[i] - centre) : x[i] - centre;
        total += sum;
    }
    return total / (real)width;
}

static void forward(const spk_normalisation *norm, const spi_view *output) {
    int64_t rows = norm->x->size[0], width = norm->x->size[1];
    const real *weight = or_constant(norm->weight, width, 1), *bias = or_constant(norm->bias, width, 0);
    if (!weight || !bias) return;
#pragma omp parallel for if (rows * width >= PARALLEL_ELEMENTS)
    for (int64_t row = 0; row < rows; row++) {
        const real *x = (const real *)spk_data(norm->x) + row * width;
        real *y = (real *)spk_data(output) + row * width, *statistics = (real *)spi_address(norm->statistics) + 2 * row;
        real mean = norm->centred ? moment(x, width, 0, false) : 0;
        real scale = 1 / spk_sqrt(moment(x, width, mean, true) + (real)norm->eps);
#pragma omp simd
        for (int64_t i = 0; i < width; i++) y[i] = (x[i] - mean) * scale * weight[i] + bias[i];
        statistics[0] = mean;
        statistics[1] = scale;
    }
}

// With n the normalised row and g = dy weight: dx = scale (g - mean(g) - n mean(g n)). RMSNorm has no mean(g).
static void backward_row(const spk_normalisation *norm, int64_t row, const real *weight, const real *dy,
                         spk_gradient dx, real *dweight, real *dbias) {
    int64_t width = norm->x->size[1];
    const real *x = (const real *)spk_data(norm->x) + row * width,
               *statistics = (const real *)spi_address(norm->statistics) + 2 * row;
    real mean = statistics[0], scale = statistics[1], sum_g = 0, sum_gn = 0;
#pragma omp simd reduction(+ : sum_g, sum_gn)
    for (int64_t i = 0; i < width; i++) {
        real n = (x[i] - mean) * scale;
        sum_g += dy[i] * weight[i];
        sum_gn += dy[i] * weight[i] * n;
        dweight[i] += dy[i] * n;
        dbias[i] += dy[i];
    }
    if (!dx.memory.buffer) return;
    real *out = (real *)spi_address(dx.memory) + row * width;
    real mean_g = norm->centred ? sum_g / (real)width : 0, slope = scale * sum_gn / (real)width;
    if (!dx.accumulate) memset(out, 0, (size_t)width * sizeof *out);
#pragma omp simd
    for (int64_t i = 0; i < width; i++) out[i] += scale * (dy[i] * weight[i] - mean_g - (x[i] - mean) * slope);
}

static void add_partials(const real *partials, int64_t count, int64_t stride, int64_t width, spk_gradient gradient) {
    real *out = spi_address(gradient.memory);
    if (out && !gradient.accumulate) memset(out, 0, (size_t)width * sizeof *out);
    for (int64_t part = 0; out && part < count; part++) {
        for (int64_t i = 0; i < width; i++) out[i] += partials[part * stride + i];
    }
}

static void backward(const spk_normalisation *norm, const spi_view *dy, spk_gradient dx, spk_gradient dweight,
                     spk_gradient dbias) {
    enum { ROWS_IN_PART = 128 };  // each part of the rows has its own dweight and dbias, on cache lines of their own
    int64_t rows = norm->x->size[0], width = norm->x->size[1], padded = spi_round_up(width, 16);
    int64_t parts = spi_ceil_div(rows, ROWS_IN_PART);
    const real *weight = or_constant(norm->weight, width, 1);
    real *partials = spk_scratch(SP_CPU, (size_t)(parts * 2 * padded) * sizeof *partials);
    if (!weight || !partials) return;
#pragma omp parallel for if (rows * width >= PARALLEL_ELEMENTS)
    for (int64_t part = 0; part < parts; part++) {
        real *own = memset(partials + part * 2 * padded, 0, (size_t)(2 * padded) * sizeof *own);
        for (int64_t row = part * rows / parts; row < (part + 1) * rows / parts; row++) {
            backward_row(norm, row, weight, (const real *)spk_data(dy) + row * width, dx, own, own + padded);
        }
    }
    add_partials(partials, parts, 2 * padded, width, dweight);
    add_partials(partials + padded, parts, 2 * padded, width, dbias);
}

CPU_KERNELS(norm) = {forward, backward};
