// build/gpt2, run as a user runs it, on a tiny model. gpt2_tiny.py made that, and the expected values, with
// transformers.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/support/printed.h"
#include "tests/support/scratch.h"
#include "tests/support/shell.h"
#include "tests/support/support.h"

#define TINY "tests/examples/gpt2/gpt2_tiny"
// Each command gets its own copy of the folder, as m.
#define COPY "cp -r \"$ROOT/" TINY "\" m && "
#define SHORT_TEXT "printf %%s \"Zoë's café isn't   in São Paulo\" | "

// ---- Numbers, on both devices ----

static const char *device(void) { return sp_device_name(sp_current_device()); }

static sp_tensor *stored(const char *path, const char *name) { return sp_archive_get(sp_archive_load(path), name); }

static sp_tensor *expected(const char *name) { return stored(TINY "/expected.safetensors", name); }

#define must_run(...) shell_must_run(COPY __VA_ARGS__)

static sp_tensor *printed_losses(void) { return printed_numbers("loss "); }

START_TEST(logits_match) {
    const char *path = scratch_path("logits");
    must_run(SHORT_TEXT "gpt2 score --device %s --model m --text - --logits '%s'", device(), path);
    assert_close(stored(path, "logits"), expected("logits"), 1e-5);
}
END_TEST

START_TEST(loss_over_several_windows_matches) {
    must_run("gpt2 score --device %s --model m --text m/sample.txt", device());
    assert_close(printed_losses(), sp_unsqueeze(expected("loss"), 0), 1e-5);
}
END_TEST

START_TEST(cached_generation_matches) {
    const char *ways[] = {"--greedy", "--top-k 1", "--top-k 0 --temperature 0.001"};
    must_run("gpt2 generate --device %s --model m %s --tokens 24 'The meaning of life is' | cmp - m/greedy.bin",
             device(), ways[_i]);
}
END_TEST

#define FINE_TUNE                                                                                                   \
    "gpt2 train --model m --text m/sample.txt --steps 10 --batch 2 --context 24 --in-order --every-step --lr 0.01 " \
    "--warmup 2 --weight-decay 0.1 --device %s "

START_TEST(fine_tuning_matches) {
    const char *path = scratch_path("logits");
    must_run(FINE_TUNE "--precision f32 --out new && " SHORT_TEXT "gpt2 score --model new --text - --logits '%s' >log",
             device(), path);
    assert_close(printed_losses(), expected("losses"), 1e-5);
    assert_close(sp_select(stored(path, "logits"), 0, -1), expected("trained_logits"), 1e-3);
}
END_TEST

START_TEST(mixed_precision_stays_near) {
    must_run(FINE_TUNE "--precision bf16 --out m", device());
    assert_close(printed_losses(), expected("losses"), 1e-2);
    ck_assert_double_gt(relative_error(printed_losses(), expected("losses")), 1e-5);
}
END_TEST

// ---- Other layouts of the weights ----

typedef enum { PREFIXED, WITH_HEAD, HEAD_ONLY, UNTIED_HEAD, INCOMPLETE, INTEGERS, NOT_FINITE, LAYOUTS } layout;

static const char *const REFUSALS[LAYOUTS] = {[UNTIED_HEAD] = "only a tied head",
                                              [INCOMPLETE] = "lacks the tensor ln_f.bias",
                                              [INTEGERS] = "ln_f.bias holds integers",
                                              [NOT_FINITE] = "not finite"};

static void save_in_layout(layout how, const char *path) {
    const sp_archive *original = sp_archive_load(TINY "/model.safetensors");
    sp_archive *changed = sp_archive_new();
    for (int i = 0; i < sp_archive_count(original); i++) {
        const char *name = sp_archive_name(original, i);
        sp_tensor *x = sp_archive_get(original, name);
        if (strcmp(name, "wte.weight") == 0) {
            if (how == WITH_HEAD || how == HEAD_ONLY) sp_archive_add(changed, "lm_head.weight", x);
            if (how == UNTIED_HEAD) sp_archive_add(changed, "lm_head.weight", sp_neg(x));
            if (how == HEAD_ONLY) continue;
        } else if (strcmp(name, "ln_f.bias") == 0) {
            if (how == INCOMPLETE) continue;
            if (how == INTEGERS) x = sp_cast(x, SP_I32);
            if (how == NOT_FINITE) x = sp_div(x, sp_number(0));
        }
        char full_name[64];
        snprintf(full_name, sizeof full_name, "%s%s", how <= HEAD_ONLY ? "transformer." : "", name);
        sp_archive_add(changed, full_name, x);
    }
    ck_assert_msg(sp_archive_save(changed, path), "%s", sp_error());
}

START_TEST(layout_loads_or_is_refused) {
    const char *path = scratch_path("weights");
    save_in_layout(_i, path);
    char command[1024];
    snprintf(command, sizeof command,
             COPY
             "cp '%s' m/model.safetensors && gpt2 generate --device cpu --model m --greedy --tokens 24 "
             "'The meaning of life is' >out && cmp out m/greedy.bin",
             path);
    assert_shell_case((shell_case){command, REFUSALS[_i] != NULL, REFUSALS[_i] ? REFUSALS[_i] : ""});
}
END_TEST

// ---- The command line ----

#define TOKENIZE "gpt2 tokenize --model m --text "
#define SAME_IDS(file) TOKENIZE file " | cmp - m/sample.ids"
#define TWO_FILES COPY "rm m/tokenizer.json && "
#define EDIT(file, change) "sed -i '" change "' m/" file " && "
#define WRITE(name, json) "echo '" json "' >m/" name ".json && "
#define PAD_TOKEN WRITE("special_tokens_map", "{\"pad_token\": \"<pad>\"}")
#define GENERATE "gpt2 generate --device cpu --model m "
#define TRAIN "gpt2 train --device cpu --text m/sample.txt --steps 2 "
#define NEW "--blocks 1 --hidden 8 --positions 16 "

static const shell_case cases[] = {
    {"gpt2 --help", 0, "tokenize"},
    {"gpt2 generate --help", 0, "--top-k"},
    {"gpt2 train --help", 0, "--in-order"},
    {"gpt2 generate hello", 2, "--model is needed"},
    {GENERATE "two words", 2, "one PROMPT"},
    {"gpt2 score --model m", 2, "--text is needed"},
    {TRAIN, 2, "--out is needed"},
    {TRAIN "--out o --seconds 1", 2, "not both"},
    {TRAIN "--out o --model m --blocks 2", 2, "do not go with --model"},
    {TRAIN "--out o --hidden 10 --heads 3", 2, "multiple of --heads"},

    // Texts
    {COPY SAME_IDS("m/sample.txt"), 0, ""},
    {TWO_FILES SAME_IDS("- <m/sample.txt"), 0, ""},
    {COPY "(printf '\\357\\273\\277'; sed '$!s/$/\\r/' m/sample.txt) >t && " SAME_IDS("t"), 0, ""},
    {COPY "iconv -f UTF-8 -t UTF-16 m/sample.txt >t && " SAME_IDS("t"), 0, ""},
    {COPY "iconv -f UTF-8 -t GB18030 m/sample.txt >t && " SAME_IDS("t --encoding GB18030"), 0, ""},
    {COPY "printf 'a\\340' | " GENERATE "--tokens 0 --encoding CP1258 -", 0, "aà\n"},
    {COPY "printf 'a\\0b\\0' >t && gpt2 score --model m --text t --encoding UTF-16LE && " TRAIN
          "--model m --out o --text t --encoding UTF-16LE",
     0, "on 2 tokens"},
    {COPY "printf 'a\\0b' | " TOKENIZE "-", 1, "not text"},
    {COPY "printf '\\n\\ncaf\\351 \\355\\240\\200 \\360\\237' | " TOKENIZE "-", 0,
     "<stdin>:3: warning: the byte 0xE9 is not UTF-8 (6 such"},
    {COPY "head -c 400000 /dev/zero | tr '\\0' a | " TOKENIZE "- | wc -w", 0, "50000\n"},
    {COPY TOKENIZE "missing", 1, "missing: No such file"},
    {COPY "printf a | gpt2 score --model m --text -", 1, "too short"},
    {COPY "gpt2 score --model m --text m/sample.txt --logits l", 1, "--logits takes at most 49"},

    // Tokenizers
    {TWO_FILES EDIT("merges.txt", "s/$/\\r/; 1s/^/\\xEF\\xBB\\xBF/") SAME_IDS("m/sample.txt"), 0, ""},
    {TWO_FILES EDIT("vocab.json", "s/\"!\":1,/&\"zz\":900,/") GENERATE "a", 1, "the tokenizer has 901 tokens"},
    {TWO_FILES EDIT("vocab.json", "s/\"!\":1,/&\"zz\":1,/") GENERATE "a", 1, "both have the id 1"},
    {TWO_FILES EDIT("vocab.json", "s/\"!\":1,/&\"zz\":16000000,/") GENERATE "a", 1, "but there are only 315 tokens"},
    {TWO_FILES WRITE("added_tokens", "{\"<pad>\": 900}") "printf '<pad>' | " TOKENIZE "-", 0,
     "'<pad>' is listed with the id 900, but gets 313, as in transformers\n313\n"},
    // A token that the model has no row for does no harm until a text holds it.
    {COPY PAD_TOKEN GENERATE "--greedy --tokens 24 'The meaning of life is' | cmp - m/greedy.bin", 0, ""},
    {COPY PAD_TOKEN GENERATE "'a<pad>'", 1, "prompt: it holds the token '<pad>', whose id is 313, but vocab_size"},
    {COPY PAD_TOKEN TRAIN NEW "--tokenizer m --out o && grep vocab_size o/config.json", 0, ": 313,"},
    {COPY PAD_TOKEN "echo '<pad>' >>m/sample.txt && " TRAIN NEW
                    "--tokenizer m --out o && grep vocab_size o/config.json",
     0, ": 314,"},
    {COPY "truncate -s 100000001 m/tokenizer.json && " GENERATE "a", 1, "past the limit of 100 MB"},
    {TWO_FILES EDIT("merges.txt", "20,$d") GENERATE "a", 1, "m/merges.txt: truncated"},
    {TWO_FILES EDIT("merges.txt", "3s/ //") GENERATE "a", 1, "m/merges.txt:3: wanted two tokens"},
    {TWO_FILES EDIT("merges.txt", "3s/ / zz/") GENERATE "a", 1, "m/merges.txt: merge 2, \"Ġ zzĠ\", does not join"},
    {TWO_FILES EDIT("vocab.json", "s/\"!\":1,//") GENERATE "a", 1, "no token stands for the byte 0x21"},
    {TWO_FILES "rm m/merges.txt && " GENERATE "a", 1, "m/merges.txt: No such file"},
    {TWO_FILES "rm m/vocab.json && " GENERATE "a", 1, "no tokenizer"},
    {COPY "truncate -s 999 m/tokenizer.json && " GENERATE "a", 1, "m/tokenizer.json:1: invalid or truncated JSON"},
    {COPY EDIT("tokenizer.json", "s/ByteLevel/Metaspace/") GENERATE "a", 1, "not a byte-level BPE"},
    {COPY WRITE("tokenizer_config", "{\"added_tokens_decoder\": {\"313\": {}}}") GENERATE "a", 1,
     "an added token has no text"},
    {COPY "echo '{\"add_prefix_space\": true}' >m/tokenizer_config.json && " GENERATE "a", 1,
     "add_prefix_space is set"},
    {COPY
     "echo '{\"model_max_length\": 1000000000000000019884624838656, \"stride\": 2}' >m/tokenizer_config.json && " TRAIN
     "--model m --out o >log && xargs <o/tokenizer_config.json",
     0, "{ model_max_length: 1e30, stride: 2, "},

    // Folders
    {GENERATE "a", 1, "m: No such file"},
    {"touch m; " GENERATE "a", 1, "wanted the folder"},
    {"mkdir m; " GENERATE "a", 1, "m/config.json: No such file"},
    {COPY "mv m/model.safetensors m/pytorch_model.bin && " GENERATE "a", 1, "in pytorch_model.bin"},
    {COPY "truncate -s 9999 m/model.safetensors && " GENERATE "a", 1, "m/model.safetensors: "},
    {COPY EDIT("config.json", "s/gpt2/bert/") GENERATE "a", 1, "model_type is \"bert\""},
    {COPY EDIT("config.json", "1s/$/\"activation_function\": \"relu\",/") GENERATE "a", 1,
     "activation_function is \"relu\""},
    {COPY EDIT("config.json", "1s/$/\"scale_attn_weights\": false,/") GENERATE "a", 1, "scale_attn_weights is false"},
    {COPY EDIT("config.json", "/n_head/s/3/5/") GENERATE "a", 1, "n_head is 5; wanted a divisor"},
    {COPY EDIT("config.json", "/n_head/s/3/0/") GENERATE "a", 1, "n_head is 0; wanted a whole number"},
    {COPY EDIT("config.json", "/n_embd/s/12/60000/") GENERATE "a", 1, "but config.json makes it"},
    {COPY EDIT("config.json", "/n_layer/s/2/1/") GENERATE "a", 1, "no place for the tensor h.1."},
    {COPY EDIT("config.json", "/n_layer/s/2/3/") GENERATE "a", 1, "lacks the tensor h.2."},

    // Generating
    {COPY "printf 'The meaning of life is' | " GENERATE "--greedy --tokens 24 - | cmp - m/greedy.bin", 0, ""},
    {COPY GENERATE "--seed 1 '' >a && " GENERATE "--seed 1 '' | cmp - a && ! " GENERATE "--seed 2 '' | cmp - a", 0,
     "differ"},
    {COPY GENERATE
     "--greedy --tokens 200 'The meaning of life is' >a && cmp -n 55 a m/greedy.bin && test $(wc -c <a) -gt 222",
     0, ""},
    {COPY GENERATE "- <m/sample.txt", 1, "the model reads at most 48"},
    {COPY GENERATE "a >/dev/full", 1, "cannot write"},

    // Training
    {COPY TRAIN "--model m --out o --context 49", 1, "the model reads at most 48"},
    {COPY "echo abc >m/sample.txt && " TRAIN "--model m --out o --context 9", 1, "too short for --context 9"},
    {COPY TRAIN "--model m --out nowhere/o", 1, "--out nowhere/o: No such file"},
    {COPY TRAIN "--model m --out m/config.json", 1, "Not a directory"},
    {COPY TRAIN "--model m --out a && " TRAIN "--model m --out b/ && diff -r a b && ls -A a | xargs", 0,
     "config.json model.safetensors run.safetensors tokenizer.json tokenizer_config.json\n"},
    {COPY TRAIN "--model m --out o && " TRAIN "--model m --out o --save-every 0 && " TRAIN
                "--model m --out o --resume o",
     1, "o/run.safetensors: No such file"},
    {COPY TRAIN "--model m --out o --save-every 0 --stop-at 1 && " TRAIN
                "--model m --out o --save-every 0 --resume o && ls o | xargs",
     0, "\nconfig.json model.safetensors tokenizer.json"},
    // An earlier model's end tokens do not outlast it.
    {COPY "cp -r m o && echo {} >o/generation_config.json && " TRAIN "--model m --out o && ! ls o/generation*", 0,
     "No such file"},
    {COPY TRAIN NEW "--tokenizer m --out o && rm -r m/*.json && cp o/* m && " SAME_IDS("m/sample.txt"), 0, ""},
    // The count is that of the same model in transformers: the padding is left out.
    {COPY TRAIN NEW "--out o", 0, "training 403072 parameters"},
    {"for i in 1 2 3 4 5 6; do printf 'naïve 🙂<|endoftext|>'; done | gpt2 train --device cpu --text - --out m "
     "--blocks 1 "
     "--hidden 32 --positions 16 --vocabulary 1 --steps 80 --lr 0.01 >log && " GENERATE "--greedy na",
     0, "naïve 🙂\n"},
    // A disk that fills up at the last file leaves the folder as it was.
    {COPY "cp -r m before && trap '' XFSZ && ulimit -f 40 && ! " TRAIN "--model m --out m && diff -r before m", 0,
     "File too large"},
    {COPY "trap '' XFSZ && ulimit -f 1 && ! " TRAIN "--model m --out o && test ! -e o", 0, "File too large"},
};

START_TEST(gpt2_command) { assert_shell_case(cases[_i]); }
END_TEST

// ---- Added tokens and end tokens. The expected values are those of transformers 5.17. ----

static const struct {
    const char *files, *text, *ids;
} added[] = {
    // Any class but GPT-2's keeps the tokens of tokenizer.json beside those of the settings.
    {EDIT("tokenizer.json", "s/\"added_tokens\":\\[/&{\"id\":313,\"content\":\"<q>\"},/")
         WRITE("tokenizer_config",
               "{\"tokenizer_class\": \"PreTrainedTokenizerFast\", \"added_tokens_decoder\": {\"314\": {\"content\": "
               "\"<p>\"}}}"),
     "<p><q>", "314 313"},
    {WRITE("tokenizer_config", "{\"added_tokens_decoder\": {\"313\": {\"content\": \"<pad>\"}}}"),
     "a<pad>b<|endoftext|>", "65 313 66 0"},
    {WRITE("tokenizer_config",
           "{\"added_tokens_decoder\": {\"313\": {\"content\": \"<m>\", \"lstrip\": true}, \"314\": {\"content\": "
           "\"<r>\", \"rstrip\": true}}}"),
     "a \u3000<m> b <r>\t <m><r> c", "65 313 295 221 314 313 314 67"},
    {WRITE("tokenizer_config", "{\"added_tokens_decoder\": {\"313\": {\"content\": \"cat\", \"single_word\": true}}}"),
     "cat cats écat _cat -cat.", "313 296 65 84 83 221 289 67 65 84 221 63 67 65 84 221 13 313 14"},
    {WRITE("tokenizer_config",
           "{\"added_tokens_decoder\": {\"313\": {\"content\": \"<ab\", \"normalized\": true}, \"314\": {\"content\": "
           "\"b>\", \"normalized\": false}}}"),
     "<ab> <ab", "28 65 314 221 313"},
    {WRITE("tokenizer_config",
           "{\"split_special_tokens\": true, \"added_tokens_decoder\": {\"313\": {\"content\": \"<p>\"}}}"),
     "<|endoftext|><p>", "268 312 286 313"},
    {WRITE("tokenizer_config",
           "{\"mask_token\": \"<m>\", \"additional_special_tokens\": [\"<x>\"], \"image_token\": \"<i>\", "
           "\"pad_token\": \"<p>\"}"),
     "<m><x><i><p>", "314 316 315 313"},
    {WRITE("tokenizer_config", "{\"pad_token\": \"<a>\"}")
         WRITE("special_tokens_map", "{\"pad_token\": {\"content\": \"<b>\", \"lstrip\": true}}"),
     "<a> <b>", "28 65 30 313"},
    {WRITE("tokenizer_config", "{\"added_tokens_decoder\": {}}") WRITE("special_tokens_map", "{\"pad_token\": \"<b>\"}")
         WRITE("added_tokens", "{\"<c>\": 313}"),
     "<b><c>", "28 66 30 28 67 30"},
    {WRITE("added_tokens", "{\"<ab>\": 313, \"語\": 315, \"<a\": 314, \"<abc\": 316}"), "<ab><a<abc語<a!",
     "313 314 316 315 314 1"},
};

START_TEST(added_tokens_count_before_and_after_a_save) {
    must_run("%s printf '%s' >t && " TOKENIZE "t 2>&1 && " TRAIN
             "--model m --out o --text m/merges.txt >log && "
             "gpt2 tokenize --model o --text t",
             added[_i].files, added[_i].text);
    char twice[256];
    snprintf(twice, sizeof twice, "%s\n%s\n", added[_i].ids, added[_i].ids);
    ck_assert_str_eq(shell_output, twice);
}
END_TEST

// The model's likeliest token after "the" is >, whose id is 30.
#define END_IN_CONFIG(ids) EDIT("config.json", "/eos_token_id/s/0/" ids "/")
static const struct {
    const char *files;
    bool ends;
} end_tokens[] = {
    {"", false},
    {END_IN_CONFIG("30"), true},
    {END_IN_CONFIG("[0, 30]"), true},
    {WRITE("generation_config", "{\"eos_token_id\": [30]}"), true},
    {END_IN_CONFIG("30") WRITE("generation_config", "{\"eos_token_id\": 0}"), false},
    {END_IN_CONFIG("30") WRITE("generation_config", "{}"), false},
    {WRITE("tokenizer_config", "{\"eos_token\": \">\"}"), false},
};

START_TEST(end_tokens_count_before_and_after_a_save) {
    must_run("%s" TRAIN "--model m --out o --lr 1e-9 >log && for folder in m o; do " GENERATE
             "--model $folder --greedy --tokens 1 the; done",
             end_tokens[_i].files);
    ck_assert_str_eq(shell_output, end_tokens[_i].ends ? "the\nthe\n" : "the>\nthe>\n");
}
END_TEST

void add_tests(void) {
    add_device_test(logits_match, 1);
    add_device_test(loss_over_several_windows_matches, 1);
    add_device_test(cached_generation_matches, 3);
    add_device_test(fine_tuning_matches, 1);
    add_cpu_and_cuda_test(mixed_precision_stays_near, 1);
    add_cpu_test(layout_loads_or_is_refused, LAYOUTS);
    add_cpu_test(added_tokens_count_before_and_after_a_save, sizeof added / sizeof *added);
    add_cpu_test(end_tokens_count_before_and_after_a_save, sizeof end_tokens / sizeof *end_tokens);
    add_cpu_test(gpt2_command, sizeof cases / sizeof *cases);
}
