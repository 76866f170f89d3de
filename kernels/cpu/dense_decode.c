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

// Whether the block's keys and values come from main memory: too many to stay cached, and read by no query before.
static bool is_distant(const dense_sizes *s, const dense_block *block) {
    enum { CACHED_REALS = 1 << 21 };
    return block->query == 0 && s->batch * s->heads / s->group * s->keys * (s->dk + s->dv) > CACHED_REALS;
}

// The block's values and the next block's keys, at the pace of its dot products, which take four keys at a time.
static tile_stream rows_ahead(const dense_sizes *s, const dense_block *block) {
    const spi_view *k = s->problem->heads.k, *v = s->problem->heads.v;
    const int64_t kv_head = block->h / s->group, next = block->key + block->columns;
    tile_stream ahead = {.pace = spi_ceil_div(4 * (s->dk + s->dv) * TILE_ROWS, LINE_REALS * s->group)};
    tile_stream_add_rows(&ahead, row_of(k, block->b, kv_head, next), spi_min(block->columns, s->keys - next), s->dk,
                         k->stride[2]);
    tile_stream_add_rows(&ahead, row_of(v, block->b, kv_head, block->key), block->columns, s->dv, v->stride[2]);
    return ahead;
}

// As tile_product, but b is read as several long runs side by side, which main memory serves faster than one.
static void add_in_runs(tile t) {
    enum { RUNS = 8 };
    const int64_t gap = t.k / RUNS;
    tile across = t;
    across.k = RUNS, across.a_step = gap, across.b_row *= gap;
    for (int64_t j = 0; j < gap; j++, across.a++, across.b += t.b_row) tile_product(&across);
    t.k -= RUNS * gap, t.a += RUNS * gap, t.b += RUNS * gap * t.b_row;
    if (t.k) tile_product(&t);
}

// Adds the block's keys to the rows of its query's heads, of which block.h is the first.
static void add_tile(const dense_sizes *s, dense_block block, real *logits, real *rows) {
    const spi_view *q = s->problem->heads.q, *k = s->problem->heads.k, *v = s->problem->heads.v;
    const int64_t kv_head = block.h / s->group, stride = logit_stride(tile_keys(s));
    // Few heads wait for memory, and many have arithmetic enough to fetch behind.
    const bool distant = is_distant(s, &block), in_runs = distant && s->group <= 2L * TILE_ROWS;
    tile_stream ahead = distant && !in_runs ? rows_ahead(s, &block) : (tile_stream){0};
    tile_dots(&(tile){s->group, block.columns, s->dk, .a = row_of(q, block.b, block.h, block.query),
                      .a_row = q->stride[1], .b = row_of(k, block.b, kv_head, block.key), .b_row = k->stride[2],
                      .c = logits, .c_row = stride, .distant = in_runs, .ahead = &ahead});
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
    const tile values = {s->group,
                         s->dv,
                         block.columns,
                         .a = logits,
                         .a_row = stride,
                         .a_step = 1,
                         .b = row_of(v, block.b, kv_head, block.key),
                         .b_row = v->stride[2],
                         .c = rows + VALUES,
                         .c_row = row_size(s),
                         .accumulate = true};
    in_runs ? add_in_runs(values) : tile_product(&values);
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
