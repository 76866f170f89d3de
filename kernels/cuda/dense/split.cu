// Few queries and many keys, as in decoding, make too few blocks to fill the GPU. The keys are then split into parts,
// as in Flash-Decoding. Each is attended to as if it were a batch of its own, and the results are merged by their
// log-sums.
#include "kernels/cuda/dense/dense.cuh"
#include "kernels/cuda/device/early_launch.cuh"

namespace dense {
namespace {

constexpr int kLaneParts = 4;

// A group of `lanes` takes an element of the output. Each lane loads its parts at once.
template <typename T, typename A = Acc<T>>
__global__ void merge_kernel(const __grid_constant__ Problem split, const __grid_constant__ Problem whole, int lanes) {
    int64_t rows = whole.heads * whole.queries, count = whole.batches * rows * whole.value_width;
    int64_t element = min(grid_thread() / lanes, count - 1), row = element / whole.value_width, batch = row / rows;
    int column = int(element % whole.value_width), lane = threadIdx.x % lanes;
    await_earlier_kernels();
    A log_sums[kLaneParts], shifts[kLaneParts], outs[kLaneParts];
#pragma unroll
    for (int i = 0; i < kLaneParts; i++) {
        int64_t at = (batch * split.parts + min(lane + i * lanes, split.parts - 1)) * rows + row % rows;
        log_sums[i] = static_cast<const A *>(split.log_sums)[at];
        shifts[i] = whole.mask_kind == Mask::kAdd ? static_cast<const A *>(split.shifts)[at] : 0;
        outs[i] = A(static_cast<const T *>(split.out.data)[at * whole.value_width + column]);
    }

    A highest = -INFINITY, sum = 0, out = 0;
#pragma unroll
    for (int i = 0; i < kLaneParts; i++) {
        // A part without keys has a log-sum of +inf.
        if (lane + i * lanes >= split.parts || log_sums[i] == INFINITY) log_sums[i] = -INFINITY;
        highest = max(highest, shifts[i] + log_sums[i]);
    }
    highest = warp_max(highest, lanes);
    if (highest == -INFINITY) highest = 0;
#pragma unroll
    for (int i = 0; i < kLaneParts; i++) {
        if (log_sums[i] == -INFINITY) continue;
        A weight = exp2(shifts[i] - highest + log_sums[i]);
        sum += weight;
        out += weight * outs[i];
    }
    sum = warp_sum(sum, lanes), out = warp_sum(out, lanes);
    if (lane > 0 || grid_thread() / lanes >= count) return;
    *whole.out.at<T>(batch, row % rows / whole.queries, row % whole.queries, column) = T(sum == 0 ? 0 : out / sum);
    if (column == 0) save_log_sum(whole, row, highest, sum);
}

}  // namespace

int parts_for(int64_t blocks, int blocks_per_sm, int64_t keys, int least_keys) {
    constexpr int kMostParts = 32 * kLaneParts;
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
    int lanes = int(power_of_two_for(ceil_div(split.parts, kLaneParts), 32));
    int64_t threads = whole.batches * whole.heads * whole.queries * whole.value_width * lanes;
    if (sp_error()) return;
    with_float_type(whole.dtype, [&](auto element) {
        launch_early(merge_kernel<decltype(element)>, unsigned(ceil_div(threads, kThreads)), kThreads, split, whole,
                     lanes);
    });
}

}  // namespace dense
