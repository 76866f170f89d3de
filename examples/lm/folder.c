#include "folder.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../huggingface/files.h"
#include "../training/options.h"
#include "config.h"
#include "weights.h"

#define WEIGHTS "model.safetensors"
#define INDEX "model.safetensors.index.json"
#define SELECTORS "selectors.safetensors"
#define CHAT_TEMPLATE "chat_template.jinja"
#define CONFIG "config.json"
#define GENERATION_CONFIG "generation_config.json"

// ---- Loading ----

static bool check_weights_present(const char *folder) {
    if (file_exists(folder, WEIGHTS) || file_exists(folder, INDEX)) return true;
    if (!file_exists(folder, "pytorch_model.bin")) return sp_fail("%s: it has no " WEIGHTS, folder);
    return sp_fail("%s: its weights are in pytorch_model.bin; wanted " WEIGHTS
                   ", as transformers' save_pretrained writes",
                   folder);
}

bool language_model_load(language_model *lm, const char *folder, sp_dtype dtype) {
    model_config config;
    if (!check_folder(folder) || !(lm->config = read_json_object(folder, CONFIG)) ||
        !config_from_json(lm->config, path_in(folder, CONFIG).text, &config) || !check_weights_present(folder) ||
        !vocabulary_load(&lm->vocabulary, folder)) {
        return false;
    }
    if (file_exists(folder, GENERATION_CONFIG)) lm->generation = read_json_object(folder, GENERATION_CONFIG);
    if (!check_generation_fields(lm->generation, path_in(folder, GENERATION_CONFIG).text)) return false;
    if (file_exists(folder, CHAT_TEMPLATE) &&
        !(lm->chat_template = read_model_file(path_in(folder, CHAT_TEMPLATE).text).bytes))
        return false;
    if (lm->vocabulary.merged_size > config.vocabulary) {
        return sp_fail("%s: the tokenizer has %d tokens, but vocab_size in " CONFIG " is %d", folder,
                       lm->vocabulary.merged_size, (int)config.vocabulary);
    }
    config.dtype = dtype;
    return weights_load(&lm->model, config, path_in(folder, file_exists(folder, WEIGHTS) ? WEIGHTS : INDEX).text) &&
           (!file_exists(folder, SELECTORS) || selectors_load(&lm->model, path_in(folder, SELECTORS).text));
}

// -1 if there is none.
static int32_t highest_id(sp_tensor *tokens) {
    const double id = sp_numel(tokens) ? sp_item(sp_max(tokens, 0)) : -1;
    return sp_error() ? -1 : (int32_t)id;
}

bool language_model_randomize(language_model *lm, model_config config, sp_tensor *text) {
    const vocabulary *v = &lm->vocabulary;
    const int32_t highest = highest_id(text);
    if (config.vocabulary < v->listed_size) config.vocabulary = v->listed_size;
    if (config.vocabulary <= highest) config.vocabulary = highest + 1;
    lm->config = config_to_json(config, vocabulary_special_id(v, "bos_token"), vocabulary_special_id(v, "eos_token"));
    if (!lm->config) sp_fail("out of memory");
    if (model_init(&lm->model, config)) model_randomize(&lm->model);
    return !sp_error();
}

void language_model_free(language_model *lm) {
    vocabulary_free(&lm->vocabulary);
    json_decref(lm->config);
    json_decref(lm->generation);
    free(lm->chat_template);
}

// ---- Tokens ----

sp_tensor *language_model_check_tokens(const language_model *lm, sp_tensor *tokens, const char *text_name) {
    const int32_t id = highest_id(tokens);
    if (id < lm->model.config.vocabulary) return tokens;
    return sp_fail("%s: it holds the token '%.60s', whose id is %d, but vocab_size in " CONFIG " is %d", text_name,
                   lm->vocabulary.tokens[id].text, id, (int)lm->model.config.vocabulary);
}

bool language_model_check_context(const language_model *lm, int64_t context) {
    const int64_t positions = lm->model.config.positions;
    return context <= positions ||
           sp_fail("--context %" PRId64 ": the model reads at most %" PRId64 " tokens", context, positions);
}

double language_model_loss(const language_model *lm, sp_tensor *tokens, int64_t context, attention_kind attention) {
    const int64_t count = sp_numel(tokens) - 1;
    double sum = 0;
    for (int64_t start = 0; start < count && !sp_error(); start += context) {
        sp_scope scope = sp_scope_open();
        sp_use_grad(false);
        sp_use_mixed_precision(false);
        sp_tensor *window = sp_unsqueeze(sp_slice(tokens, 0, start, start + context + 1), 0);
        sp_tensor *states = model_states(&lm->model, sp_slice(window, 1, 0, -1), (pass){.attention = attention}, NULL);
        sum += sp_item(model_loss(&lm->model, states, sp_slice(window, 1, 1, SP_END))) * (double)sp_size(states, 1);
        sp_scope_close(scope);
    }
    if (!isfinite(sum)) sp_fail("the loss is not finite: the weights are damaged");
    return sum / (double)count;
}

// Whether a field such as "eos_token_id" is this id, or a list with it. As in transformers, generation_config.json
// alone counts if there is one, and the tokenizer's files never do.
static bool is_named_in(const language_model *lm, const char *field, int32_t id) {
    const json_t *value = json_object_get(lm->generation ? lm->generation : lm->config, field);
    if (!value) return !lm->generation && id == config_default_token(lm->config, field);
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
static const char *const FILES[] = {"tokenizer.json",
                                    "tokenizer_config.json",
                                    CONFIG,
                                    WEIGHTS,
                                    GENERATION_CONFIG,
                                    SELECTORS,
                                    CHAT_TEMPLATE,
                                    INDEX,
                                    "vocab.json",
                                    "merges.txt",
                                    "added_tokens.json",
                                    "special_tokens_map.json"};
enum { SAVED_COUNT = 7, FILE_COUNT = sizeof FILES / sizeof *FILES };

bool language_model_add_outputs(output_list *outputs, const char *folder) {
    outputs_add(outputs, "--out", folder, OUTPUT_FOLDER);
    for (int i = 0; i < SAVED_COUNT; i++)
        outputs_add(outputs, "--out", path_in(folder, FILES[i]).text, OUTPUT_MOVED_IN);
    if (is_folder(folder)) outputs_add(outputs, "--out", path_in(folder, CHECKPOINT_FILE).text, OUTPUT_SAVED);
    return !sp_error();
}

bool language_model_check_source(const output_list *outputs, const char *folder, const char *destination) {
    if (!folder) return !sp_error();
    const bool in_place = destination && is_same_file(folder, destination);
    for (int i = in_place ? SAVED_COUNT : 0; i < FILE_COUNT; i++)
        outputs_check_input(outputs, path_in(folder, FILES[i]).text);
    json_t *index = read_optional_json(folder, INDEX), *shard = NULL;
    const char *name = NULL;
    json_object_foreach(json_object_get(index, "weight_map"), name, shard) {
        if (json_is_string(shard)) outputs_check_input(outputs, path_in(folder, json_string_value(shard)).text);
    }
    json_decref(index);
    return !sp_error();
}

bool language_model_remove_checkpoint(const char *folder) {
    const file_path path = path_in(folder, CHECKPOINT_FILE);
    return remove(path.text) == 0 || errno == ENOENT || sp_fail("%s: %s", path.text, strerror(errno));
}

static bool write_files(const language_model *lm, const char *folder) {
    // The weights are f32 now, whatever they were. transformers has had two names for that field.
    json_t *config = json_copy(lm->config);
    json_object_set_new(config, "architectures", json_pack("[s]", config_class(config)));
    json_object_set_new(config, "dtype", json_string("float32"));
    json_object_del(config, "torch_dtype");
    write_json(folder, CONFIG, config);
    json_decref(config);
    if (lm->generation) write_json(folder, GENERATION_CONFIG, lm->generation);
    if (lm->chat_template) write_model_file(folder, CHAT_TEMPLATE, lm->chat_template, "");
    if (lm->model.selectors) selectors_save(&lm->model, path_in(folder, SELECTORS).text);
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
            unlink(to.text);  // another model's would count as this one's
        } else if (rename(from.text, to.text) != 0) {
            return sp_fail("%s: %s; the new files that are not in place are in %s", to.text, strerror(errno),
                           staging.text);
        }
    }
    rmdir(staging.text);
    if (!written && created) rmdir(folder);
    return written;
}
