// Fuzzes the reader of a sharded checkpoint's index, as if that lay among the tests' data files.
#include "nn/formats/shards.h"

#include "tests/fuzz/tensor_files.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    check_reader(bytes, size, 1000, spi_shards_read, check_archive);  // the shards take memory too
    return 0;
}
