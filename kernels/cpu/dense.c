// Dense attention, forward. A task takes a run of one head's queries through all their keys, a tile at a time, and
// keeps each row's largest logit and its sum of weights so far. dense_decode.c takes the problems with very few
// queries, and dense_backward.c has the other pass.
#include "kernels/cpu/dense_tiles.h"

// A task packs each tile once for all its rows, and scores a few of them at a time, which stay in the first cache.
enum { TASK_ROWS = 64 * TILE_ROWS, BLOCK_ROWS = 4 * TILE_ROWS };

typedef struct {
    int64_t tile_keys;
    real *keys, *values, *logits;
} workspace;

// Turns a block of dot products into weights, relative to each row's new largest logit, and brings what the rows have
// summed so far to that scale. Each step is a loop of its own, so that the rows overlap in the processor.
static void update_softmax(const dense_sizes *s, const dense_block *block, real *logits, int64_t stride, real *largest,
                           real *sums) {
    real shifts[BLOCK_ROWS], factors[BLOCK_ROWS];
    for (int64_t r = 0; r < block->rows; r++)
        shifts[r] = vector_largest(finish_logits(s, block, r, logits + r * stride));
#pragma omp simd
    for (int64_t r = 0; r < block->rows; r++) {
        real top = shifts[r] > largest[r] ? shifts[r] : largest[r];
        shifts[r] = top == -INFINITY ? 0 : top;
        factors[r] = spk_exp(largest[r] - shifts[r]);
        largest[r] = top;
    }
    for (int64_t r = 0; r < block->rows; r++) {
        sums[r] =
            sums[r] * factors[r] + exponentiate(logits + r * stride, logits + r * stride, block->columns, shifts[r]);
        drop_row(s, block, r, logits + r * stride);
        if (block->key > 0 && factors[r] != 1)
            scale_row(row_of(s->problem->heads.out, block->b, block->h, block->query + r), s->dv, factors[r]);
    }
}

// Under ranges the first block to reach a row need not be one of the first tile, so the rows are cleared beforehand.
static void attend(const dense_sizes *s, const workspace *w, dense_block task) {
    const spk_heads *heads = &s->problem->heads;
    const int64_t stride = logit_stride(w->tile_keys);
    const spk_range keys = s->ranges ? hull_of(s, &task) : (spk_range){0, (int32_t)visible(s, &task, task.rows - 1)};
    real largest[TASK_ROWS], sums[TASK_ROWS];
    for (int64_t r = 0; r < task.rows; r++) largest[r] = -INFINITY, sums[r] = 0;
    if (s->ranges) zero_rows(heads->out, task.b, task.h, task.query, task.rows);

    for (task.key = keys.start; task.key < keys.end; task.key += w->tile_keys) {
        task.columns = spi_min(w->tile_keys, keys.end - task.key);
        const tile k = transposed_side(s, &task, heads->k, w->keys), v = right_side(s, &task, heads->v, w->values);
        dense_block block;
        for (int64_t r = 0; r < task.rows; r += block.rows) {
            block = rows_of(s, task, task.query + r, spi_min(BLOCK_ROWS, task.rows - r));
            if (block.columns == 0) continue;
            block_dots(&block, heads->q, transposed_side_after(k, block.key - task.key), w->logits, stride);
            update_softmax(s, &block, w->logits, stride, largest + r, sums + r);
            block_mix(&block, w->logits, stride, side_after(v, block.key - task.key), heads->out, block.key > 0);
        }
    }

    for (int64_t r = 0; r < task.rows; r++) finish_row(s, &task, r, largest[r], sums[r]);
}

static void forward(const spk_dense_problem *problem) {
    const dense_sizes s = sizes_of(problem);
    if (!s.packs && s.queries <= s.group) {
        dense_decode(&s);
        return;
    }
    const int64_t pairs = s.batch * s.heads, tile_keys = piece_size(s.keys, most_keys(&s), 1, TILE_COLUMNS);
    const int64_t rows = piece_size(s.queries, TASK_ROWS, spi_ceil_div(2 * (int64_t)s.threads - 1, pairs), TILE_ROWS);
    const int64_t runs = spi_ceil_div(s.queries, rows);
    const int64_t keys = panel_reals(tile_keys, s.dk), values = panel_reals(tile_keys, s.dv);
    const int64_t reals = keys + values + BLOCK_ROWS * logit_stride(tile_keys);
    real *scratch = spk_scratch(SP_CPU, s.threads * reals * sizeof(real));
    if (!scratch) return;

#pragma omp parallel for schedule(dynamic) num_threads(s.threads)
    for (int64_t i = 0; i < pairs * runs; i++) {
        real *mine = scratch + omp_get_thread_num() * reals;
        const workspace w = {tile_keys, mine, mine + keys, mine + keys + values};
        // The last queries first: under causal they are the longest tasks.
        const int64_t pair = i / runs, query = (runs - 1 - i % runs) * rows;
        attend(
            &s, &w,
            (dense_block){pair / s.heads, pair % s.heads, query, spi_min(rows, s.queries - query), .columns = s.keys});
    }
}

static spk_path path(const spk_dense_problem *problem) {
    (void)problem;
    return (spk_path){true, "tiled online softmax on the CPU"};
}

CPU_KERNELS(dense) = {.path = path, .forward = forward, .backward = dense_backward};
