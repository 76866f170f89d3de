// Small matrix products in registers, on one thread and on operands where they lie. Matmul and attention are loops
// around these. Nothing is blocked for the caches here, and nothing outside the operands is read or written.
#ifndef SPOOL_KERNELS_CPU_TILE_H
#define SPOOL_KERNELS_CPU_TILE_H

#include "kernels/cpu/vector.h"

// The block of c that tile_product keeps in registers. Any size works; multiples of these are the fastest.
enum { TILE_ROWS = 6, TILE_VECTORS = VECTOR_REGISTERS / 8, TILE_COLUMNS = TILE_VECTORS * LANES };

// Memory that the caller will want next. Products fetch it a few lines a block, behind their arithmetic.
typedef struct {
    int count;
    int64_t pace;  // the lines a block; if 0, one for every few steps of k
    struct tile_range {
        const real *row;
        int64_t rows, width, stride, fetched;  // `fetched` elements of the first row are done
    } ranges[4];                               // taken from the last to the first
} tile_stream;

static inline void tile_stream_add_rows(tile_stream *stream, const real *start, int64_t rows, int64_t width,
                                        int64_t stride) {
    if (rows <= 0 || width <= 0) return;
    stream->ranges[stream->count++] = width == stride ? (struct tile_range){start, 1, rows * width, 0, 0}
                                                      : (struct tile_range){start, rows, width, stride, 0};
}

static inline void tile_stream_add(tile_stream *stream, const real *start, int64_t size) {
    tile_stream_add_rows(stream, start, 1, size, size);
}

// Sets the pace at which a product with a result [m, n] fetches all of the stream, as far as memory can follow.
static inline void tile_stream_spread(tile_stream *stream, int64_t m, int64_t n, int64_t k) {
    int64_t lines = 0;
    for (int i = 0; i < stream->count; i++)
        lines += stream->ranges[i].rows * spi_ceil_div(stream->ranges[i].width, LINE_REALS);
    stream->pace = spi_min(k, spi_ceil_div(lines, spi_ceil_div(m, TILE_ROWS) * spi_ceil_div(n, TILE_COLUMNS)));
}

// Strides are in elements, and any size may be zero. Leave out what is not wanted:
//     tile_product(&(tile){m, n, k, .a = p, .a_row = k, .a_step = 1, .b = v, .b_row = n, .c = o, .c_row = n});
typedef struct {
    int64_t m, n, k;
    const real *a;  // [m, k], with element (i, p) at a[i * a_row + p * a_step]
    int64_t a_row, a_step;
    const real *b;  // [k, n] for tile_product and [n, k] for tile_dots, with contiguous rows
    int64_t b_row;
    real *c;  // [m, n], with contiguous rows
    int64_t c_row;
    bool accumulate;         // whether to add to c
    bool distant;            // whether c, indexed rows and tile_dots' b may be far down the caches
    const real *bias;        // [n], added to each row
    const int32_t *b_index;  // row p of b is at b + b_index[p] * b_row
    tile_stream *ahead;

    // For tile_product only.
    const int32_t *c_index;  // row i of c is at c + c_index[i] * c_row; when accumulating, a row may be listed twice
    const real *addend;      // laid out as c, and added to it in place of what it holds
    bool distant_a;          // as `distant`, for an a with contiguous rows
    int64_t b_panel;         // for b from tile_pack: the distance between its panels
} tile;

#define tile_product CPU_NAME(spk_tile_product)
#define tile_dots CPU_NAME(spk_tile_dots)
#define tile_transpose CPU_NAME(spk_tile_transpose)
#define tile_pack CPU_NAME(spk_tile_pack)

// c = a b. Each element is summed in the order of k, so equal columns of b give equal bits.
void tile_product(const tile *t);
// c = a b^T, with a_step taken to be 1. It ends each element with a sum across lanes, so it pays where a has too few
// rows to be worth a transposed copy of b.
void tile_dots(const tile *t);

// to [columns, rows] = from [rows, columns], transposed.
void tile_transpose(real *to, int64_t to_row, const real *from, int64_t from_row, int64_t rows, int64_t columns);
// Copies b [k, n], with strides of which one is 1, into panels [k, TILE_COLUMNS] that tile_product reads in one sweep.
// Use them with b_row = TILE_COLUMNS and b_panel = k * TILE_COLUMNS. The last panel's spare columns are left unset.
void tile_pack(real *panels, const real *b, int64_t b_row, int64_t b_column, int64_t k, int64_t n);

#endif
