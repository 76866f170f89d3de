// Counter-based random numbers. Element i of a draw is a function of the seed, the draw's number and i alone, and the
// CPU and CUDA compute it with the code below.
#ifndef SPOOL_KERNELS_RANDOM_H
#define SPOOL_KERNELS_RANDOM_H

#include <math.h>

#include "kernels/family.h"
#include "kernels/series.h"

SPK_BEGIN

typedef enum { SPK_UNIFORM, SPK_NORMAL, SPK_GUMBEL, SPK_INTEGERS, SPK_COUNTING } spk_distribution;

typedef struct {
    spk_distribution distribution;
    spi_memory state;  // the spi_device_state
    uint64_t draw;     // counted from its first_draw
    int bits;          // UNIFORM: the result is a multiple of 2^-bits, so that rounding cannot make it 1
    int64_t low;       // INTEGERS: low .. low + span - 1.  COUNTING, which is not random: low + i * span
    uint64_t span;
} spk_draw;

typedef struct {
    uint32_t word[4];
} spk_random_bits;

// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).
#define SPK_PHILOX_FACTOR_0 0xD2511F53U
#define SPK_PHILOX_FACTOR_2 0xCD9E8D57U
#define SPK_PHILOX_KEY_0(seed, round) ((uint32_t)(seed) + 0x9E3779B9U * (uint32_t)(round))
#define SPK_PHILOX_KEY_2(seed, round) ((uint32_t)((seed) >> 32) + 0xBB67AE85U * (uint32_t)(round))
enum { SPK_PHILOX_ROUNDS = 10 };

SPI_SHARED uint32_t spk_high_product(uint32_t a, uint32_t b, uint32_t *low) {
#ifdef __CUDA_ARCH__  // nvcc spends needless additions on a 64-bit product
    *low = a * b;
    return __umulhi(a, b);
#else
    uint64_t product = (uint64_t)a * b;
    *low = (uint32_t)product;
    return (uint32_t)(product >> 32);
#endif
}

// The counter is (element, draw), and the seed is the key.
SPI_SHARED spk_random_bits spk_philox(uint64_t seed, uint64_t draw, uint64_t element) {
    uint32_t c0 = (uint32_t)element, c1 = (uint32_t)(element >> 32), c2 = (uint32_t)draw, c3 = (uint32_t)(draw >> 32);
    for (int round = 0; round < SPK_PHILOX_ROUNDS; round++) {
        uint32_t mixed0 = c1 ^ SPK_PHILOX_KEY_0(seed, round), mixed2 = c3 ^ SPK_PHILOX_KEY_2(seed, round);
        mixed0 ^= spk_high_product(SPK_PHILOX_FACTOR_2, c2, &c1);
        c2 = mixed2 ^ spk_high_product(SPK_PHILOX_FACTOR_0, c0, &c3);
        c0 = mixed0;
    }
    spk_random_bits bits = {{c0, c1, c2, c3}};
    return bits;
}

SPI_SHARED spk_random_bits spk_bits_of(const spk_draw *draw, const spi_device_state *state, int64_t i) {
    return spk_philox(state->seed, state->first_draw + draw->draw, (uint64_t)i);
}

SPI_SHARED uint64_t spk_half_of(spk_random_bits bits, int64_t half) {
    return (uint64_t)bits.word[2 * half + 1] << 32 | bits.word[2 * half];
}

// Strictly between 0 and 1, so that its logarithm is finite.
SPI_SHARED double spk_open_unit(uint64_t bits) { return ((double)(bits >> 12) + 0.5) / 4503599627370496.0; }

SPI_SHARED double spk_random_double(const spk_draw *draw, spk_random_bits bits) {
    uint64_t first = spk_half_of(bits, 0), second = spk_half_of(bits, 1);
    if (draw->distribution == SPK_UNIFORM) {
        return (double)(first >> (64 - draw->bits)) / (double)((uint64_t)1 << draw->bits);
    }
    double exponential = -log(spk_open_unit(first));
    if (draw->distribution == SPK_GUMBEL) return -log(exponential);
    return sqrt(2 * exponential) * cos(6.283185307179586477 * spk_open_unit(second));  // Box and Muller
}

// The lesser of u and 1 - u, for the open unit u of two words, minus offset / 2^32. Whatever cancels does so in
// integers.
SPI_SHARED float spk_folded_unit(uint32_t low, uint32_t high, int32_t offset) {
    uint32_t flip = (uint32_t)((int32_t)high >> 31);
    // 2^23 plus the top 21 bits, made odd. A GPU has fewer units that convert than that multiply.
    uint32_t bits = (((low ^ flip) | 0x800) >> 11) + 0x4B000000;
    float fine = 0;
    memcpy(&fine, &bits, sizeof fine);
    return spk_fma((float)((int32_t)(high ^ flip) - offset), 0x1p-32F, spk_fma(fine, 0x1p-53F, -0x1p-30F));
}

// sqrtf of a number that is far from 0 and infinity, without the GPU's branch for those.
SPI_SHARED float spk_ordinary_root(float x) {
#ifdef __CUDA_ARCH__
    float inverse;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
    float root = __fmul_rn(x, inverse);
    return fmaf(fmaf(-root, root, x), 0.5F * inverse, root);
#else
    return sqrtf(x);
#endif
}

// The same numbers to a few roundings, in f32 throughout.
SPI_SHARED float spk_random_float(const spk_draw *draw, spk_random_bits bits) {
    if (draw->distribution == SPK_UNIFORM) {
        return (float)(int32_t)(bits.word[1] >> (32 - draw->bits) << (24 - draw->bits)) * 0x1p-24F;
    }
    bool is_high = bits.word[1] >> 31;
    float folded = spk_folded_unit(bits.word[0], bits.word[1], 0);
    spk_scaled unit = spk_split(is_high ? 1 - folded : folded);
    unit.fraction = is_high && unit.exponent == 0 ? -folded : unit.fraction;  // of which 1 - folded has lost digits
    float exponential = -spk_log_of(unit);
    if (draw->distribution == SPK_GUMBEL) return -spk_log_of(spk_split(exponential));
    float angle = -6.28318531F * spk_folded_unit(bits.word[2], bits.word[3], 1 << 30);  // cos(a) = sin(pi / 2 - a)
    float square = angle * angle;
    return spk_ordinary_root(2 * exponential) * (angle * SPK_SINC(float, spk_fma, square));
}

SPI_SHARED int64_t spk_random_integer(const spk_draw *draw, const spi_device_state *state, int64_t i) {
    if (draw->distribution == SPK_COUNTING) return (int64_t)((uint64_t)draw->low + (uint64_t)i * draw->span);
    spk_random_bits bits = spk_bits_of(draw, state, i);
    // 128 random bits times the span, of which the top 64 remain: no bias that a program could see.
    __uint128_t carry = (__uint128_t)spk_half_of(bits, 1) * draw->span >> 64;
    return (int64_t)((uint64_t)draw->low + (uint64_t)(((__uint128_t)spk_half_of(bits, 0) * draw->span + carry) >> 64));
}

// Element i is kept, and scaled, if word i % 4 of spk_philox(key, 0, i / 4) is above `last_dropped`. A backward pass
// finds the mask again from the key.
typedef struct {
    spi_memory key;  // one random i64
    uint32_t last_dropped;
    double scale;
} spk_dropout;

typedef struct spk_random_kernels {
    // `out` is contiguous: i64 for INTEGERS and COUNTING, else f32 or f64.
    void (*fill)(const spk_draw *draw, const spi_view *out);
    // x and `out` are contiguous floats of one dtype.
    void (*drop)(const spk_dropout *dropout, const spi_view *x, spi_memory out);
} spk_random_kernels;

SPK_END

#endif
