// Checkpoints of whole runs.
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/scratch.h"
#include "tests/support/support.h"

typedef struct {
    sp_run run;
    sp_embedding *embed;
    sp_mlp *mlp;
    sp_tensor *carried;
} trainer;

static trainer new_trainer(bool with_sgd, uint64_t seed) {
    sp_seed(seed);
    trainer t = {.run = {.model = sp_module_new(NULL, "model"), .rank_state = sp_module_new(NULL, "state")}};
    t.embed = sp_embedding_new(t.run.model, "embed", 8, 8);
    t.mlp = sp_mlp_new(t.run.model, "mlp", 8, 16);
    t.carried = sp_module_add_buffer(t.run.rank_state, "carried", sp_zeros(SP_SHAPE(5, 8)));
    sp_sgd_config sgd = sp_sgd_defaults(0.1);
    sgd.momentum = 0.9;
    t.run.optimizer = with_sgd ? sp_sgd_new(t.run.model, sgd) : sp_adamw_new(t.run.model, sp_adamw_defaults(0.1));
    return t;
}

// The batches, the dropout masks, the inputs and the rate all depend on state that has to be saved.
static void train_until(trainer *t, int64_t last_step) {
    for (; t->run.step < last_step; t->run.step++) {
        sp_scope scope = sp_scope_open();
        if (t->run.step % 7 == 5) sp_optimizer_set_rate(t->run.optimizer, 0.03 * (1 - t->run.progress));
        sp_tensor *tokens = sp_slice(sp_randperm(8), 0, 0, 5);
        sp_tensor *x = sp_add(sp_dropout(sp_embedding_forward(t->embed, tokens), 0.25, true), t->carried);
        sp_zero_grad(t->run.model);
        sp_backward(sp_cross_entropy(sp_mlp_forward(t->mlp, x), sp_sub(sp_integer(7), tokens)));
        sp_copy_into(t->carried, sp_mul_scalar(x, 0.5));
        ck_assert_msg(sp_optimizer_step(t->run.optimizer), "%s", sp_error());
        t->run.progress += 0.04;
        sp_scope_close(scope);
    }
}

static sp_archive *snapshot(const sp_run *run) {
    ck_assert_msg(sp_run_save(run, scratch_path("snapshot")), "%s", sp_error());
    return sp_archive_load(scratch_path("snapshot"));
}

static void assert_same_archive(const sp_archive *got, const sp_archive *want) {
    ck_assert_int_eq(sp_archive_count(got), sp_archive_count(want));
    for (int i = 0; i < sp_archive_count(want); i++) {
        const char *name = sp_archive_name(want, i);
        ck_assert_msg(sp_item(sp_all(sp_eq(sp_archive_get(got, name), sp_archive_get(want, name)), SP_ALL_AXES)) == 1,
                      "%s differs", name);
    }
}

START_TEST(ten_steps_and_ten_more_are_twenty) {
    sp_use_deterministic(true);
    sp_use_mixed_precision(_i == 2);
    const bool with_sgd = _i == 1;
    trainer whole = new_trainer(with_sgd, UINT64_MAX - 5);
    train_until(&whole, 10);
    ck_assert(sp_run_save(&whole.run, scratch_path("half")));
    train_until(&whole, 20);
    sp_archive *want = snapshot(&whole.run);

    trainer resumed = new_trainer(with_sgd, 99);
    train_until(&resumed, 1);  // leaves moments and cached bf16 weights that the load has to replace
    ck_assert_msg(sp_run_load(&resumed.run, scratch_path("half")), "%s", sp_error());
    ck_assert_int_eq(resumed.run.step, 10);
    ck_assert(relative_error(sp_module_parameter(whole.run.model, 0), sp_module_parameter(resumed.run.model, 0)) >
              1e-3);
    train_until(&resumed, 20);
    assert_same_archive(snapshot(&resumed.run), want);
}
END_TEST

START_TEST(a_failed_load_changes_no_part) {
    const char *path = scratch_path("saved");
    trainer saved = new_trainer(_i == 0, 1);
    train_until(&saved, 2);
    if (_i == 1) sp_module_add_buffer(saved.run.rank_state, "more", sp_zeros(SP_SHAPE(1)));
    ck_assert(_i == 3 ? sp_module_save(saved.run.model, path) : sp_run_save(&saved.run, path));

    trainer t = new_trainer(false, 2);
    if (_i == 2) sp_module_add_buffer(t.run.model, "new", sp_zeros(SP_SHAPE(1)));
    sp_archive *before = snapshot(&t.run);
    const char *const messages[] = {"missing: __run__.optimizer.embed.weight.exp_avg, ",
                                    "/saved: the keys do not fit the module: unexpected: __run__.rank0.state.more",
                                    "missing: new", "/saved: this holds no run"};
    assert_refused(sp_run_load(&t.run, path), messages[_i]);
    assert_same_archive(snapshot(&t.run), before);
}
END_TEST

START_TEST(parts_of_a_run_load_alone) {
    const char *path = scratch_path("saved");
    trainer saved = new_trainer(false, 1), t = new_trainer(true, 2);
    train_until(&saved, 2);
    ck_assert(sp_run_save(&saved.run, path) && sp_module_load(t.run.model, path));
    assert_close(sp_module_parameter(t.run.model, 1), sp_module_parameter(saved.run.model, 1), 0);
    sp_run bare = {.model = t.run.model};
    ck_assert(sp_run_load(&bare, path) && bare.step == 2);
}
END_TEST

START_TEST(a_run_passes_over_what_a_program_adds_under_its_prefix) {
    trainer saved = new_trainer(false, 1), second = new_trainer(false, 2), t = new_trainer(false, 3);
    train_until(&second, 2);
    sp_restore_options options = sp_restore_options_defaults();
    options.prefix = "__run__.second.";
    sp_archive *archive = sp_archive_new();
    sp_archive_add_run(archive, &saved.run);
    sp_archive_add_module(archive, options.prefix, second.run.model);
    ck_assert_msg(sp_archive_restore_run(archive, &t.run), "%s", sp_error());
    assert_close(sp_module_parameter(t.run.model, 1), sp_module_parameter(saved.run.model, 1), 0);
    ck_assert_msg(sp_archive_restore_module(archive, t.run.model, options), "%s", sp_error());
    assert_close(sp_module_parameter(t.run.model, 1), sp_module_parameter(second.run.model, 1), 0);

    t.run.rank_state = (sp_module *)t.run.optimizer;
    assert_refused(sp_archive_restore_run(archive, &t.run), "rank_state is an optimiser");
    assert_refused(sp_archive_add_run(sp_archive_new(), &t.run), "rank_state is an optimiser");
}
END_TEST

// ---- The kept file of each format version ----

// Two ranks wrote the file. They made three steps of AdamW, at a rate of 0.25 with no decay, on gradients of 2 and -4.
// So each step moved the weights, which were 1 and 2, by the rate.
START_TEST(format_version_1_loads) {
    sp_run run = {.model = sp_module_new(NULL, "model"), .rank_state = sp_module_new(NULL, "state")};
    sp_tensor *weight = sp_module_add_parameter(sp_module_new(run.model, "layer"), "weight", sp_zeros(SP_SHAPE(2)));
    sp_tensor *seen = sp_module_add_buffer(run.rank_state, "seen", sp_full(SP_SHAPE(1), 0, SP_I64));
    run.optimizer = sp_adamw_new(run.model, sp_adamw_defaults(1));
    ck_assert_msg(sp_run_load(&run, "tests/nn/formats/format_1.safetensors"), "%s", sp_error());

    ck_assert(run.step == 3 && run.progress == 0.375 && sp_item(seen) == 100);
    ck_assert(sp_get_random_state().seed == 42 && sp_get_random_state().draws == 6);
    assert_close(weight, VALUES(SP_SHAPE(2), 0.25, 2.75), 1e-6);
    sp_module *state = sp_optimizer_state(run.optimizer);
    const double first = 1 - 0.9 * 0.9 * 0.9, second = 1 - 0.999 * 0.999 * 0.999;
    assert_close(sp_module_get(state, "layer.weight.exp_avg"), VALUES(SP_SHAPE(2), 2 * first, -4 * first), 1e-6);
    assert_close(sp_module_get(state, "layer.weight.exp_avg_sq"), VALUES(SP_SHAPE(2), 4 * second, 16 * second), 1e-6);
    ck_assert(sp_item(sp_module_get(state, "layer.weight.step")) == 3);
    ck_assert(sp_item(sp_module_get(state, "learning_rate")) == 0.25);
}
END_TEST

// ---- kill -9 ----

enum { ELEMENTS = 8192 };  // too few for OpenMP, which does not survive the fork

static void save_for_ever(const char *path, int first_is_saved) {
    sp_run run = {.model = sp_module_new(NULL, "model")};
    sp_tensor *x = sp_module_add_buffer(run.model, "x", sp_zeros(SP_SHAPE(ELEMENTS)));
    for (;; run.step++) {
        sp_scope scope = sp_scope_open();
        sp_copy_into(x, sp_integer(run.step));
        if (!sp_run_save(&run, path) || (run.step == 0 && write(first_is_saved, "", 1) != 1)) _exit(1);
        sp_scope_close(scope);
    }
}

// The writer is stopped at many moments, and each time the file is read as a kill would have left it.
START_TEST(the_file_is_whole_at_any_moment) {
    const char *path = scratch_path("run");
    int ends[2], status = 0;
    ck_assert_int_eq(pipe(ends), 0);
    const pid_t writer = fork();
    if (writer == 0) save_for_ever(path, ends[1]);
    close(ends[1]);
    bool whole = read(ends[0], &(char){0}, 1) == 1;
    close(ends[0]);
    for (int moment = 0; whole && moment <= 100; moment++) {
        usleep(37 * moment);
        kill(writer, moment < 100 ? SIGSTOP : SIGKILL);
        waitpid(writer, &status, WUNTRACED);
        sp_run run = {.model = sp_module_new(NULL, "model")};
        sp_tensor *x = sp_module_add_buffer(run.model, "x", sp_zeros(SP_SHAPE(ELEMENTS)));
        whole = sp_run_load(&run, path) && sp_item(sp_all(sp_eq(x, sp_integer(run.step)), 0)) == 1;
        if (WIFSTOPPED(status)) kill(writer, whole ? SIGCONT : SIGKILL);
    }
    ck_assert_msg(whole && WIFSIGNALED(status), "%s", sp_error() ? sp_error() : "the file mixes two saves");
}
END_TEST

void add_tests(void) {
    add_device_test(ten_steps_and_ten_more_are_twenty, 3);
    add_device_test(a_failed_load_changes_no_part, 4);
    add_device_test(parts_of_a_run_load_alone, 1);
    add_device_test(format_version_1_loads, 1);
    add_cpu_test(the_file_is_whole_at_any_moment, 1);
    add_device_test(a_run_passes_over_what_a_program_adds_under_its_prefix, 1);
}
