// Archives, and modules in and out of them. safetensors_test.c has the file format, and run_test.c whole runs.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/support/scratch.h"
#include "tests/support/support.h"

static sp_archive *through_a_file(const sp_archive *archive) {
    ck_assert_msg(sp_archive_save(archive, scratch_path("a")), "%s", sp_error());
    return sp_archive_load(scratch_path("a"));
}

START_TEST(every_dtype_and_view_comes_back) {
    sp_tensor *x = sp_cast(sp_mul_scalar(sp_relu(sp_randn(SP_SHAPE(3, 5))), 50), (sp_dtype)_i);
    sp_tensor *views[] = {x,
                          strided_copy(x),
                          sp_transpose(x, 0, 1),
                          sp_slice(x, 0, 1, 3),
                          sp_slice(x, 1, 2, 2),
                          sp_expand(x, SP_SHAPE(2, 3, 5)),
                          sp_select(sp_select(x, 0, 2), 0, 1)};
    const char *names[] = {"x", "strided", "a \"quoted\\\" name", "\xc3\xa9\n", "empty", "", "0"};
    sp_archive *archive = sp_archive_new();
    for (int i = 0; i < 7; i++) sp_archive_add(archive, names[i], views[i]);
    sp_archive *loaded = through_a_file(archive);
    ck_assert_int_eq(sp_archive_count(loaded), 7);
    for (int i = 0; i < 7; i++) {
        ck_assert_str_eq(sp_archive_name(archive, i), names[i]);
        assert_close(sp_archive_get(loaded, names[i]), views[i], 0);
        ck_assert_int_eq(sp_dtype_of(sp_archive_get(loaded, names[i])), _i);
    }
}
END_TEST

START_TEST(an_archive_shares_storage_and_outlives_scopes) {
    sp_archive *archive = sp_archive_new();
    sp_scope scope = sp_scope_open();
    sp_tensor *x = sp_zeros(SP_SHAPE(2));
    char name[] = "x", text[] = "first";
    ck_assert(sp_archive_add(archive, name, x) && sp_archive_set_text(archive, name, text));
    name[0] = text[0] = '?';
    sp_copy_into(x, sp_number(7));
    sp_scope_close(scope);
    ck_assert_str_eq(sp_archive_text(archive, "x"), "first");
    ck_assert(sp_archive_set_text(archive, "x", "second"));

    sp_archive *loaded = through_a_file(through_a_file(archive));
    assert_close(sp_archive_get(loaded, "x"), VALUES(SP_SHAPE(2), 7, 7), 0);
    ck_assert_str_eq(sp_archive_text(loaded, "x"), "second");
    ck_assert_str_eq(sp_archive_text(loaded, "format"), "pt");
    ck_assert(sp_archive_has(loaded, "x") && !sp_archive_has(loaded, "y") && !sp_archive_text(loaded, "y"));
}
END_TEST

START_TEST(refuses_bad_arguments) {
    sp_archive *archive = sp_archive_new();
    sp_tensor *x = sp_zeros(SP_SHAPE(2));
    sp_archive_add(archive, "x", x);
    assert_refused(sp_archive_add(archive, "x", x), "\"x\" is used twice");
    assert_refused(sp_archive_add(archive, "__metadata__", x), "reserved");
    assert_refused(sp_archive_add(archive, "\xe9", x), "UTF-8");
    assert_refused(sp_archive_add(archive, "y", NULL), "NULL");
    assert_refused(sp_archive_add(archive, NULL, x), "NULL");
    assert_refused(sp_archive_add(NULL, "y", x), "NULL");
    assert_refused(sp_archive_set_text(archive, "note", "\xe9"), "UTF-8");
    assert_refused(sp_archive_set_text(archive, "spool_format", "2"), "reserved");
    assert_refused(sp_archive_get(archive, "y"), "\"y\"");
    assert_refused(sp_archive_name(archive, 1), "position 1");
    assert_refused(sp_archive_name(archive, -1), "position -1");
    assert_refused(sp_archive_save(archive, NULL), "NULL");
    assert_refused(sp_archive_load(NULL), "NULL");
    assert_refused(sp_module_save(NULL, scratch_path("a")), "NULL");
    assert_refused(sp_module_load(NULL, scratch_path("a")), "NULL");
    ck_assert_int_eq(sp_archive_count(archive), 1);
    ck_assert_int_eq(scratch_file_count(), 0);
}
END_TEST

// ---- Modules ----

// "embed.weight" [3, 2], tied to "head.weight"; "norm.weight" and "norm.bias" [2]; and the buffer "seen".
static sp_module *tied_model(double value) {
    sp_module *model = sp_module_new(NULL, "model");
    sp_embedding_new(model, "embed", 3, 2);
    sp_layer_norm_new(model, "norm", 2, 1e-5);
    sp_module_add_parameter(sp_module_new(model, "head"), "weight", sp_module_get(model, "embed.weight"));
    sp_module_add_buffer(model, "seen", sp_full(SP_NO_AXES, value, SP_I64));
    for (int i = 0; i < 3; i++) sp_copy_into(sp_module_parameter(model, i), sp_number(value));
    return model;
}

static void assert_filled(sp_module *model, const char *key, double value) {
    sp_tensor *x = sp_module_get(model, key);
    assert_close(x, sp_full(sp_shape_of(x), value, SP_F64), 0);
}

// The tied model's tensors, but for the tied one, all 2.
static sp_archive *untied_part(void) {
    sp_archive *archive = sp_archive_new();
    sp_archive_add(archive, "norm.weight", sp_full(SP_SHAPE(2), 2, SP_BF16));
    sp_archive_add(archive, "norm.bias", sp_full(SP_SHAPE(2), 2, SP_F64));
    sp_archive_add(archive, "seen", sp_full(SP_NO_AXES, 2, SP_I32));
    return archive;
}

START_TEST(a_module_is_saved_by_key_and_loaded_in_place) {
    sp_module *saved = tied_model(2), *model = tied_model(1);
    sp_module_freeze(saved, true);
    ck_assert(sp_module_save(saved, scratch_path("a")));
    sp_archive *file = sp_archive_load(scratch_path("a"));
    ck_assert_int_eq(sp_archive_count(file), 4);
    ck_assert(sp_archive_has(file, "embed.weight") && !sp_archive_has(file, "head.weight"));

    sp_tensor *weight = sp_module_get(model, "head.weight"), *stale = sp_sum(sp_mul(weight, weight), SP_ALL_AXES);
    ck_assert(sp_module_load(model, scratch_path("a")));
    ck_assert(sp_module_get(model, "embed.weight") == weight && sp_requires_grad(weight));
    assert_filled(model, "head.weight", 2);
    assert_filled(model, "norm.bias", 2);
    assert_filled(model, "seen", 2);
    assert_refused(sp_backward(stale), "written");
}
END_TEST

START_TEST(a_tied_tensor_loads_from_either_key_or_both) {
    sp_module *model = tied_model(1);
    sp_archive *archive = untied_part();
    if (_i != 0) sp_archive_add(archive, "embed.weight", sp_full(SP_SHAPE(3, 2), NAN, SP_F32));
    if (_i != 1) sp_archive_add(archive, "head.weight", sp_full(SP_SHAPE(3, 2), NAN, SP_F32));
    ck_assert_msg(sp_archive_restore_module(archive, model, sp_restore_options_defaults()), "%s", sp_error());
    assert_filled(model, "embed.weight", NAN);
    assert_filled(model, "norm.weight", 2);
    ck_assert_int_eq(sp_dtype_of(sp_module_get(model, "norm.weight")), SP_F32);
}
END_TEST

START_TEST(a_failed_load_names_the_keys_and_changes_nothing) {
    static const char *const messages[] = {
        "/a: the keys do not fit the module: missing: embed.weight",
        "of another shape: head.weight is [2, 3] where the module has [3, 2]",
        "different here: embed.weight and head.weight",
        "missing: embed.weight; unexpected: k0, k1, k2, k3 and 2 more",
    };
    sp_module *model = tied_model(1);
    sp_archive *archive = untied_part();
    if (_i == 1) sp_archive_add(archive, "head.weight", sp_zeros(SP_SHAPE(2, 3)));
    if (_i == 2) sp_archive_add(archive, "embed.weight", sp_zeros(SP_SHAPE(3, 2)));
    if (_i == 2) sp_archive_add(archive, "head.weight", sp_ones(SP_SHAPE(3, 2)));
    for (char name[] = "k0"; _i == 3 && name[1] < '6'; name[1]++) sp_archive_add(archive, name, sp_ones(SP_SHAPE(1)));
    ck_assert(sp_archive_save(archive, scratch_path("a")));
    assert_refused(sp_module_load(model, scratch_path("a")), messages[_i]);
    assert_filled(model, "embed.weight", 1);
    assert_filled(model, "norm.weight", 1);
    assert_filled(model, "seen", 1);
}
END_TEST

START_TEST(options_pick_a_prefix_and_allow_gaps) {
    sp_archive *archive = sp_archive_new();
    ck_assert(sp_archive_add_module(archive, "old.", tied_model(2)));
    sp_archive_add(archive, "new.seen", sp_full(SP_NO_AXES, 3, SP_I64));
    sp_archive_add(archive, "new.extra", sp_ones(SP_NO_AXES));
    sp_module *model = tied_model(1);
    sp_restore_options options = sp_restore_options_defaults();
    options.prefix = "old.";
    ck_assert(sp_archive_restore_module(archive, model, options));
    assert_filled(model, "seen", 2);

    options.prefix = "new.";
    assert_refused(sp_archive_restore_module(archive, model, options), "missing: new.embed.weight, new.norm.weight");
    options.allow_missing = true;
    assert_refused(sp_archive_restore_module(archive, model, options), "module: unexpected: new.extra");
    options.allow_unexpected = true;
    ck_assert(sp_archive_restore_module(archive, model, options));
    assert_filled(model, "seen", 3);
    assert_filled(model, "norm.bias", 2);
}
END_TEST

static double resident_bytes(void) {
    char text[128] = "", *rest = NULL;
    read_file("/proc/self/statm", text, sizeof text - 1);
    ck_assert_double_gt(strtod(text, &rest), 0);
    return strtod(rest, NULL) * (double)sysconf(_SC_PAGESIZE);
}

// Large tensors and small ones, which malloc treats differently, from a file of the module's dtype and of another.
START_TEST(a_load_leaves_no_copy_in_memory) {
    enum { ELEMENTS = 1 << 24 };
    const int count = _i % 2 ? 1024 : 4;
    sp_module *model = sp_module_new(NULL, "model");
    sp_archive *saved = sp_archive_new();
    for (int i = 0; i < count; i++) {
        char name[16];
        snprintf(name, sizeof name, "%d", i);
        sp_module_add_buffer(model, name, sp_ones(SP_SHAPE(ELEMENTS / count)));
        sp_archive_add(saved, name, sp_full(SP_SHAPE(ELEMENTS / count), 2, _i / 2 ? SP_BF16 : SP_F32));
    }
    ck_assert(sp_archive_save(saved, scratch_path("a")));
    const double before = resident_bytes();
    for (int i = 0; i < 2; i++) ck_assert(sp_module_load(model, scratch_path("a")));
#ifdef __SANITIZE_ADDRESS__  // it holds freed memory back
    (void)before;
#else
    ck_assert_double_lt(resident_bytes() - before, 0.5 * ELEMENTS * sizeof(float));
#endif
    assert_filled(model, "3", 2);
}
END_TEST

// Every tensor has a second key. Work for each that went over the earlier ones would take minutes here.
START_TEST(a_run_of_many_tied_tensors_saves_and_loads) {
    enum { COUNT = 100000 };
    sp_run run = {.model = sp_module_new(NULL, "model")};
    sp_tensor *values = sp_arange(0, COUNT, 1), *held = sp_clone(values);
    for (int i = 0; i < COUNT; i++) {
        char name[32];
        snprintf(name, sizeof name, "%d", i);
        sp_tensor *x = sp_module_add_buffer(run.model, name, sp_select(held, 0, i));
        snprintf(name, sizeof name, "%d.tied", i);
        sp_module_add_buffer(run.model, name, x);
    }
    ck_assert_msg(sp_run_save(&run, scratch_path("a")), "%s", sp_error());
    sp_copy_into(held, sp_integer(-1));
    ck_assert_msg(sp_run_load(&run, scratch_path("a")), "%s", sp_error());
    assert_close(held, values, 0);
}
END_TEST

void add_tests(void) {
    add_device_test(every_dtype_and_view_comes_back, SP_BOOL + 1);
    add_device_test(an_archive_shares_storage_and_outlives_scopes, 1);
    add_cpu_test(refuses_bad_arguments, 1);
    add_cpu_test(a_run_of_many_tied_tensors_saves_and_loads, 1);
    add_cpu_test(a_load_leaves_no_copy_in_memory, 4);
    add_device_test(a_module_is_saved_by_key_and_loaded_in_place, 1);
    add_device_test(a_tied_tensor_loads_from_either_key_or_both, 3);
    add_device_test(a_failed_load_names_the_keys_and_changes_nothing, 4);
    add_device_test(options_pick_a_prefix_and_allow_gaps, 1);
}
