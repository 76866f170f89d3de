// Small steps that the kernels built on tiles share: on rows of reals, and in cutting work for the threads.
#ifndef SPOOL_KERNELS_CPU_ROWS_H
#define SPOOL_KERNELS_CPU_ROWS_H

#include "kernels/cpu/tile.h"

// The fewest parts a task, up to `most`, that keep the threads evenly busy.
static inline int64_t count_parts(int64_t threads, int64_t tasks, int64_t most) {
    int64_t parts = 1;
    while (parts < most && tasks * parts % threads != 0 && tasks * parts < 4 * threads) parts++;
    return parts;
}

static inline void scale_row(real *x, int64_t count, real factor) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++) x[i] *= factor;
}

static inline real dot_rows(const real *a, const real *b, int64_t count) {
    vector sums = {0};
    for (int64_t i = 0; i < count; i += LANES)
        sums += vector_load_first(a + i, count - i) * vector_load_first(b + i, count - i);
    return vector_sum(sums);
}

// Asks for a row to be brought to the second cache.
ALWAYS_INLINE void fetch_row(const spi_view *x, int64_t b, int64_t h, int64_t n) {
    const real *row = row_of(x, b, h, n);
    for (int64_t i = 0; i < x->size[3]; i += LINE_REALS) __builtin_prefetch(row + i, 0, 2);
}

static inline void zero_rows(const spi_view *x, int64_t b, int64_t h, int64_t first, int64_t count) {
    if (x->stride[2] == x->size[3]) {
        memset(row_of(x, b, h, first), 0, count * x->size[3] * sizeof(real));
    } else {
        for (int64_t n = first; n < first + count; n++) memset(row_of(x, b, h, n), 0, x->size[3] * sizeof(real));
    }
}

// Packs rows [count, width] as the right side of their dot products, with zeros in the last panel's spare columns.
static inline void pack_transposed(real *panels, const real *rows, int64_t stride, int64_t width, int64_t count) {
    const int64_t panel = width * TILE_COLUMNS;
    if (count % TILE_COLUMNS) memset(panels + count / TILE_COLUMNS * panel, 0, panel * sizeof(real));
    tile_pack(panels, rows, 1, stride, width, count);
}

#endif
