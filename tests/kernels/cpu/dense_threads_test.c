// The CPU's dense kernel cuts one head between threads, and makes heads that share a mask's gradient take turns.
#include <omp.h>
#include <stdio.h>

#include "tests/support/property.h"

enum { Q, K, V, MASK, INPUTS };

static void run_dense(sp_tensor *const *inputs, const void *causal, sp_tensor **outputs) {
    sp_attention_options options = sp_attention_options_defaults();
    options.causal = *(const bool *)causal;
    options.mask = inputs[MASK];
    outputs[0] = sp_attention_with(inputs[Q], inputs[K], inputs[V], options);
}

static problem draw_problem(const bool *causal, int64_t batch, int64_t heads) {
    const int64_t queries = 40 + draw_length(200), keys = 40 + draw_length(200);
    problem problem = {run_dense, causal, {draw_normal(SP_SHAPE(batch, heads, queries, 12))}, ""};
    problem.inputs[K] = draw_normal(SP_SHAPE(batch, heads, keys, 12));
    problem.inputs[V] = draw_normal(SP_SHAPE(batch, heads, keys, 9));
    problem.inputs[MASK] = draw_normal(SP_SHAPE(DRAW_FROM(1, queries), keys));
    (void)snprintf(problem.description, sizeof problem.description, "N %d/%d", (int)queries, (int)keys);
    return problem;
}

// The output, and the gradients of its sum of squares, end to end.
static sp_tensor *all_results(const problem *problem) {
    sp_tensor *x[INPUTS], *parts[INPUTS + 1];
    for (int i = 0; i < INPUTS; i++) x[i] = leaf_copy(sp_cast(problem->inputs[i], SP_F32));
    run_dense(x, problem->options, &parts[INPUTS]);
    sp_backward(sp_sum(sp_mul(parts[INPUTS], parts[INPUTS]), SP_ALL_AXES));
    for (int i = 0; i <= INPUTS; i++) parts[i] = sp_reshape(i < INPUTS ? sp_grad(x[i]) : parts[i], SP_SHAPE(-1));
    return sp_concat((sp_tensors){INPUTS + 1, parts}, 0);
}

START_TEST(any_thread_count_is_right_and_repeats) {
    sp_seed(_i);
    const int threads = omp_get_max_threads();
    omp_set_num_threads(1 + _i % 5);
    const bool causal = _i % 2;
    const problem problem = _i < 10 ? draw_problem(&causal, 1, 1) : draw_problem(&causal, 2, 2);
    check_against_reference(&problem);
    assert_close(all_results(&problem), all_results(&problem), 0);
    omp_set_num_threads(threads);
}
END_TEST

void add_tests(void) { add_cpu_test(any_thread_count_is_right_and_repeats, 15); }
