// Fuzzes the reader of .npy files.
#include "nn/formats/npy.h"

#include "tests/fuzz/tensor_files.h"

static void check_array(void *x) { check_tensor(x); }

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    check_reader(bytes, size, 1, spi_npy_read, check_array);
    return 0;
}
