// The calls for ranks in a process that no launcher has started. tests/examples/jobs_test.c has real jobs.
#include "tests/support/support.h"

START_TEST(a_lone_process_is_rank_0_of_1) {
    ck_assert(sp_ranks_start(1) && sp_rank() == 0 && sp_rank_count() == 1 && sp_rank_seed(5) == 5);
    ck_assert_str_eq(sp_rank_engine(sp_current_device()), "none");
    sp_module *model = sp_module_new(NULL, "model");
    sp_tensor *x = sp_module_add_parameter(model, "x", VALUES(SP_SHAPE(2), 1, -2));
    ck_assert(sp_ranks_broadcast(model) && sp_ranks_backward(model, sp_sum(sp_mul(sp_rank_share(x), x), 0)));
    assert_close(sp_grad(x), VALUES(SP_SHAPE(2), 2, -4), 0);

    sp_tensor *sum = sp_ranks_sum(x);
    ck_assert(!sp_requires_grad(sum) && sp_device_of(sum) == sp_current_device());
    assert_close(sum, x, 0);
    sp_copy_into(sum, sp_number(0));
    assert_close(x, VALUES(SP_SHAPE(2), 1, -2), 0);
    ck_assert_int_eq(sp_dtype_of(sp_ranks_sum(sp_cast(x, SP_BF16))), SP_BF16);
    ck_assert_int_eq(sp_dtype_of(sp_ranks_sum(sp_cast(x, SP_BOOL))), SP_I64);
    ck_assert(sp_ranks_finish());
}
END_TEST

static void sum_a_zero(void *context) {
    (void)context;
    sp_ranks_sum(sp_zeros(SP_NO_AXES));
}

START_TEST(one_rank_refuses_what_many_would) {
    assert_refused(sp_ranks_start(0), "the timeout is 0");
    assert_refused(sp_rank_share(sp_zeros(SP_NO_AXES)), "rank_share");
    assert_refused(sp_step_run(sp_step_new(sum_a_zero, NULL)), "not allowed inside a step");
    sp_fail("earlier");
    ck_assert(!sp_ranks_finish());
    assert_error("earlier");
}
END_TEST

void add_tests(void) {
    add_device_test(a_lone_process_is_rank_0_of_1, 1);
    add_cpu_test(one_rank_refuses_what_many_would, 1);
}
