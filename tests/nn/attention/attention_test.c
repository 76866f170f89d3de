// Dense and sparse attention against plain loops and finite differences, and their edges and refusals.
#include <math.h>
#include <string.h>

#include "tests/support/property.h"

enum { B = 2, H = 4, GROUPS = 2, NQ = 5, NK = 9, DK = 6, DV = 3, S = 4, TOPK = 3 };

typedef struct {
    sp_tensor *q, *k, *v, *sq, *sk;
} inputs;

static sp_tensor *draw(sp_shape shape) { return sp_cast(draw_normal(shape), widest_fused_dtype()); }

static inputs draw_inputs(int64_t queries, int64_t keys) {
    return (inputs){draw(SP_SHAPE(B, H, queries, DK)), draw(SP_SHAPE(B, GROUPS, keys, DK)),
                    draw(SP_SHAPE(B, GROUPS, keys, DV)), draw(SP_SHAPE(B, queries, S)), draw(SP_SHAPE(B, keys, S))};
}

static sp_dsa_options factor_options(inputs x, int64_t topk) {
    sp_dsa_options options = sp_dsa_options_defaults(topk);
    options.sq = x.sq;
    options.sk = x.sk;
    return options;
}

// ---- Plain loops ----

static double dot(const double *a, const double *b, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += a[i] * b[i];
    return sum;
}

static void softmax_over(const bool *kept, double *x) {
    double sum = 0;
    for (int j = 0; j < NK; j++) sum += x[j] = kept[j] ? exp(x[j]) : 0;
    for (int j = 0; j < NK; j++) x[j] /= sum;
}

// Causal top-k attention of one query -> out [H, DV]. Returns its selector loss.
static double attend_by_loops(inputs x, int b, int i, int topk, double *out) {
    const double *q = values_of(x.q), *k = values_of(x.k), *v = values_of(x.v), *sq = values_of(x.sq),
                 *sk = values_of(x.sk);
    double scores[NK], target[NK] = {0}, loss = 0;
    bool kept[NK];
    for (int j = 0; j < NK; j++) scores[j] = dot(&sq[(b * NQ + i) * S], &sk[(b * NK + j) * S], S) / sqrt(S);
    for (int j = 0; j < NK; j++) {
        int better = 0;
        for (int other = 0; other <= i + NK - NQ; other++) better += scores[other] > scores[j];
        kept[j] = j <= i + NK - NQ && better < topk;
    }
    for (int h = 0; h < H; h++) {
        int first_key = (b * GROUPS + h / (H / GROUPS)) * NK;
        double weights[NK];
        for (int j = 0; j < NK; j++)
            weights[j] = dot(&q[((b * H + h) * NQ + i) * DK], &k[(first_key + j) * DK], DK) / sqrt(DK);
        softmax_over(kept, weights);
        for (int j = 0; j < NK; j++) {
            target[j] += weights[j] / H;
            for (int d = 0; d < DV; d++) out[h * DV + d] += weights[j] * v[(first_key + j) * DV + d];
        }
    }
    softmax_over(kept, scores);
    for (int j = 0; j < NK; j++) loss += kept[j] ? target[j] * log(target[j] / scores[j]) : 0;
    return loss;
}

START_TEST(both_executors_match_plain_loops) {
    sp_use_executor(_i % 2 ? SP_FUSED : SP_REFERENCE);
    int topk = _i / 2 ? NK : TOPK;
    inputs x = draw_inputs(NQ, NK);
    double out[B * NQ][H * DV] = {{0}}, loss = 0;
    for (int row = 0; row < B * NQ; row++) loss += attend_by_loops(x, row / NQ, row % NQ, topk, out[row]) / (B * NQ);
    sp_tensor *want = sp_from_array(out, SP_SHAPE(B, NQ, H * DV), SP_F64);

    sp_dsa_options options = factor_options(x, topk);
    options.causal = options.return_loss = true;
    sp_dsa_result result = sp_dsa_attention_with(x.q, x.k, x.v, options);
    assert_close(result.out, want, fused_tolerance(1e-12));
    ck_assert_double_eq_tol(sp_item(result.selector_loss), loss, fused_tolerance(1e-12));
    ck_assert_double_eq_tol(sp_item(sp_dsa_selector_loss(x.q, x.k, options)), loss, fused_tolerance(1e-12));
    assert_close(sp_indexed_attention(x.q, x.k, x.v, sp_dsa_select(options)), want, fused_tolerance(1e-12));

    sp_attention_options dense = sp_attention_options_defaults();
    dense.causal = true;
    if (topk == NK)
        assert_close(sp_attention_with(x.q, x.k, x.v, dense),
                     sp_transpose(sp_reshape(want, SP_SHAPE(B, NQ, H, DV)), 1, 2), fused_tolerance(1e-12));
}
END_TEST

// ---- Finite differences ----

static sp_tensor *masked_attention(sp_tensor *const *x, void *context) {
    (void)context;
    sp_attention_options options = sp_attention_options_defaults();
    options.causal = true;
    options.mask = x[3];
    return sp_attention_with(x[0], x[1], x[2], options);
}

static sp_tensor *sparse_attention(sp_tensor *const *x, void *context) {
    const inputs *fixed = context;
    return sp_dsa_attention(x[0], x[1], x[2], fixed->sq, fixed->sk, TOPK);
}

static sp_tensor *loss_of_factors(sp_tensor *const *x, void *context) {
    const inputs *fixed = context;
    return sp_dsa_selector_loss(fixed->q, fixed->k, factor_options((inputs){.sq = x[0], .sk = x[1]}, TOPK));
}

START_TEST(gradients_match_finite_differences) {
    sp_use_executor(_i ? SP_FUSED : SP_REFERENCE);
    inputs x = draw_inputs(3, 5);
    ck_assert_msg(sp_check_grad(masked_attention, SP_TENSORS(x.q, x.k, x.v, draw(SP_SHAPE(H, 1, 5))), NULL), "%s",
                  sp_error());
    ck_assert_msg(sp_check_grad(sparse_attention, SP_TENSORS(x.q, x.k, x.v), &x), "%s", sp_error());
    ck_assert_msg(sp_check_grad(loss_of_factors, SP_TENSORS(x.sq, x.sk), &x), "%s", sp_error());
}
END_TEST

START_TEST(each_loss_trains_only_its_own_inputs) {
    sp_use_executor(_i ? SP_FUSED : SP_REFERENCE);
    inputs x = draw_inputs(NQ, NK);
    x = (inputs){leaf_copy(x.q), leaf_copy(x.k), x.v, leaf_copy(x.sq), leaf_copy(x.sk)};
    sp_backward(sp_dsa_selector_loss(x.q, x.k, factor_options(x, TOPK)));
    ck_assert(sp_grad(x.sq) && sp_grad(x.sk) && !sp_grad(x.q) && !sp_grad(x.k));
    sp_set_grad(x.sq, NULL);
    sp_backward(sp_sum(sp_dsa_attention(x.q, x.k, x.v, x.sq, x.sk, TOPK), SP_ALL_AXES));
    ck_assert(sp_grad(x.q) && !sp_grad(x.sq));
}
END_TEST

// ---- Edges ----

START_TEST(selection_follows_its_rules) {
    sp_use_executor(_i ? SP_FUSED : SP_REFERENCE);
    sp_dsa_options options = sp_dsa_options_defaults(2);
    options.scores = VALUES(SP_SHAPE(1, 5, 4), NAN, NAN, NAN, NAN, NAN, 1, -INFINITY, -INFINITY, INFINITY, -1, 0,
                            INFINITY, -0.0, 0.0, 0.0, -0.0, 1, 2, 3, 4);
    options.scores = sp_cast(options.scores, widest_fused_dtype());
    assert_close(sp_dsa_select(options), VALUES(SP_SHAPE(1, 5, 2), -1, -1, 1, -1, 0, 3, 0, 1, 2, 3), 0);
    options.causal = true;
    assert_close(sp_dsa_select(options), VALUES(SP_SHAPE(1, 5, 2), -1, -1, -1, -1, 0, 1, 0, 1, 2, 3), 0);
    options.topk = 1000;  // the scores are not read
    assert_close(sp_select(sp_dsa_select(options), 1, 2), VALUES(SP_SHAPE(1, 4), 0, 1, -1, -1), 0);
}
END_TEST

START_TEST(selector_heads_keep_nan) {
    sp_use_executor(_i ? SP_FUSED : SP_REFERENCE);
    sp_dsa_options options = sp_dsa_options_defaults(3);
    options.sq = sp_ones(SP_SHAPE(1, 1, 2, 1)), options.sw = sp_ones(SP_SHAPE(1, 1, 2));
    options.sk = sp_cast(VALUES(SP_SHAPE(1, 6, 1), NAN, -NAN, -INFINITY, -1, -2, 3), SP_F32);
    assert_close(sp_dsa_select(options), VALUES(SP_SHAPE(1, 1, 3), 2, 3, 5), 0);
}
END_TEST

START_TEST(scores_are_not_rounded_to_bf16) {
    sp_use_executor(_i ? SP_FUSED : SP_REFERENCE);
    sp_use_mixed_precision(true);
    // 256 + 0.5 and 256 are one number in bf16, where the tie would go to key 0.
    inputs x = {.sq = sp_ones(SP_SHAPE(1, 1, 2)), .sk = sp_cast(VALUES(SP_SHAPE(1, 2, 2), 256, 0, 256, 0.5), SP_F32)};
    ck_assert_double_eq(sp_item(sp_dsa_select(factor_options(x, 1))), 1);
}
END_TEST

START_TEST(sizes_of_zero_are_ordinary) {
    sp_use_executor(SP_FUSED);
    inputs x = draw_inputs(_i ? 0 : NQ, _i ? NK : 0);
    x.q = leaf_copy(x.q);
    x.v = leaf_copy(x.v);
    sp_tensor *dense = sp_attention(x.q, x.k, x.v), *sparse = sp_dsa_attention(x.q, x.k, x.v, x.sq, x.sk, TOPK);
    assert_close(dense, sp_zeros(SP_SHAPE(B, H, sp_size(x.q, 2), DV)), 0);
    assert_close(sparse, sp_zeros(SP_SHAPE(B, sp_size(x.q, 2), H * DV)), 0);
    sp_backward(sp_add(sp_sum(dense, SP_ALL_AXES), sp_sum(sparse, SP_ALL_AXES)));
    assert_close(sp_grad(x.q), sp_zeros(sp_shape_of(x.q)), 0);
    assert_close(sp_grad(x.v), sp_zeros(sp_shape_of(x.v)), 0);
}
END_TEST

START_TEST(three_axes_are_one_head) {
    sp_tensor *q = draw(SP_SHAPE(B, NQ, DK)), *k = draw(SP_SHAPE(B, NK, DK)), *v = draw(SP_SHAPE(B, NK, DV));
    sp_attention_options options = sp_attention_options_defaults();
    options.scale = 1;
    options.mask = draw(SP_SHAPE(B, NQ, NK));
    sp_tensor *want = sp_matmul(sp_softmax(sp_add(sp_matmul(q, sp_transpose(k, 1, 2)), options.mask), -1), v);
    assert_close(sp_attention_with(q, k, v, options), want, fused_tolerance(1e-12));
}
END_TEST

START_TEST(an_expanded_mask_gets_its_gradient) {
    inputs x = draw_inputs(NQ, NK);
    sp_tensor *bias = draw(SP_SHAPE(NK)), *upstream = draw(SP_SHAPE(B, H, NQ, DV)), *grads[2];
    for (int fused = 0; fused < 2; fused++) {
        sp_use_executor(fused ? SP_FUSED : SP_REFERENCE);
        sp_tensor *leaf = leaf_copy(bias);
        sp_attention_options options = sp_attention_options_defaults();
        options.mask = sp_expand(leaf, SP_SHAPE(H, NQ, NK));
        sp_backward_from(SP_TENSORS(sp_attention_with(x.q, x.k, x.v, options)), SP_TENSORS(upstream));
        grads[fused] = sp_grad(leaf);
    }
    assert_close(grads[1], grads[0], fused_tolerance(1e-12));
}
END_TEST

START_TEST(the_dense_selector_loss_takes_queries_in_parts) {
    // 2 x 1500 x 1500 listed keys are more than are made at once.
    inputs x = {draw(SP_SHAPE(2, 1, 1500, 2)), draw(SP_SHAPE(2, 1, 1500, 2)), NULL,
                leaf_copy(draw(SP_SHAPE(2, 1500, 2))), leaf_copy(draw(SP_SHAPE(2, 1500, 2)))};
    sp_dsa_options options = factor_options(x, 1500);
    options.causal = _i;
    sp_tensor *results[2][3];
    for (int fused = 0; fused < 2; fused++) {
        sp_use_executor(fused ? SP_FUSED : SP_REFERENCE);
        sp_backward(results[fused][0] = sp_dsa_selector_loss(x.q, x.k, options));
        results[fused][1] = sp_grad(x.sq);
        results[fused][2] = sp_grad(x.sk);
        sp_set_grad(x.sq, NULL);
        sp_set_grad(x.sk, NULL);
    }
    for (int i = 0; i < 3; i++) assert_close(results[1][i], results[0][i], fused_tolerance(1e-11));
}
END_TEST

START_TEST(memory_is_linear_in_the_tokens) {
    enum { TOKENS = 8192 };  // one f32 Nq x Nk array would take 256 MiB
    sp_tensor *x = leaf_copy(sp_randn(SP_SHAPE(1, TOKENS, 8)));
    sp_dsa_options options = factor_options((inputs){.sq = x, .sk = x}, _i == 1 ? 16 : TOKENS);
    options.return_loss = _i > 0;
    sp_reset_peak_bytes(SP_CPU);
    sp_dsa_result result = sp_dsa_attention_with(x, x, x, options);
    sp_tensor *loss = sp_sum(result.out, SP_ALL_AXES);
    ck_assert(sp_backward(result.selector_loss ? sp_add(loss, result.selector_loss) : loss));
    ck_assert_uint_lt(sp_peak_bytes(SP_CPU), 64 << 20);
}
END_TEST

START_TEST(deterministic_gradients_repeat) {
    sp_use_deterministic(true);
    sp_use_dtype(_i ? SP_BF16 : SP_F32);
    sp_tensor *q = sp_randn(SP_SHAPE(1, 4, 200, 32)), *k = leaf_copy(sp_randn(SP_SHAPE(1, 1, 200, 32)));
    sp_tensor *factor = leaf_copy(sp_randn(SP_SHAPE(1, 200, 16))), *first[2];
    sp_dsa_options options = factor_options((inputs){.sq = factor, .sk = factor}, 32);
    options.return_loss = true;
    for (int run = 0; run < 3; run++) {
        sp_dsa_result sparse = sp_dsa_attention_with(q, k, k, options);
        sp_tensor *outputs =
            sp_add(sp_sum(sparse.out, SP_ALL_AXES), sp_sum(sp_attention(sp_add(q, k), k, k), SP_ALL_AXES));
        sp_backward(sp_add(outputs, sparse.selector_loss));
        for (int i = 0; i < 2; i++) {
            sp_tensor *leaf = i ? factor : k;
            if (run == 0) first[i] = sp_grad(leaf);
            assert_close(sp_grad(leaf), first[i], 0);
            sp_set_grad(leaf, NULL);
        }
    }
}
END_TEST

// ---- Executors and refusals ----

START_TEST(the_executor_can_be_asked_and_forced) {
    inputs x = draw_inputs(NQ, NK);
    sp_executor_choice choice = sp_attention_executor(x.q, x.k, x.v, sp_attention_options_defaults());
    ck_assert(choice.executor == SP_FUSED && strlen(choice.reason) > 0);
    ck_assert_int_eq(sp_dsa_executor(x.q, x.k, x.v, factor_options(x, TOPK)).executor, SP_FUSED);
    x.q = leaf_copy(x.q);
    ck_assert_ptr_nonnull(
        strstr(sp_tape_to_dot(sp_dsa_attention(x.q, x.k, x.v, x.sq, x.sk, TOPK)), "sparse_attention"));
    ck_assert_ptr_nonnull(strstr(sp_tape_to_dot(sp_dsa_attention(x.q, x.k, x.v, NULL, NULL, NK)), "dense_attention"));
    sp_use_executor(SP_REFERENCE);
    choice = sp_dsa_executor(x.q, x.k, x.v, factor_options(x, TOPK));
    ck_assert(choice.executor == SP_REFERENCE && strstr(choice.reason, "asked"));
    ck_assert_ptr_nonnull(strstr(sp_tape_to_dot(sp_attention(x.q, x.k, x.v)), "softmax"));
    assert_refused(sp_attention_executor(x.q, x.v, x.v, sp_attention_options_defaults()).reason, "widths");
}
END_TEST

START_TEST(a_problem_that_no_kernel_takes_falls_back) {
    sp_tensor *x = draw(SP_SHAPE(1, 3, 2000));
    bool refused = sp_attention_executor(x, x, x, sp_attention_options_defaults()).executor == SP_REFERENCE;
    ck_assert(refused == (sp_current_device() == SP_CUDA));  // the other kernels take any width
    sp_profile_start();
    assert_close(sp_attention(x, x, x), x, fused_tolerance(1e-9));  // at this width each token attends to itself
    sp_profile_stop();
    int64_t fallbacks = 0;
    for (int rank = 0; sp_profile_at(rank).op; rank++) fallbacks += sp_profile_at(rank).fallbacks;
    ck_assert_int_eq(fallbacks, refused);
    sp_use_executor(SP_FUSED);
    if (refused) assert_refused(sp_attention(x, x, x), "no fused kernel");
}
END_TEST

START_TEST(bad_calls_are_refused) {
    inputs x = draw_inputs(NQ, NK);
    assert_refused(sp_attention(x.q, x.k, NULL), "attention: v is NULL");
    assert_refused(sp_attention(sp_slice(x.q, 1, 0, 3), x.k, x.v), "no multiple");
    assert_refused(sp_attention(x.q, x.k, sp_slice(x.v, 2, 0, 3)), "k and v differ");
    assert_refused(sp_attention(x.sq, x.k, x.v), "wanted [B, H, N, D]");
    assert_refused(sp_attention(sp_cast(x.q, SP_I32), x.k, x.v), "q is i32");
    sp_attention_options dense = sp_attention_options_defaults();
    dense.mask = sp_zeros(SP_SHAPE(NQ, NK + 1));
    assert_refused(sp_attention_with(x.q, x.k, x.v, dense), "a mask of [5, 10]");
    // A mask that failed is not taken for no mask.
    dense.mask = sp_reshape(dense.mask, SP_SHAPE(7));
    ck_assert_ptr_null(sp_attention_with(x.q, x.k, x.v, dense));
    assert_error("reshape");

    assert_refused(sp_dsa_attention(x.q, x.k, x.v, x.sq, x.sk, 0), "topk is 0");
    assert_refused(sp_dsa_attention(x.q, x.k, x.v, NULL, NULL, TOPK), "no scores, factors or indices");
    assert_refused(sp_dsa_attention(x.q, x.k, x.v, x.sq, x.sq, TOPK),
                   "sk is [2, 5, 4], but must be [B, Nk, S] = [2, 9, 4]");
    sp_dsa_options sparse = sp_dsa_options_defaults(TOPK);
    sparse.scores = sp_zeros(SP_SHAPE(B, NQ, NK));
    assert_refused(sp_dsa_selector_loss(x.q, x.k, sparse), "needs the factors");
    for (int bad = -2; bad <= NK; bad += NK + 2) {
        sp_indexed_attention(x.q, x.k, x.v, sp_full(SP_SHAPE(B, NQ, 2), bad, SP_I32));
        sp_synchronize();
        assert_error(bad < 0 ? "index -2 is out of range" : "index 9 is out of range");
    }
}
END_TEST

void add_tests(void) {
    add_device_test(both_executors_match_plain_loops, 4);
    add_cpu_and_cuda_test(gradients_match_finite_differences, 2);
    add_device_test(each_loss_trains_only_its_own_inputs, 2);
    add_device_test(selection_follows_its_rules, 2);
    add_device_test(selector_heads_keep_nan, 2);
    add_device_test(scores_are_not_rounded_to_bf16, 2);
    add_device_test(sizes_of_zero_are_ordinary, 2);
    add_device_test(three_axes_are_one_head, 1);
    add_device_test(an_expanded_mask_gets_its_gradient, 1);
    add_device_test(the_dense_selector_loss_takes_queries_in_parts, 2);
    add_cpu_test(memory_is_linear_in_the_tokens, 3);
    add_device_test(deterministic_gradients_repeat, 2);
    add_device_test(the_executor_can_be_asked_and_forced, 1);
    add_device_test(a_problem_that_no_kernel_takes_falls_back, 1);
    add_device_test(bad_calls_are_refused, 1);
}
