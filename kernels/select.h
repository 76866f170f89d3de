// Exact top-k selection of keys, in memory linear in the tokens.
#ifndef SPOOL_KERNELS_SELECT_H
#define SPOOL_KERNELS_SELECT_H

#include "kernels/family.h"

SPK_BEGIN

// Ties go to the lower index, and -0 ties with +0. Keys that score -inf or NaN, or that causal hides, are never taken.
typedef struct {
    // Either scores [B, Nq, Nk], or factors [B, Nq, S] and [B, Nk, S] of one dtype, whose dot products are summed in
    // f32 (f64 for f64) and never rounded further. Last strides are 1.
    const spi_view *scores, *sq, *sk;
    bool causal;  // query i sees keys 0 .. i + Nk - Nq
    // The result: i32 [B, Nq, topk], contiguous, with 1 <= topk < Nk < 2^31. Each row has its keys in rising order, and
    // then -1.
    const spi_view *index;
} spk_selection;

typedef struct spk_select_kernels {
    void (*select)(const spk_selection *selection);
} spk_select_kernels;

SPK_END

#endif
