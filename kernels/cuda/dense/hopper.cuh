// What the Hopper kernels of dense attention share: the products of their tiles, and the order in which the blocks, one
// on each SM, take their jobs.
#pragma once
#include "kernels/cuda/dense/fragments.cuh"
#include "kernels/cuda/device/ring.cuh"

namespace dense {

template <int Rows, int Width>
using Tile = SwizzledTile<Rows, Width>;

// Whether TMA can take a view.
inline bool can_map(const Problem &p, const Strided &x, int64_t heads, int64_t rows) {
    return is_aligned(x.data, 16) && can_map_axis(p.batches, x.batch_stride) && can_map_axis(heads, x.head_stride) &&
           can_map_axis(rows, x.row_stride);
}

struct Maps {
    TensorMap q, k, v, dout;

    // For tiles of so many queries and keys.
    bool make(const Problem &p, int queries, int keys) {
        auto map = [&](TensorMap *to, const Strided &x, uint64_t heads, uint64_t rows, uint64_t width, int tile_rows) {
            auto bytes = [](int64_t stride) { return uint64_t(stride ? 2 * stride : 16); };  // 0: an axis of size 1
            return make_tensor_map(to, x.data, {width, rows, heads, uint64_t(p.batches)},
                                   {bytes(x.row_stride), bytes(x.head_stride), bytes(x.batch_stride)}, tile_rows) ||
                   sp_fail("the driver cannot make a TMA descriptor for a view");
        };
        return map(&q, p.q, p.heads, p.queries, p.key_width, queries) &&
               map(&k, p.k, p.kv_heads, p.keys, p.key_width, keys) &&
               map(&v, p.v, p.kv_heads, p.keys, p.value_width, keys) &&
               (!p.dout.data || map(&dout, p.dout, p.heads, p.queries, p.value_width, queries));
    }
};

// Calls body(Dk, Dv) with the constant widths of the instance that takes the problem.
template <typename Body>
bool with_hopper_widths(const Problem &p, Body body) {
    int64_t widest = spi_max(p.key_width, p.value_width);
    if (widest <= 64) return body(std::integral_constant<int, 64>(), std::integral_constant<int, 64>());
    if (widest <= 128) return body(std::integral_constant<int, 128>(), std::integral_constant<int, 128>());
    return body(std::integral_constant<int, 192>(), std::integral_constant<int, 128>());
}

// Starts dots[64, Rows] = own[64 rows from `first`, Width] * others[Rows, Width]^T.
template <int OwnRows, int Rows, int Width>
__device__ __forceinline__ void start_dot_rows(Sums<Rows> &dots, const Tile<OwnRows, Width> &own, int first,
                                               const Tile<Rows, Width> &others) {
    wgmma_begin();
#pragma unroll
    for (int c = 0; c < Width; c += 16) wgmma<false>(dots, own.descriptor(first, c), others.descriptor(0, c), c > 0);
    wgmma_commit();
}

// Starts sums[64, Width] += weights[64, Rows] * others[Rows, Width].
template <int Rows, int Width>
__device__ __forceinline__ void start_add_weighted_rows(Sums<Width> &sums, Operand<Rows> &weights,
                                                        const Tile<Rows, Width> &others) {
    pin(sums);
    pin(weights);
    wgmma_begin();
#pragma unroll
    for (int r = 0; r < Rows; r += 16) {
        constexpr int kFirst = Width < 128 ? Width : 128;  // one wgmma's columns
        wgmma<true>(reinterpret_cast<Sums<kFirst> &>(sums), weights[r / 16], others.descriptor(r, 0), true);
        if constexpr (Width > kFirst)
            wgmma<true>(reinterpret_cast<Sums<Width - kFirst> &>(sums[kFirst / 8]), weights[r / 16],
                        others.descriptor(r, kFirst), true);
    }
    wgmma_commit();
}

// Waits for all but the newest `Pending` products, after which `sums` may be read.
template <int Pending, int N>
__device__ __forceinline__ void await_product(float (&sums)[N][4]) {
    wgmma_wait<Pending>();
    pin(sums);
}

// The tile scheduler. A job is one tile of rows of one head. Blocks that run together work on the same few heads, which
// stay in L2. Under causal the tiles differ in cost, so a block takes them in pairs of equal cost: the last with the
// first, and so on. Where the last round of pairs would leave many SMs idle, the last heads' jobs are dealt singly
// instead: the longest first, to the blocks in a zigzag order.
struct Schedule {
    Divisor heads, tiles, dealt_heads;
    unsigned jobs, paired;  // 0 or 1
    // The jobs and heads before those that are dealt. Each block has `rounds` pairs of them, and the first few another.
    unsigned ordered_jobs, ordered_heads = 0, rounds = INT32_MAX, longer_blocks = 0;
    bool by_key;  // then the first tile is the longest job, and else the last

    Schedule(const Problem &p, int64_t heads, int64_t tiles, bool by_key = false)
        : heads(heads),
          tiles(tiles),
          dealt_heads(1),
          jobs(unsigned(p.batches * heads * tiles)),
          paired(p.reach < p.keys && jobs > unsigned(sm_count())),
          ordered_jobs(jobs),
          by_key(by_key) {
        const int64_t round = 2 * sm_count(), all_rounds = ceil_div(jobs, round), kept = spi_max(all_rounds - 2, 0);
        int64_t first = kept * round / tiles;
        first -= first * tiles % 2;
        if (!paired || jobs - first * tiles >= (all_rounds - kept) * round - round / 8) return;
        ordered_heads = unsigned(first), ordered_jobs = unsigned(first * tiles);
        rounds = unsigned(ordered_jobs / round), longer_blocks = unsigned(ordered_jobs % round / 2);
        dealt_heads = Divisor(p.batches * heads - first);
    }
    unsigned blocks() const { return grid_for(jobs, ordered_jobs < jobs ? 1 : 1 + paired, 1); }

    // The block's n-th job.
    __device__ unsigned index(unsigned n) const {
        unsigned own = 2 * (rounds + (blockIdx.x < longer_blocks));
        if (n < own) return (((n >> paired) * gridDim.x + blockIdx.x) << paired) + (n & paired);
        return ordered_jobs + (n - own) * gridDim.x + (n % 2 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
    }
    __device__ bool has(unsigned n) const { return index(n) < jobs; }

    struct Job {
        int batch, head, tile;
    };
    __device__ Job job(unsigned n) const {
        const unsigned at = index(n), last = unsigned(tiles.value) - 1;
        int64_t head = at;
        unsigned place = unsigned(tiles.split(head)), tile = place % 2 ? place / 2 : last - place / 2;
        if (at >= ordered_jobs) {
            int64_t rank = at - ordered_jobs;
            head = ordered_heads + dealt_heads.split(rank);
            tile = by_key ? unsigned(rank) : last - unsigned(rank);
        }
        int within_batch = int(heads.split(head));
        return {int(head), within_batch, int(tile)};
    }
};

// A job of the kernels that own queries. Queries that see no key still take one step, in which all is hidden.
struct QueryJob {
    int batch, head, first_query, first_key = 0, key_end;

    QueryJob() = default;
    __device__ QueryJob(const Problem &p, Schedule::Job job, int queries)
        : batch(job.batch),
          head(job.head),
          first_query(job.tile * queries),
          key_end(max(int(p.keys_seen(first_query + queries)), 1)) {}
};

// The keys and values that those kernels walk over.
template <int Step, int KeyWidth, int ValueWidth, int Buffers>
struct KeySteps {
    Tile<Step, KeyWidth> k_tiles[Buffers];
    Tile<Step, ValueWidth> v_tiles[Buffers];
    Ring<Buffers> k_ring, v_ring;

    __device__ Tile<Step, KeyWidth> &k(unsigned turn) { return k_tiles[turn % Buffers]; }
    __device__ Tile<Step, ValueWidth> &v(unsigned turn) { return v_tiles[turn % Buffers]; }
    __device__ void init(int reading_warps) {
        k_ring.init(1, reading_warps);
        v_ring.init(1, reading_warps);
    }
    __device__ __forceinline__ void load(const Problem &p, const Maps &maps, const QueryJob &job, unsigned &turn) {
        int kv_head = job.head / int(p.group);
#pragma unroll 1
        for (int key = 0; key < job.key_end; key += Step, turn++) {
            k(turn).load(maps.k, k_ring.begin_load(turn, sizeof k_tiles[0]), job.batch, kv_head, key);
            v(turn).load(maps.v, v_ring.begin_load(turn, sizeof v_tiles[0]), job.batch, kv_head, key);
        }
    }
};

// hopper_dq.cu
bool hopper_query_gradient(Problem p, const RowTerms *terms);

}  // namespace dense
