// Merges each row's partial results, one for each of its tiles. A thread takes 16 bytes of them.
#include "kernels/cuda/blocks/blocks.cuh"

namespace blocks {
namespace {

constexpr int kThreads = 256;

class RowPiece {
   public:
    __device__ RowPiece(const Problem &b, int pieces) : b(b), pieces(pieces), piece(threadIdx.x % pieces) {
        unsigned row = blockIdx.x * (kThreads / pieces) + threadIdx.x / pieces, in_slab = row / b.p.group;
        exists = in_slab < b.queries;
        query = b.first_query + in_slab;
        head = b.kv_head() * b.p.group + row % b.p.group;
        is_listed = b.is_listed + in_slab * b.slots;
        first_partial = b.first_partial() + int64_t(in_slab) * b.slots * b.p.group + row % b.p.group;
    }

    __device__ float log_sum(int slot) const {
        return is_listed[slot] ? b.partial_log_sums[first_partial + slot * b.p.group] : -INFINITY;
    }

    // Sums weight_of(slot) times each partial result.
    template <typename WeightOf>
    __device__ __forceinline__ void add_up(WeightOf weight_of) {
        constexpr int kAtOnce = 8;
        const uint4 *partials = reinterpret_cast<const uint4 *>(b.partials) + first_partial * pieces + piece;
        for (int first = 0; first < b.slots; first += kAtOnce) {
            uint4 parts[kAtOnce];
#pragma unroll
            for (int i = 0; i < kAtOnce; i++) {
                bool present = first + i < b.slots && is_listed[first + i];
                parts[i] = present ? partials[(first + i) * b.p.group * pieces] : uint4{};
            }
#pragma unroll
            for (int i = 0; i < kAtOnce; i++) {
                float weight = first + i < b.slots ? weight_of(first + i) : 0;
                const uint32_t pairs[] = {parts[i].x, parts[i].y, parts[i].z, parts[i].w};
#pragma unroll
                for (int n = 0; n < 4; n++)
                    sums[n][0] += weight * low_bf16(pairs[n]), sums[n][1] += weight * high_bf16(pairs[n]);
            }
        }
    }

    __device__ __forceinline__ void store(const Rows<bf16> &to, int width, float factor) const {
        bf16 *row = to.row(query / b.p.queries, head, query % b.p.queries);
#pragma unroll
        for (int n = 0; n < 4; n++) {
            int column = piece / 4 * 32 + 8 * n + piece % 4 * 2;
            if (column < width)
                *reinterpret_cast<uint32_t *>(row + column) = pack_bf16x2(sums[n][0] * factor, sums[n][1] * factor);
        }
    }

    const Problem &b;
    int pieces, piece, head;
    bool exists;
    int64_t query;  // counted through all batches

   private:
    const bool *is_listed;
    int64_t first_partial;
    float sums[4][2] = {};
};

__global__ void __launch_bounds__(kThreads)
    merge_kernel(const __grid_constant__ Problem b, int pieces, float *mean_weights) {
    RowPiece row(b, pieces);
    if (!row.exists) return;
    float peak = -INFINITY, total = 0;
#pragma unroll 8
    for (int slot = 0; slot < b.slots; slot++) peak = max(peak, row.log_sum(slot));
    if (peak == -INFINITY) peak = 0;
    row.add_up([&](int slot) {
        float weight = exp2_approx(row.log_sum(slot) - peak);
        total += weight;
        return weight;
    });
    float inverse = total == 0 ? 0 : 1 / total;
    row.store(b.p.out, b.p.value_width, inverse);
    if (row.piece == 0) b.p.log_sums[row.query * b.p.heads() + row.head] = total == 0 ? INFINITY : peak + log2f(total);
    for (int slot = row.piece; mean_weights && slot < b.slots; slot += pieces) {
        atomicAdd(mean_weights + row.query * b.listed + slot / b.block_tiles,
                  exp2_approx(row.log_sum(slot) - peak) * inverse / float(b.p.heads()));
    }
}

__global__ void __launch_bounds__(kThreads) sum_kernel(const __grid_constant__ Problem b, int pieces, Rows<bf16> dq) {
    RowPiece row(b, pieces);
    if (!row.exists) return;
    row.add_up([](int) { return 1.0f; });
    row.store(dq, b.p.key_width, b.p.scale);
}

template <typename Kernel, typename Argument>
bool launch_on_rows(Kernel kernel, const Problem &b, unsigned kv_heads, Argument argument) {
    int pieces = b.width() / 8;
    return launch(kernel, dim3(unsigned(ceil_div(b.queries * b.p.group * pieces, kThreads)), kv_heads), kThreads, 0, b,
                  pieces, argument);
}

}  // namespace

bool merge_outputs(const Problem &b, unsigned kv_heads, float *mean_weights) {
    return launch_on_rows(merge_kernel, b, kv_heads, mean_weights);
}

bool sum_query_gradients(const Problem &b, unsigned kv_heads, Rows<bf16> dq) {
    return launch_on_rows(sum_kernel, b, kv_heads, dq);
}

}  // namespace blocks
