// A Linear that can be given a low-rank adapter (LoRA).
#ifndef LM_PROJECTION_H
#define LM_PROJECTION_H

#include <spool.h>

typedef struct {
    sp_linear *linear;
    sp_dtype dtype;
    sp_tensor *down, *up;  // NULL, or [rank, in] and [out, rank]: the weight is then as if up x down were added to it
} projection;

projection projection_new(sp_module *parent, const char *name, int64_t in, int64_t out, bool bias, sp_dtype dtype);
sp_tensor *projection_weight(const projection *p);

// The adapter's parameters go into `module`. It starts as zero.
void projection_add_adapter(projection *p, sp_module *module, int64_t rank);
// Adds the adapter to the weight, and makes it zero again.
void projection_merge_adapter(const projection *p);

// x as a matrix of this dtype takes it. Against bf16, an f32 x would have the matrix widened at each call.
sp_tensor *operand_for(sp_dtype dtype, sp_tensor *x);
// outputs[i] = p[i](x), for up to 3 projections.
void project(const projection *p, int count, sp_tensor *x, sp_tensor **outputs);
sp_tensor *project_one(const projection *p, sp_tensor *x);
sp_tensor *project_onto(const projection *p, sp_tensor *x, sp_tensor *residual);  // residual + p(x)
// As sp_feed_forward. All of them have adapters, or none.
sp_tensor *project_through(const projection *gate, const projection *up, const projection *down,
                           sp_tensor *(*activation)(sp_tensor *x), sp_tensor *x, sp_tensor *residual);

#endif
