// Key ranges from a call's bounds, in one launch.
#include "kernels/ranges.h"

#include "kernels/cuda/device/early_launch.cuh"

namespace {

struct Bound {
    const void *data = nullptr;
    int64_t batch_stride = 0, query_stride = 0;
    bool is_i64 = false;

    explicit Bound(const spi_view *view) {
        if (!view) return;
        data = spk_data(view), is_i64 = view->dtype == SP_I64;
        batch_stride = view->stride[0], query_stride = view->stride[1];
    }
    __device__ int64_t at(int64_t batch, int64_t query, int64_t if_absent) const {
        int64_t i = batch * batch_stride + query * query_stride;
        return !data ? if_absent : is_i64 ? static_cast<const int64_t *>(data)[i] : static_cast<const int *>(data)[i];
    }
};

__global__ void ranges_kernel(spk_key_bounds p, Bound starts, Bound ends, int64_t rows, Divisor queries,
                              Divisor key_block, spk_range *ranges) {
    await_earlier_kernels();
    for (int64_t row = grid_thread(); row < rows; row += grid_threads()) {
        int64_t batch = row, query = queries.split(batch), last_end = min(query + p.reach + 1, int64_t(p.all.end));
        int64_t end = max(min(ends.at(batch, query, last_end), last_end), int64_t(0));
        int64_t start = min(max(starts.at(batch, query, 0), int64_t(p.all.start)), end);
        if (p.key_block > 1) {
            end = start < end ? end + p.key_block - 1 : 0;
            key_block.split(start), key_block.split(end);
        }
        ranges[row] = {int(min(start, end)), int(end)};
    }
}

void make(const spk_key_bounds *bounds) {
    constexpr int kThreads = 256;
    int64_t queries = bounds->ranges->size[1], rows = bounds->ranges->size[0] * queries;
    launch_early(ranges_kernel, grid_for(rows, kThreads), kThreads, *bounds, Bound(bounds->start), Bound(bounds->end),
                 rows, Divisor(queries), Divisor(bounds->key_block),
                 static_cast<spk_range *>(spk_data(bounds->ranges)));
}

}  // namespace

const spk_ranges_kernels spk_ranges_cuda = {make};
