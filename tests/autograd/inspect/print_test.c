// sp_to_string and sp_print. The expected texts are NumPy's str() of the same arrays.
#include <math.h>

#include "tests/support/support.h"

static const struct {
    sp_shape shape;
    sp_dtype dtype;
    double values[4];
    const char *text;
} cases[] = {
    {{0, {0}}, SP_F32, {3}, "3.0"},
    {{0, {0}}, SP_F64, {1e-07}, "1e-07"},
    {{0, {0}}, SP_BOOL, {1}, "True"},
    {{2, {2, 0}}, SP_F32, {0}, "[]"},
    {{2, {2, 2}}, SP_F32, {1, -2.5, 0.1, 100}, "[[  1.   -2.5]\n [  0.1 100. ]]"},
    {{1, {2}}, SP_F64, {0.3333333333333333, 2}, "[0.33333333 2.        ]"},
    {{1, {3}}, SP_F64, {1e-05, -1.5, 1e+100}, "[ 1.0e-005 -1.5e+000  1.0e+100]"},
    {{1, {4}}, SP_F32, {NAN, -INFINITY, 0, 1}, "[ nan -inf   0.   1.]"},
    {{3, {2, 1, 2}}, SP_I64, {1, -20, 300, 4}, "[[[  1 -20]]\n\n [[300   4]]]"},
    {{1, {2}}, SP_BOOL, {1, 0}, "[ True False]"},
    {{1, {3}}, SP_F16, {0.1, 3.14159, -20}, "[  0.1    3.14 -20.  ]"},
    {{1, {2}}, SP_F16, {6e-8, 65504}, "[5.96e-08 6.55e+04]"},
    {{1, {2}}, SP_U8, {7, 255}, "[  7 255]"},
};

START_TEST(small_tensors_print_as_in_numpy) {
    sp_tensor *x = sp_cast(sp_from_array(cases[_i].values, cases[_i].shape, SP_F64), cases[_i].dtype);
    ck_assert_str_eq(sp_to_string(strided_copy(x)), cases[_i].text);
}
END_TEST

START_TEST(long_rows_wrap_and_large_tensors_show_their_corners) {
    ck_assert_str_eq(sp_to_string(sp_arange(0, 30, 1)),
                     "[ 0  1  2  3  4  5  6  7  8  9 10 11 12 13 14 15 16 17 18 19 20 21 22 23\n 24 25 26 27 28 29]");
    ck_assert_str_eq(sp_to_string(sp_reshape(sp_arange(0, 1200, 1), SP_SHAPE(40, 30))),
                     "[[   0    1    2 ...   27   28   29]\n [  30   31   32 ...   57   58   59]\n [  60   61   62 ... "
                     "  87   88   89]\n ...\n [1110 1111 1112 ... 1137 1138 1139]\n [1140 1141 1142 ... 1167 1168 "
                     "1169]\n [1170 1171 1172 ... 1197 1198 1199]]");
    ck_assert_str_eq(sp_to_string(sp_full(SP_SHAPE(1), 0.1, SP_BF16)), "[0.1]");
    assert_refused(sp_to_string(NULL), "to_string");
}
END_TEST

START_TEST(print_writes_a_line_or_nothing) {
    char text[32] = "";
    FILE *stream = fmemopen(text, sizeof text, "w"), *read_only = fmemopen(text, sizeof text, "r");
    sp_tensor *x = sp_arange(0, 3, 1);
    ck_assert(sp_print(stream, x));
    ck_assert(!sp_print(stream, sp_matmul(x, x)) && !sp_print(stream, x));
    assert_error("matmul");
    assert_refused(sp_print(read_only, x), "print: ");
    ck_assert(fclose(stream) == 0 && fclose(read_only) == 0);
    ck_assert_str_eq(text, "[0 1 2]\n");
}
END_TEST

void add_tests(void) {
    add_device_test(print_writes_a_line_or_nothing, 1);
    add_device_test(small_tensors_print_as_in_numpy, sizeof cases / sizeof *cases);
    add_device_test(long_rows_wrap_and_large_tensors_show_their_corners, 1);
}
