// A text's bytes, as read_text gives them, on the device.
#ifndef TEXT_CORPUS_H
#define TEXT_CORPUS_H

#include <spool.h>

// Two i32 tensors [bytes], which belong to the current scope. The held-out part is the end of the file.
typedef struct {
    sp_tensor *training, *held_out;
} corpus;

// Holds out a tenth of the file, or `most_held_out` bytes if that is less. Refuses a file whose rest is too short for
// one window of `context` bytes and the byte after it.
bool corpus_load(corpus *c, const char *path, const char *encoding, int64_t most_held_out, int64_t context);

// -> i32 [count], on the current device.
sp_tensor *tensor_of_bytes(const unsigned char *bytes, int64_t count);

#endif
