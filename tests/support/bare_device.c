#include "tests/support/bare_device.h"

#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "kernels/table.h"

typedef struct buffer {
    LIST_ENTRY(buffer) link;
    size_t size;
    char bytes[];
} buffer;

// LeakSanitizer cannot follow a handle, so it finds the buffers that a thread keeps through this list.
static LIST_HEAD(, buffer) buffers;

// Between a buffer and its handle, either way. A handle taken for an address crashes.
static void *flipped(void *pointer) { return (void *)~(uintptr_t)pointer; }

static void *allocate(size_t size) {
    buffer *made = malloc(sizeof *made + size);
    if (!made) return NULL;
    LIST_INSERT_HEAD(&buffers, made, link);
    made->size = size;
    memset(made->bytes, 0xff, size);  // NaNs
    return flipped(made);
}

static void release(void *handle) {
    buffer *whole = flipped(handle);
    LIST_REMOVE(whole, link);
    free(whole);
}

static char *bytes_at(spi_memory memory, size_t count) {
    buffer *whole = flipped(memory.buffer);
    if (memory.offset < 0 || (size_t)memory.offset + count > whole->size) abort();
    return whole->bytes + memory.offset;
}

static bool upload(spi_memory to, const void *host, size_t count, void *stream) {
    (void)stream;
    return memcpy(bytes_at(to, count), host, count);
}

static bool download(void *host, spi_memory from, size_t count, void *stream) {
    (void)stream;
    return memcpy(host, bytes_at(from, count), count);
}

static const spk_table *table_for(sp_dtype dtype) {
    static const spk_table empty;
    (void)dtype;
    return &empty;
}

void install_bare_device(bool all_dtypes) {
    static spi_driver driver = {
        .name = "bare", .allocate = allocate, .free = release, .upload = upload, .download = download};
    static const spk_backend backend = {.table_for = table_for};
    driver.lacks_dtype[SP_F64] = driver.lacks_dtype[SP_BF16] = driver.lacks_dtype[SP_F16] = !all_dtypes;
    spi_drivers[SP_CUDA] = &driver;
    spk_backends[SP_CUDA] = &backend;
}
