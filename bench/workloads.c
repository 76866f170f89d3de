// Dense attention, grid memory, and the machine's ceilings.
#include <stdio.h>

#include "bench/bench.h"

// ---- Dense attention ----

typedef struct {
    int batch, heads, tokens, width;
} dense_size;

typedef struct {
    dense_size size;
    bool causal;
    double dropout;
} dense_problem;

static void prepare_dense(bench_state *state, const bench_options *options) {
    dense_size size = ((const dense_problem *)state->problem)->size;
    sp_shape shape = SP_SHAPE(size.batch, size.heads, size.tokens, size.width);
    for (int i = 0; i < 3; i++) state->inputs[i] = random_leaf(shape, options->dtype);
    state->upstreams[0] = random_values(shape, options->dtype);
}

static void step_dense(const bench_state *state) {
    sp_attention_options options = sp_attention_options_defaults();
    options.causal = ((const dense_problem *)state->problem)->causal;
    options.dropout = ((const dense_problem *)state->problem)->dropout;
    sp_tensor *out = sp_attention_with(state->inputs[0], state->inputs[1], state->inputs[2], options);
    backward_from(out, state->upstreams[0]);
}

void bench_dense(const bench_options *options) {
    static const dense_size on_gpu[] = {{4, 16, 4096, 128}, {4, 32, 4096, 64}, {16, 12, 1024, 64}, {768, 4, 81, 32}};
    static const dense_size on_cpu[] = {{1, 8, 2048, 64}, {64, 4, 81, 32}};
    for (int i = 0; i < (options->gpu ? COUNT_OF(on_gpu) : COUNT_OF(on_cpu)); i++) {
        dense_size size = options->gpu ? on_gpu[i] : on_cpu[i];
        for (int variant = 0; variant < 4; variant++) {
            dense_problem problem = {size, .causal = variant / 2, .dropout = variant % 2 ? 0.1 : 0};
            bench_line line = {"dense", "spool", .runs = 10, &problem, prepare_dense, step_dense};
            snprintf(line.shape, sizeof line.shape, "%dx%dx%dx%d%s%s", size.batch, size.heads, size.tokens, size.width,
                     problem.causal ? " causal" : "", problem.dropout > 0 ? " dropout" : "");
            measure(&line, options);
        }
    }
}

// ---- Grid memory, in f32 on either device: each cell reads itself and the eight around it ----

enum { HEADS = 4, SIDE = 9, CELLS = SIDE * SIDE, LATENT = 32, VALUE = 64 };

static int rho_batch(const bench_options *options) { return options->gpu ? 256 : 16; }

static void prepare_rho(bench_state *state, const bench_options *options) {
    int batch = rho_batch(options);
    state->object = sp_grid_plan_new(sp_grid_defaults(SIDE, SIDE));
    state->inputs[0] = random_leaf(SP_SHAPE(batch, HEADS, CELLS, LATENT), SP_F32);
    state->inputs[1] = random_leaf(SP_SHAPE(batch, 1, CELLS, VALUE), SP_F32);
    state->inputs[2] = random_leaf(SP_SHAPE(batch, HEADS, CELLS, LATENT, VALUE), SP_F32);
    state->inputs[3] = random_leaf(SP_SHAPE(HEADS), SP_F32);
    state->upstreams[0] = random_values(SP_SHAPE(batch, HEADS, CELLS, VALUE), SP_F32);
    state->upstreams[1] = random_values(SP_SHAPE(batch, HEADS, CELLS, LATENT, VALUE), SP_F32);
}

static void step_rho(const bench_state *state) {
    sp_tensor *const *inputs = state->inputs;
    sp_grid_result result = sp_grid_memory(state->object, inputs[0], inputs[1], inputs[2], inputs[3]);
    sp_backward_from(SP_TENSORS(result.out, result.state), (sp_tensors){2, state->upstreams});
}

void bench_rho(const bench_options *options) {
    bench_line line = {"rho", "spool", .runs = 10, .prepare = prepare_rho, .step = step_rho};
    snprintf(line.shape, sizeof line.shape, "%dx%dx%dx%dx%d moore 1", rho_batch(options), HEADS, CELLS, LATENT, VALUE);
    measure(&line, options);
}

// ---- Ceilings: arithmetic and memory ----

static int matrix_side(const bench_options *options) { return options->gpu ? 8192 : 2048; }

static void prepare_matmul(bench_state *state, const bench_options *options) {
    state->inputs[0] = random_values(SP_SHAPE(matrix_side(options), matrix_side(options)), options->dtype);
}

static void step_matmul(const bench_state *state) { sp_matmul(state->inputs[0], state->inputs[0]); }

static void prepare_copy(bench_state *state, const bench_options *options) {
    (void)options;
    state->inputs[0] = random_values(SP_SHAPE(1 << 28), SP_F32);
    state->inputs[1] = sp_empty(SP_SHAPE(1 << 28), SP_F32);
}

static void step_copy(const bench_state *state) { sp_copy_into(state->inputs[1], state->inputs[0]); }

ceilings measure_ceilings(const bench_options *options) {
    double side = matrix_side(options);
    bench_line matmul = {"ceilings", "spool", .runs = 10, .prepare = prepare_matmul, .step = step_matmul};
    bench_line copy = {"ceilings", "spool", "1 GiB", 10, .prepare = prepare_copy, .step = step_copy};
    snprintf(matmul.shape, sizeof matmul.shape, "%d^3", matrix_side(options));
    double flops = 2 * side * side * side / measure(&matmul, options);
    return (ceilings){flops, 0x1p31 / measure(&copy, options)};  // read and written
}

void bench_ceilings(const bench_options *options) { measure_ceilings(options); }
