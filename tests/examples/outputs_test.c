// No command writes over an input or over another of its outputs, and each tries its outputs before its work.
#include <stdio.h>

#include "tests/examples/sudoku/samples.h"
#include "tests/examples/training_commands.h"
#include "tests/support/scratch.h"
#include "tests/support/shell.h"
#include "tests/support/support.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define MODEL IF_GPT2 "cp -r \"$ROOT\"/tests/examples/gpt2/gpt2_tiny m && seq 9 >t && "
#define TUNE "gpt2 train --device cpu --model m --text t --steps 1 "
#define PUZZLES "echo " EASY " >p && "
#define ARRAYS "cp \"$ARRAY\" x && cp x y && "

// ---- Each output against each input, under each kind of name ----

static const struct {
    const char *setup, *input, *command;  // the command writes to $o
} pairs[] = {
    {PUZZLES "cp p q && ", "p", SUDOKU_TRAIN "--steps 1 --data q --data p --out $o"},
    {PUZZLES, "p", SUDOKU_TRAIN "--steps 1 --data - --out $o <p"},
    {SUDOKU_TRAIN "--steps 2 --stop-at 1 --out w && ", "w", SUDOKU_TRAIN "--resume w --log $o"},
    {TEXT_FILE, "t", TEXT_TRAIN "--steps 1 --out $o"},
    {"(echo step,seconds,; seq 500) >t && ", "t", TEXT_TRAIN "--steps 1 --log $o"},  // a text that looks like a log
    {ARRAYS, "x", "classify x y --out $o"},
    {ARRAYS, "y", "classify x y --out $o"},
    {MODEL, "t", "gpt2 score --model m --text t --logits $o"},
    {MODEL, "m/model.safetensors", "gpt2 score --model m --text t --logits $o"},
    {MODEL, "m/tokenizer.json", "gpt2 score --model m --text t --logits $o"},
    {MODEL, "t", TUNE "--out new --log $o"},
};
static const char *const aliases[] = {"o=./$i", "ln -s $i soft && o=soft", "ln $i hard && o=hard",
                                      "ln -s . here && o=$PWD/here/$i"};

START_TEST(an_input_is_never_overwritten) {
    use_device_in_shell();
    ck_assert(sp_npy_save(sp_arange(0, 4, 1), scratch_path("array")));
    setenv("ARRAY", scratch_path("array"), 1);
    const int pair = _i / COUNT(aliases);
    char command[1024];
    snprintf(command, sizeof command,
             "%s i=%s && %s && cp $i before && ! %s 2>error && cmp $i before && grep 'would overwrite the input' error",
             pairs[pair].setup, pairs[pair].input, aliases[_i % COUNT(aliases)], pairs[pair].command);
    assert_shell_case((shell_case){command, 0, ""});
}
END_TEST

// ---- The rest ----

static const struct {
    const char *setup, *command, *message;
} refusals[] = {
    {MODEL "mkdir o && cp t o/config.json && ", TUNE "--text o/config.json --out o", "would overwrite the input"},
    {MODEL "mkdir o && ln -s ../t o/run.safetensors && ", TUNE "--out o", "would overwrite the input t"},
    {MODEL "ln -s vocab.json m/run.safetensors && ", TUNE "--out m", "would overwrite the input m/vocab.json"},
    {MODEL "mv m o && mkdir m && ln -s \"$PWD\"/o/* m && ", TUNE "--out o", "would overwrite the input m/"},
    {MODEL, GPT2_TRAIN "--tokenizer m --out m", "would overwrite the input m/tokenizer.json"},

    {"ln -s w l && ", SUDOKU_TRAIN "--out w --log l", "--log and --out are the same file"},
    {": >w && ln w l && ", SUDOKU_TRAIN "--out w --log l", "--log and --out are the same file"},
    {MODEL, TUNE "--out o/ --log o", "--log and --out are the same file"},
    {MODEL, TUNE "--out m --log m/run.safetensors", "--log and --out are the same file"},
    {MODEL "mkdir o && ", TUNE "--out o --log o/config.json", "--log and --out are the same file"},
    {": >w && ", "{ " SUDOKU_TRAIN "--out w >>w; }", "--out and standard output are the same file"},

    // Not even root can make a file in /proc.
    {"", SUDOKU_TRAIN "--out /proc/w", "--out /proc/w: "},
    {"", SUDOKU_TRAIN "--log /proc/l", "--log /proc/l: "},
    {"", SUDOKU_TRAIN "--out /dev/full", "No space left"},
    {"", SUDOKU_TRAIN "--out $(printf %0300d 0)", "File name too long"},
    {"ln -s nowhere/w w && ", SUDOKU_TRAIN "--out w", "--out w: No such file"},
    {"ln -s w w && ", SUDOKU_TRAIN "--out w", "Too many levels"},
    {"mkfifo w && ", SUDOKU_TRAIN "--out w", "--out w: not a regular file"},
    {TEXT_FILE, TEXT_TRAIN "--out /proc/w", "--out /proc/w: "},
    {"", "classify --device cpu x y --out /proc/w", "--out /proc/w: "},
    {MODEL, "gpt2 score --device cpu --model m --text t --logits /proc/l", "--logits /proc/l: "},
    {MODEL, TUNE "--out /proc", "--out /proc: "},
    {MODEL "mkdir -p o/run.safetensors && ", TUNE "--out o", "o/run.safetensors: Is a directory"},
    // Trying the outputs leaves nothing behind.
    {MODEL, TUNE "--out o --log l --text absent", "absent: No such file"},
};

START_TEST(is_refused_at_once_and_changes_nothing) {
    use_device_in_shell();
    char command[1024];
    snprintf(command, sizeof command,
             "%s files() { ls -AR; find . -type f -exec cksum {} +; } && before=$(files) && ! said=$(%s 2>&1) && "
             "echo \"$said\" && test \"$before\" = \"$(files)\" && echo \"$said\" | head -n 1 | grep -qe '%s'",
             refusals[_i].setup, refusals[_i].command, refusals[_i].message);
    assert_shell_case((shell_case){command, 0, ""});
}
END_TEST

static const shell_case allowed[] = {
    {SUDOKU_TRAIN "--steps 1 --out /dev/null --log /dev/null", 0, "saved /dev/null"},
    {SUDOKU_TRAIN "--steps 1 --log /dev/stdout | cat", 0, "step,seconds,"},
    {"ln -s v w && " SUDOKU_TRAIN "--steps 1 --out w && test -h w && test -s v", 0, ""},
    {MODEL "ln -s m n && " TUNE "--steps 2 --stop-at 1 --out n --log m/l && " TUNE
           "--steps 2 --resume m --out m/ --log m/l",
     0, ""},
};

START_TEST(is_allowed) {
    use_device_in_shell();
    assert_shell_case(allowed[_i]);
}
END_TEST

void add_tests(void) {
    add_cpu_test(an_input_is_never_overwritten, COUNT(pairs) * COUNT(aliases));
    add_cpu_test(is_refused_at_once_and_changes_nothing, COUNT(refusals));
    add_cpu_test(is_allowed, COUNT(allowed));
}
