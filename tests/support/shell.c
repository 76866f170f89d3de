#include "tests/support/shell.h"

#include <check.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

char shell_output[SHELL_OUTPUT_SIZE];

int shell_run(const char *command) {
    char build[PATH_MAX], line[2 * PATH_MAX];
    const char *folder = getenv("SPOOL_BUILD");
    ck_assert_ptr_nonnull(realpath(folder ? folder : "build", build));
    snprintf(
        line, sizeof line,
        "PATH='%s':$PATH; export LC_ALL=C; ROOT=$PWD; d=$(mktemp -d) && cd $d && trap 'rm -r $d' EXIT && (%s) 2>&1",
        build, command);
    FILE *pipe = popen(line, "r");  // NOLINT(cert-env33-c)
    ck_assert_ptr_nonnull(pipe);
    shell_output[fread(shell_output, 1, sizeof shell_output - 1, pipe)] = '\0';
    const int status = pclose(pipe);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

void assert_shell_case(shell_case c) {
    const int status = shell_run(c.command);
    ck_assert_msg(status == c.status && strstr(shell_output, c.output), "%s\nexited with %d:\n%.2000s", c.command,
                  status, shell_output);
}
