// The edges of the CPU's matmul: every block of the register tile, each way through the caches, and each cut among
// threads; and those of the fused forms of linear, on both devices. Operands are small integers, so a plain loop gives
// the exact answer.
#include <math.h>
#include <omp.h>

#include "autograd/ops/linear.h"
#include "tests/support/support.h"

static const sp_dtype dtypes[] = {SP_F32, SP_F64};

typedef struct {
    int64_t batch, m, n, k;
} sizes;

static sp_tensor *integers(sp_shape shape, sp_dtype dtype) { return sp_cast(sp_randint(shape, -4, 5), dtype); }

// Row-major or column-major, unaligned, and with NaN around it, which any stray read would bring into the result.
static sp_tensor *operand(int64_t batch, int64_t rows, int64_t columns, bool column_major, sp_dtype dtype) {
    const int64_t outer = column_major ? columns : rows, inner = column_major ? rows : columns;
    sp_tensor *x = sp_slice(sp_full(SP_SHAPE(batch, outer, inner + 2), NAN, dtype), 2, 1, inner + 1);
    sp_copy_into(x, integers(sp_shape_of(x), dtype));
    return column_major ? sp_transpose(x, 1, 2) : x;
}

// [batch, m, k] x [batch, k, n]
static sp_tensor *plain_product(sp_tensor *a, sp_tensor *b) {
    const int64_t batch = sp_size(a, 0), m = sp_size(a, 1), k = sp_size(a, 2), n = sp_size(b, 2);
    const double *x = values_of(a), *y = values_of(b);
    sp_tensor *product = sp_full(SP_SHAPE(batch, m, n), 0, SP_F64);
    double *c = sp_mutable_data(product);
    for (int64_t row = 0; row < batch * m; row++) {
        for (int64_t p = 0; p < k; p++) {
            for (int64_t j = 0; j < n; j++) c[row * n + j] += x[row * k + p] * y[(row / m * k + p) * n + j];
        }
    }
    return product;
}

static void check_all_layouts(sizes s, sp_dtype dtype) {
    for (int layout = 0; layout < 4; layout++) {
        sp_scope scope = sp_scope_open();
        sp_tensor *a = operand(s.batch, s.m, s.k, layout & 1, dtype),
                  *b = operand(s.batch, s.k, s.n, layout & 2, dtype);
        if (relative_error(sp_matmul(a, b), plain_product(a, b)) != 0) {
            ck_abort_msg("%d x [%d, %d] [%d, %d] in layout %d is wrong", (int)s.batch, (int)s.m, (int)s.k, (int)s.k,
                         (int)s.n, layout);
        }
        sp_scope_close(scope);
    }
}

START_TEST(every_block_of_the_tile) {
    const int64_t rows[] = {1, 2, 3, 4, 5, 6, 7, 11, 13};
    for (size_t i = 0; i < sizeof rows / sizeof *rows; i++) {
        for (int64_t n = 1; n <= 145; n++) check_all_layouts((sizes){1, rows[i], n, 1 + n * 7 % 37}, dtypes[_i]);
    }
}
END_TEST

static const sizes shapes[] = {
    {1, 103, 263, 519},   // a block and a little more along each axis
    {1, 301, 70, 300},    // a column-major a that is packed in several strips
    {1, 1, 1031, 300},    // a vector times a matrix
    {1, 1031, 1, 300},    // a matrix times a vector
    {1, 1, 1, 40001},     // a dot product
    {1, 9, 700, 67},      // few rows
    {1, 700, 3, 67},      // few columns
    {1, 300, 300, 1},     // an outer product
    {1, 9, 64, 1296},     // threads cut k
    {3, 20, 33, 900},     // ... within a batch
    {37, 17, 40, 23},     // threads share a batch
    {1, 131, 2100, 260},  // long enough to be handed out in pieces
    {2, 5, 70, 0},
};
enum { SHAPES = sizeof shapes / sizeof *shapes };

START_TEST(any_shape_on_any_number_of_threads) {
    const int usual = omp_get_max_threads(), counts[] = {1, 2, 3, 12};
    for (size_t i = 0; i < sizeof counts / sizeof *counts; i++) {
        omp_set_num_threads(counts[i]);
        check_all_layouts(shapes[_i % SHAPES], dtypes[_i / SHAPES]);
    }
    omp_set_num_threads(usual);
}
END_TEST

// A Linear that is used twice has the kernel add to its gradients.
START_TEST(bias_and_accumulation) {
    const sizes s = shapes[_i];
    const int usual = omp_get_max_threads();
    omp_set_num_threads(6);
    sp_tensor *x = leaf_copy(integers(SP_SHAPE(s.m, s.k), SP_F32)),
              *weight = leaf_copy(integers(SP_SHAPE(s.n, s.k), SP_F32));
    sp_tensor *bias = integers(SP_SHAPE(s.n), SP_F32), *upstream = integers(SP_SHAPE(s.m, s.n), SP_F32);
    sp_tensor *y = sp_apply_linear(x, weight, bias);
    sp_backward_from(SP_TENSORS(y, sp_apply_linear(x, weight, NULL)), SP_TENSORS(upstream, upstream));
    omp_set_num_threads(usual);

    sp_tensor *xs = sp_unsqueeze(x, 0), *weights = sp_unsqueeze(weight, 0),
              *twice = sp_unsqueeze(sp_add(upstream, upstream), 0);
    assert_close(y, sp_add(sp_squeeze(plain_product(xs, sp_transpose(weights, 1, 2)), 0), bias), 0);
    assert_close(sp_grad(x), sp_squeeze(plain_product(twice, weights), 0), 0);
    assert_close(sp_grad(weight), sp_squeeze(plain_product(sp_transpose(twice, 1, 2), xs), 0), 0);
}
END_TEST

START_TEST(fewer_threads_than_asked_for) {
    const int usual = omp_get_max_threads(), levels = omp_get_max_active_levels();
    omp_set_num_threads(5);
    omp_set_max_active_levels(0);  // every team now has one thread
    check_all_layouts(shapes[_i], SP_F32);
    omp_set_max_active_levels(levels);
    omp_set_num_threads(usual);
}
END_TEST

START_TEST(a_cut_sum_repeats_bit_for_bit) {
    const int usual = omp_get_max_threads();
    omp_set_num_threads(7);
    sp_tensor *a = sp_randn(SP_SHAPE(20, 9000)), *b = sp_randn(SP_SHAPE(9000, 24)), *first = sp_matmul(a, b);
    for (int run = 0; run < 20; run++) assert_close(sp_matmul(a, b), first, 0);
    omp_set_num_threads(usual);
}
END_TEST

static sp_tensor *product_of(sp_tensor *a, sp_tensor *b) {
    sp_scope scope = sp_scope_open();
    sp_use_device(SP_CPU);
    return sp_scope_return(scope, sp_squeeze(plain_product(sp_unsqueeze(a, 0), sp_unsqueeze(b, 0)), 0));
}

// -1, 0 and 1, whose sums over up to 256 terms are exact in bf16.
static sp_tensor *signs(sp_shape shape) { return sp_cast(sp_randint(shape, -1, 2), SP_F32); }

static const struct {
    int64_t rows, in, outs[3];
} joint_shapes[] = {
    {1, 1, {1}},          {33, 8, {9, 7, 16}}, {700, 128, {192, 48, 32}},
    {161, 131, {65, 64}}, {5, 200, {1000}},    {130, 24, {8, 136}},
};

// Each Linear is used twice, and the second has no bias.
START_TEST(linears_that_share_an_input) {
    const int64_t rows = joint_shapes[_i].rows, in = joint_shapes[_i].in, *outs = joint_shapes[_i].outs;
    sp_tensor *x = sp_set_requires_grad(sp_slice(signs(SP_SHAPE(rows, in + _i % 2)), 1, _i % 2, SP_END), true);
    sp_tensor *outputs[6], *upstreams[6], *dx = sp_number(0);
    spi_affine linears[3];
    int count = 0;
    for (; count < 3 && outs[count]; count++) {
        linears[count].weight = leaf_copy(signs(SP_SHAPE(outs[count], in)));
        linears[count].bias = count == 1 ? NULL : leaf_copy(signs(SP_SHAPE(outs[count])));
    }
    sp_use_mixed_precision(true);
    spi_apply_linears(x, count, linears, outputs);
    spi_apply_linears(x, count, linears, outputs + count);
    sp_use_mixed_precision(false);
    for (int i = 0; i < 2 * count; i++) upstreams[i] = signs(sp_shape_of(outputs[i]));
    sp_backward_from((sp_tensors){2 * count, outputs}, (sp_tensors){2 * count, upstreams});

    sp_use_grad(false);
    for (int i = 0; i < count; i++) {
        sp_tensor *both = sp_add(upstreams[i], upstreams[count + i]);
        sp_tensor *bias = linears[i].bias ? sp_to_device(linears[i].bias, SP_CPU) : sp_number(0);
        assert_close(outputs[i], sp_add(product_of(x, sp_transpose(linears[i].weight, 0, 1)), bias), 0);
        assert_close(sp_grad(linears[i].weight), product_of(sp_transpose(both, 0, 1), x), 0);
        if (linears[i].bias)
            assert_close(sp_grad(linears[i].bias), sp_squeeze(product_of(sp_ones(SP_SHAPE(1, rows)), both), 0), 0);
        dx = sp_add(dx, product_of(both, linears[i].weight));
    }
    assert_close(sp_grad(x), dx, 0);
}
END_TEST

// Without the switch, a GPU's blocks add to these gradients in any order from the second use on.
START_TEST(deterministic_gradients_of_reused_weights_repeat) {
    sp_use_deterministic(true);
    sp_use_mixed_precision(true);
    sp_tensor *x = sp_randn(SP_SHAPE(700, 32)), *first[3];
    sp_tensor *leaves[] = {leaf_copy(sp_randn(SP_SHAPE(32, 32))), leaf_copy(sp_randn(SP_SHAPE(32))),
                           leaf_copy(sp_randn(SP_SHAPE(32)))};
    for (int run = 0; run < 8; run++) {
        sp_tensor *h = x;
        for (int use = 0; use < 3; use++)
            h = sp_apply_rms_norm(sp_apply_linear(h, leaves[0], leaves[1]), leaves[2], 1e-5);
        sp_backward_from(SP_TENSORS(h), SP_TENSORS(x));
        for (int i = 0; i < 3; i++) {
            if (run == 0) first[i] = sp_grad(leaves[i]);
            assert_close(sp_grad(leaves[i]), first[i], 0);
            sp_set_grad(leaves[i], NULL);
        }
    }
}
END_TEST

START_TEST(a_linear_onto_a_residual) {
    sp_tensor *x = leaf_copy(signs(SP_SHAPE(70, 24))), *upstream = signs(SP_SHAPE(70, 40));
    // Its fractions would not survive bf16. It is strided in the second run, and unaligned in the third.
    sp_tensor *values = sp_mul_scalar(sp_cast(sp_randint(SP_SHAPE(70 * 40 + 1), 0, 4096), SP_F32), 0x1p-12);
    values = sp_reshape(sp_slice(values, 0, _i / 2, 70 * 40 + _i / 2), _i == 1 ? SP_SHAPE(40, 70) : SP_SHAPE(70, 40));
    sp_tensor *residual = sp_set_requires_grad(_i == 1 ? sp_transpose(values, 0, 1) : values, true);
    spi_affine linear = {leaf_copy(signs(SP_SHAPE(40, 24))), signs(SP_SHAPE(40))};
    sp_use_mixed_precision(true);
    sp_tensor *out = spi_apply_linear_onto(residual, x, linear);
    sp_backward_from(SP_TENSORS(out), SP_TENSORS(upstream));

    sp_use_grad(false);
    sp_tensor *added = sp_to_device(sp_add(residual, linear.bias), SP_CPU);
    ck_assert_int_eq(sp_dtype_of(out), SP_F32);
    assert_close(out, sp_add(product_of(x, sp_transpose(linear.weight, 0, 1)), added), 0);
    assert_close(sp_grad(residual), upstream, 0);
    assert_close(sp_grad(x), product_of(upstream, linear.weight), 0);
    assert_close(sp_grad(linear.weight), product_of(sp_transpose(upstream, 0, 1), x), 0);
}
END_TEST

enum { MLP_X, MLP_RESIDUAL, MLP_W1, MLP_B1, MLP_W2, MLP_B2, MLP_INPUTS };

// Against the plain ops in f64. The shapes are rows, width and inner width.
START_TEST(an_mlp_equals_its_ops) {
    static const int64_t shapes[][3] = {{131, 128, 264}, {9, 8, 16}, {7, 5, 3}, {20, 136, 8}};
    const int64_t rows = shapes[_i / 2][0], width = shapes[_i / 2][1], inner = shapes[_i / 2][2];
    const bool mixed = _i % 2;
    const sp_shape sizes[] = {SP_SHAPE(rows, width), SP_SHAPE(rows, width),  SP_SHAPE(inner, width),
                              SP_SHAPE(inner),       SP_SHAPE(width, inner), SP_SHAPE(width)};
    sp_tensor *in[MLP_INPUTS], *exact[MLP_INPUTS], *upstream = sp_randn(sizes[MLP_X]);
    for (int i = 0; i < MLP_INPUTS; i++) {
        in[i] = leaf_copy(sp_mul_scalar(sp_randn(sizes[i]), i < MLP_W1 ? 1 : 1 / sqrt((double)width)));
        exact[i] = leaf_copy(sp_cast(in[i], SP_F64));
    }
    sp_tensor *activations = sp_gelu(sp_add(sp_matmul(exact[MLP_X], sp_transpose(exact[MLP_W1], 0, 1)), exact[MLP_B1]));
    sp_tensor *want =
        sp_add(sp_matmul(activations, sp_transpose(exact[MLP_W2], 0, 1)), sp_add(exact[MLP_B2], exact[MLP_RESIDUAL]));
    sp_use_mixed_precision(mixed);
    sp_tensor *got = spi_apply_mlp_onto(in[MLP_RESIDUAL], in[MLP_X], SPK_OP_gelu,
                                        (spi_affine[]){{in[MLP_W1], in[MLP_B1]}, {in[MLP_W2], in[MLP_B2]}});
    sp_backward_from(SP_TENSORS(got, want), SP_TENSORS(upstream, upstream));
    const double tolerance = tolerance_of(mixed ? SP_BF16 : SP_F32);
    assert_close(got, want, tolerance);
    for (int i = 0; i < MLP_INPUTS; i++) assert_close(sp_grad(in[i]), sp_grad(exact[i]), tolerance);
}
END_TEST

// In one chunk, in several of which the second has no target that counts, and with none at all.
START_TEST(the_loss_of_a_linear_equals_its_ops) {
    enum { CLASSES = 24, IN = 8 };
    const int64_t most_logits = (_i % 3 ? 4 : 100) * (int64_t)CLASSES;
    const sp_dtype dtype = (const sp_dtype[]){SP_F64, SP_F32, SP_BF16, SP_F16}[_i / 3];
    sp_tensor *target = sp_randint(SP_SHAPE(2, 7), 0, CLASSES);
    sp_copy_into(_i % 3 == 2 ? target : sp_slice(sp_reshape(target, SP_SHAPE(14)), 0, 3, 8), sp_integer(SP_IGNORE));
    const sp_shape sizes[] = {SP_SHAPE(2, 7, IN), SP_SHAPE(CLASSES, IN), SP_SHAPE(CLASSES)};
    sp_tensor *in[3], *exact[3];
    for (int i = 0; i < 3; i++) {
        in[i] = leaf_copy(sp_cast(sp_mul_scalar(sp_randn(sizes[i]), 0.5), dtype));
        exact[i] = leaf_copy(sp_cast(in[i], SP_F64));
    }
    sp_tensor *got = spi_cross_entropy_in_chunks(in[0], (spi_affine){in[1], in[2]}, target, most_logits);
    sp_tensor *want = sp_cross_entropy(sp_apply_linear(exact[0], exact[1], exact[2]), target);
    sp_backward(sp_mul_scalar(sp_add(got, want), -3));
    assert_close(got, want, tolerance_of(dtype));
    for (int i = 0; i < 3; i++) assert_close(sp_grad(in[i]), sp_grad(exact[i]), tolerance_of(dtype));
    sp_tensor *probabilities = sp_softmax(sp_randn(SP_SHAPE(2, 7, CLASSES)), -1);
    assert_close(sp_cross_entropy_of_linear(in[0], in[1], in[2], probabilities),
                 sp_cross_entropy(sp_apply_linear(exact[0], exact[1], exact[2]), probabilities), tolerance_of(dtype));

    ck_assert(
        isnan(sp_item(sp_cross_entropy_of_linear(sp_slice(in[0], 0, 0, 0), in[1], NULL, sp_slice(target, 0, 0, 0)))));
    assert_refused(sp_cross_entropy_of_linear(in[0], in[1], NULL, sp_select(target, 0, 0)), "targets of [7]");
    sp_item(sp_cross_entropy_of_linear(in[0], in[1], NULL, sp_full(SP_SHAPE(2, 7), CLASSES, SP_I32)));
    assert_error("index 24 is out of range");
}
END_TEST

// Rows so long that a GPU keeps them in shared memory, with and without vectors, and too long for that.
START_TEST(the_loss_of_a_linear_with_many_classes) {
    const int64_t classes = (const int64_t[]){8200, 8195, 60000}[_i / 2];
    const sp_dtype dtype = _i % 2 ? SP_BF16 : SP_F32;
    sp_tensor *target = sp_cast(VALUES(SP_SHAPE(4), 0, SP_IGNORE, 4099, (double)classes - 1), SP_I64);
    const sp_shape sizes[] = {SP_SHAPE(4, 8), SP_SHAPE(classes, 8), SP_SHAPE(classes)};
    sp_tensor *in[3], *exact[3];
    for (int i = 0; i < 3; i++) {
        in[i] = leaf_copy(sp_cast(sp_mul_scalar(sp_randn(sizes[i]), 0.5), dtype));
        exact[i] = leaf_copy(sp_cast(in[i], SP_F64));
    }
    sp_tensor *got = sp_cross_entropy_of_linear(in[0], in[1], in[2], target);
    sp_tensor *logits = sp_log_softmax(sp_apply_linear(exact[0], exact[1], exact[2]), 1), *want = sp_number(0);
    for (int row = 0; row < 4; row += 1 + !row) {
        const int64_t class = (int64_t)sp_item(sp_select(target, 0, row));
        want = sp_sub(want, sp_mul_scalar(sp_select(sp_select(logits, 0, row), 0, class), 1.0 / 3));
    }
    sp_backward(sp_add(got, want));
    assert_close(got, want, tolerance_of(dtype));
    for (int i = 0; i < 3; i++) assert_close(sp_grad(in[i]), sp_grad(exact[i]), tolerance_of(dtype));
}
END_TEST

// Under mixed precision a GPU's norms leave a bf16 copy of their result, and of the gradient of their input.
START_TEST(a_cast_after_a_norm_is_never_stale) {
    sp_use_mixed_precision(true);
    sp_tensor *x = sp_randn(SP_SHAPE(9, 16)), *y = sp_apply_layer_norm(x, NULL, NULL, 1e-5);
    sp_tensor *want = sp_cast(sp_to_device(y, SP_CPU), SP_BF16), *first = sp_cast(y, SP_BF16);
    assert_close(first, want, 0);
    sp_copy_into(first, sp_number(7));
    assert_close(sp_cast(y, SP_BF16), want, 0);
    y = sp_apply_rms_norm(x, NULL, 1e-5);
    sp_copy_into(sp_select(y, 0, 2), sp_number(3));
    assert_close(sp_cast(y, SP_BF16), sp_cast(sp_to_device(y, SP_CPU), SP_BF16), 0);

    // The Linear's backward pass adds to the gradient of h in place, after the norm's has written it.
    sp_tensor *leaf = leaf_copy(sp_cast(x, SP_BF16)), *h = sp_cast(leaf, SP_F32), *weight = signs(SP_SHAPE(4, 16));
    sp_tensor *projected = sp_apply_linear(h, weight, NULL), *upstream = signs(SP_SHAPE(9, 4));
    sp_backward_from(SP_TENSORS(projected, sp_apply_layer_norm(h, NULL, NULL, 1e-5)),
                     SP_TENSORS(upstream, sp_zeros(SP_SHAPE(9, 16))));
    assert_close(sp_grad(leaf), product_of(upstream, weight), 0);
}
END_TEST

// The caller keeps the upstream, so a norm beside a residual must read it and leave it as it is.
START_TEST(a_norm_adds_to_a_borrowed_gradient) {
    sp_tensor *values = sp_randn(SP_SHAPE(9 * 16 + 1));
    sp_tensor *upstream = sp_reshape(sp_slice(values, 0, _i, 9 * 16 + _i), SP_SHAPE(9, 16)),
              *before = sp_clone(upstream);
    sp_tensor *x = leaf_copy(sp_randn(SP_SHAPE(9, 16))), *exact = leaf_copy(sp_cast(x, SP_F64));
    sp_use_mixed_precision(true);
    sp_backward_from(SP_TENSORS(sp_add(x, sp_apply_layer_norm(x, NULL, NULL, 1e-5)),
                                sp_add(exact, sp_apply_layer_norm(exact, NULL, NULL, 1e-5))),
                     SP_TENSORS(upstream, upstream));
    assert_close(sp_grad(x), sp_grad(exact), tolerance_of(SP_F32));
    assert_close(upstream, before, 0);
}
END_TEST

void add_tests(void) {
    add_device_test(a_norm_adds_to_a_borrowed_gradient, 2);
    add_device_test(linears_that_share_an_input, sizeof joint_shapes / sizeof *joint_shapes);
    add_device_test(deterministic_gradients_of_reused_weights_repeat, 1);
    add_device_test(a_linear_onto_a_residual, 3);
    add_device_test(an_mlp_equals_its_ops, 8);
    add_device_test(the_loss_of_a_linear_equals_its_ops, 12);
    add_device_test(the_loss_of_a_linear_with_many_classes, 6);
    add_device_test(a_cast_after_a_norm_is_never_stale, 1);
    add_cpu_test(every_block_of_the_tile, 2);
    add_cpu_test(any_shape_on_any_number_of_threads, 2 * SHAPES);
    add_cpu_test(bias_and_accumulation, SHAPES);
    add_cpu_test(fewer_threads_than_asked_for, SHAPES);
    add_cpu_test(a_cut_sum_repeats_bit_for_bit, 1);
}
