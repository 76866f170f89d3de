// Work that is too large for the emulator and the sanitizers. A tensor past 2^31 elements must be right at its last
// one, which takes 2 GiB of memory on the CPU and 13 on a GPU.
#include <math.h>

#include "tests/support/support.h"

enum { ROWS = (1 << 21) + 1, WIDTH = 1 << 10 };

static sp_tensor *last_of(sp_tensor *x) { return sp_select(sp_reshape(x, SP_SHAPE(-1)), 0, -1); }

// The last element of the expression, whose memory is then freed.
#define LAST(expression) (scope = sp_scope_open(), last = sp_item(last_of(expression)), sp_scope_close(scope), last)

START_TEST(views_copies_and_gathers_reach_the_end) {
    sp_tensor *x = sp_full(SP_SHAPE(ROWS, WIDTH), 0, SP_BOOL);
    sp_copy_into(sp_select(x, 1, -1), sp_eq(sp_arange(0, ROWS, 1), sp_integer(ROWS - 1)));
    ck_assert_double_eq(sp_item(last_of(x)), 1);
    ck_assert_double_eq(sp_item(sp_sum(sp_index_select(x, 0, sp_arange(ROWS - 2, ROWS, 1)), SP_ALL_AXES)), 1);
    ck_assert_double_eq(sp_item(sp_sum(sp_select(x, 1, -1), 0)), 1);
}
END_TEST

START_TEST(float_kernels_reach_the_end) {
    sp_use_dtype(SP_BF16);
    sp_tensor *x = sp_zeros(SP_SHAPE(ROWS, WIDTH));
    sp_copy_into(last_of(x), sp_number(8));
    sp_scope scope;
    double last = 0;
    ck_assert_double_eq(LAST(sp_add(x, sp_ones(SP_SHAPE(WIDTH)))), 9);
    ck_assert_double_eq(LAST(sp_sum(x, SP_ALL_AXES)) + LAST(sp_sum(x, 0)) + LAST(sp_sum(x, 1)), 24);
    ck_assert_double_eq(LAST(sp_argmax(x, SP_ALL_AXES)), (double)ROWS * WIDTH - 1);
    ck_assert_double_eq(LAST(sp_matmul(x, sp_ones(SP_SHAPE(WIDTH, 8)))), 8);
    ck_assert_double_eq_tol(LAST(sp_softmax(x, -1)), exp(8) / (exp(8) + WIDTH - 1), 0.01);
    ck_assert_double_eq_tol(LAST(sp_apply_rms_norm(x, NULL, 0)), sqrt(WIDTH), 0.2);
}
END_TEST

// At the default config, with the selector loss. In the second case every query picks the same keys.
START_TEST(deterministic_sparse_attention_repeats_a_hundred_times) {
    enum { TOKENS = 8192 };
    sp_use_deterministic(true);
    sp_use_dtype(SP_BF16);
    sp_tensor *leaves[] = {
        leaf_copy(sp_randn(SP_SHAPE(1, 12, TOKENS, 160))), leaf_copy(sp_randn(SP_SHAPE(1, 1, TOKENS, 160))),
        leaf_copy(sp_randn(SP_SHAPE(1, 1, TOKENS, 128))), leaf_copy((_i ? sp_ones : sp_randn)(SP_SHAPE(1, TOKENS, 32))),
        leaf_copy(sp_randn(SP_SHAPE(1, TOKENS, 32)))};
    sp_tensor *upstream = sp_randn(SP_SHAPE(1, TOKENS, 12 * 128)), *first[5];
    sp_dsa_options options = sp_dsa_options_defaults(64);
    options.sq = leaves[3];
    options.sk = leaves[4];
    options.return_loss = true;
    for (int run = 0; run < 100; run++) {
        sp_scope scope = sp_scope_open();
        sp_dsa_result result = sp_dsa_attention_with(leaves[0], leaves[1], leaves[2], options);
        sp_backward_from(SP_TENSORS(result.out, result.selector_loss), SP_TENSORS(upstream, sp_ones(SP_NO_AXES)));
        for (int i = 0; i < 5; i++) {
            if (run == 0) sp_keep(first[i] = sp_grad(leaves[i]));
            ck_assert_double_eq(sp_item(sp_all(sp_eq(sp_grad(leaves[i]), first[i]), SP_ALL_AXES)), 1);
            sp_set_grad(leaves[i], NULL);
        }
        sp_scope_close(scope);
    }
}
END_TEST

void add_tests(void) {
    add_gpu_test(deterministic_sparse_attention_repeats_a_hundred_times, 2);
    add_device_test(views_copies_and_gathers_reach_the_end, 1);
    add_gpu_test(float_kernels_reach_the_end, 1);
}
