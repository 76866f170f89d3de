// Pointwise maps, which copies and casts are too. pointwise_ops.h lists them.
#ifndef SPOOL_KERNELS_POINTWISE_H
#define SPOOL_KERNELS_POINTWISE_H

#include "kernels/family.h"
#include "kernels/pointwise_ops.h"

SPK_BEGIN

#define SPK_OP_NAME(name, ...) SPK_OP_##name,
typedef enum { SPK_POINTWISE_OPS(SPK_OP_NAME) SPK_OP_COUNT } spk_pointwise_op;

typedef enum { SPK_VALUE, SPK_GRAD_A, SPK_GRAD_B } spk_pointwise_part;

// The table's kinds, and what a gradient reads, as sets of its variables.
typedef enum { SPK_KIND_NUMBER, SPK_KIND_REAL, SPK_KIND_TEST } spk_pointwise_kind;
typedef enum {
    SPK_READS_ZERO = 0,
    SPK_READS_A = 1,
    SPK_READS_B = 2,
    SPK_READS_AB = SPK_READS_A | SPK_READS_B,
    SPK_READS_Y = 4,
    SPK_READS_G = 8,
    SPK_READS_SAME = 16,
} spk_pointwise_reads;

enum { SPK_OPERANDS = 3 };  // a (or y, for a gradient that reads it), b and g

// A view, or without one a constant, given in both forms.
typedef struct {
    const spi_view *view;
    double real;
    int64_t integer;
} spk_operand;

// Unlike other kernels, a map takes every dtype of its device: it converts each operand to T as it loads it, and the
// result to the dtype of `out` as it stores it (bool: not zero; integers: truncated, and wrapped; bf16 and f16: to
// nearest even).
typedef struct {
    spk_pointwise_op op;
    spk_pointwise_part part;
    sp_dtype compute;                    // T: f32, f64, or i64 for the value of an integer op
    const spi_view *out;                 // any strides; it may be the very view of an operand
    spk_operand operands[SPK_OPERANDS];  // of the shape of `out`, with any strides; those unused are constants
} spk_map;

// For an operand that spi_views_simplify has put in the result's order: the axis along which it has a stride of 1, if
// a walk along the last one would jump through it. Else -1.
static inline int spk_crossing_axis(const spi_view *view) {
    for (int axis = view->ndim - 2; axis >= 0 && view->stride[view->ndim - 1] > 1; axis--) {
        if (view->stride[axis] == 1) return axis;
    }
    return -1;
}

typedef struct spk_pointwise_kernels {
    void (*map)(const spk_map *map);
} spk_pointwise_kernels;

SPK_END

#endif
