// WebGPU's products at sizes that reach each tile and split, and its rows at each size of team. Factors are small
// integers, so the CPU's f64 gives the exact answer.
#include <math.h>

#include "tensor/drivers/webgpu.h"
#include "tests/support/support.h"

static const struct {
    int64_t batch, m, n, k;
} sizes[] = {
    {128, 116, 120, 20},  // the first tile
    {1, 124, 252, 8204},  // and split
    {100, 60, 188, 36},   // the second
    {3, 20, 36, 900},     // the smallest, split within a batch
    {2, 8, 44, 4100},     // few rows
    {1, 100, 4, 300},     // few columns
    {1, 4, 4, 70000},     // more rounds than a loop may have on lavapipe
    {2, 8, 12, 0},
};
enum { SIZES = sizeof sizes / sizeof *sizes };

static sp_tensor *integers(sp_shape shape) { return sp_cast(sp_randint(shape, -4, 5), SP_F32); }
static sp_tensor *exact(sp_tensor *x) { return sp_cast(sp_to_device(sp_detach(x), SP_CPU), SP_F64); }

// With NaN on both sides of each run, which any stray read would bring into the result.
static sp_tensor *factor(int64_t batch, int64_t rows, int64_t columns, bool by_columns, int64_t margin) {
    const int64_t runs = by_columns ? columns : rows, length = by_columns ? rows : columns;
    sp_tensor *x = sp_full(SP_SHAPE(batch, runs, length + 2 * margin), NAN, SP_F32);
    x = sp_slice(x, 2, margin, margin + length);
    sp_copy_into(x, integers(sp_shape_of(x)));
    return by_columns ? sp_transpose(x, 1, 2) : x;
}

// In each layout, of which two are odd in size and unaligned.
START_TEST(products_are_exact) {
    const int layout = _i % 4, odd = (layout + layout / 2 + _i / 4) % 2;
    const int64_t batch = sizes[_i / 4].batch, k = sizes[_i / 4].k ? sizes[_i / 4].k - odd : 0;
    sp_tensor *a = factor(batch, sizes[_i / 4].m - odd, k, layout & 1, odd ? 1 : 4);
    sp_tensor *b = factor(batch, k, sizes[_i / 4].n - odd, layout & 2, odd ? 1 : 4);
    assert_close(sp_matmul(a, b), sp_matmul(exact(a), exact(b)), 0);
}
END_TEST

// The second use adds to the gradients. Many rows split their sums.
START_TEST(a_linear_that_is_used_twice) {
    const int64_t rows = _i / 2 ? 3000 : 50, in = _i % 2 ? 37 : 40, out = _i % 2 ? 70 : 72;
    sp_tensor *given[] = {integers(SP_SHAPE(rows, in)), integers(SP_SHAPE(out, in)), integers(SP_SHAPE(out))};
    sp_tensor *upstream = integers(SP_SHAPE(rows, out)), *leaves[2][3], *results[2];
    for (int wide = 0; wide < 2; wide++) {
        sp_tensor **x = leaves[wide], *g = wide ? exact(upstream) : upstream;
        for (int i = 0; i < 3; i++) x[i] = sp_set_requires_grad(wide ? exact(given[i]) : sp_clone(given[i]), true);
        results[wide] = sp_apply_linear(x[0], x[1], x[2]);
        sp_backward_from(SP_TENSORS(results[wide], sp_apply_linear(x[0], x[1], x[2])), SP_TENSORS(g, g));
    }
    assert_close(results[0], results[1], 0);
    for (int i = 0; i < 3; i++) assert_close(sp_grad(leaves[0][i]), sp_grad(leaves[1][i]), 0);
}
END_TEST

// A norm and a loss, whose rows do not fill their last group.
START_TEST(rows_of_any_width) {
    const int64_t width = (const int64_t[]){5, 64, 129, 1024, 3001, 8200}[_i], rows = 70000 / width + 1;
    sp_tensor *given[] = {sp_randn(SP_SHAPE(rows, width)), sp_randn(SP_SHAPE(width)), sp_randn(SP_SHAPE(width))};
    sp_tensor *target = sp_randint(SP_SHAPE(rows), 0, width), *leaves[2][3], *losses[2];
    for (int wide = 0; wide < 2; wide++) {
        sp_tensor **x = leaves[wide];
        for (int i = 0; i < 3; i++) x[i] = sp_set_requires_grad(wide ? exact(given[i]) : sp_clone(given[i]), true);
        sp_tensor *logits = sp_log_softmax(sp_apply_layer_norm(x[0], x[1], x[2], 1e-5), 1);
        losses[wide] = sp_cross_entropy(logits, wide ? sp_to_device(target, SP_CPU) : target);
        sp_backward(losses[wide]);
    }
    assert_close(losses[0], losses[1], tolerance_of(SP_F32));
    for (int i = 0; i < 3; i++) assert_close(sp_grad(leaves[0][i]), sp_grad(leaves[1][i]), tolerance_of(SP_F32));
}
END_TEST

// Its logits would not fit one buffer. They are all equal.
START_TEST(the_loss_of_a_linear_keeps_to_the_binding_limit) {
    const int64_t classes = 8192, rows = spi_webgpu.binding_bytes / 4 / classes + 1;
    sp_tensor *loss = sp_cross_entropy_of_linear(sp_ones(SP_SHAPE(rows, 4)), sp_ones(SP_SHAPE(classes, 4)), NULL,
                                                 sp_randint(SP_SHAPE(rows), 0, classes));
    ck_assert_double_eq_tol(sp_item(loss), log((double)classes), 1e-4);
}
END_TEST

static sp_tensor *pool_a_plane(sp_tensor *x) { return sp_avg_pool(x, sp_size(x, 2)); }
static sp_tensor *rotate(sp_tensor *x) { return sp_rotary(x, 2, 3, 10000); }
static sp_tensor *select_most(sp_tensor *x) {
    sp_dsa_options options = sp_dsa_options_defaults(sp_numel(x) - 7);
    options.scores = x;
    return sp_dsa_select(options);
}

// The longest loops that lavapipe has to finish, and ones that it would cut short.
START_TEST(long_loops_are_finished_or_refused) {
    const bool too_long = _i % 2;
    const int64_t side = too_long ? 260 : 243, heads = too_long ? 70000 : 60000, keys = 1 << (too_long ? 23 : 22);
    sp_tensor *(*op)(sp_tensor *) = _i < 2 ? pool_a_plane : _i < 4 ? rotate : select_most;
    const sp_shape shapes[] = {SP_SHAPE(1, 1, side, side), SP_SHAPE(1, heads, 1, 2), SP_SHAPE(1, 1, keys)};
    sp_tensor *x = sp_add_scalar(integers(shapes[_i / 2]), 5);
    if (too_long && spi_webgpu.is_software)
        assert_refused(op(x), "too long for a software adapter");
    else
        assert_close(op(x), op(exact(x)), _i < 4 ? tolerance_of(SP_F32) : 0);
}
END_TEST

void add_tests(void) {
    add_webgpu_test(the_loss_of_a_linear_keeps_to_the_binding_limit, 1);
    add_webgpu_test(products_are_exact, 4 * SIZES);
    add_webgpu_test(a_linear_that_is_used_twice, 4);
    add_webgpu_test(rows_of_any_width, 6);
    add_webgpu_test(long_loops_are_finished_or_refused, 6);
}
