// Random fills. The numbers come from the code in random.h, which the CPU runs too.
#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/random.h"

namespace {

__global__ void fill_elements(spk_draw draw, void *out, sp_dtype dtype, int64_t count) {
    auto *state = static_cast<const spi_device_state *>(spi_address(draw.state));
    for (int64_t i = grid_thread(); i < count; i += grid_threads()) {
        if (dtype == SP_I64) {
            static_cast<int64_t *>(out)[i] = spk_random_integer(&draw, state, i);
        } else {
            store_as(out, dtype, i, spk_random_real(&draw, state, i));
        }
    }
}

void fill(const spk_draw *draw, const spi_view *out) {
    int64_t count = spi_view_numel(out);
    launch(fill_elements, grid_for(count, 256), 256, 0, *draw, spk_data(out), out->dtype, count);
}

}  // namespace

const spk_random_kernels spk_random_cuda = {fill};
