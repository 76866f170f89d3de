// The scores of a selector with several heads, sum over j of sw[j] * relu(sq[j] . sk), in bf16 on Hopper.
//
// Keys are the rows of the product, and pass through a ring of tiles. Its 128 columns are the heads of a few queries,
// which stay in shared memory. They are laid out so that a lane's 32 columns are whole queries, or a half or a quarter
// of one, so the sum over the heads stays in its registers. One warpgroup sums while the others multiply.
#include "kernels/cuda/device/ranges.cuh"
#include "kernels/cuda/device/ring.cuh"
#include "kernels/cuda/select/select.cuh"

namespace {

constexpr int kGroups = 3, kColumns = 128, kLaneColumns = 32, kKeys = kScoreTile, kStages = 4;
constexpr int kLeastHeads = 4, kThreads = kGroups * kGroupThreads + 32;
static_assert(kKeys == kGroupRows);

struct Problem {
    Selection s;
    Slab slab;
    Rows<bf16> sq;  // row(batch, query, head)
    Rows<float> sw, scores;
    int width, heads, padded_heads;  // the last is a power of two

    __host__ __device__ int block_queries() const { return kGroups * kColumns / padded_heads; }
};

template <int Width>
struct Shared {
    SwizzledTile<kColumns, Width> queries[kGroups];
    SwizzledTile<kKeys, Width> keys[kStages];
    Ring<kStages> ring;
};

// A block's queries, counted in the slab, and its share of the tiles of keys that they see.
struct Task {
    int batch, first_query, queries, first_tile, tiles;

    __device__ explicit Task(const Problem &p)
        : batch(int(p.slab.first_batch) + blockIdx.z),
          first_query((gridDim.x - 1 - blockIdx.x) * p.block_queries()),
          queries(min(p.block_queries(), int(p.slab.queries) - first_query)) {
        int64_t query = p.slab.first_query + first_query;
        spk_range seen = p.s.ranges ? hull_of(p.s.ranges + batch * p.s.queries + query, 1, queries)
                                    : spk_range{0, p.s.visible(query + queries - 1)};
        int first = seen.start / kKeys, all = seen.start < seen.end ? (seen.end - 1) / kKeys + 1 - first : 0;
        int share = (all + gridDim.y - 1) / gridDim.y;
        first_tile = first + blockIdx.y * share;
        tiles = min(share, first + all - first_tile);
    }
};

// A slot is one head of one of the block's queries. Lane t of a quad has a warpgroup's slots 32t .. 32t + 31.
__device__ __forceinline__ int column_of(int slot) { return slot % 32 / 2 * 8 + slot % kColumns / 32 * 2 + slot % 2; }

template <int Width>
__device__ __forceinline__ void load_queries(SwizzledTile<kColumns, Width> &tile, const Problem &p, const Task &task,
                                             int group) {
    for (int i = threadIdx.x % kGroupThreads; i < kColumns * Width / 8; i += kGroupThreads) {
        int slot = group * kColumns + i / (Width / 8), feature = i % (Width / 8) * 8;
        int query = slot / p.padded_heads, head = slot % p.padded_heads;
        bool present = query < task.queries && head < p.heads && feature < p.width;
        const bf16 *from = p.sq.row(task.batch, p.slab.first_query + task.first_query + query, head) + feature;
        cp_async_16(tile.at(column_of(slot), feature), present ? from : p.sq.data, present);
    }
    cp_async_commit();
}

// A lane sums `LaneHeads` heads at a time.
template <int Width, int LaneHeads>
__device__ __forceinline__ void score_tiles(Shared<Width> &shared, const Problem &p, const Task &task, int warp) {
    int group = warp / kGroupWarps, first_slot = group * kColumns + lane_id() % 4 * kLaneColumns;
    int first_query = first_slot / p.padded_heads, sharing_lanes = p.padded_heads / LaneHeads;
    load_queries(shared.queries[group], p, task, group);
    float weights[kLaneColumns];
#pragma unroll
    for (int i = 0; i < kLaneColumns; i++) {
        int query = first_query + i / LaneHeads, head = first_slot % p.padded_heads + i % LaneHeads;
        bool present = query < task.queries && head < p.heads;
        weights[i] = present ? p.sw.row(task.batch, 0, p.slab.first_query + task.first_query + query)[head] : 0;
    }
    float *out = p.scores.row(blockIdx.z, 0, task.first_query + first_query) + int64_t(task.first_tile) * kKeys +
                 warp % kGroupWarps * 16 + lane_id() / 4;
    cp_async_wait<0>();
    fence_async_readers();
    named_barrier_sync(1 + group, kGroupThreads);

    for (int turn = 0; turn < task.tiles; turn++, out += kKeys) {
        float dots[kColumns / 8][4];
        shared.ring.await_data(turn);
        wgmma_begin();
#pragma unroll
        for (int c = 0; c < Width; c += 16)
            wgmma<false>(dots, shared.keys[turn % kStages].descriptor(0, c), shared.queries[group].descriptor(0, c),
                         c > 0);
        wgmma_commit();
        wgmma_wait<0>();
        pin(dots);
        shared.ring.release(turn);
#pragma unroll
        for (int query = 0; query < kLaneColumns / LaneHeads; query++) {
#pragma unroll
            for (int r = 0; r < 2; r++) {
                float score = 0;
#pragma unroll
                for (int i = query * LaneHeads; i < (query + 1) * LaneHeads; i++)
                    score += weights[i] * relu_keeping_nan(dots[i / 2][2 * r + i % 2]);
                if (LaneHeads == kLaneColumns) score = warp_sum(score, sharing_lanes);
                bool writes = LaneHeads < kLaneColumns || ((lane_id() ^ r) & (sharing_lanes - 1)) == 0;
                if (writes && first_query + query < task.queries) out[query * p.scores.row_stride + 8 * r] = score;
            }
        }
    }
}

template <int Width, int LaneHeads>
__global__ void __launch_bounds__(kThreads, 1)
    score_kernel(const __grid_constant__ Problem p, const __grid_constant__ TensorMap keys) {
    if (kHopperCode) {
        auto &shared = swizzle_aligned_shared<Shared<Width>>();
        Task task(p);
        if (task.tiles <= 0) return;
        if (threadIdx.x == 0) {
            shared.ring.init(1, kGroups * kGroupWarps);
            fence_async_readers();
        }
        __syncthreads();
        int warp = warp_index();
        if (warp < kGroups * kGroupWarps) return score_tiles<Width, LaneHeads>(shared, p, task, warp);
        for (int turn = 0; lane_id() == 0 && turn < task.tiles; turn++) {
            auto &tile = shared.keys[turn % kStages];
            tile.load(keys, shared.ring.begin_load(turn, sizeof tile), task.batch, 0, (task.first_tile + turn) * kKeys);
        }
    }
}

// Into how many parts to cut each block's keys, so that the last wave of blocks is nearly full.
unsigned best_split(int64_t blocks, int64_t tiles) {
    constexpr int kMostParts = 64, kStartInTiles = 6;  // what it costs a block to load its queries
    auto cost = [&](int parts) {
        return ceil_div(blocks * parts, sm_count()) * (ceil_div(tiles, parts) + kStartInTiles);
    };
    int best = 1;
    for (int parts = 2; parts <= kMostParts; parts++)
        if (cost(parts) < cost(best)) best = parts;
    return best;
}

template <int Width>
bool launch_scores(const Problem &p, const TensorMap &keys) {
    int64_t blocks = ceil_div(p.slab.queries, p.block_queries());
    unsigned parts = best_split(blocks * p.slab.batches, ceil_div(p.s.most_visible(p.slab), kKeys));
    auto kernel = p.padded_heads == 4    ? score_kernel<Width, 4>
                  : p.padded_heads == 8  ? score_kernel<Width, 8>
                  : p.padded_heads == 16 ? score_kernel<Width, 16>
                                         : score_kernel<Width, kLaneColumns>;
    return launch(kernel, dim3(unsigned(blocks), parts, unsigned(p.slab.batches)), kThreads, sizeof(Shared<Width>), p,
                  keys);
}

}  // namespace

bool head_scores_accept(const spk_selection &s) {
    return s.sw && s.sq->dtype == SP_BF16 && hopper_code_runs() && s.sq->size[2] <= kColumns && s.sq->size[3] <= 128 &&
           has_aligned_rows(*s.sq, 8) && has_aligned_rows(*s.sk, 8) && can_map_axis(s.sk->size[0], s.sk->stride[0]) &&
           can_map_axis(s.sk->size[1], s.sk->stride[1]);
}

bool score_heads(const spk_selection &selection, Slab slab, Rows<float> scores) {
    const spi_view &sk = *selection.sk;
    int heads = int(selection.sq->size[2]), width = int(sk.size[2]);
    Problem p = {Selection(selection),
                 slab,
                 Rows<bf16>(selection.sq),
                 Rows<float>(selection.sw),
                 scores,
                 width,
                 heads,
                 int(power_of_two_for(spi_max(heads, kLeastHeads), kColumns))};
    auto bytes = [&](int axis) { return uint64_t(sk.size[axis] > 1 ? 2 * sk.stride[axis] : 16); };
    TensorMap keys;
    if (!make_tensor_map(&keys, spk_data(&sk), {uint64_t(width), uint64_t(sk.size[1]), 1, uint64_t(sk.size[0])},
                         {bytes(1), 16, bytes(0)}, kKeys))
        return sp_fail("the driver cannot make a TMA descriptor for a view");
    return width <= 64 ? launch_scores<64>(p, keys) : launch_scores<128>(p, keys);
}
