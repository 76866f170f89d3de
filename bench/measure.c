#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bench/bench.h"
#include "examples/cli/clock.h"

enum { WARMUP_STEPS = 3, MAX_RUNS = 10 };

static int measured, failed;

bool any_line_failed(void) { return failed > 0; }
int lines_measured(void) { return measured; }

sp_tensor *random_values(sp_shape shape, sp_dtype dtype) {
    sp_scope scope = sp_scope_open();
    sp_use_dtype(dtype);
    return sp_scope_return(scope, sp_randn(shape));
}

sp_tensor *random_leaf(sp_shape shape, sp_dtype dtype) {
    return sp_set_requires_grad(random_values(shape, dtype), true);
}

void backward_from(sp_tensor *out, sp_tensor *upstream) { sp_backward_from(SP_TENSORS(out), SP_TENSORS(upstream)); }

typedef struct {
    const bench_line *line;
    bench_state state;
    sp_step *graph;  // NULL unless the step is replayed
} measurement;

static void call_step(void *context) {
    const measurement *m = context;
    sp_scope scope = sp_scope_open();
    m->line->step(&m->state);
    sp_scope_close(scope);
    for (int i = 0; i < MAX_INPUTS; i++) {
        sp_tensor *input = m->state.inputs[i];
        if (input && sp_requires_grad(input)) sp_set_grad(input, NULL);
    }
    if (m->state.module) sp_zero_grad(m->state.module);
}

// The seconds of one step, averaged over `count` that are queued without waiting for the GPU.
static double time_steps(measurement *m, int count) {
    double start = seconds_now();
    for (int step = 0; step < count; step++) {
        if (m->graph)
            sp_step_run(m->graph);
        else
            call_step(m);
    }
    sp_synchronize();
    return (seconds_now() - start) / count;
}

static int compare_doubles(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static double median_seconds(measurement *m, bool gpu) {
    const bench_line *line = m->line;
    double times[MAX_RUNS];
    int runs = line->runs < MAX_RUNS ? line->runs : MAX_RUNS;
    int steps = line->steps_a_run ? line->steps_a_run : gpu && !line->slow ? 3 : 1;
    for (int run = 0; run < runs; run++) times[run] = time_steps(m, steps);
    qsort(times, runs, sizeof *times, compare_doubles);
    return (times[(runs - 1) / 2] + times[runs / 2]) / 2;
}

static void print_failure(void) {
    printf("\"failed\": \"");
    for (const char *c = sp_error(); *c; c++) printf(*c == '"' || *c == '\\' ? "\\%c" : "%c", *c);
    printf("\"");
}

double measure(const bench_line *line, const bench_options *options) {
    if (!strstr(line->shape, options->only) && !strstr(line->peer, options->only)) return 0;
    measured++;
    sp_scope scope = sp_scope_open();
    sp_seed(0);
    measurement m = {line, .state.problem = line->problem};
    line->prepare(&m.state, options);
    if (options->gpu && options->dtype == SP_F32) sp_use_mixed_precision(false);
    if (options->graph && !line->slow) m.graph = sp_step_new(call_step, &m);
    if (m.graph) sp_reset_peak_bytes(sp_current_device());  // what a replay uses is allocated while it is captured
    time_steps(&m, line->slow ? 1 : WARMUP_STEPS);
    if (!m.graph) sp_reset_peak_bytes(sp_current_device());
    double seconds = median_seconds(&m, options->gpu);

    printf("{\"workload\": \"%s\", \"shape\": \"%s\", \"peer\": \"%s\", ", line->workload, line->shape, line->peer);
    if (sp_error()) {
        print_failure();
        failed++;
    } else {
        printf("\"ms\": %.4f", 1e3 * seconds);
        if (line->floor_seconds > 0) printf(", \"roofline\": %.3f", line->floor_seconds / seconds);
        if (options->gpu) printf(", \"mib\": %zu", sp_peak_bytes(sp_current_device()) >> 20);
    }
    printf("}\n");
    fflush(stdout);

    // A step of its own, since the profiler waits for the GPU after each op.
    if (options->profile && !sp_error()) {
        sp_profile_start();
        call_step(&m);
        sp_profile_stop();
        const char *report = sp_profile_report();
        fprintf(stderr, "%s\n", report ? report : sp_error());
    }
    sp_scope_close(scope);
    if (sp_error()) seconds = 0;
    sp_clear_error();
    sp_release_cached_memory();
    return seconds;
}
