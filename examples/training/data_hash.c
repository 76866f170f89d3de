#include "data_hash.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

// Names in a checkpoint's metadata.
#define WHOLE_KEY "data_hash"
#define PARTIAL_KEY "data"

uint64_t hash_bytes(uint64_t hash, const void *bytes, size_t count) {
    for (size_t i = 0; i < count; i++) hash = (hash + ((const unsigned char *)bytes)[i] + 1) * 0x100000001B3U;
    return hash;
}

// A part at a time, so that a tensor on the GPU needs no second copy.
static uint64_t hash_elements(uint64_t hash, sp_tensor *x) {
    enum { PART = 1 << 20 };
    for (int64_t start = 0; start < sp_numel(x) && !sp_error(); start += PART) {
        sp_scope scope = sp_scope_open();
        sp_use_grad(false);
        sp_tensor *part = sp_to_device(sp_slice(sp_reshape(x, SP_SHAPE(-1)), 0, start, start + PART), SP_CPU);
        const void *bytes = sp_data(sp_contiguous(part));
        if (bytes) hash = hash_bytes(hash, bytes, sp_numel(part) * sp_dtype_size(sp_dtype_of(part)));
        sp_scope_close(scope);
    }
    return hash;
}

uint64_t hash_tensor(uint64_t hash, sp_tensor *x) { return hash_elements(hash + sp_numel(x), x); }

uint64_t hash_token_sample(sp_tensor *tokens) {
    return hash_elements(sp_numel(tokens), sp_slice_step(tokens, 0, 0, SP_END, sp_numel(tokens) / 1000000 + 1));
}

typedef struct {
    char text[17];
} hash_text;

static hash_text in_hex(uint64_t hash) {
    hash_text out;
    snprintf(out.text, sizeof out.text, "%016" PRIx64, hash);
    return out;
}

void data_hash_save(data_hash hash, sp_archive *checkpoint) {
    sp_archive_set_text(checkpoint, PARTIAL_KEY, in_hex(hash.partial).text);
    sp_archive_set_text(checkpoint, WHOLE_KEY, in_hex(hash.whole).text);
}

bool data_hash_matches(data_hash hash, const sp_archive *checkpoint) {
    const char *whole = sp_archive_text(checkpoint, WHOLE_KEY), *partial = sp_archive_text(checkpoint, PARTIAL_KEY);
    if (whole) return strcmp(whole, in_hex(hash.whole).text) == 0;
    return partial && strcmp(partial, in_hex(hash.partial).text) == 0;
}
