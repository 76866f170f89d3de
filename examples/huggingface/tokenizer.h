// Text to tokens. Added tokens are cut out first, the rest is split into words, and each word's bytes are merged.
#ifndef HUGGINGFACE_TOKENIZER_H
#define HUGGINGFACE_TOKENIZER_H

#include <spool.h>

#include "vocabulary.h"

// -> i32 [tokens], on the current device, after the first token if the vocabulary has one. Bytes that are not UTF-8 are
// encoded as they are, apart from their neighbours, with a warning on standard error that calls the text `name`.
sp_tensor *encode_text(const vocabulary *v, const char *text, const char *name);
// The same for a file, as read_text gives it.
sp_tensor *encode_file(const vocabulary *v, const char *path, const char *encoding);

#endif
