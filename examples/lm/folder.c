#include "folder.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../huggingface/files.h"
#include "config.h"
#include "weights.h"

#define WEIGHTS "model.safetensors"
#define CONFIG "config.json"
#define GENERATION_CONFIG "generation_config.json"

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
    if (file_exists(folder, GENERATION_CONFIG) && !(lm->generation = read_json_object(folder, GENERATION_CONFIG)))
        return false;
    if (lm->vocabulary.merged_size > config.vocabulary) {
        return sp_fail("%s: the tokenizer has %d tokens, but vocab_size in " CONFIG " is %d", folder,
                       lm->vocabulary.merged_size, (int)config.vocabulary);
    }
    return weights_load(&lm->model, config, path_in(folder, WEIGHTS).text);
}

// -1 if there is none.
static int32_t highest_id(sp_tensor *tokens) {
    const double id = sp_numel(tokens) ? sp_item(sp_max(tokens, 0)) : -1;
    return sp_error() ? -1 : (int32_t)id;
}

bool language_model_randomize(language_model *lm, gpt2_config config, sp_tensor *text) {
    const vocabulary *v = &lm->vocabulary;
    const int32_t highest = highest_id(text);
    if (config.vocabulary < v->listed_size) config.vocabulary = v->listed_size;
    if (config.vocabulary <= highest) config.vocabulary = highest + 1;
    lm->config = config_to_json(config, vocabulary_special_id(v, "bos_token"), vocabulary_special_id(v, "eos_token"));
    lm->model = gpt2_new(config);
    gpt2_randomize(&lm->model);
    return !sp_error();
}

void language_model_free(language_model *lm) {
    vocabulary_free(&lm->vocabulary);
    json_decref(lm->config);
    json_decref(lm->generation);
}

// ---- Tokens ----

sp_tensor *language_model_check_tokens(const language_model *lm, sp_tensor *tokens, const char *text_name) {
    const int32_t id = highest_id(tokens);
    if (id < lm->model.config.vocabulary) return tokens;
    return sp_fail("%s: it holds the token '%.60s', whose id is %d, but vocab_size in " CONFIG " is %d", text_name,
                   lm->vocabulary.tokens[id].text, id, (int)lm->model.config.vocabulary);
}

// Whether a field such as "eos_token_id" is this id, or a list with it. As in transformers, generation_config.json
// alone counts if there is one, and the tokenizer's files never do.
static bool is_named_in(const language_model *lm, const char *field, int32_t id) {
    enum { CONFIG_DEFAULT = 50256 };
    const json_t *value = json_object_get(lm->generation ? lm->generation : lm->config, field);
    if (!value) return !lm->generation && id == CONFIG_DEFAULT;
    for (size_t i = 0; i < json_array_size(value); i++) {
        if (json_is_integer(json_array_get(value, i)) && json_integer_value(json_array_get(value, i)) == id)
            return true;
    }
    return json_is_integer(value) && json_integer_value(value) == id;
}

int32_t language_model_first_token(const language_model *lm) {
    for (int32_t id = 0; id < lm->model.config.vocabulary; id++) {
        if (is_named_in(lm, "bos_token_id", id)) return id;
    }
    return vocabulary_special_id(&lm->vocabulary, "bos_token");
}

bool language_model_is_end_token(const language_model *lm, int32_t id) { return is_named_in(lm, "eos_token_id", id); }

// ---- Saving ----

// All that a load may read. A save writes the first ones.
static const char *const FILES[] = {"tokenizer.json", "tokenizer_config.json", CONFIG,
                                    WEIGHTS,          GENERATION_CONFIG,       "vocab.json",
                                    "merges.txt",     "added_tokens.json",     "special_tokens_map.json"};
enum { SAVED_COUNT = 5, FILE_COUNT = sizeof FILES / sizeof *FILES };

bool language_model_add_outputs(output_list *outputs, const char *folder) {
    outputs_add(outputs, "--out", folder, OUTPUT_FOLDER);
    for (int i = 0; i < SAVED_COUNT; i++)
        outputs_add(outputs, "--out", path_in(folder, FILES[i]).text, OUTPUT_MOVED_IN);
    return !sp_error();
}

bool language_model_check_source(const output_list *outputs, const char *folder, const char *destination) {
    if (!folder) return !sp_error();
    const bool in_place = destination && is_same_file(folder, destination);
    for (int i = in_place ? SAVED_COUNT : 0; i < FILE_COUNT; i++)
        outputs_check_input(outputs, path_in(folder, FILES[i]).text);
    return !sp_error();
}

static bool write_files(const language_model *lm, const char *folder) {
    // The weights are f32 now, whatever they were. transformers has had two names for that field.
    json_t *config = json_copy(lm->config);
    json_object_set_new(config, "architectures", json_pack("[s]", "GPT2LMHeadModel"));
    json_object_set_new(config, "dtype", json_string("float32"));
    json_object_del(config, "torch_dtype");
    write_json(folder, CONFIG, config);
    json_decref(config);
    if (lm->generation) write_json(folder, GENERATION_CONFIG, lm->generation);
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
        const file_path from = path_in(staging.text, FILES[i]), to = path_in(folder, FILES[i]);
        if (!written) {
            unlink(from.text);
        } else if (!file_exists(staging.text, FILES[i])) {
            unlink(to.text);  // another model's would name the end tokens of this one
        } else if (rename(from.text, to.text) != 0) {
            return sp_fail("%s: %s; the new files that are not in place are in %s", to.text, strerror(errno),
                           staging.text);
        }
    }
    rmdir(staging.text);
    if (!written && created) rmdir(folder);
    return written;
}
