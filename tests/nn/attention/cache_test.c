// Decoding inside a step, which a GPU captures: it gives what plain calls give, and they what the whole sequence does.
#include <math.h>

#include "tests/support/support.h"

enum { BATCH = 2, HIDDEN = 16, CAPACITY = 15, PROMPT = 3, KINDS = 6 };

typedef struct {
    sp_dsa_block *block;
    sp_multihead *multihead;
    bool causal;
    sp_cache *cache;
    sp_tensor *key_start, *key_end;
    sp_tensor *in, *out;  // of a step
} decoder;

static decoder decoder_new(int kind) {
    decoder d = {.causal = kind != 1 && kind != 5};
    sp_multihead_config dense = sp_multihead_defaults(HIDDEN, 2);
    sp_dsa_config sparse = sp_dsa_defaults(HIDDEN);
    sparse.n_heads = 2, sparse.dsa_dim = sparse.dsa_tail_dim = sparse.score_dim = 8, sparse.topk = kind < 4 ? 5 : 3;
    dense.causal = sparse.causal = d.causal;
    dense.rope_base = sparse.rope_base = 100;
    if (kind == 3) sparse.score_heads = 3, sparse.recent = sparse.sinks = 1;
    if (kind >= 4) sparse.key_block = 2;
    if (kind < 2) d.multihead = sp_multihead_new(NULL, "layer", dense);
    if (kind >= 2) d.block = sp_dsa_block_new(NULL, "layer", sparse);
    return d;
}

static sp_tensor *forward(const decoder *d, sp_tensor *x, sp_cache *cache) {
    sp_dsa_block_options sparse = sp_dsa_block_options_defaults();
    sp_multihead_options dense = sp_multihead_options_defaults();
    sparse.cache = dense.cache = cache;
    sparse.key_start = dense.key_start = d->key_start;
    sparse.key_end = dense.key_end = d->key_end;
    return d->block ? sp_dsa_block_forward_with(d->block, x, sparse).out
                    : sp_multihead_forward_with(d->multihead, x, dense);
}

// Its free part holds NaN.
static sp_cache *cache_new(const decoder *d) {
    sp_cache *cache = d->block ? sp_dsa_block_cache_new(d->block, BATCH, CAPACITY)
                               : sp_multihead_cache_new(d->multihead, BATCH, CAPACITY);
    forward(d, sp_full(SP_SHAPE(BATCH, CAPACITY, HIDDEN), NAN, SP_F32), cache);
    sp_cache_truncate(cache, 0);
    return cache;
}

static void decode(void *context) {
    const decoder *d = context;
    sp_copy_into(d->out, forward(d, d->in, d->cache));
}

START_TEST(a_step_decodes_as_plain_calls_do) {
    sp_use_grad(false);
    int64_t stride = 1 + _i % 2;
    decoder d = decoder_new(_i / 2 % KINDS);
    if (_i >= 2 * KINDS) {  // the second row is padded on the left, and the first reads no late keys
        d.key_start = sp_cast(VALUES(SP_SHAPE(BATCH, 1), 0, 2), SP_I32);
        d.key_end = sp_cast(VALUES(SP_SHAPE(BATCH, 1), 10, 99), SP_I32);
    }
    d.cache = cache_new(&d);
    d.in = sp_zeros(SP_SHAPE(BATCH, stride, HIDDEN)), d.out = sp_clone(d.in);
    sp_cache *plain = cache_new(&d);
    sp_tensor *x = sp_randn(SP_SHAPE(BATCH, CAPACITY, HIDDEN)), *whole = forward(&d, x, NULL);
    sp_step *step = sp_step_new(decode, &d);
    forward(&d, sp_slice(x, 1, 0, PROMPT), d.cache);
    forward(&d, sp_slice(x, 1, 0, PROMPT), plain);
    for (int round = 0; round < 2; round++) {
        for (int64_t at = PROMPT; at < CAPACITY; at += stride) {
            sp_copy_into(d.in, sp_slice(x, 1, at, at + stride));
            sp_step_run(step);
            assert_close(d.out, forward(&d, d.in, plain), 1e-5);
            if (d.causal) assert_close(d.out, sp_slice(whole, 1, at, at + stride), 1e-5);
        }
        ck_assert(sp_step_is_captured(step) == (sp_current_device() == SP_CUDA));
        ck_assert_int_eq(sp_cache_length(d.cache), CAPACITY);
        if (round == 1) assert_refused(sp_step_run(step) && sp_synchronize(), "the cache is full");
        ck_assert_int_eq(sp_cache_length(d.cache), CAPACITY);
        ck_assert(sp_cache_truncate(d.cache, PROMPT) && sp_cache_truncate(plain, PROMPT));
    }
}
END_TEST

static void decode_by_the_hosts_length(void *context) {
    sp_cache_length(((const decoder *)context)->cache);
    decode(context);
}

START_TEST(a_step_that_would_fix_the_length_is_refused) {
    decoder d = decoder_new(0);
    d.cache = cache_new(&d);
    d.in = d.out = sp_zeros(SP_SHAPE(BATCH, 1, HIDDEN));
    assert_refused(sp_step_run(sp_step_new(decode_by_the_hosts_length, &d)), "use sp_cache_positions");
    forward(&d, sp_zeros(SP_SHAPE(BATCH, 4, HIDDEN)), d.cache);
    assert_close(sp_cache_positions(d.cache, 2), VALUES(SP_SHAPE(1, 2), 4, 5), 0);
}
END_TEST

// ---- Pooled parts ----

enum { TOKENS = 150, WIDTH = 5 };
static const int64_t KEY_BLOCKS[] = {1, 4, 70, 1000};

typedef struct {
    sp_module *layer;
    sp_cache *cache;
    sp_tensor *in, *out[2];
} appender;

static void append_both(void *context) {
    appender *a = context;
    sp_tensor *held[2];
    sp_cache_append_many(a->cache, a->layer, 0, SP_TENSORS(a->in, a->in), held);
    for (int i = 0; i < 2; i++) sp_copy_into(sp_slice(a->out[i], 1, 0, sp_size(held[i], 1)), held[i]);
    sp_cache_commit(a->cache);
}

static void assert_holds(const appender *a, sp_tensor *x, int64_t length, int64_t key_block) {
    assert_close(sp_slice(a->out[0], 1, 0, length), sp_slice(x, 1, 0, length), 0);
    for (int64_t first = 0; first < length; first += key_block) {
        sp_tensor *block = sp_slice(x, 1, first, first + key_block < length ? first + key_block : length);
        assert_close(sp_select(a->out[1], 1, first / key_block), sp_mean(sp_cast(block, SP_F64), 1), 1e-5);
    }
}

// Runs that end inside a block and at its end, single tokens in a step and outside, and a cut.
START_TEST(a_pooled_part_gives_the_means_of_its_blocks) {
    const int64_t key_block = KEY_BLOCKS[_i];
    const sp_shape shape = SP_SHAPE(BATCH, TOKENS, WIDTH);
    appender a = {sp_module_of(sp_linear_new(NULL, "layer", 1, 1)), .out = {sp_zeros(shape), sp_zeros(shape)}};
    a.cache = sp_cache_new(a.layer, 2, (sp_shape[]){shape, shape});
    ck_assert(sp_cache_pool(a.cache, 1, key_block));
    sp_tensor *x = sp_randn(shape), *token = sp_zeros(SP_SHAPE(BATCH, 1, WIDTH));
    const int64_t ends[] = {3, 4, 5, 68, 69, 70, 71, 139, TOKENS};
    for (int64_t i = 0, length = 0; length < TOKENS; length = ends[i++]) {
        a.in = sp_slice(x, 1, length, ends[i]);
        append_both(&a);
        assert_holds(&a, x, ends[i], key_block);
    }
    assert_refused(sp_cache_pool(a.cache, 0, 2), "holds tokens");
    assert_refused(sp_cache_pool(a.cache, 2, 2), "no part 2");

    sp_cache_truncate(a.cache, 137);
    sp_copy_into(sp_slice(x, 1, 137, SP_END), sp_randn(SP_SHAPE(BATCH, TOKENS - 137, WIDTH)));
    sp_step *step = sp_step_new(append_both, &a);
    a.in = token;
    for (int64_t length = 137; length < 143; length++) {
        sp_copy_into(token, sp_slice(x, 1, length, length + 1));
        sp_step_run(step);
        assert_holds(&a, x, length + 1, key_block);
    }
}
END_TEST

void add_tests(void) {
    add_device_test(a_pooled_part_gives_the_means_of_its_blocks, sizeof KEY_BLOCKS / sizeof *KEY_BLOCKS);
    add_device_test(a_step_decodes_as_plain_calls_do, 4 * KINDS);
    add_device_test(a_step_that_would_fix_the_length_is_refused, 1);
}
