// What the workloads share: the options, and timing that matches bench/peers/timing.py.
#ifndef SPOOL_BENCH_H
#define SPOOL_BENCH_H

#include <spool.h>

typedef struct {
    bool gpu;
    sp_dtype dtype;    // bf16 on CUDA unless --f32 is given, else f32
    const char *only;  // a text that the shape or the peer must hold
    bool graph;        // replay each step as a CUDA graph
    bool profile;
    bool mixed;  // models run in mixed precision on the CPU too
} bench_options;

enum { MAX_INPUTS = 8 };

// What one timed step works on.
typedef struct {
    const void *problem;
    sp_tensor *inputs[MAX_INPUTS];  // the gradients of these and of `module` are dropped after each step
    sp_tensor *upstreams[2];
    sp_module *module;
    void *object;  // a layer or a plan
} bench_state;

typedef struct {
    const char *workload, *peer;
    char shape[96];
    int runs;
    const void *problem;
    // Runs only if the line is wanted, in a scope that lasts for the measurement.
    void (*prepare)(bench_state *state, const bench_options *options);
    void (*step)(const bench_state *state);
    int steps_a_run;       // queued without waiting; 0 stands for 3 on a GPU and 1 on the CPU
    bool slow;             // a step takes so long that one warms up, and one makes a run
    double floor_seconds;  // unless 0, the line gives this share of its time as "roofline"
} bench_line;

// Prints one JSON line with the median milliseconds of a step, or with why it failed. Returns its seconds, or 0.
double measure(const bench_line *line, const bench_options *options);
bool any_line_failed(void);
int lines_measured(void);

sp_tensor *random_values(sp_shape shape, sp_dtype dtype);
// The same, wanting a gradient.
sp_tensor *random_leaf(sp_shape shape, sp_dtype dtype);
void backward_from(sp_tensor *out, sp_tensor *upstream);

void bench_dsa(const bench_options *options);
void bench_dsa_variants(const bench_options *options);
void bench_tiny(const bench_options *options);
void bench_scaling(const bench_options *options);
void bench_block(const bench_options *options);
void bench_dense(const bench_options *options);
void bench_rho(const bench_options *options);
void bench_gpt2(const bench_options *options);
void bench_llama(const bench_options *options);
void bench_lm(const bench_options *options);
void bench_conv(const bench_options *options);
void bench_ops(const bench_options *options);
void bench_matmul(const bench_options *options);
void bench_mla(const bench_options *options);
void bench_grouped(const bench_options *options);
void bench_decode(const bench_options *options);
void bench_indexer(const bench_options *options);
void bench_blocks(const bench_options *options);
void bench_packed(const bench_options *options);
void bench_patterns(const bench_options *options);
void bench_sweep(const bench_options *options);
void bench_selector_loss(const bench_options *options);
void bench_ceilings(const bench_options *options);

typedef struct {
    double flops, bytes;  // a second
} ceilings;

// Of a large matmul and a large copy, which it prints as lines.
ceilings measure_ceilings(const bench_options *options);

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof *(array)))

#endif
