// What the two passes of dense attention share: the logits of a block of queries against a tile of keys. Both compute
// them the same way, so the backward pass meets the bits that the forward one did.
#ifndef SPOOL_KERNELS_CPU_DENSE_TILES_H
#define SPOOL_KERNELS_CPU_DENSE_TILES_H

#include "kernels/cpu/rows.h"
#include "kernels/dense.h"

#define dense_backward CPU_NAME(spk_dense_backward)
void dense_backward(const spk_dense_problem *problem, const spk_heads *gradients, const spi_view *dmask);

// With no more queries than this, keys and values are read where they lie: a packed copy would cost more than it saves.
enum { FEW_QUERIES = 4 };

typedef struct {
    const spk_dense_problem *problem;
    int64_t batch, heads, group, queries, keys, dk, dv;  // `group` query heads share a key/value head
    bool packs;
    int threads;
    const spk_range *ranges;  // or NULL
} dense_sizes;

// Queries `query` .. `query + rows` of one head, against keys `key` .. `key + columns`, of which none of them sees
// the first `skipped`.
typedef struct {
    int64_t b, h, query, rows, key, columns, skipped;
} dense_block;

#define dense_decode CPU_NAME(spk_dense_decode)
void dense_decode(const dense_sizes *s);

static inline dense_sizes sizes_of(const spk_dense_problem *problem) {
    const int64_t *q = problem->heads.q->size, *v = problem->heads.v->size;
    dense_sizes s = {
        problem, q[0], q[1], q[1] / v[1], q[2], v[2], q[3], v[3], q[2] > FEW_QUERIES, 1, spk_ranges(problem->ranges)};
    double work = (double)(s.batch * s.heads * s.queries) * (double)(s.keys * (s.dk + s.dv));
    if (work >= 8.0 * PARALLEL_ELEMENTS) s.threads = omp_get_max_threads();
    return s;
}

// The size of the pieces when `length` is cut evenly into at least `parts` of at most about `most`.
static inline int64_t piece_size(int64_t length, int64_t most, int64_t parts, int64_t multiple) {
    return spi_round_up(spi_ceil_div(length, spi_round_up(spi_ceil_div(length, most), parts)), multiple);
}

// The keys in a tile: as asked, unless their packed rows would overflow the second cache.
static inline int64_t most_keys(const dense_sizes *s) {
    return spi_min(s->problem->cpu_tile, spi_max(64, (1 << 16) / (s->dk + s->dv)));
}

// Reals between the rows of a block of logits. The spare line keeps a column out of a single cache set.
static inline int64_t logit_stride(int64_t tile_keys) { return tile_keys + LINE_REALS; }
static inline int64_t panel_reals(int64_t tile_keys, int64_t width) {
    return spi_round_up(tile_keys * spi_round_up(width, TILE_COLUMNS), LINE_REALS);
}

// For each row of [B, H, Nq] the forward pass saves the two numbers that give its weights, exp(logit - shift) * factor.
// One log-sum-exp would round the factor away under a mask of -1e9 on every key.
static inline real *shifts_of(const dense_sizes *s) { return spi_address(s->problem->log_sums); }
static inline real *factors_of(const dense_sizes *s) { return shifts_of(s) + s->batch * s->heads * s->queries; }
static inline int64_t first_row(const dense_sizes *s, const dense_block *block) {
    return (block->b * s->heads + block->h) * s->queries + block->query;
}

// Applies dropout to x, which has a value for each of the row's weights in the block.
static inline void drop_row(const dense_sizes *s, const dense_block *block, int64_t row, real *x) {
    const spk_weight_dropout *dropout = &s->problem->dropout;
    const int64_t *draws = spi_address(dropout->draws);
    if (!draws) return;
    const int64_t *of_keys = draws + s->batch * s->heads * s->queries + block->key, columns = block->columns;
    const uint32_t word = spk_dropout_word(draws[first_row(s, block) + row]);
    const int32_t threshold = dropout->threshold;
    const real factor = (real)dropout->factor;
#pragma omp simd
    for (int64_t j = 0; j < columns; j++)
        x[j] *= spk_keeps_weight(word, spk_dropout_word(of_keys[j]), threshold) ? factor : 0;
}

// Divides a row of the output by its sum of weights, and saves what is known of those.
static inline void finish_row(const dense_sizes *s, const dense_block *block, int64_t row, real largest, real sum) {
    const int64_t place = first_row(s, block) + row;
    real *out = row_of(s->problem->heads.out, block->b, block->h, block->query + row);
    real *lse = spi_address(s->problem->lse);
    if (lse) lse[place] = largest + LIBM(log)(sum);
    if (sum == 0) {  // no key
        shifts_of(s)[place] = factors_of(s)[place] = 0;
        memset(out, 0, s->dv * sizeof(real));
    } else {
        shifts_of(s)[place] = largest;
        factors_of(s)[place] = 1 / sum;
        scale_row(out, s->dv, 1 / sum);
    }
}

static inline spk_range range_of(const dense_sizes *s, const dense_block *block, int64_t row) {
    return s->ranges[block->b * s->queries + block->query + row];
}

static inline spk_range hull_of(const dense_sizes *s, const dense_block *block) {
    spk_range hull = {INT32_MAX, 0};
    for (int64_t r = 0; r < block->rows; r++) hull = spk_join_ranges(hull, range_of(s, block, r));
    return hull;
}

static inline int64_t column_of(const dense_block *block, int64_t key) {
    return spi_max(0, spi_min(block->columns, key - block->key));
}

// Where the columns that a row sees end.
static inline int64_t visible(const dense_sizes *s, const dense_block *block, int64_t row) {
    if (s->ranges) return column_of(block, range_of(s, block, row).end);
    if (!s->problem->causal) return block->columns;
    return column_of(block, block->query + row + s->keys - s->queries + 1);
}

// Takes as many of the block's rows as have ranges with no gap between them. A key in a gap may be NaN, which a weight
// of zero would not stop. The block then starts at a whole panel of the tile.
static inline dense_block rows_without_gap(const dense_sizes *s, dense_block block) {
    int64_t start = 0, end = 0, rows = 0;
    for (; rows < block.rows; rows++) {
        const spk_range range = range_of(s, &block, rows);
        const int64_t own_start = column_of(&block, range.start), own_end = column_of(&block, range.end);
        if (own_start == own_end) continue;
        if (end && (own_start > end || own_end < start)) break;
        start = end ? spi_min(start, own_start) : own_start;
        end = spi_max(end, own_end);
    }
    const int64_t panels = start / TILE_COLUMNS * TILE_COLUMNS;
    return (dense_block){block.b, block.h, block.query, rows, block.key + panels, end - panels, start - panels};
}

// Up to `rows` rows of a tile's block, without the keys that none of them sees.
static inline dense_block rows_of(const dense_sizes *s, dense_block block, int64_t query, int64_t rows) {
    block.query = query;
    block.rows = rows;
    if (s->ranges) return rows_without_gap(s, block);
    block.columns = visible(s, &block, rows - 1);
    return block;
}

// A side, as below, without its first keys. A transposed one can lose only whole panels.
static inline tile side_after(tile side, int64_t keys) {
    side.b += keys * side.b_row;
    return side;
}
static inline tile transposed_side_after(tile side, int64_t keys) {
    side.b += side.b_panel ? keys / TILE_COLUMNS * side.b_panel : keys * side.b_row;
    return side;
}

// The block's rows of k or v, as the right side of a product.
static inline tile right_side(const dense_sizes *s, const dense_block *block, const spi_view *x, real *panels) {
    const real *rows = row_of(x, block->b, block->h / s->group, block->key);
    if (!s->packs) return (tile){.n = x->size[3], .b = rows, .b_row = x->stride[2]};
    tile_pack(panels, rows, x->stride[2], 1, block->columns, x->size[3]);
    return (tile){.n = x->size[3], .b = panels, .b_row = TILE_COLUMNS, .b_panel = block->columns * TILE_COLUMNS};
}

// The same, transposed.
static inline tile transposed_side(const dense_sizes *s, const dense_block *block, const spi_view *x, real *panels) {
    const real *rows = row_of(x, block->b, block->h / s->group, block->key);
    const int64_t width = x->size[3], panel = width * TILE_COLUMNS;
    if (!s->packs) return (tile){.k = width, .b = rows, .b_row = x->stride[2]};
    pack_transposed(panels, rows, x->stride[2], width, block->columns);
    return (tile){.k = width, .b = panels, .b_row = TILE_COLUMNS, .b_panel = panel};
}

// dots [rows, columns] = the block's rows of x, times a transposed side. Rows may be written up to a whole vector.
static inline void block_dots(const dense_block *block, const spi_view *x, tile side, real *dots, int64_t stride) {
    side.m = block->rows;
    side.n = side.b_panel ? spi_round_up(block->columns, LANES) : block->columns;
    side.a = row_of(x, block->b, block->h, block->query);
    side.a_row = x->stride[2];
    side.a_step = 1;
    side.c = dots;
    side.c_row = stride;
    (side.b_panel ? tile_product : tile_dots)(&side);
}

// The block's rows of x (+)= weights [rows, columns], times a right side.
static inline void block_mix(const dense_block *block, const real *weights, int64_t stride, tile side,
                             const spi_view *x, bool accumulate) {
    side = side_after(side, block->skipped);
    side.m = block->rows;
    side.k = block->columns - block->skipped;
    side.a = weights + block->skipped;
    side.a_row = stride;
    side.a_step = 1;
    side.c = row_of(x, block->b, block->h, block->query);
    side.c_row = x->stride[2];
    side.accumulate = accumulate;
    tile_product(&side);
}

ALWAYS_INLINE void scale_and_mask(const spi_view *mask, int64_t offset, int64_t step, real scale, real *x,
                                  int64_t count) {
    if (mask->dtype == SP_BOOL) {
        const uint8_t *keep = (const uint8_t *)spk_data(mask) + offset;
#pragma omp simd
        for (int64_t j = 0; j < count; j++) x[j] = keep[j * step] ? x[j] * scale : -INFINITY;
    } else {
        const real *added = (const real *)spk_data(mask) + offset;
#pragma omp simd
        for (int64_t j = 0; j < count; j++) x[j] = x[j] * scale + added[j * step];
    }
}

// Turns one row of dot products into logits, with -inf for the hidden keys and up to a whole vector. Returns the
// largest that is not NaN, lane by lane.
ALWAYS_INLINE vector finish_logits(const dense_sizes *s, const dense_block *block, int64_t row, real *x) {
    const spi_view *mask = s->problem->mask;
    const int64_t count = visible(s, block, row), columns = block->columns;
    real scale = (real)s->problem->scale;
    if (mask) {
        int64_t offset = offset_of(mask, block->b, block->h, block->query + row) + block->key * mask->stride[3];
        if (mask->stride[3] == 1) {
            scale_and_mask(mask, offset, 1, scale, x, count);
        } else {
            scale_and_mask(mask, offset, mask->stride[3], scale, x, count);
        }
        scale = 1;
    }
    if (s->ranges) {  // what is written here must not then be scaled, by a factor that may be 0 or less
        const int64_t start = column_of(block, range_of(s, block, row).start);
        if (start > 0) {
            for (int64_t j = 0; j < count; j += LANES) {
                vector_store(x + j, vector_where(vector_first_lanes(start - j), vector_of(-INFINITY),
                                                 vector_load(x + j) * scale));
            }
            scale = 1;
        }
    }
    vector largest = vector_of(-INFINITY);
    int64_t j = 0;
    for (; j + LANES <= count; j += LANES) {
        vector logits = vector_load(x + j) * scale;
        vector_store(x + j, logits);
        largest = vector_max(logits, largest);
    }
    for (; j < columns; j += LANES) {
        vector logits = vector_where(vector_first_lanes(count - j), vector_load(x + j) * scale, vector_of(-INFINITY));
        vector_store(x + j, logits);
        largest = vector_max(logits, largest);
    }
    return largest;
}

#endif
