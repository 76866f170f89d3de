// Selection for a few queries in a long context, as in decoding, where a warp for each row would leave the GPU idle.
//
// All SMs score the keys, and note the best of each run of eight. The top k keys lie in the top k runs. So one block
// for each row selects those runs, and then selects among their keys.
#include "kernels/cuda/sparse/select.cuh"

namespace {

constexpr int kRun = 8, kThreads = 1024, kDigitBits = 8, kDigits = 1 << kDigitBits;

struct Ranks {
    int runs;                     // in a row
    unsigned *of_keys, *of_runs;  // [B, Nq, runs * kRun] and [B, Nq, runs]
    int *best_runs;               // [B, Nq, runs], of which up to topk are used
};

// Eight lanes take a run, and share the width of each of its keys. Without `sk`, `rows` holds the scores.
template <typename T>
__global__ void rank_kernel(Selection s, Rows<T> rows, Rows<T> sk, int width, Ranks ranks) {
    constexpr int kVector = 16 / sizeof(T);
    int64_t query = blockIdx.y, batch = blockIdx.z, row = batch * s.queries + query, key = grid_thread();
    int own = threadIdx.x % kRun, visible = s.visible(query);
    const T *of_query = rows.row(batch, 0, query);
    float score = !sk.data && key < visible ? float(of_query[key]) : 0;
    if (sk.data) {
        float sums[kRun] = {};
        for (int c = own * kVector; c < width; c += kRun * kVector) {
            Vector<T> of_keys[kRun], factors = vector_at<kVector>(of_query + c);
#pragma unroll
            for (int i = 0; i < kRun; i++)
                of_keys[i] = vector_at<kVector>(sk.row(batch, 0, min(key - own + i, int64_t(s.keys - 1))) + c);
#pragma unroll
            for (int i = 0; i < kRun * kVector; i++)
                sums[i / kVector] += float(factors.at[i % kVector]) * float(of_keys[i / kVector].at[i % kVector]);
        }
#pragma unroll
        for (int i = 0; i < kRun; i++) {
            float total = warp_sum(sums[i], kRun);
            if (i == own) score = total;
        }
    }
    unsigned rank = key < visible ? rank_of(score) : 0, best = warp_max(rank, kRun);
    if (key / kRun >= ranks.runs) return;
    ranks.of_keys[row * ranks.runs * kRun + key] = rank;
    if (own == 0) ranks.of_runs[row * ranks.runs + key / kRun] = best;
}

// The block finds the k-th best of `count` ranks a digit at a time, from a histogram of those that match it so far.
template <typename RankAt>
__device__ __forceinline__ Cut<unsigned> find_cut_by_digits(int count, int k, RankAt rank_at) {
    constexpr int kLaneDigits = kDigits / 32;
    __shared__ int histograms[32 / kDigitBits][kDigits];
    static_assert(sizeof histograms == kThreads * sizeof(int));
    histograms[threadIdx.x / kDigits][threadIdx.x % kDigits] = 0;
    __syncthreads();
    Cut<unsigned> cut = {0, min(k, count)};
    for (int shift = 32 - kDigitBits; shift >= 0; shift -= kDigitBits) {
        int *histogram = histograms[shift / kDigitBits];  // from the highest digit down
#pragma unroll 8
        for (int i = threadIdx.x; i < count; i += kThreads) {
            unsigned rank = rank_at(i);
            if ((rank ^ cut.rank) >> shift < kDigits) atomicAdd(&histogram[~rank >> shift & (kDigits - 1)], 1);
        }
        __syncthreads();
        int counts[kLaneDigits], total = 0;
#pragma unroll
        for (int i = 0; i < kLaneDigits; i++) total += counts[i] = histogram[lane_id() * kLaneDigits + i];
        // The digits that are taken whole, and their ranks.
        int reached = sum_below(total), digits = 0, taken = 0;
#pragma unroll
        for (int ranks : counts)
            if ((reached += ranks) < cut.ties) digits++, taken += ranks;
        cut.rank |= unsigned(kDigits - 1 - warp_sum_int(digits)) << shift;
        cut.ties -= warp_sum_int(taken);
    }
    return cut.rank ? cut : Cut<unsigned>{0, 0};
}

// The block calls put(n, i) for the n-th of the best k ranks, in their order. Returns how many there were.
template <typename RankAt, typename Put>
__device__ __forceinline__ int take_best(int count, int k, RankAt rank_at, Put put) {
    __shared__ int2 of_warp[kThreads / 32];
    Cut<unsigned> cut = find_cut_by_digits(count, k, rank_at);
    int share = (count + kThreads - 1) / kThreads * 32, first = warp_id() * share, end = min(first + share, count);
    int above = 0, ties = 0;
#pragma unroll 8
    for (int i = first + lane_id(); i < end; i += 32) above += rank_at(i) > cut.rank, ties += rank_at(i) == cut.rank;
    above = warp_sum_int(above), ties = warp_sum_int(ties);
    if (lane_id() == 0) of_warp[warp_id()] = make_int2(above, ties);
    __syncthreads();
    int2 other = of_warp[lane_id()];
    above = warp_sum_int(lane_id() < warp_id() ? other.x : 0);
    ties = warp_sum_int(lane_id() < warp_id() ? other.y : 0);
#pragma unroll 4
    for (int i = first + lane_id(); i - lane_id() < end; i += 32) {
        unsigned rank = i < end ? rank_at(i) : 0;
        unsigned are_above = __ballot_sync(kFullWarp, rank > cut.rank),
                 tie = __ballot_sync(kFullWarp, rank == cut.rank);
        int ties_before = ties + __popc(tie & lanes_below());
        if (rank > cut.rank || (rank == cut.rank && ties_before < cut.ties))
            put(above + __popc(are_above & lanes_below()) + min(ties_before, cut.ties), i);
        above += __popc(are_above), ties += __popc(tie);
    }
    __syncthreads();
    return warp_sum_int(other.x) + cut.ties;
}

__global__ void __launch_bounds__(kThreads) select_kernel(Selection s, Ranks ranks) {
    int64_t first_run = int64_t(blockIdx.x) * ranks.runs;
    const unsigned *of_runs = ranks.of_runs + first_run, *of_keys = ranks.of_keys + first_run * kRun;
    int *best_runs = ranks.best_runs + first_run, *result = s.result(0, blockIdx.x);
    int runs = take_best(
        ranks.runs, s.topk, [&](int i) { return of_runs[i]; }, [&](int n, int i) { best_runs[n] = i; });
    auto key_at = [&](unsigned i) { return best_runs[i / kRun] * kRun + i % kRun; };
    int keys = take_best(
        runs * kRun, s.topk, [&](int i) { return of_keys[key_at(i)]; }, [&](int n, int i) { result[n] = key_at(i); });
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
        return launch(rank_kernel<T>, grid, kRankThreads, 0, s, Rows<T>(of_queries), Rows<T>(selection.sk),
                      int(of_queries->size[2]), ranks);
    };
    if (of_queries->dtype == SP_BF16 ? rank_keys(bf16()) : rank_keys(float()))
        launch(select_kernel, unsigned(rows), kThreads, 0, s, ranks);
}
