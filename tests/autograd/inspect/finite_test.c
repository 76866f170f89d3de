// The guard against values that are not finite, and the search for the op that made a NaN.
#include <math.h>

#include "tests/support/support.h"

// Where a GPU's late report has come too.
#define assert_reported(text)                                     \
    do {                                                          \
        ck_assert_msg(!sp_synchronize(), "nothing was reported"); \
        assert_error(text);                                       \
    } while (0)

START_TEST(only_nans_and_infinities_are_refused) {
    const sp_dtype dtype = (sp_dtype)_i;
    sp_tensor *huge = sp_cast(VALUES(SP_SHAPE(3), 3e38, 3e38, -0.0), dtype);  // their sum is not finite
    sp_check_finite(huge, "x");
    sp_check_finite(sp_slice(huge, 0, 0, 0), "x");
    sp_check_finite(sp_arange(0, 3, 1), "x");
    ck_assert_msg(sp_synchronize(), "%s", sp_error());
    const double bad[] = {NAN, INFINITY, -INFINITY};
    for (int i = 0; i < 3; i++) {
        sp_tensor *x = sp_cast(VALUES(SP_SHAPE(2, 2), 1, 2, 3, bad[i]), dtype);
        sp_check_finite(sp_select(x, 1, 0), "the first column");
        sp_check_finite(sp_select(x, 1, 1), "the second column");
        sp_check_finite(x, "the whole");
        assert_reported("the second column is not finite");
    }
}
END_TEST

typedef struct {
    sp_module *model;
    sp_optimizer *optimizer;
    sp_tensor *weight, *input;
} trainer;

// The loss is sqrt(weight * input): a negative input makes the loss NaN, and a zero the gradient alone.
static void learn(void *context) {
    trainer *t = context;
    sp_tensor *loss = sp_sqrt(sp_mul(t->weight, t->input));
    sp_check_finite(loss, "the loss");
    sp_backward(loss);
    sp_check_finite(sp_clip_grad_norm(t->model, 10), "the gradient");
    sp_optimizer_step(t->optimizer);
}

static trainer new_trainer(void) {
    trainer t = {.model = sp_module_new(NULL, "model"), .input = sp_ones(SP_NO_AXES)};
    t.weight = sp_module_add_parameter(t.model, "weight", sp_full(SP_NO_AXES, 4, SP_F32));
    t.optimizer = sp_adamw_new(t.model, sp_adamw_defaults(0.1));
    return t;
}

START_TEST(a_replayed_step_stops_before_the_weights_change) {
    trainer t = new_trainer();
    sp_step *step = sp_step_new(learn, &t);
    for (int i = 0; i < 3; i++) sp_step_run(step);
    ck_assert(sp_step_is_captured(step) == (sp_current_device() == SP_CUDA));
    const double before = sp_item(t.weight);
    sp_copy_into(t.input, sp_number(_i ? 0 : -1));
    sp_step_run(step);
    sp_copy_into(t.input, sp_number(1));
    sp_step_run(step);
    assert_reported(_i ? "the gradient is not finite" : "the loss is not finite");
    ck_assert_double_eq(sp_item(t.weight), before);
    ck_assert_double_eq(sp_item(sp_module_get(sp_optimizer_state(t.optimizer), "weight.step")), 3);

    sp_copy_into(t.input, sp_number(1));
    ck_assert(sp_step_run(step));
    ck_assert_double_eq_tol(sp_item(t.weight), before - 0.1, 0.01);
}
END_TEST

START_TEST(the_search_names_the_first_op_even_in_a_captured_step) {
    trainer t = new_trainer();
    sp_step *step = sp_step_new(learn, &t);
    for (int i = 0; i < 3; i++) sp_step_run(step);
    sp_use_nan_search(true);
    ck_assert(sp_step_run(step) && sp_step_run(step));
    sp_copy_into(t.input, sp_number(_i ? 0 : -1));
    // At zero the root's gradient is infinite, which the product then multiplies by zero.
    assert_refused(sp_step_run(step),
                   _i ? "backward: mul: made a NaN in the gradient of input 0" : "step: sqrt: made a NaN in output 0");
}
END_TEST

START_TEST(the_search_passes_masks_and_unfilled_memory) {
    sp_tensor *unfilled = sp_full(SP_SHAPE(2, 2), NAN, SP_F32);
    sp_use_nan_search(true);
    sp_copy_into(sp_slice(unfilled, 0, 0, 1), sp_number(1));
    sp_tensor *x = leaf_copy(VALUES(SP_SHAPE(2, 2), -INFINITY, -INFINITY, -INFINITY, 1));
    ck_assert_msg(sp_backward(sp_sum(sp_softmax(x, 1), SP_ALL_AXES)), "%s", sp_error());
    assert_refused(sp_neg(unfilled), "neg: made a NaN in output 0, which is [2, 2]");
}
END_TEST

START_TEST(the_search_passes_what_the_librarys_own_functions_mask) {
    sp_tensor *stale = sp_full(SP_SHAPE(1, 2, 1), NAN, SP_F32);
    sp_linear *layer = sp_linear_new(NULL, "layer", 1, 1);
    sp_cache *cache = sp_cache_new(layer, 1, &(sp_shape){3, {1, 2, 1}});
    ck_assert(sp_cache_pool(cache, 0, 2) && sp_cache_append(cache, layer, 0, stale) && sp_cache_truncate(cache, 0));
    sp_use_nan_search(true);
    assert_close(sp_cache_append(cache, layer, 0, VALUES(SP_SHAPE(1, 1, 1), 3)), VALUES(SP_SHAPE(1, 1, 1), 3), 0);

    // The first class is masked, and the second row ignored.
    sp_tensor *logits = leaf_copy(VALUES(SP_SHAPE(2, 3), -INFINITY, 1, 1, -INFINITY, 1, 2));
    sp_cross_entropy_options sum = sp_cross_entropy_options_defaults();
    sum.reduction = SP_REDUCE_SUM;
    sp_tensor *loss = sp_cross_entropy_with(logits, sp_cast(VALUES(SP_SHAPE(2), 1, SP_IGNORE), SP_I64), sum);
    assert_close(loss, VALUES(SP_NO_AXES, log(2)), 1e-6);
    ck_assert_msg(sp_backward(loss), "%s", sp_error());

    sp_use_executor(SP_REFERENCE);
    sp_tensor *x = leaf_copy(sp_randn(SP_SHAPE(2, 4, 2)));
    sp_dsa_options options = sp_dsa_options_defaults(2);
    options.sq = options.sk = x;
    options.causal = true;
    options.key_start = sp_integer(1);
    ck_assert_msg(sp_backward(sp_dsa_selector_loss(x, x, options)), "%s", sp_error());
}
END_TEST

void add_tests(void) {
    add_device_test(only_nans_and_infinities_are_refused, SP_BF16 + 1);
    add_device_test(a_replayed_step_stops_before_the_weights_change, 2);
    add_device_test(the_search_names_the_first_op_even_in_a_captured_step, 2);
    add_device_test(the_search_passes_masks_and_unfilled_memory, 1);
    add_device_test(the_search_passes_what_the_librarys_own_functions_mask, 1);
}
