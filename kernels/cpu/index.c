#include "kernels/index.h"

#include <string.h>

#include "kernels/cpu/real.h"

enum { AHEAD_BYTES = 1 << 16 };

typedef enum { GATHER, SCATTER, SCATTER_ADD } action;

static __attribute__((cold)) void report(const spk_indexing *indexing, int64_t index) {
    spi_device_state *state = spi_address(indexing->state);
    __atomic_store_n(&state->error, SPI_BAD_INDEX, __ATOMIC_RELAXED);  // any thread's will do
    __atomic_store_n(&state->bad_index, index, __ATOMIC_RELAXED);
    __atomic_store_n(&state->limit, indexing->table->size[1], __ATOMIC_RELAXED);
}

// Picks along one axis of `picked`. Each is a run of `bytes` with one index.
typedef struct {
    const int64_t *index;
    char *table, *picked;  // where the first pick's index is 0; the first pick
    int64_t count, index_step, table_step, picked_step, row_bytes;
} line;

ALWAYS_INLINE void walk_line(const spk_indexing *indexing, action act, line l, int64_t bytes) {
    const uint64_t length = (uint64_t)indexing->table->size[1];
    for (; l.count > 0; l.count--, l.index += l.index_step, l.table += l.table_step, l.picked += l.picked_step) {
        if ((uint64_t)*l.index >= length) {
            report(indexing, *l.index);
            if (act == GATHER) memset(l.picked, 0, (size_t)bytes);
            continue;
        }
        char *place = l.table + *l.index * l.row_bytes;
        if (act != SCATTER_ADD) {
            memcpy(act == GATHER ? l.picked : place, act == GATHER ? place : l.picked, (size_t)bytes);
            continue;
        }
        for (int64_t i = 0; i < bytes / (int64_t)sizeof(real); i++) ((real *)place)[i] += ((const real *)l.picked)[i];
    }
}

// With a constant size, a pick is one load and one store.
ALWAYS_INLINE void walk_by_size(const spk_indexing *indexing, action act, line l, int64_t bytes) {
    switch (bytes) {
        case 1: walk_line(indexing, act, l, 1); break;
        case 2: walk_line(indexing, act, l, 2); break;
        case 4: walk_line(indexing, act, l, 4); break;
        case 8: walk_line(indexing, act, l, 8); break;
        default: walk_line(indexing, act, l, bytes);
    }
}

// picked[outer, at .. at + picks - 1, column .. column + columns - 1].
ALWAYS_INLINE void walk_block(const spk_indexing *indexing, action act, int64_t element, int64_t outer, int64_t at,
                              int64_t picks, int64_t column, int64_t columns) {
    const int64_t *size = indexing->picked->size, *stride = indexing->index->stride, row_bytes = size[2] * element;
    line l = {(const int64_t *)spk_data(indexing->index) + outer * stride[0] + at * stride[1] + column * stride[2],
              (char *)spk_data(indexing->table) + outer * indexing->table->size[1] * row_bytes + column * element,
              (char *)spk_data(indexing->picked) + (outer * size[1] + at) * row_bytes + column * element,
              picks,
              stride[1],
              0,
              row_bytes,
              row_bytes};
    // Picks in no order defeat the prefetcher, so a small slice that they will mostly cover is fetched ahead.
    const int64_t slice = indexing->table->size[1] * row_bytes;
    if (outer + 1 < size[0] && slice <= AHEAD_BYTES && row_bytes < 64 && 64 * picks >= slice) {
        for (int64_t i = 0; i < slice; i += 64) __builtin_prefetch(l.table + slice + i, 0, 2);
    }
    if (stride[2] == 0 || columns == 1) {
        walk_by_size(indexing, act, l, columns * element);
        return;
    }
    l.count = columns, l.index_step = stride[2], l.table_step = l.picked_step = element;
    for (; picks > 0; picks--, l.index += stride[1], l.picked += row_bytes) walk_by_size(indexing, act, l, element);
}

// Threads share out the outer axis, and then the picks; but for sums the columns, so that no two add to one element.
ALWAYS_INLINE void walk(const spk_indexing *indexing, action act) {
    const int64_t *size = indexing->picked->size, count = spi_view_numel(indexing->picked);
    const int64_t element = (int64_t)sp_dtype_size(indexing->table->dtype), threads = omp_get_max_threads();
    if (count == 0) return;
    const int64_t parts = count >= PARALLEL_ELEMENTS && size[0] < 4 * threads ? threads : 1;
    const int64_t picks = act == SCATTER_ADD ? size[1] : spi_ceil_div(size[1], parts);
    const int64_t columns = act == SCATTER_ADD ? spi_round_up(spi_ceil_div(size[2], parts), 32) : size[2];
#pragma omp parallel for collapse(2) if (count >= PARALLEL_ELEMENTS)
    for (int64_t part = 0; part < parts; part++) {
        for (int64_t outer = 0; outer < size[0]; outer++) {
            const int64_t at = act == SCATTER_ADD ? 0 : part * picks, column = act == SCATTER_ADD ? part * columns : 0;
            if (at >= size[1] || column >= size[2]) continue;
            walk_block(indexing, act, element, outer, at, spi_min(picks, size[1] - at), column,
                       spi_min(columns, size[2] - column));
        }
    }
}

static void gather(const spk_indexing *indexing) { walk(indexing, GATHER); }
static void scatter(const spk_indexing *indexing) { walk(indexing, SCATTER); }
static void scatter_add(const spk_indexing *indexing) { walk(indexing, SCATTER_ADD); }

static void join(const spi_view *parts, int count, const spi_view *out) {
    const int64_t element = (int64_t)sp_dtype_size(out->dtype);
#pragma omp parallel for if (spi_view_numel(out) >= PARALLEL_ELEMENTS)
    for (int64_t row = 0; row < out->size[0]; row++) {
        char *to = (char *)spk_data(out) + row * out->size[1] * element;
        for (int i = 0; i < count; i++) {
            const int64_t bytes = parts[i].size[1] * element;
            memcpy(to, (const char *)spk_data(&parts[i]) + row * bytes, (size_t)bytes);
            to += bytes;
        }
    }
}

CPU_KERNELS(index) = {gather, scatter, scatter_add, join, NULL};
