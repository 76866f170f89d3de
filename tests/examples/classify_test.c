// build/classify, run as a user runs it.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "tests/support/scratch.h"
#include "tests/support/shell.h"
#include "tests/support/support.h"

enum { ROWS = 400 };

// Two rings around a point far from the origin, sorted by class, and a third feature that never changes. No line
// divides them.
static sp_tensor *ring_labels(void) { return sp_ge(sp_arange(0, ROWS, 1), sp_integer(ROWS / 2)); }

static sp_tensor *ring_features(void) {
    sp_tensor *angle = sp_mul_scalar(sp_rand(SP_SHAPE(ROWS)), 2 * M_PI), *radius = sp_add_scalar(ring_labels(), 1);
    sp_tensor *x = sp_mul(radius, sp_cos(angle)), *y = sp_mul(radius, sp_sin(angle));
    return sp_add_scalar(sp_stack(SP_TENSORS(x, y, sp_zeros(SP_SHAPE(ROWS))), 1), 1000.1);
}

static void run_on(sp_tensor *features, sp_tensor *labels, shell_case c) {
    ck_assert(sp_npy_save(features, scratch_path("x.npy")) && sp_npy_save(labels, scratch_path("y.npy")));
    char command[1024];
    snprintf(command, sizeof command, "cd '%s' && D='--device %s' && %s", scratch_path(""),
             sp_device_name(sp_current_device()), c.command);
    assert_shell_case((shell_case){command, c.status, c.output});
}

#define CLASSIFY "classify $D --hidden 32 --lr 0.02 x.npy y.npy "

START_TEST(learns_and_saves_all_that_predicting_needs) {
    run_on(ring_features(), ring_labels(), (shell_case){CLASSIFY "| tail -n 1", 0, "held-out accuracy 100.0%"});
    const sp_archive *saved = sp_archive_load(scratch_path("classify.safetensors"));
#define SAVED(name) sp_to_device(sp_archive_get(saved, name), sp_current_device())
    sp_tensor *x = sp_div(sp_sub(ring_features(), SAVED("mean")), SAVED("spread"));  // new points
    x = sp_relu(sp_apply_linear(x, SAVED("hidden.weight"), SAVED("hidden.bias")));
    assert_close(sp_argmax(sp_apply_linear(x, SAVED("head.weight"), SAVED("head.bias")), -1), ring_labels(), 0);
}
END_TEST

// The training rows can be learnt by heart, which says nothing about the others.
START_TEST(never_trains_on_the_held_out_rows) {
    run_on(sp_randn(SP_SHAPE(ROWS, 8, 8)), sp_cast(sp_randint(SP_SHAPE(ROWS, 1), 0, 4), SP_F64),
           (shell_case){CLASSIFY "| sed -n '1p; $p'", 0, "320 rows to train on, 80 held out, 64 features, 4 classes"});
    ck_assert_double_lt(strtod(strstr(shell_output, "loss ") + strlen("loss "), NULL), 0.1);
    ck_assert_double_lt(strtod(strstr(shell_output, "accuracy ") + strlen("accuracy "), NULL), 45);
}
END_TEST

static const shell_case cases[] = {
    {"classify --help", 0, "--held-out"},
    {"classify x.npy", 2, "name two files"},
    {CLASSIFY "--epoch 2", 2, "unknown flag --epoch"},
    {CLASSIFY "--held-out 1", 2, "--held-out: got '1'"},
    {CLASSIFY "--out y.npy", 2, "--out is no .npy file"},
    {CLASSIFY "--out nowhere/w", 1, "--out nowhere/w: No such file"},
    {CLASSIFY ">/dev/full", 1, "cannot write"},
    {"classify y.npy x.npy", 1, "x.npy: 1200 values, but wanted one class number for each of the 400 rows of y.npy"},
    {"truncate -s 200 y.npy && " CLASSIFY, 1, "y.npy: truncated"},
    {CLASSIFY "--out a && " CLASSIFY "--out b && " CLASSIFY "--out c --seed 1 && cmp a b && ! cmp a c", 0, "differ"},
};

START_TEST(classify_command) { run_on(ring_features(), ring_labels(), cases[_i]); }
END_TEST

START_TEST(refuses_bad_values) {
    sp_tensor *two = VALUES(SP_SHAPE(2), 0, 1);
    const double bad_labels[] = {-1, 0.5, 1e9, NAN};
    for (int i = 0; i < 4; i++)
        run_on(two, VALUES(SP_SHAPE(2), 0, bad_labels[i]), (shell_case){CLASSIFY, 1, "y.npy: a label is no whole"});
    run_on(VALUES(SP_SHAPE(2), 0, NAN), two, (shell_case){CLASSIFY, 1, "x.npy: a value is NaN"});
    run_on(sp_number(1), sp_number(1), (shell_case){CLASSIFY, 1, "x.npy: wanted at least 2 rows"});
    run_on(two, two, (shell_case){CLASSIFY, 0, "1 rows to train on, 1 held out"});
}
END_TEST

// Runs on so many MB of features, and returns the highest peak of memory that any run of this test has had, in MB.
static double peak_after_training_on(int64_t megabytes) {
    sp_release_cached_memory();  // a child's peak starts from this process's
    sp_tensor *labels = sp_zeros(SP_SHAPE(256 * megabytes, 1));
    run_on(sp_expand(labels, SP_SHAPE(256 * megabytes, 1024)), labels, (shell_case){CLASSIFY "--epochs 1", 0, ""});
    struct rusage usage;
    getrusage(RUSAGE_CHILDREN, &usage);
    return (double)usage.ru_maxrss / 1024;
}

START_TEST(keeps_one_copy_of_the_features) {
    const double peak = peak_after_training_on(24);
    ck_assert_double_lt(peak_after_training_on(24 + 48) - peak, 2 * 48);
}
END_TEST

void add_tests(void) {
    add_device_test(learns_and_saves_all_that_predicting_needs, 1);
    add_cpu_test(never_trains_on_the_held_out_rows, 1);
    add_cpu_test(classify_command, sizeof cases / sizeof *cases);
    add_cpu_test(refuses_bad_values, 1);
#ifndef __SANITIZE_ADDRESS__  // it holds freed memory back
    add_cpu_test(keeps_one_copy_of_the_features, 1);
#else
    (void)keeps_one_copy_of_the_features;
#endif
}
