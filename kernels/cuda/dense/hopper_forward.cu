// The forward pass of dense attention on Hopper.
//
// One thread loads tiles with TMA. Each of the other warpgroups owns 64 queries. It starts Q K^T for one step
// of keys together with P V for the step before, and computes the softmax while they run. The warpgroups take turns to
// start their products, so that one's exponentials also hide behind the others' products (ping-pong).
#include "kernels/cuda/dense/dropout.cuh"
#include "kernels/cuda/dense/hopper_ranges.cuh"

namespace dense {
namespace {

constexpr int kStep = 128;  // keys

template <int KeyWidth, int ValueWidth, int Groups, bool Ranged, bool Drops>
struct Shared {
    using Schedule = ScheduleFor<Ranged>;
    static constexpr bool kRanged = Ranged, kDrops = Drops;
    static constexpr int kValueWidth = ValueWidth, kGroups = Groups, kQueries = Groups * kGroupRows;
    static constexpr int kQueryBuffers = KeyWidth <= 128 ? 2 : 1;
    Tile<kQueries, KeyWidth> q[kQueryBuffers];
    KeySteps<kStep, KeyWidth, ValueWidth, KeyWidth <= 64 ? 4 : 2> keys;
    Ring<kQueryBuffers> q_ring;
    JobSlots<kQueryBuffers> slots;
};

template <typename S>
__device__ __forceinline__ void load_tiles(S &shared, const Problem &p, const Maps &maps,
                                           const typename S::Schedule &schedule) {
    load_query_jobs<false, S::kQueries>(shared.keys, shared.slots, shared.q_ring, p, maps, schedule,
                                        [&](unsigned n, int batch, int head, int first) {
                                            auto &q = shared.q[n % S::kQueryBuffers];
                                            q.load(maps.q, shared.q_ring.begin_load(n, sizeof q), batch, head, first);
                                        });
}

template <typename S>
__device__ __forceinline__ void attend(S &shared, const Problem &p, const typename S::Schedule &schedule, int warp) {
    const int group = warp / kGroupWarps;
    const float factor = float(p.scale * kLog2E);
    unsigned n = 0, turn = 0;  // jobs and steps so far
    QueryJobs<S::kRanged, S::kQueries> jobs;
    const QueryJob &job = jobs.job;
    DropoutMask<S::kDrops, false, kStep> dropout;
    auto begin_job = [&] {
        jobs.begin(n, p, schedule, shared.slots, shared.q_ring, warp);
        dropout.set_rows(p, job.batch, job.head, job.first_query + 16 * warp);
    };
    begin_job();
    OnlineSoftmax softmax;
    Sums<S::kValueWidth> out = {};
    Sums<kStep> s;
    Operand<kStep> weights;

    auto await_go = [&] { named_barrier_sync(1 + group, 2 * kGroupThreads); };
    auto let_next_go = [&] { named_barrier_arrive(1 + (group + 1) % S::kGroups, 2 * kGroupThreads); };
    auto start_scores = [&](int key) {
        dropout.set_columns(p, job.batch, job.head, key);
        shared.keys.k_ring.await_data(turn);
        await_go();
        start_dot_rows(s, shared.q[n % S::kQueryBuffers], group * kGroupRows, shared.keys.k(turn));
    };
    auto scores_to_weights = [&](int key) {
        shared.keys.k_ring.release(turn);
        if (key + kStep >= job.key_end) shared.q_ring.release(n);
        jobs.hide(s, p, warp, key);
        softmax.step(s, factor);
        dropout.apply(p, s);
        // Waiting here, in a loop, also keeps the assembler from moving the next wgmma_wait ahead of the softmax.
        pin(s);
        shared.keys.v_ring.await_data(turn++);
    };
    auto start_values = [&] { start_add_weighted_rows(out, weights, shared.keys.v(turn - 1)); };
    // Leaves this step's weights in `s`, and adds the step before to `out`.
    auto step = [&](int key) {
        start_scores(key);
        start_values();
        let_next_go();
        await_product<1>(s);
        scores_to_weights(key);
        await_product<0>(out);
        shared.keys.v_ring.release(turn - 2);
        round_to_operand(weights, s);
    };

    if (group == S::kGroups - 1) let_next_go();
    shared.q_ring.await_data(n);
    start_scores(job.first_key);
    let_next_go();
    await_product<0>(s);
    scores_to_weights(job.first_key);
    round_to_operand(weights, s);
    while (true) {
        for (int key = job.first_key + kStep; key < job.key_end; key += kStep) {
            step(key);
            scale_rows(out, softmax.shrink);
        }
        QueryJob done = job;
        if (!jobs.has(++n, schedule, shared.slots, shared.q_ring)) break;
        // The next job's first step completes this job.
        [[maybe_unused]] OnlineSoftmax done_softmax = softmax;  // nvcc 12.0 misses its use
        begin_job();
        softmax = OnlineSoftmax();
        shared.q_ring.await_data(n);
        step(job.first_key);
        done_softmax.write<S::kDrops>(out, p, done.batch, done.head, done.first_query + 16 * warp);
        for_elements(out, [&](int i, int e) { out[i][e] = 0; });
        __syncwarp();
    }
    start_values();
    await_product<0>(out);
    softmax.write<S::kDrops>(out, p, job.batch, job.head, job.first_query + 16 * warp);
    if (group == 0) await_go();  // takes the last group's last arrival
}

template <typename S>
__global__ __launch_bounds__((1 + S::kGroups) * kGroupThreads, 1) void forward_kernel(const __grid_constant__ Problem p,
                                                                                      const __grid_constant__ Maps maps,
                                                                                      const __grid_constant__
                                                                                      typename S::Schedule schedule) {
    if (kHopperCode) {
        S &shared = swizzle_aligned_shared<S>();
        if (threadIdx.x == 0) {
            shared.q_ring.init(1, S::kGroups * kGroupWarps);
            shared.keys.init(S::kGroups * kGroupWarps);
            if (S::kRanged) shared.slots.init();
            fence_async_readers();
        }
        __syncthreads();
        int warp = warp_index();
        if (warp < kGroupWarps) {
            shrink_registers<S::kGroups == 2 ? 40 : 32>();
            if (S::kRanged ? warp == 0 : threadIdx.x == 0) load_tiles(shared, p, maps, schedule);
        } else {
            grow_registers<S::kGroups == 2 ? 232 : 160>();
            attend(shared, p, schedule, warp - kGroupWarps);
        }
    }
}

template <typename S>
bool launch_forward(const Problem &p) {
    Maps maps;
    typename S::Schedule schedule(p, p.heads, ceil_div(p.queries, S::kQueries));
    return prepare(schedule, p) && maps.make(p, S::kQueries, kStep) &&
           launch(forward_kernel<S>, schedule.blocks(), (1 + S::kGroups) * kGroupThreads, sizeof(S), p, maps, schedule);
}

}  // namespace

bool hopper_accepts(const Problem &p) {
    // Short sequences would leave most of these tiles empty. Narrow heads leave half, which only long ones make up for.
    bool narrow = spi_max(p.key_width, p.value_width) <= 32;
    bool fills_tiles = p.queries >= 64 && p.keys > (narrow ? 511 : 96);
    return mma_accepts(p) && fills_tiles && p.mask_kind != Mask::kAdd && float(p.scale) > 0 &&
           can_map(p, p.q, p.heads, p.queries) && can_map(p, p.k, p.kv_heads, p.keys) &&
           can_map(p, p.v, p.kv_heads, p.keys) && hopper_code_runs();
}

void hopper_forward(Problem p) {
    if (!pack_mask(p, false)) return;
    // Narrow heads are bound by the softmax, which a third warpgroup hides better. Its taller tile pays only where
    // little of it is past the last query or the diagonal, and leaves no registers for dropout's words.
    bool tall = p.reach >= p.keys && 8 * round_up(p.queries, 3 * kGroupRows) <= 9 * round_up(p.queries, 2 * kGroupRows);
    with_hopper_widths(p, [&](auto key_width, auto value_width) {
        if (p.drops())
            return p.ranges ? launch_forward<Shared<key_width, value_width, 2, true, true>>(p)
                            : launch_forward<Shared<key_width, value_width, 2, false, true>>(p);
        if (p.ranges) return launch_forward<Shared<key_width, value_width, 2, true, false>>(p);
        constexpr int kTallGroups = key_width == 64 ? 3 : 2;
        return tall ? launch_forward<Shared<key_width, value_width, kTallGroups, false, false>>(p)
                    : launch_forward<Shared<key_width, value_width, 2, false, false>>(p);
    });
}

}  // namespace dense
