// Loops run along a long last axis. Else they run across the lines that are reduced, a sheet of those at a time.
#include "kernels/reduce.h"

#include "kernels/cpu/vector.h"

// Short runs are summed as reals, which is quick, and the runs in a wider type, which keeps the error from growing.
#ifdef REAL_IS_FLOAT
typedef double total;
#else
typedef real total;
#endif

enum { LINES = 1024, SHORT_LINE = 16, NARROW = 16, ROWS_IN_RUN = 33, ELEMENTS_IN_RUN = 1024 };

// ---- Sheets ----

// The lines of neighbouring outputs. Element r of line c is x[r * step + c * spacing].
typedef struct {
    const real *x;
    int64_t length, lines, step, spacing, first_output;
} sheet;

static int64_t lines_in_sheet(const spk_reduction *r) {
    return r->inner > 1 ? LINES : spi_max(1, spi_min(LINES, 4 * LINES / spi_max(r->length, 1)));
}

static int64_t count_sheets(const spk_reduction *r) {
    return r->inner == 1 ? spi_ceil_div(r->outer, lines_in_sheet(r)) : r->outer * spi_ceil_div(r->inner, LINES);
}

ALWAYS_INLINE sheet sheet_of(const spk_reduction *r, int64_t number) {
    const real *x = spi_address(r->x);
    if (r->inner == 1) {
        int64_t lines = lines_in_sheet(r), outer = number * lines;
        return (sheet){x + outer * r->length, r->length, spi_min(lines, r->outer - outer), 1, r->length, outer};
    }
    int64_t across = spi_ceil_div(r->inner, LINES), outer = across == 1 ? number : number / across;
    int64_t column = (number - outer * across) * LINES;
    return (sheet){x + outer * r->length * r->inner + column,
                   r->length,
                   spi_min(LINES, r->inner - column),
                   r->inner,
                   1,
                   outer * r->inner + column};
}

// Whether its lines are rows that fill a vector.
static bool has_long_rows(sheet s) { return s.step == 1 && s.length >= SHORT_LINE; }

// Whether the rows of a sheet are so narrow, and so many, that several should be taken for one. They lie end to end.
static bool is_narrow(sheet s) { return s.spacing == 1 && s.step < NARROW && s.length >= 8L * NARROW; }

// `call` with a constant spacing where that is small, which lets its loops vectorise.
#define WITH_SPACING(s, call)                   \
    switch ((s).spacing) {                      \
        case 1: (s).spacing = 1, (call); break; \
        case 2: (s).spacing = 2, (call); break; \
        case 4: (s).spacing = 4, (call); break; \
        default: (call);                        \
    }

// ---- Sums ----

ALWAYS_INLINE void add_lines(sheet s, total *totals) {
    for (int64_t first = 0; first < s.length; first += ROWS_IN_RUN) {
        real run[LINES];
        for (int64_t c = 0; c < s.lines; c++) run[c] = s.x[first * s.step + c * s.spacing];
        const int64_t end = spi_min(first + ROWS_IN_RUN, s.length);
        int64_t r = first + 1;
        for (; s.spacing == 1 && r + 4 <= end; r += 4) {
            const real *x = s.x + r * s.step;
            for (int64_t c = 0; c < s.lines; c++)
                run[c] += (x[c] + x[s.step + c]) + (x[2 * s.step + c] + x[3 * s.step + c]);
        }
        for (; r < end; r++) {
            for (int64_t c = 0; c < s.lines; c++) run[c] += s.x[r * s.step + c * s.spacing];
        }
        for (int64_t c = 0; c < s.lines; c++) totals[c] += run[c];
    }
}

ALWAYS_INLINE total sum_row(const real *x, int64_t length) {
    total sum = 0;
    for (const real *last = x + length; x < last;) {
        const real *end = x + spi_min(ELEMENTS_IN_RUN, last - x);
        vector sums[4] = {0};
        for (; end - x >= 4L * LANES; x += 4L * LANES) {
            UNROLLED for (int64_t v = 0; v < 4; v++) sums[v] += vector_load(x + v * LANES);
        }
        for (; end - x >= LANES; x += LANES) sums[0] += vector_load(x);
        if (x < end) sums[1] += vector_load_first(x, end - x);
        sum += vector_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
        x = end;
    }
    return sum;
}

static void sum_sheet(sheet s, total *totals) {
    if (has_long_rows(s)) {
        for (int64_t c = 0; c < s.lines; c++) totals[c] = sum_row(s.x + c * s.spacing, s.length);
        return;
    }
    for (int64_t c = 0; c < s.lines; c++) totals[c] = 0;
    if (is_narrow(s)) {
        total folded[NARROW * NARROW] = {0};
        add_lines((sheet){s.x, s.length / NARROW, NARROW * s.lines, NARROW * s.lines, 1, 0}, folded);
        for (int64_t r = 0; r < NARROW; r++) {
            for (int64_t c = 0; c < s.lines; c++) totals[c] += folded[r * s.lines + c];
        }
        s.x += s.length / NARROW * NARROW * s.step, s.length %= NARROW;
    }
    WITH_SPACING(s, add_lines(s, totals))
}

static void store_sums(real *out, const total *sums, int64_t count, double scale, bool accumulate) {
    for (int64_t i = 0; i < count; i++)
        out[i] = (accumulate ? out[i] : 0) + (real)(REAL_DTYPE == SP_I64 ? sums[i] : (total)(scale * (double)sums[i]));
}

static void sum(const spk_reduction *reduction, double scale, bool accumulate, spi_memory result) {
    int64_t length = reduction->length, outputs = reduction->outer * reduction->inner, sheets = count_sheets(reduction);
    bool parallel = outputs * length >= PARALLEL_ELEMENTS;
    // With few outputs the threads split the length instead, and their partial sums meet afterwards.
    int64_t pieces =
        parallel && sheets < 4L * omp_get_max_threads() && length >= SHORT_LINE ? omp_get_max_threads() : 1;
    int64_t piece_length = spi_ceil_div(length, pieces);
    total *partial = pieces > 1 ? spk_scratch(SP_CPU, (size_t)(pieces * outputs) * sizeof(total)) : NULL;
    if (pieces > 1 && !partial) return;
    real *out = spi_address(result);

#pragma omp parallel for collapse(2) if (parallel)
    for (int64_t piece = 0; piece < pieces; piece++) {
        for (int64_t number = 0; number < sheets; number++) {
            sheet s = sheet_of(reduction, number);
            int64_t first = spi_min(piece * piece_length, length);
            s.x += first * s.step, s.length = spi_min(piece_length, length - first);
            total own[LINES];
            sum_sheet(s, partial ? partial + piece * outputs + s.first_output : own);
            if (!partial) store_sums(out + s.first_output, own, s.lines, scale, accumulate);
        }
    }
    for (int64_t piece = 1; piece < pieces; piece++) {
        for (int64_t i = 0; i < outputs; i++) partial[i] += partial[piece * outputs + i];
    }
    if (partial) store_sums(out, partial, outputs, scale, accumulate);
}

// ---- Extremes ----

// Whether x takes the place of the best so far.
ALWAYS_INLINE bool beats(real x, real best, bool smallest) {
    return !(smallest ? x >= best : x <= best) & !spk_isnan(best);
}

ALWAYS_INLINE vector_mask nan_lanes(vector x) { return spk_isnan(x); }

// NaN if there is one. The last vector overlaps the one before it, or reaches back before x.
ALWAYS_INLINE real extreme_of_run(const real *x, int64_t length, bool smallest) {
    vector best = vector_load(x + length - LANES);
    vector_mask unordered = nan_lanes(best);
    for (int64_t i = 0; i < length - LANES; i += 2L * LANES) {
        const vector a = vector_load(x + i), b = vector_load(x + spi_min(i + LANES, length - LANES));
        best = smallest ? vector_min(vector_min(a, b), best) : vector_max(vector_max(a, b), best);
        unordered |= nan_lanes(a) | nan_lanes(b);
    }
    if (REAL_DTYPE != SP_I64 && vector_bits(unordered)) return (real)NAN;
    const real flip = REAL_DTYPE == SP_I64 ? -1 : 0;  // turns the order round without overflow
    return smallest ? flip - vector_largest(flip - best) : vector_largest(best);
}

// Finds the first run that has the extreme, and then its place.
ALWAYS_INLINE int64_t search_row(const real *x, int64_t length, bool smallest) {
    enum { RUN = 256 };
    real best = x[0];
    int64_t start = 0;
    for (int64_t first = 0; first < length; first += RUN) {
        const real of_run = extreme_of_run(x + first, spi_min(RUN, length - first), smallest);
        if (beats(of_run, best, smallest)) best = of_run, start = first;
    }
    for (;; start += 4L * LANES) {
        uint64_t found = 0;
        start = spi_min(start, length - LANES);
        UNROLLED for (int64_t v = 0; v < 4; v++) {
            const int64_t at = spi_min(v * LANES, length - LANES - start);
            const vector next = vector_load(x + start + at);
            found |= (uint64_t)vector_bits((next == best) | nan_lanes(next)) << at;
        }
        if (found) return start + __builtin_ctzll(found);
    }
}

ALWAYS_INLINE void search_lines(sheet s, bool smallest, real *restrict best, int64_t *restrict found) {
    for (int64_t c = 0; c < s.lines; c++) best[c] = s.x[c * s.spacing];
    for (int64_t c = 0; found && c < s.lines; c++) found[c] = 0;
    for (int64_t r = 1; r < s.length; r++) {
        const real *row = s.x + r * s.step;
        for (int64_t c = 0; found && c < s.lines; c++)
            found[c] += (r - found[c]) & -(int64_t)beats(row[c * s.spacing], best[c], smallest);
        for (int64_t c = 0; c < s.lines; c++) {
            const real x = row[c * s.spacing], before = best[c];
            best[c] = beats(x, before, smallest) ? x : before;
        }
    }
}

ALWAYS_INLINE void search_sheet(sheet s, bool smallest, real *best, int64_t *found) {
    if (!has_long_rows(s)) {
        WITH_SPACING(s, search_lines(s, smallest, best, found))
        return;
    }
    for (int64_t c = 0; c < s.lines; c++) {
        const real *row = s.x + c * s.spacing;
        best[c] = found ? 0 : extreme_of_run(row, s.length, smallest);
        if (best[c] != 0) continue;  // a zero has the sign of the first
        const int64_t position = search_row(row, s.length, smallest);
        best[c] = row[position];
        if (found) found[c] = position;
    }
}

static void extreme(const spk_reduction *reduction, bool smallest, spi_memory values_memory,
                    spi_memory positions_memory) {
    real *values = spi_address(values_memory);
    int64_t *positions = spi_address(positions_memory), sheets = count_sheets(reduction);
#pragma omp parallel for if (reduction->outer * reduction->length * reduction->inner >= PARALLEL_ELEMENTS)
    for (int64_t number = 0; number < sheets; number++) {
        const sheet s = sheet_of(reduction, number);
        real own[LINES], *best = values ? values + s.first_output : own;
        int64_t *found = positions ? positions + s.first_output : NULL;
        smallest ? search_sheet(s, true, best, found) : search_sheet(s, false, best, found);
    }
}

CPU_KERNELS(reduce) = {sum, extreme};
