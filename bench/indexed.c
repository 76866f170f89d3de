// Attention at published models' shapes: over given indices, and for one new token against a long cache.
#include <math.h>
#include <stdio.h>

#include "bench/bench.h"

enum { Q, K, V, INDICES, SQ, SK };

// ---- Over given indices ----

typedef struct {
    const char *name;
    int64_t heads, kv_heads, queries, keys, key_width, value_width, topk;
} indexed_size;

static sp_tensor *random_indices(const indexed_size *size) {
    sp_scope scope = sp_scope_open();
    sp_dsa_options options = sp_dsa_options_defaults(size->topk);
    options.scores = sp_rand(SP_SHAPE(1, size->queries, size->keys));
    return sp_scope_return(scope, sp_dsa_select(options));
}

static void prepare_indexed(bench_state *state, const bench_options *options) {
    const indexed_size *size = state->problem;
    sp_dtype dtype = options->dtype;
    state->inputs[Q] = random_leaf(SP_SHAPE(1, size->queries, size->heads, size->key_width), dtype);
    state->inputs[K] = random_leaf(SP_SHAPE(1, size->kv_heads, size->keys, size->key_width), dtype);
    // With one key/value head, the value is the first part of the key, as in latent attention.
    state->inputs[V] = size->kv_heads == 1
                           ? state->inputs[K]
                           : random_leaf(SP_SHAPE(1, size->kv_heads, size->keys, size->value_width), dtype);
    state->inputs[INDICES] = random_indices(size);
    state->upstreams[0] = random_values(SP_SHAPE(1, size->queries, size->heads * size->value_width), dtype);
}

static sp_tensor *attend(const bench_state *state) {
    sp_tensor *const *inputs = state->inputs;
    sp_tensor *v = sp_slice(inputs[V], -1, 0, ((const indexed_size *)state->problem)->value_width);
    return sp_indexed_attention(sp_transpose(inputs[Q], 1, 2), inputs[K], v, inputs[INDICES]);
}

static void step_forward(const bench_state *state) {
    sp_use_grad(false);
    attend(state);
}

static void step_forward_and_backward(const bench_state *state) { backward_from(attend(state), state->upstreams[0]); }

static void measure_indexed(const char *workload, indexed_size size, const bench_options *options) {
    for (int backward = 0; backward < 2; backward++) {
        bench_line line = {workload, "spool", .runs = 5, &size, prepare_indexed, .steps_a_run = 1};
        line.step = backward ? step_forward_and_backward : step_forward;
        snprintf(line.shape, sizeof line.shape, "%s%s", size.name, backward ? "" : " forward");
        measure(&line, options);
    }
}

void bench_mla(const bench_options *options) {
    static const indexed_size on_gpu[] = {{"64 heads 4096x8192 top 2048", 64, 1, 4096, 8192, 576, 512, 2048},
                                          {"64 heads of 512, 4096x8192 top 512", 64, 1, 4096, 8192, 512, 512, 512}};
    static const indexed_size on_cpu = {"64 heads 128x2048 top 512", 64, 1, 128, 2048, 576, 512, 512};
    for (int i = 0; i < (options->gpu ? COUNT_OF(on_gpu) : 1); i++)
        measure_indexed("mla", options->gpu ? on_gpu[i] : on_cpu, options);
}

void bench_grouped(const bench_options *options) {
    static const indexed_size on_gpu[] = {{"9/3x64 8192 top 256", 9, 3, 8192, 8192, 64, 64, 256},
                                          {"32/8x128 16384 top 512", 32, 8, 16384, 16384, 128, 128, 512}};
    static const indexed_size on_cpu = {"9/3x64 4096 top 256", 9, 3, 4096, 4096, 64, 64, 256};
    for (int i = 0; i < (options->gpu ? COUNT_OF(on_gpu) : 1); i++)
        measure_indexed("grouped", options->gpu ? on_gpu[i] : on_cpu, options);
}

// The longer of the products' time and that of moving each array once, forward and backward: q, k, the indices and the
// output twice, and their gradients. Gathers that L2 does not serve come on top.
static double floor_of(const indexed_size *s, ceilings most, sp_dtype dtype) {
    double pairs = (double)s->queries * (double)s->topk, dk = (double)s->key_width, dv = (double)s->value_width;
    double elements = 3 * (double)(s->queries * s->heads) * (dk + dv) + 3 * (double)s->keys * dk;
    return fmax(2 * pairs * (double)s->heads * (4 * dk + 3 * dv) / most.flops,
                (elements * (double)sp_dtype_size(dtype) + 2 * pairs * sizeof(int32_t)) / most.bytes);
}

// Latent attention between the default config and DeepSeek's shape.
void bench_sweep(const bench_options *options) {
    static const int heads[] = {8, 16, 24, 32, 48, 64, 128};
    static const int widths[][2] = {{64, 64}, {128, 128}, {192, 128}, {256, 256}, {320, 256}, {448, 448}, {576, 512}};
    bench_options all = *options;
    all.only = "";
    ceilings most = measure_ceilings(&all);
    for (int w = 0; w < COUNT_OF(widths); w++) {
        for (int h = 0; h < COUNT_OF(heads); h++) {
            indexed_size size = {NULL, heads[h], 1, options->gpu ? 4096 : 64, 8192, widths[w][0], widths[w][1], 512};
            bench_line line = {"sweep", "spool", .runs = 3, &size, prepare_indexed, step_forward_and_backward, 1};
            line.floor_seconds = floor_of(&size, most, options->dtype);
            snprintf(line.shape, sizeof line.shape, "%d heads of %d/%d", heads[h], widths[w][0], widths[w][1]);
            measure(&line, options);
        }
    }
}

// ---- Decoding, forward only: 32 heads of 128 on 8 key/value heads ----

static void prepare_decode(bench_state *state, const bench_options *options) {
    int64_t keys = options->gpu ? 131072 : 16384;
    state->inputs[Q] = random_values(SP_SHAPE(1, 32, 1, 128), options->dtype);
    for (int i = K; i <= V; i++) state->inputs[i] = random_values(SP_SHAPE(1, 8, keys, 128), options->dtype);
    state->inputs[SQ] = random_values(SP_SHAPE(1, 1, 64), options->dtype);
    state->inputs[SK] = random_values(SP_SHAPE(1, keys, 64), options->dtype);
}

static void step_decode_dense(const bench_state *state) {
    sp_attention(state->inputs[Q], state->inputs[K], state->inputs[V]);
}

static void step_decode_sparse(const bench_state *state) {
    sp_tensor *const *inputs = state->inputs;
    sp_dsa_attention(inputs[Q], inputs[K], inputs[V], inputs[SQ], inputs[SK], 2048);
}

void bench_decode(const bench_options *options) {
    for (int sparse = 0; sparse < 2; sparse++) {
        bench_line line = {"decode", "spool", .runs = 5, .prepare = prepare_decode, .steps_a_run = 10};
        line.step = sparse ? step_decode_sparse : step_decode_dense;
        snprintf(line.shape, sizeof line.shape, "%s", sparse ? "top 2048" : "dense");
        measure(&line, options);
    }
}
