// The loss of a selector with several heads, in bf16 on the tensor cores. A block takes a query, and has a warp for
// each 16 heads. It gathers the listed keys twice, 16 for each warp at a time: for their scores, and then for the
// gradients.
//
// With g a key's gradient and M = g (sq[j] . sk > 0): U = M^T sk gives dsq[j] = sw[j] U[j] and dsw[j] = sq[j] . U[j],
// and dsk = (M sw) sq.
#include "kernels/cuda/selector_loss/selector_loss.cuh"

namespace {

constexpr int kWidest = 128, kMostWarps = 8;

int warps_for(const SelectorHeads &p) { return int(power_of_two_for(ceil_div(p.heads, 16), kMostWarps)); }

size_t shared_bytes(const SelectorHeads &p) {
    int rows = 16 * warps_for(p);
    return 3 * Tile::bytes(rows, int(p.width)) + Tile::bytes(rows, rows) +
           (rows + round_up(p.slots, rows)) * sizeof(float);
}

template <int Warps>
class Query {
    static constexpr int kRows = 16 * Warps;  // heads, and the keys of a step

   public:
    __device__ explicit Query(const SelectorHeads &p)
        : p(p),
          batch(blockIdx.x / p.queries),
          width(int(p.width)),
          own(16 * warp_id()),
          keys(p.index + blockIdx.x * p.slots) {
        int64_t query = blockIdx.x % p.queries;
        bf16 *memory = dynamic_shared<bf16>();
        sq = Tile::take(memory, kRows, width), two_sk = Tile::take(memory, 2 * kRows, width);
        masked = Tile::take(memory, kRows, kRows);
        weights = reinterpret_cast<float *>(memory), of_slots = weights + kRows;
        start_first_rows(sq.from(own), p.sq.row(batch, query, own), p.sq.row_stride, width, p.heads - own);
        if (threadIdx.x < kRows)
            weights[threadIdx.x] = threadIdx.x < p.heads ? p.sw.row(batch, 0, query)[threadIdx.x] : 0;
        for (int slot = threadIdx.x; slot < p.slots; slot += blockDim.x) end = keys[slot] >= 0 ? slot + 1 : end;
        end = block_reduce(end, Max());
    }

    // Leaves the gradients of the scores in `of_slots`.
    __device__ __forceinline__ float loss() {
        each_step([&](int first, Tile, Fragment(&dots)[Warps]) {
            float scores[2] = {};
            each_of(dots, [&](float x, int tile, int r, int c) {
                scores[r] += weights[16 * tile + Fragment::column(c)] * relu_keeping_nan(x);
            });
#pragma unroll
            for (int r = 0; r < 2; r++) of_slots[first + own + Fragment::row(r)] = row_sum(scores[r]) * p.scale;
        });
        return loss_and_score_gradients(p, keys, of_slots, end);
    }

    __device__ __forceinline__ void gradients(KeyAdder<float> &dsk) {
        Fragment u[kWidest / 16];
        each_step([&](int first, Tile sk, Fragment(&dots)[Warps]) {
            Operand weighted[Warps];
            int key[2] = {key_at(first + own + Fragment::row(0)), key_at(first + own + Fragment::row(1))};
#pragma unroll
            for (int tile = 0; tile < Warps; tile++) {
                dots[tile].each([&](float &x, int r, int) {
                    x = x > 0 && key[r] >= 0 ? of_slots[first + own + Fragment::row(r)] : 0;
                });
                masked.from(own, 16 * tile).store(dots[tile].rounded());
                dots[tile].each([&](float &x, int, int c) { x *= weights[16 * tile + Fragment::column(c)]; });
                weighted[tile] = dots[tile].rounded();
            }
            for (int column = 0; column < width; column += 16) {
                Fragment terms;
#pragma unroll
                for (int tile = 0; tile < Warps; tile++) add_product(terms, weighted[tile], sq.from(16 * tile, column));
                add_to_keys(dsk, terms, key, column);
            }
            __syncthreads();
#pragma unroll
            for (int row = 0; row < kRows; row += 16)
                add_products(u, masked.from(row, own).transposed_operand(), sk.from(row), width);
        });
        float dsw[2] = {};
        each_of(u, [&](float x, int tile, int r, int c) {
            int head = own + Fragment::row(r), column = 16 * tile + Fragment::column(c);
            if (head >= p.heads || column >= width) return;
            p.dsq[(int64_t(blockIdx.x) * p.heads + head) * width + column] = x * weights[head];
            dsw[r] += x * float(*sq.from(head, column).data);
        });
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float total = row_sum(dsw[r]);
            int head = own + Fragment::row(r);
            if (head < p.heads && lane_id() % 4 == 0) p.dsw[int64_t(blockIdx.x) * p.heads + head] = total;
        }
    }

   private:
    __device__ int key_at(int slot) const { return slot < end ? keys[slot] : -1; }
    __device__ Tile sk_of(int first) const { return two_sk.from(first & kRows); }

    // Calls visit(first slot, the step's keys, the dot products of the warp's keys with all heads).
    template <typename Visit>
    __device__ __forceinline__ void each_step(Visit visit) {
        auto start_keys = [&](int first) {
#pragma unroll
            for (int i = 0; i < 4 && first < end; i++) {
                int key = key_at(first + own + copied_row(i));
                start_row(sk_of(first).from(own + copied_row(i)).data, p.sk.row(batch, 0, max(key, 0)), width,
                          key >= 0);
            }
            cp_async_commit();
        };
        start_keys(0);
        for (int first = 0;; first += kRows) {
            cp_async_wait<0>();
            __syncthreads();
            if (first >= end) return;
            start_keys(first + kRows);
            Fragment dots[Warps];
            dot_rows(dots, sk_of(first).from(own), sq, width);
            visit(first, sk_of(first), dots);
        }
    }

    // Neighbouring lanes trade halves, so that each adds four terms side by side.
    __device__ __forceinline__ void add_to_keys(KeyAdder<float> &dsk, Fragment &terms, const int (&key)[2],
                                                int first_column) const {
        bool odd = lane_id() % 2;
        int column = first_column + (odd ? Fragment::column(2) - 2 : Fragment::column(0));
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float x = __shfl_xor_sync(kFullWarp, odd ? terms.at(r, 0) : terms.at(r, 2), 1);
            float y = __shfl_xor_sync(kFullWarp, odd ? terms.at(r, 1) : terms.at(r, 3), 1);
            const float four[] = {odd ? x : terms.at(r, 0), odd ? y : terms.at(r, 1), odd ? terms.at(r, 2) : x,
                                  odd ? terms.at(r, 3) : y};
            if (key[r] >= 0 && column < width) dsk.add((batch * p.keys + key[r]) * width + column, four);
        }
    }

    const SelectorHeads &p;
    int64_t batch;
    int width, own, end = 0;  // `end` is past the last listed slot
    const int *keys;
    Tile sq, two_sk, masked;
    float *weights, *of_slots;
};

template <int Warps>
__global__ void __launch_bounds__(32 * Warps)
    loss_kernel(const __grid_constant__ SelectorHeads p, const __grid_constant__ KeySums<float> sums) {
    Query<Warps> query(p);
    float loss = query.loss();
    if (threadIdx.x == 0) p.losses[blockIdx.x] = loss;
    if (!p.dsk) return;
    KeyAdder<float> dsk(sums);
    query.gradients(dsk);
    dsk.report_largest();
}

}  // namespace

bool selector_heads_on_tensor_cores(const spk_selector_problem &problem) {
    if (problem.sq->dtype != SP_BF16 || !has_bf16_tensor_cores() || problem.sw->size[2] > 16 * kMostWarps) return false;
    SelectorHeads p(problem);
    constexpr size_t kStaticBytes = 1024;
    if (p.width > kWidest || !has_aligned_rows(*problem.sq, 8) || !has_aligned_rows(*problem.sk, 8) ||
        !is_aligned(p.dsk, 16) || p.batches * p.queries > INT32_MAX || shared_bytes(p) + kStaticBytes > shared_limit())
        return false;
    if (selector_heads_on_hopper(p)) return true;
    int warps = warps_for(p);
    auto kernel = warps == 1   ? loss_kernel<1>
                  : warps == 2 ? loss_kernel<2>
                  : warps == 4 ? loss_kernel<4>
                               : loss_kernel<kMostWarps>;
    KeySums<float> sums(p.dsk, p.batches * p.keys * p.width, p.queries * (problem.ordered ? 1 : p.slots));
    auto add_terms = [&] {
        return launch(kernel, unsigned(p.batches * p.queries), 32 * warps, shared_bytes(p), p, sums);
    };
    p.dsk ? sum_by_key<float>({&sums}, add_terms) : add_terms();
    return true;
}
