// Key ranges for the tensor-core kernels: what each tile has to visit, and the hiding of scores that a bound crosses.
#pragma once
#include "kernels/cuda/dense/fragments.cuh"
#include "kernels/cuda/device/ranges.cuh"

namespace dense {

struct alignas(16) QueryTileRanges {
    static constexpr int kRows = RowTerms::kRows;
    spk_range of[kRows];  // empty past the last query
    spk_range hull, overlap;
};

struct KeyTileRanges {
    static constexpr int kRows = 128;
    spk_range queries;            // the least range that holds all that see one of the keys; see spk_join_ranges
    uint32_t unseen[kRows / 32];  // a bit for each key that no query of the batch sees, and that may hold NaN
};

// A tile that sees nothing still takes one step, in which all is hidden.
__device__ __forceinline__ spk_range steps_over(spk_range hull, int step) {
    return hull.start < hull.end ? spk_range{int(unsigned(hull.start) / step * step), hull.end} : spk_range{0, 1};
}

struct RangeTiles {
    QueryTileRanges *by_query;  // [B, query_tiles]
    KeyTileRanges *by_key;      // [B, key_tiles]
    unsigned *counter;          // starts at zero, for a kernel whose blocks take their jobs as they come
    unsigned query_tiles, key_tiles;

    bool make(const Problem &p);

    __device__ QueryTileRanges &with_query(int batch, unsigned query) const {
        return by_query[batch * query_tiles + query / QueryTileRanges::kRows];
    }
    __device__ KeyTileRanges &with_key(int batch, unsigned key) const {
        return by_key[batch * key_tiles + key / KeyTileRanges::kRows];
    }
    // Both are for the rows from `first` to `last`, which lie in at most two tiles.
    __device__ spk_range keys_seen(int batch, int first, int last) const {
        return spk_join_ranges(with_query(batch, first).hull, with_query(batch, last).hull);
    }
    __device__ spk_range queries_seeing(int batch, int first, int last) const {
        return spk_join_ranges(with_key(batch, first).queries, with_key(batch, last).queries);
    }
};

// The ranges of a lane's two queries. Those past the end repeat the last.
struct LaneRanges {
    spk_range of[2];

    LaneRanges() = default;
    __device__ LaneRanges(const Problem &p, int batch, int first_query) {
#pragma unroll
        for (int half = 0; half < 2; half++)
            of[half] = *p.range_of(batch, min(first_query + lane_row(half), int(p.queries) - 1));
    }
};

// As hide_unseen, whose causal and end of the keys the ranges include. Here the rows are queries.
template <int N>
__device__ __forceinline__ void hide_outside(float (&s)[N][4], const Problem &p, const LaneRanges &ranges, int batch,
                                             int head, int first_query, int first_key) {
    if (p.mask_kind == Mask::kKeep)
        hide_masked(s, p.mask_bits, batch, head, first_query, int(p.queries), first_key, int(p.keys));
    const spk_range(&of)[2] = ranges.of;
    int own = first_key + lane_column(0);
    if (__ballot_sync(kFullWarp, max(of[0].start, of[1].start) > first_key))
        for_elements(s, [&](int n, int e) {
            if (8 * n + e % 2 < of[e / 2].start - own) s[n][e] = -INFINITY;
        });
    if (__ballot_sync(kFullWarp, min(of[0].end, of[1].end) < first_key + 8 * N))
        for_elements(s, [&](int n, int e) {
            if (8 * n + e % 2 >= of[e / 2].end - own) s[n][e] = -INFINITY;
        });
}

// Here the rows are keys, and the columns are queries of `tile`, whose ranges count from the key `origin`.
template <int N, typename Tile>
__device__ __forceinline__ void hide_outside(float (&s)[N][4], const Problem &p, const Tile &tile, int batch, int head,
                                             int first_query, int first_key, int origin = 0) {
    if (p.mask_kind == Mask::kKeep)
        hide_masked(s, p.mask_bits, batch, head, first_key, int(p.keys), first_query, int(p.queries));
    if (!__ballot_sync(kFullWarp, !covers(tile.overlap, first_key - origin, 16))) return;
    const auto *of = tile.of + (8 * N < QueryTileRanges::kRows ? first_query % QueryTileRanges::kRows : 0);
    for_elements(s, [&](int n, int e) {
        auto range = of[lane_column(n) + e % 2];
        int key = first_key - origin + lane_row(e / 2);
        if ((key < range.start) | (key >= range.end)) s[n][e] = -INFINITY;
    });
}

}  // namespace dense
