#include "kernels/webgpu/attention/tiles.h"

static int shared_bytes(const spk_tiling *t) {
    return (spk_tile_rows(t) + spk_tile_side(t)) * (t->lanes + 2) * 16 + t->teams * t->lanes * 16;
}

void spk_plan_tiles(spk_tiling *t, int64_t most_rows) {
    t->group = t->heads_in_turn ? 1 : t->q->size[1] / t->k->size[1];
    t->run = t->index ? t->group : t->group * t->q->size[2];
    t->slots = t->index ? t->index->size[2] * t->key_block : t->k->size[2];
    t->vectors = spk_has_vector_rows(t->q) && spk_has_vector_rows(t->k) && spk_has_vector_rows(t->v) &&
                 spk_has_vector_rows(t->dout) && spk_has_vector_rows(t->result);

    // Sides of 64 do more for each byte that they stage. Those of 32 pad less, and let more workgroups of few rows wait
    // for their keys at once.
    const int64_t rows = spi_max(spi_min(t->run, most_rows), 1);
    const bool wide = rows > 16 && 4 * spi_round_up(t->slots, 64) < 5 * spi_round_up(t->slots, 32);
    t->lanes = wide && spi_webgpu.shared_bytes >= 32 << 10 ? 16 : 8;
    t->own = (int)spi_min(spi_ceil_div(rows, 4), 4);
    for (t->teams = t->lanes; t->teams > 4; t->teams /= 2) {
        if (spk_tile_rows(t) < 2 * rows && shared_bytes(t) <= spi_webgpu.shared_bytes) break;
    }
    // A software adapter takes seconds to compile each shape, so it gets one small one.
    if (spi_webgpu.is_software) t->lanes = t->teams = 8, t->own = 1;
    t->tiles = spi_product(t->k->size, 2) * (t->index ? t->q->size[2] : 1) * spi_ceil_div(t->run, spk_tile_rows(t));
}

int64_t spk_count_parts(const spk_tiling *t, int64_t groups, int64_t passes) {
    enum { BUSY_THREADS = 1 << 17, LEAST_SLOTS = 256 };
    if (!spi_webgpu.is_software)
        return spi_max(spi_min(BUSY_THREADS / (groups * t->teams * t->lanes), t->slots / LEAST_SLOTS), 1);
    // This bounds the rounds of a thread's loops: see spk_limit_in_software.
    const int64_t widths = t->k->size[3] + (t->v ? t->v->size[3] : 0);
    return spi_ceil_div(t->slots * passes * (widths + 64) / 8, 60000);
}

spk_slices spk_slice_columns(const spk_tiling *t, int64_t width) {
    const int64_t chunks = spi_ceil_div(width, spk_tile_side(t)), most = 16 / t->own;
    if (spi_webgpu.is_software) return (spk_slices){chunks, 1};
    const int64_t count = spi_ceil_div(chunks, spi_min(most, 8));
    return (spk_slices){count, spi_ceil_div(chunks, count)};
}

spi_view spk_as_heads(const spi_view *x) {
    spi_view heads = *x;
    heads.ndim = 4;
    heads.size[1] = x->ndim == 4 ? x->size[2] : 1, heads.stride[1] = x->ndim == 4 ? x->stride[2] : 0;
    heads.size[2] = x->size[1], heads.stride[2] = x->stride[1];
    heads.size[3] = x->size[x->ndim - 1], heads.stride[3] = 1;
    return heads;
}

void spk_launch_tiles(const char *kernel, const spk_tiling *t, int64_t groups, int64_t parts, spk_argument own) {
    const char *element = t->vectors ? "vec4f" : "f32";
    const int64_t queries = t->q->size[2], keys = t->k->size[2];
    LAUNCH(kernel, groups * parts, t->teams * t->lanes, own, CONST(LANES, t->lanes), CONST(OWN, t->own),
           CONST(UNROLL, spi_webgpu.is_software ? 1 : 4), FLAG(VECTORS, t->vectors), IN_TYPED(element, q, t->q->memory),
           IN_TYPED(element, k, t->k->memory), IN_TYPED(element, v, spk_memory_of(t->v)),
           IN_TYPED(element, dout, spk_memory_of(t->dout)), OUT_TYPED(element, result, spk_memory_of(t->result)),
           STRIDES(q, t->q), STRIDES(k, t->k), STRIDES(v, t->v), STRIDES(dout, t->dout), STRIDES(result, t->result),
           IN_AS(i32, index, spk_memory_of(t->index)),
           OPTIONAL(IN_AS, vec2i, ranges, spk_memory_of(t->ranges), t->q->memory), U32(kv_heads, t->k->size[1]),
           U32(group_heads, t->group), U32(queries, queries), U32(keys, keys), U32(key_width, t->k->size[3]),
           U32(value_width, t->v ? t->v->size[3] : 0), U32(run, t->run), U32(listed, t->index ? t->index->size[2] : 0),
           U32(key_block, t->index ? t->key_block : 1), U32(ordered, t->ordered),
           I32(reach, t->causal ? keys - queries : keys), U32(parts, parts));
}
