// Attention over selected blocks of keys, in bf16 on Hopper: what its passes share.
//
// The selection is inverted. Blocks are cut into tiles of 128 keys, and each tile gets a list of the queries that
// chose it. A thread block keeps one tile in shared memory while its queries pass, gathered 64 rows at a time, a row
// being one head of one query. So the tensor cores are full however few heads share the keys. Each row leaves a partial
// result for each of its tiles, and those are merged afterwards.
#pragma once
#include "kernels/cuda/dense/hopper.cuh"
#include "kernels/cuda/device/ranges.cuh"
#include "kernels/cuda/sparse/sums.cuh"

namespace blocks {

using dense::await_product;
using dense::for_elements;
using dense::lane_column;
using dense::lane_row;
using dense::Operand;
using dense::round_to_operand;
using dense::start_add_weighted_rows;
using dense::start_dot_rows;
using dense::Sums;

constexpr int kTileKeys = 128, kStepRows = kGroupRows, kJobRows = 32 * kStepRows;

// The keys of a tile that a query sees, counted from the tile's first.
struct Span {
    int list, start, end;
};

// The queries are taken a slab at a time, which bounds the partial results. An entry is one slot of one of the slab's
// queries, and a slot is one tile of one of its blocks.
struct Problem {
    Sparse<bf16> p;
    const spk_range *ranges;
    int listed, key_block, block_tiles, slots, batch_lists;

    int64_t first_query = 0, queries = 0;  // of the slab, counted through all batches
    int first_kv_head = 0;                 // blockIdx.y counts from it
    // [lists + 1] each: where a list's entries start, and its jobs.
    int *list_starts = nullptr, *job_starts = nullptr;
    int *entries = nullptr;
    bool *is_listed = nullptr;  // [entries]: whether the query sees a key there
    bf16 *partials = nullptr;   // [blockIdx.y, entries, group, padded width], in the order of store_partial
    float *partial_log_sums = nullptr;

    Problem(const spk_sparse_problem &problem, void *log_sums)
        : p(problem, log_sums),
          ranges(spk_ranges(problem.ranges)),
          listed(int(problem.index->size[2])),
          key_block(int(problem.key_block)),
          block_tiles(int(ceil_div(key_block, kTileKeys))),
          slots(listed * block_tiles),
          batch_lists(int(ceil_div(p.keys, key_block)) * block_tiles) {}

    __host__ __device__ int lists() const { return int(p.batches) * batch_lists; }
    __host__ __device__ int64_t entry_count() const { return queries * slots; }
    int width() const { return spi_max(p.key_width, p.value_width) <= 64 ? 64 : 128; }
    unsigned most_jobs() const {
        return unsigned(entry_count() * p.group / kJobRows + spi_min(lists(), entry_count()));
    }

    __device__ int kv_head() const { return first_kv_head + blockIdx.y; }
    __device__ int64_t first_partial() const { return blockIdx.y * entry_count() * p.group; }
    __device__ int first_key(int list) const {
        int tile = list % batch_lists;
        return tile / block_tiles * key_block + tile % block_tiles * kTileKeys;
    }
    __device__ Span span_of(int entry) const {
        int64_t query = first_query + entry / slots;
        int slot = entry % slots, block = p.index[query * listed + slot / block_tiles], part = slot % block_tiles;
        if (block < 0) return {};
        int first = block * key_block + part * kTileKeys, count = min(key_block - part * kTileKeys, kTileKeys);
        return {int(query / p.queries) * batch_lists + block * block_tiles + part, max(ranges[query].start - first, 0),
                min(ranges[query].end - first, count)};
    }
};

// lists.cu
// Calls pass(problem, kv_heads) for each slab and each few key/value heads, with the lists made and room for the
// partials.
bool for_each_slab(Problem problem, bool (*pass)(const Problem &, unsigned kv_heads, void *context), void *context);

template <typename Pass>
bool for_each_slab(const Problem &problem, Pass pass) {
    return for_each_slab(
        problem,
        [](const Problem &slab, unsigned kv_heads, void *context) {
            return (*static_cast<Pass *>(context))(slab, kv_heads);
        },
        &pass);
}

// merge.cu
// The softmax over a row's tiles, into `out` and the log sums. Adds to `mean_weights`, unless that is null.
bool merge_outputs(const Problem &problem, unsigned kv_heads, float *mean_weights);
// The scaled sum over a row's tiles.
bool sum_query_gradients(const Problem &problem, unsigned kv_heads, Rows<bf16> dq);

// ---- A job: up to kJobRows rows of one list ----

struct Row {
    int partial;  // -1 for the rows that fill up the last step
    int query;    // in its batch
    uint8_t head, start, end;
};

struct Job {
    int list, batch, first_key, first_row, rows = 0;

    // blockIdx.x is its number. It has no rows if there are fewer jobs.
    __device__ explicit Job(const Problem &b) {
        int low = 0, high = b.lists(), number = blockIdx.x;
        if (number >= b.job_starts[high]) return;
        while (high - low > 1) (b.job_starts[(low + high) / 2] <= number ? low : high) = (low + high) / 2;
        list = low, batch = list / b.batch_lists, first_key = b.first_key(list);
        int all = (b.list_starts[list + 1] - b.list_starts[list]) * b.p.group;
        int share = int(round_up(ceil_div(all, b.job_starts[list + 1] - b.job_starts[list]), kStepRows));
        first_row = (number - b.job_starts[list]) * share;
        rows = min(share, all - first_row);
    }
    __device__ int steps() const { return (rows + kStepRows - 1) / kStepRows; }
};

// Starts to copy a row of `width` into a tile, which has zeros in the rest. Width / 8 neighbouring threads share a row.
template <int Count, int Width>
__device__ __forceinline__ void start_row(SwizzledTile<Count, Width> &tile, int row, const bf16 *from, int width,
                                          bool present) {
    int column = threadIdx.x % (Width / 8) * 8;
    cp_async_16(tile.at(row, column), from + (column < width ? column : 0), present && column < width);
}

// What a block keeps in shared memory for its whole job.
template <int Width>
struct JobTiles {
    SwizzledTile<kTileKeys, Width> k, v;
    Row rows[kJobRows];
    unsigned seen[kTileKeys / 32];  // a bit for each key that some row sees
    unsigned cut_steps;             // a bit for each step with a row that does not see all

    __device__ bool is_seen(int key) const { return seen[key / 32] >> key % 32 & 1; }

    // Lists the rows, calling each_row(i, row) too, and starts to copy the keys. Those that no row sees may hold NaN,
    // and become zeros.
    template <typename EachRow>
    __device__ __forceinline__ void start(const Problem &b, const Job &job, EachRow each_row) {
        if (threadIdx.x < kTileKeys / 32) seen[threadIdx.x] = cut_steps = 0;
        __syncthreads();
        unsigned own_seen[kTileKeys / 32] = {}, own_cut = 0;
#pragma unroll 4
        for (int i = threadIdx.x; i < job.steps() * kStepRows; i += blockDim.x) {
            int place = job.first_row + min(i, job.rows - 1), head = place % b.p.group;
            int entry = b.entries[b.list_starts[job.list] + place / b.p.group];
            int64_t query = b.first_query + entry / b.slots;
            int count = min(b.key_block - job.list % b.block_tiles * kTileKeys, kTileKeys);
            int start = max(b.ranges[query].start - job.first_key, 0),
                end = min(b.ranges[query].end - job.first_key, count);
            if (i >= job.rows) start = end = 0;
            rows[i] = {i < job.rows ? entry * b.p.group + head : -1, int(query - job.batch * b.p.queries),
                       uint8_t(head), uint8_t(start), uint8_t(end)};
            each_row(i, rows[i]);
            own_cut |= unsigned(end - start < kTileKeys) << i / kStepRows;
#pragma unroll
            for (int w = 0; w < kTileKeys / 32; w++) own_seen[w] |= bits_in({start, end}, 32 * w);
        }
        auto join = [](unsigned &all, unsigned own) {
            own = warp_or(own);
            if (lane_id() == 0) atomicOr(&all, own);
        };
#pragma unroll
        for (int w = 0; w < kTileKeys / 32; w++) join(seen[w], own_seen[w]);
        join(cut_steps, own_cut);
        __syncthreads();
        for (int key = threadIdx.x / (Width / 8); key < kTileKeys; key += blockDim.x / (Width / 8)) {
            int64_t at = job.first_key + (is_seen(key) ? key : 0);
            start_row(k, key, b.p.k.row(job.batch, b.kv_head(), at), b.p.key_width, is_seen(key));
            start_row(v, key, b.p.v.row(job.batch, b.kv_head(), at), b.p.value_width, is_seen(key));
        }
    }

    // `Threads` neighbouring threads start to copy a step's rows of x, which is laid out as q.
    template <int Threads>
    __device__ __forceinline__ void start_step(SwizzledTile<kStepRows, Width> &tile, const Problem &b, const Job &job,
                                               int step, const Rows<bf16> &x, int width) const {
        const bf16 *first = x.row(job.batch, b.kv_head() * b.p.group, 0);
#pragma unroll
        for (int i = 0; i < kStepRows; i += Threads / (Width / 8)) {
            int place = i + threadIdx.x % Threads / (Width / 8);
            Row row = rows[step * kStepRows + place];
            start_row(tile, place, first + row.query * x.row_stride + row.head * x.head_stride, width,
                      row.partial >= 0);
        }
    }
};

// Writes 32 columns, from 8 * `first` on, of one of the lane's two rows, as they lie in its registers: the 16 bytes
// number t of those 64 have columns 2t and 2t + 1 of each eight.
template <int N>
__device__ __forceinline__ void store_partial(bf16 *to, const float (&sums)[N][4], int first, int half, float factor) {
    auto pair = [&](int i) {
        return pack_bf16x2(sums[first + i][2 * half] * factor, sums[first + i][2 * half + 1] * factor);
    };
    reinterpret_cast<uint4 *>(to)[threadIdx.x % 4] = make_uint4(pair(0), pair(1), pair(2), pair(3));
}

}  // namespace blocks
