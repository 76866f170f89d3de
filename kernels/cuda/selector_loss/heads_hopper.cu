// heads_mma.cu's plan with wgmma, for up to 64 heads. A warpgroup takes a query, and its keys pass 64 at a time. The
// atomics for dsk are what bounds it, so that product is made transposed, which lets eight lanes cover a cache line.
#include "kernels/cuda/dense/hopper.cuh"
#include "kernels/cuda/selector_loss/selector_loss.cuh"

namespace {

using dense::await_product;
using dense::for_elements;
using dense::lane_column;
using dense::lane_row;

constexpr int kHeads = kGroupRows, kWidth = 128, kStep = 64, kStages = 3;
using FactorTile = SwizzledTile<kStep, kWidth>;

// After it lie a float and a key for each slot.
struct Shared {
    FactorTile sq, sk[kStages];
    SwizzledTile<kHeads, kStep> masked;
    float weights[kHeads];
};

size_t shared_bytes(const SelectorHeads &p) { return sizeof(Shared) + round_up(p.slots * 8, alignof(Shared)); }

class Query {
   public:
    __device__ explicit Query(const SelectorHeads &p)
        : p(p),
          shared(swizzle_aligned_shared<Shared>()),
          batch(blockIdx.x / p.queries),
          own(16 * warp_index()),
          of_slots(reinterpret_cast<float *>(&shared + 1)),
          keys(reinterpret_cast<int *>(of_slots + round_up(p.slots, kStep))) {
        int64_t query = blockIdx.x % p.queries;
        start_rows(shared.sq, p.sq.row(batch, query, 0), p.sq.row_stride,
                   [&](int head) { return head < p.heads ? head : -1; });
        if (threadIdx.x < kHeads)
            shared.weights[threadIdx.x] = threadIdx.x < p.heads ? p.sw.row(batch, 0, query)[threadIdx.x] : 0;
#pragma unroll 8
        for (int slot = threadIdx.x; slot < round_up(p.slots, kStep); slot += kGroupThreads) {
            int key = keys[slot] = slot < p.slots ? __ldg(p.index + blockIdx.x * p.slots + slot) : -1;
            if (key >= 0) end = slot + 1;
        }
        end = block_reduce(end, Max());
    }

    // Leaves the gradients of the scores in `of_slots`.
    __device__ __forceinline__ float loss() {
        dense::Sums<kHeads> weights;
        for_elements(weights, [&](int n, int e) { weights[n][e] = shared.weights[8 * n + lane_column(0) + e % 2]; });
        each_step([&](int first, const FactorTile &sk) {
            dense::Sums<kHeads> dots;
            dense::start_dot_rows(dots, sk, 0, shared.sq);
            await_product<0>(dots);
            float scores[2] = {};
            for_elements(dots,
                         [&](int n, int e) { scores[e / 2] += weights[n][e % 2] * relu_keeping_nan(dots[n][e]); });
#pragma unroll
            for (int r = 0; r < 2; r++) of_slots[first + own + lane_row(r)] = row_sum(scores[r]) * p.scale;
        });
        return loss_and_score_gradients(p, keys, of_slots, end);
    }

    __device__ __forceinline__ void gradients() {
        // (sw sq)^T, as two left operands. Their rows are so ordered that a lane has four features side by side.
        const int feature = 4 * (threadIdx.x / 4);
        dense::Operand<kHeads> weighted[2];
#pragma unroll
        for (int i = 0; i < kHeads / 8; i++) {
            int head = 8 * i + lane_column(0);
            float rows[2][4];
            for (int e = 0; e < 2; e++) load_vector(rows[e], shared.sq.at(head + e, feature) + feature % 8);
#pragma unroll
            for (int f = 0; f < 4; f++)
                weighted[f / 2][i / 2][i % 2 * 2 + f % 2] =
                    pack_bf16x2(rows[0][f] * shared.weights[head], rows[1][f] * shared.weights[head + 1]);
        }
        float *dsk = p.dsk + batch * p.keys * p.width + feature;
        dense::Sums<kWidth> u = {};
        each_step([&](int first, const FactorTile &sk) {
            dense::Sums<kStep> dots, terms[2];
            dense::start_dot_rows(dots, shared.sq, 0, sk);
            await_product<0>(dots);
            for_elements(dots, [&](int n, int e) {
                dots[n][e] = dots[n][e] > 0 ? of_slots[first + 8 * n + lane_column(0) + e % 2] : 0;
            });
            dense::Operand<kStep> masked;
            dense::round_to_operand(masked, dots);
#pragma unroll
            for (int i = 0; i < kStep / 16; i++)
                stmatrix_x4(shared.masked.at(own + lane_id() % 16, 16 * i + lane_id() / 16 * 8), masked[i]);
            fence_async_readers();
            __syncthreads();
            dense::start_add_weighted_rows(u, masked, sk);
            wgmma_begin();
#pragma unroll
            for (int i = 0; i < 2 * kHeads / 16; i++)
                wgmma<true>(terms[i % 2], weighted[i % 2][i / 2], shared.masked.descriptor(i / 2 * 16, 0), i >= 2);
            wgmma_commit();
            await_product<0>(u);
            pin(terms[0]), pin(terms[1]);
#pragma unroll
            for (int i = 0; i < kStep / 4; i++) {
                int n = i / 2, e = i % 2, key = keys[first + 8 * n + lane_column(0) + e];
                if (key >= 0 && feature < p.width)
                    red_add_f32x4(dsk + key * p.width, terms[0][n][e], terms[0][n][2 + e], terms[1][n][e],
                                  terms[1][n][2 + e]);
            }
        });
        store_query_gradients(u);
    }

   private:
    __device__ __forceinline__ void store_query_gradients(const dense::Sums<kWidth> &u) {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const int head = own + lane_row(r);
            const int64_t row = int64_t(blockIdx.x) * p.heads + head;
            float dsw = 0, weight = shared.weights[head];
#pragma unroll
            for (int n = 0; n < kWidth / 8; n++) {
                if (head >= p.heads || 8 * n >= p.width) continue;
                float sq[2];
                load_vector(sq, shared.sq.at(head, 8 * n) + lane_column(0));
                dsw += u[n][2 * r] * sq[0] + u[n][2 * r + 1] * sq[1];
                const float dsq[] = {u[n][2 * r] * weight, u[n][2 * r + 1] * weight};
                store_vector(p.dsq + row * p.width + 8 * n + lane_column(0), dsq);
            }
            dsw = row_sum(dsw);
            if (head < p.heads && lane_column(0) == 0) p.dsw[row] = dsw;
        }
    }

    // Row i of the tile gets row number(i), or zeros for -1.
    template <typename Number>
    __device__ __forceinline__ void start_rows(FactorTile &tile, const bf16 *rows, int64_t stride, Number number) {
        const int column = threadIdx.x % 16 * 8;
#pragma unroll
        for (int i = 0; i < kStep; i += 8) {
            int row = i + threadIdx.x / 16, from = number(row);
            cp_async_16_if(true, tile.at(row, column), rows + max(from, 0) * stride + column,
                           from >= 0 && column < p.width);
        }
    }

    // Calls visit(first slot, the step's keys).
    template <typename Visit>
    __device__ __forceinline__ void each_step(Visit visit) {
        auto start_keys = [&](int step) {
            if (step * kStep < end)
                start_rows(shared.sk[step % kStages], p.sk.row(batch, 0, 0), p.sk.row_stride,
                           [&](int row) { return keys[step * kStep + row]; });
            cp_async_commit();
        };
#pragma unroll 1
        for (int step = 0; step < kStages - 1; step++) start_keys(step);
        for (int step = 0;; step++) {
            cp_async_wait<kStages - 2>();
            fence_async_readers();
            __syncthreads();
            if (step * kStep >= end) return;
            start_keys(step + kStages - 1);
            visit(step * kStep, shared.sk[step % kStages]);
        }
    }

    const SelectorHeads &p;
    Shared &shared;
    int64_t batch;
    int own, end = 0;  // `end` is past the last listed slot
    float *of_slots;
    int *keys;
};

__global__ void __launch_bounds__(kGroupThreads, 2) loss_kernel(const __grid_constant__ SelectorHeads p) {
    if (!kHopperCode) return;
    Query query(p);
    float loss = query.loss();
    if (threadIdx.x == 0) p.losses[blockIdx.x] = loss;
    if (p.dsk) query.gradients();
}

}  // namespace

bool selector_heads_on_hopper(const SelectorHeads &p) {
    constexpr size_t kStaticBytes = 1024;
    if (!hopper_code_runs() || spi_current_settings()->deterministic || p.heads <= kHeads / 2 || p.heads > kHeads ||
        !is_aligned(p.dsq, 8) || shared_bytes(p) + kStaticBytes > shared_limit())
        return false;
    launch(loss_kernel, unsigned(p.batches * p.queries), kGroupThreads, shared_bytes(p), p);
    return true;
}
