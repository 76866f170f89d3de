// The keys of kernels/sort.h for reals. Integers compare without the cases that NaN brings, so loops over them vectorise.
#ifndef SPOOL_KERNELS_CPU_KEYS_H
#define SPOOL_KERNELS_CPU_KEYS_H

#include "kernels/cpu/real.h"
#include "kernels/sort.h"

#ifdef REAL_IS_FLOAT
typedef uint32_t sort_key;
#else
typedef uint64_t sort_key;
#endif

#define LAST_KEY (~(sort_key)0)

ALWAYS_INLINE sort_key key_of(real x, bool descending) {
    sort_key key = _Generic(x, float: spk_key_of_f32, double: spk_key_of_f64, int64_t: spk_key_of_i64)(x);
    return key ^ ((sort_key)0 - descending);
}

#endif
