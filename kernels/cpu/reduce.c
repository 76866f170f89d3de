#include "kernels/reduce.h"

#include "kernels/cpu/real.h"

// Short runs are summed as reals, which is quick, and the runs in a wider type, which keeps the error from growing.
#ifdef REAL_IS_FLOAT
typedef double total;
#else
typedef real total;
#endif

enum { COLUMNS = 256, ROWS_IN_RUN = 32, ELEMENTS_IN_RUN = 1024 };

// x [rows, columns] with rows `stride` apart -> totals [columns].
static void sum_columns(const real *x, int64_t rows, int64_t columns, int64_t stride, total *totals) {
    for (int64_t c = 0; c < columns; c++) totals[c] = 0;
    int64_t run_length = stride == 1 ? ELEMENTS_IN_RUN : ROWS_IN_RUN;
    for (int64_t first = 0; first < rows; first += run_length) {
        int64_t end = spi_min(first + run_length, rows);
        if (stride == 1) {
            real run = 0;
#pragma omp simd reduction(+ : run)
            for (int64_t r = first; r < end; r++) run += x[r];
            totals[0] += run;
            continue;
        }
        real run[COLUMNS];
        for (int64_t c = 0; c < columns; c++) run[c] = x[first * stride + c];
        for (int64_t r = first + 1; r < end; r++) {
            for (int64_t c = 0; c < columns; c++) run[c] += x[r * stride + c];
        }
        for (int64_t c = 0; c < columns; c++) totals[c] += run[c];
    }
}

static void store_sum(real *out, total sum, double scale, bool accumulate) {
    *out = (accumulate ? *out : 0) + (real)(REAL_DTYPE == SP_I64 ? sum : (total)(scale * (double)sum));
}

static void sum(const spk_reduction *reduction, double scale, bool accumulate, spi_memory result) {
    int64_t length = reduction->length, inner = reduction->inner, outputs = reduction->outer * inner;
    int64_t tiles = spi_ceil_div(inner, COLUMNS), tasks = reduction->outer * tiles;
    bool parallel = outputs * length >= PARALLEL_ELEMENTS;
    // With few outputs the threads split the length instead, and their partial sums meet afterwards.
    int64_t pieces = parallel && tasks < 4L * omp_get_max_threads() ? omp_get_max_threads() : 1;
    int64_t piece_length = spi_ceil_div(length, pieces);
    total *partial = pieces > 1 ? spk_scratch(SP_CPU, (size_t)(pieces * outputs) * sizeof(total)) : NULL;
    if (pieces > 1 && !partial) return;
    real *out = spi_address(result);

#pragma omp parallel for collapse(2) if (parallel)
    for (int64_t piece = 0; piece < pieces; piece++) {
        for (int64_t task = 0; task < tasks; task++) {
            int64_t outer = task / tiles, column = task % tiles * COLUMNS, columns = spi_min(COLUMNS, inner - column);
            int64_t first = spi_min(piece * piece_length, length), at = outer * inner + column;
            total own[COLUMNS];
            sum_columns((const real *)spi_address(reduction->x) + (outer * length + first) * inner + column,
                        spi_min(piece_length, length - first), columns, inner,
                        partial ? partial + piece * outputs + at : own);
            for (int64_t c = 0; !partial && c < columns; c++) store_sum(out + at + c, own[c], scale, accumulate);
        }
    }
    for (int64_t i = 0; partial && i < outputs; i++) {
        for (int64_t piece = 1; piece < pieces; piece++) partial[i] += partial[piece * outputs + i];
        store_sum(out + i, partial[i], scale, accumulate);
    }
}

static void arg_extreme(const spk_reduction *reduction, bool smallest, spi_memory out_memory) {
    int64_t *out = spi_address(out_memory);
    int64_t length = reduction->length, inner = reduction->inner, outputs = reduction->outer * inner;
#pragma omp parallel for if (outputs * length >= PARALLEL_ELEMENTS)
    for (int64_t i = 0; i < outputs; i++) {
        const real *x = (const real *)spi_address(reduction->x) + i / inner * length * inner + i % inner;
        real best = x[0];
        out[i] = 0;
        for (int64_t at = 1; at < length && !is_nan(best); at++) {
            real value = x[at * inner];
            if (smallest ? value >= best : value <= best) continue;  // not so for NaN
            best = value;
            out[i] = at;
        }
    }
}

CPU_KERNELS(reduce) = {sum, arg_extreme};
