// Attention over listed keys, a query at a time. The heads that share a key/value head are the rows of each tile, and
// the rows of k and v are read where they lie. Some problems go the ways of sparse_paths.h instead.
#include "kernels/sparse.h"

#include "kernels/cpu/bf16.h"
#include "kernels/cpu/listed.h"
#include "kernels/cpu/sparse_paths.h"

enum {
    THREAD_WORK = 1 << 16,  // the multiply-adds that make a thread worth starting
    SLICE = 32,             // columns of dk and dv, where threads share a copy of them
    ROUND = 32,             // the queries that each of those threads takes between two barriers
    WIDENED = 32,           // rows of bf16 keys or values that are widened at a time
};

// The problem, with its sizes by name.
typedef struct {
    const spk_sparse_problem *problem;
    int64_t batches, kv_heads, group, queries, keys, key_width, value_width;
    int64_t cuts;           // each key/value head counts as this many, with a share of its group each
    int64_t slots, listed;  // the length of a row of the index, and the most keys that it stands for
    int64_t row, area;      // a query's weights are [group, row], with whole vectors in each row
    int64_t longest_run;
    real scale;
    bool distant;  // whether the keys and values of a head overflow the nearer caches
    real *saved;   // [B, Hkv, Nq, area], or NULL
} job;

// A query with the heads of one key/value head; or a run of queries that have the same list.
typedef struct {
    int64_t batch, kv_head, number, run;
    int64_t stored_head;  // its place in k and v: kv_head / cuts
    int64_t rows;         // run * group
    key_list list;
    tile_stream *ahead;  // what the next queries will read and write, or NULL
} query;

// The distance between the rows of a tile in q, out or their gradients.
static int64_t row_stride(const job *j, const spi_view *x) { return x->stride[j->group > 1 ? 1 : 2]; }

// A run needs that distance from one query's last head to the next one's first too.
static void check_runs(job *j, const spi_view *x) {
    if (x && x->stride[2] != j->group * row_stride(j, x)) j->longest_run = 1;
}

static job job_of(const spk_sparse_problem *problem, int64_t cuts) {
    const spk_heads *heads = &problem->heads;
    job j = {problem,
             .batches = heads->q->size[0],
             .kv_heads = heads->k->size[1] * cuts,
             .cuts = cuts,
             .queries = heads->q->size[2],
             .keys = heads->k->size[2],
             .slots = problem->index->size[2],
             .listed = problem->index->size[2] * problem->key_block,
             .key_width = heads->q->size[3],
             .value_width = heads->v ? heads->v->size[3] : 0,
             .scale = (real)problem->scale};
    j.group = heads->q->size[1] / j.kv_heads;
    j.row = spi_round_up(j.listed, LANES);
    j.area = j.group * j.row;
    j.distant = j.keys * (j.key_width + j.value_width) * (int64_t)sizeof(real) > (1 << 17);
    j.longest_run = problem->key_block > 1 ? 1 : longest_run(j.area);
    check_runs(&j, heads->q);
    return j;
}

// NULL if the problem stays here.
static const sparse_path *other_path(const spk_sparse_problem *problem) {
    return blocks_path.suits(problem) ? &blocks_path : narrow_path.suits(problem) ? &narrow_path : NULL;
}

// Keeping the weights spares one product of seven, and is worth about as much memory as q and the output take.
static size_t saved_bytes(const spk_sparse_problem *problem) {
    if (other_path(problem)) return other_path(problem)->saved_bytes(problem);
    const job j = job_of(problem, 1);
    if (j.listed > 2 * (j.key_width + j.value_width)) return 0;
    return (size_t)(j.batches * j.kv_heads * j.queries * j.area) * sizeof(real);
}

static int64_t threads_for(const job *j) {
    const double work =
        (double)(j->batches * j->kv_heads * j->queries) * (double)(j->area * (j->key_width + j->value_width));
    return work < 2 * THREAD_WORK ? 1 : omp_get_max_threads();
}

// Takes up to `most` queries. `spare` has room for two lists.
static query query_at(const job *j, int64_t head, int64_t number, int64_t most, int32_t *spare) {
    const spk_sparse_problem *p = j->problem;
    const int64_t batch = head / j->kv_heads, place = batch * j->queries + number;
    const int32_t *row = (const int32_t *)spk_data(p->index) + place * j->slots;
    const int64_t run = run_length(row, j->slots, spi_min(spi_min(most, j->longest_run), j->queries - number));
    const key_list list = p->key_block > 1
                              ? list_block_keys(row, j->slots, p->key_block, spk_ranges(p->ranges)[place], spare)
                              : list_keys(row, j->slots, p->ordered, spare);
    const int64_t kv_head = head % j->kv_heads;
    return (query){batch, kv_head, number, run, kv_head / j->cuts, run * j->group, list, NULL};
}

// The query's first row in q, out or their gradients.
static real *query_rows(const job *j, const spi_view *x, const query *at) {
    return (real *)spk_data(x) + at->batch * x->stride[0] + at->kv_head * j->group * x->stride[1] +
           at->number * x->stride[2];
}

// The first row that it may read in k, v or their gradients.
static real *key_rows(const spi_view *x, const query *at) {
    return (real *)spk_data(x) + at->batch * x->stride[0] + at->stored_head * x->stride[1];
}

// The place of one of the query's rows in [B, H, Nq].
static int64_t lse_place(const job *j, const query *at, int64_t row) {
    const int64_t head = (at->batch * j->kv_heads + at->kv_head) * j->group + row % j->group;
    return head * j->queries + at->number + row / j->group;
}

static real *saved_weights(const job *j, const query *at) {
    return j->saved + ((at->batch * j->kv_heads + at->kv_head) * j->queries + at->number) * j->area;
}

// Has the query's products fetch the next one's saved weights and its rows of `views`, which end with NULL. Heads that
// lie apart are streams of their own, which the hardware follows.
static void look_ahead(const job *j, query *at, const spi_view *const *views, tile_stream *stream) {
    if (!stream || !j->distant || at->run > 1 || at->number + 1 == j->queries) return;
    at->ahead = stream;
    stream->count = 0, stream->pace = 0;
    if (j->saved) tile_stream_add(stream, saved_weights(j, at) + j->area, j->area);
    for (const spi_view *x = *views; x; x = *++views) {
        if (row_stride(j, x) != x->size[3]) continue;
        tile_stream_add(stream, query_rows(j, x, at) + x->stride[2], j->group * x->size[3]);
    }
}

// Many wide heads overflow the first cache, and their keys the second, so their products go in pieces.
enum { PIECE_REALS = 4096, PIECE_KEYS = 128 };
static bool goes_in_pieces(const query *at, const spi_view *x) { return at->rows * x->size[3] > 2L * PIECE_REALS; }

// dots [rows, count] = the query's rows of x . its listed rows of y
static void dot_listed(const job *j, const query *at, const spi_view *x, const spi_view *y, real *dots) {
    const int64_t count = at->list.count, stride = row_stride(j, x), keys = goes_in_pieces(at, x) ? PIECE_KEYS : count;
    const int64_t rows = goes_in_pieces(at, x) ? spi_round_up(PIECE_REALS / x->size[3] + 1, TILE_ROWS) : at->rows;
    for (int64_t i = 0; i < count; i += keys) {
        for (int64_t r = 0; r < at->rows; r += rows) {
            tile_dots(&(tile){spi_min(rows, at->rows - r), spi_min(keys, count - i), x->size[3],
                              .a = query_rows(j, x, at) + r * stride, .a_row = stride, .b = key_rows(y, at),
                              .b_row = y->stride[2], .b_index = at->list.keys + i, .c = dots + r * j->row + i,
                              .c_row = j->row, .distant = j->distant && r == 0, .ahead = at->ahead});
        }
    }
}

// The query's rows of x = weights [rows, count] times its listed rows of y
static void mix_listed(const job *j, const query *at, const real *weights, const spi_view *y, const spi_view *x) {
    const int64_t width = x->size[3], columns = goes_in_pieces(at, x) ? 64 : width;
    for (int64_t c = 0; c < width; c += columns) {
        tile_product(&(tile){at->rows, spi_min(columns, width - c), at->list.count, .a = weights, .a_row = j->row,
                             .a_step = 1, .b = key_rows(y, at) + c, .b_row = y->stride[2], .b_index = at->list.keys,
                             .c = query_rows(j, x, at) + c, .c_row = row_stride(j, x), .ahead = at->ahead});
    }
}

// ---- Forward ----

// Turns dot products into weights, with zeros between the last key and the end of its vector. `lse` may be NULL.
static void softmax_listed(const job *j, const query *at, real *weights, real *lse) {
    const int64_t count = at->list.count;
    // Each step for a few rows in turn, so that one's chain of reductions runs beside the others'.
    for (int64_t first = 0; first < at->rows; first += 4) {
        const int64_t rows = spi_min(4, at->rows - first), step = j->row;
        real *x = weights + first * step, largest[4], sum[4];
        for (int64_t r = 0; r < rows; r++) largest[r] = scale_scores(x + r * step, count, j->scale);
        for (int64_t r = 0; r < rows; r++) sum[r] = exponentiate(x + r * step, x + r * step, count, largest[r]);
        for (int64_t r = 0; lse && r < rows; r++) lse[lse_place(j, at, first + r)] = largest[r] + LIBM(log)(sum[r]);
        for (int64_t r = 0; r < rows; r++, x += step) {
            const real inverse = sum[r] == 0 ? 0 : 1 / sum[r];
            for (int64_t i = 0; i < count; i += LANES) vector_store(x + i, vector_load(x + i) * inverse);
        }
    }
}

// For one query of the run.
static void add_to_mean(const job *j, const query *at, const real *weights, real *mean) {
    if (at->kv_head == 0) memset(mean, 0, (size_t)j->slots * sizeof(real));
    const real share = 1 / (real)(j->group * j->kv_heads);
    for (int64_t i = 0; i < at->list.count; i += LANES) {
        vector sum = {0};
        for (int64_t h = 0; h < j->group; h++) sum += vector_load(weights + h * j->row + i);
        if (!at->list.places && i + LANES <= at->list.count) {
            vector_store(mean + i, vector_load(mean + i) + sum * share);
            continue;
        }
        for (int64_t key = i; key < spi_min(i + LANES, at->list.count); key++) {
            mean[at->list.places ? at->list.places[key] : key] += sum[key - i] * share;
        }
    }
}

// Some of the query's listed rows of a bf16 k or v, as reals side by side. Few are taken at once, so that they stay in
// the first cache.
static void widen_listed(const query *at, const spi_view *x, int64_t first, int64_t count, real *rows) {
    const uint16_t *head = (const uint16_t *)spk_data(x) + offset_of(x, at->batch, at->stored_head, 0);
    const int64_t width = x->size[3];
    for (int64_t i = first; i < first + count; i++, rows += width) {
        const uint16_t *from = head + at->list.keys[i] * x->stride[2];
        const uint16_t *ahead = head + at->list.keys[spi_min(i + 8, at->list.count - 1)] * x->stride[2];
        for (int64_t c = 0; c < width; c += 32) __builtin_prefetch(ahead + c);
#pragma omp simd
        for (int64_t c = 0; c < width; c++) rows[c] = from_bf16(from[c]);
    }
}

// dot_listed and mix_listed for bf16 keys and values, through `rows` [WIDENED, width].
static void dot_widened(const job *j, const query *at, real *dots, real *rows) {
    const spi_view *q = j->problem->heads.q;
    for (int64_t first = 0; first < at->list.count; first += WIDENED) {
        const int64_t count = spi_min(WIDENED, at->list.count - first);
        widen_listed(at, j->problem->heads.k, first, count, rows);
        tile_dots(&(tile){at->rows, count, j->key_width, .a = query_rows(j, q, at), .a_row = row_stride(j, q),
                          .b = rows, .b_row = j->key_width, .c = dots + first, .c_row = j->row});
    }
}

static void mix_widened(const job *j, const query *at, const real *weights, real *rows) {
    const spi_view *out = j->problem->heads.out;
    for (int64_t first = 0; first == 0 || first < at->list.count; first += WIDENED) {
        const int64_t count = spi_min(WIDENED, at->list.count - first);
        widen_listed(at, j->problem->heads.v, first, count, rows);
        tile_product(&(tile){at->rows, j->value_width, count, .a = weights + first, .a_row = j->row, .a_step = 1,
                             .b = rows, .b_row = j->value_width, .c = query_rows(j, out, at),
                             .c_row = row_stride(j, out), .accumulate = first > 0});
    }
}

// Queries `first` up to `end` of one key/value head, counted over the batch.
static void forward_block(const job *j, int64_t head, int64_t first, int64_t end, real *mean_weights, real *memory) {
    const spk_heads *heads = &j->problem->heads;
    real *widened = heads->k->dtype == SP_BF16 ? memory + 2 * j->row + j->longest_run * j->area : NULL;
    for (int64_t number = first; number < end;) {
        query at = query_at(j, head, number, end - number, (int32_t *)memory);
        tile_stream stream;
        look_ahead(j, &at, (const spi_view *[]){heads->q, heads->out, NULL}, &stream);
        real *weights = j->saved ? saved_weights(j, &at) : memory + 2 * j->row;
        widened ? dot_widened(j, &at, weights, widened) : dot_listed(j, &at, heads->q, heads->k, weights);
        softmax_listed(j, &at, weights, spi_address(j->problem->lse));
        for (int64_t i = 0; mean_weights && i < at.run; i++) {
            add_to_mean(j, &at, weights + i * j->area, mean_weights + (at.batch * j->queries + number + i) * j->slots);
        }
        if (heads->v)
            widened ? mix_widened(j, &at, weights, widened) : mix_listed(j, &at, weights, heads->v, heads->out);
        number += at.run;
    }
}

// Threads share out the heads where queries are too few for them, as in a decoding step of latent attention.
static int64_t count_cuts(const job *j) {
    int64_t cuts = spi_min(threads_for(j) / (j->batches * j->kv_heads * j->queries), j->group / 4);
    while (cuts > 1 && j->group % cuts) cuts--;
    return spi_max(cuts, 1);
}

static void forward(const spk_sparse_problem *problem, spi_memory mean_weights_memory) {
    real *mean_weights = spi_address(mean_weights_memory);
    if (other_path(problem)) {
        other_path(problem)->forward(problem, mean_weights);
        return;
    }
    job j = job_of(problem, 1);
    if (saved_bytes(problem) > 0) j.saved = spi_address(problem->saved);
    if (!j.saved && !mean_weights) j = job_of(problem, count_cuts(&j));
    check_runs(&j, problem->heads.out);
    const int64_t widened = problem->heads.k->dtype == SP_BF16 ? WIDENED * spi_max(j.key_width, j.value_width) : 0;
    const int64_t threads = threads_for(&j),
                  size = spi_round_up(2 * j.row + j.longest_run * j.area + widened, LINE_REALS);
    real *memory = spk_scratch(SP_CPU, (size_t)(threads * size) * sizeof(real));
    if (!memory) return;
    // The mean is a sum over all heads, which must then be one thread's.
    const int64_t together = mean_weights ? j.kv_heads : 1, groups = j.batches * j.kv_heads / together;
    const int64_t block = spi_min(128, spi_ceil_div(groups * j.queries, 4 * threads));
    const int64_t blocks = spi_ceil_div(j.queries, block);

#pragma omp parallel for schedule(static) if (threads > 1)
    for (int64_t task = 0; task < groups * blocks; task++) {
        const int64_t first_head = task / blocks * together, first = task % blocks * block;
        for (int64_t head = first_head; head < first_head + together; head++) {
            forward_block(&j, head, first, spi_min(first + block, j.queries), mean_weights,
                          memory + omp_get_thread_num() * size);
        }
    }
}

// ---- Backward ----

typedef struct {
    job job;
    const spk_heads *gradients;
    partition partition;
    int64_t width;  // of dk and dv side by side; of dk alone, if dV is added to it
    real *copies;   // [parts - 1, Nk, width]
} backward_job;

// What the first half of a query's backward pass leaves for the second.
typedef struct {
    query at;
    const real *weights;
    real *score_gradients;
} pending;

// dS, the weights if they were not saved, and the list.
static int64_t pending_size(const job *j) { return spi_round_up(2 * (j->longest_run * j->area + j->row), LINE_REALS); }

// Finds dS and dq for up to `most` queries from `place`, which counts over all key/value heads.
static pending query_gradient(const backward_job *b, int64_t place, int64_t most, real *memory, tile_stream *stream) {
    const job *j = &b->job;
    const int64_t run_area = j->longest_run * j->area;
    query at = query_at(j, place / j->queries, place % j->queries, most, (int32_t *)(memory + 2 * run_area));
    look_ahead(j, &at, (const spi_view *[]){b->gradients->out, j->problem->heads.q, b->gradients->q, NULL}, stream);
    real *weights = j->saved ? saved_weights(j, &at) : memory + run_area;
    if (!j->saved) {
        dot_listed(j, &at, j->problem->heads.q, j->problem->heads.k, weights);
        softmax_listed(j, &at, weights, NULL);
    }

    // dP = dO v^T, and dS = scale P (dP - sum(P dP) + dlse).
    const real *dlse = spi_address(j->problem->dlse);
    dot_listed(j, &at, b->gradients->out, j->problem->heads.v, memory);
    const int64_t count = at.list.count;
    for (int64_t r = 0; r < at.rows; r++) {
        const real *p = weights + r * j->row;
        real *d = memory + r * j->row;
        vector sum = {0};
        for (int64_t i = 0; i < count; i += LANES) sum += vector_load(p + i) * load_padded(d, i, count, 0);
        const real mean = vector_sum(sum) - (dlse ? dlse[lse_place(j, &at, r)] : 0);
        for (int64_t i = 0; i < count; i += LANES) {
            vector_store(d + i, vector_load(p + i) * j->scale * (vector_load(d + i) - mean));
        }
    }
    mix_listed(j, &at, memory, j->problem->heads.k, b->gradients->q);
    return (pending){at, weights, memory};
}

// Adds a query's share to columns `first` up to `end` of dk and dv, taken side by side. The first query to reach a
// gradient, or a copy of it, clears it.
static void key_gradients(const backward_job *b, int64_t part, int64_t place, const pending *p, int64_t first,
                          int64_t end) {
    const job *j = &b->job;
    const int64_t width = b->width, start = part_start(b->partition, part);
    const bool to_copy = place - p->at.number < start;
    for (int values = 0; values < 2; values++) {
        const spi_view *x = values ? b->gradients->out : j->problem->heads.q;
        const bool to_dv = values && b->gradients->v;
        const spi_view *sums = to_dv ? b->gradients->v : b->gradients->k;
        const int64_t offset = to_dv ? j->key_width : 0, column = spi_max(first - offset, 0);
        const int64_t columns = spi_min(end - offset, x->size[3]) - column, row = to_copy ? width : sums->stride[2];
        if (columns <= 0) continue;
        real *to = (to_copy ? b->copies + (part - 1) * j->keys * width + offset : key_rows(sums, &p->at)) + column;
        if ((!values || to_dv) && (place == start || p->at.number == 0)) {
            for (int64_t key = 0; key < j->keys; key++) memset(to + key * row, 0, (size_t)columns * sizeof(real));
        }
        tile_product(&(tile){p->at.list.count, columns, p->at.rows, .a = values ? p->weights : p->score_gradients,
                             .a_row = 1, .a_step = j->row, .b = query_rows(j, x, &p->at) + column,
                             .b_row = row_stride(j, x), .c = to, .c_row = row, .c_index = p->at.list.keys,
                             .accumulate = true, .distant = j->distant, .ahead = p->at.ahead});
    }
}

// A part for each thread.
static void backward_apart(const backward_job *b, real *memory) {
    const job *j = &b->job;
#pragma omp for schedule(static)
    for (int64_t part = 0; part < b->partition.parts; part++) {
        const int64_t end = part_start(b->partition, part + 1);
        for (int64_t place = part_start(b->partition, part); place < end;) {
            tile_stream stream;
            const pending p = query_gradient(b, place, end - place, memory + part * pending_size(j), &stream);
            key_gradients(b, part, place, &p, 0, b->width);
            place += p.at.run;
        }
    }
}

// More threads than parts. They share out a round of each part's queries, and then the columns of its dk and dv.
static void backward_together(const backward_job *b, int64_t slices, real *memory, pending *pendings) {
    const job *j = &b->job;
    const partition cut = b->partition;
    const int64_t round = slices * ROUND, all_slices = spi_ceil_div(b->width, SLICE);
    for (int64_t done = 0; done < spi_ceil_div(cut.groups * cut.queries, cut.parts); done += round) {
#pragma omp for schedule(static)
        for (int64_t slot = 0; slot < cut.parts * round; slot++) {
            const int64_t part = slot / round, place = part_start(cut, part) + done + slot % round;
            if (place >= part_start(cut, part + 1)) continue;
            pendings[slot] = query_gradient(b, place, 1, memory + slot * pending_size(j), NULL);
        }
#pragma omp for schedule(static)
        for (int64_t task = 0; task < cut.parts * slices; task++) {
            const int64_t part = task / slices, slice = task % slices, first = part_start(cut, part) + done;
            for (int64_t i = 0; i < spi_min(round, part_start(cut, part + 1) - first); i++) {
                key_gradients(b, part, first + i, &pendings[part * round + i], all_slices * slice / slices * SLICE,
                              all_slices * (slice + 1) / slices * SLICE);
            }
        }
    }
}

static void backward(const spk_sparse_problem *problem, const spk_heads *gradients) {
    if (other_path(problem)) {
        other_path(problem)->backward(problem, gradients);
        return;
    }
    backward_job b = {job_of(problem, 1), .gradients = gradients};
    const job *j = &b.job;
    if (saved_bytes(problem) > 0) b.job.saved = spi_address(problem->saved);
    const int64_t threads = threads_for(j), groups = j->batches * j->kv_heads;
    const int64_t width = b.width = j->key_width + (gradients->v ? j->value_width : 0);
    // The copies may take half the memory of q and dO.
    const int64_t affordable =
        affordable_parts(groups, j->queries, j->keys * width, j->group * (j->key_width + j->value_width) / 2);
    const int64_t slices = spi_min(spi_ceil_div(threads, affordable), spi_ceil_div(width, SLICE));
    const int64_t parts = spi_min(affordable, threads / slices), slots = slices > 1 ? parts * slices * ROUND : parts;
    check_runs(&b.job, gradients->q);
    check_runs(&b.job, gradients->out);
    if (slices > 1) b.job.longest_run = 1;
    b.partition = (partition){groups, j->queries, parts};
    b.copies = spk_scratch(SP_CPU, (size_t)(copies_of(b.partition) * j->keys * width) * sizeof(real));
    real *memory = spk_scratch(SP_CPU, (size_t)(slots * pending_size(j)) * sizeof(real));
    pending *pendings = spk_scratch(SP_CPU, (size_t)slots * sizeof(pending));
    if (!b.copies || !memory || !pendings) return;

#pragma omp parallel if (threads > 1)
    {
        if (slices > 1) {
            backward_together(&b, slices, memory, pendings);
        } else {
            backward_apart(&b, memory);
        }
        merge_copies(b.partition, gradients, b.copies);
    }
}

static bool joins_gradients(const spk_sparse_problem *problem) { return !other_path(problem); }

static spk_path path(const spk_sparse_problem *problem) {
    return (spk_path){true, other_path(problem) ? other_path(problem)->name : "register tiles over the listed keys"};
}

CPU_KERNELS(sparse) = {.path = path,
                       .saved_bytes = saved_bytes,
                       .forward = forward,
                       .backward = backward,
                       .joins_gradients = joins_gradients,
                       .widens_keys = true};
