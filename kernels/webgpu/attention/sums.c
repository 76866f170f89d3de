#include "kernels/webgpu/attention/sums.h"

spk_sums spk_begin_sums(int64_t count) {
    const bool exact = spi_current_settings()->deterministic;
    const int64_t bytes = count * (exact ? 12 : 4);
    const spi_memory memory = spk_webgpu_scratch(bytes);
    spk_webgpu_zero(memory, bytes);
    return exact ? (spk_sums){.integers = memory, .passes = 2} : (spk_sums){.floats = memory, .passes = 1};
}

void spk_end_sums(spk_sums sums, int64_t first, const spi_view *to, bool accumulate) {
    const int64_t count = spi_view_numel(to), *size = to->size;
    LAUNCH("sums.store", spi_ceil_div(count, 4 * 256), 256, IN(floats, sums.floats),
           IN_AS(u32, integers, sums.integers), OUT(stored, to->memory), STRIDES(stored, to),
           VEC4(size, size[0], size[1], size[2], size[3]), U32(first, first), U32(count, count),
           U32(accumulate, accumulate));
}
