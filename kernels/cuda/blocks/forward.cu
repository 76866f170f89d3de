// The forward pass over blocks. Four warpgroups take a job's steps in turn, each on its own, so that one's gather and
// softmax hide behind the others' products.
#include "kernels/cuda/blocks/blocks.cuh"

namespace blocks {
namespace {

constexpr int kGroups = 4;

template <int Width>
struct Shared {
    SwizzledTile<kStepRows, Width> q[kGroups];
    JobTiles<Width> tiles;
};

// Turns one of the lane's rows of scores into weights, which sum to `total` times 2^-peak of the softmax's denominator.
__device__ __forceinline__ void weigh_row(Sums<kTileKeys> &s, int half, float factor, float &peak, float &total) {
    peak = -INFINITY, total = 0;
    for_elements(s, [&](int n, int e) { peak = e / 2 == half ? max(peak, s[n][e]) : peak; });
    peak = warp_max(peak, 4);
    peak = peak == -INFINITY ? 0 : peak * factor;
    for_elements(s, [&](int n, int e) {
        if (e / 2 == half) total += s[n][e] = exp2_approx(s[n][e] * factor - peak);
    });
    total = warp_sum(total, 4);
}

template <int Width>
__device__ __forceinline__ void attend(Shared<Width> &shared, const Problem &b, const Job &job) {
    JobTiles<Width> &tiles = shared.tiles;
    const int warp = warp_index(), group = warp / kGroupWarps;
    auto start_queries = [&](int step) {
        if (step < job.steps())
            tiles.template start_step<kGroupThreads>(shared.q[group], b, job, step, b.p.q, b.p.key_width);
        cp_async_commit();
    };
    tiles.start(b, job, [](int, const Row &) {});
    start_queries(group);
    cp_async_wait<0>();
    fence_async_readers();
    __syncthreads();

    for (int step = group; step < job.steps(); step += kGroups) {
        // Left unset, these and `out` would each hold their registers for the whole loop.
        Sums<kTileKeys> s = {};
        pin(s);
        start_dot_rows(s, shared.q[group], 0, tiles.k);
        await_product<0>(s);
        named_barrier_sync(1 + group, kGroupThreads);
        start_queries(step + kGroups);

        const Row *rows = tiles.rows + step * kStepRows + warp % kGroupWarps * 16;
        if (tiles.cut_steps >> step & 1) {
#pragma unroll
            for (int half = 0; half < 2; half++) {
                int start = rows[lane_row(half)].start - lane_column(0),
                    end = rows[lane_row(half)].end - lane_column(0);
                for_elements(s, [&](int n, int e) {
                    if (e / 2 == half && (8 * n + e % 2 < start || 8 * n + e % 2 >= end)) s[n][e] = -INFINITY;
                });
            }
        }
        float peak[2], total[2];
#pragma unroll
        for (int half = 0; half < 2; half++) weigh_row(s, half, b.p.scale_log2(), peak[half], total[half]);
        Operand<kTileKeys> weights;
        round_to_operand(weights, s);

        Sums<Width> out = {};
        pin(out);
        pin(weights);
        wgmma_begin();
#pragma unroll
        for (int key = 0; key < kTileKeys; key += 16)
            wgmma<true>(out, weights[key / 16], tiles.v.descriptor(key, 0), key > 0);
        wgmma_commit();
        await_product<0>(out);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int partial = rows[lane_row(half)].partial;
            if (partial < 0) continue;
            int64_t at = b.first_partial() + partial;
            float inverse = total[half] == 0 ? 0 : reciprocal_approx(total[half]);
#pragma unroll
            for (int n = 0; n < Width / 8; n += 4)
                store_partial(b.partials + at * Width + 8 * n, out, n, half, inverse);
            if (threadIdx.x % 4 == 0) b.partial_log_sums[at] = peak[half] + log2f(total[half]);
        }
        cp_async_wait<0>();
        fence_async_readers();
        named_barrier_sync(1 + group, kGroupThreads);
    }
}

template <int Width>
__global__ void __launch_bounds__(kGroups *kGroupThreads, 1) forward_kernel(const __grid_constant__ Problem b) {
    if (kHopperCode) {
        Job job(b);
        if (job.rows > 0) attend(swizzle_aligned_shared<Shared<Width>>(), b, job);
    }
}

template <int Width>
bool launch_jobs(const Problem &b, unsigned kv_heads) {
    return launch(forward_kernel<Width>, dim3(b.most_jobs(), kv_heads), kGroups * kGroupThreads, sizeof(Shared<Width>),
                  b);
}

}  // namespace
}  // namespace blocks

void blocks_forward(const spk_sparse_problem &problem, void *log_sums, float *mean_weights) {
    using namespace blocks;
    if (mean_weights && !clear_memory(mean_weights, spi_view_numel(problem.index) * sizeof(float))) return;
    for_each_slab(Problem(problem, log_sums), [&](const Problem &b, unsigned kv_heads) {
        return (b.width() == 64 ? launch_jobs<64> : launch_jobs<128>)(b, kv_heads) &&
               merge_outputs(b, kv_heads, mean_weights);
    });
}
