// A block's walk over the scores of its queries, a tile of keys at a time, on the tensor cores.
#pragma once
#include "kernels/cuda/device/hopper.cuh"
#include "kernels/cuda/device/ranges.cuh"
#include "kernels/cuda/select/select.cuh"

constexpr int kScanWarps = 8, kScanQueries = 16 * kScanWarps, kTileKeys = 128;

struct Factors {
    Selection s;
    Rows<bf16> sq, sk;
    int width;
    Slab slab;
};

// 32 columns of a tile of keys, as the scan wants them. A row holds two neighbouring keys, and is swizzled as for
// wgmma: its 16 bytes number i lie in place i ^ (row % 8). Row 8j + 2t + e, which becomes that column of a product, has
// pair 16t + 2j + e, so that each lane gets neighbouring keys.
struct Panel {
    uint4 rows[kTileKeys / 2][8];
};
constexpr int kPanelParts = sizeof(Panel) / sizeof(uint4);

// Writes the panels [batches, tiles, chunks] of a slab, a block for each, and then the same again mixed: each tile
// is rotated by an irregular number of pairs.
static __global__ void pack_kernel(Factors p, Panel *plain, Panel *mixed) {
    int64_t tile = blockIdx.x, panel = (blockIdx.y * int64_t(gridDim.x) + tile) * gridDim.z + blockIdx.z;
    unsigned row = threadIdx.x / 8, part = threadIdx.x % 8, pair = row % 8 / 2 * 16 + row / 8 * 2 + row % 2;
    int column = 32 * blockIdx.z + part % 4 * 8;
    auto load = [&](unsigned rotation) {
        int64_t key = tile * kTileKeys + (pair + rotation) % 64 * 2 + part / 4;
        const bf16 *from = p.sk.row(p.slab.first_batch + blockIdx.y, 0, key) + column;
        return key < p.s.keys && column < p.width ? *reinterpret_cast<const uint4 *>(from) : uint4{};
    };
    uint4 in_place = load(0), rotated = load(blockIdx.x * 0x9e3779b1u >> 26);
    plain[panel].rows[row][part ^ row % 8] = in_place;
    mixed[panel].rows[row][part ^ row % 8] = rotated;
}

// blockIdx.x and blockIdx.y pick the queries and the batch in the slab. Factors are up to 32 Chunks wide. Of each tile
// a lane sees 32 neighbouring keys, for two queries r = 0 .. 1. Under ranges, a query's forced keys are left out.
template <int Chunks, bool Ranged>
class Scan {
    static constexpr int kStages = Chunks == 1 ? 4 : Chunks == 2 ? 3 : 2;
    struct alignas(1024) Stages {
        Panel panels[kStages][Chunks];
        uint64_t loaded[kStages];
    };
    __device__ static Stages &stages() { return swizzle_aligned_shared<Stages>(); }

   public:
    static constexpr size_t kSharedBytes = sizeof(Stages);

    // Under causal the last queries have the most keys, so they start first.
    __device__ explicit Scan(const Factors &p) : p(p), first_query((gridDim.x - 1 - blockIdx.x) * kScanQueries) {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const bf16 *row = p.sq.row(p.slab.first_batch + blockIdx.y, 0, p.slab.first_query + query(r));
#pragma unroll
            for (int i = 0; i < 4 * Chunks; i++) {
                bool present = has_row(r) && 8 * i < p.width;
                queries[i / 2][i % 2 * 2 + r] =
                    present ? reinterpret_cast<const uint32_t *>(row)[4 * i + lane_id() % 4] : 0;
            }
            if (!Ranged) ranges[r] = {0, p.s.visible(p.slab.first_query + query(r))};
        }
        int last_query = min(first_query + kScanQueries, int(p.slab.queries)) - 1;
        if constexpr (Ranged) {
            const spk_range *all = p.s.ranges + (p.slab.first_batch + blockIdx.y) * p.s.queries + p.slab.first_query;
#pragma unroll
            for (int r = 0; r < 2; r++) ranges[r] = p.s.unforced(all[min(query(r), last_query)]);
            int count = last_query + 1 - first_query;
            spk_range hull = hull_of(all + first_query, 1, count), overlap = overlap_of(all + first_query, 1, count);
            overlap = p.s.unforced({min(overlap.start, overlap.end), overlap.end});
            first_tile = hull.start / kTileKeys, tiles = (hull.end + kTileKeys - 1) / kTileKeys;
            first_whole = min((overlap.start + kTileKeys - 1) / kTileKeys, tiles),
            whole_tiles = overlap.end / kTileKeys;
            return;
        }
        tiles = int(ceil_div(p.s.visible(p.slab.first_query + last_query), kTileKeys));
        whole_tiles = p.s.visible(p.slab.first_query + first_query) / kTileKeys;
    }

    __device__ bool has_row(int r) const { return query(r) < p.slab.queries; }
    __device__ unsigned row(int r) const { return blockIdx.y * unsigned(p.slab.queries) + query(r); }
    __device__ static int first_key(int tile) { return tile * kTileKeys + lane_id() % 4 * 32; }
    // Without ranges: how many of the lane's 32 keys query r sees; it may be below 0 or above 32.
    __device__ int seen(int tile, int r) const { return ranges[r].end - first_key(tile); }
    // A bit for each of them that it sees.
    __device__ unsigned seen_bits(int tile, int r) const {
        return Ranged ? bits_in(ranges[r], first_key(tile))
                      : unsigned((uint64_t(1) << min(max(seen(tile, r), 0), 32)) - 1);
    }

    // Calls visit(tile, whole) for every `step`-th tile from the block's `tile`-th on, where the type of `whole` says
    // whether all queries see all of it. Such tiles come from `if_whole`, and the others from `plain`.
    template <typename Visit>
    __device__ __forceinline__ void walk(const Panel *plain, const Panel *if_whole, int tile, int step, Visit visit) {
        tile += first_tile;
        int64_t first_panel = blockIdx.y * ceil_div(p.s.keys, kTileKeys) * Chunks;
        auto start = [&](int ahead) {
            int next = tile + ahead * step, to = (turn + ahead) % kStages;
            const Panel *from = ((!Ranged || next >= first_whole) && next < whole_tiles ? if_whole : plain) +
                                first_panel + next * Chunks;
            if (runs_on_hopper()) {
                mbarrier_arrive_expecting(stages().loaded[to], Chunks * sizeof(Panel));
                bulk_load(stages().panels[to], from, Chunks * sizeof(Panel), stages().loaded[to]);
            } else {
                for (int i = threadIdx.x; i < Chunks * kPanelParts; i += 32 * kScanWarps)
                    cp_async_16(reinterpret_cast<uint4 *>(stages().panels[to]) + i,
                                reinterpret_cast<const uint4 *>(from) + i);
            }
        };
        auto start_if_any = [&](int ahead) {
            if ((!runs_on_hopper() || threadIdx.x == 0) && tile + ahead * step < tiles) start(ahead);
            if (!runs_on_hopper()) cp_async_commit();
        };
        if (runs_on_hopper() && threadIdx.x == 0) {
            for (uint64_t &barrier : stages().loaded) mbarrier_init(barrier, 1);
            fence_async_readers();
        }
        for (int ahead = 0; ahead < kStages - 1; ahead++) start_if_any(ahead);
        auto walk_to = [&](int end, auto whole) {
#pragma unroll 1
            for (; tile < end; tile += step, turn++) {
                if (!runs_on_hopper()) cp_async_wait<kStages - 2>();
                __syncthreads();
                start_if_any(kStages - 1);
                if (runs_on_hopper()) mbarrier_wait(stages().loaded[turn % kStages], turn / kStages % 2);
                visit(tile, whole);
            }
        };
        if (Ranged) walk_to(first_whole, std::false_type());
        walk_to(whole_tiles, std::true_type());
        walk_to(tiles, std::false_type());
    }

    // Calls use(r, n, score) for both queries and each of the lane's keys n = 0 .. 31 in the current tile.
    template <typename Use>
    __device__ __forceinline__ void each_score(Use use) {
        Panel(&panels)[Chunks] = stages().panels[turn % kStages];
        auto use_product = [&](int odd, int j, const float(&scores)[4]) {
#pragma unroll
            for (int e = 0; e < 4; e++) use(e / 2, 4 * j + e % 2 * 2 + odd, scores[e]);
        };
        if (runs_on_hopper()) {
            // The odd keys are multiplied while the even ones are used.
            float scores[2][8][4];
            uint32_t descriptor = shared_address(panels) / sizeof(uint4);
#pragma unroll
            for (int odd = 0; odd < 2; odd++) {
                wgmma_begin();
#pragma unroll
                for (int i = 0; i < 2 * Chunks; i++)
                    wgmma<false>(scores[odd], queries[i], descriptor + i / 2 * kPanelParts + 4 * odd + i % 2 * 2,
                                 i > 0);
                wgmma_commit();
            }
#pragma unroll
            for (int odd = 0; odd < 2; odd++) {
                odd ? wgmma_wait<0>() : wgmma_wait<1>();
                pin(scores[odd]);
#pragma unroll
                for (int j = 0; j < 8; j++) use_product(odd, j, scores[odd][j]);
            }
        } else {
#pragma unroll
            for (int i = 0; i < 16; i++) {
                int odd = i % 2, j = i / 2;
                float scores[4] = {};
#pragma unroll
                for (int c = 0; c < Chunks; c++) {
                    uint32_t key[4];
                    ldmatrix_x4(key, &panels[c].rows[8 * j + lane_id() % 8][(4 * odd + lane_id() / 8) ^ lane_id() % 8]);
                    mma_bf16(scores, queries[2 * c], key[0], key[1]);
                    mma_bf16(scores, queries[2 * c + 1], key[2], key[3]);
                }
                use_product(odd, j, scores);
            }
        }
    }

   private:
    __device__ int query(int r) const { return first_query + 16 * warp_id() + 8 * r + lane_id() / 4; }

    const Factors &p;
    int first_query;
    spk_range ranges[2];
    int first_tile = 0, first_whole = 0, whole_tiles, tiles;  // the last two are ends
    unsigned turn = 0;
    uint32_t queries[2 * Chunks][4];
};
