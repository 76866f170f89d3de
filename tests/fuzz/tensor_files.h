// What the targets for the tensor formats share.
#ifndef SPOOL_TESTS_FUZZ_TENSOR_FILES_H
#define SPOOL_TESTS_FUZZ_TENSOR_FILES_H

#include <assert.h>
#include <spool.h>

#include "nn/formats/tensor_file.h"

// Reads each byte, so that a tensor that is larger than its memory shows.
static inline void check_tensor(const sp_tensor *x) {
    const volatile uint8_t *bytes = sp_data(x);
    assert(bytes && sp_is_contiguous(x) && sp_device_of(x) == SP_CPU);
    for (size_t i = 0, size = sp_numel(x) * sp_dtype_size(sp_dtype_of(x)); i < size; i++) {
        const uint8_t byte = bytes[i];
        assert(sp_dtype_of(x) != SP_BOOL || byte <= 1);
    }
}

static inline void check_archive(void *archive) {
    for (int i = 0; i < sp_archive_count(archive); i++)
        check_tensor(sp_archive_get(archive, sp_archive_name(archive, i)));
}

// A file gives an object or an error, and takes memory in proportion to its size: it unpacks to at most `ratio` times
// that.
static inline void check_reader(const uint8_t *bytes, size_t size, size_t ratio, spi_reader *read,
                                void (*check)(void *)) {
    FILE *file = fmemopen((void *)bytes, size, "rb");
    assert(file);
    sp_reset_peak_bytes(SP_CPU);
    sp_scope scope = sp_scope_open();
    void *object =
        spi_read_stream(file, "tests/nn/formats/data_files/index", (sp_load_options){.keep_dtypes = size % 2}, read);
    assert(!object != !sp_error());
    if (object) check(object);
    sp_scope_close(scope);
    sp_clear_error();
    fclose(file);
    assert(sp_live_bytes(SP_CPU) == 0 &&
           sp_peak_bytes(SP_CPU) <= 8 * ratio * size);  // a byte widens to 4, and is reordered
}

#endif
