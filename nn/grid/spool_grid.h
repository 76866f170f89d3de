// Grid memory: a recurrent state in each of the T cells of a grid or a graph. Programs include <spool.h>, which
// includes this.
//
//     context[t] = sum over the neighbours s of t:  q[t] . state[s]     (it reads the old state)
//     state'[t]  = decay * state[t] + outer(q[t], v[t])
#ifndef SPOOL_GRID_H
#define SPOOL_GRID_H

#include "spool_attention.h"

SP_PUBLIC_BEGIN

// ---- Plans ----
// A plan lists each cell's neighbours. Build it once: it belongs to the current scope, and serves any device. It is
// copied to the current device when it is built, and to another one at its first use there.

typedef struct sp_grid_plan sp_grid_plan;

// The cell in row y and column x is y * width + x.
typedef struct {
    int64_t height, width;
    int64_t radius;   // 1: neighbours lie within this many rows and columns
    bool diagonals;   // true; false leaves a cross, the cells of the same row or column
    bool self_edges;  // true: a cell is its own neighbour
} sp_grid_config;

sp_grid_config sp_grid_defaults(int64_t height, int64_t width);
sp_grid_plan *sp_grid_plan_new(sp_grid_config config);
// Any directed graph: cell t reads neighbours[starts[t]] .. neighbours[starts[t + 1] - 1]. `starts` has cells + 1
// entries, the first of them 0. A neighbour listed twice counts twice, and one that is no cell is an error.
// The plan copies both arrays.
sp_grid_plan *sp_grid_plan_new_from_lists(int64_t cells, const int64_t *starts, const int64_t *neighbours);

// ---- The op ----

typedef struct {
    sp_tensor *out;    // the op's context [B, H, T, E], or the layer's output [B, T, hidden]
    sp_tensor *state;  // the new state [B, H, T, L, E]; sp_swap_state carries it to the next step
} sp_grid_result;

// q [B, H, T, L], v [B, 1 or H, T, E], state [B, H, T, L, E] or NULL for zeros, and decay: one value, or [H]. All four
// get gradients. Mixed precision computes it in f32. On failure both results are NULL.
sp_grid_result sp_grid_memory(const sp_grid_plan *plan, sp_tensor *q, sp_tensor *v, sp_tensor *state, sp_tensor *decay);
sp_executor_choice sp_grid_executor(const sp_grid_plan *plan, sp_tensor *q, sp_tensor *v, sp_tensor *state,
                                    sp_tensor *decay);

// ---- The layer ----
//     context, state = grid_memory(softmax(q_proj(x)), v_proj(x), state, sigmoid(decay_logit))
//     out = o_proj(the heads of context, side by side)
// The softmax is over each head's L slots, which keeps the state bounded.

typedef struct {
    int64_t hidden;
    int64_t n_heads;                // 1
    int64_t latent_dim, value_dim;  // 4, 32: L and E
    bool shared_value;              // false; true gives all heads one v
    double initial_decay;           // 0.125; above 0 and below 1
} sp_grid_layer_config;

typedef struct sp_grid_layer sp_grid_layer;

sp_grid_layer_config sp_grid_layer_defaults(int64_t hidden);
sp_grid_layer *sp_grid_layer_new(sp_module *parent, const char *name, sp_grid_layer_config config);
// x [B, T, hidden], and the state of the step before or NULL. The same weights run on a plan of any size.
sp_grid_result sp_grid_layer_forward(const sp_grid_layer *layer, const sp_grid_plan *plan, sp_tensor *x,
                                     sp_tensor *state);

SP_PUBLIC_END

#endif
