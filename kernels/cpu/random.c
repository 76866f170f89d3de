#include "kernels/random.h"

#include "kernels/cpu/real.h"

static void fill(const spk_draw *draw, const spi_view *out) {
    const spi_device_state *state = spi_address(draw->state);
    int64_t count = spi_view_numel(out);
#pragma omp parallel for if (count >= PARALLEL_ELEMENTS / 8)
    for (int64_t i = 0; i < count; i++) {
        ((real *)spk_data(out))[i] =
            REAL_DTYPE == SP_I64 ? (real)spk_random_integer(draw, state, i) : (real)spk_random_real(draw, state, i);
    }
}

CPU_KERNELS(random) = {fill};
