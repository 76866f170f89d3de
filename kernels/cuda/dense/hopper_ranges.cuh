// What the Hopper kernels do differently under key ranges.
//
// Only the device knows what a tile costs, so blocks take their jobs from a counter. The loading warp takes them, and
// hands each on beside the job's own tiles. It also clears keys that no query sees, once they have landed.
#pragma once
#include "kernels/cuda/dense/hopper.cuh"
#include "kernels/cuda/dense/range_tiles.cuh"

namespace dense {

// A tile of rows of one head, and the rows of the other side that it walks over.
struct RangedJob {
    int batch, head, first;
    spk_range walk;

    __device__ bool exists() const { return batch >= 0; }
    // The shuffles show the compiler that a warp agrees, as in warp_index.
    __device__ RangedJob agreed() const {
        auto same = [](int x) { return __shfl_sync(kFullWarp, x, 0); };
        return {same(batch), same(head), same(first), {same(walk.start), same(walk.end)}};
    }
};

// Jobs go head by head, as in Schedule. Under causal the longest of a document come first: last queries, first keys.
struct RangedSchedule : RangeTiles {
    static constexpr int kRows = KeyTileRanges::kRows;  // in a tile
    unsigned heads, tiles, jobs;

    RangedSchedule(const Problem &p, int64_t heads, int64_t tiles, bool /* by_key */ = false)
        : heads(unsigned(heads)), tiles(unsigned(tiles)), jobs(unsigned(p.batches * heads * tiles)) {}
    unsigned blocks() const { return grid_for(jobs, 1, 1); }

    // Lane 0 gets the number of the block's next job. Its first is blockIdx.x.
    __device__ unsigned take() const { return threadIdx.x == 0 ? gridDim.x + atomicAdd(counter, 1u) : 0; }

    template <bool OwnsKeys>
    __device__ RangedJob job(const Problem &p, unsigned taken, int step) const {
        unsigned index = __shfl_sync(kFullWarp, taken, 0);
        if (index >= jobs) return {-1};
        int batch = index / tiles / heads, first = (OwnsKeys ? index % tiles : tiles - 1 - index % tiles) * kRows;
        spk_range hull =
            OwnsKeys ? with_key(batch, first).queries : keys_seen(batch, first, min(first + kRows, int(p.queries)) - 1);
        return RangedJob{batch, int(index / tiles % heads), first, steps_over(hull, step)}.agreed();
    }
};

// A kernel's shared memory for all this. Job n goes with turn n of the ring for the job's own tiles.
template <int Size>
struct JobSlots {
    RangedJob jobs[Size];
    uint64_t landed;  // for tiles that are cleared before their readers hear of them

    __device__ void init() { mbarrier_init(landed, 1); }
    // For the loading warp. If the job exists, its loads must follow.
    __device__ void put(Ring<Size> &ring, unsigned n, const RangedJob &job) {
        if (threadIdx.x != 0) return;
        ring.await_room(n);
        jobs[n % Size] = job;
        if (!job.exists()) mbarrier_arrive(ring.written[n % Size]);
    }
    __device__ RangedJob await(Ring<Size> &ring, unsigned n) const {
        ring.await_data(n);
        return jobs[n % Size].agreed();
    }
};

// For the loading warp: loads tiles of keys or values, with zeros in the rows that no query sees.
class KeyLoader {
   public:
    __device__ explicit KeyLoader(uint64_t &landed) : landed(landed) {}

    // Lane i gets word i % Words of the bits for the rows from `key` on.
    template <int Words>
    __device__ static uint32_t unseen(const RangeTiles &tiles, int batch, unsigned key) {
        return tiles.with_key(batch, key).unseen[key % KeyTileRanges::kRows / 32 + threadIdx.x % Words];
    }

    // start(barrier) starts the loads of all `tiles`.
    template <int Size, typename Start, typename... Tiles>
    __device__ __forceinline__ void load(Ring<Size> &ring, unsigned turn, uint32_t unseen, Start start,
                                         Tiles &...tiles) {
        bool clears = __ballot_sync(kFullWarp, unseen != 0);
        if (threadIdx.x == 0) {
            ring.await_room(turn);
            uint64_t &barrier = clears ? landed : ring.written[turn % Size];
            mbarrier_arrive_expecting(barrier, (sizeof tiles + ...));
            start(barrier);
        }
        __syncwarp();
        if (!clears) return;
        mbarrier_wait(landed, parity);
        parity ^= 1;
        (clear(tiles, unseen), ...);
        ring.publish(turn);
    }

   private:
    template <int Rows, int Width>
    __device__ __forceinline__ static void clear(Tile<Rows, Width> &tile, uint32_t unseen) {
#pragma unroll 1
        for (int row = threadIdx.x; row < Rows; row += 32) {
            if (!(__shfl_sync(kFullWarp, unseen, row / 32) >> threadIdx.x & 1)) continue;
#pragma unroll 1
            for (int c = 0; c < Width; c += 8) *reinterpret_cast<uint4 *>(tile.at(row, c)) = {};
        }
    }

    uint64_t &landed;
    unsigned parity = 0;
};

// The loading thread of the kernels that own queries. It calls load_queries(n, batch, head, first query) for job n.
template <bool ClearsKeys, int Queries, typename Keys, int Size, typename LoadQueries>
__device__ __forceinline__ void load_query_jobs(Keys &keys, JobSlots<Size> &, Ring<Size> &, const Problem &p,
                                                const Maps &maps, const Schedule &schedule, LoadQueries load_queries) {
    for (unsigned n = 0, turn = 0; schedule.has(n); n++) {
        QueryJob job(p, schedule.job(n), Queries);
        load_queries(n, job.batch, job.head, job.first_query);
        keys.load(p, maps, job, turn);
    }
}

// The same under ranges, for a warp. Keys that only go into scores need no clearing, since those are then hidden.
template <bool ClearsKeys, int Queries, int Size, int Step, int KeyWidth, int ValueWidth, int Buffers,
          typename LoadQueries>
__device__ __forceinline__ void load_query_jobs(KeySteps<Step, KeyWidth, ValueWidth, Buffers> &keys,
                                                JobSlots<Size> &slots, Ring<Size> &query_ring, const Problem &p,
                                                const Maps &maps, const RangedSchedule &schedule,
                                                LoadQueries load_queries) {
    static_assert(Queries == RangedSchedule::kRows);
    KeyLoader loader(slots.landed);
    for (unsigned n = 0, turn = 0, taken = blockIdx.x;; n++) {
        RangedJob job = schedule.job<false>(p, taken, Step);
        slots.put(query_ring, n, job);
        if (!job.exists()) return;
        if (threadIdx.x == 0) load_queries(n, job.batch, job.head, job.first);
        int kv_head = job.head / int(p.group);
#pragma unroll 1
        for (int key = job.walk.start; key < job.walk.end; key += Step, turn++) {
            if (key + Step >= job.walk.end) taken = schedule.take();  // late, for the balance; the last loads hide it
            uint32_t unseen = KeyLoader::unseen<Step / 32>(schedule, job.batch, key);
            auto load = [&](auto &ring, auto &tile, const TensorMap &map, uint32_t cleared) {
                auto start = [&](uint64_t &barrier) { tile.load(map, barrier, job.batch, kv_head, key); };
                loader.load(ring, turn, cleared, start, tile);
            };
            load(keys.k_ring, keys.k(turn), maps.k, ClearsKeys ? unseen : 0);
            load(keys.v_ring, keys.v(turn), maps.v, unseen);
        }
    }
}

// The jobs of a warp that owns 16 of a tile's queries, with or without ranges.
template <bool Ranged, int Queries>
struct QueryJobs {
    QueryJob job;
    LaneRanges ranges;

    // Whether there is an n-th job. Under ranges this and `begin` wait for its queries.
    template <typename Schedule, int Size>
    __device__ static bool has(unsigned n, const Schedule &schedule, const JobSlots<Size> &slots,
                               Ring<Size> &query_ring) {
        if constexpr (Ranged)
            return slots.await(query_ring, n).exists();
        else
            return schedule.has(n);
    }

    template <typename Schedule, int Size>
    __device__ __forceinline__ void begin(unsigned n, const Problem &p, const Schedule &schedule,
                                          const JobSlots<Size> &slots, Ring<Size> &query_ring, int warp) {
        if constexpr (Ranged) {
            RangedJob next = slots.await(query_ring, n);
            job.batch = next.batch, job.head = next.head, job.first_query = next.first;
            job.first_key = next.walk.start, job.key_end = next.walk.end;
            ranges = LaneRanges(p, job.batch, job.first_query + 16 * warp);
        } else {
            job = QueryJob(p, schedule.job(n), Queries);
        }
    }

    template <int N>
    __device__ __forceinline__ void hide(float (&s)[N][4], const Problem &p, int warp, int key) const {
        if (Ranged) return hide_outside(s, p, ranges, job.batch, job.head, job.first_query + 16 * warp, key);
        hide_unseen<false>(s, p, job.batch, job.head, job.first_query + 16 * warp, key);
    }
};

template <bool Ranged>
using ScheduleFor = std::conditional_t<Ranged, RangedSchedule, Schedule>;

inline bool prepare(Schedule &, const Problem &) { return true; }
inline bool prepare(RangedSchedule &schedule, const Problem &p) { return schedule.make(p); }

}  // namespace dense
