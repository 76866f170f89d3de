#include "model.h"

#include <stdio.h>

#include "../training/metadata.h"

model model_new(model_config config) {
    const int64_t hidden = config.block.hidden;
    model m = {.config = config, .root = sp_module_new(NULL, "text")};
    m.embedding = sp_embedding_new(m.root, "embedding", BYTE_VALUES, hidden);
    sp_module *blocks = sp_module_new(m.root, "blocks");
    for (int i = 0; i < config.blocks; i++) {
        char name[16];
        snprintf(name, sizeof name, "%d", i);
        m.blocks[i] = sp_dsa_block_new(blocks, name, config.block);
    }
    m.norm = sp_layer_norm_new(m.root, "norm", hidden, config.block.layer_norm_eps);
    m.head = sp_linear_new(m.root, "head", hidden, BYTE_VALUES);
    return m;
}

prediction model_predict(const model *m, sp_tensor *bytes, model_extras extras) {
    sp_tensor *x = sp_embedding_forward(m->embedding, bytes);
    sp_tensor *selector_loss = extras.selector_loss ? sp_number(0) : NULL;
    for (int i = 0; i < m->config.blocks; i++) {
        sp_dsa_block_options options = sp_dsa_block_options_defaults();
        options.cache = extras.caches ? extras.caches[i] : NULL;
        options.return_loss = extras.selector_loss;
        const sp_dsa_result result = sp_dsa_block_forward_with(m->blocks[i], x, options);
        x = result.out;
        if (extras.selector_loss) selector_loss = sp_add(selector_loss, result.selector_loss);
    }
    return (prediction){sp_linear_forward(m->head, sp_layer_norm_forward(m->norm, x)), selector_loss};
}

void model_attend_densely(const model *m, bool dense) {
    for (int i = 0; i < m->config.blocks; i++) {
        sp_dsa_block_set_topk(m->blocks[i], dense ? m->config.context : m->config.block.topk);
    }
}

void model_describe(const void *config, sp_archive *archive) {
    const model_config *c = config;
    sp_archive_set_text(archive, "block", sp_dsa_config_to_json(c->block));
    metadata_set_number(archive, "blocks", c->blocks);
    metadata_set_number(archive, "context", c->context);
}

static bool model_from_archive(model *m, const sp_archive *archive, const char *path) {
    const char *block = sp_archive_text(archive, "block");
    if (!block) return sp_fail("%s: not a file from 'text train': its metadata has no block config", path);
    model_config config = {.blocks = metadata_number(archive, path, "blocks", MAX_BLOCKS)};
    config.context = metadata_number(archive, path, "context", MAX_CONTEXT);
    if (sp_error() || !sp_dsa_config_from_json(block, &config.block)) return false;
    *m = model_new(config);
    return sp_archive_restore_module(archive, m->root, sp_restore_options_defaults());
}

bool model_load(model *m, const char *path) {
    sp_archive *archive = load_retained_archive(path);
    const bool loaded = archive && model_from_archive(m, archive, path);
    sp_release(archive);
    return loaded;
}
