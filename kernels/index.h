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

enum { SPK_MOST_CACHE_PARTS = 4 };

// A part of a decoding cache, and the token that it gets. All three are contiguous.
typedef struct {
    spi_memory tokens;  // [rows, capacity, width]
    spi_memory x;       // [rows, width]
    spi_memory means;   // NULL, or [rows, ceil(capacity / key_block), width]: of the tokens that each block holds
    int64_t rows, capacity, width, key_block;
} spk_cache_part;

typedef struct spk_index_kernels {
    // picked[o, c, i] = table[o, index[o, c, i], i], or zero for a bad index. Takes every dtype on every device.
    void (*gather)(const spk_indexing *indexing);
    // table[o, index[o, c, i], i] = picked[o, c, i], in every dtype, for indices that do not repeat.
    void (*scatter)(const spk_indexing *indexing);
    // table[o, index[o, c, i], i] += picked[o, c, i], in f32, f64 or i64.
    void (*scatter_add)(const spk_indexing *indexing);
    // Puts contiguous [rows, any width] of one dtype side by side. A back end has it if filling whole rows in turn is
    // faster than a copy for each part.
    void (*join)(const spi_view *parts, int count, const spi_view *out);
    // May be NULL. Puts each x at the place `length`, one i64, unless that is past the end, and renews its block's
    // mean.
    void (*append_token)(const spk_cache_part *parts, int count, sp_dtype dtype, spi_memory length);
} spk_index_kernels;

SPK_END

#endif
