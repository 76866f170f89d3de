// The selector's loss and its gradients, over listed keys.
#include "kernels/cuda/selector_loss/selector_loss.cuh"

namespace {

// ---- Any dtype and shape: a warp takes a query ----

constexpr int kWarps = 4;
constexpr int kKeptLogits = 256;  // a warp keeps this many in shared memory, and computes any others twice

// Reads N elements at a time: 4 where the rows allow it, or else 1.
template <typename T, int N, typename A = Acc<T>>
__global__ void __launch_bounds__(32 * kWarps) gathered_kernel(Selector<T> p, KeySums<A> sums) {
    __shared__ A kept_logits[kWarps][kKeptLogits];
    A *kept = kept_logits[warp_id()];
    KeyAdder<A> dsk(sums);
    // Eight lanes share a key's row, so a step takes four keys, and eight steps give each lane one key's logit.
    int part = lane_id() % 8, group = lane_id() & ~7;
    for (int64_t row = grid_thread() / 32; row < p.batches * p.queries; row += grid_threads() / 32) {
        int64_t batch = row / p.queries;
        const T *query = p.sq.row(batch, 0, row % p.queries), *keys = p.sk.row(batch, 0, 0);
        auto key_at = [&](int64_t slot) { return slot < p.slots ? p.index[row * p.slots + slot] : -1; };
        auto load_keys = [&](A(&parts)[8][N], int(&numbers)[8], int key, int64_t column) {
#pragma unroll
            for (int i = 0; i < 8; i++) {
                numbers[i] = __shfl_sync(kFullWarp, key, group + i);
                if (column >= p.width) numbers[i] = -1;
                for (A &x : parts[i]) x = 0;
                if (numbers[i] >= 0) load_vector(parts[i], keys + numbers[i] * p.sk.row_stride + column);
            }
        };
        auto logit_of = [&](int key) {
            A dots[8] = {};
            for (int64_t first = 0; first < p.width; first += 8 * N) {
                A of_query[N] = {}, of_keys[8][N];
                int numbers[8];
                if (first + part * N < p.width) load_vector(of_query, query + first + part * N);
                load_keys(of_keys, numbers, key, first + part * N);
#pragma unroll
                for (int i = 0; i < 8 * N; i++) dots[i / N] += of_query[i % N] * of_keys[i / N][i % N];
            }
            // Each round halves the sums that a lane has, and gives the other half to its partner.
#pragma unroll
            for (int half = 4; half > 0; half /= 2) {
#pragma unroll
                for (int i = 0; i < half; i++) {
                    A mine = part & half ? dots[i + half] : dots[i], other = part & half ? dots[i] : dots[i + half];
                    dots[i] = mine + __shfl_xor_sync(kFullWarp, other, half);
                }
            }
            return key >= 0 ? dots[0] * p.scale : A(-INFINITY);
        };

        A peak = -INFINITY, sum = 0, target_sum = 0;
        for (int64_t slot = lane_id(); slot < round_up(p.slots, 32); slot += 32) {
            int key = key_at(slot);
            if (key >= 0) target_sum += p.target[row * p.slots + slot];
            A logit = logit_of(key), highest = max(peak, warp_max(logit)), shift = highest == -INFINITY ? 0 : highest;
            if (slot < kKeptLogits) kept[slot] = logit;
            sum = sum * exp(peak - shift) + exp(logit - shift);
            peak = highest;
        }
        A log_sum = log(warp_sum(sum)), loss = 0;
        target_sum = warp_sum(target_sum);

        for (int64_t slot = lane_id(); slot < round_up(p.slots, 32); slot += 32) {
            int key = key_at(slot);
            A target = key >= 0 ? p.target[row * p.slots + slot] : 0;
            A log_p = (slot < kKeptLogits ? kept[slot] : logit_of(key)) - peak - log_sum;
            if (target != 0) loss += target * (log(target) - log_p);
            if (!p.dsq) continue;
            A gradient = key >= 0 ? (exp(log_p) * target_sum - target) * p.scale : 0;
            for (int64_t column = part * N; column < round_up(p.width, 8 * N); column += 8 * N) {
                A of_query[N] = {}, of_keys[8][N], dsq[N] = {};
                int numbers[8];
                if (column < p.width) load_vector(of_query, query + column);
                load_keys(of_keys, numbers, key, column);
#pragma unroll
                for (int i = 0; i < 8; i++) {
                    A factor = __shfl_sync(kFullWarp, gradient, group + i), terms[N];
#pragma unroll
                    for (int n = 0; n < N; n++) dsq[n] += factor * of_keys[i][n], terms[n] = factor * of_query[n];
                    if (numbers[i] >= 0) dsk.add((batch * p.keys + numbers[i]) * p.width + column, terms);
                }
#pragma unroll
                for (int n = 0; n < N; n++) {
                    for (int flip = 8; flip < 32; flip *= 2) dsq[n] += __shfl_xor_sync(kFullWarp, dsq[n], flip);
                    A *to = p.dsq + row * p.width + column + n;
                    if (group == 0 && column < p.width) *to = (slot < 32 ? 0 : *to) + dsq[n];
                }
            }
        }
        loss = warp_sum(loss);
        if (lane_id() == 0) p.losses[row] = loss;
    }
    dsk.report_largest();
}

template <typename T>
void launch_gathered(const spk_selector_problem &problem) {
    Selector<T> p(problem);
    bool vectors = has_aligned_rows(*problem.sq, 4) && has_aligned_rows(*problem.sk, 4) && is_aligned(p.dsk, 16);
    auto kernel = vectors ? gathered_kernel<T, 4> : gathered_kernel<T, 1>;
    KeySums<Acc<T>> sums(p.dsk, p.batches * p.keys * p.width, p.queries * (problem.ordered ? 1 : p.slots));
    auto add_terms = [&] { return launch(kernel, grid_for(p.batches * p.queries, kWarps), 32 * kWarps, 0, p, sums); };
    p.dsk ? sum_by_key<Acc<T>>({&sums}, add_terms) : add_terms();
}

// ---- bf16 over a short context: a block takes a batch, and has a warp for each tile of keys ----

// A warp puts each value of its first `count` queries in the column of its key.
__device__ __forceinline__ void spread_by_key(float *to, int pitch, const float *values, const int *lists, int slots,
                                              int count) {
    for (int slot = lane_id(); slot < slots; slot += 32) {
        int keys[16];
        float loaded[16];
#pragma unroll
        for (int row = 0; row < 16; row++) {
            keys[row] = row < count ? lists[row * slots + slot] : -1;
            loaded[row] = row < count ? values[row * slots + slot] : 0;
        }
#pragma unroll
        for (int row = 0; row < 16; row++)
            if (keys[row] >= 0) to[row * pitch + keys[row]] = loaded[row];
    }
}

template <int Tiles>
__global__ void __launch_bounds__(32 * Tiles, Tiles < 8 ? 2 : 1) masked_kernel(Selector<bf16> p) {
    constexpr int kRows = 16 * Tiles;
    int64_t batch = blockIdx.x;
    int own = 16 * warp_id(), width = int(p.width), slots = int(p.slots);
    bf16 *memory = dynamic_shared<bf16>();
    Tile sq = Tile::take(memory, kRows, width), sk = Tile::take(memory, kRows, width);
    Tile gradients = Tile::take(memory, kRows, kRows);
    float *spread = reinterpret_cast<float *>(memory) + own * (kRows + 8);
    start_context(sk, p.sk.row(batch, 0, 0), p.sk.row_stride, width, int(p.keys), Tiles);

    Fragment dsk[kMostMaskedWidth / 16];
    for (int slab = 0; slab < p.queries; slab += kRows) {
        int count = int(p.queries) - slab - own;
        int64_t first_row = batch * p.queries + slab + own;
        start_narrow_rows(sq.from(own), p.sq.row(batch, 0, slab + own), p.sq.row_stride, width, count);
        cp_async_commit();
        spread_by_key(spread, kRows + 8, p.target + first_row * slots, p.index + first_row * slots, slots, count);
        const KeyMask<Tiles> mask(p.index + first_row * slots, slots, count);
        cp_async_wait<0>();
        __syncthreads();
        Fragment targets[Tiles], weights[Tiles];
        each_of(targets, [&](float &target, int tile, int r, int c) {
            if (mask.has(tile, r, c)) target = spread[Fragment::row(r) * (kRows + 8) + 16 * tile + Fragment::column(c)];
        });

        dot_rows(weights, sq.from(own), sk, width);
        float loss[2] = {}, target_sum[2] = {}, peak[2], log_sum[2];
        shifted_logits(weights, peak, mask, p.scale * float(M_LOG2E));
        each_of(targets, [&](float target, int tile, int r, int c) {
            if (target != 0) loss[r] += target * (__log2f(target) - weights[tile].at(r, c));
            target_sum[r] += target;
        });
        softmax_of_shifted(weights, log_sum);
#pragma unroll
        for (int r = 0; r < 2; r++) {
            target_sum[r] = row_sum(target_sum[r]);
            float total = row_sum(loss[r]) + (target_sum[r] == 0 ? 0 : target_sum[r] * log_sum[r]);
            if (lane_id() % 4 == 0 && Fragment::row(r) < count)
                p.losses[first_row + Fragment::row(r)] = total * float(M_LN2);
        }
        if (!p.dsq) continue;

        each_of(weights,
                [&](float &x, int tile, int r, int c) { x = (x * target_sum[r] - targets[tile].at(r, c)) * p.scale; });
        Fragment dsq[kMostMaskedWidth / 16];
#pragma unroll
        for (int tile = 0; tile < Tiles; tile++) {
            gradients.from(own, 16 * tile).store(weights[tile].rounded());
            add_products(dsq, weights[tile].rounded(), sk.from(16 * tile), width);
        }
        each_within(dsq, count, width, [&](int at, float x) { p.dsq[first_row * width + at] = x; });
        __syncthreads();
        add_over_queries(dsk, gradients, sq, width, min(int(p.queries) - slab, kRows));
        __syncthreads();
    }
    // Only this thread adds here. It is an atomic because that needs no wait for the old value.
    if (p.dsk)
        each_within(dsk, int(p.keys) - own, width,
                    [&](int at, float x) { atomicAdd(p.dsk + (batch * p.keys + own) * width + at, x); });
}

size_t masked_bytes(const Selector<bf16> &p) {
    int rows = 16 * key_tiles_for(p.keys);
    return 2 * Tile::bytes(rows, int(p.width)) + Tile::bytes(rows, rows) + rows * (rows + 8) * sizeof(float);
}

void launch_masked(const Selector<bf16> &p) {
    with_key_tiles(p.keys, [&](auto tiles) {
        launch(masked_kernel<tiles()>, unsigned(p.batches), 32 * tiles(), masked_bytes(p), p);
    });
}

void over_listed_keys(const spk_selector_problem *problem) {
    if (problem->sw) return selector_loss_with_heads(*problem);
    if (problem->sq->dtype == SP_F64) return launch_gathered<double>(*problem);
    if (problem->sq->dtype == SP_F32) return launch_gathered<float>(*problem);
    Selector<bf16> p(*problem);
    bool masked = has_bf16_tensor_cores() && is_short_context(p.queries, p.keys, p.slots, problem->ordered) &&
                  p.width <= kMostMaskedWidth && p.batches <= INT32_MAX && has_aligned_rows(*problem->sq, 8) &&
                  has_aligned_rows(*problem->sk, 8);
    masked && !problem->has_ranges && masked_bytes(p) <= shared_limit() ? launch_masked(p)
                                                                        : launch_gathered<bf16>(*problem);
}

}  // namespace

const spk_selector_loss_kernels spk_selector_loss_cuda = {over_listed_keys, selector_loss_over_all_keys};
