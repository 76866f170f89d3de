// GPT-2, from a Hugging Face folder or from random weights. To learn spool from it, read model.c, and then generate.c
// and train.c.
#include "commands.h"

int main(int argc, char **argv) {
    const subcommand commands[] = {
        {"generate", "continue a prompt", generate_command},
        {"train", "fine-tune a model on a text, or train a new one", train_command},
        {"score", "measure how well a model predicts a text", score_command},
        {"tokenize", "print the token ids of a text", tokenize_command},
        {0},
    };
    return command_dispatch("gpt2", commands, argc, argv);
}
