// Rotary positions, and the ways to stretch them over a longer context than a model was first trained on.
#ifndef LM_ROPE_H
#define LM_ROPE_H

#include <spool.h>

typedef enum { ROPE_DEFAULT, ROPE_LINEAR, ROPE_LLAMA3, ROPE_YARN } rope_type;

typedef struct {
    rope_type type;
    double base;
    double factor;  // how many times slower a stretched pair of features turns
    // llama3 and YaRN stretch the pairs that turn less than `slow_turns` times over the original positions, keep those
    // that turn more than `fast_turns` times, and blend in between.
    double original_positions, slow_turns, fast_turns;
    bool truncate;            // YaRN's blend starts and ends at whole pairs
    double attention_factor;  // of q and of k
} rope_config;

// -> f32 [head_width / 2]: each pair's angle from one position to the next.
sp_tensor *rope_frequencies(rope_config c, int64_t head_width);
// Rotates all features of x [B, ..., N, D]. Without frequencies it returns x.
sp_tensor *rope_rotate(sp_tensor *x, sp_tensor *frequencies, sp_tensor *positions);

#endif
