// Philox runs over a batch of counters at a time, which vectorises, and so do the loops that then use its words.
#include "kernels/random.h"

#include "kernels/cpu/vector.h"

enum { BATCH = 256 };

typedef uint32_t word_rows[4][BATCH];

ALWAYS_INLINE spk_random_bits bits_at(word_rows words, int i) {
    return (spk_random_bits){{words[0][i], words[1][i], words[2][i], words[3][i]}};
}

#if defined(VECTOR_AVX512) || defined(VECTOR_AVX2)

// spk_philox for whole vectors of elements, from a multiple of BATCH on. A word is the low half of a 64-bit lane, with
// anything above it, so the even and the odd elements go apart.
static void run_philox(uint64_t seed, uint64_t draw, int64_t first, int count, word_rows words) {
    const vector_u64 zero = {0}, pairs = (vector_u64) __builtin_convertvector(vector_lane_numbers(), vector_mask);
    for (int i = 0; i < count; i += LANES) {
        vector_u64 c[2][4];
        UNROLLED for (int odd = 0; odd < 2; odd++) {
            vector_u64 c0 = pairs + (uint64_t)(first + i + odd), c1 = zero + (uint64_t)(first >> 32);
            vector_u64 c2 = zero + draw, c3 = zero + (draw >> 32);
            UNROLLED for (int round = 0; round < SPK_PHILOX_ROUNDS; round++) {
                const vector_u64 left = vector_widening_product(c0, SPK_PHILOX_FACTOR_0);
                const vector_u64 right = vector_widening_product(c2, SPK_PHILOX_FACTOR_2);
                c0 = right >> 32 ^ c1 ^ SPK_PHILOX_KEY_0(seed, round), c1 = right;
                c2 = left >> 32 ^ c3 ^ SPK_PHILOX_KEY_2(seed, round), c3 = left;
            }
            c[odd][0] = c0, c[odd][1] = c1, c[odd][2] = c2, c[odd][3] = c3;
        }
        UNROLLED for (int w = 0; w < 4; w++) {
            const vector_u64 both = (c[0][w] & UINT32_MAX) | c[1][w] << 32;
            memcpy(words[w] + i, &both, sizeof both);
        }
    }
}

#else

static void run_philox(uint64_t seed, uint64_t draw, int64_t first, int count, word_rows words) {
    for (int i = 0; i < count; i++) {
        spk_random_bits bits = spk_philox(seed, draw, (uint64_t)(first + i));
        for (int w = 0; w < 4; w++) words[w][i] = bits.word[w];
    }
}

#endif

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
