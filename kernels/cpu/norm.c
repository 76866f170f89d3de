#include "kernels/norm.h"

#include "kernels/cpu/maths.h"

// The given [width] vector, or one of `value` in its place, which spares the loops a case.
static const real *or_constant(spi_memory given, int64_t width, real value) {
    if (given.buffer) return spi_address(given);
    real *vector = spk_scratch(SP_CPU, (size_t)width * sizeof *vector);
    for (int64_t i = 0; vector && i < width; i++) vector[i] = value;
    return vector;
}

typedef struct {
    real unit, centre, scale, offset;
} row_statistics;

// The mean of x unit - centre - rest, or of its square. Summing in stretches keeps a wide row from drifting.
ALWAYS_INLINE real moment(const real *x, int64_t width, real unit, real centre, real rest, bool squared) {
    enum { STRETCH = 1024 };
    real total = 0;
    for (int64_t first = 0; first < width; first += STRETCH) {
        int64_t end = spi_min(first + STRETCH, width);
        real sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t i = first; i < end; i++) {
            real deviation = x[i] * unit - centre - rest;
            sum += squared ? deviation * deviation : deviation;
        }
        total += sum;
    }
    return total / (real)width;
}

static __attribute__((noinline)) row_statistics measure_far_row(const spk_normalisation *norm, const real *x) {
    int64_t width = norm->x->size[1];
    real root_eps = (real)sqrt(norm->eps), largest = root_eps > REAL_MIN ? root_eps : REAL_MIN;
#pragma omp simd reduction(max : largest)
    for (int64_t i = 0; i < width; i++) largest = spk_abs(x[i]) > largest ? spk_abs(x[i]) : largest;
    real unit = LIBM(ldexp)(1, -LIBM(ilogb)(LIBM(fmin)(largest, 1 / REAL_MIN))), centre = 0, rest = 0;
    // Two passes find the real nearest to the mean, and a third what is left of it.
    for (int pass = 0; norm->centred && pass < 3; pass++) {
        centre += rest;
        rest = moment(x, width, unit, centre, 0, false);
    }
    real variance = moment(x, width, unit, centre, rest, true);
    // Only eps scales a constant row, and in the row's unit it might underflow.
    if (variance == 0) return (row_statistics){1, centre / unit, 1 / root_eps, 0};
    real scale = 1 / spk_sqrt(variance + (root_eps * unit) * (root_eps * unit));
    return (row_statistics){unit, centre, scale, -rest * scale};
}

ALWAYS_INLINE row_statistics measure_row(const spk_normalisation *norm, const real *x) {
    int64_t width = norm->x->size[1];
    real mean = norm->centred ? moment(x, width, 1, 0, 0, false) : 0;
    real spread = moment(x, width, 1, mean, 0, true) + (real)norm->eps;
    if (!SPK_IS_ORDINARY_ROW(mean, spread)) return measure_far_row(norm, x);
    return (row_statistics){1, mean, 1 / spk_sqrt(spread), 0};
}

static void forward(const spk_normalisation *norm, const spi_view *output) {
    int64_t rows = norm->x->size[0], width = norm->x->size[1];
    const real *weight = or_constant(norm->weight, width, 1), *bias = or_constant(norm->bias, width, 0);
    if (!weight || !bias) return;
#pragma omp parallel for if (rows * width >= PARALLEL_ELEMENTS)
    for (int64_t row = 0; row < rows; row++) {
        const real *x = (const real *)spk_data(norm->x) + row * width;
        real *y = (real *)spk_data(output) + row * width;
        const row_statistics s = measure_row(norm, x);
#pragma omp simd
        for (int64_t i = 0; i < width; i++)
            y[i] = ((x[i] * s.unit - s.centre) * s.scale + s.offset) * weight[i] + bias[i];
        ((row_statistics *)spi_address(norm->statistics))[row] = s;
    }
}

// With n the normalised row and g = dy weight: dx = unit scale (g - mean(g) - n mean(g n)). RMSNorm has no mean(g).
static void backward_row(const spk_normalisation *norm, int64_t row, const real *weight, const real *dy,
                         spk_gradient dx, real *dweight, real *dbias) {
    int64_t width = norm->x->size[1];
    const real *x = (const real *)spk_data(norm->x) + row * width;
    const row_statistics s = ((const row_statistics *)spi_address(norm->statistics))[row];
    real sum_g = 0, sum_gn = 0;
#pragma omp simd reduction(+ : sum_g, sum_gn)
    for (int64_t i = 0; i < width; i++) {
        real n = (x[i] * s.unit - s.centre) * s.scale + s.offset;
        sum_g += dy[i] * weight[i];
        sum_gn += dy[i] * weight[i] * n;
        dweight[i] += dy[i] * n;
        dbias[i] += dy[i];
    }
    if (!dx.memory.buffer) return;
    real *out = (real *)spi_address(dx.memory) + row * width;
    real mean_g = norm->centred ? sum_g / (real)width : 0, mean_gn = sum_gn / (real)width;
    real level = mean_g + s.offset * mean_gn, slope = s.scale * mean_gn, factor = s.unit * s.scale;
#pragma omp simd
    for (int64_t i = 0; i < width; i++) {
        real term = factor * (dy[i] * weight[i] - level - (x[i] * s.unit - s.centre) * slope);
        out[i] = dx.accumulate ? out[i] + term : term;
    }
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
