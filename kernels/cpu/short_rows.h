// Loops along a row that may be too short for the compiler's own vectorising to pay, such as a pixel's channels.
#ifndef SPOOL_KERNELS_CPU_SHORT_ROWS_H
#define SPOOL_KERNELS_CPU_SHORT_ROWS_H

#include "kernels/cpu/vector.h"

// Calls an inline step(first, count, ...) for each vector of `size` reals. The count is the constant LANES in all
// calls but the last, so that these two cost no mask there.
#define EACH_VECTOR(size, step, ...)                                                \
    do {                                                                            \
        const int64_t all = (size), whole = all / LANES * LANES;                    \
        for (int64_t at = 0; at < whole; at += LANES) step(at, LANES, __VA_ARGS__); \
        if (whole < all) step(whole, all - whole, __VA_ARGS__);                     \
    } while (0)

ALWAYS_INLINE vector vector_load_some(const real *from, int64_t count) {
    return count == LANES ? vector_load(from) : vector_load_first(from, count);
}

ALWAYS_INLINE void vector_store_some(real *to, vector x, int64_t count) {
    if (count == LANES) {
        vector_store(to, x);
    } else {
        vector_store_first(to, x, count);
    }
}

#endif
