// Linears of a single row, as in decoding, against a loop in f64.
#include "tests/support/support.h"

// The widths go round a warp's loop less than once, and several times with a rest. The last is not aligned.
static const int64_t WIDTHS[] = {8, 576, 2312, 30};
enum { MOST_OUTPUTS = 70, WIDTH_COUNT = sizeof WIDTHS / sizeof *WIDTHS };

static sp_tensor *plain_linear(sp_linear *layer, sp_tensor *x) {
    const sp_module *module = sp_module_of(layer);
    const int64_t out = sp_size(sp_module_parameter(module, 0), 0), in = sp_numel(x);
    const double *weights = values_of(sp_module_parameter(module, 0)), *inputs = values_of(x);
    const double *bias = sp_module_parameter_count(module) > 1 ? values_of(sp_module_parameter(module, 1)) : NULL;
    double sums[MOST_OUTPUTS] = {0};
    for (int64_t i = 0; i < out * in; i++) sums[i / in] += weights[i] * inputs[i % in];
    for (int64_t i = 0; bias && i < out; i++) sums[i] += bias[i];
    return sp_from_array(sums, SP_SHAPE(1, out), SP_F64);
}

START_TEST(one_row_matches_a_loop) {
    const int64_t in = WIDTHS[_i / 2];
    const bool bf16 = _i % 2;
    sp_tensor *residual = sp_randn(SP_SHAPE(1, 37));
    sp_use_dtype(bf16 ? SP_BF16 : SP_F32);
    sp_linear *layers[] = {sp_linear_new(NULL, "a", in, 37), sp_linear_new_without_bias(NULL, "b", in, MOST_OUTPUTS),
                           sp_linear_new(NULL, "c", in, 6)};
    sp_tensor *x = sp_randn(SP_SHAPE(1, in)), *outputs[3];
    sp_linear_forward_many(layers, 3, x, outputs);
    for (int i = 0; i < 3; i++) assert_close(outputs[i], plain_linear(layers[i], x), bf16 ? 8e-3 : 1e-5);
    assert_close(sp_linear_forward_onto(layers[0], x, residual), sp_add(residual, plain_linear(layers[0], x)),
                 bf16 ? 8e-3 : 1e-5);
}
END_TEST

void add_tests(void) { add_device_test(one_row_matches_a_loop, 2 * WIDTH_COUNT); }
