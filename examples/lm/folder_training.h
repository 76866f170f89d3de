// What train and sparsify share: both end in a model's folder.
#ifndef LM_FOLDER_TRAINING_H
#define LM_FOLDER_TRAINING_H

#include "../training/loop.h"
#include "folder.h"

typedef bool training_work(language_model *lm, void *options);

// Gives `work` an empty model, between training_open and training_close. Returns the exit status.
int folder_training_main(const training_options *training, training_work *work, void *options);
// training_end, after which rank 0 saves the folder, with any adapters merged.
bool folder_training_end(training_loop *loop, const language_model *lm);

#endif
