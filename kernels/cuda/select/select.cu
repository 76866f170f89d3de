// Selection from scores, and from factors that the tensor cores cannot take, by way of their scores for a bounded
// number of rows at a time.
#include "kernels/cuda/select/select.cuh"

#include "kernels/cuda/decode/decode.cuh"
#include "kernels/cuda/device/ranges.cuh"

namespace {

// A warp takes a row, lists the keys that beat the best k so far, and cuts the list back when it fills. `scores` starts
// at the slab's first row. Lists are in shared memory unless `global_lists` is given.
template <typename T, bool Ranged, typename R = Rank<Acc<T>>>
__global__ void __launch_bounds__(32 * kMostListWarps)
    select_kernel(Selection s, Slab slab, Rows<T> scores, char *global_lists) {
    constexpr int kLoads = 16;
    for (int64_t i = grid_thread() / 32; i < slab.rows(); i += grid_threads() / 32) {
        int64_t batch = i / slab.queries, query = i % slab.queries, visible = s.visible(slab.first_query + query);
        int start = 0;
        if constexpr (Ranged) {
            spk_range range = s.ranges[(slab.first_batch + batch) * s.queries + slab.first_query + query];
            start = range.start, visible = range.end - range.start;
        }
        const T *row = scores.row(batch, 0, query) + start;
        auto with_forced = [&](R rank, int64_t place) { return Ranged ? s.with_forced(rank, place, visible) : rank; };
        auto rank_at = [&](int64_t place) { return with_forced(rank_of(Acc<T>(row[place])), place); };
        KeyList<R> list(s, global_lists ? global_lists + grid_thread() / 32 * s.list_bytes<R>()
                                        : dynamic_shared<char>() + warp_id() * s.list_bytes<R>());
        R floor = 0;
        // Scores that rise with the index would fill the list again and again, so the last keys first give a bound.
        if (visible > 4 * s.capacity) {
            for (int n = lane_id(); n < s.capacity; n += 32) list.ranks[n] = rank_at(visible - s.capacity + n);
            __syncwarp();
            floor = max(find_cut(list.ranks, int(s.capacity), s.topk).rank, R(1)) - 1;
            __syncwarp();
        }
        for (int64_t first = 0; first < visible; first += 32 * kLoads) {
            int left = int(min(visible - first, int64_t(32) * kLoads)) - lane_id();
            unsigned wanted = 0;  // a bit for each load
#pragma unroll
            for (int n = 0; n < kLoads; n++) {
                int64_t place = first + lane_id() + 32 * n;
                R rank = rank_of(32 * n < left ? Acc<T>(row[place]) : -INFINITY);
                wanted |= unsigned(with_forced(rank, place) > floor) << n;
            }
            for (unsigned loads = warp_or(wanted); loads; loads &= loads - 1) {
                int n = __ffs(loads) - 1, key = int(first + lane_id() + 32 * n);
                unsigned takers = __ballot_sync(kFullWarp, wanted >> n & 1);
                int at = list.count + __popc(takers & lanes_below());
                if (wanted >> n & 1) list.keys[at] = start + key, list.ranks[at] = rank_at(key);
                list.count += __popc(takers);
                if (list.count + 32 > s.capacity) floor = max(floor, list.keep_best(s.topk));
            }
        }
        list.write_best(s.topk, s.result(slab.first_batch + batch, slab.first_query + query));
    }
}

constexpr int kTile = kScoreTile, kDepth = 16, kScoreThreads = 128;

// The factors. With several heads, `sq` is [B, Nq, J, S].
template <typename T>
struct Factors {
    Rows<T> sq, sk;
    Rows<Acc<T>> sw;
    int64_t width, heads;
};

// A block takes 64 queries by 64 keys, and a thread 8 by 4 of them.
template <typename T, bool Heads, typename A = Acc<T>>
__global__ void __launch_bounds__(kScoreThreads) score_kernel(Selection s, Slab slab, Factors<T> f, Rows<A> scores) {
    __shared__ __align__(16) A queries[kDepth][kTile + 4], keys[kDepth][kTile + 4];
    int64_t batch = slab.first_batch + blockIdx.z, first_query = blockIdx.y * kTile,
            first_key = int64_t(blockIdx.x) * kTile;
    int64_t query = slab.first_query + first_query, count = min(slab.queries - first_query, int64_t(kTile));
    spk_range seen =
        s.ranges ? hull_of(s.ranges + batch * s.queries + query, 1, count) : spk_range{0, s.visible(query + kTile - 1)};
    if (first_key >= seen.end || first_key + kTile <= seen.start) return;
    int own_query = threadIdx.x / 16 * 8, own_key = threadIdx.x % 16 * 4;
    const T *key_rows = f.sk.row(batch, 0, first_key);
    int64_t query_stride = Heads ? f.sq.head_stride : f.sq.row_stride;
    A totals[8][4] = {};
    for (int64_t head = 0; head < (Heads ? f.heads : 1); head++) {
        const T *query_rows = Heads ? f.sq.row(batch, query, head) : f.sq.row(batch, 0, query);
        A sums[8][4] = {};
        for (int64_t first = 0; first < f.width; first += kDepth) {
            __syncthreads();
#pragma unroll
            for (int i = 0; i < kTile * kDepth; i += kScoreThreads) {
                int row = (i + threadIdx.x) / kDepth, depth = threadIdx.x % kDepth;
                int64_t at = first + depth;
                queries[depth][row] = at < f.width && row < count ? A(query_rows[row * query_stride + at]) : A(0);
                keys[depth][row] =
                    at < f.width && first_key + row < s.keys ? A(key_rows[row * f.sk.row_stride + at]) : A(0);
            }
            __syncthreads();
#pragma unroll
            for (int depth = 0; depth < kDepth; depth++) {
                A of_queries[8], of_keys[4];
                load_vector(of_queries, &queries[depth][own_query]);
                load_vector(of_keys, &keys[depth][own_key]);
#pragma unroll
                for (int i = 0; i < 32; i++) sums[i / 4][i % 4] += of_queries[i / 4] * of_keys[i % 4];
            }
        }
#pragma unroll
        for (int i = 0; i < 8; i++) {
            A weight = Heads && own_query + i < count ? f.sw.row(batch, 0, query + own_query + i)[head] : A(0);
#pragma unroll
            for (int j = 0; j < 4; j++)
                totals[i][j] = Heads ? totals[i][j] + weight * (sums[i][j] < 0 ? A(0) : sums[i][j]) : sums[i][j];
        }
    }
#pragma unroll
    for (int i = 0; i < 8; i++)
        if (own_query + i < count)
            store_vector(scores.row(blockIdx.z, 0, first_query + own_query + i) + first_key + own_key, totals[i]);
}

template <typename T, typename A = Acc<T>>
void select_as(const spk_selection &selection) {
    constexpr int64_t kScratchBytes = 256 << 20;
    Selection s(selection);
    int warps = s.list_warps<Rank<A>>();
    size_t list_bytes = s.list_bytes<Rank<A>>();
    bool in_shared = list_bytes <= shared_limit();
    int blocks_per_sm = in_shared ? 256 : 2;
    char *lists = in_shared ? nullptr : scratch<char>(grid_for(s.batches * s.queries, 1, blocks_per_sm) * list_bytes);
    if (!in_shared && !lists) return;
    auto select_rows = [&](auto kernel, Slab slab, auto scores) {
        return launch(kernel, grid_for(slab.rows(), warps, blocks_per_sm), 32 * warps,
                      in_shared ? warps * list_bytes : 0, s, slab, scores, lists);
    };
    if (selection.scores) {
        select_rows(s.ranges ? select_kernel<T, true> : select_kernel<T, false>, {0, s.batches, 0, s.queries},
                    Rows<T>(selection.scores));
        return;
    }
    Rows<A> scores;
    scores.row_stride = round_up(s.keys, kTile);
    Slab largest = s.largest_slab(kScratchBytes / (scores.row_stride * sizeof(A)));
    scores.batch_stride = largest.queries * scores.row_stride;
    scores.data = scratch<A>(largest.batches * scores.batch_stride);
    if (!scores.data) return;
    Factors<T> factors = {Rows<T>(selection.sq), Rows<T>(selection.sk), Rows<A>(selection.sw), selection.sk->size[2],
                          selection.sw ? selection.sw->size[2] : 0};
    s.each_slab(largest, [&](Slab slab) {
        dim3 grid(unsigned(scores.row_stride / kTile), unsigned(ceil_div(slab.queries, kTile)), unsigned(slab.batches));
        auto score = [&] {
            if constexpr (std::is_same_v<T, bf16>)
                if (head_scores_accept(selection)) return score_heads(selection, slab, scores);
            return launch(selection.sw ? score_kernel<T, true> : score_kernel<T, false>, grid, kScoreThreads, 0, s,
                          slab, factors, scores);
        };
        if (!score()) return false;
        if constexpr (std::is_same_v<A, float>)
            if (row_selection_accepts(s)) return select_from_rows(s, slab, scores);
        return select_rows(s.ranges ? select_kernel<A, true> : select_kernel<A, false>, slab, scores);
    });
}

void select_keys(const spk_selection *selection) {
    if (spi_view_numel(selection->index) == 0) return;
    if (decoding_accepts(*selection)) return decode_selection(*selection);
    if (short_selection_accepts(*selection)) return select_in_short_context(*selection);
    if (long_selection_accepts(*selection)) return select_in_long_context(*selection);
    if (factor_selection_accepts(*selection)) return select_from_factors(*selection);
    with_float_type((selection->scores ? selection->scores : selection->sq)->dtype,
                    [&](auto x) { select_as<decltype(x)>(*selection); });
}

template <typename Int>
__global__ void check_keys_kernel(const Int *given, int *index, int64_t count, int64_t keys, spi_device_state *state) {
#pragma unroll 4
    for (int64_t at = grid_thread(); at < count; at += grid_threads()) {
        Int key = __ldg(given + at);
        bool good = key >= -1 && key < keys;
        if (!good) report_bad_index(state, key, keys);
        index[at] = good ? int(key) : -1;
    }
}

void check_keys(const spi_view *given, int64_t keys, const spi_view *index, spi_memory state) {
    auto check = [&](auto element) {
        using Int = decltype(element);
        int64_t count = spi_view_numel(index);
        launch(check_keys_kernel<Int>, grid_for(count, 1024), 256, 0, static_cast<const Int *>(spk_data(given)),
               static_cast<int *>(spk_data(index)), count, keys, static_cast<spi_device_state *>(spi_address(state)));
    };
    given->dtype == SP_I32 ? check(int32_t()) : check(int64_t());
}

}  // namespace

const spk_select_kernels spk_select_cuda = {select_keys, check_keys};
