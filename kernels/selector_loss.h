// The selector's loss and its gradients, in one pass.
#ifndef SPOOL_KERNELS_SELECTOR_LOSS_H
#define SPOOL_KERNELS_SELECTOR_LOSS_H

#include "kernels/heads.h"

SPK_BEGIN

// A query's loss is KL(target || softmax(scale sq . sk)) over its listed keys, with 0 log 0 = 0, and is zero if it has
// none. Whatever is no view here is contiguous f32, or f64 for f64.
typedef struct {
    const spi_view *sq, *sk;  // [B, Nq, S] and [B, Nk, S], of one dtype, with last strides of 1; no size is 0
    double scale;
    const spi_view *index;  // as in spk_sparse_problem
    bool ordered;
    spi_memory target;  // [B, Nq, K]: the mean weights of sparse attention
    spi_memory losses;  // [B, Nq]
    // The gradients of the sum of the losses, or both NULL. dsq [B, Nq, S] is filled, and dsk [B, Nk, S] added to.
    spi_memory dsq, dsk;
    // NULL, or as in spk_selection. Then sq and dsq are [B, Nq, J, S], and dsw [B, Nq, J] is filled with them.
    const spi_view *sw;
    spi_memory dsw;
    bool has_ranges;  // whether rows of sk that no query lists may hold NaN
} spk_selector_problem;

typedef struct spk_selector_loss_kernels {
    void (*over_listed_keys)(const spk_selector_problem *problem);
    // The loss over every key that a query sees, with no index and no target: it finds the weights from the heads' q
    // and k. False, with nothing done, if it does not take the problem. A back end need not have it, and it is given
    // no selector heads and no ranges.
    bool (*over_all_keys)(const spk_selector_problem *problem, const spk_heads *heads, double scale, bool causal);
} spk_selector_loss_kernels;

SPK_END

#endif
