// Dense attention in bf16 on the tensor cores of sm_80 and later, for any length and mask.
//
// The three kernels have one plan. Each warp owns 16 rows: queries for O and dQ, keys for dK and dV. The block keeps
// its rows in shared memory and walks over the other side a step at a time, copying the next step while it works on
// this one. Scores never leave the registers. No two warps add to the same result, so results repeat bit for bit.
#include "kernels/cuda/dense/mma.cuh"

#include "kernels/cuda/dense/dropout.cuh"
#include "kernels/cuda/dense/range_tiles.cuh"

namespace dense {
namespace {

constexpr int kMostWarps = 8;

// One instance of the kernels. Narrower heads are padded with zeros.
template <int KeyWidth, int ValueWidth, bool Ranged, bool Drops>
struct Shape {
    static constexpr bool kRanged = Ranged, kDrops = Drops;
    static constexpr int kKeyWidth = KeyWidth, kValueWidth = ValueWidth;
    // Rows in a step. Wide heads lack the registers for more, and the narrowest come with short sequences.
    static constexpr int kForwardStep = KeyWidth <= 32 ? 32 : 64, kBackwardStep = KeyWidth == 64 ? 64 : 32;
    static constexpr int kForwardBlocks = KeyWidth <= 32 ? 4 : KeyWidth <= 96 ? 2 : 1;  // on an SM, by registers
    static constexpr int kBackwardBlocks = KeyWidth <= 32 ? 3 : 1;
    using KeyRow = Row<KeyWidth>;      // of q or k
    using ValueRow = Row<ValueWidth>;  // of v or dO

    template <int Rows>
    struct KeyStep {
        KeyRow k[Rows];
        ValueRow v[Rows];
    };
    struct QueryStep {
        KeyRow q[kBackwardStep];
        ValueRow dout[kBackwardStep];
        RowTerms terms;
    };
};

// The keys that a block of queries walks over in whole steps, and those that its warp needs.
template <bool Ranged, int Step>
struct KeyWalk {
    spk_range keys, of_warp, overlap;
    LaneRanges ranges;

    __device__ KeyWalk(const Problem &p, const Place &at) {
        int warp_queries = min(int(p.queries) - at.warp_first, 16);
        if constexpr (Ranged) {
            keys = hull_of(p.range_of(at.batch, at.first), p.range_stride, queries(p, at));
            keys.start = min(keys.start, keys.end) / Step * Step;
            overlap = overlap_of(p.range_of(at.batch, at.first), p.range_stride, queries(p, at));
            of_warp = {};
            if (warp_queries > 0) of_warp = hull_of(p.range_of(at.batch, at.warp_first), p.range_stride, warp_queries);
            ranges = LaneRanges(p, at.batch, at.warp_first);
        } else {
            keys = {0, int(p.keys_seen(at.first + at.count))};
            of_warp = {0, at.warp_first < p.queries ? int(p.keys_seen(at.warp_first + 16)) : 0};
        }
    }
    __device__ static int queries(const Problem &p, const Place &at) {
        return min(int(p.queries) - at.first, at.count);
    }
    __device__ bool warp_skips(int key) const { return key >= of_warp.end || (Ranged && key + Step <= of_warp.start); }

    // Keys that none of the block's queries sees may hold NaN, and are read as zeros.
    template <typename To>
    __device__ __forceinline__ void copy(To &step, const Problem &p, const Place &at, int kv_head, int first) const {
        uint64_t unseen = 0;
        if (Ranged && !covers(overlap, first, Step))
            unseen = keys_outside(p.range_of(at.batch, at.first), p.range_stride, queries(p, at), first);
        copy_rows(step.k, Step, p.k, at.batch, kv_head, first, p.keys, p.key_width, unseen);
        copy_rows(step.v, Step, p.v, at.batch, kv_head, first, p.keys, p.value_width, unseen);
    }
};

enum class Pass { kForward, kQueryGradient, kKeyGradient };

// Turns a warp's dot products into S. The backward passes get it less the row's shift.
template <Pass ThePass, bool Ranged, int N, typename Ranges>
__device__ __forceinline__ void to_scores(float (&s)[N][4], const Problem &p, const Ranges &ranges, int batch, int head,
                                          int first_query, int first_key) {
    constexpr bool kByKey = ThePass == Pass::kKeyGradient;
    // Places past the end read the last one that exists.
    auto query = [&](int n, int e) {
        return min(first_query + (kByKey ? lane_column(n) + e % 2 : lane_row(e / 2)), int(p.queries) - 1);
    };
    auto key = [&](int n, int e) {
        return min(first_key + (kByKey ? lane_row(e / 2) : lane_column(n) + e % 2), int(p.keys) - 1);
    };
    float factor = float(p.scale * kLog2E);
    for_elements(s, [&](int n, int e) { s[n][e] *= factor; });
    if (p.mask_kind == Mask::kAdd) {
        const float *shifts = static_cast<const float *>(p.shifts) + p.row_index(batch, head, 0);
        for_elements(s, [&](int n, int e) {
            s[n][e] = __fadd_rn(s[n][e], mask_in_base_2(*p.mask.at<float>(batch, head, query(n, e), key(n, e))));
            if (ThePass != Pass::kForward) s[n][e] -= shifts[query(n, e)];
            if (kByKey && first_query + lane_column(n) + e % 2 >= p.queries) s[n][e] = -INFINITY;
        });
    }
    if (Ranged) return hide_outside(s, p, ranges, batch, head, first_query, first_key);
    hide_unseen<kByKey>(s, p, batch, head, first_query, first_key);
}

template <typename S>
__global__ __launch_bounds__(32 * kMostWarps,
                             S::kForwardBlocks) void forward_kernel(const __grid_constant__ Problem p) {
    constexpr int kStep = S::kForwardStep;
    Place at(p.heads, p.queries, true, blockDim.x / 32, 16);
    auto *steps = dynamic_shared<typename S::template KeyStep<kStep>>();
    auto *q = reinterpret_cast<typename S::KeyRow *>(steps + 2);
    KeyWalk<S::kRanged, kStep> walk(p, at);
    KeyPart part(p, at.batch, walk.keys.end - walk.keys.start, kStep);
    int kv_head = at.head / int(p.group), first_key = walk.keys.start + part.first,
        key_end = walk.keys.start + part.end;
    if (key_end > first_key) {
        copy_rows(q, at.count, p.q, at.batch, at.head, at.first, p.queries, p.key_width);
        walk.copy(steps[0], p, at, kv_head, first_key);
    }

    Sums<S::kValueWidth> out[1] = {};
    OnlineSoftmax softmax;
    for (int key = first_key, now = 0; key < key_end; key += kStep, now ^= 1) {
        await_copies();
        if (key + kStep < key_end) walk.copy(steps[now ^ 1], p, at, kv_head, key + kStep);
        if (walk.warp_skips(key)) continue;
        Sums<kStep> s[1];
        dot_rows(s, q + at.offset, steps[now].k);
        to_scores<Pass::kForward, S::kRanged>(s[0], p, walk.ranges, at.batch, at.head, at.warp_first, key);
        softmax.step(s[0], 1);
        drop<S::kDrops, false>(s[0], p, at.batch, at.head, at.warp_first, key);
        scale_rows(out[0], softmax.shrink);
        add_weighted_rows(out, s, steps[now].v);
    }
    softmax.write<S::kDrops>(out[0], p, part.batch, at.head, at.warp_first);
}

template <int N>
__device__ __forceinline__ void add_to_mask_gradient(const float (&ds)[N][4], const Problem &p, const Place &at,
                                                     int first_key) {
    for_elements(ds, [&](int n, int e) {
        int query = at.warp_first + lane_row(e / 2), key = first_key + lane_column(n) + e % 2;
        if (query < p.queries && key < p.keys) atomicAdd(p.dmask.at<float>(at.batch, at.head, query, key), ds[n][e]);
    });
}

// Also fills `all_terms` for the next kernel.
template <typename S>
__global__ __launch_bounds__(32 * kMostWarps,
                             S::kBackwardBlocks) void query_gradient_kernel(const __grid_constant__ Problem p,
                                                                            RowTerms *all_terms) {
    constexpr int kStep = S::kBackwardStep;
    Place at(p.heads, p.queries, true, blockDim.x / 32, 16);
    auto *steps = dynamic_shared<typename S::template KeyStep<kStep>>();
    auto *q = reinterpret_cast<typename S::KeyRow *>(steps + 2);
    auto *dout = reinterpret_cast<typename S::ValueRow *>(q + at.count);
    KeyWalk<S::kRanged, kStep> walk(p, at);
    int kv_head = at.head / int(p.group), key_end = walk.keys.end;
    if (key_end > 0) {
        copy_rows(q, at.count, p.q, at.batch, at.head, at.first, p.queries, p.key_width);
        copy_rows(dout, at.count, p.dout, at.batch, at.head, at.first, p.queries, p.value_width);
        walk.copy(steps[0], p, at, kv_head, walk.keys.start);
    }
    float2 terms[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        int query = at.warp_first + lane_row(half);
        terms[half] = row_terms<S::kDrops>(p, at.batch, at.head, query);
        if (lane_column(0) == 0 && at.warp_first < p.queries)
            save_row_terms(all_terms[query_tile_index(p, at.batch, at.head, query)], query, terms[half]);
    }

    Sums<S::kKeyWidth> dq[1] = {};
    for (int key = walk.keys.start, now = 0; key < key_end; key += kStep, now ^= 1) {
        await_copies();
        if (key + kStep < key_end) walk.copy(steps[now ^ 1], p, at, kv_head, key + kStep);
        if (walk.warp_skips(key)) continue;
        Sums<kStep> s[1], ds[1];
        dot_rows(s, q + at.offset, steps[now].k);
        to_scores<Pass::kQueryGradient, S::kRanged>(s[0], p, walk.ranges, at.batch, at.head, at.warp_first, key);
        dot_rows(ds, dout + at.offset, steps[now].v);
        drop<S::kDrops, false>(ds[0], p, at.batch, at.head, at.warp_first, key);
        for_elements(s[0], [&](int n, int e) {
            ds[0][n][e] = exp2_approx(s[0][n][e] - terms[e / 2].x) * (ds[0][n][e] - terms[e / 2].y);
        });
        if (p.dmask.data) add_to_mask_gradient(ds[0], p, at, key);
        add_weighted_rows(dq, ds, steps[now].k);
    }
    scale_rows(dq[0], {float(p.scale), float(p.scale)});
    store_rows(dq[0], p.dq, at.batch, at.head, at.warp_first, p.queries, p.key_width);
}

template <typename Step>
__device__ __forceinline__ void copy_queries(Step &step, const Problem &p, const RowTerms *all_terms, int batch,
                                             int head, int first) {
    constexpr int kRows = sizeof step.q / sizeof step.q[0];
    copy_rows(step.q, kRows, p.q, batch, head, first, p.queries, p.key_width);
    copy_rows(step.dout, kRows, p.dout, batch, head, first, p.queries, p.value_width);
    copy_terms(step.terms, kRows, all_terms, p, batch, head, first);
}

// Works on transposed tiles, with keys for rows, so that P^T and dS^T are left operands as they stand.
template <typename S>
__global__ __launch_bounds__(32 * kMostWarps,
                             S::kBackwardBlocks) void key_gradient_kernel(const __grid_constant__ Problem p,
                                                                          const RowTerms *all_terms, RangeTiles tiles) {
    constexpr int kStep = S::kBackwardStep;
    Place at(p.kv_heads, p.keys, false, blockDim.x / 32, 16);
    auto *steps = dynamic_shared<typename S::QueryStep>();
    auto *k = reinterpret_cast<typename S::KeyRow *>(steps + 2);
    auto *v = reinterpret_cast<typename S::ValueRow *>(k + at.count);
    int first_head = at.head * int(p.group), head_end = first_head + int(p.group);
    int first_query = int(p.first_query_seeing(at.first)) / kStep * kStep;
    int warp_first_query = at.warp_first < p.keys ? int(p.first_query_seeing(at.warp_first)) : INT32_MAX;
    int64_t query_end = p.queries;
    if constexpr (S::kRanged) {
        spk_range queries =
            steps_over(tiles.queries_seeing(at.batch, at.first, min(at.first + at.count, int(p.keys)) - 1), kStep);
        first_query = queries.start, query_end = queries.end;
    }
    copy_rows(k, at.count, p.k, at.batch, at.head, at.first, p.keys, p.key_width);
    copy_rows(v, at.count, p.v, at.batch, at.head, at.first, p.keys, p.value_width);
    copy_queries(steps[0], p, all_terms, at.batch, first_head, first_query);

    Sums<S::kKeyWidth> dk[1] = {};
    Sums<S::kValueWidth> dv[1] = {};
    for (int head = first_head, now = 0; head < head_end; head++) {
        for (int query = first_query; query < query_end; query += kStep, now ^= 1) {
            await_copies();
            bool last = query + kStep >= query_end;
            if (head + last < head_end)
                copy_queries(steps[now ^ 1], p, all_terms, at.batch, head + last, last ? first_query : query + kStep);
            if (query + kStep <= warp_first_query) continue;
            const QueryTileRanges &ranges = tiles.with_query(at.batch, query);
            if (S::kRanged && (ranges.hull.end <= at.warp_first || ranges.hull.start >= at.warp_first + 16)) continue;
            const RowTerms &terms = steps[now].terms;
            Sums<kStep> s[1], ds[1];
            dot_rows(s, k + at.offset, steps[now].q);
            to_scores<Pass::kKeyGradient, S::kRanged>(s[0], p, ranges, at.batch, head, query, at.warp_first);
            dot_rows(ds, v + at.offset, steps[now].dout);
            DropoutMask<S::kDrops, true, kStep> dropout;
            dropout.set_rows(p, at.batch, head, at.warp_first);
            dropout.set_columns(p, at.batch, head, query);
            for_elements(s[0], [&](int n, int e) {
                s[0][n][e] = exp2_approx(s[0][n][e] - terms.log_sum[lane_column(n) + e % 2]);
                ds[0][n][e] = s[0][n][e] * (dropout.kept(p, ds[0][n][e], n, e) - terms.delta[lane_column(n) + e % 2]);
                if (S::kRanged && s[0][n][e] == 0) ds[0][n][e] = 0;  // a value that no query sees may hold NaN
                s[0][n][e] = dropout.kept(p, s[0][n][e], n, e);
            });
            add_weighted_rows(dv, s, steps[now].dout);
            add_weighted_rows(dk, ds, steps[now].q);
        }
    }
    scale_rows(dk[0], {float(p.scale), float(p.scale)});
    store_rows(dk[0], p.dk, at.batch, at.head, at.warp_first, p.keys, p.key_width);
    store_rows(dv[0], p.dv, at.batch, at.head, at.warp_first, p.keys, p.value_width);
}

// Gives each block as many warps as shared memory allows, and then evens out the blocks of a head: 81 rows get one
// block of six warps. Warps without rows still help to copy.
template <typename Kernel, typename... Args>
bool launch_by_rows(Kernel kernel, int64_t heads, int64_t rows, size_t step_bytes, size_t row_bytes, const Problem &p,
                    Args... args) {
    int64_t most = spi_min(kMostWarps, int64_t((shared_limit() - 2 * step_bytes) / (16 * row_bytes)));
    int64_t warps = spi_max(ceil_div(rows, 16 * ceil_div(rows, 16 * most)), spi_min(4, most));
    int64_t blocks = p.batches * heads * ceil_div(rows, 16 * warps);
    return launch(kernel, dim3(unsigned(blocks), p.parts), unsigned(32 * warps),
                  2 * step_bytes + 16 * warps * row_bytes, p, args...);
}

// Dropout does without the rarer widths, for the sake of the time to compile.
template <bool Ranged, bool Drops, typename F>
void with_widths(const Problem &p, F call) {
    int64_t widest = spi_max(p.key_width, p.value_width);
    if (widest <= 32) return call(Shape<32, 32, Ranged, Drops>());
    if (widest <= 64) return call(Shape<64, 64, Ranged, Drops>());
    if (widest <= 96) return call(Shape < Drops ? 128 : 96, Drops ? 128 : 96, Ranged, Drops > ());
    if (widest <= 128) return call(Shape<128, 128, Ranged, Drops>());
    if (widest <= 160) return call(Shape < Drops ? 192 : 160, 128, Ranged, Drops > ());
    return call(Shape<192, 128, Ranged, Drops>());
}

template <typename F>
void with_shape(const Problem &p, F call) {
    with_dropout(
        p, [&](auto drops) { p.ranges ? with_widths<true, drops>(p, call) : with_widths<false, drops>(p, call); });
}

}  // namespace

bool mma_accepts(const Problem &p) {
    int64_t longest = spi_max(p.queries, p.keys);
    bool counts_fit_int = longest < (1 << 29) && p.batches * p.heads <= INT32_MAX / 2 / ceil_div(longest, 16);
    return p.dtype == SP_BF16 && has_bf16_tensor_cores() && p.key_width % 8 == 0 && p.key_width <= 192 &&
           p.value_width % 8 == 0 && p.value_width <= 128 && counts_fit_int;
}

void mma_forward(Problem p) {
    if (!pack_mask(p, false)) return;
    with_shape(p, [&](auto shape) {
        using S = decltype(shape);
        size_t step_bytes = sizeof(typename S::template KeyStep<S::kForwardStep>);
        launch_by_rows(forward_kernel<S>, p.heads, p.queries, step_bytes, sizeof(typename S::KeyRow), p);
    });
}

void mma_backward(Problem p) {
    auto *terms = scratch<RowTerms>(query_tile_index(p, p.batches, 0, 0));
    RangeTiles tiles = {};
    if (!terms || (p.ranges && !tiles.make(p)) || !pack_mask(p, false)) return;
    with_shape(p, [&](auto shape) {
        using S = decltype(shape);
        size_t row_bytes = sizeof(typename S::KeyRow) + sizeof(typename S::ValueRow);
        if (launch_by_rows(query_gradient_kernel<S>, p.heads, p.queries, S::kBackwardStep * row_bytes, row_bytes, p,
                           terms) &&
            pack_mask(p, true))
            launch_by_rows(key_gradient_kernel<S>, p.kv_heads, p.keys, sizeof(typename S::QueryStep), row_bytes, p,
                           terms, tiles);
    });
}

}  // namespace dense
