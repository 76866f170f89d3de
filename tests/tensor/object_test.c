// Pointers to dead objects and to other kinds. tests/api/pointers_test.c gives them to every public call.
#include "tensor/object.h"

#include "tests/support/support.h"

START_TEST(a_tensor_whose_scope_has_closed_says_so) {
    bool before = spi_keeps_dead_objects;
    spi_keeps_dead_objects = true;
    sp_scope scope = sp_scope_open();
    sp_tensor *dead = sp_ones(SP_SHAPE(2));
    sp_scope_close(scope);
    sp_tensor *next = sp_zeros(SP_SHAPE(2));  // which would otherwise take its place
    assert_refused(sp_add(dead, next), "is a tensor that is used after its scope closed");
    sp_release(dead);
    assert_error("used after its scope closed");
    spi_keeps_dead_objects = before;
}
END_TEST

START_TEST(another_kind_of_object_is_named) {
    assert_refused(sp_module_of(sp_ones(SP_SHAPE(64))), "is a tensor, and not a module");
    assert_refused(sp_neg((sp_tensor *)sp_module_new(NULL, "model")), "is a module, and not a tensor");
    sp_retain((void *)sp_to_string(sp_ones(SP_SHAPE(8))));
    assert_error("is not an object");
}
END_TEST

START_TEST(settings_read_back_as_they_were_set) {
    sp_scope scope = sp_scope_open_named("inner");
    sp_use_dtype(SP_F64), sp_use_executor(SP_REFERENCE), sp_use_grad(false), sp_use_tf32(true), sp_use_nan_search(true);
    sp_settings s = sp_current_settings();
    ck_assert(s.device == sp_current_device() && s.dtype == SP_F64 && s.executor == SP_REFERENCE);
    ck_assert(!s.grad && !s.mixed_precision && s.tf32 && !s.deterministic && s.nan_search);
    assert_refused(sp_fail("wrong"), "inner: wrong");
    sp_scope_close(scope);
    ck_assert(sp_current_settings().grad && !sp_current_settings().tf32);
}
END_TEST

void add_tests(void) {
    add_cpu_test(a_tensor_whose_scope_has_closed_says_so, 1);
    add_cpu_test(another_kind_of_object_is_named, 1);
    add_device_test(settings_read_back_as_they_were_set, 1);
}
