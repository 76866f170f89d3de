// The program's commands.
#ifndef SUDOKU_COMMANDS_H
#define SUDOKU_COMMANDS_H

#include "../cli/command.h"

// Each takes the arguments from its own name on, and returns the exit status.
int train_command(int argc, char **argv);
int solve_command(int argc, char **argv);
int list_command(int argc, char **argv);

#endif
