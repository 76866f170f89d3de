// The weights' and biases' gradients of large Linears that share an input.
//
// They are few tiles of 192 x 192 with a long inner axis, the rows, which is therefore cut so that every SM has the
// same work. Blocks add their sums to the gradients in no fixed order. One thread loads tiles with TMA, and each of
// three warpgroups owns 64 outputs.
#include "kernels/cuda/linear/linear.cuh"

namespace linear {
namespace {

constexpr int kGroups = kColumns / kGroupRows, kStages = 4, kThreads = kGroups * kGroupThreads + 32;

struct Part {
    TensorMap upstream;
    float *weight, *bias;
    int outputs, first_tile;  // among a column of tiles
};

struct Problem {
    Part parts[SPK_MOST_LINEARS];
    TensorMap x;
    int inputs, column_tiles, tiles, steps;
    // The first blocks have `share` steps of one tile each. Those with the same steps read the same rows at the same
    // time, and so find them in L2. The blocks that are left over divide the last `rest` steps of all the tiles.
    int aligned_blocks, share, rest;
};

struct Shared {
    SwizzledTile<kStep, kColumns> upstream[kStages], x[kStages];
    Ring<kStages> ring;
};

// Some steps of one tile.
struct Job {
    int part = 0, column_tile, first_output, first_step, end_step;

    __device__ Job(const Problem &p, int tile, int first_step, int end_step)
        : column_tile(tile % p.column_tiles), first_step(first_step), end_step(end_step) {
#pragma unroll
        for (int i = 1; i < SPK_MOST_LINEARS; i++) part += tile / p.column_tiles >= p.parts[i].first_tile;
        first_output = (tile / p.column_tiles - p.parts[part].first_tile) * kColumns;
    }
};

template <typename Body>
__device__ __forceinline__ void for_each_job(const Problem &p, Body body) {
    // The block has the places from `at` to `end`, where each tile has `length` steps from `first` on.
    int first = blockIdx.x / p.tiles * p.share, length = min(p.share, p.steps - first);
    int at = blockIdx.x % p.tiles * length, end = at + length;
    if (int spare = blockIdx.x - p.aligned_blocks; spare >= 0) {
        int64_t all = int64_t(p.tiles) * p.rest, blocks = gridDim.x - p.aligned_blocks;
        first = p.steps - p.rest, length = p.rest;
        at = int(all * spare / blocks), end = int(all * (spare + 1) / blocks);
    }
    while (at < end) {
        int step = at % length, count = min(length - step, end - at);
        body(Job(p, at / length, first + step, first + step + count));
        at += count;
    }
}

__device__ __forceinline__ void load_tiles(Shared &shared, const Problem &p) {
    unsigned turn = 0;
    for_each_job(p, [&](const Job &job) {
#pragma unroll 1
        for (int step = job.first_step; step < job.end_step; step++, turn++) {
            uint64_t &landed = shared.ring.begin_load(turn, 2 * sizeof shared.x[0]);
            load_panels(shared.upstream[turn % kStages], p.parts[job.part].upstream, landed, step * kStep,
                        job.first_output);
            load_panels(shared.x[turn % kStages], p.x, landed, step * kStep, job.column_tile * kColumns);
        }
    });
}

// Neighbouring lanes trade halves, so that each adds four floats of one row.
__device__ __forceinline__ void add_to_weight(const float (&sums)[kColumns / 8][4], const Problem &p, const Job &job,
                                              int warp) {
    const Part &part = p.parts[job.part];
    const int lane = threadIdx.x % 32, odd = lane % 2;
    const bool aligned = is_aligned(part.weight, 16);  // a gradient so far may be a slice
    const int first_column = job.column_tile * kColumns + odd * 8 + lane % 4 / 2 * 4;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        int output = job.first_output + 16 * warp + 8 * half + lane / 4;
        float *row = part.weight + int64_t(output) * p.inputs + first_column;
#pragma unroll
        for (int n = 0; n < kColumns / 8; n += 2) {
            float four[4];
#pragma unroll
            for (int e = 0; e < 2; e++) {
                float left = sums[n][2 * half + e], right = sums[n + 1][2 * half + e];
                float traded = __shfl_xor_sync(kFullWarp, odd ? left : right, 1);
                four[e] = odd ? traded : left, four[2 + e] = odd ? right : traded;
            }
            if (output >= part.outputs || first_column + 8 * n >= p.inputs) continue;
            if (aligned) red_add_f32x4(row + 8 * n, four[0], four[1], four[2], four[3]);
#pragma unroll
            for (int e = 0; e < 4 && !aligned; e++) red_add_f32(row + 8 * n + e, four[e]);
        }
    }
}

// The tiles of a row share the bias's gradient, and take turns at its steps.
__device__ __forceinline__ void sum_tiles(Shared &shared, const Problem &p, int warp) {
    const int lane = threadIdx.x % 32;
    unsigned turn = 0;
    for_each_job(p, [&](const Job &job) {
        const Part &part = p.parts[job.part];
        float sums[kColumns / 8][4] = {}, bias_sums[4] = {};
        int own_step =
            part.bias
                ? job.first_step + (job.column_tile + p.column_tiles - job.first_step % p.column_tiles) % p.column_tiles
                : -1;
#pragma unroll 1
        for (int step = job.first_step; step < job.end_step; step++, turn++) {
            auto &upstream = shared.upstream[turn % kStages];
            shared.ring.await_data(turn);
            pin(sums);
            wgmma_begin();
#pragma unroll
            for (int row = 0; row < kStep; row += 16)
                wgmma<true>(sums, upstream.descriptor(row, warp / kGroupWarps * kGroupRows),
                            shared.x[turn % kStages].descriptor(row, 0), true);
            wgmma_commit();
            wgmma_wait<1>();
            if (step > job.first_step) shared.ring.release(turn - 1);
            if (step != own_step) continue;
            own_step += p.column_tiles;
            add_column_sums(bias_sums, upstream, warp, lane);
        }
        wgmma_wait<0>();
        pin(sums);
        shared.ring.release(turn - 1);
        add_to_weight(sums, p, job, warp);
        int output = job.first_output + 16 * warp + lane % 2 * 8 + lane / 4;
        if (part.bias && lane % 4 < 2 && output < part.outputs)
            red_add_f32(part.bias + output, lane % 2 ? bias_sums[2] : bias_sums[0]);
    });
}

__global__ void __launch_bounds__(kThreads, 1) gradients_kernel(const __grid_constant__ Problem p) {
    if (kHopperCode) {
        Shared &shared = swizzle_aligned_shared<Shared>();
        if (threadIdx.x == 0) {
            shared.ring.init(1, kGroups * kGroupWarps);
            fence_async_readers();
        }
        __syncthreads();
        int warp = warp_index();
        if (warp < kGroups * kGroupWarps)
            sum_tiles(shared, p, warp);
        else if (threadIdx.x % 32 == 0)
            load_tiles(shared, p);
    }
}

// The gradients that are not added to, with a row of the grid for each.
struct NewGradients {
    struct {
        float4 *data;
        int quads;
    } of[2 * SPK_MOST_LINEARS];
};

__global__ void clear_kernel(const __grid_constant__ NewGradients gradients) {
    const auto &own = gradients.of[blockIdx.y];
    for (int64_t i = grid_thread(); i < own.quads; i += grid_threads()) own.data[i] = {};
}

bool clear_new_gradients(const spk_linear_gradients &g) {
    NewGradients fresh = {};
    unsigned count = 0;
    auto add = [&](spk_gradient gradient, int64_t floats) {
        if (gradient.memory.buffer && !gradient.accumulate)
            fresh.of[count++] = {static_cast<float4 *>(spi_address(gradient.memory)), int(floats / 4)};
    };
    for (int i = 0; i < g.count; i++) {
        add(g.weights[i], g.upstreams[i].size[1] * g.x.size[1]);
        add(g.biases[i], g.upstreams[i].size[1]);
    }
    return launch(clear_kernel, dim3(sm_count(), count), 256, 0, fresh);
}

// Returns the number of blocks.
int divide_steps(Problem &p) {
    constexpr int kStepsForAdding = 4;  // what it costs a block to add a tile to the gradient
    const int whole = sm_count() / p.tiles, spare = sm_count() % p.tiles;
    const int64_t additions = spare ? round_up(p.tiles, spare) : 0;
    p.aligned_blocks = whole * p.tiles;
    p.share = int(spi_min(ceil_div(int64_t(p.tiles) * p.steps + kStepsForAdding * additions, sm_count()),
                          ceil_div(p.steps, whole)));
    p.rest = int(spi_max(p.steps - whole * p.share, 0));
    return p.rest ? sm_count() : p.aligned_blocks;
}

}  // namespace

// With more tiles than SMs nothing needs cutting, and cuBLASLt is as fast.
bool takes_parameter_gradients(const spk_linear_gradients *g) {
    constexpr int kLeastSteps = 8;  // of a block
    if (!hopper_code_runs() || spi_current_settings()->deterministic || !can_map(g->x)) return false;
    int64_t outputs = 0, row_tiles = 0, column_tiles = ceil_div(g->x.size[1], kColumns);
    for (int i = 0; i < g->count; i++) {
        if (!can_map(g->upstreams[i])) return false;
        outputs += g->upstreams[i].size[1], row_tiles += ceil_div(g->upstreams[i].size[1], kColumns);
    }
    int64_t tiles = row_tiles * column_tiles, steps = tiles * ceil_div(g->x.size[0], kStep);
    return fills_tiles(outputs, row_tiles) && fills_tiles(g->x.size[1], column_tiles) && tiles <= sm_count() &&
           steps >= kLeastSteps * sm_count() && steps <= INT32_MAX;
}

void parameter_gradients(const spk_linear_gradients *g) {
    Problem p = {};
    int row_tiles = 0;
    for (Part &part : p.parts) part.first_tile = INT32_MAX;
    for (int i = 0; i < g->count; i++) {
        Part &part = p.parts[i];
        part.weight = static_cast<float *>(spi_address(g->weights[i].memory));
        part.bias = static_cast<float *>(spi_address(g->biases[i].memory));
        part.outputs = int(g->upstreams[i].size[1]), part.first_tile = row_tiles;
        row_tiles += int(ceil_div(part.outputs, kColumns));
        if (!map_matrix(part.upstream, g->upstreams[i], kStep)) return;
    }
    p.inputs = int(g->x.size[1]), p.column_tiles = int(ceil_div(p.inputs, kColumns));
    p.tiles = row_tiles * p.column_tiles, p.steps = int(ceil_div(g->x.size[0], kStep));
    int blocks = divide_steps(p);
    if (map_matrix(p.x, g->x, kStep) && clear_new_gradients(*g))
        launch(gradients_kernel, blocks, kThreads, sizeof(Shared), p);
}

}  // namespace linear
