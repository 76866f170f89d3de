// .npy files, loaders and wrapped arrays. data_files.py wrote the files in data_files/ with the Python packages.
#include <stdlib.h>
#include <string.h>

#include <stdio.h>
#include "tests/support/failing.h"
#include "tests/support/scratch.h"
#include "tests/support/support.h"

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof *(array)))
#define FILES "tests/nn/formats/data_files/"
enum { CAPACITY = 1024 };

// ---- Files ----

static const char *sample_path(const char *name) {
    static char path[CAPACITY];
    snprintf(path, sizeof path, FILES "%s.npy", name);
    return path;
}

static sp_tensor *load_bytes(const void *bytes, size_t size) {
    FILE *file = fopen(scratch_path("x.npy"), "wb");
    ck_assert(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
    return sp_npy_load(scratch_path("x.npy"));
}

// A file of version 1, whose data is 8 bytes: the i32s 7 and -1.
static sp_tensor *load_header(const char *header) {
    char bytes[CAPACITY];
    int size = snprintf(bytes, sizeof bytes, "\x93NUMPY\1%c%c%c%s\7%c%c%c\xff\xff\xff\xff", 0, (int)strlen(header), 0,
                        header, 0, 0, 0);
    return load_bytes(bytes, size);
}

static const struct {
    const char *name;
    sp_dtype dtype;
    bool is_as_spool_writes, is_in_archive;
} SAMPLES[] = {
    {"f4", SP_F32, true, true},          {"f8", SP_F64, true, true},
    {"i4", SP_I32, true, true},          {"i8", SP_I64, true, true},
    {"b1", SP_BOOL, true, true},         {"scalar", SP_F64, true, true},
    {"vector", SP_I64, true, true},      {"empty", SP_F64, true, true},
    {"f2", SP_F32, false, true},         {"i1", SP_I32, false, true},
    {"i2", SP_I32, false, true},         {"u1", SP_I32, false, true},
    {"u2", SP_I32, false, true},         {"u4", SP_I64, false, true},
    {"u8", SP_I64, false, true},         {"big_endian", SP_F64, false, false},
    {"fortran", SP_F32, false, false},   {"big_endian_fortran", SP_I32, false, false},
    {"version_2", SP_F32, false, false}, {"version_3", SP_F32, false, false},
};

static sp_tensor *sample_values(const char *name) {
    sp_tensor *counting = sp_reshape(sp_arange(0, 24, 1), SP_SHAPE(2, 3, 4));
    if (strcmp(name, "b1") == 0) return sp_eq(sp_remainder(counting, sp_integer(3)), sp_integer(1));
    if (strcmp(name, "scalar") == 0) return VALUES(SP_NO_AXES, -1.5);
    if (strcmp(name, "vector") == 0) return sp_arange(0, 3, 1);
    return strcmp(name, "empty") == 0 ? sp_zeros(SP_SHAPE(0, 3)) : counting;
}

static void assert_saved_as(sp_tensor *x, const char *name) {
    char got[CAPACITY], want[CAPACITY];
    ck_assert(sp_npy_save(x, scratch_path("x.npy")));
    size_t size = read_file(sample_path(name), want, sizeof want);
    ck_assert_uint_eq(read_file(scratch_path("x.npy"), got, sizeof got), size);
    ck_assert_mem_eq(got, want, size);
}

START_TEST(agrees_with_the_python_packages) {
    const char *name = SAMPLES[_i].name;
    sp_tensor *want = sp_cast(sample_values(name), SAMPLES[_i].dtype), *got = sp_npy_load(sample_path(name));
    assert_close(got, want, 0);
    ck_assert(sp_dtype_of(got) == SAMPLES[_i].dtype && sp_device_of(got) == SP_CPU && sp_is_contiguous(got));
    if (SAMPLES[_i].is_in_archive)
        assert_close(sp_archive_get(sp_archive_load(FILES "all.safetensors"), name), want, 0);
    if (SAMPLES[_i].is_as_spool_writes) assert_saved_as(strided_copy(want), name);
}
END_TEST

START_TEST(saves_bf16_as_f32_and_nothing_after_an_error) {
    assert_saved_as(sp_set_requires_grad(sp_cast(sample_values("f4"), SP_BF16), true), "f4");
    sp_tensor *other = sp_ones(SP_SHAPE(1));
    sp_index_select(other, 0, sp_arange(3, 4, 1));  // a GPU has not reported this yet
    ck_assert(!sp_npy_save(other, scratch_path("x.npy")));
    assert_error("index 3");
    assert_close(sp_npy_load(scratch_path("x.npy")), sample_values("f4"), 0);
    assert_refused(sp_npy_save(other, scratch_path("absent/x.npy")), "absent/x.npy: ");
}
END_TEST

// As Python 2, and the writers of other languages, spell it.
static const char *const OTHER_SPELLINGS[] = {
    "{'descr': '<i4', 'fortran_order': False, 'shape': (2L,), }    \n",
    "{u'descr': u'<i4', u'fortran_order': False, u'shape': (2,)}\n",
    "{\"shape\":(2,),\"fortran_order\":True,\"descr\":\"=i4\"}",
    " { 'descr' : 'i4' ,\n 'fortran_order' : False , 'shape' : ( 2 , ) }\r\n",
};

START_TEST(reads_other_spellings) { assert_close(load_header(OTHER_SPELLINGS[_i]), VALUES(SP_SHAPE(2), 7, -1), 0); }
END_TEST

#define HEADER(dtype, shape) "{'descr': '" dtype "', 'fortran_order': False, 'shape': " shape "}"

static const char *const BAD_HEADERS[][2] = {
    {"", "damaged at byte 10"},
    {"{'descr': '<i4", "damaged at byte 24"},
    {HEADER("<i4", "(2,)") " x", "damaged"},
    {HEADER("<i4", "(-2,)"), "damaged"},
    {HEADER("<i4", "(1 2)"), "damaged"},
    {HEADER("<i4", "(2.0,)"), "damaged"},
    {HEADER("", "(2,)"), "damaged"},
    {"{'descr': '<i4', 'shape': (2,)}", "no 'fortran_order'"},
    {"{'shape': (2,), 'shape': (2,)}", "repeated key 'shape'"},
    {HEADER("<", "(8,)"), "dtype '<'"},
    {HEADER("|O", "(1,)"), "Python objects"},
    {HEADER("<c8", "(1,)"), "complex numbers of dtype '<c8'"},
    {HEADER("<M8[ns]", "(1,)"), "times"},
    {HEADER("<u8", "(1,)"), "does not fit in i64"},
    {HEADER("<f8", "(1,1,1,1,1,1,1,1,1)"), "9 axes"},
    {HEADER("<f8", "(4294967296,4294967296)"), "overflows"},
    {HEADER("<f8", "(0,18446744073709551617)"), "overflows"},
    {HEADER("|u1", "(1000000000000,)"), "truncated: u1 [1000000000000] takes 1000000000000 bytes, but 8 follow"},
    {HEADER("<i4", "(1,)"), "too long"},
};

START_TEST(refuses_a_bad_header) {
    sp_reset_peak_bytes(SP_CPU);
    assert_refused(load_header(BAD_HEADERS[_i][0]), BAD_HEADERS[_i][1]);
    ck_assert_uint_lt(sp_peak_bytes(SP_CPU), 1000);
}
END_TEST

START_TEST(names_the_file_and_the_cause) {
    char bytes[2 * CAPACITY];
    size_t size = read_file(FILES "f4.npy", bytes, sizeof bytes);
    for (size_t kept = 0; kept < size; kept++)
        assert_refused(load_bytes(bytes, kept), kept < 12 ? "too few" : "x.npy: truncated");
    memcpy(bytes + size, bytes, size);
    assert_refused(load_bytes(bytes, 2 * size), "several arrays");
    assert_refused(load_bytes("\x93NUMPY\4\0\0\0\0\0", 12), "version 4.0");
    assert_refused(load_bytes("\x93NUMPY\2\0\xff\xff\xff\xff", 12), "past the limit of 1 MB");
    assert_refused(load_bytes("PK\3\4", 4), "numpy.savez");
    assert_refused(load_bytes("1.5,2\n", 6), "no .npy file");
    assert_refused(sp_npy_load(FILES "all.safetensors"), "like a safetensors file");
    assert_refused(sp_archive_load(FILES "f4.npy"), "like a .npy file");
    assert_refused(sp_npy_load(FILES "strings.npy"), "strings of dtype '<U3'");
    assert_refused(sp_npy_load(FILES "records.npy"), "records");
    assert_refused(sp_npy_load("missing.npy"), "missing.npy: No such file");
}
END_TEST

// ---- Loaders ----

// The rows that a new loader gives at one step.
static sp_tensor *rows_at(int64_t rows, sp_loader_config config, int64_t step) {
    return sp_loader_batch(sp_loader_new(rows, config), sp_arange(0, rows, 1), step);
}

static sp_tensor *sorted(sp_tensor *x) { return sp_gather(x, 0, sp_argsort(x, 0, false)); }

START_TEST(each_epoch_has_each_row_once_in_a_new_order) {
    sp_loader *loader = sp_loader_new(50, sp_loader_defaults(20));
    ck_assert_int_eq(sp_loader_epoch_steps(loader), 3);
    sp_tensor *rows = sp_arange(0, 50, 1), *previous = rows;
    sp_tensor *pairs = sp_transpose(sp_to_device(sp_stack(SP_TENSORS(rows, sp_neg(rows)), 0), SP_CPU), 0, 1);
    for (int epoch = 0; epoch < 3; epoch++) {
        sp_tensor *batches[3];
        for (int i = 0; i < 3; i++) {
            batches[i] = sp_loader_batch(loader, rows, 3 * epoch + i);
            sp_tensor *same_rows = sp_loader_batch(loader, pairs, 3 * epoch + i);
            ck_assert_int_eq(sp_device_of(same_rows), sp_current_device());
            ck_assert_int_eq(sp_size(same_rows, 0), i < 2 ? 20 : 10);
            assert_close(sp_select(same_rows, 1, 1), sp_neg(batches[i]), 0);
        }
        sp_tensor *order = sp_concat((sp_tensors){3, batches}, 0);
        assert_close(sorted(order), rows, 0);
        ck_assert_double_gt(relative_error(order, previous), 0);
        previous = order;
    }
}
END_TEST

START_TEST(all_orders_are_equally_likely) {
    sp_loader *loader = sp_loader_new(3, sp_loader_defaults(3));
    int counts[3][3] = {0};
    for (int epoch = 0; epoch < 6000; epoch++) {
        sp_scope scope = sp_scope_open();
        const int64_t *order = sp_data(sp_loader_batch(loader, sp_arange(0, 3, 1), epoch));
        counts[order[0]][order[1]]++;
        sp_scope_close(scope);
    }
    // 100 is 3.5 standard deviations.
    for (int i = 0; i < 9; i++) ck_assert_int_lt(abs(counts[i / 3][i % 3] - (i / 3 == i % 3 ? 0 : 1000)), 100);
}
END_TEST

START_TEST(a_new_loader_resumes_at_any_step) {
    sp_loader_config config = sp_loader_defaults(20), other_seed = config;
    other_seed.seed = 1;
    sp_loader *loader = sp_loader_new(50, config);
    for (int step = 0; step < 8; step++) {
        sp_tensor *batch = sp_loader_batch(loader, sp_arange(0, 50, 1), step);
        sp_seed(step);
        assert_close(rows_at(50, config, step), batch, 0);
        ck_assert_uint_eq(sp_get_random_state().draws, 0);
        ck_assert_double_gt(relative_error(rows_at(50, other_seed, step), batch), 0);
    }
}
END_TEST

START_TEST(ranks_share_a_step) {
    sp_loader_config single = sp_loader_defaults(6), shared = sp_loader_defaults(2);
    shared.rank_count = 3;
    for (int step = 0; step < 6; step++) {
        sp_tensor *shares[3], *want = rows_at(16, single, step);
        for (shared.rank = 0; shared.rank < 3; shared.rank++) shares[shared.rank] = rows_at(16, shared, step);
        if (step % 3 == 2) want = sp_concat(SP_TENSORS(want, sp_slice(rows_at(16, single, step - 2), 0, 0, 2)), 0);
        assert_close(sp_stack((sp_tensors){3, shares}, 0), sp_reshape(want, SP_SHAPE(3, 2)), 0);
    }
    shared.rank = 2;
    assert_close(rows_at(1, shared, 5), VALUES(SP_SHAPE(1), 0), 0);
}
END_TEST

START_TEST(keeps_the_order_or_drops_the_last_step) {
    sp_loader_config config = sp_loader_defaults(2);
    config.shuffle = false;
    assert_close(rows_at(5, config, 2), VALUES(SP_SHAPE(1), 4), 0);
    config.drop_last = true;
    assert_close(rows_at(5, config, 3), VALUES(SP_SHAPE(2), 2, 3), 0);
    assert_refused(sp_loader_new(1, config), "drop_last leaves no step");
}
END_TEST

START_TEST(a_loader_refuses_what_does_not_fit) {
    sp_loader_config config = sp_loader_defaults(INT64_MAX);
    config.rank_count = 2;
    sp_loader *loader = sp_loader_new(4, config);
    ck_assert_int_eq(sp_numel(sp_loader_batch(loader, sp_zeros(SP_SHAPE(4)), INT64_MAX)), 2);
    assert_refused(sp_loader_batch(loader, sp_zeros(SP_SHAPE(5, 2)), 0), "the data is [5, 2], but the loader has 4");
    assert_refused(sp_loader_batch(loader, sp_number(1), 0), "the data is []");
    assert_refused(sp_loader_batch(loader, sp_zeros(SP_SHAPE(4)), -1), "step is -1");
    assert_refused(sp_loader_new(0, config), "loader_new: rows is 0");
    assert_refused(sp_loader_new(INT64_MAX, config), "out of host memory");
    assert_refused(sp_loader_new(4, sp_loader_defaults(0)), "batch is 0");
    config.rank = 2;
    assert_refused(sp_loader_new(4, config), "rank is 2, but must be from 0 to 1");
}
END_TEST

// ---- Wrapped arrays ----

static void count_release(void *count) { ++*(int *)count; }

START_TEST(a_wrapped_array_is_shared_and_released_after_its_last_use) {
    sp_tensor *memory = sp_cast(sp_arange(0, 7, 1), SP_F32);  // stands for the program's own
    int releases = 0;
    size_t live = sp_live_bytes(sp_current_device());
    sp_scope outer = sp_scope_open(), inner = sp_scope_open();
    float *array = (float *)sp_mutable_data(memory) + 1;
    sp_tensor *x = sp_wrap_array(array, SP_SHAPE(2, 3), SP_F32, sp_current_device(), count_release, &releases);
    ck_assert(sp_data(x) == array && sp_live_bytes(sp_current_device()) == live);
    sp_tensor *column = sp_scope_return(inner, sp_select(x, 1, 2));
    assert_close(column, VALUES(SP_SHAPE(2), 3, 6), 0);
    sp_copy_into(column, sp_number(-1));
    ck_assert_int_eq(releases, 0);
    sp_scope_close(outer);
    ck_assert_int_eq(releases, 1);
    assert_close(memory, VALUES(SP_SHAPE(7), 0, 1, 2, -1, 4, 5, -1), 0);
}
END_TEST

START_TEST(a_wrapped_parameter_is_trained_in_place) {
    sp_use_mixed_precision(true);
    float weights[2] = {1, 2};
    sp_module *model = sp_module_new(NULL, "model");
    sp_tensor *w = sp_module_add_parameter(model, "w", sp_wrap_array(weights, SP_SHAPE(2), SP_F32, SP_CPU, NULL, NULL));
    sp_optimizer *optimizer = sp_sgd_new(model, sp_sgd_defaults(0.25));
    sp_backward(sp_matmul(w, w));
    sp_optimizer_step(optimizer);
    ck_assert(weights[0] == 0.5F && weights[1] == 1);
    sp_tensor *loss = sp_matmul(w, w);
    ((float *)sp_mutable_data(w))[0] = 3;
    ck_assert_double_eq(sp_item(loss), 1.25);
    ck_assert_double_eq(sp_item(sp_matmul(w, w)), 10);
}
END_TEST

static const float CONSTANT_GRADIENT[2] = {1, 2};  // in memory that cannot be written

static void constant_backward(sp_op *op) {
    sp_op_add_grad(op, 0, sp_wrap_array((void *)CONSTANT_GRADIENT, SP_SHAPE(2), SP_F32, SP_CPU, NULL, NULL));
}

START_TEST(the_tape_never_adds_into_a_wrapped_array) {
    sp_tensor *x = leaf_copy(sp_zeros(SP_SHAPE(2)));
    for (int pass = 0; pass < 2; pass++) {
        sp_op *op = sp_op_begin("constant", constant_backward, SP_TENSORS(x));
        sp_backward(sp_op_end(op, sp_zeros(SP_NO_AXES)));
    }
    assert_close(sp_grad(x), VALUES(SP_SHAPE(2), 2, 4), 0);
}
END_TEST

START_TEST(wrapping_refuses_a_bad_array) {
    int releases = 0;
    double array[2];
    assert_refused(sp_wrap_array((char *)array + 4, SP_SHAPE(1), SP_F64, SP_CPU, count_release, &releases), "aligned");
    assert_refused(sp_wrap_array(NULL, SP_SHAPE(1), SP_F64, SP_CPU, count_release, &releases), "the array is NULL");
    assert_refused(sp_wrap_array(array, SP_SHAPE(-1), SP_F64, SP_CPU, count_release, &releases), "negative");
    assert_refused(sp_wrap_array(array, SP_SHAPE(1), 99, SP_CPU, count_release, &releases), "no dtype");
    assert_refused(sp_wrap_array(array, SP_SHAPE(1), SP_F64, 99, count_release, &releases), "no device");
    ck_assert_int_eq(releases, 0);
    ck_assert_double_eq(sp_item(sp_sum(sp_wrap_array(NULL, SP_SHAPE(0), SP_F64, SP_CPU, NULL, NULL), 0)), 0);
}
END_TEST

// ---- Running out of memory ----

static void load_batch_and_save(void *path) {
    static int64_t rows[2] = {1, 0};
    sp_scope scope = sp_scope_open();
    sp_loader_config config = sp_loader_defaults(2);
    config.shuffle = false;
    sp_tensor *x = sp_loader_batch(sp_loader_new(2, config), sp_npy_load(FILES "fortran.npy"), 0);
    sp_tensor *swap = sp_to_device(sp_wrap_array(rows, SP_SHAPE(2), SP_I64, SP_CPU, NULL, NULL), sp_current_device());
    sp_npy_save(sp_index_select(sp_index_select(x, 0, swap), 0, swap), path);
    sp_scope_close(scope);
}

START_TEST(any_allocation_may_fail) {
    const char *path = scratch_path("x.npy");
    ck_assert_int_gt(fail_each_allocation(load_batch_and_save, NULL, (void *)path, _i), 10);
    assert_close(sp_npy_load(path), sample_values("f4"), 0);
    ck_assert_int_eq(scratch_file_count(), 1);
}
END_TEST

void add_tests(void) {
    add_device_test(agrees_with_the_python_packages, COUNT_OF(SAMPLES));
    add_device_test(saves_bf16_as_f32_and_nothing_after_an_error, 1);
    add_cpu_test(reads_other_spellings, COUNT_OF(OTHER_SPELLINGS));
    add_cpu_test(refuses_a_bad_header, COUNT_OF(BAD_HEADERS));
    add_cpu_test(names_the_file_and_the_cause, 1);
    add_device_test(each_epoch_has_each_row_once_in_a_new_order, 1);
    add_cpu_test(all_orders_are_equally_likely, 1);
    add_device_test(a_new_loader_resumes_at_any_step, 1);
    add_device_test(ranks_share_a_step, 1);
    add_device_test(keeps_the_order_or_drops_the_last_step, 1);
    add_cpu_test(a_loader_refuses_what_does_not_fit, 1);
    add_cpu_and_cuda_test(a_wrapped_array_is_shared_and_released_after_its_last_use, 1);
    add_cpu_test(a_wrapped_parameter_is_trained_in_place, 1);
    add_cpu_test(the_tape_never_adds_into_a_wrapped_array, 1);
    add_cpu_test(wrapping_refuses_a_bad_array, 1);
    add_cpu_test(any_allocation_may_fail, 2);
}
