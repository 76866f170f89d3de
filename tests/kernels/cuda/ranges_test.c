// Key ranges and the log-sum-exp at the edges of the GPU's tensor-core kernels, with NaN in every key and value that no
// query sees. The reference executor gets zeros there. The CPU runs the same cases.
#include <math.h>
#include <string.h>

#include "tests/support/property.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

enum { Q, K, V, MASK, KEY_START, KEY_END, INPUTS };
enum { OUT = V + 1, LSE, RESULTS };  // after the gradients

typedef enum { DOCUMENTS, PADDED, WINDOW, ISLANDS, CACHE, RANGE_KINDS } range_kind;

typedef struct {
    int batch, heads, kv_heads, queries, keys, key_width, value_width;
    bool causal, masked, deterministic;
    int topk;  // 0 for dense attention
    double dropout;
} edge;

static const edge EDGES[] = {
    // Each instance of the wgmma kernels, with rings that wrap around.
    {1, 2, 1, 400, 400, 64, 64, .causal = true},
    {2, 1, 1, 130, 700, 40, 56, .deterministic = true},
    {1, 2, 1, 300, 390, 128, 128, .causal = true},
    {1, 1, 1, 300, 270, 72, 120, .masked = true, .deterministic = true},
    {1, 2, 2, 140, 330, 160, 128, .causal = true},
    {2, 64, 1, 1, 300, 64, 64, .causal = true},  // one query, whose heads fill a tile
    // The mma kernels, whose blocks start anywhere in a tile of 128 keys.
    {2, 2, 1, 81, 81, 32, 32, .causal = true},
    {1, 2, 1, 290, 330, 8, 24, .masked = true},
    {1, 2, 1, 33, 280, 56, 64, .causal = true},
    {1, 1, 1, 50, 200, 192, 128, .causal = false},
    // Keys split into parts.
    {2, 8, 2, 1, 1100, 128, 128, .causal = false},
    {1, 2, 1, 7, 1300, 96, 72, .causal = true, .masked = true},
    // Sparse attention on gathered keys: one warp, three, and the wide kernels.
    {2, 12, 1, 7, 200, 160, 128, .causal = true, .topk = 64},
    {1, 80, 2, 5, 60, 24, 8, .topk = 9},
    {2, 70, 1, 3, 90, 264, 72, .topk = 20},
    // The emulator's L2 cache holds the sums of 496 such keys. Only queries with longer ranges add in slices.
    {1, 20, 1, 9, 984, 168, 72, .topk = 20},
};

static void draw_ranges(const edge *e, range_kind kind, sp_tensor **inputs) {
    sp_shape rows = SP_SHAPE(e->batch, e->queries), batches = SP_SHAPE(e->batch, 1);
    sp_tensor *own = sp_arange(e->keys - e->queries, e->keys, 1), *start = NULL, *end = NULL;
    if (kind == DOCUMENTS) {  // and queries of padding after them
        sp_tensor *length = sp_integer(2 * e->keys / 5);
        start = sp_mul(sp_floor_div(sp_sub(own, sp_integer(e->keys / 7)), length), length);
        end = sp_where(sp_lt(own, sp_integer(e->keys - e->queries / 9)), sp_add(start, length), sp_integer(0));
    } else if (kind == PADDED) {
        start = sp_randint(batches, 1, e->keys / 2), end = sp_randint(batches, 3 * e->keys / 4, e->keys);
    } else if (kind == WINDOW) {
        start = sp_cast(sp_sub(own, sp_integer(e->keys / 2)), SP_I32);
    } else if (kind == ISLANDS) {  // neighbouring queries see keys far apart, and nobody those between
        start = sp_mul(sp_randint(rows, 0, 3), sp_integer(e->keys / 3 + 1));
        end = sp_add(start, sp_randint(rows, 0, e->keys / 5));
    } else {
        end = sp_integer(e->keys / 3);
    }
    inputs[KEY_START] = start, inputs[KEY_END] = end;
}

// [B, 1, Nk, 1]
static sp_tensor *seen_keys(const edge *e, sp_tensor *const *inputs) {
    sp_tensor *keys = sp_reshape(sp_arange(0, e->keys, 1), SP_SHAPE(-1, 1, 1));
    sp_tensor *seen = sp_full(SP_SHAPE(e->keys, e->batch, e->queries), 1, SP_BOOL);
    if (inputs[KEY_START]) seen = sp_logical_and(seen, sp_ge(keys, inputs[KEY_START]));
    if (inputs[KEY_END]) seen = sp_logical_and(seen, sp_lt(keys, inputs[KEY_END]));
    if (e->causal) seen = sp_logical_and(seen, sp_le(keys, sp_arange(e->keys - e->queries, e->keys, 1)));
    return sp_reshape(sp_transpose(sp_any(seen, 2), 0, 1), SP_SHAPE(e->batch, 1, e->keys, 1));
}

static sp_tensor *on_current_device(sp_tensor *x) { return x && sp_ndim(x) ? sp_to_device(x, sp_current_device()) : x; }

static void attend(const edge *e, sp_tensor *const *given, sp_dtype dtype, sp_tensor **results) {
    sp_tensor *x[INPUTS];
    for (int i = 0; i < INPUTS; i++) x[i] = on_current_device(given[i]);
    for (int i = Q; i <= V; i++) x[i] = leaf_copy(sp_cast(x[i], dtype));
    sp_seed(2);
    if (e->topk) {
        sp_dsa_options options = sp_dsa_options_defaults(e->topk);
        options.scores = sp_cast(draw_coarse(SP_SHAPE(e->batch, e->queries, e->keys)), widest_fused_dtype());
        options.causal = e->causal, options.key_start = x[KEY_START], options.key_end = x[KEY_END];
        options.return_lse = true;
        sp_dsa_result result = sp_dsa_attention_with(x[Q], x[K], x[V], options);
        results[OUT] = result.out, results[LSE] = result.lse;
    } else {
        sp_attention_options options = sp_attention_options_defaults();
        options.causal = e->causal, options.key_start = x[KEY_START], options.key_end = x[KEY_END];
        options.mask = x[MASK], options.lse = &results[LSE], options.dropout = e->dropout;
        results[OUT] = sp_attention_with(x[Q], x[K], x[V], options);
        const char *path = sp_attention_executor(x[Q], x[K], x[V], options).reason;
        const bool decodes = e->queries == 1 && !e->dropout && strstr(path, "one query a block");
        if (sp_current_device() == SP_CUDA && dtype == SP_BF16 && gpu_reaches(80, 0))
            ck_assert_msg(decodes || strstr(path, "on the tensor cores"), "took \"%s\"", path);
    }
    // The log-sum-exp's gradient is as large as sum(dO O), from which it is taken.
    sp_tensor *dout = sp_cast(draw_coarse(sp_shape_of(results[OUT])), dtype);
    sp_tensor *dlse = sp_cast(sp_mul_scalar(draw_coarse(sp_shape_of(results[LSE])), 4), sp_dtype_of(results[LSE]));
    sp_backward_from(SP_TENSORS(results[OUT], results[LSE]), SP_TENSORS(dout, dlse));
    for (int i = Q; i <= V; i++) results[i] = sp_grad(x[i]);
}

// RANGE_KINDS stands for no ranges.
static void check_edge(const edge *e, range_kind kind) {
    sp_scope scope = sp_scope_open();
    sp_tensor *inputs[INPUTS] = {draw_normal(SP_SHAPE(e->batch, e->heads, e->queries, e->key_width)),
                                 draw_normal(SP_SHAPE(e->batch, e->kv_heads, e->keys, e->key_width)),
                                 draw_normal(SP_SHAPE(e->batch, e->kv_heads, e->keys, e->value_width))};
    if (e->masked) inputs[MASK] = sp_gt(sp_rand(SP_SHAPE(e->queries, e->keys)), sp_number(0.2));
    if (kind < RANGE_KINDS) draw_ranges(e, kind, inputs);
    sp_tensor *seen = seen_keys(e, inputs), *got[RESULTS], *want[RESULTS];
    for (int i = K; i <= V; i++) inputs[i] = sp_where(seen, inputs[i], sp_number(NAN));
    sp_use_executor(SP_FUSED);
    sp_use_deterministic(e->deterministic);
    attend(e, inputs, SP_BF16, got);

    for (int i = K; i <= V; i++) inputs[i] = sp_where(seen, inputs[i], sp_number(0));
    sp_device device = sp_current_device();
    sp_use_device(SP_CPU);
    sp_use_executor(SP_REFERENCE);
    attend(e, inputs, SP_F64, want);
    for (int i = 0; i < RESULTS; i++) assert_close(got[i], want[i], tolerance_of(SP_BF16));
    sp_use_device(device);
    sp_scope_close(scope);
}

START_TEST(ranges_match_the_reference) { check_edge(&EDGES[_i / RANGE_KINDS], _i % RANGE_KINDS); }
END_TEST

START_TEST(dropout_matches_the_reference) {
    edge e = EDGES[_i];
    e.dropout = 0.3;
    check_edge(&e, _i % RANGE_KINDS);
}
END_TEST

// More tiles than a Hopper GPU has SMs, so that a wgmma block goes from job to job.
START_TEST(blocks_take_several_jobs) {
    check_edge(&(edge){3, 46, 46, 64, 130, 40 + 48 * (_i % 3), 8, .deterministic = _i == 3}, _i % 2 ? PADDED : ISLANDS);
}
END_TEST

// The masked kernels of a short context take no ranges.
START_TEST(lse_in_a_short_context) { check_edge(&(edge){2, 4, 2, 70, 81, 48, 32, true, .topk = 32}, RANGE_KINDS); }
END_TEST

void add_tests(void) {
    add_device_test(ranges_match_the_reference, COUNT(EDGES) * RANGE_KINDS);
    int dense = 0;
    while (!EDGES[dense].topk) dense++;
    add_device_test(dropout_matches_the_reference, dense);
    add_device_test(blocks_take_several_jobs, 4);
    add_device_test(lse_in_a_short_context, 1);
}
