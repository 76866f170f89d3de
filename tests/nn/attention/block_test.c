// The DSA block with its config, the multi-head layer, and their decoding caches.
#include <math.h>
#include <string.h>

#include "tests/support/support.h"

enum { HIDDEN = 16, BATCH = 2, TOKENS = 12 };

static sp_dsa_config small_config(void) {
    sp_dsa_config config = sp_dsa_defaults(HIDDEN);
    config.n_heads = 4;
    config.n_kv_heads = 2;
    config.dsa_dim = config.dsa_tail_dim = config.score_dim = 8;
    config.topk = 5;
    config.mlp_ratio = 1.3;
    return config;
}

// ---- The config ----

START_TEST(counts_follow_from_the_config) {
    ck_assert_int_eq(sp_dsa_config_numel(sp_dsa_defaults(768)), 7653088);
    ck_assert_int_eq(sp_dsa_config_macs_per_token(sp_dsa_defaults(768), 4096), 7995392);
    ck_assert_int_eq(sp_dsa_config_macs_per_token(sp_dsa_defaults(768), 64), 7995392 - 2 * 768 * 32 - 4096 * 32);
    sp_module *block = sp_module_of(sp_dsa_block_new(NULL, "block", small_config()));
    ck_assert_int_eq(sp_module_numel(block), sp_dsa_config_numel(small_config()));
    ck_assert_int_eq(sp_size(sp_module_get(block, "ffn.fc1.weight"), 0), 21);

    sp_dsa_config config = sp_dsa_defaults(768);
    config.score_heads = 4;
    config.key_block = 10;
    // 640 keys in place of 64; 3 more heads and their weights; 4 heads on 410 blocks in place of one on 4,096 keys.
    ck_assert_int_eq(sp_dsa_config_macs_per_token(config, 4096),
                     7995392 + 576 * 12 * 288 + 768 * (3 * 32 + 4) + (4 * 410 - 4096) * 32);
    ck_assert_int_eq(sp_dsa_config_macs_per_token(config, 640),
                     sp_dsa_config_macs_per_token(sp_dsa_defaults(768), 64) + 576L * 12 * 288);
    ck_assert_int_eq(sp_dsa_config_numel(config), 7653088 + 769 * (3 * 32 + 4));
    config = small_config();
    config.score_heads = 3;
    ck_assert_int_eq(sp_module_numel(sp_module_of(sp_dsa_block_new(NULL, "block", config))),
                     sp_dsa_config_numel(config));
}
END_TEST

static const char *const bad_configs[][2] = {
    {"{\"hidden\": 0}", "hidden is 0"},
    {"{\"hidden\": 8, \"n_heads\": 0}", "n_heads is 0"},
    {"{\"hidden\": 8, \"n_kv_heads\": 0}", "n_kv_heads is 0"},
    {"{\"hidden\": 8, \"n_kv_heads\": 5}", "multiple of n_kv_heads"},
    {"{\"hidden\": 8, \"dsa_dim\": 0}", "dsa_dim is 0"},
    {"{\"hidden\": 8, \"dsa_tail_dim\": -1}", "dsa_tail_dim is -1"},
    {"{\"hidden\": 8, \"score_dim\": 0}", "score_dim is 0"},
    {"{\"hidden\": 8, \"topk\": 0}", "topk is 0"},
    {"{\"hidden\": 8, \"mlp_ratio\": 0.5}", "mlp_ratio is 0.5"},
    {"{\"hidden\": 8, \"mlp_ratio\": 1e300}", "overflow"},
    {"{\"hidden\": 8, \"layer_norm_eps\": 0}", "layer_norm_eps is 0"},
    {"{\"hidden\": 8, \"rope_base\": -1}", "rope_base is -1"},
    {"{\"hidden\": 8, \"rope_base\": 100, \"dsa_tail_dim\": 3}", "dsa_tail_dim is 3"},
    {"{\"hidden\": 8, \"rope_base\": 100, \"score_dim\": 6}", "score_dim is 6"},
    {"{\"hidden\": 8, \"score_heads\": -1}", "score_heads is -1"},
    {"{\"hidden\": 8, \"score_heads\": 4000000000000000000}", "overflow"},
    {"{\"hidden\": 8, \"recent\": -1}", "recent is -1"},
    {"{\"hidden\": 8, \"sinks\": -1}", "sinks is -1"},
    {"{\"hidden\": 8, \"recent\": 60, \"sinks\": 5}", "recent is 60 and sinks 5, together more than topk"},
    {"{\"hidden\": 8, \"sinks\": 64, \"causal\": true, \"key_block\": 2}", "recent is 1 and sinks 64"},
    {"{\"hidden\": 8, \"key_block\": 0}", "key_block is 0"},
    {"{\"hidden\": 8.5}", "hidden must be a whole number"},
    {"{\"hidden\": 8, \"causal\": \"no\"}", "causal must be true or false"},
    {"{\"hidden\": 8, \"top_k\": 3}", "no field \"top_k\""},
    {"{\"topk\": 3}", "hidden"},
    {"{\"hidden\": 8,\n", "line 2"},
};

START_TEST(a_bad_config_is_refused_by_field) {
    sp_dsa_config config = sp_dsa_defaults(77);
    assert_refused(sp_dsa_config_from_json(bad_configs[_i][0], &config), bad_configs[_i][1]);
    ck_assert_int_eq(config.hidden, 77);
}
END_TEST

START_TEST(a_config_goes_to_json_and_back) {
    sp_dsa_config config = {0};
    ck_assert(sp_dsa_config_from_json("{\"hidden\": 64.0, \"causal\": true, \"rope_base\": 10000, \"dsa_tail_dim\": 0}",
                                      &config));
    ck_assert_str_eq(
        sp_dsa_config_to_json(config),
        "{\"hidden\": 64, \"n_heads\": 12, \"n_kv_heads\": 1, \"dsa_dim\": 128, \"dsa_tail_dim\": 0, \"score_dim\": "
        "32, "
        "\"topk\": 64, \"mlp_ratio\": 4, \"layer_norm_eps\": 1e-06, \"causal\": true, \"rope_base\": 10000, "
        "\"score_heads\": 0, \"recent\": 0, \"sinks\": 0, \"key_block\": 1}");
    config.mlp_ratio = 8.0 / 3;
    ck_assert(sp_dsa_config_from_json(sp_dsa_config_to_json(config), &config) && config.mlp_ratio == 8.0 / 3);
    config.layer_norm_eps = INFINITY;
    assert_refused(sp_dsa_block_new(NULL, "block", config), "layer_norm_eps is inf");
}
END_TEST

// ---- The block ----

static sp_tensor *apply(sp_module *module, const char *name, sp_tensor *x) {
    char weight[64], bias[64];
    stpcpy(stpcpy(weight, name), ".weight");
    stpcpy(stpcpy(bias, name), ".bias");
    return sp_add(sp_matmul(x, sp_transpose(sp_module_get(module, weight), 0, 1)), sp_module_get(module, bias));
}

static sp_tensor *heads_of(sp_tensor *x, int64_t heads) {
    return sp_transpose(sp_reshape(x, SP_SHAPE(BATCH, sp_size(x, 1), heads, -1)), 1, 2);
}

START_TEST(the_block_follows_its_formula) {
    sp_use_dtype(SP_F64);
    sp_dsa_block *block = sp_dsa_block_new(NULL, "block", small_config());
    sp_module *m = sp_module_of(block);
    sp_dsa_block_options options = sp_dsa_block_options_defaults();
    sp_tensor *x = sp_randn(SP_SHAPE(BATCH, 3, HIDDEN));
    options.context = sp_randn(SP_SHAPE(BATCH, TOKENS, HIDDEN));
    sp_tensor *got = sp_dsa_block_forward_with(block, x, options).out;

    sp_use_executor(SP_REFERENCE);
    sp_tensor *n = sp_apply_layer_norm(x, NULL, NULL, 1e-6),
              *c = sp_apply_layer_norm(options.context, NULL, NULL, 1e-6);
    sp_tensor *attended =
        sp_dsa_attention(heads_of(apply(m, "q_proj", n), 4), heads_of(apply(m, "k_proj", c), 2),
                         heads_of(apply(m, "v_proj", c), 2), apply(m, "q_score", n), apply(m, "k_score", c), 5);
    x = sp_add(x, apply(m, "o_proj", attended));
    assert_close(got,
                 sp_add(x, apply(m, "ffn.fc2", sp_gelu(apply(m, "ffn.fc1", sp_apply_layer_norm(x, NULL, NULL, 1e-6))))),
                 1e-12);
}
END_TEST

START_TEST(the_selector_loss_trains_only_the_selector) {
    sp_dsa_block *block = sp_dsa_block_new(NULL, "block", small_config());
    sp_dsa_block_set_topk(block, _i ? TOKENS : 5);
    sp_tensor *x = leaf_copy(sp_randn(SP_SHAPE(BATCH, TOKENS, HIDDEN)));
    sp_dsa_result result =
        sp_dsa_block_forward_with(block, x, (sp_dsa_block_options){.return_loss = true, .return_indices = true});
    ck_assert_int_eq(sp_size(result.indices, -1), sp_dsa_block_config(block).topk);
    sp_backward(result.selector_loss);
    sp_module *module = sp_module_of(block);
    for (int i = 0; i < sp_module_parameter_count(module); i++) {
        ck_assert((sp_grad(sp_module_parameter(module, i)) != NULL) ==
                  (strstr(sp_module_parameter_key(module, i), "_score") != NULL));
    }
    ck_assert_ptr_null(sp_grad(x));
}
END_TEST

START_TEST(mixed_precision_keeps_residuals_and_gradients_in_f32) {
    sp_dsa_block *block = sp_dsa_block_new(NULL, "block", small_config());
    sp_dsa_block_set_topk(block, TOKENS);  // rounding would change a selection
    sp_tensor *x = sp_randn(SP_SHAPE(BATCH, TOKENS, HIDDEN)),
              *weight = sp_module_get(sp_module_of(block), "q_proj.weight");
    sp_tensor *out[2], *grad[2];
    for (int mixed = 0; mixed < 2; mixed++) {
        sp_use_mixed_precision(mixed);
        sp_zero_grad(sp_module_of(block));
        sp_backward_from(SP_TENSORS(out[mixed] = sp_dsa_block_forward(block, x)), SP_TENSORS(x));
        grad[mixed] = sp_grad(weight);
    }
    ck_assert(sp_dtype_of(out[1]) == SP_F32 && sp_dtype_of(grad[1]) == SP_F32 && relative_error(out[1], out[0]) > 1e-5);
    assert_close(out[1], out[0], tolerance_of(SP_BF16));
    assert_close(grad[1], grad[0], tolerance_of(SP_BF16));
}
END_TEST

// ---- The multi-head layer ----

static sp_multihead *small_multihead(bool causal, double rope_base) {
    sp_multihead_config config = sp_multihead_defaults(HIDDEN, 4);
    config.n_kv_heads = 2;
    config.causal = causal;
    config.rope_base = rope_base;
    return sp_multihead_new(NULL, "attention", config);
}

START_TEST(the_multihead_layer_follows_its_formula) {
    sp_use_dtype(SP_F64);
    sp_multihead *layer = small_multihead(false, 100);
    sp_module *m = sp_module_of(layer);
    sp_tensor *x = sp_randn(SP_SHAPE(BATCH, 3, HIDDEN)), *c = sp_randn(SP_SHAPE(BATCH, TOKENS, HIDDEN));
    sp_attention_options options = sp_attention_options_defaults();
    options.mask = sp_randn(SP_SHAPE(BATCH, 1, 1, TOKENS));
    sp_tensor *got = sp_multihead_forward_with(layer, x, (sp_multihead_options){.context = c, .mask = options.mask});

    sp_use_executor(SP_REFERENCE);
    sp_tensor *q = sp_rotary(heads_of(apply(m, "q_proj", x), 4), 4, TOKENS - 3, 100);
    sp_tensor *k = sp_rotary(heads_of(apply(m, "k_proj", c), 2), 4, 0, 100);
    sp_tensor *attended = sp_attention_with(q, k, heads_of(apply(m, "v_proj", c), 2), options);
    assert_close(got, apply(m, "o_proj", sp_reshape(sp_transpose(attended, 1, 2), SP_SHAPE(BATCH, 3, HIDDEN))), 1e-12);
    assert_refused(sp_multihead_new(NULL, "a", sp_multihead_defaults(3, 4)), "head_dim is 0");
    assert_refused(sp_multihead_forward(layer, sp_slice(x, 2, 0, 5)), "must be [-1, -1, 16]");
}
END_TEST

START_TEST(the_multihead_layer_keeps_packed_documents_apart) {
    sp_multihead *layer = small_multihead(_i, 100);
    sp_tensor *x = sp_randn(SP_SHAPE(BATCH, 5, HIDDEN));
    sp_multihead_options options = sp_multihead_options_defaults();
    options.key_start = sp_cast(VALUES(SP_SHAPE(1, 5), 0, 0, 2, 2, 2), SP_I32);
    options.key_end = sp_cast(VALUES(SP_SHAPE(1, 5), 2, 2, 5, 5, 5), SP_I32);
    sp_tensor *apart[] = {sp_multihead_forward(layer, sp_slice(x, 1, 0, 2)),
                          sp_multihead_forward(layer, sp_slice(x, 1, 2, 5))};
    assert_close(sp_multihead_forward_with(layer, x, options), sp_concat((sp_tensors){2, apart}, 1), 1e-5);
}
END_TEST

// A gap in the positions is the same as tokens that nothing reads.
START_TEST(the_multihead_layer_takes_positions) {
    sp_multihead *layer = small_multihead(true, 100);
    sp_tensor *x = sp_randn(SP_SHAPE(BATCH, 6, HIDDEN)), *kept = sp_cast(VALUES(SP_SHAPE(3), 0, 3, 5), SP_I64);
    sp_multihead_options masked = sp_multihead_options_defaults(), gapped = masked;
    masked.mask = sp_cast(VALUES(SP_SHAPE(6), 1, 0, 0, 1, 0, 1), SP_BOOL);
    sp_tensor *want = sp_index_select(sp_multihead_forward_with(layer, x, masked), 1, kept);
    x = sp_index_select(x, 1, kept);
    gapped.positions = sp_unsqueeze(kept, 0);
    assert_close(sp_multihead_forward_with(layer, x, gapped), want, 1e-5);
    gapped.cache = sp_multihead_cache_new(layer, BATCH, 3);
    for (int i = 0; i < 3; i++) {
        gapped.positions = sp_unsqueeze(sp_slice(kept, 0, i, i + 1), 0);
        assert_close(sp_multihead_forward_with(layer, sp_slice(x, 1, i, i + 1), gapped), sp_slice(want, 1, i, i + 1),
                     1e-5);
    }
    gapped.cache = NULL, gapped.context = x;
    assert_refused(sp_multihead_forward_with(layer, x, gapped), "a context or positions");
}
END_TEST

// ---- Decoding ----

static sp_tensor *decode(const sp_dsa_block *block, const sp_multihead *layer, sp_tensor *x, sp_cache *cache) {
    if (block) return sp_dsa_block_forward_with(block, x, (sp_dsa_block_options){.cache = cache}).out;
    return sp_multihead_forward_with(layer, x, (sp_multihead_options){.cache = cache});
}

START_TEST(decoding_with_a_cache_equals_the_whole_sequence) {
    sp_dsa_config config = small_config();
    config.causal = true;
    config.rope_base = _i % 2 ? 100 : 0;
    sp_dsa_block *block = _i < 2 ? sp_dsa_block_new(NULL, "block", config) : NULL;
    sp_multihead *layer = small_multihead(true, config.rope_base);
    sp_cache *cache =
        block ? sp_dsa_block_cache_new(block, BATCH, TOKENS) : sp_multihead_cache_new(layer, BATCH, TOKENS);
    sp_tensor *x = sp_randn(SP_SHAPE(BATCH, TOKENS, HIDDEN)), *whole = decode(block, layer, x, NULL);
    // A prompt of three, and then single tokens, which pass the block's topk of five.
    for (int64_t first = 0, end = 3; end <= TOKENS; first = end++) {
        assert_close(decode(block, layer, sp_slice(x, 1, first, end), cache), sp_slice(whole, 1, first, end), 1e-5);
    }
    assert_refused(decode(block, layer, sp_slice(x, 1, 0, 1), cache), "holds 12 of 12 tokens");
    ck_assert(sp_cache_length(cache) == TOKENS && sp_cache_truncate(cache, 4));
    assert_refused(decode(block, layer, sp_slice(x, 0, 0, 1), cache), "a batch of 2");
    assert_refused(decode(NULL, small_multihead(true, 0), x, cache), "another layer");
    assert_refused(sp_cache_truncate(cache, 5), "holds 4 tokens");
    assert_close(decode(block, layer, sp_slice(x, 1, 4, SP_END), cache), sp_slice(whole, 1, 4, SP_END), 1e-5);
}
END_TEST

static sp_dsa_block *block_with_options(int64_t score_heads, int64_t key_block) {
    sp_dsa_config config = small_config();
    config.causal = true;
    config.rope_base = 100;
    config.topk = 3;
    config.recent = config.sinks = 1;
    config.score_heads = score_heads;
    config.key_block = key_block;
    return sp_dsa_block_new(NULL, "block", config);
}

START_TEST(a_padded_batch_decodes_as_it_runs_whole) {
    sp_use_dtype(widest_fused_dtype());
    sp_dsa_block *block = block_with_options(_i % 2 ? 3 : 0, _i / 2 ? 2 : 1);
    sp_tensor *x = sp_randn(SP_SHAPE(BATCH, TOKENS, HIDDEN));
    sp_dsa_block_options options = sp_dsa_block_options_defaults();
    options.key_start = sp_cast(VALUES(SP_SHAPE(BATCH, 1), 0, 2), SP_I64);
    sp_tensor *positions = options.positions = sp_sub(sp_arange(0, TOKENS, 1), options.key_start);
    sp_tensor *whole = sp_dsa_block_forward_with(block, x, options).out;
    sp_tensor *unpadded = sp_slice(sp_slice(x, 0, 1, 2), 1, 2, SP_END);
    assert_close(sp_slice(sp_slice(whole, 0, 1, 2), 1, 2, SP_END), sp_dsa_block_forward(block, unpadded),
                 fused_tolerance(1e-12));

    options.cache = sp_dsa_block_cache_new(block, BATCH, TOKENS);
    for (int64_t first = 0, end = 3; end <= TOKENS; first = end++) {
        options.positions = sp_slice(positions, 1, first, end);
        assert_close(sp_dsa_block_forward_with(block, sp_slice(x, 1, first, end), options).out,
                     sp_slice(whole, 1, first, end), fused_tolerance(1e-12));
    }
    options.cache = NULL;
    assert_refused(sp_dsa_block_forward_with(block, x, options).out, "the positions are [2, 1]");
    options.context = x;
    assert_refused(sp_dsa_block_forward_with(block, x, options).out, "a context or positions");
    assert_refused(sp_dsa_block_set_topk(block, 1), "more than topk");
}
END_TEST

START_TEST(packed_documents_train_as_a_batch_does) {
    sp_use_dtype(widest_fused_dtype());
    sp_dsa_block *block = block_with_options(_i % 2 ? 3 : 0, _i / 2 ? 2 : 1);
    sp_tensor *x = sp_randn(SP_SHAPE(BATCH, TOKENS, HIDDEN)), *outs[2], *losses[2], *grads[2][2];
    for (int packed = 0; packed < 2; packed++) {
        sp_dsa_block_options options = sp_dsa_block_options_defaults();
        options.return_loss = true;
        if (packed) {
            sp_tensor *place = sp_unsqueeze(sp_arange(0, (int64_t)BATCH * TOKENS, 1), 0);
            options.positions = sp_remainder(place, sp_integer(TOKENS));
            options.key_start = sp_sub(place, options.positions);
        }
        sp_dsa_result result =
            sp_dsa_block_forward_with(block, sp_reshape(x, SP_SHAPE(packed ? 1 : BATCH, -1, HIDDEN)), options);
        outs[packed] = sp_reshape(result.out, sp_shape_of(x)), losses[packed] = result.selector_loss;
        sp_zero_grad(sp_module_of(block));
        sp_backward(sp_add(sp_mse(outs[packed], x), losses[packed]));
        grads[packed][0] = sp_grad(sp_module_get(sp_module_of(block), "k_proj.weight"));
        grads[packed][1] = sp_grad(sp_module_get(sp_module_of(block), "k_score.weight"));
    }
    assert_close(outs[1], outs[0], fused_tolerance(1e-12));
    assert_close(losses[1], losses[0], fused_tolerance(1e-12));
    for (int i = 0; i < 2; i++) assert_close(grads[1][i], grads[0][i], fused_tolerance(1e-12));
}
END_TEST

void add_tests(void) {
    add_device_test(a_padded_batch_decodes_as_it_runs_whole, 4);
    add_device_test(packed_documents_train_as_a_batch_does, 4);
    add_cpu_test(counts_follow_from_the_config, 1);
    add_cpu_test(a_bad_config_is_refused_by_field, sizeof bad_configs / sizeof *bad_configs);
    add_cpu_test(a_config_goes_to_json_and_back, 1);
    add_device_test(the_block_follows_its_formula, 1);
    add_device_test(the_selector_loss_trains_only_the_selector, 2);
    add_device_test(mixed_precision_keeps_residuals_and_gradients_in_f32, 1);
    add_device_test(the_multihead_layer_follows_its_formula, 1);
    add_device_test(the_multihead_layer_keeps_packed_documents_apart, 2);
    add_device_test(the_multihead_layer_takes_positions, 1);
    add_device_test(decoding_with_a_cache_equals_the_whole_sequence, 4);
}
