// Language models from Hugging Face folders: GPT-2 and the Llama family. To learn spool from it, read llama.c and
// model.c, and then decoder.c and train.c.
#include <string.h>

#include "commands.h"

bool called_as_gpt2;

int main(int argc, char **argv) {
    const subcommand commands[] = {
        {"generate", "continue a prompt", generate_command},
        {"train", "fine-tune a model on a text, or train a new one", train_command},
        {"sparsify", "train selectors, with which a model attends to few keys", sparsify_command},
        {"score", "measure how well a model predicts a text", score_command},
        {"tokenize", "print the token ids of a text", tokenize_command},
        {0},
    };
    const char *slash = strrchr(argv[0], '/');
    called_as_gpt2 = strcmp(slash ? slash + 1 : argv[0], "gpt2") == 0;
    return command_dispatch(called_as_gpt2 ? "gpt2" : "lm", commands, argc, argv);
}
