#include "corpus.h"

#include <inttypes.h>
#include <stdlib.h>

#include "../cli/input.h"

enum { LEAST_HELD_OUT = 2 };  // a byte to read, and one to predict

sp_tensor *tensor_of_bytes(const unsigned char *bytes, int64_t count) {
    const sp_device device = sp_current_device();
    sp_scope scope = sp_scope_open();
    sp_use_device(SP_CPU);
    sp_tensor *x = sp_empty(SP_SHAPE(count), SP_I32);
    int32_t *values = sp_mutable_data(x);
    for (int64_t i = 0; values && i < count; i++) values[i] = bytes[i];
    return sp_scope_return(scope, sp_to_device(x, device));
}

bool corpus_load(corpus *c, const char *path, const char *encoding, int64_t most_held_out, int64_t context) {
    const file_contents file = read_text(path, encoding);
    path = input_name(path);
    if (file.bytes) warn_unless_utf8(file.bytes, path);
    sp_tensor *text = file.bytes ? tensor_of_bytes((const unsigned char *)file.bytes, (int64_t)file.size) : NULL;
    free(file.bytes);
    if (!text) return false;

    const int64_t size = sp_numel(text), held_out = size / 10 < most_held_out ? size / 10 : most_held_out;
    if (!size) return sp_fail("%s: the file is empty", path);
    if (held_out < LEAST_HELD_OUT) {
        return sp_fail("%s: too short: it has %" PRId64 " bytes, and holding out a tenth takes at least %d", path, size,
                       10 * LEAST_HELD_OUT);
    }
    if (size - held_out <= context) {
        return sp_fail("%s: too short for --context %" PRId64 ": its %" PRId64 " bytes allow at most %" PRId64, path,
                       context, size, size - held_out - 1);
    }
    *c = (corpus){sp_slice(text, 0, 0, -held_out), sp_slice(text, 0, -held_out, SP_END)};
    return !sp_error();
}
