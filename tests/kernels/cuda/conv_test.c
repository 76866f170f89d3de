// The edges of the GPU's kernels for convolution, pooling and batch norm, against the CPU's in f64.
#include <math.h>

#include "tests/support/property.h"

enum { OPERANDS = 4 };  // images, a weight, a bias, and a residual

typedef sp_tensor *(*layer)(sp_tensor *const *operands, const void *options);

typedef struct {
    sp_tensor *result, *grads[OPERANDS];
} outcome;

// A copy on the current device that starts `offset` elements into its memory. Images have their channels last.
static sp_tensor *placed_at(sp_tensor *x, sp_dtype dtype, int offset, bool is_image) {
    if (is_image)
        return sp_permute(placed_at(sp_permute(x, SP_SHAPE(0, 2, 3, 1)), dtype, offset, false), SP_SHAPE(0, 3, 1, 2));
    sp_tensor *memory = sp_full(SP_SHAPE(offset + sp_numel(x)), NAN, dtype);
    sp_tensor *copy = sp_reshape(sp_slice(memory, 0, offset, SP_END), sp_shape_of(x));
    sp_copy_into(copy, sp_to_device(sp_cast(x, dtype), sp_current_device()));
    return copy;
}

// The layer is applied twice, so that kernels also add to a gradient.
static outcome run(layer apply, const void *options, sp_tensor *const *operands, sp_tensor *upstream, sp_dtype dtype,
                   int offset) {
    sp_tensor *leaves[OPERANDS] = {NULL}, *inputs[OPERANDS] = {NULL};
    for (int i = 0; i < OPERANDS && operands[i]; i++) {
        leaves[i] = sp_set_requires_grad(placed_at(operands[i], dtype, offset, i % 3 == 0), true);
        inputs[i] = sp_reshape(leaves[i], sp_shape_of(leaves[i]));
    }
    outcome got = {apply(inputs, options), {NULL}};
    upstream = placed_at(upstream, dtype, offset, true);
    sp_backward_from(SP_TENSORS(got.result, apply(inputs, options)), SP_TENSORS(upstream, upstream));
    for (int i = 0; i < OPERANDS && operands[i]; i++) got.grads[i] = sp_grad(leaves[i]);
    return got;
}

// Sums of a few thousand of these, or of their products, are exact in every dtype.
static sp_tensor *draw_signs(sp_shape shape) { return sp_cast(sp_randint(shape, -1, 2), SP_F64); }

// Call it with the CPU as the current device.
static void compare(layer apply, const void *options, sp_tensor *const *operands, int offset, bool is_exact) {
    sp_tensor *upstream = draw_signs(sp_shape_of(apply(operands, options)));
    const outcome want = run(apply, options, operands, upstream, SP_F64, 0);
    sp_use_device(SP_CUDA);
    for (sp_dtype dtype = SP_F32; dtype <= SP_BF16; dtype++) {
        const outcome got = run(apply, options, operands, upstream, dtype, offset);
        const double tolerance = is_exact ? 1e-12 : tolerance_of(dtype);
        assert_close(got.result, want.result, tolerance);
        for (int i = 0; i < OPERANDS && operands[i]; i++) assert_close(got.grads[i], want.grads[i], tolerance);
    }
}

// ---- Convolution ----

static const struct {
    int batch, groups, in, out, height, width, taps, stride, padding, dilation, offset;
} convolutions[] = {
    // Tiles: one exactly; several each way, with more slices than are in flight; slices that hold several taps.
    {2, 1, 64, 64, 8, 8, 1, 1, 0, 1, 0},
    {1, 1, 128, 136, 13, 11, 2, 1, 0, 1, 0},
    {3, 1, 24, 72, 7, 7, 3, 1, 1, 1, 0},
    // The weight's gradient in several parts, of which the last is short.
    {3, 1, 8, 8, 17, 16, 3, 1, 1, 1, 0},
    // Channels that are padded or misaligned, and results that are stored an element at a time.
    {2, 1, 1, 32, 9, 9, 3, 1, 1, 1, 0},
    {1, 1, 3, 67, 12, 12, 5, 2, 2, 1, 0},
    {2, 3, 5, 9, 6, 7, 3, 1, 2, 2, 0},
    {1, 2, 16, 8, 6, 6, 3, 1, 1, 1, 1},
    // Phases: of unequal sizes and taps; without taps; more than a launch takes; more than the image has.
    {2, 1, 16, 64, 17, 15, 3, 2, 1, 1, 0},
    {1, 2, 8, 16, 8, 8, 1, 2, 0, 1, 0},
    {1, 1, 8, 8, 14, 13, 4, 3, 1, 2, 0},
    {2, 1, 8, 8, 11, 11, 3, 4, 2, 2, 0},
    {2, 1, 8, 8, 3, 2, 3, 5, 3, 1, 0},
    // Few channels a group: by vectors, and an element at a time.
    {2, 24, 1, 1, 9, 10, 3, 2, 1, 1, 0},
    {2, 8, 1, 1, 7, 7, 3, 1, 2, 2, 1},
    {2, 3, 4, 2, 7, 9, 3, 3, 1, 2, 0},
};

static sp_tensor *convolve(sp_tensor *const *operands, const void *options) {
    return sp_apply_conv(operands[0], operands[1], operands[2], *(const sp_conv_options *)options);
}

START_TEST(convolution) {
    const __typeof__(*convolutions) c = convolutions[_i];
    sp_conv_options options = sp_conv_options_defaults(c.stride, c.padding);
    options.groups = c.groups, options.dilation[0] = options.dilation[1] = c.dilation;
    sp_use_device(SP_CPU);
    sp_tensor *operands[OPERANDS] = {draw_signs(SP_SHAPE(c.batch, c.groups * c.in, c.height, c.width)),
                                     draw_signs(SP_SHAPE(c.groups * c.out, c.in, c.taps, c.taps)),
                                     draw_signs(SP_SHAPE(c.groups * c.out))};
    compare(convolve, &options, operands, c.offset, true);
}
END_TEST

// Tiles are filled up with zeros, and never with the neighbours of a group's channels or of an image's pixels.
START_TEST(a_nan_stays_in_its_group) {
    sp_use_dtype(_i ? SP_BF16 : SP_F32);
    sp_tensor *x = sp_ones(SP_SHAPE(1, 16, 5, 5)), *w = sp_ones(SP_SHAPE(16, 8, 3, 3));
    sp_copy_into(sp_slice(x, 1, 8, 16), sp_number(NAN));
    sp_copy_into(sp_slice(w, 0, 8, 16), sp_number(NAN));
    sp_conv_options options = sp_conv_options_defaults(2, 0);
    options.groups = 2;
    sp_tensor *y = sp_apply_conv(sp_set_requires_grad(x, true), sp_set_requires_grad(w, true), NULL, options);
    sp_backward_from(SP_TENSORS(y), SP_TENSORS(sp_detach(y)));
    assert_close(sp_slice(y, 1, 0, 8), sp_full(SP_SHAPE(1, 8, 2, 2), 72, SP_F32), 0);
    assert_close(sp_slice(sp_grad(w), 0, 0, 8), sp_full(SP_SHAPE(8, 8, 3, 3), 4 * 72, SP_F32), 0);
    ck_assert_double_eq(sp_item(sp_sum(sp_cast(sp_slice(sp_grad(x), 1, 0, 8), SP_F32), SP_ALL_AXES)), 32 * 72 * 72);
}
END_TEST

// ---- Pooling: by vectors, misaligned, and with windows that are no multiple of the loads in flight ----

static sp_tensor *max_pool(sp_tensor *const *operands, const void *options) {
    return sp_max_pool_with(operands[0], *(const sp_pool_options *)options);
}
static sp_tensor *avg_pool(sp_tensor *const *operands, const void *options) {
    return sp_avg_pool_with(operands[0], *(const sp_pool_options *)options);
}

START_TEST(pooling) {
    const sp_pool_options options = _i < 4 ? sp_pool_options_defaults(3, 2, 1) : sp_pool_options_defaults(7, 7, 0);
    sp_use_device(SP_CPU);
    compare(_i % 2 ? avg_pool : max_pool, &options, (sp_tensor *[OPERANDS]){draw_coarse(SP_SHAPE(2, 24, 9, 8))},
            _i / 2 == 1, _i % 2 == 0);
}
END_TEST

// ---- Batch norm ----

static const struct {
    int rows, channels, offset;
    bool relu, residual;
} norms[] = {
    {2, 8, 0, false, false},
    // Blocks with unequal shares of the rows, and several batches of loads.
    {1700, 64, 0, true, false},
    {333, 24, 0, true, true},
    // Several tiles of channels, of which the last is short; and an element at a time.
    {70, 280, 0, true, true},
    {41, 35, 0, false, true},
    {300, 8, 1, true, false},
};

static sp_tensor *normalise(sp_tensor *const *operands, const void *relu) {
    sp_batch_norm_options options = sp_batch_norm_options_defaults(true);
    options.relu = *(const bool *)relu, options.residual = operands[3], options.eps = 0.1;
    return sp_apply_batch_norm(operands[0], operands[1], operands[2], options);
}

START_TEST(batch_norm) {
    const __typeof__(*norms) n = norms[_i];
    const sp_shape shape = SP_SHAPE(1, n.channels, n.rows, 1), vector = SP_SHAPE(n.channels);
    sp_use_device(SP_CPU);
    sp_tensor *operands[OPERANDS] = {draw_coarse(shape), draw_normal(vector), draw_normal(vector),
                                     n.residual ? draw_coarse(shape) : NULL};
    compare(normalise, &n.relu, operands, n.offset, false);
}
END_TEST

// Sums are taken about a row of the batch, which may lie far from all the others.
START_TEST(batch_norm_of_an_outlier) {
    sp_use_device(SP_CPU);
    sp_tensor *x = sp_add_scalar(draw_coarse(SP_SHAPE(3000, 4)), 1e5);
    sp_copy_into(sp_select(x, 0, -1), sp_number(1e5 + 30));
    const sp_batch_norm_options options = sp_batch_norm_options_defaults(true);
    assert_close(sp_apply_batch_norm(sp_to_device(sp_cast(x, SP_F32), SP_CUDA), NULL, NULL, options),
                 sp_apply_batch_norm(x, NULL, NULL, options), 1e-4);
}
END_TEST

// ---- All of them in a captured step: an autoencoder of sequences, in mixed precision ----

typedef struct {
    sp_tensor *x, *weights[3], *loss;
    sp_batch_norm_options norm;
} autoencoder;

static void descend(void *context) {
    const autoencoder *a = context;
    sp_scope scope = sp_scope_open();
    sp_conv_options depthwise = sp_conv_options_defaults(1, 1);
    depthwise.groups = 16;
    sp_tensor *h = sp_apply_conv(a->x, a->weights[0], NULL, sp_conv_options_defaults(1, 1));
    h = sp_apply_conv(sp_max_pool(sp_apply_batch_norm(h, NULL, NULL, a->norm), 2), a->weights[1], NULL, depthwise);
    sp_tensor *error = sp_sub(sp_apply_conv_transpose(h, a->weights[2], NULL, sp_conv_options_defaults(2, 1)), a->x);
    sp_tensor *loss = sp_mean(sp_mul(error, error), SP_ALL_AXES);
    sp_backward(loss);
    sp_copy_into(a->loss, loss);
    for (int i = 0; i < 3; i++) {
        sp_copy_into(a->weights[i], sp_sub(sp_detach(a->weights[i]), sp_mul_scalar(sp_grad(a->weights[i]), 0.1)));
        sp_set_grad(a->weights[i], NULL);
    }
    sp_scope_close(scope);
}

static autoencoder new_autoencoder(void) {
    sp_seed(1);
    autoencoder a = {sp_randn(SP_SHAPE(2, 3, 40)), .loss = sp_zeros(SP_NO_AXES), sp_batch_norm_options_defaults(true)};
    const sp_shape shapes[] = {SP_SHAPE(16, 3, 3), SP_SHAPE(16, 1, 3), SP_SHAPE(16, 3, 4)};
    for (int i = 0; i < 3; i++) a.weights[i] = leaf_copy(sp_mul_scalar(sp_randn(shapes[i]), 0.2));
    a.norm.running_mean = sp_zeros(SP_SHAPE(16)), a.norm.running_var = sp_ones(SP_SHAPE(16)), a.norm.relu = true;
    return a;
}

START_TEST(replays_equal_plain_steps) {
    sp_use_mixed_precision(true);
    autoencoder plain = new_autoencoder(), replayed = new_autoencoder();
    sp_step *step = sp_step_new(descend, &replayed);
    for (int i = 0; i < 4; i++) {
        const double before = i ? sp_item(plain.loss) : INFINITY;
        descend(&plain);
        sp_step_run(step);
        assert_close(replayed.loss, plain.loss, 0);
        ck_assert_double_lt(sp_item(plain.loss), before);
    }
    ck_assert(sp_step_is_captured(step));
    assert_close(replayed.weights[0], plain.weights[0], 0);
    assert_close(replayed.norm.running_var, plain.norm.running_var, 0);
}
END_TEST

void add_tests(void) {
    add_gpu_test(convolution, sizeof convolutions / sizeof *convolutions);
    add_gpu_test(a_nan_stays_in_its_group, 2);
    add_gpu_test(pooling, 6);
    add_gpu_test(batch_norm, sizeof norms / sizeof *norms);
    add_gpu_test(batch_norm_of_an_outlier, 1);
    add_gpu_test(replays_equal_plain_steps, 1);
}
