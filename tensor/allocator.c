#include "tensor/allocator.h"

#include <pthread.h>
#include <stdlib.h>

#include "tensor/device.h"
#include "tensor/scope.h"

// Capacities come in eight steps to each doubling, so a block wastes an eighth at most.
enum { SMALLEST_BLOCK = 512, STEP_BITS = 3, SIZE_CLASSES = 64 << STEP_BITS };

struct spi_pool {
    spi_object object;  // one reference for the pool's holder, and one for each live block
    pthread_mutex_t lock;
    sp_device device;
    void *stream;
    bool caching;
    sp_allocator allocator;  // the program's; else zeros
    spi_pool *next;          // the thread's pool for another stream, or the allocator of a scope further out
    size_t cached_bytes, used_bytes, most_used_bytes;
    spi_block *free_blocks[SIZE_CLASSES];
};

static _Thread_local spi_pool *own_pools[SPI_DEVICES], *private_pools[SPI_DEVICES];
static _Thread_local bool bypassing_cache;
static size_t live_bytes[SPI_DEVICES], peak_bytes[SPI_DEVICES];  // changed atomically

bool (*spi_allocation_fails)(bool is_block);

static bool must_fail(bool is_block) { return spi_allocation_fails && spi_allocation_fails(is_block); }

// Rounds *bytes up to the capacity of its class.
static int size_class(size_t *bytes) {
    size_t below = (*bytes > SMALLEST_BLOCK ? *bytes : SMALLEST_BLOCK) - 1;
    int shift = 63 - __builtin_clzll(below) - STEP_BITS;
    *bytes = ((below >> shift) + 1) << shift;
    return (shift << STEP_BITS) + (int)(below >> shift);
}

static void give_back(spi_block *block, sp_device device) {
    const spi_driver *driver = spi_driver_of(device);
    if (block->uncached && driver->discard) driver->discard(block->buffer, block->capacity);
    driver->free(block->buffer);
    free(block);
}

static void empty_cache(spi_pool *pool) {
    pthread_mutex_lock(&pool->lock);
    for (int i = 0; i < SIZE_CLASSES; i++) {
        for (spi_block *block; (block = pool->free_blocks[i]); give_back(block, pool->device)) {
            pool->free_blocks[i] = block->next_free;
        }
    }
    pool->cached_bytes = 0;
    pthread_mutex_unlock(&pool->lock);
}

spi_pool *spi_pool_new(sp_device device) {
    void *stream = spi_stream_of(device);  // a full GPU has no room for one, and may have it later
    spi_pool *pool = stream || !spi_driver_of(device)->stream_new ? spi_object_new("a pool", sizeof *pool, NULL) : NULL;
    if (!pool) return NULL;
    pthread_mutex_init(&pool->lock, NULL);
    pool->device = device;
    pool->stream = stream;
    pool->caching = true;
    return pool;
}

// A thread has one for each stream that it has used.
static spi_pool *own_pool(sp_device device) {
    void *stream = spi_stream_of(device);
    spi_pool **place = &own_pools[device];
    while (*place && (*place)->stream != stream) place = &(*place)->next;
    if (*place) return *place;
    spi_pool *pool = *place = spi_pool_new(device);
    const char *no_cache = getenv("SPOOL_NO_CACHE");
    if (pool && no_cache && *no_cache == '1') pool->caching = false;
    return pool;
}

static void empty_own_caches(sp_device device) {
    for (spi_pool *pool = own_pools[device]; pool; pool = pool->next) empty_cache(pool);
}

void sp_use_allocator(sp_device device, sp_allocator allocator) {
    if (!allocator.allocate || !allocator.free) sp_fail("use_allocator: it needs both functions");
    if (sp_error() || !spi_check_device(device) || !spi_check_addresses(device)) return;
    spi_pool *pool = spi_own(spi_pool_new(device));
    if (!pool) return;
    pool->caching = false;
    pool->allocator = allocator;
    pool->next = spi_current_settings()->allocator;
    spi_current_settings()->allocator = pool;
}

static spi_pool *current_pool(sp_device device) {
    if (private_pools[device]) return private_pools[device];
    spi_pool *pool = spi_current_settings()->allocator;
    while (pool && pool->device != device) pool = pool->next;
    return pool ? pool : own_pool(device);
}

void spi_pool_release(spi_pool *pool) {
    if (!pool) return;
    pthread_mutex_lock(&pool->lock);
    pool->caching = false;
    pthread_mutex_unlock(&pool->lock);
    empty_cache(pool);
    sp_release(pool);
}

void spi_use_pool(sp_device device, spi_pool *pool) { private_pools[device] = pool; }

bool spi_bypass_cache(bool on) {
    const bool was_on = bypassing_cache;
    bypassing_cache = on;
    return was_on;
}

void spi_pools_leave(void) {
    for (int device = 0; device < SPI_DEVICES; device++) {
        for (spi_pool *pool; (pool = own_pools[device]); spi_pool_release(pool)) own_pools[device] = pool->next;
    }
}

void sp_release_cached_memory(void) {
    for (int device = 0; device < SPI_DEVICES; device++) empty_own_caches(device);
}

static void *from_program(const spi_pool *pool, size_t bytes) {
    const size_t alignment = pool->device == SP_CPU ? 64 : 256;
    void *buffer = pool->allocator.allocate(bytes, pool->allocator.context);
    if ((uintptr_t)buffer % alignment == 0) return buffer;
    pool->allocator.free(buffer, bytes, pool->allocator.context);
    return sp_fail("the program's allocator gave memory that is not aligned to %zu bytes", alignment);
}

static void *from_driver(const spi_pool *pool, size_t bytes, bool cache_is_stale) {
    const spi_driver *driver = spi_driver_of(pool->device);
    void *buffer = cache_is_stale ? NULL : driver->allocate(bytes);
    // A private pool's free blocks are still in use by whatever was captured with it.
    if (!buffer && pool != private_pools[pool->device]) empty_own_caches(pool->device);
    return buffer ? buffer : driver->allocate(bytes);
}

static spi_block *fresh_block(spi_pool *pool, size_t capacity, bool cache_is_stale) {
    spi_block *block = spi_calloc(1, sizeof *block);
    if (!block) return NULL;
    const spi_driver *driver = spi_driver_of(pool->device);
    void *buffer = pool->allocator.free ? from_program(pool, capacity) : from_driver(pool, capacity, cache_is_stale);
    if (!buffer) {
        free(block);
        return sp_fail("out of memory on %s: %zu bytes were wanted, and %zu are in use", driver->name, capacity,
                       sp_live_bytes(pool->device));
    }
    *block = (spi_block){.buffer = buffer, .capacity = capacity, .uncached = bypassing_cache, .pool = pool};
    return block;
}

spi_block *spi_block_new(sp_device device, size_t bytes) {
    if (bytes > INT64_MAX || must_fail(true)) return sp_fail("out of memory: %zu bytes were wanted", bytes);
    spi_pool *pool = current_pool(device);
    if (!pool) return NULL;
    size_t capacity = bytes;
    int index = size_class(&capacity);

    pthread_mutex_lock(&pool->lock);
    spi_block *block = pool->free_blocks[index];
    if (block) {
        pool->free_blocks[index] = block->next_free;
        pool->cached_bytes -= capacity;
    }
    // Shapes that keep changing leave blocks that nothing asks for again. A steady loop stays well under this bound.
    bool cache_is_stale = pool->cached_bytes > 3 * pool->most_used_bytes + (64 << 20);
    pthread_mutex_unlock(&pool->lock);
    if (!block)
        block = fresh_block(pool, pool->caching && !bypassing_cache ? capacity : bytes + !bytes, cache_is_stale);
    if (!block) return NULL;

    sp_retain(pool);
    block->bytes = bytes;
    size_t used = __atomic_add_fetch(&pool->used_bytes, block->capacity, __ATOMIC_RELAXED);
    if (used > pool->most_used_bytes) pool->most_used_bytes = used;
    size_t live = __atomic_add_fetch(&live_bytes[device], bytes, __ATOMIC_RELAXED), peak = sp_peak_bytes(device);
    while (live > peak &&
           !__atomic_compare_exchange_n(&peak_bytes[device], &peak, live, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
    return block;
}

void spi_block_free(spi_block *block) {
    if (!block) return;
    spi_pool *pool = block->pool;
    // The pool's stream knows nothing of the work that another one has queued on this block.
    if (!pool->allocator.free && spi_stream_of(pool->device) != pool->stream) spi_wait_for(pool->device);
    __atomic_fetch_sub(&live_bytes[pool->device], block->bytes, __ATOMIC_RELAXED);
    __atomic_fetch_sub(&pool->used_bytes, block->capacity, __ATOMIC_RELAXED);

    if (pool->allocator.free) {  // outside the lock, as it may take one of the program's
        pool->allocator.free(block->buffer, block->capacity, pool->allocator.context);
        free(block);
        sp_release(pool);
        return;
    }
    pthread_mutex_lock(&pool->lock);
    if (pool->caching && !block->uncached) {
        spi_block **list = &pool->free_blocks[size_class(&block->capacity)];
        block->next_free = *list;
        *list = block;
        pool->cached_bytes += block->capacity;
    } else {
        give_back(block, pool->device);
    }
    pthread_mutex_unlock(&pool->lock);
    sp_release(pool);
}

static size_t read_counter(const size_t *counters, sp_device device) {
    return (unsigned)device < SPI_DEVICES ? __atomic_load_n(&counters[device], __ATOMIC_RELAXED) : 0;
}

size_t sp_live_bytes(sp_device device) { return read_counter(live_bytes, device); }
size_t sp_peak_bytes(sp_device device) { return read_counter(peak_bytes, device); }

void sp_reset_peak_bytes(sp_device device) {
    if ((unsigned)device < SPI_DEVICES) __atomic_store_n(&peak_bytes[device], sp_live_bytes(device), __ATOMIC_RELAXED);
}

void *spi_calloc(size_t count, size_t size) {
    void *memory = must_fail(false) ? NULL : calloc(count + !count, size + !size);
    return memory ? memory : sp_fail("out of host memory");
}

bool spi_grow(void *array, size_t count, size_t item_size) {
    if (must_fail(false)) return sp_fail("out of host memory");
    void **items = array;
    bool full = !*items || (count >= 4 && (count & (count - 1)) == 0);  // capacities are 4, 8, 16, ...
    if (!full) return true;
    size_t bytes;
    void *grown = __builtin_mul_overflow(count < 4 ? 4 : 2 * count, item_size, &bytes) ? NULL : realloc(*items, bytes);
    if (!grown) return sp_fail("out of host memory");
    *items = grown;
    return true;
}
