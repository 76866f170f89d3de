#include "kernels/sort.h"

#include <string.h>

#include "kernels/cpu/real.h"

static inline bool above(real a, real b) { return a > b || (is_nan(a) && !is_nan(b)); }

// A bottom-up merge sort of positions. `spare` has room for `length` of them.
static void sort_row(const real *x, int64_t length, bool descending, int64_t *order, int64_t *spare) {
    int64_t *from = order, *to = spare;
    for (int64_t i = 0; i < length; i++) from[i] = i;
    for (int64_t run = 1; run < length; run *= 2) {
        for (int64_t first = 0; first < length; first += 2 * run) {
            int64_t middle = spi_min(first + run, length), end = spi_min(middle + run, length);
            for (int64_t left = first, right = middle, i = first; i < end; i++) {
                bool take_right = left == middle;
                if (!take_right && right < end) {
                    take_right =
                        descending ? above(x[from[right]], x[from[left]]) : above(x[from[left]], x[from[right]]);
                }
                to[i] = from[take_right ? right++ : left++];
            }
        }
        int64_t *merged = to;
        to = from;
        from = merged;
    }
    if (from != order) memcpy(order, from, (size_t)length * sizeof *order);
}

static void argsort(const spi_view *x, bool descending, spi_memory order_memory) {
    int64_t *order = spi_address(order_memory);
    int64_t rows = x->size[0], length = x->size[1];
    int threads = rows * length >= PARALLEL_ELEMENTS / 8 ? (int)spi_min(rows, omp_get_max_threads()) : 1;
    int64_t *spare = spk_scratch(SP_CPU, (size_t)(threads * length) * sizeof *spare);
    if (!spare) return;
#pragma omp parallel for num_threads(threads)
    for (int64_t row = 0; row < rows; row++) {
        sort_row((const real *)spk_data(x) + row * length, length, descending, order + row * length,
                 spare + omp_get_thread_num() * length);
    }
}

CPU_KERNELS(sort) = {argsort};
