// Running sums and sums of squares, along the middle axis of a contiguous [outer, length, inner].
#ifndef SPOOL_KERNELS_STATISTICS_H
#define SPOOL_KERNELS_STATISTICS_H

#include <math.h>

#include "kernels/reduce.h"

SPK_BEGIN

// A variance, a standard deviation or a norm.
typedef struct {
    bool centred;    // the squares are those of the distances from the mean, and not from zero
    bool root;       // the result is a square root
    double divisor;  // of their sum
} spk_spread;

// Sums over some elements of their distances from an origin, and of the squares of those. They are f64, in which no
// square of an f32 overflows or underflows. With one of the elements as the origin, little cancels.
typedef struct {
    double count, origin, sum, squares;
} spk_moments;

// Those of both sets of elements, about the origin of the first.
SPI_SHARED spk_moments spk_join_moments(spk_moments a, spk_moments b) {
    if (a.count == 0 || b.count == 0) return a.count == 0 ? b : a;
    double shift = b.origin - a.origin, sum = b.sum + b.count * shift;
    spk_moments both = {a.count + b.count, a.origin, a.sum + sum, a.squares + b.squares + shift * (b.sum + sum)};
    return both;
}

SPI_SHARED double spk_spread_of(spk_spread spread, spk_moments moments) {
    double squares = moments.squares - (spread.centred ? moments.sum / moments.count * moments.sum : 0);
    double mean = (squares < 0 ? 0 : squares) / spread.divisor;
    return spread.root ? sqrt(mean) : mean;
}

// Results repeat bit for bit.
typedef struct spk_statistics_kernels {
    // out[i] is the sum of x up to i, or with `reverse` from i on. It has the shape and dtype of x. Rounding must not
    // grow with the length as a running sum's does in f32.
    void (*cumsum)(const spk_reduction *x, bool reverse, spi_memory out);
    // x is f32 or f64, and `out` [outer, inner] of its dtype.
    void (*spread)(const spk_reduction *x, spk_spread spread, spi_memory out);
} spk_statistics_kernels;

SPK_END

#endif
