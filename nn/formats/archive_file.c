// Which format an archive's file has: a load goes by its first bytes, and a save by its name.
#include <string.h>

#include "nn/formats/archive.h"
#include "nn/formats/npz.h"
#include "nn/formats/replace_file.h"
#include "nn/formats/safetensors.h"
#include "nn/formats/shards.h"
#include "tensor/tensor.h"

static bool ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

static void *read_any_format(const spi_input *input) {
    char start[256] = {0};
    if (!spi_read_bytes(input, 0, start, spi_min(input->size, sizeof start - 1))) return NULL;
    uint64_t header_length = 0;
    memcpy(&header_length, start, sizeof header_length);
    if (header_length <= SPI_MAX_HEADER_BYTES && input->size >= 8) return spi_safetensors_read(input);
    if (memcmp(start, "PK\3\4", 4) == 0 || memcmp(start, "PK\5\6", 4) == 0) return spi_npz_read(input);
    const char *text = start + spi_json_start(input);
    const bool is_index = text[strspn(text, " \t\r\n")] == '{' || ends_with(input->path, ".json");  // or a damaged one
    return is_index ? spi_shards_read(input) : spi_safetensors_read(input);
}

sp_archive *sp_archive_load_with(const char *path, sp_load_options options) {
    return spi_read_file(path, options, read_any_format);
}

sp_archive *sp_archive_load(const char *path) { return sp_archive_load_with(path, sp_load_options_defaults()); }

sp_save_options sp_save_options_defaults(void) { return (sp_save_options){.compress = false}; }

bool sp_archive_save_with(const sp_archive *archive, const char *path, sp_save_options options) {
    // Synchronising reports a bad index that the GPU met earlier, while the old file is still there.
    if (!spi_present_archive(archive) || !spi_present(path, "the path") || !sp_synchronize()) return false;
    sp_scope scope = sp_scope_open_named(path);
    const bool is_npz = ends_with(path, ".npz");
    if (options.compress && !is_npz) sp_fail("only a file whose name ends in .npz can be compressed");
    if (ends_with(path, ".index.json")) sp_fail("shards are read but not written: save one .safetensors file");
    bool saved = !sp_error() && (is_npz ? spi_npz_save(archive, path, options.compress)
                                        : spi_replace_file(path, spi_safetensors_write, archive));
    sp_scope_close(scope);
    return saved;
}

bool sp_archive_save(const sp_archive *archive, const char *path) {
    return sp_archive_save_with(archive, path, sp_save_options_defaults());
}
