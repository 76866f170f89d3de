// Fuzzes the reader of safetensors files.
#include "nn/formats/safetensors.h"

#include <stdlib.h>
#include <string.h>

#include "tests/fuzz/tensor_files.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    check_reader(bytes, size, 1, spi_safetensors_read, check_archive);

    // A change to the header's length would rarely come with the right number before it, so try that too.
    const uint8_t *last = size > 8 ? memmem(bytes + 8, size - 8, "}}", 2) : NULL;
    uint8_t *mended = last ? malloc(size) : NULL;
    if (!mended) return 0;
    for (last += 2; last < bytes + size && *last == ' ';) last++;
    const uint64_t length = last - (bytes + 8);
    memcpy(mended, bytes, size);
    memcpy(mended, &length, 8);
    check_reader(mended, size, 1, spi_safetensors_read, check_archive);
    free(mended);
    return 0;
}
