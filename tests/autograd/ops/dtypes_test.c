// What the op table cannot show of f16 and u8: every value's conversion, promotion, long sums, and training.
#include <math.h>

#include "tests/support/support.h"

enum { F16_VALUES = 1 << 16, F16_INFINITY = 0x7C00, F16_SIGN = 0x8000 };

// By the definition, but that infinity is the 2^16 to which values round as if it were finite.
static double size_of_f16(int bits) {
    int exponent = bits >> 10, fraction = bits & 1023;
    return exponent ? ldexp(1024 + fraction, exponent - 25) : ldexp(fraction, -24);
}

START_TEST(every_f16_widens_exactly) {
    static uint16_t bits[F16_VALUES];
    for (int i = 0; i < F16_VALUES; i++) bits[i] = (uint16_t)i;
    const double *got = values_of(sp_cast(sp_from_array(bits, SP_SHAPE(F16_VALUES), SP_F16), SP_F32));
    for (int i = 0; i < F16_VALUES; i++) {
        int size = i & ~F16_SIGN;
        double want = size == F16_INFINITY ? INFINITY : size_of_f16(size);
        bool right = size > F16_INFINITY ? isnan(got[i]) : fabs(got[i]) == want && !signbit(got[i]) == (i == size);
        if (!right) ck_abort_msg("%#x gives %a", i, got[i]);
    }
}
END_TEST

// Each f16, the tie above it, and the f32 on either side of that tie.
START_TEST(casts_to_f16_round_to_nearest_even) {
    static float values[F16_INFINITY][4];
    static uint16_t got[F16_INFINITY][4];
    const float sign = _i ? -1 : 1;
    for (int i = 0; i < F16_INFINITY; i++) {
        float tie = sign * (float)((size_of_f16(i) + size_of_f16(i + 1)) / 2);
        values[i][0] = sign * (float)size_of_f16(i), values[i][1] = nextafterf(tie, 0);
        values[i][2] = tie, values[i][3] = nextafterf(tie, sign * INFINITY);
    }
    ck_assert(sp_to_array(sp_from_array(values, SP_SHAPE(F16_INFINITY, 4), SP_F32), got, 4L * F16_INFINITY, SP_F16));
    for (int i = 0; i < F16_INFINITY; i++) {
        const int want[] = {i, i, i + i % 2, i + 1};
        for (int j = 0; j < 4; j++) {
            if (got[i][j] != (want[j] | _i * F16_SIGN)) ck_abort_msg("%a gives %#x", values[i][j], got[i][j]);
        }
    }
    assert_close(sp_cast(VALUES(SP_SHAPE(6), NAN, INFINITY, -1e30, 1e300, 1e-40, 2049), SP_F16),
                 VALUES(SP_SHAPE(6), NAN, INFINITY, -INFINITY, INFINITY, 0, 2048), 0);
}
END_TEST

START_TEST(dtypes_promote_as_in_pytorch) {
    static const sp_dtype cases[][3] = {{SP_F16, SP_BF16, SP_F32}, {SP_F16, SP_F16, SP_F16}, {SP_F16, SP_F32, SP_F32},
                                        {SP_F16, SP_F64, SP_F64},  {SP_F16, SP_I64, SP_F16}, {SP_U8, SP_F16, SP_F16},
                                        {SP_U8, SP_BF16, SP_BF16}, {SP_U8, SP_BOOL, SP_U8},  {SP_U8, SP_I32, SP_I32},
                                        {SP_U8, SP_I64, SP_I64},   {SP_U8, SP_U8, SP_U8}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        sp_tensor *a = sp_full(SP_SHAPE(2), 1, cases[i][0]), *b = sp_full(SP_SHAPE(2), 1, cases[i][1]);
        ck_assert(sp_dtype_of(sp_add(a, b)) == cases[i][2] && sp_dtype_of(sp_add(b, a)) == cases[i][2]);
        assert_close(sp_add(a, b), VALUES(SP_SHAPE(2), 2, 2), 0);
    }
    sp_tensor *half = sp_full(SP_SHAPE(2, 2), 1, SP_F16), *single = sp_ones(SP_SHAPE(2, 2));
    ck_assert_int_eq(sp_dtype_of(sp_matmul(half, sp_cast(half, SP_BF16))), SP_F32);
    sp_use_mixed_precision(true);
    ck_assert_int_eq(sp_dtype_of(sp_apply_linear(half, half, NULL)), SP_F16);
    ck_assert_int_eq(sp_dtype_of(sp_apply_linear(half, single, NULL)), SP_BF16);
}
END_TEST

// f16 itself would stop counting at 2048, and overflow past 65504.
START_TEST(f16_is_summed_in_f32) {
    sp_tensor *ones = sp_full(SP_SHAPE(1, 5000), 1, SP_F16);
    ck_assert_double_eq(sp_item(sp_sum(ones, SP_ALL_AXES)), 5000);
    ck_assert_double_eq(sp_item(sp_mean(sp_mul_scalar(ones, 60000), SP_ALL_AXES)), 60000);
    ck_assert_double_eq(sp_item(sp_apply_linear(ones, ones, sp_full(SP_SHAPE(1), 4, SP_F16))), 5004);
    sp_tensor *zero = sp_full(SP_SHAPE(1, 1), 0, SP_F16);
    ck_assert_double_eq(sp_item(sp_scatter_add(zero, 1, sp_full(SP_SHAPE(1, 5000), 0, SP_U8), ones)), 5000);
    sp_backward(sp_sum(sp_add(sp_set_requires_grad(zero, true), ones), SP_ALL_AXES));
    ck_assert_double_eq(sp_item(sp_grad(zero)), 5000);
    sp_use_dtype(SP_F16);
    ck_assert_double_lt(sp_item(sp_max(sp_rand(SP_SHAPE(20000)), 0)), 1);
}
END_TEST

static sp_tensor *small_integers(sp_shape shape) {
    return sp_set_requires_grad(sp_cast(sp_randint(shape, -2, 3), SP_F16), true);
}

// Rows, inputs and outputs: aligned for tensor cores, odd, long enough to be split, and empty. Every sum is exact.
static const int64_t PRODUCTS[][3] = {{128, 64, 128}, {33, 7, 5}, {8, 4096, 8}, {3, 0, 4}};

START_TEST(f16_products_equal_those_in_f64) {
    const int64_t rows = PRODUCTS[_i][0], in = PRODUCTS[_i][1], out = PRODUCTS[_i][2];
    sp_tensor *given[] = {small_integers(SP_SHAPE(2, rows, in)), small_integers(SP_SHAPE(out, in)),
                          small_integers(SP_SHAPE(out)), small_integers(SP_SHAPE(2, in, out))};
    sp_tensor *upstream = sp_cast(sp_randint(SP_SHAPE(2, rows, out), -1, 2), SP_F16), *wide[4], *results[2];
    for (int i = 0; i < 4; i++) wide[i] = leaf_copy(sp_cast(given[i], SP_F64));
    for (int i = 0; i < 2; i++) {
        sp_tensor **x = i ? wide : given;
        results[i] = sp_add(sp_apply_linear(x[0], x[1], x[2]), sp_matmul(x[0], x[3]));
        sp_backward_from(SP_TENSORS(results[i]), SP_TENSORS(upstream));
    }
    ck_assert_int_eq(sp_dtype_of(results[0]), SP_F16);
    assert_close(results[0], results[1], 0);
    for (int i = 0; i < 4; i++) assert_close(sp_grad(given[i]), sp_grad(wide[i]), 0);
}
END_TEST

static void compare_with_a_number(void *context) {
    sp_tensor **tensors = context;
    sp_copy_into(tensors[1], sp_eq(tensors[0], sp_number(0.3)));
}

START_TEST(a_number_is_rounded_to_be_compared_inside_a_step_too) {
    sp_tensor *tensors[] = {sp_full(SP_SHAPE(1), 0.3, _i ? SP_F16 : SP_BF16), sp_full(SP_SHAPE(1), 0, SP_BOOL)};
    sp_step *step = sp_step_new(compare_with_a_number, tensors);
    for (int i = 0; i < 4; i++) ck_assert_msg(sp_step_run(step), "%s", sp_error());
    ck_assert_double_eq(sp_item(tensors[1]), 1);
}
END_TEST

static sp_optimizer *optimizer_of(sp_module *module, int kind) {
    sp_sgd_config sgd = sp_sgd_defaults(0.1);
    sgd.momentum = 0.9;
    sp_optimizer *optimizer = kind ? sp_adamw_new(module, sp_adamw_defaults(0.01)) : sp_sgd_new(module, sgd);
    if (kind == 2) sp_optimizer_use_muon(optimizer, sp_module_parameter(module, 0));
    return optimizer;
}

START_TEST(optimisers_step_f16_as_they_do_f32) {
    sp_module *half = sp_module_new(NULL, "half"), *single = sp_module_new(NULL, "single");
    sp_tensor *x = sp_module_add_parameter(half, "x", sp_cast(sp_randn(SP_SHAPE(4, 6)), SP_F16));
    sp_tensor *twin = sp_module_add_parameter(single, "x", sp_zeros(SP_SHAPE(4, 6)));
    sp_optimizer *optimizers[] = {optimizer_of(half, _i), optimizer_of(single, _i)};
    for (int step = 0; step < 3; step++) {
        sp_copy_into(twin, x);
        sp_set_grad(x, sp_mul_scalar(sp_randn(SP_SHAPE(4, 6)), step ? 1e4 : 1e-5));  // f16 cannot hold their squares
        sp_set_grad(twin, sp_grad(x));
        assert_close(sp_clip_grad_norm(half, 1), sp_clip_grad_norm(single, 1), 0);
        assert_close(sp_grad(x), sp_cast(sp_grad(twin), SP_F16), 0);
        sp_set_grad(twin, sp_grad(x));
        ck_assert(sp_optimizer_step(optimizers[0]) && sp_optimizer_step(optimizers[1]));
        assert_close(x, sp_cast(twin, SP_F16), 0);
    }
}
END_TEST

START_TEST(a_block_in_f16_follows_its_f32_twin) {
    sp_dsa_config config = sp_dsa_defaults(16);
    config.n_heads = 2, config.dsa_dim = 8, config.dsa_tail_dim = 4, config.score_dim = 4, config.topk = 6;
    sp_module *half = sp_module_of(sp_dsa_block_new(NULL, "block", config));
    ck_assert(sp_module_cast(half, SP_F16));
    sp_module *single = sp_module_clone(half);
    ck_assert(sp_module_cast(single, SP_F32));
    sp_tensor *x = sp_cast(sp_randn(SP_SHAPE(2, 6, 16)), SP_F16), *got = sp_dsa_block_forward((sp_dsa_block *)half, x);
    sp_tensor *want = sp_dsa_block_forward((sp_dsa_block *)single, sp_cast(x, SP_F32));
    ck_assert_int_eq(sp_dtype_of(got), SP_F16);
    assert_close(got, want, tolerance_of(SP_F16));
    ck_assert(sp_backward(sp_mse(got, x)) && sp_backward(sp_mse(want, x)));
    assert_close(sp_grad(sp_module_get(half, "v_proj.weight")), sp_grad(sp_module_get(single, "v_proj.weight")), 1e-2);
}
END_TEST

void add_tests(void) {
    add_device_test(every_f16_widens_exactly, 1);
    add_device_test(casts_to_f16_round_to_nearest_even, 2);
    add_device_test(dtypes_promote_as_in_pytorch, 1);
    add_device_test(f16_is_summed_in_f32, 1);
    add_device_test(f16_products_equal_those_in_f64, sizeof PRODUCTS / sizeof *PRODUCTS);
    add_device_test(a_number_is_rounded_to_be_compared_inside_a_step_too, 2);
    add_device_test(optimisers_step_f16_as_they_do_f32, 3);
    add_device_test(a_block_in_f16_follows_its_f32_twin, 1);
}
