// Selection from long rows of scores, a block for each.
#include "kernels/cuda/select/digits.cuh"

namespace {

constexpr int kHeld = 32, kMostThreads = 1024;

// With `Holds`, a thread reads kHeld scores once, and keeps their ranks in registers. Longer rows are read in each
// pass.
template <int Threads, bool Holds>
__global__ void __launch_bounds__(Threads, kMostThreads / Threads)
    select_kernel(Selection s, Slab slab, Rows<float> scores) {
    using Digits = DigitSelection<Threads>;
    // Under causal the last queries have the most keys, so they start first.
    int64_t query = gridDim.x - 1 - blockIdx.x, batch = slab.first_batch + blockIdx.y;
    spk_range range = s.range(batch, slab.first_query + query);
    const float *row = scores.row(blockIdx.y, 0, query) + range.start;
    int count = range.end - range.start, *result = s.result(batch, slab.first_query + query), taken;
    auto put = [&](int n, int place) { result[n] = range.start + place; };
    if constexpr (Holds) {
        int first = warp_id() * 32 * kHeld, own = first + lane_id();
        unsigned ranks[kHeld];
        if (first < count) {
#pragma unroll
            for (int i = 0; i < kHeld; i++) ranks[i] = rank_of(32 * i < count - own ? row[own + 32 * i] : -INFINITY);
        }
        if (first < count && (first < s.sinks || first + 32 * kHeld > count - s.recent)) {
#pragma unroll
            for (int i = 0; i < kHeld; i++) ranks[i] = s.with_forced(ranks[i], own + 32 * i, count);
        }
        auto each_rank = [&](auto visit) {
            if (first >= count) return;
#pragma unroll
            for (int i = 0; i < kHeld; i++) visit(ranks[i], own + 32 * i);
        };
        taken = Digits::take_best(s.topk, each_rank, put);
    } else {
        auto rank_at = [&](int place) { return s.with_forced(rank_of(row[place]), place, count); };
        taken = Digits::take_best_of(count, s.topk, rank_at, put);
    }
    for (int n = taken + threadIdx.x; n < s.topk; n += Threads) result[n] = -1;
}

}  // namespace

bool row_selection_accepts(const Selection &s) {
    constexpr int kLeastKeys = 2048, kLeastTaken = 128;  // below those a warp for each row is enough
    constexpr int kMostKeys = 1 << 30;
    return s.keys >= kLeastKeys && s.keys <= kMostKeys && s.topk >= kLeastTaken;
}

bool select_from_rows(const Selection &s, Slab slab, Rows<float> scores) {
    int64_t longest = s.most_visible(slab);
    auto launch_with = [&](auto kernel, int threads) {
        return launch(kernel, dim3(unsigned(slab.queries), unsigned(slab.batches)), threads, 0, s, slab, scores);
    };
    if (longest <= 256 * kHeld) return launch_with(select_kernel<256, true>, 256);
    if (longest <= 512 * kHeld) return launch_with(select_kernel<512, true>, 512);
    if (longest <= kMostThreads * kHeld) return launch_with(select_kernel<kMostThreads, true>, kMostThreads);
    return launch_with(select_kernel<kMostThreads, false>, kMostThreads);
}
