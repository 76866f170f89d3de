// Writing safetensors files.
#include <stdlib.h>
#include <string.h>

#include "nn/formats/archive.h"
#include "nn/formats/safetensors.h"
#include "tensor/tensor.h"

// The archive's tensors with the widest dtypes first, which aligns each for readers that map the file.
static spi_named_tensor *file_order(const sp_archive *archive) {
    spi_named_tensor *tensors = spi_calloc(archive->count, sizeof *tensors), *next = tensors;
    for (size_t size = 8; tensors && size > 0; size /= 2) {
        for (int i = 0; i < archive->count; i++) {
            if (sp_dtype_size(sp_dtype_of(archive->tensors[i].value)) == size) *next++ = archive->tensors[i];
        }
    }
    return tensors;
}

static json_t *describe(const sp_tensor *x, json_int_t begin, json_int_t end) {
    json_t *shape = json_array();
    for (int axis = 0; axis < sp_ndim(x); axis++) {
        if (json_array_append_new(shape, json_integer(sp_size(x, axis))) != 0) {
            json_decref(shape);
            return NULL;
        }
    }
    return json_pack("{s:s, s:o, s:[I, I]}", "dtype", SPI_FILE_DTYPES[sp_dtype_of(x)].safetensors_name, "shape", shape,
                     "data_offsets", begin, end);
}

// The caller frees the text.
static char *header_text(const sp_archive *archive, const spi_named_tensor *tensors) {
    // transformers loads only files whose "format" it knows.
    json_t *header = json_pack("{s:{s:s, s:s}}", SPI_METADATA_KEY, "format", "pt", SPI_VERSION_KEY, SPI_VERSION);
    bool ok = header && json_object_update(json_object_get(header, SPI_METADATA_KEY), archive->texts) == 0;
    int64_t begin = 0, end = 0;
    for (int i = 0; ok && i < archive->count; i++, begin = end) {
        if (__builtin_add_overflow(begin, spi_bytes_of(tensors[i].value), &end)) sp_fail("the file's size overflows");
        ok = !sp_error() && json_object_set_new(header, tensors[i].name, describe(tensors[i].value, begin, end)) == 0;
    }
    char *text = ok ? json_dumps(header, JSON_COMPACT | JSON_PRESERVE_ORDER) : NULL;
    json_decref(header);
    return text ? text : sp_fail("out of memory");
}

static bool write_header(FILE *file, const char *text) {
    uint64_t length = strlen(text), padded = spi_round_up((int64_t)length, 8);
    if (padded > SPI_MAX_HEADER_BYTES) return sp_fail("names and texts take %zu bytes; the limit is 100 MB", length);
    return spi_write_bytes(file, &padded, 8) && spi_write_bytes(file, text, length) &&
           spi_write_bytes(file, "        ", padded - length);
}

bool spi_safetensors_write(FILE *file, const void *context) {
    const sp_archive *archive = context;
    spi_named_tensor *tensors = file_order(archive);
    char *text = tensors ? header_text(archive, tensors) : NULL;
    bool ok = text && write_header(file, text);
    for (int i = 0; ok && i < archive->count; i++) ok = spi_write_elements(file, tensors[i].value);
    free(text);
    free(tensors);
    return ok;
}
