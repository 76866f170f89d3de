#include "kernels/norm.h"

#include "kernels/cpu/short_rows.h"

// Each step is taken for a few rows in turn, so that one's chain of sums and divisions runs beside the others'.
enum { ROWS = 4, AHEAD = 512 };

// With zeros past the first lanes.
ALWAYS_INLINE vector trimmed(vector x, int64_t count) {
    return count == LANES ? x : vector_load_first((real *)&x, count);
}

// The given [width] vector, or one of `value` in its place, which spares the loops a case.
static const real *or_constant(spi_memory given, int64_t width, real value) {
    if (given.buffer) return spi_address(given);
    real *row = spk_scratch(SP_CPU, (size_t)width * sizeof *row);
    for (int64_t i = 0; row && i < width; i++) row[i] = value;
    return row;
}

typedef struct {
    real unit, centre, scale, offset;
} row_statistics;

ALWAYS_INLINE void add_deviations(int64_t i, int64_t count, vector *sum, const real *x, real unit, real centre,
                                  real rest, bool squared) {
    const vector deviation = trimmed(vector_load_some(x + i, count) * unit - centre - rest, count);
    *sum += squared ? deviation * deviation : deviation;
}

// The mean of x unit - centre - rest, or of its square. Summing in stretches keeps a wide row from drifting.
ALWAYS_INLINE real moment(const real *x, int64_t width, real unit, real centre, real rest, bool squared) {
    enum { STRETCH = 1024 };
    real total = 0;
    for (int64_t first = 0; first < width; first += STRETCH) {
        vector sum = {0};
        EACH_VECTOR(spi_min(STRETCH, width - first), add_deviations, &sum, x + first, unit, centre, rest, squared);
        total += vector_sum(sum);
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

ALWAYS_INLINE vector normalised(vector x, row_statistics s) { return (x * s.unit - s.centre) * s.scale + s.offset; }

ALWAYS_INLINE void write_output(int64_t i, int64_t count, real *y, const real *x, row_statistics s, const real *weight,
                                const real *bias) {
    const vector n = normalised(vector_load_some(x + i, count), s);
    vector_store_some(y + i, n * vector_load_some(weight + i, count) + vector_load_some(bias + i, count), count);
}

static void forward_rows(const spk_normalisation *norm, int64_t first, int64_t rows, const real *weight,
                         const real *bias, real *y) {
    const int64_t width = norm->x->size[1];
    const real *x = (const real *)spk_data(norm->x) + first * width, eps = (real)norm->eps;
    row_statistics *statistics = (row_statistics *)spi_address(norm->statistics) + first;
    real means[ROWS], spreads[ROWS];
    for (int64_t r = 0; r < rows; r++) means[r] = norm->centred ? moment(x + r * width, width, 1, 0, 0, false) : 0;
    for (int64_t r = 0; r < rows; r++) spreads[r] = moment(x + r * width, width, 1, means[r], 0, true) + eps;
    for (int64_t r = 0; r < rows; r++) {
        statistics[r] = (row_statistics){1, means[r], 1 / spk_sqrt(spreads[r]), 0};
        if (!SPK_IS_ORDINARY_ROW(means[r], spreads[r])) statistics[r] = measure_far_row(norm, x + r * width);
    }
    for (int64_t r = 0; r < rows; r++) {
        const row_statistics s = statistics[r];
        EACH_VECTOR(width, write_output, y + (first + r) * width, x + r * width, s, weight, bias);
    }
}

static void forward(const spk_normalisation *norm, const spi_view *output) {
    int64_t rows = norm->x->size[0], width = norm->x->size[1];
    const real *weight = or_constant(norm->weight, width, 1), *bias = or_constant(norm->bias, width, 0);
    if (!weight || !bias) return;
#pragma omp parallel for if (rows * width >= PARALLEL_ELEMENTS)
    for (int64_t row = 0; row < rows; row += ROWS)
        forward_rows(norm, row, spi_min(ROWS, rows - row), weight, bias, spk_data(output));
}

// With n the normalised row and g = dy weight: dx = unit scale (g - mean(g) - n mean(g n)). RMSNorm has no mean(g).
typedef struct {
    const real *x, *dy, *weight;
    real *dx, *dweight, *dbias;  // the last two have room for whole vectors
    row_statistics s;
} gradient_row;

ALWAYS_INLINE void add_terms(int64_t i, int64_t count, vector *sum_g, vector *sum_gn, gradient_row row) {
    __builtin_prefetch(row.x + i + AHEAD);  // it was saved long ago
    const vector n = trimmed(normalised(vector_load_some(row.x + i, count), row.s), count);
    const vector dy = vector_load_some(row.dy + i, count), g = dy * vector_load_some(row.weight + i, count);
    *sum_g += g, *sum_gn += g * n;
    vector_store(row.dweight + i, vector_load(row.dweight + i) + dy * n);
    vector_store(row.dbias + i, vector_load(row.dbias + i) + dy);
}

ALWAYS_INLINE void write_gradient(int64_t i, int64_t count, gradient_row row, real level, real slope, bool accumulate) {
    const vector g = vector_load_some(row.dy + i, count) * vector_load_some(row.weight + i, count);
    const vector deviation = vector_load_some(row.x + i, count) * row.s.unit - row.s.centre;
    const vector term = row.s.unit * row.s.scale * (g - level - deviation * slope);
    vector_store_some(row.dx + i, accumulate ? vector_load_some(row.dx + i, count) + term : term, count);
}

// `first` has the pointers of the first row.
ALWAYS_INLINE void backward_rows(const spk_normalisation *norm, gradient_row first, const row_statistics *statistics,
                                 int64_t rows, bool accumulate) {
    const int64_t width = norm->x->size[1];
    real mean_g[ROWS], mean_gn[ROWS];
    gradient_row row = first;
    for (int64_t r = 0; r < rows; r++, row.x += width, row.dy += width) {
        vector sum_g = {0}, sum_gn = {0};
        row.s = statistics[r];
        EACH_VECTOR(width, add_terms, &sum_g, &sum_gn, row);
        mean_g[r] = norm->centred ? vector_sum(sum_g) / (real)width : 0, mean_gn[r] = vector_sum(sum_gn) / (real)width;
    }
    row = first;
    for (int64_t r = 0; first.dx && r < rows; r++, row.x += width, row.dy += width, row.dx += width) {
        row.s = statistics[r];
        const real level = mean_g[r] + row.s.offset * mean_gn[r], slope = row.s.scale * mean_gn[r];
        EACH_VECTOR(width, write_gradient, row, level, slope, accumulate);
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
    if (rows * width >= PARALLEL_ELEMENTS) parts = spi_min(rows, spi_round_up(parts, omp_get_max_threads()));
    const real *weight = or_constant(norm->weight, width, 1);
    real *partials = spk_scratch(SP_CPU, (size_t)(parts * 2 * padded) * sizeof *partials);
    if (!weight || !partials) return;
#pragma omp parallel for if (rows * width >= PARALLEL_ELEMENTS)
    for (int64_t part = 0; part < parts; part++) {
        real *own = memset(partials + part * 2 * padded, 0, (size_t)(2 * padded) * sizeof *own);
        for (int64_t row = part * rows / parts, end = (part + 1) * rows / parts; row < end; row += ROWS) {
            const gradient_row first = {(const real *)spk_data(norm->x) + row * width,
                                        (const real *)spk_data(dy) + row * width,
                                        weight,
                                        dx.memory.buffer ? (real *)spi_address(dx.memory) + row * width : NULL,
                                        .dweight = own,
                                        .dbias = own + padded};
            backward_rows(norm, first, (const row_statistics *)spi_address(norm->statistics) + row,
                          spi_min(ROWS, end - row), dx.accumulate);
        }
    }
    add_partials(partials, parts, 2 * padded, width, dweight);
    add_partials(partials + padded, parts, 2 * padded, width, dbias);
}

CPU_KERNELS(norm) = {forward, backward};
