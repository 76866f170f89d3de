// The CPU as a device: host memory, and work that is done by the time a kernel returns.
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tensor/drivers/driver.h"

enum { CACHE_LINE = 64, HUGE_PAGE = 2 << 20 };

static void *allocate(size_t bytes) {
    void *memory = NULL;
    if (posix_memalign(&memory, bytes >= HUGE_PAGE ? HUGE_PAGE : CACHE_LINE, bytes) != 0) return NULL;
#ifdef MADV_HUGEPAGE
    if (bytes >= HUGE_PAGE) madvise(memory, bytes, MADV_HUGEPAGE);  // fewer page faults and TLB misses
#endif
    return memory;
}

// malloc keeps freed memory that lies below a block that is in use.
static void discard(void *buffer, size_t bytes) {
#ifdef MADV_DONTNEED
    const size_t page = sysconf(_SC_PAGESIZE), skipped = -(uintptr_t)buffer % page;
    if (bytes >= skipped + page) madvise((char *)buffer + skipped, (bytes - skipped) / page * page, MADV_DONTNEED);
#else
    (void)buffer, (void)bytes;
#endif
}

static bool upload(spi_memory to, const void *host, size_t bytes, void *stream) {
    (void)stream;
    return memcpy(spi_address(to), host, bytes);
}

static bool download(void *host, spi_memory from, size_t bytes, void *stream) {
    return upload(spi_memory_at(host), spi_address(from), bytes, stream);
}

const spi_driver spi_cpu_driver = {
    .name = "cpu",
    .has_addresses = true,
    .allocate = allocate,
    .free = free,
    .discard = discard,
    .upload = upload,
    .download = download,
};
