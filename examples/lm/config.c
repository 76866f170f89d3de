#include "config.h"

#include <stdlib.h>

#include "../huggingface/files.h"

static void refuse(const json_t *json, const char *path, const char *field, const char *wanted) {
    char *value = json_dumps(json_object_get(json, field), JSON_ENCODE_ANY);
    sp_fail("%s: %s is %.60s; wanted %s", path, field, value ? value : "missing", wanted);
    free(value);
}

// Leaves *size alone if the field is absent or null.
static void read_size(const json_t *json, const char *path, const char *field, int most, int64_t *size) {
    const json_t *value = json_object_get(json, field);
    if (!value || json_is_null(value)) return;
    *size = json_integer_value(value);
    if (*size >= 1 && *size <= most) return;
    char wanted[64];
    snprintf(wanted, sizeof wanted, "a whole number from 1 to %d", most);
    refuse(json, path, field, wanted);
}

static void require_switch(const json_t *json, const char *path, const char *field, bool on) {
    const json_t *value = json_object_get(json, field);
    if (value && value != json_boolean(on)) refuse(json, path, field, on ? "true, as in GPT-2" : "false, as in GPT-2");
}

static void check_architecture(const json_t *json, const char *path) {
    if (!json_is_text(json_object_get(json, "model_type"), "gpt2")) refuse(json, path, "model_type", "\"gpt2\"");
    const json_t *activation = json_object_get(json, "activation_function");
    if (activation && !json_is_text(activation, "gelu_new") && !json_is_text(activation, "gelu_fast") &&
        !json_is_text(activation, "gelu_pytorch_tanh")) {
        refuse(json, path, "activation_function", "\"gelu_new\", the tanh form of GELU");
    }
    require_switch(json, path, "scale_attn_weights", true);
    require_switch(json, path, "tie_word_embeddings", true);
    require_switch(json, path, "scale_attn_by_inverse_layer_idx", false);
    require_switch(json, path, "add_cross_attention", false);
}

bool config_from_json(const json_t *json, const char *path, gpt2_config *config) {
    check_architecture(json, path);
    *config = GPT2_SMALL;
    read_size(json, path, "vocab_size", 1 << 24, &config->vocabulary);
    read_size(json, path, "n_positions", 1 << 24, &config->positions);
    read_size(json, path, "n_layer", GPT2_MAX_LAYERS, &config->layers);
    read_size(json, path, "n_embd", 1 << 16, &config->width);
    read_size(json, path, "n_head", 1 << 16, &config->heads);
    if (sp_error()) return false;
    if (config->width % config->heads) refuse(json, path, "n_head", "a divisor of n_embd");
    config->inner = 4 * config->width;
    read_size(json, path, "n_inner", 1 << 18, &config->inner);
    const json_t *eps = json_object_get(json, "layer_norm_epsilon");
    if (eps && (config->eps = json_number_value(eps)) <= 0)
        refuse(json, path, "layer_norm_epsilon", "a number above 0");
    return !sp_error();
}

static json_t *id_or_null(gpt2_config config, int32_t id) {
    return id < 0 || id >= config.vocabulary ? json_null() : json_integer(id);
}

json_t *config_to_json(gpt2_config config, int32_t bos_id, int32_t eos_id) {
    return json_pack("{s:s, s:s, s:i, s:i, s:i, s:i, s:i, s:i, s:f, s:o, s:o}", "model_type", "gpt2",  //
                     "activation_function", "gelu_new", "vocab_size", (int)config.vocabulary,          //
                     "n_positions", (int)config.positions, "n_layer", (int)config.layers,              //
                     "n_embd", (int)config.width, "n_head", (int)config.heads,                         //
                     "n_inner", (int)config.inner, "layer_norm_epsilon", config.eps,                   //
                     "bos_token_id", id_or_null(config, bos_id), "eos_token_id", id_or_null(config, eos_id));
}
