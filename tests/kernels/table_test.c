// A device with no kernels, no pointers, no f64 and no bf16 still trains, and as the CPU does.
#include <stdio.h>
#include <string.h>

#include "tests/support/bare_device.h"
#include "tests/support/scratch.h"
#include "tests/support/support.h"

static const sp_device BARE = SP_CUDA;

typedef struct {
    sp_module *all;
    sp_embedding *embedding;
    sp_dsa_block *block;
    sp_multihead *attention;
    sp_grid_plan *plan;
    sp_grid_layer *grid;
    sp_rms_norm *norm;
    sp_optimizer *optimizer;
} model;

static model model_new(void) {
    sp_seed(3);
    model m = {.all = sp_module_new(NULL, "model")};
    sp_dsa_config config = sp_dsa_defaults(16);
    config.n_heads = 2, config.dsa_dim = 8, config.dsa_tail_dim = 4, config.score_dim = 8, config.topk = 5;
    config.causal = true, config.rope_base = 100;
    m.embedding = sp_embedding_new(m.all, "embedding", 11, 16);
    m.block = sp_dsa_block_new(m.all, "block", config);
    m.attention = sp_multihead_new(m.all, "attention", sp_multihead_defaults(16, 2));
    m.plan = sp_grid_plan_new(sp_grid_defaults(3, 4));
    m.grid = sp_grid_layer_new(m.all, "grid", sp_grid_layer_defaults(16));
    m.norm = sp_rms_norm_new(m.all, "norm", 16, 1e-5);
    sp_adamw_config adamw = sp_adamw_defaults(0.01);
    adamw.eps = 1e-3;  // some biases have no gradient but rounding, which a small eps would turn into whole steps
    m.optimizer = sp_adamw_new(m.all, adamw);
    sp_optimizer_use_muon(m.optimizer, sp_module_get(m.all, "block.ffn.fc1.weight"));
    return m;
}

static double train_step(const model *m) {
    sp_scope scope = sp_scope_open();
    sp_tensor *tokens = sp_randint(SP_SHAPE(2, 12), 0, 11);
    sp_dsa_block_options options = sp_dsa_block_options_defaults();
    options.return_loss = true;
    sp_dsa_result mixed = sp_dsa_block_forward_with(m->block, sp_embedding_forward(m->embedding, tokens), options);
    sp_tensor *x = sp_add(mixed.out, sp_dropout(sp_multihead_forward(m->attention, mixed.out), 0.1, true));
    sp_grid_result first = sp_grid_layer_forward(m->grid, m->plan, x, NULL);
    x = sp_rms_norm_forward(m->norm, sp_add(x, sp_grid_layer_forward(m->grid, m->plan, x, first.state).out));
    sp_tensor *loss = sp_cross_entropy_of_linear(x, sp_module_get(m->all, "embedding.weight"), NULL, tokens);
    sp_zero_grad(m->all);
    sp_backward(sp_add(loss, mixed.selector_loss));
    sp_check_finite(sp_clip_grad_norm(m->all, 1), "the gradient");
    sp_optimizer_step(m->optimizer);
    double value = sp_item(loss);
    sp_scope_close(scope);
    ck_assert_msg(!sp_error(), "%s", sp_error());
    return value;
}

START_TEST(it_trains_as_the_cpu_does) {
    enum { STEPS = 4 };
    double losses[STEPS];
    model on_cpu = model_new();
    for (int step = 0; step < STEPS; step++) losses[step] = train_step(&on_cpu);

    sp_use_device(BARE);
    sp_use_mixed_precision(_i);  // which changes nothing without bf16
    model bare = model_new();
    for (int step = 0; step < STEPS; step++) ck_assert_double_eq_tol(train_step(&bare), losses[step], 1e-4);
    for (int i = 0; i < sp_module_parameter_count(bare.all); i++)
        assert_close(sp_module_parameter(bare.all, i), sp_module_parameter(on_cpu.all, i), 1e-3);
}
END_TEST

START_TEST(its_optimiser_state_loads_on_the_cpu) {
    model on_cpu = model_new();
    sp_use_device(BARE);
    model bare = model_new();
    train_step(&bare);
    sp_optimizer_set_rate(bare.optimizer, 0.1);
    sp_module *saved = sp_optimizer_state(bare.optimizer), *loaded = sp_optimizer_state(on_cpu.optimizer);
    ck_assert(sp_module_save(saved, scratch_path("state")) && sp_module_load(loaded, scratch_path("state")));
    ck_assert_double_eq(sp_item(sp_module_get(loaded, "learning_rate")), 0.1);
    assert_close(sp_module_get(loaded, "norm.weight.exp_avg"), sp_module_get(saved, "norm.weight.exp_avg"), 0);
    ck_assert(sp_module_load(saved, scratch_path("state")));
}
END_TEST

START_TEST(it_refuses_what_it_lacks) {
    sp_tensor *wide = VALUES(SP_SHAPE(2), 1.5, -3);
    sp_use_device(BARE);
    sp_tensor *x = sp_zeros(SP_SHAPE(2));
    assert_refused(sp_data(x), "no pointers into the memory of bare");
    assert_refused(sp_mutable_data(x), "no pointers");
    assert_refused(sp_cast(x, SP_F64), "bare has no f64");
    assert_refused(sp_to_device(wide, BARE), "bare has no f64");
    assert_refused(sp_gather(x, 0, sp_full(SP_SHAPE(1), 2, SP_I64)), "index 2 is out of range");

    double read[2];
    ck_assert(sp_copy_into(x, wide) && sp_to_array(x, read, 2, SP_F64));
    ck_assert(read[0] == 1.5 && read[1] == -3);
    ck_assert_str_eq(sp_to_string(x), sp_to_string(wide));
    x = sp_ones(SP_SHAPE(1, 2, 4));
    sp_use_executor(SP_FUSED);
    assert_refused(sp_attention(x, x, x), "the device has no kernel");
}
END_TEST

// The result, the gradient of the input, that of the first weight, and the running variance.
static void run_on_images(sp_device device, sp_tensor **results) {
    sp_use_device(device);
    sp_seed(3);
    sp_module *all = sp_module_new(NULL, "model");
    sp_conv *conv = sp_conv_new(all, "conv", sp_conv_defaults(4, 4, 3, 1, 1));
    sp_batch_norm *batch_norm = sp_batch_norm_new(all, "batch_norm", 4, 1e-5, 0.1);
    sp_group_norm *group_norm = sp_group_norm_new(all, "group_norm", 2, 4, 1e-5);
    sp_tensor *x = leaf_copy(sp_randn(SP_SHAPE(2, 4, 8, 8)));
    sp_tensor *y = sp_batch_norm_forward_relu(batch_norm, sp_conv_forward(conv, x), x, true);
    y = sp_avg_pool(sp_group_norm_forward(group_norm, sp_max_pool(y, 2)), 2);
    sp_backward(sp_sum(sp_sin(y), SP_ALL_AXES));
    sp_tensor *found[] = {y, sp_grad(x), sp_grad(sp_module_get(all, "conv.weight")),
                          sp_module_get(all, "batch_norm.running_var")};
    for (int i = 0; i < 4; i++) results[i] = sp_to_device(found[i], SP_CPU);
}

START_TEST(it_convolves_as_the_cpu_does) {
    sp_tensor *got[4], *want[4];
    run_on_images(BARE, got);
    run_on_images(SP_CPU, want);
    for (int i = 0; i < 4; i++) assert_close(got[i], want[i], tolerance_of(SP_F32));
}
END_TEST

static int64_t fallbacks_of(const char *op) {
    for (int i = 0; sp_profile_at(i).op; i++) {
        if (strcmp(sp_profile_at(i).op, op) == 0) return sp_profile_at(i).fallbacks;
    }
    return -1;
}

START_TEST(the_profiler_counts_both_kinds_of_fallback) {
    sp_use_device(_i ? BARE : SP_CPU);
    sp_tensor *x = sp_ones(SP_SHAPE(2, 3));
    sp_profile_start();
    sp_softmax(sp_tanh(x), -1);
    sp_profile_stop();
    ck_assert_int_eq(fallbacks_of("tanh"), _i);     // on the CPU
    ck_assert_int_eq(fallbacks_of("softmax"), _i);  // as plain ops
}
END_TEST

void add_tests(void) {
    install_bare_device(false);
    add_cpu_test(it_trains_as_the_cpu_does, 2);
    add_cpu_test(its_optimiser_state_loads_on_the_cpu, 1);
    add_cpu_test(it_convolves_as_the_cpu_does, 1);
    add_cpu_test(it_refuses_what_it_lacks, 1);
    add_cpu_test(the_profiler_counts_both_kinds_of_fallback, 2);
}
