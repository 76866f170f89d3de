// The archive in memory: named tensors and named texts.
#include "nn/formats/archive.h"

#include <stdlib.h>
#include <string.h>

#include "tensor/tensor.h"

static void destroy_archive(void *object) {
    sp_archive *archive = object;
    for (int i = 0; i < archive->count; i++) sp_release(archive->tensors[i].value);
    free(archive->tensors);
    json_decref(archive->positions);
    json_decref(archive->texts);
}

sp_archive *sp_archive_new(void) {
    if (sp_error()) return NULL;
    sp_archive *archive = spi_object_new("an archive", sizeof *archive, destroy_archive);
    if (!archive || !spi_own(archive)) return NULL;
    archive->positions = json_object();
    archive->texts = json_object();
    return archive->positions && archive->texts ? archive : sp_fail("archive_new: out of memory");
}

int spi_archive_position(const sp_archive *archive, const char *name) {
    const json_t *position = json_object_get(archive->positions, name);
    return position ? (int)json_integer_value(position) : -1;
}

// Takes over `value`, which may be NULL after a failure.
static bool put(json_t *table, const char *name, json_t *value) {
    // Jansson does not say which of the two it was.
    return json_object_set_new(table, name, value) == 0 || sp_fail("a name or text is not UTF-8, or memory ran out");
}

static bool add_tensor(sp_archive *archive, const char *name, sp_tensor *x) {
    if (!spi_present_archive(archive) || !spi_present(name, "the name") || !spi_present(x, "the tensor")) return false;
    if (strcmp(name, SPI_METADATA_KEY) == 0) return sp_fail("the name \"%s\" is reserved", name);
    if (spi_archive_position(archive, name) >= 0) return sp_fail("the name \"%s\" is used twice", name);
    sp_tensor *value = sp_detach(x);  // so that the archive keeps no graph alive
    if (!value || !spi_grow(&archive->tensors, archive->count, sizeof *archive->tensors) ||
        !put(archive->positions, name, json_integer(archive->count)))
        return false;
    sp_retain(value);
    const char *kept_name = json_object_iter_key(json_object_iter_at(archive->positions, name));
    archive->tensors[archive->count++] = (spi_named_tensor){kept_name, value};
    return true;
}

bool sp_archive_add(sp_archive *archive, const char *name, sp_tensor *x) {
    sp_scope scope = sp_scope_open_named("archive_add");
    bool added = add_tensor(archive, name, x);
    sp_scope_close(scope);
    return added;
}

bool sp_archive_has(const sp_archive *archive, const char *name) {
    return spi_present_archive(archive) && spi_present(name, "the name") && spi_archive_position(archive, name) >= 0;
}

sp_tensor *sp_archive_get(const sp_archive *archive, const char *name) {
    if (!spi_present_archive(archive) || !spi_present(name, "the name")) return NULL;
    int position = spi_archive_position(archive, name);
    return position >= 0 ? archive->tensors[position].value : sp_fail("archive_get: no tensor is named \"%s\"", name);
}

int sp_archive_count(const sp_archive *archive) { return spi_present_archive(archive) ? archive->count : 0; }

const char *sp_archive_name(const sp_archive *archive, int position) {
    if (!spi_present_archive(archive)) return NULL;
    if (position < 0 || position >= archive->count)
        return sp_fail("archive_name: position %d, but there are %d tensors", position, archive->count);
    return archive->tensors[position].name;
}

static bool set_text(sp_archive *archive, const char *name, const char *text) {
    if (!spi_present_archive(archive) || !spi_present(name, "the name") || !spi_present(text, "the text")) return false;
    if (strcmp(name, SPI_VERSION_KEY) == 0) return sp_fail("the name \"%s\" is reserved", name);
    return put(archive->texts, name, json_string(text));
}

bool sp_archive_set_text(sp_archive *archive, const char *name, const char *text) {
    sp_scope scope = sp_scope_open_named("archive_set_text");
    bool set = set_text(archive, name, text);
    sp_scope_close(scope);
    return set;
}

const char *sp_archive_text(const sp_archive *archive, const char *name) {
    if (!spi_present_archive(archive) || !spi_present(name, "the name")) return NULL;
    return json_string_value(json_object_get(archive->texts, name));
}
