// A vector of reals, as wide as the variant's registers. Arithmetic and comparisons are the compiler's own operators;
// this adds what those lack, and is the only file with intrinsics.
#ifndef SPOOL_KERNELS_CPU_VECTOR_H
#define SPOOL_KERNELS_CPU_VECTOR_H

#include "kernels/cpu/maths.h"

#ifdef REAL_IS_FLOAT
typedef int32_t lane_mask;
#else
typedef int64_t lane_mask;
#endif

#if defined(REAL_IS_FLOAT) && defined(__AVX512F__)
#define VECTOR_AVX512
#define VECTOR_BYTES 64
#elif defined(REAL_IS_FLOAT) && defined(__AVX2__)
#define VECTOR_AVX2
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

#if defined(VECTOR_AVX512) || defined(VECTOR_AVX2)
#include <immintrin.h>
#endif

#if defined(VECTOR_AVX512) || defined(__aarch64__)
#define VECTOR_REGISTERS 32
#else
#define VECTOR_REGISTERS 16
#endif

// Before a loop of constant length over an array that must stay in registers.
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif

// Hide a value's origin from the compiler, which then keeps it in a register as written. Left to itself it loads a
// vector again for each use, and trades a loop's few pointers for more counters than there are registers.
#define KEEP_POINTER(x) __asm__("" : "+r"(x))
#ifdef __x86_64__
#define KEEP_VECTOR(x) __asm__("" : "+v"(x))
#else
#define KEEP_VECTOR(x) (void)(x)
#endif

enum { LANES = VECTOR_BYTES / sizeof(real), LINE_REALS = 64 / sizeof(real) };

typedef real vector __attribute__((vector_size(VECTOR_BYTES)));
// What a comparison gives: integers as wide as a real, with all bits set where it holds.
typedef lane_mask vector_mask __attribute__((vector_size(VECTOR_BYTES)));
typedef real unaligned_vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real))));
typedef real quad __attribute__((vector_size(4 * sizeof(real))));
typedef real unaligned_quad __attribute__((vector_size(4 * sizeof(real)), aligned(sizeof(real))));

// Taking zero away, unlike adding it, changes no value, so only the broadcast is left.
ALWAYS_INLINE vector vector_of(real x) { return x - (vector){0}; }
ALWAYS_INLINE vector vector_load(const real *from) { return *(const unaligned_vector *)from; }
ALWAYS_INLINE void vector_store(real *to, vector x) { *(unaligned_vector *)to = x; }

// A store past the caches, which spares reading a line that is about to be overwritten whole. `to` is aligned to a
// vector. Other threads may read it once this one has called finish_streams.
ALWAYS_INLINE void vector_stream(real *to, vector x) {
#if defined(VECTOR_AVX512)
    _mm512_stream_ps(to, x);
#elif defined(VECTOR_AVX2)
    _mm256_stream_ps(to, x);
#else
    vector_store(to, x);
#endif
}

ALWAYS_INLINE void finish_streams(void) {
#if defined(VECTOR_AVX512) || defined(VECTOR_AVX2)
    _mm_sfence();
#endif
}

ALWAYS_INLINE vector vector_where(vector_mask mask, vector yes, vector no) {
    return (vector)((mask & (vector_mask)yes) | (~mask & (vector_mask)no));
}

// 0, 1, 2, ...
ALWAYS_INLINE vector vector_lane_numbers(void) {
    static const real numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return vector_load(numbers);
}

// True in the first `count` lanes. Here and below, a count may be negative or more than LANES.
ALWAYS_INLINE vector_mask vector_first_lanes(int64_t count) { return vector_lane_numbers() < (real)count; }

// Bit i is set where lane i is true.
ALWAYS_INLINE uint32_t vector_bits(vector_mask mask) {
#if defined(VECTOR_AVX512)
    return _mm512_movepi32_mask((__m512i)mask);
#elif defined(VECTOR_AVX2)
    return (uint32_t)_mm256_movemask_ps((__m256)mask);
#else
    uint32_t bits = 0;
    for (int lane = 0; lane < LANES; lane++) bits |= (uint32_t)mask[lane] & (1U << lane);
    return bits;
#endif
}

// The first `count` lanes, and zeros. Memory past them is not touched.
ALWAYS_INLINE vector vector_load_first(const real *from, int64_t count) {
#if defined(VECTOR_AVX512)
    return _mm512_maskz_loadu_ps((__mmask16)vector_bits(vector_first_lanes(count)), from);
#elif defined(VECTOR_AVX2)
    return _mm256_maskload_ps(from, (__m256i)vector_first_lanes(count));
#else
    vector x = {0};
    UNROLLED for (int lane = 0; lane < LANES; lane++) x[lane] = lane < count ? from[lane] : 0;
    return x;
#endif
}

ALWAYS_INLINE void vector_store_first(real *to, vector x, int64_t count) {
#if defined(VECTOR_AVX512)
    _mm512_mask_storeu_ps(to, (__mmask16)vector_bits(vector_first_lanes(count)), x);
#elif defined(VECTOR_AVX2)
    _mm256_maskstore_ps(to, (__m256i)vector_first_lanes(count), x);
#else
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        if (lane < count) to[lane] = x[lane];
    }
#endif
}

// These two give b where either is NaN.
ALWAYS_INLINE vector vector_max(vector a, vector b) {
#if defined(VECTOR_AVX512)
    return _mm512_max_ps(a, b);
#elif defined(VECTOR_AVX2)
    return _mm256_max_ps(a, b);
#else
    return vector_where(a > b, a, b);
#endif
}

ALWAYS_INLINE vector vector_min(vector a, vector b) {
#if defined(VECTOR_AVX512)
    return _mm512_min_ps(a, b);
#elif defined(VECTOR_AVX2)
    return _mm256_min_ps(a, b);
#else
    return vector_where(a < b, a, b);
#endif
}

ALWAYS_INLINE vector vector_exp(vector x) {
    real lanes[LANES];
    vector_store(lanes, x);
#ifdef __clang__  // which would unroll the loop first, and then leave it scalar
#pragma clang loop unroll(disable)
#else
#pragma omp simd
#endif
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = spk_exp(lanes[lane]);
    return vector_load(lanes);
}

// Of positive, normal and finite lanes; the others give any value.
ALWAYS_INLINE vector vector_log(vector x) {
#ifdef REAL_IS_FLOAT
    // x = 2^n m, with m within a factor of sqrt(2) of 1, and log m = 2 atanh((m - 1) / (m + 1)).
    const vector_mask n = ((vector_mask)x - 0x3F3504F3) >> 23;
    const vector m = (vector)((vector_mask)x - n * (1 << 23)), s = (m - 1) / (m + 1), z = s * s;
    const vector series = 2 + z * (2.0F / 3 + z * (2.0F / 5 + z * (2.0F / 7 + z * (2.0F / 9))));
    return __builtin_convertvector(n, vector) * 0.693147181F + s * series;
#else
    for (int lane = 0; lane < LANES; lane++) x[lane] = log(x[lane]);
    return x;
#endif
}

#if defined(VECTOR_AVX512) || defined(VECTOR_AVX2)

typedef uint64_t vector_u64 __attribute__((vector_size(VECTOR_BYTES)));

// The whole products of the lanes' low 32 bits.
ALWAYS_INLINE vector_u64 vector_widening_product(vector_u64 x, uint32_t factor) {
#ifdef VECTOR_AVX512
    return (vector_u64)_mm512_mul_epu32((__m512i)x, _mm512_set1_epi64(factor));
#else
    return (vector_u64)_mm256_mul_epu32((__m256i)x, _mm256_set1_epi64x(factor));
#endif
}

#endif

// ---- Across the lanes ----

#if defined(VECTOR_AVX512) || defined(VECTOR_AVX2)

// The lanes, folded down to eight.
ALWAYS_INLINE __m256 vector_fold(vector x, bool by_max) {
#ifdef VECTOR_AVX512
    __m256 low = _mm512_castps512_ps256(x), high = _mm512_extractf32x8_ps(x, 1);
    return by_max ? _mm256_max_ps(low, high) : _mm256_add_ps(low, high);
#else
    (void)by_max;
    return x;
#endif
}

ALWAYS_INLINE real vector_sum(vector x) {
    __m256 eight = vector_fold(x, false);
    __m128 four = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

ALWAYS_INLINE int64_t vector_sum_integers(vector_mask x) {
#ifdef VECTOR_AVX512
    return _mm512_reduce_add_epi32((__m512i)x);
#else
    __m128i four = _mm_add_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
    __m128i two = _mm_add_epi32(four, _mm_shuffle_epi32(four, 0x4E));
    return _mm_cvtsi128_si32(_mm_add_epi32(two, _mm_shuffle_epi32(two, 0xB1)));
#endif
}

// Of lanes that hold no NaN.
ALWAYS_INLINE real vector_largest(vector x) {
    __m256 eight = vector_fold(x, true);
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_max_ps(two, _mm_movehdup_ps(two))[0];
}

// The sums of four vectors, which share their shuffles. Each is added in the same order, whichever place it has.
ALWAYS_INLINE void vector_sum_four(const vector x[4], quad *sums) {
    __m256 a = vector_fold(x[0], false), b = vector_fold(x[1], false);
    __m256 c = vector_fold(x[2], false), d = vector_fold(x[3], false);
    __m256 ab = _mm256_blend_ps(a, b, 0xAA) + _mm256_permute_ps(_mm256_blend_ps(b, a, 0xAA), 0xB1);
    __m256 cd = _mm256_blend_ps(c, d, 0xAA) + _mm256_permute_ps(_mm256_blend_ps(d, c, 0xAA), 0xB1);
    __m256 all = _mm256_blend_ps(ab, cd, 0xCC) + _mm256_shuffle_ps(ab, cd, 0x4E);
    *sums = _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
}

#ifdef VECTOR_AVX512
#define WIDE(name) _mm512_##name##_ps
#else
#define WIDE(name) _mm256_##name##_ps
#endif

// Lane i of each quad is the sum of that quad of x[i].
ALWAYS_INLINE vector vector_sum_quads(const vector x[4]) {
    const vector ab = WIDE(unpacklo)(x[0], x[1]) + WIDE(unpackhi)(x[0], x[1]);
    const vector cd = WIDE(unpacklo)(x[2], x[3]) + WIDE(unpackhi)(x[2], x[3]);
    return WIDE(shuffle)(ab, cd, 0x44) + WIDE(shuffle)(ab, cd, 0xEE);
}

// Lane i is the sum of x[i].
ALWAYS_INLINE vector vector_sum_each(const vector x[LANES]) {
    const vector a = vector_sum_quads(x), b = vector_sum_quads(x + 4);
#ifdef VECTOR_AVX512
    const vector c = vector_sum_quads(x + 8), d = vector_sum_quads(x + 12);
    const vector ab = _mm512_shuffle_f32x4(a, b, 0x44) + _mm512_shuffle_f32x4(a, b, 0xEE);
    const vector cd = _mm512_shuffle_f32x4(c, d, 0x44) + _mm512_shuffle_f32x4(c, d, 0xEE);
    return _mm512_shuffle_f32x4(ab, cd, 0x88) + _mm512_shuffle_f32x4(ab, cd, 0xDD);
#else
    return _mm256_permute2f128_ps(a, b, 0x20) + _mm256_permute2f128_ps(a, b, 0x31);
#endif
}

enum { SQUARE = 8 };

// to[j][i] = from[i][j], for SQUARE rows and columns.
ALWAYS_INLINE void transpose_square(real *to, int64_t to_row, const real *from, int64_t from_row) {
    UNROLLED for (int64_t j = 0; j < SQUARE; j += 4) {
        __m256 x[4];  // four columns of rows i and i + 4
        UNROLLED for (int64_t i = 0; i < 4; i++) {
            __m256 low = _mm256_castps128_ps256(_mm_loadu_ps(from + i * from_row + j));
            x[i] = _mm256_insertf128_ps(low, _mm_loadu_ps(from + (i + 4) * from_row + j), 1);
        }
        __m256 a = _mm256_unpacklo_ps(x[0], x[1]), b = _mm256_unpacklo_ps(x[2], x[3]);
        __m256 c = _mm256_unpackhi_ps(x[0], x[1]), d = _mm256_unpackhi_ps(x[2], x[3]);
        _mm256_storeu_ps(to + j * to_row, _mm256_shuffle_ps(a, b, 0x44));
        _mm256_storeu_ps(to + (j + 1) * to_row, _mm256_shuffle_ps(a, b, 0xEE));
        _mm256_storeu_ps(to + (j + 2) * to_row, _mm256_shuffle_ps(c, d, 0x44));
        _mm256_storeu_ps(to + (j + 3) * to_row, _mm256_shuffle_ps(c, d, 0xEE));
    }
}

#else

ALWAYS_INLINE real vector_sum(vector x) {
    real sum = x[0];
    for (int lane = 1; lane < LANES; lane++) sum += x[lane];
    return sum;
}

ALWAYS_INLINE int64_t vector_sum_integers(vector_mask x) {
    int64_t sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += x[lane];
    return sum;
}

ALWAYS_INLINE real vector_largest(vector x) {
    real largest = x[0];
    for (int lane = 1; lane < LANES; lane++) largest = x[lane] > largest ? x[lane] : largest;
    return largest;
}

ALWAYS_INLINE void vector_sum_four(const vector x[4], quad *sums) {
    *sums = (quad){x[0][0], x[1][0], x[2][0], x[3][0]};
    UNROLLED for (int lane = 1; lane < LANES; lane++) *sums += (quad){x[0][lane], x[1][lane], x[2][lane], x[3][lane]};
}

ALWAYS_INLINE vector vector_sum_each(const vector x[LANES]) {
    vector sums = {0};
    UNROLLED for (int lane = 0; lane < LANES; lane++) sums[lane] = vector_sum(x[lane]);
    return sums;
}

enum { SQUARE = 4 };

ALWAYS_INLINE void transpose_square(real *restrict to, int64_t to_row, const real *restrict from, int64_t from_row) {
    for (int64_t j = 0; j < SQUARE; j++) {
        for (int64_t i = 0; i < SQUARE; i++) to[j * to_row + i] = from[i * from_row + j];
    }
}

#endif

// to [columns, rows] = from [rows, columns], transposed.
static inline void transpose(real *to, int64_t to_row, const real *from, int64_t from_row, int64_t rows,
                             int64_t columns) {
    if (rows < SQUARE || columns < SQUARE) {
        for (int64_t i = 0; i < rows; i++) {
            for (int64_t j = 0; j < columns; j++) to[j * to_row + i] = from[i * from_row + j];
        }
        return;
    }
    // Whole cache lines are read and written together. The last squares overlap those before them.
    enum { SIDE = 2 * SQUARE };
    for (int64_t first_i = 0; first_i < rows; first_i += SIDE) {
        for (int64_t first_j = 0; first_j < columns; first_j += SIDE) {
            for (int64_t next_i = first_i; next_i < spi_min(first_i + SIDE, rows); next_i += SQUARE) {
                for (int64_t next_j = first_j; next_j < spi_min(first_j + SIDE, columns); next_j += SQUARE) {
                    int64_t i = spi_min(next_i, rows - SQUARE), j = spi_min(next_j, columns - SQUARE);
                    transpose_square(to + j * to_row + i, to_row, from + i * from_row + j, from_row);
                }
            }
        }
    }
}

// to = exp(scores - largest), over whole vectors. Returns the sum.
ALWAYS_INLINE real exponentiate(real *to, const real *scores, int64_t count, real largest) {
    vector sum = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        const vector x = vector_exp(vector_load(scores + i) - largest);
        vector_store(to + i, x);
        sum += x;
    }
    return vector_sum(sum);
}

#endif
