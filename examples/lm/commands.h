// Each command takes the arguments from its own name on, and returns the exit status.
#ifndef LM_COMMANDS_H
#define LM_COMMANDS_H

#include "../cli/command.h"

int generate_command(int argc, char **argv);
int train_command(int argc, char **argv);
int sparsify_command(int argc, char **argv);
int score_command(int argc, char **argv);
int tokenize_command(int argc, char **argv);

// The program is also built as gpt2, and its messages go by the name that it was called by.
extern bool called_as_gpt2;
#define COMMAND_NAME(command) (called_as_gpt2 ? "gpt2 " command : "lm " command)

#define MODEL_FLAG(folder) \
    { "--model", "DIR", "a Hugging Face folder, or one that this program saved", .text = (folder) }

#endif
