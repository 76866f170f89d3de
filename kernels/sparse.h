// Attention over listed keys.
#ifndef SPOOL_KERNELS_SPARSE_H
#define SPOOL_KERNELS_SPARSE_H

#include "kernels/heads.h"

SPK_BEGIN

typedef struct {
    spk_heads heads;  // without v and out if only the mean weights are wanted
    double scale;
    const spi_view *index;  // i32 [B, Nq, K], contiguous, K >= 1: keys in 0 .. Nk - 1, or -1 for none
    // Whether each row is as a selection leaves it: rising keys, then -1. If not, pads may be anywhere, and a key
    // listed twice counts twice.
    bool ordered;
    spi_memory saved;  // saved_bytes of memory that the forward pass leaves for the backward one; NULL if there is none
    // NULL, or see spk_range. Whatever is listed has a key in its query's range.
    const spi_view *ranges;
    // Above 1, the index lists blocks of this many keys, there are ranges, and a query attends to those keys of its
    // blocks that are in its range. A block's mean weight is the sum of its keys'. K * key_block is below 2^31.
    int64_t key_block;
    spi_memory lse, dlse;  // as in spk_dense_problem
} spk_sparse_problem;

typedef struct spk_sparse_kernels {
    spk_path (*path)(const spk_sparse_problem *problem);  // reads no data, and neither `out` nor `saved`
    size_t (*saved_bytes)(const spk_sparse_problem *problem);
    // `mean_weights`, unless NULL, is a contiguous [B, Nq, K] of f32 (f64 for f64) that takes the attention weights
    // averaged over the heads, with zeros for the pads.
    void (*forward)(const spk_sparse_problem *problem, spi_memory mean_weights);
    // The problem has the forward pass's `out`: sum(dO O) spares a second gather of the keys. For single tokens the CPU
    // does without it, and uses sum(P dP).
    void (*backward)(const spk_sparse_problem *problem, const spk_heads *gradients);
    // May be NULL. Whether `backward` can do without gradients->v, and then adds dV to the first features of dK.
    bool (*joins_gradients)(const spk_sparse_problem *problem);
    // For a device without bf16: whether `forward` takes bf16 k and v beside an f32 q, and widens the rows that it
    // reads.
    bool widens_keys;
} spk_sparse_kernels;

SPK_END

#endif
