// The CPU as a device: host memory, and work that is done by the time a kernel returns.
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "tensor/device.h"

enum { CACHE_LINE = 64, HUGE_PAGE = 2 << 20 };

static bool present(void) { return true; }

static void *allocate(size_t bytes) {
    void *memory = NULL;
    if (posix_memalign(&memory, bytes >= HUGE_PAGE ? HUGE_PAGE : CACHE_LINE, bytes) != 0) return NULL;
#ifdef MADV_HUGEPAGE
    if (bytes >= HUGE_PAGE) madvise(memory, bytes, MADV_HUGEPAGE);  // fewer page faults and TLB misses
#endif
    return memory;
}

static void *stream_new(void) { return NULL; }

static void stream_free(void *stream) { (void)stream; }

static bool copy(void *to, const void *from, size_t bytes, void *stream) {
    (void)stream;
    memcpy(to, from, bytes);
    return true;
}

static bool synchronize(void *stream) {
    (void)stream;
    return true;
}

const spi_driver spi_cpu_driver = {
    .name = "cpu",
    .present = present,
    .allocate = allocate,
    .free = free,
    .stream_new = stream_new,
    .stream_free = stream_free,
    .upload = copy,
    .download = copy,
    .synchronize = synchronize,
};
