// Philox runs over a batch of counters at a time, which vectorises, and so do the loops that then use its words.
#include "kernels/random.h"

#include "kernels/cpu/real.h"

enum { BATCH = 256 };

typedef uint32_t word_rows[4][BATCH];

ALWAYS_INLINE spk_random_bits bits_at(word_rows words, int i) {
    return (spk_random_bits){{words[0][i], words[1][i], words[2][i], words[3][i]}};
}

// `first` is a multiple of BATCH, so the counters differ in their low words alone.
static void run_philox(uint64_t seed, uint64_t draw, int64_t first, int count, word_rows words) {
    for (int i = 0; i < count; i++) {
        spk_random_bits counter = {
            {(uint32_t)first + i, (uint32_t)(first >> 32), (uint32_t)draw, (uint32_t)(draw >> 32)}};
        spk_random_bits bits = spk_philox_rounds(seed, counter);
        for (int w = 0; w < 4; w++) words[w][i] = bits.word[w];
    }
}

ALWAYS_INLINE void fill_reals(spk_draw draw, spk_distribution distribution, word_rows words, real *out, int count) {
    draw.distribution = distribution;  // as a constant
    for (int i = 0; i < count; i++) {
        out[i] = REAL_DTYPE == SP_F64 ? (real)spk_random_double(&draw, bits_at(words, i))
                                      : (real)spk_random_float(&draw, bits_at(words, i));
    }
}

static void fill_batch(const spk_draw *draw, int64_t first, int count, real *out) {
    const spi_device_state *state = spi_address(draw->state);
    if (REAL_DTYPE == SP_I64) {
        for (int i = 0; i < count; i++) out[i] = (real)spk_random_integer(draw, state, first + i);
        return;
    }
    word_rows words;
    run_philox(state->seed, state->first_draw + draw->draw, first, count, words);
    switch (draw->distribution) {
        case SPK_UNIFORM: fill_reals(*draw, SPK_UNIFORM, words, out, count); break;
        case SPK_NORMAL: fill_reals(*draw, SPK_NORMAL, words, out, count); break;
        default: fill_reals(*draw, SPK_GUMBEL, words, out, count);
    }
}

static void fill(const spk_draw *draw, const spi_view *out) {
    int64_t count = spi_view_numel(out);
#pragma omp parallel for if (count >= PARALLEL_ELEMENTS / 4)
    for (int64_t first = 0; first < count; first += BATCH)
        fill_batch(draw, first, (int)spi_min(BATCH, count - first), (real *)spk_data(out) + first);
}

static void drop(const spk_dropout *dropout, const spi_view *x, spi_memory out) {
    const int64_t count = spi_view_numel(x);
    const uint64_t key = *(const uint64_t *)spi_address(dropout->key);
    const uint32_t last_dropped = dropout->last_dropped;
    const real scale = (real)dropout->scale;
#pragma omp parallel for if (count >= PARALLEL_ELEMENTS)
    for (int64_t first = 0; first < count; first += 4L * BATCH) {
        const int length = (int)spi_min(4L * BATCH, count - first), blocks = (length + 3) / 4;
        const real *from = (const real *)spk_data(x) + first;
        real *to = (real *)spi_address(out) + first;
        word_rows words;
        uint32_t in_order[4 * BATCH];
        run_philox(key, 0, first / 4, blocks, words);
        for (int i = 0; i < blocks; i++) {
            for (int w = 0; w < 4; w++) in_order[4 * i + w] = words[w][i];
        }
        for (int i = 0; i < length; i++) {
            real scaled = from[i] * scale;
            to[i] = in_order[i] > last_dropped ? scaled : 0;
        }
    }
}

CPU_KERNELS(random) = {fill, drop};
