// Drawing tokens one by one, with a key/value cache. On a GPU each is one captured step, and a few share a read-back.
#ifndef LM_DECODER_H
#define LM_DECODER_H

#include "model.h"

typedef struct {
    bool greedy;
    double temperature;
    double repetition_penalty;  // divides the logits of the text's tokens, or multiplies those below 0
    int64_t top_k;              // 0 for all
    int64_t choices;            // only the ids below this are drawn
} sampling;

// Its parts belong to the scope that was open when it was made. The step points back to it, so it stays where it is.
typedef struct {
    const model *model;
    sampling sampling;
    sp_cache *cache;
    sp_step *step;      // NULL on the CPU
    sp_tensor *latest;  // [1, 1]: the last token, which the cache has yet to get
    sp_tensor *counts;  // [vocabulary]: how often each token has been read
    int32_t *tokens;    // on the host: those in the cache, and the latest
    int64_t length, capacity;
    int64_t ahead;     // how many of those are drawn, but not yet returned
    sp_tensor *drawn;  // where they wait for their read-back
    bool starts_over;  // the cache is empty, so the next draw reads all the tokens
} decoder;

// prompt: [N], from 1 to `capacity` tokens. It switches gradients off, and chooses the precision, for the
// current scope.
bool decoder_init(decoder *d, const model *m, sampling how, sp_tensor *prompt, int64_t capacity);
// Draws the next token. Returns -1 on an error.
int32_t decoder_next(decoder *d);

#endif
