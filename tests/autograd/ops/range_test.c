// Softmax, losses, sampling, norms and statistics, shifted and scaled across the range of f32, against plain f64 loops.
#include <float.h>
#include <math.h>

#include "autograd/ops/linear.h"
#include "autograd/ops/plain.h"
#include "kernels/table.h"
#include "tests/support/far.h"

enum { ROWS = 24, TURNS = 18 };

// A turn sets the seed and the dtype, and whether an op runs as its kernel or as its plain ops.
static bool is_plain(int turn) { return turn / 3 % 3 == 2; }

static sp_tensor *draw_input(int turn) {
    sp_seed(turn);
    const int64_t widths[] = {768, 5, 64, 2, 131, 1, 4100};
    return leaf_copy(draw_far_rows(ROWS, widths[turn % 7], float_dtype(turn)));
}

// Returns the upstream gradient.
static const double *backward_from_noise(sp_tensor *y) {
    sp_tensor *upstream = sp_cast(draw_normal(sp_shape_of(y)), sp_dtype_of(y));
    sp_backward_from(SP_TENSORS(y), SP_TENSORS(upstream));
    return values_of(upstream);
}

static void fill(double *to, int64_t count, double value) {
    for (int64_t i = 0; i < count; i++) to[i] = value;
}

static double *log_softmax_of(const double *x, int64_t rows, int64_t width) {
    double *log_p = doubles(rows * width);
    for (int64_t first = 0; first < rows * width; first += width) {
        double peak = -INFINITY, sum = 0;
        for (int64_t i = first; i < first + width; i++) peak = fmax(peak, x[i]);
        for (int64_t i = first; i < first + width; i++) sum += exp(x[i] - peak);
        for (int64_t i = first; i < first + width; i++) log_p[i] = x[i] - peak - log(sum);
    }
    return log_p;
}

START_TEST(softmax_and_its_log) {
    for (int take_log = 0; take_log < 2; take_log++) {
        sp_tensor *x = draw_input(_i);
        int64_t width = sp_size(x, 1), count = ROWS * width;
        sp_tensor *y =
            is_plain(_i) ? spi_plain_softmax(x, -1, take_log) : (take_log ? sp_log_softmax : sp_softmax)(x, -1);
        const double *g = backward_from_noise(y), *log_p = log_softmax_of(values_of(x), ROWS, width);
        double *want = doubles(count), *grad = doubles(count), *slack = doubles(count), *grad_slack = doubles(count);
        for (int64_t first = 0; first < count; first += width) {
            double sum = 0, size = 0;
            for (int64_t i = first; i < first + width; i++) {
                sum += take_log ? g[i] : g[i] * exp(log_p[i]);
                size += fabs(take_log ? g[i] : g[i] * exp(log_p[i]));
            }
            for (int64_t i = first; i < first + width; i++) {
                double p = exp(log_p[i]);
                want[i] = take_log ? log_p[i] : p;
                slack[i] = take_log;
                grad[i] = take_log ? g[i] - p * sum : p * (g[i] - sum);
                grad_slack[i] = (take_log ? 1 : p) * (fabs(g[i]) + 1e-3) + p * size;
            }
        }
        ck_assert_int_gt(assert_elements("the result", y, want, slack, sp_dtype_of(x)), count / 2);
        ck_assert_int_eq(assert_elements("the gradient", sp_grad(x), grad, grad_slack, sp_dtype_of(x)), count);
    }
}
END_TEST

// Logits are kept to half the range, so that no row's own loss overflows. The sum of the rows' still would.
START_TEST(cross_entropy_alone_and_with_a_linear) {
    sp_tensor *logits = sp_mul_scalar(sp_detach(draw_input(_i)), 0.5);
    sp_dtype dtype = sp_dtype_of(logits);
    if (sp_size(logits, 1) > 131) logits = sp_slice(logits, 1, 0, 96);
    int64_t width = sp_size(logits, 1);
    sp_tensor *all_targets = sp_randint(SP_SHAPE(ROWS), 0, width), *classes = sp_arange(0, width, 1);
    sp_tensor *identity = sp_cast(sp_eq(classes, sp_unsqueeze(classes, 1)), dtype);
    const bool can_fuse = spk_kernels_for(sp_current_device(), dtype).softmax;
    // One row at a time, where the largest loss cannot hide the others, and then all.
    for (int64_t turn = 0; turn <= 2 * ROWS + 1; turn++) {
        int64_t first = turn / 2 % ROWS, rows = turn / 2 < ROWS ? 1 : ROWS;
        sp_tensor *x = leaf_copy(sp_slice(logits, 0, first, first + rows));
        sp_tensor *target = sp_slice(all_targets, 0, first, first + rows);
        sp_tensor *loss = turn % 2 && can_fuse
                              ? spi_cross_entropy_in_chunks(x, (spi_affine){identity, NULL}, target, 7 * width)
                          : is_plain(_i) ? spi_plain_cross_entropy(x, target)
                                         : sp_cross_entropy(x, target);
        sp_backward(loss);
        const double *log_p = log_softmax_of(values_of(x), rows, width), *wanted_class = values_of(target);
        double mean = 0, *grad = doubles(rows * width), *slack = doubles(rows * width);
        for (int64_t i = 0; i < rows * width; i++) {
            bool is_target = i % width == (int64_t)wanted_class[i / width];
            mean -= is_target ? log_p[i] / (double)rows : 0;
            grad[i] = (exp(log_p[i]) - is_target) / (double)rows;
            slack[i] = is_target;
        }
        ck_assert_int_eq(assert_elements("the loss", loss, &mean, (double[]){1}, sp_dtype_of(loss)), 1);
        assert_elements("the gradient", sp_grad(x), grad, slack, dtype);
    }
}
END_TEST

START_TEST(a_mean_loss_is_finite_where_the_sum_is_not) {
    sp_dtype dtype = float_dtype(_i);
    double large = dtype == SP_F64 ? 0x1p1022 : 0x1p126;
    sp_tensor *logits = sp_expand(sp_cast(VALUES(SP_SHAPE(2), large, -large), dtype), SP_SHAPE(64, 2));
    sp_tensor *target = sp_full(SP_SHAPE(64), 1, SP_I64),
              *identity = sp_cast(VALUES(SP_SHAPE(2, 2), 1, 0, 0, 1), dtype);
    ck_assert_double_eq(sp_item(sp_cross_entropy(logits, target)), 2 * large);
    ck_assert_double_eq(sp_item(spi_plain_cross_entropy(logits, target)), 2 * large);
    ck_assert_double_eq(sp_item(sp_cross_entropy_of_linear(logits, identity, NULL, target)), 2 * large);
}
END_TEST

START_TEST(mean_squared_error) {
    sp_seed(_i);
    enum { COUNT = 1000 };
    sp_dtype dtype = float_dtype(_i);
    // First one square that overflows, then a sum that does, and then any size.
    double scale = _i < 3 ? 1 : _i < 6 ? 1e19 : draw_power_of_ten(-15, 18), mean = 0, *grad = doubles(COUNT);
    sp_tensor *target = sp_cast(sp_full(SP_SHAPE(COUNT), scale * draw_power_of_ten(-2, 2), SP_F64), dtype);
    sp_tensor *x = sp_add(target, sp_cast(sp_mul_scalar(sp_randn(SP_SHAPE(COUNT)), scale), dtype));
    if (_i < 3) sp_copy_into(sp_select(x, 0, 7), sp_number(4e20));
    sp_tensor *loss = sp_mse(x = leaf_copy(x), target);
    sp_backward(loss);
    const double *a = values_of(x), *b = values_of(target);
    for (int i = 0; i < COUNT; i++) {
        mean += (a[i] - b[i]) * (a[i] - b[i]) / COUNT;
        grad[i] = 2 * (a[i] - b[i]) / COUNT;
    }
    ck_assert_int_eq(assert_elements("the loss", loss, &mean, NULL, sp_dtype_of(loss)), 1);
    assert_elements("the gradient", sp_grad(x), grad, NULL, dtype);
}
END_TEST

// Differences reach twice the range, and single losses overflow where their mean does not.
START_TEST(l1_huber_and_binary_cross_entropy) {
    enum { L1, HUBER, BINARY, WIDTH = 8, COUNT = ROWS * WIDTH };
    sp_seed(_i);
    sp_dtype dtype = float_dtype(_i);
    for (int turn = 0; turn < 6; turn++) {
        int kind = turn / 2;
        sp_reduction reduction = turn % 2 ? SP_REDUCE_MEAN : SP_REDUCE_NONE;
        double delta = draw_power_of_ten(-3, 0.5), share = turn % 2 ? 1.0 / COUNT : 1;
        sp_tensor *x = leaf_copy(draw_far_rows(ROWS, WIDTH, dtype)), *target = draw_far_rows(ROWS, WIDTH, dtype);
        if (kind == BINARY) target = sp_cast(sp_clamp(sp_randn(sp_shape_of(x)), 0, 1), dtype);
        sp_tensor *loss = kind == HUBER ? sp_huber_loss(x, target, delta, reduction)
                                        : (kind == L1 ? sp_l1_loss : sp_bce_with_logits)(x, target, reduction);
        sp_backward(sp_sum(loss, SP_ALL_AXES));
        const double *a = values_of(x), *b = values_of(target);
        double *want = doubles(COUNT), *grad = doubles(COUNT), *slack = doubles(COUNT);
        for (int i = 0; i < COUNT; i++) {
            double d = a[i] - b[i], slope = kind == L1 ? (d > 0) - (d < 0) : fmax(-delta, fmin(d, delta));
            double each = slope * (kind == L1 ? d : d - slope / 2);
            if (kind == BINARY) {
                each = (a[i] > 0 ? a[i] * (1 - b[i]) : -a[i] * b[i]) + log1p(exp(-fabs(a[i])));
                slope = 1 / (1 + exp(-a[i])) - b[i];
                slack[i] = b[i] * share;
            }
            want[turn % 2 ? 0 : i] += each * share;
            grad[i] = slope * share;
        }
        ck_assert_int_gt(assert_elements("the loss", loss, want, NULL, sp_dtype_of(loss)), sp_numel(loss) / 2);
        ck_assert_int_eq(assert_elements("the gradient", sp_grad(x), grad, slack, dtype), COUNT);
    }
}
END_TEST

START_TEST(cross_entropy_with_options) {
    for (int turn = 0; turn < 4; turn++) {
        bool each = turn % 2, has_probabilities = turn / 2;
        sp_tensor *x = draw_input(_i);
        sp_dtype dtype = sp_dtype_of(x);
        int64_t width = sp_size(x, 1), count = ROWS * width;
        sp_tensor *target = sp_randint(SP_SHAPE(ROWS), 0, width), *shares = sp_cast(sp_one_hot(target, width), dtype);
        if (has_probabilities) target = shares = sp_cast(sp_softmax(sp_randn(sp_shape_of(x)), -1), dtype);
        sp_cross_entropy_options options = {sp_uniform(SP_SHAPE(width), 0.1, 2), 0.125,
                                            each ? SP_REDUCE_NONE : SP_REDUCE_MEAN};
        sp_tensor *loss = sp_cross_entropy_with(x, target, options);
        sp_backward(sp_sum(loss, SP_ALL_AXES));
        const double *log_p = log_softmax_of(values_of(x), ROWS, width);
        const double *t = values_of(shares), *w = values_of(options.weight);
        double *want = doubles(ROWS), *slack = doubles(ROWS), *grad = doubles(count), *grad_slack = doubles(count);
        double divisor = each ? 1 : has_probabilities ? ROWS : 0, *totals = doubles(ROWS);
        for (int64_t i = 0; !each && !has_probabilities && i < count; i++) divisor += t[i] * w[i % width];
        for (int64_t i = 0; i < count; i++) {
            grad_slack[i] = (0.875 * t[i] + 0.125 / (double)width) * w[i % width] / divisor;
            totals[i / width] += grad_slack[i];
            want[each ? i / width : 0] -= grad_slack[i] * log_p[i];
        }
        for (int64_t i = 0; i < count; i++) grad[i] = exp(log_p[i]) * totals[i / width] - grad_slack[i];
        fill(slack, ROWS, 1);
        ck_assert_int_gt(assert_elements("the loss", loss, want, slack, sp_dtype_of(loss)), sp_numel(loss) / 2);
        ck_assert_int_eq(assert_elements("the gradient", sp_grad(x), grad, grad_slack, dtype), count);
    }
}
END_TEST

START_TEST(samples_follow_the_softmax) {
    sp_seed(_i);
    enum { CLASSES = 4, DRAWS = 1500 };
    sp_tensor *logits = draw_far_rows(ROWS, CLASSES, float_dtype(_i));
    const double *log_p = log_softmax_of(values_of(logits), ROWS, CLASSES);
    const double *drawn = values_of(sp_sample(sp_expand(logits, SP_SHAPE(DRAWS, ROWS, CLASSES))));
    double *shares = doubles((int64_t)ROWS * CLASSES);
    for (int i = 0; i < DRAWS * ROWS; i++) shares[i % ROWS * CLASSES + (int)drawn[i]] += 1.0 / DRAWS;
    for (int i = 0; i < ROWS * CLASSES; i++) ck_assert_double_eq_tol(shares[i], exp(log_p[i]), 0.06);  // 4.6 sigma
}
END_TEST

static sp_tensor *norm_of(int turn, bool centred, sp_tensor *x, sp_tensor *weight, double eps) {
    if (is_plain(turn)) return spi_plain_norm(centred, x, weight, NULL, eps);
    return centred ? sp_apply_layer_norm(x, weight, NULL, eps) : sp_apply_rms_norm(x, weight, eps);
}

// Writes the normalised row, and returns 1 / sqrt(variance + eps).
static double normalise(const double *x, int64_t width, bool centred, double eps, double *n) {
    double mean = 0, variance = 0;
    for (int64_t i = 0; i < width; i++) n[i] = centred ? x[i] - x[0] : x[i];
    for (int64_t i = 0; centred && i < width; i++) mean += n[i] / (double)width;
    for (int64_t i = 0; i < width; i++) variance += (n[i] - mean) * (n[i] - mean) / (double)width;
    for (int64_t i = 0; i < width; i++) n[i] = (n[i] - mean) / sqrt(variance + eps);
    return 1 / sqrt(variance + eps);
}

START_TEST(layer_norm_and_rms_norm) {
    for (int form = 0; form < 4; form++) {
        bool centred = form % 2;
        double eps = form < 2 ? 1e-6 : 1e-60;
        sp_tensor *x = draw_input(_i);
        sp_dtype dtype = sp_dtype_of(x);
        int64_t width = sp_size(x, 1), count = ROWS * width;
        sp_tensor *weight = leaf_copy(sp_cast(draw_normal(SP_SHAPE(width)), dtype));
        sp_tensor *y = norm_of(_i, centred, x, weight, eps);
        const double *g = backward_from_noise(y), *values = values_of(x), *w = values_of(weight);
        double *want = doubles(count), *dx = doubles(count), *dweight = doubles(width), *n = doubles(width);
        double *slack = doubles(count), *dx_slack = doubles(count), *dweight_slack = doubles(width);
        for (int64_t first = 0; first < count; first += width) {
            double scale = normalise(values + first, width, centred, eps, n), mean_g = 0, mean_gn = 0, largest = 0;
            for (int64_t i = 0; i < width; i++) {
                mean_g += centred * g[first + i] * w[i] / (double)width;
                mean_gn += g[first + i] * w[i] * n[i] / (double)width;
                largest = fmax(largest, fabs(g[first + i] * w[i]));
            }
            for (int64_t i = 0; i < width; i++) {
                want[first + i] = n[i] * w[i];
                dx[first + i] = scale * (g[first + i] * w[i] - mean_g - n[i] * mean_gn);
                dweight[i] += g[first + i] * n[i];
                dweight_slack[i] += fabs(g[first + i]) * (1 + fabs(n[i]));
            }
            fill(slack + first, width, 1);
            fill(dx_slack + first, width, scale * largest);
        }
        ck_assert_int_eq(assert_elements("the result", y, want, slack, dtype), count);
        ck_assert_int_eq(assert_elements("the gradient", sp_grad(x), dx, dx_slack, dtype), count);
        assert_elements("the weight's gradient", sp_grad(weight), dweight, dweight_slack, dtype);
    }
}
END_TEST

// The exponent at which small whole numbers are subnormal, or on a device that flushes those, the least normal ones.
static int lowest_power(sp_dtype dtype) {
    return dtype == SP_F64 ? -1060 : flushes_denormals() ? -126 : dtype == SP_F32 ? -140 : -130;
}

// Without eps a norm does not see a power of two, which reaches the ends of f64 too.
START_TEST(norms_at_the_ends_of_each_dtype) {
    sp_dtype dtype = float_dtype(_i);
    const double row[] = {3, -3, 1, 3, 2, 3, 0, 3};
    const int powers[] = {dtype == SP_F64 ? 1022 : 126, lowest_power(dtype)};
    for (int form = 0; form < 4; form++) {
        double scaled[8], want[8];
        for (int i = 0; i < 8; i++) scaled[i] = ldexp(row[i], powers[form / 2]);
        normalise(row, 8, form % 2, 0, want);
        sp_tensor *x = sp_cast(sp_from_array(scaled, SP_SHAPE(8), SP_F64), dtype);
        assert_close(norm_of(_i, form % 2, x, NULL, 0), sp_from_array(want, SP_SHAPE(8), SP_F64), tolerance_of(dtype));
    }
}
END_TEST

// Every other turn reduces the first axis, of a transposed copy.
static sp_tensor *along_rows(int turn, sp_tensor *(*reduction)(sp_tensor *, int), sp_tensor *x) {
    return turn % 2 ? reduction(sp_contiguous(sp_transpose(x, 0, 1)), 0) : reduction(x, 1);
}

START_TEST(var_std_and_norm) {
    for (int form = 0; form < 3; form++) {
        bool centred = form<2, root = form> 0;
        sp_tensor *x = draw_input(_i);
        int64_t width = sp_size(x, 1), count = ROWS * width;
        if (centred && width == 1) continue;
        sp_tensor *y = along_rows(_i, !root ? sp_var : centred ? sp_std : sp_norm, x);
        const double *g = backward_from_noise(y), *values = values_of(x), divisor = centred ? (double)width - 1 : 1;
        double *want = doubles(ROWS), *grad = doubles(count), *slack = doubles(count), *n = doubles(width);
        for (int64_t row = 0; row < ROWS; row++) {
            double deviation = 1 / normalise(values + row * width, width, centred, 0, n);
            double square = deviation * deviation * (double)width / divisor;
            want[row] = root ? sqrt(square) : square;
            double slope = deviation ? g[row] * deviation * (root ? 1 / want[row] : 2) / divisor : 0;
            for (int64_t i = 0; deviation && i < width; i++)
                grad[row * width + i] = want[row] < 3e38 ? n[i] * slope : NAN;
            fill(slack + row * width, width, fabs(slope));
        }
        ck_assert_int_gt(assert_elements("the result", y, want, NULL, sp_dtype_of(x)), ROWS / 4);
        ck_assert_int_gt(assert_elements("the gradient", sp_grad(x), grad, slack, sp_dtype_of(x)), count / 4);
    }
}
END_TEST

START_TEST(std_and_norm_at_the_ends_of_each_dtype) {
    sp_dtype dtype = float_dtype(_i);
    const int powers[] = {dtype == SP_F64 ? 1021 : 125, lowest_power(dtype)};
    for (int end = 0; end < 2; end++) {
        double unit = ldexp(1, powers[end]);
        sp_tensor *x = sp_cast(sp_mul_scalar(VALUES(SP_SHAPE(3), -1, 3, 7), unit), dtype);
        ck_assert_double_eq(sp_item(sp_std(x, 0)), 4 * unit);
        x = sp_cast(sp_mul_scalar(VALUES(SP_SHAPE(2), 3, -4), unit), dtype);
        ck_assert_double_eq(sp_item(sp_norm(x, 0)), 5 * unit);
    }
}
END_TEST

// The inputs are the least normal numbers, so their halves, their gaps and their deviation are subnormal.
START_TEST(std_and_norm_have_gradients_at_the_least_normal_numbers) {
    const sp_dtype dtype = float_dtype(_i);
    const double least = dtype == SP_F64 ? DBL_MIN : FLT_MIN,
                 step = least * (const double[]){0x1p-23, 0x1p-7, 0x1p-52}[_i];
    sp_tensor *x = leaf_copy(sp_cast(VALUES(SP_SHAPE(3), least, least, least + step), dtype));
    sp_backward(sp_std(x, 0));
    assert_close(sp_grad(x), VALUES(SP_SHAPE(3), -1 / sqrt(12), -1 / sqrt(12), 2 / sqrt(12)), tolerance_of(dtype));
    x = leaf_copy(sp_cast(VALUES(SP_SHAPE(4), least, -least, least, least), dtype));
    sp_tensor *norm = sp_norm(x, 0);
    sp_backward(norm);
    ck_assert_double_eq(sp_item(norm), 2 * least);
    assert_close(sp_grad(x), VALUES(SP_SHAPE(4), 0.5, -0.5, 0.5, 0.5), tolerance_of(dtype));
}
END_TEST

START_TEST(log_sum_exp) {
    sp_tensor *x = draw_input(_i), *y = along_rows(_i, sp_logsumexp, x);
    int64_t width = sp_size(x, 1), count = ROWS * width;
    const double *g = backward_from_noise(y), *values = values_of(x), *log_p = log_softmax_of(values, ROWS, width);
    double *want = doubles(ROWS), *slack = doubles(ROWS), *grad = doubles(count);
    for (int64_t i = 0; i < count; i++) {
        if (log_p[i] >= -log((double)width) - 1e-9)
            want[i / width] = values[i] - log_p[i];  // a large one cancels least
        grad[i] = g[i / width] * exp(log_p[i]);
    }
    fill(slack, ROWS, 1);
    ck_assert_int_gt(assert_elements("the result", y, want, slack, sp_dtype_of(x)), ROWS / 2);
    ck_assert_int_eq(assert_elements("the gradient", sp_grad(x), grad, NULL, sp_dtype_of(x)), count);
}
END_TEST

// One long row, many short ones, and leading axes of each width that the kernels tell apart.
START_TEST(long_running_sums_lose_nothing) {
    const int64_t shapes[][3] = {{1, 300007, 1}, {5003, 3, 1},  {70, 61, 1}, {2, 9001, 2},
                                 {3, 700, 13},   {1, 4200, 45}, {2, 5, 700}};
    const int64_t *size = shapes[_i / 3], count = size[0] * size[1] * size[2];
    sp_dtype dtype = float_dtype(_i);
    sp_tensor *x = leaf_copy(sp_cast(sp_uniform(sp_make_shape(3, size), 0.1, 0.1001), dtype)), *y = sp_cumsum(x, 1);
    sp_backward_from(SP_TENSORS(y), SP_TENSORS(sp_detach(x)));
    const double *values = values_of(x);
    double *sums = doubles(count), *from_end = doubles(count);
    for (int64_t i = 0, j = count - 1; i < count; i++, j--) {
        bool is_first = i / size[2] % size[1] == 0;
        sums[i] = values[i] + (is_first ? 0 : sums[i - size[2]]);
        from_end[j] = values[j] + (is_first ? 0 : from_end[j + size[2]]);
    }
    ck_assert_int_eq(assert_elements("the sums", y, sums, NULL, dtype), count);
    ck_assert_int_eq(assert_elements("the gradient", sp_grad(x), from_end, NULL, dtype), count);
}
END_TEST

START_TEST(uniform_numbers_stay_within_their_bounds) {
    sp_use_dtype(float_dtype(_i));
    const double bounds[][2] = {{-2, 6}, {-0x1.8p127, 0x1.8p127}, {0x1p24, 0x1p24 + 0x1p17}, {-0x1p-99, 0}};
    for (int i = 0; i < 4; i++) {
        double low = bounds[i][0], high = bounds[i][1];
        sp_tensor *x = sp_cast(sp_uniform(SP_SHAPE(8000), low, high), SP_F64);
        ck_assert(sp_item(sp_min(x, 0)) >= low && sp_item(sp_max(x, 0)) < high);
        if (i == 2) continue;  // one step of bf16
        ck_assert_double_eq_tol((sp_item(sp_mean(x, 0)) - low) / (high - low), 0.5, 0.02);
        ck_assert_double_eq_tol(sp_item(sp_std(x, 0)) / (high - low), sqrt(1.0 / 12), 0.01);
    }
    ck_assert_double_eq(sp_item(sp_uniform(SP_NO_AXES, 3, 3)), 3);
}
END_TEST

void add_tests(void) {
    add_device_test(softmax_and_its_log, TURNS);
    add_device_test(cross_entropy_alone_and_with_a_linear, 9);
    add_device_test(a_mean_loss_is_finite_where_the_sum_is_not, 3);
    add_device_test(mean_squared_error, TURNS);
    add_device_test(l1_huber_and_binary_cross_entropy, 9);
    add_device_test(cross_entropy_with_options, TURNS);
    add_device_test(samples_follow_the_softmax, 3);
    add_device_test(layer_norm_and_rms_norm, 21);
    add_device_test(norms_at_the_ends_of_each_dtype, 9);
    add_device_test(var_std_and_norm, 21);
    add_device_test(std_and_norm_at_the_ends_of_each_dtype, 3);
    add_device_test(std_and_norm_have_gradients_at_the_least_normal_numbers, 3);
    add_device_test(log_sum_exp, 21);
    add_device_test(long_running_sums_lose_nothing, 21);
    add_device_test(uniform_numbers_stay_within_their_bounds, 3);
}
