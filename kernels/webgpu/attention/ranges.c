#include "kernels/ranges.h"

#include "kernels/webgpu/launch.h"

static bool is_i64(const spi_view *bound) { return bound && bound->dtype == SP_I64; }

static void make(const spk_key_bounds *b) {
    const int64_t queries = b->ranges->size[1], rows = b->ranges->size[0] * queries;
    LAUNCH_EACH("ranges.make", rows, IN_AS(u32, starts, spk_memory_of(b->start)),
                IN_AS(u32, ends, spk_memory_of(b->end)), STRIDES(starts, b->start), STRIDES(ends, b->end),
                VEC4(is_i64, is_i64(b->start), is_i64(b->end), 0, 0), OUT_AS(vec2i, ranges, b->ranges->memory),
                U32(queries, queries), I32(start, b->all.start), I32(end, b->all.end), I32(reach, b->reach),
                U32(key_block, b->key_block));
}

const spk_ranges_kernels spk_ranges_webgpu = {make};
