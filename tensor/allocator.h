// The caching allocator. A freed block goes back to the pool that it came from, and a pool serves one stream, so a
// block can be reused at once: the stream runs the old owner's work before the new owner's.
//
// SPOOL_NO_CACHE=1 in the environment makes each block of a thread's own pool a fresh one of its exact size, for
// memory checkers.
#ifndef SPOOL_TENSOR_ALLOCATOR_H
#define SPOOL_TENSOR_ALLOCATOR_H

#include "spool_tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct spi_pool spi_pool;

typedef struct spi_block {
    void *buffer;
    size_t bytes, capacity;
    bool uncached;  // made under spi_bypass_cache
    spi_pool *pool;
    struct spi_block *next_free;
} spi_block;

// NULL, with an error, if memory has run out.
spi_block *spi_block_new(sp_device device, size_t bytes);
void spi_block_free(spi_block *block);

// A private pool keeps its blocks apart from the thread's own, as a captured graph needs. It lasts until it is
// released and its last block is freed.
spi_pool *spi_pool_new(sp_device device);
void spi_pool_release(spi_pool *pool);
// Makes the calling thread allocate from `pool`, which the caller keeps alive, or from its own again if NULL.
void spi_use_pool(sp_device device, spi_pool *pool);

// While it is on, the blocks that the thread fetches anew go back to the system when they are freed. That suits a
// file's contents, whose sizes nothing asks for again. Returns the earlier setting.
bool spi_bypass_cache(bool on);

// Releases the calling thread's own pools.
void spi_pools_leave(void);

// NULL, except in tests, which set it to choose the allocations that fail. It is asked before each block and each of
// the two calls below, whether or not memory would have to be fetched.
extern bool (*spi_allocation_fails)(bool is_block);

// Zeroed host memory for the library's own structs. Both record an error if memory has run out.
void *spi_calloc(size_t count, size_t size);
// Makes room in *array, which holds `count` items, for one more. The capacity follows from the count.
bool spi_grow(void *array, size_t count, size_t item_size);

#ifdef __cplusplus
}
#endif

#endif
