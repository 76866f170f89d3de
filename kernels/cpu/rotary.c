#include "kernels/rotary.h"

#include "kernels/cpu/maths.h"

static double frequency_of(const spk_rotation *rotation, int64_t pair) {
    const spi_view *given = rotation->frequencies;
    if (!given) return pow(rotation->base, -2 * (double)pair / (double)rotation->width);
    return given->dtype == SP_F64 ? ((const double *)spk_data(given))[pair] : ((const float *)spk_data(given))[pair];
}

// Pair i is features i * step and i * step + gap. `cosine` is followed by the sines.
ALWAYS_INLINE void rotate_row(real *to, const real *from, const real *cosine, int64_t half, int64_t step, int64_t gap) {
#pragma omp simd
    for (int64_t i = 0; i < half; i++) {
        real a = from[i * step], b = from[i * step + gap], sine = cosine[half + i];
        to[i * step] = a * cosine[i] - b * sine;
        to[i * step + gap] = a * sine + b * cosine[i];
    }
}

// Fills a row of the table: cosines, and then sines.
static void find_turns(real *cosine, const double *frequencies, int64_t half, double position, double fastest) {
    real *sine = cosine + half;
    if (is_near_angle(position * fastest)) {
#pragma omp simd
        for (int64_t i = 0; i < half; i++) {
            cosine[i] = sin_of_reduced(reduced_angle(position * frequencies[i], 0.5));
            sine[i] = sin_of_reduced(reduced_angle(position * frequencies[i], 0));
        }
        return;
    }
    for (int64_t i = 0; i < half; i++)
        cosine[i] = (real)cos(position * frequencies[i]), sine[i] = (real)sin(position * frequencies[i]);
}

static void rotate(const spk_rotation *rotation, const spi_view *x, const spi_view *out) {
    const int64_t tokens = x->size[2], half = rotation->width / 2, kept = x->size[3] - rotation->width;
    const int64_t *positions = rotation->positions ? spk_data(rotation->positions) : NULL;
    // A position's cosines and sines serve all its heads, and all batches unless each has its own.
    const int64_t rows = positions ? spi_view_numel(rotation->positions) : tokens;
    const int64_t batch_rows = rows > tokens ? tokens : 0;
    real *table = spk_scratch(SP_CPU, (size_t)(rows * rotation->width) * sizeof *table);
    double *frequencies = spk_scratch(SP_CPU, (size_t)half * sizeof *frequencies), fastest = 0;
    if (!table || !frequencies) return;
    for (int64_t i = 0; i < half; i++) {
        frequencies[i] = frequency_of(rotation, i) * (rotation->inverse ? -1 : 1);
        fastest = fmax(fastest, fabs(frequencies[i]));
    }
#pragma omp parallel if (spi_view_numel(x) >= PARALLEL_ELEMENTS)
    {
#pragma omp for
        for (int64_t n = 0; n < rows; n++) {
            const double position = (double)rotation->first + (double)(positions ? positions[n] : n);
            find_turns(table + 2 * n * half, frequencies, half, position, fastest);
        }
#pragma omp for collapse(3)
        for (int64_t batch = 0; batch < x->size[0]; batch++) {
            for (int64_t n = 0; n < tokens; n++) {
                for (int64_t head = 0; head < x->size[1]; head++) {
                    const real *from = row_of(x, batch, head, n), *cosine = table + 2 * (batch * batch_rows + n) * half;
                    real *to = row_of(out, batch, head, n);
                    if (kept) memcpy(to, from, (size_t)kept * sizeof *to);
                    if (rotation->interleaved) {
                        rotate_row(to + kept, from + kept, cosine, half, 2, 1);
                    } else {
                        rotate_row(to + kept, from + kept, cosine, half, 1, half);
                    }
                }
            }
        }
    }
}

CPU_KERNELS(rotary) = {rotate};
