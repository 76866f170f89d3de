// Sums up the key ranges by tiles of queries, and from those by tiles of keys.
#include "kernels/cuda/dense/range_tiles.cuh"

namespace dense {
namespace {

constexpr int kThreads = 128;

// A warp takes a tile.
__global__ void query_tiles_kernel(const __grid_constant__ Problem p, RangeTiles tiles) {
    constexpr int kRows = QueryTileRanges::kRows;
    unsigned index = unsigned(grid_thread() / 32);
    if (grid_thread() == 0) *tiles.counter = 0;
    if (index >= p.batches * tiles.query_tiles) return;
    int first = index % tiles.query_tiles * kRows, count = min(int(p.queries) - first, kRows);
    const spk_range *ranges = p.range_of(index / tiles.query_tiles, first);
    spk_range hull = hull_of(ranges, p.range_stride, count), overlap = overlap_of(ranges, p.range_stride, count);
    QueryTileRanges &tile = tiles.by_query[index];
    for (int i = threadIdx.x % 32; i < kRows; i += 32)
        tile.of[i] = i < count ? ranges[i * p.range_stride] : spk_range{};
    if (threadIdx.x % 32 == 0) tile.hull = hull, tile.overlap = overlap;
}

// A block takes a tile. It looks at single queries only if no tile of them sees all of its keys.
__global__ void key_tiles_kernel(const __grid_constant__ Problem p, RangeTiles tiles) {
    constexpr int kRows = KeyTileRanges::kRows, kQueries = QueryTileRanges::kRows;
    int batch = blockIdx.x / tiles.key_tiles, first = blockIdx.x % tiles.key_tiles * kRows;
    int count = min(int(p.keys) - first, kRows);
    spk_range queries = {INT32_MAX, 0};
    bool all_seen = false;
#pragma unroll 4
    for (int query = threadIdx.x * kQueries; query < p.queries; query += kThreads * kQueries) {
        const QueryTileRanges &tile = tiles.with_query(batch, query);
        all_seen |= covers(tile.overlap, first, count);
        if (tile.hull.start < first + count && tile.hull.end > first)
            queries = spk_join_ranges(queries, {query, min(query + kQueries, int(p.queries))});
    }
    queries = {-block_reduce(-queries.start, Max()), block_reduce(queries.end, Max())};
    KeyTileRanges result = {queries, {}};
    if (!__syncthreads_or(all_seen)) {
        uint32_t seen[kRows / 32] = {};
#pragma unroll 4
        for (int query = min(queries.start, queries.end) + threadIdx.x; query < queries.end; query += kThreads)
            for (int w = 0; w < kRows / 32; w++) seen[w] |= bits_in(*p.range_of(batch, query), first + 32 * w);
#pragma unroll
        for (int w = 0; w < kRows / 32; w++)
            result.unseen[w] =
                bits_in({0, count}, 32 * w) & ~block_reduce(seen[w], [](uint32_t a, uint32_t b) { return a | b; });
    }
    if (threadIdx.x == 0) tiles.by_key[blockIdx.x] = result;
}

}  // namespace

bool RangeTiles::make(const Problem &p) {
    query_tiles = unsigned(ceil_div(p.queries, QueryTileRanges::kRows));
    key_tiles = unsigned(ceil_div(p.keys, KeyTileRanges::kRows));
    by_query = scratch<QueryTileRanges>(p.batches * query_tiles);
    by_key = scratch<KeyTileRanges>(p.batches * key_tiles);
    counter = scratch<unsigned>(1);
    return !sp_error() &&
           launch(query_tiles_kernel, unsigned(ceil_div(p.batches * query_tiles, kThreads / 32)), kThreads, 0, p,
                  *this) &&
           launch(key_tiles_kernel, unsigned(p.batches * key_tiles), kThreads, 0, p, *this);
}

}  // namespace dense
