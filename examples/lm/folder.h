// A model with its tokenizer, to and from a folder in Hugging Face's layout.
#ifndef LM_FOLDER_H
#define LM_FOLDER_H

#include "../cli/outputs.h"
#include "../huggingface/vocabulary.h"
#include "model.h"

// Starts as {0}, and is freed after a failure too. The model belongs to the current scope.
typedef struct {
    model model;
    vocabulary vocabulary;
    json_t *config;       // config.json, with the fields that this program has no use for
    json_t *generation;   // generation_config.json, or NULL if there is none
    char *chat_template;  // the same for chat_template.jinja, which is only passed on
} language_model;

// With its selectors, if it has some, and its matrices in `dtype`.
bool language_model_load(language_model *lm, const char *folder, sp_dtype dtype);
// Random weights for a vocabulary that is loaded, with a row for each token that its files list or that `text` holds.
bool language_model_randomize(language_model *lm, model_config config, sp_tensor *text);
void language_model_free(language_model *lm);

// Refuses tokens [N] that the model has no row for: a folder may add some to the tokenizer alone. Returns `tokens`.
sp_tensor *language_model_check_tokens(const language_model *lm, sp_tensor *tokens, const char *text_name);
// The mean cross-entropy of all tokens [N] but the first, read in windows of `context` that do not overlap.
double language_model_loss(const language_model *lm, sp_tensor *tokens, int64_t context, attention_kind attention);
// Refuses a --context that is longer than the model's positions.
bool language_model_check_context(const language_model *lm, int64_t context);
// The token that an empty prompt starts from, or -1.
int32_t language_model_first_token(const language_model *lm);
bool language_model_is_end_token(const language_model *lm, int32_t id);

// outputs_add for all that language_model_save writes, and a checkpoint beside that.
bool language_model_add_outputs(output_list *outputs, const char *folder);
// outputs_check_input for a folder's files. If it is also `destination`, a save may replace them. Either may be NULL.
bool language_model_check_source(const output_list *outputs, const char *folder, const char *destination);
// Deletes a run's checkpoint, if there is one. It would not belong to new weights, and --resume would go back to it.
bool language_model_remove_checkpoint(const char *folder);
// Creates the folder if need be. No file in it is replaced until all the new ones are on the disk.
bool language_model_save(const language_model *lm, const char *folder);

#endif
