// .npz files. data_files.py wrote those in data_files/ with NumPy.
#include <signal.h>
#include <string.h>
#include <sys/resource.h>

#include "tests/support/failing.h"
#include "tests/support/scratch.h"
#include "tests/support/support.h"

#define FILES "tests/nn/formats/data_files/"
static const char *const SAMPLES[] = {FILES "stored.npz", FILES "deflated.npz", FILES "zip64.npz"};
enum { CAPACITY = 2048 };

static void assert_is_sample(const sp_archive *archive) {
    sp_tensor *counting = sp_reshape(sp_arange(0, 24, 1), SP_SHAPE(2, 3, 4));
    ck_assert_msg(sp_archive_count(archive) == 3, "%s", sp_error());
    assert_close(sp_archive_get(archive, "arr_0"), counting, 0);
    assert_close(sp_archive_get(archive, "layer/größe"), counting, 0);
    assert_close(sp_archive_get(archive, "empty"), sp_zeros(SP_SHAPE(0, 3)), 0);
}

START_TEST(reads_what_numpy_writes) {
    const sp_archive *archive = sp_archive_load(SAMPLES[_i]);
    assert_is_sample(archive);
    ck_assert_int_eq(sp_dtype_of(sp_archive_get(archive, "arr_0")), SP_I32);
    archive = sp_archive_load_with(SAMPLES[_i], (sp_load_options){.keep_dtypes = true});
    assert_is_sample(archive);
    ck_assert_int_eq(sp_dtype_of(sp_archive_get(archive, "arr_0")), SP_U8);
}
END_TEST

START_TEST(what_is_saved_comes_back) {
    const char *path = scratch_path("x.npz");
    sp_save_options options = sp_save_options_defaults();
    options.compress = _i;
    sp_archive *archive = sp_archive_new();
    ck_assert(sp_archive_save_with(archive, path, options) && sp_archive_count(sp_archive_load(path)) == 0);
    sp_tensor *x = sp_remainder(sp_reshape(sp_arange(0, 3000, 1), SP_SHAPE(3, 1000)), sp_integer(7));
    for (sp_dtype dtype = SP_F32; dtype <= SP_U8; dtype++)
        sp_archive_add(archive, sp_dtype_name(dtype), strided_copy(sp_cast(x, dtype)));
    sp_archive_add(archive, "", sp_zeros(SP_SHAPE(0)));
    sp_archive_set_text(archive, "note", "café");
    ck_assert_msg(sp_archive_save_with(archive, path, options), "%s", sp_error());

    const sp_archive *loaded = sp_archive_load_with(path, (sp_load_options){.keep_dtypes = true});
    ck_assert_msg(sp_archive_has(loaded, ""), "%s", sp_error());
    ck_assert_str_eq(sp_archive_text(loaded, "note"), "café");
    for (sp_dtype dtype = SP_F32; dtype <= SP_U8; dtype++) {
        assert_close(sp_archive_get(loaded, sp_dtype_name(dtype)), sp_cast(x, dtype), 0);
        ck_assert_int_eq(sp_dtype_of(sp_archive_get(loaded, sp_dtype_name(dtype))), dtype == SP_BF16 ? SP_F32 : dtype);
    }
    char start[4 * CAPACITY];
    ck_assert((read_file(path, start, sizeof start) < sizeof start) == options.compress && memcmp(start, "PK", 2) == 0);
    if (options.compress) assert_refused(sp_archive_save_with(archive, scratch_path("x"), options), "ends in .npz");
}
END_TEST

static const sp_archive *load_bytes(const char *bytes, size_t size) {
    FILE *file = fopen(scratch_path("damaged"), "wb");
    ck_assert(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
    return sp_archive_load(scratch_path("damaged"));
}

// Some bytes, such as dates, matter to nothing, and a name has no checksum.
START_TEST(no_damaged_byte_changes_a_value) {
    char bytes[CAPACITY];
    const size_t size = read_file(SAMPLES[_i], bytes, sizeof bytes);
    const sp_archive *sound = load_bytes(bytes, size);
    sp_reset_peak_bytes(SP_CPU);
    for (size_t at = 0; at < size; at++) {
        sp_scope scope = sp_scope_open();
        bytes[at] ^= 0x11;
        const sp_archive *archive = load_bytes(bytes, size);
        bytes[at] ^= 0x11;
        ck_assert(!archive != !sp_error());
        for (int i = 0; archive && i < sp_archive_count(sound); i++) {
            assert_close(sp_archive_get(archive, sp_archive_name(archive, i)),
                         sp_archive_get(sound, sp_archive_name(sound, i)), 0);
        }
        sp_clear_error();
        if (at % 16 == 8) assert_refused(load_bytes(bytes, at), "truncated");
        sp_scope_close(scope);
    }
    ck_assert_uint_lt(sp_peak_bytes(SP_CPU), 10000);
}
END_TEST

// Changes to the first record of the list of members, which is for "layer/größe.npy".
static const struct {
    int sample, at;
    const char *bytes, *message;
} LIES[] = {
    {1, 24, "\xff\xff\xff\x7f", "cannot unpack to 2147483647"},
    {0, 24, "\x01", "cannot unpack to"},
    {1, 20, "\xff\xff\xff\x7f", "more bytes than the file has"},
    {1, 16, "\x01\x02", "größe.npy: damaged: CRC error"},
    {1, 10, "\x0c", "method 12"},
    {1, 8, "\x01", "encrypted"},
    {1, 46 + 14, "txt", "only arrays"},
    {1, 46, "archived/data.pkl", "torch.save"},
};

START_TEST(refuses_a_file_that_lies) {
    char bytes[CAPACITY];
    const size_t size = read_file(SAMPLES[LIES[_i].sample], bytes, sizeof bytes);
    char *record = memmem(bytes, size, "PK\1\2", 4);
    for (int i = 0; LIES[_i].bytes[i]; i++) record[LIES[_i].at + i] = LIES[_i].bytes[i];
    assert_refused(load_bytes(bytes, size), LIES[_i].message);
}
END_TEST

START_TEST(a_full_disk_leaves_the_old_file) {
    const char *path = scratch_path("x.npz");
    ck_assert(sp_archive_save(sp_archive_load(SAMPLES[0]), path));
    sp_archive *large = sp_archive_new();
    sp_archive_add(large, "x", sp_randn(SP_SHAPE(100000)));
    struct rlimit before;
    ck_assert(getrlimit(RLIMIT_FSIZE, &before) == 0 && signal(SIGXFSZ, SIG_IGN) != SIG_ERR);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){100000, before.rlim_max});
    const bool saved = sp_archive_save_with(large, path, (sp_save_options){.compress = _i});
    setrlimit(RLIMIT_FSIZE, &before);
    ck_assert(!saved);
    assert_error("File too large");
    assert_is_sample(sp_archive_load(path));
    ck_assert_int_eq(scratch_file_count(), 1);
}
END_TEST

static void load_and_save(void *path) { sp_archive_save(sp_archive_load(SAMPLES[1]), path); }

START_TEST(survives_the_failure_of_any_allocation) {
    ck_assert_int_gt(fail_each_allocation(load_and_save, NULL, (void *)scratch_path("x.npz"), false), 0);
    assert_is_sample(sp_archive_load(scratch_path("x.npz")));
}
END_TEST

void add_tests(void) {
    add_cpu_test(reads_what_numpy_writes, 3);
    add_device_test(what_is_saved_comes_back, 2);
    add_cpu_test(no_damaged_byte_changes_a_value, 3);
    add_cpu_test(refuses_a_file_that_lies, sizeof LIES / sizeof *LIES);
    add_cpu_test(a_full_disk_leaves_the_old_file, 2);
    add_cpu_test(survives_the_failure_of_any_allocation, 1);
}
