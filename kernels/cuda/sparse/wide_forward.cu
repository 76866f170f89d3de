// The forward pass over wide rows, and the mean weights.
//
// A block stays on its SM and takes many tasks. One warpgroup gathers rows into two tiles in turn. The next computes
// the scores and their softmax, and hands the weights to the third. Those two each sum half of the output's columns.
// The halves of a tile arrive and are given back separately, which keeps the gather busy: it needs all the time.
#include "kernels/cuda/sparse/wide.cuh"

namespace wide {
namespace {

// What the sums of a lane's two heads are multiplied by, before each step and after the last.
struct alignas(8) RowFactors {
    float of[2];
};

struct Shared {
    Tile q, tiles[2];  // without latent values, keys and values take turns
    union {
        Vector<uint32_t> weights[kStep / 16][kGroupThreads];  // as they lie in registers
        float warp_totals[2][kGroupWarps][kStep];             // of the mean weights, for two steps
    };
    RowFactors factors[kGroupThreads / 4];
    Ring<1> q_ring, weight_ring;
    Ring<2> halves[2];

    __device__ void init() {
        if (threadIdx.x == 0) {
            q_ring.init(kGroupThreads, kGroupWarps);
            weight_ring.init(kGroupThreads, kGroupWarps);
            for (Ring<2> &half : halves) half.init(kGroupThreads, kGroupWarps);
        }
        __syncthreads();
    }
    __device__ __forceinline__ void hand_over(RowFactors own) {
        if (lane_column(0) == 0) factors[group_thread() / 4] = own;
        mbarrier_arrive(weight_ring.written[0]);
    }
};

// The tasks, tiles and handovers that a warpgroup has been through.
struct Turns {
    unsigned task = 0, tile = 0, handed = 0;
};

// A tile is cut where the output's columns are.
template <int OutPanels>
__device__ __forceinline__ Panels tile_half(int panels, int half) {
    int cut = min(half_of(OutPanels, 0).end, panels);
    return half ? Panels{cut, panels} : Panels{0, cut};
}

template <int OutPanels>
__device__ __forceinline__ void gather(Shared &shared, const Problem &p, const QueryTask &task, Turns &turns) {
    auto gather_tile = [&](const CopiedRows &keys, const Rows<bf16> &from, int width, int panels) {
#pragma unroll 1
        for (int half = 0; half < 2; half++) {
            shared.halves[half].await_room(turns.tile);
            keys.start_keys(shared.tiles[turns.tile % 2], from, task, width, tile_half<OutPanels>(panels, half));
            mbarrier_arrive_after_copies(shared.halves[half].written[turns.tile % 2]);
        }
        turns.tile++;
    };
    KeyList list(p, task);
    CopiedRows next(list);
    for (bool first = true, last = false; !last; first = false) {
        CopiedRows keys = next;
        last = list.is_last_step();
        list.advance();
        next = CopiedRows(list);
        gather_tile(keys, p.k, p.key_width, p.key_panels);
        if (first) {  // the task before needs its q for longer than that tile
            shared.q_ring.await_room(turns.task++);
            CopiedRows(task).start_heads(shared.q, p.q, task, p.key_width, {0, p.key_panels});
            mbarrier_arrive_after_copies(shared.q_ring.written[0]);
        }
        if (!p.latent) gather_tile(keys, p.v, p.value_width, p.value_panels);
    }
}

template <int OutPanels>
__device__ __forceinline__ void find_dots(Sums &dots, Shared &shared, const Problem &p, const Turns &turns) {
    pin(dots);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        shared.halves[half].await_data(turns.tile);
        start_dots(dots, shared.q, shared.tiles[turns.tile % 2], tile_half<OutPanels>(p.key_panels, half));
    }
    await_product<0>(dots);
}

__device__ __forceinline__ void release_tile(Shared &shared, Turns &turns) {
    for (Ring<2> &half : shared.halves) half.release(turns.tile);
    turns.tile++;
}

// The online softmax of a lane's two heads, in base 2. Weights are relative to a base that moves only when a score
// passes it by a margin, so that few steps have to shrink the sums.
struct LazySoftmax {
    static constexpr float kMargin = 8;
    float base[2] = {-FLT_MAX, -FLT_MAX};
    float sum[2] = {};  // of this lane's columns only

    // Turns scores into weights. Returns whether a base in this warp moved, and then how earlier sums shrink.
    __device__ __forceinline__ bool step(Sums &s, float (&shrink)[2]) {
        float top[2][2] = {{-INFINITY, -INFINITY}, {-INFINITY, -INFINITY}};
        for_elements(s, [&](int n, int e) { top[e / 2][e % 2] = fmaxf(top[e / 2][e % 2], s[n][e]); });
        float highest[2] = {fmaxf(top[0][0], top[0][1]), fmaxf(top[1][0], top[1][1])};
        bool moves = __ballot_sync(kFullWarp, highest[0] > base[0] + kMargin || highest[1] > base[1] + kMargin);
        shrink[0] = shrink[1] = 1;
#pragma unroll
        for (int half = 0; half < 2 && moves; half++) {
            float moved = fmaxf(warp_max(highest[half], 4), base[half]);
            shrink[half] = exp2_approx(base[half] - moved);
            base[half] = moved;
            sum[half] *= shrink[half];
        }
        for_elements(s, [&](int n, int e) { s[n][e] = exp2_approx(s[n][e] - base[e / 2]); });
        return moves;
    }

    __device__ __forceinline__ void add(const Sums &weights) {
        for_elements(weights, [&](int n, int e) { sum[e / 2] += weights[n][e]; });
    }

    // Also gives what the weighted sums are multiplied by.
    __device__ __forceinline__ RowFactors save_log_sums(const Problem &p, const QueryTask &task) const {
        RowFactors inverse;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float total = warp_sum(sum[half], 4);
            int head = warp_first_row() + lane_row(half);
            inverse.of[half] = total == 0 ? 0 : reciprocal_approx(total);
            if (lane_column(0) == 0 && head < task.heads)
                p.log_sums_of(task.batch, task.query)[task.first_head + head] =
                    total == 0 ? INFINITY : base[half] + __log2f(total);
        }
        return inverse;
    }
};

template <int OutPanels>
__device__ __forceinline__ void weigh_and_sum(Shared &shared, const Problem &p, const QueryTask &task, Turns &turns) {
    HeadSums<OutPanels, 0> out;
    LazySoftmax softmax;
    KeyList list(p, task);
    ListedKeys listed(list);
    Sums s = {};
    shared.q_ring.await_data(turns.task);
    for (bool last = false; !last;) {
        last = list.is_last_step();
        find_dots<OutPanels>(s, shared, p, turns);
        if (last) shared.q_ring.release(turns.task++);
        if (!p.latent) release_tile(shared, turns);
        shared.weight_ring.await_room(turns.handed++);
        for_elements(s, [&](int n, int e) { s[n][e] *= p.scale_log2(); });
        listed.fill_pads(s, -INFINITY);
        RowFactors shrink;
        bool shrinks = softmax.step(s, shrink.of);
        Operand weights;
        round_to_operand(weights, s);
#pragma unroll
        for (int i = 0; i < kStep / 16; i++) store_vector(shared.weights[i][group_thread()].at, weights[i]);
        shared.hand_over(shrink);

        if (shrinks) dense::scale_rows(out.sums, shrink.of);
        if (!p.latent) shared.halves[0].await_data(turns.tile);
        out.start_adding(weights, shared.tiles[turns.tile % 2]);
        // What can wait is done while the tensor cores are busy.
        pin(s);
        softmax.add(s);
        list.advance();
        listed = ListedKeys(list);
        await_product<0>(out.sums);
        shared.halves[0].release(turns.tile++);
    }
    RowFactors inverse = softmax.save_log_sums(p, task);
    shared.weight_ring.await_room(turns.handed++);
    shared.hand_over(inverse);
    dense::scale_rows(out.sums, inverse.of);
    out.store(p.out, task, p.value_width);
}

template <int OutPanels>
__device__ __forceinline__ void sum_second_half(Shared &shared, const Problem &p, const QueryTask &task, Turns &turns) {
    HeadSums<OutPanels, 1> out;
    KeyList list(p, task);
    for (bool last = false; !last; list.advance()) {
        last = list.is_last_step();
        turns.tile += !p.latent;
        shared.halves[1].await_data(turns.tile);
        shared.weight_ring.await_data(turns.handed);
        RowFactors shrink = shared.factors[group_thread() / 4];
        Operand weights;
#pragma unroll
        for (int i = 0; i < kStep / 16; i++) load_vector(weights[i], shared.weights[i][group_thread()].at);
        shared.weight_ring.release(turns.handed++);
        if (__ballot_sync(kFullWarp, shrink.of[0] != 1 || shrink.of[1] != 1)) dense::scale_rows(out.sums, shrink.of);
        out.start_adding(weights, shared.tiles[turns.tile % 2]);
        await_product<0>(out.sums);
        shared.halves[1].release(turns.tile++);
    }
    shared.weight_ring.await_data(turns.handed);
    RowFactors inverse = shared.factors[group_thread() / 4];
    shared.weight_ring.release(turns.handed++);
    dense::scale_rows(out.sums, inverse.of);
    out.store(p.out, task, p.value_width);
}

template <int OutPanels>
__global__ void __launch_bounds__(3 * kGroupThreads, 1)
    forward_kernel(const __grid_constant__ Problem p, unsigned tasks) {
    if (kHopperCode) {
        Shared &shared = swizzle_aligned_shared<Shared>();
        shared.init();
        auto for_tasks = [&](auto work) {
            Turns turns;
            for (unsigned number = blockIdx.x; number < tasks; number += gridDim.x)
                work(QueryTask::numbered(p, kGroupRows, number), turns);
        };
        int group = warp_index() / kGroupWarps;
        if (group == 2) {
            shrink_registers<72>();
            for_tasks([&](const QueryTask &task, Turns &turns) { gather<OutPanels>(shared, p, task, turns); });
            cp_async_commit();
            cp_async_wait<0>();
        } else if (group == 0) {
            grow_registers<216>();
            for_tasks([&](const QueryTask &task, Turns &turns) { weigh_and_sum<OutPanels>(shared, p, task, turns); });
        } else {
            grow_registers<216>();
            for_tasks([&](const QueryTask &task, Turns &turns) { sum_second_half<OutPanels>(shared, p, task, turns); });
        }
    }
}

// Adds a task's heads to the means of its query, which start as zeros.
__device__ __forceinline__ void add_weights(Shared &shared, const Problem &p, const QueryTask &task, Turns &turns,
                                            float *means) {
    SavedSoftmax softmax(p, task);
    KeyList list(p, task);
    shared.q_ring.await_data(turns.task);
    int slot = group_thread();
    for (bool last = false; !last; list.advance(), slot += kStep) {
        last = list.is_last_step();
        bool adds = group_thread() < kStep && slot < p.slots;
        float before = adds ? means[slot] : 0;
        ListedKeys listed(list);
        Sums s = {};
        find_dots<kMostPanels>(s, shared, p, turns);
        if (last) shared.q_ring.release(turns.task++);
        release_tile(shared, turns);
        softmax.apply(s, listed);

        // Sums over the warp's 16 heads. Each exchange halves the columns that a lane keeps, down to its own two.
        float columns[kStep / 4];
#pragma unroll
        for (int i = 0; i < kStep / 4; i++) columns[i] = s[i / 2][i % 2] + s[i / 2][2 + i % 2];
#pragma unroll
        for (int round = 0; round < 3; round++) {
            const int kept = 8 >> round;
            bool upper = lane_id() & 2 * kept;
#pragma unroll
            for (int i = 0; i < 8; i++) {
                if (i >= kept) break;
                float low = columns[i], high = columns[kept + i];
                columns[i] = (upper ? high : low) + __shfl_xor_sync(kFullWarp, upper ? low : high, 2 * kept);
            }
        }
        auto &totals = shared.warp_totals[turns.tile % 2];
        store_vector(&totals[group_thread() / 32][2 * lane_id()], {columns[0], columns[1]});
        named_barrier_sync(1, kGroupThreads);
        int at = group_thread();
        if (adds) means[slot] = before + (totals[0][at] + totals[1][at] + totals[2][at] + totals[3][at]) / p.heads();
    }
}

// A block takes all the heads of a query in turn, so that they are summed in a fixed order.
__global__ void __launch_bounds__(2 * kGroupThreads, 1)
    mean_weights_kernel(const __grid_constant__ Problem p, float *means) {
    if (kHopperCode) {
        Shared &shared = swizzle_aligned_shared<Shared>();
        shared.init();
        Turns turns;
        bool gathers = warp_index() >= kGroupWarps;
        for (unsigned row = blockIdx.x; row < p.batches * p.queries; row += gridDim.x) {
            QueryTask task = QueryTask::first_of(p, kGroupRows, row);
            do {
                gathers ? gather<kMostPanels>(shared, p, task, turns)
                        : add_weights(shared, p, task, turns, means + row * p.slots);
            } while (task.next_heads(p, kGroupRows));
        }
        cp_async_commit();
        cp_async_wait<0>();
    }
}

}  // namespace
}  // namespace wide

bool wide_accepts(const Sparse<bf16> &p) {
    return p.key_width <= wide::kMostWidth && p.value_width <= wide::kMostWidth &&
           QueryTask::count(p, kGroupRows) <= INT32_MAX && p.slots <= INT32_MAX / 2 &&
           shared_limit() >= sizeof(wide::Shared) && hopper_code_runs();
}

void wide_forward(const Sparse<bf16> &problem, float *mean_weights) {
    using namespace wide;
    Problem p(problem);
    unsigned tasks = unsigned(QueryTask::count(p, kGroupRows));
    auto kernel = p.value_panels <= 4   ? forward_kernel<4>
                  : p.value_panels <= 8 ? forward_kernel<8>
                                        : forward_kernel<kMostPanels>;
    if (!launch(kernel, grid_for(tasks, 1, 1), 3 * kGroupThreads, sizeof(Shared), p, tasks) || !mean_weights) return;
    int64_t rows = p.batches * p.queries;
    p.latent = true;
    if (clear_memory(mean_weights, rows * p.slots * sizeof(float)))
        launch(mean_weights_kernel, grid_for(rows, 1, 1), 2 * kGroupThreads, sizeof(Shared), p, mean_weights);
}
