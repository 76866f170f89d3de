#include "kernels/rotary.h"

#include "kernels/cpu/maths.h"

static double frequency_of(const spk_rotation *rotation, int64_t pair) {
    const spi_view *given = rotation->frequencies;
    if (!given) return pow(rotation->base, -2 * (double)pair / (double)rotation->width);
    return given->dtype == SP_F64 ? ((const double *)spk_data(given))[pair] : ((const float *)spk_data(given))[pair];
}

// Pair i is features i * step and i * step + gap. `cosine` is followed by the sines.
ALWAYS_INLINE void rotate_row(real *to, const real *from, const real *cosine, int64_t half, int64_t step, int64_t gap) {
    for (int64_t i = 0; i < half; i++) {
        real a = from[i * step], b = from[i * step + gap], sine = cosine[half + i];
        to[i * step] = a * cosine[i] - b * sine;
        to[i * step + gap] = a * sine + b * cosine[i];
    }
}

static void rotate(const spk_rotation *rotation, const spi_view *x, const spi_view *out) {
    const int64_t tokens = x->size[2], half = rotation->width / 2, kept = x->size[3] - rotation->width;
    const int64_t *positions = rotation->positions ? spk_data(rotation->positions) : NULL;
    // A position's cosines and sines serve all its heads, and all batches unless each has its own.
    const int64_t rows = positions ? spi_view_numel(rotation->positions) : tokens;
    const int64_t batch_rows = rows > tokens ? tokens : 0;
    real *table = spk_scratch(SP_CPU, (size_t)(rows * rotation->width) * sizeof *table);
    if (!table) return;
#pragma omp parallel if (spi_view_numel(x) >= PARALLEL_ELEMENTS)
    {
#pragma omp for
        for (int64_t i = 0; i < half; i++) {
            double frequency = frequency_of(rotation, i) * (rotation->inverse ? -1 : 1);
            for (int64_t n = 0; n < rows; n++) {
                double angle = ((double)rotation->first + (double)(positions ? positions[n] : n)) * frequency;
                table[2 * n * half + i] = (real)cos(angle);
                table[(2 * n + 1) * half + i] = (real)sin(angle);
            }
        }
#pragma omp for collapse(3)
        for (int64_t batch = 0; batch < x->size[0]; batch++) {
            for (int64_t n = 0; n < tokens; n++) {
                for (int64_t head = 0; head < x->size[1]; head++) {
                    const real *from = row_of(x, batch, head, n), *cosine = table + 2 * (batch * batch_rows + n) * half;
                    real *to = memcpy(row_of(out, batch, head, n), from, (size_t)kept * sizeof *to);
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
