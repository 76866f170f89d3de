// Attention over listed keys, where a key/value head is small and few heads share it. A tile of one query's
// heads would be mostly overhead, so each row of q goes alone, with its vectors in registers. What is gathered is
// packed first, which keeps it in the first cache. The backward pass inverts the lists, so that dk and dv are gathered
// too.
#include "kernels/cpu/listed.h"
#include "kernels/cpu/sparse_paths.h"

enum {
    MOST_GROUP = 8,
    MOST_REALS = 1 << 15,          // of a head's keys and values
    ROWS = 96,                     // the queries that are taken together
    AHEAD = 8,                     // how many rows early a row is fetched
    STEP = LANES < 4 ? LANES : 4,  // the entries of a list that are mixed at a time
    THREAD_WORK = 1 << 16,         // the multiply-adds that make a thread worth starting
};

static int64_t group_of(const spk_sparse_problem *p) { return p->heads.q->size[1] / p->heads.k->size[1]; }
static int64_t width_of(const spk_sparse_problem *p) { return p->heads.k->size[3] + p->heads.v->size[3]; }
static int64_t row_of_weights(const spk_sparse_problem *p) { return spi_round_up(p->index->size[2], LINE_REALS); }

// The weights are always saved, so they must be few. Keys that are listed often enough to pack are never bf16.
static bool suits(const spk_sparse_problem *p) {
    if (!p->heads.v || p->key_block > 1 || group_of(p) > MOST_GROUP) return false;
    const int64_t keys = p->heads.k->size[2], listed = p->index->size[2];
    return p->heads.k->size[3] % LANES == 0 && p->heads.v->size[3] % LANES == 0 && keys * width_of(p) <= MOST_REALS &&
           listed <= 2 * width_of(p) && spi_min(p->heads.q->size[2], ROWS) * listed >= 4 * keys;
}

static size_t saved_bytes(const spk_sparse_problem *p) {
    const int64_t *size = p->heads.q->size;
    return (size_t)(size[0] * size[1] * size[2] * row_of_weights(p)) * sizeof(real);
}

// ---- One row. Each function takes `vectors` of its features, from f on. ----

// Some packed rows, and then a row of zeros: up to a whole vector in a query's list, and a whole step in a key's.
typedef struct {
    const int32_t *offsets;
    int64_t count;
} row_list;

#define EACH_VECTOR UNROLLED for (int64_t v = 0; v < vectors; v++)

// dots (+)= x . rows
ALWAYS_INLINE void dot_piece(real *dots, const real *x, const real *rows, row_list list, int64_t f, int vectors) {
    vector own[PIECE_VECTORS];
    EACH_VECTOR own[v] = vector_load(x + f + v * LANES);
    rows += f;
    KEEP_POINTER(rows);
    for (int64_t i = 0; i < list.count; i += LANES) {
        vector sums[LANES];
        UNROLLED for (int lane = 0; lane < LANES; lane++) {
            const real *row = rows + list.offsets[i + lane];
            EACH_VECTOR sums[lane] = v ? sums[lane] + own[v] * vector_load(row + v * LANES) : own[v] * vector_load(row);
        }
        const vector each = vector_sum_each(sums);
        vector_store(dots + i, f ? each + vector_load(dots + i) : each);
    }
}

// out (+)= weights times rows. The weight of entry i is at places[i], or without those at i.
ALWAYS_INLINE void mix_piece(real *out, bool accumulate, const real *weights, bool scattered, const int32_t *places,
                             const real *rows, row_list list, int64_t f, int vectors) {
    vector sums[2][PIECE_VECTORS];
    EACH_VECTOR sums[0][v] = accumulate ? vector_load(out + f + v * LANES) : (vector){0}, sums[1][v] = (vector){0};
    rows += f;
    KEEP_POINTER(rows);
    for (int64_t i = 0; i < list.count; i += STEP) {
        UNROLLED for (int s = 0; s < STEP; s++) {
            const real weight = weights[scattered ? places[i + s] : i + s], *row = rows + list.offsets[i + s];
            EACH_VECTOR sums[s % 2][v] += weight * vector_load(row + v * LANES);
        }
    }
    EACH_VECTOR vector_store(out + f + v * LANES, sums[0][v] + sums[1][v]);
}

// ---- Up to ROWS queries of a batch entry ----

// One thread's memory.
typedef struct {
    const spk_sparse_problem *problem;
    int64_t row, packed_row;
    real *keys, *values;  // [Nk + 1, packed_row]
    real *own_rows;       // [ROWS + 1, packed_row], of q or dO
    real *scores;         // [ROWS, row]
    int32_t *offsets;     // [ROWS, row]
    int32_t *spare;       // [ROWS, 2 row]
    // The inverted lists, end to end: where each key's starts and ends, and each entry's query and weight.
    int32_t *starts, *ends, *query_offsets, *weight_places;

    int64_t batch, first, count;
    key_list lists[ROWS];
} workspace;

// Lays out `memory`, if there is any, and returns its size in reals.
static int64_t lay_out(workspace *w, const spk_sparse_problem *p, real *memory) {
    const int64_t row = row_of_weights(p), area = ROWS * row, keys = spi_round_up(p->heads.k->size[2] + 1, LINE_REALS);
    const int64_t packed_row = spi_max(p->heads.k->size[3], p->heads.v->size[3]), entries = area + STEP * keys;
    const int64_t reals = (2 * keys + ROWS + LINE_REALS) * packed_row + area,
                  integers = 3 * area + 2 * (keys + entries);
    if (!memory) return reals + integers;
    w->problem = p, w->row = row, w->packed_row = packed_row, w->count = 0;
    w->scores = memory, w->keys = w->scores + area, w->values = w->keys + keys * packed_row;
    w->own_rows = w->values + keys * packed_row;
    w->offsets = (int32_t *)(memory + reals), w->spare = w->offsets + area, w->starts = w->spare + 2 * area;
    w->ends = w->starts + keys, w->query_offsets = w->ends + keys, w->weight_places = w->query_offsets + entries;
    return reals + integers;
}

// Rows of one head, and then the row of zeros.
static void pack(const workspace *w, real *to, const spi_view *x, int64_t batch, int64_t head, int64_t first,
                 int64_t count) {
    const int64_t width = x->size[3], stride = x->stride[2], packed_row = w->packed_row;
    for (const real *from = row_of(x, batch, head, first); count > 0; count--, from += stride, to += packed_row) {
        for (int64_t f = 0; f < width; f += LANES) {
            __builtin_prefetch(from + AHEAD * stride + f);
            vector_store(to + f, vector_load(from + f));
        }
    }
    memset(to, 0, (size_t)width * sizeof *to);
}

static void pack_head(const workspace *w, int64_t batch, int64_t kv_head) {
    const spk_heads *x = &w->problem->heads;
    pack(w, w->keys, x->k, batch, kv_head, 0, x->k->size[2]);
    pack(w, w->values, x->v, batch, kv_head, 0, x->v->size[2]);
}

// Takes the queries from `first` on, and before `end`. Returns false if it has them already, as it does for all heads
// but the first of a short sequence.
static bool take_queries(workspace *w, int64_t batch, int64_t first, int64_t end) {
    const spk_sparse_problem *p = w->problem;
    const int64_t slots = p->index->size[2], row = w->row, count = spi_min(ROWS, end - first);
    if (w->count == count && w->batch == batch && w->first == first) return false;
    w->batch = batch, w->first = first, w->count = count;
    const int32_t *index = (const int32_t *)spk_data(p->index) + (batch * p->index->size[1] + first) * slots;
    const int32_t packed_row = (int32_t)w->packed_row, zeros = (int32_t)p->heads.k->size[2] * packed_row;
    for (int64_t r = 0; r < count; r++) {
        const key_list list = w->lists[r] = list_keys(index + r * slots, slots, p->ordered, w->spare + 2 * r * row);
        int32_t *offsets = w->offsets + r * row;
#pragma omp simd
        for (int64_t i = 0; i < list.count; i++) offsets[i] = list.keys[i] * packed_row;
        for (int64_t i = list.count; i < row; i++) offsets[i] = zeros;
    }
    return true;
}

// A counting sort. What pads a key's list has the weight of its last entry, beside the row of zeros.
static void invert_lists(const workspace *w) {
    const int64_t keys = w->problem->heads.k->size[2];
    const int32_t count = (int32_t)w->count, row = (int32_t)w->row, packed_row = (int32_t)w->packed_row;
    int32_t *restrict ends = w->ends, *restrict offsets = w->query_offsets, *restrict places = w->weight_places;
    memset(ends, 0, (size_t)keys * sizeof *ends);
    for (int32_t r = 0; r < count; r++) {
        const key_list list = w->lists[r];
        for (int64_t i = 0; i < list.count; i++) ends[list.keys[i]]++;
    }
    for (int32_t key = 0, start = 0; key < keys; key++) {
        const int32_t room = (int32_t)spi_round_up(ends[key], STEP);
        w->starts[key] = ends[key] = start;
        start += room;
    }
    for (int32_t r = 0; r < count; r++) {
        const key_list list = w->lists[r];
        for (int32_t i = 0; i < list.count; i++) {
            const int32_t entry = ends[list.keys[i]]++;
            offsets[entry] = r * packed_row, places[entry] = r * row + i;
        }
    }
    for (int64_t key = 0; key < keys; key++) {
        for (int32_t entry = ends[key]; entry % STEP; entry++)
            offsets[entry] = count * packed_row, places[entry] = places[entry - 1];
    }
}

ALWAYS_INLINE row_list keys_of(const workspace *w, int64_t r) {
    return (row_list){w->offsets + r * w->row, w->lists[r].count};
}

// The first query's place in [B, H, Nq].
static int64_t place_of(const workspace *w, int64_t head) {
    const int64_t *size = w->problem->heads.q->size;
    return (w->batch * size[1] + head) * size[2] + w->first;
}

// dots [ROWS, row] = the queries' rows of x . their listed rows
static void dot_queries(const workspace *w, real *dots, const spi_view *x, int64_t head, const real *rows) {
    const int64_t width = x->size[3], stride = x->stride[2];
    const real *own = row_of(x, w->batch, head, w->first);
    for (int64_t r = 0; r < w->count; r++, own += stride, dots += w->row) {
        for (int64_t f = 0; f < width; f += LINE_REALS) __builtin_prefetch(own + AHEAD * stride + f);
        IN_PIECES(width, dot_piece, dots, own, rows, keys_of(w, r))
    }
}

// The queries' rows of x = weights [ROWS, row] times their listed rows
static void mix_queries(const workspace *w, const spi_view *x, int64_t head, const real *weights, const real *rows) {
    real *out = row_of(x, w->batch, head, w->first);
    for (int64_t r = 0; r < w->count; r++, out += x->stride[2], weights += w->row) {
        IN_PIECES(x->size[3], mix_piece, out, false, weights, false, NULL, rows, keys_of(w, r))
    }
}

// sums [Nk, width] (+)= weights^T times the queries' rows of x
static void mix_keys(const workspace *w, real *sums, int64_t sums_row, bool accumulate, const real *weights,
                     const spi_view *x, int64_t head) {
    pack(w, w->own_rows, x, w->batch, head, w->first, w->count);
    for (int64_t key = 0, keys = w->problem->heads.k->size[2]; key < keys; key++, sums += sums_row) {
        const int32_t start = w->starts[key];
        const row_list list = {w->query_offsets + start, w->ends[key] - start};
        IN_PIECES(x->size[3], mix_piece, sums, accumulate, weights, true, w->weight_places + start, w->own_rows, list)
    }
}

// Each step is taken for all queries in turn, so that their latencies overlap.
static void softmax_queries(const workspace *w, real *weights, int64_t head) {
    real largest[ROWS], sums[ROWS], *lse = spi_address(w->problem->lse);
    const real scale = (real)w->problem->scale;
    const int64_t row = w->row;
    for (int64_t r = 0; r < w->count; r++) largest[r] = scale_scores(weights + r * row, w->lists[r].count, scale);
    for (int64_t r = 0; r < w->count; r++)
        sums[r] = exponentiate(weights + r * row, weights + r * row, w->lists[r].count, largest[r]);
    for (int64_t r = 0; r < w->count; r++, weights += row) {
        const real inverse = sums[r] == 0 ? 0 : 1 / sums[r];
        for (int64_t i = 0; i < w->lists[r].count; i += LANES)
            vector_store(weights + i, vector_load(weights + i) * inverse);
        if (lse) lse[place_of(w, head) + r] = largest[r] + LIBM(log)(sums[r]);
    }
}

// Turns the scores from dP into dS = scale P (dP - sum(P dP) + dlse).
static void softmax_backward(const workspace *w, const real *weights, int64_t head) {
    const real *dlse = spi_address(w->problem->dlse), scale = (real)w->problem->scale;
    real *slopes = w->scores;
    for (int64_t r = 0; r < w->count; r++, weights += w->row, slopes += w->row) {
        const int64_t count = w->lists[r].count;
        vector sum = {0};
        for (int64_t i = 0; i < count; i += LANES) {
            __builtin_prefetch(weights + ROWS * w->row + i, 0, 2);
            sum += vector_load(weights + i) * vector_load(slopes + i);
        }
        const real mean = vector_sum(sum) - (dlse ? dlse[place_of(w, head) + r] : 0);
        for (int64_t i = 0; i < count; i += LANES)
            vector_store(slopes + i, vector_load(weights + i) * scale * (vector_load(slopes + i) - mean));
    }
}

// `mean` is [B, Nq, K].
static void add_to_mean(const workspace *w, const real *weights, real *mean, int64_t head) {
    const int64_t *size = w->problem->index->size, slots = size[2];
    const real share = 1 / (real)w->problem->heads.q->size[1];
    mean += (w->batch * size[1] + w->first) * slots;
    if (head == 0) memset(mean, 0, (size_t)(w->count * slots) * sizeof *mean);
    for (int64_t r = 0; r < w->count; r++, weights += w->row, mean += slots) {
        const key_list list = w->lists[r];
        if (list.places) {
            for (int64_t i = 0; i < list.count; i++) mean[list.places[i]] += weights[i] * share;
        } else {
#pragma omp simd
            for (int64_t i = 0; i < list.count; i++) mean[i] += weights[i] * share;
        }
    }
}

// ---- All queries ----

// Each part packs a head for itself, so it should have queries enough to pay for that.
static partition partition_of(const spk_sparse_problem *p, int64_t groups) {
    const int64_t queries = p->heads.q->size[2], most = spi_ceil_div(groups * queries, 16);
    const double work = (double)spi_view_numel(p->heads.q) * (double)p->index->size[2];
    return (partition){groups, queries, work < THREAD_WORK ? 1 : spi_min(omp_get_max_threads(), most)};
}

// Queries `first` up to `end` of a batch entry, with all heads, since the mean is a sum over those.
static void forward_run(workspace *w, int64_t batch, int64_t first, int64_t end, real *mean) {
    const spk_heads *x = &w->problem->heads;
    const int64_t group = group_of(w->problem);
    real *saved = spi_address(w->problem->saved);
    for (int64_t head = 0; head < x->q->size[1]; head++) {
        if (head % group == 0) pack_head(w, batch, head / group);
        for (int64_t number = first; number < end; number += ROWS) {
            take_queries(w, batch, number, end);
            real *weights = saved ? saved + place_of(w, head) * w->row : w->scores;
            dot_queries(w, weights, x->q, head, w->keys);
            softmax_queries(w, weights, head);
            if (mean) add_to_mean(w, weights, mean, head);
            mix_queries(w, x->out, head, weights, w->values);
        }
    }
}

static void forward(const spk_sparse_problem *p, real *mean_weights) {
    const partition cut = partition_of(p, p->heads.q->size[0]);
    const int64_t size = lay_out(NULL, p, NULL);
    real *memory = spk_scratch(SP_CPU, (size_t)(cut.parts * size) * sizeof(real));
    if (!memory) return;
#pragma omp parallel for schedule(static) if (cut.parts > 1)
    for (int64_t part = 0; part < cut.parts; part++) {
        workspace w;
        lay_out(&w, p, memory + part * size);
        for (query_run run = first_run(cut, part); run.first < run.end; run = next_run(cut, part, run))
            forward_run(&w, run.group, run.first, run.end, mean_weights);
    }
}

// Where a run sums the gradients of its key/value head: in dk and dv, or in its part's copy [Nk, Dk + Dv].
typedef struct {
    real *dk, *dv;
    int64_t dk_row, dv_row;
} key_sums;

static key_sums sums_of(const spk_heads *gradients, real *copies, int64_t part, query_run run) {
    const spi_view *dk = gradients->k, *dv = gradients->v;
    const int64_t batch = run.group / dk->size[1], head = run.group % dk->size[1], width = dk->size[3] + dv->size[3];
    if (run.first == 0)
        return (key_sums){row_of(dk, batch, head, 0), row_of(dv, batch, head, 0), dk->stride[2], dv->stride[2]};
    real *copy = copies + (part - 1) * dk->size[2] * width;
    return (key_sums){copy, copy + dk->size[3], width, width};
}

// Some queries of a key/value head.
static void backward_run(workspace *w, const spk_heads *gradients, query_run run, key_sums sums) {
    const spk_sparse_problem *p = w->problem;
    const int64_t batch = run.group / p->heads.k->size[1], kv_head = run.group % p->heads.k->size[1],
                  group = group_of(p);
    pack_head(w, batch, kv_head);
    for (int64_t number = run.first; number < run.end; number += ROWS) {
        if (take_queries(w, batch, number, run.end)) invert_lists(w);
        for (int64_t head = kv_head * group; head < (kv_head + 1) * group; head++) {
            const real *weights = (const real *)spi_address(p->saved) + place_of(w, head) * w->row;
            const bool accumulate = number > run.first || head > kv_head * group;
            dot_queries(w, w->scores, gradients->out, head, w->values);
            softmax_backward(w, weights, head);
            mix_keys(w, sums.dv, sums.dv_row, accumulate, weights, gradients->out, head);
            mix_queries(w, gradients->q, head, w->scores, w->keys);
            mix_keys(w, sums.dk, sums.dk_row, accumulate, w->scores, p->heads.q, head);
        }
    }
}

static void backward(const spk_sparse_problem *p, const spk_heads *gradients) {
    const partition cut = partition_of(p, p->heads.k->size[0] * p->heads.k->size[1]);
    const int64_t size = lay_out(NULL, p, NULL), copy_size = p->heads.k->size[2] * width_of(p);
    real *memory = spk_scratch(SP_CPU, (size_t)(cut.parts * size + copies_of(cut) * copy_size) * sizeof(real));
    if (!memory) return;
    real *copies = memory + cut.parts * size;
#pragma omp parallel if (cut.parts > 1)
    {
#pragma omp for schedule(static)
        for (int64_t part = 0; part < cut.parts; part++) {
            workspace w;
            lay_out(&w, p, memory + part * size);
            for (query_run run = first_run(cut, part); run.first < run.end; run = next_run(cut, part, run))
                backward_run(&w, gradients, run, sums_of(gradients, copies, part, run));
        }
        merge_copies(cut, gradients, copies);
    }
}

const sparse_path narrow_path = {"a row at a time over packed keys", suits, saved_bytes, forward, backward};
