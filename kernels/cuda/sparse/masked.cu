// Sparse attention in bf16 over a short context, as dense tiles under a mask. It needs no atomics.
#include "kernels/cuda/sparse/masked.cuh"

namespace {

constexpr int kForwardWarps = 4, kWidthTiles = kMostMaskedWidth / 16;

size_t forward_bytes(const Sparse<bf16> &p, int warps) {
    int keys = 16 * key_tiles_for(p.keys);
    return Tile::bytes(keys + 16 * warps, p.key_width) + Tile::bytes(keys + 16 * warps, p.value_width) +
           warps * SlotTable::kBytes;
}

// A warp takes 16 queries through all heads, and so can sum their weights in registers.
template <int Tiles>
__global__ void __launch_bounds__(32 * kForwardWarps, Tiles < 8 ? 3 : 2) forward_kernel(Sparse<bf16> p, float *means) {
    int block_rows = blockDim.x / 2, first = blockIdx.y * block_rows + 16 * warp_id(), count = int(p.queries) - first;
    int64_t batch = blockIdx.x;
    bf16 *memory = dynamic_shared<bf16>();
    Tile k = Tile::take(memory, 16 * Tiles, p.key_width), v = Tile::take(memory, 16 * Tiles, p.value_width);
    Tile q = Tile::take(memory, block_rows, p.key_width).from(16 * warp_id());
    Tile through = Tile::take(memory, block_rows, p.value_width).from(16 * warp_id());
    SlotTable table(memory);
    auto start_queries = [&](int head) {
        start_narrow_rows(q, p.q.row(batch, head, first), p.q.row_stride, p.key_width, count);
    };
    auto start_keys = [&](int kv_head) {
        start_context(k, p.k.row(batch, kv_head, 0), p.k.row_stride, p.key_width, int(p.keys), Tiles);
        start_context(v, p.v.row(batch, kv_head, 0), p.v.row_stride, p.value_width, int(p.keys), Tiles);
    };
    start_queries(0);
    start_keys(0);
    table.fill(p.keys_of(batch, first), int(p.slots), count);
    KeyMask<Tiles> mask(table);

    Fragment totals[Tiles];
    for (int head = 0; head < p.heads(); head++) {
        if (head > 0 && head % p.group == 0) {
            __syncthreads();
            start_keys(head / p.group);
        }
        cp_async_commit();
        cp_async_wait<0>();
        __syncthreads();
        Fragment weights[Tiles], out[kWidthTiles];
        dot_rows(weights, q, k, p.key_width);
        __syncwarp();
        if (head + 1 < p.heads()) start_queries(head + 1);
        float log_sum[2];
        masked_softmax(weights, log_sum, mask, p.scale_log2());
        each_of(weights, [&](float x, int tile, int r, int c) { totals[tile].at(r, c) += x; });
#pragma unroll
        for (int r = 0; r < 2; r++)
            if (lane_id() % 4 == 0 && Fragment::row(r) < count)
                p.log_sums_of(batch, first + Fragment::row(r))[head] = log_sum[r];
#pragma unroll
        for (int tile = 0; tile < Tiles; tile++)
            add_products(out, weights[tile].rounded(), v.from(16 * tile), p.value_width);
        store_rows(p.out.row(batch, head, first), p.out.row_stride, p.value_width, count, out, through);
    }
    if (!means) return;

    int slots = int(p.slots);
    means += (batch * p.queries + first) * slots;
    for (int i = lane_id(); i < min(count, 16) * slots; i += 32) means[i] = 0;  // for the pads
    __syncwarp();
    float share = 1.0f / p.heads();
    each_of(totals, [&](float x, int tile, int r, int c) {
        if (mask.has(tile, r, c)) means[Fragment::row(r) * slots + table.slot(tile, r, c)] = x * share;
    });
}

size_t backward_bytes(const Sparse<bf16> &p) {
    int rows = 16 * key_tiles_for(p.keys);
    return 2 * (Tile::bytes(rows, p.key_width) + Tile::bytes(rows, p.value_width)) +
           Tile::bytes(rows, int(spi_max(rows, kMostMaskedWidth))) + Tile::bytes(rows, rows) +
           rows / 16 * SlotTable::kBytes;
}

// A block takes a key/value head, and has a warp for each tile of keys. For each head and slab of queries, a warp first
// takes 16 queries, for their weights and dQ, and then 16 keys, for dK and dV.
template <int Tiles>
__global__ void __launch_bounds__(32 * Tiles, Tiles < 8 ? 2 : 1) backward_kernel(Sparse<bf16> p, Heads<bf16> d) {
    constexpr int kRows = 16 * Tiles;
    int64_t batch = blockIdx.x / p.kv_heads;
    int kv_head = blockIdx.x % p.kv_heads, own = 16 * warp_id();
    bf16 *memory = dynamic_shared<bf16>();
    Tile k = Tile::take(memory, kRows, p.key_width), v = Tile::take(memory, kRows, p.value_width);
    Tile q = Tile::take(memory, kRows, p.key_width), upstream = Tile::take(memory, kRows, p.value_width);
    Tile all_weights = Tile::take(memory, kRows, max(kRows, kMostMaskedWidth));  // holds `out` at first
    Tile all_gradients = Tile::take(memory, kRows, kRows);
    SlotTable table(memory);
    start_context(k, p.k.row(batch, kv_head, 0), p.k.row_stride, p.key_width, int(p.keys), Tiles);
    start_context(v, p.v.row(batch, kv_head, 0), p.v.row_stride, p.value_width, int(p.keys), Tiles);

    Fragment dk[kWidthTiles], dv[kWidthTiles];
    for (int slab = 0; slab < p.queries; slab += kRows) {
        int first = slab + own, count = int(p.queries) - first, in_slab = min(int(p.queries) - slab, kRows);
        table.fill(p.keys_of(batch, first), int(p.slots), count);
        KeyMask<Tiles> mask(table);
        for (int head = kv_head * p.group; head < (kv_head + 1) * p.group; head++) {
            start_narrow_rows(q.from(own), p.q.row(batch, head, first), p.q.row_stride, p.key_width, count);
            start_narrow_rows(upstream.from(own), d.out.row(batch, head, first), d.out.row_stride, p.value_width,
                              count);
            start_narrow_rows(all_weights.from(own), p.out.row(batch, head, first), p.out.row_stride, p.value_width,
                              count);
            cp_async_commit();
            SoftmaxRows softmax(count, p.log_sums_of(batch, first) + head, p.heads());
            cp_async_wait<0>();
            __syncthreads();
            softmax.find_deltas(upstream.from(own), all_weights.from(own), p.value_width);
            if (p.dlse) softmax.add_lse_gradient(p.dlse_of(batch, head, first), 1);
            __syncwarp();

            Fragment dq[kWidthTiles];
#pragma unroll 1
            for (int pair = 0; pair < Tiles; pair += 2) {
                Fragment weights[2], gradients[2];
                dot_rows(weights, q.from(own), k.from(16 * pair), p.key_width);
                dot_rows(gradients, upstream.from(own), v.from(16 * pair), p.value_width);
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    int tile = pair + i;
                    softmax.differentiate(weights[i], gradients[i], p.scale,
                                          [&](int r, int c) { return mask.has(tile, r, c); });
                    all_weights.from(own, 16 * tile).store(weights[i].rounded());
                    all_gradients.from(own, 16 * tile).store(gradients[i].rounded());
                    add_products(dq, gradients[i].rounded(), k.from(16 * tile), p.key_width);
                }
            }
            __syncthreads();
            add_over_queries(dk, all_gradients, q, p.key_width, in_slab);
            add_over_queries(dv, all_weights, upstream, p.value_width, in_slab);
            __syncthreads();
            store_rows(d.q.row(batch, head, first), d.q.row_stride, p.key_width, count, dq, q.from(own));
        }
    }
    store_rows(d.k.row(batch, kv_head, own), d.k.row_stride, p.key_width, int(p.keys) - own, dk, k.from(own));
    store_rows(d.v.row(batch, kv_head, own), d.v.row_stride, p.value_width, int(p.keys) - own, dv, v.from(own));
}

}  // namespace

bool masked_accepts(const Sparse<bf16> &p) {
    if (p.ranges) return false;  // it multiplies every key, and those outside may be NaN
    return is_short_context(p.queries, p.keys, p.slots, p.ordered) && p.key_width <= kMostMaskedWidth &&
           p.value_width <= kMostMaskedWidth && p.batches * p.kv_heads <= INT32_MAX &&
           backward_bytes(p) <= shared_limit();
}

void masked_forward(const Sparse<bf16> &p, float *mean_weights) {
    int64_t query_tiles = ceil_div(p.queries, 16), blocks = ceil_div(query_tiles, kForwardWarps);
    int warps = int(ceil_div(query_tiles, blocks));
    with_key_tiles(p.keys, [&](auto tiles) {
        launch(forward_kernel<tiles()>, dim3(unsigned(p.batches), unsigned(blocks)), 32 * warps,
               forward_bytes(p, warps), p, mean_weights);
    });
}

void masked_backward(const Sparse<bf16> &p, const Heads<bf16> &d) {
    with_key_tiles(p.keys, [&](auto tiles) {
        launch(backward_kernel<tiles()>, unsigned(p.batches * p.kv_heads), 32 * tiles(), backward_bytes(p), p, d);
    });
}
