// The backward pass over wide rows. A block takes one task, with three warpgroups:
//   0  computes P, and half of dQ's columns
//   1  computes dP and dS, and the other half
//   2  adds dS^T Q and P^T dO to the keys' f32 sums, a panel at a time
// Those atomics take twice as long as all the rest. So the first two can afford to gather for themselves, into the one
// tile that fits beside Q and dO, while the third works through the step before.
#include "kernels/cuda/sparse/sums.cuh"
#include "kernels/cuda/sparse/wide.cuh"

namespace wide {
namespace {

constexpr int kSpareRows = kStep;  // of the sums

struct Shared {
    Tile q, upstream, keys;
    SwizzledTile<kGroupRows, kStep> factors;  // [head, key]: a step's P, and then its dS
    float deltas[kGroupRows];
    Ring<1> ring;  // of `factors`, which the other two warpgroups read

    __device__ __forceinline__ void put(unsigned turn, const Operand &rows) {
        ring.await_room(turn);
#pragma unroll
        for (int i = 0; i < kStep / 16; i++)
            stmatrix_x4(factors.at(warp_first_row() + lane_id() % 16, 16 * i + lane_id() / 16 * 8), rows[i]);
        fence_async_readers();
        mbarrier_arrive(ring.written[0]);
    }
    template <bool Transposed>
    __device__ __forceinline__ void take(unsigned turn, Operand &rows) {
        ring.await_data(turn);
        int lane = lane_id();
#pragma unroll
        for (int i = 0; i < kStep / 16; i++) {
            if (Transposed)
                ldmatrix_x4_trans(rows[i],
                                  factors.at(16 * i + lane / 16 * 8 + lane % 8, warp_first_row() + (lane & 8)));
            else
                ldmatrix_x4(rows[i], factors.at(warp_first_row() + lane % 16, 16 * i + lane / 16 * 8));
        }
        ring.release(turn);
    }
};

__device__ __forceinline__ void sync_first_two() { named_barrier_sync(1, 2 * kGroupThreads); }

// delta = rowsum(dO * O) - dlse, by the first two warpgroups. Four lanes take a head.
__device__ __forceinline__ void find_deltas(Shared &shared, const Problem &p, const Heads<bf16> &d,
                                            const QueryTask &task) {
    int head = threadIdx.x / 4;
    float delta = 0;
    if (head < task.heads) {
        const bf16 *out = p.out.row(task.batch, task.first_head + head, task.query);
        const bf16 *upstream = d.out.row(task.batch, task.first_head + head, task.query);
#pragma unroll 8
        for (int c = threadIdx.x % 4 * 8; c < p.value_width; c += 32) {
            Vector<uint32_t> a = vector_at<4>(reinterpret_cast<const uint32_t *>(out + c));
            Vector<uint32_t> b = vector_at<4>(reinterpret_cast<const uint32_t *>(upstream + c));
#pragma unroll
            for (int i = 0; i < 4; i++)
                delta += low_bf16(a.at[i]) * low_bf16(b.at[i]) + high_bf16(a.at[i]) * high_bf16(b.at[i]);
        }
        if (p.dlse && threadIdx.x % 4 == 0) delta -= *p.dlse_of(task.batch, task.first_head + head, task.query);
    }
    delta = warp_sum(delta, 4);
    if (threadIdx.x % 4 == 0) shared.deltas[head] = delta;
}

template <int Group>
__device__ __forceinline__ void sum_query_gradient(Shared &shared, const Problem &p, const Heads<bf16> &d,
                                                   const QueryTask &task) {
    KeyList list(p, task);
    CopiedRows keys(list);
    auto start_gather = [&](bool values) {
        keys.start_keys(shared.keys, values ? p.v : p.k, task, values ? p.value_width : p.key_width,
                        half_of(values ? p.value_panels : p.key_panels, 1 - Group));
    };
    auto await_gather = [&] {
        cp_async_commit();
        cp_async_wait<0>();
        fence_async_readers();
        sync_first_two();
    };
    if (Group == 0) CopiedRows(task).start_heads(shared.q, p.q, task, p.key_width, {0, p.key_panels});
    if (Group == 1) CopiedRows(task).start_heads(shared.upstream, d.out, task, p.value_width, {0, p.value_panels});
    start_gather(!p.latent);
    SavedSoftmax softmax(p, task);
    find_deltas(shared, p, d, task);

    HeadSums<kMostPanels, 1 - Group> dq;
    for (unsigned turn = 0;; turn += 2) {
        bool last = list.is_last_step();
        ListedKeys listed(list);
        Sums dots;
        auto find_dots = [&](const Tile &heads, int panels) {
            for_elements(dots, [&](int n, int e) { dots[n][e] = 0; });
            pin(dots);
            start_dots(dots, heads, shared.keys, {0, panels});
            await_product<0>(dots);
        };
        await_gather();
        if (Group == 1) find_dots(shared.upstream, p.value_panels);
        if (!p.latent) {
            sync_first_two();
            start_gather(false);
            await_gather();
        }
        Operand factors;
        if (Group == 0) {
            find_dots(shared.q, p.key_panels);
            softmax.apply(dots, listed);
            round_to_operand(factors, dots);
            shared.put(turn, factors);
            named_barrier_sync(2, kGroupThreads);  // ends this turn, as a wait tells only two turns apart
            shared.take<false>(turn + 1, factors);
        } else {
            float deltas[2] = {shared.deltas[warp_first_row() + lane_row(0)],
                               shared.deltas[warp_first_row() + lane_row(1)]};
            shared.take<false>(turn, factors);
            for_elements(dots, [&](int n, int e) {
                dots[n][e] = dense::element_of(factors, n, e) * (dots[n][e] - deltas[e / 2]) * p.scale;
            });
            round_to_operand(factors, dots);
            shared.put(turn + 1, factors);
        }
        list.advance();
        keys = CopiedRows(list);
        dq.start_adding(factors, shared.keys);
        await_product<0>(dq.sums);
        if (last) break;
        sync_first_two();
        start_gather(!p.latent);
    }
    dq.store(d.q, task, p.key_width);
}

// Calls add(i, column, terms) for a warp's 16 keys, of which i counts the lane's four. Of each 32 columns, column 8j +
// 2t + e goes to place 16e + 4t + j, so that a lane adds four side by side. Lanes of neighbouring keys trade halves, so
// that eight cover a cache line.
template <typename Add>
__device__ __forceinline__ void add_to_keys(const Sums &sums, int columns, Add add) {
    bool odd = lane_id() & 4;
#pragma unroll
    for (int part = 0; part < kPanel / 32; part++) {
        if (part > 0 && 32 * part >= columns) break;
        float traded[2][4], terms[4][4];  // all shuffles go first, or each would queue behind an atomic
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float *pair = &sums[4 * part + i % 4][i / 4 * 2];
            traded[i / 4][i % 4] = __shfl_xor_sync(kFullWarp, odd ? pair[0] : pair[1], 4);
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
#pragma unroll
            for (int j = 0; j < 4; j++) terms[i][j] = odd == (i % 2 == 1) ? sums[4 * part + j][i] : traded[i / 2][j];
            add(i, 32 * part, terms[i]);
        }
    }
}

// Without sums for dV, it is added to dK's first columns.
template <bool Floats>
__device__ __forceinline__ void sum_key_gradients(Shared &shared, const Problem &p, const KeyGradients<bf16> &totals,
                                                  const QueryTask &task) {
    KeyAdder<float> dk(totals.k), dv(totals.v);
    int64_t first_row = totals.first_row(p, task);
    bool joined = totals.value_pitch == 0;
    KeyList list(p, task);
    Sums sums = {};
    bool last = false;
    for (unsigned turn = 0; !last; turn += 2, list.advance()) {
        last = list.is_last_step();
        // Pads add to spare rows, which costs less than a branch round each atomic.
        unsigned rows[4];
        bool listed = false;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int slot = warp_first_row() + (lane_row(i / 2) & ~1) + i % 2, key = list.at(slot);
            rows[i] = key >= 0 ? key : unsigned(p.keys) + slot;
            listed |= key >= 0;
        }
        bool only_pads = !__ballot_sync(kFullWarp, listed);
        Operand weights;
        shared.take<true>(turn, weights);
        shared.ring.await_data(turn + 1);
        // First the panels of dK, and then those of a separate dV.
#pragma unroll 1
        for (int n = 0; n < p.key_panels + (joined ? 0 : p.value_panels); n++) {
            bool of_keys = n < p.key_panels;
            int panel = of_keys ? n : n - p.key_panels;
            pin(sums);
            if (of_keys) {
                wgmma_begin();
#pragma unroll
                for (int head = 0; head < kGroupRows; head += 16)
                    wgmma<true>(sums, shared.factors.descriptor(head, 0),
                                shared.q.descriptor(head, 0) + panel * kPanelStep, head > 0);
                wgmma_commit();
            }
            if (!of_keys || (joined && panel < p.value_panels)) {
                wgmma_begin();
#pragma unroll
                for (int head = 0; head < kGroupRows; head += 16)
                    wgmma<true>(sums, weights[head / 16], shared.upstream.descriptor(head, 0) + panel * kPanelStep,
                                of_keys || head > 0);
                wgmma_commit();
            }
            await_product<0>(sums);
            if (n == p.key_panels - 1) shared.ring.release(turn + 1);
            if (only_pads) continue;
            unsigned pitch = of_keys ? totals.key_pitch : totals.value_pitch;
            int64_t first = first_row * pitch + panel * kPanel + lane_id() % 8 * 4;
            char *floats = reinterpret_cast<char *>((of_keys ? totals.k.floats : totals.v.floats) + first);
            add_to_keys(sums, pitch - panel * kPanel, [&](int i, int column, const float(&x)[4]) {
                int64_t at = first + uint64_t(rows[i]) * pitch + column;
                if (!Floats) return of_keys ? dk.add(at, x) : dv.add(at, x);
                float *row = reinterpret_cast<float *>(floats + uint64_t(rows[i]) * (4 * pitch));
                red_add_f32x4(row + column, x[0], x[1], x[2], x[3]);
            });
        }
    }
    if (!Floats) dk.report_largest(), dv.report_largest();
}

template <bool Floats>
__global__ void __launch_bounds__(3 * kGroupThreads, 1)
    backward_kernel(const __grid_constant__ Problem p, const __grid_constant__ Heads<bf16> d,
                    const __grid_constant__ KeyGradients<bf16> totals) {
    if (kHopperCode) {
        Shared &shared = swizzle_aligned_shared<Shared>();
        if (threadIdx.x == 0) shared.ring.init(kGroupThreads, 2 * kGroupWarps);
        __syncthreads();
        QueryTask task = QueryTask::numbered(p, kGroupRows, blockIdx.x);
        int group = warp_index() / kGroupWarps;
        if (group == 2) {
            shrink_registers<80>();
            sum_key_gradients<Floats>(shared, p, totals, task);
        } else if (group == 0) {
            grow_registers<224>();
            sum_query_gradient<0>(shared, p, d, task);
        } else {
            grow_registers<200>();
            sum_query_gradient<1>(shared, p, d, task);
        }
    }
}

// Puts the columns of the sums back in order. A warp takes a key, and a lane eight columns at a time.
__global__ void store_key_gradient(Sparse<bf16> p, Rows<bf16> to, const float *sums, int pitch, int width) {
    for (int64_t row = grid_thread() / 32; row < p.batches * p.kv_heads * p.keys; row += grid_threads() / 32) {
        int64_t head = row / p.keys;
        const float *from = sums + (row + head * kSpareRows) * pitch;
        bf16 *gradient = to.row(head / p.kv_heads, head % p.kv_heads, row % p.keys);
        for (int part = lane_id(); 8 * part < width; part += 32) {
            float values[8];
#pragma unroll
            for (int i = 0; i < 8; i++) values[i] = from[part / 4 * 32 + i % 2 * 16 + i / 2 * 4 + part % 4];
            store_vector(gradient + 8 * part, values);
        }
    }
}

}  // namespace
}  // namespace wide

void wide_backward(const Sparse<bf16> &problem, const Heads<bf16> &d) {
    using namespace wide;
    Problem p(problem);
    Sparse<bf16> summed = problem;
    if (!d.v.data) summed.value_width = 0;
    KeyGradients<bf16> totals(summed, ceil_div(p.group, kGroupRows), kSpareRows);
    auto sum = [&] {
        auto kernel = totals.k.pass == Pass::kFloat ? backward_kernel<true> : backward_kernel<false>;
        return launch(kernel, unsigned(QueryTask::count(p, kGroupRows)), 3 * kGroupThreads, sizeof(Shared), p, d,
                      totals);
    };
    auto store = [&](const Rows<bf16> &to, const float *sums, int pitch, int width) {
        return launch(store_key_gradient, grid_for(p.batches * p.kv_heads * p.keys, 8), 256, 0, problem, to, sums,
                      pitch, width);
    };
    if (totals.sum(sum) && store(d.k, totals.k.floats, totals.key_pitch, p.key_width) && d.v.data)
        store(d.v, totals.v.floats, totals.value_pitch, p.value_width);
}
