// Sharded checkpoints, and files that keep f16 and u8.
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/support/failing.h"
#include "tests/support/scratch.h"
#include "tests/support/support.h"

static void save_shard(const char *file, const char *name, sp_tensor *x) {
    sp_archive *shard = sp_archive_new();
    sp_archive_add(shard, name, x);
    sp_archive_add(shard, "unlisted", x);
    sp_archive_set_text(shard, name, file);
    ck_assert_msg(sp_archive_save(shard, scratch_path(file)), "%s", sp_error());
}

// As in Hugging Face's cache, one shard is a link out of the folder.
static const char *index_with(const char *json) {
    ck_assert(mkdir(scratch_path("model"), 0700) == 0 && symlink("../blob", scratch_path("model/1")) == 0);
    save_shard("blob", "weight", sp_cast(VALUES(SP_SHAPE(1, 2), 0.5, -3), SP_F16));
    save_shard("model/2", "bias", VALUES(SP_SHAPE(1), 7));
    FILE *file = fopen(scratch_path("index blob"), "w");
    ck_assert(file && fputs(json, file) >= 0 && fclose(file) == 0);
    ck_assert(symlink("../index blob", scratch_path("model/index.json")) == 0);
    return scratch_path("model/index.json");
}

#define MAP(bias) "\"weight_map\": {\"weight\": \"1\", \"bias\": " bias "}"

static const char *const SPELLINGS[] = {
    "{" MAP("\"2\"") "}",
    "\xEF\xBB\xBF{\r\n  \"metadata\": {\"total_size\": 12},\r\n" MAP("\"./2\"") "}\r\n",
    "\n\n            {" MAP("\"2\"") "}",
};

START_TEST(an_index_loads_as_one_archive) {
    const char *path = index_with(SPELLINGS[_i]);
    const sp_archive *archive = sp_archive_load(path);
    ck_assert_msg(sp_archive_count(archive) == 2, "%s", sp_error());
    ck_assert_int_eq(sp_dtype_of(sp_archive_get(archive, "weight")), SP_F32);
    ck_assert_str_eq(sp_archive_text(archive, "bias"), "model/2");
    archive = sp_archive_load_with(path, (sp_load_options){.keep_dtypes = true});
    ck_assert_int_eq(sp_dtype_of(sp_archive_get(archive, "weight")), SP_F16);
    sp_linear *linear = sp_linear_new(NULL, "linear", 2, 1);
    ck_assert(sp_module_load(sp_module_of(linear), path));
    ck_assert_double_eq(sp_item(sp_linear_forward(linear, sp_ones(SP_SHAPE(2)))), 4.5);
    assert_refused(sp_archive_save(archive, scratch_path("model.safetensors.index.json")), "not written");
}
END_TEST

static const char *const BAD_INDEXES[][2] = {
    {"{" MAP("\"../blob\"") "}", "\"../blob\" is not in the index's folder"},
    {"{" MAP("\"a/../../blob\"") "}", "not in the index's folder"},
    {"{" MAP("\"/2\"") "}", "not in the index's folder"},
    {"{" MAP("\"\"") "}", "not in the index's folder"},
    {"{" MAP("\"3\"") "}", "the shard \"3\": No such file"},
    {"{" MAP("\".\"") "}", "a directory"},
    {"{" MAP("\"1\"") "}", "the shard \"1\" lacks its tensor \"bias\""},
    {"{" MAP("\"index.json\"") "}", "no safetensors file"},
    {"{" MAP("2") "}", "the shard of \"bias\" is no file name"},
    {"{" MAP("\"2\", \"bias\": \"2\"") "}", "duplicate"},
    {"{" MAP("\"2\""), "the index is bad JSON"},
    {"// a comment\n{" MAP("\"2\"") "}", "the index is bad JSON"},
    {"{\"model_type\": \"gpt2\"}", "without the object \"weight_map\""},
};

START_TEST(refuses_a_bad_index) { assert_refused(sp_archive_load(index_with(BAD_INDEXES[_i][0])), BAD_INDEXES[_i][1]); }
END_TEST

static void load(void *path) { sp_archive_load(path); }

START_TEST(survives_the_failure_of_any_allocation) {
    ck_assert_int_gt(fail_each_allocation(load, NULL, (void *)index_with(SPELLINGS[0]), false), 0);
}
END_TEST

START_TEST(f16_and_u8_are_kept_on_request_and_saved_as_they_are) {
    const char *name = _i ? "f2" : "u1",
               *path = _i ? "tests/nn/formats/data_files/f2.npy" : "tests/nn/formats/data_files/u1.npy";
    sp_load_options options = sp_load_options_defaults();
    options.keep_dtypes = true;
    sp_tensor *x = sp_npy_load_with(path, options);
    sp_tensor *same =
        sp_archive_get(sp_archive_load_with("tests/nn/formats/data_files/all.safetensors", options), name);
    ck_assert(sp_dtype_of(x) == (_i ? SP_F16 : SP_U8) && sp_dtype_of(same) == sp_dtype_of(x));
    assert_close(x, sp_reshape(sp_arange(0, 24, 1), SP_SHAPE(2, 3, 4)), 0);
    assert_close(same, x, 0);

    char got[256], want[256];
    x = strided_copy(sp_to_device(x, sp_current_device()));
    ck_assert(sp_npy_save(x, scratch_path("x.npy")));
    size_t size = read_file(path, want, sizeof want);
    ck_assert(read_file(scratch_path("x.npy"), got, sizeof got) == size && memcmp(got, want, size) == 0);
    save_shard("x", "x", x);
    same = sp_archive_get(sp_archive_load_with(scratch_path("x"), options), "x");
    ck_assert_int_eq(sp_dtype_of(same), sp_dtype_of(x));
    assert_close(same, x, 0);
}
END_TEST

void add_tests(void) {
    add_cpu_test(an_index_loads_as_one_archive, sizeof SPELLINGS / sizeof *SPELLINGS);
    add_cpu_test(refuses_a_bad_index, sizeof BAD_INDEXES / sizeof *BAD_INDEXES);
    add_cpu_test(survives_the_failure_of_any_allocation, 1);
    add_device_test(f16_and_u8_are_kept_on_request_and_saved_as_they_are, 2);
}
