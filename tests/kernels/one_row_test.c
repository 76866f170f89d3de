// Ops on a single row, as in decoding, for which a GPU has kernels of their own.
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
    sp_linear_forward_many(3, layers, x, outputs);
    for (int i = 0; i < 3; i++) assert_close(outputs[i], plain_linear(layers[i], x), bf16 ? 8e-3 : 1e-5);
    assert_close(sp_linear_forward_onto(layers[0], x, residual), sp_add(residual, plain_linear(layers[0], x)),
                 bf16 ? 8e-3 : 1e-5);
}
END_TEST

// Two rows take the general kernels.
START_TEST(one_row_of_a_feed_forward_matches_two) {
    const bool bf16 = _i % 2, gated = _i / 2 % 2;
    const int64_t width = _i / 4 ? 1000 : 40;
    sp_tensor *residual = sp_randn(SP_SHAPE(2, width));
    sp_use_dtype(bf16 ? SP_BF16 : SP_F32);
    sp_linear *gate = gated ? sp_linear_new(NULL, "gate", width, 72) : NULL;
    sp_linear *up = sp_linear_new(NULL, "up", width, 72), *down = sp_linear_new(NULL, "down", 72, width);
    sp_tensor *x = sp_mul_scalar(sp_randn(SP_SHAPE(2, width)), 8);
    sp_tensor *(*activation)(sp_tensor *) = gated ? sp_silu : _i / 4 ? sp_gelu : sp_gelu_tanh;
    assert_close(sp_feed_forward(gate, up, down, activation, sp_slice(x, 0, 0, 1), sp_slice(residual, 0, 0, 1)),
                 sp_slice(sp_feed_forward(gate, up, down, activation, x, residual), 0, 0, 1), bf16 ? 2e-2 : 1e-5);
}
END_TEST

START_TEST(one_token_is_normalised_and_rotated_as_among_others) {
    const int64_t width = _i % 2 ? 2048 : 36;
    const double sizes[] = {1, 1e30, 1e-30};
    sp_tensor *x = sp_mul_scalar(sp_add_scalar(sp_randn(SP_SHAPE(2, width)), _i % 2 ? 0.5 : 100), sizes[_i / 2]);
    sp_tensor *weight = sp_randn(SP_SHAPE(width)), *bias = sp_randn(SP_SHAPE(width)), *row = sp_slice(x, 0, 1, 2);
    assert_close(sp_apply_layer_norm(row, weight, bias, 1e-5),
                 sp_slice(sp_apply_layer_norm(x, weight, bias, 1e-5), 0, 1, 2), 1e-5);
    assert_close(sp_apply_rms_norm(row, NULL, 1e-5), sp_slice(sp_apply_rms_norm(x, NULL, 1e-5), 0, 1, 2), 1e-5);

    sp_rotary_options options = sp_rotary_options_defaults(70);
    options.frequencies = sp_rand(SP_SHAPE(35)), options.interleaved = _i % 2;
    options.positions = sp_randint(SP_SHAPE(_i / 2 ? 2 : 1, 2), 0, 1 << 22);
    x = sp_randn(SP_SHAPE(2, 3, 2, 70));
    sp_tensor *both = sp_rotary_with(x, options);
    options.positions = sp_slice(options.positions, 1, 1, 2);
    assert_close(sp_rotary_with(sp_slice(x, 2, 1, 2), options), sp_slice(both, 2, 1, 2), 1e-6);
}
END_TEST

void add_tests(void) {
    add_device_test(one_row_matches_a_loop, 2 * WIDTH_COUNT);
    add_device_test(one_row_of_a_feed_forward_matches_two, 8);
    add_device_test(one_token_is_normalised_and_rotated_as_among_others, 6);
}
