// Matrix products: cut into one part a thread, and each part into blocks that fit the caches.
#include "kernels/matmul.h"

#include "kernels/cpu/matmul_bf16.h"
#include "kernels/cpu/rows.h"

#ifdef SPOOL_CBLAS
#include <cblas.h>
#include <limits.h>
#endif

enum {
    // A block [DEPTH, BREADTH] of b stays in the second cache, and TILE_ROWS rows of a in the first while it passes.
    DEPTH = 256,
    BREADTH = 1024 / sizeof(real),
    HEIGHT = 16 * TILE_ROWS,  // the rows of a column-major a that are packed at once
    THREAD_WORK = 1 << 16,    // the multiply-adds that make a thread worth starting
    LONG_WORK = 1 << 25,      // those of a part that make it worth handing out in pieces
    FIRST_CACHE = 1 << 14,    // the bytes of b that are as quick to read where they lie
    NEAR_ELEMENTS = 1 << 13,  // the elements from which on what is read is worth prefetching
    SECOND_CACHE = 1 << 17,   // and those from which on what is written is
};

// One matrix product, or a part of one.
typedef struct {
    int64_t m, n, k;
    const real *a, *b, *bias, *addend;
    int64_t a_row, a_step, b_row, b_column;
    real *c;
    int64_t c_row;
} matrices;

static matrices matrices_of(const spk_product *product, int64_t batch) {
    const spi_view *a = product->a, *b = product->b;
    matrices x = {.m = a->size[1],
                  .n = b->size[2],
                  .k = a->size[2],
                  .bias = spi_address(product->bias),
                  .a = (const real *)spk_data(a) + batch * a->stride[0],
                  .a_row = a->stride[1],
                  .a_step = a->stride[2],
                  .b = (const real *)spk_data(b) + batch * b->stride[0],
                  .b_row = b->stride[1],
                  .b_column = b->stride[2],
                  .c_row = b->size[2]};
    if (product->addend.buffer) x.addend = (const real *)spi_address(product->addend) + batch * x.m * x.n;
    x.c = (real *)spk_data(product->out) + batch * x.m * x.n;
    if (x.n > 1 || x.a_step == 1 || x.bias) return x;
    // A column-major matrix times a vector runs along memory as the vector times the transpose.
    return (matrices){.m = 1,
                      .n = x.m,
                      .k = x.k,
                      .a = x.b,
                      .a_step = x.b_row,
                      .b = x.a,
                      .b_row = x.a_step,
                      .b_column = 1,
                      .c = x.c,
                      .c_row = x.m,
                      .addend = x.addend};
}

// ---- On one thread ----

// The block of c at (0, j) gets the products from step p on, with the operands where they lie.
static tile tile_at(const matrices *x, int64_t j, int64_t columns, int64_t p, int64_t depth) {
    const bool accumulate = p > 0 || x->addend == x->c;
    // Stores alone wait in a queue, and gain from a prefetch only if they go far.
    const bool distant = accumulate ? x->m * x->n > NEAR_ELEMENTS : x->m * x->c_row > SECOND_CACHE;
    return (tile){x->m,
                  spi_min(columns, x->n - j),
                  spi_min(depth, x->k - p),
                  .a = x->a + p * x->a_step,
                  .a_row = x->a_row,
                  .a_step = x->a_step,
                  .b = x->b + p * x->b_row + j * x->b_column,
                  .b_row = x->b_row,
                  .c = x->c + j,
                  .c_row = x->c_row,
                  .accumulate = accumulate,
                  .distant = distant,
                  .bias = x->bias && p == 0 ? x->bias + j : NULL,
                  .addend = x->addend && !accumulate ? x->addend + j : NULL,
                  .distant_a = x->a_step == 1 && x->m * x->k > NEAR_ELEMENTS};
}

// Six elements of each column make a poor use of the cache, so a column-major a is copied to panels [k, TILE_ROWS].
// Eight are quicker to copy, and the two spare ones land where the next column's go.
static void multiply_packing_a(const tile *whole, real *panels) {
    enum { PIECE = 8 };
    const int64_t k = whole->k, packed = spi_max(whole->m - (PIECE - TILE_ROWS), 0) / TILE_ROWS * TILE_ROWS;
    tile t = *whole;
    t.m = TILE_ROWS, t.a_row = 1, t.a_step = TILE_ROWS;
    for (int64_t first = 0; first < packed; first += HEIGHT) {
        const int64_t rows = spi_min(HEIGHT, packed - first);
        for (int64_t p = 0; p < k; p++) {
            const real *column = whole->a + p * whole->a_step + first;
            for (int64_t i = 0; i < rows; i += TILE_ROWS)
                memcpy(panels + i * (k + 2) + p * TILE_ROWS, column + i, PIECE * sizeof(real));
        }
        tile_stream next = {0};
        const int64_t next_rows = spi_min(HEIGHT, whole->m - first - rows);
        tile_stream_add_rows(&next, whole->a + first + rows, k, next_rows, whole->a_step);
        tile_stream_spread(&next, rows, t.n, k);
        t.ahead = next.count ? &next : whole->ahead;
        for (int64_t i = 0; i < rows; i += TILE_ROWS) {
            t.a = panels + i * (k + 2), t.c = whole->c + (first + i) * t.c_row;
            if (t.addend) t.addend = whole->addend + (first + i) * t.c_row;
            tile_product(&t);
        }
    }
    t = *whole;
    t.m -= packed, t.a += packed, t.c += packed * t.c_row;
    if (t.addend) t.addend += packed * t.c_row;
    tile_product(&t);
}

// The size of equal blocks, of at most `most`, which is a multiple of `unit`.
static int64_t even_block(int64_t size, int64_t most, int64_t unit) {
    return spi_round_up(spi_ceil_div(size, spi_ceil_div(size, most)), unit);
}

static int64_t b_panels_size(const matrices *x) {
    return spi_round_up(spi_min(x->k, DEPTH), LINE_REALS) * spi_round_up(spi_min(x->n, BREADTH), TILE_COLUMNS);
}

static int64_t a_panels_size(const matrices *x) { return x->a_step == 1 ? 0 : HEIGHT * (DEPTH + 2); }

// Weights come from main memory, so each block of b is fetched behind the arithmetic of the one before.
static void fetch_block(tile_stream *stream, const matrices *x, tile next) {
    if (x->b_column == 1) {
        tile_stream_add_rows(stream, next.b, next.k, next.n, x->b_row);
    } else {
        tile_stream_add_rows(stream, next.b, next.n, next.k, x->b_column);
    }
}

static void multiply_blocked(const matrices *x, real *panels) {
    const int64_t depth = even_block(x->k, DEPTH, LINE_REALS), breadth = even_block(x->n, BREADTH, TILE_COLUMNS);
    const bool small_b = spi_min(depth, x->k) * x->b_row * (int64_t)sizeof(real) <= FIRST_CACHE;
    const bool packs_b = x->b_column != 1 || !small_b, packs_a = x->a_step > 16 && x->n > 2 * TILE_COLUMNS;
    for (int64_t j = 0; j < x->n; j += breadth) {
        for (int64_t p = 0; p < x->k; p += depth) {
            tile t = tile_at(x, j, breadth, p, depth);
            tile_stream stream = {0};
            if (p + depth < x->k) {
                fetch_block(&stream, x, tile_at(x, j, breadth, p + depth, depth));
            } else if (j + breadth < x->n) {
                fetch_block(&stream, x, tile_at(x, j + breadth, breadth, 0, depth));
            }
            tile_stream_spread(&stream, packs_a ? spi_min(t.m, HEIGHT) : t.m, t.n, t.k);
            if (stream.count) t.ahead = &stream;
            if (packs_b) {
                tile_pack(panels, t.b, x->b_row, x->b_column, t.k, t.n);
                t.b = panels, t.b_row = TILE_COLUMNS, t.b_panel = t.k * TILE_COLUMNS;
            }
            if (packs_a) {
                multiply_packing_a(&t, panels + b_panels_size(x));
            } else {
                tile_product(&t);
            }
        }
    }
}

// As for the weight gradient of a narrow layer: a few steps of k are one short stretch of each operand, so nothing
// needs packing, and the next stretches are fetched meanwhile.
static void multiply_narrow(const matrices *x) {
    const int64_t depth = 48;
    for (int64_t p = 0; p < x->k; p += depth) {
        tile t = tile_at(x, 0, x->n, p, depth);
        tile_stream stream = {0};
        const int64_t next = spi_min(depth, x->k - p - depth);
        if (next > 0) {
            tile_stream_add(&stream, t.a + depth * t.a_step, (next - 1) * t.a_step + t.m);
            tile_stream_add(&stream, t.b + depth * t.b_row, (next - 1) * t.b_row + t.n);
        }
        tile_stream_spread(&stream, t.m, t.n, t.k);
        t.ahead = &stream, t.distant = false;
        tile_product(&t);
    }
}

static void multiply_part(const matrices *x, real *panels) {
    if (x->m == 0 || x->n == 0) return;
    const bool few_rows = x->m <= 2 * TILE_ROWS;
    const bool small =
        x->b_column == 1 && x->n > 4 && x->a_step == 1 && x->k * x->b_row * (int64_t)sizeof(real) <= FIRST_CACHE / 4;
    if (x->k == 0 || small) {
        tile t = tile_at(x, 0, x->n, 0, x->k);
        tile_product(&t);
    } else if (x->a_step == 1 && x->b_row == 1 && x->k >= LANES && (few_rows || x->n <= 4)) {
        const int64_t depth = 16 * (int64_t)DEPTH;
        for (int64_t p = 0; p < x->k; p += depth) {
            tile t = tile_at(x, 0, x->n, p, depth);
            t.b_row = x->b_column;
            t.distant = x->m * x->c_row > SECOND_CACHE || (t.b_row == t.k && x->n * x->k > SECOND_CACHE / 4);
            for (int64_t i = 0; t.addend && i < t.m; i++)
                memcpy(t.c + i * t.c_row, t.addend + i * t.c_row, (size_t)t.n * sizeof(real));
            t.accumulate |= t.addend != NULL;
            tile_dots(&t);
        }
    } else if (x->b_column == 1 && few_rows && x->n > BREADTH) {
        // b is read once, so a copy gains nothing. It goes by in as many streams as the prefetcher can follow.
        const int64_t depth = 16;
        for (int64_t p = 0; p < x->k; p += depth) {
            tile t = tile_at(x, 0, x->n, p, depth);
            tile_product(&t);
        }
    } else if (x->a_row == 1 && x->b_column == 1 && x->a_step < BREADTH && x->b_row < BREADTH) {
        multiply_narrow(x);
    } else {
        multiply_blocked(x, panels);
    }
}

// ---- Across threads ----

// Into how many parts each axis of one product is cut.
typedef struct {
    int64_t m, n, k;
} cuts;

// Each prime factor of `parts` cuts the axis that is then the longest, which keeps the parts' operands small. Cutting k
// costs a copy of c, so it counts for less.
static cuts choose_cuts(const matrices *x, int64_t parts) {
    cuts by = {1, 1, 1};
    for (int64_t factor = parts; parts > 1; factor--) {
        bool prime = parts % factor == 0;
        for (int64_t d = 2; prime && d * d <= factor; d++) prime = factor % d != 0;
        for (; prime && parts % factor == 0; parts /= factor) {
            int64_t m = x->m / by.m, n = x->n / by.n, k = x->k / by.k / 4;
            *(k > m && k > n ? &by.k : n > m ? &by.n : &by.m) *= factor;
        }
    }
    return by;
}

// Where part `part` of `parts` starts, at a multiple of `unit`.
static int64_t cut_at(int64_t size, int64_t part, int64_t parts, int64_t unit) {
    return spi_min(size, spi_ceil_div(size, unit) * part / parts * unit);
}

// The first part along k writes to c, and the others to `partials` [by.k - 1, m, n].
static matrices part_of(matrices x, cuts by, int64_t part, real *partials) {
    const int64_t along_n = part % by.n, along_m = part / by.n % by.m, along_k = part / by.n / by.m;
    const int64_t i = cut_at(x.m, along_m, by.m, TILE_ROWS), j = cut_at(x.n, along_n, by.n, LINE_REALS);
    const int64_t p = cut_at(x.k, along_k, by.k, LINE_REALS);
    if (along_k > 0) x.c = partials + (along_k - 1) * x.m * x.n, x.bias = x.addend = NULL;
    x.m = cut_at(x.m, along_m + 1, by.m, TILE_ROWS) - i;
    x.n = cut_at(x.n, along_n + 1, by.n, LINE_REALS) - j;
    x.k = cut_at(x.k, along_k + 1, by.k, LINE_REALS) - p;
    x.a += i * x.a_row + p * x.a_step;
    x.b += p * x.b_row + j * x.b_column;
    x.c += i * x.c_row + j;
    if (x.bias) x.bias += j;
    if (x.addend) x.addend += i * x.c_row + j;
    return x;
}

// Tasks count over the parts of all the batch's products.
static void run_task(const spk_product *product, cuts by, int64_t task, real *partials, real *panels) {
    const int64_t parts = by.m * by.n * by.k, batch = parts == 1 ? task : task / parts;
    const matrices whole = matrices_of(product, batch);
    const matrices x =
        parts == 1 ? whole : part_of(whole, by, task % parts, partials + batch * (by.k - 1) * whole.m * whole.n);
    multiply_part(&x, panels);
}

static void multiply_tiled(const spk_product *product) {
    const int64_t batch = product->out->size[0];
    const matrices first = matrices_of(product, 0);
    // A thin product is bound by its reads, which cost about as much as a tile's rows would.
    const double work = (double)batch * (double)(first.m + TILE_ROWS) * (double)(first.n + LANES) * (double)first.k;
    const int64_t team = work < 2 * THREAD_WORK ? 1 : omp_get_max_threads();
    const int64_t busy = (int64_t)fmax(1, fmin((double)team, work / THREAD_WORK));
    cuts by = choose_cuts(&first, count_parts(busy, batch, INT64_MAX));
    // Cores are seldom equally fast, so long parts go a block of columns at a time to whichever thread is free. Short
    // ones stay with their thread, whose cache still has their rows.
    const bool in_pieces = team > 1 && work >= (double)(team * LONG_WORK) && first.m > HEIGHT;
    if (in_pieces) by.n *= spi_ceil_div(spi_ceil_div(first.n, by.n), BREADTH);
    const int64_t parts = by.m * by.n * by.k;

    const int64_t area = first.m * first.n, panels_size = b_panels_size(&first) + a_panels_size(&first);
    real *panels = spk_scratch(SP_CPU, (size_t)(team * panels_size + batch * (by.k - 1) * area) * sizeof(real));
    if (!panels) return;
    real *partials = panels + team * panels_size, *out = spk_data(product->out);

#pragma omp parallel if (team > 1)
    {
        real *own_panels = panels + omp_get_thread_num() * panels_size;
        if (in_pieces) {  // NOLINT(bugprone-branch-clone)
#pragma omp for schedule(dynamic) nowait
            for (int64_t task = 0; task < batch * parts; task++) run_task(product, by, task, partials, own_panels);
        } else {
#pragma omp for schedule(static) nowait
            for (int64_t task = 0; task < batch * parts; task++) run_task(product, by, task, partials, own_panels);
        }
        if (by.k > 1) {
#pragma omp barrier
#pragma omp for schedule(static) collapse(2) nowait
            for (int64_t b = 0; b < batch; b++) {
                for (int64_t start = 0; start < area; start += BREADTH) {
                    for (int64_t part = 0; part < by.k - 1; part++) {
                        const real *partial = partials + (b * (by.k - 1) + part) * area;
                        for (int64_t i = start; i < spi_min(start + BREADTH, area); i++)
                            out[b * area + i] += partial[i];
                    }
                }
            }
        }
    }
}

// ---- Through a BLAS ----

#ifdef SPOOL_CBLAS

#ifdef REAL_IS_FLOAT
#define GEMM cblas_sgemm
#else
#define GEMM cblas_dgemm
#endif

// Whether a matrix is column-major, and its leading dimension. False if that or a size is more than an int holds.
static bool blas_layout(const spi_view *x, bool *transposed, int *leading) {
    *transposed = x->stride[2] != 1 || x->stride[1] < x->size[2];
    const int64_t stride = x->stride[*transposed ? 2 : 1];
    *leading = (int)stride;
    return spi_max(stride, spi_max(x->size[1], x->size[2])) <= INT_MAX;
}

// OpenBLAS's threads wait for each other, for ever if OpenMP grants fewer than it asked for.
static bool team_is_certain(void) {
    return !omp_get_dynamic() && omp_get_max_active_levels() > 0 && omp_get_thread_limit() >= omp_get_max_threads();
}

// False for what is left to the tiles, such as sizes past an int, and batches with a product for each thread.
static bool multiply_by_blas(const spk_product *product) {
    const spi_view *a = product->a, *b = product->b;
    const int64_t batch = a->size[0], m = a->size[1], n = b->size[2], k = a->size[2];
    bool a_transposed = false, b_transposed = false;
    int lda = 0, ldb = 0;
    if (k == 0 || batch > omp_get_max_threads() || !team_is_certain()) return false;
    if (!blas_layout(a, &a_transposed, &lda) || !blas_layout(b, &b_transposed, &ldb)) return false;
    const real *bias = spi_address(product->bias);
    for (int64_t at = 0; at < batch; at++) {
        real *c = (real *)spk_data(product->out) + at * m * n;
        const real *addend = product->addend.buffer ? (const real *)spi_address(product->addend) + at * m * n : NULL;
        if (bias || (addend && addend != c)) {
#pragma omp parallel for if (m * n >= PARALLEL_ELEMENTS)
            for (int64_t i = 0; i < m; i++) {
                for (int64_t j = 0; j < n; j++) c[i * n + j] = (bias ? bias[j] : 0) + (addend ? addend[i * n + j] : 0);
            }
        }
        GEMM(CblasRowMajor, a_transposed ? CblasTrans : CblasNoTrans, b_transposed ? CblasTrans : CblasNoTrans, (int)m,
             (int)n, (int)k, 1, (const real *)spk_data(a) + at * a->stride[0], lda,
             (const real *)spk_data(b) + at * b->stride[0], ldb, bias || addend ? 1 : 0, c, (int)n);
    }
    return true;
}

#endif

static void multiply(const spk_product *product) {
    const int64_t count = spi_view_numel(product->out);
    if (count == 0) return;
#ifdef REAL_IS_FLOAT
    if (product->a->dtype == SP_BF16) {
        multiply_bf16(product);
        return;
    }
#endif
#ifdef SPOOL_CBLAS
    if (multiply_by_blas(product)) return;
#endif
    multiply_tiled(product);
}

CPU_KERNELS(matmul) = {.multiply = multiply, .takes_bf16 = true};  // bf16 never comes to the f64 variant
