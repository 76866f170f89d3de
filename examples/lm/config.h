// config.json, as transformers writes and reads it.
#ifndef GPT2_CONFIG_H
#define GPT2_CONFIG_H

#include <jansson.h>

#include "model.h"

// Absent fields take transformers' defaults. A model that computes anything but GPT-2's function is an error, which
// names `path` and the field.
bool config_from_json(const json_t *json, const char *path, gpt2_config *config);
// For a new model. The ids of the tokens that begin and end a text are -1 if there are none.
json_t *config_to_json(gpt2_config config, int32_t bos_id, int32_t eos_id);

#endif
