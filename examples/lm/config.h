// config.json, as transformers writes and reads it.
#ifndef LM_CONFIG_H
#define LM_CONFIG_H

#include <jansson.h>

#include "model.h"

// Absent fields take transformers' defaults. A setting that is not implemented is an error, which names `path` and the
// field.
bool config_from_json(const json_t *json, const char *path, model_config *config);
// The same for what is read of generation_config.json, or in its place of config.json.
bool check_generation_fields(const json_t *json, const char *path);
// For a new GPT-2. The ids of the tokens that begin and end a text are -1 if there are none.
json_t *config_to_json(model_config config, int32_t bos_id, int32_t eos_id);

// These are for a config.json that has been read without an error.
// transformers' class for the model, such as "LlamaForCausalLM".
const char *config_class(const json_t *json);
// What transformers takes for "bos_token_id" or "eos_token_id" if that is absent, or -1.
int32_t config_default_token(const json_t *json, const char *field);

// The object in the metadata of the selectors' file.
bool selector_config_from_json(const json_t *json, const char *path, selector_config *config);
json_t *selector_config_to_json(selector_config config);

#endif
