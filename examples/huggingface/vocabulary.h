// A tokenizer's files: which tokens there are, and how they merge.
#ifndef HUGGINGFACE_VOCABULARY_H
#define HUGGINGFACE_VOCABULARY_H

#include <jansson.h>
#include <stdio.h>

#include "bpe.h"
#include "splitting.h"

typedef struct {
    // The files spell each byte as one printable character, such as U+0120 for a space. Added tokens are plain text.
    const char *text;  // NULL where no token has this id
    bool added;        // it stands for its text wherever that occurs, as <|endoftext|> does
    // The flags of an added token:
    bool lstrip, rstrip;  // it takes in the white space before it, or after it
    bool single_word;     // it does not count inside a word
    bool normalized;      // it is looked for only between the added tokens without this flag
    bool special;
} token;

// The ids of some added tokens, in the order of their texts.
typedef struct {
    int32_t *ids;
    int32_t count;
} added_token_index;

typedef struct {
    json_t *description;  // as in tokenizer.json; it owns the tokens' texts
    json_t *settings;     // as in tokenizer_config.json
    token *tokens;        // by id
    int32_t size;
    int32_t merged_size;         // of the ids that bytes and merges lead to
    int32_t listed_size;         // of the ids that the files list. A special token that they only name comes later.
    added_token_index added[2];  // by their flag `normalized`
    bool split_special_tokens;   // whether those are encoded as plain text
    int32_t first_token;         // the one that goes before each text, or -1
    splitting splitting;
    int32_t of_byte[256];  // -1 for a byte that no token stands for
    // NULL, or with ignore_merges, the ids of the words that are one token whatever the rules say.
    const json_t *whole_words;
    bpe_rules rules;
} vocabulary;

// From the folder's tokenizer.json, or else its vocab.json and merges.txt. Without a folder: a token for each byte, and
// <|endoftext|>. Free it after a failure too.
bool vocabulary_load(vocabulary *v, const char *folder);
void vocabulary_free(vocabulary *v);

// The id of the special token with a role such as "eos_token", or -1.
int32_t vocabulary_special_id(const vocabulary *v, const char *role);

// The token that is this whole word, where the vocabulary looks for one before it merges; or else -1.
int32_t vocabulary_word_id(const vocabulary *v, const unsigned char *word, size_t length);

// Writes the token's bytes, which may be part of a character.
void vocabulary_print(const vocabulary *v, int32_t id, FILE *out);

#endif
