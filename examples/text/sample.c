// text sample: the flags and the output. The drawing itself is in sampler.c.
#include <string.h>
#include <unistd.h>

#include "../cli/flags.h"
#include "commands.h"
#include "corpus.h"
#include "sampler.h"

typedef struct {
    const char *weights, *prompt;
    int64_t tokens, seed;
    double temperature;
    bool greedy;
    int device;
} options;

static bool sample(const options *o) {
    model m;
    if (!model_load(&m, o->weights)) return false;
    sp_seed((uint64_t)o->seed);
    const char *prompt = o->prompt ? o->prompt : "\n";
    sampler s = sampler_new(&m, tensor_of_bytes((const unsigned char *)prompt, (int64_t)strlen(prompt)));
    if (o->prompt && !sp_error()) fputs(o->prompt, stdout);
    for (int64_t i = 0; i < o->tokens; i++) {
        const int byte = sampler_next(&s, o->greedy ? 0 : o->temperature);
        if (byte < 0 || putchar(byte) == EOF || fflush(stdout) == EOF) return false;
    }
    if (isatty(STDOUT_FILENO)) putchar('\n');
    return true;
}

int sample_command(int argc, char **argv) {
    options o = {.weights = "text.safetensors", .tokens = 500, .temperature = 0.8};
    const flag flags[] = {
        {"--weights", "FILE", "from 'text train'", .text = &o.weights},
        {"--prompt", "TEXT", "the text to continue; without one, the model starts a new line", .text = &o.prompt},
        {"--tokens", "N", "bytes to draw, past the context too", .integer = &o.tokens, .min = 1, .max = 1e12},
        {"--temperature", "T", "lower is more cautious", .real = &o.temperature, .min = 0.001, .max = 100},
        {"--greedy", NULL, "always take the likeliest byte, at any temperature", .on = &o.greedy},
        {"--seed", "N", "for the draws", .integer = &o.seed, .max = MAX_SEED},
        DEVICE_FLAG(&o.device),
        {0},
    };
    const flag_command command = {"text sample", "[FLAG]...", "Prints a prompt, and what a trained model adds to it.",
                                  flags, NULL};
    int status = 0;
    if (!flags_read(&command, argc, argv, &status)) return status;
    sp_scope scope = command_begin(o.device);
    return command_end(scope, command.name, !sp_error() && sample(&o));
}
