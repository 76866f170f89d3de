// What a checkpoint knows of its training data, so that a run is resumed only on the data that it had.
#ifndef EXAMPLES_TRAINING_DATA_HASH_H
#define EXAMPLES_TRAINING_DATA_HASH_H

#include <spool.h>

typedef struct {
    uint64_t whole;    // of all the data
    uint64_t partial;  // of the part that release 0.1.0 hashed, which is all that its checkpoints can be checked by
} data_hash;

// These continue a hash, which starts from 0. x may be on any device.
uint64_t hash_bytes(uint64_t hash, const void *bytes, size_t count);
uint64_t hash_tensor(uint64_t hash, sp_tensor *x);
// The partial hash of i32 tokens [N]: of their number, and of up to a million at even distances.
uint64_t hash_token_sample(sp_tensor *tokens);

void data_hash_save(data_hash hash, sp_archive *checkpoint);
bool data_hash_matches(data_hash hash, const sp_archive *checkpoint);

#endif
