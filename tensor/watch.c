#include "tensor/watch.h"

#include <stdlib.h>

void spi_watch_clear(spi_watch *watch) {
    while (watch->count) sp_release(watch->noted[--watch->count].storage);
    free(watch->noted);
    watch->noted = NULL;
}

void spi_watch_start(spi_watch *watch) {
    spi_watch_clear(watch);
    watch->first_serial = spi_next_serial();
}

void spi_watch_note(spi_watch *watch, spi_storage *storage) {
    if (!watch || spi_made_inside(watch, storage)) return;
    if (__atomic_exchange_n(&storage->last_watch, watch->first_serial, __ATOMIC_RELAXED) == watch->first_serial) return;
    if (!spi_grow(&watch->noted, watch->count, sizeof *watch->noted)) return;
    sp_retain(storage);
    watch->noted[watch->count++] = (spi_noted){storage, storage->version};
}
