// Pooling and upsampling against plain f64 loops, over seeded shapes, and against finite differences.
#include <math.h>

#include "tests/support/images.h"

typedef struct {
    int axes;
    bool by_max;
    sp_pool_options options;
} pool_problem;

static sp_tensor *apply(sp_tensor *const *inputs, void *context) {
    const pool_problem *p = context;
    return (p->by_max ? sp_max_pool_with : sp_avg_pool_with)(inputs[0], p->options);
}

static pool_problem draw_problem(int seed) {
    sp_seed(seed);
    pool_problem p = {1 + (seed % 3 > 0), .by_max = seed % 2};
    for (int i = 0; i < 2; i++) {
        p.options.kernel_size[i] = 1 + draw_below(4);
        p.options.stride[i] = 1 + draw_below(4);
        p.options.padding[i] = draw_below(p.options.kernel_size[i] / 2 + 1);
    }
    return p;
}

// `o` has the height first, even with one axis.
static void plain_window(bool by_max, sp_pool_options o, array x, array g, array y, array dx, const int64_t at[4]) {
    const int64_t n = at[0], c = at[1], top = at[2] * o.stride[0] - o.padding[0],
                  left = at[3] * o.stride[1] - o.padding[1];
    const double area = (double)(o.kernel_size[0] * o.kernel_size[1]), upstream = *element(g, n, c, at[2], at[3]);
    double *out = element(y, n, c, at[2], at[3]), *winner = NULL;
    for (int64_t i = top; i < top + o.kernel_size[0]; i++) {
        for (int64_t j = left; j < left + o.kernel_size[1]; j++) {
            if (i < 0 || i >= x.height || j < 0 || j >= x.width) continue;
            const double value = *element(x, n, c, i, j);
            if (!by_max) *out += value / area, *element(dx, n, c, i, j) += upstream / area;
            if (by_max && (!winner || value > *out)) *out = value, winner = element(dx, n, c, i, j);
        }
    }
    if (winner) *winner += upstream;
}

static void compare(pool_problem p) {
    sp_pool_options o = p.options;
    if (p.axes == 1) o = (sp_pool_options){{1, o.kernel_size[0]}, {1, o.stride[0]}, {0, o.padding[0]}};
    int64_t in[2], out[2];
    for (int i = 0; i < 2; i++) {
        in[i] = i + p.axes < 2 ? 1 : o.kernel_size[i] + draw_below(12);
        out[i] = (in[i] + 2 * o.padding[i] - o.kernel_size[i]) / o.stride[i] + 1;
    }
    const int64_t batch = 1 + draw_below(3), channels = draw_length(70);
    const array x = array_of(draw_coarse(image_shape(p.axes, batch, channels, in[0], in[1])));  // with many ties
    const array g = array_of(draw_normal(image_shape(p.axes, batch, channels, out[0], out[1])));
    const array y = zeros_array(sp_shape_of(g.tensor)), dx = zeros_array(sp_shape_of(x.tensor));
    for (int64_t i = 0; i < sp_numel(y.tensor); i++) {
        const int64_t row = i / out[1], plane = row / out[0];
        plain_window(p.by_max, o, x, g, y, dx,
                     (int64_t[]){plane / channels, plane % channels, row % out[0], i % out[1]});
    }
    const sp_dtype dtypes[] = {SP_F32, SP_F64, SP_BF16, SP_F16};
    for (int i = 0; i < 4; i++) {
        sp_tensor *leaf = placed_leaf(x, dtypes[i]), *got = apply(&leaf, &p), *constant = sp_detach(leaf);
        sp_backward_from(SP_TENSORS(got), SP_TENSORS(placed(g, dtypes[i])));
        assert_close(got, y.tensor, p.by_max ? 0 : tolerance_of(dtypes[i]));
        assert_close(apply(&constant, &p), got, 0);
        ck_assert(sp_dtype_of(got) == dtypes[i] && has_channels_last(got));
        assert_close(sp_grad(leaf), dx.tensor, tolerance_of(dtypes[i]));
    }
}

START_TEST(any_options) { compare(draw_problem(_i)); }
END_TEST

START_TEST(first_and_second_derivatives) {
    pool_problem p = draw_problem(_i);
    check_twice(apply, SP_TENSORS(sp_randn(image_shape(p.axes, 1, 2, 4, 5))), &p);
}
END_TEST

START_TEST(nan_wins_and_minus_infinity_beats_padding) {
    sp_tensor *x = leaf_copy(VALUES(SP_SHAPE(1, 1, 6), -INFINITY, 1, NAN, NAN, 5, -2));
    sp_tensor *y = sp_max_pool_with(x, sp_pool_options_defaults(2, 2, 1));
    assert_close(y, VALUES(SP_SHAPE(1, 1, 4), -INFINITY, NAN, NAN, -2), 0);
    sp_backward_from(SP_TENSORS(y), SP_TENSORS(VALUES(SP_SHAPE(1, 1, 4), 1, 2, 3, 4)));
    assert_close(sp_grad(x), VALUES(SP_SHAPE(1, 1, 6), 1, 0, 2, 3, 0, 4), 0);
}
END_TEST

START_TEST(short_forms_drop_the_edge) {
    sp_tensor *x = VALUES(SP_SHAPE(1, 1, 5), 1, 3, 2, 8, 100);
    assert_close(sp_max_pool(x, 2), VALUES(SP_SHAPE(1, 1, 2), 3, 8), 0);
    assert_close(sp_avg_pool(x, 2), VALUES(SP_SHAPE(1, 1, 2), 2, 5), 0);
    assert_close(sp_max_pool(sp_ones(SP_SHAPE(0, 2, 4, 4)), 2), sp_ones(SP_SHAPE(0, 2, 2, 2)), 0);
}
END_TEST

static sp_tensor *upsample(sp_tensor *const *inputs, void *size) {
    return sp_upsample_nearest_to(inputs[0], *(sp_shape *)size);
}

START_TEST(upsampling) {
    sp_shape size = (sp_shape[]){SP_SHAPE(6, 8), SP_SHAPE(7, 4), SP_SHAPE(2, 9), SP_SHAPE(12), SP_SHAPE(5)}[_i];
    const array x = array_of(sp_randn(image_shape(size.ndim, 2, 2, 3, 4)));
    const array want = zeros_array(image_shape(size.ndim, 2, 2, size.size[0], size.size[size.ndim - 1]));
    for (int64_t i = 0; i < sp_numel(want.tensor); i++) {
        const int64_t row = i / want.width, plane = row / want.height;
        want.values[i] =
            *element(x, 0, plane, row % want.height * x.height / want.height, i % want.width * x.width / want.width);
    }
    sp_tensor *input = placed(x, SP_F32), *got = upsample(&input, &size);
    assert_close(got, want.tensor, 0);
    ck_assert(has_channels_last(got) && has_channels_last(sp_relu(got)));
    if (_i % 3 == 0) assert_close(sp_upsample_nearest(input, size.size[size.ndim - 1] / 4), got, 0);
    check_twice(upsample, SP_TENSORS(sp_slice(input, 0, 0, 1)), &size);
}
END_TEST

START_TEST(refusals) {
    sp_tensor *x = sp_ones(SP_SHAPE(1, 2, 4, 4));
    assert_refused(sp_max_pool(x, 0), "max_pool: kernel_size is 0");
    assert_refused(sp_avg_pool(x, 5), "avg_pool: the kernel spans 5, but the padded input only 4");
    assert_refused(sp_max_pool_with(x, sp_pool_options_defaults(2, 0, 0)), "stride is 0");
    assert_refused(sp_max_pool_with(x, sp_pool_options_defaults(3, 1, 2)), "at most half of kernel_size 3");
    assert_refused(sp_max_pool(sp_ones(SP_SHAPE(4, 4)), 2), "must be [B, C, L] or [B, C, H, W]");
    assert_refused(sp_upsample_nearest(x, 0), "upsample_nearest: the scale is 0");
    assert_refused(sp_upsample_nearest(x, INT32_MAX), "a size is");
    assert_refused(sp_upsample_nearest_to(x, SP_SHAPE(8)), "1 sizes for an input of [1, 2, 4, 4]");
}
END_TEST

void add_tests(void) {
    add_device_test(any_options, 30);
    add_device_test(first_and_second_derivatives, 4);
    add_device_test(nan_wins_and_minus_infinity_beats_padding, 1);
    add_device_test(short_forms_drop_the_edge, 1);
    add_device_test(upsampling, 5);
    add_cpu_test(refusals, 1);
}
