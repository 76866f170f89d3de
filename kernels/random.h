// Counter-based random numbers. Element i of a draw is a function of the seed, the draw's number and i alone, and both
// devices compute it with the code below.
#ifndef SPOOL_KERNELS_RANDOM_H
#define SPOOL_KERNELS_RANDOM_H

#include <math.h>

#include "kernels/family.h"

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
    uint64_t first, second;
} spk_random_bits;

// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), with the counter (element, draw) and the seed as its key.
SPI_SHARED spk_random_bits spk_philox(uint64_t seed, uint64_t draw, uint64_t element) {
    uint32_t c0 = (uint32_t)element, c1 = (uint32_t)(element >> 32), c2 = (uint32_t)draw, c3 = (uint32_t)(draw >> 32);
    uint32_t key0 = (uint32_t)seed, key1 = (uint32_t)(seed >> 32);
    for (int round = 0; round < 10; round++, key0 += 0x9E3779B9U, key1 += 0xBB67AE85U) {
        uint64_t left = (uint64_t)0xD2511F53U * c0, right = (uint64_t)0xCD9E8D57U * c2;
        c0 = (uint32_t)(right >> 32) ^ c1 ^ key0;
        c1 = (uint32_t)right;
        c2 = (uint32_t)(left >> 32) ^ c3 ^ key1;
        c3 = (uint32_t)left;
    }
    spk_random_bits bits = {(uint64_t)c1 << 32 | c0, (uint64_t)c3 << 32 | c2};
    return bits;
}

// Strictly between 0 and 1, so that its logarithm is finite.
SPI_SHARED double spk_open_unit(uint64_t bits) { return ((double)(bits >> 12) + 0.5) / 4503599627370496.0; }

SPI_SHARED double spk_random_real(const spk_draw *draw, const spi_device_state *state, int64_t i) {
    spk_random_bits bits = spk_philox(state->seed, state->first_draw + draw->draw, (uint64_t)i);
    if (draw->distribution == SPK_UNIFORM) {
        return (double)(bits.first >> (64 - draw->bits)) / (double)((uint64_t)1 << draw->bits);
    }
    double exponential = -log(spk_open_unit(bits.first));
    if (draw->distribution == SPK_GUMBEL) return -log(exponential);
    return sqrt(2 * exponential) * cos(6.283185307179586477 * spk_open_unit(bits.second));  // Box and Muller
}

SPI_SHARED int64_t spk_random_integer(const spk_draw *draw, const spi_device_state *state, int64_t i) {
    if (draw->distribution == SPK_COUNTING) return (int64_t)((uint64_t)draw->low + (uint64_t)i * draw->span);
    spk_random_bits bits = spk_philox(state->seed, state->first_draw + draw->draw, (uint64_t)i);
    // 128 random bits times the span, of which the top 64 remain: no bias that a program could see.
    __uint128_t carry = (__uint128_t)bits.second * draw->span >> 64;
    return (int64_t)((uint64_t)draw->low + (uint64_t)(((__uint128_t)bits.first * draw->span + carry) >> 64));
}

typedef struct spk_random_kernels {
    // `out` is contiguous: i64 for INTEGERS and COUNTING, else f32 or f64.
    void (*fill)(const spk_draw *draw, const spi_view *out);
} spk_random_kernels;

SPK_END

#endif
