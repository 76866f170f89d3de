// What happens to a text before bytes are merged: the normalizer and the pre_tokenizer of tokenizer.json.
#ifndef HUGGINGFACE_SPLITTING_H
#define HUGGINGFACE_SPLITTING_H

#define PCRE2_CODE_UNIT_WIDTH 8
#include <jansson.h>
#include <pcre2.h>
#include <stdbool.h>

enum { MAX_PATTERNS = 8, MOST_NFC_GROWTH = 3 };

// Each pattern cuts the pieces of the one before it, at both ends of each match. The last one's pieces are the words.
typedef struct {
    pcre2_code *patterns[MAX_PATTERNS];
    int count;
    bool nfc;  // whether the text is first put in that normal form
} splitting;

// Starts as {0}, and is freed after a failure too. What is not implemented is an error that names it and `path`.
bool splitting_load(splitting *s, const json_t *description, const char *path);
void splitting_free(splitting *s);

// For UTF-8 text, with the tokenizers library's \s. The caller frees it. NULL on failure, with an error about `path`.
pcre2_code *compile_pattern(const char *pattern, const char *path);

// UTF-8 text in Unicode's composed form. The caller frees it. NULL on failure, with an error about `name`.
char *to_nfc(const unsigned char *text, size_t length, const char *name);

#endif
