// Each product is one inline function whose block size is a constant, so that its sums stay in registers, and a table
// of its copies for the sizes that edges need.
#include "kernels/cpu/tile.h"

enum { MOST_VECTORS = 4 };

// A block's share of the stream goes to the second cache.
ALWAYS_INLINE void fetch_ahead(tile_stream *stream, int64_t steps) {
    if (!stream) return;
    for (int64_t left = (stream->pace ? stream->pace : (steps + 7) / 8) * LINE_REALS; left > 0 && stream->count > 0;) {
        struct tile_range *range = &stream->ranges[stream->count - 1];
        const int64_t end = spi_min(range->width, range->fetched + left);
        for (int64_t at = range->fetched; at < end; at += LINE_REALS) __builtin_prefetch(range->row + at, 0, 2);
        left -= end - range->fetched;
        range->fetched = end;
        if (end < range->width) return;
        range->row += range->stride, range->fetched = 0;
        stream->count -= --range->rows == 0;
    }
}

ALWAYS_INLINE void fetch_vectors(const real *from, int vectors) {
    UNROLLED for (int i = 0; i < vectors * LANES; i += LINE_REALS) __builtin_prefetch(from + i);
}

// ---- c = a b ----

// The widest block that leaves registers for a row of b and an element of a.
#define VECTORS_FOR(rows) (VECTOR_REGISTERS == 32 || (rows) <= 2 ? MOST_VECTORS : (rows) <= 4 ? 3 : 2)

// Where a block's vector starts. If the width is no multiple of LANES the last one overlaps the one before it, and both
// compute the same values, which spares masks.
ALWAYS_INLINE int64_t part_at(int part, int vectors, int64_t width) {
    return part == vectors - 1 && part > 0 ? width - LANES : (int64_t)part * LANES;
}

// With no whole vector, a block is the first `width` lanes of one.
ALWAYS_INLINE vector load_part(const real *row, int part, int vectors, int64_t width) {
    return vectors == 0 ? vector_load_first(row, width) : vector_load(row + part_at(part, vectors, width));
}

ALWAYS_INLINE void store_part(real *row, vector x, int part, int vectors, int64_t width) {
    if (vectors == 0) {
        vector_store_first(row, x, width);
    } else {
        vector_store(row + part_at(part, vectors, width), x);
    }
}

// The inner loop of everything: sums [rows, width] = a [rows, k] b [k, width].
ALWAYS_INLINE void sum_block(vector sums[][MOST_VECTORS], const tile *t, const real *a, const real *b, int64_t width,
                             int rows, int vectors, bool gathers) {
    const int parts = vectors ? vectors : 1;
    const int64_t a_row = t->a_row, a_step = t->a_step, b_row = t->b_row;
    const int32_t *index = t->b_index;
    const real *halves[] = {a, rows > 3 ? a + 3 * a_row : a};
    UNROLLED for (int r = 0; r < rows; r++) { UNROLLED for (int v = 0; v < parts; v++) sums[r][v] = (vector){0}; }
    for (int64_t left = t->k; left > 0; left--) {
        const real *row = gathers ? b + *index++ * b_row : b;
        vector x[MOST_VECTORS];
        UNROLLED for (int v = 0; v < parts; v++) {
            x[v] = load_part(row, v, vectors, width);
            if (rows > 1) KEEP_VECTOR(x[v]);
        }
        if (gathers) fetch_vectors(row + (int64_t)parts * LANES, parts);  // for the next block
        UNROLLED for (int r = 0; r < rows; r++) {
            const vector factor = vector_of(halves[r / 3][r % 3 * a_row]);
            UNROLLED for (int v = 0; v < parts; v++) sums[r][v] += factor * x[v];
        }
        UNROLLED for (int half = 0; half < (rows + 2) / 3; half++) {
            halves[half] += a_step;
            KEEP_POINTER(halves[half]);
        }
        if (!gathers) b += b_row;
        KEEP_POINTER(b);
    }
}

// `count` blocks [rows, width] side by side, from element (i, j) of c.
ALWAYS_INLINE void product_blocks(const tile *t, int64_t i, int64_t j, int64_t width, int64_t count, int rows,
                                  int vectors, bool gathers) {
    const int parts = vectors ? vectors : 1;
    const real *a = t->a + i * t->a_row, *b = t->b + (t->b_panel ? j / TILE_COLUMNS * t->b_panel : j);
    real *c[TILE_ROWS];
    UNROLLED for (int r = 0; r < rows; r++) c[r] = t->c + (t->c_index ? t->c_index[i + r] : i + r) * t->c_row;

    // Each block fetches a stretch of the next rows of a.
    const int64_t stretch = t->distant_a && j == 0 ? (uint32_t)t->k / (uint32_t)count + 1 : 0;

    for (int64_t fetched = 0, due = stretch; count > 0;
         count--, j += width, b += t->b_panel ? t->b_panel : width, due = spi_min(due + stretch, t->k)) {
        fetch_ahead(t->ahead, t->k);
        for (; fetched < due; fetched += LINE_REALS) {
            UNROLLED for (int r = 0; r < rows; r++) __builtin_prefetch(a + (rows + r) * t->a_row + fetched);
        }
        if (t->distant) {
            // The rows of c for the next block, which may be the first of the next rows.
            if (j + width < t->n) {
                UNROLLED for (int r = 0; r < rows; r++) fetch_vectors(c[r] + j + width, parts);
            } else if (!t->c_index) {
                UNROLLED for (int r = 0; r < rows; r++) fetch_vectors(c[r] + rows * t->c_row, parts);
            } else if (i + 2 * (int64_t)rows <= t->m) {
                UNROLLED for (int r = 0; r < rows; r++)
                    fetch_vectors(t->c + t->c_index[i + rows + r] * t->c_row, parts);
            }
        }
        if (t->addend) {
            UNROLLED for (int r = 0; r < rows; r++) fetch_vectors(t->addend + (c[r] - t->c) + j, parts);
        }
        vector sums[TILE_ROWS][MOST_VECTORS];
        sum_block(sums, t, a, b, width, rows, vectors, gathers);
        if (t->bias) {
            UNROLLED for (int v = 0; v < parts; v++) {
                const vector bias = load_part(t->bias + j, v, vectors, width);
                UNROLLED for (int r = 0; r < rows; r++) sums[r][v] += bias;
            }
        }
        const real *const addend = t->addend ? t->addend : t->accumulate ? t->c : NULL, *const first = t->c;
        UNROLLED for (int r = 0; r < rows; r++) {
            if (addend) {
                UNROLLED for (int v = 0; v < parts; v++) sums[r][v] +=
                    load_part(addend + (c[r] - first) + j, v, vectors, width);
            }
            UNROLLED for (int v = 0; v < parts; v++) store_part(c[r] + j, sums[r][v], v, vectors, width);
        }
    }
}

typedef void product_function(const tile *t, int64_t i, int64_t j, int64_t width, int64_t count);

#define DEFINE_PRODUCT(rows, vectors)                                                                           \
    static void product_##rows##_##vectors(const tile *t, int64_t i, int64_t j, int64_t width, int64_t count) { \
        if ((vectors) > VECTORS_FOR(rows)) return;                                                              \
        if (t->b_index) {                                                                                       \
            product_blocks(t, i, j, width, count, rows, vectors, true);                                         \
        } else {                                                                                                \
            product_blocks(t, i, j, width, count, rows, vectors, false);                                        \
        }                                                                                                       \
    }
#define NAME_PRODUCT(rows, vectors) [(rows)-1][vectors] = product_##rows##_##vectors,
#define EACH_WIDTH(X, rows) X(rows, 0) X(rows, 1) X(rows, 2) X(rows, 3) X(rows, 4)
#define EACH_BLOCK(X) \
    EACH_WIDTH(X, 1) EACH_WIDTH(X, 2) EACH_WIDTH(X, 3) EACH_WIDTH(X, 4) EACH_WIDTH(X, 5) EACH_WIDTH(X, 6)

EACH_BLOCK(DEFINE_PRODUCT)
static product_function *const products[TILE_ROWS][MOST_VECTORS + 1] = {EACH_BLOCK(NAME_PRODUCT)};

// The size of the next block, of at most `most`. The last two share what is left, as a thin block has too few sums to
// hide their latency.
ALWAYS_INLINE int64_t next_block(int64_t left, int64_t most) {
    return left <= most ? left : left < 2 * most ? (left + 1) / 2 : most;
}

// Rows i to i + rows of c, in blocks of `vectors`.
ALWAYS_INLINE void product_rows(const tile *t, int64_t i, int64_t rows, int64_t vectors) {
    product_function *const *by_vectors = products[rows - 1];
    int64_t width = vectors * LANES, count = t->n / width, left = t->n % width;
    if (left > 0 && left <= LANES && count > 0 && vectors > 2 && !t->b_panel) {
        // The last whole block lends a vector to the thin one after it.
        if (count > 1) by_vectors[vectors](t, i, 0, width, count - 1);
        by_vectors[vectors - 1](t, i, (count - 1) * width, width - LANES, 1);
        left += LANES;
    } else if (count > 0) {
        by_vectors[vectors](t, i, 0, width, count);
    }
    if (left > 0) by_vectors[left < LANES ? 0 : spi_ceil_div(left, LANES)](t, i, t->n - left, left, 1);
}

void tile_product(const tile *t) {
    for (int64_t i = 0, rows = 0; i < t->m; i += rows) {
        rows = next_block(t->m - i, TILE_ROWS);
        if (t->b_panel || VECTORS_FOR(rows) == TILE_VECTORS) {
            product_rows(t, i, rows, TILE_VECTORS);
        } else {
            product_rows(t, i, rows, VECTORS_FOR(rows));
        }
    }
}

// ---- c = a b^T ----

enum { DOT_ROWS = VECTOR_REGISTERS == 32 ? 6 : 3, DOT_COLUMNS = 4, AHEAD = 8, LEAD = 256 };

// Adds the products of `count` lanes, from element p of each row.
ALWAYS_INLINE void dot_step(vector sums[][DOT_COLUMNS], const real *a, int64_t a_row, const real *const *b, int64_t p,
                            int rows, bool whole, int64_t count) {
    vector x[DOT_ROWS];
    UNROLLED for (int r = 0; r < rows; r++) {
        x[r] = whole ? vector_load(a + r * a_row + p) : vector_load_first(a + r * a_row + p, count);
    }
    UNROLLED for (int s = 0; s < DOT_COLUMNS; s++) {
        vector y = whole ? vector_load(b[s] + p) : vector_load_first(b[s] + p, count);
        if (rows > 1) KEEP_VECTOR(y);
        UNROLLED for (int r = 0; r < rows; r++) sums[r][s] += x[r] * y;
    }
}

// The block of c at (i, j), whose columns are `gap` apart, from the rows `b`. Each is fetched `lead` reals ahead.
ALWAYS_INLINE void dot_block(const tile *t, const real *const *b, int64_t lead, int64_t i, int64_t j, int64_t gap,
                             int rows) {
    const real *a = t->a + i * t->a_row;
    const int64_t whole = t->k & -(int64_t)LANES, a_row = t->a_row, c_row = t->c_row;
    vector sums[DOT_ROWS][DOT_COLUMNS];
    UNROLLED for (int r = 0; r < rows; r++) { UNROLLED for (int s = 0; s < DOT_COLUMNS; s++) sums[r][s] = (vector){0}; }
    for (int64_t p = 0; p < whole; p += LANES) {
        if (lead) {
            UNROLLED for (int s = 0; s < DOT_COLUMNS; s++) __builtin_prefetch(b[s] + p + lead);
        }
        dot_step(sums, a, a_row, b, p, rows, true, LANES);
    }
    if (whole < t->k) dot_step(sums, a, a_row, b, whole, rows, false, t->k - whole);

    real *c = t->c + i * c_row;
    const bool plain = gap == 1 && j + DOT_COLUMNS <= t->n && !t->accumulate && !t->bias;
    UNROLLED for (int r = 0; r < rows; r++, c += c_row) {
        quad dots;
        vector_sum_four(sums[r], &dots);
        if (__builtin_expect(plain, true)) {
            *(unaligned_quad *)(c + j) = dots;
            continue;
        }
        UNROLLED for (int s = 0; s < DOT_COLUMNS; s++) {
            const int64_t at = j + s * gap;
            if (at < t->n) c[at] = dots[s] + (t->bias ? t->bias[at] : 0) + (t->accumulate ? c[at] : 0);
        }
    }
}

// Past the edge the last row is read again.
ALWAYS_INLINE const real *dot_operand(const tile *t, int64_t j) {
    const int64_t row = spi_min(j, t->n - 1);
    return t->b + (t->b_index ? t->b_index[row] : row) * t->b_row;
}

// `count` blocks of `rows`, from row i of c down. Four rows of b stay in the first cache while they pass.
ALWAYS_INLINE void dot_blocks(const tile *t, int64_t i, int64_t count, int rows) {
    // Main memory serves a core faster in several long runs than in one, so a block takes a row from each quarter of b.
    const bool in_runs = t->distant && !t->b_index;
    const int64_t gap = in_runs ? spi_ceil_div(t->n, DOT_COLUMNS) : 1;
    const int64_t lead = !in_runs ? 0 : t->b_row == t->k ? LEAD : 2 * t->b_row;
    for (int64_t j = 0; j < (in_runs ? gap : t->n); j += in_runs ? 1 : DOT_COLUMNS) {
        const real *b[DOT_COLUMNS];
        UNROLLED for (int s = 0; s < DOT_COLUMNS; s++) b[s] = dot_operand(t, j + s * gap);
        for (int64_t block = 0; block < count; block++) {
            fetch_ahead(t->ahead, t->k / LANES);
            for (int64_t s = block; t->distant && !in_runs && s < DOT_COLUMNS; s += count) {
                const real *row = dot_operand(t, j + AHEAD + s);
                for (int64_t p = 0; p < t->k; p += LINE_REALS) __builtin_prefetch(row + p);
            }
            dot_block(t, b, i + block == 0 ? lead : 0, i + block * rows, j, gap, rows);
        }
    }
}

#define DEFINE_DOTS(rows)                                              \
    static void dots_##rows(const tile *t, int64_t i, int64_t count) { \
        if ((rows) <= DOT_ROWS) dot_blocks(t, i, count, rows);         \
    }
#define NAME_DOTS(rows) dots_##rows,
#define EACH_HEIGHT(X) X(1) X(2) X(3) X(4) X(5) X(6)

EACH_HEIGHT(DEFINE_DOTS)
static void (*const dots[])(const tile *t, int64_t i, int64_t count) = {EACH_HEIGHT(NAME_DOTS)};

void tile_dots(const tile *t) {
    if (t->m == 0) return;
    // Blocks of nearly equal height: some of `rows`, and the others one less.
    const int64_t blocks = spi_ceil_div(t->m, DOT_ROWS), rows = spi_ceil_div(t->m, blocks);
    const int64_t tall = t->m - blocks * (rows - 1);
    dots[rows - 1](t, 0, tall);
    if (tall < blocks) dots[rows - 2](t, tall * rows, blocks - tall);
}

// ---- Copies ----

void tile_transpose(real *to, int64_t to_row, const real *from, int64_t from_row, int64_t rows, int64_t columns) {
    transpose(to, to_row, from, from_row, rows, columns);
}

void tile_pack(real *panels, const real *b, int64_t b_row, int64_t b_column, int64_t k, int64_t n) {
    if (b_column != 1) {
        for (int64_t j = 0; j < n; j += TILE_COLUMNS) {
            tile_transpose(panels + j * k, TILE_COLUMNS, b + j * b_column, b_column, spi_min(TILE_COLUMNS, n - j), k);
        }
        return;
    }
    // A few rows at a time, so that reads and writes both run along memory.
    const int64_t run = 8, whole = n / TILE_COLUMNS * TILE_COLUMNS;
    for (int64_t first = 0; first < k; first += run) {
        for (int64_t j = 0; j < n; j += TILE_COLUMNS) {
            for (int64_t p = first; p < spi_min(first + run, k); p++) {
                real *to = panels + j * k + p * TILE_COLUMNS;
                const real *from = b + p * b_row + j;
                if (j < whole) {
                    UNROLLED for (int v = 0; v < TILE_COLUMNS; v += LANES) vector_store(to + v, vector_load(from + v));
                } else {
                    memcpy(to, from, (size_t)(n - j) * sizeof(real));
                }
            }
        }
    }
}
