// How kernels share out a contiguous [rows, width]: by rows, or for sums down the columns. rows.wgsl is the other half.
#ifndef SPOOL_KERNELS_WEBGPU_ROWS_ROWS_H
#define SPOOL_KERNELS_WEBGPU_ROWS_ROWS_H

#include "kernels/webgpu/launch.h"

enum { ROW_THREADS = 256, COLUMN_TEAM = 32 };

typedef struct {
    int64_t rows, width;  // the width is in Vectors
    bool has_vectors;
    const char *type;
} spk_rows;

// `offsets` is the OR of those of the arrays that are taken as Vectors.
static inline spk_rows spk_rows_of(int64_t rows, int64_t width, int64_t offsets) {
    const bool wide = width % 4 == 0 && offsets % 16 == 0;
    return (spk_rows){rows, wide ? width / 4 : width, wide, wide ? "vec4f" : "f32"};
}

#define ROWS(r) U32(rows, (r).rows), U32(width, (r).width), FLAG(VECTORS, (r).has_vectors)

// The threads that share a row.
static inline int64_t spk_team_of(spk_rows r) {
    const int floats = r.has_vectors ? 4 : 1;
    spk_limit_in_software("a row", r.width * floats, floats << 20);
    return r.width <= 64 ? 8 : r.width <= 256 ? 32 : ROW_THREADS;
}

#define LAUNCH_ROWS(kernel, r, ...)                                                           \
    LAUNCH(kernel, spi_ceil_div((r).rows *spk_team_of(r), ROW_THREADS), ROW_THREADS, ROWS(r), \
           CONST(TEAM, spk_team_of(r)), __VA_ARGS__)

// Two sums down each column, in parts of the rows.
typedef struct {
    int64_t across, groups, parts;  // the Vectors side by side in a group, and the groups of one part
    spi_memory partials;            // [parts, 2, width]
} spk_columns;

static inline spk_columns spk_columns_of(spk_rows r) {
    spk_columns c = {.across = r.width <= 8 ? 8 : 32};
    c.groups = spi_ceil_div(r.width, c.across);
    c.parts = spi_max(spi_min(512 / spi_max(c.groups, 1), r.rows / (4 * ROW_THREADS / c.across)), 1);
    c.partials = spk_webgpu_scratch(32 * c.parts * r.width);
    return c;
}

// A kernel that calls sum_columns, and one that calls column_totals.
#define LAUNCH_COLUMNS(kernel, r, c, ...)                                                                         \
    LAUNCH(kernel, (c).groups *(c).parts, ROW_THREADS, ROWS(r), CONST(ACROSS, (c).across), U32(parts, (c).parts), \
           OUT_TYPED((r).type, partials, (c).partials), __VA_ARGS__)
#define LAUNCH_TOTALS(kernel, columns, c, ...)                                                         \
    LAUNCH(kernel, spi_ceil_div((columns)*COLUMN_TEAM, ROW_THREADS), ROW_THREADS, U32(width, columns), \
           CONST(TEAM, COLUMN_TEAM), U32(parts, (c).parts), IN(partials, (c).partials), __VA_ARGS__)

#endif
