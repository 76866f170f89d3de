// gpt2 score: a model's loss on a text, and if asked its logits.
#include <inttypes.h>
#include <math.h>

#include "../cli/flags.h"
#include "../cli/input.h"
#include "../huggingface/tokenizer.h"
#include "commands.h"
#include "folder.h"

// The summed cross-entropy of all tokens but the first. window: [N + 1]. `logits_path` may be NULL.
static double summed_loss(const gpt2 *model, sp_tensor *window, const char *logits_path) {
    sp_scope scope = sp_scope_open();
    sp_use_grad(false);
    sp_tensor *inputs = sp_unsqueeze(sp_slice(window, 0, 0, -1), 0), *targets = sp_slice(window, 0, 1, SP_END);
    sp_tensor *logits = sp_select(gpt2_logits(model, gpt2_states(model, inputs, NULL)), 0, 0);
    const double cost = sp_item(sp_cross_entropy(logits, targets)) * (double)sp_numel(targets);
    if (logits_path) {
        sp_archive *archive = sp_archive_new();
        sp_archive_add(archive, "logits", sp_slice(logits, 1, 0, model->config.vocabulary));
        sp_archive_save(archive, logits_path);
    }
    sp_scope_close(scope);
    return cost;
}

static bool score(const language_model *lm, const char *path, const char *encoding, const char *logits_path) {
    sp_tensor *tokens = language_model_check_tokens(lm, encode_file(&lm->vocabulary, path, encoding), input_name(path));
    const int64_t targets = sp_numel(tokens) - 1, positions = lm->model.config.positions;
    if (targets < 1) return sp_fail("%s: too short: scoring takes at least 2 tokens", path);
    if (logits_path && targets > positions) {
        return sp_fail("%s: it has %" PRId64 " tokens, but --logits takes at most %" PRId64, path, targets + 1,
                       positions + 1);
    }
    double cost = 0;
    for (int64_t start = 0; start < targets && !sp_error(); start += positions) {
        cost += summed_loss(&lm->model, sp_slice(tokens, 0, start, start + positions + 1), logits_path);
    }
    const double loss = cost / (double)targets;
    if (!isfinite(loss)) return sp_fail("the loss is not finite: the weights are damaged");
    printf("tokens %" PRId64 "  loss %.5f  perplexity %.2f\n", targets + 1, loss, exp(loss));
    return true;
}

int score_command(int argc, char **argv) {
    const char *folder = NULL, *text = NULL, *encoding = NULL, *logits = NULL;
    int device = DEVICE_AUTO;
    const flag flags[] = {
        {"--model", "DIR", "a Hugging Face folder, or one from 'gpt2 train'", .text = &folder},
        {"--text", "FILE", "- for standard input", .text = &text},
        ENCODING_FLAG(&encoding),
        {"--logits", "FILE", "also save the logits of a text that fits one window, as safetensors", .text = &logits},
        DEVICE_FLAG(&device),
        {0},
    };
    const flag_command command = {
        "gpt2 score", "--model DIR --text FILE [FLAG]...",
        "Prints the mean cross-entropy of each token after the first. A long text is read in\n"
        "windows that fill the model's positions and do not overlap.",
        flags, NULL};
    int status = 0;
    if (!flags_read(&command, argc, argv, &status)) return status;
    if (!folder || !text) return flags_refuse(&command, folder ? "--text is needed" : "--model is needed");

    sp_scope scope = command_begin(device);
    sp_use_mixed_precision(false);
    language_model lm = {0};
    output_list outputs = {0};
    const bool ok = outputs_add(&outputs, "--logits", logits, OUTPUT_SAVED) && outputs_check_input(&outputs, text) &&
                    language_model_check_source(&outputs, folder, NULL) && language_model_load(&lm, folder) &&
                    score(&lm, text, encoding, logits);
    language_model_free(&lm);
    return command_end(scope, command.name, ok);
}
