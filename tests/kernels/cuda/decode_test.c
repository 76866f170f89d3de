// The GPU's kernels for a single query, against the reference executor in f64 on the CPU.
#include <math.h>

#include "tests/support/support.h"

static const struct decoding_case {
    int batch, heads, kv_heads, keys, key_width, value_width, score_width, topk, key_block;
} CASES[] = {
    {1, 3, 1, 140, 64, 64, 128, 4, 16},  // the emulator has room for three heads
    {1, 2, 2, 700, 24, 40, 8, 70, 1},    // lanes without features, and several passes
    {3, 1, 1, 90, 256, 8, 72, 5, 7},     // a warp a key, and a last row without keys
    {1, 1, 1, 2048, 8, 8, 16, 600, 1},   // a lane a key
    {1, 9, 3, 1000, 64, 64, 128, 4, 64},
};

// Multiples of a quarter, so that every dtype and order selects the same keys. Many tie.
static sp_tensor *quarters(sp_shape shape) { return sp_div(sp_randint(shape, -3, 4), sp_number(4)); }

static sp_tensor *on_gpu(sp_tensor *x, sp_dtype dtype) { return x ? sp_to_device(sp_cast(x, dtype), SP_CUDA) : NULL; }

// Keys outside the ranges hold NaN on the GPU.
static sp_tensor *with_nan_outside(sp_tensor *x, int start, int end) {
    x = sp_clone(x);
    sp_copy_into(sp_slice(x, 2, 0, start), sp_number(NAN));
    sp_copy_into(sp_slice(x, 2, end, SP_END), sp_number(NAN));
    return x;
}

START_TEST(one_query_equals_the_reference) {
    const struct decoding_case *c = &CASES[_i / 4];
    const sp_dtype dtype = _i % 2 ? SP_BF16 : SP_F32;
    const bool ranged = _i / 2 % 2;
    const int start = ranged ? 3 : 0, end = ranged ? c->keys - 11 : c->keys;
    sp_use_device(SP_CPU);
    sp_use_dtype(SP_F64);
    sp_tensor *q = quarters(SP_SHAPE(c->batch, c->heads, 1, c->key_width));
    sp_tensor *k = quarters(SP_SHAPE(c->batch, c->kv_heads, c->keys, c->key_width));
    sp_tensor *v = sp_transpose(quarters(SP_SHAPE(c->batch, c->keys, c->kv_heads, c->value_width)), 1, 2);
    sp_dsa_options sparse = sp_dsa_options_defaults(c->topk);
    sp_attention_options dense = sp_attention_options_defaults();
    sparse.sq = quarters(SP_SHAPE(c->batch, 1, c->score_width));
    sparse.sk = quarters(SP_SHAPE(c->batch, (c->keys + c->key_block - 1) / c->key_block, c->score_width));
    sp_copy_into(sp_slice_step(sparse.sk, 1, 2, SP_END, 5), sp_number(NAN));
    sparse.key_block = c->key_block, sparse.return_indices = true;
    dense.scale = sparse.scale = 0.7;
    if (ranged) {
        sparse.sinks = sparse.recent = 1;
        dense.key_start = sparse.key_start = sp_integer(start);
        dense.key_end = sparse.key_end = sp_unsqueeze(sp_arange(end, end - c->batch * (end / 2), -(end / 2)), 1);
    }
    sp_tensor *wanted_lse = NULL, *lse = NULL;
    sp_use_executor(SP_REFERENCE);
    dense.lse = &wanted_lse;
    sp_tensor *wanted_dense = sp_attention_with(q, k, v, dense);
    const sp_dsa_result wanted = sp_dsa_attention_with(q, k, v, sparse);

    sp_use_executor(SP_FUSED);
    q = on_gpu(q, dtype), k = on_gpu(with_nan_outside(k, start, end), dtype),
    v = on_gpu(with_nan_outside(v, start, end), dtype);
    sparse.sq = on_gpu(sparse.sq, dtype), sparse.sk = on_gpu(sparse.sk, dtype);
    dense.key_end = sparse.key_end = on_gpu(sparse.key_end, SP_I64), dense.lse = &lse;
    if (c->heads <= 3) ck_assert_str_eq(sp_attention_executor(q, k, v, dense).reason, "one query a block");
    const double tolerance = dtype == SP_BF16 ? 1e-2 : 1e-5;
    assert_close(sp_attention_with(q, k, v, dense), wanted_dense, tolerance);
    assert_close(lse, wanted_lse, tolerance);
    const sp_dsa_result got = sp_dsa_attention_with(q, k, v, sparse);
    assert_close(got.indices, wanted.indices, 0);
    assert_close(got.out, wanted.out, tolerance);
}
END_TEST

void add_tests(void) { add_gpu_test(one_query_equals_the_reference, 4 * sizeof CASES / sizeof *CASES); }
