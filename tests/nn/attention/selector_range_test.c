// The selector loss with scores far from zero.
#include <math.h>

#include "tests/support/far.h"

enum { TOKENS = 150, WIDTH = 24 };

// The factors' first feature adds far^2 to every score. The other features of sq are zero, so all scores tie whatever
// the rounding, and the loss and those features' gradient are as they are for a `far` of zero.
static sp_tensor *loss_at(double far, sp_dtype dtype, int64_t topk, sp_tensor **dsq) {
    sp_seed(3);
    sp_tensor *q = sp_cast(draw_normal(SP_SHAPE(1, 2, TOKENS, WIDTH)), dtype);
    sp_tensor *k = sp_cast(draw_normal(SP_SHAPE(1, 1, TOKENS, WIDTH)), dtype);
    sp_dsa_options options = sp_dsa_options_defaults(topk);
    options.causal = true;
    options.sq = sp_full(SP_SHAPE(1, TOKENS, WIDTH), 0, dtype);
    options.sk = sp_cast(draw_normal(SP_SHAPE(1, TOKENS, WIDTH)), dtype);
    sp_copy_into(sp_select(options.sq, 2, 0), sp_number(fabs(far)));
    sp_copy_into(sp_select(options.sk, 2, 0), sp_number(far));
    sp_set_requires_grad(options.sq, true);
    sp_tensor *loss = sp_dsa_selector_loss(q, k, options);
    sp_backward(loss);
    *dsq = sp_slice(sp_grad(options.sq), 2, 1, SP_END);
    return loss;
}

START_TEST(a_constant_in_the_scores_changes_nothing) {
    const sp_dtype dtype = fuses(float_dtype(_i)) ? float_dtype(_i) : SP_F32;
    const int64_t topk = _i / 3 % 2 ? TOKENS : 8;
    // Over all keys in bf16, a GPU takes the denominators from dense attention, which keeps each as one log-sum-exp.
    // That serves for the first distance only.
    const bool rounds_denominators = dtype == SP_BF16 && topk == TOKENS && sp_current_device() != SP_CPU;
    sp_tensor *want_dsq, *dsq;
    sp_use_executor(SP_REFERENCE);
    sp_tensor *want = loss_at(0, SP_F64, topk, &want_dsq);
    sp_use_executor(_i / 6 ? SP_REFERENCE : SP_FUSED);
    const double distances[] = {100, -3e3, 1e5, -7e9, 1e18};
    for (int i = 0; i < (rounds_denominators ? 1 : 5); i++) {
        sp_tensor *loss = loss_at(distances[i], dtype, topk, &dsq);
        assert_close(loss, want, tolerance_of(dtype));
        assert_close(dsq, want_dsq, tolerance_of(dtype));
    }
}
END_TEST

void add_tests(void) { add_device_test(a_constant_in_the_scores_changes_nothing, 12); }
