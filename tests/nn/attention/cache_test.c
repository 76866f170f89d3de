// Decoding inside a step, which a GPU captures: it gives what plain calls give, and they what the whole sequence does.
#include <math.h>

#include "tests/support/support.h"

enum { BATCH = 2, HIDDEN = 16, CAPACITY = 15, PROMPT = 3, KINDS = 6 };

typedef struct {
    sp_dsa_block *block;
    sp_multihead *multihead;
    bool causal;
    sp_cache *cache;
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
    decoder d = decoder_new(_i / 2);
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

void add_tests(void) {
    add_device_test(a_step_decodes_as_plain_calls_do, 2 * KINDS);
    add_device_test(a_step_that_would_fix_the_length_is_refused, 1);
}
