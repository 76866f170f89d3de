// Random numbers on the host (SplitMix64), for generating and augmenting puzzles.
#ifndef SUDOKU_RNG_H
#define SUDOKU_RNG_H

#include <stdint.h>

typedef struct {
    uint64_t state;
} rng;

static inline uint64_t rng_next(rng *generator) {
    uint64_t z = generator->state += 0x9E3779B97F4A7C15U;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9U;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBU;
    return z ^ (z >> 31);
}

// One of a seed's independent streams. A stream for each piece of work makes results independent of the threads.
static inline rng rng_new(uint64_t seed, uint64_t stream) {
    rng mixer = {seed};
    mixer.state = rng_next(&mixer) ^ stream;
    return (rng){rng_next(&mixer)};
}

// In [0, 1).
static inline double rng_uniform(rng *generator) { return (double)(rng_next(generator) >> 11) * 0x1p-53; }

// From 0 to limit - 1.
static inline int64_t rng_below(rng *generator, int64_t limit) {
    return (int64_t)(rng_uniform(generator) * (double)limit);
}

// Fills `order` with 0 to count - 1, shuffled.
static inline void rng_permutation(rng *generator, uint8_t *order, int count) {
    for (int i = 0; i < count; i++) {
        const int64_t other = rng_below(generator, i + 1);
        order[i] = (uint8_t)i;
        order[i] = order[other];
        order[other] = (uint8_t)i;
    }
}

#endif
