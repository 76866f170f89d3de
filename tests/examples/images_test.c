// build/images, run as a user runs it.
#include <stdio.h>

#include "tests/support/scratch.h"
#include "tests/support/shell.h"
#include "tests/support/support.h"

static void write_idx(const char *name, sp_tensor *x) {
    FILE *file = fopen(scratch_path(name), "wb");
    ck_assert(file);
    fwrite((char[]){0, 0, 8, (char)sp_ndim(x)}, 1, 4, file);
    for (int i = 0; i < sp_ndim(x); i++)
        fwrite((unsigned char[]){0, 0, sp_size(x, i) >> 8, sp_size(x, i) & 255}, 1, 4, file);
    const double *values = values_of(x);
    for (int64_t i = 0; i < sp_numel(x); i++) fputc((int)values[i], file);
    ck_assert(fclose(file) == 0);
}

// Noise with a bright line somewhere, across for class 0 and down for class 1.
static void write_set(const char *images, const char *labels, int64_t count, int64_t side, bool mislabelled) {
    sp_tensor *classes = sp_randint(SP_SHAPE(count, 1, 1), 0, 2);
    sp_tensor *down = sp_eq(sp_arange(0, side, 1), sp_randint(SP_SHAPE(count, 1, 1), 0, side));
    sp_tensor *line = sp_where(sp_cast(classes, SP_BOOL), down, sp_transpose(down, 1, 2));
    write_idx(images, sp_where(line, sp_integer(255), sp_randint(SP_SHAPE(count, side, side), 0, 40)));
    write_idx(labels, sp_reshape(mislabelled ? sp_sub(sp_integer(1), classes) : classes, SP_SHAPE(count)));
}

#define IMAGES "train-images-idx3-ubyte"
#define LABELS "train-labels-idx1-ubyte"
#define RUN "images $D --hidden 4 --batch 16 --lr 0.02 --epochs 3 . "

static void run_on(int64_t side, int64_t test_side, bool mislabelled, shell_case c) {
    write_set(IMAGES, LABELS, 300, side, false);
    write_set("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte", 50, test_side, mislabelled);
    char command[1024];
    snprintf(command, sizeof command, "cd '%s' && D='--device %s' && %s", scratch_path(""),
             sp_device_name(sp_current_device()), c.command);
    assert_shell_case((shell_case){command, c.status, c.output});
}

START_TEST(learns) { run_on(8, 8, false, (shell_case){RUN "| tail -n 1", 0, "test accuracy 100.0%"}); }
END_TEST

START_TEST(never_learns_from_the_test_file) { run_on(8, 8, true, (shell_case){RUN, 0, "test accuracy 0.0%"}); }
END_TEST

#define OVERWRITE(file, at, bytes) "printf '" bytes "' | dd of=" file " bs=1 seek=" at " conv=notrunc 2>/dev/null && "

static const shell_case cases[] = {
    {"images --help", 0, "--held-out-images"},
    {"images", 2, "name one folder"},
    {"images nowhere", 1, "nowhere/" IMAGES ".gz: cannot open"},
    {RUN ">plain && gzip *-ubyte && " RUN ">zipped && cut -c 8- plain >a && cut -c 8- zipped | cmp - a && cat a", 0,
     "100.0%"},
    {"mv " IMAGES " train-images.idx3-ubyte && mkdir " IMAGES " && " RUN, 0, "100.0%"},
    {"rm t10k* && " RUN "--held-out-images 40", 0, "260 images of 8 x 8, 2 classes"},
    {RUN "--held-out-images 299", 1, "fewer than 2 images"},
    {RUN "--epochs 1000000 --seconds 0.1", 0, "test accuracy"},
    {RUN "--epochs 0.1 >/dev/full", 1, "cannot write"},
    {"cp " LABELS " " IMAGES " && " RUN, 1, IMAGES ": no IDX file of bytes with 3 axes"},
    {"cp t10k-labels* " LABELS " && " RUN, 1, "train: 300 images, but 50 labels"},
    {": >" LABELS " && " RUN, 1, LABELS ": no IDX file"},
    {"truncate -s 10 " IMAGES " && " RUN, 1, IMAGES ": the header is cut short"},
    {"truncate -s -1 " IMAGES " && " RUN, 1, IMAGES ": damaged, or cut short"},
    {"echo >>" LABELS " && " RUN, 1, LABELS ": longer than its header says"},
    {"gzip " IMAGES " && truncate -s -4 " IMAGES ".gz && " RUN, 1, IMAGES ".gz: damaged"},
    {"gzip " IMAGES " && " OVERWRITE(IMAGES ".gz", "$(($(wc -c <" IMAGES ".gz) - 8))", "oops") RUN, 1, IMAGES ".gz: "},
    {OVERWRITE(IMAGES, "4", "\\377\\377\\377\\377\\377\\377\\377\\377\\377") RUN, 1, IMAGES ": "},
    {OVERWRITE(IMAGES, "8", "\\0\\0\\0\\0") RUN, 1, IMAGES ": the file is empty"},
};

START_TEST(images_command) { run_on(8, 8, false, cases[_i]); }
END_TEST

START_TEST(refuses_images_of_the_wrong_size) {
    run_on(7, 7, false, (shell_case){RUN, 1, "smaller than 8 x 8"});
    run_on(8, 9, false, (shell_case){RUN, 1, "the set of test images"});
}
END_TEST

void add_tests(void) {
    add_device_test(learns, 1);
    add_cpu_test(never_learns_from_the_test_file, 1);
    add_cpu_test(images_command, sizeof cases / sizeof *cases);
    add_cpu_test(refuses_images_of_the_wrong_size, 1);
}
