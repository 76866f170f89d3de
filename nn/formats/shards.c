// Reading a sharded checkpoint. The index is checked, and each shard looked for, before the first is read.
#include "nn/formats/shards.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

#include "nn/formats/archive.h"
#include "nn/formats/safetensors.h"
#include "tensor/text.h"

// By the name alone, since in Hugging Face's cache each file is a link to another folder.
static bool stays_in_folder(const char *name) {
    for (const char *part = name;; part += strcspn(part, "/") + 1) {
        size_t length = strcspn(part, "/");
        if (!length || (length == 2 && strncmp(part, "..", 2) == 0)) return false;
        if (!part[length]) return true;
    }
}

static const char *path_beside(const char *index_path, const char *shard) {
    const char *slash = strrchr(index_path, '/');
    spi_text *path = spi_text_new();
    spi_text_append(path, "%.*s%s", slash ? (int)(slash + 1 - index_path) : 0, index_path, shard);
    return spi_text_result(path);
}

// Fills `shards`: for each file's name, the list of its tensors' names.
static bool list_shards(json_t *weight_map, const char *index_path, json_t *shards) {
    if (!json_is_object(weight_map))
        return sp_fail("JSON without the object \"weight_map\" is no safetensors file, and no index of shards");
    const char *name;
    json_t *value;
    json_object_foreach(weight_map, name, value) {
        const char *shard = json_string_value(value);
        if (!shard) return sp_fail("the shard of \"%.100s\" is no file name", name);
        if (!json_object_get(shards, shard)) {
            if (!stays_in_folder(shard)) return sp_fail("the shard \"%.100s\" is not in the index's folder", shard);
            const char *path = path_beside(index_path, shard);
            struct stat status;
            if (!path || stat(path, &status) != 0) return sp_fail("the shard \"%.100s\": %s", shard, strerror(errno));
            json_object_set_new(shards, shard, json_array());
        }
        if (json_array_append_new(json_object_get(shards, shard), json_string(name)) != 0)
            return sp_fail("out of host memory");
    }
    return true;
}

static void take_shard(sp_archive *archive, const spi_input *index, const char *file, const json_t *names) {
    sp_scope scope = sp_scope_open();
    const sp_archive *shard = spi_read_file(path_beside(index->path, file), index->options, spi_safetensors_read);
    if (shard && json_object_update_missing(archive->texts, shard->texts) != 0) sp_fail("out of host memory");
    for (size_t i = 0; i < json_array_size(names) && !sp_error(); i++) {
        const char *name = json_string_value(json_array_get(names, i));
        if (!sp_archive_has(shard, name)) sp_fail("the shard \"%.100s\" lacks its tensor \"%.100s\"", file, name);
        sp_archive_add(archive, name, sp_archive_get(shard, name));
    }
    sp_scope_close(scope);
}

void *spi_shards_read(const spi_input *index) {
    if (index->size > SPI_MAX_HEADER_BYTES)
        return sp_fail("an index of %" PRId64 " bytes is past the limit of 100 MB", index->size);
    sp_archive *archive = sp_archive_new();
    json_t *root = spi_read_json(index, spi_json_start(index), index->size, "the index"), *shards = json_object();
    if (root && list_shards(json_object_get(root, "weight_map"), index->path, shards)) {
        const char *file;
        json_t *names;
        json_object_foreach(shards, file, names) take_shard(archive, index, file, names);
    }
    json_decref(shards);
    json_decref(root);
    return sp_error() ? NULL : archive;
}
