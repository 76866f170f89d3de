// Exact top-k selection. A query's scores go by a chunk at a time. A cheap lower bound of the k-th best leaves a few
// candidates of each chunk, and those are cut down to the best k together with the ones kept so far.
#include "kernels/select.h"

#include "kernels/cpu/listed.h"
#include "kernels/cpu/rows.h"

enum {
    WORD = 64,           // scores are tested this many at a time, so arrays of them are padded with -inf
    CHUNK = 2048,        // keys whose factors stay in the second cache ...
    MOST_QUERIES = 384,  // ... while this many queries pass
    SHORT_ROW = 256,     // the most keys for which a few queries are searched together
    PART = 512,          // keys that a thread takes at a time, where threads share a query
};

// ---- Arrays of scores ----

static void pad(real *scores, int64_t count) {
    for (int64_t i = count; i < spi_round_up(count, WORD); i += LANES) vector_store(scores + i, vector_of(-INFINITY));
}

ALWAYS_INLINE vector_mask count_by_lane(const real *scores, int64_t count, real bound) {
    vector_mask even = {0}, odd = {0};
    for (int64_t i = 0; i < count; i += 2 * (int64_t)LANES) {
        even -= vector_load(scores + i) >= bound;
        odd -= vector_load(scores + i + LANES) >= bound;
    }
    return even + odd;
}

ALWAYS_INLINE int64_t count_from(const real *scores, int64_t count, real bound) {
    return vector_sum_integers(count_by_lane(scores, count, bound));
}

// The highest bound, from `low` up, that k scores reach; or any bound that between k and k + slack of them reach. It is
// `low` if fewer reach that. NaN reaches nothing.
static real find_bound(const real *scores, int64_t count, int64_t k, int64_t slack, real low) {
    if (count_from(scores, count, low) <= k + slack) return low;
    real too_high = NAN;
    for (;;) {
        // Closing in on the scores themselves ends the search at a tie, and gets past outliers and infinities.
        vector least = vector_of(INFINITY), most = vector_of(-INFINITY);
        for (int64_t i = 0; i < count; i += LANES) {
            vector x = vector_load(scores + i);
            least = vector_min(vector_where(x >= low, x, vector_of(INFINITY)), least);
            most = vector_max(vector_where(x >= too_high, vector_of(-INFINITY), x), most);
        }
        low = -vector_largest(-least);
        real high = vector_largest(most);
        if (low == high) return low;
        for (int halving = 0; halving < 10; halving++) {
            const real middle = low / 2 + high / 2, bound = middle > low ? middle : high;
            const int64_t reached = count_from(scores, count, bound);
            if ((uint64_t)(reached - k) <= (uint64_t)slack) return bound;
            const real ends[] = {low, high, too_high, bound};  // picked without a branch, which would be a coin toss
            low = ends[reached > k ? 3 : 0], high = ends[reached > k ? 1 : 3], too_high = ends[reached > k ? 2 : 3];
        }
    }
}

// nextafter(x, INFINITY), without the cost of a call.
ALWAYS_INLINE real just_above(real x) {
    union {
        real value;
        lane_mask bits;
    } next = {x == 0 ? 0 : x};
    if (x < INFINITY) next.bits += next.bits < 0 ? -1 : 1;
    return next.value;
}

// Lists the places of the scores that reach `bound`, and returns their number. Once k are listed it may leave out those
// that only tie with it, as they lose to all of these. Writes up to WORD places past the list.
static int64_t list_from(const real *scores, int64_t count, real bound, int64_t k, int32_t *places) {
    int64_t listed = 0;
    for (int64_t i = 0; i < count; i += WORD) {
        uint64_t bits = 0;
        UNROLLED for (int j = 0; j < WORD; j += LANES) {
            bits |= (uint64_t)vector_bits(vector_load(scores + i + j) >= bound) << j;
        }
        int32_t *next = places + listed;
        const int64_t before = listed;
        listed += __builtin_popcountll(bits);
        do {  // a fixed number at a time is quicker than a loop whose end cannot be foreseen
            UNROLLED for (int j = 0; j < 6; j++, bits &= bits - 1) {
                *next++ = (int32_t)(i + __builtin_ctzll(bits | (uint64_t)1 << 63));
            }
        } while (bits);
        if (before < k && listed >= k && i + WORD < count) bound = just_above(bound);
    }
    return listed;
}

// ---- One query ----

// The best keys so far, in rising order.
typedef struct {
    int32_t *keys;
    real *scores;
    int64_t count;
    real floor;       // what a later key must reach
    int32_t *forced;  // the sinks and recent keys, which are kept apart
    int64_t forced_count;
} ranking;

// One thread's memory. Each array but `panels`, `kept` and `forced` has rows of `row` elements.
typedef struct {
    int64_t topk, chunk, row;
    real *panels;            // a chunk of sk, packed
    real *chunk_scores;      // [TILE_ROWS, row]
    real *kept;              // [queries, topk]: the scores of the rankings
    real *scores;            // group maxima, and then the candidates' scores
    int32_t *keys, *places;  // the candidates' keys; what list_from gives
    int32_t *forced;         // [queries, sinks + recent]
} workspace;

// The scores of one query that take part in a chunk's ranking, padded.
typedef struct {
    real *scores;
    int64_t count, first_key;
    real floor;  // what the best k reach
} candidates;

// Raises the floors of short rows, mostly to where just k scores reach them. A bisection is one long chain of
// latencies, so those of a few rows take turns, without branches.
static void raise_floors(candidates *rows, int64_t count, int64_t k) {
    enum { ROOM = (TILE_ROWS + 3) / 4 * 4 };
    real lows[ROOM] = {0}, highs[ROOM] = {0}, middles[ROOM], reached[ROOM];
    vector counts[ROOM] = {0};
    for (int64_t r = 0; r < count; r++) {
        vector least = vector_of(REAL_MAX), most = vector_of(-REAL_MAX);
        for (int64_t i = 0; i < rows[r].count; i += LANES) {
            const vector x = vector_load(rows[r].scores + i);
            least = vector_min(vector_where(x >= rows[r].floor, x, least), least), most = vector_max(x, most);
        }
        lows[r] = -vector_largest(-least), highs[r] = vector_largest(most);
    }
    for (int halving = 0; halving < 9; halving++) {
#pragma omp simd
        for (int r = 0; r < ROOM; r++) middles[r] = lows[r] / 2 + highs[r] / 2;
        for (int64_t r = 0; r < count; r++)
            counts[r] = __builtin_convertvector(count_by_lane(rows[r].scores, rows[r].count, middles[r]), vector);
        UNROLLED for (int r = 0; r < ROOM; r += 4) {
            quad sums;
            vector_sum_four(counts + r, &sums);
            memcpy(reached + r, &sums, sizeof sums);
        }
#pragma omp simd
        for (int r = 0; r < ROOM; r++) {
            lows[r] = reached[r] >= (real)k ? middles[r] : lows[r];
            highs[r] = reached[r] >= (real)k ? highs[r] : middles[r];
        }
    }
    for (int64_t r = 0; r < count; r++) rows[r].floor = lows[r] > rows[r].floor ? lows[r] : rows[r].floor;
}

// A bound that the best k of a chunk reach, and not many more.
static real chunk_bound(const workspace *w, const real *scores, int64_t count, real floor) {
    const int64_t groups = spi_round_up(2 * w->topk, WORD), padded = spi_round_up(count, WORD);
    if (count < 2 * groups) return find_bound(scores, count, w->topk, 0, floor);
    // The k-th largest of the groups' maxima is reached by k scores. Groups are interleaved, since neighbouring keys
    // tend to score alike.
    for (int64_t group = 0; group < groups; group += 4 * (int64_t)LANES) {
        vector most[4];
        UNROLLED for (int v = 0; v < 4; v++) most[v] = vector_of(-INFINITY);
        for (const real *x = scores + group; x < scores + padded; x += groups) {
            UNROLLED for (int64_t v = 0; v < 4; v++) most[v] = vector_max(vector_load(x + v * LANES), most[v]);
        }
        UNROLLED for (int64_t v = 0; v < 4; v++) vector_store(w->scores + group + v * LANES, most[v]);
    }
    return find_bound(w->scores, groups, w->topk, w->topk / 8, floor);
}

// Makes the best k of the workspace's `count` candidates the ranking.
static void keep_best(const workspace *w, int64_t count, int64_t k, ranking *best) {
    pad(w->scores, count);
    const real bound = find_bound(w->scores, count, k, 0, best->floor);
    const int64_t listed = list_from(w->scores, count, bound, k, w->places);
    int64_t spare_ties = listed - k;
    for (int64_t from = listed - 1, to = k - 1; to >= 0; from--) {
        const int32_t place = w->places[from];
        if (spare_ties > 0 && w->scores[place] == bound) {
            spare_ties--;
        } else {
            best->keys[to] = w->keys[place], best->scores[to--] = w->scores[place];
        }
    }
    best->count = k;
    best->floor = bound;
}

// Makes the ranking the first of the workspace's candidates.
static void recall_ranking(const workspace *w, const ranking *best) {
    memcpy(w->keys, best->keys, (size_t)best->count * sizeof(int32_t));
    memcpy(w->scores, best->scores, (size_t)best->count * sizeof(real));
}

static void rank_chunk(const workspace *w, const candidates *row, ranking *best) {
    const real *scores = row->scores;
    const int64_t count = row->count, first_key = row->first_key;
    const int64_t listed = list_from(scores, count, chunk_bound(w, scores, count, row->floor), w->topk, w->places);
    const bool fits = best->count + listed <= w->topk;
    int32_t *keys = (fits ? best->keys : w->keys) + best->count;
    real *values = (fits ? best->scores : w->scores) + best->count;
    for (int64_t i = 0; i < listed; i++) keys[i] = (int32_t)first_key + w->places[i], values[i] = scores[w->places[i]];
    if (fits) {
        best->count += listed;
        return;
    }
    recall_ranking(w, best);
    keep_best(w, best->count + listed, w->topk, best);
}

// Takes the keys at places `first` up to `end` of a chunk out of its scores, and keeps those that are not hidden.
static void force_keys(real *scores, int64_t first, int64_t end, int64_t first_key, ranking *best) {
    for (int64_t i = first; i < end; i++) {
        if (scores[i] > -INFINITY) best->forced[best->forced_count++] = (int32_t)(first_key + i);
        scores[i] = -INFINITY;
    }
}

// Cuts the ranking down to make room for the forced keys, and merges them into it.
static void merge_forced(const workspace *w, ranking *best) {
    const int64_t room = w->topk - best->forced_count;
    if (room == 0) best->count = 0;
    if (best->count > room) {
        recall_ranking(w, best);
        keep_best(w, best->count, room, best);
    }
    for (int64_t ranked = best->count, forced = best->forced_count; forced > 0;) {
        int32_t *to = best->keys + ranked + forced - 1;
        *to = ranked > 0 && best->keys[ranked - 1] > best->forced[forced - 1] ? best->keys[--ranked]
                                                                              : best->forced[--forced];
    }
    best->count += best->forced_count;
}

// ---- All queries ----

static const real *token_of(const spi_view *x, int64_t batch, int64_t row) {
    return (const real *)spk_data(x) + batch * x->stride[0] + row * x->stride[1];
}

static int64_t key_count(const spk_selection *s) { return s->scores ? s->scores->size[2] : s->sk->size[1]; }

static spk_range range_of(const spk_selection *s, int64_t batch, int64_t query) {
    if (s->ranges) return spk_ranges(s->ranges)[batch * s->index->size[1] + query];
    return (spk_range){0, (int32_t)spi_max(0, s->causal ? query + 1 + key_count(s) - s->index->size[1] : key_count(s))};
}

// The least start and the greatest end of some queries; the start is past the end if they see nothing.
static spk_range hull_of(const spk_selection *s, int64_t batch, int64_t first, int64_t queries) {
    if (!s->ranges) return range_of(s, batch, first + queries - 1);
    spk_range hull = {INT32_MAX, 0};
    for (int64_t query = first; query < first + queries; query++)
        hull = spk_join_ranges(hull, range_of(s, batch, query));
    return hull;
}

// Some keys, which the workspace has packed if they are factors.
typedef struct {
    int64_t batch, first, count;
} key_chunk;

static int64_t place_in(key_chunk chunk, int64_t key) { return spi_max(0, spi_min(chunk.count, key - chunk.first)); }

static void pack_chunk(const spk_selection *s, const workspace *w, key_chunk chunk) {
    pack_transposed(w->panels, token_of(s->sk, chunk.batch, chunk.first), s->sk->stride[1], s->sk->size[2],
                    chunk.count);
}

// c [rows, count] = rows of sq . the chunk's keys from the place `start`, which begins a panel
static void dot_chunk(const spk_selection *s, const workspace *w, const real *sq, int64_t sq_row, int64_t rows,
                      int64_t start, int64_t count, real *c, int64_t c_row) {
    const int64_t width = s->sk->size[2];
    tile_product(&(tile){rows, count, width, .a = sq, .a_row = sq_row, .a_step = 1, .b = w->panels + start * width,
                         .b_row = TILE_COLUMNS, .b_panel = width * TILE_COLUMNS, .c = c, .c_row = c_row});
}

// The same for queries with several heads, which are the rows of the products. A piece of the keys stays in the first
// cache while they all pass.
static void score_by_heads(const spk_selection *s, const workspace *w, int64_t batch, int64_t query, int64_t rows,
                           int64_t start, int64_t end) {
    enum { PIECE = 128, HEADS = 4 * TILE_ROWS };
    const int64_t heads = s->sq->size[2], piece = s->sk->size[2] > 64 ? PIECE / 2 : PIECE;
    // Where queries follow each other as heads do, a product takes those of several.
    const int64_t together = s->sq->stride[1] == heads * s->sq->stride[2] ? rows : 1;
    _Alignas(64) real dots[HEADS * PIECE];
    for (int64_t key = start; key < end; key += piece) {
        const int64_t count = spi_min(piece, end - key);
        for (int64_t first = 0; first < rows; first += together) {
            for (int64_t row = 0; row < together * heads; row += HEADS) {
                const int64_t taken = spi_min(HEADS, together * heads - row);
                dot_chunk(s, w, row_of(s->sq, batch, query + first, row), s->sq->stride[2], taken, key,
                          spi_round_up(count, LANES), dots, PIECE);
                for (int64_t done = 0, part = 0; done < taken; done += part) {
                    const int64_t r = first + (row + done) / heads, head = (row + done) % heads;
                    part = spi_min(heads - head, taken - done);
                    add_heads(w->chunk_scores + r * w->row + key, count, dots + done * PIECE, PIECE,
                              token_of(s->sw, batch, query + r) + head, part, head > 0);
                }
            }
        }
    }
}

// The scores of a few queries, for the places in the chunk that any of them sees.
static void score_chunk(const spk_selection *s, const workspace *w, key_chunk chunk, int64_t query, int64_t rows) {
    const spk_range hull = hull_of(s, chunk.batch, query, rows);
    const int64_t start = place_in(chunk, hull.start) / WORD * WORD, end = place_in(chunk, hull.end);
    if (start >= end) return;
    if (s->sw) {
        score_by_heads(s, w, chunk.batch, query, rows, start, end);
    } else if (s->sq) {
        dot_chunk(s, w, token_of(s->sq, chunk.batch, query), s->sq->stride[1], rows, start, end - start,
                  w->chunk_scores + start, w->row);
    } else {
        for (int64_t r = 0; r < rows; r++) {
            memcpy(w->chunk_scores + r * w->row + start,
                   token_of(s->scores, chunk.batch, query + r) + chunk.first + start,
                   (size_t)(end - start) * sizeof(real));
        }
    }
}

// Ranks the chunk's scores for the queries from `query` on.
static void rank_rows(const spk_selection *s, const workspace *w, key_chunk chunk, int64_t query, int64_t count,
                      ranking *best) {
    candidates rows[TILE_ROWS];
    for (int64_t r = 0; r < count; r++) {
        const spk_range range = range_of(s, chunk.batch, query + r);
        const int64_t start = place_in(chunk, range.start), end = place_in(chunk, range.end);
        real *scores = w->chunk_scores + r * w->row;
        if (start < end && (s->sinks || s->recent)) {
            force_keys(scores, start, spi_min(place_in(chunk, range.start + s->sinks), end), chunk.first, &best[r]);
            force_keys(scores, spi_max(place_in(chunk, range.end - s->recent), start), end, chunk.first, &best[r]);
        }
        rows[r] = (candidates){scores + start, end - start, chunk.first + start,
                               best[r].count == w->topk ? just_above(best[r].floor) : best[r].floor};
        pad(rows[r].scores, rows[r].count);
    }
    if (chunk.count > w->topk && chunk.count <= SHORT_ROW) raise_floors(rows, count, w->topk);
    for (int64_t r = 0; r < count; r++) {
        if (rows[r].count > 0) rank_chunk(w, &rows[r], &best[r]);
    }
}

static void select_block(const spk_selection *s, const workspace *w, int64_t batch, int64_t first, int64_t queries) {
    int32_t *index = (int32_t *)spk_data(s->index) + (batch * s->index->size[1] + first) * w->topk;
    ranking best[MOST_QUERIES];
    for (int64_t i = 0; i < queries; i++) {
        best[i] = (ranking){
            index + i * w->topk, w->kept + i * w->topk, 0, -REAL_MAX, w->forced + i * (s->sinks + s->recent), 0};
    }

    const spk_range hull = hull_of(s, batch, first, queries);
    for (int64_t key = hull.start; key < hull.end; key += w->chunk) {
        const key_chunk chunk = {batch, key, spi_min(w->chunk, hull.end - key)};
        if (!s->scores) pack_chunk(s, w, chunk);
        for (int64_t i = 0; i < queries; i += TILE_ROWS) {
            const int64_t rows = spi_min(TILE_ROWS, queries - i);
            score_chunk(s, w, chunk, first + i, rows);
            rank_rows(s, w, chunk, first + i, rows, best + i);
        }
    }
    for (int64_t i = 0; i < queries; i++) {
        if (best[i].forced_count) merge_forced(w, &best[i]);
        for (int64_t j = best[i].count; j < w->topk; j++) best[i].keys[j] = -1;
    }
}

static void select_by_queries(const spk_selection *s) {
    const int64_t batches = s->index->size[0], queries = s->index->size[1], topk = s->index->size[2];
    const int64_t threads =
        (double)(batches * queries) * (double)key_count(s) < PARALLEL_ELEMENTS ? 1 : omp_get_max_threads();
    const int64_t block =
        spi_min(spi_min(MOST_QUERIES, queries), spi_round_up(spi_ceil_div(batches * queries, 4 * threads), TILE_ROWS));
    const int64_t blocks = spi_ceil_div(queries, block);

    const int64_t chunk = spi_round_up(spi_min(spi_max(CHUNK, 8 * topk), key_count(s)), WORD);
    const int64_t row = chunk + spi_round_up(topk, WORD) + WORD + LINE_REALS,
                  panels = s->scores ? 0 : chunk * s->sk->size[2];
    const int64_t size =
        panels + (TILE_ROWS + 3) * row + spi_round_up(block * (topk + s->sinks + s->recent), LINE_REALS);
    real *memory = spk_scratch(SP_CPU, (size_t)(threads * size) * sizeof(real));
    if (!memory) return;

#pragma omp parallel if (threads > 1)
    {
        real *own = memory + omp_get_thread_num() * size, *rows = own + panels + TILE_ROWS * row;
        const workspace w = {topk,
                             chunk,
                             row,
                             .panels = own,
                             .chunk_scores = own + panels,
                             .scores = rows,
                             .keys = (int32_t *)(rows + row),
                             .places = (int32_t *)(rows + 2 * row),
                             .kept = rows + 3 * row,
                             .forced = (int32_t *)(rows + 3 * row + block * topk)};
        // Under a causal mask the last queries have the most keys, so they go first.
#pragma omp for schedule(dynamic) nowait
        for (int64_t task = 0; task < batches * blocks; task++) {
            const int64_t first = (blocks - 1 - task % blocks) * block;
            select_block(s, &w, task / blocks, first, spi_min(block, queries - first));
        }
    }
}

// For few queries, as in a decoding step: threads share out the keys and store the scores, which are then ranked.
static void select_by_keys(const spk_selection *s) {
    const int64_t batches = s->index->size[0], queries = s->index->size[1], keys = key_count(s);
    const int64_t row = spi_round_up(keys, WORD), panels = PART * s->sk->size[2], parts = spi_ceil_div(keys, PART);
    real *memory =
        spk_scratch(SP_CPU, (size_t)(batches * queries * row + omp_get_max_threads() * panels) * sizeof(real));
    if (!memory) return;

#pragma omp parallel for schedule(dynamic)
    for (int64_t task = 0; task < batches * parts; task++) {
        const int64_t batch = task / parts, first = task % parts * PART;
        const key_chunk chunk = {batch, first, spi_min(PART, keys - first)};
        const spk_range hull = hull_of(s, batch, 0, queries);
        if (place_in(chunk, hull.start) >= place_in(chunk, hull.end)) continue;
        const workspace w = {.row = row,
                             .panels = memory + batches * queries * row + omp_get_thread_num() * panels,
                             .chunk_scores = memory + batch * queries * row + first};
        pack_chunk(s, &w, chunk);
        score_chunk(s, &w, chunk, 0, queries);
    }
    const spi_view scores = {spi_memory_at(memory),  REAL_DTYPE, SP_CPU, 3, {batches, queries, keys},
                             {queries * row, row, 1}};
    spk_selection from_scores = *s;
    from_scores.scores = &scores;
    from_scores.sq = from_scores.sk = from_scores.sw = NULL;
    select_by_queries(&from_scores);
}

static void select_keys(const spk_selection *s) {
    const int64_t batches = s->index->size[0], queries = s->index->size[1];
    if (batches == 0 || queries == 0) return;
    if (!s->scores && key_count(s) > CHUNK && batches * spi_ceil_div(queries, TILE_ROWS) < omp_get_max_threads()) {
        select_by_keys(s);
    } else {
        select_by_queries(s);
    }
}

CPU_KERNELS(select) = {.select = select_keys};
