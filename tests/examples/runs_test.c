// What the training commands share: stopping, resuming, the log, signals and the guard against NaNs.
#include "tests/examples/training_commands.h"
#include "tests/support/shell.h"
#include "tests/support/support.h"

// `train` in one go, and then in three parts, of which the later ones are given `resume` alone.
#define WHOLE_AND_IN_PARTS(train, resume)                                                                     \
    TEXT_FILE train "--steps 12 --deterministic --out whole && " train                                        \
                    "--steps 12 --deterministic --stop-at 2 --out parts && ! diff -rq whole parts && " resume \
                    "--resume parts --stop-at 7 --out parts && " resume                                       \
                    "--resume parts --out parts && diff -r whole parts"

static const shell_case resumed[] = {
    {WHOLE_AND_IN_PARTS(SUDOKU_TRAIN, "sudoku train --device $DEVICE "), 0, "resuming parts after step 7\n"},
    {WHOLE_AND_IN_PARTS(SUDOKU_TRAIN "--preset best ", "sudoku train --device $DEVICE "), 0, "parts after 12 steps"},
    {WHOLE_AND_IN_PARTS(SUDOKU_TRAIN "--model rho ", "sudoku train --device $DEVICE "), 0, "parts after 12 steps"},
    {WHOLE_AND_IN_PARTS(TEXT_TRAIN, "text train --device $DEVICE t "), 0, "stopped: --resume parts goes on from here"},
    {IF_GPT2 WHOLE_AND_IN_PARTS(GPT2_TRAIN, "gpt2 train --device $DEVICE --text t "), 0, ""},
};

START_TEST(a_resumed_run_ends_with_the_same_bytes) {
    use_device_in_shell();
    assert_shell_case(resumed[_i]);
}
END_TEST

static const shell_case precisions[] = {
    {SUDOKU_TRAIN "--precision bf16 --steps 2", 0, "(cpu, bf16)"},
    {TEXT_FILE TEXT_TRAIN "--precision bf16 --steps 2", 0, "(cpu, bf16)"},
    {TEXT_FILE TEXT_TRAIN "--steps 2 --out a && " TEXT_TRAIN "--steps 2 --out b --precision bf16 && "
                          "tail -c 9999 a >c && ! tail -c 9999 b | cmp - c",
     0, "differ"},
};

START_TEST(every_run_takes_a_precision) {
    use_device_in_shell();
    assert_shell_case(precisions[_i]);
}
END_TEST

// Two steps here, two on the CPU and two here again, against six on the CPU.
START_TEST(a_run_goes_on_across_devices) {
    use_device_in_shell();
    assert_shell_case((shell_case){
        SUDOKU_TRAIN
        "--precision f32 --steps 6 --stop-at 2 --out w --log a --log-every 1 && "
        "sudoku train --device cpu --resume w --stop-at 4 --out w --log a --log-every 1 && "
        "sudoku train --device $DEVICE --resume w --out w --log a --log-every 1 && DEVICE=cpu && " SUDOKU_TRAIN
        "--steps 6 --out v --log b --log-every 1 && "
        "paste -d, a b | awk -F, 'NR > 1 && ($4 - $9) ^ 2 < 1e-7 { n++ } END { print n, \"losses agree\" }'",
        0, "6 losses agree"});
}
END_TEST

// 1,288,895 bytes, of which release 0.1.0 hashed every second.
#define LONG_TEXT "seq 200000 >t && "
#define EDIT_BYTE(place) "printf x | dd of=t bs=1 seek=" place " conv=notrunc status=none && "
#define STOPPED "--steps 4 --stop-at 2 --out w >out && "

// Runs of four steps, which the first release saved after the second. These files never change.
#define FORMAT_1 "\"$ROOT\"/tests/examples/format_1/"

static const shell_case released[] = {
    {"sudoku train --device $DEVICE --out w --resume " FORMAT_1 "sudoku.safetensors", 0, "w after 4 steps"},
    {"sudoku train --device $DEVICE --out w --resume " FORMAT_1 "sudoku.safetensors", 0, "after step 2\n"},
    {"sudoku train --device $DEVICE --out w --revealed=0.25 --resume " FORMAT_1 "sudoku.safetensors", 0,
     "after step 2, now with --revealed=0.25\n"},
    {"printf %081d 0 | sudoku solve --device $DEVICE --tries 1 --loops 1 - --weights " FORMAT_1 "sudoku.safetensors", 0,
     "solved 0 of 1"},
    {TEXT_FILE "text train --device $DEVICE t --resume " FORMAT_1 "text.safetensors", 0, "after step 2\nstep      4 "},
    {"text sample --device $DEVICE --tokens 5 --weights " FORMAT_1 "text.safetensors >out && wc -c <out", 0, "5\n"},
    {IF_GPT2 TEXT_FILE "gpt2 train --device $DEVICE --text t --out o --resume " FORMAT_1
                       "gpt2.safetensors | grep '^step  *4 '",
     0, ""},
    {LONG_TEXT "text train --device $DEVICE t --resume " FORMAT_1 "text_long.safetensors", 0,
     "after step 2\nstep      4 "},
    {LONG_TEXT EDIT_BYTE("1000") "text train --device $DEVICE t --resume " FORMAT_1 "text_long.safetensors", 1,
     "that run was given other files"},
    // From its next save on, it is checked by all of the text.
    {LONG_TEXT "text train --device $DEVICE t --out w --stop-at 3 --resume " FORMAT_1
               "text_long.safetensors && " EDIT_BYTE("1001") "text train --device $DEVICE t --resume w",
     1, "w: that run was given other files"},
    {IF_GPT2 LONG_TEXT "gpt2 train --device $DEVICE --text t --out o --resume " FORMAT_1
                       "gpt2_long.safetensors | grep '^step  *4 '",
     0, ""},
};

START_TEST(what_a_release_saved_still_opens) {
    use_device_in_shell();
    assert_shell_case(released[_i]);
}
END_TEST

#define TRAIN SUDOKU_TRAIN "--out w "
#define HALF TRAIN "--steps 6 --stop-at 3 >out && "
// Signals an endless run once its log has a row, and prints its status.
#define SIGNALLED(signal, flags)                           \
    TRAIN "--steps 100000000 --log l --log-every 1 " flags \
          " >out & " UNTIL("grep -qs ^9, l") "kill -" signal " $!; wait $!; echo status $?; "
// Goes on for two steps, and compares that with a run that nothing has interrupted.
#define AS_IF_UNINTERRUPTED                                                                                   \
    "n=$(" TRAIN "--resume w --stop-at 1 2>&1 | sed -n 's/.*at step \\([0-9]*\\) already.*/\\1/p') && " TRAIN \
    "--resume w --stop-at $((n + 2)) >out && " TRAIN "--steps 100000000 --stop-at $((n + 2)) --out v >out && cmp v w"
// Makes the first weight of the head a NaN.
#define PLANT_NAN                                                                                             \
    "at=$(grep -ao '\"head.weight\":[^}]*' w | sed 's/.*\\[//; s/,.*//') && printf '\\377\\377\\377\\177' | " \
    "dd of=w bs=1 seek=$((8 + $(od -An -N4 -tu4 w) + at)) conv=notrunc status=none && cp w before && "

static const shell_case cases[] = {
    {HALF TRAIN "--steps 6 --resume w && mv w v && " TRAIN "--steps 6 && cmp v w", 0, "w after 6 steps"},
    {HALF TRAIN "--resume w --steps 8 --batch 3", 0, "resuming w after step 3, now with --steps=8 --batch=3\n"},
    {TRAIN "--steps 2 && " TRAIN "--resume w --out v && cmp v w", 0, "v after 2 steps, 0.0 ms a step"},
    {TRAIN "--seconds 1000 --stop-at 2 && " TRAIN "--resume w --stop-at 3", 0, "w after 3 steps"},
    {HALF TRAIN "--resume w --hidden 16", 1, "w: the keys do not fit the module: of another shape: "},
    {HALF TRAIN "--resume w --generate 3", 1, "w: that run was given other files"},
    {LONG_TEXT TEXT_TRAIN STOPPED EDIT_BYTE("1001") TEXT_TRAIN "--resume w", 1, "w: that run was given other files"},
    {TEXT_FILE TEXT_TRAIN STOPPED EDIT_BYTE("1890") TEXT_TRAIN "--resume w", 1, "other files"},  // a held-out byte
    {IF_GPT2 LONG_TEXT GPT2_TRAIN STOPPED EDIT_BYTE("1001") GPT2_TRAIN "--resume w --out w 2>&1 | grep 'other files'",
     0, ""},
    {HALF "cp w before && ! " TRAIN "--resume w --steps 2 && cmp w before", 0,
     "w: it is at step 3 already, so --steps has to be at least that"},
    {HALF TRAIN "--resume w --steps 3", 0, "w after 3 steps"},
    {HALF TRAIN "--resume w --stop-at 3", 1, "w: it is at step 3 already"},
    {HALF TRAIN "--resume w --seconds 3", 2, "a resumed run keeps to --seconds or to --steps"},
    {HALF "text train --resume w t", 1, "w: it holds no run of 'text train'"},
    {HALF "sed -i s/--loops=1/--loops=0/ w && " TRAIN "--resume w", 1, "w: among its flags: --loops: got '0'"},
    {HALF "sed -i s/--loops=1/--out=abc/ w && " TRAIN "--resume w", 1, "w: among its flags: unknown flag --out"},
    // Without MPI, or with a launcher that MPI cannot talk to, each process would overwrite the other's file.
    {"SLURM_STEP_NUM_TASKS=2 OMPI_MCA_ess_singleton_isolated=1 " TRAIN, 1, "2 processes were started, but "},
    {TRAIN "--resume absent", 1, "absent: No such file"},
    {TRAIN "--steps 2 --save-every 0 && ! grep -q __run__ w && " TRAIN "--resume w", 1, "w: it holds no run"},
    {HALF "cp w before && trap '' XFSZ && ulimit -f 8 && ! " TRAIN "--resume w && cmp w before && ls -A | xargs", 0,
     "File too large\nbefore out w\n"},

    {SIGNALLED("INT", "") AS_IF_UNINTERRUPTED, 0, "status 130"},
    {SIGNALLED("TERM", "--save-every 0") AS_IF_UNINTERRUPTED, 0, "status 143"},
    {SIGNALLED("KILL", "--save-every 0.000001") AS_IF_UNINTERRUPTED, 0, "status 137"},

    {TRAIN "--steps 5 --log l --log-every 2 >out && cut -d, -f1 l | xargs && head -n 1 l", 0,
     "step 2 4 5\nstep,seconds,learning_rate,loss,percent_solved"},
    {TEXT_FILE TEXT_TRAIN "--steps 1 --lr 0.5 --log l >out && cut -d, -f1,3,4 l", 0,
     "1,0.01,16\n"},  // 1/50 of the rate
    // The rows that a killed run wrote after its last save, the last of them cut short, are made again.
    {TRAIN "--steps 6 --log a --log-every 1 && " HALF "head -c -5 a >b && " TRAIN "--resume w --log b --log-every 1 && "
           "cut -d, -f1,3- a >c && cut -d, -f1,3- b | cmp - c && wc -l <b",
     0, "\n7\n"},
    {"echo notes >l; " TRAIN "--steps 1 --log l; cat l", 0, "--log l: it would overwrite a file that is no log\nnotes"},
    {TRAIN "--steps 1 --log ./w", 1, "--log and --out are the same file"},
    {TRAIN "--steps 1 --log nowhere/l", 1, "--log nowhere/l: No such file"},
    {TRAIN "--steps 30 --log /dev/full", 1, "--log /dev/full: No space left on device; w holds step 30"},
};

START_TEST(training_command) {
    use_device_in_shell();
    assert_shell_case(cases[_i]);
}
END_TEST

static const shell_case with_a_nan[] = {
    {HALF PLANT_NAN "! " TRAIN "--resume w && cmp w before", 0,
     "the loss is not finite; try a lower --lr, or --find-nan"},
    {HALF PLANT_NAN TRAIN "--resume w --find-nan", 1,
     "step: head: linear: made a NaN in output 0, which is [2, 81, 9]"},
};

START_TEST(a_nan_stops_the_run_and_leaves_the_file) {
    use_device_in_shell();
    assert_shell_case(with_a_nan[_i]);
}
END_TEST

void add_tests(void) {
    add_cpu_test(every_run_takes_a_precision, sizeof precisions / sizeof *precisions);
    add_device_test(a_resumed_run_ends_with_the_same_bytes, sizeof resumed / sizeof *resumed);
    add_device_test(a_run_goes_on_across_devices, 1);
    add_device_test(what_a_release_saved_still_opens, sizeof released / sizeof *released);
    add_cpu_test(training_command, sizeof cases / sizeof *cases);
    add_device_test(a_nan_stops_the_run_and_leaves_the_file, sizeof with_a_nan / sizeof *with_a_nan);
}
