// The example programs, run as a user runs them.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/examples/sudoku/samples.h"
#include "tests/support/shell.h"
#include "tests/support/support.h"

#define TRAIN "sudoku train --device cpu --hidden 8 --batch 2 --loops 1 --out w "
#define TRAINED TRAIN "--generate 2 --steps 1 >log && "
#define SOLVE "sudoku solve --device cpu --weights w --tries 2 --loops 2 "
#define IN_UTF16 "echo " EASY " | iconv -t UTF-16BE >p && "
#define IN_1252 "echo " EASY " | tr . '\\267' >p && "
#define CLASH "55..............................................................................."
#define NO_SOLUTION "531.7....6..195....98....6.8...6...34..8.3..17...2...6.6....28....419..5....8..79"

static const shell_case cases[] = {
    {"custom_op", 0, "The gradient matches finite differences"},
    {"custom_op --help", 0, "usage: custom_op"},
    {"custom_op --fast", 2, "unknown flag --fast"},

    {"sudoku --help", 0, "usage: sudoku COMMAND"},
    {"sudoku", 2, "usage: sudoku COMMAND"},
    {"sudoku play", 2, "unknown command 'play'"},

    {"sudoku list --help", 0, "--solutions"},
    {"sudoku list", 2, "name a file"},
    {"sudoku list --solution -", 2, "unknown flag --solution"},
    {"sudoku list missing.txt", 1, "missing.txt: No such file"},
    {"sudoku list .", 1, ".: Is a directory"},
    {"echo " EASY " | tr . 0 | sudoku list -", 0, EASY "\n"},
    {"echo " HARD " | sudoku list --solutions -", 0, HARD "," HARD_SOLVED "\n"},
    {"printf '" EASY "\\n" CLASH "' >p; sudoku list p", 1, "p:2: the clues clash"},
    {"echo " NO_SOLUTION " | sudoku list --solutions -", 1, "<stdin>:1: the puzzle has no solution"},
    {"echo " EASY " | sudoku list - >/dev/full", 1, "cannot write"},
    {"sudoku list --solutions $ROOT/examples/sudoku/famous.txt 2>warnings && test ! -s warnings", 0, HARD_SOLVED},

    {IN_UTF16 "sudoku list p", 1, "--encoding UTF-16LE"},
    {IN_UTF16 "sudoku list --encoding utf-16be p", 0, EASY "\n"},
    {IN_UTF16 TRAIN "--data p --encoding UTF-16BE --steps 1 && " SOLVE "--encoding UTF-16BE p", 0, "of 1 boards"},
    {IN_UTF16 "sudoku list --encoding LATIN1 p", 1, "p:1: not text"},
    {IN_UTF16 "sudoku list --encoding klingon p", 1, "--encoding klingon: unknown"},
    {IN_1252 "sudoku list p", 1, "--encoding WINDOWS-1252"},
    {IN_1252 "sudoku list --encoding ASCII p", 1, "p:1: read as ASCII, it has an invalid character"},
    // A byte order mark beats the flag.
    {IN_1252 "echo " HARD " | iconv -t UTF-32 | sudoku list --encoding WINDOWS-1252 p -", 0, EASY "\n" HARD "\n"},

    {"sudoku train --help", 0, "--dense-share"},
    {"sudoku train --model lstm", 2, "--model: got 'lstm', wanted one of dsa|dense|rho"},
    {"sudoku train --kv-heads 3", 2, "--kv-heads: wanted 1, 2 or 4"},
    {"sudoku train --steps 5 --seconds 5", 2, "not both"},
    {"sudoku train --out nowhere/w", 1, "--out nowhere/w: No such file"},
    {"sudoku train --out .", 1, "--out .: Is a directory"},
    {"echo " CLASH " >p; " TRAIN "--data p", 1, "p:1: the clues clash"},
    {"echo " EASY " >p; " TRAIN "--data p --data p --steps 3", 0, "on 2 puzzles"},
    {TRAIN "--generate 2 --seconds 0.05 --model dense | tail -n 1", 0, " ms a step\n"},
    {TRAIN "--generate 2 --steps 3 && mv w v && " TRAIN "--generate 2 --steps 3 && cmp v w", 0, "after 3 steps"},
    // The counts are those of the same models in PyTorch. A flag beats the preset, wherever it stands.
    {"sudoku train --device cpu --steps 1 --generate 1 --batch 1 --loops 1", 0, "training 50009 parameters"},
    {"sudoku train --device cpu --steps 1 --generate 1 --batch 1 --loops 1 --preset large", 0,
     "training 390313 parameters"},

    {"sudoku solve --help", 0, "--explain"},
    {"sudoku solve -", 2, "--weights is needed"},
    {"sudoku solve --weights w --explain --cell r0c1 -", 2, "--cell"},
    {"echo junk >w; echo " EASY " | " SOLVE "-", 1, "sudoku solve: "},
    {TRAINED "echo " CLASH " | " SOLVE "-", 1, "<stdin>:1: the clues clash"},
    {TRAINED "echo " HARD " | " SOLVE "-", 0, "unsolved\nsolved 0 of 1 boards (0.0%)"},
    {TRAINED "echo " HARD " | " SOLVE "- >/dev/full", 1, "cannot write"},
    {TRAINED "echo " HARD " | " SOLVE "- 2>&1 >/dev/full | grep -c 'cannot write'", 0, "1\n"},
    {TRAINED "printf '# Easy\\n" EASY "' | " SOLVE "--show -", 0, "Easy\n30 clues"},
    {TRAINED "echo " EASY " | " SOLVE "--explain --cell r5c2 -", 0, "32 cells that the selector picked for r5c2"},
    {TRAIN "--generate 2 --steps 1 --model rho && echo " EASY " | " SOLVE "--explain -", 0, "no selector"},
};

START_TEST(program_command) { assert_shell_case(cases[_i]); }
END_TEST

START_TEST(first_learns_and_saves) {
    ck_assert_msg(shell_run("first && test -s first.safetensors") == 0, "%.2000s", shell_output);
    const char *last = strstr(shell_output, "step 200  loss ");
    ck_assert_ptr_nonnull(last);
    ck_assert_double_lt(strtod(last + strlen("step 200  loss "), NULL), 0.2);
}
END_TEST

static const struct {
    const char *command;
    bool picks_the_device, tries_webgpu;
} choices[] = {
    {"first", true, false},
    {"custom_op", true, false},
    {TRAIN "--generate 2 --steps 1 --device auto", true, true},
    {TRAIN "--generate 2 --steps 1", false, false},
};

START_TEST(says_why_it_passes_over_the_gpu) {
    char command[256], line[256] = "";
    const char *reason = sp_device_unavailable_reason(SP_CUDA);
    if (choices[_i].tries_webgpu && sp_preferred_device() == SP_CPU) {
        snprintf(line, sizeof line, "using the CPU: %s; %s\n", reason,
                 sp_device_unavailable_reason(SP_WEBGPU) ?: "WebGPU's adapter is software");
    } else if (reason && choices[_i].picks_the_device && !choices[_i].tries_webgpu) {
        snprintf(line, sizeof line, "using the CPU: %s\n", reason);
    }
    snprintf(command, sizeof command, "%s >out", choices[_i].command);
    ck_assert_int_eq(shell_run(command), 0);
    ck_assert_str_eq(shell_output, line);
}
END_TEST

void add_tests(void) {
    add_cpu_test(program_command, sizeof cases / sizeof *cases);
    add_cpu_test(says_why_it_passes_over_the_gpu, sizeof choices / sizeof *choices);
    add_cpu_test(first_learns_and_saves, 1);
}
