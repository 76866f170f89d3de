// Why a device cannot be used.
#include <string.h>

#include "tests/support/support.h"

START_TEST(a_missing_device_says_why) {
    for (sp_device device = SP_CPU; device <= SP_WEBGPU + 1; device++) {
        const char *reason = sp_device_unavailable_reason(device);
        ck_assert_ptr_null(sp_error());
        ck_assert_int_eq(reason == NULL, sp_has_device(device));
        if (device != SP_CUDA && device != SP_WEBGPU) ck_assert_int_eq(reason == NULL, device == SP_CPU);
        if (device > SP_WEBGPU || !reason) continue;
        ck_assert_uint_gt(strlen(reason), 10);
        ck_assert(sp_best_device() != device && sp_preferred_device() != device);
        sp_use_device(device);
        assert_error(reason);
    }
}
END_TEST

void add_tests(void) { add_device_test(a_missing_device_says_why, 1); }
