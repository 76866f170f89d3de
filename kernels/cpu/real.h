// The element type of a CPU kernel. The Makefile compiles each file here once for each variant (f32 with each
// instruction set, f64 and i64), named by SPK_VARIANT. So CPU kernels meet no other dtype: their callers convert to
// spk_kernel_dtype first.
#ifndef SPOOL_KERNELS_CPU_REAL_H
#define SPOOL_KERNELS_CPU_REAL_H

#include <omp.h>

#include "kernels/family.h"

#if defined(SPK_VARIANT_i64)
typedef int64_t real;
#define REAL_DTYPE SP_I64
#elif defined(SPK_VARIANT_f64) || defined(SPK_VARIANT_f64_avx2)
typedef double real;
#define REAL_DTYPE SP_F64
#else
typedef float real;
#define REAL_DTYPE SP_F32
#define REAL_IS_FLOAT
#endif

// The struct that a file fills: CPU_KERNELS(norm) = {.forward = ...};
#define CPU_KERNELS(family) const struct spk_##family##_kernels CPU_NAME(spk_##family)
// Gives a function that several files share its variant's suffix: #define tile_product CPU_NAME(spk_tile_product)
#define CPU_NAME(name) CPU_JOIN(name, SPK_VARIANT)
#define CPU_JOIN(name, variant) CPU_JOIN_EXPANDED(name, variant)
#define CPU_JOIN_EXPANDED(name, variant) name##_##variant

#define ALWAYS_INLINE static inline __attribute__((always_inline))

static inline bool is_nan(real x) { return __builtin_isnan((double)x); }

// Of row n of head h, in a view [B, H, N, ...].
static inline int64_t offset_of(const spi_view *x, int64_t b, int64_t h, int64_t n) {
    return b * x->stride[0] + h * x->stride[1] + n * x->stride[2];
}
static inline real *row_of(const spi_view *x, int64_t b, int64_t h, int64_t n) {
    return (real *)spk_data(x) + offset_of(x, b, h, n);
}

// Below this many elements, starting threads costs more than it saves.
enum { PARALLEL_ELEMENTS = 1 << 14 };

#endif
