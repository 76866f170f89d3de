// Grid memory. With N(t) the cells that t reads, and g and r the gradients of the context and of the new state:
//
//     context[t] = sum over s in N(t) of q[t] . state[s]        dv[t]     = q[t] . r[t]
//     next[t]    = decay state[t] + outer(q[t], v[t])           ddecay    = sum of r * state
//     dq[t]      = r[t] . v[t] + sum over s in N(t) of state[s] . g[t]
//     dstate[s]  = decay r[s] + sum over the t that read s of outer(q[t], g[t])
#ifndef SPOOL_KERNELS_GRID_H
#define SPOOL_KERNELS_GRID_H

#include "kernels/family.h"

SPK_BEGIN

// i32. The list of cell t is cells[starts[t]] .. cells[starts[t + 1] - 1].
typedef struct {
    spi_memory starts, cells;
} spk_cell_lists;

// Every array is contiguous, on one device and of one dtype: f32 or f64. No size is 0. Results repeat bit for bit.
typedef struct {
    sp_dtype dtype;
    int64_t batch, heads, cells, latent, width;  // B, H, T, L, E
    bool shared_v, shared_decay;                 // whether one serves all heads
    spk_cell_lists sources;                      // the cells that each cell reads
    spk_cell_lists readers;                      // the cells that read each cell, in rising order
    spi_memory q;                                // [B, H, T, L]
    spi_memory v;                                // [B, 1 or H, T, E]
    spi_memory state;                            // [B, H, T, L, E], or NULL for zeros
    spi_memory decay;                            // [1 or H]
} spk_grid_problem;

typedef struct {
    spi_memory dcontext, dnext;  // upstream; NULL stands for zeros
    // NULL if not wanted. The caller sums dv and ddecay over what shares them.
    spi_memory dq;      // [B, H, T, L]
    spi_memory dv;      // [B, H, T, E]
    spi_memory dstate;  // [B, H, T, L, E]
    spi_memory ddecay;  // [B, T, H]
} spk_grid_gradients;

typedef struct spk_grid_kernels {
    // context [B, H, T, E] and next [B, H, T, L, E].
    void (*forward)(const spk_grid_problem *problem, spi_memory context, spi_memory next);
    void (*backward)(const spk_grid_problem *problem, const spk_grid_gradients *gradients);
} spk_grid_kernels;

SPK_END

#endif
