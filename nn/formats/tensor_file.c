#include "nn/formats/tensor_file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "spool_ops.h"
#include "tensor/tensor.h"

// ---- Elements ----

const spi_file_dtype SPI_FILE_DTYPES[] = {
    {"F32", "f4", 4, SP_F32, .encoding = SPI_AS_IS},
    {"F64", "f8", 8, SP_F64, .encoding = SPI_AS_IS},
    {"BF16", "", 2, SP_BF16, .encoding = SPI_AS_IS},
    {"I32", "i4", 4, SP_I32, .encoding = SPI_AS_IS},
    {"I64", "i8", 8, SP_I64, .encoding = SPI_AS_IS},
    {"BOOL", "b1", 1, SP_BOOL, .encoding = SPI_FLAG},
    {"F16", "f2", 2, SP_F32, SPI_SMALL_FLOAT, .fraction_bits = 10},
    {"U8", "u1", 1, SP_I32, .encoding = SPI_UNSIGNED},
    {"I8", "i1", 1, SP_I32, .encoding = SPI_SIGNED},
    {"I16", "i2", 2, SP_I32, .encoding = SPI_SIGNED},
    {"U16", "u2", 2, SP_I32, .encoding = SPI_UNSIGNED},
    {"U32", "u4", 4, SP_I64, .encoding = SPI_UNSIGNED},
    {"U64", "u8", 8, SP_I64, .encoding = SPI_UNSIGNED},
    {"F8_E5M2", "", 1, SP_F32, SPI_SMALL_FLOAT, .fraction_bits = 2},
    {"F8_E4M3", "", 1, SP_F32, SPI_SMALL_FLOAT, .fraction_bits = 3, .lacks_infinity = true},
    {0},
};

static float widen_float(uint32_t bits, const spi_file_dtype *type) {
    int sign_bit = 8 * type->bytes - 1, top_exponent = (1 << (sign_bit - type->fraction_bits)) - 1;
    int one = 1 << type->fraction_bits;
    int exponent = (int)(bits >> type->fraction_bits) & top_exponent, fraction = (int)bits & (one - 1);
    // Exponent 0 has no leading one, and the scale of exponent 1.
    int shift = (exponent ? exponent : 1) - top_exponent / 2 - type->fraction_bits + 24;  // 2^-24 is the least f16
    float value = (float)(exponent ? one + fraction : fraction) * (float)(INT64_C(1) << shift) * 0x1p-24F;
    if (exponent == top_exponent && !type->lacks_infinity) value = fraction ? NAN : INFINITY;
    if (exponent == top_exponent && fraction == one - 1) value = NAN;
    return bits >> sign_bit ? -value : value;
}

// Turns the file's elements, which lie at the start of `data`, into the tensor's. Those are no narrower, so going
// from the last to the first overwrites nothing that is still unread.
static bool widen(char *data, int64_t count, const spi_file_dtype *type) {
    size_t size = sp_dtype_size(type->dtype);
    int spare_bits = 64 - 8 * type->bytes;
    for (int64_t i = count - 1; i >= 0; i--) {
        uint64_t bits = 0;
        for (int byte = 0; byte < type->bytes; byte++)
            bits |= (uint64_t)(unsigned char)data[i * type->bytes + byte] << 8 * byte;
        if (type->encoding == SPI_SMALL_FLOAT) {
            float value = widen_float((uint32_t)bits, type);
            memcpy(data + i * sizeof value, &value, sizeof value);
            continue;
        }
        if (type->encoding == SPI_UNSIGNED && bits > INT64_MAX) return sp_fail("%" PRIu64 " does not fit in i64", bits);
        if (type->encoding == SPI_SIGNED) bits = (int64_t)(bits << spare_bits) >> spare_bits;
        if (type->encoding == SPI_FLAG) bits = bits != 0;
        memcpy(data + i * size, &bits, size);
    }
    return true;
}

static void reverse_bytes(char *data, int64_t count, int size) {
    for (char *element = data; element < data + count * size; element += size) {
        for (char *low = element, *high = element + size - 1; low < high; low++, high--) {
            char byte = *low;
            *low = *high;
            *high = byte;
        }
    }
}

// ---- Reading ----

static FILE *open_regular_file(const char *path) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // opening a pipe would wait for a writer
    if (descriptor < 0) return sp_fail("%s", strerror(errno));
    struct stat status;
    if (fstat(descriptor, &status) == 0 && !S_ISREG(status.st_mode)) {
        sp_fail("%s", S_ISDIR(status.st_mode) ? "a directory, not a file" : "not a regular file");
    } else {
        FILE *file = fdopen(descriptor, "rb");
        if (file) return file;
        sp_fail("%s", strerror(errno));
    }
    close(descriptor);
    return NULL;
}

static bool read_at(void *file, int64_t offset, void *bytes, size_t count) {
    if (fseeko(file, offset, SEEK_SET) == 0 && fread(bytes, 1, count, file) == count) return true;
    return sp_fail("%s", feof(file) ? "the file shrank while it was read" : strerror(errno));
}

sp_load_options sp_load_options_defaults(void) { return (sp_load_options){.keep_dtypes = false}; }

void *spi_read_stream(FILE *file, const char *path, sp_load_options options, spi_reader *read) {
    int64_t size = fseeko(file, 0, SEEK_END) == 0 ? ftello(file) : -1;
    if (size < 0) return sp_fail("%s", strerror(errno));
    return read(&(spi_input){size, read_at, file, .options = options, .path = path});
}

void *spi_read_file(const char *path, sp_load_options options, spi_reader *read) {
    if (!spi_present(path, "the path")) return NULL;
    sp_scope scope = sp_scope_open_named(path);
    FILE *file = !sp_error() && spi_check_outside_step("reading a file") ? open_regular_file(path) : NULL;
    const bool was_bypassing = spi_bypass_cache(true);
    void *object = file ? spi_read_stream(file, path, options, read) : NULL;
    spi_bypass_cache(was_bypassing);
    if (file) fclose(file);
    sp_keep(object);
    sp_scope_close(scope);
    return sp_error() ? NULL : object;
}

sp_tensor *spi_read_elements(const spi_input *input, int64_t offset, sp_shape shape, const spi_file_dtype *type,
                             bool big_endian) {
    const sp_dtype own = (sp_dtype)(type - SPI_FILE_DTYPES);
    const bool is_kept = input->options.keep_dtypes && (own == SP_F16 || own == SP_U8);
    sp_scope scope = sp_scope_open();
    sp_use_device(SP_CPU);
    sp_tensor *x = sp_empty(shape, is_kept ? own : type->dtype);
    char *data = spi_host_data(x);
    if (data && spi_read_bytes(input, offset, data, sp_numel(x) * type->bytes)) {
        if (big_endian) reverse_bytes(data, sp_numel(x), type->bytes);
        if (type->encoding != SPI_AS_IS && !is_kept) widen(data, sp_numel(x), type);
    }
    return sp_scope_return(scope, x);
}

const char *spi_guess_format(const char start[8]) {
    static const char *const formats[][2] = {
        {"PK\3\4", "a zip file, as torch.save and numpy.savez write"},
        {"\x80\x02", "a pickle, as old versions of torch.save write"},
        {"\x80\x04", "a pickle"},
        {"\x80\x05", "a pickle"},
        {"\x93NUMPY", "a .npy file"},
        {"\x89HDF", "an HDF5 file"},
        {"GGUF", "a GGUF file"},
        {"\x1f\x8b", "a gzip file"},
        {"version ", "a Git LFS pointer, whose data was not fetched"},
        {"<!", "a web page"},
        {"<html", "a web page"},
    };
    for (size_t i = 0; i < sizeof formats / sizeof *formats; i++) {
        if (strncmp(start, formats[i][0], strlen(formats[i][0])) == 0) return formats[i][1];
    }
    return NULL;
}

// ---- Writing ----

bool spi_write_bytes(FILE *file, const void *bytes, size_t count) {
    return fwrite(bytes, 1, count, file) == count || sp_fail("%s", strerror(errno));
}

bool spi_write_elements(FILE *file, sp_tensor *x) {
    sp_scope scope = sp_scope_open();
    const void *data = sp_data(sp_contiguous(sp_to_device(sp_detach(x), SP_CPU)));
    bool written = data && spi_write_bytes(file, data, spi_bytes_of(x));
    sp_scope_close(scope);
    return written;
}
