#include "kernels/cuda/sparse/options.cuh"

#include "kernels/cuda/sparse/sparse.cuh"

namespace {

constexpr int kThreads = 256;

// Each row of blocks as a row of their keys. In an ordered row only the first block can start before the range does,
// and the row is shifted past those keys, so that its pads still come last.
struct BlockLists {
    const int *blocks;
    const spk_range *ranges;
    int64_t rows, slots, key_block;
    bool ordered;

    explicit BlockLists(const spk_sparse_problem &p)
        : blocks(static_cast<const int *>(spk_data(p.index))),
          ranges(spk_ranges(p.ranges)),
          rows(p.index->size[0] * p.index->size[1]),
          slots(p.index->size[2]),
          key_block(p.key_block),
          ordered(p.ordered) {}

    __host__ __device__ int64_t length() const { return slots * key_block; }
    __device__ int64_t shift(int64_t row) const {
        int64_t first = blocks[row * slots];
        return ordered && first >= 0 ? max(ranges[row].start - first * key_block, int64_t(0)) : 0;
    }
};

__global__ void list_keys(BlockLists lists, int *keys) {
    for (int64_t at = grid_thread(); at < lists.rows * lists.length(); at += grid_threads()) {
        int64_t row = at / lists.length(), place = at % lists.length() + lists.shift(row), key = -1;
        if (place < lists.length())
            key = lists.blocks[row * lists.slots + place / lists.key_block] * lists.key_block + place % lists.key_block;
        keys[at] = key >= lists.ranges[row].start && key < lists.ranges[row].end ? int(key) : -1;
    }
}

// A warp a block.
template <typename A>
__global__ void sum_blocks(BlockLists lists, const A *of_keys, A *of_blocks) {
    for (int64_t at = grid_thread() / 32; at < lists.rows * lists.slots; at += grid_threads() / 32) {
        int64_t row = at / lists.slots, first = at % lists.slots * lists.key_block - lists.shift(row);
        A sum = 0;
        for (int64_t place = max(first, int64_t(0)) + lane_id(); place < first + lists.key_block; place += 32)
            sum += of_keys[row * lists.length() + place];
        sum = warp_sum(sum);
        if (lane_id() == 0) of_blocks[at] = sum;
    }
}

// From Sparse::log_sums, [B, Nq, H] in base 2, to [B, H, Nq].
template <typename A>
__global__ void store_lse(const A *log_sums, A *lse, int64_t heads, int64_t queries, int64_t count) {
    for (int64_t at = grid_thread(); at < count; at += grid_threads()) {
        A log_sum = log_sums[(at / queries / heads * queries + at % queries) * heads + at / queries % heads];
        lse[at] = log_sum == A(INFINITY) ? A(-INFINITY) : log_sum * A(M_LN2);
    }
}

// Unless a kernel takes its blocks as they are, gives the problem `index`, which lists their keys.
bool open_blocks(spk_sparse_problem &problem, spi_view &index) {
    if (problem.key_block == 1 || blocks_accept(problem)) return true;
    BlockLists lists(problem);
    int *keys = scratch<int>(lists.rows * lists.length());
    index = *problem.index;
    index.memory = spi_memory_at(keys);
    index.size[2] = index.stride[1] = lists.length();
    index.stride[0] = index.size[1] * index.stride[1];
    problem.index = &index;
    problem.key_block = 1;
    return keys && launch(list_keys, grid_for(lists.rows * lists.length(), kThreads), kThreads, 0, lists, keys);
}

template <typename A>
void forward_as(Forward *forward, const spk_sparse_problem &given, A *mean_weights) {
    spk_sparse_problem problem = given;
    spi_view index;
    if (!open_blocks(problem, index)) return;
    const int64_t *size = given.heads.q->size, rows = spi_product(size, 3);
    bool sums_blocks = mean_weights && problem.key_block != given.key_block;
    A *weights = sums_blocks ? scratch<A>(spi_view_numel(&index)) : mean_weights;
    if (given.lse.buffer && !given.saved.buffer) problem.saved = spi_memory_at(scratch<A>(rows));
    if (!sp_error()) forward(&problem, spi_memory_at(weights));
    if (sp_error()) return;
    if (sums_blocks)
        launch(sum_blocks<A>, grid_for(spi_view_numel(given.index), kThreads / 32), kThreads, 0, BlockLists(given),
               weights, mean_weights);
    if (given.lse.buffer)
        launch(store_lse<A>, grid_for(rows, kThreads), kThreads, 0, static_cast<const A *>(spi_address(problem.saved)),
               static_cast<A *>(spi_address(given.lse)), size[1], size[2], rows);
}

}  // namespace

void forward_with_options(Forward *forward, const spk_sparse_problem *problem, spi_memory mean_weights) {
    if (problem->heads.q->dtype == SP_F64)
        return forward_as(forward, *problem, static_cast<double *>(spi_address(mean_weights)));
    forward_as(forward, *problem, static_cast<float *>(spi_address(mean_weights)));
}

void backward_with_options(Backward *backward, const spk_sparse_problem *given, const spk_heads *gradients) {
    spk_sparse_problem problem = *given;
    spi_view index;
    if (open_blocks(problem, index)) backward(&problem, gradients);
}
