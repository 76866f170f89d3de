// Gathering and scattering along the middle axis of a table.
#ifndef SPOOL_KERNELS_INDEX_H
#define SPOOL_KERNELS_INDEX_H

#include "kernels/family.h"

SPK_BEGIN

typedef struct {
    const spi_view *table;   // [outer, length, inner], contiguous
    const spi_view *index;   // [outer, count, inner], i64, any strides. An inner stride of 0 picks whole rows.
    const spi_view *picked;  // [outer, count, inner], contiguous, of the table's dtype
    spi_memory state;        // the spi_device_state, which takes an index outside 0 .. length - 1
} spk_indexing;

typedef struct spk_index_kernels {
    // picked[o, c, i] = table[o, index[o, c, i], i], or zero for a bad index. Takes every dtype on both devices.
    void (*gather)(const spk_indexing *indexing);
    // table[o, index[o, c, i], i] = picked[o, c, i], in every dtype, for indices that do not repeat.
    void (*scatter)(const spk_indexing *indexing);
    // table[o, index[o, c, i], i] += picked[o, c, i], in f32, f64 or i64.
    void (*scatter_add)(const spk_indexing *indexing);
    // Puts contiguous [rows, any width] of one dtype side by side. A back end has it if filling whole rows in turn is
    // faster than a copy for each part.
    void (*join)(const spi_view *parts, int count, const spi_view *out);
} spk_index_kernels;

SPK_END

#endif
