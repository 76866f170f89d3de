// The layers of convolutional networks, and chains of them.
#include <math.h>
#include <string.h>

#include "tests/support/failing.h"
#include "tests/support/images.h"

START_TEST(parameters_are_pytorchs) {
    sp_module *root = sp_module_new(NULL, "root");
    sp_conv_config config = sp_conv_defaults(24, 40, 3, 1, 0);
    config.options.groups = 2, config.kernel_size[1] = 5;
    sp_conv_new(root, "conv", config);
    config.transposed = true, config.axes = 1, config.bias = false;
    const sp_conv *up = sp_conv_new(root, "up", config);
    sp_batch_norm_new(root, "bn", 3, 1e-5, 0.1);
    sp_group_norm_new(root, "gn", 2, 4, 1e-5);
    ck_assert_int_eq(sp_module_parameter_count(root), 7);
    const struct {
        const char *key;
        sp_shape shape;
        double fan_in;
    } uniform[] = {{"conv.weight", SP_SHAPE(40, 12, 3, 5), 180},
                   {"conv.bias", SP_SHAPE(40), 180},
                   {"up.weight", SP_SHAPE(24, 20, 3), 60}};
    for (int i = 0; i < 3; i++) {
        sp_tensor *value = sp_module_get(root, uniform[i].key);
        ck_assert(sp_check_shape(value, uniform[i].key, uniform[i].shape));
        ck_assert_double_eq_tol(sp_item(sp_max(sp_abs(value), SP_ALL_AXES)) * sqrt(uniform[i].fan_in), 0.95, 0.05);
    }
    ck_assert(sp_check_shape(sp_conv_forward(up, sp_ones(SP_SHAPE(1, 24, 4))), "the result", SP_SHAPE(1, 40, 6)));
    const char *const ones[] = {"bn.weight", "bn.running_var", "gn.weight"}, *const zeros[] = {"bn.bias",
                                                                                               "bn.running_mean",
                                                                                               "gn.bias"};
    for (int i = 0; i < 3; i++) {
        assert_close(sp_module_get(root, ones[i]), sp_ones(SP_SHAPE(3 + i / 2)), 0);
        assert_close(sp_module_get(root, zeros[i]), sp_zeros(SP_SHAPE(3 + i / 2)), 0);
    }
    assert_close(sp_module_get(root, "bn.num_batches_tracked"), sp_zeros(SP_NO_AXES), 0);
}
END_TEST

START_TEST(a_refused_layer_leaves_no_trace) {
    sp_module *root = sp_module_new(NULL, "root");
    sp_conv_config config = sp_conv_defaults(4, 6, 3, 1, 0);
    config.options.groups = 4;
    assert_refused(sp_conv_new(root, "layer", config), "conv: out is 6, which does not divide into 4 groups");
    config.axes = 3;
    assert_refused(sp_conv_new(root, "layer", config), "axes is 3");
    assert_refused(sp_conv_new(root, "layer", sp_conv_defaults(0, 1, 1, 1, 0)), "in is 0");
    assert_refused(sp_conv_new(root, "layer", sp_conv_defaults(1, 1, 0, 1, 0)), "kernel_size is 0");
    assert_refused(sp_conv_new(root, "layer", sp_conv_defaults(1, 1, 1, 0, 0)), "stride is 0");
    assert_refused(sp_batch_norm_new(root, "layer", 0, 1e-5, 0.1), "batch_norm: channels is 0");
    assert_refused(sp_batch_norm_new(root, "layer", 1, 1e-5, 2), "momentum is 2");
    assert_refused(sp_group_norm_new(root, "layer", 3, 4, 1e-5), "3 groups");
    assert_refused(sp_group_norm_new(root, "layer", 2, 4, -1), "eps");
    const sp_conv *layer = sp_conv_new(root, "layer", sp_conv_defaults(2, 2, 1, 1, 0));
    assert_refused(sp_conv_forward(layer, sp_ones(SP_SHAPE(1, 3, 2, 2))), "layer: conv: an input of [1, 3, 2, 2]");
}
END_TEST

// ---- A small U-Net with a residual block ----

typedef struct {
    sp_module *module;
    sp_conv *stem, *inner, *up, *last;
    sp_batch_norm *first_norm, *second_norm;
    sp_group_norm *group_norm;
    sp_optimizer *optimizer;
    sp_tensor *x;
    bool recomputes;
} network;

static network network_new(void) {
    sp_seed(3);
    sp_module *root = sp_module_new(NULL, "net");
    network net = {.module = root, .x = sp_randn(SP_SHAPE(2, 3, 6, 4))};
    sp_conv_config up = sp_conv_defaults(4, 4, 2, 2, 0);
    up.transposed = true;
    net.stem = sp_conv_new(root, "stem", sp_conv_defaults(3, 4, 3, 1, 1));
    net.first_norm = sp_batch_norm_new(root, "first", 4, 1e-5, 0.1);
    net.inner = sp_conv_new(root, "inner", sp_conv_defaults(4, 4, 3, 1, 1));
    net.second_norm = sp_batch_norm_new(root, "second", 4, 1e-5, 0.1);
    net.up = sp_conv_new(root, "up", up);
    net.group_norm = sp_group_norm_new(root, "group", 2, 8, 1e-5);
    net.last = sp_conv_new(root, "last", sp_conv_defaults(8, 3, 1, 1, 0));
    net.optimizer = sp_sgd_new(root, sp_sgd_defaults(0.1));
    return net;
}

static void forward(sp_tensor *const *inputs, sp_tensor **outputs, void *context) {
    const network *net = context;
    sp_tensor *skip = sp_silu(sp_batch_norm_forward(net->first_norm, sp_conv_forward(net->stem, inputs[0]), true));
    sp_tensor *x = sp_max_pool(skip, 2);
    x = sp_batch_norm_forward_relu(net->second_norm, sp_conv_forward(net->inner, x), x, true);
    x = sp_concat(SP_TENSORS(sp_add(sp_conv_forward(net->up, x), sp_upsample_nearest(x, 2)), skip), 1);
    outputs[0] = sp_conv_forward(net->last, sp_group_norm_forward(net->group_norm, x));
}

static void step(void *context) {
    network *net = context;
    sp_scope scope = sp_scope_open();
    sp_tensor *y = NULL;
    if (net->recomputes) sp_recompute(forward, SP_TENSORS(net->x), 1, &y, net);
    if (!net->recomputes) forward(&net->x, &y, net);
    sp_zero_grad(net->module);
    sp_backward(sp_mse(y, net->x));
    sp_optimizer_step(net->optimizer);
    sp_scope_close(scope);
}

// Recomputed, as a step, and both; in f32 and in mixed precision.
START_TEST(modes_change_neither_weights_nor_running_statistics) {
    sp_use_mixed_precision(_i >= 3);
    sp_use_deterministic(true);
    network plain = network_new(), other = network_new();
    other.recomputes = _i % 3 != 1;
    sp_step *captured = sp_step_new(step, &other);
    for (int i = 0; i < 4; i++) {
        step(&plain);
        if (_i % 3) sp_step_run(captured);
        if (_i % 3 == 0) step(&other);
    }
    const char *const keys[] = {"stem.weight", "up.bias", "first.running_mean", "second.running_var"};
    for (int i = 0; i < 4; i++)
        assert_close(sp_module_get(other.module, keys[i]), sp_module_get(plain.module, keys[i]), 0);
    ck_assert_double_eq(sp_item(sp_module_get(other.module, "second.num_batches_tracked")), 4);
    ck_assert(sp_step_is_captured(captured) == (_i % 3 && sp_current_device() == SP_CUDA));
}
END_TEST

static void drop_gradients(void *context) { sp_zero_grad(((network *)context)->module); }

START_TEST(running_out_of_memory) {
    network net = network_new();
    ck_assert_int_gt(fail_each_allocation(step, drop_gradients, &net, false), 20);
}
END_TEST

// ---- Layouts ----

static void check_upstream(sp_op *op) {
    ck_assert_int_eq(sp_stride(sp_op_upstream(op, 0), 1), 1);
    sp_op_add_grad(op, 0, sp_op_upstream(op, 0));
}

// x, which has its channels last, as its gradient will.
static sp_tensor *watched(sp_tensor *x) {
    ck_assert_msg(x && has_channels_last(x), "%s", sp_error());
    return sp_op_end(sp_op_begin("watched", check_upstream, SP_TENSORS(x)), x);
}

START_TEST(a_chain_never_transposes) {
    const network net = network_new();
    sp_tensor *x = watched(sp_conv_forward(net.stem, net.x));
    sp_tensor *y = watched(sp_gelu(watched(sp_mul(sp_randn(SP_SHAPE(2, 4, 1, 1)), x))));
    y = watched(sp_lerp(x, y, sp_number(0.5)));
    y = watched(sp_where(sp_gt(y, sp_number(0)), y, sp_mul_scalar(x, 0.1)));
    y = watched(sp_cast(watched(sp_cast(watched(sp_add(x, y)), SP_BF16)), SP_F32));
    y = watched(sp_pad(watched(sp_dropout(y, 0.5, true)), SP_SHAPE(1, -1), SP_PAD_CONSTANT, 1));
    ck_assert(has_channels_last(sp_pad(y, SP_SHAPE(1, 1, 1, 1), SP_PAD_REFLECT, 0)));
    sp_backward(sp_sum(sp_conv_forward(net.last, watched(sp_concat(SP_TENSORS(y, sp_relu(x)), 1))), SP_ALL_AXES));
    ck_assert(sp_is_contiguous(sp_grad(sp_module_get(net.module, "stem.weight"))));
}
END_TEST

START_TEST(other_pointwise_results_stay_contiguous) {
    ck_assert(sp_is_contiguous(sp_relu(sp_permute(sp_ones(SP_SHAPE(2, 3, 4, 5)), SP_SHAPE(0, 3, 1, 2)))));
    const network net = network_new();
    ck_assert(sp_is_contiguous(sp_relu(sp_permute(sp_conv_forward(net.stem, net.x), SP_SHAPE(0, 2, 3, 1)))));
}
END_TEST

START_TEST(the_gradient_of_a_leaf_stays_contiguous) {
    sp_tensor *x = leaf_copy(sp_ones(SP_SHAPE(2, 3, 4, 4)));
    for (int pass = 1; pass <= 2; pass++) {  // the second cannot add in place, as this scope holds the first gradient
        sp_backward(sp_sum(sp_avg_pool(x, 2), SP_ALL_AXES));
        ck_assert(sp_is_contiguous(sp_grad(x)));
        assert_close(sp_grad(x), sp_full(sp_shape_of(x), pass / 4.0, SP_F32), 0);
    }
}
END_TEST

void add_tests(void) {
    add_device_test(parameters_are_pytorchs, 1);
    add_cpu_test(a_refused_layer_leaves_no_trace, 1);
    add_device_test(modes_change_neither_weights_nor_running_statistics, 6);
    add_cpu_test(running_out_of_memory, 1);
    add_device_test(a_chain_never_transposes, 1);
    add_cpu_test(other_pointwise_results_stay_contiguous, 1);
    add_device_test(the_gradient_of_a_leaf_stays_contiguous, 1);
}
