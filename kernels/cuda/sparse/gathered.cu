// The forward pass over gathered keys, and the mean weights.
#include "kernels/cuda/sparse/gathered.cuh"

namespace {

size_t forward_bytes(const Sparse<bf16> &p, int warps) {
    return Tile::bytes(16 * warps, int(spi_max(p.key_width, p.value_width))) + Tile::bytes(16, p.key_width) +
           Tile::bytes(16, p.value_width);
}

// The next keys load while the values are in use, and the next values while the keys are.
template <int MostValueWidth, bool DefaultShape = false>
__global__ void __launch_bounds__(32 * kMostWarps) forward_kernel(Sparse<bf16> p) {
    if (DefaultShape) assume_default_shape(p);
    BlockTask task = BlockTask::numbered(p, blockIdx.x, DefaultShape);
    WarpHeads heads(task);
    bf16 *memory = dynamic_shared<bf16>();
    Tile q = Tile::take(memory, 16 * task.warps, max(p.key_width, p.value_width)).from(16 * task.warp);
    Tile k = Tile::take(memory, 16, p.key_width), v = Tile::take(memory, 16, p.value_width);
    heads.start(q, p.q, p.key_width);
    KeyWalk keys(p, task);
    keys.gather(k, p.k, task, p.key_width);
    keys.gather(v, p.v, task, p.value_width);

    Fragment out[MostValueWidth / 16];
    float peak[2] = {-INFINITY, -INFINITY}, sum[2] = {};
    while (keys.more) {
        cp_async_wait<1>();
        __syncthreads();
        Fragment weights = dot_rows(q, k, p.key_width);
        weights.each([&](float &x, int, int c) { x = keys.has_column(c) ? x * p.scale_log2() : -INFINITY; });
        __syncthreads();
        keys.advance();
        keys.gather(k, p.k, task, p.key_width);

        float shift[2], keep[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float highest = max(max(weights.at(r, 0), weights.at(r, 1)), max(weights.at(r, 2), weights.at(r, 3)));
            highest = max(peak[r], row_max(highest));
            shift[r] = highest == -INFINITY ? 0 : highest;
            keep[r] = exp2_approx(peak[r] - shift[r]);
            peak[r] = highest;
            sum[r] *= keep[r];
        }
        weights.each([&](float &x, int r, int) { sum[r] += x = exp2_approx(x - shift[r]); });
#pragma unroll
        for (Fragment &part : out) part.each([&](float &x, int r, int) { x *= keep[r]; });

        cp_async_wait<1>();
        __syncthreads();
        add_products(out, weights.rounded(), v, p.value_width);
        __syncthreads();
        keys.gather(v, p.v, task, p.value_width);
    }
    cp_async_wait<0>();  // without keys, nothing has waited for q

    float inverse[2];
#pragma unroll
    for (int r = 0; r < 2; r++) {
        float total = row_sum(sum[r]);
        inverse[r] = total == 0 ? 0 : 1 / total;
        if (lane_id() % 4 == 0 && Fragment::row(r) < heads.count)
            heads.log_sums(p)[Fragment::row(r)] = total == 0 ? INFINITY : peak[r] + log2f(total);
    }
#pragma unroll
    for (Fragment &part : out) part.each([&](float &x, int r, int) { x *= inverse[r]; });
    store_rows(heads.in(p.out), p.out.head_stride, p.value_width, heads.count, out, q);
}

// One warp takes all the heads of a query in turn, so that they are summed in a fixed order.
__global__ void __launch_bounds__(32) mean_weights_kernel(Sparse<bf16> p, float *means) {
    bf16 *memory = dynamic_shared<bf16>();
    Tile q = Tile::take(memory, 16, p.key_width), k = Tile::take(memory, 16, p.key_width);
    means += blockIdx.x * p.slots;
    BlockTask task = {QueryTask::first_of(p, 16, blockIdx.x), 1, 0};
    do {
        WarpHeads heads(task);
        heads.start(q, p.q, p.key_width);
        KeyWalk keys(p, task);
        keys.gather(k, p.k, task, p.key_width);
        float log_sum[2];
#pragma unroll
        for (int r = 0; r < 2; r++)
            log_sum[r] = Fragment::row(r) < heads.count ? heads.log_sums(p)[Fragment::row(r)] : 0;
        for (int first = 0; first < p.slots; first += 16) {
            float sums[4] = {};
            cp_async_wait<0>();
            __syncwarp();
            if (keys.more) {
                dot_rows(q, k, p.key_width).each([&](float x, int r, int c) {
                    if (keys.has_column(c) && Fragment::row(r) < heads.count)
                        sums[c] += exp2_approx(x * p.scale_log2() - log_sum[r]);
                });
                __syncwarp();
                keys.advance();
                keys.gather(k, p.k, task, p.key_width);
            }
#pragma unroll
            for (int c = 0; c < 4; c++) {
                for (int flip = 4; flip < 32; flip *= 2) sums[c] += __shfl_xor_sync(kFullWarp, sums[c], flip);
                int slot = first + Fragment::column(c);
                if (lane_id() / 4 == c && slot < p.slots)
                    means[slot] = (task.first_head ? means[slot] : 0) + sums[c] / p.heads();
            }
        }
    } while (task.next_heads(p, 16));
}

}  // namespace

bool gathered_accepts(const Sparse<bf16> &p) {
    return p.key_width <= kWidest && p.value_width <= kWidest && QueryTask::count(p, 16) <= INT32_MAX &&
           p.keys <= INT32_MAX / kWidest && p.slots <= INT32_MAX / 2 && p.k.row_stride <= INT32_MAX &&
           p.v.row_stride <= INT32_MAX;
}

void gathered_forward(const Sparse<bf16> &p, float *mean_weights) {
    int warps = warps_for(p);
    auto kernel = has_default_shape(p)   ? forward_kernel<kDefaultValueWidth, true>
                  : p.value_width <= 64  ? forward_kernel<64>
                  : p.value_width <= 128 ? forward_kernel<128>
                                         : forward_kernel<kWidest>;
    if (launch(kernel, unsigned(QueryTask::count(p, 16 * warps)), 32 * warps, forward_bytes(p, warps), p) &&
        mean_weights)
        launch(mean_weights_kernel, unsigned(p.batches * p.queries), 32, Tile::bytes(32, p.key_width), p, mean_weights);
}
