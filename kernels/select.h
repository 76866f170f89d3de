// Exact top-k selection of keys, in memory linear in the tokens.
#ifndef SPOOL_KERNELS_SELECT_H
#define SPOOL_KERNELS_SELECT_H

#include "kernels/heads.h"

SPK_BEGIN

// Ties go to the lower index, and -0 ties with +0. Keys that score -inf or NaN, or that are out of sight, are never
// taken.
typedef struct {
    // Either scores [B, Nq, Nk], or factors [B, Nq, S] and [B, Nk, S] of one dtype, whose dot products are summed in
    // f32 (f64 for f64) and never rounded further. Last strides are 1.
    const spi_view *scores, *sq, *sk;
    bool causal;  // query i sees keys 0 .. i + Nk - Nq
    // The result: i32 [B, Nq, topk], contiguous, with 1 <= topk < Nk < 2^31. Each row has its keys in rising order, and
    // then -1.
    const spi_view *index;
    // NULL, or the weights [B, Nq, J] of several heads, in f32 (f64 for f64) with a last stride of 1. Then sq is
    // [B, Nq, J, S], and a score is the sum over j of sw[j] * relu(sq[j] . sk).
    const spi_view *sw;
    const spi_view *ranges;  // NULL, or see spk_range
    // The first `sinks` and the last `recent` keys of a range rank above all others. Both are 0 without ranges, and
    // together at most topk.
    int64_t recent, sinks;
} spk_selection;

typedef struct spk_select_kernels {
    void (*select)(const spk_selection *selection);
    // May be NULL. Copies a user's lists, i32 or i64, to i32; both are contiguous. A key outside -1 .. keys - 1 becomes
    // -1, and is reported to the spi_device_state.
    void (*check_keys)(const spi_view *given, int64_t keys, const spi_view *index, spi_memory state);
} spk_select_kernels;

SPK_END

#endif
