#include "folder_training.h"

int folder_training_main(const training_options *training, training_work *work, void *options) {
    sp_scope scope = training_open(training);
    language_model lm = {0};
    const bool ok = !sp_error() && work(&lm, options);
    language_model_free(&lm);
    return training_close(scope, training, ok);
}

bool folder_training_end(training_loop *loop, const language_model *lm) {
    const char *folder = loop->parts.out;
    if (!training_end(loop) || !loop->is_rank_zero) return !sp_error();
    model_merge_adapters(&lm->model);
    if (!language_model_save(lm, folder) || (!training_keeps_state(loop) && !language_model_remove_checkpoint(folder)))
        return false;
    printf("saved %s\n", folder);
    return true;
}
