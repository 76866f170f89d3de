// The kernels that work element by element, against plain f64 loops: on transposed and narrow operands, through
// indices, to the last digits of f32, and on the random stream.
#include <float.h>
#include <math.h>

#include "tests/support/far.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

static sp_tensor *tensor_of(const double *values, sp_shape shape, sp_dtype dtype) {
    return sp_cast(sp_from_array(values, shape, SP_F64), dtype);
}

// ---- Layouts ----

static const sp_dtype dtypes[] = {SP_F32, SP_F64, SP_BF16, SP_U8};
static const int64_t turned_shapes[][3] = {{1, 257, 263}, {3, 64, 352}, {2, 3, 11000}, {2, 11000, 3},
                                           {5, 33, 65},   {2, 9, 7},    {1, 1025, 2},  {2, 0, 40}};

// y [batch, columns, rows] is read as [batch, rows, columns], beside an x of that shape.
START_TEST(transposed_and_repeated_operands_meet_their_elements) {
    const int64_t *size = turned_shapes[_i / COUNT(dtypes)], rows = size[1], columns = size[2];
    const sp_dtype dtype = dtypes[_i % COUNT(dtypes)];
    const sp_shape shape = sp_make_shape(3, size);
    sp_tensor *x = sp_cast(sp_randint(shape, 0, 100), dtype);
    sp_tensor *y = sp_cast(sp_randint(SP_SHAPE(size[0], columns, rows), 0, 100), dtype),
              *turned = sp_transpose(y, 1, 2);
    const double *xs = values_of(x), *ys = values_of(y);
    double *want[4];
    for (int k = 0; k < 4; k++) want[k] = doubles(sp_numel(x));
    for (int64_t i = 0; i < sp_numel(x); i++) {
        int64_t batch = i / columns / rows, in_batch = i % columns * rows + i / columns % rows;
        want[0][i] = ys[batch * rows * columns + in_batch];
        want[1][i] = xs[i] + want[0][i];
        want[2][i] = xs[i] + ys[in_batch];
        want[3][i] = xs[i - i % columns] + xs[batch * rows * columns + i % columns];
    }
    assert_close(sp_clone(turned), tensor_of(want[0], shape, dtype), 0);
    assert_close(sp_cast(turned, SP_I32), tensor_of(want[0], shape, SP_I32), 0);
    assert_close(sp_add(x, turned), tensor_of(want[1], shape, dtype), 0);
    assert_close(sp_add(x, sp_select(turned, 0, 0)), tensor_of(want[2], shape, dtype), 0);
    assert_close(sp_add(sp_slice(x, 2, 0, 1), sp_slice(x, 1, 0, 1)), tensor_of(want[3], shape, dtype), 0);

    sp_tensor *wider = sp_full(SP_SHAPE(size[0], rows, columns + 2), 7, dtype), *inside = sp_slice(wider, 2, 1, -1);
    sp_copy_into(inside, turned);
    assert_close(inside, tensor_of(want[0], shape, dtype), 0);
    assert_close(sp_slice_step(wider, 2, 0, SP_END, columns + 1), sp_full(SP_SHAPE(size[0], rows, 2), 7, dtype), 0);
}
END_TEST

START_TEST(joined_rows_hold_their_parts) {
    const int64_t widths[] = {50, 0, 1, 70};
    sp_tensor *whole = sp_cast(sp_randint(SP_SHAPE(3, 67, 121), 0, 100), dtypes[_i]), *parts[COUNT(widths)];
    for (int64_t i = 0, start = 0; i < COUNT(widths); start += widths[i++])
        parts[i] = sp_clone(sp_slice(whole, 2, start, start + widths[i]));
    assert_close(sp_concat((sp_tensors){COUNT(widths), parts}, 2), whole, 0);
    assert_close(sp_select(sp_stack(SP_TENSORS(sp_add(whole, whole), whole), 2), 2, 1), whole, 0);
}
END_TEST

// The outer size, the table's length, the picks and the inner size.
static const int64_t index_shapes[][4] = {{40, 90, 500, 1}, {1, 90, 20001, 1}, {1, 70, 300, 77}, {3, 9, 3000, 2}};

START_TEST(picks_and_sums_follow_their_indices) {
    const int64_t *size = index_shapes[_i / COUNT(dtypes)], length = size[1], picks = size[2], inner = size[3];
    const sp_dtype dtype = dtypes[_i % COUNT(dtypes)];
    const sp_shape shape = SP_SHAPE(size[0], length, inner), picked_shape = SP_SHAPE(size[0], picks, inner);
    for (int whole_rows = 0; whole_rows < 2; whole_rows++) {
        sp_tensor *table = sp_cast(sp_randint(shape, 0, 100), dtype),
                  *source = sp_cast(sp_randint(picked_shape, 0, 2), dtype);
        sp_tensor *index =
            sp_expand(sp_randint(SP_SHAPE(size[0], picks, whole_rows ? 1 : inner), 0, length), picked_shape);
        const double *values = values_of(table), *places = values_of(index), *addends = values_of(source);
        double *picked = doubles(sp_numel(index)), *sums = (double *)values_of(table);
        for (int64_t i = 0; i < sp_numel(index); i++) {
            int64_t place = (i / inner / picks * length + (int64_t)places[i]) * inner + i % inner;
            picked[i] = values[place];
            sums[place] += addends[i];
        }
        assert_close(sp_gather(table, 1, index), tensor_of(picked, picked_shape, dtype), 0);
        assert_close(sp_scatter_add(table, 1, index, source), tensor_of(sums, shape, dtype), 0);
    }
}
END_TEST

static const int64_t softmax_shapes[][3] = {{2, 9, 300}, {1, 700, 16}, {130, 31, 1}, {65, 3, 1}, {2, 0, 20}};

// Along the middle axis. The first line has nothing but -inf, and the others are far from zero.
START_TEST(softmax_takes_columns_and_short_rows) {
    const int64_t *size = softmax_shapes[_i / 2], length = size[1], inner = size[2];
    const bool take_log = _i % 2;
    const sp_shape shape = sp_make_shape(3, size);
    sp_tensor *x = sp_add_scalar(sp_randn(shape), 300), *upstream = sp_randn(shape);
    sp_copy_into(sp_select(sp_select(x, 2, 0), 0, 0), sp_number(-INFINITY));
    const double *xs = values_of(x), *gs = values_of(upstream);
    double *ys = doubles(sp_numel(x)), *slopes = doubles(sp_numel(x));
    for (int64_t line = 0; line < size[0] * inner; line++) {
        int64_t first = line / inner * length * inner + line % inner, end = first + length * inner;
        double sum = line == 0, pull = 0;
        for (int64_t i = first; i < end; i += inner) sum += exp(xs[i]);
        for (int64_t i = first; i < end; i += inner) pull += gs[i] * (take_log ? 1 : exp(xs[i]) / sum);
        for (int64_t i = first; i < end; i += inner) {
            double weight = exp(xs[i]) / sum;
            ys[i] = take_log ? log(weight) : weight;
            slopes[i] = take_log ? gs[i] - weight * pull : weight * (gs[i] - pull);
        }
    }
    sp_tensor *y = (take_log ? sp_log_softmax : sp_softmax)(sp_set_requires_grad(x, true), 1);
    sp_backward_from(SP_TENSORS(y), SP_TENSORS(upstream));
    assert_close(y, tensor_of(ys, shape, SP_F64), tolerance_of(SP_F32));
    assert_close(sp_grad(x), tensor_of(slopes, shape, SP_F64), tolerance_of(SP_F32));
}
END_TEST

// ---- Digits ----

// In units of the last place of the result's dtype, which is f32 or f64.
static void assert_ulps(const char *what, sp_tensor *result, const double *want, double ulps) {
    const double *got = values_of(result);
    const bool wide = sp_dtype_of(result) == SP_F64, flushes = !wide && flushes_denormals();
    for (int64_t i = 0; i < sp_numel(result); i++) {
        if (flushes && got[i] == 0 && fabs(want[i]) < FLT_MIN) continue;
        double rounded = wide ? want[i] : (float)want[i];
        double unit = ldexp(wide ? DBL_EPSILON : FLT_EPSILON, ilogb(fmax(fabs(want[i]), wide ? DBL_MIN : FLT_MIN)));
        bool is_exact = isnan(rounded) ? isnan(got[i]) : got[i] == rounded && !signbit(got[i]) == !signbit(rounded);
        if (!is_exact && !(isfinite(want[i]) && want[i] != 0 && fabs(got[i] - want[i]) <= ulps * unit))
            ck_abort_msg("%s: element %d is %.17g, not %.17g", what, (int)i, got[i], want[i]);
    }
}

// Of both signs: the special values, neighbours of multiples of pi / 2, even steps, and steps through all exponents.
static sp_tensor *arguments(sp_dtype dtype) {
    enum { PART = 2048, ALL = 4 * PART };
    const double special[] = {0, 1, INFINITY, NAN, FLT_MAX, FLT_MIN, 0x1p-149, 0x1p23, 1 - 0x1p-24, 1 + 0x1p-23};
    const double lowest = dtype == SP_F64 ? -1074 : -149, highest = dtype == SP_F64 ? 1024 : 128;
    double *x = doubles(2L * ALL);
    for (int i = 0; i < PART; i++) {
        x[i] = i < COUNT(special) ? special[i] : M_PI_2 * floor(pow(1.009, i));
        x[PART + i] = 0.3661 * i;
        x[2 * PART + i] = 0.001 * i;
        x[3 * PART + i] = exp2(lowest + (highest - lowest) * i / PART);
    }
    const double least = flushes_denormals() ? FLT_MIN : 0;
    for (int i = 0; i < ALL; i++) x[i] = x[i] < least ? 0 : x[i], x[ALL + i] = -x[i];
    return tensor_of(x, SP_SHAPE(2L * ALL), dtype);
}

static const struct {
    const char *name;
    sp_tensor *(*op)(sp_tensor *);
    double (*function)(double), exact_at;
    sp_dtype dtype;
} functions[] = {{"sin", sp_sin, sin, 0, SP_F32}, {"cos", sp_cos, cos, 0, SP_F32}, {"log", sp_log, log, 1, SP_F32},
                 {"sin", sp_sin, sin, 0, SP_F64}, {"cos", sp_cos, cos, 0, SP_F64}, {"log", sp_log, log, 1, SP_F64},
                 {"exp", sp_exp, exp, 0, SP_F64}};

START_TEST(functions_keep_their_digits) {
    sp_tensor *x = arguments(functions[_i].dtype);
    double *want = (double *)values_of(x), at = functions[_i].exact_at;
    for (int64_t i = 0; i < sp_numel(x); i++) want[i] = functions[_i].function(want[i]);
    assert_ulps(functions[_i].name, functions[_i].op(x), want, 3);
    ck_assert_double_eq(sp_item(functions[_i].op(sp_full(SP_NO_AXES, at, functions[_i].dtype))),
                        functions[_i].function(at));
}
END_TEST

static const double exponents[] = {-9, -8, -7, -2, -1, 0, 1, 2, 3, 8, 9, 0.5, 2.5, NAN};

START_TEST(powers_keep_their_digits) {
    const double exponent = exponents[_i];
    sp_tensor *x = arguments(SP_F32);
    double *want = (double *)values_of(x);
    for (int64_t i = 0; i < sp_numel(x); i++) want[i] = pow(want[i], exponent);
    assert_ulps("pow", sp_pow(x, sp_number(exponent)), want, 4 + fabs(exponent));
    if (isnan(exponent)) return;

    sp_tensor *base = leaf_copy(sp_add_scalar(sp_rand(SP_SHAPE(300)), 0.5));
    double *slopes = (double *)values_of(base);
    for (int i = 0; i < 300; i++) slopes[i] = exponent * pow(slopes[i], exponent - 1);
    sp_backward(sp_sum(sp_pow(base, sp_number(exponent)), 0));
    assert_ulps("its slope", sp_grad(base), slopes, 6 + fabs(exponent));
}
END_TEST

// ---- The random stream ----

// f64 draws by Box and Muller's formula as it is written, from the same bits.
START_TEST(f32_draws_are_those_of_f64_rounded) {
    const sp_shape shape = SP_SHAPE(100003);
    sp_tensor *normal = sp_randn(shape), *uniform = sp_rand(shape);
    sp_seed(1);
    sp_use_dtype(SP_F64);
    assert_ulps("randn", normal, values_of(sp_randn(shape)), 5);
    double *want = (double *)values_of(sp_rand(shape));
    for (int64_t i = 0; i < shape.size[0]; i++) want[i] = floor(want[i] * 0x1p24) / 0x1p24;
    assert_ulps("rand", uniform, want, 0);
}
END_TEST

// A mask depends on the place of an element alone: not on the dtype, the alignment or the length.
START_TEST(dropout_finds_its_mask_again) {
    enum { LENGTH = 20000 };
    sp_tensor *mask = sp_dropout(sp_ones(SP_SHAPE(LENGTH)), 0.5, true);
    sp_seed(1);
    int64_t start = _i % 2, length = LENGTH - 1 - _i;
    sp_tensor *x = leaf_copy(sp_full(SP_SHAPE(LENGTH), 1, float_dtype(_i)));
    sp_tensor *kept = sp_dropout(sp_slice(x, 0, start, start + length), 0.5, true);
    assert_close(kept, sp_slice(mask, 0, 0, length), 0);
    sp_seed(2);
    sp_backward(sp_sum(kept, 0));
    assert_close(sp_slice(sp_grad(x), 0, start, start + length), kept, 0);
    ck_assert_int_eq(sp_numel(sp_dropout(sp_zeros(SP_SHAPE(0, 3)), 0.5, true)), 0);
}
END_TEST

void add_tests(void) {
    add_device_test(transposed_and_repeated_operands_meet_their_elements, COUNT(dtypes) * COUNT(turned_shapes));
    add_device_test(joined_rows_hold_their_parts, COUNT(dtypes));
    add_device_test(picks_and_sums_follow_their_indices, COUNT(dtypes) * COUNT(index_shapes));
    add_device_test(functions_keep_their_digits, COUNT(functions));
    add_device_test(softmax_takes_columns_and_short_rows, 2 * COUNT(softmax_shapes));
    add_device_test(powers_keep_their_digits, COUNT(exponents));
    add_device_test(f32_draws_are_those_of_f64_rounded, 1);
    add_device_test(dropout_finds_its_mask_again, 6);
}
