// A watch notes which older storages a stretch of a program touches. Steps watch writes, which a replayed graph makes
// without the host's knowledge; recomputed functions watch reads, which must give the same values the second time.
#ifndef SPOOL_TENSOR_WATCH_H
#define SPOOL_TENSOR_WATCH_H

#include "tensor/tensor.h"

typedef struct {
    spi_storage *storage;  // retained
    uint64_t version;      // when it was noted
} spi_noted;

typedef struct spi_watch {
    uint64_t first_serial;  // storages from this one on were made inside the stretch
    spi_noted *noted;
    size_t count;
} spi_watch;

// Forgets what was noted, and starts a new stretch.
void spi_watch_start(spi_watch *watch);
void spi_watch_clear(spi_watch *watch);
// Does nothing if `watch` is NULL, or the storage was made inside it. Where watches take turns, one may note a storage
// again.
void spi_watch_note(spi_watch *watch, spi_storage *storage);

static inline bool spi_made_inside(const spi_watch *watch, const spi_storage *storage) {
    return storage->serial >= watch->first_serial;
}

#endif
