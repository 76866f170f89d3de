// Selection for a few queries in a long context, as in decoding, where a warp for each row would leave the GPU idle.
//
// All SMs score the keys, and note the best of each run of eight. The top k keys lie in the top k runs. So one block
// for each row selects those runs, and then selects among their keys.
#include "kernels/cuda/select/digits.cuh"

namespace {

constexpr int kRun = 8, kThreads = 1024;

struct Ranks {
    int runs;                     // in a row
    unsigned *of_keys, *of_runs;  // [B, Nq, runs * kRun] and [B, Nq, runs]
    int *best_runs;               // [B, Nq, runs], of which up to topk are used
};

// The row of a block that ranks keys. Ranks and runs count from the start of its range.
template <bool Ranged>
struct RankedRow {
    int64_t query = blockIdx.y, batch = blockIdx.z;
    int start = 0, visible;

    __device__ explicit RankedRow(const Selection &s) {
        spk_range range = Ranged ? s.range(batch, query) : spk_range{0, s.visible(query)};
        start = range.start, visible = range.end - range.start;
    }
    __device__ bool warp_is_idle() const { return Ranged && grid_thread() - lane_id() >= visible; }
    // The key at this place, or the last one that may be read.
    __device__ int64_t key_at(const Selection &s, int64_t place) const {
        return start + min(place, int64_t((Ranged ? visible : s.keys) - 1));
    }
    // Each thread of the grid has the score at its own place.
    __device__ void save(const Selection &s, const Ranks &ranks, float score) const {
        int64_t row = batch * s.queries + query, place = grid_thread();
        unsigned rank = place < visible ? rank_of(score) : 0;
        if (Ranged) rank = s.with_forced(rank, place, visible);
        unsigned best = warp_max(rank, kRun);
        if (place / kRun >= ranks.runs) return;
        ranks.of_keys[row * ranks.runs * kRun + place] = rank;
        if (threadIdx.x % kRun == 0) ranks.of_runs[row * ranks.runs + place / kRun] = best;
    }
};

// Eight lanes take a run, and share the width of each of its keys. Each gets its own key's product with `of_query`.
template <typename T, bool Ranged>
__device__ __forceinline__ float dot_run(const Selection &s, const RankedRow<Ranged> &row, const T *of_query,
                                         const Rows<T> &sk, int width) {
    constexpr int kVector = 16 / sizeof(T);
    int own = threadIdx.x % kRun;
    float sums[kRun] = {}, score = 0;
    for (int c = own * kVector; c < width; c += kRun * kVector) {
        Vector<T> of_keys[kRun], factors = vector_at<kVector>(of_query + c);
#pragma unroll
        for (int i = 0; i < kRun; i++)
            of_keys[i] = vector_at<kVector>(sk.row(row.batch, 0, row.key_at(s, grid_thread() - own + i)) + c);
#pragma unroll
        for (int i = 0; i < kRun * kVector; i++)
            sums[i / kVector] += float(factors.at[i % kVector]) * float(of_keys[i / kVector].at[i % kVector]);
    }
#pragma unroll
    for (int i = 0; i < kRun; i++) {
        float total = warp_sum(sums[i], kRun);
        if (i == own) score = total;
    }
    return score;
}

// Without `sk`, `rows` holds the scores.
template <typename T, bool Ranged>
__global__ void rank_kernel(Selection s, Rows<T> rows, Rows<T> sk, int width, Ranks ranks) {
    RankedRow<Ranged> row(s);
    if (row.warp_is_idle()) return;
    const T *of_query = rows.row(row.batch, 0, row.query);
    float score = !sk.data && grid_thread() < row.visible ? float(of_query[row.start + grid_thread()]) : 0;
    if (sk.data) score = dot_run(s, row, of_query, sk, width);
    row.save(s, ranks, score);
}

template <typename T>
struct HeadFactors {
    Rows<T> sq, sk;  // sq is [B, Nq, J, S]
    Rows<float> sw;
    int width, heads;
};

__device__ __forceinline__ float relu(float x) { return x < 0 ? 0 : x; }  // keeps NaN

template <typename T>
__global__ void rank_heads_kernel(Selection s, HeadFactors<T> f, Ranks ranks) {
    RankedRow<true> row(s);
    if (row.warp_is_idle()) return;
    float score = 0;
    for (int head = 0; head < f.heads; head++)
        score += f.sw.row(row.batch, 0, row.query)[head] *
                 relu(dot_run(s, row, f.sq.row(row.batch, row.query, head), f.sk, f.width));
    row.save(s, ranks, score);
}

// The same on the tensor cores: a warp multiplies 16 heads at a time by its four runs. A lane's 16 bytes of a row serve
// as they are, since both operands then have their factors in the same order.
__global__ void rank_heads_mma_kernel(Selection s, HeadFactors<bf16> f, Ranks ranks) {
    constexpr int kRuns = 32 / kRun;
    RankedRow<true> row(s);
    if (row.warp_is_idle()) return;
    const int own_row = lane_id() / 4, own_column = lane_id() % 4 * 8;
    const bf16 *keys[kRuns];
#pragma unroll
    for (int n = 0; n < kRuns; n++)
        keys[n] = f.sk.row(row.batch, 0, row.key_at(s, grid_thread() - lane_id() + kRun * n + own_row));
    float totals[kRuns][2] = {};
    for (int head = own_row; head - own_row < f.heads; head += 16) {
        float dots[kRuns][4] = {};
#pragma unroll 4
        for (int c = own_column; c - own_column < f.width; c += 32) {
            auto load = [&](const bf16 *from) {
                return c < f.width ? *reinterpret_cast<const uint4 *>(from + c) : uint4{};
            };
            uint4 upper = load(f.sq.row(row.batch, row.query, min(head, f.heads - 1)));
            uint4 lower = load(f.sq.row(row.batch, row.query, min(head + 8, f.heads - 1)));
#pragma unroll
            for (int n = 0; n < kRuns; n++) {
                uint4 key = load(keys[n]);
                mma_bf16(dots[n], {upper.x, lower.x, upper.y, lower.y}, key.x, key.y);
                mma_bf16(dots[n], {upper.z, lower.z, upper.w, lower.w}, key.z, key.w);
            }
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (head + 8 * half >= f.heads) continue;
            float weight = f.sw.row(row.batch, 0, row.query)[head + 8 * half];
#pragma unroll
            for (int i = 0; i < 2 * kRuns; i++) totals[i / 2][i % 2] += weight * relu(dots[i / 2][2 * half + i % 2]);
        }
    }
    // totals[n][e] is a part of the score of key 8n + 2 (lane % 4) + e.
    float score = 0;
#pragma unroll
    for (int i = 0; i < 2 * kRuns; i++) {
        float total = totals[i / 2][i % 2];
#pragma unroll
        for (int flip = 4; flip < 32; flip *= 2) total += __shfl_xor_sync(kFullWarp, total, flip);
        total = __shfl_sync(kFullWarp, total, lane_id() % kRun / 2);
        if (lane_id() / kRun == i / 2 && lane_id() % 2 == i % 2) score = total;
    }
    row.save(s, ranks, score);
}

template <bool Ranged>
__global__ void __launch_bounds__(kThreads) select_kernel(Selection s, Ranks ranks) {
    spk_range range =
        Ranged ? s.range(blockIdx.x / unsigned(s.queries), blockIdx.x % unsigned(s.queries)) : spk_range{};
    int64_t first_run = int64_t(blockIdx.x) * ranks.runs;
    const unsigned *of_runs = ranks.of_runs + first_run, *of_keys = ranks.of_keys + first_run * kRun;
    int *best_runs = ranks.best_runs + first_run, *result = s.result(0, blockIdx.x);
    using Digits = DigitSelection<kThreads>;
    int runs = Digits::take_best_of(
        Ranged ? int(ceil_div(range.end - range.start, kRun)) : ranks.runs, s.topk, [&](int i) { return of_runs[i]; },
        [&](int n, int i) { best_runs[n] = i; });
    auto key_at = [&](unsigned i) { return best_runs[i / kRun] * kRun + i % kRun; };
    int keys = Digits::take_best_of(
        runs * kRun, s.topk, [&](int i) { return of_keys[key_at(i)]; },
        [&](int n, int i) { result[n] = range.start + key_at(i); });
    for (int64_t n = keys + threadIdx.x; n < s.topk; n += kThreads) result[n] = -1;
}

}  // namespace

bool long_selection_accepts(const spk_selection &selection) {
    constexpr int kMostQueries = 16, kMostRows = 1024, kLeastKeys = 2048, kMostKeys = 1 << 30;
    Selection s(selection);
    sp_dtype dtype = (selection.scores ? selection.scores : selection.sq)->dtype;
    int vector = int(16 / sp_dtype_size(dtype));
    return dtype != SP_F64 && s.queries <= kMostQueries && s.batches * s.queries <= kMostRows && s.keys >= kLeastKeys &&
           s.keys <= kMostKeys &&
           (selection.scores || (has_aligned_rows(*selection.sq, vector) && has_aligned_rows(*selection.sk, vector)));
}

void select_in_long_context(const spk_selection &selection) {
    constexpr int kRankThreads = 256;
    Selection s(selection);
    int64_t rows = s.batches * s.queries, runs = ceil_div(s.keys, kRun);
    unsigned *memory = scratch<unsigned>(rows * runs * (kRun + 2));
    if (!memory) return;
    Ranks ranks = {int(runs), memory, memory + rows * runs * kRun,
                   reinterpret_cast<int *>(memory + rows * runs * (kRun + 1))};
    const spi_view *of_queries = selection.scores ? selection.scores : selection.sq;
    auto rank_keys = [&](auto element) {
        using T = decltype(element);
        dim3 grid(unsigned(ceil_div(s.keys, kRankThreads)), unsigned(s.queries), unsigned(s.batches));
        Rows<T> rows(of_queries), sk(selection.sk);
        int width = int(of_queries->size[of_queries->ndim - 1]);
        if (!selection.sw)
            return launch(s.ranges ? rank_kernel<T, true> : rank_kernel<T, false>, grid, kRankThreads, 0, s, rows, sk,
                          width, ranks);
        HeadFactors<T> factors = {rows, sk, Rows<float>(selection.sw), width, int(selection.sw->size[2])};
        if constexpr (std::is_same_v<T, bf16>)
            if (has_bf16_tensor_cores()) return launch(rank_heads_mma_kernel, grid, kRankThreads, 0, s, factors, ranks);
        return launch(rank_heads_kernel<T>, grid, kRankThreads, 0, s, factors, ranks);
    };
    if (of_queries->dtype == SP_BF16 ? rank_keys(bf16()) : rank_keys(float()))
        launch(s.ranges || selection.sw ? select_kernel<true> : select_kernel<false>, unsigned(rows), kThreads, 0, s,
               ranks);
}
