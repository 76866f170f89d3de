#include "weights.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../training/metadata.h"
#include "config.h"

#define HEAD "lm_head.weight"

enum { MAX_PARTS = 3, NAME_SIZE = 80 };

// ---- Where the tensors of a file are in the model ----

// Llama's names are the model's keys. GPT-2's file keeps q, k and v side by side in one tensor, and its Linear weights
// are [in, out].
typedef struct {
    const char *name, *keys[MAX_PARTS];
} correspondence;

static const correspondence IN_BLOCK[] = {
    {"ln_1.weight", {"ln_1.weight"}},
    {"ln_1.bias", {"ln_1.bias"}},
    {"attn.c_attn.weight", {"attn.q_proj.weight", "attn.k_proj.weight", "attn.v_proj.weight"}},
    {"attn.c_attn.bias", {"attn.q_proj.bias", "attn.k_proj.bias", "attn.v_proj.bias"}},
    {"attn.c_proj.weight", {"attn.o_proj.weight"}},
    {"attn.c_proj.bias", {"attn.o_proj.bias"}},
    {"ln_2.weight", {"ln_2.weight"}},
    {"ln_2.bias", {"ln_2.bias"}},
    {"mlp.c_fc.weight", {"widen.weight"}},
    {"mlp.c_fc.bias", {"widen.bias"}},
    {"mlp.c_proj.weight", {"narrow.weight"}},
    {"mlp.c_proj.bias", {"narrow.bias"}},
};
static const correspondence OUTSIDE[] = {
    {"wte.weight", {"wte"}},
    {"wpe.weight", {"wpe"}},
    {"ln_f.weight", {"ln_f.weight"}},
    {"ln_f.bias", {"ln_f.bias"}},
};
enum { PER_BLOCK = sizeof IN_BLOCK / sizeof *IN_BLOCK, OUTSIDE_COUNT = sizeof OUTSIDE / sizeof *OUTSIDE };

// One tensor of a file, as views of the model's parameters that join along their last axis.
typedef struct {
    char name[NAME_SIZE];
    sp_tensor *parts[MAX_PARTS];
    int count;
} stored_tensor;

static bool is_gpt2(model_config c) { return c.architecture == &GPT2; }
// A file may have this before all names but the head's, or not.
static const char *prefix_of(model_config c) { return is_gpt2(c) ? "transformer." : "model."; }
static const char *table_name(model_config c) { return is_gpt2(c) ? "wte.weight" : "embed_tokens.weight"; }

static int stored_count(const model *m) {
    return is_gpt2(m->config) ? OUTSIDE_COUNT + PER_BLOCK * (int)m->config.layers : m->weight_count;
}

static stored_tensor stored_at(const model *m, int index, const char *prefix) {
    stored_tensor stored = {0};
    if (!is_gpt2(m->config)) {
        const char *key = sp_module_parameter_key(m->root, index);
        if (key) snprintf(stored.name, NAME_SIZE, "%s%s", strcmp(key, HEAD) == 0 ? "" : prefix, key);
        stored.parts[stored.count++] = sp_module_parameter(m->root, index);
        return stored;
    }
    if (index < OUTSIDE_COUNT) {
        snprintf(stored.name, NAME_SIZE, "%s%s", prefix, OUTSIDE[index].name);
        sp_tensor *x = sp_module_get(m->root, OUTSIDE[index].keys[0]);
        stored.parts[stored.count++] = x == m->token_table ? sp_slice(x, 0, 0, m->config.vocabulary) : x;
        return stored;
    }
    const int layer = (index - OUTSIDE_COUNT) / PER_BLOCK;
    const correspondence *c = &IN_BLOCK[(index - OUTSIDE_COUNT) % PER_BLOCK];
    snprintf(stored.name, NAME_SIZE, "%sh.%d.%s", prefix, layer, c->name);
    for (; stored.count < MAX_PARTS && c->keys[stored.count]; stored.count++) {
        char key[NAME_SIZE];
        snprintf(key, sizeof key, "%d.%s", layer, c->keys[stored.count]);
        stored.parts[stored.count] = sp_transpose(sp_module_get(m->root, key), 0, -1);
    }
    return stored;
}

// ---- Saving ----

bool weights_save(const model *m, const char *path) {
    sp_scope scope = sp_scope_open();
    sp_use_grad(false);
    sp_archive *archive = sp_archive_new();
    for (int i = 0; i < stored_count(m); i++) {
        const stored_tensor stored = stored_at(m, i, prefix_of(m->config));
        sp_archive_add(archive, stored.name,
                       stored.count == 1 ? stored.parts[0] : sp_concat((sp_tensors){stored.count, stored.parts}, -1));
    }
    const bool saved = sp_archive_save(archive, path);
    sp_scope_close(scope);
    return saved;
}

// ---- Loading ----

typedef struct {
    const char *path;
    sp_archive *archive;
    const char *prefix;
    char tied_table[NAME_SIZE];  // the name of the token embedding if that is the head too, or else ""
    sp_archive *taken;           // the tensors that the model has a place for
} weights_file;

typedef struct {
    char text[SP_MAX_AXES * 24];
} shape_text;

static shape_text describe(sp_shape shape) {
    shape_text out = {""};
    for (int axis = 0, used = 0; axis < shape.ndim; axis++) {
        used += sprintf(out.text + used, "%s%lld", axis ? ", " : "", (long long)shape.size[axis]);
    }
    return out;
}

static sp_tensor *checked_tensor(const weights_file *file, const char *name, sp_shape shape) {
    // Of two tied tensors a file may keep either.
    if (strcmp(name, file->tied_table) == 0 && !sp_archive_has(file->archive, name) &&
        sp_archive_has(file->archive, HEAD))
        name = HEAD;
    if (!sp_archive_has(file->archive, name)) return sp_fail("%s: it lacks the tensor %s", file->path, name);
    sp_tensor *x = sp_archive_get(file->archive, name);
    const shape_text got = describe(sp_shape_of(x)), wanted = describe(shape);
    if (strcmp(got.text, wanted.text) != 0) {
        return sp_fail("%s: %s is [%s], but config.json makes it [%s]", file->path, name, got.text, wanted.text);
    }
    const sp_dtype dtype = sp_dtype_of(x);
    if (dtype == SP_F32 || dtype == SP_BF16 || dtype == SP_F64) return x;
    return sp_fail("%s: %s holds integers; quantised weights are not supported", file->path, name);
}

// Compares the largest tensors before the model is made, which for a wrong config could take all the memory there is.
static bool check_sizes(const weights_file *file, model_config c) {
    char name[NAME_SIZE];
    snprintf(name, sizeof name, "%s%s", file->prefix, table_name(c));
    checked_tensor(file, name, SP_SHAPE(c.vocabulary, c.width));
    if (is_gpt2(c)) {
        snprintf(name, sizeof name, "%swpe.weight", file->prefix);
        checked_tensor(file, name, SP_SHAPE(c.positions, c.width));
        snprintf(name, sizeof name, "%sh.%d.mlp.c_fc.weight", file->prefix, (int)c.layers - 1);
        return checked_tensor(file, name, SP_SHAPE(c.width, c.inner));
    }
    snprintf(name, sizeof name, "%slayers.%d.self_attn.q_proj.weight", file->prefix, (int)c.layers - 1);
    checked_tensor(file, name, SP_SHAPE(c.heads * c.head_width, c.width));
    snprintf(name, sizeof name, "%slayers.%d.mlp.up_proj.weight", file->prefix, (int)c.layers - 1);
    return checked_tensor(file, name, SP_SHAPE(c.inner, c.width));
}

static void load_tensor(const weights_file *file, stored_tensor stored) {
    if (sp_error()) return;
    sp_shape shape = sp_shape_of(stored.parts[0]);
    shape.size[shape.ndim - 1] *= stored.count;
    sp_tensor *x = checked_tensor(file, stored.name, shape), *parts[MAX_PARTS];
    if (!sp_split(x, -1, stored.count, NULL, parts)) return;
    for (int i = 0; i < stored.count; i++) sp_copy_into(stored.parts[i], parts[i]);
    sp_archive_add(file->taken, stored.name, x);
}

static bool ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

// A file may also hold causal masks and rotary frequencies, which are no weights, and a tied head, which is the token
// embedding again.
static void check_leftovers(const weights_file *file) {
    for (int i = 0; !sp_error() && i < sp_archive_count(file->archive); i++) {
        const char *name = sp_archive_name(file->archive, i);
        if (sp_archive_has(file->taken, name)) continue;
        if (ends_with(name, ".attn.bias") || ends_with(name, ".attn.masked_bias") ||
            ends_with(name, ".rotary_emb.inv_freq"))
            continue;
        if (strcmp(name, HEAD) != 0) {
            sp_fail("%s: the model of config.json has no place for the tensor %.100s", file->path, name);
            return;
        }
        sp_tensor *table = sp_archive_get(file->taken, file->tied_table);
        if (sp_item(sp_any(sp_ne(checked_tensor(file, HEAD, sp_shape_of(table)), table), SP_ALL_AXES)) != 0) {
            sp_fail("%s: " HEAD " differs from %s, but config.json allows only a tied head", file->path,
                    file->tied_table);
        }
    }
}

bool weights_load(model *m, model_config config, const char *path) {
    weights_file file = {.path = path, .archive = load_retained_archive(path), .prefix = ""};
    if (!file.archive) return false;
    for (int i = 0; i < sp_archive_count(file.archive); i++) {
        const char *name = sp_archive_name(file.archive, i), *prefix = prefix_of(config);
        if (strncmp(name, prefix, strlen(prefix)) == 0) file.prefix = prefix;
    }
    if (config.tied) snprintf(file.tied_table, NAME_SIZE, "%s%s", file.prefix, table_name(config));
    if (check_sizes(&file, config)) model_init(m, config);

    sp_scope scope = sp_scope_open();
    sp_use_grad(false);
    file.taken = sp_archive_new();
    for (int i = 0; !sp_error() && i < stored_count(m); i++) load_tensor(&file, stored_at(m, i, file.prefix));
    check_leftovers(&file);
    sp_scope_close(scope);
    sp_release(file.archive);
    return !sp_error();
}

// ---- Selectors ----

bool selectors_save(const model *m, const char *path) {
    sp_scope scope = sp_scope_open();
    sp_archive *archive = sp_archive_new();
    json_t *config = selector_config_to_json(m->selector_config);
    char *text = json_dumps(config, 0);
    sp_archive_set_text(archive, "selector", text);
    sp_archive_add_module(archive, "", m->selectors);
    sp_archive_save(archive, path);
    free(text);
    json_decref(config);
    sp_scope_close(scope);
    return !sp_error();
}

bool selectors_load(model *m, const char *path) {
    sp_archive *archive = load_retained_archive(path);
    if (!archive) return false;
    const char *text = sp_archive_text(archive, "selector");
    json_t *json = json_loads(text ? text : "", 0, NULL);
    selector_config config;
    if (!json) sp_fail("%s: its metadata describes no selector", path);
    if (selector_config_from_json(json, path, &config)) {
        // As in check_sizes.
        char name[NAME_SIZE];
        snprintf(name, sizeof name, "%d.q_score.weight", (int)m->config.layers - 1);
        checked_tensor(&(weights_file){.path = path, .archive = archive}, name,
                       SP_SHAPE(config.width, m->config.width));
        model_add_selectors(m, config);
        sp_scope scope = sp_scope_open_named(path);
        sp_archive_restore_module(archive, m->selectors, sp_restore_options_defaults());
        sp_scope_close(scope);
    }
    json_decref(json);
    sp_release(archive);
    return !sp_error();
}
