// The CPU's products: each method and its edges, in every layout, against a plain loop.
#include <math.h>
#include <omp.h>
#include <stdlib.h>

#include "autograd/ops/product.h"
#include "tests/support/support.h"

static const struct {
    int64_t batch, m, n, k;
} SIZES[] = {
    // A few rows or columns, with and without whole vectors of pairs, and with more than are packed at once.
    {1, 1, 1, 1},
    {1, 1, 70, 64},
    {2, 3, 301, 45},
    {1, 7, 9, 4197},
    {1, 16, 33, 96},
    {1, 2, 4200, 19},
    {2, 130, 1, 37},
    {1, 41, 3, 70},
    // Blocks: partial tiles, an odd k, several blocks along each axis, and no k at all.
    {3, 17, 5, 1},
    {1, 23, 97, 33},
    {1, 101, 290, 9},
    {1, 19, 70, 801},
    {1, 790, 20, 3},
    {2, 20, 30, 0},
    // For f32: several stretches of a packed a, and a long k that threads share.
    {1, 301, 140, 270},
    {1, 20, 33, 900},
};

// Quarters: their products and sums are exact in f32.
static sp_tensor *quarters(sp_shape shape, sp_dtype dtype) {
    return sp_cast(sp_mul_scalar(sp_cast(sp_randint(shape, -8, 9), SP_F32), 0.25), dtype);
}

// Inside a frame of NaN, and aligned only to an element.
static sp_tensor *draw_factor(int64_t batch, int64_t rows, int64_t columns, bool column_major, sp_dtype dtype) {
    if (column_major) return sp_transpose(draw_factor(batch, columns, rows, false, dtype), 1, 2);
    sp_tensor *x =
        sp_slice(sp_slice(sp_full(SP_SHAPE(batch, rows + 1, columns + 3), NAN, dtype), 1, 0, rows), 2, 1, columns + 1);
    sp_copy_into(x, quarters(sp_shape_of(x), dtype));
    return x;
}

static sp_tensor *plain_product(sp_tensor *left, sp_tensor *right) {
    const int64_t batch = sp_size(left, 0), m = sp_size(left, 1), k = sp_size(left, 2), n = sp_size(right, 2);
    const double *a = values_of(left), *b = values_of(right);
    double *c = calloc((size_t)(batch * m * n), sizeof *c);
    ck_assert(c);
    for (int64_t row = 0; row < batch * m; row++) {
        for (int64_t p = 0; p < k; p++) {
            for (int64_t j = 0; j < n; j++) c[row * n + j] += a[row * k + p] * b[(row / m * k + p) * n + j];
        }
    }
    sp_tensor *out = sp_from_array(c, SP_SHAPE(batch, m, n), SP_F64);
    free(c);
    return out;
}

START_TEST(products_are_exact_before_one_rounding) {
    const int64_t batch = SIZES[_i].batch, m = SIZES[_i].m, n = SIZES[_i].n, k = SIZES[_i].k;
    for (int layout = 0; layout < 4; layout++) {
        omp_set_num_threads(1 + (layout + _i) % 3);
        sp_tensor *a = draw_factor(batch, m, k, layout & 1, SP_BF16),
                  *b = draw_factor(batch, k, n, layout & 2, SP_BF16);
        sp_tensor *want = plain_product(a, b);
        assert_close(sp_matmul(a, b), sp_cast(want, SP_BF16), 0);
        for (int narrow = 0; narrow < 2; narrow++) {
            const sp_dtype dtype = narrow ? SP_BF16 : SP_F32;
            sp_tensor *bias = quarters(SP_SHAPE(n), dtype), *out = quarters(SP_SHAPE(batch, m, n), dtype);
            sp_tensor *total = sp_cast(sp_add(sp_add(want, bias), out), dtype);
            spi_multiply(a, b, bias, out, out);
            assert_close(out, total, 0);
        }
    }
}
END_TEST

START_TEST(an_addend_is_read_where_it_lies_or_in_place) {
    const int64_t batch = SIZES[_i].batch, m = SIZES[_i].m, n = SIZES[_i].n, k = SIZES[_i].k;
    for (int layout = 0; layout < 4; layout++) {
        omp_set_num_threads(1 + (layout + _i) % 3);
        sp_tensor *a = draw_factor(batch, m, k, layout & 1, SP_F32), *b = draw_factor(batch, k, n, layout & 2, SP_F32);
        sp_tensor *addend = quarters(SP_SHAPE(batch, m, n), SP_F32), *out = sp_full(SP_SHAPE(batch, m, n), NAN, SP_F32);
        sp_tensor *want = sp_add(plain_product(a, b), addend), *bias = quarters(SP_SHAPE(n), SP_F32);
        spi_multiply(a, b, NULL, addend, out);
        assert_close(out, want, 0);
        spi_multiply(a, b, bias, addend, addend);
        assert_close(addend, sp_add(want, bias), 0);
    }
}
END_TEST

// They are read a quarter apart, and the last quarter is short.
START_TEST(large_weights_meet_a_few_rows) {
    enum { OUTPUTS = 1001, INPUTS = 130 };
    const sp_dtype dtype = _i % 2 ? SP_BF16 : SP_F32;
    omp_set_num_threads(1 + _i / 4);
    sp_tensor *x = quarters(SP_SHAPE(1, _i / 2 % 2 ? 7 : 1, INPUTS), dtype);
    sp_tensor *weight = sp_transpose(quarters(SP_SHAPE(1, OUTPUTS, INPUTS), dtype), 1, 2);
    sp_tensor *bias = quarters(SP_SHAPE(OUTPUTS), SP_F32), *out = quarters(SP_SHAPE(1, sp_size(x, 1), OUTPUTS), SP_F32);
    sp_tensor *want = sp_add(sp_add(plain_product(x, weight), bias), out);
    spi_multiply(x, weight, bias, out, out);
    assert_close(out, want, 0);
}
END_TEST

START_TEST(weights_are_not_copied) {
    enum { SIDE = 2048 };
    omp_set_num_threads(1);
    sp_tensor *weight = sp_full(SP_SHAPE(SIDE, SIDE), 0.5, SP_BF16),
              *x = sp_full(SP_SHAPE(_i ? 40 : 1, SIDE), 2, SP_BF16);
    sp_reset_peak_bytes(SP_CPU);
    const size_t before = sp_peak_bytes(SP_CPU);
    ck_assert_double_eq(sp_item(sp_mean(sp_apply_linear(x, weight, NULL), SP_ALL_AXES)), SIDE);
    ck_assert_uint_lt(sp_peak_bytes(SP_CPU) - before, (size_t)SIDE * SIDE);
}
END_TEST

void add_tests(void) {
    add_cpu_test(products_are_exact_before_one_rounding, sizeof SIZES / sizeof *SIZES);
    add_cpu_test(an_addend_is_read_where_it_lies_or_in_place, sizeof SIZES / sizeof *SIZES);
    add_cpu_test(large_weights_meet_a_few_rows, 8);
    add_cpu_test(weights_are_not_copied, 2);
}
