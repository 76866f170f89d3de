// Sorts, top-k and extremes against qsort and plain loops, at lengths around the kernels' tiles, chunks and passes.
#include <math.h>
#include <stdlib.h>

#include "tests/support/far.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

static const sp_dtype dtypes[] = {SP_F32, SP_F64, SP_BF16, SP_I64};
enum { DTYPES = COUNT(dtypes), PATTERNS = 4 };

// Lines along axis 1, by turns: drawn; with many ties, -0, infinities and NaN; rising; and constant.
static sp_tensor *draw_lines(int64_t outer, int64_t length, int64_t inner, sp_dtype dtype, int first_pattern) {
    const double odd[] = {NAN, -INFINITY, -0.0, 0, 1, -1, INFINITY, -NAN, 1e-40};
    sp_device device = sp_current_device();
    sp_use_device(SP_CPU);
    const double *drawn = values_of(sp_rand(SP_SHAPE(outer, length, inner)));
    double *x = doubles(outer * length * inner);
    for (int64_t i = 0; i < outer * length * inner; i++) {
        int64_t pattern = (first_pattern + i / inner / length + i % inner) % PATTERNS, pick = (int64_t)(drawn[i] * 9);
        double tied = dtype == SP_I64 ? (double)(pick - 4) * 0x1p60 : odd[pick];
        x[i] = pattern == 0 ? (drawn[i] - 0.5) * 1e6 : pattern == 1 ? tied : pattern == 2 ? (double)i : -3;
    }
    sp_tensor *lines = sp_cast(sp_from_array(x, SP_SHAPE(outer, length, inner), SP_F64), dtype);
    sp_use_device(device);
    return sp_to_device(lines, device);
}

static bool is_above(double a, double b) { return a > b || (isnan(a) && !isnan(b)); }
static bool is_same(double a, double b) { return isnan(a) ? isnan(b) : a == b && signbit(a) == signbit(b); }

static const double *sorted_row;
static int direction;

static int compare_positions(const void *left, const void *right) {
    int64_t i = (int64_t) * (const double *)left, j = (int64_t) * (const double *)right;
    int order = is_above(sorted_row[i], sorted_row[j]) - is_above(sorted_row[j], sorted_row[i]);
    return order ? direction * order : (i > j) - (i < j);
}

// `order` is [rows, count].
static void assert_sorted(sp_tensor *x, bool descending, sp_tensor *order) {
    int64_t length = sp_size(x, 1), count = sp_size(order, 1), wrong = 0;
    const double *values = values_of(x), *got = values_of(order);
    double *want = doubles(length);
    direction = descending ? -1 : 1;
    for (int64_t row = 0; row < sp_size(x, 0); row++) {
        sorted_row = values + row * length;
        for (int64_t i = 0; i < length; i++) want[i] = (double)i;
        qsort(want, (size_t)length, sizeof *want, compare_positions);
        for (int64_t i = 0; i < count; i++) wrong += got[row * count + i] != want[i];
    }
    ck_assert_int_eq(wrong, 0);
}

static const int64_t sorted_shapes[][2] = {{0, 5},    {3, 0},    {5, 1},    {300, 7},  {70, 49},    {9, 257},
                                           {4, 2048}, {4, 2049}, {4, 4096}, {4, 9000}, {1, 131073}, {2, 262144}};

START_TEST(argsort_is_stable) {
    const int64_t *size = sorted_shapes[_i / DTYPES];
    if (size[1] > 200000 && dtypes[_i % DTYPES] != SP_F32) size = sorted_shapes[_i % DTYPES + 3];
    sp_tensor *x = sp_squeeze(draw_lines(size[0], size[1], 1, dtypes[_i % DTYPES], _i % 2), 2);
    bool descending = (_i + _i / DTYPES) % 2;
    assert_sorted(x, descending, sp_argsort(x, 1, descending));
}
END_TEST

// Rows, their length, and k.
static const int64_t top_shapes[][3] = {{4, 9, 0},      {40, 8, 2},      {4, 256, 1},     {4, 1025, 8},
                                        {4, 1030, 48},  {4, 3000, 97},   {4, 4097, 256},  {4, 2500, 512},
                                        {4, 9000, 513}, {4, 9000, 2100}, {2, 40000, 100}, {1, 131072, 20000}};

START_TEST(topk_is_the_start_of_the_order) {
    const int64_t *size = top_shapes[_i / DTYPES];
    sp_tensor *x = sp_squeeze(draw_lines(size[0], size[1], 1, dtypes[_i % DTYPES], _i % 2), 2), *best = NULL;
    sp_tensor *values = sp_topk(x, size[2], 1, &best);
    ck_assert(sp_check_shape(best, "the indices", SP_SHAPE(size[0], size[2])));
    assert_sorted(x, true, best);
    assert_close(values, sp_gather(x, 1, best), 0);
}
END_TEST

static const int64_t reduced_shapes[][3] = {{2500, 2, 1}, {1030, 3, 1}, {70, 4, 1},    {9, 15, 1},  {300, 16, 1},
                                            {5, 257, 1},  {4, 1540, 1}, {2, 32772, 1}, {3, 300, 3}, {1, 4000, 8},
                                            {2, 5, 1028}, {0, 4, 2},    {50, 515, 1}};

START_TEST(extremes_are_the_first_of_their_kind) {
    const int64_t *size = reduced_shapes[_i / DTYPES], length = size[1], inner = size[2];
    sp_tensor *x = draw_lines(size[0], length, inner, dtypes[_i % DTYPES], 0);
    const double *values = values_of(x);
    for (int smallest = 0; smallest < 2; smallest++) {
        const double *positions = values_of((smallest ? sp_argmin : sp_argmax)(x, 1));
        const double *extremes = values_of((smallest ? sp_min : sp_max)(x, 1));
        int64_t wrong = 0;
        for (int64_t i = 0; i < size[0] * inner; i++) {
            const double *line = values + i / inner * length * inner + i % inner, sign = smallest ? -1 : 1;
            int64_t best = 0;
            for (int64_t at = 1; at < length; at++)
                best = is_above(sign * line[at * inner], sign * line[best * inner]) ? at : best;
            wrong += positions[i] != (double)best || !is_same(extremes[i], line[best * inner]);
        }
        ck_assert_int_eq(wrong, 0);
    }
}
END_TEST

// Of small whole numbers, which are exact in any order.
START_TEST(sums_take_each_element_once) {
    const int64_t *size = reduced_shapes[_i / DTYPES], length = size[1], inner = size[2];
    sp_tensor *x = sp_cast(sp_randint(sp_make_shape(3, size), -9, 10), dtypes[_i % DTYPES]);
    const double *values = values_of(x);
    double *sums = doubles(size[0] * inner);
    for (int64_t i = 0; i < sp_numel(x); i++) sums[i / inner / length * inner + i % inner] += values[i];
    assert_close(sp_sum(x, 1), sp_cast(sp_from_array(sums, SP_SHAPE(size[0], inner), SP_F64), sp_dtype_of(x)), 0);
}
END_TEST

// In each order of three axes, with a fourth of size 1.
START_TEST(permuted_tensors_reduce_as_their_copies_do) {
    const int64_t orders[][4] = {{0, 1, 3, 2}, {2, 0, 1, 3}, {2, 3, 0, 1}, {3, 1, 0, 2}, {1, 3, 2, 0}};
    sp_tensor *x = sp_permute(sp_cast(sp_randint(SP_SHAPE(3, 1, 40, 5), -9, 10), SP_F32), sp_make_shape(4, orders[_i]));
    sp_tensor *(*const ops[])(sp_tensor *, int) = {sp_sum, sp_max, sp_argmin}, *copy = sp_clone(x);
    for (int i = 0; i < 5 * COUNT(ops); i++) {
        int axis = i % 5 < 4 ? i % 5 : SP_ALL_AXES;
        sp_tensor *got = ops[i / 5](x, axis);
        ck_assert(sp_is_contiguous(got));
        assert_close(got, ops[i / 5](copy, axis), 0);
    }
}
END_TEST

void add_tests(void) {
    add_device_test(permuted_tensors_reduce_as_their_copies_do, 5);
    add_device_test(argsort_is_stable, DTYPES * COUNT(sorted_shapes));
    add_device_test(topk_is_the_start_of_the_order, DTYPES * COUNT(top_shapes));
    add_device_test(extremes_are_the_first_of_their_kind, DTYPES * COUNT(reduced_shapes));
    add_device_test(sums_take_each_element_once, DTYPES * COUNT(reduced_shapes));
}
