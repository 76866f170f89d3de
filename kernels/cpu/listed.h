// What the kernels of sparse attention share: a query's list of keys, a softmax over it, and a way for threads
// to add to the keys' gradients in a fixed order.
#ifndef SPOOL_KERNELS_CPU_LISTED_H
#define SPOOL_KERNELS_CPU_LISTED_H

#include "kernels/cpu/tile.h"
#include "kernels/heads.h"

// A row of the index without its pads.
typedef struct {
    const int32_t *keys;
    const int32_t *places;  // where in the row each key stood; NULL if the pads all came last
    int64_t count;
} key_list;

// `spare` has room for two rows.
static inline key_list list_keys(const int32_t *row, int64_t length, bool ordered, int32_t *spare) {
    int64_t count = 0;
    if (ordered) {
        for (count = length; count > 0 && row[count - 1] < 0;) count--;
        return (key_list){row, NULL, count};
    }
    for (int64_t i = 0; i < length; i++) {
        spare[count] = row[i], spare[length + count] = (int32_t)i;
        count += row[i] >= 0;
    }
    return (key_list){spare, count < length ? spare + length : NULL, count};
}

// The same for a row of blocks, whose keys in the range are listed. `spare` has room for two rows of keys.
static inline key_list list_block_keys(const int32_t *row, int64_t length, int64_t key_block, spk_range range,
                                       int32_t *spare) {
    int32_t *places = spare + length * key_block;
    int64_t count = 0;
    for (int64_t i = 0; i < length; i++) {
        const int64_t end = spi_min((row[i] + 1) * key_block, range.end);
        for (int64_t key = spi_max(row[i] * key_block, range.start); key < end; key++, count++)
            spare[count] = (int32_t)key, places[count] = (int32_t)i;
    }
    return (key_list){spare, places, count};
}

// Neighbouring queries with the same list, as where all list every key, make one taller tile. This is how many of them
// to take at most, if each has `area` weights.
static inline int64_t longest_run(int64_t area) { return spi_max(1, spi_min(TILE_ROWS * 2, 4096 / area)); }

// How many rows of the index, from `row` on and up to `most`, are the same.
static inline int64_t run_length(const int32_t *row, int64_t length, int64_t most) {
    int64_t run = 1;
    while (run < most && memcmp(row, row + run * length, (size_t)length * sizeof *row) == 0) run++;
    return run;
}

// Vector i of a row of `count` values, which has room for whole vectors, with `padding` past its end.
ALWAYS_INLINE vector load_padded(const real *row, int64_t i, int64_t count, real padding) {
    const vector x = vector_load(row + i);
    return i + LANES <= count ? x : vector_where(vector_first_lanes(count - i), x, vector_of(padding));
}

// Scales a row of scores and pads it to whole vectors with -inf. Returns the largest, which is finite if all are -inf.
ALWAYS_INLINE real scale_scores(real *scores, int64_t count, real scale) {
    vector most = vector_of(-REAL_MAX);
    for (int64_t i = 0; i < count; i += LANES) {
        vector x = vector_load(scores + i) * scale;
        if (i + LANES > count) x = vector_where(vector_first_lanes(count - i), x, vector_of(-INFINITY));
        vector_store(scores + i, x);
        most = vector_max(x, most);
    }
    return vector_largest(most);
}

// scores (+)= the sum over `heads` rows of dots of weight * relu(dot), in whole vectors. NaN stays.
ALWAYS_INLINE void add_heads(real *scores, int64_t count, const real *dots, int64_t dots_row, const real *weights,
                             int64_t heads, bool accumulate) {
    for (int64_t i = 0; i < count; i += LANES) {
        vector sum = accumulate ? vector_load(scores + i) : (vector){0};
        for (int64_t j = 0; j < heads; j++)
            sum += vector_max((vector){0}, vector_load(dots + j * dots_row + i)) * weights[j];
        vector_store(scores + i, sum);
    }
}

// Calls piece(..., first feature, vectors) along a row of whole vectors, with a constant count of those.
enum { PIECE_VECTORS = 4 };
#define IN_PIECES(width, piece, ...)                                        \
    for (int64_t f = 0; f < (width); f += PIECE_VECTORS * (int64_t)LANES) { \
        switch (((width)-f) / LANES) {                                      \
            case 1: piece(__VA_ARGS__, f, 1); break;                        \
            case 2: piece(__VA_ARGS__, f, 2); break;                        \
            case 3: piece(__VA_ARGS__, f, 3); break;                        \
            default: piece(__VA_ARGS__, f, PIECE_VECTORS);                  \
        }                                                                   \
    }

// ---- Sums over queries ----
// Queries come in groups, each with keys of its own: a batch entry, or one key/value head of it. The queries of all
// groups, end to end, are cut into equal parts. A part that begins inside a group adds what it has for that group to a
// copy of the gradient, and the copies are added up in order at the end.

typedef struct {
    int64_t groups, queries, parts;
} partition;

static inline int64_t part_start(partition p, int64_t part) { return p.groups * p.queries * part / p.parts; }

// A part's queries in one group, counted from the group's first. It is empty past the part's end.
typedef struct {
    int64_t group, first, end;
} query_run;

static inline query_run run_in(partition p, int64_t part, int64_t group) {
    const int64_t start = group * p.queries;
    return (query_run){group, spi_max(part_start(p, part) - start, 0),
                       spi_min(part_start(p, part + 1) - start, p.queries)};
}
static inline query_run first_run(partition p, int64_t part) {
    return run_in(p, part, part_start(p, part) / p.queries);
}
static inline query_run next_run(partition p, int64_t part, query_run run) { return run_in(p, part, run.group + 1); }

// The most parts whose copies stay within `budget` elements a query. A few copies, small ones, or as many as there are
// groups are always allowed.
static inline int64_t affordable_parts(int64_t groups, int64_t queries, int64_t copy_size, int64_t budget) {
    const int64_t elements = spi_max(groups * queries * budget, 1 << 20);
    return spi_min(groups * queries, spi_max(spi_max(4, groups), 1 + elements / copy_size));
}

// Part i has copy i - 1, unless no part needs one.
static inline int64_t copies_of(partition p) { return p.groups % p.parts == 0 ? 0 : p.parts - 1; }

// The first part that begins past this query.
static inline int64_t first_part_after(partition p, int64_t query) {
    return spi_ceil_div((query + 1) * p.parts, p.groups * p.queries);
}

static inline bool group_has_copies(partition p, int64_t group) {
    return part_start(p, first_part_after(p, group * p.queries)) < (group + 1) * p.queries;
}

// Adds one key's rows from the copies of a group. The first copy has its row at `rows`.
static inline void add_copies(partition p, int64_t group, real *to, const real *rows, int64_t copy_size,
                              int64_t width) {
    const int64_t end = first_part_after(p, (group + 1) * p.queries - 1);
    for (int64_t part = first_part_after(p, group * p.queries); part < end; part++) {
        for (int64_t i = 0; i < width; i++) to[i] += rows[(part - 1) * copy_size + i];
    }
}

// By all threads of a team: adds copies [parts - 1, Nk, Dk + Dv] to dk and dv, or [.., Dk] to dk if there is no dv.
static inline void merge_copies(partition p, const spk_heads *gradients, const real *copies) {
    const spi_view *dk = gradients->k, *dv = gradients->v;
    const int64_t keys = dk->size[2], width = dk->size[3] + (dv ? dv->size[3] : 0);
    for (int64_t group = 0; group < p.groups; group++) {
        if (!group_has_copies(p, group)) continue;
        const int64_t batch = group / dk->size[1], head = group % dk->size[1];
#pragma omp for schedule(static) nowait
        for (int64_t key = 0; key < keys; key++) {
            const real *rows = copies + key * width;
            add_copies(p, group, row_of(dk, batch, head, key), rows, keys * width, dk->size[3]);
            if (dv) add_copies(p, group, row_of(dv, batch, head, key), rows + dk->size[3], keys * width, dv->size[3]);
        }
    }
}

#endif
