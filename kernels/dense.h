// Dense attention by tiled online softmax, in memory linear in the tokens.
#ifndef SPOOL_KERNELS_DENSE_H
#define SPOOL_KERNELS_DENSE_H

#include "kernels/heads.h"

SPK_BEGIN

// Dropout of the weights. Each row of [B, H, Nq] and each key has a random odd word, and a weight is kept if the
// product of its two words, wrapped to 32 bits, is above a threshold. That is three instructions a weight in any
// layout, where Philox takes twenty. Odd words are a group under this product, so weights are exactly independent
// unless they form a cycle of rows and keys, and a cycle shows only in the low bits.
typedef struct {
    spi_memory draws;   // NULL for no dropout, or i64 [B H Nq + Nk]: the rows', then the keys'
    int32_t threshold;  // -2^31 + p 2^32
    double factor;      // of the kept weights; 0 for no dropout
} spk_weight_dropout;

SPI_SHARED uint32_t spk_dropout_word(int64_t draw) { return 2 * (uint32_t)draw + 1; }
SPI_SHARED bool spk_keeps_weight(uint32_t row_word, uint32_t key_word, int32_t threshold) {
    return (int32_t)(row_word * key_word) > threshold;
}

typedef struct {
    spk_heads heads;
    double scale;
    bool causal;           // query i sees keys 0 .. i + Nk - Nq
    const spi_view *mask;  // NULL, or [B, H, Nq, Nk] with any strides: bool (true keeps), or added: f32 (f64 for f64)
    int cpu_tile;          // keys in a tile, at least 1; the kernel may round it
    // Contiguous [2, B, H, Nq] of f32 (f64 for f64): each row's log-sum-exp, in whatever form the backward pass wants
    // it. There is room for two parts, because under a mask that adds -1e9 to a whole row their sum would lose one.
    spi_memory log_sums;
    const spi_view *ranges;  // NULL, or see spk_range
    // NULL, or contiguous [B, H, Nq] of f32 (f64 for f64). The forward pass writes each row's natural log-sum-exp to
    // `lse`, with -inf for a row with no key, and the backward pass reads its upstream gradient from `dlse`.
    spi_memory lse, dlse;
    spk_weight_dropout dropout;  // it changes no log-sum-exp
} spk_dense_problem;

typedef struct spk_dense_kernels {
    spk_path (*path)(const spk_dense_problem *problem);  // reads no data, and neither `out` nor `log_sums`
    void (*forward)(const spk_dense_problem *problem);
    // `dmask`, unless NULL, is like the mask, with strides of 0 where that is broadcast, and is added to.
    void (*backward)(const spk_dense_problem *problem, const spk_heads *gradients, const spi_view *dmask);
} spk_dense_kernels;

SPK_END

#endif
