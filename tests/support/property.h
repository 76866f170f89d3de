// Seeded property tests: a drawn problem runs fused, and is compared with the f64 reference executor on the CPU.
#ifndef SPOOL_TESTS_SUPPORT_PROPERTY_H
#define SPOOL_TESTS_SUPPORT_PROPERTY_H

#include "tests/support/support.h"

enum { MOST_INPUTS = 11, MOST_OUTPUTS = 5 };

typedef struct {
    // Fills in some outputs. Inputs that the problem lacks are NULL.
    void (*run)(sp_tensor *const *inputs, const void *options, sp_tensor **outputs);
    const void *options;
    sp_tensor *inputs[MOST_INPUTS];  // the float ones exact in bf16, so that every dtype sees the same problem
    char description[200];
} problem;

// These draw from the library's stream, which sp_seed starts.
int64_t draw_below(int64_t limit);
#define DRAW_FROM(...) ((const int64_t[]){__VA_ARGS__})[draw_below(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t))]
// A count that is often just below, at or just above a tile's edge.
int64_t draw_length(int64_t most);
sp_tensor *draw_normal(sp_shape shape);
// Quarters: their dot products are exact in f32 in any order of summation, and often tie.
sp_tensor *draw_coarse(sp_shape shape);

// Checks the outputs and every gradient, in each dtype that the current device fuses, with inputs of drawn strides. In
// bf16 the fused error may be twice the reference executor's own, plus a floor.
void check_against_reference(const problem *problem);

#endif
