// Dense attention, backward. Each block's weights P are computed again from what its rows saved, and then
//
//     dS = P * (dO V^T - rowsum(dO * O))     dV += P^T dO     dK += scale dS^T Q     dQ += scale dS K
//
// Dropout applies to dO V^T, and to the P in dV.
//
// A task is one key/value head with its query heads. Where those are too few for the threads, the key tiles and the
// query blocks of each are dealt out to several parts, which work in rounds: in round r, part p takes its own tiles
// with the blocks of part p + r. No two threads then add to the same row, so there are no copies of a gradient to
// merge, and the order of every sum is fixed.
#include "kernels/cpu/dense_tiles.h"

// A block, the three packed tiles and their two gradients fit in the second cache.
enum { BLOCK_ROWS = 16 * TILE_ROWS, TILE_KEYS = 128 };

typedef struct {
    dense_sizes s;
    const spk_heads *gradients;
    const spi_view *dmask;
    int64_t parts, tile_keys, block_rows;
    real *deltas;      // [B, H, Nq]: rowsum(dO * O), less the gradient of the log-sum-exp
    spk_range *hulls;  // under ranges, of each batch's blocks of queries
} pass;

typedef struct {
    real *keys, *transposed_keys, *transposed_values, *weights, *slopes;
} workspace;

static void prepare_queries(const pass *p, dense_block block) {
    const int64_t first = first_row(&p->s, &block);
    const real *dlse = spi_address(p->s.problem->dlse);
    for (int64_t r = 0; r < block.rows; r++) {
        const real *out = row_of(p->s.problem->heads.out, block.b, block.h, block.query + r);
        const real *dout = row_of(p->gradients->out, block.b, block.h, block.query + r);
        p->deltas[first + r] = dot_rows(out, dout, p->s.dv) - (dlse ? dlse[first + r] : 0);
    }
    zero_rows(p->gradients->q, block.b, block.h, block.query, block.rows);
}

// Turns a block's two products into P and scale * dS, and adds dS to the mask's gradient.
static void weights_and_slopes(const pass *p, const workspace *w, const dense_block *block) {
    const int64_t stride = logit_stride(p->tile_keys), first = first_row(&p->s, block), columns = block->columns;
    const real scale = (real)p->s.problem->scale, early_scale = p->dmask ? 1 : scale;
    for (int64_t r = 0; r < block->rows; r++) finish_logits(&p->s, block, r, w->weights + r * stride);
    for (int64_t r = 0; r < block->rows; r++) {
        real *weights = w->weights + r * stride, *slopes = w->slopes + r * stride;
        const real shift = shifts_of(&p->s)[first + r], factor = factors_of(&p->s)[first + r];
        const real delta = p->deltas[first + r];
        drop_row(&p->s, block, r, slopes);
        for (int64_t j = 0; j < columns; j += LANES) {
            vector weight = vector_exp(vector_load(weights + j) - shift) * factor;
            vector_store(weights + j, weight);
            vector_store(slopes + j, (vector_load(slopes + j) - delta) * early_scale * weight);
        }
        drop_row(&p->s, block, r, weights);
        if (!p->dmask) continue;
        const int64_t step = p->dmask->stride[3];
        real *dmask = row_of(p->dmask, block->b, block->h, block->query + r) + block->key * step;
        for (int64_t j = block->skipped; j < columns; j++) {
            dmask[j * step] += slopes[j];
            slopes[j] *= scale;
        }
    }
}

// The block's rows of a key's gradient += factors^T, times its rows of x.
static void add_to_keys(const pass *p, const dense_block *block, const real *factors, const spi_view *x,
                        const spi_view *gradient) {
    tile_product(&(tile){.m = block->columns - block->skipped,
                         .n = x->size[3],
                         .k = block->rows,
                         .a = factors + block->skipped,
                         .a_row = 1,
                         .a_step = logit_stride(p->tile_keys),
                         .b = row_of(x, block->b, block->h, block->query),
                         .b_row = x->stride[2],
                         .c = row_of(gradient, block->b, block->h / p->s.group, block->key + block->skipped),
                         .c_row = gradient->stride[2],
                         .accumulate = true});
}

// Whether the block of queries that starts at `query` may see any of the keys.
static bool may_see(const pass *p, const dense_block *keys, int64_t query) {
    if (!p->hulls) return true;
    const spk_range hull = p->hulls[keys->b * spi_ceil_div(p->s.queries, p->block_rows) + query / p->block_rows];
    return hull.start < keys->key + keys->columns && hull.end > keys->key;
}

// One tile of keys with the query blocks of one part, for each head of the group that starts at keys.h.
static void visit_tile(const pass *p, const workspace *w, dense_block keys, int64_t query_part) {
    const dense_sizes *s = &p->s;
    const spk_heads *heads = &s->problem->heads, *gradients = p->gradients;
    const int64_t stride = logit_stride(p->tile_keys), step = p->parts * p->block_rows;
    int64_t start = query_part * p->block_rows;
    while (start < s->queries && !may_see(p, &keys, start)) start += step;
    if (start >= s->queries) return;
    const tile k = right_side(s, &keys, heads->k, w->keys);
    const tile transposed_k = transposed_side(s, &keys, heads->k, w->transposed_keys);
    const tile transposed_v = transposed_side(s, &keys, heads->v, w->transposed_values);
    for (int64_t end_head = keys.h + s->group; keys.h < end_head; keys.h++) {
        for (int64_t first = start; first < s->queries; first += step) {
            const int64_t end = may_see(p, &keys, first) ? spi_min(first + p->block_rows, s->queries) : first;
            dense_block block;
            for (int64_t query = first; query < end; query += block.rows) {
                block = rows_of(s, keys, query, end - query);
                if (block.columns == 0) continue;
                const int64_t passed = block.key - keys.key;
                block_dots(&block, heads->q, transposed_side_after(transposed_k, passed), w->weights, stride);
                block_dots(&block, gradients->out, transposed_side_after(transposed_v, passed), w->slopes, stride);
                weights_and_slopes(p, w, &block);
                add_to_keys(p, &block, w->weights, gradients->out, gradients->v);
                add_to_keys(p, &block, w->slopes, heads->q, gradients->k);
                block_mix(&block, w->slopes, stride, side_after(k, passed), gradients->q, true);
            }
        }
    }
}

static void run_part(const pass *p, const workspace *w, int64_t task, int64_t part, int64_t round) {
    const dense_sizes *s = &p->s;
    const int64_t b = task * s->group / s->heads, first_head = task * s->group % s->heads;
    for (int64_t h = first_head; round == 0 && h < first_head + s->group; h++) {
        for (int64_t query = part * p->block_rows; query < s->queries; query += p->parts * p->block_rows) {
            prepare_queries(
                p, (dense_block){.b = b, .h = h, .query = query, .rows = spi_min(p->block_rows, s->queries - query)});
        }
    }
    for (int64_t key = part * p->tile_keys; key < s->keys; key += p->parts * p->tile_keys) {
        const dense_block keys = {.b = b, .h = first_head, .key = key, .columns = spi_min(p->tile_keys, s->keys - key)};
        if (round == 0) {
            zero_rows(p->gradients->k, b, first_head / s->group, key, keys.columns);
            zero_rows(p->gradients->v, b, first_head / s->group, key, keys.columns);
        }
        visit_tile(p, w, keys, (part + round) % p->parts);
    }
}

static bool is_broadcast(const spi_view *x, int axis) { return x && x->size[axis] > 1 && x->stride[axis] == 0; }

static bool find_hulls(pass *p) {
    const int64_t blocks = spi_ceil_div(p->s.queries, p->block_rows);
    p->hulls = spk_scratch(SP_CPU, (size_t)(p->s.batch * blocks) * sizeof *p->hulls);
    for (int64_t i = 0; p->hulls && i < p->s.batch * blocks; i++) {
        const int64_t query = i % blocks * p->block_rows, rows = spi_min(p->block_rows, p->s.queries - query);
        p->hulls[i] = hull_of(&p->s, &(dense_block){.b = i / blocks, .query = query, .rows = rows});
    }
    return p->hulls;
}

void dense_backward(const spk_dense_problem *problem, const spk_heads *gradients, const spi_view *dmask) {
    // A mask that is the same for all keys of a row changes no weight, and is just added to the log-sum-exp.
    if (dmask && (dmask->size[3] == 1 || is_broadcast(dmask, 3))) {
        const real *dlse = spi_address(problem->dlse);
        const int64_t heads = dmask->size[1], queries = dmask->size[2];
        for (int64_t row = 0; dlse && row < dmask->size[0] * heads * queries; row++)
            *row_of(dmask, row / queries / heads, row / queries % heads, row % queries) += dlse[row];
        dmask = NULL;
    }
    pass p = {.s = sizes_of(problem), .gradients = gradients, .dmask = dmask};
    const dense_sizes *s = &p.s;
    // Tasks that add to the same elements of the mask's gradient take turns.
    const int64_t tasks = s->batch * s->heads / s->group;
    const int64_t together = is_broadcast(dmask, 0) || is_broadcast(dmask, 1) ? 1 : tasks;
    // No part is too thin to fill a register tile.
    p.parts = count_parts(s->threads, together, spi_ceil_div(spi_min(s->queries, s->keys), TILE_COLUMNS));
    p.tile_keys = piece_size(s->keys, spi_min(most_keys(s), TILE_KEYS), p.parts, TILE_COLUMNS);
    // Under causal, short sequences skip more keys in thinner blocks.
    const int64_t most_rows = problem->causal && s->keys <= 2 * (int64_t)TILE_KEYS ? BLOCK_ROWS / 2 : BLOCK_ROWS;
    p.block_rows = piece_size(s->queries, most_rows, p.parts, TILE_ROWS);

    const int64_t keys = panel_reals(p.tile_keys, s->dk), values = panel_reals(p.tile_keys, s->dv);
    const int64_t logits = p.block_rows * logit_stride(p.tile_keys), reals = 2 * keys + values + 2 * logits;
    const int64_t rows = s->batch * s->heads * s->queries;
    real *scratch = spk_scratch(SP_CPU, (s->threads * reals + rows) * sizeof(real));
    if (!scratch) return;
    p.deltas = scratch + s->threads * reals;
    if (s->ranges && !find_hulls(&p)) return;

#pragma omp parallel num_threads(s->threads)
    {
        real *mine = scratch + omp_get_thread_num() * reals, *blocks = mine + 2 * keys + values;
        const workspace w = {mine, mine + keys, mine + 2 * keys, blocks, blocks + logits};
        for (int64_t first = 0; first < tasks; first += together) {
            for (int64_t round = 0; round < p.parts; round++) {
#pragma omp for schedule(guided)
                for (int64_t i = 0; i < together * p.parts; i++)
                    run_part(&p, &w, first + i / p.parts, i % p.parts, round);
            }
        }
    }
}
