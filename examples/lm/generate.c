// lm generate: continues a prompt.
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "../cli/flags.h"
#include "../cli/input.h"
#include "../huggingface/files.h"
#include "../huggingface/tokenizer.h"
#include "commands.h"
#include "decoder.h"
#include "folder.h"

typedef struct {
    const char *model, *encoding;
    int64_t tokens, seed;
    sampling sampling;
    int device, bf16;
} options;

// Of the folder's wishes, only the end tokens and the penalty are followed, so the others that shape a text are named.
static void read_generation_config(const language_model *lm, options *o) {
    static const char *const unused[] = {"top_p",
                                         "min_p",
                                         "typical_p",
                                         "temperature",
                                         "top_k",
                                         "num_beams",
                                         "no_repeat_ngram_size",
                                         "min_new_tokens",
                                         "suppress_tokens",
                                         "bad_words_ids"};
    enum { SAMPLING_ONLY = 5 };  // the first ones
    const double penalty = json_number_value(json_object_get(lm->generation, "repetition_penalty"));
    if (o->sampling.repetition_penalty == 0) o->sampling.repetition_penalty = penalty > 0 ? penalty : 1;
    for (size_t i = o->sampling.greedy ? SAMPLING_ONLY : 0; i < sizeof unused / sizeof *unused; i++) {
        if (!json_is_set(lm->generation, unused[i])) continue;
        fprintf(stderr, "%s: warning: generation_config.json sets %s, but only the flags count\n", o->model, unused[i]);
    }
}

static bool generate(const language_model *lm, const char *prompt, options *o) {
    const vocabulary *v = &lm->vocabulary;
    const int32_t first = language_model_first_token(lm);
    if (!*prompt && first < 0) return sp_fail("the prompt is empty, and the model names no bos_token to start from");
    sp_tensor *start = *prompt ? encode_text(v, prompt, "prompt") : sp_full(SP_SHAPE(1), first, SP_I32);
    if (!language_model_check_tokens(lm, start, "prompt")) return false;
    const int64_t length = sp_numel(start), positions = lm->model.config.positions;
    if (length > positions) {
        return sp_fail("the prompt has %" PRId64 " tokens, but the model reads at most %" PRId64, length, positions);
    }
    const int64_t capacity = length + o->tokens < positions ? length + o->tokens : positions;
    // Either the model or its tokenizer may have more tokens than the other.
    o->sampling.choices = v->size;
    read_generation_config(lm, o);
    decoder d;
    if (!decoder_init(&d, &lm->model, o->sampling, start, capacity)) return false;

    sp_seed((uint64_t)o->seed);
    fputs(prompt, stdout);
    for (int64_t i = 0; i < o->tokens && fflush(stdout) == 0; i++) {
        const int32_t id = decoder_next(&d);
        if (id < 0 || language_model_is_end_token(lm, id)) break;
        vocabulary_print(v, id, stdout);
    }
    putchar('\n');
    return true;
}

int generate_command(int argc, char **argv) {
    options o = {.tokens = 50, .sampling = {.top_k = 50, .temperature = 1}};
    flag_list prompts;
    const flag flags[] = {
        MODEL_FLAG(&o.model),
        {"--tokens", "N", "the most tokens to add; an end token ends the text sooner", .integer = &o.tokens,
         .max = 1e12},
        {"--greedy", NULL, "always take the likeliest token", .on = &o.sampling.greedy},
        {"--temperature", "T", "lower is more cautious", .real = &o.sampling.temperature, .min = 0.001, .max = 100},
        {"--top-k", "N", "draw among this many likeliest tokens; 0 for all", .integer = &o.sampling.top_k, .max = 1e9},
        {"--repetition-penalty", "X", "above 1 avoids the text's tokens (default the folder's, or 1)",
         .real = &o.sampling.repetition_penalty, .min = 0.01, .max = 100},
        {"--seed", "N", "for the draws", .integer = &o.seed, .max = MAX_SEED},
        {"--precision", "f32|bf16", "bf16 holds the weights in half the memory", .choice = &o.bf16},
        ENCODING_FLAG(&o.encoding),
        DEVICE_FLAG(&o.device),
        {0},
    };
    const flag_command command = {COMMAND_NAME("generate"), "--model DIR [FLAG]... PROMPT",
                                  "Prints the prompt (- for standard input) and its continuation.", flags, &prompts};
    int status = 0;
    if (!flags_read(&command, argc, argv, &status)) return status;
    if (!o.model) return flags_refuse(&command, "--model is needed");
    if (prompts.count != 1) return flags_refuse(&command, "give one PROMPT, in quotes if it has spaces");

    sp_scope scope = command_begin(o.device);
    language_model lm = {0};
    bool ok = !sp_error() && language_model_load(&lm, o.model, o.bf16 ? SP_BF16 : SP_F32);
    char *piped = ok && strcmp(prompts.items[0], "-") == 0 ? read_text("-", o.encoding).bytes : NULL;
    ok = ok && !sp_error() && generate(&lm, piped ? piped : prompts.items[0], &o);
    free(piped);
    language_model_free(&lm);
    return command_end(scope, command.name, ok);
}
