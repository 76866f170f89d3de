// Counter-based random numbers. Element i of a draw is a function of the seed, the draw's number and i alone, and both
// devices compute it with the code below.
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

SPI_SHARED uint32_t spk_high_product(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
    return __umulhi(a, b);  // nvcc makes two instructions of the line below
#else
    return (uint32_t)((uint64_t)a * b >> 32);
#endif
}

// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), with the seed as its key.
SPI_SHARED spk_random_bits spk_philox_rounds(uint64_t seed, spk_random_bits counter) {
    uint32_t c0 = counter.word[0], c1 = counter.word[1], c2 = counter.word[2], c3 = counter.word[3];
    uint32_t key0 = (uint32_t)seed, key1 = (uint32_t)(seed >> 32);
#ifndef __CUDACC__
#pragma GCC unroll 10
#endif
    for (int round = 0; round < 10; round++, key0 += 0x9E3779B9U, key1 += 0xBB67AE85U) {
        uint32_t left = spk_high_product(0xD2511F53U, c0) ^ c3 ^ key1,
                 right = spk_high_product(0xCD9E8D57U, c2) ^ c1 ^ key0;
        c1 = 0xCD9E8D57U * c2;
        c3 = 0xD2511F53U * c0;
        c0 = right;
        c2 = left;
    }
    spk_random_bits bits = {{c0, c1, c2, c3}};
    return bits;
}

SPI_SHARED spk_random_bits spk_philox(uint64_t seed, uint64_t draw, uint64_t element) {
    spk_random_bits counter = {{(uint32_t)element, (uint32_t)(element >> 32), (uint32_t)draw, (uint32_t)(draw >> 32)}};
    return spk_philox_rounds(seed, counter);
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
    float fine = (float)(int32_t)((low ^ flip) >> 11 | 1);
    return spk_fma(fine, 0x1p-21F, (float)((int32_t)(high ^ flip) - offset)) * 0x1p-32F;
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
    return sqrtf(2 * exponential) * (angle * SPK_SINC(float, spk_fma, square));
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
