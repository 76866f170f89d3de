#include "kernels/selector_loss.h"

#include "kernels/webgpu/attention/sums.h"
#include "kernels/webgpu/attention/tiles.h"

// A contiguous gradient of x, as spk_as_heads lays it out.
static spi_view gradient_of(const spi_view *x, spi_memory memory) {
    spi_view gradient = {.memory = memory};
    spi_view_set_contiguous(&gradient, spi_view_shape(x));
    return spk_as_heads(&gradient);
}

static void over_listed_keys(const spk_selector_problem *p) {
    const spi_view sq = spk_as_heads(p->sq), sk = spk_as_heads(p->sk), dsq = gradient_of(p->sq, p->dsq);
    const int64_t queries = sq.size[0] * sq.size[2], bytes = spi_view_numel(p->index) * 4;
    spk_tiling t = {
        &sq, &sk, .result = p->dsq.buffer ? &dsq : NULL, .index = p->index, .key_block = 1, .ordered = p->ordered};
    spk_plan_tiles(&t, INT64_MAX);
    const spi_memory totals = spk_webgpu_scratch(bytes);
    spk_webgpu_zero(totals, bytes);
    LAUNCH_TILES("selector_loss.score_listed", &t, queries, spk_count_parts(&t, queries, t.tiles / queries),
                 HEAD_WEIGHTS(p->sw), OUT(totals, totals));
    spk_limit_in_software("a list of keys", p->index->size[2], 1 << 19);
    LAUNCH("selector_loss.divergence", spi_ceil_div(queries, 4), 128, IN_AS(i32, index, p->index->memory),
           OUT(totals, totals), IN(targets, p->target), OUT(losses, p->losses), U32(all_queries, queries),
           U32(listed, p->index->size[2]), F32(scale, p->scale));
    if (!p->dsq.buffer) return;

    const spk_slices slices = spk_slice_columns(&t, sk.size[3]);
    const int64_t groups = t.tiles * slices.count, parts = spk_count_parts(&t, groups, 2);
    if (parts > 1) t.result = NULL;
    // The sums are the gradients of sk, sq and sw, end to end.
    const int64_t dq_start = spi_view_numel(&sk), dsw_start = dq_start + (t.result ? 0 : spi_view_numel(&dsq));
    const spk_sums sums = spk_begin_sums(dsw_start + (p->sw ? spi_view_numel(p->sw) : 0));
    for (int pass = 0; pass < sums.passes; pass++) {
        LAUNCH_TILES("selector_loss.gradients", &t, groups, parts, HEAD_WEIGHTS(p->sw), SUMS(sums, pass),
                     IN(totals, totals), CONST(CHUNKS, slices.chunks), U32(slices, slices.count),
                     U32(dq_start, dq_start), U32(dsw_start, dsw_start));
    }
    const spi_view dsk = gradient_of(p->sk, p->dsk);
    spk_end_sums(sums, 0, &dsk, true);
    if (!t.result) spk_end_sums(sums, dq_start, &dsq, false);
    if (!p->sw) return;
    spi_view dsw = {.memory = p->dsw};
    spi_view_set_contiguous(&dsw, SP_SHAPE(sq.size[0], sq.size[2], sq.size[1], 1));
    dsw = spk_as_heads(&dsw);
    spk_end_sums(sums, dsw_start, &dsw, false);
}

const spk_selector_loss_kernels spk_selector_loss_webgpu = {over_listed_keys, NULL};
