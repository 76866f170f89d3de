// dQ on Hopper in a walk of its own, for backward passes that cannot add to it as they go.
//
// As in the forward pass, one thread loads tiles with TMA, and two warpgroups own 64 queries each.
#include "kernels/cuda/dense/dropout.cuh"
#include "kernels/cuda/dense/hopper_ranges.cuh"

namespace dense {
namespace {

constexpr int kQueries = 2 * kGroupRows;

template <int KeyWidth, int ValueWidth, bool Ranged, bool Drops>
struct Shared {
    using Schedule = ScheduleFor<Ranged>;
    static constexpr bool kRanged = Ranged, kDrops = Drops;
    static constexpr int kKeyWidth = KeyWidth, kStep = KeyWidth <= 128 ? 128 : 64;
    static constexpr int kQueryBuffers = KeyWidth <= 64 ? 2 : 1;
    Tile<kQueries, KeyWidth> q[kQueryBuffers];
    Tile<kQueries, ValueWidth> dout[kQueryBuffers];
    KeySteps<kStep, KeyWidth, ValueWidth, KeyWidth == 128 ? 2 : 3> keys;
    Ring<kQueryBuffers> query_ring;
    JobSlots<kQueryBuffers> slots;
};

template <typename S>
__device__ __forceinline__ void load_tiles(S &shared, const Problem &p, const Maps &maps,
                                           const typename S::Schedule &schedule) {
    load_query_jobs<true, kQueries>(shared.keys, shared.slots, shared.query_ring, p, maps, schedule,
                                    [&](unsigned n, int batch, int head, int first) {
                                        uint64_t &landed =
                                            shared.query_ring.begin_load(n, sizeof shared.q[0] + sizeof shared.dout[0]);
                                        shared.q[n % S::kQueryBuffers].load(maps.q, landed, batch, head, first);
                                        shared.dout[n % S::kQueryBuffers].load(maps.dout, landed, batch, head, first);
                                    });
}

template <typename S>
__device__ __forceinline__ void sum_query_gradients(S &shared, const Problem &p, const typename S::Schedule &schedule,
                                                    const RowTerms *all_terms, int warp) {
    const int group_row = warp / kGroupWarps * kGroupRows;
    const float factor = float(p.scale * kLog2E);
    auto &keys = shared.keys;
    QueryJobs<S::kRanged, kQueries> jobs;
    const QueryJob &job = jobs.job;
    for (unsigned n = 0, turn = 0; jobs.has(n, schedule, shared.slots, shared.query_ring); n++) {
        jobs.begin(n, p, schedule, shared.slots, shared.query_ring, warp);
        int first_query = job.first_query + 16 * warp;
        float log_sum[2], delta[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int query = min(first_query + lane_row(half), int(p.queries) - 1);
            const RowTerms &terms = all_terms[query_tile_index(p, job.batch, job.head, query)];
            log_sum[half] = terms.log_sum[query % RowTerms::kRows];
            delta[half] = terms.delta[query % RowTerms::kRows];
        }
        DropoutMask<S::kDrops, false, S::kStep> dropout;
        dropout.set_rows(p, job.batch, job.head, first_query);
        Sums<S::kKeyWidth> dq = {};
        shared.query_ring.await_data(n);
        for (int key = job.first_key; key < job.key_end; key += S::kStep, turn++) {
            Sums<S::kStep> s, ds;
            Operand<S::kStep> rounded_ds;
            keys.k_ring.await_data(turn);
            keys.v_ring.await_data(turn);
            start_dot_rows(s, shared.q[n % S::kQueryBuffers], group_row, keys.k(turn));
            start_dot_rows(ds, shared.dout[n % S::kQueryBuffers], group_row, keys.v(turn));
            await_product<1>(s);
            jobs.hide(s, p, warp, key);
            for_elements(s, [&](int i, int e) { s[i][e] = exp2_approx(fmaf(s[i][e], factor, -log_sum[e / 2])); });
            dropout.set_columns(p, job.batch, job.head, key);
            await_product<0>(ds);
            keys.v_ring.release(turn);
            if (key + S::kStep >= job.key_end) shared.query_ring.release(n);
            dropout.apply(p, ds);
            for_elements(ds, [&](int i, int e) { ds[i][e] = s[i][e] * (ds[i][e] - delta[e / 2]); });
            round_to_operand(rounded_ds, ds);
            start_add_weighted_rows(dq, rounded_ds, keys.k(turn));
            await_product<0>(dq);
            keys.k_ring.release(turn);
        }
        scale_rows(dq, {float(p.scale), float(p.scale)});
        store_rows(dq, p.dq, job.batch, job.head, first_query, p.queries, p.key_width);
        __syncwarp();
    }
}

template <typename S>
__global__ __launch_bounds__(3 * kGroupThreads, 1) void query_gradient_kernel(const __grid_constant__ Problem p,
                                                                              const __grid_constant__ Maps maps,
                                                                              const __grid_constant__
                                                                              typename S::Schedule schedule,
                                                                              const RowTerms *all_terms) {
    if (kHopperCode) {
        S &shared = swizzle_aligned_shared<S>();
        if (threadIdx.x == 0) {
            shared.query_ring.init(1, 2 * kGroupWarps);
            shared.keys.init(2 * kGroupWarps);
            if (S::kRanged) shared.slots.init();
            fence_async_readers();
        }
        __syncthreads();
        int warp = warp_index();
        if (warp < kGroupWarps) {
            shrink_registers<S::kRanged ? 40 : 24>();
            if (S::kRanged ? warp == 0 : threadIdx.x == 0) load_tiles(shared, p, maps, schedule);
        } else {
            grow_registers<S::kRanged ? 232 : 240>();
            sum_query_gradients(shared, p, schedule, all_terms, warp - kGroupWarps);
        }
    }
}

template <typename S>
bool launch_query_gradient(Problem &p, const RowTerms *terms) {
    Maps maps;
    typename S::Schedule schedule(p, p.heads, ceil_div(p.queries, kQueries));
    return prepare(schedule, p) && maps.make(p, kQueries, S::kStep) && pack_mask(p, false) &&
           launch(query_gradient_kernel<S>, schedule.blocks(), 3 * kGroupThreads, sizeof(S), p, maps, schedule, terms);
}

}  // namespace

bool hopper_query_gradient(Problem p, const RowTerms *terms) {
    return with_hopper_widths(p, [&](auto key_width, auto value_width) {
        constexpr int kKeyWidth = key_width, kValueWidth = value_width;
        return with_dropout(p, [&](auto drops) {
            return p.ranges ? launch_query_gradient<Shared<kKeyWidth, kValueWidth, true, drops>>(p, terms)
                            : launch_query_gradient<Shared<kKeyWidth, kValueWidth, false, drops>>(p, terms);
        });
    });
}

}  // namespace dense
