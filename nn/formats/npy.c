// Reading and writing .npy files. The header is checked against the file's size before the tensor is allocated.
#include "nn/formats/npy.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "nn/formats/replace_file.h"
#include "spool_ops.h"
#include "tensor/tensor.h"

#define MAGIC "\x93NUMPY"
enum { MAGIC_BYTES = 6, MAX_HEADER_BYTES = 1000 * 1000, HEADER_ALIGNMENT = 64 };

typedef struct {
    const spi_file_dtype *type;
    bool big_endian, fortran_order;
    sp_shape shape;
} description;

// ---- Parsing the header: each of these moves *at past what it takes ----

static bool take(const char **at, const char *word) {
    *at += strspn(*at, " \t\r\n");
    if (strncmp(*at, word, strlen(word)) != 0) return false;
    *at += strlen(word);
    return true;
}

enum { MAX_STRING = 32 };

static bool take_string(const char **at, char text[MAX_STRING]) {
    take(at, "u");  // as Python 2 wrote some
    if (!take(at, "'") && !take(at, "\"")) return false;
    char quote = (*at)[-1];
    int length = 0;
    while (length < MAX_STRING - 1 && **at >= ' ' && **at <= '~' && **at != quote) text[length++] = *(*at)++;
    text[length] = '\0';
    return **at == quote && take(at, (char[]){quote, '\0'});
}

// What NumPy keeps under this letter of a dtype.
static const char *kind_of(char letter) {
    if (letter == 'O') return "Python objects";
    if (letter == 'U' || letter == 'S') return "strings";
    if (letter == 'M' || letter == 'm') return "times";
    if (letter == 'V') return "raw bytes";
    return letter == 'c' ? "complex numbers" : "elements";
}

static bool take_dtype(const char **at, description *array) {
    if (take(at, "[")) return sp_fail("an array of records is not supported: save its columns as a plain array");
    char text[MAX_STRING];
    if (!take_string(at, text) || !text[0]) return false;
    const char *name = text + (strchr("<>|=", text[0]) != NULL);
    array->big_endian = text[0] == '>';
    for (array->type = SPI_FILE_DTYPES; array->type->bytes; array->type++) {
        if (*name && strcmp(name, array->type->npy_name) == 0) return true;
    }
    return sp_fail("%s of dtype '%s' are not supported: convert them with astype, to float32 or int64", kind_of(*name),
                   text);
}

static bool take_order(const char **at, description *array) {
    array->fortran_order = take(at, "True");
    return array->fortran_order || take(at, "False");
}

static bool take_shape(const char **at, description *array) {
    if (!take(at, "(")) return false;
    int ndim = 0;
    for (bool more = true; !take(at, ")"); more = take(at, ","), ndim++) {
        if (!more || **at < '0' || **at > '9') return false;
        char *end = NULL;
        int64_t size = strtoll(*at, &end, 10);  // INT64_MAX for anything larger, which no shape may hold
        if (ndim < SP_MAX_AXES) array->shape.size[ndim] = size;
        *at = end + (*end == 'L');  // Python 2 again
    }
    array->shape.ndim = ndim;
    return ndim <= SP_MAX_AXES || sp_fail("%d axes, but at most %d are supported", ndim, SP_MAX_AXES);
}

static bool take_dict(const char **at, description *array) {
    static const struct {
        const char *key;
        bool (*take_value)(const char **at, description *array);
    } entries[] = {{"descr", take_dtype}, {"fortran_order", take_order}, {"shape", take_shape}};
    enum { ENTRIES = sizeof entries / sizeof *entries };
    bool seen[ENTRIES] = {false};
    if (!take(at, "{")) return false;
    for (bool more = true; !take(at, "}"); more = take(at, ",")) {
        char key[MAX_STRING];
        if (!more || !take_string(at, key) || !take(at, ":")) return false;
        int i = 0;
        while (i < ENTRIES && strcmp(key, entries[i].key) != 0) i++;
        if (i == ENTRIES || seen[i]) return sp_fail("the header has an unknown or repeated key '%s'", key);
        seen[i] = true;
        if (!entries[i].take_value(at, array)) return false;
    }
    for (int i = 0; i < ENTRIES; i++) {
        if (!seen[i]) return sp_fail("the header has no '%s'", entries[i].key);
    }
    return take(at, "");
}

// ---- Reading ----

// Finds where the header starts and ends.
static bool locate_header(const spi_input *input, int64_t *start, int64_t *end) {
    unsigned char prefix[12] = {0};  // version 1 has only 10 of them
    if (!spi_read_bytes(input, 0, prefix, spi_min(input->size, 10))) return false;
    if (memcmp(prefix, MAGIC, spi_min(input->size, MAGIC_BYTES)) != 0) {
        const char *format = memcmp(prefix + 4, "\0\0\0\0{", 5) == 0 ? "a safetensors file"  //
                                                                     : spi_guess_format((const char *)prefix);
        return format ? sp_fail("no .npy file: it starts like %s", format)
                      : sp_fail("no .npy file, as numpy.save writes");
    }
    if (input->size < (int64_t)sizeof prefix)
        return sp_fail("%" PRId64 " bytes are too few for a .npy file", input->size);
    int major = prefix[MAGIC_BYTES], minor = prefix[MAGIC_BYTES + 1];
    if (major < 1 || major > 3 || minor)
        return sp_fail("the file has .npy version %d.%d, and this library reads 1.0, 2.0 and 3.0", major, minor);
    int64_t length = 0;
    *start = major == 1 ? 10 : 12;
    if (major > 1 && !spi_read_bytes(input, 10, prefix + 10, 2)) return false;
    memcpy(&length, prefix + 8, *start - 8);
    *end = *start + length;
    if (length > MAX_HEADER_BYTES) return sp_fail("the header of %" PRId64 " bytes is past the limit of 1 MB", length);
    return *end <= input->size || sp_fail("truncated: the header takes %" PRId64 " bytes, but only %" PRId64 " follow",
                                          length, input->size - *start);
}

static bool read_header(const spi_input *input, int64_t start, int64_t end, description *array) {
    char *text = spi_calloc(end - start + 1, 1);
    const char *at = text;
    bool ok =
        text && spi_read_bytes(input, start, text, end - start) && take_dict(&at, array) && at - text == end - start;
    if (!ok) sp_fail("the header is damaged at byte %" PRId64, start + (at - text));
    free(text);
    return ok;
}

static bool check_size(const spi_input *input, const description *array, int64_t start) {
    int64_t count = spi_checked_numel(array->shape), bytes = count * array->type->bytes, present = input->size - start;
    if (count < 0 || bytes == present) return count >= 0;
    char next[MAGIC_BYTES];
    if (!input->is_sequential && present - MAGIC_BYTES > bytes &&
        spi_read_bytes(input, start + bytes, next, MAGIC_BYTES) && memcmp(next, MAGIC, MAGIC_BYTES) == 0)
        return sp_fail("the file holds several arrays: save each in a file of its own");
    return sp_fail("%s: %s %s takes %" PRId64 " bytes, but %" PRId64 " follow the header",
                   bytes > present ? "truncated" : "too long", array->type->npy_name, spi_shape_text(array->shape).text,
                   bytes, present);
}

void *spi_npy_read(const spi_input *input) {
    int64_t header_start = 0, data_start = 0;
    description array = {0};
    if (!locate_header(input, &header_start, &data_start) || !read_header(input, header_start, data_start, &array) ||
        !check_size(input, &array, data_start))
        return NULL;
    if (!array.fortran_order) return spi_read_elements(input, data_start, array.shape, array.type, array.big_endian);

    // Column-major is row-major with the axes reversed.
    sp_shape reversed = array.shape, axes = array.shape;
    for (int axis = 0; axis < axes.ndim; axis++) {
        axes.size[axis] = axes.ndim - 1 - axis;
        reversed.size[axis] = array.shape.size[axes.size[axis]];
    }
    return sp_contiguous(
        sp_permute(spi_read_elements(input, data_start, reversed, array.type, array.big_endian), axes));
}

sp_tensor *sp_npy_load_with(const char *path, sp_load_options options) {
    return spi_read_file(path, options, spi_npy_read);
}

sp_tensor *sp_npy_load(const char *path) { return sp_npy_load_with(path, sp_load_options_defaults()); }

// ---- Writing ----

sp_tensor *spi_for_npy(sp_tensor *x) { return sp_dtype_of(x) == SP_BF16 ? sp_cast(sp_detach(x), SP_F32) : x; }

const spi_text *spi_npy_header(const sp_tensor *x) {
    const spi_file_dtype *type = &SPI_FILE_DTYPES[sp_dtype_of(x)];
    spi_text *header = spi_text_new();
    spi_text_append(header, "%-10s", MAGIC);  // with room for the version and the length
    spi_text_append(header, "{'descr': '%c%s', 'fortran_order': False, 'shape': (", type->bytes == 1 ? '|' : '<',
                    type->npy_name);
    for (int axis = 0; axis < sp_ndim(x); axis++)
        spi_text_append(header, "%s%" PRId64, axis ? ", " : "", sp_size(x, axis));
    spi_text_append(header, "%s), }", sp_ndim(x) == 1 ? "," : "");
    if (sp_error()) return NULL;
    // Padded so that the elements are aligned for readers that map the file.
    const int64_t end = spi_round_up((int64_t)header->length + 1, HEADER_ALIGNMENT);
    spi_text_append(header, "%*s", (int)(end - header->length), "\n");
    memcpy(header->characters + MAGIC_BYTES, (const uint16_t[]){1, (uint16_t)(end - 10)}, 4);
    return sp_error() ? NULL : header;
}

static bool write_array(FILE *file, const void *context) {
    sp_tensor *x = *(sp_tensor *const *)context;
    const spi_text *header = spi_npy_header(x);
    return header && spi_write_bytes(file, header->characters, header->length) && spi_write_elements(file, x);
}

bool sp_npy_save(sp_tensor *x, const char *path) {
    // Synchronising reports a bad index that the GPU met earlier, while the old file is still there.
    if (!spi_present(x, "the tensor") || !spi_present(path, "the path") || !sp_synchronize()) return false;
    sp_scope scope = sp_scope_open_named(path);
    x = spi_for_npy(x);
    bool saved = !sp_error() && spi_replace_file(path, write_array, &x);
    sp_scope_close(scope);
    return saved;
}
