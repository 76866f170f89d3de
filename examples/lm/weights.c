#include "weights.h"

#include <stdio.h>
#include <string.h>

#include "../training/metadata.h"

#define PREFIX "transformer."
#define HEAD "lm_head.weight"

enum { MAX_PARTS = 3, NAME_SIZE = 64 };

// ---- Where the tensors of a file are in the model ----

// A file keeps q, k and v side by side in one tensor, and its Linear weights are [in, out].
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

static int stored_count(const gpt2 *model) { return OUTSIDE_COUNT + PER_BLOCK * (int)model->config.layers; }

static stored_tensor stored_at(const gpt2 *model, int index, const char *prefix) {
    stored_tensor stored = {0};
    if (index < OUTSIDE_COUNT) {
        snprintf(stored.name, NAME_SIZE, "%s%s", prefix, OUTSIDE[index].name);
        sp_tensor *x = sp_module_get(model->root, OUTSIDE[index].keys[0]);
        stored.parts[stored.count++] = x == model->token_table ? sp_slice(x, 0, 0, model->config.vocabulary) : x;
        return stored;
    }
    const int block = (index - OUTSIDE_COUNT) / PER_BLOCK;
    const correspondence *c = &IN_BLOCK[(index - OUTSIDE_COUNT) % PER_BLOCK];
    snprintf(stored.name, NAME_SIZE, "%sh.%d.%s", prefix, block, c->name);
    for (; stored.count < MAX_PARTS && c->keys[stored.count]; stored.count++) {
        char key[NAME_SIZE];
        snprintf(key, sizeof key, "%d.%s", block, c->keys[stored.count]);
        stored.parts[stored.count] = sp_transpose(sp_module_get(model->root, key), 0, -1);
    }
    return stored;
}

// ---- Saving ----

bool weights_save(const gpt2 *model, const char *path) {
    sp_scope scope = sp_scope_open();
    sp_use_grad(false);
    sp_archive *archive = sp_archive_new();
    for (int i = 0; i < stored_count(model); i++) {
        const stored_tensor stored = stored_at(model, i, PREFIX);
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
    const char *prefix;  // PREFIX, or none
    sp_archive *taken;   // the tensors that the model has a place for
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
    if (strstr(name, "wte.") && !sp_archive_has(file->archive, name) && sp_archive_has(file->archive, HEAD))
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
static bool check_sizes(const weights_file *file, gpt2_config config) {
    char name[NAME_SIZE];
    snprintf(name, sizeof name, "%swte.weight", file->prefix);
    checked_tensor(file, name, SP_SHAPE(config.vocabulary, config.width));
    snprintf(name, sizeof name, "%swpe.weight", file->prefix);
    checked_tensor(file, name, SP_SHAPE(config.positions, config.width));
    snprintf(name, sizeof name, "%sh.%d.mlp.c_fc.weight", file->prefix, (int)config.layers - 1);
    return checked_tensor(file, name, SP_SHAPE(config.width, config.inner));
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

// A file may also hold the causal masks, which are no weights, and the head, which is the token embedding again.
static void check_leftovers(const weights_file *file) {
    for (int i = 0; !sp_error() && i < sp_archive_count(file->archive); i++) {
        const char *name = sp_archive_name(file->archive, i);
        if (sp_archive_has(file->taken, name)) continue;
        if (ends_with(name, ".attn.bias") || ends_with(name, ".attn.masked_bias")) continue;
        if (strcmp(name, HEAD) != 0) {
            sp_fail("%s: the model of config.json has no place for the tensor %.100s", file->path, name);
            return;
        }
        sp_tensor *table = sp_archive_get(file->taken, *file->prefix ? PREFIX "wte.weight" : "wte.weight");
        if (sp_item(sp_any(sp_ne(checked_tensor(file, HEAD, sp_shape_of(table)), table), SP_ALL_AXES)) != 0) {
            sp_fail("%s: " HEAD " differs from wte.weight; only a tied head is supported", file->path);
        }
    }
}

bool weights_load(gpt2 *model, gpt2_config config, const char *path) {
    weights_file file = {.path = path, .archive = load_retained_archive(path)};
    if (!file.archive) return false;
    file.prefix = sp_archive_has(file.archive, PREFIX "wpe.weight") ? PREFIX : "";
    if (check_sizes(&file, config)) *model = gpt2_new(config);

    sp_scope scope = sp_scope_open();
    sp_use_grad(false);
    file.taken = sp_archive_new();
    for (int i = 0; !sp_error() && i < stored_count(model); i++) load_tensor(&file, stored_at(model, i, file.prefix));
    check_leftovers(&file);
    sp_scope_close(scope);
    sp_release(file.archive);
    return !sp_error();
}
