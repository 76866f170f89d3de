// The file format: what is read, what is refused, and how a file is replaced.
#include "nn/formats/safetensors.h"

#include <locale.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/support/scratch.h"
#include "tests/support/support.h"

enum { CAPACITY = 4096 };

static size_t make_file(char bytes[CAPACITY], const char *header, const void *data, size_t data_size) {
    uint64_t length = strlen(header);
    memcpy(bytes, &length, 8);
    // Headers are written here with single quotes.
    for (size_t i = 0; i < length; i++) bytes[8 + i] = (char)(header[i] == '\'' ? '"' : header[i]);
    memcpy(bytes + 8 + length, data, data_size);
    return 8 + length + data_size;
}

static sp_archive *read_memory(char *bytes, size_t size) {
    FILE *file = fmemopen(bytes, size, "rb");
    ck_assert_ptr_nonnull(file);
    sp_archive *archive = spi_read_stream(file, NULL, sp_load_options_defaults(), spi_safetensors_read);
    fclose(file);
    return archive;
}

static sp_archive *parse(const char *header, const void *data, size_t data_size) {
    char bytes[CAPACITY];
    return read_memory(bytes, make_file(bytes, header, data, data_size));
}

static void write_file(const char *path, const void *bytes, size_t size) {
    FILE *file = fopen(path, "wb");
    ck_assert(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
}

// ---- Reading ----

static const struct {
    const char *name, *bytes;
    int size, count;
    sp_dtype dtype;
    double values[6];
} ENCODINGS[] = {
    {"F64", "\0\0\0\0\0\0\xf8\xbf", 8, 1, SP_F64, {-1.5}},
    {"F32", "\0\0\xc0\x3f\0\0\x80\xff", 8, 2, SP_F32, {1.5, -INFINITY}},
    {"BF16", "\x89\x47\xc0\xbf", 4, 2, SP_BF16, {70144, -1.5}},
    {"F16", "\0\xbe\xff\x7b\0\x7c\x01\x7e", 8, 4, SP_F32, {-1.5, 65504, INFINITY, NAN}},
    {"F16", "\x01\0\xff\x03\0\x04\0\0", 8, 4, SP_F32, {0x1p-24, 0x3ffp-24, 0x1p-14, 0}},
    {"F8_E5M2", "\xbe\x7b\x01\xfc\x7d", 5, 5, SP_F32, {-1.5, 57344, 0x1p-16, -INFINITY, NAN}},
    {"F8_E4M3", "\xbc\x7e\x01\x78\x7f", 5, 5, SP_F32, {-1.5, 448, 0x1p-9, 256, NAN}},
    {"I64", "\xfe\xff\xff\xff\xff\xff\xff\xff", 8, 1, SP_I64, {-2}},
    {"I32", "\0\0\0\x80\x07\0\0\0", 8, 2, SP_I32, {INT32_MIN, 7}},
    {"I16", "\0\x80\x07\0", 4, 2, SP_I32, {-32768, 7}},
    {"I8", "\x80\x7f\xff", 3, 3, SP_I32, {-128, 127, -1}},
    {"U8", "\xff\x01\x80", 3, 3, SP_I32, {255, 1, 128}},
    {"U16", "\xff\xff\x01\0", 4, 2, SP_I32, {65535, 1}},
    {"U32", "\xff\xff\xff\xff\x01\0\0\0", 8, 2, SP_I64, {4294967295, 1}},
    {"U64", "\0\0\0\0\0\0\0\x40", 8, 1, SP_I64, {0x1p62}},
    {"BOOL", "\x01\0\xfe", 3, 3, SP_BOOL, {1, 0, 1}},
};

START_TEST(reads_each_dtype) {
    char header[200];
    snprintf(header, sizeof header, "{'t':{'dtype':'%s','shape':[%d],'data_offsets':[0,%d]}}", ENCODINGS[_i].name,
             ENCODINGS[_i].count, ENCODINGS[_i].size);
    sp_tensor *x = sp_archive_get(parse(header, ENCODINGS[_i].bytes, ENCODINGS[_i].size), "t");
    assert_close(x, sp_from_array(ENCODINGS[_i].values, SP_SHAPE(ENCODINGS[_i].count), SP_F64), 0);
    ck_assert_int_eq(sp_dtype_of(x), ENCODINGS[_i].dtype);
    ck_assert_int_eq(sp_device_of(x), SP_CPU);
}
END_TEST

// Out of order, unaligned, and with all that is optional.
static const char *const UNTIDY_HEADER =
    "{ 'caf\\u00e9': {'shape': [], 'data_offsets': [3, 11], 'dtype': 'F64', 'extra': 1},\n"
    "  'none': {'dtype': 'F32', 'shape': [2, 0], 'data_offsets': [3, 3]},\n"
    "  '__metadata__': {'note': 'two\\nlines', 'spool_format': '1'},\n"
    "  '': {'dtype': 'F16', 'shape': [1, 1, 1, 1, 1, 1, 1, 1], 'data_offsets': [1, 3]},\n"
    "  'flag': {'dtype': 'BOOL', 'shape': [1], 'data_offsets': [0, 1]} }  ";
static const char UNTIDY_DATA[11] = {1, 0, 0x40, 0, 0, 0, 0, 0, 0, (char)0xf8, 0x3f};

START_TEST(reads_untidy_files) {
    sp_archive *archive = parse(UNTIDY_HEADER, UNTIDY_DATA, sizeof UNTIDY_DATA);
    assert_close(sp_archive_get(archive, "caf\xc3\xa9"), VALUES(SP_NO_AXES, 1.5), 0);
    assert_close(sp_archive_get(archive, "none"), sp_zeros(SP_SHAPE(2, 0)), 0);
    assert_close(sp_archive_get(archive, ""), VALUES(SP_SHAPE(1, 1, 1, 1, 1, 1, 1, 1), 2), 0);
    assert_close(sp_archive_get(archive, "flag"), VALUES(SP_SHAPE(1), 1), 0);
    ck_assert_int_eq(sp_archive_count(archive), 4);
    ck_assert_str_eq(sp_archive_text(archive, "note"), "two\nlines");
    ck_assert_ptr_null(sp_archive_text(archive, "format"));

    ck_assert_int_eq(sp_archive_count(parse("{}", "", 0)), 0);
    ck_assert_int_eq(sp_archive_count(parse("{'__metadata__':null}", "", 0)), 0);
}
END_TEST

#define ENTRY(name, dtype, shape, offsets) \
    "'" name "':{'dtype':'" dtype "','shape':" shape ",'data_offsets':" offsets "}"
#define ONE(dtype, shape, offsets) "{" ENTRY("t", dtype, shape, offsets) "}"

// Each header is followed by 8 bytes of data.
static const char *const BAD_HEADERS[][2] = {
    {"", "bad JSON"},
    {"{'t':", "bad JSON at byte 13"},
    {"{} x", "bad JSON"},
    {"{'\xff':1}", "bad JSON"},
    {"[]", "no JSON object"},
    {"{}", "the last 8 bytes belong to no tensor"},
    {"{'t':3}", "t: no \"dtype\""},
    {"{'__metadata__':[]}", "metadata is no JSON object"},
    {"{'__metadata__':{'step':3}}", "\"step\" is no string"},
    {"{'__metadata__':{'spool_format':'2'}}", "format version \"2\""},
    {ONE("C64", "[1]", "[0,8]"), "t: the dtype \"C64\" is not supported"},
    {ONE("F64", "1", "[0,8]"), "\"shape\""},
    {ONE("F64", "[-1]", "[0,8]"), "\"shape\""},
    {ONE("F64", "[1.0]", "[0,8]"), "\"shape\""},
    {ONE("F64", "[1,1,1,1,1,1,1,1,1]", "[0,8]"), "9 axes"},
    {ONE("F64", "[4294967296,4294967296]", "[0,0]"), "overflows"},
    {ONE("F64", "[2305843009213693953]", "[0,8]"), "overflows"},
    {ONE("F64", "[18446744073709551617]", "[0,8]"), "too big"},
    {ONE("F64", "[1]", "[0]"), "\"data_offsets\""},
    {ONE("F64", "[1]", "[0,8,8]"), "\"data_offsets\""},
    {ONE("F64", "[1]", "[-8,0]"), "\"data_offsets\""},
    {ONE("F64", "[1]", "[8,0]"), "offsets are 8 and 0"},
    {ONE("F32", "[3]", "[0,8]"), "F32 [3] takes 12 bytes"},
    {ONE("U8", "[1000000000000]", "[0,1000000000000]"), "truncated: \"t\" ends at byte 1000000000000"},
    {ONE("F32", "[0]", "[9,9]"), "truncated"},
    {ONE("F32", "[1]", "[4,8]"), "4 bytes before \"t\""},
    {ONE("U64", "[1]", "[0,8]"), "does not fit in i64"},
    {"{" ENTRY("a", "F64", "[]", "[0,8]") "," ENTRY("b", "F32", "[]", "[4,8]") "}", "\"a\" and \"b\" overlap"},
    {"{" ENTRY("a", "F32", "[]", "[0,4]") "," ENTRY("a", "F32", "[]", "[4,8]") "}", "duplicate"},
};

START_TEST(refuses_a_bad_header) {
    sp_reset_peak_bytes(SP_CPU);
    assert_refused(parse(BAD_HEADERS[_i][0], "\xff\xff\xff\xff\xff\xff\xff\xff", 8), BAD_HEADERS[_i][1]);
    ck_assert_uint_lt(sp_peak_bytes(SP_CPU), 1000);
}
END_TEST

START_TEST(refuses_every_truncation_and_survives_every_changed_byte) {
    char bytes[CAPACITY];
    size_t size = make_file(bytes, UNTIDY_HEADER, UNTIDY_DATA, sizeof UNTIDY_DATA);
    for (size_t kept = 1; kept < size; kept++)
        assert_refused(read_memory(bytes, kept), kept < 8 ? "too few" : "truncated");
    for (size_t i = 0; i < size; i++) {
        char original = bytes[i];
        for (const char *other = "09-\"[]{},\xff"; *other; other++) {
            bytes[i] = *other;
            sp_scope scope = sp_scope_open();
            sp_archive *archive = read_memory(bytes, size);
            ck_assert(archive ? sp_archive_count(archive) == 4 : sp_error() != NULL);
            sp_scope_close(scope);
            sp_clear_error();
        }
        bytes[i] = original;
    }
}
END_TEST

START_TEST(names_the_file_and_the_cause) {
    const char *path = scratch_path("weights.pt");
    assert_refused(sp_archive_load(path), "weights.pt: No such file");
    assert_refused(sp_archive_load(scratch_path("")), "a directory");
    write_file(path, "", 0);
    assert_refused(sp_archive_load(path), "weights.pt: 0 bytes are too few");
    write_file(path, "PK\3\4\0\0\x08\x08\0\0", 10);
    assert_refused(sp_archive_load(path), "torch.save");
    write_file(path, "version https", 13);
    assert_refused(sp_archive_load(path), "Git LFS pointer");
    write_file(path, &(uint64_t){SPI_MAX_HEADER_BYTES + 1}, 8);
    ck_assert_int_eq(truncate(path, 2L * SPI_MAX_HEADER_BYTES), 0);
    assert_refused(sp_archive_load(path), "100 MB");
    ck_assert_int_eq(mkfifo(scratch_path("pipe"), 0600), 0);
    assert_refused(sp_archive_load(scratch_path("pipe")), "not a regular file");
    assert_refused(sp_archive_save(sp_archive_new(), scratch_path("pipe")), "not a regular file");
}
END_TEST

// ---- Writing ----

static sp_archive *archive_of(double value, int64_t count) {
    sp_archive *archive = sp_archive_new();
    sp_archive_add(archive, "x", sp_full(SP_SHAPE(count), value, SP_F32));
    return archive;
}

static double saved_value(const char *path) { return sp_item(sp_archive_get(sp_archive_load(path), "x")); }

static void check_written_bytes(void) {
    sp_archive *archive = sp_archive_new();
    sp_archive_add(archive, "on", sp_full(SP_SHAPE(1), 1, SP_BOOL));
    sp_archive_add(archive, "w", sp_transpose(sp_cast(VALUES(SP_SHAPE(2, 2), 1.5, 2, -2, 0), SP_BF16), 0, 1));
    sp_archive_set_text(archive, "rate", "0.5");
    ck_assert(sp_archive_save(archive, scratch_path("a")));
    char got[CAPACITY], want[CAPACITY];
    size_t size = make_file(want,
                            "{'__metadata__':{'format':'pt','spool_format':'1','rate':'0.5'},"
                            "'w':{'dtype':'BF16','shape':[2,2],'data_offsets':[0,8]},"
                            "'on':{'dtype':'BOOL','shape':[1],'data_offsets':[8,9]}} ",
                            "\xc0\x3f\0\xc0\0\x40\0\0\x01", 9);
    ck_assert_uint_eq(read_file(scratch_path("a"), got, sizeof got), size);
    ck_assert_mem_eq(got, want, size);
}

START_TEST(writes_aligned_row_major_bytes) { check_written_bytes(); }
END_TEST

#define GERMAN_LOCALE_SOURCE "/usr/share/i18n/locales/de_DE"

START_TEST(ignores_a_decimal_comma) {
    char command[CAPACITY];
    snprintf(command, sizeof command, "localedef -i de_DE -f ISO-8859-1 '%s'", scratch_path("comma"));
    ck_assert_int_eq(system(command), 0);  // NOLINT(cert-env33-c)
    setenv("LOCPATH", scratch_path(""), 1);
    ck_assert_ptr_nonnull(setlocale(LC_NUMERIC, "comma"));
    unsetenv("LOCPATH");
    ck_assert_str_eq(localeconv()->decimal_point, ",");

    check_written_bytes();
    sp_archive *archive = parse("{'t':{'dtype':'F16','shape':[],'data_offsets':[0,2],'scale':0.25}}", "\0\x3e", 2);
    ck_assert_double_eq(sp_item(sp_archive_get(archive, "t")), 1.5);
    ck_assert_str_eq(sp_to_string(VALUES(SP_SHAPE(1), 1.5)), "[1.5]");
    sp_dsa_config config;
    ck_assert(sp_dsa_config_from_json("{\"hidden\": 8, \"mlp_ratio\": 2.5}", &config) && config.mlp_ratio == 2.5);
    ck_assert_ptr_nonnull(strstr(sp_dsa_config_to_json(config), "\"mlp_ratio\": 2.5,"));
    setlocale(LC_NUMERIC, "C");
}
END_TEST

START_TEST(a_failed_write_leaves_the_old_file) {
    const char *path = scratch_path("a");
    ck_assert(sp_archive_save(archive_of(1, 1), path));
    // To a writer, a limit on file sizes is a disk that fills up: at the flush, or in the middle of a tensor.
    for (int64_t count = 100; count <= 100000; count *= 1000) {
        sp_archive *archive = archive_of(2, count);
        struct rlimit usual;
        getrlimit(RLIMIT_FSIZE, &usual);
        signal(SIGXFSZ, SIG_IGN);
        setrlimit(RLIMIT_FSIZE, &(struct rlimit){300, usual.rlim_max});
        bool saved = sp_archive_save(archive, path);
        setrlimit(RLIMIT_FSIZE, &usual);
        ck_assert(!saved);
        assert_error("/a: File too large");
        ck_assert_double_eq(saved_value(path), 1);
        ck_assert_int_eq(scratch_file_count(), 1);
    }
    assert_refused(sp_archive_save(sp_archive_new(), scratch_path("absent/a")), "absent/a: cannot create");
    assert_refused(sp_archive_save(sp_archive_new(), scratch_path("")), "a directory");
    assert_refused(sp_archive_save(sp_archive_new(), ""), "empty");
}
END_TEST

START_TEST(nothing_is_saved_after_an_error) {
    const char *path = scratch_path("a");
    sp_archive *archive = archive_of(2, 1);
    ck_assert(sp_archive_save(archive_of(1, 1), path));
    sp_index_select(sp_zeros(SP_SHAPE(3)), 0, sp_arange(3, 4, 1));  // a GPU has not reported this yet
    ck_assert(!sp_archive_save(archive, path));
    assert_error("index 3");
    ck_assert_double_eq(saved_value(path), 1);
    ck_assert_int_eq(scratch_file_count(), 1);
}
END_TEST

static int permissions(const char *path) {
    struct stat status;
    ck_assert_int_eq(stat(path, &status), 0);
    return (int)(status.st_mode & 0777);
}

START_TEST(keeps_links_and_permissions) {
    const char *file = scratch_path("file"), *latest = scratch_path("latest");
    ck_assert(symlink("file", scratch_path("link")) == 0 && symlink(scratch_path("link"), latest) == 0);
    mode_t usual_mask = umask(027);
    ck_assert(sp_archive_save(archive_of(1, 1), latest));  // the links lead nowhere yet
    ck_assert_double_eq(saved_value(file), 1);
    ck_assert_int_eq(permissions(file), 0640);
    ck_assert_int_eq(chmod(file, 0664), 0);
    ck_assert(sp_archive_save(archive_of(2, 1), latest));
    ck_assert_double_eq(saved_value(file), 2);
    ck_assert_int_eq(permissions(file), 0664);
    ck_assert_int_eq(scratch_file_count(), 3);
    umask(usual_mask);

    ck_assert_int_eq(symlink("loop", scratch_path("loop")), 0);
    assert_refused(sp_archive_save(sp_archive_new(), scratch_path("loop")), "loop: ");
}
END_TEST

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof *(array)))

void add_tests(void) {
    add_cpu_test(reads_each_dtype, COUNT_OF(ENCODINGS));
    add_device_test(reads_untidy_files, 1);
    add_cpu_test(refuses_a_bad_header, COUNT_OF(BAD_HEADERS));
    add_cpu_test(refuses_every_truncation_and_survives_every_changed_byte, 1);
    add_cpu_test(names_the_file_and_the_cause, 1);
    add_device_test(writes_aligned_row_major_bytes, 1);
    if (access(GERMAN_LOCALE_SOURCE, R_OK) == 0) {
        add_cpu_test(ignores_a_decimal_comma, 1);
    } else {
        puts("The decimal comma is not tested: " GERMAN_LOCALE_SOURCE " is missing.");
    }
    add_cpu_test(a_failed_write_leaves_the_old_file, 1);
    add_device_test(nothing_is_saved_after_an_error, 1);
    add_cpu_test(keeps_links_and_permissions, 1);
}
