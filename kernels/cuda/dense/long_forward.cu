// The forward pass of dense attention over long sequences, with mma.
//
// Each of a block's four warps owns 32 queries. Values arrive while the scores are computed, and the next keys while
// the values are summed, so one buffer of each is enough. Two blocks fit on an SM, and one's products fill the time of
// the other's softmax.
#include "kernels/cuda/dense/dropout.cuh"
#include "kernels/cuda/dense/mma.cuh"

namespace dense {
namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps, kTiles = 2, kQueries = 16 * kTiles * kWarps;

template <int Width>
struct Shared {
    static constexpr int kStep = Width == 64 ? 128 : 64;  // as many keys as there are registers for
    Row<Width> q[kQueries], k[kStep], v[kStep];
};

template <int Width, bool Drops>
__global__ __launch_bounds__(kThreads, 2) void forward_kernel(const __grid_constant__ Problem p) {
    constexpr int kStep = Shared<Width>::kStep;
    auto &shared = *dynamic_shared<Shared<Width>>();
    Place at(p.heads, p.queries, true, kWarps, 16 * kTiles);
    const int kv_head = at.head / int(p.group), key_end = int(p.keys_seen(at.first + kQueries));
    const float factor = float(p.scale * kLog2E);
    if (key_end > 0) {
        copy_tile<kThreads>(shared.q, p.q, at.batch, at.head, at.first, p.queries, p.key_width);
        copy_tile<kThreads>(shared.k, p.k, at.batch, kv_head, 0, p.keys, p.key_width);
    }

    Sums<Width> out[kTiles] = {};
    OnlineSoftmax softmax[kTiles];
    auto step = [&](int key, auto hides) {
        await_copies();
        copy_tile<kThreads>(shared.v, p.v, at.batch, kv_head, key, p.keys, p.value_width);
        Sums<kStep> s[kTiles];
        dot_rows(s, shared.q + at.offset, shared.k);
#pragma unroll
        for (int m = 0; m < kTiles; m++)
            if (hides.value) hide_unseen<false>(s[m], p, at.batch, at.head, at.warp_first + 16 * m, key);
        await_copies();
        if (key + kStep < key_end)
            copy_tile<kThreads>(shared.k, p.k, at.batch, kv_head, key + kStep, p.keys, p.key_width);
        Operand<kStep> weights[kTiles];
#pragma unroll
        for (int m = 0; m < kTiles; m++) {
            softmax[m].step(s[m], factor);
            drop<Drops, false>(s[m], p, at.batch, at.head, at.warp_first + 16 * m, key);
        }
        round_to_operands(weights, s);
        // Late steps seldom raise a highest score. The branch also keeps the compiler from starting the next product
        // while the scores still fill the registers.
#pragma unroll
        for (int m = 0; m < kTiles; m++)
            if (__ballot_sync(kFullWarp, softmax[m].shrink[0] != 1 || softmax[m].shrink[1] != 1))
                scale_rows(out[m], softmax[m].shrink);
        add_weighted_rows(out, weights, shared.v);
    };
    int key = 0;
    const int all_see = p.mask_kind == Mask::kNone ? int(p.keys_seen(at.first + 1)) : 0;
    for (; key + kStep <= all_see; key += kStep) step(key, std::false_type());
    for (; key < key_end; key += kStep) step(key, std::true_type());
#pragma unroll
    for (int m = 0; m < kTiles; m++) softmax[m].write<Drops>(out[m], p, at.batch, at.head, at.warp_first + 16 * m);
}

}  // namespace

bool long_accepts(const Problem &p) {
    int64_t widest = spi_max(p.key_width, p.value_width);
    int64_t stride = spi_max(spi_max(p.q.row_stride, p.k.row_stride), spi_max(p.v.row_stride, p.dout.row_stride));
    return mma_accepts(p) && stride < kMostTileStride && !p.ranges && widest > 32 && widest <= 128 && p.queries > 96 &&
           p.keys > 96 && p.mask_kind != Mask::kAdd && float(p.scale) > 0;
}

void long_forward(Problem p) {
    if (!pack_mask(p, false)) return;
    unsigned blocks = unsigned(p.batches * p.heads * ceil_div(p.queries, kQueries));
    with_dropout(p, [&](auto drops) {
        return spi_max(p.key_width, p.value_width) <= 64
                   ? launch(forward_kernel<64, drops>, blocks, kThreads, sizeof(Shared<64>), p)
                   : launch(forward_kernel<128, drops>, blocks, kThreads, sizeof(Shared<128>), p);
    });
}

}  // namespace dense
