// The bf16 copies that mixed precision keeps: none goes stale.
#include "tests/support/support.h"

// Writes one f32 through a pointer into the memory of the current device.
static void write_through(void *pointer, float value) {
    sp_scope scope = sp_scope_open();
    sp_copy_into(sp_wrap_array(pointer, SP_SHAPE(1), SP_F32, sp_current_device(), NULL, NULL), sp_number(value));
    sp_scope_close(scope);
}

// A pointer that is fetched before the first cast, one fetched after it, and an array that the weight wraps.
START_TEST(a_weight_written_through_a_kept_pointer_is_cast_again) {
    sp_use_mixed_precision(true);
    sp_tensor *x = sp_ones(SP_SHAPE(1, 1)), *weight = sp_ones(SP_SHAPE(1, 1));
    void *kept = _i == 1 ? NULL : sp_mutable_data(weight);
    if (_i == 2) weight = sp_wrap_array(kept, SP_SHAPE(1, 1), SP_F32, sp_current_device(), NULL, NULL);
    sp_module_add_parameter(sp_module_new(NULL, "model"), "weight", weight);
    ck_assert_double_eq(sp_item(sp_apply_linear(x, weight, NULL)), 1);
    if (!kept) kept = sp_mutable_data(weight);
    for (int value = 2; value <= 4; value++) {
        write_through(kept, (float)value);
        ck_assert_double_eq(sp_item(sp_apply_linear(x, weight, NULL)), value);
        ck_assert_double_eq(sp_item(sp_matmul(x, weight)), value);
        ck_assert_double_eq(sp_item(sp_autocast(weight)), value);
    }
}
END_TEST

START_TEST(an_activation_written_through_a_pointer_is_cast_again) {
    sp_use_mixed_precision(true);
    sp_tensor *normed = sp_apply_rms_norm(sp_ones(SP_SHAPE(1)), NULL, 0);
    write_through(sp_mutable_data(normed), 3);
    ck_assert_double_eq(sp_item(sp_autocast(normed)), 3);
}
END_TEST

START_TEST(autocast_shares_a_parameters_copy_until_either_is_written) {
    sp_tensor *weight =
        sp_module_add_parameter(sp_module_new(NULL, "model"), "weight", sp_full(SP_SHAPE(2), 70000, SP_F32));
    ck_assert_ptr_eq(sp_autocast(weight), weight);
    sp_use_mixed_precision(true);
    ck_assert_int_eq(sp_dtype_of(sp_autocast(VALUES(SP_SHAPE(1), 1))), SP_F64);
    sp_tensor *cast = sp_autocast(weight);
    assert_close(cast, VALUES(SP_SHAPE(2), 70144, 70144), 0);
    ck_assert_ptr_eq(sp_data(sp_autocast(weight)), sp_data(cast));
    sp_backward(sp_sum(sp_mul_scalar(cast, 3), 0));
    assert_close(sp_grad(weight), VALUES(SP_SHAPE(2), 3, 3), 0);
    ck_assert_int_eq(sp_dtype_of(sp_grad(weight)), SP_F32);

    sp_use_grad(false);
    sp_copy_into(weight, sp_number(2));
    sp_copy_into(sp_autocast(weight), sp_number(5));
    assert_close(sp_autocast(weight), VALUES(SP_SHAPE(2), 2, 2), 0);
}
END_TEST

// Between the steps nothing happens, or the old cast is still held, or the weight is written; or a step is skipped.
START_TEST(a_cast_follows_the_optimiser) {
    sp_module *model = sp_module_new(NULL, "model");
    sp_tensor *weight = sp_module_add_parameter(model, "weight", sp_randn(SP_SHAPE(70, 70)));
    sp_optimizer *optimizer =
        _i % 2 ? sp_sgd_new(model, sp_sgd_defaults(0.5)) : sp_adamw_new(model, sp_adamw_defaults(0.5));
    sp_use_mixed_precision(true);
    for (int step = 0; step < 3; step++) {
        sp_scope scope = sp_scope_open();
        sp_tensor *old = sp_autocast(weight), *old_values = sp_clone(sp_detach(old));
        assert_close(old, sp_cast(sp_to_device(weight, SP_CPU), SP_BF16), 0);
        if (_i / 2 != 1) sp_scope_close(scope);
        if (_i / 2 >= 2) sp_copy_into(weight, sp_randn(SP_SHAPE(70, 70)));
        sp_set_grad(weight, _i / 2 == 3 ? NULL : sp_randn(SP_SHAPE(70, 70)));
        sp_optimizer_step(optimizer);
        if (_i / 2 == 1) assert_close(old, old_values, 0);
    }
}
END_TEST

void add_tests(void) {
    add_cpu_and_cuda_test(a_cast_follows_the_optimiser, 8);
    add_cpu_and_cuda_test(a_weight_written_through_a_kept_pointer_is_cast_again, 3);
    add_cpu_and_cuda_test(an_activation_written_through_a_pointer_is_cast_again, 1);
    add_cpu_and_cuda_test(autocast_shares_a_parameters_copy_until_either_is_written, 1);
}
