// build/lm, run as a user runs it, on tiny models of the Llama family. tiny.py made those, and the expected values,
// with transformers.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/support/printed.h"
#include "tests/support/scratch.h"
#include "tests/support/shell.h"
#include "tests/support/support.h"

#define TINY "tests/examples/lm/tiny"
// Each command gets its own copy of the fixtures, with "llama" as m.
#define COPY "cp -r \"$ROOT/" TINY "\"/* . && cp -r llama m && "
#define SELECTORS(name) "cp " name ".safetensors m/selectors.safetensors && "
#define SHORT_TEXT "printf %%s \"Zoë's café isn't   in São Paulo, and we've paid 12,345.67 for it\" | "
#define TEN_STEPS "--steps 10 --context 24 --in-order --every-step --lr 0.01 --warmup 2 --weight-decay 0.1 "
#define TRAIN_ON "lm train --precision f32 --device %s --out o "

#define must_run(...) shell_must_run(COPY __VA_ARGS__)

static const char *const MODELS[] = {"llama", "biased", "qwen2"};
static const char *const VARIANTS[] = {"linear", "llama3", "yarn", "yarn_tuned", "yarn_scaled", "mistral"};
static const char *const SELECTIONS[] = {"tokens", "blocks"};
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

static const char *device(void) { return sp_device_name(sp_current_device()); }

static sp_tensor *stored(const char *path, const char *name) { return sp_archive_get(sp_archive_load(path), name); }

static sp_tensor *expected(const char *name, const char *suffix) {
    char key[64];
    snprintf(key, sizeof key, "%s%s", name, suffix);
    return stored(TINY "/expected.safetensors", key);
}

// Those of the last token. The format of `setup` takes the name.
static void assert_logits(const char *setup, const char *name, const char *flags, const char *wanted) {
    const char *path = scratch_path("logits");
    char commands[256];
    snprintf(commands, sizeof commands, setup, name);
    must_run("%s && " SHORT_TEXT "lm score --device %s --model m --text - --logits '%s' %s", commands, device(), path,
             flags);
    assert_close(sp_select(stored(path, "logits"), 0, -1), expected(wanted, ""), 2e-5);
}

// ---- The architecture ----

START_TEST(model_matches) {
    const char *name = MODELS[_i];
    assert_logits("rm -r m && mv %s m", name, "", name);
    must_run("lm tokenize --model %s --text sample.txt | cmp - %s.ids", name, name);
    must_run("lm generate --device %s --model %s --greedy --tokens 24 'The meaning of life is' | cmp - %s.greedy",
             device(), name, name);
}
END_TEST

START_TEST(variant_matches) { assert_logits("cp %s.json m/config.json", VARIANTS[_i], "", VARIANTS[_i]); }
END_TEST

START_TEST(fine_tuning_matches) {
    must_run(TRAIN_ON TEN_STEPS "--batch 2 --model %s --text sample.txt %s", device(), MODELS[_i],
             _i == 1 ? "--recompute" : "");
    assert_close(printed_numbers("loss "), expected(MODELS[_i], ".losses"), 2e-5);
}
END_TEST

// The documents fill 4 rows, so each step has them all.
START_TEST(packed_documents_are_trained_as_if_alone) {
    must_run(TRAIN_ON TEN_STEPS "--batch 4 --model m --text documents.txt --pack %s", device(),
             _i ? "--recompute" : "");
    ck_assert_msg(strstr(shell_output, "fill 4 rows"), "%s", shell_output);
    assert_close(printed_numbers("loss "), expected("packed", ".losses"), 2e-5);
}
END_TEST

// A model that has learnt one sentence by heart leaves bf16 no room to choose otherwise.
START_TEST(bf16_weights_give_the_same_text) {
    must_run(
        "for i in 1 2 3 4 5 6; do printf 'a quick brown fox jumps<|endoftext|>'; done >t && lm train --device cpu "
        "--model biased "
        "--text t --out o --steps 60 --lr 0.03 --context 24 --batch 2 >log && lm generate --device %s --model o "
        "--precision bf16 --greedy --tokens 12 'a quick'",
        device());
    ck_assert_msg(strstr(shell_output, "a quick brown fox"), "%s", shell_output);
}
END_TEST

// ---- Adapters ----

// The text is one window, so the loss of step 4 is that of the model as saved after step 3.
START_TEST(adapters_alone_train_and_are_merged) {
    const char *folder = scratch_path("adapted");
    must_run(
        "printf 'The meaning of life is' >t && f='--device %s --precision f32 --model m --text t --lora 2 --steps 4 "
        "--lr 0.1 "
        "--warmup 0 --every-step' && lm train $f --out '%s' --stop-at 3 && lm score --device cpu --model '%s' --text t "
        "&& "
        "lm train $f --out o --resume '%s'",
        device(), folder, folder, folder);
    sp_tensor *losses = printed_numbers("loss ");
    ck_assert_int_eq(sp_numel(losses), 5);
    ck_assert_double_lt(sp_item(sp_select(losses, 0, 3)), sp_item(sp_select(losses, 0, 0)) - 0.3);
    assert_close(sp_select(losses, 0, 3), sp_select(losses, 0, 4), 1e-5);

    char path[1024];
    snprintf(path, sizeof path, "%s/model.safetensors", folder);
    const sp_archive *before = sp_archive_load(TINY "/llama/model.safetensors"), *after = sp_archive_load(path);
    ck_assert_int_eq(sp_archive_count(after), sp_archive_count(before));
    for (int i = 0; i < sp_archive_count(before); i++) {
        const char *name = sp_archive_name(before, i);
        const bool changed = relative_error(sp_archive_get(after, name), sp_archive_get(before, name)) > 0;
        ck_assert_msg(changed == (strstr(name, "_proj") != NULL), "%s", name);
    }
}
END_TEST

// ---- Selectors ----

START_TEST(selection_matches) {
    const char *name = SELECTIONS[_i];
    assert_logits(SELECTORS("%s") "true", name, "", name);
    assert_logits(SELECTORS("%s") "true", name, "--attention dense", "llama");
    if (_i == 0) assert_logits(SELECTORS("%s") "true", name, "--attention window", "window");
    must_run(
        SELECTORS(
            "%s") "lm generate --device %s --model m --greedy --tokens 24 'The meaning of life is' | cmp - %s.greedy",
        name, device(), name);
}
END_TEST

// A GPU draws several tokens ahead, which must stop where the positions are used up. The model has 64.
START_TEST(a_text_past_the_positions_is_that_of_the_cpu) {
    must_run(SELECTORS("blocks") "rm m/generation_config.json && for d in cpu %s; do lm generate --device $d --model m --greedy "
             "--tokens 101 a >$d; done && cmp cpu %s && test $(wc -c <cpu) -gt 100", device(), device());
}
END_TEST

#define SPARSIFY "lm sparsify --model m --text sample.txt --context 48 --held-out-tokens 97 "

// The text has 77 tokens, so every step is on the same window.
START_TEST(selectors_learn_and_are_saved) {
    must_run(SPARSIFY
             "--text documents.txt --held-out-tokens 29 --device %s --out o --topk 16 --key-block %d --steps 12 "
             "--every-step "
             ">log && grep ^step log | "
             "sed -n '1p;$p' && for a in dense auto window; do lm score --device cpu --model o --text sample.txt "
             "--context 48 "
             "--attention $a >$a; done && ! cmp -s dense auto && ! cmp -s window auto && "
             "lm score --device cpu --model m --text sample.txt --context 48 | cmp - dense && grep -c perplexity log",
             device(), _i ? 4 : 1);
    ck_assert_msg(strstr(shell_output, "\n3\n"), "%s", shell_output);
    sp_tensor *losses = printed_numbers("loss ");
    ck_assert_double_lt(sp_item(sp_select(losses, 0, 1)), sp_item(sp_select(losses, 0, 0)));
}
END_TEST

// The held-out half of the text is the same as a file that `score` reads.
START_TEST(sparsify_reports_the_held_out_perplexities) {
    must_run(
        "rm -r m && mv biased m && cat sample.txt sample.txt >t && printf '<|endoftext|>' | cat - sample.txt >held && "
        "cat held >>t && lm sparsify --device %s --model m --text t --context 48 --topk 16 --steps 1 --out o "
        "--held-out-tokens $(lm tokenize --model m --text held | wc -w) && for a in dense auto window; do "
        "lm score --device %s --model o --text held --context 48 --attention $a; done",
        device(), device());
    sp_tensor *perplexities = printed_numbers("perplexity ");
    assert_close(sp_slice(perplexities, 0, 0, 3), sp_slice(perplexities, 0, 3, SP_END), 1e-4);
}
END_TEST

// Both change, and recomputation changes nothing.
START_TEST(model_and_selectors_train_together) {
    must_run(SELECTORS("%s") "for r in '' --recompute; do " TRAIN_ON
                             "--model m --text sample.txt --steps 3 --lr 0.01 "
                             "--weight-decay 0 --batch 2 --context 30 --every-step %s $r; done && "
                             "lm train --device cpu --model m --text sample.txt --steps 1 --lora 1 --out same >log && "
                             "! cmp -s o/selectors.safetensors same/selectors.safetensors",
             SELECTIONS[_i % 2], device(), _i / 2 ? "--pack" : "");
    sp_tensor *losses = printed_numbers("loss ");
    assert_close(sp_slice(losses, 0, 0, 3), sp_slice(losses, 0, 3, SP_END), 1e-5);
}
END_TEST

// ---- The command line ----

#define GENERATE "lm generate --device cpu --model m "
#define TRAIN "lm train --device cpu --model m --text sample.txt --steps 1 --context 8 "
#define SPARSIFY_CPU SPARSIFY "--device cpu --topk 16 --steps 2 "
#define EDIT(file, change) "sed -i '" change "' m/" file " && "
// Of two fields with one name, the later counts.
#define WITH(fields) COPY EDIT("config.json", "$s/}/, " fields "}/") GENERATE "a"
#define WITH_FILE(name, fields) COPY "echo '{" fields "}' >m/" name ".json && " GENERATE "a"
#define TOKENIZER(change) COPY EDIT("tokenizer.json", change) GENERATE "a"

static const shell_case cases[] = {
    {"lm --help", 0, "usage: lm COMMAND"},
    {"lm sparsify --help", 0, "--key-block"},

    // Configs
    {WITH("\"model_type\": \"gemma\""), 1, "model_type is \"gemma\""},
    {WITH("\"hidden_act\": \"gelu\""), 1, "hidden_act is \"gelu\""},
    {WITH("\"rope_scaling\": {\"type\": \"dynamic\", \"factor\": 2}"), 1, "type is \"dynamic\"; wanted the rotary"},
    {WITH("\"rope_parameters\": {\"rope_type\": \"longrope\"}"), 1, "rope_type is \"longrope\""},
    {WITH("\"rope_parameters\": {\"rope_type\": \"linear\"}"), 1, "factor is missing"},
    {WITH("\"rope_parameters\": {\"full_attention\": {}}"), 1, "wanted one setting for all layers"},
    {WITH("\"rope_parameters\": {\"partial_rotary_factor\": 0.5}"), 1, "partial_rotary_factor is 0.5"},
    {WITH("\"partial_rotary_factor\": 0.5"), 1, "partial_rotary_factor is 0.5"},
    {WITH("\"rope_interleaved\": true"), 1, "rope_interleaved is true"},
    {WITH("\"sliding_window\": 8"), 1, "sliding_window is 8"},
    {WITH("\"model_type\": \"mistral\""), 1, "sliding_window is missing"},
    {WITH("\"model_type\": \"qwen2\", \"use_sliding_window\": true"), 1, "use_sliding_window is true"},
    {WITH("\"layer_types\": [\"full_attention\", \"sliding_attention\"]"), 1, "layer_types is"},
    {WITH("\"layer_types\": \"sliding_attention\""), 1, "wanted a list"},
    {WITH("\"eos_token_id\": \"2\""), 1, "m/config.json: eos_token_id is \"2\"; wanted a whole number"},
    {WITH("\"rope_parameters\": {\"rope_theta\": 1e-300}"), 1, "wanted a number from 1e-30"},
    {WITH("\"quantization_config\": {}"), 1, "quantization_config is"},
    {WITH("\"num_key_value_heads\": 4"), 1, "wanted a divisor of num_attention_heads"},
    {WITH("\"head_dim\": 60000"), 1, "but config.json makes it"},
    {WITH("\"tie_word_embeddings\": false"), 1, "lacks the tensor lm_head.weight"},
    {WITH("\"attention_bias\": true"), 1, "lacks the tensor model.layers.0.self_attn.q_proj.bias"},
    {WITH("\"attention_dropout\": 0.1") " >log && " TRAIN "--out o", 1, "attention_dropout is set"},
    {COPY "cp biased/config.json m && cp biased/model.safetensors m && " EDIT("config.json", "/mlp_bias/s/true/false/")
         GENERATE "a",
     1, "no place for the tensor model.layers.0.mlp"},

    // Tokenizers
    {TOKENIZER("s/\"Isolated\"/\"Removed\"/"), 1, "the pre_tokenizer {\"type\": \"Split\""},
    {TOKENIZER("s/\"normalizer\":null/\"normalizer\":{\"type\":\"NFKC\"}/"), 1, "the normalizer {\"type\": \"NFKC\"}"},
    {TOKENIZER("s/\"Regex\":\"/&(/"), 1, "PCRE2 refuses the pattern"},
    {TOKENIZER("s/\"single\":\\[/&{},/"), 1, "its post_processor adds more"},
    {TOKENIZER("s/\"lstrip\":false/\"lstrip\":\"true\"/"), 1, "tokenizer.json: lstrip has the wrong type"},
    {TOKENIZER("s/\"ignore_merges\":true/\"ignore_merges\":\"false\"/"), 1, "ignore_merges has the wrong type"},
    {TOKENIZER("s/\"processors\":\\[/&3,/"), 1, "a part of its post_processor is no object"},
    {TOKENIZER("s/\"id\":0,/\"id\":0.0,/"), 1, "m/tokenizer.json: the id of the added token"},
    {TOKENIZER("s/\"vocab\":{/&\"special\":319,/"), 0, ""},
    {WITH_FILE("tokenizer_config", "\"eos_token\": 2"), 1, "tokenizer_config.json: eos_token has the wrong type"},
    {WITH_FILE("special_tokens_map", "\"additional_special_tokens\": \"a\""), 1, "map.json: additional_special"},
    {COPY "sed -i 's/\"content\":\"<|endoftext|>\"/\"content\":\"e\\\\u0301\"/; s/\"id\":0,/\"id\":317,/; "
          "s/\"normalized\":false/\"normalized\":true/' "
          "qwen2/tokenizer.json && echo a | lm tokenize --model qwen2 --text -",
     1, "is normalized but not in NFC"},
    // NFC makes three characters of this musical note.
    {COPY "yes '\U0001D160' | head -n 1000 | lm tokenize --model qwen2 --text - | wc -w", 0, "13000\n"},
    {COPY "printf 'e\\314\\201\\377' | lm tokenize --model qwen2 --text -", 0, "\n289 188\n"},
    {COPY EDIT("tokenizer.json", "s/\"Ą\":[0-9]*,//") "printf '1\\0042' | lm tokenize --model m --text -", 0,
     "no token stands for 1 of its bytes, which are left out\n0 17 18\n"},

    // Folders
    {COPY GENERATE "--model qwen2 --greedy --tokens 24 --repetition-penalty 1 'The meaning of life is' >out && ! cmp "
                   "out qwen2.greedy",
     0, "differ"},
    {COPY "echo '{\"top_p\": 0.9}' >m/generation_config.json && " GENERATE "a", 0, "sets top_p, but only the flags"},
    {WITH_FILE("generation_config", "\"repetition_penalty\": \"1.5\""), 1, "repetition_penalty is \"1.5\""},
    {WITH_FILE("generation_config", "\"eos_token_id\": [0, 2.0]"), 1,
     "generation_config.json: eos_token_id is [0, 2.0]"},
    {COPY "lm score --model qwen2 --text documents.txt --logits qwen2/model-00001-*", 1, "would overwrite the input"},
    {COPY "echo '{{ chat }}' >m/chat_template.jinja && " TRAIN "--out o >log && cat o/chat*", 0, "{{ chat }}\n"},
    {COPY SELECTORS("tokens") TRAIN "--out m >log && " TRAIN "--model llama --out m >log && ! ls m/sel*", 0, "No such"},
    {COPY "cp expected.safetensors m/selectors.safetensors && " GENERATE "a", 1, "describes no selector"},
    {COPY SELECTORS("blocks") "sed -i 's/\\(topk..: \\)./\\10/' m/selectors* && " GENERATE "a", 1,
     "selectors.safetensors: topk is 0"},
    {COPY "head -c 900 blocks.safetensors >m/selectors.safetensors && " GENERATE "a", 1, "m/selectors.safetensors: "},
    {COPY "lm score --model m --text sample.txt --context 65", 1, "the model reads at most 64"},
    {COPY "lm score --model m --text sample.txt --attention window", 1, "but m has none"},
    {COPY SELECTORS("blocks") GENERATE "--greedy --tokens 150 a >out && test $(wc -c <out) -gt 100", 0, ""},

    // Training
    {COPY "printf '' | lm score --model m --text -", 1, "<stdin>: too short"},
    {COPY "printf '' | " TRAIN "--text - --out o", 1, "<stdin>: too short"},
    {"lm train --text t --out o --lora 2", 2, "needs --model"},
    {COPY "printf '<|endoftext|>' >sample.txt && " TRAIN "--out o --pack", 1, "no document of at least 2 tokens"},
    {COPY
     "f='train --device cpu --model m --text sample.txt --out o' && gpt2 $f --steps 2 --stop-at 1 && lm $f --resume o",
     0, "step      2"},
    {COPY "cp \"$ROOT\"/tests/examples/gpt2/gpt2_tiny/* m && rm m/tokenizer_config.json m/generation* && " SPARSIFY_CPU
          "--out o && " TRAIN "--model o --out o --pack --lora 2 --recompute && " GENERATE
          "--model o --tokens 30 --precision bf16 a",
     0, "saved o"},

    // Sparsifying
    {COPY SPARSIFY_CPU "--out m", 1, "would overwrite the input m/"},
    {COPY SPARSIFY_CPU "--out o --topk 48", 1, "below --context"},
    {COPY "lm sparsify --device cpu --model m --text sample.txt --topk 16 --steps 1 --out o", 0, " 64 a step"},
    {COPY SPARSIFY_CPU "--out o --stop-at 1 && " TRAIN "--out m && " SPARSIFY_CPU "--out o --resume o", 1,
     "other files"},
    {COPY SPARSIFY_CPU "--out o --key-block 5", 2, "multiple of --key-block"},
    {COPY SPARSIFY_CPU "--out o --held-out-tokens 9999", 1, "too short"},
    {COPY SPARSIFY_CPU "--out a && " SPARSIFY_CPU "--out b --stop-at 1 && " SPARSIFY_CPU
                       "--out b --resume b && cmp a/selectors.safetensors b/selectors.safetensors",
     0, ""},
    {COPY SELECTORS("tokens") SPARSIFY_CPU "--out o >log && head -c 200 o/selectors.safetensors | tr -d '\\0\\\\'", 0,
     "\"width\": 8, \"key_block\": 1, \"topk\": 16"},
};

START_TEST(lm_command) { assert_shell_case(cases[_i]); }
END_TEST

void add_tests(void) {
    add_device_test(model_matches, COUNT(MODELS));
    add_cpu_test(variant_matches, COUNT(VARIANTS));
    add_device_test(fine_tuning_matches, COUNT(MODELS));
    add_device_test(packed_documents_are_trained_as_if_alone, 2);
    add_cpu_and_cuda_test(bf16_weights_give_the_same_text, 1);
    add_device_test(adapters_alone_train_and_are_merged, 1);
    add_device_test(selection_matches, COUNT(SELECTIONS));
    add_gpu_test(a_text_past_the_positions_is_that_of_the_cpu, 1);
    add_device_test(selectors_learn_and_are_saved, 2);
    add_device_test(sparsify_reports_the_held_out_perplexities, 1);
    add_device_test(model_and_selectors_train_together, 2 * COUNT(SELECTIONS));
    add_cpu_test(lm_command, COUNT(cases));
}
