// The selector loss over all keys, in bf16 on the tensor cores.
//
// Dense attention first gives the denominators of the heads' softmaxes and of the selector's. Then a block takes 128
// queries through tiles of 128 keys. For each tile a warp sums the weights of all heads for its 16 queries, which is
// the target, and compares that with the selector's. Where shared memory is short, both counts are 64 or 32.
#include "kernels/cuda/selector_loss/selector_loss.cuh"
#include "kernels/dense.h"

namespace {

constexpr int kWidestHead = 256;

struct Attention {
    Rows<bf16> q, k;
    int heads, group, width;
    float scale;
    int reach;                                  // query i sees keys 0 .. i + reach
    const float *log_sums, *selector_log_sums;  // [B, H, Nq] and [B, Nq], in base 2
};

// From dense attention with the first columns of k for values. NULL on failure.
const float *find_log_sums(const spi_view &q, const spi_view &k, double scale, bool causal) {
    constexpr int kValueWidth = 8;
    int64_t rows = spi_product(q.size, 3);
    spi_view v = k, out = q;
    v.size[3] = out.size[3] = kValueWidth;
    spi_view_set_contiguous(&out, spi_view_shape(&out));
    out.memory = spi_memory_at(scratch<bf16>(rows * kValueWidth));
    spk_dense_problem problem = {
        {&q, &k, &v, &out}, scale, causal, nullptr, 1, spi_memory_at(scratch<float>(2 * rows))};
    if (!sp_error()) spk_dense_cuda.forward(&problem);
    return sp_error() ? nullptr : static_cast<const float *>(spi_address(problem.log_sums));
}

spi_view as_one_head(spi_view view) {
    view.ndim = 4;
    for (int axis = 3; axis > 1; axis--)
        view.size[axis] = view.size[axis - 1], view.stride[axis] = view.stride[axis - 1];
    view.size[1] = 1;
    return view;
}

size_t shared_bytes(int rows, int head_width, int width) {
    return 3 * Tile::bytes(rows, head_width) + 2 * Tile::bytes(rows, width) + Tile::bytes(rows, rows);
}

template <int Tiles>
__global__ void __launch_bounds__(32 * Tiles) all_keys_kernel(Selector<bf16> p, Attention a, KeySums<float> sums) {
    constexpr int kRows = 16 * Tiles;
    int64_t batch = blockIdx.x;
    // Under causal the last queries have the most keys, so they start first.
    int block_first = (gridDim.y - 1 - blockIdx.y) * kRows, block_count = min(int(p.queries) - block_first, kRows);
    int own = 16 * warp_id(), first = block_first + own, count = block_count - own, width = int(p.width);
    bf16 *memory = dynamic_shared<bf16>();
    Tile two_q = Tile::take(memory, 2 * kRows, a.width).from(2 * own), k = Tile::take(memory, kRows, a.width);
    Tile sq = Tile::take(memory, kRows, width), sk = Tile::take(memory, kRows, width);
    Tile gradients = Tile::take(memory, kRows, kRows);
    auto start_queries = [&](int head) {
        if (head < a.heads)
            start_first_rows(two_q.from(head % 2 * 16), a.q.row(batch, head, first), a.q.row_stride, a.width, count);
        cp_async_commit();
    };
    auto load_log_sums = [&](float(&to)[2], const float *from) {
        for (int r = 0; r < 2; r++) to[r] = Fragment::row(r) < count ? from[first + Fragment::row(r)] : 0;
    };
    start_first_rows(sq.from(own), p.sq.row(batch, 0, first), p.sq.row_stride, width, count);
    float selector_log_sum[2], loss[2] = {};
    load_log_sums(selector_log_sum, a.selector_log_sums + batch * p.queries);
    Fragment dsq[kMostMaskedWidth / 16];
    KeyAdder<float> dsk(sums);

    for (int first_key = 0; first_key < min(block_first + block_count + a.reach, int(p.keys)); first_key += kRows) {
        int keys = int(p.keys) - first_key;
        Fragment targets[Tiles];
        for (int head = 0; head < a.heads; head++) {
            bool new_keys = head % a.group == 0;
            if (new_keys) {
                __syncthreads();
                start_context<false>(k, a.k.row(batch, head / a.group, first_key), a.k.row_stride, a.width, keys,
                                     Tiles);
                if (head == 0) start_context(sk, p.sk.row(batch, 0, first_key), p.sk.row_stride, width, keys, Tiles);
                head == 0 ? start_queries(0) : cp_async_commit();
            }
            start_queries(head + 1);
            float log_sum[2], scale_log2 = a.scale * float(M_LOG2E);
            load_log_sums(log_sum, a.log_sums + (batch * a.heads + head) * p.queries);
            cp_async_wait<1>();
            new_keys ? __syncthreads() : __syncwarp();
            Fragment dots[Tiles];
            dot_rows(dots, two_q.from(head % 2 * 16), k, a.width);
            __syncwarp();
            each_of(dots, [&](float x, int tile, int r, int c) {
                targets[tile].at(r, c) += exp2_approx(x * scale_log2 - log_sum[r]);
            });
        }

        float share = 1.0f / a.heads, scale_log2 = p.scale * float(M_LOG2E);
#pragma unroll
        for (int tile = 0; tile < Tiles; tile++) {
            Fragment dots = dot_rows(sq.from(own), sk.from(16 * tile), width);
            dots.each([&](float &x, int r, int c) {
                int key = 16 * tile + Fragment::column(c);
                bool seen =
                    Fragment::row(r) < count && key < keys && first_key + key <= first + Fragment::row(r) + a.reach;
                float target = targets[tile].at(r, c) * share, log_p = x * scale_log2 - selector_log_sum[r];
                // Far from zero a denominator's rounding could lift a probability past 1, and on to infinity.
                target = target > 1 ? 1 : target;
                log_p = log_p > 0 ? 0 : log_p;
                if (seen && !(target < 0x1p-126f)) loss[r] += target * (__log2f(target) - log_p);
                x = seen ? (exp2_approx(log_p) - target) * p.scale : 0;
            });
            gradients.from(own, 16 * tile).store(dots.rounded());
            add_products(dsq, dots.rounded(), sk.from(16 * tile), width);
        }
        if (!p.dsk) continue;
        __syncthreads();
        Fragment terms[kMostMaskedWidth / 16];
        add_over_queries(terms, gradients, sq, width, block_count);
        each_within(terms, keys - own, width,
                    [&](int at, float term) { dsk.add((batch * p.keys + first_key + own) * width + at, {term}); });
    }
    cp_async_commit();
    cp_async_wait<0>();  // without keys, nothing has waited for sq
    dsk.report_largest();

    int64_t first_row = batch * p.queries + first;
    if (p.dsq) each_within(dsq, count, width, [&](int at, float x) { p.dsq[first_row * width + at] = x; });
#pragma unroll
    for (int r = 0; r < 2; r++) {
        float total = row_sum(loss[r]) * float(M_LN2);
        if (lane_id() % 4 == 0 && Fragment::row(r) < count) p.losses[first_row + Fragment::row(r)] = total;
    }
}

}  // namespace

bool selector_loss_over_all_keys(const spk_selector_problem *problem, const spk_heads *heads, double scale,
                                 bool causal) {
    const spi_view &q = *heads->q, &k = *heads->k, &sq = *problem->sq, &sk = *problem->sk;
    if (q.dtype != SP_BF16 || sq.dtype != SP_BF16 || !has_bf16_tensor_cores()) return false;
    Selector<bf16> p(*problem);
    if (q.size[3] % 8 || q.size[3] > kWidestHead || p.width > kMostMaskedWidth || !has_aligned_rows(sq, 8) ||
        !has_aligned_rows(sk, 8) || p.batches > INT32_MAX)
        return false;
    int rows = 128;
    auto shared = [&] { return shared_bytes(rows, int(q.size[3]), int(p.width)); };
    while (shared() > shared_limit()) rows /= 2;                           // 32 rows take at most 61 KB
    if (spi_max(p.queries, p.keys) > int64_t(65535) * rows) return false;  // the queries must fit a grid

    Attention a = {Rows<bf16>(&q),
                   Rows<bf16>(&k),
                   int(q.size[1]),
                   int(q.size[1] / k.size[1]),
                   int(q.size[3]),
                   float(scale),
                   int(causal ? p.keys - p.queries : p.keys),
                   find_log_sums(q, k, scale, causal),
                   find_log_sums(as_one_head(sq), as_one_head(sk), problem->scale, causal)};
    if (!a.log_sums || !a.selector_log_sums) return true;
    dim3 grid(unsigned(p.batches), unsigned(ceil_div(p.queries, rows)));
    KeySums<float> sums(p.dsk, p.batches * p.keys * p.width, grid.y);
    auto kernel = rows == 128 ? all_keys_kernel<8> : rows == 64 ? all_keys_kernel<4> : all_keys_kernel<2>;
    auto add_terms = [&] { return launch(kernel, grid, 2 * rows, shared(), p, a, sums); };
    p.dsk ? sum_by_key<float>({&sums}, add_terms) : add_terms();
    return true;
}
