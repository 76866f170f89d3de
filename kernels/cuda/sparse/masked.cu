// Sparse attention in bf16 over a short context, as dense tiles under a mask. It needs no atomics.
#include "kernels/cuda/sparse/masked.cuh"

namespace {

// Sizes that are known only at run time would double the instructions, so rows are padded with zeros to one of a few.
template <int Tiles, int KeyWidth, int ValueWidth>
struct Shape {
    static constexpr int kTiles = Tiles, kRows = 16 * Tiles, kKeyWidth = KeyWidth, kValueWidth = ValueWidth;
    static constexpr int kTotalsPitch = kRows + 8;
    static constexpr size_t kContextBytes = Tile::bytes(kRows, KeyWidth) + Tile::bytes(kRows, ValueWidth);
    static constexpr size_t kBackwardBytes =
        2 * kContextBytes + Tile::bytes(kRows, kRows > ValueWidth ? kRows : ValueWidth) + Tile::bytes(kRows, kRows);

    static size_t forward_bytes(int warps, bool means) {
        size_t stage = kContextBytes + Tile::bytes(16 * warps, KeyWidth);
        return means ? 2 * stage + 16 * warps * kTotalsPitch * sizeof(float) : stage;
    }
};

template <typename Body>
void with_shape(const Sparse<bf16> &p, Body body) {
    with_key_tiles(p.keys, [&](auto tiles) {
        if (p.key_width > 48 || p.value_width > 32) return body(Shape<tiles(), kMostMaskedWidth, kMostMaskedWidth>());
        p.key_width > 32 ? body(Shape<tiles(), 48, 32>()) : body(Shape<tiles(), 32, 32>());
    });
}

// Calls visit(row, column) for the lane's pieces of 16 bytes in 16 rows.
template <int Width, typename Visit>
__device__ __forceinline__ void each_piece(Visit visit) {
#pragma unroll
    for (unsigned first = 0; first < 2 * Width; first += 32) {
        unsigned piece = first + lane_id();
        visit(int(piece / (Width / 8)), int(piece % (Width / 8) * 8));
    }
}

// A warp starts to copy 16 rows, of which the first `count` are present.
template <int Width>
__device__ __forceinline__ void start_rows(Tile to, const bf16 *rows, int64_t stride, int width, int count) {
    each_piece<Width>([&](int row, int column) {
        cp_async_16_if(true, to.from(row, column).data, rows + row * stride + column, row < count && column < width);
    });
}

template <typename S>
__device__ __forceinline__ void start_keys(Tile k, Tile v, const Sparse<bf16> &p, int64_t batch, int kv_head) {
#pragma unroll 1
    for (int first = 16 * warp_id(); first < S::kRows; first += blockDim.x / 2) {
        int count = int(p.keys) - first;
        start_rows<S::kKeyWidth>(k.from(first), p.k.row(batch, kv_head, first), p.k.row_stride, p.key_width, count);
        start_rows<S::kValueWidth>(v.from(first), p.v.row(batch, kv_head, first), p.v.row_stride, p.value_width, count);
    }
}

// A warp writes the first `count` rows of its results, by way of a tile of its own so that it writes whole sectors.
template <int N>
__device__ __forceinline__ void write_rows(bf16 *rows, int64_t stride, int width, int count,
                                           const Fragment (&results)[N], Tile through) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < N; i++) through.from(0, 16 * i).store(results[i].rounded());
    __syncwarp();
    each_piece<16 * N>([&](int row, int column) {
        uint4 piece = *reinterpret_cast<const uint4 *>(through.from(row, column).data);
        if (row < count && column < width) *reinterpret_cast<uint4 *>(rows + row * stride + column) = piece;
    });
    __syncwarp();
}

// A warp takes 16 queries of one head. For the mean weights it takes all heads in turn, while the next one loads, and
// sums their weights in shared memory.
template <typename S>
__global__ void __launch_bounds__(32 * S::kTiles, S::kTiles < 8 ? 3 : 2) forward_kernel(Sparse<bf16> p, float *means) {
    const int block_rows = blockDim.x / 2, own = 16 * warp_id(), first = blockIdx.y * block_rows + own;
    const int count = int(p.queries) - first, first_head = means ? 0 : blockIdx.x % p.heads();
    const int end_head = means ? p.heads() : first_head + 1;
    const int64_t batch = means ? blockIdx.x : blockIdx.x / p.heads();
    bf16 *const start = dynamic_shared<bf16>(), *memory = start;
    const Tile k = Tile::take(memory, S::kRows, S::kKeyWidth), v = Tile::take(memory, S::kRows, S::kValueWidth);
    const Tile q = Tile::take(memory, block_rows, S::kKeyWidth).from(own);
    const int stage_size = int(memory - start);
    float *totals = reinterpret_cast<float *>(memory + stage_size) + own * S::kTotalsPitch;
    auto of_head = [&](Tile tile, int head) { return tile.from(0, (head - first_head) % 2 * stage_size); };
    auto start_head = [&](int head) {
        start_rows<S::kKeyWidth>(of_head(q, head), p.q.row(batch, head, first), p.q.row_stride, p.key_width, count);
        start_keys<S>(of_head(k, head), of_head(v, head), p, batch, head / p.group);
        cp_async_commit();
    };
    start_head(first_head);
    const KeyMask<S::kTiles> mask(p.keys_of(batch, first), int(p.slots), count);

#pragma unroll 1
    for (int head = first_head; head < end_head; head++) {
        cp_async_wait<0>();
        __syncthreads();
        if (head + 1 < end_head) start_head(head + 1);
        Fragment weights[S::kTiles], out[S::kValueWidth / 16];
        dot_rows(weights, of_head(q, head), of_head(k, head), S::kKeyWidth);
        float log_sum[2];
        masked_softmax(weights, log_sum, mask, p.scale_log2());
        if (means) {
            each_of(weights, [&](float x, int tile, int r, int c) {
                if (c % 2) return;
                float *at = totals + Fragment::row(r) * S::kTotalsPitch + 16 * tile + Fragment::column(c), pair[2] = {};
                if (head > 0) load_vector(pair, at);
                pair[0] += x, pair[1] += weights[tile].at(r, c + 1);
                store_vector(at, pair);
            });
        }
#pragma unroll
        for (int r = 0; r < 2; r++)
            if (lane_id() % 4 == 0 && Fragment::row(r) < count)
                p.log_sums_of(batch, first + Fragment::row(r))[head] = log_sum[r];
#pragma unroll
        for (int tile = 0; tile < S::kTiles; tile++)
            add_products(out, weights[tile].rounded(), of_head(v, head).from(16 * tile), S::kValueWidth);
        write_rows(p.out.row(batch, head, first), p.out.row_stride, p.value_width, count, out, of_head(q, head));
    }
    if (!means) return;

    const int slots = int(p.slots);
    const float share = 1.0f / p.heads();
    const int *lists = p.keys_of(batch, first);
    means += (batch * p.queries + first) * slots;
    for (int slot = lane_id(); slot < slots; slot += 32) {
        int keys[16];
#pragma unroll
        for (int row = 0; row < 16; row++) keys[row] = row < count ? lists[row * slots + slot] : -1;
#pragma unroll
        for (int row = 0; row < 16; row++)
            if (row < count)
                means[row * slots + slot] = keys[row] < 0 ? 0 : totals[row * S::kTotalsPitch + keys[row]] * share;
    }
}

// A block takes a key/value head, and has a warp for each tile of keys. For each head and slab of queries, a warp first
// takes 16 queries, for their weights and dQ, and then 16 keys, for dK and dV.
template <typename S>
__global__ void __launch_bounds__(32 * S::kTiles, S::kTiles == 8       ? 1
                                                  : S::kKeyWidth == 32 ? 3
                                                                       : 2)
    backward_kernel(Sparse<bf16> p, Heads<bf16> d) {
    constexpr int kRows = S::kRows, kKeyWidth = S::kKeyWidth, kValueWidth = S::kValueWidth;
    int64_t batch = blockIdx.x / p.kv_heads;
    int kv_head = blockIdx.x % p.kv_heads, own = 16 * warp_id();
    bf16 *memory = dynamic_shared<bf16>();
    Tile k = Tile::take(memory, kRows, kKeyWidth), v = Tile::take(memory, kRows, kValueWidth);
    Tile q = Tile::take(memory, kRows, kKeyWidth), upstream = Tile::take(memory, kRows, kValueWidth);
    Tile all_weights = Tile::take(memory, kRows, max(kRows, kValueWidth));  // holds `out` at first
    Tile all_gradients = Tile::take(memory, kRows, kRows);
    start_keys<S>(k, v, p, batch, kv_head);

    Fragment dk[kKeyWidth / 16], dv[kValueWidth / 16];
    for (int slab = 0; slab < p.queries; slab += kRows) {
        int first = slab + own, count = int(p.queries) - first, in_slab = min(int(p.queries) - slab, kRows);
        KeyMask<S::kTiles> mask;
#pragma unroll 1
        for (int head = kv_head * p.group; head < (kv_head + 1) * p.group; head++) {
            start_rows<kKeyWidth>(q.from(own), p.q.row(batch, head, first), p.q.row_stride, p.key_width, count);
            start_rows<kValueWidth>(upstream.from(own), d.out.row(batch, head, first), d.out.row_stride, p.value_width,
                                    count);
            start_rows<kValueWidth>(all_weights.from(own), p.out.row(batch, head, first), p.out.row_stride,
                                    p.value_width, count);
            cp_async_commit();
            SoftmaxRows softmax(count, p.log_sums_of(batch, first) + head, p.heads());
            if (head == kv_head * p.group) mask = KeyMask<S::kTiles>(p.keys_of(batch, first), int(p.slots), count);
            cp_async_wait<0>();
            __syncthreads();
            softmax.find_deltas(upstream.from(own), all_weights.from(own), kValueWidth);
            if (p.dlse) softmax.add_lse_gradient(p.dlse_of(batch, head, first), 1);
            softmax.present[0] = softmax.present[1] = true;  // the mask hides the others
            __syncwarp();

            Fragment dq[kKeyWidth / 16];
#pragma unroll 1
            for (int pair = 0; pair < S::kTiles; pair += 2) {
                Fragment weights[2], gradients[2];
                dot_rows(weights, q.from(own), k.from(16 * pair), kKeyWidth);
                dot_rows(gradients, upstream.from(own), v.from(16 * pair), kValueWidth);
                const KeyMask<S::kTiles> of_pair = mask.from(pair);
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    int tile = pair + i;
                    softmax.differentiate(weights[i], gradients[i], p.scale,
                                          [&](int r, int c) { return of_pair.has(i, r, c); });
                    all_weights.from(own, 16 * tile).store(weights[i].rounded());
                    all_gradients.from(own, 16 * tile).store(gradients[i].rounded());
                    add_products(dq, gradients[i].rounded(), k.from(16 * tile), kKeyWidth);
                }
            }
            __syncthreads();
            add_over_queries(dk, all_gradients, q, kKeyWidth, in_slab);
            add_over_queries(dv, all_weights, upstream, kValueWidth, in_slab);
            __syncthreads();
            write_rows(d.q.row(batch, head, first), d.q.row_stride, p.key_width, count, dq, q.from(own));
        }
    }
    write_rows(d.k.row(batch, kv_head, own), d.k.row_stride, p.key_width, int(p.keys) - own, dk, k.from(own));
    write_rows(d.v.row(batch, kv_head, own), d.v.row_stride, p.value_width, int(p.keys) - own, dv, v.from(own));
}

}  // namespace

bool masked_accepts(const Sparse<bf16> &p) {
    if (p.ranges) return false;  // it multiplies every key, and those outside may be NaN
    bool fits = false;
    with_shape(p, [&](auto shape) {
        fits = spi_max(shape.kBackwardBytes, shape.forward_bytes(shape.kTiles / 2, true)) <= int64_t(shared_limit());
    });
    return fits && is_short_context(p.queries, p.keys, p.slots, p.ordered) && p.key_width <= kMostMaskedWidth &&
           p.value_width <= kMostMaskedWidth && p.batches * p.heads() <= INT32_MAX;
}

void masked_forward(const Sparse<bf16> &p, float *mean_weights) {
    with_shape(p, [&](auto shape) {
        int64_t query_tiles = ceil_div(p.queries, 16),
                blocks = ceil_div(query_tiles, shape.kTiles / (mean_weights ? 2 : 1));
        int warps = int(ceil_div(query_tiles, blocks));
        dim3 grid(unsigned(p.batches * (mean_weights ? 1 : p.heads())), unsigned(blocks));
        launch(forward_kernel<decltype(shape)>, grid, 32 * warps, shape.forward_bytes(warps, mean_weights), p,
               mean_weights);
    });
}

void masked_backward(const Sparse<bf16> &p, const Heads<bf16> &d) {
    with_shape(p, [&](auto shape) {
        launch(backward_kernel<decltype(shape)>, unsigned(p.batches * p.kv_heads), 32 * shape.kTiles,
               shape.kBackwardBytes, p, d);
    });
}
