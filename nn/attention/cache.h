// The decoding cache, for the layers that fill one.
#ifndef SPOOL_NN_ATTENTION_CACHE_H
#define SPOOL_NN_ATTENTION_CACHE_H

#include "nn/module.h"
#include "spool_attention.h"

enum { SPI_CACHED_K, SPI_CACHED_V, SPI_CACHED_SK, SPI_CACHE_PARTS };

// One part for each shape, whose last axis but one is the capacity. They suit the layer's device and dtype.
sp_cache *spi_cache_new(const sp_module *layer, int count, const sp_shape *shapes);
// Whether the cache, which may be NULL, is this layer's, and has room for x [B, N, hidden].
bool spi_cache_check(const sp_cache *cache, const sp_module *layer, const sp_tensor *x, const sp_tensor *context);
// Writes x [..., N, D] after the tokens that a part holds, and returns a view of them all; x itself without a cache.
sp_tensor *spi_cache_extend(sp_cache *cache, int part, sp_tensor *x);
// Counts the new tokens as held, unless an error is pending: a failed call leaves the cache as it was.
void spi_cache_advance(sp_cache *cache, int64_t tokens);

#endif
