// Attention over listed keys, for a few narrow heads on a key/value head. Their tiles would spend more time on sums
// across lanes than on products, so four heads share each vector instead, with a quad of lanes each. A quad holds four
// features while scores are summed, and four keys after that: a bundle's weights are [keys / 4, 4 heads, 4 keys].
#include "kernels/cpu/bundles.h"

#include "kernels/cpu/listed.h"

enum {
    BUNDLE = 4,
    MOST_HEADS = 8,
    MOST_WIDTH = 128,
    MOST_LISTED = 4 * MOST_WIDTH,
    MOST_REALS = 1 << 15,   // of a head's keys and values, which stay in the nearer caches
    THREAD_WORK = 1 << 16,  // the multiply-adds that make a thread worth starting
};

static int64_t group_of(const spk_heads *heads) { return heads->q->size[1] / heads->k->size[1]; }
static int64_t weights_of_bundle(const spk_sparse_problem *p) { return BUNDLE * spi_round_up(p->index->size[2], 4); }

// The weights are always saved, so they must be few. Where keys are fewer than the lists' entries they are never bf16.
bool suits_bundles(const spk_sparse_problem *p) {
    if (LANES <= 4 || !p->heads.v || p->key_block > 1) return false;
    const int64_t dk = p->heads.k->size[3], dv = p->heads.v->size[3], keys = p->heads.k->size[2];
    const int64_t group = group_of(&p->heads), listed = p->index->size[2];
    return group % BUNDLE == 0 && group <= MOST_HEADS && dk % LANES == 0 && dv % LANES == 0 &&
           spi_max(dk, dv) <= MOST_WIDTH && keys * (dk + dv) <= MOST_REALS && listed <= 2 * (dk + dv) &&
           p->heads.q->size[2] * listed >= keys;
}

size_t bundles_saved_bytes(const spk_sparse_problem *p) {
    const int64_t *size = p->heads.q->size;
    return (size_t)(size[0] * size[1] / BUNDLE * size[2] * weights_of_bundle(p)) * sizeof(real);
}

#ifndef VECTOR_HAS_QUADS

void bundles_forward(const spk_sparse_problem *problem, real *mean_weights) { (void)problem, (void)mean_weights; }
void bundles_backward(const spk_sparse_problem *problem, const spk_heads *gradients) { (void)problem, (void)gradients; }

#else

enum { PARTS = BUNDLE * 4 / LANES, SQUAD = BUNDLE * 4 };  // the vectors and the reals of four heads by four keys

// ---- One bundle of one query ----

// Its rows in q, out or their gradients.
typedef struct {
    real *first;
    int64_t stride, width;
} head_rows;

ALWAYS_INLINE head_rows rows_at(const spi_view *x, int64_t batch, int64_t head, int64_t query) {
    return (head_rows){row_of(x, batch, head, query), x->stride[1], x->size[3]};
}

// The listed rows of a matrix, and then `padding` up to a whole quad.
ALWAYS_INLINE void find_rows(real **rows, key_list list, real *matrix, int64_t stride, real *padding) {
    for (int64_t i = 0; i < 4; i++) rows[list.count / 4 * 4 + i] = padding;
#pragma omp simd
    for (int64_t i = 0; i < list.count; i++) rows[i] = matrix + list.keys[i] * stride;
}

// dots = x . rows
ALWAYS_INLINE void dot_rows(real *dots, head_rows x, real *const *rows, int64_t count) {
    enum { HEADS = LANES / 4 };
    for (int64_t i = 0; i < count; i += 4) {
        UNROLLED for (int64_t part = 0; part < PARTS; part++, dots += LANES) {
            const real *own = x.first + part * HEADS * x.stride;
            vector sums[LANES];
            UNROLLED for (int lane = 0; lane < LANES; lane++) sums[lane] =
                vector_load(own + lane / 4 * x.stride) * vector_load(rows[i + lane % 4]);
            for (int64_t f = LANES; f < x.width; f += LANES) {
                UNROLLED for (int key = 0; key < 4; key++) {
                    vector features = vector_load(rows[i + key] + f);
                    KEEP_VECTOR(features);
                    UNROLLED for (int h = 0; h < HEADS; h++) sums[4 * h + key] +=
                        vector_load(own + h * x.stride + f) * features;
                }
            }
            vector_store(dots, vector_sum_each(sums));
        }
    }
}

// `vectors` of each head's row, from feature f: x = weights times rows.
ALWAYS_INLINE void mix_piece(head_rows x, const real *weights, real *const *rows, int64_t count, int64_t f,
                             int vectors) {
    vector sums[BUNDLE][TILE_VECTORS] = {0};
    for (int64_t i = 0; i < count; i += 4, weights += SQUAD) {
        UNROLLED for (int key = 0; key < 4; key++) {
            UNROLLED for (int64_t v = 0; v < vectors; v++) {
                vector row = vector_load(rows[i + key] + f + v * LANES);
                KEEP_VECTOR(row);
                UNROLLED for (int h = 0; h < BUNDLE; h++) sums[h][v] += weights[4 * h + key] * row;
            }
        }
    }
    UNROLLED for (int h = 0; h < BUNDLE; h++) {
        UNROLLED for (int64_t v = 0; v < vectors; v++) vector_store(x.first + h * x.stride + f + v * LANES, sums[h][v]);
    }
}

// The same piece of rows += weights^T times x.
ALWAYS_INLINE void spread_piece(head_rows x, const real *weights, real *const *rows, int64_t count, int64_t f,
                                int vectors) {
    vector own[BUNDLE][TILE_VECTORS];
    UNROLLED for (int h = 0; h < BUNDLE; h++) {
        UNROLLED for (int64_t v = 0; v < vectors; v++) own[h][v] = vector_load(x.first + h * x.stride + f + v * LANES);
    }
    for (int64_t i = 0; i < count; i += 4, weights += SQUAD) {
        UNROLLED for (int key = 0; key < 4; key++) {
            real *row = rows[i + key] + f;
            vector sums[TILE_VECTORS];
            UNROLLED for (int64_t v = 0; v < vectors; v++) sums[v] = vector_load(row + v * LANES);
            UNROLLED for (int h = 0; h < BUNDLE; h++) {
                UNROLLED for (int v = 0; v < vectors; v++) sums[v] += weights[4 * h + key] * own[h][v];
            }
            UNROLLED for (int64_t v = 0; v < vectors; v++) vector_store(row + v * LANES, sums[v]);
        }
    }
}

static void mix_rows(const head_rows *x, const real *weights, real *const *rows, int64_t count) {
    IN_PIECES(x->width, mix_piece, *x, weights, rows, count)
}

static void spread_rows(const head_rows *x, const real *weights, real *const *rows,
                        int64_t count){IN_PIECES(x->width, spread_piece, *x, weights, rows, count)}

// Each lane gets the sum, or the largest, of its quad.
ALWAYS_INLINE vector sum_of_quad(vector x) {
    return vector_sum_quads((vector[]){x, x, x, x});
}

ALWAYS_INLINE vector largest_of_quad(vector x) {
    x = vector_max(x, vector_swap_lanes(x));
    return vector_max(x, vector_swap_pairs(x));
}

// Turns dot products into weights, with zeros up to a whole quad. `lse` is NULL, or the first head's.
static void softmax(real *weights, int64_t count, real scale, real *lse, int64_t lse_stride) {
    static const real keys[] = {0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3};
    const int64_t end = spi_round_up(count, 4) * BUNDLE;
    for (int64_t part = 0; part < PARTS; part++, weights += LANES) {
        vector largest = vector_of(-REAL_MAX), sum = {0};
        for (int64_t i = 0; i < end; i += SQUAD) {
            vector x = vector_load(weights + i) * scale;
            if (i + SQUAD > count * BUNDLE)
                x = vector_where(vector_load(keys) < (real)(count % 4), x, vector_of(-INFINITY));
            vector_store(weights + i, x);
            largest = vector_max(x, largest);
        }
        largest = largest_of_quad(largest);
        for (int64_t i = 0; i < end; i += SQUAD) {
            const vector x = vector_exp(vector_load(weights + i) - largest);
            vector_store(weights + i, x);
            sum += x;
        }
        sum = sum_of_quad(sum);
        const vector inverse = vector_where(sum == 0, sum, 1 / sum);
        for (int64_t i = 0; i < end; i += SQUAD) vector_store(weights + i, vector_load(weights + i) * inverse);
        for (int64_t h = 0; lse && h < LANES / 4; h++)
            lse[(part * (LANES / 4) + h) * lse_stride] = largest[4 * h] + LIBM(log)(sum[4 * h]);
    }
}

// Turns dP into dS = scale P (dP - sum(P dP) + dlse).
static void softmax_backward(real *slopes, const real *weights, int64_t count, real scale, const real *dlse,
                             int64_t lse_stride) {
    const int64_t end = spi_round_up(count, 4) * BUNDLE;
    for (int64_t part = 0; part < PARTS; part++, weights += LANES, slopes += LANES) {
        vector mean = {0};
        for (int64_t h = 0; dlse && h < LANES / 4; h++) mean[4 * h] = -dlse[(part * (LANES / 4) + h) * lse_stride];
        for (int64_t i = 0; i < end; i += SQUAD) mean += vector_load(weights + i) * vector_load(slopes + i);
        mean = sum_of_quad(mean);
        for (int64_t i = 0; i < end; i += SQUAD)
            vector_store(slopes + i, vector_load(weights + i) * scale * (vector_load(slopes + i) - mean));
    }
}

ALWAYS_INLINE void add_to_mean(real *mean, const real *weights, key_list list, real share) {
    for (int64_t i = 0; i < list.count; i += 4, weights += SQUAD) {
        const unaligned_quad *heads = (const unaligned_quad *)weights;
        const quad sum = ((heads[0] + heads[1]) + (heads[2] + heads[3])) * share;
        if (!list.places && i + 4 <= list.count) {
            *(unaligned_quad *)(mean + i) += sum;
            continue;
        }
        for (int64_t key = i; key < spi_min(i + 4, list.count); key++)
            mean[list.places ? list.places[key] : key] += sum[key - i];
    }
}

// ---- One query ----

// One thread's memory. What pads a list reads zeros, and adds to a row that nothing reads.
typedef struct {
    _Alignas(64) real zeros[MOST_WIDTH], unused[MOST_WIDTH], scores[BUNDLE * MOST_LISTED];
    real *keys[MOST_LISTED + 4], *values[MOST_LISTED + 4], *sums[MOST_LISTED + 4];
    int32_t spare[2 * MOST_LISTED];
} workspace;

static void clear_padding(workspace *w) {
    memset(w->zeros, 0, sizeof w->zeros);
    memset(w->unused, 0, sizeof w->unused);
}

ALWAYS_INLINE key_list find_keys(const spk_sparse_problem *p, workspace *w, int64_t batch, int64_t kv_head,
                                 int64_t query) {
    const int64_t slots = p->index->size[2];
    const int32_t *row = (const int32_t *)spk_data(p->index) + (batch * p->index->size[1] + query) * slots;
    const key_list list = list_keys(row, slots, p->ordered, w->spare);
    find_rows(w->keys, list, row_of(p->heads.k, batch, kv_head, 0), p->heads.k->stride[2], w->zeros);
    find_rows(w->values, list, row_of(p->heads.v, batch, kv_head, 0), p->heads.v->stride[2], w->zeros);
    return list;
}

static real *saved_weights(const spk_sparse_problem *p, int64_t batch, int64_t head, int64_t query) {
    const int64_t *size = p->heads.q->size;
    return (real *)spi_address(p->saved) + ((batch * size[1] + head) / BUNDLE * size[2] + query) * weights_of_bundle(p);
}

// A head's place in `lse` or its gradient, unless there is none.
static real *lse_of(const spk_sparse_problem *p, spi_memory lse, int64_t batch, int64_t head, int64_t query) {
    const int64_t *size = p->heads.q->size;
    return lse.buffer ? (real *)spi_address(lse) + (batch * size[1] + head) * size[2] + query : NULL;
}

// Asks for the rows of a query that comes soon.
ALWAYS_INLINE void fetch_rows(const spi_view *x, head_rows rows) {
    const real *later = rows.first + 2 * x->stride[2];
    for (int64_t f = 0; f < rows.width; f += LINE_REALS) {
        UNROLLED for (int h = 0; h < BUNDLE; h++) __builtin_prefetch(later + h * rows.stride + f);
    }
}

// `mean` is the query's row of the mean weights, or NULL.
static void forward_query(const spk_sparse_problem *p, workspace *w, int64_t batch, int64_t query, real *mean) {
    const spk_heads *x = &p->heads;
    const int64_t heads = x->q->size[1], group = group_of(x);
    if (mean) memset(mean, 0, (size_t)p->index->size[2] * sizeof *mean);
    for (int64_t kv_head = 0; kv_head < x->k->size[1]; kv_head++) {
        const key_list list = find_keys(p, w, batch, kv_head, query);
        for (int64_t head = kv_head * group; head < (kv_head + 1) * group; head += BUNDLE) {
            const head_rows q = rows_at(x->q, batch, head, query), out = rows_at(x->out, batch, head, query);
            real *weights = p->saved.buffer ? saved_weights(p, batch, head, query) : w->scores;
            fetch_rows(x->q, q);
            dot_rows(weights, q, w->keys, list.count);
            softmax(weights, list.count, (real)p->scale, lse_of(p, p->lse, batch, head, query), x->q->size[2]);
            if (mean) add_to_mean(mean, weights, list, 1 / (real)heads);
            mix_rows(&out, weights, w->values, list.count);
        }
    }
}

// Where the gradients of one key/value head are summed.
typedef struct {
    real *dk, *dv;
    int64_t dk_row, dv_row;
} key_sums;

static void backward_query(const spk_sparse_problem *p, const spk_heads *gradients, workspace *w, key_sums sums,
                           int64_t batch, int64_t kv_head, int64_t query) {
    const int64_t group = group_of(&p->heads);
    const key_list list = find_keys(p, w, batch, kv_head, query);
    for (int64_t head = kv_head * group; head < (kv_head + 1) * group; head += BUNDLE) {
        const head_rows q = rows_at(p->heads.q, batch, head, query), dout = rows_at(gradients->out, batch, head, query);
        const head_rows dq = rows_at(gradients->q, batch, head, query);
        const real *weights = saved_weights(p, batch, head, query);
        fetch_rows(gradients->out, dout);
        for (int64_t i = 0; i < list.count * BUNDLE; i += LINE_REALS)
            __builtin_prefetch(weights + 2 * weights_of_bundle(p) + i);
        dot_rows(w->scores, dout, w->values, list.count);
        softmax_backward(w->scores, weights, list.count, (real)p->scale, lse_of(p, p->dlse, batch, head, query),
                         p->heads.q->size[2]);
        find_rows(w->sums, list, sums.dv, sums.dv_row, w->unused);
        spread_rows(&dout, weights, w->sums, list.count);
        fetch_rows(p->heads.q, q);
        mix_rows(&dq, w->scores, w->keys, list.count);
        find_rows(w->sums, list, sums.dk, sums.dk_row, w->unused);
        spread_rows(&q, w->scores, w->sums, list.count);
    }
}

// ---- All queries ----

static int64_t threads_for(const spk_sparse_problem *p) {
    const double work = (double)spi_view_numel(p->heads.q) * (double)p->index->size[2];
    return work < THREAD_WORK ? 1 : omp_get_max_threads();
}

void bundles_forward(const spk_sparse_problem *p, real *mean_weights) {
    const int64_t batches = p->heads.q->size[0], queries = p->heads.q->size[2], slots = p->index->size[2];
#pragma omp parallel if (threads_for(p) > 1)
    {
        workspace w;
        clear_padding(&w);
#pragma omp for schedule(static) collapse(2) nowait
        for (int64_t batch = 0; batch < batches; batch++) {
            for (int64_t query = 0; query < queries; query++)
                forward_query(p, &w, batch, query,
                              mean_weights ? mean_weights + (batch * queries + query) * slots : NULL);
        }
    }
}

// `copy` [Nk, Dk + Dv] takes what the part has for a key/value head that an earlier one began.
static void backward_part(const spk_sparse_problem *p, const spk_heads *gradients, int64_t first, int64_t end,
                          real *copy) {
    const spi_view *dk = gradients->k, *dv = gradients->v;
    const int64_t queries = p->heads.q->size[2], width = dk->size[3] + dv->size[3];
    workspace w;
    clear_padding(&w);
    for (int64_t group = first / queries; group * queries < end; group++) {
        const int64_t batch = group / dk->size[1], kv_head = group % dk->size[1], start = group * queries;
        const key_sums sums = start < first ? (key_sums){copy, copy + dk->size[3], width, width}
                                            : (key_sums){row_of(dk, batch, kv_head, 0), row_of(dv, batch, kv_head, 0),
                                                         dk->stride[2], dv->stride[2]};
        for (int64_t key = 0; key < dk->size[2]; key++) {
            memset(sums.dk + key * sums.dk_row, 0, (size_t)dk->size[3] * sizeof(real));
            memset(sums.dv + key * sums.dv_row, 0, (size_t)dv->size[3] * sizeof(real));
        }
        for (int64_t query = spi_max(first - start, 0); query < spi_min(end - start, queries); query++)
            backward_query(p, gradients, &w, sums, batch, kv_head, query);
    }
}

void bundles_backward(const spk_sparse_problem *p, const spk_heads *gradients) {
    const int64_t *size = p->heads.k->size, groups = size[0] * size[1], queries = p->heads.q->size[2];
    const int64_t copy_size = size[2] * (size[3] + p->heads.v->size[3]);
    const partition cut = {groups, queries, spi_min(threads_for(p), groups * queries)};
    real *copies = spk_scratch(SP_CPU, (size_t)(copies_of(cut) * copy_size) * sizeof(real));
    if (!copies) return;
#pragma omp parallel if (cut.parts > 1)
    {
#pragma omp for schedule(static)
        for (int64_t part = 0; part < cut.parts; part++) {
            backward_part(p, gradients, part_start(cut, part), part_start(cut, part + 1),
                          part_has_copy(cut, part) ? copies + (part - 1) * copy_size : NULL);
        }
        merge_copies(cut, gradients, copies);
    }
}

#endif
