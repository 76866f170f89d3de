// gpt2 generate: continues a prompt token by token, with a key/value cache.
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "../cli/flags.h"
#include "../cli/input.h"
#include "../huggingface/files.h"
#include "../huggingface/tokenizer.h"
#include "commands.h"
#include "folder.h"

typedef struct {
    const char *model, *encoding;
    int64_t tokens, top_k, seed;
    double temperature;
    bool greedy;
    int device;
} options;

typedef struct {
    const language_model *lm;
    gpt2_cache cache;
    sp_tensor *tokens;  // [capacity]: the latest. The cache holds all but those that are new since the last draw.
    int64_t length;
} sequence;

static void append(sequence *s, sp_tensor *tokens) {
    const int64_t end = s->length + sp_numel(tokens);
    sp_copy_into(sp_slice(s->tokens, 0, s->length, end), tokens);
    s->length = end;
}

// Once the model's positions are used up, the newer half of the tokens moves to the first ones, and is read again.
static void drop_older_half(sequence *s) {
    sp_tensor *kept = sp_clone(sp_slice(s->tokens, 0, s->length - s->length / 2, s->length));
    for (int i = 0; i < s->lm->model.config.layers; i++) sp_cache_truncate(s->cache.layers[i], 0);
    s->length = 0;
    append(s, kept);
}

// logits [tokens] -> one token.
static sp_tensor *choose(sp_tensor *logits, const options *o) {
    if (!isfinite(sp_item(sp_max(logits, 0)))) return sp_fail("the logits are not finite: the weights are damaged");
    if (o->greedy) return sp_argmax(logits, 0);
    logits = sp_mul_scalar(logits, 1 / o->temperature);
    if (o->top_k == 0 || o->top_k >= sp_numel(logits)) return sp_sample(logits);
    sp_tensor *candidates = NULL, *best = sp_topk(logits, o->top_k, 0, &candidates);
    return sp_index_select(candidates, 0, sp_sample(best));
}

// Draws the next token and appends it. Returns -1 on an error.
static int32_t next_token(sequence *s, const options *o) {
    sp_scope scope = sp_scope_open();
    const gpt2 *model = &s->lm->model;
    sp_tensor *unread = sp_slice(s->tokens, 0, sp_cache_length(s->cache.layers[0]), s->length);
    sp_tensor *states = sp_select(gpt2_states(model, sp_unsqueeze(unread, 0), &s->cache), 0, 0);
    sp_tensor *logits = gpt2_logits(model, sp_select(states, 0, -1));
    // Either the model or its tokenizer may have more tokens than the other.
    logits = sp_slice(sp_slice(logits, 0, 0, model->config.vocabulary), 0, 0, s->lm->vocabulary.size);
    sp_tensor *next = choose(logits, o);
    if (s->length == sp_numel(s->tokens)) drop_older_half(s);
    append(s, next);
    const double id = sp_item(next);
    sp_scope_close(scope);
    return sp_error() ? -1 : (int32_t)id;
}

static bool generate(const language_model *lm, const char *prompt, const options *o) {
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
    sequence s = {lm, gpt2_cache_new(&lm->model, capacity), sp_empty(SP_SHAPE(capacity), SP_I32), 0};
    append(&s, start);
    if (sp_error()) return false;

    sp_seed((uint64_t)o->seed);
    fputs(prompt, stdout);
    for (int64_t i = 0; i < o->tokens && fflush(stdout) == 0; i++) {
        const int32_t id = next_token(&s, o);
        if (id < 0 || language_model_is_end_token(lm, id)) break;
        vocabulary_print(v, id, stdout);
    }
    putchar('\n');
    return true;
}

int generate_command(int argc, char **argv) {
    options o = {.tokens = 50, .top_k = 50, .temperature = 1};
    flag_list prompts;
    const flag flags[] = {
        {"--model", "DIR", "a Hugging Face folder, or one from 'gpt2 train'", .text = &o.model},
        {"--tokens", "N", "the most tokens to add; an end token ends the text sooner", .integer = &o.tokens,
         .max = 1e12},
        {"--greedy", NULL, "always take the likeliest token", .on = &o.greedy},
        {"--temperature", "T", "lower is more cautious", .real = &o.temperature, .min = 0.001, .max = 100},
        {"--top-k", "N", "draw among this many likeliest tokens; 0 for all", .integer = &o.top_k, .max = 1e9},
        {"--seed", "N", "for the draws", .integer = &o.seed, .max = MAX_SEED},
        ENCODING_FLAG(&o.encoding),
        DEVICE_FLAG(&o.device),
        {0},
    };
    const flag_command command = {"gpt2 generate", "--model DIR [FLAG]... PROMPT",
                                  "Prints the prompt (- for standard input) and its continuation.", flags, &prompts};
    int status = 0;
    if (!flags_read(&command, argc, argv, &status)) return status;
    if (!o.model) return flags_refuse(&command, "--model is needed");
    if (prompts.count != 1) return flags_refuse(&command, "give one PROMPT, in quotes if it has spaces");

    sp_scope scope = command_begin(o.device);
    sp_use_mixed_precision(false);  // in bf16 GPT-2's logits, which are near -100, would be rounded to halves
    language_model lm = {0};
    bool ok = !sp_error() && language_model_load(&lm, o.model);
    char *piped = ok && strcmp(prompts.items[0], "-") == 0 ? read_text("-", o.encoding).bytes : NULL;
    sp_use_grad(false);
    ok = ok && !sp_error() && generate(&lm, piped ? piped : prompts.items[0], &o);
    free(piped);
    language_model_free(&lm);
    return command_end(scope, command.name, ok);
}
