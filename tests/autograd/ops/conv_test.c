// Convolution and its transpose against plain f64 loops, over seeded shapes, and against finite differences.
#include <math.h>

#include "tests/support/failing.h"
#include "tests/support/images.h"

// In the convolution's words: a transpose goes from `out` channels to `in`.
typedef struct {
    int axes;
    bool transposed;
    int64_t batch, in, out, height, width, taps[2];  // the channels of a group; the size on the side of `in`
    sp_conv_options options;
} conv_problem;

// Along the height (0) or the width (1).
typedef struct {
    int64_t taps, stride, padding, dilation;
} axis_options;

static axis_options along(const conv_problem *p, int axis) {
    const int i = axis - (2 - p->axes);
    if (i < 0) return (axis_options){1, 1, 0, 1};
    return (axis_options){p->taps[i], p->options.stride[i], p->options.padding[i], p->options.dilation[i]};
}

static int64_t slack(axis_options a, int64_t size) { return size + 2 * a.padding - a.dilation * (a.taps - 1) - 1; }

// The gradients of sum(y * conv(x, w)) for all three, of which that for y is the convolution.
static void plain_loops(const conv_problem *p, array x, array w, array y, array dx, array dw, array dy) {
    const axis_options h = along(p, 0), v = along(p, 1);
    for (int64_t pixel = 0; pixel < y.n * y.height * y.width; pixel++) {
        const int64_t n = pixel / y.width / y.height, i = pixel / y.width % y.height, j = pixel % y.width;
        for (int64_t tap = 0; tap < h.taps * v.taps; tap++) {
            const int64_t th = tap / v.taps, tw = tap % v.taps;
            const int64_t r = i * h.stride - h.padding + th * h.dilation,
                          s = j * v.stride - v.padding + tw * v.dilation;
            for (int64_t o = 0; o < y.channels && r >= 0 && r < x.height && s >= 0 && s < x.width; o++) {
                for (int64_t k = 0, c = o / p->out * p->in; k < p->in; k++, c++) {
                    *element(dy, n, o, i, j) += *element(x, n, c, r, s) * *element(w, o, k, th, tw);
                    *element(dx, n, c, r, s) += *element(y, n, o, i, j) * *element(w, o, k, th, tw);
                    *element(dw, o, k, th, tw) += *element(y, n, o, i, j) * *element(x, n, c, r, s);
                }
            }
        }
    }
}

static sp_tensor *apply(sp_tensor *const *inputs, void *context) {
    const conv_problem *p = context;
    return (p->transposed ? sp_apply_conv_transpose : sp_apply_conv)(inputs[0], inputs[1], inputs[2], p->options);
}

typedef struct {
    array x, w, y, bias;
} operands;

static operands draw_operands(conv_problem *p) {
    const axis_options h = along(p, 0), v = along(p, 1);
    if (p->axes == 1) p->height = 1;
    while (slack(h, p->height) < 0) p->height++;
    while (slack(v, p->width) < 0) p->width++;
    for (int i = 0; i < p->axes && p->transposed; i++)
        p->options.output_padding[i] = i + 1 < p->axes ? slack(h, p->height) % h.stride : slack(v, p->width) % v.stride;
    const int64_t in = p->options.groups * p->in, out = p->options.groups * p->out;
    return (operands){array_of(draw_normal(image_shape(p->axes, p->batch, in, p->height, p->width))),
                      array_of(draw_normal(image_shape(p->axes, out, p->in, h.taps, v.taps))),
                      array_of(draw_normal(image_shape(p->axes, p->batch, out, slack(h, p->height) / h.stride + 1,
                                                       slack(v, p->width) / v.stride + 1))),
                      array_of(draw_normal(SP_SHAPE(p->transposed ? in : out)))};
}

// The input is used twice, so that the kernel also adds to a gradient.
static void compare(conv_problem p, int dtype_count) {
    const operands o = draw_operands(&p);
    const array dx = zeros_array(sp_shape_of(o.x.tensor)), dw = zeros_array(sp_shape_of(o.w.tensor));
    const array dy = zeros_array(sp_shape_of(o.y.tensor));
    plain_loops(&p, o.x, o.w, o.y, dx, dw, dy);
    const array input = p.transposed ? o.y : o.x, upstream = p.transposed ? o.x : o.y;
    sp_tensor *bias = sp_reshape(o.bias.tensor, (sp_shape){p.axes + 1, {o.bias.n, 1, 1}});
    sp_tensor *want = sp_add((p.transposed ? dx : dy).tensor, bias), *dbias = sp_sum(upstream.tensor, 0);
    while (sp_ndim(dbias) > 1) dbias = sp_sum(dbias, 1);
    const sp_dtype dtypes[] = {SP_F32, SP_F64, SP_BF16, SP_F16};
    for (int i = 0; i < dtype_count; i++) {
        const sp_dtype dtype = dtypes[i];
        sp_tensor *leaves[] = {placed_leaf(input, dtype), placed_leaf(o.w, dtype), placed_leaf(o.bias, dtype)};
        sp_tensor *x = sp_clone(leaves[0]), *g = placed(upstream, dtype);
        sp_tensor *first = apply((sp_tensor *[]){x, leaves[1], leaves[2]}, &p);
        sp_tensor *second = apply((sp_tensor *[]){x, leaves[1], NULL}, &p);
        sp_backward_from(SP_TENSORS(first, second), SP_TENSORS(g, g));
        assert_close(first, want, tolerance_of(dtype));
        ck_assert(sp_dtype_of(first) == dtype && has_channels_last(first));
        assert_close(sp_grad(leaves[0]), sp_mul_scalar((p.transposed ? dy : dx).tensor, 2), tolerance_of(dtype));
        assert_close(sp_grad(leaves[1]), sp_mul_scalar(dw.tensor, 2), tolerance_of(dtype));
        assert_close(sp_grad(leaves[2]), dbias, tolerance_of(dtype));
    }
}

static conv_problem draw_problem(int seed, int64_t most_channels, int64_t most_size) {
    sp_seed(seed);
    conv_problem p = {1 + (seed % 3 > 0), seed % 2, 1 + draw_below(2), .options.groups = DRAW_FROM(1, 1, 2, 3)};
    p.in = draw_length(most_channels), p.out = draw_length(most_channels);
    p.height = 1 + draw_below(most_size), p.width = 1 + draw_below(most_size);
    for (int i = 0; i < 2; i++) {
        p.taps[i] = DRAW_FROM(1, 2, 3, 3, 4);
        p.options.stride[i] = DRAW_FROM(1, 1, 2, 3, 4);
        p.options.padding[i] = DRAW_FROM(0, 0, 1, 3);
        p.options.dilation[i] = DRAW_FROM(1, 1, 2, 3);
    }
    return p;
}

START_TEST(any_options) { compare(draw_problem(_i, 18, 9), 4); }
END_TEST

START_TEST(depthwise) {
    conv_problem p = draw_problem(_i, 1, 12);
    p.options.groups = 1 + draw_length(40);
    compare(p, 3);
}
END_TEST

// Sizes that reach each way of the CPU's, and the edges of its blocks.
static const struct {
    int64_t batch, in, out, height, width, taps, stride, padding;
} large[] = {
    {3, 16, 19, 9, 8, 3, 1, 1},  {2, 70, 17, 13, 12, 3, 1, 0}, {5, 17, 67, 9, 7, 3, 1, 2},  {1, 33, 270, 7, 7, 3, 2, 1},
    {2, 300, 20, 8, 7, 1, 1, 0}, {2, 24, 40, 9, 9, 1, 2, 0},   {2, 3, 32, 21, 20, 7, 2, 3}, {4, 1, 32, 12, 12, 3, 1, 1},
    {1, 3, 24, 16, 24, 8, 8, 0}, {1, 2, 40, 16, 16, 4, 2, 1},  {2, 35, 3, 11, 10, 3, 1, 1},
};

START_TEST(larger_shapes) {
    const __typeof__(*large) s = large[_i / 2];
    compare((conv_problem){2,
                           _i % 2,
                           s.batch,
                           s.in,
                           s.out,
                           s.height,
                           s.width,
                           {s.taps, s.taps},
                           sp_conv_options_defaults(s.stride, s.padding)},
            sp_current_device() == SP_CPU ? 2 : 3);
}
END_TEST

START_TEST(first_and_second_derivatives) {
    conv_problem p = draw_problem(_i, 2, 3);
    p.batch = 1, p.options.groups = 1 + _i / 3 % 2;
    for (int i = 0; i < 2; i++) p.taps[i] = 2 - i * (_i % 2), p.options.padding[i] %= 2;
    const operands o = draw_operands(&p);
    check_twice(apply,
                SP_TENSORS(placed(p.transposed ? o.y : o.x, SP_F64), placed(o.w, SP_F64), placed(o.bias, SP_F64)), &p);
}
END_TEST

// A dilation allows an output padding that is no smaller than the stride.
START_TEST(output_padding_past_the_stride) {
    sp_conv_options options = sp_conv_options_defaults(1, 0);
    options.dilation[0] = 3, options.output_padding[0] = 2;
    sp_tensor *x = leaf_copy(VALUES(SP_SHAPE(1, 1, 2), 1, 2)), *w = VALUES(SP_SHAPE(1, 1, 2), 10, 100);
    sp_tensor *y = sp_apply_conv_transpose(x, w, NULL, options);
    assert_close(y, VALUES(SP_SHAPE(1, 1, 7), 10, 20, 0, 100, 200, 0, 0), 0);
    sp_backward(sp_sum(y, SP_ALL_AXES));
    assert_close(sp_grad(x), VALUES(SP_SHAPE(1, 1, 2), 110, 110), 0);
}
END_TEST

START_TEST(a_nan_reaches_only_its_windows) {
    const array x = array_of(sp_randn(SP_SHAPE(1, 16, 16, 16)));
    *element(x, 0, 3, 5, 8) = NAN;
    sp_tensor *y =
        sp_apply_conv(placed(x, SP_F32), sp_randn(SP_SHAPE(16, 16, 3, 3)), NULL, sp_conv_options_defaults(1, 1));
    sp_tensor *nans = sp_ne(y, y);
    ck_assert_double_eq(sp_item(sp_sum(nans, SP_ALL_AXES)), 16 * 9);
    ck_assert_double_eq(sp_item(sp_all(sp_slice(sp_slice(nans, 2, 4, 7), 3, 7, 10), SP_ALL_AXES)), 1);
}
END_TEST

START_TEST(mixed_precision_rounds_the_factors) {
    const sp_conv_options same = sp_conv_options_defaults(1, 1);
    sp_tensor *x = leaf_copy(sp_randn(SP_SHAPE(2, 8, 5, 5))), *w = leaf_copy(sp_randn(SP_SHAPE(8, 8, 3, 3)));
    sp_tensor *rounded_x = leaf_copy(sp_cast(sp_cast(x, SP_BF16), SP_F32));
    sp_tensor *rounded_w = leaf_copy(sp_cast(sp_cast(w, SP_BF16), SP_F32));
    sp_tensor *want = sp_apply_conv(rounded_x, rounded_w, NULL, same);
    sp_use_mixed_precision(true);
    sp_tensor *got = sp_apply_conv(x, w, NULL, same);
    ck_assert(sp_dtype_of(got) == SP_BF16);
    assert_close(got, want, 0x1p-8);
    sp_backward(sp_add(sp_sum(got, SP_ALL_AXES), sp_sum(want, SP_ALL_AXES)));
    assert_close(sp_grad(w), sp_grad(rounded_w), 1e-5);  // which is never rounded
    assert_close(sp_grad(x), sp_grad(rounded_x), 0x1p-8);
}
END_TEST

START_TEST(empty_batches_and_channels) {
    const sp_conv_options valid = sp_conv_options_defaults(1, 0);
    sp_tensor *w = leaf_copy(sp_ones(SP_SHAPE(2, 3, 2))), *bias = leaf_copy(sp_ones(SP_SHAPE(2)));
    sp_tensor *y = sp_apply_conv(sp_ones(SP_SHAPE(0, 3, 4)), w, bias, valid);
    assert_close(y, sp_ones(SP_SHAPE(0, 2, 3)), 0);
    sp_backward(sp_sum(y, SP_ALL_AXES));
    assert_close(sp_grad(w), sp_zeros(SP_SHAPE(2, 3, 2)), 0);
    assert_close(sp_grad(bias), sp_zeros(SP_SHAPE(2)), 0);
    y = sp_apply_conv(sp_ones(SP_SHAPE(1, 0, 3)), sp_ones(SP_SHAPE(2, 0, 2)), VALUES(SP_SHAPE(2), 5, 7), valid);
    assert_close(y, VALUES(SP_SHAPE(1, 2, 2), 5, 5, 7, 7), 0);
}
END_TEST

START_TEST(refusals) {
    sp_tensor *x = sp_ones(SP_SHAPE(1, 4, 5, 5)), *w = sp_ones(SP_SHAPE(4, 4, 3, 3));
    const sp_conv_options valid = sp_conv_options_defaults(1, 0);
    assert_refused(sp_apply_conv(x, sp_ones(SP_SHAPE(4, 2, 3, 3)), NULL, valid),
                   "conv: an input of [1, 4, 5, 5] and a weight of [4, 2, 3, 3]");
    assert_refused(sp_apply_conv(sp_select(x, 0, 0), w, NULL, valid), "wanted [B, C, ...] and [out, C / groups, ...]");
    assert_refused(sp_apply_conv_transpose(x, sp_ones(SP_SHAPE(2, 4, 3, 3)), NULL, valid), "[C, out / groups, ...]");
    assert_refused(sp_apply_conv(sp_ones(SP_SHAPE(4, 4)), w, NULL, valid), "must be [B, C, L] or [B, C, H, W]");
    assert_refused(sp_apply_conv(sp_cast(x, SP_I32), w, NULL, valid), "must be of a float dtype");
    assert_refused(sp_apply_conv(x, w, sp_ones(SP_SHAPE(3)), valid), "the bias");
    assert_refused(sp_apply_conv(sp_slice(x, 2, 0, 2), w, NULL, valid),
                   "the kernel spans 3, but the padded input only 2");
    assert_refused(sp_apply_conv(sp_slice(x, 2, 0, 0), w, NULL, valid), "pixels");
    assert_refused(sp_apply_conv(x, sp_slice(w, 3, 0, 0), NULL, valid), "the kernel's size is 0");
    assert_refused(sp_apply_conv(x, w, NULL, sp_conv_options_defaults(0, 0)), "stride is 0");
    assert_refused(sp_apply_conv(x, w, NULL, sp_conv_options_defaults(1, -1)), "padding is -1");
    assert_refused(sp_apply_conv(x, w, NULL, sp_conv_options_defaults(1, INT64_MAX)), "padding is");
    assert_refused(sp_apply_conv(x, w, NULL, sp_conv_options_defaults(1, INT32_MAX)), "the padded size");
    assert_refused(sp_apply_conv_transpose(x, w, NULL, sp_conv_options_defaults(1, 4)), "the result's size is -1");
    sp_conv_options options = valid;
    options.output_padding[1] = 1;
    assert_refused(sp_apply_conv(x, w, NULL, options), "only a transpose");
    assert_refused(sp_apply_conv_transpose(x, w, NULL, options), "below the stride or the dilation");
    options = valid, options.groups = 0;
    assert_refused(sp_apply_conv(x, w, NULL, options), "groups is 0");
}
END_TEST

static void forward_and_back(void *context) {
    sp_scope scope = sp_scope_open();
    const conv_problem *p = context;
    const int64_t groups = p->options.groups;
    sp_tensor *x = sp_set_requires_grad(sp_ones(SP_SHAPE(1, groups * p->in, p->height, p->width)), true);
    sp_tensor *w = sp_set_requires_grad(sp_ones(SP_SHAPE(groups * p->out, p->in, 3, 3)), true);
    sp_backward(sp_sum(sp_apply_conv(x, w, NULL, p->options), SP_ALL_AXES));
    sp_scope_close(scope);
}

START_TEST(running_out_of_memory) {
    conv_problem p = {.in = _i ? 16 : 1, .out = _i ? 16 : 1, .height = 14, .width = 14};
    p.options = sp_conv_options_defaults(_i == 2 ? 2 : 1, 1), p.options.groups = _i ? 1 : 2;
    ck_assert_int_gt(fail_each_allocation(forward_and_back, NULL, &p, false), 5);
}
END_TEST

void add_tests(void) {
    add_cpu_test(any_options, 48);
    add_gpu_test(any_options, 24);
    add_webgpu_test(any_options, 12);
    add_device_test(depthwise, 12);
    add_device_test(larger_shapes, 2 * sizeof large / sizeof *large);
    add_device_test(first_and_second_derivatives, 6);
    add_device_test(output_padding_past_the_stride, 1);
    add_device_test(a_nan_reaches_only_its_windows, 1);
    add_device_test(mixed_precision_rounds_the_factors, 1);
    add_device_test(empty_batches_and_channels, 1);
    add_cpu_test(refusals, 1);
    add_device_test(running_out_of_memory, 3);
}
