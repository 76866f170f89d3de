// The physics-informed network, run as a user runs it.
#include <stdlib.h>
#include <string.h>

#include "tests/support/shell.h"
#include "tests/support/support.h"

static const shell_case cases[] = {
    {"pinn --help", 0, "--seconds"},
    {"pinn --seconds 0", 2, "--seconds"},
    {"pinn --seconds 1 --steps 1", 2, "not both"},
    {"pinn --device cpu --steps 1 >/dev/full", 1, "cannot write to standard output"},
    {"pinn --out nowhere/u.svg", 1, "--out nowhere/u.svg: No such file"},
    {"pinn --device cpu --seconds 0.05 >log && tail -n 1 log && grep -c '<polyline' pinn.svg", 0, "\n8\n"},
};

START_TEST(pinn_command) { assert_shell_case(cases[_i]); }
END_TEST

// Keeping the initial wave for all time scores 0.59.
START_TEST(a_short_run_nears_the_exact_solution) {
    ck_assert_int_eq(shell_run("pinn --device cpu --steps 300 | tail -n 1"), 0);
    const char *start = "relative error ";
    ck_assert_msg(strncmp(shell_output, start, strlen(start)) == 0, "%s", shell_output);
    ck_assert_double_lt(strtod(shell_output + strlen(start), NULL), 0.45);
}
END_TEST

void add_tests(void) {
    add_cpu_test(pinn_command, sizeof cases / sizeof *cases);
    add_cpu_test(a_short_run_nears_the_exact_solution, 1);
}
