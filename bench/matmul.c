// Matrix products: a large one, those of a narrow Linear over many rows, and those of decoding.
#include <stdio.h>

#include "bench/bench.h"

typedef struct {
    int m, n, k;
    bool a_transposed, b_transposed;
} product;

static sp_tensor *matrix(int rows, int columns, bool transposed, sp_dtype dtype) {
    return transposed ? sp_transpose(random_values(SP_SHAPE(columns, rows), dtype), 0, 1)
                      : random_values(SP_SHAPE(rows, columns), dtype);
}

static void prepare_product(bench_state *state, const bench_options *options) {
    const product *p = state->problem;
    state->inputs[0] = matrix(p->m, p->k, p->a_transposed, options->dtype);
    state->inputs[1] = matrix(p->k, p->n, p->b_transposed, options->dtype);
}

static void step_product(const bench_state *state) { sp_matmul(state->inputs[0], state->inputs[1]); }

void bench_matmul(const bench_options *options) {
    static const product products[] = {{4096, 4096, 4096, false, false},
                                       {20736, 512, 128, false, true},
                                       {512, 128, 20736, true, false},
                                       {1, 49152, 576, false, true}};
    for (const product *p = products; p < products + COUNT_OF(products); p++) {
        bench_line line = {"matmul", "spool", .runs = 10, p, prepare_product, step_product};
        line.steps_a_run = options->gpu ? 20 : 1;
        snprintf(line.shape, sizeof line.shape, "%dx%d%s by %dx%d%s", p->m, p->k, p->a_transposed ? " transposed" : "",
                 p->k, p->n, p->b_transposed ? " transposed" : "");
        measure(&line, options);
    }
}
