// The backward pass over gathered keys.
//
// Its time goes to the atomics for dK and dV, which are only fast while the sums stay in the L2 cache. If they
// fit there beside the keys and values, backward_kernel adds to them. If not, it saves P and dS, from which
// slice_kernel adds a few columns at a time. Neighbouring queries with short ranges share few enough keys, and are
// never sliced.
#include "kernels/cuda/sparse/gathered.cuh"
#include "kernels/cuda/sparse/sums.cuh"

namespace {

// dS or P for 16 heads and 16 keys, as the right operand of a product.
struct Factors {
    uint4 of_lane[32];

    __device__ static uint4 from(const Operand &a) {
        return make_uint4(movmatrix_trans(a.tiles[0]), movmatrix_trans(a.tiles[1]), movmatrix_trans(a.tiles[2]),
                          movmatrix_trans(a.tiles[3]));
    }
};

// Trained selectors send most queries to the same few keys, whose atomics would queue on a few cache lines. So in a
// long context those keys get several spare rows of sums each, among which the queries take turns. A key that most
// queries list is likely on the last one's list, so that list stands in for a count.
struct PopularKeys {
    static constexpr int kMost = 64, kCopies = 8, kLongContext = 8192;
    int *first_copies;  // [B, Nk], with 0 for the other keys; NULL in a shorter context

    static int spare_rows(const Sparse<bf16> &p) { return p.keys >= kLongContext ? kMost * kCopies : 0; }
    __device__ int first_copy(const Sparse<bf16> &p, int64_t batch, int64_t key) const {
        return first_copies && key >= 0 ? first_copies[batch * p.keys + key] : 0;
    }
};

__global__ void mark_popular_keys(Sparse<bf16> p, PopularKeys popular) {
    int key = threadIdx.x < p.slots ? p.keys_of(blockIdx.x, p.queries - 1)[threadIdx.x] : -1;
    if (key >= 0)
        atomicMax(&popular.first_copies[blockIdx.x * p.keys + key], int(p.keys + threadIdx.x * popular.kCopies));
}

struct Plan {
    int slice_columns;  // a multiple of 32
    unsigned first_task;
    int64_t steps;
    Factors *gradients, *weights;  // [blocks, steps, warps]; NULL without slices
    PopularKeys popular;
    int64_t short_range;  // the most keys whose sums fit; 0 without ranges

    __device__ bool is_short(const Sparse<bf16> &p, const BlockTask &task) const {
        if (!short_range) return false;
        spk_range range = p.ranges[task.batch * p.queries + task.query];
        return range.end - range.start <= short_range;
    }
    __device__ int64_t first_factors(const BlockTask &task) const { return blockIdx.x * steps * task.warps; }
};

// The rows of the sums for a lane's four keys in a product whose columns are the keys; -1 for pads.
struct LaneKeys {
    int64_t first_row;
    int rows[4];

    __device__ LaneKeys(const Sparse<bf16> &p, const BlockTask &task, const KeyWalk &walk, PopularKeys popular,
                        int64_t first_row)
        : first_row(first_row) {
        int first_copy = popular.first_copy(p, task.batch, walk.own_key());
        int row = first_copy ? first_copy + int(task.query) % popular.kCopies : walk.own_key();
#pragma unroll
        for (int c = 0; c < 4; c++) rows[c] = __shfl_sync(kFullWarp, row, Fragment::column(c));
    }
};

// Adds rows^T factors, summed over the block's heads, to `width` columns of the sums of 16 keys, from `first` on. The
// warps share the columns. Of each 32 a lane has every eighth, and adds them side by side, so that a warp's atomic
// covers whole cache lines. store_key_gradients puts them back in order.
template <Pass P>
__device__ __forceinline__ void add_to_keys(KeyAdder<float> &adder, const BlockTask &task, const LaneKeys &lane,
                                            int pitch, int first, int width, Tile rows, const Factors *factors) {
    uint4 first_factors = factors->of_lane[lane_id()];
    int64_t starts[4];
#pragma unroll
    for (int c = 0; c < 4; c++)
        starts[c] = lane.first_row * pitch + first + (unsigned(lane.rows[c]) * pitch + lane_id() / 4 * 4);
#pragma unroll 1
    for (int column = 32 * task.warp; column < width; column += 32 * task.warps) {
        Fragment sums[2];
        auto add_heads = [&](int w, uint4 right) {
#pragma unroll
            for (int i = 0; i < 2; i++) {
                // Past the width this repeats columns, into padding that nothing reads.
                Operand left = rows.from(16 * w, min(column + 16 * i, padded_width(width) - 16)).transposed_operand();
                mma_bf16(sums[i].halves[0], left.tiles, right.x, right.y);
                mma_bf16(sums[i].halves[1], left.tiles, right.z, right.w);
            }
        };
        add_heads(0, first_factors);
#pragma unroll 1
        for (int w = 1; w < task.warps; w++) add_heads(w, factors[w].of_lane[lane_id()]);
#pragma unroll
        for (int c = 0; c < 4; c++) {
            float terms[4] = {sums[0].at(0, c), sums[0].at(1, c), sums[1].at(0, c), sums[1].at(1, c)};
            if (lane.rows[c] >= 0) adder.add_in<P>(starts[c] + column, terms);
        }
    }
}

size_t backward_bytes(const Sparse<bf16> &p, int warps) {
    return 2 * warps * sizeof(Factors) + Tile::bytes(16 * warps, int(spi_max(p.key_width, p.value_width))) +
           Tile::bytes(16, p.key_width) + Tile::bytes(16 * warps + 16, p.value_width);
}

// The next keys and values load while dK and dV go out.
template <int MostKeyWidth, Pass P, bool DefaultShape = false>
__global__ void __launch_bounds__(32 * kMostWarps, MostKeyWidth < kWidest ? 3 : 2)
    backward_kernel(Sparse<bf16> p, Heads<bf16> d, KeyGradients<bf16> sums, Plan plan) {
    if (DefaultShape) assume_default_shape(p), sums.key_pitch = kDefaultKeyWidth, sums.value_pitch = kDefaultValueWidth;
    BlockTask task = BlockTask::numbered(p, plan.first_task + blockIdx.x, DefaultShape);
    int block_rows = 16 * task.warps, own = 16 * task.warp;
    WarpHeads heads(task);
    Factors *all_gradients = dynamic_shared<Factors>(), *all_weights = all_gradients + task.warps;
    bf16 *memory = reinterpret_cast<bf16 *>(all_weights + task.warps);
    Tile q = Tile::take(memory, block_rows, max(p.key_width, p.value_width));  // holds `out` at first
    Tile upstream = Tile::take(memory, block_rows, p.value_width);
    Tile k = Tile::take(memory, 16, p.key_width), v = Tile::take(memory, 16, p.value_width);
    heads.start(q.from(own), p.out, p.value_width);
    heads.start(upstream.from(own), d.out, p.value_width);
    cp_async_commit();
    const bool sliced = plan.weights && !plan.is_short(p, task);
    SoftmaxRows softmax(heads.count, heads.log_sums(p), 1);
    KeyWalk keys(p, task);
    keys.gather(k, p.k, task, p.key_width);
    keys.gather(v, p.v, task, p.value_width);
    cp_async_wait<2>();
    __syncwarp();
    softmax.find_deltas(upstream.from(own), q.from(own), p.value_width);
    if (p.dlse) softmax.add_lse_gradient(p.dlse_of(heads.batch, heads.first, heads.query), p.queries);
    __syncwarp();
    heads.start(q.from(own), p.q, p.key_width);
    cp_async_commit();

    Fragment dq[MostKeyWidth / 16];
    KeyAdder<float> dk(sums.k), dv(sums.v);
    for (int64_t saved = plan.first_factors(task) + task.warp; keys.more; saved += task.warps) {
        cp_async_wait<0>();
        __syncthreads();
        Fragment weights = dot_rows(q.from(own), k, p.key_width);
        Fragment gradients = dot_rows(upstream.from(own), v, p.value_width);
        softmax.differentiate(weights, gradients, p.scale, [&](int, int c) { return keys.has_column(c); });
        auto share = [&](const Fragment &factors, Factors *with_block, Factors *with_slices) {
            uint4 part = with_block[task.warp].of_lane[lane_id()] = Factors::from(factors.rounded());
            if (sliced) __stcs(&with_slices[saved].of_lane[lane_id()], part);
        };
        share(gradients, all_gradients, plan.gradients);
        share(weights, all_weights, plan.weights);
        add_products(dq, gradients.rounded(), k, p.key_width);
        __syncthreads();

        LaneKeys lane_keys(p, task, keys, plan.popular, sums.first_row(p, task));
        keys.advance();
        keys.gather(k, p.k, task, p.key_width);
        keys.gather(v, p.v, task, p.value_width);
        if (P == Pass::kFloat && sliced) continue;
        add_to_keys<P>(dk, task, lane_keys, sums.key_pitch, 0, p.key_width, q, all_gradients);
        add_to_keys<P>(dv, task, lane_keys, sums.value_pitch, 0, p.value_width, upstream, all_weights);
    }
    cp_async_wait<0>();
    __syncthreads();
    store_rows(heads.in(d.q), d.q.head_stride, p.key_width, heads.count, dq, q.from(own));
    if (P == Pass::kMeasure) dk.report_largest(), dv.report_largest();
}

// Adds to dK from dS and q, or to dV from P and dO. blockIdx.y is the slice.
template <Pass P>
__global__ void __launch_bounds__(32 * kMostWarps)
    slice_kernel(Sparse<bf16> p, Plan plan, KeySums<float> sums, int64_t sum_rows, int pitch, const Factors *factors,
                 Rows<bf16> rows, int end) {
    BlockTask task = BlockTask::numbered(p, plan.first_task + blockIdx.x, false);
    if (plan.is_short(p, task)) return;
    int first = blockIdx.y * plan.slice_columns, width = min(plan.slice_columns, end - first);
    Factors *staged = dynamic_shared<Factors>();  // for two steps
    Tile tile = {reinterpret_cast<bf16 *>(staged + 2 * task.warps), Tile::pitch_for(width)};
    rows.data += first;
    WarpHeads(task).start(tile.from(16 * task.warp), rows, width);
    factors += plan.first_factors(task);
    auto start_factors = [&](int step) {
        if (step < plan.steps)
            cp_async_16(&staged[step % 2 * task.warps + task.warp].of_lane[lane_id()],
                        &factors[int64_t(step) * task.warps + task.warp].of_lane[lane_id()]);
        cp_async_commit();
    };
    start_factors(0);
    KeyAdder<float> adder(sums);
    int step = 0;
    for (KeyWalk keys(p, task); keys.more; keys.advance(), step++) {
        cp_async_wait<0>();
        __syncthreads();
        start_factors(step + 1);
        LaneKeys lane_keys(p, task, keys, plan.popular, (task.batch * p.kv_heads + task.kv_head) * sum_rows);
        add_to_keys<P>(adder, task, lane_keys, pitch, first, width, tile, staged + step % 2 * task.warps);
    }
    cp_async_wait<0>();
}

// A thread takes eight columns of dK (blockIdx.y = 0) or dV.
__global__ void store_key_gradients(Sparse<bf16> p, Heads<bf16> d, KeyGradients<bf16> sums, PopularKeys popular,
                                    Divisor key_parts, Divisor value_parts, Divisor keys, Divisor kv_heads) {
    Divisor parts = blockIdx.y ? value_parts : key_parts;
    for (int64_t i = grid_thread(); i < p.batches * p.kv_heads * p.keys * parts.value; i += grid_threads()) {
        int64_t rest = i;
        int part = int(parts.split(rest)), pitch = blockIdx.y ? sums.value_pitch : sums.key_pitch;
        int64_t key = keys.split(rest), first_row = rest * sums.rows, head = kv_heads.split(rest);
        int first_copy = popular.first_copy(p, rest, key);
        const float *from =
            (blockIdx.y ? sums.v : sums.k).floats + (first_row + (first_copy ? first_copy : key)) * pitch;
        float values[8] = {};
        for (int copy = 0; copy < (first_copy ? popular.kCopies : 1); copy++, from += pitch) {
#pragma unroll
            for (int n = 0; n < 8; n++) values[n] += from[part / 4 * 32 + part % 4 + 4 * n];
        }
        store_vector((blockIdx.y ? d.v.row(rest, head, key) : d.k.row(rest, head, key)) + 8 * part, values);
    }
}

template <Pass P>
auto backward_kernel_for(const Sparse<bf16> &p) {
    if (has_default_shape(p)) return backward_kernel<kDefaultKeyWidth, P, true>;
    return p.key_width <= 64    ? backward_kernel<64, P>
           : p.key_width <= 128 ? backward_kernel<128, P>
                                : backward_kernel<kWidest, P>;
}

// Chooses whether to slice. Returns how many tasks run at a time, which bounds the saved factors; 0 on failure.
int64_t make_plan(Plan &plan, const Sparse<bf16> &p, const KeyGradients<bf16> &sums, int warps) {
    bool integers = spi_current_settings()->deterministic;
    int all_columns = sums.key_pitch + sums.value_pitch;
    int64_t tasks = QueryTask::count(p, 16 * warps), cache = device_attribute<cudaDevAttrL2CacheSize>();
    int64_t column_bytes = p.keys * (integers ? sizeof(int64_t) : sizeof(float));
    plan = {int(spi_min(spi_max(cache * 3 / 4 / column_bytes / 32 * 32, 32), kWidest)), 0, ceil_div(p.slots, 16)};
    // Each half of the cache keeps its own copy of what is read.
    int64_t keys_that_fit =
        cache / int64_t(2 * sizeof(bf16) * (p.key_width + p.value_width) + sizeof(float) * all_columns);
    if (!integers && p.keys <= keys_that_fit) return tasks;
    if (!integers && p.ranges) plan.short_range = keys_that_fit;

    int64_t per_task = plan.steps * warps,
            most_bytes = (sums.k.count + sums.v.count) * sizeof(float) * (integers ? 4 : 2);
    int64_t at_once = spi_min(spi_max(spi_max(most_bytes, cache) / (2 * per_task * sizeof(Factors)), 1), tasks);
    if (!integers && at_once < spi_min(tasks, 16 * sm_count())) return tasks;  // too few blocks to be worth it
    at_once = ceil_div(tasks, ceil_div(tasks, at_once));
    plan.weights = scratch<Factors>(2 * at_once * per_task);
    if (!plan.weights) return 0;
    plan.gradients = plan.weights + at_once * per_task;
    return at_once;
}

}  // namespace

void gathered_backward(const Sparse<bf16> &p, const Heads<bf16> &d) {
    int warps = warps_for(p);
    KeyGradients<bf16> sums(p, ceil_div(p.group, 16 * warps), PopularKeys::spare_rows(p));
    Plan plan;
    int64_t tasks = QueryTask::count(p, 16 * warps), at_once = make_plan(plan, p, sums, warps);
    if (!at_once) return;
    if (PopularKeys::spare_rows(p)) {
        plan.popular.first_copies = static_cast<int *>(zeroed_scratch(p.batches * p.keys * sizeof(int)));
        if (sp_error() || !launch(mark_popular_keys, unsigned(p.batches), PopularKeys::kMost, 0, p, plan.popular))
            return;
    }
    for (; plan.first_task < tasks; plan.first_task += unsigned(at_once)) {
        unsigned blocks = unsigned(spi_min(at_once, tasks - plan.first_task));
        auto launch_first = [&](auto kernel) {
            return launch(kernel, blocks, 32 * warps, backward_bytes(p, warps), p, d, sums, plan);
        };
        auto launch_slices = [&](const KeySums<float> &to, int pitch, const Factors *factors, Rows<bf16> rows,
                                 int end) {
            size_t shared =
                2 * warps * sizeof(Factors) + Tile::bytes(16 * warps, int(spi_min(plan.slice_columns, pitch)));
            dim3 grid(blocks, unsigned(ceil_div(end, plan.slice_columns)));
            auto kernel = to.pass == Pass::kFloat ? slice_kernel<Pass::kFloat> : slice_kernel<Pass::kInteger>;
            return launch(kernel, grid, 32 * warps, shared, p, plan, to, sums.rows, pitch, factors, rows, end);
        };
        // With integers, backward_kernel measures all columns and the slices add them.
        bool done = sums.sum([&] {
            if (sums.k.pass == Pass::kMeasure) return launch_first(backward_kernel_for<Pass::kMeasure>(p));
            if (sums.k.pass == Pass::kFloat && !launch_first(backward_kernel_for<Pass::kFloat>(p))) return false;
            return !plan.weights || (launch_slices(sums.k, sums.key_pitch, plan.gradients, p.q, p.key_width) &&
                                     launch_slices(sums.v, sums.value_pitch, plan.weights, d.out, p.value_width));
        });
        if (!done) return;
    }
    launch(store_key_gradients, dim3(grid_for(sums.k.count / 8, 256, 16), 2), 256, 0, p, d, sums, plan.popular,
           Divisor(p.key_width / 8), Divisor(p.value_width / 8), Divisor(p.keys), Divisor(p.kv_heads));
}
