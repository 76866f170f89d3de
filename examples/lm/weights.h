// model.safetensors, with the names and layouts of transformers, and the selectors' file beside it.
#ifndef LM_WEIGHTS_H
#define LM_WEIGHTS_H

#include "model.h"

// Makes a model with the weights of a file, or of the shards that it is the index of. One that is missing, left over or
// of another shape is an error.
bool weights_load(model *m, model_config config, const char *path);
// Without adapters and selectors.
bool weights_save(const model *m, const char *path);

// Gives the model the file's selectors.
bool selectors_load(model *m, const char *path);
bool selectors_save(const model *m, const char *path);

#endif
