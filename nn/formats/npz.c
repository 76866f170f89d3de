// Archives to and from the members of a .npz file.
#include "nn/formats/npz.h"

#include <stdlib.h>
#include <string.h>

#include "nn/formats/archive.h"
#include "nn/formats/npy.h"
#include "nn/formats/replace_file.h"
#include "nn/formats/safetensors.h"
#include "nn/formats/zip_file.h"
#include "tensor/tensor.h"

#define SUFFIX ".npy"

// ---- Reading ----

static bool read_texts(sp_archive *archive, const spi_input *member) {
    if (member->size > SPI_MAX_HEADER_BYTES) return sp_fail("the metadata is past the limit of 100 MB");
    json_t *texts = spi_read_json(member, 0, member->size, "the metadata");
    bool taken = texts && spi_take_metadata(archive, texts);
    json_decref(texts);
    return taken;
}

static bool read_member(const char *name, const spi_input *member, void *archive) {
    if (strcmp(name, SPI_METADATA_KEY) == 0) return read_texts(archive, member);
    int stem = (int)strlen(name) - (int)strlen(SUFFIX);
    if (stem < 0 || strcmp(name + stem, SUFFIX) != 0) {
        return sp_fail("%s", strstr(name, "data.pkl")
                                 ? "a pickle in a zip file, as torch.save writes: save as safetensors"
                                 : "a .npz file has only arrays, whose names end in .npy");
    }
    spi_text *key = spi_text_new();
    spi_text_append(key, "%.*s", stem, name);
    return sp_archive_add(archive, spi_text_result(key), spi_npy_read(member));
}

void *spi_npz_read(const spi_input *input) {
    sp_archive *archive = sp_archive_new();
    return archive && spi_zip_read(input, read_member, archive) ? archive : NULL;
}

// ---- Writing ----

// Its parts belong to the current scope.
static spi_zip_member member_for(spi_named_tensor tensor) {
    sp_tensor *x = sp_contiguous(sp_to_device(spi_for_npy(tensor.value), SP_CPU));
    const spi_text *header = x ? spi_npy_header(x) : NULL;
    if (!header) return (spi_zip_member){0};
    return (spi_zip_member){
        spi_prefixed(tensor.name, SUFFIX), {header->characters, spi_host_data(x)}, {header->length, spi_bytes_of(x)}};
}

bool spi_npz_save(const sp_archive *archive, const char *path, bool compress) {
    spi_zip_member *members = spi_calloc((size_t)archive->count + 1, sizeof *members);
    if (!members) return false;
    spi_zip_contents contents = {members, 0, compress};
    const bool was_bypassing = spi_bypass_cache(true);  // the copies may be as large as the archive
    for (int i = 0; i < archive->count && !sp_error(); i++) members[contents.count++] = member_for(archive->tensors[i]);
    spi_bypass_cache(was_bypassing);
    char *texts = json_dumps(archive->texts, JSON_COMPACT | JSON_PRESERVE_ORDER);
    if (!texts) sp_fail("out of host memory");
    if (texts && strlen(texts) > SPI_MAX_HEADER_BYTES) sp_fail("the texts are past the limit of 100 MB");
    if (texts && json_object_size(archive->texts))
        members[contents.count++] = (spi_zip_member){SPI_METADATA_KEY, {texts, ""}, {strlen(texts), 0}};
    bool saved = !sp_error() && spi_replace_file(path, spi_zip_write, &contents);
    free(texts);
    free(members);
    return saved;
}
