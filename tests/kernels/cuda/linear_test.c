// The edges of the kernels for large Linears: partial tiles, blocks that take several, and each activation.
#include "kernels/linear.h"

#include "kernels/table.h"
#include "tests/support/support.h"

// Enough for the kernels, which want work for every SM, and no multiple of a tile.
static int64_t enough_rows(void) {
    const spk_linear_kernels *kernels = spk_kernels_for(SP_CUDA, SP_BF16).linear;
    for (int64_t rows = 525; gpu_has_wgmma(); rows += rows / 4 | 1) {
        spk_linear_gradients three_tiles = {.x.dtype = SP_BF16, .count = 1, .upstreams[0].dtype = SP_BF16};
        spi_view_set_contiguous(&three_tiles.x, SP_SHAPE(rows, 192));
        spi_view_set_contiguous(three_tiles.upstreams, SP_SHAPE(rows, 576));
        if (kernels->takes_parameter_gradients(&three_tiles)) return rows;
        ck_assert_int_lt(rows, 1 << 17);
    }
    return 130;
}

// -1, 0 and 1, whose sums are exact in bf16 up to 256.
static sp_tensor *signs(sp_shape shape) { return sp_cast(sp_randint(shape, -1, 2), SP_F32); }

static sp_tensor *parameter(sp_linear *layer, int i) { return sp_module_parameter(sp_module_of(layer), i); }
static int parameter_count(sp_linear *layer) { return layer ? sp_module_parameter_count(sp_module_of(layer)) : 0; }

static sp_linear *linear_new(int64_t in, int64_t out, bool bias) {
    return (bias ? sp_linear_new : sp_linear_new_without_bias)(NULL, "linear", in, out);
}

static sp_tensor *in_f64(sp_linear *layer, sp_tensor *x) {
    sp_tensor *y = sp_matmul(sp_cast(x, SP_F64), sp_transpose(sp_cast(parameter(layer, 0), SP_F64), 0, 1));
    return parameter_count(layer) > 1 ? sp_add(y, parameter(layer, 1)) : y;
}

// Compares two results, and the gradients that they give x and the three layers, of which any may be NULL.
static void compare(sp_tensor *got, sp_tensor *want, sp_tensor *x, sp_linear *const *layers, double tolerance) {
    assert_close(got, want, tolerance);
    sp_tensor *upstream = signs(sp_shape_of(got)), *leaves[7] = {x}, *grads[2][7];
    int count = 1;
    for (int i = 0; i < 3; i++) {
        for (int p = 0; p < parameter_count(layers[i]); p++) leaves[count++] = parameter(layers[i], p);
    }
    for (int i = 0; i < 2; i++) {
        sp_gradients(SP_TENSORS(i ? want : got), SP_TENSORS(upstream), (sp_tensors){count, leaves}, grads[i],
                     sp_gradients_options_defaults());
    }
    for (int i = 0; i < count; i++) assert_close(grads[0][i], grads[1][i], tolerance);
}

static const struct {
    int64_t in, outs[3];
    int uses;
} shapes[] = {{184, {192, 168, 176}, 1}, {192, {376}, 2},      {360, {160}, 1},
              {168, {184}, 1},           {568, {384, 184}, 1}, {40, {128, 48, 32}, 1}};

// The second Linear has no bias. x is a slice of wider rows.
START_TEST(linears_that_share_an_input_are_exact) {
    const int64_t rows = enough_rows() * (_i == 3 ? 3 : _i ? 2 : 1), in = shapes[_i].in;
    sp_tensor *x = leaf_copy(signs(SP_SHAPE(rows, in + 8))), *got[6], *want[6];
    sp_linear *layers[3] = {NULL};
    int count = 0;
    for (; count < 3 && shapes[_i].outs[count]; count++) {
        sp_linear *layer = layers[count] = linear_new(in, shapes[_i].outs[count], count != 1);
        for (int p = 0; p < parameter_count(layer); p++)
            sp_copy_into(parameter(layer, p), signs(sp_shape_of(parameter(layer, p))));
    }
    const int results = count * shapes[_i].uses;
    for (int i = 0; i < results; i++) want[i] = in_f64(layers[i % count], sp_slice(x, 1, 8, SP_END));
    sp_use_mixed_precision(true);
    sp_tensor *rounded = sp_slice(sp_autocast(x), 1, 8, SP_END);
    for (int i = 0; i < results; i += count) sp_linear_forward_many(count, layers, rounded, got + i);
    compare(sp_concat((sp_tensors){results, got}, 1), sp_concat((sp_tensors){results, want}, 1), x, layers, 0);
}
END_TEST

START_TEST(a_residual_keeps_its_fractions) {
    const int64_t rows = enough_rows(), in = 200, out = 376;
    sp_linear *layers[3] = {linear_new(in, out, _i)};
    for (int p = 0; p < parameter_count(layers[0]); p++)
        sp_copy_into(parameter(layers[0], p), signs(sp_shape_of(parameter(layers[0], p))));
    sp_tensor *x = leaf_copy(signs(SP_SHAPE(rows, in)));
    sp_tensor *residual = sp_mul_scalar(sp_cast(sp_randint(SP_SHAPE(rows, out), 0, 4096), SP_F32), 0x1p-12);
    sp_tensor *want = sp_add(residual, in_f64(layers[0], x));
    sp_use_mixed_precision(true);
    compare(sp_linear_forward_onto(layers[0], sp_autocast(x), residual), want, x, layers, 0);
}
END_TEST

START_TEST(each_activation_in_both_passes) {
    sp_tensor *(*activation)(sp_tensor *) =
        (sp_tensor * (*[])(sp_tensor *)){sp_gelu, sp_gelu_tanh, sp_silu, sp_silu}[_i];
    const int64_t rows = enough_rows(), width = 184, inner = 368;
    sp_linear *layers[] = {_i > 1 ? linear_new(width, inner, _i % 2) : NULL, linear_new(width, inner, _i != 2),
                           linear_new(inner, width, _i % 2)};
    sp_tensor *x = leaf_copy(sp_mul_scalar(sp_randn(SP_SHAPE(rows, width)), 3));
    sp_tensor *up = in_f64(layers[1], x);
    sp_tensor *want = in_f64(layers[2], layers[0] ? sp_mul(activation(in_f64(layers[0], x)), up) : activation(up));
    sp_use_mixed_precision(true);
    sp_tensor *got = sp_feed_forward(layers[0], layers[1], layers[2], activation, sp_autocast(x), NULL);
    compare(got, want, x, layers, 0.015);
}
END_TEST

void add_tests(void) {
    add_gpu_test(linears_that_share_an_input_are_exact, sizeof shapes / sizeof *shapes);
    add_gpu_test(a_residual_keeps_its_fractions, 2);
    add_gpu_test(each_activation_in_both_passes, 4);
}
