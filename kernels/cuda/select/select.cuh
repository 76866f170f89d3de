// The exact top k of one row, by one warp, which every way of selecting ends in.
#pragma once
#include "kernels/cuda/device/ptx.cuh"
#include "kernels/cuda/sparse/sparse.cuh"
#include "kernels/select.h"

constexpr int kMostListWarps = 4;

// Scores are compared as unsigned ranks in the same order. Those that are never taken have rank 0.
template <typename A>
using Rank = std::conditional_t<sizeof(A) == 8, unsigned long long, unsigned>;

__device__ __forceinline__ unsigned rank_of(float score) {
    unsigned bits = score == 0 ? 0 : __float_as_uint(score);
    return !(score > -INFINITY) ? 0 : bits >> 31 ? ~bits : bits | 1u << 31;
}
__device__ __forceinline__ unsigned long long rank_of(double score) {
    unsigned long long bits = score == 0 ? 0 : __double_as_longlong(score);
    return !(score > -INFINITY) ? 0 : bits >> 63 ? ~bits : bits | 1ull << 63;
}

__device__ __forceinline__ float score_of(unsigned rank) {
    return __uint_as_float(rank >> 31 ? rank ^ 1u << 31 : ~rank);
}

__device__ __forceinline__ unsigned lanes_below() { return (1u << lane_id()) - 1; }

template <typename R>
__device__ __forceinline__ R highest_in_warp(R rank) {
    if constexpr (sizeof(R) == 4)
        return warp_max_unsigned(rank);
    else
        return warp_max(rank);
}

// The best k of some ranks are those above `rank`, and the first `ties` that equal it.
template <typename R>
struct Cut {
    R rank;  // 0 if fewer than k ranks are above 0
    int ties;
};

// Bisects between the lowest rank and the highest, and stops as soon as exactly k reach the middle.
template <typename R>
__device__ __forceinline__ Cut<R> find_cut(const R *ranks, int count, int k) {
    constexpr int kHeld = 4;  // a lane's first ranks stay in registers
    R held[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; i++) held[i] = 32 * i + lane_id() < count ? ranks[32 * i + lane_id()] : 0;
    auto each_rank = [&](auto visit) {
#pragma unroll
        for (R rank : held) visit(rank);
        if (count <= 32 * kHeld) return;
#pragma unroll 4
        for (int i = 32 * kHeld + lane_id(); i < count; i += 32) visit(ranks[i]);
    };
    R low = 0, high = 0;
    int reach = 0, above_high = 0;
    each_rank([&](R rank) { low = max(low, R(0) - rank), high = max(high, rank), reach += rank > 0; });
    low = R(0) - highest_in_warp(low), high = highest_in_warp(high), reach = warp_sum_int(reach);
    if (reach < k) return {0, 0};
    while (reach != k && low < high) {
        R middle = high - (high - low) / 2;
        reach = 0;
        each_rank([&](R rank) { reach += rank >= middle; });
        reach = warp_sum_int(reach);
        if (reach >= k)
            low = middle;
        else
            high = middle - 1, above_high = reach;
    }
    return {low, reach == k ? k : k - above_high};
}

// Some queries of some batches. Taking rows a slab at a time bounds the scratch memory.
struct Slab {
    int64_t first_batch, batches, first_query, queries;
    __host__ __device__ int64_t rows() const { return batches * queries; }
};

// The rows of a selection.
struct Selection {
    int64_t batches, queries;
    int keys, topk;
    bool causal;
    int *index;
    int64_t capacity;  // of a warp's list
    const spk_range *ranges;
    int recent, sinks;

    explicit Selection(const spk_selection &s)
        : batches(s.index->size[0]),
          queries(s.index->size[1]),
          keys(int(s.scores ? s.scores->size[2] : s.sk->size[1])),
          topk(int(s.index->size[2])),
          causal(s.causal),
          index(static_cast<int *>(spk_data(s.index))),
          capacity(round_up(spi_min(topk + topk / 2 + int64_t(64), keys), 32) + 32),
          ranges(spk_ranges(s.ranges)),
          recent(int(s.recent)),
          sinks(int(s.sinks)) {}

    __device__ int visible(int64_t query) const {
        return causal ? int(min(max(query + 1 + keys - queries, int64_t(0)), int64_t(keys))) : keys;
    }
    __device__ spk_range range(int64_t batch, int64_t query) const {
        return ranges ? ranges[batch * queries + query] : spk_range{0, visible(query)};
    }
    // The rank of the key at this place among the `count` of a range.
    template <typename R>
    __device__ R with_forced(R rank, int64_t place, int64_t count) const {
        return rank && (place < sinks || place >= count - recent) ? ~R(0) : rank;
    }
    // A bound on the keys that a query of the slab sees.
    int64_t most_visible(Slab slab) const {
        return causal ? spi_min(spi_max(slab.first_query + slab.queries + keys - queries, 0), keys) : keys;
    }
    __device__ int *result(int64_t batch, int64_t query) const { return index + (batch * queries + query) * topk; }

    // What is left of a range between its forced keys.
    __device__ spk_range unforced(spk_range range) const {
        int start = range.start + min(sinks, range.end - range.start);
        return {start, max(start, range.end - recent)};
    }

    Slab largest_slab(int64_t most_rows) const {
        constexpr int64_t kMostInGrid = 65535;
        int64_t rows = spi_max(most_rows, 1), slab_queries = spi_min(rows, queries);
        return {0, spi_min(spi_min(rows / slab_queries, batches), kMostInGrid), 0, slab_queries};
    }
    // Stops when `body` returns false.
    template <typename Body>
    void each_slab(Slab largest, Body body) const {
        for (int64_t b = 0; b < batches; b += largest.batches)
            for (int64_t q = 0; q < queries; q += largest.queries)
                if (!body(Slab{b, spi_min(largest.batches, batches - b), q, spi_min(largest.queries, queries - q)}))
                    return;
    }

    template <typename R>
    __host__ __device__ size_t list_bytes() const {
        return capacity * (sizeof(R) + sizeof(int));
    }
    // The warps in a block, of which each has a list in shared memory.
    template <typename R>
    int list_warps() const {
        return list_bytes<R>() <= 4096 ? kMostListWarps : 1;
    }
};

// A warp's list of keys in rising order, with their ranks.
template <typename R>
struct KeyList {
    R *ranks;
    int *keys;
    int count = 0;

    __device__ KeyList(const Selection &s, char *memory)
        : ranks(reinterpret_cast<R *>(memory)), keys(reinterpret_cast<int *>(ranks + s.capacity)) {}

    // Cuts the list back to its best k, and returns a rank that a later key must beat to join them.
    __device__ __forceinline__ R keep_best(int k) {
        return take_best(k, [&](int at, int key, R rank) { keys[at] = key, ranks[at] = rank; });
    }

    __device__ __forceinline__ void write_best(int k, int *row) {
        take_best(k, [&](int at, int key, R) { row[at] = key; });
#pragma unroll 1
        for (int i = count + lane_id(); i < k; i += 32) row[i] = -1;
    }

   private:
    template <typename Put>
    __device__ __forceinline__ R take_best(int k, Put put) {
        __syncwarp();
        Cut<R> cut = find_cut(ranks, count, k);
        int kept = 0;
#pragma unroll 1
        for (int first = 0; first < count; first += 32) {
            int i = first + lane_id(), key = keys[i];
            R rank = i < count ? ranks[i] : 0;
            unsigned ties = __ballot_sync(kFullWarp, rank == cut.rank);
            bool keep = rank > cut.rank || (rank == cut.rank && __popc(ties & lanes_below()) < cut.ties);
            unsigned keepers = __ballot_sync(kFullWarp, keep);
            __syncwarp();
            if (keep) put(kept + __popc(keepers & lanes_below()), key, rank);
            kept += __popc(keepers);
            cut.ties -= __popc(ties);
        }
        __syncwarp();
        count = kept;
        return cut.rank;
    }
};

// Rows of scores for a slab, whose length is a multiple of kScoreTile. Only the tiles that a query sees need be
// written.
constexpr int kScoreTile = 64;
// Those of several bf16 heads, on Hopper.
bool head_scores_accept(const spk_selection &selection);
bool score_heads(const spk_selection &selection, Slab slab, Rows<float> scores);
// From long rows of scores, which start at the slab's first.
bool row_selection_accepts(const Selection &s);
bool select_from_rows(const Selection &s, Slab slab, Rows<float> scores);

// bf16 factors on the tensor cores.
bool factor_selection_accepts(const spk_selection &selection);
void select_from_factors(const spk_selection &selection);
// The same, faster, where a row's scores fit in the registers of four lanes.
bool short_selection_accepts(const spk_selection &selection);
void select_in_short_context(const spk_selection &selection);
// A few queries in a long context, from scores or factors.
bool long_selection_accepts(const spk_selection &selection);
void select_in_long_context(const spk_selection &selection);
