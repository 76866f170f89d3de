// The random ops, which op_cases.h cannot hold: their distributions, and that a seed fixes them.
#include <math.h>
#include <omp.h>

#include "tests/support/support.h"

enum { COUNT = 40000 };

// An event of probability p happened about as often as it should: within five standard deviations.
static void assert_share(sp_tensor *happened, double p) {
    double count = (double)sp_numel(happened), share = sp_item(sp_sum(happened, SP_ALL_AXES)) / count;
    ck_assert_msg(fabs(share - p) <= 5 * sqrt(p * (1 - p) / count), "a share of %g, not %g", share, p);
}

START_TEST(uniform_and_normal_have_their_distributions) {
    sp_use_dtype((sp_dtype)_i);
    sp_tensor *uniform = sp_rand(SP_SHAPE(COUNT)), *normal = sp_randn(SP_SHAPE(COUNT));
    ck_assert(sp_dtype_of(uniform) == (sp_dtype)_i && sp_dtype_of(normal) == (sp_dtype)_i);
    for (int i = 0; i <= 8; i++) {
        assert_share(sp_lt(uniform, sp_number(i / 8.0)), i / 8.0);
        double z = 0.75 * (i - 4);
        assert_share(sp_lt(normal, sp_number(z)), erfc(-z / sqrt(2)) / 2);
    }
    // Neither neighbours nor successive draws are related.
    assert_share(sp_gt(sp_mul(sp_slice(normal, 0, 1, SP_END), sp_slice(normal, 0, 0, -1)), sp_number(0)), 0.5);
    assert_share(sp_gt(sp_mul(normal, sp_randn(SP_SHAPE(COUNT))), sp_number(0)), 0.5);
    ck_assert_int_eq(sp_numel(sp_randn(SP_SHAPE(0, 3))), 0);
}
END_TEST

START_TEST(integers_cover_their_range_evenly) {
    sp_tensor *x = sp_randint(SP_SHAPE(COUNT), -2, 3);
    for (int value = -3; value <= 3; value++)
        assert_share(sp_eq(x, sp_integer(value)), value >= -2 && value < 3 ? 0.2 : 0);
    assert_share(sp_lt(sp_randint(SP_SHAPE(COUNT), INT64_MIN, INT64_MAX), sp_integer(INT64_MIN / 2)), 0.25);
    assert_refused(sp_randint(SP_SHAPE(1), 3, 3), "randint");
}
END_TEST

START_TEST(permutations_are_whole_and_even) {
    sp_tensor *order = sp_randperm(5003), *counting = sp_arange(0, 5003, 1);
    assert_close(sp_gather(order, 0, sp_argsort(order, 0, false)), counting, 0);
    assert_share(sp_lt(sp_slice(order, 0, 0, 2500), sp_integer(1000)), 1000 / 5003.0);
    ck_assert_int_eq(sp_numel(sp_randperm(0)), 0);
    assert_refused(sp_randperm(-1), "-1");
}
END_TEST

START_TEST(samples_follow_the_softmax) {
    double shares[] = {0.125, 0, 0.625, 0.25};
    sp_tensor *logits = sp_cast(sp_add_scalar(sp_log(sp_from_array(shares, SP_SHAPE(4), SP_F64)), 1), (sp_dtype)_i);
    sp_tensor *drawn = sp_sample(sp_expand(logits, SP_SHAPE(2, 5000, 4)));
    ck_assert(sp_ndim(drawn) == 2 && sp_dtype_of(drawn) == SP_I64);
    for (int i = 0; i < 4; i++) assert_share(sp_eq(drawn, sp_integer(i)), shares[i]);
    assert_refused(sp_sample(sp_zeros(SP_SHAPE(3, 0))), "sample");
    assert_refused(sp_sample(sp_zeros(SP_NO_AXES)), "sample");
}
END_TEST

START_TEST(a_seed_keeps_the_samples_of_the_first_release) {
    sp_seed(5);
    sp_tensor *drawn = sp_sample(sp_add_scalar(sp_randn(SP_SHAPE(12, 50)), -200));
    assert_close(drawn, VALUES(SP_SHAPE(12), 29, 11, 29, 48, 29, 32, 21, 46, 45, 38, 9, 19), 0);
    ck_assert_double_eq(sp_item(sp_randint(SP_NO_AXES, 0, 1000000)), 215618);
}
END_TEST

START_TEST(a_row_that_gives_no_class_is_an_error) {
    const double rows[][3] = {{-INFINITY, -INFINITY, -INFINITY}, {1, 2, NAN}, {NAN, 1, -INFINITY}, {0, INFINITY, 1}};
    sp_tensor *logits = sp_zeros(SP_SHAPE(5, 3));
    sp_copy_into(sp_select(logits, 0, 3), sp_from_array(rows[_i], SP_SHAPE(3), SP_F64));
    assert_refused(!isnan(sp_item(sp_sum(sp_sample(logits), 0))), "a row of logits to sample from");
    ck_assert_double_eq(sp_item(sp_sample(VALUES(SP_SHAPE(3), -INFINITY, -1e30, -INFINITY))), 1);
}
END_TEST

START_TEST(dropout_scales_what_it_keeps_and_its_gradient) {
    sp_use_dtype((sp_dtype)_i);
    sp_tensor *x = sp_set_requires_grad(strided_copy(sp_add_scalar(sp_rand(SP_SHAPE(200, 200)), 1)), true);
    sp_tensor *out = sp_dropout(x, 0.3, true), *kept = sp_ne(out, sp_number(0));
    ck_assert_int_eq(sp_dtype_of(out), _i);
    assert_share(kept, 0.7);
    sp_tensor *factor = sp_mul_scalar(sp_cast(kept, SP_F64), 1 / 0.7), *upstream = sp_randn(sp_shape_of(x));
    assert_close(out, sp_mul(factor, x), tolerance_of((sp_dtype)_i));
    sp_backward_from(SP_TENSORS(out), SP_TENSORS(upstream));
    assert_close(sp_grad(x), sp_mul(factor, upstream), tolerance_of((sp_dtype)_i));

    // A small p is not lost to the dtype's rounding.
    assert_share(sp_eq(sp_dropout(x, 0.001, true), sp_number(0)), 0.001);
    ck_assert(sp_dropout(x, 0.3, false) == x);
    assert_close(sp_dropout(x, 0, true), x, 0);
    assert_close(sp_dropout(x, 1, true), sp_zeros(sp_shape_of(x)), 0);
    assert_refused(sp_dropout(x, 1.5, true), "1.5");
    assert_refused(sp_dropout(x, NAN, false), "dropout");
}
END_TEST

static sp_tensor *draw(int kind) {
    switch (kind) {
        case 0: return sp_rand(SP_SHAPE(COUNT));
        case 1: return sp_randn(SP_SHAPE(COUNT));
        case 2: return sp_randint(SP_SHAPE(COUNT), 0, 1000);
        case 3: return sp_randperm(3001);
        case 4: return sp_sample(sp_zeros(SP_SHAPE(1000, 40)));
        default: return sp_dropout(sp_ones(SP_SHAPE(COUNT)), 0.5, true);
    }
}

START_TEST(a_seed_gives_one_stream_on_any_device_and_thread_count) {
    int threads = omp_get_max_threads();
    // WGSL promises neither a fused multiply-add nor a correctly rounded root, so its normals may differ in the last
    // bits.
    const double tolerance = sp_current_device() == SP_WEBGPU && _i == 1 ? 3e-7 : 1e-7;
    omp_set_num_threads(3);
    sp_seed(7);
    sp_tensor *first = draw(_i);
    sp_random_state state = sp_get_random_state();
    sp_tensor *second = draw(_i);
    ck_assert(relative_error(second, first) > 0.1);

    sp_use_device(SP_CPU);
    omp_set_num_threads(1);
    sp_seed(7);
    assert_close(draw(_i), first, tolerance);
    sp_seed(8);
    ck_assert(relative_error(draw(_i), first) > 0.1);
    sp_set_random_state(state);
    assert_close(draw(_i), second, tolerance);
    omp_set_num_threads(threads);
}
END_TEST

void add_tests(void) {
    add_device_test(uniform_and_normal_have_their_distributions, SP_BF16 + 1);
    add_device_test(integers_cover_their_range_evenly, 1);
    add_device_test(permutations_are_whole_and_even, 1);
    add_device_test(samples_follow_the_softmax, SP_BF16 + 1);
    add_device_test(a_seed_keeps_the_samples_of_the_first_release, 1);
    add_device_test(a_row_that_gives_no_class_is_an_error, 4);
    add_device_test(dropout_scales_what_it_keeps_and_its_gradient, SP_BF16 + 1);
    add_device_test(a_seed_gives_one_stream_on_any_device_and_thread_count, 6);
}
