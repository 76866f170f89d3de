// Inverts a selection of blocks, by a counting sort: for each tile of keys, the entries that chose it.
#include "kernels/cuda/blocks/blocks.cuh"

namespace blocks {
namespace {

constexpr int kThreads = 256;

// The first pass counts each list's entries, and the second puts them in place, in any order. Neighbouring queries
// often choose alike, and all choose the sinks, so a warp takes one slot of 32, and those like the first share an
// atomic.
template <bool Places>
__global__ void visit_entries(Problem b, int *counts) {
    for (int64_t warp = grid_thread() / 32; warp < ceil_div(b.queries, 32) * b.slots; warp += grid_threads() / 32) {
        const int query = int(warp) / b.slots * 32 + lane_id(), entry = query * b.slots + int(warp) % b.slots;
        const Span span = query < b.queries ? b.span_of(entry) : Span{};
        const int list = span.start < span.end ? span.list : -1;
        const bool is_like_first = list == __shfl_sync(kFullWarp, list, 0);
        const unsigned alike = __ballot_sync(kFullWarp, is_like_first);
        int earlier = 0;
        if (list >= 0 && (lane_id() == 0 || !is_like_first))
            earlier = atomicAdd(counts + list, is_like_first ? __popc(alike) : 1);
        if (!Places) continue;
        const int before_first = __shfl_sync(kFullWarp, earlier, 0);
        if (is_like_first) earlier = before_first + __popc(alike & ((1u << lane_id()) - 1));
        if (query < b.queries) b.is_listed[entry] = list >= 0;
        if (list >= 0) b.entries[b.list_starts[list] + earlier] = entry;
    }
}

// One warp turns the counts into starts, and clears them.
__global__ void find_starts(Problem b, int *counts) {
    int entries = 0, jobs = 0;
    for (int list = lane_id(); list - lane_id() <= b.lists(); list += 32) {
        int count = list < b.lists() ? counts[list] : 0, own_jobs = int(ceil_div(count * b.p.group, kJobRows));
        int first_entry = entries + sum_below(count), first_job = jobs + sum_below(own_jobs);
        if (list <= b.lists()) b.list_starts[list] = first_entry, b.job_starts[list] = first_job, counts[list] = 0;
        entries += warp_sum_int(count), jobs += warp_sum_int(own_jobs);
    }
}

bool make_lists(const Problem &b, int *counts) {
    unsigned grid = grid_for(b.entry_count(), kThreads);
    return clear_memory(counts, b.lists() * sizeof *counts) &&
           launch(visit_entries<false>, grid, kThreads, 0, b, counts) && launch(find_starts, 1, 32, 0, b, counts) &&
           launch(visit_entries<true>, grid, kThreads, 0, b, counts);
}

}  // namespace

bool for_each_slab(Problem b, bool (*pass)(const Problem &, unsigned kv_heads, void *context), void *context) {
    constexpr int64_t kMostInGrid = 65535, kPartialBytes = 8 << 20;  // for each multiprocessor
    int64_t all_queries = b.p.batches * b.p.queries, query_rows = int64_t(b.slots) * b.p.group;
    int64_t most_rows = sm_count() * kPartialBytes / (b.width() * sizeof(bf16));
    int64_t slab = spi_min(spi_max(most_rows / query_rows, 1), all_queries);
    int64_t kv_heads = spi_min(spi_min(spi_max(most_rows / (slab * query_rows), 1), b.p.kv_heads), kMostInGrid);
    int64_t starts = b.lists() + 1, partial_rows = kv_heads * slab * query_rows;

    int *counts = scratch<int>(3 * starts + slab * b.slots);
    b.is_listed = scratch<bool>(slab * b.slots);
    b.partials = scratch<bf16>(partial_rows * b.width());
    b.partial_log_sums = scratch<float>(partial_rows);
    if (sp_error()) return false;
    b.list_starts = counts + starts, b.job_starts = counts + 2 * starts, b.entries = counts + 3 * starts;
    for (b.first_query = 0; b.first_query < all_queries; b.first_query += slab) {
        b.queries = spi_min(slab, all_queries - b.first_query);
        if (!make_lists(b, counts)) return false;
        for (b.first_kv_head = 0; b.first_kv_head < b.p.kv_heads; b.first_kv_head += int(kv_heads))
            if (!pass(b, unsigned(spi_min(kv_heads, b.p.kv_heads - b.first_kv_head)), context)) return false;
    }
    return true;
}

}  // namespace blocks

bool blocks_accept(const spk_sparse_problem &problem) {
    // A tile has to serve many rows, and a row's partial result has to stand for many keys.
    constexpr int64_t kLeastQueries = 64, kLeastKeys = 32, kMostListed = 1 << 20;
    const spk_heads &heads = problem.heads;
    if (!heads.v || heads.q->dtype != SP_BF16 || !hopper_code_runs() || spi_current_settings()->deterministic)
        return false;
    int64_t group = heads.q->size[1] / heads.k->size[1], key_width = heads.k->size[3], value_width = heads.v->size[3];
    return problem.key_block >= spi_max(kLeastKeys, 4 * group) && group <= UINT8_MAX &&
           heads.q->size[2] >= kLeastQueries && key_width % 8 == 0 && value_width % 8 == 0 &&
           spi_max(key_width, value_width) <= 128 && float(problem.scale) > 0 &&
           problem.index->size[2] * problem.key_block <= kMostListed &&
           heads.q->size[0] * (heads.k->size[2] + problem.key_block) < INT32_MAX;
}
