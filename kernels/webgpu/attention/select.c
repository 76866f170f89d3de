#include "kernels/select.h"

#include "kernels/webgpu/attention/tiles.h"

// Rows of scores. Those of a batch entry are padded to `batch_rows`, and these are `count` from `first` on.
typedef struct {
    spi_memory memory;
    int64_t first, count, batch_rows;
    int64_t batch_stride, query_stride, row_stride;  // the last counts from `first`
} score_rows;

static void cut(const spk_selection *s, int64_t keys, score_rows rows) {
    const int64_t queries = s->index->size[1];
    const int threads = keys <= 512 ? 32 : keys <= 8192 ? 128 : 256;
    spk_limit_in_software("a row of scores", keys, 1 << 22);
    LAUNCH("select.cut", rows.count, threads, IN(scores, rows.memory), IN_AS(vec2i, ranges, spk_memory_of(s->ranges)),
           OUT_AS(i32, selected, s->index->memory), U32(first_row, rows.first), U32(batch_rows, rows.batch_rows),
           VEC4(score_stride, rows.batch_stride, rows.query_stride, rows.row_stride, 0), U32(queries, queries),
           U32(keys, keys), I32(reach, s->causal ? keys - queries : keys), U32(topk, s->index->size[2]),
           U32(recent, s->recent), U32(sinks, s->sinks));
}

static void select_keys(const spk_selection *s) {
    const int64_t batch = s->index->size[0], queries = s->index->size[1];
    if (s->scores) {
        const spi_view *x = s->scores;
        cut(s, x->size[2], (score_rows){x->memory, 0, batch * queries, queries, x->stride[0], x->stride[1], 0});
        return;
    }
    const int64_t slab_scores = spi_min(32 << 20, spi_webgpu.binding_bytes / 16);
    const spi_view sq = spk_as_heads(s->sq), sk = spk_as_heads(s->sk);
    const int64_t keys = sk.size[2], heads = sq.size[1];
    spk_tiling t = {&sq, &sk, .ranges = s->ranges, .causal = s->causal, .heads_in_turn = true};
    spk_plan_tiles(&t, slab_scores / keys);
    const int64_t rows = spk_tile_rows(&t), at_once = spi_min(spi_max(slab_scores / (rows * keys), 1), t.tiles);
    const spi_memory slab = spk_webgpu_scratch(at_once * rows * keys * 4);
    for (int64_t first = 0; first < t.tiles; first += at_once) {
        // Parts cost nothing here, as they need no merge.
        const int64_t tiles = spi_min(at_once, t.tiles - first), fine = spi_ceil_div(keys, 256);
        LAUNCH_TILES("select.score_slab", &t, tiles, spi_max(spk_count_parts(&t, tiles, heads), fine),
                     HEAD_WEIGHTS(s->sw), OUT(slab, slab), U32(first_tile, first), U32(selector_heads, heads));
        cut(s, keys, (score_rows){slab, first * rows, tiles * rows, t.tiles / batch * rows, 0, 0, keys});
    }
}

const spk_select_kernels spk_select_webgpu = {select_keys, NULL};
