// Plain ops on an f32 matrix, forward only unless the name says "and back".
#include <stdio.h>
#include <string.h>

#include "bench/bench.h"

#define EACH_OP(OP)                                                                                               \
    OP("add a row", sp_add(x, row))                                                                               \
    OP("add a transpose", sp_add(x, sp_transpose(x, 0, 1)))                                                       \
    OP("channels last", sp_contiguous(sp_permute(sp_reshape(x, SP_SHAPE(-1, 64, 32, 32)), SP_SHAPE(0, 2, 3, 1)))) \
    OP("tanh", sp_tanh(x))                                                                                        \
    OP("sin", sp_sin(x))                                                                                          \
    OP("log", sp_log(x))                                                                                          \
    OP("square by pow", sp_pow(x, sp_number(2)))                                                                  \
    OP("sum of all", sp_sum(x, SP_ALL_AXES))                                                                      \
    OP("sum of axis 0", sp_sum(x, 0))                                                                             \
    OP("max of pairs", sp_max(sp_reshape(x, SP_SHAPE(-1, 2)), 1))                                                 \
    OP("argmax", sp_argmax(x, 1))                                                                                 \
    OP("softmax of axis 0", sp_softmax(x, 0))                                                                     \
    OP("softmax of 8", sp_softmax(sp_reshape(x, SP_SHAPE(-1, 8)), 1))                                             \
    OP("top 8", sp_topk(x, 8, 1, NULL))                                                                           \
    OP("argsort of rows", sp_argsort(x, 1, false))                                                                \
    OP("argsort of a million", sp_argsort(sp_slice(sp_reshape(x, SP_SHAPE(-1)), 0, 0, 1 << 20), 0, false))        \
    OP("index_select", sp_index_select(x, 0, rows))                                                               \
    OP("gather", sp_gather(x, 1, index))                                                                          \
    OP("scatter_add", sp_scatter_add(x, 1, index, x))                                                             \
    OP("concat", sp_concat(SP_TENSORS(x, x), 1))                                                                  \
    OP("randn", sp_randn(sp_shape_of(x)))                                                                         \
    OP("dropout", sp_dropout(x, 0.1, true))                                                                       \
    OP("small matmuls", sp_matmul(small, small))                                                                  \
    OP("matrix by vector", sp_matmul(x, row))                                                                     \
    OP("index_select and back", backward_from(sp_index_select(w, 0, rows), x))                                    \
    OP("a chain and back", backward_from(sp_mul(sp_sigmoid(sp_add(w, row)), sp_tanh(sp_mul_scalar(w, 0.5))), x))

enum { X, ROW, ROWS, INDEX, W, SMALL };

static void prepare_op(bench_state *state, const bench_options *options) {
    int64_t n = options->gpu ? 8192 : 2048;
    state->inputs[X] = sp_randn(SP_SHAPE(n, n));
    state->inputs[ROW] = sp_randn(SP_SHAPE(n));
    state->inputs[ROWS] = sp_randint(SP_SHAPE(n), 0, n);
    state->inputs[INDEX] = sp_randint(SP_SHAPE(n, n), 0, n);
    state->inputs[W] = random_leaf(SP_SHAPE(n, n), SP_F32);
    state->inputs[SMALL] = sp_randn(SP_SHAPE(n, 16, 16));
}

// The problem is the op's position in EACH_OP.
static void step_op(const bench_state *state) {
    sp_tensor *const *inputs = state->inputs;
    sp_tensor *x = inputs[X], *row = inputs[ROW], *rows = inputs[ROWS], *index = inputs[INDEX], *w = inputs[W];
    sp_tensor *small = inputs[SMALL];
    int wanted = *(const int *)state->problem, position = 0;
#define CALL_IF_WANTED(name, call) \
    if (position++ == wanted) call;
    EACH_OP(CALL_IF_WANTED)
}

void bench_ops(const bench_options *options) {
#define NAME_OF(name, call) name,
    static const char *const names[] = {EACH_OP(NAME_OF)};
    for (int i = 0; i < COUNT_OF(names); i++) {
        bench_line line = {"ops", "spool", .runs = 5, &i, prepare_op, step_op};
        line.steps_a_run = options->gpu && !strstr(names[i], "argsort") ? 5 : 1;
        snprintf(line.shape, sizeof line.shape, "%s", names[i]);
        measure(&line, options);
    }
}
