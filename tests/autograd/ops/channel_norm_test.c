// Batch norm and group norm against plain f64 loops, over seeded shapes, and against finite differences.
#include <math.h>

#include "tests/support/images.h"

enum { X, WEIGHT, BIAS, RESIDUAL, INPUTS };

typedef struct {
    array inputs[INPUTS], mean, variance, upstream;
    sp_batch_norm_options options;
    bool has_residual;
} norm_problem;

typedef struct {
    array y, grads[INPUTS], mean, variance;
} outcome;

// Value i of channel c.
static double *value(array a, int64_t c, int64_t i) {
    const int64_t pixels = a.height * a.width;
    return element(a, i / pixels, c, 0, i % pixels);
}

static void plain_channel(const norm_problem *p, const outcome *want, int64_t c) {
    const array x = p->inputs[X];
    const int64_t count = x.n * x.height * x.width;
    const double n = (double)count, weight = p->inputs[WEIGHT].values[c], step = p->options.momentum;
    double mean = p->mean.values[c], variance = p->variance.values[c];
    if (p->options.training) {
        mean = variance = 0;
        for (int64_t i = 0; i < count; i++) mean += *value(x, c, i);
        mean /= n;
        for (int64_t i = 0; i < count; i++) variance += pow(*value(x, c, i) - mean, 2) / n;
        want->mean.values[c] += step * (mean - want->mean.values[c]);
        want->variance.values[c] += step * (variance * n / (n - 1) - want->variance.values[c]);
    }
    const double deviation = sqrt(variance + p->options.eps);
    double *dweight = &want->grads[WEIGHT].values[c], *dbias = &want->grads[BIAS].values[c];
    for (int64_t i = 0; i < count; i++) {
        const double normal = (*value(x, c, i) - mean) / deviation;
        const double y =
            normal * weight + p->inputs[BIAS].values[c] + p->has_residual * *value(p->inputs[RESIDUAL], c, i);
        // So near the bend, rounding decides whether the ReLU is open.
        if (p->options.relu && fabs(y) < 0.02) *value(p->upstream, c, i) = 0;
        const bool is_open = !p->options.relu || y > 0;
        const double g = *value(want->grads[RESIDUAL], c, i) = is_open * *value(p->upstream, c, i);
        *value(want->y, c, i) = is_open * y;
        *dbias += g, *dweight += g * normal;
    }
    for (int64_t i = 0; i < count; i++) {
        const double through_statistics = (*dbias + (*value(x, c, i) - mean) / deviation * *dweight) / n;
        *value(want->grads[X], c, i) =
            weight / deviation * (*value(want->grads[RESIDUAL], c, i) - p->options.training * through_statistics);
    }
}

static norm_problem draw_problem(int kind, sp_shape shape) {
    const sp_shape vector = SP_SHAPE(shape.size[1]);
    norm_problem p = {.options = sp_batch_norm_options_defaults(kind % 2 == 0), .has_residual = kind / 4 % 2};
    p.options.relu = kind / 2 % 2, p.options.momentum = 0.25;
    for (int i = 0; i < INPUTS; i++) p.inputs[i] = array_of(draw_normal(i == X || i == RESIDUAL ? shape : vector));
    p.mean = array_of(draw_coarse(vector));
    p.variance = array_of(sp_add_scalar(sp_abs(draw_coarse(vector)), 0.5));
    p.upstream = array_of(draw_normal(shape));
    return p;
}

static sp_tensor *apply(sp_tensor *const *inputs, void *context) {
    const norm_problem *p = context;
    sp_batch_norm_options options = p->options;
    if (p->has_residual) options.residual = inputs[RESIDUAL];
    return sp_apply_batch_norm(inputs[X], inputs[WEIGHT], inputs[BIAS], options);
}

static void compare(norm_problem p, sp_dtype dtype, bool checks_running) {
    outcome want = {zeros_array(sp_shape_of(p.upstream.tensor)), .mean = array_of(p.mean.tensor),
                    array_of(p.variance.tensor)};
    sp_tensor *leaves[INPUTS];
    for (int i = 0; i < INPUTS; i++)
        want.grads[i] = zeros_array(sp_shape_of(leaves[i] = placed_leaf(p.inputs[i], dtype)));
    for (int64_t c = 0; c < p.upstream.channels; c++) plain_channel(&p, &want, c);
    p.options.running_mean = placed(p.mean, dtype), p.options.running_var = placed(p.variance, dtype);
    p.options.num_batches_tracked = sp_full(SP_NO_AXES, 4, SP_I64);
    sp_tensor *got = apply(leaves, &p);
    sp_backward_from(SP_TENSORS(got), SP_TENSORS(placed(p.upstream, dtype)));
    assert_close(got, want.y.tensor, tolerance_of(dtype));
    ck_assert(sp_dtype_of(got) == dtype && (sp_ndim(got) == 2 || has_channels_last(got)));
    for (int i = 0; i < RESIDUAL + p.has_residual; i++)
        assert_close(sp_grad(leaves[i]), want.grads[i].tensor, tolerance_of(dtype));
    ck_assert_double_eq(sp_item(p.options.num_batches_tracked), 4 + p.options.training);
    assert_close(p.options.running_mean, want.mean.tensor, tolerance_of(dtype));
    if (checks_running) assert_close(p.options.running_var, want.variance.tensor, tolerance_of(dtype));
}

START_TEST(any_options) {
    sp_seed(_i);
    sp_shape shape = SP_SHAPE(4 + draw_below(4), draw_length(_i % 5 ? 40 : 300), 1 + draw_below(12), 1 + draw_below(7));
    shape.ndim -= _i % 3;
    const norm_problem p = draw_problem(_i, shape);
    const sp_dtype dtypes[] = {SP_F32, SP_F64, SP_BF16, SP_F16};
    for (int i = 0; i < 4; i++) compare(p, dtypes[i], true);
}
END_TEST

// Far from zero, with squares that overflow, with squares that vanish, and constant.
START_TEST(any_range_of_f32) {
    const double scale = (double[]){1, 1e37, 1e-30, 0}[_i], shift = (double[]){1e6, 0, 0, 3e38}[_i];
    norm_problem p = draw_problem(0, SP_SHAPE(8, 3, 16));
    p.inputs[X] = array_of(sp_cast(sp_add_scalar(sp_mul_scalar(p.inputs[X].tensor, scale), shift), SP_F32));
    if (_i == 2) p.options.eps = 0;
    compare(p, SP_F32, _i != 1);
}
END_TEST

START_TEST(first_and_second_derivatives) {
    norm_problem p = draw_problem(_i, _i % 3 ? SP_SHAPE(2, 2, 3) : SP_SHAPE(5, 2));
    if (!p.options.training)
        p.options.running_mean = placed(p.mean, SP_F64), p.options.running_var = placed(p.variance, SP_F64);
    sp_tensor *inputs[INPUTS];
    for (int i = 0; i < INPUTS; i++) inputs[i] = placed(p.inputs[i], SP_F64);
    check_twice(apply, (sp_tensors){RESIDUAL + p.has_residual, inputs}, &p);
}
END_TEST

START_TEST(without_parameters_or_samples) {
    sp_batch_norm_options options = sp_batch_norm_options_defaults(true);
    options.eps = 0;
    assert_close(sp_apply_batch_norm(VALUES(SP_SHAPE(2, 2), 1, 30, 3, 10), NULL, NULL, options),
                 VALUES(SP_SHAPE(2, 2), -1, 1, 1, -1), 1e-12);
    sp_tensor *weight = leaf_copy(sp_ones(SP_SHAPE(2)));
    options.running_mean = sp_ones(SP_SHAPE(2)), options.running_var = sp_ones(SP_SHAPE(2));
    sp_backward(sp_sum(sp_apply_batch_norm(sp_ones(SP_SHAPE(0, 2, 3)), weight, NULL, options), SP_ALL_AXES));
    assert_close(sp_grad(weight), sp_zeros(SP_SHAPE(2)), 0);
    assert_close(options.running_mean, sp_ones(SP_SHAPE(2)), 0);
}
END_TEST

static sp_tensor *group_norm(sp_tensor *const *inputs, void *groups) {
    return sp_apply_group_norm(inputs[X], *(int64_t *)groups, inputs[WEIGHT], inputs[BIAS], 1e-5);
}

START_TEST(group_norm_values_and_derivatives) {
    int64_t groups = (int64_t[]){2, 1, 4, 2}[_i];
    sp_shape shape = SP_SHAPE(2, 4, 3, 2);
    shape.ndim -= (int[]){0, 2, 1, 1}[_i];
    const norm_problem p = draw_problem(0, shape);
    const array x = p.inputs[X], want = zeros_array(shape);
    const int64_t pixels = x.height * x.width, size = 4 / groups * pixels;
    for (int64_t first = 0; first < sp_numel(x.tensor); first += size) {
        double mean = 0, variance = 0;
        for (int64_t i = first; i < first + size; i++) mean += x.values[i] / (double)size;
        for (int64_t i = first; i < first + size; i++) variance += pow(x.values[i] - mean, 2) / (double)size;
        for (int64_t i = first; i < first + size; i++) {
            want.values[i] = (x.values[i] - mean) / sqrt(variance + 1e-5) * p.inputs[WEIGHT].values[i / pixels % 4] +
                             p.inputs[BIAS].values[i / pixels % 4];
        }
    }
    sp_tensor *inputs[RESIDUAL];
    for (sp_dtype dtype = SP_F32; dtype <= SP_BF16; dtype++) {
        for (int i = 0; i < RESIDUAL; i++) inputs[i] = placed(p.inputs[i], dtype);
        sp_tensor *got = group_norm(inputs, &groups);
        assert_close(got, want.tensor, tolerance_of(dtype));
        ck_assert(sp_dtype_of(got) == dtype && (shape.ndim == 2 || has_channels_last(got)));
    }
    inputs[X] = sp_slice(inputs[X], 0, 0, 1);
    check_twice(group_norm, (sp_tensors){RESIDUAL, inputs}, &groups);
}
END_TEST

// Samples for each thread, one sample for all threads, and many channels. Here LayerNorm is the judge.
START_TEST(group_norm_on_larger_inputs) {
    int64_t groups = (int64_t[]){3, 4, 32}[_i];
    const norm_problem p =
        draw_problem(0, (sp_shape[]){SP_SHAPE(17, 6, 13, 14), SP_SHAPE(1, 20, 31, 33), SP_SHAPE(3, 288, 5)}[_i]);
    sp_tensor *inputs[RESIDUAL], *fused[RESIDUAL], *plain[RESIDUAL], *g = placed(p.upstream, SP_F32);
    for (int i = 0; i < RESIDUAL; i++) inputs[i] = placed_leaf(p.inputs[i], SP_F32);
    sp_tensor *y = group_norm(inputs, &groups), *x = inputs[X];
    sp_shape rows = SP_SHAPE(sp_size(x, 0), groups, -1), per_channel = {sp_ndim(x) - 1, {-1, 1, 1}};
    x = sp_reshape(sp_apply_layer_norm(sp_reshape(x, rows), NULL, NULL, 1e-5), sp_shape_of(x));
    x = sp_add(sp_mul(x, sp_reshape(inputs[WEIGHT], per_channel)), sp_reshape(inputs[BIAS], per_channel));
    assert_close(y, x, tolerance_of(SP_F32));
    sp_gradients(SP_TENSORS(y), SP_TENSORS(g), (sp_tensors){RESIDUAL, inputs}, fused, sp_gradients_options_defaults());
    sp_gradients(SP_TENSORS(x), SP_TENSORS(g), (sp_tensors){RESIDUAL, inputs}, plain, sp_gradients_options_defaults());
    for (int i = 0; i < RESIDUAL; i++) assert_close(fused[i], plain[i], tolerance_of(SP_F32));
}
END_TEST

START_TEST(refusals) {
    sp_tensor *x = sp_ones(SP_SHAPE(2, 4, 3)), *four = sp_ones(SP_SHAPE(4));
    const sp_batch_norm_options training = sp_batch_norm_options_defaults(true);
    assert_refused(sp_apply_batch_norm(four, NULL, NULL, training),
                   "batch_norm: the input is [4], but must be [B, C, ...]");
    assert_refused(sp_apply_batch_norm(x, sp_ones(SP_SHAPE(3)), NULL, training), "the weight");
    assert_refused(sp_apply_batch_norm(sp_ones(SP_SHAPE(1, 4)), NULL, NULL, training), "more than one value");
    assert_refused(sp_apply_batch_norm(x, NULL, NULL, sp_batch_norm_options_defaults(false)), "running_mean");
#define REFUSES(change, text)                                        \
    {                                                                \
        sp_batch_norm_options o = training;                          \
        change;                                                      \
        assert_refused(sp_apply_batch_norm(x, NULL, NULL, o), text); \
    }
    REFUSES(o.eps = -1, "eps is -1")
    REFUSES(o.momentum = NAN, "momentum is nan")
    REFUSES(o.running_mean = four, "both running_mean and running_var")
    REFUSES((o.running_mean = four, o.running_var = leaf_copy(four)), "running_var wants a gradient")
    REFUSES((o.running_mean = four, o.running_var = sp_expand(sp_ones(SP_SHAPE(1)), SP_SHAPE(4))), "overlaps itself")
    REFUSES(o.num_batches_tracked = four, "must be i64")
    REFUSES(o.residual = four, "the residual")
    assert_refused(sp_apply_group_norm(x, 3, NULL, NULL, 0),
                   "group_norm: the channels of [2, 4, 3] do not divide into 3");
    assert_refused(sp_apply_group_norm(x, 0, NULL, NULL, 0), "0 groups");
}
END_TEST

void add_tests(void) {
    add_device_test(any_options, 24);
    add_device_test(any_range_of_f32, 4);
    add_device_test(first_and_second_derivatives, 8);
    add_device_test(without_parameters_or_samples, 1);
    add_device_test(group_norm_values_and_derivatives, 4);
    add_device_test(group_norm_on_larger_inputs, 3);
    add_cpu_test(refusals, 1);
}
