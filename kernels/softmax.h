// Softmax and cross-entropy over contiguous rows.
#ifndef SPOOL_KERNELS_SOFTMAX_H
#define SPOOL_KERNELS_SOFTMAX_H

#include "kernels/family.h"

SPK_BEGIN

// The target that counts for nothing.
enum { SPK_IGNORED_TARGET = -100 };

// Losses are summed times this power of two, so that the sum overflows only where the mean does.
#define SPK_LOSS_UNIT 0x1p-64F

// `statistics` and `totals` are f32, or f64 for f64. The forward pass writes them for the backward one.
typedef struct {
    const spi_view *logits;  // [rows, classes]
    spi_memory target;       // i64 [rows]
    // [rows, 2]: the largest logit, and the sum of exp(logit - largest) or, as the device prefers, its logarithm. As
    // one log-sum-exp, the first would round the second away.
    spi_memory statistics;
    spi_memory totals;  // [2]: the mean loss, and the number of targets that count
    spi_memory state;   // the spi_device_state, which takes a target that is no class
    int64_t divisor;    // 0; or the summed loss is divided by this, and not by that number
} spk_cross_entropy;

// All memory here holds a contiguous [rows, length] of the dtype of the view.
typedef struct spk_softmax_kernels {
    // A row of nothing but -inf gives zeros, or -inf with `take_log`.
    void (*forward)(const spi_view *x, bool take_log, spi_memory y);
    // dx = y (dy - sum(dy y)), or dy - exp(y) sum(dy) with `take_log`.
    void (*backward)(const spi_view *y, bool take_log, spi_memory dy, spi_memory dx);
    void (*cross_entropy)(const spk_cross_entropy *loss);
    // `upstream` is one value, of the dtype of the totals. Ignored rows get zeros.
    // `dlogits` may be the logits.
    void (*cross_entropy_backward)(const spk_cross_entropy *loss, spi_memory upstream, spi_memory dlogits);
    // Whether `forward` and `backward` also take [outer, length, inner], along the middle axis.
    bool takes_columns;
    // Optional: `cross_entropy`, which in the same pass turns the logits into the gradient of the summed loss.
    void (*cross_entropy_in_place)(const spk_cross_entropy *loss);
} spk_softmax_kernels;

SPK_END

#endif
