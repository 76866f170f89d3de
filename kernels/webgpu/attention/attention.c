// Dense and sparse attention, which are the same kernels without and with an index.
#include "kernels/dense.h"
#include "kernels/sparse.h"
#include "kernels/webgpu/attention/sums.h"
#include "kernels/webgpu/attention/tiles.h"

typedef struct {
    spk_tiling tiling;
    const spi_view *out, *mask;
    double scale;
    spk_weight_dropout dropout;
    spi_memory stats;  // [B, H, Nq, 2]: see attention.wgsl
    spi_memory lse, dlse;
} attention;

static spi_memory mask_if(const attention *a, sp_dtype dtype) {
    return spk_memory_of(a->mask && a->mask->dtype == dtype ? a->mask : NULL);
}

#define EXTRA(a, type, x, where) OPTIONAL(IN_AS, type, x, where, (a)->tiling.q->memory)
#define SCORES(a)                                                                                                   \
    F32(scale, (a)->scale), FLAG(EXTRAS, (a)->mask || (a)->dropout.draws.buffer),                                   \
        EXTRA(a, u8, keep, mask_if(a, SP_BOOL)), EXTRA(a, f32, bias, mask_if(a, SP_F32)), STRIDES(mask, (a)->mask), \
        EXTRA(a, vec2u, draws, (a)->dropout.draws), I32(threshold, (a)->dropout.threshold),                         \
        F32(kept_factor, (a)->dropout.factor), U32(rows, spk_count_rows((a)->tiling.q))
#define ROWS_OF(q) U32(rows, spk_count_rows(q)), U32(heads, (q)->size[1]), U32(queries, (q)->size[2])

static void forward(const attention *a) {
    spk_tiling t = a->tiling;
    t.result = a->out;
    spk_plan_tiles(&t, INT64_MAX);
    const int64_t rows = spk_count_rows(t.q), width = t.v ? t.v->size[3] : 0;
    const spk_slices slices = spk_slice_columns(&t, spi_max(width, 1));
    const int64_t groups = t.tiles * slices.count, parts = spk_count_parts(&t, groups, 1);
    spi_memory stats = a->stats, lse = a->lse;
    spi_view part_outs;
    if (parts > 1) stats = spk_webgpu_scratch(parts * rows * 8), lse = spi_memory_at(NULL);
    if (parts > 1 && t.v) {
        part_outs = (spi_view){.memory = spk_webgpu_scratch(parts * rows * width * 4)};
        spi_view_set_contiguous(&part_outs, spi_view_shape(a->out));
        t.result = &part_outs;
    }
    LAUNCH_TILES("attention.forward", &t, groups, parts, SCORES(a), CONST(CHUNKS, slices.chunks),
                 U32(slices, slices.count), U32(tiles, t.tiles), OUT_AS(vec2f, stats, stats),
                 OPTIONAL(OUT_AS, f32, lse, lse, stats));
    if (parts == 1) return;
    LAUNCH("attention.merge", rows * spi_ceil_div(spi_max(width, 1), 16), 256, ROWS_OF(t.q), U32(parts, parts),
           U32(value_width, width), IN_AS(vec2f, part_stats, stats), IN(part_outs, spk_memory_of(t.result)),
           OUT(merged, spk_memory_of(a->out)), STRIDES(merged, a->out), OUT_AS(vec2f, stats, a->stats),
           OPTIONAL(OUT_AS, f32, lse, a->lse, a->stats));
}

// The elements of a view, without the copies along the axes on which it is broadcast.
static spi_view without_copies(spi_view view) {
    for (int axis = 0; axis < view.ndim; axis++) view.size[axis] = view.stride[axis] ? view.size[axis] : 1;
    return view;
}

static void backward(const attention *a, const spk_heads *d, const spi_view *dmask) {
    spk_tiling t = a->tiling;
    const int64_t rows = spk_count_rows(t.q), key_width = t.k->size[3], value_width = t.v->size[3];
    const spi_memory prepared = spk_webgpu_scratch(rows * 16);
    LAUNCH("attention.prepare_rows", spi_ceil_div(rows, 32), 256, ROWS_OF(t.q), U32(value_width, value_width),
           IN(output, a->out->memory), STRIDES(output, a->out), IN(upstream, d->out->memory), STRIDES(upstream, d->out),
           IN_AS(vec2f, stats, a->stats), IN(dlse, a->dlse), OUT_AS(vec4f, prepared, prepared));

    t.dout = d->out, t.result = d->q;
    spk_plan_tiles(&t, INT64_MAX);
    const spk_slices slices = spk_slice_columns(&t, spi_max(key_width, value_width));
    const int64_t groups = t.tiles * slices.count, parts = spk_count_parts(&t, groups, 2);
    if (parts > 1) t.result = NULL;

    // The sums are dK, dV, dQ and the mask's gradient, end to end. The last lies there with contiguous strides.
    const spi_view own_dmask = dmask ? without_copies(*dmask) : (spi_view){.ndim = 1};
    spi_view summed_dmask = own_dmask;
    spi_view_set_contiguous(&summed_dmask, spi_view_shape(&own_dmask));
    if (dmask) spi_view_expand(&summed_dmask, spi_view_shape(dmask));
    const int64_t dv_start = spi_view_numel(d->k), dq_start = dv_start + (d->v ? spi_view_numel(d->v) : 0);
    const int64_t dmask_start = dq_start + (t.result ? 0 : spi_view_numel(d->q));
    const spk_sums sums = spk_begin_sums(dmask_start + spi_view_numel(&own_dmask));
    for (int pass = 0; pass < sums.passes; pass++) {
        LAUNCH_TILES("attention.backward", &t, groups, parts, SCORES(a), SUMS(sums, pass), CONST(CHUNKS, slices.chunks),
                     U32(slices, slices.count), U32(tiles, t.tiles), IN_AS(vec4f, prepared, prepared),
                     U32(dv_start, d->v ? dv_start : 0), U32(dv_pitch, d->v ? value_width : key_width),
                     U32(dq_start, dq_start), U32(has_dmask, dmask != NULL), U32(dmask_start, dmask_start),
                     STRIDES(dmask, &summed_dmask));
    }
    spk_end_sums(sums, 0, d->k, false);
    if (d->v) spk_end_sums(sums, dv_start, d->v, false);
    if (!t.result) spk_end_sums(sums, dq_start, d->q, false);
    if (dmask) spk_end_sums(sums, dmask_start, &own_dmask, true);
}

// ---- Dense ----

static spk_path dense_path(const spk_dense_problem *p) {
    (void)p;
    return (spk_path){true, "tiles of queries and keys"};
}

static attention dense_attention(const spk_dense_problem *p) {
    const spk_tiling tiling = {p->heads.q, p->heads.k, p->heads.v, .ranges = p->ranges, .causal = p->causal};
    return (attention){tiling, p->heads.out, p->mask, p->scale, p->dropout, p->log_sums, p->lse, p->dlse};
}

static void dense_forward(const spk_dense_problem *p) {
    const attention a = dense_attention(p);
    forward(&a);
}

static void dense_backward(const spk_dense_problem *p, const spk_heads *gradients, const spi_view *dmask) {
    const attention a = dense_attention(p);
    backward(&a, gradients, dmask);
}

const spk_dense_kernels spk_dense_webgpu = {dense_path, dense_forward, dense_backward};

// ---- Sparse ----

static spk_path sparse_path(const spk_sparse_problem *p) {
    (void)p;
    return (spk_path){true, "tiles of heads and gathered keys"};
}

static size_t saved_bytes(const spk_sparse_problem *p) { return (size_t)spk_count_rows(p->heads.q) * 8; }

static attention sparse_attention(const spk_sparse_problem *p) {
    const spk_tiling tiling = {p->heads.q,           p->heads.k,          p->heads.v,
                               .index = p->index,    .ranges = p->ranges, .key_block = p->key_block,
                               .ordered = p->ordered};
    return (attention){tiling, p->heads.out, .scale = p->scale, .stats = p->saved, .lse = p->lse, .dlse = p->dlse};
}

static void sparse_forward(const spk_sparse_problem *p, spi_memory mean_weights) {
    attention a = sparse_attention(p);
    if (!a.stats.buffer) a.stats = spk_webgpu_scratch((int64_t)saved_bytes(p));
    forward(&a);
    if (!mean_weights.buffer) return;
    spk_tiling *t = &a.tiling;
    t->v = NULL;
    spk_plan_tiles(t, INT64_MAX);
    const int64_t queries = t->q->size[0] * t->q->size[2];
    spk_webgpu_zero(mean_weights, spi_view_numel(p->index) * 4);
    LAUNCH_TILES("attention.mean_weights", t, queries, spk_count_parts(t, queries, t->tiles / queries), SCORES(&a),
                 IN_AS(vec2f, stats, a.stats), OUT(totals, mean_weights));
}

static void sparse_backward(const spk_sparse_problem *p, const spk_heads *gradients) {
    const attention a = sparse_attention(p);
    backward(&a, gradients, NULL);
}

static bool joins_gradients(const spk_sparse_problem *p) { return p->heads.v->size[3] <= p->heads.k->size[3]; }

const spk_sparse_kernels spk_sparse_webgpu = {sparse_path,     saved_bytes,     sparse_forward,
                                              sparse_backward, joins_gradients, false};
