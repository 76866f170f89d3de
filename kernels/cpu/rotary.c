#include "kernels/rotary.h"

#include "kernels/cpu/maths.h"

static void rotate(const spk_rotation *rotation, const spi_view *x, const spi_view *out) {
    int64_t tokens = x->size[2], half = rotation->width / 2, kept = x->size[3] - rotation->width;
    // A position's cosines and sines serve all its batches and heads.
    real *table = spk_scratch(SP_CPU, (size_t)(tokens * rotation->width) * sizeof *table);
    if (!table) return;
#pragma omp parallel if (spi_view_numel(x) >= PARALLEL_ELEMENTS)
    {
#pragma omp for
        for (int64_t i = 0; i < half; i++) {
            double frequency = pow(rotation->base, -(double)i / (double)half) * (rotation->inverse ? -1 : 1);
            for (int64_t n = 0; n < tokens; n++) {
                table[2 * n * half + i] = (real)cos(((double)rotation->first + (double)n) * frequency);
                table[(2 * n + 1) * half + i] = (real)sin(((double)rotation->first + (double)n) * frequency);
            }
        }
#pragma omp for collapse(3)
        for (int64_t batch = 0; batch < x->size[0]; batch++) {
            for (int64_t n = 0; n < tokens; n++) {
                for (int64_t head = 0; head < x->size[1]; head++) {
                    const real *from = row_of(x, batch, head, n), *cosine = table + 2 * n * half, *sine = cosine + half;
                    real *to = memcpy(row_of(out, batch, head, n), from, (size_t)kept * sizeof *to);
                    for (int64_t i = 0; i < half; i++) {
                        real a = from[kept + i], b = from[kept + half + i];
                        to[kept + i] = a * cosine[i] - b * sine[i];
                        to[kept + half + i] = a * sine[i] + b * cosine[i];
                    }
                }
            }
        }
    }
}

CPU_KERNELS(rotary) = {rotate};
