#include "kernels/sort.h"

#include "kernels/webgpu/launch.h"

enum { FIRST_RUN = 64 };

static void argsort(const spi_view *x, bool descending, int64_t count, spi_memory order) {
    const int64_t length = x->size[1], items = spi_view_numel(x);
    spi_memory earlier = {0}, spare = {0};
    for (int64_t run = FIRST_RUN; run == FIRST_RUN || run < 2 * length; run *= 2) {
        const spi_memory later = run >= length ? (spi_memory){0} : spare.buffer ? spare : spk_webgpu_scratch(4 * items);
        LAUNCH_EACH("sort.merge", items, IN_TYPED(spk_webgpu_type(x->dtype), x, x->memory),
                    IN_AS(u32, earlier, earlier), OUT_AS(u32, later, later), OUT_AS(vec2u, order, order),
                    U32(length, length), U32(count, count), U32(run, run), U32(descending, descending),
                    FLAG(REAL, x->dtype == SP_F32));
        spare = earlier, earlier = later;
    }
}

const spk_sort_kernels spk_sort_webgpu = {argsort};
