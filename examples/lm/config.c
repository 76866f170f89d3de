#include "config.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "../huggingface/files.h"

// ---- Fields. One that is null counts as absent. ----

typedef struct {
    const json_t *json;
    const char *path;
} fields;

static const json_t *get(fields f, const char *field) {
    const json_t *value = json_object_get(f.json, field);
    return json_is_null(value) ? NULL : value;
}

static void refuse(fields f, const char *field, const char *wanted) {
    char *value = json_dumps(json_object_get(f.json, field), JSON_ENCODE_ANY);
    sp_fail("%s: %s is %.60s; wanted %s", f.path, field, value ? value : "missing", wanted);
    free(value);
}

// After an error the result is still in range, so that it can be divided by.
static int64_t read_count(fields f, const char *field, int64_t absent, int least, int most) {
    const json_t *value = get(f, field);
    const int64_t count = json_is_integer(value) ? json_integer_value(value) : value ? -1 : absent;
    if (count >= least && count <= most) return count;
    char wanted[64];
    snprintf(wanted, sizeof wanted, "a whole number from %d to %d", least, most);
    refuse(f, field, wanted);
    return least;
}

static int64_t read_size(fields f, const char *field, int64_t absent, int most) {
    return read_count(f, field, absent, 1, most);
}

// With `absent` 0, the field is needed.
static double read_positive(fields f, const char *field, double absent) {
    const double value = get(f, field) ? json_number_value(get(f, field)) : absent;
    if (value <= 0) refuse(f, field, "a number above 0");
    if (value < 1e-30 || value > 1e30) refuse(f, field, "a number from 1e-30 to 1e30");
    return value;
}

static bool read_switch(fields f, const char *field, bool absent) {
    if (get(f, field) && !json_is_boolean(get(f, field))) refuse(f, field, "true or false");
    return get(f, field) ? json_is_true(get(f, field)) : absent;
}

static void require_switch(fields f, const char *field, bool on) {
    if (read_switch(f, field, on) != on) refuse(f, field, on ? "true" : "false");
}

// The place of the field's text among the words, which end with NULL. 0 if it is absent.
static int read_word(fields f, const char *field, const char *const *words, const char *wanted) {
    for (int i = 0; words[i]; i++) {
        if (!get(f, field) || json_is_text(get(f, field), words[i])) return i;
    }
    refuse(f, field, wanted);
    return 0;
}

#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})

// ---- GPT-2 ----

static model_config read_gpt2(fields f) {
    read_word(f, "activation_function", WORDS("gelu_new", "gelu_fast", "gelu_pytorch_tanh"),
              "\"gelu_new\", the tanh form of GELU");
    require_switch(f, "scale_attn_weights", true);
    require_switch(f, "tie_word_embeddings", true);
    require_switch(f, "scale_attn_by_inverse_layer_idx", false);
    require_switch(f, "add_cross_attention", false);
    const model_config small = GPT2_SMALL;
    model_config c = gpt2_config(
        read_size(f, "vocab_size", small.vocabulary, 1 << 24), read_size(f, "n_positions", small.positions, 1 << 24),
        read_size(f, "n_layer", small.layers, MAX_LAYERS), read_size(f, "n_embd", small.width, 1 << 16),
        read_size(f, "n_head", small.heads, 1 << 16));
    if (c.width % c.heads) refuse(f, "n_head", "a divisor of n_embd");
    c.inner = read_size(f, "n_inner", c.inner, 1 << 18);
    c.eps = read_positive(f, "layer_norm_epsilon", c.eps);
    return c;
}

static json_t *id_or_null(model_config config, int32_t id) {
    return id < 0 || id >= config.vocabulary ? json_null() : json_integer(id);
}

json_t *config_to_json(model_config config, int32_t bos_id, int32_t eos_id) {
    return json_pack("{s:s, s:s, s:i, s:i, s:i, s:i, s:i, s:i, s:f, s:o, s:o}", "model_type", "gpt2",  //
                     "activation_function", "gelu_new", "vocab_size", (int)config.vocabulary,          //
                     "n_positions", (int)config.positions, "n_layer", (int)config.layers,              //
                     "n_embd", (int)config.width, "n_head", (int)config.heads,                         //
                     "n_inner", (int)config.inner, "layer_norm_epsilon", config.eps,                   //
                     "bos_token_id", id_or_null(config, bos_id), "eos_token_id", id_or_null(config, eos_id));
}

// ---- The Llama family ----

static double yarn_scale(double factor, double weight) { return 1 + 0.1 * weight * log(fmax(factor, 1)); }

static void read_yarn(fields f, rope_config *c) {
    c->slow_turns = read_positive(f, "beta_slow", 1);
    c->fast_turns = read_positive(f, "beta_fast", 32);
    c->truncate = read_switch(f, "truncate", true);
    double scale = yarn_scale(c->factor, 1);
    if (json_is_set(f.json, "mscale") && json_is_set(f.json, "mscale_all_dim"))
        scale = yarn_scale(c->factor, read_positive(f, "mscale", 0)) /
                yarn_scale(c->factor, read_positive(f, "mscale_all_dim", 0));
    c->attention_factor = read_positive(f, "attention_factor", scale);
}

// Before transformers 5 the base was a field of the model, and the rest was in rope_scaling, at first with a "type".
static rope_config read_rope(fields whole, double positions) {
    const char *name = json_object_size(get(whole, "rope_scaling")) ? "rope_scaling" : "rope_parameters";
    const fields f = {get(whole, name), whole.path};
    for (int i = 0; i < 2; i++) {
        const char *field = i ? "rope_parameters" : "rope_scaling", *key = NULL;
        json_t *object = (json_t *)get(whole, field), *value = NULL;
        if (object && !json_is_object(object)) refuse(whole, field, "an object");
        json_object_foreach(object, key, value) {
            if (json_is_object(value)) refuse(whole, field, "one setting for all layers");
        }
        if (read_positive(i ? f : whole, "partial_rotary_factor", 1) != 1)
            refuse(i ? f : whole, "partial_rotary_factor", "1");
    }
    rope_config c = {.base = read_positive(f, "rope_theta", read_positive(whole, "rope_theta", 1e4)),
                     .attention_factor = 1};
    c.type = read_word(f, get(f, "rope_type") ? "rope_type" : "type", WORDS("default", "linear", "llama3", "yarn"),
                       "the rotary scaling \"default\", \"linear\", \"llama3\" or \"yarn\"");
    const char *original = "original_max_position_embeddings";
    c.original_positions = read_positive(whole, original, read_positive(f, original, positions));
    if (c.type != ROPE_DEFAULT)
        c.factor = read_positive(f, "factor", c.type == ROPE_YARN ? positions / c.original_positions : 0);
    if (c.type == ROPE_YARN) read_yarn(f, &c);
    if (c.type == ROPE_LLAMA3) {
        c.slow_turns = read_positive(f, "low_freq_factor", 0);
        c.fast_turns = read_positive(f, "high_freq_factor", 0);
        if (c.fast_turns < c.slow_turns) refuse(f, "high_freq_factor", "at least low_freq_factor");
    }
    return c;
}

static void require_full_attention(fields f, bool has_window, int64_t positions) {
    if (has_window && json_number_value(get(f, "sliding_window")) < (double)positions)
        refuse(f, "sliding_window", "null");
    require_switch(f, "use_sliding_window", false);
    const json_t *types = get(f, "layer_types");
    if (types && !json_is_array(types)) refuse(f, "layer_types", "a list");
    for (size_t i = 0; i < json_array_size(types); i++) {
        if (!json_is_text(json_array_get(types, i), "full_attention"))
            refuse(f, "layer_types", "\"full_attention\" alone");
    }
}

// The defaults in which the family's members differ. kv_heads may be 0, for as many as the heads.
static model_config read_family(fields f, int64_t vocabulary, int64_t inner, int64_t positions, int64_t kv_heads) {
    read_word(f, "hidden_act", WORDS("silu", "swish"), "\"silu\"");
    require_switch(f, "rope_interleaved", false);
    model_config c = {.architecture = &LLAMA, .dtype = SP_F32};
    c.vocabulary = read_size(f, "vocab_size", vocabulary, 1 << 24);
    c.positions = read_size(f, "max_position_embeddings", positions, 1 << 24);
    c.layers = read_size(f, "num_hidden_layers", 32, MAX_LAYERS);
    c.width = read_size(f, "hidden_size", 4096, 1 << 16);
    c.inner = read_size(f, "intermediate_size", inner, 1 << 18);
    c.heads = read_size(f, "num_attention_heads", 32, 1 << 16);
    if (!kv_heads || json_object_get(f.json, "num_key_value_heads")) kv_heads = c.heads;
    c.kv_heads = read_size(f, "num_key_value_heads", kv_heads, 1 << 16);
    if (c.heads % c.kv_heads) refuse(f, "num_key_value_heads", "a divisor of num_attention_heads");
    c.head_width = read_size(f, "head_dim", c.width / c.heads, 1 << 16);
    if (c.head_width % 2) refuse(f, "head_dim", "an even width of the heads");
    c.eps = read_positive(f, "rms_norm_eps", 1e-6);
    c.tied = read_switch(f, "tie_word_embeddings", false);
    c.rope = read_rope(f, (double)c.positions);
    return c;
}

static model_config read_llama(fields f) {
    model_config c = read_family(f, 32000, 11008, 2048, 0);
    require_full_attention(f, get(f, "sliding_window"), c.positions);
    c.qkv_bias = c.out_bias = read_switch(f, "attention_bias", false);
    c.mlp_bias = read_switch(f, "mlp_bias", false);
    return c;
}

static model_config read_qwen2(fields f) {
    model_config c = read_family(f, 151936, 22016, 32768, 32);
    require_full_attention(f, false, c.positions);  // its sliding_window counts only with use_sliding_window
    c.qkv_bias = true;
    return c;
}

static model_config read_mistral(fields f) {
    const model_config c = read_family(f, 32000, 14336, 131072, 8);
    require_full_attention(f, !json_is_null(json_object_get(f.json, "sliding_window")), c.positions);
    return c;
}

// ---- All together ----

static const struct model_type {
    const char *name, *class;
    model_config (*read)(fields f);
    int32_t bos_id, eos_id;
} TYPES[] = {
    {"gpt2", "GPT2LMHeadModel", read_gpt2, 50256, 50256},
    {"llama", "LlamaForCausalLM", read_llama, 1, 2},
    {"qwen2", "Qwen2ForCausalLM", read_qwen2, -1, -1},
    {"mistral", "MistralForCausalLM", read_mistral, 1, 2},
};

static const struct model_type *type_of(const json_t *json) {
    for (size_t i = 0; i < sizeof TYPES / sizeof *TYPES; i++) {
        if (json_is_text(json_object_get(json, "model_type"), TYPES[i].name)) return &TYPES[i];
    }
    return NULL;
}

bool check_generation_fields(const json_t *json, const char *path) {
    const fields f = {json, path};
    for (int i = 0; i < 2; i++) {
        const char *field = i ? "eos_token_id" : "bos_token_id";
        const json_t *ids = get(f, field);
        bool are_whole = !ids || json_is_integer(ids) || json_is_array(ids);
        for (size_t at = 0; at < json_array_size(ids); at++) are_whole &= json_is_integer(json_array_get(ids, at));
        if (!are_whole) refuse(f, field, "a whole number, or a list of them");
    }
    read_positive(f, "repetition_penalty", 1);
    return !sp_error();
}

bool config_from_json(const json_t *json, const char *path, model_config *config) {
    const fields f = {json, path};
    if (!type_of(json)) refuse(f, "model_type", "\"gpt2\", \"llama\", \"qwen2\" or \"mistral\"");
    if (get(f, "quantization_config")) refuse(f, "quantization_config", "weights that are not quantised");
    require_switch(f, "is_causal", true);
    if (check_generation_fields(json, path)) *config = type_of(json)->read(f);
    return !sp_error();
}

const char *config_class(const json_t *json) { return type_of(json)->class; }

int32_t config_default_token(const json_t *json, const char *field) {
    return strcmp(field, "bos_token_id") == 0 ? type_of(json)->bos_id : type_of(json)->eos_id;
}

// ---- Selectors ----

bool selector_config_from_json(const json_t *json, const char *path, selector_config *config) {
    const fields f = {json, path};
    config->width = read_size(f, "width", 0, 1024);
    config->key_block = read_size(f, "key_block", 0, 1 << 24);
    config->topk = read_size(f, "topk", 0, 1 << 24);
    config->recent = read_size(f, "recent", 0, (int)config->topk);
    config->sinks = read_count(f, "sinks", -1, 0, (int)(config->topk - config->recent));
    return !sp_error();
}

json_t *selector_config_to_json(selector_config c) {
    return json_pack("{s:i, s:i, s:i, s:i, s:i}", "width", (int)c.width,  //
                     "key_block", (int)c.key_block, "topk", (int)c.topk, "recent", (int)c.recent, "sinks",
                     (int)c.sinks);
}
