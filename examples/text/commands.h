// The program's commands.
#ifndef TEXT_COMMANDS_H
#define TEXT_COMMANDS_H

#include "../cli/command.h"

int train_command(int argc, char **argv);
int sample_command(int argc, char **argv);

#endif
