// Rotary positions from tensors, and interleaved. The op table has the plain call.
#include <math.h>

#include "tests/support/support.h"

enum { BATCH = 2, TOKENS = 5, FIRST = 7 };

// x [BATCH, heads, TOKENS, D] in a plain loop, by `sign` times each angle.
static sp_tensor *rotated_in_loops(sp_tensor *x, sp_rotary_options options, double sign) {
    int64_t features = sp_size(x, -1), rows = sp_numel(x) / features, half = options.width / 2;
    const double *positions =
        options.positions ? values_of(sp_expand(options.positions, SP_SHAPE(BATCH, TOKENS))) : NULL;
    const double *frequencies = options.frequencies ? values_of(options.frequencies) : NULL;
    sp_tensor *out = sp_clone(sp_cast(sp_to_device(sp_detach(x), SP_CPU), SP_F64));
    for (int64_t row = 0; row < rows; row++) {
        double *tail = (double *)sp_mutable_data(out) + (row + 1) * features - options.width;
        int64_t batch = row / (rows / BATCH), token = row % TOKENS;
        double position = FIRST + (positions ? positions[batch * TOKENS + token] : (double)token);
        for (int64_t i = 0; i < half; i++) {
            double angle = sign * position * (frequencies ? frequencies[i] : pow(10000, -(double)i / (double)half));
            double *a = tail + (options.interleaved ? 2 * i : i), *b = a + (options.interleaved ? 1 : half), old_a = *a;
            *a = old_a * cos(angle) - *b * sin(angle);
            *b = old_a * sin(angle) + *b * cos(angle);
        }
    }
    return out;
}

START_TEST(angles_stay_exact_at_a_million_positions) {
    sp_rotary_options options = sp_rotary_options_defaults(_i & 1 ? 16 : 6);
    options.first = FIRST;
    options.interleaved = _i & 2;
    if (_i & 4) options.frequencies = strided_copy(sp_rand(SP_SHAPE(options.width / 2)));
    if (_i / 8) options.positions = strided_copy(sp_cast(sp_randint(SP_SHAPE(_i / 8, TOKENS), -9, 1 << 20), SP_I32));
    sp_shape shapes[] = {SP_SHAPE(BATCH, TOKENS, 16), SP_SHAPE(BATCH, 3, TOKENS, 24),
                         SP_SHAPE(BATCH, 2, 3, TOKENS, 17)};
    for (int s = 0; s < 3; s++) {
        for (sp_dtype dtype = SP_F32; dtype <= SP_BF16; dtype++) {
            sp_tensor *x = leaf_copy(sp_cast(sp_randn(shapes[s]), dtype)),
                      *upstream = sp_cast(sp_randn(shapes[s]), dtype);
            sp_tensor *out = sp_rotary_with(x, options);
            sp_backward_from(SP_TENSORS(out), SP_TENSORS(upstream));
            // An angle of a million is itself known to 1e-10.
            double tolerance = fmax(tolerance_of(dtype), 1e-9);
            assert_close(out, rotated_in_loops(x, options, 1), tolerance);
            assert_close(sp_grad(x), rotated_in_loops(upstream, options, -1), tolerance);
        }
    }
}
END_TEST

// The CPU leaves angles from 2^23 on to libm. With frequencies that are powers of two, they are exact.
START_TEST(far_angles_are_reduced_exactly) {
    sp_rotary_options options = sp_rotary_options_defaults(4);
    options.first = FIRST;
    options.frequencies = sp_from_array((float[]){1, 0.25F}, SP_SHAPE(2), SP_F32);
    const int64_t positions[TOKENS] = {3, (1 << 23) - 8, (1 << 23) - 7, 1LL << 40, -(1LL << 51)};
    options.positions = sp_from_array(positions, SP_SHAPE(1, TOKENS), SP_I64);
    sp_tensor *x = sp_cast(sp_randn(SP_SHAPE(BATCH, TOKENS, 4)), _i ? SP_F64 : SP_F32);
    assert_close(sp_rotary_with(x, options), rotated_in_loops(x, options, 1), tolerance_of(sp_dtype_of(x)));
}
END_TEST

START_TEST(bad_positions_and_frequencies_are_refused) {
    sp_tensor *x = sp_randn(SP_SHAPE(BATCH, 3, TOKENS, 8));
    sp_rotary_options options = sp_rotary_options_defaults(8);
    options.positions = sp_zeros(SP_SHAPE(1, TOKENS));
    assert_refused(sp_rotary_with(x, options), "the positions are f32");
    options.positions = sp_full(SP_SHAPE(3, TOKENS), 0, SP_I64);
    assert_refused(sp_rotary_with(x, options), "the positions are [3, 5], but must be [B or 1, N]");
    options.positions = NULL;
    options.frequencies = sp_ones(SP_SHAPE(8));
    assert_refused(sp_rotary_with(x, options), "the frequencies are [8], but must be [4]");
    options.frequencies = leaf_copy(sp_ones(SP_SHAPE(4)));
    assert_refused(sp_rotary_with(x, options), "the frequencies want a gradient");
}
END_TEST

void add_tests(void) {
    add_device_test(angles_stay_exact_at_a_million_positions, 24);
    add_cpu_test(far_angles_are_reduced_exactly, 2);
    add_cpu_test(bad_positions_and_frequencies_are_refused, 1);
}
