// The selector's loss and its gradients, a query at a time.
#include "kernels/selector_loss.h"

#include "kernels/cpu/listed.h"

// One thread's memory, in rows with room for a query's keys in whole vectors.
typedef struct {
    int64_t row, longest_run;
    real *scores;  // [longest_run, row]
    real *weights, *target;
    int32_t *spare;  // two rows
    real *dots;      // [J, row], for several heads
} workspace;

// Returns KL(target || softmax(scale scores)), and replaces the scores by their gradient.
static real divergence(const workspace *w, real *scores, int64_t count, real scale) {
    const real largest = scale_scores(scores, count, scale);
    const real sum = exponentiate(w->weights, scores, count, largest);
    const real log_sum = spk_log(sum);
    vector loss = {0}, mass = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        const vector target = load_padded(w->target, i, count, 0);
        const vector log_weight = vector_load(scores + i) - largest - log_sum;
        loss += vector_where(target == 0, (vector){0}, target * (vector_log(target) - log_weight));
        mass += target;
    }
    const real share = sum == 0 ? 0 : vector_sum(mass) / sum;
    for (int64_t i = 0; i < count; i += LANES) {
        vector_store(scores + i, (vector_load(w->weights + i) * share - vector_load(w->target + i)) * scale);
    }
    return vector_sum(loss);
}

// Turns the heads' dot products into their gradients, given that of the scores, and finds that of the heads' weights.
static void head_gradients(const workspace *w, int64_t count, const real *sw, int64_t heads, real *dsw) {
    for (int64_t j = 0; j < heads; j++) {
        real *dots = w->dots + j * w->row;
        vector sum = {0};
        for (int64_t i = 0; i < count; i += LANES) {
            const vector dot = load_padded(dots, i, count, 0), gradient = load_padded(w->scores, i, count, 0);
            sum += vector_max((vector){0}, dot) * gradient;
            vector_store(dots + i, vector_where(dot > 0, gradient * sw[j], (vector){0}));
        }
        dsw[j] = vector_sum(sum);
    }
}

// ---- One row of whole vectors, for which a tile would be mostly overhead ----

typedef struct {
    const real *sq, *sk;
    int64_t sk_row, width;
    key_list list;
} lone_query;

// Past the list's end its last key is read again.
static void lone_scores(const lone_query *x, real *scores) {
    for (int64_t i = 0; i < x->list.count; i += LANES) {
        vector sums[LANES];
        UNROLLED for (int64_t lane = 0; lane < LANES; lane++) {
            const real *row = x->sk + x->list.keys[spi_min(i + lane, x->list.count - 1)] * x->sk_row;
            sums[lane] = vector_load(x->sq) * vector_load(row);
            for (int64_t f = LANES; f < x->width; f += LANES)
                sums[lane] += vector_load(x->sq + f) * vector_load(row + f);
        }
        vector_store(scores + i, vector_sum_each(sums));
    }
}

ALWAYS_INLINE void lone_gradients(lone_query x, const real *slopes, real *dsq, real *dsk, int64_t f, int vectors) {
    vector own[PIECE_VECTORS], sums[PIECE_VECTORS] = {0};
    UNROLLED for (int64_t v = 0; v < vectors; v++) own[v] = vector_load(x.sq + f + v * LANES);
    for (int64_t i = 0; i < x.list.count; i++) {
        const real *row = x.sk + x.list.keys[i] * x.sk_row + f, slope = slopes[i];
        real *to = dsk + x.list.keys[i] * x.width + f;
        UNROLLED for (int64_t v = 0; v < vectors; v++) {
            sums[v] += slope * vector_load(row + v * LANES);
            vector_store(to + v * LANES, vector_load(to + v * LANES) + slope * own[v]);
        }
    }
    UNROLLED for (int64_t v = 0; v < vectors; v++) vector_store(dsq + f + v * LANES, sums[v]);
}

// ---- All queries ----

// Takes up to `most` queries from `number` on, and returns how many. `dsk` [Nk, S] is added to.
// The rows of the products are the queries, or the heads of just one.
static int64_t run_queries(const spk_selector_problem *p, const workspace *w, int64_t batch, int64_t number,
                           int64_t most, real *dsk) {
    const int64_t at = batch * p->sq->size[1] + number, width = p->sk->size[2];
    const int64_t heads = p->sw ? p->sw->size[2] : 1, sq_row = p->sq->stride[p->sw ? 2 : 1];
    const int64_t listed = p->index->size[2], sk_row = p->sk->stride[1];
    const int32_t *index = (const int32_t *)spk_data(p->index) + at * listed;
    const int64_t run = run_length(index, listed, spi_min(most, w->longest_run));
    const key_list list = list_keys(index, listed, p->ordered, w->spare);
    const real *sq = (const real *)spk_data(p->sq) + batch * p->sq->stride[0] + number * p->sq->stride[1];
    const real *sk = (const real *)spk_data(p->sk) + batch * p->sk->stride[0];
    const real *sw = p->sw ? row_of(p->sw, batch, number, 0) : NULL;
    real *dots = sw ? w->dots : w->scores;

    const lone_query lone = {sq, sk, sk_row, width, list};
    const bool is_lone = run * heads == 1 && width % LANES == 0;
    if (is_lone) {
        lone_scores(&lone, dots);
    } else {
        tile_dots(&(tile){run * heads, list.count, width, .a = sq, .a_row = sq_row, .b = sk, .b_row = sk_row,
                          .b_index = list.keys, .c = dots, .c_row = w->row});
    }
    if (sw) add_heads(w->scores, list.count, dots, w->row, sw, heads, false);
    for (int64_t r = 0; r < run; r++) {
        const real *target = (const real *)spi_address(p->target) + (at + r) * listed;
        if (list.places) {
            for (int64_t i = 0; i < list.count; i++) w->target[i] = target[list.places[i]];
        } else {
            memcpy(w->target, target, (size_t)list.count * sizeof(real));
        }
        ((real *)spi_address(p->losses))[at + r] = divergence(w, w->scores + r * w->row, list.count, (real)p->scale);
    }
    if (!dsk) return run;
    if (sw) head_gradients(w, list.count, sw, heads, (real *)spi_address(p->dsw) + at * heads);
    real *dsq = (real *)spi_address(p->dsq) + at * heads * width;
    if (is_lone) {
        IN_PIECES(width, lone_gradients, lone, dots, dsq, dsk)
        return run;
    }
    tile_product(&(tile){run * heads, width, list.count, .a = dots, .a_row = w->row, .a_step = 1, .b = sk,
                         .b_row = sk_row, .b_index = list.keys, .c = dsq, .c_row = width});
    tile_product(&(tile){list.count, width, run * heads, .a = dots, .a_row = 1, .a_step = w->row, .b = sq,
                         .b_row = sq_row, .c = dsk, .c_row = width, .c_index = list.keys, .accumulate = true});
    return run;
}

static void run_part(const spk_selector_problem *p, const workspace *w, partition cut, int64_t part, real *copies) {
    const int64_t size = p->sk->size[1] * p->sk->size[2];
    for (query_run run = first_run(cut, part); run.first < run.end; run = next_run(cut, part, run)) {
        real *dsk = p->dsk.buffer ? (real *)spi_address(p->dsk) + run.group * size : NULL;
        if (dsk && run.first > 0) dsk = memset(copies + (part - 1) * size, 0, (size_t)size * sizeof(real));
        for (int64_t number = run.first; number < run.end;)
            number += run_queries(p, w, run.group, number, run.end - number, dsk);
    }
}

static void over_listed_keys(const spk_selector_problem *p) {
    const int64_t batches = p->sq->size[0], queries = p->sq->size[1], keys = p->sk->size[1], width = p->sk->size[2];
    const int64_t listed = p->index->size[2], row = spi_round_up(listed, LINE_REALS), size = keys * width;
    int64_t parts = batches * queries * listed < PARALLEL_ELEMENTS / 4 ? 1 : omp_get_max_threads();
    // Clearing and adding the copies may cost a quarter of what the queries add to them.
    if (p->dsk.buffer) parts = spi_min(parts, affordable_parts(batches, queries, size, listed * width / 4));
    const partition cut = {batches, queries, parts};
    const int64_t longest = p->sw ? 1 : longest_run(row), own_size = (4 + longest + (p->sw ? p->sw->size[2] : 0)) * row;
    real *memory =
        spk_scratch(SP_CPU, (size_t)(parts * own_size + (p->dsk.buffer ? copies_of(cut) * size : 0)) * sizeof(real));
    if (!memory) return;
    real *copies = memory + parts * own_size;

#pragma omp parallel if (parts > 1)
    {
#pragma omp for schedule(static)
        for (int64_t part = 0; part < parts; part++) {
            real *own = memory + part * own_size;
            const workspace w = {row,
                                 longest,
                                 .weights = own,
                                 .target = own + row,
                                 .spare = (int32_t *)(own + 2 * row),
                                 .scores = own + 4 * row,
                                 .dots = own + (4 + longest) * row};
            run_part(p, &w, cut, part, copies);
        }
        for (int64_t batch = 0; batch < batches && p->dsk.buffer; batch++) {
            if (!group_has_copies(cut, batch)) continue;
#pragma omp for schedule(static) nowait
            for (int64_t key = 0; key < keys; key++) {
                add_copies(cut, batch, (real *)spi_address(p->dsk) + batch * size + key * width, copies + key * width,
                           size, width);
            }
        }
    }
}

CPU_KERNELS(selector_loss) = {.over_listed_keys = over_listed_keys};
