// Data in and out, copies in place, shared storage, and values that a tolerance would blur.
#include <math.h>

#include "tests/support/support.h"

START_TEST(arrays_go_in_and_come_out_of_any_view) {
    int32_t in[] = {1, 2, 3, 4, 5, 6};
    sp_tensor *x = sp_from_array(in, SP_SHAPE(2, 3), SP_I32);
    in[0] = 9;
    float out[7] = {0, 0, 0, 0, 0, 0, -1};
    ck_assert(sp_to_array(sp_transpose(x, 0, 1), out, 6, SP_F32));
    ck_assert_mem_eq(out, ((float[]){1, 4, 2, 5, 3, 6, -1}), sizeof out);
    ck_assert_double_eq(sp_item(sp_slice(sp_select(x, 0, 1), 0, 2, 3)), 6);
    ck_assert(sp_to_array(sp_from_array(NULL, SP_SHAPE(0, 2), SP_F32), NULL, 0, SP_F32));

    assert_refused(sp_to_array(x, out, 7, SP_F32), "[2, 3]");
    assert_refused(sp_to_array(x, NULL, 6, SP_F32), "NULL");
    assert_refused(sp_to_array(NULL, out, 6, SP_F32), "NULL");
    assert_refused(sp_from_array(NULL, SP_SHAPE(1), SP_F32), "NULL");
    assert_refused(!isnan(sp_item(x)), "[2, 3]");
    assert_refused(!isnan(sp_item(NULL)), "NULL");
    sp_fail("earlier");
    ck_assert(!sp_to_array(x, out, 6, SP_I32) && out[0] == 1);
    assert_error("earlier");
}
END_TEST

START_TEST(any_byte_but_zero_is_true) {
    sp_tensor *flags = sp_from_array((uint8_t[]){0, 2, 255}, SP_SHAPE(3), SP_BOOL);
    ck_assert_double_eq(sp_item(sp_sum(flags, 0)), 2);
}
END_TEST

START_TEST(bf16_rounds_to_nearest_even) {
    sp_tensor *x = VALUES(SP_SHAPE(7), 70000, 257, 259, -257.5, 3.4e38, NAN, 0x1p-130);
    sp_tensor *rounded = sp_cast(sp_cast(x, (sp_dtype)_i), SP_BF16);
    assert_close(rounded, VALUES(SP_SHAPE(7), 70144, 256, 260, -258, INFINITY, NAN, 0x1p-130), 0);
}
END_TEST

START_TEST(a_number_is_compared_in_the_tensor_s_dtype) {
    sp_tensor *x = sp_full(SP_SHAPE(1), 0.3, (sp_dtype)_i);
    ck_assert_double_eq(sp_item(sp_eq(x, sp_number(0.3))), 1);
    ck_assert_double_eq(sp_item(sp_gt(x, sp_number(0.3))), 0);
    ck_assert_double_eq(sp_item(sp_eq(sp_full(SP_NO_AXES, 0.3, SP_F64), x)), 1);
}
END_TEST

START_TEST(large_integers_stay_exact) {
    const int64_t big = (INT64_C(1) << 60) + 1;
    sp_tensor *x = sp_from_array((int64_t[]){big, big - 1, INT64_MIN}, SP_SHAPE(3), SP_I64);
    sp_tensor *pair = sp_slice(x, 0, 0, 2), *last = sp_select(x, 0, 2);
    sp_tensor *results = sp_stack(
        SP_TENSORS(sp_sum(pair, 0), sp_max(x, 0), sp_argmin(pair, 0), sp_select(sp_argsort(pair, 0, false), 0, 0),
                   sp_sum(sp_eq(x, sp_integer(big)), 0), sp_sum(sp_remainder(pair, sp_integer(2)), 0),
                   sp_min(sp_floor_div(pair, sp_integer(-2)), 0), sp_remainder(last, sp_integer(-1)),
                   sp_floor_div(last, sp_integer(-1)), sp_select(sp_arange(big, big + 9, 2), 0, -1)),
        0);
    int64_t got[10], want[] = {2 * big - 1, big, 1, 1, 1, 1, -(big + 1) / 2, 0, INT64_MIN, big + 8};
    ck_assert_msg(sp_to_array(results, got, 10, SP_I64), "%s", sp_error());
    ck_assert_mem_eq(got, want, sizeof want);
    // The sum of i32 is not held to their range.
    ck_assert_double_eq(sp_item(sp_sum(sp_full(SP_SHAPE(4), INT32_MAX, SP_I32), 0)), 4.0 * INT32_MAX);
}
END_TEST

START_TEST(a_long_f32_sum_does_not_drift) {
    const int64_t count = 1 << 20;
    sp_tensor *x = sp_full(SP_SHAPE(count, 2), 0.1, SP_F32);
    assert_close(sp_mean(x, SP_ALL_AXES), VALUES(SP_NO_AXES, 0.1), 1e-5);
    assert_close(sp_mean(x, 0), VALUES(SP_SHAPE(2), 0.1, 0.1), 1e-5);
    assert_close(sp_mean(sp_transpose(x, 0, 1), 1), VALUES(SP_SHAPE(2), 0.1, 0.1), 1e-5);
}
END_TEST

START_TEST(views_share_storage_and_copies_do_not) {
    sp_tensor *x = sp_zeros(SP_SHAPE(2, 6)), *parts[2];
    sp_split(x, 1, 2, NULL, parts);
    sp_tensor *views[] = {sp_reshape(x, SP_SHAPE(3, 4)),
                          sp_reshape(sp_transpose(x, 0, 1), SP_SHAPE(2, 3, 2)),
                          sp_reshape(sp_slice_step(x, 1, 0, 6, 2), SP_SHAPE(6)),
                          sp_permute(sp_unsqueeze(x, 1), SP_SHAPE(2, 0, 1)),
                          sp_squeeze(sp_expand(x, SP_SHAPE(4, 1, 2, 6)), 1),
                          sp_select(x, 1, 4),
                          parts[1]};
    sp_tensor *clone = sp_clone(x), *packed = sp_contiguous(parts[1]);
    sp_copy_into(x, sp_number(3));
    for (int i = 0; i < 7; i++) assert_close(views[i], sp_full(sp_shape_of(views[i]), 3, SP_F32), 0);
    assert_close(clone, sp_zeros(SP_SHAPE(2, 6)), 0);
    assert_close(packed, sp_zeros(SP_SHAPE(2, 3)), 0);
    ck_assert(sp_contiguous(x) == x && sp_cast(x, SP_F32) == x && sp_to_device(x, sp_device_of(x)) == x);
}
END_TEST

START_TEST(a_copy_broadcasts_casts_and_crosses_devices) {
    sp_tensor *x = sp_full(SP_SHAPE(2, 4), -1, SP_I32);
    sp_tensor *source = sp_to_device(VALUES(SP_SHAPE(2, 1), 2.75, 5), SP_CPU);
    ck_assert(sp_copy_into(sp_slice_step(x, 1, 1, 4, 2), source));
    assert_close(x, VALUES(SP_SHAPE(2, 4), -1, 2, -1, 2, -1, 5, -1, 5), 0);
    ck_assert(sp_copy_into(source, sp_slice(x, 1, 0, 1)));
    assert_close(source, VALUES(SP_SHAPE(2, 1), -1, -1), 0);
}
END_TEST

START_TEST(a_copy_may_overlap_its_source) {
    sp_tensor *x = sp_arange(0, 40000, 1), *square = VALUES(SP_SHAPE(2, 2), 1, 2, 3, 4);
    ck_assert(sp_copy_into(sp_slice(x, 0, 1, SP_END), sp_slice(x, 0, 0, -1)));
    assert_close(sp_slice(x, 0, 1, SP_END), sp_arange(0, 39999, 1), 0);
    ck_assert(sp_copy_into(square, sp_transpose(square, 0, 1)));
    assert_close(square, VALUES(SP_SHAPE(2, 2), 1, 3, 2, 4), 0);
}
END_TEST

START_TEST(a_copy_is_not_recorded_and_guards_what_is) {
    sp_tensor *leaf = leaf_copy(sp_ones(SP_SHAPE(3))), *result = sp_exp(leaf), *plain = sp_zeros(SP_SHAPE(3));
    ck_assert(sp_copy_into(plain, leaf) && !sp_requires_grad(plain));
    assert_refused(sp_copy_into(result, plain), "recorded result");
    assert_refused(sp_copy_into(sp_slice(result, 0, 1, 2), sp_number(0)), "recorded result");
    assert_refused(sp_copy_into(sp_detach(result), plain), "recorded result");
    assert_refused(sp_copy_into(sp_expand(plain, SP_SHAPE(2, 3)), sp_number(0)), "overlaps itself");
    assert_refused(sp_copy_into(plain, sp_zeros(SP_SHAPE(2, 3))), "[2, 3]");
    assert_refused(sp_copy_into(plain, NULL), "NULL");
    assert_close(plain, sp_ones(SP_SHAPE(3)), 0);
}
END_TEST

START_TEST(an_op_runs_where_its_inputs_are) {
    sp_device device = sp_current_device();
    sp_tensor *x = sp_ones(SP_SHAPE(2, 2));
    sp_use_device(SP_CPU);
    sp_tensor *results[] = {sp_matmul(x, x), sp_add_scalar(x, 1), sp_dropout(x, 0.5, true), sp_sample(x), sp_max(x, 0)};
    for (int i = 0; i < 5; i++) ck_assert_int_eq(sp_device_of(results[i]), device);
    if (device == SP_CPU) return;
    sp_tensor *other = sp_ones(SP_SHAPE(2, 2));
    assert_refused(sp_add(x, other), "cpu");
    assert_refused(sp_matmul(other, x), "cpu");
    assert_refused(sp_apply_linear(x, x, sp_ones(SP_SHAPE(2))), "cpu");
    assert_refused(sp_apply_embedding(x, sp_arange(0, 2, 1)), "cpu");
    assert_refused(sp_concat(SP_TENSORS(x, other), 0), "cpu");
}
END_TEST

START_TEST(mixed_precision_narrows_products_alone) {
    sp_tensor *x = leaf_copy(sp_randn(SP_SHAPE(5, 7))), *weight = leaf_copy(sp_randn(SP_SHAPE(3, 7)));
    sp_tensor *want = sp_apply_linear(x, weight, NULL), *twice = sp_cast(x, SP_F64);
    sp_use_mixed_precision(true);
    sp_tensor *product = sp_apply_linear(x, weight, NULL);
    assert_close(product, want, tolerance_of(SP_BF16));
    ck_assert_int_eq(sp_dtype_of(product), SP_BF16);
    ck_assert_int_eq(sp_dtype_of(sp_matmul(x, sp_transpose(x, 0, 1))), SP_BF16);
    ck_assert_int_eq(sp_dtype_of(sp_apply_linear(twice, twice, NULL)), SP_F64);
    ck_assert_int_eq(sp_dtype_of(sp_apply_layer_norm(product, NULL, NULL, 1e-5)), SP_F32);
    ck_assert_int_eq(sp_dtype_of(sp_cross_entropy(product, sp_full(SP_SHAPE(5), 0, SP_I64))), SP_F32);
    ck_assert(sp_backward(sp_sum(product, SP_ALL_AXES)));
    ck_assert_int_eq(sp_dtype_of(sp_grad(weight)), SP_F32);
    assert_close(sp_grad(weight), sp_expand(sp_sum(x, 0), SP_SHAPE(3, 7)), tolerance_of(SP_BF16));
}
END_TEST

// 2 GiB of bools, of which only the end is touched; the rest of the pages are never mapped.
// TF32 keeps 10 bits of each factor, and so loses the 2^-12.
START_TEST(f32_products_are_full_unless_tf32_is_on) {
    sp_tensor *x = sp_full(SP_SHAPE(256, 256), 1 + 0x1p-12, SP_F32), *ones = sp_ones(SP_SHAPE(256, 256));
    sp_tensor *full = sp_full(SP_SHAPE(256, 256), 256.0625, SP_F32);
    sp_scope scope = sp_scope_open();
    sp_use_tf32(true);
    assert_close(sp_matmul(x, ones),
                 sp_current_device() == SP_CUDA && gpu_reaches(80, 0) ? sp_mul_scalar(ones, 256) : full, 0);
    assert_close(sp_matmul(sp_cast(x, SP_F64), ones), full, 0);
    sp_scope_close(scope);
    assert_close(sp_matmul(x, ones), full, 0);
}
END_TEST

START_TEST(offsets_past_two_to_the_31_are_right) {
    const int64_t rows = (1 << 21) + 1, width = 1024;
    sp_tensor *x = sp_empty(SP_SHAPE(rows, width), SP_BOOL), *corners = sp_slice_step(x, 0, 0, rows, rows - 1);
    sp_copy_into(corners, sp_integer(0));
    sp_copy_into(sp_select(sp_reshape(x, SP_SHAPE(-1)), 0, rows * width - 1), sp_integer(1));
    assert_close(sp_sum(corners, 1), VALUES(SP_SHAPE(2), 0, 1), 0);
    ck_assert_double_eq(sp_item(sp_argmax(sp_index_select(x, 0, sp_arange(rows - 1, rows, 1)), SP_ALL_AXES)), 1023);
}
END_TEST

void add_tests(void) {
    add_device_test(arrays_go_in_and_come_out_of_any_view, 1);
    add_device_test(any_byte_but_zero_is_true, 1);
    add_device_test(bf16_rounds_to_nearest_even, SP_F64 + 1);
    add_device_test(a_number_is_compared_in_the_tensor_s_dtype, SP_BF16 + 1);
    add_device_test(large_integers_stay_exact, 1);
    add_device_test(a_long_f32_sum_does_not_drift, 1);
    add_device_test(views_share_storage_and_copies_do_not, 1);
    add_device_test(a_copy_broadcasts_casts_and_crosses_devices, 1);
    add_device_test(a_copy_may_overlap_its_source, 1);
    add_device_test(a_copy_is_not_recorded_and_guards_what_is, 1);
    add_device_test(an_op_runs_where_its_inputs_are, 1);
    add_device_test(mixed_precision_narrows_products_alone, 1);
    add_device_test(f32_products_are_full_unless_tf32_is_on, 1);
    add_cpu_test(offsets_past_two_to_the_31_are_right, 1);
}
