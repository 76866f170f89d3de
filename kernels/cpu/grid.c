// Grid memory is bound by bytes, so each pass visits a cell's state once. A patch of it sits in registers while it
// serves every cell that reads it, and the lines that come next are fetched meanwhile.
//
// A task is a run of one head's cells, and writes only what belongs to those. It visits the other cells that they
// read too, in the same order whatever the runs are, so results do not depend on the thread count.
#include "kernels/grid.h"

#include "kernels/cpu/vector.h"

enum { PATCH_ROWS = 4, PATCH_VECTORS = 2, PATCH_COLUMNS = PATCH_VECTORS * LANES };
enum { DOT_CELLS = 3 };  // readers whose dot products with a few rows are summed together
enum { PREFETCH_BYTES = 2048 };
// A state this large will have left the caches before anything reads it.
enum { STREAM_BYTES = 16 << 20 };

typedef struct {
    int64_t latent, width;
    real decay;
    bool streams;
    // This head's part of each array, or NULL.
    const real *q, *v, *state, *dcontext, *dnext;
    real *context, *next, *dq, *dv, *dstate;
} head;

// A visit to one cell's state.
typedef struct {
    int64_t cell;
    bool own;                              // whether the cell is in the task's run
    const int32_t *readers, *end;          // all that read it
    const int32_t *own_readers, *own_end;  // those in the run
} visit;

// `rows` x `columns` of a state, from row l and column e. A ragged patch is the first lanes of one vector. The
// functions that take it are inlined where `rows` and `vectors` are constants.
typedef struct {
    int64_t l, e, columns;
    int rows, vectors;
    bool ragged;
} patch;

#define EACH_ROW(patch) UNROLLED for (int r = 0; r < (patch).rows; r++)
#define EACH_VECTOR(patch) UNROLLED for (int64_t c = 0; c < (patch).vectors; c++)

ALWAYS_INLINE void load_row(vector x[], const real *row, patch at) {
    EACH_VECTOR(at) x[c] = at.ragged ? vector_load_first(row + at.e, at.columns) : vector_load(row + at.e + c * LANES);
}

ALWAYS_INLINE void store_row(real *row, const vector x[], patch at) {
    if (at.ragged) {
        vector_store_first(row + at.e, x[0], at.columns);
    } else {
        EACH_VECTOR(at) vector_store(row + at.e + c * LANES, x[c]);
    }
}

// A NULL array reads as zeros.
ALWAYS_INLINE void load_patch(vector x[][PATCH_VECTORS], const head *h, const real *array, int64_t cell, patch at) {
    if (!array) {
        EACH_ROW(at) EACH_VECTOR(at) x[r][c] = (vector){0};
        return;
    }
    const real *rows = array + (cell * h->latent + at.l) * h->width;
    EACH_ROW(at) load_row(x[r], rows + r * h->width, at);
    // As many lines as the patch has, but in the order of memory. The address may lie past the array.
    const uintptr_t ahead = (uintptr_t)(rows + at.e * at.rows) + PREFETCH_BYTES;
    UNROLLED for (size_t i = 0; i < sizeof(vector) * at.rows * at.vectors; i += 64) {
        __builtin_prefetch((const void *)(ahead + i));  // NOLINT(performance-no-int-to-ptr)
    }
}

ALWAYS_INLINE void store_patch(const head *h, real *array, int64_t cell, patch at, vector x[][PATCH_VECTORS]) {
    real *rows = array + (cell * h->latent + at.l) * h->width;
    if (!at.ragged && h->streams) {
        EACH_ROW(at) EACH_VECTOR(at) vector_stream(rows + r * h->width + at.e + c * LANES, x[r][c]);
    } else {
        EACH_ROW(at) store_row(rows + r * h->width, x[r], at);
    }
}

// to[t] += q[t] . x
ALWAYS_INLINE void add_weighted_rows(const head *h, real *to, int64_t t, patch at, vector x[][PATCH_VECTORS]) {
    vector sums[PATCH_VECTORS];
    load_row(sums, to + t * h->width, at);
    EACH_ROW(at) EACH_VECTOR(at) sums[c] += h->q[t * h->latent + at.l + r] * x[r][c];
    store_row(to + t * h->width, sums, at);
}

// x += outer(q[t], y[t])
ALWAYS_INLINE void add_outer(const head *h, const real *y, int64_t t, patch at, vector x[][PATCH_VECTORS]) {
    vector row[PATCH_VECTORS];
    load_row(row, y + t * h->width, at);
    EACH_ROW(at) EACH_VECTOR(at) x[r][c] += h->q[t * h->latent + at.l + r] * row[c];
}

ALWAYS_INLINE void forward_patch(const head *h, const visit *s, patch at) {
    vector x[PATCH_ROWS][PATCH_VECTORS];
    load_patch(x, h, h->state, s->cell, at);
    if (h->state) {
        for (const int32_t *t = s->own_readers; t < s->own_end; t++) add_weighted_rows(h, h->context, *t, at, x);
        EACH_ROW(at) EACH_VECTOR(at) x[r][c] *= h->decay;
    }
    if (!s->own) return;
    add_outer(h, h->v, s->cell, at, x);
    store_patch(h, h->next, s->cell, at, x);
}

// All gradients but that of q.
ALWAYS_INLINE void backward_patch(const head *h, const visit *s, patch at, vector *ddecay) {
    vector x[PATCH_ROWS][PATCH_VECTORS];
    load_patch(x, h, h->dnext, s->cell, at);
    if (h->dv) add_weighted_rows(h, h->dv, s->cell, at, x);
    if (h->state && ddecay) {
        vector state[PATCH_ROWS][PATCH_VECTORS], sums[PATCH_VECTORS] = {0};
        load_patch(state, h, h->state, s->cell, at);
        EACH_ROW(at) EACH_VECTOR(at) sums[c] += x[r][c] * state[r][c];
        *ddecay += sums[0] + sums[1];
    }
    if (!h->dstate) return;
    if (h->dnext) EACH_ROW(at) EACH_VECTOR(at) x[r][c] *= h->decay;
    for (const int32_t *t = s->readers; h->dcontext && t < s->end; t++) add_outer(h, h->dcontext, *t, at, x);
    store_patch(h, h->dstate, s->cell, at, x);
}

// dq[t] += array[cell] . y[t], for `rows` rows from l and for each of `count` cells t.
ALWAYS_INLINE void add_row_dots(const head *h, const real *array, int64_t cell, int64_t l, int rows, const real *y,
                                const int32_t *t, int count) {
    const int64_t width = h->width, whole = width / LANES * LANES;
    const real *x = array + (cell * h->latent + l) * width;
    vector sums[DOT_CELLS][PATCH_ROWS] = {0};
    for (int64_t e = 0; e < whole; e += LANES) {
        UNROLLED for (int r = 0; r < rows; r++) {
            const vector part = vector_load(x + r * width + e);
            UNROLLED for (int i = 0; i < count; i++) sums[i][r] += part * vector_load(y + t[i] * width + e);
        }
    }
    UNROLLED for (int i = 0; i < count; i++) {
        if (whole < width) {
            const vector last = vector_load_first(y + t[i] * width + whole, width - whole);
            UNROLLED for (int r = 0; r < rows; r++) sums[i][r] +=
                vector_load_first(x + r * width + whole, width - whole) * last;
        }
        real *to = h->dq + t[i] * h->latent + l;
        quad dots, dq = {0};
        vector_sum_four(sums[i], &dots);
        memcpy(&dq, to, rows * sizeof(real));
        dq += dots;
        memcpy(to, &dq, rows * sizeof(real));
    }
}

ALWAYS_INLINE void visit_patch(const head *h, const visit *s, patch at, bool backward, vector *ddecay) {
    if (!backward) {
        forward_patch(h, s, at);
    } else if (s->own) {
        backward_patch(h, s, at, ddecay);
    }
}

ALWAYS_INLINE void visit_rows(const head *h, const visit *s, int64_t l, int rows, bool backward, vector *ddecay) {
    int64_t e = 0;
    for (; e + PATCH_COLUMNS <= h->width; e += PATCH_COLUMNS)
        visit_patch(h, s, (patch){l, e, PATCH_COLUMNS, rows, PATCH_VECTORS, false}, backward, ddecay);
    for (; e + LANES <= h->width; e += LANES) visit_patch(h, s, (patch){l, e, LANES, rows, 1, false}, backward, ddecay);
    if (e < h->width) visit_patch(h, s, (patch){l, e, h->width - e, rows, 1, true}, backward, ddecay);

    if (!backward || !h->dq) return;
    if (s->own && h->dnext) add_row_dots(h, h->dnext, s->cell, l, rows, h->v, &(int32_t){(int32_t)s->cell}, 1);
    if (!h->state || !h->dcontext) return;
    const int32_t *t = s->own_readers;
    for (; s->own_end - t >= DOT_CELLS; t += DOT_CELLS)
        add_row_dots(h, h->state, s->cell, l, rows, h->dcontext, t, DOT_CELLS);
    for (; t < s->own_end; t++) add_row_dots(h, h->state, s->cell, l, rows, h->dcontext, t, 1);
}

// `ddecay` points at the entry of this head's cell 0, or is NULL.
ALWAYS_INLINE void visit_cells(const spk_grid_problem *p, head h, int64_t first, int64_t end, bool backward,
                               real *ddecay) {
    const int32_t *readers = spi_address(p->readers.cells), *starts = spi_address(p->readers.starts);
    for (int64_t cell = 0; cell < p->cells; cell++) {
        visit s = {.cell = cell, .own = cell >= first && cell < end};
        s.readers = s.own_readers = readers + starts[cell];
        s.end = s.own_end = readers + starts[cell + 1];
        if (!s.own && (s.readers == s.end || s.readers[0] >= end || s.end[-1] < first)) continue;
        while (s.own_readers < s.own_end && s.own_readers[0] < first) s.own_readers++;
        while (s.own_readers < s.own_end && s.own_end[-1] >= end) s.own_end--;

        vector sums = {0};
        int64_t l = 0;
        for (; l + PATCH_ROWS <= h.latent; l += PATCH_ROWS)
            visit_rows(&h, &s, l, PATCH_ROWS, backward, ddecay ? &sums : NULL);
        for (; l < h.latent; l++) visit_rows(&h, &s, l, 1, backward, ddecay ? &sums : NULL);
        if (ddecay && s.own) ddecay[cell * p->heads] = vector_sum(sums);
    }
    if (h.streams) finish_streams();
}

// ---- Tasks ----

static real *advance(spi_memory array, int64_t offset) {
    return array.buffer ? (real *)spi_address(array) + offset : NULL;
}

static void zero_cells(real *array, int64_t size, int64_t first, int64_t end) {
    if (array) memset(array + first * size, 0, (end - first) * size * sizeof(real));
}

static int64_t state_elements(const spk_grid_problem *p) {
    return p->batch * p->heads * p->cells * p->latent * p->width;
}

// `written` is the array of the state's shape that the pass fills.
static head head_of(const spk_grid_problem *p, int64_t pair, spi_memory written) {
    return (head){.latent = p->latent,
                  .width = p->width,
                  .decay = ((const real *)spi_address(p->decay))[p->shared_decay ? 0 : pair % p->heads],
                  .streams = state_elements(p) * sizeof(real) >= STREAM_BYTES && p->width % LINE_REALS == 0 &&
                             (uintptr_t)spi_address(written) % 64 == 0,
                  .q = advance(p->q, pair * p->cells * p->latent),
                  .v = advance(p->v, (p->shared_v ? pair / p->heads : pair) * p->cells * p->width),
                  .state = advance(p->state, pair * p->cells * p->latent * p->width)};
}

// A head is cut into runs only where heads are too few to keep the threads evenly busy.
static int64_t count_runs(const spk_grid_problem *p) {
    const int64_t pairs = p->batch * p->heads, threads = omp_get_max_threads();
    if (state_elements(p) < PARALLEL_ELEMENTS || pairs % threads == 0 || pairs >= 4 * threads) return 1;
    return spi_min(threads, spi_ceil_div(p->cells, 16));
}

static void forward(const spk_grid_problem *p, spi_memory context, spi_memory next) {
    const int64_t runs = count_runs(p), cells = p->cells;
#pragma omp parallel for schedule(guided) if (state_elements(p) >= PARALLEL_ELEMENTS)
    for (int64_t task = 0; task < p->batch * p->heads * runs; task++) {
        const int64_t pair = task / runs, first = task % runs * cells / runs, end = (task % runs + 1) * cells / runs;
        head h = head_of(p, pair, next);
        h.context = advance(context, pair * cells * h.width);
        h.next = advance(next, pair * cells * h.latent * h.width);
        zero_cells(h.context, h.width, first, end);
        visit_cells(p, h, first, end, false, NULL);
    }
}

static void backward(const spk_grid_problem *p, const spk_grid_gradients *d) {
    const int64_t runs = count_runs(p), cells = p->cells;
#pragma omp parallel for schedule(guided) if (state_elements(p) >= PARALLEL_ELEMENTS)
    for (int64_t task = 0; task < p->batch * p->heads * runs; task++) {
        const int64_t pair = task / runs, first = task % runs * cells / runs, end = (task % runs + 1) * cells / runs;
        head h = head_of(p, pair, d->dstate);
        h.dcontext = advance(d->dcontext, pair * cells * h.width);
        h.dnext = advance(d->dnext, pair * cells * h.latent * h.width);
        h.dq = advance(d->dq, pair * cells * h.latent);
        h.dv = advance(d->dv, pair * cells * h.width);
        h.dstate = advance(d->dstate, pair * cells * h.latent * h.width);
        zero_cells(h.dq, h.latent, first, end);
        zero_cells(h.dv, h.width, first, end);
        visit_cells(p, h, first, end, true, advance(d->ddecay, pair / p->heads * cells * p->heads + pair % p->heads));
    }
}

CPU_KERNELS(grid) = {.forward = forward, .backward = backward};
