#include "kernels/index.h"

#include <string.h>

#include "kernels/cpu/real.h"

// The elements that share one index: a whole row if the index does not change along it.
static int64_t run_length(const spi_view *index) { return index->stride[2] == 0 ? index->size[2] : 1; }

// The offset in the table for picked[outer, at, inner], or -1 for a bad index.
static inline int64_t locate(const spk_indexing *indexing, int64_t outer, int64_t at, int64_t inner) {
    const int64_t *stride = indexing->index->stride, *size = indexing->table->size;
    int64_t index =
        ((const int64_t *)spk_data(indexing->index))[outer * stride[0] + at * stride[1] + inner * stride[2]];
    if (index >= 0 && index < size[1]) return (outer * size[1] + index) * size[2] + inner;
    spi_device_state *state = spi_address(indexing->state);
    __atomic_store_n(&state->error, SPI_BAD_INDEX, __ATOMIC_RELAXED);  // any thread's will do
    __atomic_store_n(&state->bad_index, index, __ATOMIC_RELAXED);
    __atomic_store_n(&state->limit, size[1], __ATOMIC_RELAXED);
    return -1;
}

ALWAYS_INLINE void copy_runs(const spk_indexing *indexing, bool scatters) {
    const int64_t *size = indexing->picked->size, run = run_length(indexing->index);
    int64_t element = (int64_t)sp_dtype_size(indexing->table->dtype);
#pragma omp parallel for collapse(2) if (spi_view_numel(indexing->picked) >= PARALLEL_ELEMENTS)
    for (int64_t outer = 0; outer < size[0]; outer++) {
        for (int64_t at = 0; at < size[1]; at++) {
            for (int64_t inner = 0; inner < size[2]; inner += run) {
                char *picked =
                    (char *)spk_data(indexing->picked) + ((outer * size[1] + at) * size[2] + inner) * element;
                int64_t place = locate(indexing, outer, at, inner);
                if (place >= 0) {
                    char *in_table = (char *)spk_data(indexing->table) + place * element;
                    memcpy(scatters ? in_table : picked, scatters ? picked : in_table, (size_t)(run * element));
                } else if (!scatters) {
                    memset(picked, 0, (size_t)(run * element));
                }
            }
        }
    }
}

static void gather(const spk_indexing *indexing) { copy_runs(indexing, false); }
static void scatter(const spk_indexing *indexing) { copy_runs(indexing, true); }

// Threads share out the outer axis and the columns, never the indices, so no two write to one element.
static void scatter_add(const spk_indexing *indexing) {
    enum { COLUMNS = 256 };
    const int64_t *size = indexing->picked->size;
#pragma omp parallel for collapse(2) if (spi_view_numel(indexing->picked) >= PARALLEL_ELEMENTS)
    for (int64_t outer = 0; outer < size[0]; outer++) {
        for (int64_t first = 0; first < size[2]; first += COLUMNS) {
            int64_t end = spi_min(first + COLUMNS, size[2]), run = spi_min(run_length(indexing->index), end - first);
            for (int64_t at = 0; at < size[1]; at++) {
                const real *row = (const real *)spk_data(indexing->picked) + (outer * size[1] + at) * size[2];
                for (int64_t inner = first; inner < end; inner += run) {
                    int64_t to = locate(indexing, outer, at, inner);
                    for (int64_t i = 0; to >= 0 && i < run; i++)
                        ((real *)spk_data(indexing->table))[to + i] += row[inner + i];
                }
            }
        }
    }
}

CPU_KERNELS(index) = {gather, scatter, scatter_add};
