// Ownership, settings, errors, memory and threads.
#include <math.h>
#include <pthread.h>

#include "tensor/allocator.h"
#include "tensor/scope.h"
#include "tests/support/failing.h"
#include "tests/support/support.h"

static size_t live(void) { return sp_live_bytes(sp_current_device()); }

START_TEST(a_scope_frees_what_it_and_its_inner_scopes_own) {
    sp_scope outer = sp_scope_open();
    sp_zeros(SP_SHAPE(100));
    sp_scope inner = sp_scope_open();
    sp_empty(SP_SHAPE(10), SP_F64);
    ck_assert_uint_eq(live(), 480);
    sp_scope_close(outer);
    ck_assert_uint_eq(live(), 0);
    sp_scope_close(inner);
    assert_error("not open");
}
END_TEST

START_TEST(results_can_outlive_their_scope) {
    sp_scope outer = sp_scope_open(), inner = sp_scope_open();
    sp_tensor *dropped = sp_ones(SP_SHAPE(1000)), *kept = sp_ones(SP_SHAPE(1)), *retained = sp_ones(SP_SHAPE(10));
    sp_keep(kept);
    sp_retain(retained);
    sp_tensor *returned = sp_scope_return(inner, sp_add(sp_slice(dropped, 0, 0, 100), kept));
    ck_assert_uint_eq(live(), 4 + 40 + 400);
    assert_close(returned, sp_full(SP_SHAPE(100), 2, SP_F32), 0);
    sp_scope_close(outer);
    ck_assert_uint_eq(live(), 40);
    sp_release(retained);
    ck_assert_uint_eq(live(), 0);
}
END_TEST

START_TEST(a_view_keeps_its_storage) {
    sp_scope scope = sp_scope_open();
    sp_tensor *view = sp_scope_return(scope, sp_slice_step(sp_arange(0, 10, 1), 0, 1, SP_END, 4));
    ck_assert_int_eq(sp_stride(view, 0), 4);
    assert_close(view, VALUES(SP_SHAPE(3), 1, 5, 9), 0);
}
END_TEST

START_TEST(settings_last_until_their_scope_closes) {
    sp_tensor *x = leaf_copy(sp_ones(SP_SHAPE(2, 2)));
    sp_scope outer = sp_scope_open();
    sp_use_grad(false);
    sp_use_mixed_precision(true);
    sp_use_dtype(SP_F64);
    sp_scope inner = sp_scope_open();
    sp_use_grad(true);
    sp_use_mixed_precision(false);
    ck_assert(sp_requires_grad(sp_matmul(x, x)) && sp_dtype_of(sp_matmul(x, x)) == SP_F32);
    sp_scope_close(inner);
    ck_assert(!sp_requires_grad(sp_matmul(x, x)) && sp_dtype_of(sp_matmul(x, x)) == SP_BF16);
    ck_assert_int_eq(sp_dtype_of(sp_zeros(SP_NO_AXES)), SP_F64);
    sp_scope_close(outer);
    ck_assert(sp_requires_grad(sp_matmul(x, x)) && sp_dtype_of(sp_matmul(x, x)) == SP_F32);
    ck_assert_int_eq(sp_dtype_of(sp_zeros(SP_NO_AXES)), SP_F32);
    sp_use_dtype(SP_I32);
    assert_error("no float dtype");
    sp_use_device((sp_device)7);
    assert_error("no device 7");
}
END_TEST

static void change_settings_in_scopes(void *unused) {
    (void)unused;
    sp_scope outer = sp_scope_open();
    sp_use_dtype(SP_F64);
    sp_scope inner = sp_scope_open();
    sp_use_dtype(SP_BF16);
    sp_keep(sp_ones(SP_SHAPE(3)));
    sp_scope_open();
    sp_scope_close(inner);
    sp_scope_close(outer);
    ck_assert_int_eq(spi_current_settings()->dtype, SP_F32);
}

START_TEST(a_scope_that_found_no_memory_still_undoes_its_settings) {
    ck_assert_int_gt(fail_each_allocation(change_settings_in_scopes, NULL, NULL, _i), 3);
}
END_TEST

START_TEST(the_first_error_stays_and_stops_every_op) {
    sp_tensor *a = sp_zeros(SP_SHAPE(3, 4)), *b = sp_ones(SP_SHAPE(5, 2));
    ck_assert_ptr_null(sp_matmul(a, b));
    ck_assert(!sp_add(a, a) && !sp_zeros(SP_SHAPE(1)) && !sp_copy_into(a, sp_number(1)) && isnan(sp_item(a)));
    ck_assert(!sp_cast(a, SP_F32) && !sp_contiguous(a) && !sp_detach(a) && !sp_data(a));
    ck_assert_str_eq(sp_error(), "matmul: [3, 4] x [5, 2]: inner sizes differ");
    sp_clear_error();
    ck_assert_double_eq(sp_item(sp_sum(a, SP_ALL_AXES)), 0);
}
END_TEST

START_TEST(impossible_sizes_are_errors_that_the_program_survives) {
    assert_refused(sp_zeros(SP_SHAPE(1LL << 40, 1LL << 40)), "overflows");
    assert_refused(sp_zeros(SP_SHAPE(0, 1LL << 40, 1LL << 40)), "overflows");
    assert_refused(sp_zeros(SP_SHAPE(2, -1)), "negative");
    assert_refused(sp_zeros(SP_SHAPE(1, 1, 1, 1, 1, 1, 1, 1, 1)), "9 axes");
    assert_refused(sp_empty(SP_SHAPE(1LL << 50), SP_F32), "out of memory");
    assert_refused(sp_empty(SP_SHAPE(1), (sp_dtype)99), "no dtype 99");
    ck_assert_double_eq(sp_item(sp_sum(sp_ones(SP_SHAPE(5)), 0)), 5);
}
END_TEST

START_TEST(two_devices_do_not_mix) {
    sp_tensor *here = leaf_copy(sp_ones(SP_SHAPE(3))), *on_cpu = sp_to_device(here, SP_CPU);
    if (sp_current_device() != SP_CPU) assert_refused(sp_add(here, on_cpu), "and another on cpu");
    sp_tensor *doubled = sp_mul_scalar(on_cpu, 2);
    ck_assert_int_eq(sp_device_of(doubled), SP_CPU);
    sp_backward(sp_sum(doubled, 0));
    ck_assert_int_eq(sp_device_of(sp_grad(here)), sp_current_device());
    assert_close(sp_grad(here), VALUES(SP_SHAPE(3), 2, 2, 2), 0);
}
END_TEST

static const void *address_of_a_new_tensor(void) {
    sp_scope scope = sp_scope_open();
    const void *address = sp_data(sp_empty(SP_SHAPE(1000), SP_F32));
    sp_scope_close(scope);
    return address;
}

START_TEST(pools_reuse_their_own_blocks) {
    spi_pool *pools[] = {spi_pool_new(sp_current_device()), spi_pool_new(sp_current_device())};
    const void *addresses[4];
    for (int i = 0; i < 4; i++) {
        spi_use_pool(sp_current_device(), pools[i % 2]);
        addresses[i] = address_of_a_new_tensor();
    }
    ck_assert(addresses[0] == addresses[2] && addresses[1] == addresses[3] && addresses[0] != addresses[1]);
    sp_tensor *survivor = sp_ones(SP_SHAPE(7));
    spi_use_pool(sp_current_device(), NULL);
    for (int i = 0; i < 2; i++) spi_pool_release(pools[i]);
    ck_assert_double_eq(sp_item(sp_sum(survivor, 0)), 7);
}
END_TEST

START_TEST(the_peak_follows_live_bytes) {
    sp_reset_peak_bytes(sp_current_device());
    address_of_a_new_tensor();
    ck_assert_uint_eq(sp_peak_bytes(sp_current_device()), 4000);
    sp_release_cached_memory();
    sp_reset_peak_bytes(sp_current_device());
    ck_assert_uint_eq(sp_peak_bytes(sp_current_device()), 0);
}
END_TEST

typedef struct {
    bool fails;
    sp_tensor *result;
} errand;

// Leaves its scope open: the end of the thread closes it.
static void *run_errand(void *argument) {
    errand *errand = argument;
    sp_scope_open();
    sp_seed(5);
    if (errand->fails) sp_fail("only here");
    sp_tensor *x = leaf_copy(sp_randn(SP_SHAPE(20, 20)));
    for (int i = 0; i < 50; i++) sp_backward(sp_sum(sp_matmul(x, x), SP_ALL_AXES));
    sp_retain(errand->result = sp_grad(x));
    return NULL;
}

START_TEST(threads_have_their_own_state) {
    errand errands[3] = {{.fails = true}};
    pthread_t threads[3];
    for (int i = 0; i < 3; i++) pthread_create(&threads[i], NULL, run_errand, &errands[i]);
    for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
    ck_assert(!errands[0].result && !sp_error());
    ck_assert_uint_eq(live(), 2 * sizeof(float[20][20]));
    assert_close(errands[1].result, errands[2].result, 0);
    for (int i = 1; i < 3; i++) sp_release(errands[i].result);
}
END_TEST

void add_tests(void) {
    add_device_test(a_scope_frees_what_it_and_its_inner_scopes_own, 1);
    add_device_test(results_can_outlive_their_scope, 1);
    add_device_test(a_view_keeps_its_storage, 1);
    add_device_test(settings_last_until_their_scope_closes, 1);
    add_cpu_test(a_scope_that_found_no_memory_still_undoes_its_settings, 2);
    add_device_test(the_first_error_stays_and_stops_every_op, 1);
    add_device_test(impossible_sizes_are_errors_that_the_program_survives, 1);
    add_device_test(two_devices_do_not_mix, 1);
    add_cpu_and_cuda_test(pools_reuse_their_own_blocks, 1);
    add_cpu_and_cuda_test(the_peak_follows_live_bytes, 1);
    add_cpu_test(threads_have_their_own_state, 1);
}
