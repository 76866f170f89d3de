// lm tokenize: a text's token ids.
#include "../cli/flags.h"
#include "../cli/input.h"
#include "../huggingface/tokenizer.h"
#include "commands.h"

static bool print_ids(sp_tensor *tokens) {
    const int32_t *ids = sp_data(tokens);
    if (sp_error()) return false;
    for (int64_t i = 0, count = sp_numel(tokens); i < count; i++) printf("%s%d", i ? " " : "", ids[i]);
    putchar('\n');
    return true;
}

int tokenize_command(int argc, char **argv) {
    const char *folder = NULL, *text = NULL, *encoding = NULL;
    const flag flags[] = {
        {"--model", "DIR", "a folder with tokenizer.json, or vocab.json and merges.txt", .text = &folder},
        {"--text", "FILE", "- for standard input", .text = &text},
        ENCODING_FLAG(&encoding),
        {0},
    };
    const flag_command command = {COMMAND_NAME("tokenize"), "--model DIR --text FILE [FLAG]...",
                                  "Prints the ids of the tokens that the other commands read from the file.", flags,
                                  NULL};
    int status = 0;
    if (!flags_read(&command, argc, argv, &status)) return status;
    if (!folder || !text) return flags_refuse(&command, folder ? "--text is needed" : "--model is needed");

    sp_scope scope = command_begin(DEVICE_CPU);
    vocabulary v;
    const bool ok = vocabulary_load(&v, folder) && print_ids(encode_file(&v, text, encoding));
    vocabulary_free(&v);
    return command_end(scope, command.name, ok);
}
