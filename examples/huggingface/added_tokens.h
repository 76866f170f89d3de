// The tokens that stand for their text wherever it occurs, such as <|endoftext|>. A folder may name them in four files.
#ifndef HUGGINGFACE_ADDED_TOKENS_H
#define HUGGINGFACE_ADDED_TOKENS_H

#include <jansson.h>

// Gathers them as transformers 5 does, from `description` (tokenizer.json), `settings` (tokenizer_config.json), and the
// folder's added_tokens.json and special_tokens_map.json. The folder may be NULL.
//
// It leaves the full list, with ids and all flags, in both objects, so that those two files alone can be saved. In
// `settings`, each special token such as "eos_token" is then a plain string. Returns the first id past those that the
// files list, from which on the tokens are only named; -1 on failure.
int gather_added_tokens(json_t *description, json_t *settings, const char *folder);

// GPT-2's tokenizer class has this token even if no file names it.
#define END_OF_TEXT "<|endoftext|>"

#endif
