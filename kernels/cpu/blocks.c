// Attention over listed blocks. The index is inverted, to give each block the queries that list it. A tile of the
// block's keys is then packed once, and those queries' heads are gathered into the rows of whole products, however few
// heads share the keys. The arithmetic is that of dense.c and dense_backward.c.
#include "kernels/cpu/rows.h"
#include "kernels/cpu/sparse_paths.h"

enum { TILE_KEYS = 128, ROWS = 8 * TILE_ROWS, LOGIT_ROW = TILE_KEYS + LINE_REALS };

// A sum of exp(logit - largest).
typedef struct {
    real largest, sum;
} weight_sum;

typedef struct {
    const spk_sparse_problem *problem;
    const spk_heads *gradients;  // NULL in the forward pass
    int64_t batches, heads, kv_heads, group, queries, keys, dk, dv, slots, blocks;
    int threads;
    int64_t *places;        // [B, Nq * K]: places in a batch entry's index, by block and then rising
    int64_t *starts;        // [B, blocks + 2]: where each block's places start
    weight_sum *row_sums;   // [B, Nq, H]
    weight_sum *slot_sums;  // [B, Nq, K, H], if the mean weights are wanted
    real *deltas;           // [B, Nq, H]: rowsum(dO * O), less the gradient of the log-sum-exp
    real *workspaces;
} pass;

typedef struct {
    real *transposed_keys, *values;  // packed; the backward pass transposes the values ...
    real *keys;                      // ... and packs the keys this way too
    real *q, *dout, *mixed;          // [ROWS, width]
    real *weights, *slopes;          // [ROWS, LOGIT_ROW]
} workspace;

// Some keys of one block, and some of the rows that attend to them. Ranges count from `key`.
typedef struct {
    int64_t b, kv_head, key, columns, count;
    spk_range hull;
    struct gathered_row {
        int64_t h, query, place;
        int64_t later_query;  // about a tile further on, to prefetch: the hardware cannot foresee it
        spk_range seen;
    } rows[ROWS];
} block_tile;

static bool suits_blocks(const spk_sparse_problem *problem) {
    const spk_heads *heads = &problem->heads;
    const int64_t listed = heads->q->size[2] * problem->index->size[2], group = heads->q->size[1] / heads->k->size[1];
    const int64_t blocks = spi_ceil_div(heads->k->size[2], problem->key_block);
    // A block must fill a few vectors, and have enough rows on average to repay its packing. Many shared heads
    // fill the tiles of one query as they are.
    return heads->v && problem->key_block >= 32 && listed >= blocks && listed * group >= 16 * blocks && group <= 16;
}

static size_t blocks_saved_bytes(const spk_sparse_problem *problem) {
    const int64_t *size = problem->heads.q->size;
    return (size_t)(size[0] * size[1] * size[2]) * sizeof(weight_sum);
}

// ---- Both passes ----

// A counting sort.
static void invert_index(const pass *p, int64_t b) {
    const int64_t count = p->queries * p->slots;
    const int32_t *index = (const int32_t *)spk_data(p->problem->index) + b * count;
    int64_t *starts = p->starts + b * (p->blocks + 2), *places = p->places + b * count;
    memset(starts, 0, (size_t)(p->blocks + 2) * sizeof *starts);
    for (int64_t i = 0; i < count; i++) starts[index[i] + 2] += index[i] >= 0;
    for (int64_t block = 0; block < p->blocks; block++) starts[block + 2] += starts[block + 1];
    for (int64_t i = 0; i < count; i++) {
        if (index[i] >= 0) places[starts[index[i] + 1]++] = i;
    }
}

// The first of a block's places that belongs to `query` or a later one.
static const int64_t *first_place(const pass *p, int64_t b, int64_t block, int64_t query) {
    const int64_t *starts = p->starts + b * (p->blocks + 2) + block, *places = p->places + b * p->queries * p->slots;
    int64_t low = starts[0], high = starts[1];
    while (low < high) {
        const int64_t middle = (low + high) / 2;
        if (places[middle] < query * p->slots) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return places + low;
}

static int64_t padded_width(const pass *p) { return spi_round_up(spi_max(p->dk, p->dv), TILE_COLUMNS); }
static int64_t workspace_size(const pass *p) {
    return 3 * padded_width(p) * (TILE_KEYS + ROWS) + 2L * ROWS * LOGIT_ROW;
}

static workspace own_workspace(const pass *p) {
    const int64_t side = TILE_KEYS * padded_width(p), rows = ROWS * padded_width(p);
    real *sides = p->workspaces + omp_get_thread_num() * workspace_size(p), *q = sides + 3 * side,
         *weights = q + 3 * rows;
    return (workspace){sides,    sides + side, sides + 2 * side, q,
                       q + rows, q + 2 * rows, weights,          weights + (int64_t)ROWS * LOGIT_ROW};
}

static bool begin_pass(pass *p, const spk_sparse_problem *problem) {
    const int64_t *q = problem->heads.q->size, *v = problem->heads.v->size;
    *p = (pass){problem,
                .batches = q[0],
                .heads = q[1],
                .kv_heads = v[1],
                .group = q[1] / v[1],
                .queries = q[2],
                .keys = v[2],
                .dk = q[3],
                .dv = v[3],
                .slots = problem->index->size[2],
                .blocks = spi_ceil_div(v[2], problem->key_block),
                .row_sums = spi_address(problem->saved)};
    const int64_t places = p->batches * p->queries * p->slots;
    const double work = (double)(places * p->heads) * (double)(problem->key_block * (p->dk + p->dv));
    p->threads = work < 8.0 * PARALLEL_ELEMENTS ? 1 : omp_get_max_threads();
    p->places = spk_scratch(SP_CPU, (size_t)(places + p->batches * (p->blocks + 2)) * sizeof *p->places);
    p->workspaces = spk_scratch(SP_CPU, (size_t)(p->threads * workspace_size(p)) * sizeof(real));
    if (!p->places || !p->workspaces) return false;
    p->starts = p->places + places;
    for (int64_t b = 0; b < p->batches; b++) invert_index(p, b);
    return true;
}

static int64_t row_number(const pass *p, int64_t b, int64_t h, int64_t query) {
    return (b * p->queries + query) * p->heads + h;
}

static void pack(const block_tile *t, const spi_view *x, bool transposed, real *panels) {
    const real *rows = row_of(x, t->b, t->kv_head, t->key);
    if (transposed) {
        pack_transposed(panels, rows, x->stride[2], x->size[3], t->columns);
    } else {
        tile_pack(panels, rows, x->stride[2], 1, t->columns, x->size[3]);
    }
}

// dots = the tile's rows of x, which are gathered into `rows`, times transposed panels.
static void gathered_dots(const block_tile *t, const spi_view *x, real *rows, const real *panels, real *dots) {
    const int64_t width = x->size[3], start = (int64_t)t->hull.start / TILE_COLUMNS * TILE_COLUMNS;
    for (int64_t r = 0; r < t->count; r++)
        memcpy(rows + r * width, row_of(x, t->b, t->rows[r].h, t->rows[r].query), (size_t)width * sizeof(real));
    tile_product(&(tile){t->count, spi_round_up(t->hull.end, LANES) - start, width, .a = rows, .a_row = width,
                         .a_step = 1, .b = panels + start * width, .b_row = TILE_COLUMNS,
                         .b_panel = width * TILE_COLUMNS, .c = dots + start, .c_row = LOGIT_ROW});
}

// The tile's rows of x = themselves times their `factors`, if any, plus weights times panels.
static void scattered_mix(const block_tile *t, const workspace *w, const real *weights, const real *panels,
                          const real *factors, const spi_view *x) {
    const int64_t width = x->size[3], start = t->hull.start;
    tile_product(&(tile){t->count, width, t->hull.end - start, .a = weights + start, .a_row = LOGIT_ROW, .a_step = 1,
                         .b = panels + start * TILE_COLUMNS, .b_row = TILE_COLUMNS,
                         .b_panel = t->columns * TILE_COLUMNS, .c = w->mixed, .c_row = width});
    for (int64_t r = 0; r < t->count; r++) {
        real *to = row_of(x, t->b, t->rows[r].h, t->rows[r].query);
        const real *from = w->mixed + r * width, factor = factors ? factors[r] : 1;
#pragma omp simd
        for (int64_t i = 0; i < width; i++) to[i] = to[i] * factor + from[i];
    }
}

// Scales a row of dot products up to the hull's end, with -inf for the keys that it does not see. Returns the largest.
ALWAYS_INLINE real finish_logits(const pass *p, const block_tile *t, int64_t row, real *x) {
    const spk_range seen = t->rows[row].seen;
    const real scale = (real)p->problem->scale;
    vector largest = vector_of(-REAL_MAX);
    for (int64_t j = 0; j < t->hull.end; j += LANES) {
        vector logits = vector_load(x + j) * scale;
        if (j < seen.start || j + LANES > seen.end) {
            const vector_mask inside = vector_first_lanes(seen.end - j) & ~vector_first_lanes(seen.start - j);
            logits = vector_where(inside, logits, vector_of(-INFINITY));
        }
        vector_store(x + j, logits);
        largest = vector_max(logits, largest);
    }
    return vector_largest(largest);
}

typedef void tile_function(const pass *p, const workspace *w, const block_tile *t);

// Hands the heads of these places to `use`, up to ROWS at a time. Their ranges never have a gap between them: a key
// there may be NaN, which a weight of zero would not stop.
static void visit_rows(const pass *p, const workspace *w, block_tile *t, const int64_t *place, const int64_t *end,
                       tile_function *use) {
    for (t->count = 0; place < end; place++) {
        const int64_t query = *place / p->slots,
                      later_query = place[spi_min(spi_ceil_div(ROWS, p->group), end - place - 1)] / p->slots;
        const spk_range range = spk_ranges(p->problem->ranges)[t->b * p->queries + query];
        const spk_range seen = {(int32_t)spi_max(0, range.start - t->key),
                                (int32_t)spi_min(t->columns, range.end - t->key)};
        for (int64_t h = t->kv_head * p->group; seen.start < seen.end && h < (t->kv_head + 1) * p->group; h++) {
            if (t->count == ROWS || (t->count && (seen.start > t->hull.end || seen.end < t->hull.start))) {
                use(p, w, t);
                t->count = 0;
            }
            t->hull = t->count ? spk_join_ranges(t->hull, seen) : seen;
            t->rows[t->count++] = (struct gathered_row){h, query, *place, later_query, seen};
        }
    }
    if (t->count) use(p, w, t);
}

// One block of a key/value head, which counts over the batch, with those of queries `first` up to `end` that list it.
static void visit_block(const pass *p, int64_t head, int64_t block, int64_t first, int64_t end, tile_function *use) {
    const spk_heads *heads = &p->problem->heads;
    const int64_t b = head / p->kv_heads, end_key = spi_min((block + 1) * p->problem->key_block, p->keys);
    const int64_t *places = first_place(p, b, block, first), *end_place = first_place(p, b, block, end);
    if (places == end_place) return;
    const workspace w = own_workspace(p);
    block_tile t = {.b = b, .kv_head = head % p->kv_heads};
    for (t.key = block * p->problem->key_block; t.key < end_key; t.key += TILE_KEYS) {
        t.columns = spi_min(TILE_KEYS, end_key - t.key);
        pack(&t, heads->k, true, w.transposed_keys);
        pack(&t, heads->v, p->gradients, w.values);
        if (p->gradients) pack(&t, heads->k, false, w.keys);
        visit_rows(p, &w, &t, places, end_place, use);
    }
}

// ---- Forward ----

// Each step is a loop of its own, so that the rows overlap in the processor.
static void forward_tile(const pass *p, const workspace *w, const block_tile *t) {
    real shifts[ROWS], factors[ROWS];
    gathered_dots(t, p->problem->heads.q, w->q, w->transposed_keys, w->weights);
    for (int64_t r = 0; r < t->count; r++) shifts[r] = finish_logits(p, t, r, w->weights + r * LOGIT_ROW);
    for (int64_t r = 0; r < t->count; r++) {
        weight_sum *row = p->row_sums + row_number(p, t->b, t->rows[r].h, t->rows[r].query);
        shifts[r] = shifts[r] > row->largest ? shifts[r] : row->largest;
        factors[r] = row->largest - shifts[r];
        row->largest = shifts[r];
    }
#pragma omp simd
    for (int64_t r = 0; r < t->count; r++) factors[r] = spk_exp(factors[r]);
    for (int64_t r = 0; r < t->count; r++) {
        fetch_row(p->problem->heads.out, t->b, t->rows[r].h, t->rows[r].query);
        fetch_row(p->problem->heads.q, t->b, t->rows[r].h, t->rows[r].later_query);
        const real sum = exponentiate(w->weights + r * LOGIT_ROW, w->weights + r * LOGIT_ROW, t->hull.end, shifts[r]);
        weight_sum *row = p->row_sums + row_number(p, t->b, t->rows[r].h, t->rows[r].query);
        row->sum = row->sum * factors[r] + sum;
        if (!p->slot_sums) continue;
        weight_sum *slot = p->slot_sums + (t->b * p->queries * p->slots + t->rows[r].place) * p->heads + t->rows[r].h;
        *slot = (weight_sum){shifts[r], slot->sum == 0 ? sum : slot->sum * spk_exp(slot->largest - shifts[r]) + sum};
    }
    scattered_mix(t, w, w->weights, w->values, factors, p->problem->heads.out);
}

static real inverse_of(weight_sum row) { return row.sum == 0 ? 0 : 1 / row.sum; }

static void forward_queries(const pass *p, int64_t head, int64_t first, int64_t end) {
    const int64_t b = head / p->kv_heads, first_head = head % p->kv_heads * p->group;
    real *lse = spi_address(p->problem->lse);
    for (int64_t query = first; query < end; query++) {
        for (int64_t h = first_head; h < first_head + p->group; h++) {
            p->row_sums[row_number(p, b, h, query)] = (weight_sum){-REAL_MAX, 0};
            memset(row_of(p->problem->heads.out, b, h, query), 0, (size_t)p->dv * sizeof(real));
        }
    }
    for (int64_t block = 0; block < p->blocks; block++) visit_block(p, head, block, first, end, forward_tile);
    for (int64_t query = first; query < end; query++) {
        for (int64_t h = first_head; h < first_head + p->group; h++) {
            const weight_sum row = p->row_sums[row_number(p, b, h, query)];
            scale_row(row_of(p->problem->heads.out, b, h, query), p->dv, inverse_of(row));
            if (lse) lse[(b * p->heads + h) * p->queries + query] = row.largest + LIBM(log)(row.sum);
        }
    }
}

// `place` counts over the batch.
static real mean_weight(const pass *p, int64_t place) {
    const weight_sum *slots = p->slot_sums + place * p->heads, *rows = p->row_sums + place / p->slots * p->heads;
    real sum = 0;
    for (int64_t h = 0; h < p->heads; h++) {
        if (slots[h].sum != 0) sum += slots[h].sum * spk_exp(slots[h].largest - rows[h].largest) / rows[h].sum;
    }
    return sum / (real)p->heads;
}

static void blocks_forward(const spk_sparse_problem *problem, real *mean_weights) {
    pass p;
    if (!begin_pass(&p, problem)) return;
    const int64_t places = mean_weights ? p.batches * p.queries * p.slots : 0, heads = p.batches * p.kv_heads;
    const size_t slot_bytes = (size_t)(places * p.heads) * sizeof(weight_sum);
    if (!p.row_sums) p.row_sums = spk_scratch(SP_CPU, blocks_saved_bytes(problem));
    if (mean_weights) p.slot_sums = spk_scratch(SP_CPU, slot_bytes);
    if (!p.row_sums || (mean_weights && !p.slot_sums)) return;
    if (mean_weights) memset(p.slot_sums, 0, slot_bytes);
    const int64_t parts = count_parts(p.threads, heads, p.queries);

#pragma omp parallel num_threads(p.threads)
    {
#pragma omp for schedule(dynamic)
        for (int64_t task = 0; task < heads * parts; task++) {
            const int64_t part = task % parts;
            forward_queries(&p, task / parts, p.queries * part / parts, p.queries * (part + 1) / parts);
        }
#pragma omp for schedule(static) nowait
        for (int64_t place = 0; place < places; place++) mean_weights[place] = mean_weight(&p, place);
    }
}

// ---- Backward ----

// The tile's rows of a key's gradient += factors^T times the gathered rows.
static void add_to_keys(const block_tile *t, const real *factors, const real *rows, const spi_view *gradient) {
    const int64_t width = gradient->size[3], start = t->hull.start;
    tile_product(&(tile){t->hull.end - start, width, t->count, .a = factors + start, .a_row = 1, .a_step = LOGIT_ROW,
                         .b = rows, .b_row = width, .c = row_of(gradient, t->b, t->kv_head, t->key + start),
                         .c_row = gradient->stride[2], .accumulate = true});
}

static void backward_tile(const pass *p, const workspace *w, const block_tile *t) {
    gathered_dots(t, p->problem->heads.q, w->q, w->transposed_keys, w->weights);
    gathered_dots(t, p->gradients->out, w->dout, w->values, w->slopes);
    for (int64_t r = 0; r < t->count; r++) finish_logits(p, t, r, w->weights + r * LOGIT_ROW);
    for (int64_t r = 0; r < t->count; r++) {
        fetch_row(p->gradients->q, t->b, t->rows[r].h, t->rows[r].query);
        fetch_row(p->problem->heads.q, t->b, t->rows[r].h, t->rows[r].later_query);
        fetch_row(p->gradients->out, t->b, t->rows[r].h, t->rows[r].later_query);
        const int64_t number = row_number(p, t->b, t->rows[r].h, t->rows[r].query);
        const real shift = p->row_sums[number].largest, factor = inverse_of(p->row_sums[number]);
        const real delta = p->deltas[number], scale = (real)p->problem->scale;
        real *weights = w->weights + r * LOGIT_ROW, *slopes = w->slopes + r * LOGIT_ROW;
        for (int64_t j = 0, end = t->hull.end; j < end; j += LANES) {
            const vector weight = vector_exp(vector_load(weights + j) - shift) * factor;
            vector_store(weights + j, weight);
            vector_store(slopes + j, (vector_load(slopes + j) - delta) * scale * weight);
        }
    }
    add_to_keys(t, w->weights, w->dout, p->gradients->v);
    add_to_keys(t, w->slopes, w->q, p->gradients->k);
    scattered_mix(t, w, w->slopes, w->keys, NULL, p->gradients->q);
}

// Finds the deltas of one of a batch entry's queries, and clears its dq.
static void prepare_query(const pass *p, int64_t b, int64_t query) {
    const real *dlse = spi_address(p->problem->dlse);
    for (int64_t h = 0; h < p->heads; h++) {
        p->deltas[row_number(p, b, h, query)] =
            dot_rows(row_of(p->problem->heads.out, b, h, query), row_of(p->gradients->out, b, h, query), p->dv) -
            (dlse ? dlse[(b * p->heads + h) * p->queries + query] : 0);
        memset(row_of(p->gradients->q, b, h, query), 0, (size_t)p->dk * sizeof(real));
    }
}

// The blocks of a key/value head are dealt out to its parts. In round r, part p takes its own blocks with the queries
// of part p + r, so no two threads add to the same row.
static void backward_part(const pass *p, int64_t head, int64_t part, int64_t parts, int64_t round) {
    const int64_t b = head / p->kv_heads, key_block = p->problem->key_block, queries = (part + round) % parts;
    for (int64_t block = part; block < p->blocks; block += parts) {
        if (round == 0) {
            const int64_t key = block * key_block, count = spi_min(key_block, p->keys - key);
            zero_rows(p->gradients->k, b, head % p->kv_heads, key, count);
            zero_rows(p->gradients->v, b, head % p->kv_heads, key, count);
        }
        visit_block(p, head, block, p->queries * queries / parts, p->queries * (queries + 1) / parts, backward_tile);
    }
}

static void blocks_backward(const spk_sparse_problem *problem, const spk_heads *gradients) {
    pass p;
    if (!begin_pass(&p, problem)) return;
    p.gradients = gradients;
    p.deltas = spk_scratch(SP_CPU, (size_t)(p.batches * p.queries * p.heads) * sizeof(real));
    if (!p.deltas) return;
    const int64_t heads = p.batches * p.kv_heads, parts = count_parts(p.threads, heads, spi_min(p.blocks, p.queries));

#pragma omp parallel num_threads(p.threads)
    {
#pragma omp for schedule(static)
        for (int64_t i = 0; i < p.batches * p.queries; i++) prepare_query(&p, i / p.queries, i % p.queries);
        for (int64_t round = 0; round < parts; round++) {
#pragma omp for schedule(dynamic)
            for (int64_t task = 0; task < heads * parts; task++)
                backward_part(&p, task / parts, task % parts, parts, round);
        }
    }
}

const sparse_path blocks_path = {"register tiles over the queries that list each block", suits_blocks,
                                 blocks_saved_bytes, blocks_forward, blocks_backward};
