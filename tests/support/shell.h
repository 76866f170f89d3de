// Runs the example programs as a user does.
#ifndef SPOOL_TESTS_SUPPORT_SHELL_H
#define SPOOL_TESTS_SUPPORT_SHELL_H

enum { SHELL_OUTPUT_SIZE = 1 << 16 };
extern char shell_output[SHELL_OUTPUT_SIZE];

// Runs a shell command in an empty folder, with the programs on its path and the project's folder in $ROOT. Both of
// its streams go to `shell_output`. Returns the exit status.
int shell_run(const char *command);

typedef struct {
    const char *command;
    int status;
    const char *output;  // a text that the output holds
} shell_case;

void assert_shell_case(shell_case c);

#endif
