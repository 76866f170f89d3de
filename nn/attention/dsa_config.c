// A DSA block's config: its defaults, its limits, its counts and its JSON.
#include <inttypes.h>
#include <jansson.h>
#include <math.h>
#include <string.h>

#include "spool_attention.h"
#include "tensor/checks.h"
#include "tensor/tensor.h"
#include "tensor/text.h"

typedef enum { COUNT, REAL, SWITCH } field_type;

#define FIELD(name, type, least) \
    { #name, offsetof(sp_dsa_config, name), type, least }
static const struct field {
    const char *name;
    size_t offset;
    field_type type;
    int least;
} fields[] = {
    FIELD(hidden, COUNT, 1),  FIELD(n_heads, COUNT, 1),      FIELD(n_kv_heads, COUNT, 1),
    FIELD(dsa_dim, COUNT, 1), FIELD(dsa_tail_dim, COUNT, 0), FIELD(score_dim, COUNT, 1),
    FIELD(topk, COUNT, 1),    FIELD(mlp_ratio, REAL, 1),     FIELD(layer_norm_eps, REAL, 0),
    FIELD(causal, SWITCH, 0), FIELD(rope_base, REAL, 0),     FIELD(score_heads, COUNT, 0),
    FIELD(recent, COUNT, 0),  FIELD(sinks, COUNT, 0),        FIELD(key_block, COUNT, 1),
};
static const struct field *const fields_end = fields + sizeof fields / sizeof *fields;

static void *place_of(sp_dsa_config *config, const struct field *field) { return (char *)config + field->offset; }

sp_dsa_config sp_dsa_defaults(int64_t hidden) {
    return (sp_dsa_config){.hidden = hidden,
                           .n_heads = 12,
                           .n_kv_heads = 1,
                           .dsa_dim = 128,
                           .dsa_tail_dim = 32,
                           .score_dim = 32,
                           .topk = 64,
                           .mlp_ratio = 4,
                           .layer_norm_eps = 1e-6,
                           .key_block = 1};
}

// ---- Limits and counts ----

static int64_t key_width(sp_dsa_config config) { return config.dsa_dim + config.dsa_tail_dim; }
static int64_t mlp_width(sp_dsa_config config) { return llround((double)config.hidden * config.mlp_ratio); }

// In floating point, where nothing overflows.
static double rough_parameter_count(sp_dsa_config config) {
    double heads = (double)config.n_heads * ((double)config.dsa_dim + (double)config.dsa_tail_dim);
    return (double)config.hidden * (4 * heads + ((double)config.score_heads + 2) * ((double)config.score_dim + 1) +
                                    2 * (double)config.hidden * config.mlp_ratio);
}

bool sp_dsa_config_check(sp_dsa_config config) {
    sp_scope scope = sp_scope_open_named("dsa_config");
    for (const struct field *field = fields; field < fields_end; field++) {
        if (field->type == COUNT) spi_check_count(field->name, *(int64_t *)place_of(&config, field), field->least);
        if (field->type == REAL) spi_check_real(field->name, *(double *)place_of(&config, field), field->least);
    }
    if (config.layer_norm_eps == 0) sp_fail("layer_norm_eps is 0, but must be above that");
    if (config.n_kv_heads > 0 && config.n_heads % config.n_kv_heads) {
        sp_fail("n_heads is %" PRId64 ", but must be a multiple of n_kv_heads, %" PRId64, config.n_heads,
                config.n_kv_heads);
    }
    if (config.rope_base > 0 && config.dsa_tail_dim % 2)
        sp_fail("dsa_tail_dim is %" PRId64 ", but with a rope_base it must be even", config.dsa_tail_dim);
    if (config.rope_base > 0 && config.score_dim % 4) {
        sp_fail("score_dim is %" PRId64 ", but with a rope_base it must be a multiple of 4", config.score_dim);
    }
    // Under causal a query's own block is always taken.
    int64_t recent = spi_max(config.recent, config.causal && config.key_block > 1);
    if (!sp_error() && recent > config.topk - config.sinks) {
        sp_fail("recent is %" PRId64 " and sinks %" PRId64 ", together more than topk, %" PRId64, recent, config.sinks,
                config.topk);
    }
    if (rough_parameter_count(config) > 0x1p56)
        sp_fail("hidden, n_heads, score_heads, the widths and mlp_ratio together overflow");
    sp_scope_close(scope);
    return !sp_error();
}

// The widths that the Linears take from `hidden` or give to it, leaving out the selector's.
static int64_t linear_outputs(sp_dsa_config config) {
    return (config.n_heads + config.n_kv_heads) * key_width(config) + config.n_kv_heads * config.dsa_dim +
           mlp_width(config);
}

static int64_t query_factor_width(sp_dsa_config config) { return spi_max(config.score_heads, 1) * config.score_dim; }

static int64_t selector_outputs(sp_dsa_config config) {
    return query_factor_width(config) + config.score_dim + config.score_heads;
}

static int64_t linear_inputs(sp_dsa_config config) { return config.n_heads * config.dsa_dim + mlp_width(config); }

int64_t sp_dsa_config_numel(sp_dsa_config config) {
    if (!sp_dsa_config_check(config)) return -1;
    int64_t outputs = linear_outputs(config) + selector_outputs(config);
    int64_t biases = outputs + 2 * config.hidden, norms = 4 * config.hidden;
    return config.hidden * (outputs + linear_inputs(config)) + biases + norms;
}

int64_t sp_dsa_config_macs_per_token(sp_dsa_config config, int64_t keys) {
    if (!sp_dsa_config_check(config) || !spi_check_count("dsa_config: keys", keys, 0)) return -1;
    __int128_t macs = config.hidden * (linear_outputs(config) + linear_inputs(config));
    int64_t blocks = keys / config.key_block + (keys % config.key_block > 0);
    bool selects = config.topk < blocks;
    macs += (__int128_t)(selects ? config.topk * config.key_block : keys) * config.n_heads *
            (key_width(config) + config.dsa_dim);
    if (selects)
        macs += (__int128_t)config.hidden * selector_outputs(config) + (__int128_t)blocks * query_factor_width(config);
    if (macs > INT64_MAX) sp_fail("dsa_config: the multiply-accumulates overflow");
    return sp_error() ? -1 : (int64_t)macs;
}

// ---- JSON ----

const char *sp_dsa_config_to_json(sp_dsa_config config) {
    if (!sp_dsa_config_check(config)) return NULL;
    spi_text *text = spi_text_new();
    for (const struct field *field = fields; field < fields_end; field++) {
        const void *place = place_of(&config, field);
        spi_text_append(text, "%s\"%s\": ", field == fields ? "{" : ", ", field->name);
        if (field->type == COUNT) spi_text_append(text, "%" PRId64, *(const int64_t *)place);
        if (field->type == REAL) spi_text_append_real(text, *(const double *)place);
        if (field->type == SWITCH) spi_text_append(text, "%s", *(const bool *)place ? "true" : "false");
    }
    spi_text_append(text, "}");
    return spi_text_result(text);
}

static void read_field(sp_dsa_config *config, const char *name, const json_t *value) {
    // burn's DSA block saves these two beside ours. They choose its kernel, and change no result.
    if (strcmp(name, "block_i") == 0 || strcmp(name, "executor") == 0) return;
    const struct field *field = fields;
    while (field < fields_end && strcmp(field->name, name) != 0) field++;
    double number = json_number_value(value);
    if (field == fields_end) {
        sp_fail("dsa_config: there is no field \"%s\"", name);
    } else if (field->type == COUNT && json_is_number(value) &&
               (json_is_integer(value) || (number == trunc(number) && fabs(number) < 0x1p63))) {
        *(int64_t *)place_of(config, field) = json_is_integer(value) ? json_integer_value(value) : (int64_t)number;
    } else if (field->type == REAL && json_is_number(value)) {
        *(double *)place_of(config, field) = number;
    } else if (field->type == SWITCH && json_is_boolean(value)) {
        *(bool *)place_of(config, field) = json_is_true(value);
    } else {
        const char *const wanted[] = {[COUNT] = "a whole number", [REAL] = "a number", [SWITCH] = "true or false"};
        sp_fail("dsa_config: %s must be %s", name, wanted[field->type]);
    }
}

bool sp_dsa_config_from_json(const char *json, sp_dsa_config *config) {
    if (!spi_present(json, "dsa_config: the text") || !spi_present(config, "dsa_config: the result")) return false;
    if (strncmp(json, "\xEF\xBB\xBF", 3) == 0) json += 3;  // the byte order mark that some editors write
    json_error_t error;
    json_t *object = json_loads(json, JSON_REJECT_DUPLICATES, &error), *value = NULL;
    if (!object) return sp_fail("dsa_config: line %d: %s", error.line, error.text);
    if (!json_object_get(object, "hidden"))
        sp_fail("dsa_config: wanted an object with the field hidden, which has no default");
    sp_dsa_config read = sp_dsa_defaults(0);
    const char *name = NULL;
    json_object_foreach(object, name, value) read_field(&read, name, value);
    json_decref(object);
    if (!sp_dsa_config_check(read)) return false;
    *config = read;
    return true;
}
