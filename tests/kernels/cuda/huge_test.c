// The kernels of convolutional networks past 2^31 elements, which takes 20 GiB on the GPU. A batch holds copies of one
// image, so each of its results must be that image's own. With every SM busy, that also shows a race.
#include "tests/support/support.h"

enum { BATCH = (1 << 11) + 1, CHANNELS = 64, SIDE = 128 };
enum { DENSE, STRIDED, DEPTHWISE, MAX_POOL, BATCH_NORM, LAYERS };

typedef struct {
    sp_tensor *y, *dx, *dweight;
} outcome;

static outcome run(int layer, sp_tensor *image, int64_t batch, sp_tensor *values) {
    sp_scope scope = sp_scope_open();
    sp_tensor *x = sp_clone(sp_expand(image, SP_SHAPE(batch, SIDE, SIDE, CHANNELS))), *weight = leaf_copy(values);
    x = sp_set_requires_grad(sp_permute(x, SP_SHAPE(0, 3, 1, 2)), true);
    sp_conv_options options = sp_conv_options_defaults(layer == STRIDED ? 2 : 1, 1);
    options.groups = layer == DEPTHWISE ? CHANNELS : 1;
    sp_tensor *y = layer == MAX_POOL     ? sp_max_pool(x, 2)
                   : layer == BATCH_NORM ? sp_apply_batch_norm(x, weight, NULL, sp_batch_norm_options_defaults(true))
                                         : sp_apply_conv(x, weight, NULL, options);
    sp_tensor *upstream = sp_slice(sp_slice(sp_detach(x), 2, 0, sp_size(y, 2)), 3, 0, sp_size(y, 3));
    sp_backward_from(SP_TENSORS(y), SP_TENSORS(layer == BATCH_NORM ? sp_relu(upstream) : upstream));
    outcome result = {sp_detach(y), sp_grad(x),
                      layer == MAX_POOL ? weight : sp_mul_scalar(sp_grad(weight), 1 / (double)batch)};
    sp_keep(result.y), sp_keep(result.dx), sp_keep(result.dweight);
    sp_scope_close(scope);
    return result;
}

static void assert_copies(sp_tensor *batch, sp_tensor *want, double tolerance) {
    sp_tensor *last = sp_slice(batch, 0, BATCH - 1, BATCH);
    assert_close(last, want, tolerance);
    ck_assert_double_eq(sp_item(sp_all(sp_eq(batch, last), SP_ALL_AXES)), 1);
}

START_TEST(a_batch_of_copies) {
    sp_use_mixed_precision(true);
    sp_tensor *image = sp_cast(sp_randint(SP_SHAPE(1, SIDE, SIDE, CHANNELS), -1, 2), SP_BF16);
    sp_shape shape = _i == BATCH_NORM ? SP_SHAPE(CHANNELS) : SP_SHAPE(CHANNELS, _i == DEPTHWISE ? 1 : CHANNELS, 3, 3);
    sp_tensor *weight = sp_cast(sp_randint(shape, -1, 2), SP_F32);
    const outcome want = run(_i, image, 1, weight), got = run(_i, image, BATCH, weight);
    assert_copies(got.y, want.y, _i == BATCH_NORM ? 0x1p-7 : 0);
    assert_copies(got.dx, want.dx, _i == BATCH_NORM ? 0x1p-7 : 0);
    assert_close(got.dweight, want.dweight, 1e-3);
}
END_TEST

void add_tests(void) { add_gpu_test(a_batch_of_copies, LAYERS); }
