// Fuzzes the reader of .npz files. libzip itself is not instrumented.
#include "nn/formats/npz.h"

#include "tests/fuzz/tensor_files.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    check_reader(bytes, size, 1032, spi_npz_read, check_archive);
    return 0;
}
