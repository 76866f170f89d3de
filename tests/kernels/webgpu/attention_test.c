// What is WebGPU's own in attention and grid memory: long contexts, slabs, exact sums, and steps that never wait.
#include <math.h>

#include "tensor/drivers/webgpu.h"
#include "tests/support/property.h"
#include "tests/support/wide_webgpu.h"

enum { Q, K, V, SQ, SK, SW };

static void attend(sp_tensor *const *x, const void *given, sp_tensor **outputs) {
    sp_dsa_options options = *(const sp_dsa_options *)given;
    options.sq = x[SQ], options.sk = x[SK], options.sw = x[SW];
    const sp_dsa_result result = sp_dsa_attention_with(x[Q], x[K], x[V], options);
    outputs[0] = result.out, outputs[1] = result.lse, outputs[2] = result.selector_loss, outputs[3] = result.weights;
}

// A few queries leave a GPU idle, and outlast lavapipe's loops, unless their keys are cut into parts.
START_TEST(long_contexts_are_cut_into_parts) {
    enum { KEYS = 70001 };
    sp_dsa_options options = sp_dsa_options_defaults(_i == 0 ? KEYS : _i == 1 ? KEYS / 2 : 500);
    options.causal = options.return_lse = true;
    options.return_loss = options.return_weights = _i > 0;
    options.key_block = _i == 2 ? 70 : 1;
    sp_use_deterministic(_i == 1);
    problem drawn = {attend, &options, {draw_normal(SP_SHAPE(1, 2, 2, 8))}, "a long context"};
    for (int i = K; i <= V; i++) drawn.inputs[i] = draw_normal(SP_SHAPE(1, 1, KEYS, 8));
    drawn.inputs[SQ] = draw_coarse(SP_SHAPE(1, 2, 2, 4)), drawn.inputs[SW] = draw_coarse(SP_SHAPE(1, 2, 2));
    drawn.inputs[SK] = draw_coarse(SP_SHAPE(1, (KEYS + options.key_block - 1) / options.key_block, 4));
    check_against_reference(&drawn);
}
END_TEST

START_TEST(selection_takes_a_slab_at_a_time) {
    enum { BATCH = 3, QUERIES = 141, KEYS = 130000 };  // slabs end inside batch entries
    sp_dsa_options options = sp_dsa_options_defaults(5);
    options.sq = sp_cast(draw_coarse(SP_SHAPE(BATCH, QUERIES, 4)), SP_F32);
    options.sk = sp_cast(draw_coarse(SP_SHAPE(BATCH, KEYS, 4)), SP_F32);
    options.key_start = sp_randint(SP_SHAPE(BATCH, QUERIES), KEYS - 300, KEYS);
    const size_t before = sp_live_bytes(SP_WEBGPU);
    sp_reset_peak_bytes(SP_WEBGPU);
    sp_tensor *got = sp_dsa_select(options);
    ck_assert_uint_lt(sp_peak_bytes(SP_WEBGPU) - before, (size_t)BATCH * QUERIES * KEYS * 3);
    options.sq = sp_to_device(options.sq, SP_CPU), options.sk = sp_to_device(options.sk, SP_CPU);
    options.key_start = sp_to_device(options.key_start, SP_CPU);
    assert_close(got, sp_dsa_select(options), 0);
}
END_TEST

// With one key every weight is 1, so its value's gradient is the sum of the upstream ones.
START_TEST(deterministic_sums_keep_each_features_own_scale) {
    enum { QUERIES = 300 };
    sp_use_deterministic(true);
    sp_tensor *v = leaf_copy(sp_ones(SP_SHAPE(1, 1, 4))), *scales = VALUES(SP_SHAPE(4), 1e-30, -1, 1e30, NAN);
    sp_tensor *upstream = sp_cast(sp_mul(sp_add_scalar(draw_normal(SP_SHAPE(1, QUERIES, 4)), 0.5), scales), SP_F32);
    sp_tensor *out = sp_indexed_attention(sp_zeros(SP_SHAPE(1, QUERIES, 4)), sp_zeros(SP_SHAPE(1, 1, 4)), v,
                                          sp_full(SP_SHAPE(1, QUERIES, 1), 0, SP_I32));
    sp_backward_from(SP_TENSORS(out), SP_TENSORS(upstream));
    sp_tensor *want = sp_sum(sp_cast(upstream, SP_F64), 1);
    assert_close(sp_div(sp_squeeze(sp_grad(v), 0), scales), sp_div(want, scales), 1e-6);
}
END_TEST

// A GPU's tiles take four rows at a time, and a weight of 0 does not keep the spare ones out of a sum. A software
// adapter gets such tiles here too.
START_TEST(spare_rows_leave_an_infinite_gradient_infinite) {
    enum { QUERIES = 5, WIDTH = 8 };
    sp_tensor *q = sp_zeros(SP_SHAPE(1, QUERIES, WIDTH)), *k = sp_zeros(SP_SHAPE(1, 1, WIDTH)), *v = leaf_copy(k);
    sp_tensor *index = sp_full(SP_SHAPE(1, QUERIES, 1), 0, SP_I32);
    sp_tensor *upstream = sp_full(sp_shape_of(q), -INFINITY, SP_F32);
    const bool is_software = spi_webgpu.is_software;
    spi_webgpu.is_software = false;
    sp_tensor *out = _i ? sp_indexed_attention(q, k, v, index) : sp_attention(q, k, v);
    sp_backward_from(SP_TENSORS(out), SP_TENSORS(upstream));
    spi_webgpu.is_software = is_software;
    const double *got = values_of(sp_grad(v));
    for (int i = 0; i < WIDTH; i++) ck_assert_msg(got[i] == -INFINITY, "got %g", got[i]);
}
END_TEST

START_TEST(layers_neither_fall_back_nor_wait) {
    use_wide_webgpu(false);
    sp_dsa_config config = sp_dsa_defaults(16);
    config.n_heads = 2, config.dsa_dim = config.dsa_tail_dim = config.score_dim = 8, config.causal = true;
    config.topk = _i == 0 ? 200 : 4, config.key_block = _i == 2 ? 4 : 1, config.score_heads = _i == 2 ? 2 : 0;
    sp_dsa_block *block = sp_dsa_block_new(NULL, "block", config);
    const sp_grid_plan *plan = sp_grid_plan_new(sp_grid_defaults(13, 10));
    sp_dsa_block_options options = sp_dsa_block_options_defaults();
    options.return_loss = true;
    sp_tensor *x = sp_randn(SP_SHAPE(1, 130, 16)), *state = sp_randn(SP_SHAPE(1, 1, 130, 16, 16));
    sp_profile_start();
    const sp_dsa_result result = sp_dsa_block_forward_with(block, x, options);
    sp_tensor *cells = sp_unsqueeze(result.out, 1), *read = sp_grid_memory(plan, cells, cells, state, sp_number(1)).out;
    ck_assert_msg(sp_backward(sp_add(sp_sum(read, SP_ALL_AXES), result.selector_loss)), "%s", sp_error());
    sp_profile_stop();
    ck_assert_int_gt(sp_profile_at(0).launches, 0);
    for (int i = 0; sp_profile_at(i).op; i++) {
        const sp_profile_entry line = sp_profile_at(i);
        ck_assert_msg(!line.fallbacks && !line.waits && !line.bytes_sent, "%s falls back, waits or sends", line.op);
    }
}
END_TEST

START_TEST(an_adapter_with_few_buffers_runs_plain_ops) {
    use_wide_webgpu(false);
    sp_tensor *x = sp_randn(SP_SHAPE(1, 9, 4)), *fused = sp_dsa_attention(x, x, x, x, x, 3);
    const int64_t most = spi_webgpu.most_arrays;
    spi_webgpu.most_arrays = 8;
    const sp_executor executor = sp_attention_executor(x, x, x, sp_attention_options_defaults()).executor;
    sp_tensor *plain = sp_dsa_attention(x, x, x, x, x, 3);
    spi_webgpu.most_arrays = most;
    ck_assert_int_eq(executor, SP_REFERENCE);
    assert_close(plain, fused, tolerance_of(SP_F32));
}
END_TEST

START_TEST(a_hub_is_summed_or_refused) {
    enum { EDGES = 70000 };
    static const int64_t neighbours[EDGES], starts[] = {0, EDGES};
    sp_tensor *one = sp_ones(SP_SHAPE(1, 1, 1, 1));
    const sp_grid_plan *plan = sp_grid_plan_new_from_lists(1, starts, neighbours);
    const double read = sp_item(sp_grid_memory(plan, one, one, sp_unsqueeze(one, 0), sp_number(1)).out);
    if (spi_webgpu.is_software)
        assert_error("too many neighbours");
    else
        ck_assert_double_eq(read, EDGES);
}
END_TEST

void add_tests(void) {
    add_webgpu_test(long_contexts_are_cut_into_parts, 3);
    add_webgpu_test(selection_takes_a_slab_at_a_time, 1);
    add_webgpu_test(deterministic_sums_keep_each_features_own_scale, 1);
    add_webgpu_test(spare_rows_leave_an_infinite_gradient_infinite, 2);
    add_webgpu_test(layers_neither_fall_back_nor_wait, 3);
    add_webgpu_test(an_adapter_with_few_buffers_runs_plain_ops, 1);
    add_webgpu_test(a_hub_is_summed_or_refused, 1);
}
