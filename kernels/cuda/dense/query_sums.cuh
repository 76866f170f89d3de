// What surrounds a backward pass that walks over the scores once, with a block for each tile of keys: every query's
// terms, and the f32 sums to which all those blocks add dQ.
#pragma once
#include "kernels/cuda/dense/fragments.cuh"

namespace dense {

// A warp's 16 x 64 sums, in an order that makes its additions contiguous: four floats a lane, or one.
union WarpSums {
    static constexpr int kColumns = 64, kInTile = RowTerms::kRows / 16;
    float4 by_four[kColumns / 8][32];
    float by_one[kColumns / 8][4][32];
};

struct QuerySums {
    RowTerms *terms;  // [B, H, ceil(Nq / 64)]
    WarpSums *dq;     // [B, H, ceil(Nq / 64), panels, 4]
    int panels;       // of 64 columns; 0 where only the terms are wanted

    // Computes the terms and clears the sums.
    bool prepare(const Problem &p, int panel_count);
    // Scales and rounds the sums into p.dq.
    bool write_gradient(const Problem &p, bool by_four) const;
};

}  // namespace dense
