// The attention weights of wide rows, averaged over the heads.
//
// A weight is known only once its softmax has ended, and gathering the keys again would take as long as the forward
// pass. So a block keeps a task's weights in scratch memory, in bf16 as they met the values, and scales them
// afterwards.
#pragma once
#include "kernels/cuda/sparse/wide.cuh"

namespace wide {

// A number for each of a lane's two heads.
struct alignas(8) RowFactors {
    float of[2];
};
using GroupFactors = RowFactors[kGroupThreads / 4];

struct KeptStep {
    Vector<uint32_t> weights[kStep / 16][kGroupThreads];  // as they lie in registers
    GroupFactors bases;                                   // a weight is 2^(score - base)
};

struct MeanWeights {
    float *means;    // [B, Nq, slots], which start as zeros
    KeptStep *kept;  // [blocks, steps]
    int steps;
};

// For the warpgroup that keeps a task's weights.
class WeightKeeper {
   public:
    __device__ explicit WeightKeeper(const MeanWeights &all)
        : means(all.means), kept(all.kept + int64_t(blockIdx.x) * all.steps) {}

    __device__ __forceinline__ void keep(const Operand &weights, RowFactors base) {
        KeptStep &step = kept[steps++];
#pragma unroll
        for (int i = 0; i < kStep / 16; i++) store_vector(step.weights[i][group_thread()].at, weights[i]);
        if (lane_column(0) == 0) step.bases[group_thread() / 4] = base;
    }

    // The softmax's last bases, and the inverses of its sums.
    __device__ __forceinline__ void end(const GroupFactors &bases, const GroupFactors &inverses) {
#pragma unroll
        for (int warp = 0; warp < kGroupWarps; warp++)
            base[warp] = bases[quad_of(warp)], inverse[warp] = inverses[quad_of(warp)];
    }

    // A warp takes all the heads of every fourth step. A slot is always the same thread's, so its sum has one order.
    __device__ __forceinline__ void add_to_means(const Problem &p, const QueryTask &task) const {
        float *of_query = means + (task.batch * p.queries + task.query) * p.slots;
        const int *keys = p.keys_of(task.batch, task.query);
        named_barrier_sync(1, kGroupThreads);
        for (int step = group_thread() / 32; step < steps; step += kGroupWarps) {
            float columns[kStep / 4] = {};
#pragma unroll
            for (int warp = 0; warp < kGroupWarps; warp++) add_heads(columns, kept[step], warp, task.heads);
            sum_rows(columns);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                int slot = step * kStep + 2 * lane_id() + i;
                if (slot < p.slots && keys[slot] >= 0) of_query[slot] += columns[i] / p.heads();
            }
        }
        named_barrier_sync(1, kGroupThreads);
    }

   private:
    __device__ static int quad_of(int warp) { return 8 * warp + lane_id() / 4; }

    // Adds what this lane of another warp kept.
    __device__ __forceinline__ void add_heads(float (&columns)[kStep / 4], const KeptStep &step, int warp,
                                              int heads) const {
        Operand weights;
#pragma unroll
        for (int i = 0; i < kStep / 16; i++) load_vector(weights[i], step.weights[i][32 * warp + lane_id()].at);
        RowFactors then = step.bases[quad_of(warp)];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float factor = exp2_approx(then.of[half] - base[warp].of[half]) * inverse[warp].of[half];
            if (16 * warp + lane_row(half) >= heads) factor = 0;
#pragma unroll
            for (int i = 0; i < kStep / 4; i++)
                columns[i] += factor * dense::element_of(weights, i / 2, 2 * half + i % 2);
        }
    }

    // Each exchange halves the columns that a lane has, down to its own two.
    __device__ __forceinline__ static void sum_rows(float (&columns)[kStep / 4]) {
#pragma unroll
        for (int round = 0; round < 3; round++) {
            const int left = 8 >> round;
            bool upper = lane_id() & 2 * left;
#pragma unroll
            for (int i = 0; i < 8; i++) {
                if (i >= left) break;
                float low = columns[i], high = columns[left + i];
                columns[i] = (upper ? high : low) + __shfl_xor_sync(kFullWarp, upper ? low : high, 2 * left);
            }
        }
    }

    float *means;
    KeptStep *kept;
    int steps = 0;
    RowFactors base[kGroupWarps], inverse[kGroupWarps];
};

}  // namespace wide
