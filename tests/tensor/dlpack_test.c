// DLPack, against structs that are filled and read here.
#include <pthread.h>

#include "tests/support/failing.h"
#include "tests/support/support.h"

#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#endif

#if DLPACK_MAJOR_VERSION == 1

static int deletions;

static void count_plain(DLManagedTensor *managed) { deletions += managed != NULL; }
static void count_versioned(DLManagedTensorVersioned *managed) { deletions += managed != NULL; }

static DLDevice current_place(void) { return (DLDevice){sp_current_device() == SP_CPU ? kDLCPU : kDLCUDA, 0}; }

// [2, 3] of f32, over the numbers from 0 to 11.
static DLManagedTensor matrix(int64_t *strides, int first) {
    static int64_t shape[] = {2, 3};
    deletions = 0;
    void *data = sp_mutable_data(sp_cast(sp_arange(0, 12, 1), SP_F32));
    DLTensor tensor = {data, current_place(), 2, {kDLFloat, 32, 1}, shape, strides, first * sizeof(float)};
    return (DLManagedTensor){tensor, NULL, count_plain};
}

static struct {
    int64_t strides[2];
    int first;
    double values[6];
} layouts[] = {
    {{3, 1}, 0, {0, 1, 2, 3, 4, 5}},   {{1, 4}, 1, {1, 5, 9, 2, 6, 10}},     {{0, 2}, 3, {3, 5, 7, 3, 5, 7}},
    {{6, -2}, 4, {4, 2, 0, 10, 8, 6}}, {{-1, -4}, 11, {11, 7, 3, 10, 6, 2}},
};

START_TEST(an_import_has_any_strides_and_copies_only_negative_ones) {
    DLManagedTensor managed = matrix(_i ? layouts[_i].strides : NULL, layouts[_i].first);
    const bool is_copy = layouts[_i].strides[1] < 0;
    sp_scope outer = sp_scope_open(), inner = sp_scope_open();
    sp_tensor *x = sp_from_dlpack(&managed);
    ck_assert_int_eq(sp_data(x) != (float *)managed.dl_tensor.data + layouts[_i].first, is_copy);
    x = sp_scope_return(inner, sp_transpose(x, 0, 1));
    ck_assert_int_eq(deletions, is_copy);
    assert_close(sp_transpose(x, 0, 1), sp_from_array(layouts[_i].values, SP_SHAPE(2, 3), SP_F64), 0);
    sp_scope_close(outer);
    ck_assert_int_eq(deletions, 1);
}
END_TEST

// As a sliding window over one row has them.
START_TEST(strides_that_overlap_are_read_but_not_written) {
    static DLManagedTensor windows, transposed;
    windows = matrix((int64_t[]){1, 1}, 0);
    transposed = matrix((int64_t[]){1, 2}, 0);
    sp_tensor *x = sp_from_dlpack(&windows);
    assert_refused(sp_copy_into(x, sp_number(0)), "overlaps itself");
    assert_close(x, VALUES(SP_SHAPE(2, 3), 0, 1, 2, 1, 2, 3), 0);
    ck_assert(sp_copy_into(sp_from_dlpack(&transposed), x));
}
END_TEST

START_TEST(read_only_memory_is_never_written) {
    static DLManagedTensorVersioned managed;
    managed = (DLManagedTensorVersioned){{1, 0}, NULL, count_versioned, 0, matrix(NULL, 0).dl_tensor};
    managed.flags = DLPACK_FLAG_BITMASK_READ_ONLY;
    sp_copy_into(sp_from_dlpack_versioned(&managed), sp_number(-1));
    ck_assert_int_eq(deletions, 1);
    managed.flags = 0;
    managed.deleter = NULL;
    assert_close(sp_from_dlpack_versioned(&managed), VALUES(SP_SHAPE(2, 3), 0, 1, 2, 3, 4, 5), 0);
    static DLManagedTensorVersioned later = {.version = {2, 0}};
    assert_refused(sp_from_dlpack_versioned(&later), "DLPack 2");
}
END_TEST

START_TEST(a_refused_import_stays_the_callers) {
    const DLManagedTensor sound = matrix(NULL, 0);
    DLManagedTensor managed;
#define REFUSED(change, text) \
    managed = sound;          \
    managed.dl_tensor.change; \
    assert_refused(sp_from_dlpack(&managed), text)
    REFUSED(dtype.code = kDLComplex, "no dtype");
    REFUSED(dtype.lanes = 4, "4 lanes");
    REFUSED(device.device_type = kDLROCM, "neither the CPU nor CUDA");
    REFUSED(ndim = -1, "axes");
    REFUSED(shape = NULL, "axes");
    REFUSED(shape = ((int64_t[]){2, -3}), "-3");
    REFUSED(strides = ((int64_t[]){INT64_MAX, 1}), "overflow");
    REFUSED(strides = ((int64_t[]){1, INT64_MIN}), "overflow");
    REFUSED(byte_offset = 2, "aligned");
    REFUSED(data = NULL, "NULL");
    if (sp_current_device() == SP_CUDA) {
        REFUSED(device.device_id = 1, "a second GPU, cuda:1");
    }
    ck_assert_int_eq(deletions, 0);
}
END_TEST

static void import_and_export(void *context) {
    deletions = 0;
    sp_scope scope = sp_scope_open();
    sp_tensor *x = sp_from_dlpack(context);
    DLManagedTensor *exported = sp_to_dlpack(x);
    sp_scope_close(scope);
    if (exported) exported->deleter(exported);
    ck_assert_int_eq(deletions, x != NULL);
}

START_TEST(running_out_of_memory_deletes_once_or_never) {
    DLManagedTensor managed = matrix(layouts[_i].strides, layouts[_i].first);
    ck_assert_int_gt(fail_each_allocation(import_and_export, NULL, &managed, false), 0);
}
END_TEST

static void *delete_there(void *context) {
    DLManagedTensorVersioned *managed = context;
    managed->deleter(managed);
    return NULL;
}

START_TEST(an_export_outlives_its_scope) {
    static const DLDataType types[] = {
        [SP_F32] = {kDLFloat, 32, 1}, [SP_F64] = {kDLFloat, 64, 1}, [SP_BF16] = {kDLBfloat, 16, 1},
        [SP_I32] = {kDLInt, 32, 1},   [SP_I64] = {kDLInt, 64, 1},   [SP_BOOL] = {kDLBool, 8, 1},
        [SP_F16] = {kDLFloat, 16, 1}, [SP_U8] = {kDLUInt, 8, 1}};
    const size_t live = sp_live_bytes(sp_current_device());
    sp_scope scope = sp_scope_open();
    sp_tensor *x = sp_slice(sp_transpose(sp_cast(VALUES(SP_SHAPE(2, 3), 0, 1, 0, 0, 1, 1), _i), 0, 1), 0, 1, 3);
    const void *data = sp_data(x);
    DLManagedTensor *plain = sp_to_dlpack(x);
    DLManagedTensorVersioned *versioned = sp_to_dlpack_versioned(x);
    sp_scope_close(scope);

    const DLTensor *t = &versioned->dl_tensor;
    ck_assert(versioned->version.major == 1 && !versioned->flags && t->data == data && !t->byte_offset);
    ck_assert(t->ndim == 2 && t->shape[0] == 2 && t->shape[1] == 2 && t->strides[0] == 1 && t->strides[1] == 3);
    ck_assert(t->device.device_type == current_place().device_type && !t->device.device_id);
    ck_assert_mem_eq(&t->dtype, &types[_i], sizeof t->dtype);
    scope = sp_scope_open();
    x = sp_from_dlpack(plain);
    ck_assert_int_eq(sp_dtype_of(x), _i);
    assert_close(x, VALUES(SP_SHAPE(2, 2), 1, 1, 0, 1), 0);
    sp_scope_close(scope);

    ck_assert_uint_gt(sp_live_bytes(sp_current_device()), live);
    pthread_t thread;
    ck_assert(!pthread_create(&thread, NULL, delete_there, versioned) && !pthread_join(thread, NULL));
    ck_assert_uint_eq(sp_live_bytes(sp_current_device()), live);
}
END_TEST

START_TEST(no_elements_and_no_axes_cross) {
    ck_assert(sp_check_shape(sp_from_dlpack(sp_to_dlpack(sp_zeros(SP_SHAPE(2, 0)))), "x", SP_SHAPE(2, 0)));
    assert_close(sp_from_dlpack(sp_to_dlpack(sp_ones(SP_NO_AXES))), VALUES(SP_NO_AXES, 1), 0);
}
END_TEST

START_TEST(memory_without_pointers_is_not_exported) {
    assert_refused(sp_to_dlpack(sp_ones(SP_SHAPE(2))), "no pointers into the memory of webgpu");
}
END_TEST

void add_tests(void) {
    add_webgpu_test(memory_without_pointers_is_not_exported, 1);
    add_cpu_and_cuda_test(an_import_has_any_strides_and_copies_only_negative_ones, 5);
    add_cpu_and_cuda_test(read_only_memory_is_never_written, 1);
    add_cpu_and_cuda_test(a_refused_import_stays_the_callers, 1);
    add_cpu_test(running_out_of_memory_deletes_once_or_never, 5);
    add_cpu_and_cuda_test(an_export_outlives_its_scope, 8);
    add_cpu_and_cuda_test(no_elements_and_no_axes_cross, 1);
    add_cpu_and_cuda_test(strides_that_overlap_are_read_but_not_written, 1);
}

#else

START_TEST(a_build_without_the_header_says_so) { assert_refused(sp_to_dlpack(sp_ones(SP_NO_AXES)), "dlpack.h"); }
END_TEST

void add_tests(void) { add_cpu_test(a_build_without_the_header_says_so, 1); }

#endif
