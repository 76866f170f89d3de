// The weights' and biases' gradients of narrow Linears. A block sums a tile of the result over some of the rows. It
// adds that to the gradients itself where it may, and otherwise a reduction adds up the blocks in a fixed order.
#include "kernels/cuda/matmul/narrow_linear.cuh"
#include "kernels/cuda/reduce.cuh"

namespace {

constexpr int kSide = 128, kStep = 64, kStages = 4, kThreads = 2 * kGroupThreads;
constexpr int kMostTiles = 12;  // with more, arithmetic takes the time, and cuBLASLt is faster at that

struct Columns {
    const bf16 *data;
    int64_t stride;
    int first, count;  // `first` counts among all the upstreams' columns, and is a multiple of 8

    __device__ bool has(int column) const { return column >= first && column < first + count; }
};

struct Problem {
    Columns x = {}, upstreams[SPK_MOST_LINEARS] = {};
    spk_gradient weights[SPK_MOST_LINEARS] = {}, biases[SPK_MOST_LINEARS] = {};
    int64_t rows, split_rows = 0;
    // A split's sums are [outs, pitch]: the weights' gradient, padded to 8 columns, and then 8 times the bias's.
    int outs = 0, pitch;
    float *partials = nullptr;  // NULL if the blocks add to the gradients

    explicit Problem(const spk_linear_gradients &g) : rows(g.x.size[0]), pitch(int(round_up(g.x.size[1], 8)) + 8) {
        auto columns = [](const spi_view &view, int first) {
            return Columns{static_cast<const bf16 *>(spi_address(view.memory)), view.stride[0], first,
                           int(view.size[1])};
        };
        x = columns(g.x, 0);
        for (int i = 0; i < g.count; i++) {
            upstreams[i] = columns(g.upstreams[i], outs), weights[i] = g.weights[i], biases[i] = g.biases[i];
            outs += int(round_up(upstreams[i].count, 8));
        }
    }

    // For a column of padding, that is a Linear which lacks it.
    __device__ int linear_with(int out) const {
        int linear = 0;
        while (linear + 1 < SPK_MOST_LINEARS && !upstreams[linear].has(out)) linear++;
        return linear;
    }
};

using StepTile = SwizzledTile<kStep, kSide>;

struct Stages {
    StepTile upstream[kStages], x[kStages];
};

// A thread copies the same 8 columns of every 16th row. Whatever the matrix lacks becomes zeros.
class Copier {
   public:
    __device__ Copier(const Problem &p, const Columns &of, int column, int64_t first_row)
        : count(of.has(column) ? min(of.first + of.count - column, 8) : 0),
          stride(count ? of.stride : 0),
          from(count ? of.data + (first_row + threadIdx.x / 16) * stride + (column - of.first) : p.x.data),
          vectors(count % 8 == 0 && stride % 8 == 0 && is_aligned(from, 16)) {}

    __device__ static int own_column() { return threadIdx.x % 16 * 8; }

    // Starts on the next rows, of which the first `left` are there.
    __device__ __forceinline__ void start(StepTile &tile, int left) {
        bf16 *to = tile.at(threadIdx.x / 16, own_column());
        left -= threadIdx.x / 16;
        if (vectors) {
#pragma unroll
            for (int row = 0; row < kStep; row += 16)
                cp_async_16(to + row * kPanel, from + row * stride, count && row < left);
        } else {
            float values[kStep / 16][8];
#pragma unroll
            for (int i = 0; i < kStep / 2; i++) {
                int row = i / 8 * 16, column = i % 8;
                values[i / 8][column] = column < count && row < left ? float(from[row * stride + column]) : 0;
            }
#pragma unroll
            for (int row = 0; row < kStep; row += 16) store_vector(to + row * kPanel, values[row / 16]);
        }
        from += kStep * stride;
    }

   private:
    int count;
    int64_t stride;
    const bf16 *from;
    bool vectors;
};

// These two take row r of the thread's fragments, which is that of output `out`.
__device__ __forceinline__ void store_row(const Problem &p, int out, const float (&sums)[kSide / 8][4],
                                          const float (&bias_sums)[4], int r) {
    if (out >= p.outs) return;
    auto store = [&](const float(&piece)[4], int column) {
        const float pair[2] = {piece[2 * r], piece[2 * r + 1]};
        store_vector(p.partials + (int64_t(blockIdx.z) * p.outs + out) * p.pitch + column + threadIdx.x % 4 * 2, pair);
    };
#pragma unroll
    for (int n = 0; n < kSide / 8; n++)
        if (int column = blockIdx.y * kSide + 8 * n; column < p.x.count) store(sums[n], column);
    if (blockIdx.y == 0) store(bias_sums, p.pitch - 8);
}

__device__ __forceinline__ void add_row(const Problem &p, int out, const float (&sums)[kSide / 8][4],
                                        const float (&bias_sums)[4], int r) {
    int linear = p.linear_with(out), row = out - p.upstreams[linear].first;
    if (!p.upstreams[linear].has(out)) return;
    float *weights = static_cast<float *>(spi_address(p.weights[linear].memory)) + row * p.x.count;
#pragma unroll
    for (int n = 0; n < kSide / 8; n++) {
        int column = blockIdx.y * kSide + 8 * n + threadIdx.x % 4 * 2;
        if (column < p.x.count) red_add_f32x2(weights + column, sums[n][2 * r], sums[n][2 * r + 1]);
    }
    if (blockIdx.y == 0 && threadIdx.x % 4 == 0) store_gradient(p.biases[linear], row, bias_sums[2 * r]);
}

// The grid is (tiles of outputs, tiles of inputs, splits). A warp has 16 outputs.
__global__ void __launch_bounds__(kThreads) partial_sums_kernel(const __grid_constant__ Problem p) {
    if (!kHopperCode) return;
    Stages &stages = swizzle_aligned_shared<Stages>();
    int64_t first_row = blockIdx.z * p.split_rows;
    int rows = int(min(p.split_rows, p.rows - first_row)), warp = warp_index(), lane = threadIdx.x % 32;
    int out_column = blockIdx.x * kSide + Copier::own_column();
    Copier upstream(p, p.upstreams[p.linear_with(out_column)], out_column, first_row);
    Copier x(p, p.x, blockIdx.y * kSide + Copier::own_column(), first_row);
    auto start = [&](int step) {
        if (step * kStep < rows) {
            x.start(stages.x[step % kStages], rows - step * kStep);
            upstream.start(stages.upstream[step % kStages], rows - step * kStep);
        }
        cp_async_commit();
    };
#pragma unroll 1
    for (int step = 0; step < kStages - 1; step++) start(step);

    float sums[kSide / 8][4] = {}, bias_sums[4] = {};
    for (int step = 0; step * kStep < rows; step++) {
        StepTile &left = stages.upstream[step % kStages], &right = stages.x[step % kStages];
        cp_async_wait<kStages - 2>();
        fence_async_readers();
        __syncthreads();
        pin(sums);
        wgmma_begin();
#pragma unroll
        for (int row = 0; row < kStep; row += 16)
            wgmma<true>(sums, left.descriptor(row, warp / kGroupWarps * kPanel), right.descriptor(row, 0), true);
        wgmma_commit();
        start(step + kStages - 1);
        add_column_sums(bias_sums, left, warp, lane);
        wgmma_wait<0>();
        pin(sums);
    }

#pragma unroll
    for (int r = 0; r < 2; r++) {
        int out = blockIdx.x * kSide + 16 * warp + 8 * r + lane / 4;
        if (p.partials) store_row(p, out, sums, bias_sums, r);
        if (!p.partials) add_row(p, out, sums, bias_sums, r);
    }
}

struct Totals : Summing<float> {
    Problem p;

    __device__ void store(float sum, int64_t, int64_t at) const {
        int out = int(at) / p.pitch, column = int(at) % p.pitch;
#pragma unroll
        for (int i = 0; i < SPK_MOST_LINEARS; i++) {
            if (!p.upstreams[i].has(out)) continue;
            int row = out - p.upstreams[i].first;
            if (column < p.x.count) store_gradient(p.weights[i], row * p.x.count + column, sum);
            if (column == p.pitch - 8) store_gradient(p.biases[i], row, sum);
        }
    }
};

}  // namespace

bool joins_linear_gradients(const spk_linear_gradients *g) {
    int64_t outs = 0;
    for (int i = 0; i < g->count; i++) outs += round_up(g->upstreams[i].size[1], 8);
    return g->x.dtype == SP_BF16 && hopper_code_runs() && g->x.size[0] <= INT32_MAX / 2 &&
           ceil_div(outs, kSide) * ceil_div(g->x.size[1], kSide) <= kMostTiles;
}

void joint_linear_gradients(const spk_linear_gradients *gradients) {
    Problem p(*gradients);
    bool unordered = p.x.count % 2 == 0;  // the blocks add pairs
    for (int i = 0; i < gradients->count; i++)
        unordered &= takes_sums_unordered(p.weights[i]) && takes_sums_unordered(p.biases[i]) &&
                     is_aligned(spi_address(p.weights[i].memory), 8);
    dim3 grid(unsigned(ceil_div(p.outs, kSide)), unsigned(ceil_div(p.x.count, kSide)));
    // Writing a block's sums and reading them again delays the whole GPU by a twentieth of a block's step, and adding
    // them to the gradients by less.
    double sums_in_a_step = unordered ? 80 : 20;
    int64_t tiles = grid.x * grid.y, steps = ceil_div(p.rows, kStep);
    int64_t splits =
        spi_max(spi_min(sm_count() / tiles, int64_t(sqrt(sums_in_a_step * double(steps) / double(tiles)))), 1);
    p.split_rows = ceil_div(steps, splits) * kStep;
    grid.z = unsigned(ceil_div(p.rows, p.split_rows));
    if (!unordered && !(p.partials = scratch<float>(int64_t(grid.z) * p.outs * p.pitch))) return;
    if (launch(partial_sums_kernel, grid, kThreads, sizeof(Stages), p) && p.partials)
        reduce<4>(Totals{{}, p}, p.partials, 1, grid.z, int64_t(p.outs) * p.pitch);
}
