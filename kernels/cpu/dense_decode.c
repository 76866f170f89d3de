// Dense attention, forward, for a few queries, where the time goes into reading the keys and values. The heads that
// share them are the rows of each product, so they are read once. If there are too few key/value heads for the threads,
// the keys of each are cut into parts, whose sums are merged at the end.
#include "kernels/cpu/dense_tiles.h"

// What one part of the keys has given a row: a line that starts with these two, and then the weighted values.
enum { LARGEST, SUM, VALUES = LINE_REALS };

static int64_t tile_keys(const dense_sizes *s) { return spi_round_up(most_keys(s), LINE_REALS); }
static int64_t row_size(const dense_sizes *s) { return VALUES + spi_round_up(s->dv, LINE_REALS); }
static int64_t part_size(const dense_sizes *s) { return s->queries * s->group * row_size(s); }

static spk_range keys_seen(const dense_sizes *s, int64_t b, int64_t query) {
    const dense_block all = {.b = b, .query = query, .columns = s->keys};
    return s->ranges ? range_of(s, &all, 0) : (spk_range){0, (int32_t)visible(s, &all, 0)};
}

// The dot products of the block's keys with its query's heads, of which block.h is the first. Where k and v are too
// large to stay cached, the first query fetches later keys and the block's values all the while, so main memory never
// rests.
static void head_dots(const dense_sizes *s, const dense_block *block, real *dots, int64_t stride) {
    enum { STEP = 4, AHEAD = 16, CACHED_REALS = 1 << 21 };
    const spi_view *q = s->problem->heads.q, *k = s->problem->heads.k, *v = s->problem->heads.v;
    const bool distant = block->query == 0 && s->batch * k->size[1] * s->keys * (s->dk + s->dv) > CACHED_REALS;
    const int64_t kv_head = block->h / s->group, step = distant ? STEP : block->columns;
    tile product = {s->group,
                    .k = s->dk,
                    .a = row_of(q, block->b, block->h, block->query),
                    .a_row = q->stride[1],
                    .b_row = k->stride[2],
                    .c_row = stride};
    for (int64_t j = 0; j < block->columns; j += step) {
        product.n = spi_min(step, block->columns - j);
        for (int64_t key = block->key + j; distant && key < block->key + j + product.n; key++) {
            fetch_row(v, block->b, kv_head, key);
            fetch_row(k, block->b, kv_head, spi_min(key + AHEAD, s->keys - 1));
        }
        product.b = row_of(k, block->b, kv_head, block->key + j);
        product.c = dots + j;
        tile_dots(&product);
    }
}

// Adds the block's keys to the rows of those heads.
static void add_tile(const dense_sizes *s, dense_block block, real *logits, real *rows) {
    const spi_view *v = s->problem->heads.v;
    const int64_t kv_head = block.h / s->group, stride = logit_stride(tile_keys(s));
    head_dots(s, &block, logits, stride);
    for (int64_t r = 0; r < s->group; r++, block.h++) {
        real *x = logits + r * stride, *row = rows + r * row_size(s);
        const real top = vector_largest(vector_max(finish_logits(s, &block, 0, x), vector_of(row[LARGEST])));
        const real shift = top == -INFINITY ? 0 : top;
        if (top != row[LARGEST]) {
            const real factor = spk_exp(row[LARGEST] - shift);
            scale_row(row + VALUES, s->dv, factor);
            row[SUM] *= factor;
            row[LARGEST] = top;
        }
        row[SUM] += exponentiate(x, x, block.columns, shift);
        drop_row(s, &block, 0, x);
    }
    tile_product(&(tile){s->group, s->dv, block.columns, .a = logits, .a_row = stride, .a_step = 1,
                         .b = row_of(v, block.b, kv_head, block.key), .b_row = v->stride[2], .c = rows + VALUES,
                         .c_row = row_size(s), .accumulate = true});
}

// One part of the keys that the queries see, for the group of heads that starts at h.
static void attend_part(const dense_sizes *s, int64_t b, int64_t h, int64_t part, int64_t parts, real *logits,
                        real *rows) {
    memset(rows, 0, (size_t)part_size(s) * sizeof(real));
    for (int64_t r = 0; r < s->queries * s->group; r++) rows[r * row_size(s) + LARGEST] = -INFINITY;
    spk_range hull = {INT32_MAX, 0};
    for (int64_t query = 0; query < s->queries; query++) hull = spk_join_ranges(hull, keys_seen(s, b, query));
    const int64_t step = tile_keys(s), tiles = spi_ceil_div(spi_max(0, hull.end - hull.start), step);
    for (int64_t i = tiles * part / parts; i < tiles * (part + 1) / parts; i++) {
        for (int64_t query = 0, key = hull.start + i * step; query < s->queries; query++) {
            const spk_range seen = keys_seen(s, b, query);
            const int64_t start = spi_max(key, seen.start), end = spi_min(key + step, seen.end);
            if (start >= end) continue;
            add_tile(s, (dense_block){b, h, query, 1, start, .columns = end - start}, logits,
                     rows + query * s->group * row_size(s));
        }
    }
}

// Finishes the block's one row, which the first part has at `first`.
static void merge_parts(const dense_sizes *s, const dense_block *block, const real *first, int64_t parts) {
    const real *end = first + parts * part_size(s);
    real *out = row_of(s->problem->heads.out, block->b, block->h, block->query), largest = -INFINITY, sum = 0;
    for (const real *row = first; row < end; row += part_size(s)) largest = LIBM(fmax)(largest, row[LARGEST]);
    memset(out, 0, (size_t)s->dv * sizeof(real));
    for (const real *row = first; row < end; row += part_size(s)) {
        const real factor = row[LARGEST] == largest ? 1 : spk_exp(row[LARGEST] - largest);
        sum += row[SUM] * factor;
#pragma omp simd
        for (int64_t i = 0; i < s->dv; i++) out[i] += row[VALUES + i] * factor;
    }
    finish_row(s, block, 0, largest, sum);
}

void dense_decode(const dense_sizes *s) {
    const int64_t groups = s->batch * s->heads / s->group, logits = s->group * logit_stride(tile_keys(s));
    const int64_t parts = count_parts(s->threads, groups, spi_ceil_div(s->keys, tile_keys(s)));
    real *scratch = spk_scratch(SP_CPU, (size_t)(s->threads * logits + groups * parts * part_size(s)) * sizeof(real));
    if (!scratch) return;
    real *sums = scratch + s->threads * logits;

#pragma omp parallel num_threads(s->threads)
    {
#pragma omp for schedule(dynamic)
        for (int64_t task = 0; task < groups * parts; task++) {
            const int64_t head = task / parts * s->group;
            attend_part(s, head / s->heads, head % s->heads, task % parts, parts,
                        scratch + omp_get_thread_num() * logits, sums + task * part_size(s));
        }
#pragma omp for schedule(static) nowait
        for (int64_t head = 0; head < s->batch * s->heads; head++) {
            const real *rows = sums + head / s->group * parts * part_size(s);
            for (int64_t query = 0; query < s->queries; query++) {
                merge_parts(s, &(dense_block){.b = head / s->heads, .h = head % s->heads, .query = query},
                            rows + (query * s->group + head % s->group) * row_size(s), parts);
            }
        }
    }
}
