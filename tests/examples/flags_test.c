#include "examples/cli/flags.h"

#include <stdlib.h>
#include <string.h>

#include "tests/support/support.h"

static bool verbose;
static int64_t steps = 7;
static double rate = -1;
static int size;
static const char *out = "a.bin";
static flag_list data, operands;

static const flag flags[] = {
    {"--verbose", NULL, "say more", .on = &verbose},
    {"--steps", "N", "how many", .integer = &steps, .min = 1, .max = 100},
    {"--rate", "R", "how fast", .real = &rate, .min = 0, .max = 1},
    {"--size", "small|large", "how big", .choice = &size},
    {"--out", "FILE", "where to", .text = &out},
    {"--data", "FILE", "what from", .list = &data},
    {0},
};
static const flag_command command = {"demo", "[FLAG]... FILE...", "Shows flags.", flags, &operands};

static char error[FLAG_ERROR_SIZE];

static flag_result parse(const flag_command *c, const char *line) {
    static char words[256];
    char *argv[32] = {"demo"};
    int argc = 1;
    snprintf(words, sizeof words, "%s", line);
    for (char *word = strtok(words, " "); word; word = strtok(NULL, " ")) argv[argc++] = word;
    return flags_parse(c, argc, argv, error);
}

START_TEST(reads_each_kind_of_flag) {
    const char *line = "x --verbose --steps 12 --rate=0.25 --size large --out - --data a --data=b - -- --help";
    for (int pass = 0; pass < 2; pass++) ck_assert_int_eq(parse(&command, line), FLAGS_OK);
    ck_assert(verbose && steps == 12 && rate == 0.25 && size == 1 && data.count == 2 && operands.count == 3);
    ck_assert_str_eq(out, "-");
    ck_assert_str_eq(data.items[1], "b");
    ck_assert_str_eq(operands.items[2], "--help");
}
END_TEST

static const char *const refusals[][2] = {
    {"--step 3", "unknown flag --step"},
    {"-v", "unknown flag -v"},
    {"--steps", "--steps needs a value"},
    {"--out --verbose", "--out needs a value"},
    {"--out=", "--out needs a value"},
    {"--verbose=1", "--verbose takes no value"},
    {"--steps 1.5", "--steps: got '1.5', wanted a whole number from 1 to 100"},
    {"--steps -3", "--steps: got '-3'"},
    {"--steps 99999999999999999999", "--steps: got"},
    {"--rate nan", "--rate: got 'nan'"},
    {"--rate 0,5", "--rate: got '0,5'"},
    {"--size smal", "--size: got 'smal', wanted one of small|large"},
    {"stray", "unexpected argument 'stray'"},
};

START_TEST(refuses_by_name) {
    flag_command without_operands = command;
    without_operands.operands = NULL;
    ck_assert_int_eq(parse(&without_operands, refusals[_i][0]), FLAGS_ERROR);
    ck_assert_msg(strstr(error, refusals[_i][1]), "%s", error);
}
END_TEST

START_TEST(help_shows_the_defaults) {
    steps = 7, rate = -1, size = 0;  // the tests before may have run in this process
    ck_assert_int_eq(parse(&command, "--steps 9 --wrong --help"), FLAGS_HELP);
    char *text = NULL;
    size_t length = 0;
    FILE *file = open_memstream(&text, &length);
    flags_print_help(&command, file);
    fclose(file);
    ck_assert(strstr(text, "usage: demo [FLAG]... FILE...") && strstr(text, "how many (default 7)\n"));
    ck_assert(strstr(text, "how fast\n") && strstr(text, "how big (default small)\n"));
    free(text);
}
END_TEST

void add_tests(void) {
    add_cpu_test(reads_each_kind_of_flag, 1);
    add_cpu_test(refuses_by_name, sizeof refusals / sizeof *refusals);
    add_cpu_test(help_shows_the_defaults, 1);
}
