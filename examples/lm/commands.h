// Each command takes the arguments from its own name on, and returns the exit status.
#ifndef GPT2_COMMANDS_H
#define GPT2_COMMANDS_H

#include "../cli/command.h"

int generate_command(int argc, char **argv);
int train_command(int argc, char **argv);
int score_command(int argc, char **argv);
int tokenize_command(int argc, char **argv);

#endif
