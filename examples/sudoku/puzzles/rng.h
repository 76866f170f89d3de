// Random numbers on the host (SplitMix64), for making and disguising puzzles.
#ifndef SUDOKU_RNG_H
#define SUDOKU_RNG_H

#include <stdint.h>

typedef struct {
    uint64_t state;
} dice;

static inline uint64_t dice_roll(dice *d) {
    uint64_t z = d->state += 0x9E3779B97F4A7C15U;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9U;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBU;
    return z ^ (z >> 31);
}

// One of a seed's independent streams. A stream for each piece of work makes results independent of the threads.
static inline dice dice_new(uint64_t seed, uint64_t stream) {
    dice mixer = {seed};
    mixer.state = dice_roll(&mixer) ^ stream;
    return (dice){dice_roll(&mixer)};
}

// In [0, 1).
static inline double dice_uniform(dice *d) { return (double)(dice_roll(d) >> 11) * 0x1p-53; }

// From 0 to limit - 1.
static inline int64_t dice_below(dice *d, int64_t limit) { return (int64_t)(dice_uniform(d) * (double)limit); }

// Fills `order` with 0 to count - 1, shuffled.
static inline void dice_permutation(dice *d, uint8_t *order, int count) {
    for (int i = 0; i < count; i++) {
        const int64_t other = dice_below(d, i + 1);
        order[i] = (uint8_t)i;
        order[i] = order[other];
        order[other] = (uint8_t)i;
    }
}

#endif
