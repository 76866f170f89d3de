// model.safetensors, with the names and layouts of transformers.
#ifndef GPT2_WEIGHTS_H
#define GPT2_WEIGHTS_H

#include "model.h"

// Makes a model with the file's weights. One that is missing, left over or of another shape is an error.
bool weights_load(gpt2 *model, gpt2_config config, const char *path);
bool weights_save(const gpt2 *model, const char *path);

#endif
