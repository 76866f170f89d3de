// The backward pass over blocks. Each of two warpgroups owns 64 of the tile's keys, which are the rows of its products,
// and sums their dK and dV in registers. dS goes through shared memory, and becomes a step's partial dQ during the next
// step.
#include "kernels/cuda/blocks/blocks.cuh"
#include "kernels/pointwise.h"

namespace blocks {
namespace {

constexpr int kThreads = kTileKeys / kGroupRows * kGroupThreads;

struct Gradients {
    Rows<bf16> dout;
    float *row_sums;  // [B, Nq, H]: sum(dO O), less the gradient of the log-sum-exp
    float *dk, *dv;   // [B, Hkv, Nk, padded width], added to
};

template <int Width>
struct Shared {
    SwizzledTile<kStepRows, Width> q[2], dout[2];
    SwizzledTile<kTileKeys, kStepRows> ds[2];
    JobTiles<Width> tiles;
    alignas(16) float2 terms[kJobRows];  // each row's log sum and row sum
};

// Eight lanes take a row.
__global__ void sum_rows(Sparse<bf16> p, Gradients g) {
    int64_t rows = p.batches * p.queries * p.heads(), row = min(grid_thread() / 8, rows - 1);
    int64_t head = row % p.heads(), query = row / p.heads() % p.queries, batch = row / p.heads() / p.queries;
    float sum = 0;
    for (int column = threadIdx.x % 8 * 8; column < p.value_width; column += 64) {
        float out[8], dout[8];
        load_vector(out, p.out.row(batch, head, query) + column);
        load_vector(dout, g.dout.row(batch, head, query) + column);
#pragma unroll
        for (int i = 0; i < 8; i++) sum += out[i] * dout[i];
    }
    sum = warp_sum(sum, 8);
    if (threadIdx.x % 8 == 0)
        g.row_sums[row] = sum - (p.dlse ? p.dlse[(batch * p.heads() + head) * p.queries + query] : 0);
}

template <int Width>
class Walk {
   public:
    __device__ Walk(Shared<Width> &shared, const Problem &b, const Gradients &g, const Job &job)
        : shared(shared), tiles(shared.tiles), b(b), g(g), job(job), warp(warp_index()), group(warp / kGroupWarps) {}

    __device__ __forceinline__ void take_all_steps() {
        tiles.start(b, job, [&](int i, const Row &row) {
            int64_t at = (job.batch * b.p.queries + row.query) * b.p.heads() + b.kv_head() * b.p.group + row.head;
            shared.terms[i] = make_float2(b.p.log_sums[at], g.row_sums[at]);
        });
        start_rows(0);
        Sums<Width> dk = {}, dv = {};
        for (int step = 0; step < job.steps(); step++) take_step(step, dk, dv);
        await_copies();
        Sums<kPanel> dq;
        start_query_gradient(dq, job.steps() - 1);
        await_product<0>(dq);
        store_query_gradient(dq, job.steps() - 1);
        add_key_gradient(g.dk, dk, b.p.scale);
        add_key_gradient(g.dv, dv, 1);
    }

   private:
    __device__ __forceinline__ void start_rows(int step) {
        if (step < job.steps()) {
            tiles.template start_step<kThreads>(shared.q[step % 2], b, job, step, b.p.q, b.p.key_width);
            tiles.template start_step<kThreads>(shared.dout[step % 2], b, job, step, g.dout, b.p.value_width);
        }
        cp_async_commit();
    }

    // Afterwards the products may read this step's rows, and the last one's dS.
    __device__ __forceinline__ void await_copies() {
        cp_async_wait<0>();
        fence_async_readers();
        __syncthreads();
    }

    // Each warpgroup has half of the columns. With 64 in all, both compute them, and store half.
    __device__ __forceinline__ void start_query_gradient(Sums<kPanel> &dq, int step) {
        wgmma_begin();
#pragma unroll
        for (int key = 0; key < kTileKeys; key += 16)
            wgmma<true>(dq, shared.ds[step & 1].descriptor(key, 0), tiles.k.descriptor(key, group * (Width - kPanel)),
                        key > 0);
        wgmma_commit();
    }

    __device__ __forceinline__ void store_query_gradient(const Sums<kPanel> &dq, int step) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int partial =
                step < 0 ? -1 : tiles.rows[step * kStepRows + warp % kGroupWarps * 16 + lane_row(half)].partial;
            bf16 *row = b.partials + (b.first_partial() + partial) * Width + group * (Width - kPanel);
#pragma unroll
            for (int n = 0; n < kPanel / 8; n += 4)
                if (partial >= 0 && (Width > kPanel || n / 4 == group)) store_partial(row + 8 * n, dq, n, half, 1);
        }
    }

    // Sets what a row does not see to zero, as its score may be anything.
    __device__ __forceinline__ void hide_unseen(Sums<kStepRows> &sums, int step) {
        if (!(tiles.cut_steps >> step & 1)) return;
        for_elements(sums, [&](int n, int e) {
            const Row &row = tiles.rows[step * kStepRows + lane_column(n) + e % 2];
            int key = 16 * warp + lane_row(e / 2);
            if (key < row.start || key >= row.end) sums[n][e] = 0;
        });
    }

    __device__ __forceinline__ void take_step(int step, Sums<Width> &dk, Sums<Width> &dv) {
        auto &q = shared.q[step % 2], &dout = shared.dout[step % 2];
        const float2 *terms = shared.terms + step * kStepRows + lane_column(0);
        const float factor = b.p.scale_log2();
        Sums<kStepRows> s, dp, &dq = s;  // each of these holds its registers for the whole loop
        await_copies();
        start_dot_rows(s, tiles.k, group * kGroupRows, q);
        start_dot_rows(dp, tiles.v, group * kGroupRows, dout);
        start_rows(step + 1);

        await_product<1>(s);
        for_elements(s, [&](int n, int e) { s[n][e] = exp2_approx(s[n][e] * factor - terms[8 * n + e % 2].x); });
        hide_unseen(s, step);
        Operand<kStepRows> weights, ds;
        round_to_operand(weights, s);
        start_query_gradient(dq, step - 1);  // in the first step, of whatever lies there, and never stored
        start_add_weighted_rows(dv, weights, dout);

        await_product<2>(dp);
        for_elements(dp, [&](int n, int e) {
            dp[n][e] = dense::element_of(weights, n, e) * (dp[n][e] - terms[8 * n + e % 2].y);
        });
        round_to_operand(ds, dp);
        start_add_weighted_rows(dk, ds, q);
#pragma unroll
        for (int c = 0; c < kStepRows; c += 16)
            stmatrix_x4(shared.ds[step % 2].at(16 * warp + lane_id() % 16, c + lane_id() / 16 * 8), ds[c / 16]);
        await_product<2>(dq);
        store_query_gradient(dq, step - 1);
        await_product<0>(dk);
        pin(dv);
    }

    __device__ __forceinline__ void add_key_gradient(float *to, const Sums<Width> &sums, float factor) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int key = 16 * warp + lane_row(half);
            if (!tiles.is_seen(key)) continue;
            float *row =
                to + ((int64_t(job.batch) * b.p.kv_heads + b.kv_head()) * b.p.keys + job.first_key + key) * Width;
#pragma unroll
            for (int n = 0; n < Width / 8; n++)
                red_add_f32x2(row + lane_column(n), sums[n][2 * half] * factor, sums[n][2 * half + 1] * factor);
        }
    }

    Shared<Width> &shared;
    JobTiles<Width> &tiles;
    const Problem &b;
    const Gradients &g;
    const Job &job;
    const int warp, group;
};

template <int Width>
__global__ void __launch_bounds__(kThreads, 1)
    backward_kernel(const __grid_constant__ Problem b, const __grid_constant__ Gradients g) {
    if (kHopperCode) {
        Job job(b);
        if (job.rows > 0) Walk<Width>(swizzle_aligned_shared<Shared<Width>>(), b, g, job).take_all_steps();
    }
}

template <int Width>
bool launch_jobs(const Problem &b, unsigned kv_heads, const Gradients &g) {
    return launch(backward_kernel<Width>, dim3(b.most_jobs(), kv_heads), kThreads, sizeof(Shared<Width>), b, g);
}

// From f32 rows of `pitch`.
void round_into(const spi_view &to, float *sums, int64_t pitch) {
    spi_view from = to;
    from.memory = spi_memory_at(sums), from.dtype = SP_F32, from.size[3] = pitch;
    spi_view_set_contiguous(&from, spi_view_shape(&from));
    from.size[3] = to.size[3];
    spk_map copy = {SPK_OP_copy, SPK_VALUE, SP_F32, &to, {{&from}}};
    spk_pointwise_cuda.map(&copy);
}

}  // namespace
}  // namespace blocks

void blocks_backward(const spk_sparse_problem &problem, const spk_heads &gradients) {
    using namespace blocks;
    Problem whole(problem, spi_address(problem.saved));
    int64_t rows = spi_product(problem.heads.q->size, 3), sums = spi_product(problem.heads.k->size, 3) * whole.width();
    Gradients g = {Rows<bf16>(gradients.out), scratch<float>(rows),
                   static_cast<float *>(zeroed_scratch(2 * sums * sizeof(float)))};
    if (sp_error()) return;
    g.dv = g.dk + sums;
    auto pass = [&](const Problem &b, unsigned kv_heads) {
        return (b.width() == 64 ? launch_jobs<64> : launch_jobs<128>)(b, kv_heads, g) &&
               sum_query_gradients(b, kv_heads, Rows<bf16>(gradients.q));
    };
    if (!launch(sum_rows, unsigned(ceil_div(rows * 8, 256)), 256, 0, whole.p, g) || !for_each_slab(whole, pass)) return;
    round_into(*gradients.k, g.dk, whole.width());
    round_into(*gradients.v, g.dv, whole.width());
}
