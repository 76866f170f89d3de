#include "folder.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../cli/command.h"
#include "../huggingface/files.h"
#include "config.h"
#include "weights.h"

#define WEIGHTS "model.safetensors"
#define CONFIG "config.json"

// ---- Loading ----

static bool check_weights_present(const char *folder) {
    if (file_exists(folder, WEIGHTS)) return true;
    const char *found = file_exists(folder, WEIGHTS ".index.json") ? "in shards"
                        : file_exists(folder, "pytorch_model.bin") ? "in pytorch_model.bin"
                                                                   : NULL;
    if (!found) return sp_fail("%s: it has no " WEIGHTS, folder);
    return sp_fail("%s: its weights are %s; wanted one " WEIGHTS ", as transformers' save_pretrained writes", folder,
                   found);
}

bool language_model_load(language_model *lm, const char *folder) {
    gpt2_config config;
    if (!check_folder(folder) || !(lm->config = read_json_object(folder, CONFIG)) ||
        !config_from_json(lm->config, path_in(folder, CONFIG).text, &config) || !check_weights_present(folder) ||
        !vocabulary_load(&lm->vocabulary, folder)) {
        return false;
    }
    if (lm->vocabulary.size > config.vocabulary) {
        return sp_fail("%s: the tokenizer has %d tokens, but vocab_size in " CONFIG " is %d", folder,
                       lm->vocabulary.size, (int)config.vocabulary);
    }
    return weights_load(&lm->model, config, path_in(folder, WEIGHTS).text);
}

bool language_model_new(language_model *lm, gpt2_config config, const char *tokenizer_folder) {
    if (!vocabulary_load(&lm->vocabulary, tokenizer_folder)) return false;
    if (config.vocabulary < lm->vocabulary.size) config.vocabulary = lm->vocabulary.size;
    lm->config = config_to_json(config, lm->vocabulary.end_of_text);
    lm->model = gpt2_new(config);
    gpt2_randomize(&lm->model);
    return !sp_error();
}

void language_model_free(language_model *lm) {
    vocabulary_free(&lm->vocabulary);
    json_decref(lm->config);
}

// ---- Saving ----

static const char *const SAVED_FILES[] = {"tokenizer.json", "tokenizer_config.json", CONFIG, WEIGHTS};
enum { SAVED_COUNT = sizeof SAVED_FILES / sizeof *SAVED_FILES };

bool language_model_check_destination(const char *folder) {
    struct stat info;
    if (stat(folder, &info) != 0) {
        file_path bare = path_in(folder, "");
        for (size_t end = strlen(bare.text); end > 1 && bare.text[end - 1] == '/';) bare.text[--end] = '\0';
        if (sp_error()) return false;
        if (lstat(bare.text, &info) == 0) return sp_fail("--out %s: not a folder", folder);
        return check_writable(bare.text);
    }
    if (!S_ISDIR(info.st_mode)) return sp_fail("--out %s: not a folder", folder);
    for (int i = 0; i < SAVED_COUNT; i++) {
        const file_path path = path_in(folder, SAVED_FILES[i]);
        if (sp_error() || !check_writable(path.text)) return false;
        if (access(path.text, W_OK) != 0 && errno != ENOENT) return sp_fail("--out %s: %s", path.text, strerror(errno));
    }
    return true;
}

static bool write_files(const language_model *lm, const char *folder) {
    // The weights are f32 now, whatever they were. transformers has had two names for that field.
    json_t *config = json_copy(lm->config);
    json_object_set_new(config, "architectures", json_pack("[s]", "GPT2LMHeadModel"));
    json_object_set_new(config, "dtype", json_string("float32"));
    json_object_del(config, "torch_dtype");
    write_json(folder, CONFIG, config);
    json_decref(config);
    return write_json(folder, "tokenizer.json", lm->vocabulary.description) &&
           write_json(folder, "tokenizer_config.json", lm->vocabulary.settings) &&
           weights_save(&lm->model, path_in(folder, WEIGHTS).text);
}

// The files are written in a folder inside the destination, and then moved up. Moving replaces a link and not what it
// points at, so the files that Hugging Face's cache shares between models stay as they are.
bool language_model_save(const language_model *lm, const char *folder) {
    file_path staging = path_in(folder, "saving-XXXXXX");
    if (sp_error()) return false;
    const bool created = mkdir(folder, 0777) == 0;
    if ((!created && errno != EEXIST) || !mkdtemp(staging.text)) return sp_fail("%s: %s", folder, strerror(errno));

    const bool written = write_files(lm, staging.text);
    for (int i = 0; i < SAVED_COUNT; i++) {
        const file_path from = path_in(staging.text, SAVED_FILES[i]), to = path_in(folder, SAVED_FILES[i]);
        if (!written) {
            unlink(from.text);
        } else if (rename(from.text, to.text) != 0) {
            return sp_fail("%s: %s; the new files that are not in place are in %s", to.text, strerror(errno),
                           staging.text);
        }
    }
    rmdir(staging.text);
    if (!written && created) rmdir(folder);
    return written;
}
