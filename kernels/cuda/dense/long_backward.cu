// The backward pass of dense attention over long sequences, with mma, in one walk over the scores.
//
// A block owns 128 keys, and walks over the queries 64 at a time. A warp has the registers for one gradient of 32 keys,
// so each 32 keys have two warps, which share a tile in shared memory:
//   value warp   S^T, then P^T into the tile     | dV += P^T dO
//   key warp     the last step's dQ, then dP^T   | dS^T over P^T in the tile, dK += dS^T Q
// While one of them does its exponentials or its subtractions, the other keeps the tensor cores busy. Blocks add to
// dQ's sums in no fixed order, so its last bits can differ between runs.
#include "kernels/cuda/dense/dropout.cuh"
#include "kernels/cuda/dense/mma.cuh"
#include "kernels/cuda/dense/query_sums.cuh"

namespace dense {
namespace {

constexpr int kPairs = 4, kTiles = 2, kKeys = 16 * kTiles * kPairs, kStep = RowTerms::kRows;
constexpr int kThreads = 64 * kPairs;
enum Barrier {
    kStepBegins = 1,  // its queries have arrived, and all of the last step's dS is in the tile
    kScoresRead,      // by dQ's product, so the tile is free
    kWeightsWritten,  // plus the number of the pair
};

template <int Width>
struct Shared {
    Row<Width> k[kKeys], v[kKeys];
    struct Step {
        Row<Width> q[kStep], dout[kStep];
        RowTerms terms;
    } steps[2];
    Row<kStep> scores[kKeys];
};

// The steps go over the queries that see the block's keys, for each head that shares them.
struct Walk {
    int head, query, first_query, head_end;

    __device__ Walk(const Problem &p, const Place &at)
        : head(at.head * int(p.group)),
          query(int(p.first_query_seeing(at.first)) / kStep * kStep),
          first_query(query),
          head_end(head + int(p.group)) {}
    __device__ bool done() const { return head == head_end; }
    __device__ Walk next(const Problem &p) const {
        Walk walk = *this;
        if ((walk.query += kStep) >= int(p.queries)) walk.query = first_query, walk.head++;
        return walk;
    }
};

// For the value warps, which come first in the block.
template <typename Step>
__device__ __forceinline__ void copy_queries(Step &step, const Problem &p, const RowTerms *terms, int batch,
                                             const Walk &walk) {
    copy_tile<kThreads / 2>(step.q, p.q, batch, walk.head, walk.query, p.queries, p.key_width);
    copy_tile<kThreads / 2>(step.dout, p.dout, batch, walk.head, walk.query, p.queries, p.value_width);
    copy_terms(step.terms, kStep, terms, p, batch, walk.head, walk.query);
}

__device__ __forceinline__ void store_scores(Row<kStep> *rows, const Sums<kStep> (&s)[kTiles]) {
#pragma unroll
    for (int m = 0; m < kTiles; m++)
        for_elements(s[m], [&](int n, int e) {
            auto *pair = reinterpret_cast<uint32_t *>(&rows[16 * m + lane_row(e / 2)].at[lane_column(n)]);
            if (e % 2) *pair = pack_bf16x2(s[m][n][e - 1], s[m][n][e]);
        });
}

// A key warp's quarter of a step's dQ: 32 queries and half the columns, 32 at a time, for which there are registers.
// Frees the tile of scores for the next step, if there is one.
template <int Width>
__device__ __forceinline__ void add_query_gradient(const Shared<Width> &shared, WarpSums *totals, bool more) {
    constexpr int kColumns = 32;
    const int warp = threadIdx.x / 32, row = warp % 2 * 32;
#pragma unroll
    for (int c = 0; c < Width / 2; c += kColumns) {
        const int column = warp / 2 % 2 * (Width / 2) + c;
        Sums<kColumns> dq[kTiles] = {};
#pragma unroll
        for (int key = 0; key < kKeys; key += 16) {
            Operand<16> ds[kTiles];
#pragma unroll
            for (int m = 0; m < kTiles; m++) ldmatrix_x4_trans(ds[m][0], across(shared.scores + key, row + 16 * m));
            add_weighted_rows(dq, ds, shared.k + key, column);
        }
        if (more && c + kColumns == Width / 2) named_barrier_arrive(kScoresRead, kThreads);
        WarpSums *own = totals + (column / WarpSums::kColumns * WarpSums::kInTile + row / 16);
#pragma unroll
        for (int m = 0; m < kTiles; m++)
            for_elements(dq[m], [&](int n, int e) {
                red_add_f32(&own[m].by_one[column % WarpSums::kColumns / 8 + n][e][threadIdx.x % 32], dq[m][n][e]);
            });
    }
}

// query_tile_index in 32 bits, which spares registers.
template <int Width>
__device__ __forceinline__ WarpSums *totals_of(const Problem &p, const QuerySums &sums, int batch, const Walk &walk) {
    unsigned tiles = (unsigned(p.queries) + kStep - 1) / kStep;
    unsigned tile = (batch * unsigned(p.heads) + walk.head) * tiles + unsigned(walk.query) / kStep;
    return sums.dq + uint64_t(tile) * (Width / WarpSums::kColumns * WarpSums::kInTile);
}

template <bool Drops, int Width>
__device__ __forceinline__ void sum_value_gradient(Shared<Width> &shared, const Problem &p, const QuerySums &sums,
                                                   const Place &at, int pair) {
    const int own = 16 * kTiles * pair;
    const float factor = float(p.scale * kLog2E);
    Walk walk(p, at);
    copy_queries(shared.steps[0], p, sums.terms, at.batch, walk);
    Sums<Width> dv[kTiles] = {};
    for (int now = 0; !walk.done(); walk = walk.next(p), now ^= 1) {
        const auto &step = shared.steps[now];
        await_own_copies();
        named_barrier_sync(kStepBegins, kThreads);
        if (!walk.next(p).done()) copy_queries(shared.steps[now ^ 1], p, sums.terms, at.batch, walk.next(p));
        Sums<kStep> s[kTiles];
        dot_rows(s, shared.k + own, step.q);
#pragma unroll
        for (int m = 0; m < kTiles; m++)
            hide_unseen<true>(s[m], p, at.batch, walk.head, walk.query, at.first + own + 16 * m);
#pragma unroll
        for (int m = 0; m < kTiles; m++)
            for_elements(s[m], [&](int n, int e) {
                s[m][n][e] = exp2_approx(fmaf(s[m][n][e], factor, -step.terms.log_sum[lane_column(n) + e % 2]));
            });
        named_barrier_sync(kScoresRead, kThreads);
        store_scores(shared.scores + own, s);
        named_barrier_arrive(kWeightsWritten + pair, 64);
#pragma unroll
        for (int m = 0; m < kTiles; m++)
            drop<Drops, true>(s[m], p, at.batch, walk.head, at.first + own + 16 * m, walk.query);
        add_weighted_rows(dv, s, step.dout);
    }
    named_barrier_arrive(kStepBegins, kThreads);
#pragma unroll
    for (int m = 0; m < kTiles; m++)
        store_rows(dv[m], p.dv, at.batch, at.head, at.first + own + 16 * m, p.keys, p.value_width);
}

template <bool Drops, int Width>
__device__ __forceinline__ void sum_key_gradient(Shared<Width> &shared, const Problem &p, const QuerySums &sums,
                                                 const Place &at, int pair) {
    const int own = 16 * kTiles * pair;
    Walk walk(p, at);
    Sums<Width> dk[kTiles] = {};
    await_own_copies();
    named_barrier_sync(kStepBegins, kThreads);
    named_barrier_arrive(kScoresRead, kThreads);
    for (int now = 0; !walk.done(); now ^= 1) {
        const auto &step = shared.steps[now];
        Sums<kStep> ds[kTiles];
        dot_rows(ds, shared.v + own, step.dout);
#pragma unroll
        for (int m = 0; m < kTiles; m++)
            drop<Drops, true>(ds[m], p, at.batch, walk.head, at.first + own + 16 * m, walk.query);
        named_barrier_sync(kWeightsWritten + pair, 64);
#pragma unroll
        for (int m = 0; m < kTiles; m++) {
            Operand<kStep> weights;
#pragma unroll
            for (int c = 0; c < kStep; c += 16)
                ldmatrix_x4(weights[c / 16], downwards(shared.scores + own + 16 * m, c));
            for_elements(ds[m], [&](int n, int e) {
                ds[m][n][e] = element_of(weights, n, e) * (ds[m][n][e] - step.terms.delta[lane_column(n) + e % 2]);
            });
        }
        __syncwarp();
        store_scores(shared.scores + own, ds);
        add_weighted_rows(dk, ds, step.q);
        named_barrier_sync(kStepBegins, kThreads);
        WarpSums *totals = totals_of<Width>(p, sums, at.batch, walk);
        walk = walk.next(p);
        add_query_gradient(shared, totals, !walk.done());
    }
#pragma unroll
    for (int m = 0; m < kTiles; m++) {
        scale_rows(dk[m], {float(p.scale), float(p.scale)});
        store_rows(dk[m], p.dk, at.batch, at.head, at.first + own + 16 * m, p.keys, p.key_width);
    }
}

template <int Width, bool Drops>
__global__ __launch_bounds__(kThreads, 1) void backward_kernel(const __grid_constant__ Problem p,
                                                               const __grid_constant__ QuerySums sums) {
    auto &shared = *dynamic_shared<Shared<Width>>();
    Place at(p.kv_heads, p.keys, false, kPairs, 16 * kTiles);
    copy_tile<kThreads>(shared.k, p.k, at.batch, at.head, at.first, p.keys, p.key_width);
    copy_tile<kThreads>(shared.v, p.v, at.batch, at.head, at.first, p.keys, p.value_width);
    int warp = warp_index();
    warp < kPairs ? sum_value_gradient<Drops>(shared, p, sums, at, warp)
                  : sum_key_gradient<Drops>(shared, p, sums, at, warp - kPairs);
}

bool is_narrow(const Problem &p) { return spi_max(p.key_width, p.value_width) <= 64; }
size_t shared_bytes(const Problem &p) { return is_narrow(p) ? sizeof(Shared<64>) : sizeof(Shared<128>); }

}  // namespace

bool long_accepts_backward(const Problem &p) { return long_accepts(p) && shared_bytes(p) <= shared_limit(); }

void long_backward(Problem p) {
    QuerySums sums;
    unsigned blocks = unsigned(p.batches * p.kv_heads * ceil_div(p.keys, kKeys));
    auto kernel = with_dropout(
        p, [&](auto drops) { return is_narrow(p) ? backward_kernel<64, drops> : backward_kernel<128, drops>; });
    if (sums.prepare(p, is_narrow(p) ? 1 : 2) && pack_mask(p, true) &&
        launch(kernel, blocks, kThreads, shared_bytes(p), p, sums))
        sums.write_gradient(p, false);
}

}  // namespace dense
