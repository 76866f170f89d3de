// The weights file. Its metadata holds the model's config, so `sudoku solve` needs no flags to rebuild the model.
#include <string.h>

#include "../training/metadata.h"
#include "model.h"

static const char *const mixer_names[] = {[MIX_DSA] = "dsa", [MIX_DENSE] = "dense", [MIX_RHO] = "rho"};

void model_describe(const void *config, sp_archive *archive) {
    const model_config *c = config;
    sp_archive_set_text(archive, "model", mixer_names[c->mixer]);
    metadata_set_number(archive, "hidden", c->hidden);
    metadata_set_number(archive, "blocks", c->blocks);
    metadata_set_number(archive, "topk", c->topk);
    if (c->kv_heads > 1) metadata_set_number(archive, "kv_heads", c->kv_heads);
    if (c->takes_hints) sp_archive_set_text(archive, "takes_hints", "true");
}

static int get_mixer(const sp_archive *archive, const char *path) {
    const char *text = sp_archive_text(archive, "model");
    for (int kind = MIX_DSA; text && kind <= MIX_RHO; kind++) {
        if (strcmp(text, mixer_names[kind]) == 0) return kind;
    }
    sp_fail("%s: not a file from 'sudoku train': its metadata names no model of " MIXER_NAMES, path);
    return 0;
}

static bool model_from_archive(model *m, const sp_archive *archive, const char *path) {
    model_config config = {.mixer = get_mixer(archive, path)};
    config.hidden = metadata_number(archive, path, "hidden", MAX_HIDDEN);
    config.blocks = metadata_number(archive, path, "blocks", MAX_BLOCKS);
    config.topk = metadata_number(archive, path, "topk", CELLS);
    config.kv_heads = sp_archive_text(archive, "kv_heads") ? metadata_number(archive, path, "kv_heads", HEADS) : 1;
    config.takes_hints = sp_archive_text(archive, "takes_hints") != NULL;
    if (sp_error()) return false;
    *m = model_new(config);
    return sp_archive_restore_module(archive, m->root, sp_restore_options_defaults());
}

bool model_load(model *m, const char *path) {
    sp_archive *archive = load_retained_archive(path);
    const bool loaded = archive && model_from_archive(m, archive, path);
    sp_release(archive);
    return loaded;
}
