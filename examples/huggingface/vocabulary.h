// A tokenizer's files: which tokens there are, and how they merge.
#ifndef HUGGINGFACE_VOCABULARY_H
#define HUGGINGFACE_VOCABULARY_H

#include <jansson.h>
#include <stdio.h>

#include "bpe.h"

typedef struct {
    // The files spell each byte as one printable character, such as U+0120 for a space. Added tokens are plain text.
    const char *text;  // NULL where no token has this id
    bool added;        // it stands for its text wherever that occurs, as <|endoftext|> does
} token;

typedef struct {
    json_t *description;  // as in tokenizer.json; it owns the tokens' texts
    json_t *settings;     // as in tokenizer_config.json
    token *tokens;        // by id
    int32_t size;
    int32_t *added;  // the ids of the added tokens, in the order of their texts
    int32_t added_count;
    int32_t of_byte[256];
    int32_t end_of_text;  // -1 if there is none
    bpe_rules rules;
} vocabulary;

// From the folder's tokenizer.json, or else its vocab.json and merges.txt. Without a folder: a token for each byte, and
// <|endoftext|>. Free it after a failure too.
bool vocabulary_load(vocabulary *v, const char *folder);
void vocabulary_free(vocabulary *v);

// Writes the token's bytes, which may be part of a character.
void vocabulary_print(const vocabulary *v, int32_t id, FILE *out);

#endif
