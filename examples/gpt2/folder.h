// A model with its tokenizer, to and from a folder in Hugging Face's layout.
#ifndef GPT2_FOLDER_H
#define GPT2_FOLDER_H

#include "../huggingface/vocabulary.h"
#include "model.h"

// Starts as {0}, and is freed after a failure too. The model belongs to the current scope.
typedef struct {
    gpt2 model;
    vocabulary vocabulary;
    json_t *config;  // config.json, with the fields that this program has no use for
} language_model;

bool language_model_load(language_model *lm, const char *folder);
// With random weights. `tokenizer_folder` may be NULL, as for vocabulary_load.
bool language_model_new(language_model *lm, gpt2_config config, const char *tokenizer_folder);
void language_model_free(language_model *lm);

// Refuses a folder that cannot be saved to, before it costs the training. Creates nothing.
bool language_model_check_destination(const char *folder);
// Creates the folder if need be. No file in it is replaced until all the new ones are on the disk.
bool language_model_save(const language_model *lm, const char *folder);

#endif
