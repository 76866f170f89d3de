#include "kernels/statistics.h"

#include "kernels/cpu/real.h"

#ifdef REAL_IS_FLOAT
typedef double total;
#else
typedef real total;
#endif

enum { COLUMNS = 512 };

// ---- Tasks: a tile of columns, and a piece of the length if there are too few tiles for the threads ----

typedef struct {
    const spk_reduction *x;
    int64_t tiles, pieces;
    bool parallel;
} cutting;

typedef struct {
    int64_t first, rows, columns;  // the offset of its first element in x, and its size
    int64_t output;                // of its first column in [outer, inner]
} task;

static cutting cut(const spk_reduction *x) {
    int64_t tiles = spi_ceil_div(x->inner, COLUMNS), threads = omp_get_max_threads();
    bool parallel = x->outer * x->length * x->inner >= PARALLEL_ELEMENTS;
    return (cutting){x, tiles, parallel && x->outer * tiles < threads ? threads : 1, parallel};
}

ALWAYS_INLINE task task_at(const cutting *c, int64_t piece, int64_t outer, int64_t tile) {
    int64_t length = c->x->length, inner = c->x->inner, column = tile * COLUMNS;
    int64_t share = c->pieces == 1 ? length : spi_ceil_div(length, c->pieces), row = spi_min(piece * share, length);
    return (task){(outer * length + row) * inner + column, spi_min(share, length - row),
                  spi_min(COLUMNS, inner - column), outer * inner + column};
}

// ---- Running sums ----

// Four elements are summed among themselves first, so that only one addition in four waits for the one before.
ALWAYS_INLINE void scan_column(const real *x, real *out, int64_t rows, int64_t step, total sum) {
    for (; rows >= 4; rows -= 4, x += 4 * step, out += 4 * step) {
        total one = x[0], two = one + x[step], three = two + x[2 * step], four = three + x[3 * step];
        out[0] = (real)(sum + one);
        out[step] = (real)(sum + two);
        out[2 * step] = (real)(sum + three);
        out[3 * step] = (real)(sum += four);
    }
    for (int64_t r = 0; r < rows; r++) out[r * step] = (real)(sum += x[r * step]);
}

// Rows are `step` apart, which is negative for sums from the end. Each column goes on from its entry in `sums`.
static void scan_tile(const real *x, real *out, task t, int64_t step, total *sums) {
    for (int64_t r = 0; t.columns > 2 && r < t.rows; r++) {
#pragma omp simd
        for (int64_t c = 0; c < t.columns; c++) out[r * step + c] = (real)(sums[c] += x[r * step + c]);
    }
    for (int64_t c = 0; t.columns <= 2 && c < t.columns; c++) scan_column(x + c, out + c, t.rows, step, sums[c]);
}

static void sum_tile(const real *x, task t, int64_t stride, total *sums) {
    total sum = 0;
    if (stride == 1) {
#pragma omp simd reduction(+ : sum)
        for (int64_t r = 0; r < t.rows; r++) sum += x[r];
    }
    for (int64_t c = 0; c < t.columns; c++) sums[c] = sum;
    for (int64_t r = 0; stride > 1 && r < t.rows; r++) {
        for (int64_t c = 0; c < t.columns; c++) sums[c] += x[r * stride + c];
    }
}

// Whole rows need none of the cutting, which short ones would feel.
static void scan_rows(const real *x, real *out, const cutting *c, bool reverse) {
    int64_t rows = c->x->outer, length = c->x->length;
#pragma omp parallel for if (c->parallel)
    for (int64_t row = 0; row < rows; row++) {
        int64_t start = row * length, last = start + length - 1;
        if (reverse) scan_column(x + last, out + last, length, -1, 0);
        if (!reverse) scan_column(x + start, out + start, length, 1, 0);
    }
}

static void cumsum(const spk_reduction *reduction, bool reverse, spi_memory result) {
    const cutting c = cut(reduction);
    const real *x = spi_address(reduction->x);
    int64_t inner = reduction->inner, outputs = reduction->outer * inner;
    if (!reduction->length) return;
    if (inner == 1 && c.pieces == 1) {
        scan_rows(x, spi_address(result), &c, reverse);
        return;
    }
    total *of_piece = c.pieces > 1 ? spk_scratch(SP_CPU, (size_t)(c.pieces * outputs) * sizeof(total)) : NULL;
    if (c.pieces > 1 && !of_piece) return;
#pragma omp parallel if (c.parallel)
    {
#pragma omp for collapse(3)
        for (int64_t piece = 0; piece < (of_piece ? c.pieces : 0); piece++) {
            for (int64_t outer = 0; outer < reduction->outer; outer++) {
                for (int64_t tile = 0; tile < c.tiles; tile++) {
                    task t = task_at(&c, piece, outer, tile);
                    sum_tile(x + t.first, t, inner, of_piece + piece * outputs + t.output);
                }
            }
        }
#pragma omp for collapse(3) nowait
        for (int64_t piece = 0; piece < c.pieces; piece++) {
            for (int64_t outer = 0; outer < reduction->outer; outer++) {
                for (int64_t tile = 0; tile < c.tiles; tile++) {
                    task t = task_at(&c, piece, outer, tile);
                    total sums[COLUMNS];
                    for (int64_t i = 0; i < t.columns; i++) sums[i] = 0;
                    for (int64_t p = reverse ? piece + 1 : 0; of_piece && p < (reverse ? c.pieces : piece); p++) {
                        for (int64_t i = 0; i < t.columns; i++) sums[i] += of_piece[p * outputs + t.output + i];
                    }
                    int64_t start = t.first + (reverse ? (t.rows - 1) * inner : 0);
                    scan_tile(x + start, (real *)spi_address(result) + start, t, reverse ? -inner : inner, sums);
                }
            }
        }
    }
}

// ---- Sums of squares ----

ALWAYS_INLINE spk_moments moments_of_row(const real *x, int64_t length, bool centred) {
    enum { WIDTH = 16 };  // sums in flight
    spk_moments m = {(double)length, centred && length ? (double)x[0] : 0, 0, 0};
    int64_t whole = length / WIDTH * WIDTH;
    if (whole) {
        double sums[WIDTH] = {0}, squares[WIDTH] = {0};
        for (int64_t first = 0; first < whole; first += WIDTH) {
#pragma omp simd
            for (int i = 0; i < WIDTH; i++) {
                double distance = (double)x[first + i] - m.origin;
                sums[i] += centred ? distance : 0;
                squares[i] += distance * distance;
            }
        }
        for (int i = 0; i < WIDTH; i++) m.sum += sums[i], m.squares += squares[i];
    }
    for (int64_t i = whole; i < length; i++) {
        double distance = (double)x[i] - m.origin;
        m.sum += distance;
        m.squares += distance * distance;
    }
    return m;
}

static void moments_of_tile(const real *x, task t, int64_t stride, bool centred, spk_moments *moments) {
    if (stride == 1) {
        *moments = centred ? moments_of_row(x, t.rows, true) : moments_of_row(x, t.rows, false);
        return;
    }
    double origins[COLUMNS], sums[COLUMNS], squares[COLUMNS];
    for (int64_t c = 0; c < t.columns; c++) origins[c] = centred && t.rows ? (double)x[c] : 0, sums[c] = squares[c] = 0;
    for (int64_t r = 0; r < t.rows; r++) {
#pragma omp simd
        for (int64_t c = 0; c < t.columns; c++) {
            double distance = (double)x[r * stride + c] - origins[c];
            sums[c] += distance;
            squares[c] += distance * distance;
        }
    }
    for (int64_t c = 0; c < t.columns; c++) moments[c] = (spk_moments){(double)t.rows, origins[c], sums[c], squares[c]};
}

// Short rows are transposed, so that a vector holds several of them.
enum { SHORT_ROW = 16, SHORT_ROWS = 128 };

static void spread_of_short_rows(const real *x, real *out, const cutting *c, spk_spread form) {
    int64_t rows = c->x->outer, length = c->x->length;
#pragma omp parallel for if (c->parallel)
    for (int64_t first = 0; first < rows; first += SHORT_ROWS) {
        task t = {.rows = length, .columns = spi_min(SHORT_ROWS, rows - first)};
        real transposed[SHORT_ROW * SHORT_ROWS];
        spk_moments moments[SHORT_ROWS];
        for (int64_t r = 0; r < length; r++) {
            for (int64_t i = 0; i < t.columns; i++) transposed[r * SHORT_ROWS + i] = x[(first + i) * length + r];
        }
        moments_of_tile(transposed, t, SHORT_ROWS, form.centred, moments);
#pragma omp simd
        for (int64_t i = 0; i < t.columns; i++) out[first + i] = (real)spk_spread_of(form, moments[i]);
    }
}

static void spread(const spk_reduction *reduction, spk_spread form, spi_memory result) {
    const cutting c = cut(reduction);
    if (reduction->inner == 1 && reduction->length < SHORT_ROW) {
        spread_of_short_rows(spi_address(reduction->x), spi_address(result), &c, form);
        return;
    }
    int64_t outputs = reduction->outer * reduction->inner;
    spk_moments *of_piece = c.pieces > 1 ? spk_scratch(SP_CPU, (size_t)(c.pieces * outputs) * sizeof *of_piece) : NULL;
    if (c.pieces > 1 && !of_piece) return;
    real *out = spi_address(result);
#pragma omp parallel for collapse(3) if (c.parallel)
    for (int64_t piece = 0; piece < c.pieces; piece++) {
        for (int64_t outer = 0; outer < reduction->outer; outer++) {
            for (int64_t tile = 0; tile < c.tiles; tile++) {
                task t = task_at(&c, piece, outer, tile);
                spk_moments own[COLUMNS];
                moments_of_tile((const real *)spi_address(reduction->x) + t.first, t, reduction->inner, form.centred,
                                of_piece ? of_piece + piece * outputs + t.output : own);
                for (int64_t i = 0; !of_piece && i < t.columns; i++)
                    out[t.output + i] = (real)spk_spread_of(form, own[i]);
            }
        }
    }
    for (int64_t i = 0; of_piece && i < outputs; i++) {
        for (int64_t p = 1; p < c.pieces; p++) of_piece[i] = spk_join_moments(of_piece[i], of_piece[p * outputs + i]);
        out[i] = (real)spk_spread_of(form, of_piece[i]);
    }
}

CPU_KERNELS(statistics) = {cumsum, spread};
