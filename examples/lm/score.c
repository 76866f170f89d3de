// lm score: a model's loss on a text, and if asked its logits.
#include <inttypes.h>
#include <math.h>

#include "../cli/flags.h"
#include "../cli/input.h"
#include "../huggingface/tokenizer.h"
#include "commands.h"
#include "folder.h"

typedef struct {
    const char *model, *text, *encoding, *logits;
    int64_t context;
    int attention, device;
} options;

static void save_logits(const model *m, sp_tensor *tokens, const options *o) {
    sp_use_grad(false);
    sp_tensor *states =
        model_states(m, sp_unsqueeze(sp_slice(tokens, 0, 0, -1), 0), (pass){.attention = o->attention}, NULL);
    sp_archive *archive = sp_archive_new();
    sp_archive_add(archive, "logits", model_logits(m, sp_select(states, 0, 0)));
    sp_archive_save(archive, o->logits);
}

static bool score(const language_model *lm, const options *o) {
    if (o->attention == ATTEND_WINDOW && !lm->model.selectors)
        return sp_fail("--attention window: it has as many keys as the selectors choose, but %s has none", o->model);
    const int64_t context = o->context ? o->context : lm->model.config.positions;
    if (!language_model_check_context(lm, context)) return false;
    sp_tensor *tokens = encode_file(&lm->vocabulary, o->text, o->encoding);
    const int64_t count = sp_numel(language_model_check_tokens(lm, tokens, input_name(o->text)));
    if (count < 2) return sp_fail("%s: too short: scoring takes at least 2 tokens", input_name(o->text));
    if (o->logits && count > context + 1)
        return sp_fail("%s: it has %" PRId64 " tokens, but --logits takes at most %" PRId64, input_name(o->text), count,
                       context + 1);

    const double loss = language_model_loss(lm, tokens, context, o->attention);
    if (o->logits) save_logits(&lm->model, tokens, o);
    if (!sp_error()) printf("tokens %" PRId64 "  loss %.5f  perplexity %.2f\n", count, loss, exp(loss));
    return !sp_error();
}

int score_command(int argc, char **argv) {
    options o = {0};
    const flag flags[] = {
        MODEL_FLAG(&o.model),
        {"--text", "FILE", "- for standard input", .text = &o.text},
        ENCODING_FLAG(&o.encoding),
        {"--context", "N", "tokens in a window (default all of the model's positions)", .integer = &o.context, .min = 1,
         .max = 1 << 24},
        {"--attention", "auto|dense|window", "auto uses the model's selectors, if it has some", .choice = &o.attention},
        {"--logits", "FILE", "also save the logits of a text that fits one window, as safetensors", .text = &o.logits},
        DEVICE_FLAG(&o.device),
        {0},
    };
    const flag_command command = {
        COMMAND_NAME("score"), "--model DIR --text FILE [FLAG]...",
        "Prints the mean cross-entropy of each token after the first. A long text is read in\n"
        "windows that do not overlap.",
        flags, NULL};
    int status = 0;
    if (!flags_read(&command, argc, argv, &status)) return status;
    if (!o.model || !o.text) return flags_refuse(&command, o.model ? "--text is needed" : "--model is needed");

    sp_scope scope = command_begin(o.device);
    sp_use_mixed_precision(false);
    language_model lm = {0};
    output_list outputs = {0};
    const bool ok = outputs_add(&outputs, "--logits", o.logits, OUTPUT_SAVED) &&
                    outputs_check_input(&outputs, o.text) && language_model_check_source(&outputs, o.model, NULL) &&
                    language_model_load(&lm, o.model, SP_F32) && score(&lm, &o);
    language_model_free(&lm);
    return command_end(scope, command.name, ok);
}
