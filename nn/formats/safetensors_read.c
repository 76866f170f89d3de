// Reading safetensors files. The whole header is checked against the file's size before any tensor is allocated.
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "nn/formats/archive.h"
#include "nn/formats/safetensors.h"
#include "tensor/tensor.h"

// ---- The header ----

typedef struct {
    const char *name;
    const spi_file_dtype *type;
    sp_shape shape;
    int64_t begin, end;
} stored_tensor;

// -1 on failure.
static int64_t read_header_length(const spi_input *input) {
    char start[8] = {0};
    if (!spi_read_bytes(input, 0, start, spi_min(input->size, sizeof start))) return -1;
    uint64_t length = 0;
    memcpy(&length, start, 8);
    const char *format = length > SPI_MAX_HEADER_BYTES ? spi_guess_format(start) : NULL;
    if (input->size < 8) {
        sp_fail("%" PRId64 " bytes are too few for a safetensors file", input->size);
    } else if (format) {
        sp_fail("no safetensors file: it starts like %s", format);
    } else if (length > SPI_MAX_HEADER_BYTES) {
        sp_fail("no safetensors file, or its header of %" PRIu64 " bytes is past the limit of 100 MB", length);
    } else if (length > (uint64_t)input->size - 8) {
        sp_fail("truncated: the header takes %" PRIu64 " bytes, but only %" PRId64 " follow", length, input->size - 8);
    }
    return sp_error() ? -1 : (int64_t)length;
}

typedef struct {
    const spi_input *input;
    int64_t offset, end;
} header_stream;

static size_t read_header_part(void *bytes, size_t room, void *context) {
    header_stream *stream = context;
    int64_t count = spi_min((int64_t)room, stream->end - stream->offset);
    if (!spi_read_bytes(stream->input, stream->offset, bytes, count)) return 0;
    stream->offset += count;
    return count;
}

// It is parsed as it is read, so a length that is damaged, or belongs to some other format, costs no memory.
json_t *spi_read_json(const spi_input *input, int64_t start, int64_t end, const char *what) {
    header_stream stream = {input, start, end};
    json_error_t error;
    json_t *header = json_load_callback(read_header_part, &stream, JSON_REJECT_DUPLICATES, &error);
    if (!header) return sp_fail("%s is bad JSON at byte %" PRId64 ": %s", what, start + error.position, error.text);
    if (json_is_object(header)) return header;
    json_decref(header);
    return sp_fail("%s is no JSON object", what);
}

int spi_json_start(const spi_input *input) {
    char start[3];
    return input->size >= 3 && spi_read_bytes(input, 0, start, 3) && memcmp(start, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
}

bool spi_take_metadata(sp_archive *archive, json_t *metadata) {
    if (!metadata || json_is_null(metadata)) return true;
    if (!json_is_object(metadata)) return sp_fail("the metadata is no JSON object");
    const char *name;
    json_t *value;
    json_object_foreach(metadata, name, value) {
        if (!json_is_string(value)) return sp_fail("the metadata's \"%.100s\" is no string", name);
    }
    const char *version = json_string_value(json_object_get(metadata, SPI_VERSION_KEY));
    if (version && strcmp(version, SPI_VERSION) != 0)
        return sp_fail("the file has format version \"%.20s\", and this library reads \"" SPI_VERSION "\"", version);
    json_decref(archive->texts);
    archive->texts = json_incref(metadata);
    return true;
}

// Whether `array` is a JSON array of at most `capacity` integers, none of them negative.
static bool take_sizes(const json_t *array, int64_t *sizes, size_t capacity) {
    if (!json_is_array(array) || json_array_size(array) > capacity) return false;
    for (size_t i = 0; i < json_array_size(array); i++) {
        const json_t *size = json_array_get(array, i);
        if (!json_is_integer(size) || json_integer_value(size) < 0) return false;
        sizes[i] = json_integer_value(size);
    }
    return true;
}

static bool parse_tensor(const json_t *entry, stored_tensor *tensor) {
    const char *dtype = json_string_value(json_object_get(entry, "dtype"));
    if (!dtype) return sp_fail("no \"dtype\" is given");
    tensor->type = SPI_FILE_DTYPES;
    while (tensor->type->bytes && strcmp(dtype, tensor->type->safetensors_name) != 0) tensor->type++;
    if (!tensor->type->bytes) return sp_fail("the dtype \"%.20s\" is not supported", dtype);

    const json_t *shape = json_object_get(entry, "shape");
    size_t ndim = json_array_size(shape);
    if (ndim > SP_MAX_AXES) return sp_fail("%zu axes, but at most %d are supported", ndim, SP_MAX_AXES);
    if (!take_sizes(shape, tensor->shape.size, ndim)) return sp_fail("\"shape\" is no list of sizes");
    tensor->shape.ndim = (int)ndim;
    int64_t count = spi_checked_numel(tensor->shape);
    if (count < 0) return false;

    const json_t *offsets = json_object_get(entry, "data_offsets");
    int64_t range[2] = {0};
    if (json_array_size(offsets) != 2 || !take_sizes(offsets, range, 2))
        return sp_fail("\"data_offsets\" is no pair of offsets");
    tensor->begin = range[0];
    tensor->end = range[1];
    if (tensor->end - tensor->begin != count * tensor->type->bytes)
        return sp_fail("%s %s takes %" PRId64 " bytes, but its offsets are %" PRId64 " and %" PRId64, dtype,
                       spi_shape_text(tensor->shape).text, count * tensor->type->bytes, range[0], range[1]);
    return true;
}

static int compare_offsets(const void *left, const void *right) {
    const stored_tensor *a = left, *b = right;
    return a->begin != b->begin ? (a->begin < b->begin ? -1 : 1) : strcmp(a->name, b->name);
}

// The sorted tensors must cover the data exactly. That also bounds the memory that a file can ask for.
static bool check_layout(const stored_tensor *tensors, size_t count, int64_t data_size) {
    int64_t covered = 0;
    const char *previous = "";
    for (const stored_tensor *tensor = tensors; tensor < tensors + count; tensor++) {
        if (tensor->end > data_size)
            return sp_fail("truncated: \"%.100s\" ends at byte %" PRId64 " of the data, which has %" PRId64,
                           tensor->name, tensor->end, data_size);
        if (tensor->begin == tensor->end) continue;
        if (tensor->begin < covered) return sp_fail("\"%.100s\" and \"%.100s\" overlap", previous, tensor->name);
        if (tensor->begin > covered)
            return sp_fail("%" PRId64 " bytes before \"%.100s\" belong to no tensor", tensor->begin - covered,
                           tensor->name);
        covered = tensor->end;
        previous = tensor->name;
    }
    return covered == data_size || sp_fail("the last %" PRId64 " bytes belong to no tensor", data_size - covered);
}

// ---- The data ----

static bool read_tensor(sp_archive *archive, const stored_tensor *tensor, const spi_input *input, int64_t data_start) {
    sp_scope scope = sp_scope_open_named(tensor->name);
    sp_tensor *x = spi_read_elements(input, data_start + tensor->begin, tensor->shape, tensor->type, false);
    bool done = sp_archive_add(archive, tensor->name, x);
    sp_scope_close(scope);
    return done;
}

// Lists and reads the tensors in the order of their data.
static bool read_tensors(sp_archive *archive, json_t *header, const spi_input *input, int64_t data_start,
                         int64_t data_size) {
    stored_tensor *tensors = spi_calloc(json_object_size(header), sizeof *tensors);
    if (!tensors) return false;
    size_t count = 0;
    bool ok = true;
    const char *name;
    json_t *entry;
    json_object_foreach(header, name, entry) {
        if (!ok || strcmp(name, SPI_METADATA_KEY) == 0) continue;
        sp_scope scope = sp_scope_open_named(name);
        tensors[count].name = name;
        ok = parse_tensor(entry, &tensors[count++]);
        sp_scope_close(scope);
    }
    qsort(tensors, count, sizeof *tensors, compare_offsets);
    ok = ok && check_layout(tensors, count, data_size);
    for (size_t i = 0; ok && i < count; i++) ok = read_tensor(archive, &tensors[i], input, data_start);
    free(tensors);
    return ok;
}

void *spi_safetensors_read(const spi_input *input) {
    int64_t length = read_header_length(input);
    json_t *header = length < 0 ? NULL : spi_read_json(input, 8, 8 + length, "the header");
    sp_archive *archive = sp_archive_new();
    bool ok = header && archive && spi_take_metadata(archive, json_object_get(header, SPI_METADATA_KEY)) &&
              read_tensors(archive, header, input, 8 + length, input->size - 8 - length);
    json_decref(header);
    return ok ? archive : NULL;
}
