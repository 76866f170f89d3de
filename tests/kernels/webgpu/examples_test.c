// The profile of a training step of each example: no op falls back or waits, and no more than the batch is sent.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/examples/training_commands.h"
#include "tests/support/printed.h"
#include "tests/support/shell.h"
#include "tests/support/support.h"

#define IF_IMAGES "command -v images >/dev/null || exit 0; "
// 16 images of 8 x 8, with the labels 0 and 1.
#define IMAGE_FILES                                                                                                   \
    "{ printf '\\0\\0\\10\\3\\0\\0\\0\\20\\0\\0\\0\\10\\0\\0\\0\\10'; head -c 1024 t; } >train-images-idx3-ubyte && " \
    "{ printf '\\0\\0\\10\\1\\0\\0\\0\\20'; printf '\\0\\1%.0s' $(seq 8); } >train-labels-idx1-ubyte && "

static const struct {
    const char *command, *op;  // the step has this op
    int sent;                  // the i64 values of a batch
} steps[] = {
    {SUDOKU_TRAIN "--steps 3 --model dsa --dense-share 0", "select_keys", 2 * 81},
    {SUDOKU_TRAIN "--steps 3 --model dense", "dense_attention", 2 * 81},
    {SUDOKU_TRAIN "--steps 3 --model rho", "grid_memory", 2 * 81},  // and so not the grid's plan
    {TEXT_TRAIN "--steps 3 --dense-share 0 --growth-share 0", "select_keys", 0},
    {IF_GPT2 GPT2_TRAIN "--steps 3 --batch 2 --out o", "dense_attention", 0},
    {IF_GPT2 "lm train --device $DEVICE --model \"$ROOT\"/tests/examples/lm/tiny/llama --text t --context 16 --steps 3 "
             "--batch 2 --out o",
     "rotary", 0},
    {IF_IMAGES IMAGE_FILES "images --device $DEVICE --hidden 4 --batch 4 --held-out-images 4 --epochs 1 .", "conv",
     2 * 4},
};

START_TEST(a_step_stays_on_the_device) {
    use_device_in_shell();
    shell_must_run(TEXT_FILE "%s --profile", steps[_i].command);
    if (!*shell_output) return;  // the build lacks the program
    const char *line = strstr(shell_output, "fallbacks  launches  bytes sent  waits\n");
    ck_assert_msg(line, "there is no profile in:\n%.2000s", shell_output);
    bool has_op = false;
    char op[64], fallbacks[24], bytes[24], waits[24];
    long sent = 0;
    while ((line = strchr(line + 1, '\n')) &&
           sscanf(line, "%63s %*d %*f %*f %*f%% %23s %*d %23s %23s", op, fallbacks, bytes, waits) == 4) {
        ck_assert_msg(strcmp(fallbacks, "0") == 0 && strcmp(waits, "0") == 0, "%s falls back or waits", op);
        has_op |= strcmp(op, steps[_i].op) == 0;
        sent += strtol(bytes, NULL, 10);
    }
    ck_assert_msg(has_op, "there is no %s in:\n%.2000s", steps[_i].op, shell_output);
    ck_assert_int_le(sent, 8L * steps[_i].sent);
}
END_TEST

void add_tests(void) { add_webgpu_test(a_step_stays_on_the_device, sizeof steps / sizeof *steps); }
