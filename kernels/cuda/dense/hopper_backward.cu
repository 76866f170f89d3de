// The backward pass of dense attention on Hopper.
//
// A block owns 128 keys, and walks over the queries 64 at a time. Its four warpgroups form a pipeline:
//   0     one thread loads tiles with TMA
//   2, 3  own 64 of the keys each: they compute P^T and dS^T, add to dV and dK, and leave dS^T in shared memory
//   1     multiplies dS by K, and adds the result to dQ's f32 sums in global memory
// Blocks add to those sums in no fixed order, so the last bits of dQ can differ between runs. In deterministic mode,
// and for the widest heads, which need its registers, warpgroup 1 is left out and hopper_dq.cu computes dQ.
#include "kernels/cuda/dense/dropout.cuh"
#include "kernels/cuda/dense/group_parts.cuh"
#include "kernels/cuda/dense/hopper_ranges.cuh"
#include "kernels/cuda/dense/query_sums.cuh"

namespace dense {
namespace {

constexpr int kKeys = 2 * kGroupRows, kStep = RowTerms::kRows;

// The ranges of a step's queries, counted from the block's first key. Shared memory has no room for whole ones.
struct alignas(8) NearRanges {
    struct alignas(4) {
        int16_t start, end;
    } of[kStep];
    spk_range overlap;
};

template <int KeyWidth, int ValueWidth, bool AddsDq, bool Ranged, bool Drops>
struct Shared {
    using Schedule = ScheduleFor<Ranged>;
    static constexpr bool kAddsDq = AddsDq, kRanged = Ranged, kDrops = Drops;
    static constexpr bool kOverlaps = KeyWidth == 64 && kAddsDq && !kDrops;
    static constexpr int kKeyWidth = KeyWidth, kValueWidth = ValueWidth, kPanels = KeyWidth / kPanel;
    static constexpr int kGroups = AddsDq ? 4 : 3;
    static constexpr int kKeyBuffers = KeyWidth == 64 ? 2 : 1, kQueryBuffers = KeyWidth == 64 ? 4 : 3;
    static constexpr int kScoreBuffers = 2;
    Tile<kKeys, KeyWidth> k[kKeyBuffers];
    Tile<kKeys, ValueWidth> v[kKeyBuffers];
    Tile<kStep, KeyWidth> q[kQueryBuffers];
    Tile<kStep, ValueWidth> dout[kQueryBuffers];
    std::conditional_t<AddsDq, Tile<kKeys, kStep>, char> ds[kScoreBuffers];
    std::conditional_t<AddsDq, WarpSums, char> dq[2][kGroupWarps];
    RowTerms terms[kQueryBuffers];
    Ring<kKeyBuffers> key_ring;
    Ring<kQueryBuffers> query_ring;
    Ring<kScoreBuffers> score_ring;
    JobSlots<kKeyBuffers> slots;
    NearRanges ranges[Ranged ? kQueryBuffers : 1];
};

struct Buffers : Maps, QuerySums {
    unsigned group_parts;
};

// A place in the block's n-th job: the steps go over the queries that see its keys, for each head that shares them.
struct Walk {
    int batch, kv_head, first_key, head, query;

    __device__ Walk(const Problem &p, Schedule::Job job)
        : batch(job.batch),
          kv_head(job.head),
          first_key(job.tile * kKeys),
          head(kv_head * int(p.group)),
          query(first_query(p)) {}
    __device__ int first_query(const Problem &p) const { return max(first_key - int(p.reach), 0) / kStep * kStep; }

    // False at the end of the job.
    __device__ bool advance(const Problem &p) {
        if ((query += kStep) < int(p.queries)) return true;
        query = first_query(p);
        return ++head < (kv_head + 1) * int(p.group);
    }
};

struct RangedWalk {
    int batch, kv_head, first_key, head, query;
    spk_range queries;

    __device__ RangedWalk(const Problem &p, const RangedJob &job)
        : batch(job.batch),
          kv_head(job.head),
          first_key(job.first),
          head(kv_head * int(p.group)),
          query(job.walk.start),
          queries(job.walk) {}
    __device__ bool advance(const Problem &p) {
        if ((query += kStep) < queries.end) return true;
        query = queries.start;
        return ++head < (kv_head + 1) * int(p.group);
    }
};

// For the warps that compute. Under ranges both wait for the n-th job's keys.
template <typename S>
__device__ __forceinline__ bool has_job(S &shared, const typename S::Schedule &schedule, unsigned n) {
    if constexpr (S::kRanged)
        return shared.slots.await(shared.key_ring, n).exists();
    else
        return schedule.has(n);
}
template <typename S>
__device__ __forceinline__ auto begin_job(S &shared, const Problem &p, const typename S::Schedule &schedule,
                                          unsigned n) {
    if constexpr (S::kRanged)
        return RangedWalk(p, shared.slots.await(shared.key_ring, n));
    else
        return Walk(p, schedule.job(n));
}

template <typename S, typename W>
__device__ __forceinline__ void load_queries(S &shared, const Problem &p, const Buffers &buffers, const W &job,
                                             unsigned turn) {
    unsigned now = turn % S::kQueryBuffers;
    uint64_t &landed =
        shared.query_ring.begin_load(turn, sizeof shared.q[0] + sizeof shared.dout[0] + sizeof(RowTerms));
    shared.q[now].load(buffers.q, landed, job.batch, job.head, job.query);
    shared.dout[now].load(buffers.dout, landed, job.batch, job.head, job.query);
    const RowTerms *terms = buffers.terms + query_tile_index(p, job.batch, job.head, job.query);
    bulk_load(&shared.terms[now], terms, sizeof(RowTerms), landed);
}

template <typename S, typename W>
__device__ __forceinline__ void load_keys(S &shared, const Buffers &buffers, const W &job, unsigned n,
                                          uint64_t &landed) {
    int stored_head = job.kv_head / buffers.group_parts;
    shared.k[n % S::kKeyBuffers].load(buffers.k, landed, job.batch, stored_head, job.first_key);
    shared.v[n % S::kKeyBuffers].load(buffers.v, landed, job.batch, stored_head, job.first_key);
}

template <typename S>
__device__ __forceinline__ void load_tiles(S &shared, const Problem &p, const Buffers &buffers,
                                           const Schedule &schedule) {
    for (unsigned n = 0, turn = 0; schedule.has(n); n++) {
        Walk job(p, schedule.job(n));
        load_keys(shared, buffers, job, n, shared.key_ring.begin_load(n, sizeof shared.k[0] + sizeof shared.v[0]));
        do load_queries(shared, p, buffers, job, turn++);
        while (job.advance(p));
    }
}

// The same under ranges, for a warp.
template <typename S>
__device__ __forceinline__ void load_tiles(S &shared, const Problem &p, const Buffers &buffers,
                                           const RangedSchedule &schedule) {
    KeyLoader loader(shared.slots.landed);
    for (unsigned n = 0, turn = 0, taken = blockIdx.x;; n++, taken = schedule.take()) {
        RangedJob next = schedule.job<true>(p, taken, kStep);
        uint32_t unseen = next.exists() ? KeyLoader::unseen<kKeys / 32>(schedule, next.batch, next.first) : 0;
        shared.slots.put(shared.key_ring, n, next);
        if (!next.exists()) return;
        RangedWalk job(p, next);
        auto start = [&](uint64_t &landed) { load_keys(shared, buffers, job, n, landed); };
        loader.load(shared.key_ring, n, unseen, start, shared.k[n % S::kKeyBuffers], shared.v[n % S::kKeyBuffers]);
        do {
            const QueryTileRanges &tile = schedule.with_query(job.batch, job.query);
            Vector<int> two = vector_at<4>(&tile.of[2 * threadIdx.x].start);
            spk_range overlap = tile.overlap;
            auto near = [&](int key) { return int16_t(min(max(key - job.first_key, 0), kKeys)); };
            shared.query_ring.await_room(turn);
            NearRanges &to = shared.ranges[turn % S::kQueryBuffers];
#pragma unroll
            for (int i = 0; i < 2; i++) to.of[2 * threadIdx.x + i] = {near(two.at[2 * i]), near(two.at[2 * i + 1])};
            if (threadIdx.x == 0) to.overlap = {near(overlap.start), near(overlap.end)};
            __syncwarp();
            if (threadIdx.x == 0) load_queries(shared, p, buffers, job, turn);
            __syncwarp();
            turn++;
        } while (job.advance(p));
    }
}

template <typename S, typename W>
__device__ __forceinline__ void hide_scores(Sums<kStep> &s, S &shared, const Problem &p, const W &job, unsigned turn,
                                            int warp) {
    if (S::kRanged)
        hide_outside(s, p, shared.ranges[turn % S::kQueryBuffers], job.batch, job.head, job.query,
                     job.first_key + 16 * warp, job.first_key);
    else
        hide_unseen<true>(s, p, job.batch, job.head, job.query, job.first_key + 16 * warp);
}

template <typename S, typename W>
__device__ __forceinline__ void store_key_gradients(Sums<S::kKeyWidth> &dk, const Sums<S::kValueWidth> &dv,
                                                    const Problem &p, const W &job, int warp) {
    scale_rows(dk, {float(p.scale), float(p.scale)});
    store_rows(dk, p.dk, job.batch, job.kv_head, job.first_key + 16 * warp, p.keys, p.key_width);
    store_rows(dv, p.dv, job.batch, job.kv_head, job.first_key + 16 * warp, p.keys, p.value_width);
}

// Leaves dS^T for the warpgroup that sums dQ. There must be room.
template <typename S>
__device__ __forceinline__ void publish_ds(S &shared, const Operand<kStep> &ds, unsigned turn, int warp) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int c = 0; c < kStep; c += 16)
        stmatrix_x4(shared.ds[turn % S::kScoreBuffers].at(16 * warp + lane % 16, c + lane / 16 * 8), ds[c / 16]);
    shared.score_ring.publish(turn);
}

template <typename S>
__device__ __forceinline__ void sum_key_gradients(S &shared, const Problem &p, const typename S::Schedule &schedule,
                                                  int warp) {
    // Narrow heads have the registers for S and dP at once. Wide heads start dP only when P has been rounded.
    // K and V stay in shared memory: ptxas 13.0 overwrites the registers of a wgmma operand that outlives a turn.
    constexpr bool kBothAtOnce = S::kKeyWidth == 64;
    const int group_row = warp / kGroupWarps * kGroupRows;
    const float factor = float(p.scale * kLog2E);
    for (unsigned n = 0, turn = 0; has_job(shared, schedule, n); n++) {
        auto job = begin_job(shared, p, schedule, n);
        auto &k = shared.k[n % S::kKeyBuffers];
        auto &v = shared.v[n % S::kKeyBuffers];
        DropoutMask<S::kDrops, true, kStep> dropout;
        dropout.set_rows(p, job.batch, job.head, job.first_key + 16 * warp);
        Sums<S::kKeyWidth> dk = {};
        Sums<S::kValueWidth> dv = {};
        shared.key_ring.await_data(n);
        do {
            unsigned now = turn % S::kQueryBuffers;
            const RowTerms &terms = shared.terms[now];
            Sums<kStep> s, kept, ds;
            Operand<kStep> kept_weights, rounded_ds;
            [[maybe_unused]] Operand<kStep> weights;  // before dropout
            dropout.set_columns(p, job.batch, job.head, job.query);
            shared.query_ring.await_data(turn);
            start_dot_rows(s, k, group_row, shared.q[now]);
            if constexpr (kBothAtOnce) start_dot_rows(ds, v, group_row, shared.dout[now]);
            await_product<kBothAtOnce>(s);
            hide_scores(s, shared, p, job, turn, warp);
            for_elements(s, [&](int i, int e) {
                s[i][e] = exp2_approx(fmaf(s[i][e], factor, -terms.log_sum[lane_column(i) + e % 2]));
                kept[i][e] = dropout.kept(p, s[i][e], i, e);
            });
            round_to_operand(kept_weights, kept);
            pin(kept_weights);
            if constexpr (S::kDrops && !kBothAtOnce) round_to_operand(weights, s), pin(weights);
            if constexpr (!kBothAtOnce) start_dot_rows(ds, v, group_row, shared.dout[now]);
            start_add_weighted_rows(dv, kept_weights, shared.dout[now]);
            await_product<1>(ds);
            for_elements(ds, [&](int i, int e) {
                float kept_weight = kBothAtOnce ? kept[i][e] : element_of(kept_weights, i, e);
                float delta = terms.delta[lane_column(i) + e % 2];
                if constexpr (S::kDrops)
                    ds[i][e] = kept_weight * ds[i][e] - (kBothAtOnce ? s[i][e] : element_of(weights, i, e)) * delta;
                else
                    ds[i][e] = kept_weight * (ds[i][e] - delta);
            });
            round_to_operand(rounded_ds, ds);
            start_add_weighted_rows(dk, rounded_ds, shared.q[now]);
            if constexpr (S::kAddsDq) {
                shared.score_ring.await_room(turn);
                publish_ds(shared, rounded_ds, turn, warp);
            }
            await_product<0>(dk);
            pin(dv);
            shared.query_ring.release(turn++);
        } while (job.advance(p));
        shared.key_ring.release(n);
        store_key_gradients<S>(dk, dv, p, job, warp);
    }
}

// The same where there are registers to overlap the steps. dP and the last step's dK run beside the exponentials, and
// dV and the next step's S beside the arithmetic of dS.
template <typename S>
__device__ __forceinline__ void sum_key_gradients_overlapped(S &shared, const Problem &p,
                                                             const typename S::Schedule &schedule, int warp) {
    const int group_row = warp / kGroupWarps * kGroupRows;
    const float factor = float(p.scale * kLog2E);
    for (unsigned n = 0, turn = 0; has_job(shared, schedule, n); n++) {
        auto job = begin_job(shared, p, schedule, n);
        auto &k = shared.k[n % S::kKeyBuffers];
        auto &v = shared.v[n % S::kKeyBuffers];
        Sums<S::kKeyWidth> dk = {};
        Sums<S::kValueWidth> dv = {};
        Sums<kStep> s, ds;
        Operand<kStep> weights, rounded_ds;
        auto start_scores = [&](unsigned turn) {
            shared.query_ring.await_data(turn);
            start_dot_rows(s, k, group_row, shared.q[turn % S::kQueryBuffers]);
        };
        auto find_weights = [&] {
            unsigned now = turn % S::kQueryBuffers;
            start_dot_rows(ds, v, group_row, shared.dout[now]);
            for_elements(s, [&](int i, int e) {
                s[i][e] = exp2_approx(fmaf(s[i][e], factor, -shared.terms[now].log_sum[lane_column(i) + e % 2]));
            });
            round_to_operand(weights, s);
            pin(weights);
            shared.score_ring.await_room(turn);  // its loop keeps the assembler from waiting before the exponentials
            await_product<0>(ds);
        };
        auto find_ds = [&] {
            const RowTerms &terms = shared.terms[turn % S::kQueryBuffers];
            for_elements(ds, [&](int i, int e) {
                ds[i][e] = element_of(weights, i, e) * (ds[i][e] - terms.delta[lane_column(i) + e % 2]);
            });
            round_to_operand(rounded_ds, ds);
            publish_ds(shared, rounded_ds, turn, warp);
        };
        shared.key_ring.await_data(n);
        start_scores(turn);
        await_product<0>(s);
        hide_scores(s, shared, p, job, turn, warp);
        find_weights();
        while (job.advance(p)) {
            unsigned now = turn % S::kQueryBuffers;
            start_scores(turn + 1);
            start_add_weighted_rows(dv, weights, shared.dout[now]);
            find_ds();
            await_product<0>(s);
            pin(dv);
            // Its branches come first, so that the assembler can spread the products among the exponentials.
            hide_scores(s, shared, p, job, ++turn, warp);
            start_add_weighted_rows(dk, rounded_ds, shared.q[now]);
            find_weights();
            pin(dk), pin(rounded_ds);
            shared.query_ring.release(turn - 1);
        }
        start_add_weighted_rows(dv, weights, shared.dout[turn % S::kQueryBuffers]);
        find_ds();
        start_add_weighted_rows(dk, rounded_ds, shared.q[turn % S::kQueryBuffers]);
        await_product<0>(dk);
        pin(dv);
        shared.query_ring.release(turn++);
        shared.key_ring.release(n);
        store_key_gradients<S>(dk, dv, p, job, warp);
    }
}

// Adds a warp's sums to global memory, by way of a buffer that its last addition but one has used.
__device__ __forceinline__ void add_through(WarpSums &buffer, WarpSums &total, const Sums<kPanel> &sums) {
    int lane = threadIdx.x % 32;
    if (lane == 0) bulk_wait_read<1>();
    __syncwarp();
#pragma unroll
    for (int n = 0; n < kPanel / 8; n++)
        buffer.by_four[n][lane] = make_float4(sums[n][0], sums[n][1], sums[n][2], sums[n][3]);
    fence_async_readers();
    __syncwarp();
    if (lane == 0) bulk_add_f32(&total, &buffer, sizeof buffer);
}

template <typename S>
__device__ __forceinline__ void sum_query_gradients(S &shared, const Problem &p, const Buffers &buffers,
                                                    const typename S::Schedule &schedule, int warp) {
    for (unsigned n = 0, turn = 0; has_job(shared, schedule, n); n++) {
        auto job = begin_job(shared, p, schedule, n);
        const auto &k = shared.k[n % S::kKeyBuffers];
        shared.key_ring.await_data(n);
        do {
            const auto &ds = shared.ds[turn % S::kScoreBuffers];
            WarpSums *totals =
                buffers.dq + query_tile_index(p, job.batch, job.head, job.query) * S::kPanels * kGroupWarps;
            shared.score_ring.await_data(turn);
#pragma unroll
            for (int panel = 0; panel < S::kPanels; panel++) {
                Sums<kPanel> dq;
                wgmma_begin();
#pragma unroll
                for (int key = 0; key < kKeys; key += 16)
                    wgmma<true>(dq, ds.descriptor(key, 0), k.descriptor(key, panel * kPanel), key > 0);
                wgmma_commit();
                await_product<0>(dq);
                if (panel == S::kPanels - 1) shared.score_ring.release(turn);
                add_through(shared.dq[(turn * S::kPanels + panel) % 2][warp], totals[panel * kGroupWarps + warp], dq);
            }
            turn++;
        } while (job.advance(p));
        shared.key_ring.release(n);
    }
    bulk_wait_read<0>();  // shared memory goes when the block ends
}

template <typename S>
__global__ __launch_bounds__(S::kGroups *kGroupThreads, 1) void backward_kernel(const __grid_constant__ Problem p,
                                                                                const __grid_constant__ Buffers buffers,
                                                                                const __grid_constant__
                                                                                typename S::Schedule schedule) {
    if (kHopperCode) {
        S &shared = swizzle_aligned_shared<S>();
        if (threadIdx.x == 0) {
            shared.key_ring.init(1, (S::kGroups - 1) * kGroupWarps);
            shared.query_ring.init(1, 2 * kGroupWarps);
            shared.score_ring.init(2 * kGroupWarps, kGroupWarps);
            if (S::kRanged) shared.slots.init();
            fence_async_readers();
        }
        __syncthreads();
        int warp = warp_index(), first_owner = (S::kGroups - 2) * kGroupWarps;
        if (warp < kGroupWarps) {
            shrink_registers<24>();
            if (S::kRanged ? warp == 0 : threadIdx.x == 0) load_tiles(shared, p, buffers, schedule);
        } else if (warp >= first_owner) {
            grow_registers<S::kAddsDq ? 208 : 240>();
            if constexpr (S::kOverlaps)
                sum_key_gradients_overlapped(shared, p, schedule, warp - first_owner);
            else
                sum_key_gradients(shared, p, schedule, warp - first_owner);
        } else if constexpr (S::kAddsDq) {
            shrink_registers<72>();
            sum_query_gradients(shared, p, buffers, schedule, warp - kGroupWarps);
        }
    }
}

template <typename S>
bool launch_backward(Problem &p) {
    Buffers buffers;
    if (!buffers.prepare(p, S::kAddsDq ? S::kPanels : 0) || !buffers.make(p, kStep, kKeys) || !pack_mask(p, true))
        return false;
    Problem split = p;
    buffers.group_parts = group_parts_for(p, ceil_div(p.keys, kKeys));
    if (!split_groups(split, buffers.group_parts)) return false;
    typename S::Schedule schedule(split, split.kv_heads, ceil_div(p.keys, kKeys), true);
    if (!prepare(schedule, split) ||
        !launch(backward_kernel<S>, schedule.blocks(), S::kGroups * kGroupThreads, sizeof(S), split, buffers,
                schedule) ||
        !sum_group_parts(split, p))
        return false;
    return S::kAddsDq ? buffers.write_gradient(p, true) : hopper_query_gradient(p, buffers.terms);
}

}  // namespace

bool hopper_accepts_backward(const Problem &p) { return hopper_accepts(p) && can_map(p, p.dout, p.heads, p.queries); }

void hopper_backward(Problem p, bool deterministic) {
    with_hopper_widths(p, [&](auto key_width, auto value_width) {
        constexpr int kKeyWidth = key_width, kValueWidth = value_width;
        auto launch_if = [&](auto ranged, auto drops) {
            if (deterministic) return launch_backward<Shared<kKeyWidth, kValueWidth, false, ranged, drops>>(p);
            return launch_backward<Shared<kKeyWidth, kValueWidth, kKeyWidth <= 128, ranged, drops>>(p);
        };
        return with_dropout(p, [&](auto drops) {
            return p.ranges ? launch_if(std::true_type(), drops) : launch_if(std::false_type(), drops);
        });
    });
}

}  // namespace dense
