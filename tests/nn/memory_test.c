// Running out of memory at any point, and not leaking any.
#include <pthread.h>

#include "tests/support/failing.h"
#include "tests/support/learner.h"
#include "tests/support/scratch.h"
#include "tests/support/support.h"

static size_t live_bytes(void) { return sp_live_bytes(SP_CPU) + sp_live_bytes(SP_CUDA) + sp_live_bytes(SP_WEBGPU); }

// The rate is zero, so every step that works gives the same numbers, and only the optimiser's count moves.
typedef struct {
    learner learner;
    sp_step *step;  // may be NULL
    sp_tensor *want;
    size_t bytes;
} trial;

static void train(void *context) {
    trial *t = context;
    sp_seed(2);
    if (t->step) sp_step_run(t->step);
    if (!t->step) learner_step(&t->learner);
}

// A failure resets an sp_step, so this is its first run, and a GPU meets the next failure while it captures.
static void train_again(void *context) {
    trial *t = context;
    train(t);
    assert_close(t->learner.record, t->want, 1e-2);
    ck_assert_uint_eq(live_bytes(), t->bytes);
}

static const struct {
    learner_kind kind;
    bool for_good, mixed_precision, as_step;
} trials[] = {
    {MLP_LEARNER, .as_step = true},
    {MLP_LEARNER, .for_good = true, .mixed_precision = true},
    {DSA_LEARNER, .for_good = false},
    {DENSE_LEARNER, .for_good = true},
    {GRID_LEARNER, .for_good = false},
    // Only a GPU has other kernels for these two.
    {DSA_LEARNER, .mixed_precision = true},
    {DENSE_LEARNER, .mixed_precision = true},
};
enum { TRIALS = sizeof trials / sizeof *trials };

START_TEST(a_step_survives_the_failure_of_any_allocation) {
    sp_use_mixed_precision(trials[_i].mixed_precision);
    trial t = {.learner = learner_new(trials[_i].kind, 1, 0)};
    if (trials[_i].as_step) t.step = sp_step_new(learner_step, &t.learner);
    train(&t);
    t.want = sp_clone(t.learner.record);
    t.bytes = live_bytes();
    int failures = fail_each_allocation(train, train_again, &t, trials[_i].for_good);
    ck_assert_int_gt(failures, 30);
    sp_tensor *steps = sp_module_get(sp_optimizer_state(t.learner.optimizer), "head.weight.step");
    ck_assert_double_eq(sp_item(steps), failures + 2);
}
END_TEST

static void make_a_tensor(void *unused) {
    (void)unused;
    sp_zeros(SP_SHAPE(1));
}

static void *start_on_a_full_gpu(void *unused) {
    sp_use_device(SP_CUDA);
    ck_assert_int_ge(fail_each_allocation(make_a_tensor, NULL, NULL, false), 1);
    learner l = learner_new(MLP_LEARNER, 1, 0);
    sp_step *step = sp_step_new(learner_step, &l);
    for (int i = 0; i < 3; i++) ck_assert_msg(sp_step_run(step), "%s", sp_error());
    ck_assert(sp_step_is_captured(step));
    return unused;
}

// A thread's first allocation on a GPU is its stream.
START_TEST(a_thread_that_could_not_start_the_gpu_trains_later) {
    pthread_t thread;
    ck_assert_int_eq(pthread_create(&thread, NULL, start_on_a_full_gpu, NULL), 0);
    pthread_join(thread, NULL);
}
END_TEST

// ---- The rest of a program ----

static void make_a_model(void *kind) { learner_new(*(learner_kind *)kind, 1, 0); }

START_TEST(making_a_model_survives_it) {
    ck_assert_int_gt(fail_each_allocation(make_a_model, NULL, &(learner_kind){_i}, false), 30);
}
END_TEST

static void save_and_load(void *context) {
    const learner *l = context;
    const char *path = scratch_path("weights");
    sp_module_save(l->model, path);
    sp_module_load(l->model, path);
    sp_run run = {.model = l->model, .optimizer = l->optimizer};
    sp_run_save(&run, path);
    sp_run_load(&run, path);
}

static void load_batches(void *context) {
    const learner *l = context;
    const char *path = scratch_path("weights");
    sp_npy_save(l->tokens, path);
    sp_loader_batch(sp_loader_new(1, sp_loader_defaults(1)), sp_npy_load(path), 0);
    static float array[1];
    sp_ranks_sum(sp_wrap_array(array, SP_NO_AXES, SP_F32, SP_CPU, NULL, NULL));
}

static void decode(void *context) {
    const learner *l = context;
    sp_dsa_block_options options = sp_dsa_block_options_defaults();
    options.cache = sp_dsa_block_cache_new(l->layer, 1, 4);
    sp_dsa_block_forward_with(l->layer, sp_ones(SP_SHAPE(1, 4, 16)), options);
}

static void look_inside(void *context) {
    const learner *l = context;
    sp_tensor *x = sp_embedding_forward(l->embedding, l->tokens);
    sp_to_string(x);
    sp_tape_to_dot(x);
    sp_dsa_config_to_json(sp_dsa_block_config(l->layer));
    sp_profile_report();
}

static void attend_by_reference(void *context) {
    const learner *l = context;
    sp_scope scope = sp_scope_open();
    sp_use_executor(SP_REFERENCE);
    sp_tensor *x = sp_embedding_forward(l->embedding, l->tokens), *heads = sp_unsqueeze(x, 1);
    sp_dsa_options options = sp_dsa_options_defaults(2);
    options.sq = options.sk = x;
    sp_attention(x, x, x);
    sp_dsa_selector_loss(x, x, options);
    sp_indexed_attention(x, x, x, sp_dsa_select(options));
    sp_grid_memory(sp_grid_plan_new(sp_grid_defaults(2, 3)), heads, heads, NULL, sp_ones(SP_SHAPE(1)));
    sp_scope_close(scope);
}

static void (*const errands[])(void *) = {save_and_load, load_batches, decode, look_inside, attend_by_reference};

START_TEST(saving_decoding_and_printing_survive_it) {
    learner l = learner_new(errands[_i] == decode || errands[_i] == look_inside ? DSA_LEARNER : MLP_LEARNER, 1, 0);
    scratch_path("");
    size_t before = live_bytes();
    ck_assert_int_gt(fail_each_allocation(errands[_i], NULL, &l, false), 0);
    ck_assert_uint_eq(live_bytes(), before);
    ck_assert_int_eq(scratch_file_count(), errands[_i] == save_and_load || errands[_i] == load_batches);
}
END_TEST

START_TEST(a_forward_only_loop_with_gradients_on_keeps_memory_flat) {
    learner l = learner_new(DSA_LEARNER, 2, 0);
    size_t before = live_bytes();
    for (int turn = 0; turn < 20; turn++) {
        sp_scope scope = sp_scope_open();
        ck_assert(sp_requires_grad(sp_dsa_block_forward(l.layer, sp_embedding_forward(l.embedding, l.tokens))));
        sp_scope_close(scope);
        ck_assert_uint_eq(live_bytes(), before);
    }
}
END_TEST

void add_tests(void) {
    add_cpu_test(a_step_survives_the_failure_of_any_allocation, TRIALS - 2);
    add_gpu_test(a_step_survives_the_failure_of_any_allocation, TRIALS);
    add_gpu_test(a_thread_that_could_not_start_the_gpu_trains_later, 1);
    add_cpu_test(making_a_model_survives_it, LEARNER_KINDS);
    add_device_test(saving_decoding_and_printing_survive_it, sizeof errands / sizeof *errands);
    add_device_test(a_forward_only_loop_with_gradients_on_keeps_memory_flat, 1);
}
