// Few queries and many keys, as in decoding, make too few blocks to fill the GPU. The keys are then split into parts.
// Each part is attended to as if it were a batch of its own, and the results are merged by their log-sums.
#include "kernels/cuda/dense/dense.cuh"

namespace dense {
namespace {

// A thread takes an element of the output.
template <typename T, typename A = Acc<T>>
__global__ void merge_kernel(const __grid_constant__ Problem split, const __grid_constant__ Problem whole) {
    int64_t rows = whole.heads * whole.queries, row = grid_thread() / whole.value_width;
    if (row >= whole.batches * rows) return;
    int64_t batch = row / rows, first = batch * split.parts * rows + row % rows;
    int column = int(grid_thread() % whole.value_width);
    const A *log_sums = static_cast<const A *>(split.log_sums) + first;
    const A *shifts = whole.mask_kind == Mask::kAdd ? static_cast<const A *>(split.shifts) + first : nullptr;
    const T *outs = static_cast<const T *>(split.out.data) + first * whole.value_width + column;
    // A part without keys has a log-sum of +inf.
    auto log_sum = [&](int part, A base) {
        A own = log_sums[part * rows], shift = shifts ? shifts[part * rows] : 0;
        return own == INFINITY ? A(-INFINITY) : shift - base + own;
    };

    A highest = -INFINITY, sum = 0, out = 0;
#pragma unroll 16
    for (int part = 0; part < split.parts; part++) highest = max(highest, log_sum(part, 0));
    if (highest == -INFINITY) highest = 0;
#pragma unroll 16
    for (int part = 0; part < split.parts; part++) {
        A weight = exp2(log_sum(part, highest));
        sum += weight;
        out += weight * A(outs[part * rows * whole.value_width]);
    }
    *whole.out.at<T>(batch, row % rows / whole.queries, row % whole.queries, column) = T(sum == 0 ? 0 : out / sum);
    if (column == 0) save_log_sum(whole, row, highest, sum);
}

}  // namespace

int parts_for(int64_t blocks, int blocks_per_sm, int64_t keys, int least_keys) {
    constexpr int kMostParts = 128;  // a thread merges them one by one
    return int(spi_max(spi_min(spi_min(sm_count() * blocks_per_sm / blocks, keys / least_keys), kMostParts), 1));
}

bool split_results(Problem &p, int parts) {
    int64_t rows = p.batches * parts * p.heads * p.queries, sum_bytes = p.dtype == SP_F64 ? 8 : 4;
    int64_t head_stride = p.queries * p.value_width;
    p.parts = parts;
    p.out = {scratch<char>(rows * p.value_width * sp_dtype_size(p.dtype)), p.heads * head_stride, head_stride,
             p.value_width, 1};
    p.log_sums = scratch<char>(2 * rows * sum_bytes);
    if (sp_error()) return false;
    p.shifts = static_cast<char *>(p.log_sums) + rows * sum_bytes;
    return true;
}

void merge_results(const Problem &split, const Problem &whole) {
    constexpr int kThreads = 128;
    unsigned blocks = unsigned(ceil_div(whole.batches * whole.heads * whole.queries * whole.value_width, kThreads));
    if (sp_error()) return;
    with_float_type(whole.dtype,
                    [&](auto element) { launch(merge_kernel<decltype(element)>, blocks, kThreads, 0, split, whole); });
}

}  // namespace dense
