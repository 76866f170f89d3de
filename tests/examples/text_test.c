// The language model: its text, its measure, its training and its sampler, and the program around them.
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "examples/text/corpus.h"
#include "examples/text/sampler.h"
#include "examples/text/trainer.h"
#include "tests/support/scratch.h"
#include "tests/support/shell.h"
#include "tests/support/support.h"

static model small_model(int64_t context, int64_t topk) {
    sp_dsa_config block = sp_dsa_defaults(32);
    block.n_heads = 2;
    block.dsa_dim = block.dsa_tail_dim = 8;
    block.score_dim = 16;
    block.topk = topk;
    block.mlp_ratio = 2;
    block.causal = true;
    block.rope_base = 100;
    return model_new((model_config){block, .blocks = 2, context});
}

// The logits [256] for the byte after text[start:stop], with no cache and no batch.
static sp_tensor *logits_after(const model *m, sp_tensor *text, int64_t start, int64_t stop) {
    sp_tensor *bytes = sp_unsqueeze(sp_slice(text, 0, start, stop), 0);
    return sp_select(sp_select(model_predict(m, bytes, (model_extras){0}).logits, 0, 0), 0, -1);
}

START_TEST(a_text_loads_and_the_end_is_held_out) {
    enum { SIZE = 200000 };  // past the reader's first two buffers
    const char *path = scratch_path("bytes");
    FILE *file = fopen(path, "wb");
    ck_assert_ptr_nonnull(file);
    for (int i = 0; i < SIZE; i++) fputc(' ' + i % 223, file);
    fclose(file);
    sp_tensor *want = sp_add(sp_remainder(sp_arange(0, SIZE, 1), sp_integer(223)), sp_integer(' '));

    const int64_t asked[] = {300, SIZE}, held_out[] = {300, SIZE / 10};
    corpus c;
    ck_assert(corpus_load(&c, path, NULL, asked[_i], 8));
    assert_close(c.training, sp_slice(want, 0, 0, SIZE - held_out[_i]), 0);
    assert_close(c.held_out, sp_slice(want, 0, SIZE - held_out[_i], SIZE), 0);
}
END_TEST

// Whole strides, a shorter last one, an odd window, a window of one, and a text shorter than the context.
static const struct { int64_t size, context; } measured[] = {{33, 8}, {35, 8}, {30, 7}, {6, 1}, {5, 8}};

START_TEST(bits_per_byte_counts_each_byte_once) {
    sp_use_dtype(SP_F64);
    const int64_t size = measured[_i].size, context = measured[_i].context;
    const model m = small_model(context, 3);
    sp_tensor *text = sp_randint(SP_SHAPE(size), 0, BYTE_VALUES);
    const double *bytes = values_of(text);
    double bits = 0;
    for (int64_t at = 1, start = 0; at < size; at++) {
        if (at - start > context) start += (context + 1) / 2;
        if (start > 0 && start + context >= size) start = size - 1 - context;
        bits -= log2(values_of(sp_softmax(logits_after(&m, text, start, at), 0))[(int)bytes[at]]);
    }
    ck_assert_double_eq_tol(bits_per_byte(&m, text, context, 2 * context), bits / (double)(size - 1), 1e-9);
}
END_TEST

START_TEST(windows_grow_to_the_context) {
    const model m = small_model(100, 4);
    const recipe r = {.step_tokens = 100, .first_window = 16, .dense_share = 0.2, .growth_share = 0.3, .rate = 1};
    const trainer t = trainer_new(&m, r, NULL);
    const double progress[] = {0, 0.19, 0.21, 0.35, 0.49, 0.5, 0.99};
    const int64_t want[] = {16, 16, 16, 32, 64, 100, 100};
    for (int i = 0; i < 7; i++) ck_assert_int_eq(trainer_window(&t, progress[i]), want[i]);
}
END_TEST

// Groups such as "c..c": a random one of 16 letters, two dots, and the letter again. Only the first letter is news, so
// the best model pays 1 bit a byte, and one that cannot look three bytes back pays at least 2.
static sp_tensor *echoes(int64_t groups) {
    sp_tensor *letters = sp_randint(SP_SHAPE(groups), 'a', 'a' + 16), *dots = sp_full(SP_SHAPE(groups), '.', SP_I64);
    return sp_reshape(sp_stack(SP_TENSORS(letters, dots, dots, letters), 1), SP_SHAPE(-1));
}

START_TEST(both_phases_learn_on_each_device) {
    sp_use_mixed_precision(sp_current_device() == SP_CUDA);
    const model m = small_model(16, 4);
    const recipe r = {.step_tokens = 32, .first_window = 8, .dense_share = 0.5, .rate = 0.05, .train_selector = true};
    trainer t = trainer_new(&m, r, echoes(100));
    double before = bits_per_byte(&m, sp_slice(t.text, 0, 0, 33), 16, 32);
    for (int phase = 0; phase < 2; phase++) {
        for (int step = 0; step < 6; step++) trainer_step(&t, 0.5 * phase);
        const trainer_report report = trainer_read(&t);
        ck_assert_double_lt(report.bits_per_byte, before - 0.2);
        ck_assert_double_gt(report.selector_loss, 0);
        before = report.bits_per_byte;
    }
}
END_TEST

START_TEST(only_a_trained_selector_finds_the_pattern) {
    enum { STEPS = 500, CONTEXT = 64 };
    const model m = small_model(CONTEXT, 8);
    const recipe r = {.step_tokens = 256,
                      .first_window = 16,
                      .dense_share = 0.4,
                      .growth_share = 0.2,
                      .rate = 1e-2,
                      .train_selector = _i};
    sp_tensor *selector = sp_module_get(m.root, "blocks.0.q_score.weight"), *start = sp_clone(sp_detach(selector));
    trainer t = trainer_new(&m, r, echoes(5000));
    for (int step = 0; step < STEPS; step++) trainer_step(&t, (double)step / STEPS);
    ck_assert_int_eq(t.tokens, STEPS * r.step_tokens);

    const double bits = bits_per_byte(&m, echoes(500), CONTEXT, r.step_tokens);
    ck_assert_double_gt(bits, r.train_selector ? 0.98 : 1.5);  // below 1, it would have seen the future
    if (r.train_selector) ck_assert_double_lt(bits, 1.2);
    ck_assert((relative_error(selector, start) > 0) == r.train_selector);
}
END_TEST

// Prompts below topk, of the context, and beyond it; and dense attention.
static const struct {
    int64_t prompt, context, topk;
} sampled[] = {{1, 12, 4}, {12, 12, 4}, {20, 11, 4}, {3, 12, 12}, {2, 1, 1}};

START_TEST(cached_greedy_sampling_equals_uncached) {
    enum { DRAWS = 30 };
    sp_use_dtype(SP_F64);
    const int64_t prompt = sampled[_i].prompt, context = sampled[_i].context;
    const model m = small_model(context, sampled[_i].topk);
    // With a faint embedding, the other bytes decide the next one as much as the last does.
    sp_tensor *embedding = sp_module_get(m.root, "embedding.weight");
    sp_copy_into(embedding, sp_mul_scalar(embedding, 0.01));

    sp_tensor *text = sp_randint(SP_SHAPE(prompt), 0, BYTE_VALUES);
    sampler s = sampler_new(&m, text);
    for (int64_t at = prompt, start = prompt > context ? prompt - context : 0; at < prompt + DRAWS; at++) {
        sp_tensor *want = sp_argmax(logits_after(&m, text, start, at), 0);
        ck_assert_int_eq(sampler_next(&s, 0), (int)sp_item(want));
        text = sp_concat(SP_TENSORS(text, sp_unsqueeze(want, 0)), 0);
        if (at - start == context) start = at - context / 2;
    }
}
END_TEST

#define TRAIN "text train --device cpu --hidden 16 --blocks 1 --context 16 --topk 4 --step-tokens 64 --out w "
#define TEXT "yes 'spool of thread' | head -c 2000 >t && "
#define TRAINED TEXT TRAIN "--steps 2 t >log && "
#define SAMPLE "text sample --device cpu --weights w "

static const shell_case cases[] = {
    {"text --help", 0, "usage: text COMMAND"},
    {"text write", 2, "unknown command 'write'"},

    {"text train --help", 0, "--attention trained|random|dense"},
    {"text train", 2, "name one file"},
    {"text train a b", 2, "name one file"},
    {"text train --steps 5 --seconds 5 t", 2, "not both"},
    {"text train --context 0 t", 2, "--context: got '0'"},
    {"text train --score-dim 6 t", 2, "--score-dim must be a multiple of 4"},
    {"text train --rotary-width 3 t", 2, "--rotary-width must be even"},
    {"text train --dense-share 0.9 --growth-share 0.2 t", 2, "add up to more than 1"},
    {"text train --out nowhere/w t", 1, "--out nowhere/w: No such file"},
    {TRAIN "missing", 1, "missing: No such file"},
    {TRAIN ".", 1, ".: Is a directory"},
    {TRAIN "/dev/zero", 1, "/dev/zero:1: not text"},
    {TEXT "gzip t && " TRAIN "t.gz", 1, "t.gz: not text, but a gzip archive"},
    {TEXT "printf '\\377\\376a\\0b' >t && " TRAIN "t", 1,
     "t:1: read as UTF-16LE, it ends in the middle of a character"},
    {TEXT "printf 'caf\\351' >>t && " TRAIN "--steps 1 t", 0, "warning: the byte 0xE9 is not UTF-8"},
    {"seq 500 >t && " TRAIN "--steps 3 t && mv w v && sed 's/$/\\r/' t | iconv -t UTF-16 | " TRAIN
     "--steps 3 - && cmp v w",
     0, ""},
    {"seq -f 'é%g' 300 >t && " TRAIN "--steps 3 t && mv w v && iconv -f UTF-8 -t LATIN1 t | " TRAIN
     "--steps 3 --encoding latin1 - && cmp v w",
     0, ""},
    {TRAIN "--encoding UTF-16LE /dev/zero", 1, "/dev/zero:1: not text"},
    {": >t; " TRAIN "t", 1, "t: the file is empty"},
    {"echo brief >t; " TRAIN "t", 1, "t: too short: it has 6 bytes"},
    {TEXT TRAIN "--context 1800 t", 1, "its 2000 bytes allow at most 1799"},
    {TEXT TRAIN "--context 1799 --steps 2 t", 0, "bits per byte at a context of 1799"},
    {"yes | head -c 20 | " TRAIN "--steps 2 -", 0, "on 18 bytes, with 2 more held out"},
    {TEXT TRAIN "--seconds 0.05 --attention dense t", 0, " tokens a second\n"},
    {TEXT TRAIN "--steps 10 --attention random t", 0, "selector loss 0.000"},
    // Another held-out part leaves the weights as they were. The file's header has the text's hash.
    {TEXT TRAIN "--steps 30 t && mv w v && (head -c 1800 t; yes | head -c 200) | " TRAIN
                "--steps 30 - && cmp -i $((8 + $(od -An -N4 -tu4 w))) v w",
     0, "saved w"},

    {"text sample --help", 0, "--temperature"},
    {SAMPLE "--temperature 0", 2, "--temperature: got '0'"},
    {SAMPLE, 1, "No such file"},
    {"echo junk >w; " SAMPLE, 1, "text sample: "},
    {"first >log && " SAMPLE "--weights first.safetensors", 1, "not a file from 'text train'"},
    {TRAINED SAMPLE ">/dev/full", 1, "cannot write"},
    {TRAINED SAMPLE "--prompt abc --tokens 40 | wc -c", 0, "43\n"},
    {TRAINED SAMPLE "--seed 1 >a && " SAMPLE "--seed 1 | cmp - a && ! " SAMPLE "--seed 2 | cmp - a", 0, "differ"},
    {TEXT TRAIN "--steps 200 --lr 0.02 t >log && " SAMPLE "--greedy --prompt spool --tokens 43", 0,
     "spool of thread\nspool of thread\nspool of thread\n"},
};

START_TEST(text_command) { assert_shell_case(cases[_i]); }
END_TEST

void add_tests(void) {
    add_device_test(a_text_loads_and_the_end_is_held_out, 2);
    add_device_test(bits_per_byte_counts_each_byte_once, sizeof measured / sizeof *measured);
    add_cpu_test(windows_grow_to_the_context, 1);
    add_device_test(both_phases_learn_on_each_device, 1);
    add_cpu_test(only_a_trained_selector_finds_the_pattern, 2);
    add_device_test(cached_greedy_sampling_equals_uncached, sizeof sampled / sizeof *sampled);
    add_cpu_test(text_command, sizeof cases / sizeof *cases);
}
