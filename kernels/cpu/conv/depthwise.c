// Sweeps in which each channel keeps to itself, so that vectors run along the groups. Their weights are [taps, groups].
#include "kernels/cpu/conv/sweep.h"

// The results of one row of the grid for which tap `tw` reads inside the source.
static void columns_inside(const sweep_axis *w, int64_t tw, int64_t *first, int64_t *end) {
    const int64_t x = w->from_first + tw * w->from_tap;
    *first = x < 0 ? spi_ceil_div(-x, w->from_step) : 0;
    *end = x < w->from_size ? spi_min(w->count, spi_ceil_div(w->from_size - x, w->from_step)) : 0;
}

// One tap along one row of the grid.
typedef struct {
    int64_t count, from_step, to_step;
    const real *from;
    real *to;
} tap_run;

ALWAYS_INLINE void add_products(int64_t c, int64_t count, tap_run run, const real *weights) {
    const vector weight = vector_load_some(weights + c, count);
    for (int64_t j = 0; j < run.count; j++) {
        real *to = run.to + j * run.to_step + c;
        const vector x = vector_load_some(run.from + j * run.from_step + c, count);
        vector_store_some(to, vector_load_some(to, count) + weight * x, count);
    }
}

ALWAYS_INLINE void sum_products(int64_t c, int64_t count, tap_run run, real *sums) {
    vector sum = {0};
    for (int64_t j = 0; j < run.count; j++) {
        sum += vector_load_some(run.from + j * run.from_step + c, count) *
               vector_load_some(run.to + j * run.to_step + c, count);
    }
    vector_store_some(sums + c, vector_load_some(sums + c, count) + sum, count);
}

// One row of the grid: its results, or with `sums` its share of the weights' gradient.
static void depthwise_row(const sweep *s, int64_t row, real *sums) {
    const sweep_axis *h = &s->h, *w = &s->w;
    const int64_t channels = s->groups, image = row / h->count, i = row % h->count, to_step = w->to_step * channels;
    real *to = s->to + ((image * h->to_size + h->to_first + i * h->to_step) * w->to_size + w->to_first) * channels;
    for (int64_t j = 0; !sums && j < w->count; j++) {
        real *pixel = to + j * to_step;
        for (int64_t c = 0; c < channels; c++) pixel[c] = (s->accumulate ? pixel[c] : 0) + (s->bias ? s->bias[c] : 0);
    }
    for (int64_t tw = 0, first = 0, end = 0; tw < w->taps; tw++) {
        columns_inside(w, tw, &first, &end);
        for (int64_t th = 0; th < h->taps && first < end; th++) {
            const int64_t y = h->from_first + i * h->from_step + th * h->from_tap, tap = sweep_tap(s, th, tw);
            const int64_t x = w->from_first + first * w->from_step + tw * w->from_tap;
            if (!sweep_reads(s, y, x)) continue;
            const tap_run run = {end - first, w->from_step * channels, to_step,
                                 s->from + ((image * h->from_size + y) * w->from_size + x) * channels,
                                 to + first * to_step};
            if (sums) EACH_VECTOR(channels, sum_products, run, sums + tap * channels);
            if (!sums) EACH_VECTOR(channels, add_products, run, s->weights + tap * channels);
        }
    }
}

void depthwise_sweep(const sweep *s) {
#pragma omp parallel for if (sweep_team(s) > 1)
    for (int64_t row = 0; row < s->batch * s->h.count; row++) depthwise_row(s, row, NULL);
}

weight_parts depthwise_weight_gradient(const sweep *s) {
    const int64_t rows = s->batch * s->h.count, size = sweep_weight_count(s);
    const weight_parts sums = new_weight_parts(s, sweep_team(s));
    if (!sums.parts) return sums;
#pragma omp parallel for if (sums.count > 1)
    for (int64_t part = 0; part < sums.count; part++) {
        real *own = memset(sums.parts + part * size, 0, (size_t)size * sizeof(real));
        for (int64_t row = rows * part / sums.count; row < rows * (part + 1) / sums.count; row++)
            depthwise_row(s, row, own);
    }
    return sums;
}
