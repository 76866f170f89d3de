// Selection from bf16 factors on the tensor cores. Scores are computed up to three times, and never stored:
//
// 1. maxima_kernel keeps the best score of each of about 2k groups of keys. At least k keys reach the k-th best of
//    those, so it is a bound on the k-th best score, which bounds_kernel finds. About 1.4k keys reach it.
// 2. candidates_kernel lists the keys that reach the bound, as masks of 32 keys.
// 3. cut_kernel scores those keys again, and takes the exact top k. It scores all the keys of a short context, and
//    of a row whose masks overflowed.
//
// Forced keys join only in the last step: the rest of the top k is among the top k of the other keys.
#include <float.h>

#include "kernels/cuda/select/scan.cuh"

namespace {

constexpr int kGroups = 64;  // in a segment, which is every n-th tile of keys
constexpr int kWidest = 128;

struct alignas(8) KeyMask {
    int first_key;
    unsigned bits;
};

struct Problem : Factors {
    int segments = 0, most_masks = 0;
    Panel *plain = nullptr, *mixed = nullptr;
    // For each row of the slab; NULL for a short context.
    unsigned *maxima = nullptr;  // [segments, kGroups] ranks
    float *bounds = nullptr;
    KeyMask *masks = nullptr;  // [most_masks], in the memory of the maxima
    int *mask_counts = nullptr;
};

// A block takes one segment. Mixing keeps good keys that recur with some period from sharing a few groups.
template <int Chunks, bool Ranged>
__global__ void __launch_bounds__(32 * kScanWarps, Chunks == 1 ? 16 / kScanWarps : 1)
    maxima_kernel(const __grid_constant__ Problem p) {
    constexpr int kLaneGroups = kGroups / 4;
    Scan<Chunks, Ranged> scan(p);
    float best[2][kLaneGroups];
#pragma unroll
    for (int i = 0; i < 2 * kLaneGroups; i++) best[i % 2][i / 2] = -INFINITY;
    scan.walk(p.plain, p.mixed, blockIdx.z, p.segments, [&](int tile, auto whole) {
        int seen[2] = {scan.seen(tile, 0), scan.seen(tile, 1)};
        unsigned bits[2] = {scan.seen_bits(tile, 0), scan.seen_bits(tile, 1)};
        scan.each_score([&](int r, int n, float score) {
            if (whole.value || (Ranged ? bits[r] >> n & 1 : n < seen[r])) best[r][n / 2] = max(best[r][n / 2], score);
        });
    });
#pragma unroll
    for (int r = 0; r < 2; r++) {
        if (!scan.has_row(r)) continue;
        uint4 *to = reinterpret_cast<uint4 *>(p.maxima + (scan.row(r) * p.segments + blockIdx.z) * kGroups);
#pragma unroll
        for (int n = 0; n < kLaneGroups; n += 4)
            to[n + lane_id() % 4] = make_uint4(rank_of(best[r][n]), rank_of(best[r][n + 1]), rank_of(best[r][n + 2]),
                                               rank_of(best[r][n + 3]));
    }
}

// A warp takes a row.
__global__ void bounds_kernel(Problem p) {
    unsigned row = blockIdx.x * (blockDim.x / 32) + warp_id(), count = p.segments * kGroups;
    if (row >= p.slab.rows()) return;
    unsigned rank = find_cut(p.maxima + uint64_t(row) * count, count, p.s.topk).rank;
    if (lane_id() == 0) p.bounds[row] = rank == 0 ? -FLT_MAX : score_of(rank);
}

template <int Chunks, bool Ranged>
__global__ void __launch_bounds__(32 * kScanWarps, Chunks < 4 ? 16 / kScanWarps : 1)
    candidates_kernel(const __grid_constant__ Problem p) {
    Scan<Chunks, Ranged> scan(p);
    float bound[2], just_above[2];
    unsigned first_mask[2];
    int masks[2] = {}, lane_keys[2] = {};
#pragma unroll
    for (int r = 0; r < 2; r++) {
        bound[r] = scan.has_row(r) ? p.bounds[scan.row(r)] : NAN;
        just_above[r] = score_of(rank_of(bound[r]) + 1);  // NaN, after +inf
        first_mask[r] = scan.row(r) * p.most_masks;
    }
    unsigned quad = 15u << (lane_id() & 28);

    scan.walk(p.plain, p.plain, 0, 1, [&](int tile, auto whole) {
        // Bits are summed as floats, 16 in each, because the units that compare and shift are the busy ones.
        float halves[2][2] = {{0x1p23f, 0x1p23f}, {0x1p23f, 0x1p23f}};
        scan.each_score([&](int r, int n, float score) {
            if (score >= bound[r]) halves[r][n / 16] += float(1 << n % 16);
        });
#pragma unroll
        for (int r = 0; r < 2; r++) {
            unsigned bits = __byte_perm(__float_as_uint(halves[r][0]), __float_as_uint(halves[r][1]), 0x5410);
            if (!whole.value) bits &= scan.seen_bits(tile, r);
            unsigned writers = __ballot_sync(kFullWarp, bits != 0) & quad;
            int at = masks[r] + __popc(writers & lanes_below());
            if (bits && at < p.most_masks) p.masks[first_mask[r] + at] = {scan.first_key(tile), bits};
            masks[r] += __popc(writers);
            lane_keys[r] += __popc(bits);
            // Once k keys have reached the bound, a later one must beat it. So ties cannot flood the list.
            if (max(masks[r], lane_keys[r]) >= p.s.topk) bound[r] = just_above[r];
        }
    });
#pragma unroll
    for (int r = 0; r < 2; r++)
        if (scan.has_row(r) && lane_id() % 4 == 0) p.mask_counts[scan.row(r)] = masks[r];
}

// Scores listed keys for one query. Four lanes load 16 bytes each of a key's chunk, and those serve as they are for a
// left operand: the key's even pairs of factors as row g, and its odd pairs as row g + 8. The even columns of the right
// operand have the query's even pairs, and the odd columns the others, so two results add up to the score.
template <int Chunks>
class Scorer {
   public:
    __device__ Scorer(const Problem &p, int64_t batch, int64_t query)
        : keys(reinterpret_cast<const char *>(p.sk.row(batch, 0, 0) + lane_id() % 4 * 8)),
          stride(unsigned(p.sk.row_stride * sizeof(bf16))),
          columns(p.width - lane_id() % 4 * 8) {
#pragma unroll
        for (int c = 0; c < Chunks; c++) {
            uint4 part = load(p.sq.row(batch, 0, query) + lane_id() % 4 * 8, c);
            pairs[c] = lane_id() & 4 ? make_uint2(part.y, part.w) : make_uint2(part.x, part.z);
        }
    }

    // Ranks the list's keys from `first` on. It may overwrite 31 ranks past the end.
    __device__ __forceinline__ void rank(KeyList<unsigned> &list, int first) const {
        __syncwarp();
#pragma unroll 1
        for (; first < list.count; first += 32) {
            uint4 parts[4][Chunks];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                unsigned key = list.keys[min(first + 8 * i + lane_id() / 4, list.count - 1)];
#pragma unroll
                for (int c = 0; c < Chunks; c++) parts[i][c] = load(keys + uint64_t(key) * stride, c);
            }
            __syncwarp();  // keeps the compiler from putting off some loads
            float own = 0;
#pragma unroll
            for (int i = 0; i < 4; i++) {
                float sums[4] = {};
#pragma unroll
                for (int c = 0; c < Chunks; c++)
                    mma_bf16(sums, {parts[i][c].x, parts[i][c].y, parts[i][c].z, parts[i][c].w}, pairs[c].x,
                             pairs[c].y);
                if (lane_id() % 4 == i) own = sums[0] + sums[3];
            }
            list.ranks[first + lane_id() % 4 * 8 + lane_id() / 4] = rank_of(own);
        }
    }

   private:
    __device__ uint4 load(const void *row, int chunk) const {
        return 32 * chunk < columns ? static_cast<const uint4 *>(row)[4 * chunk] : uint4{};
    }

    const char *keys;
    unsigned stride;
    int columns;
    uint2 pairs[Chunks];
};

// Appends the keys of as many of the next 32 masks as leave the list within `room`. Returns how many masks that was.
__device__ __forceinline__ int append_masks(KeyList<unsigned> &list, int room, const KeyMask *masks, int count) {
    KeyMask mask = lane_id() < count ? masks[lane_id()] : KeyMask{};
    int end = __popc(mask.bits);
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
        int before = __shfl_up_sync(kFullWarp, end, step);
        if (lane_id() >= step) end += before;
    }
    end += list.count;
    bool fits = end <= room;
    for (int *to = list.keys + end; fits && mask.bits;) {
        int last = 31 - __clz(mask.bits);
        *--to = mask.first_key + last;
        mask.bits ^= 1u << last;
    }
    list.count = warp_max_unsigned(fits ? end : list.count);
    return __popc(__ballot_sync(kFullWarp, fits));
}

// Appends as many keys from `next` up to `end` as leave the list within `room`. Returns how many that was.
__device__ __forceinline__ int append_keys(KeyList<unsigned> &list, int room, int next, int end) {
    int before = list.count;
    list.count = min(room, before + end - next);
#pragma unroll 1
    for (int i = before + lane_id(); i < list.count; i += 32) list.keys[i] = next + i - before;
    return list.count - before;
}

// Compute capability 7.5 never runs this, but ptxas minds bounds that exceed its 1024 threads an SM.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr int kNarrowCutBlocks = 8;
#else
constexpr int kNarrowCutBlocks = 9;
#endif

// A warp takes a row. It fills its list, scores it and cuts it back, until no key is left: nearly always just once.
template <int Chunks, bool Ranged>
__global__ void __launch_bounds__(32 * kMostListWarps, Chunks == 1 ? kNarrowCutBlocks : 4)
    cut_kernel(const __grid_constant__ Problem p) {
    unsigned warp = warp_index();
    unsigned query = blockIdx.x * (blockDim.x / 32) + warp, row = blockIdx.y * unsigned(p.slab.queries) + query;
    if (query >= p.slab.queries) return;
    int masks = p.masks ? p.mask_counts[row] : INT32_MAX, room = int(p.s.capacity) - 32;
    Scorer<Chunks> scorer(p, p.slab.first_batch + blockIdx.y, p.slab.first_query + query);
    KeyList<unsigned> list(p.s, dynamic_shared<char>() + warp * unsigned(p.s.list_bytes<unsigned>()));
    bool all_keys = masks > p.most_masks;
    spk_range range = {0, !Ranged && all_keys ? p.s.visible(p.slab.first_query + query) : 0};
    if (Ranged) range = p.s.ranges[(p.slab.first_batch + blockIdx.y) * p.s.queries + p.slab.first_query + query];
    // Keys come in rising order: the sinks, then those of the masks or all the unforced ones, and then the recent ones.
    spk_range unforced = Ranged ? p.s.unforced(range) : range;
    int next = all_keys ? unforced.start : 0, end = all_keys ? unforced.end : masks, next_recent = unforced.end;
    for (bool first = true;; first = false, list.keep_best(p.s.topk)) {
        int scored = list.count;
        if (Ranged && first) append_keys(list, room, range.start, unforced.start);
        if (all_keys) {
            next += append_keys(list, room, next, end);
        } else {
            for (int taken = 32; taken == 32 && next < end; next += taken)
                taken = append_masks(list, room, p.masks + uint64_t(row) * p.most_masks + next, end - next);
        }
        if (Ranged && next >= end) next_recent += append_keys(list, room, next_recent, range.end);
        scorer.rank(list, scored);
        if (Ranged && p.s.sinks + p.s.recent > 0) {
            __syncwarp();
#pragma unroll 1
            for (int i = scored + lane_id(); i < list.count; i += 32)
                list.ranks[i] = p.s.with_forced(list.ranks[i], list.keys[i] - range.start, range.end - range.start);
        }
        if (next >= end && next_recent >= range.end) break;
    }
    list.write_best(p.s.topk, p.s.result(p.slab.first_batch + blockIdx.y, p.slab.first_query + query));
}

template <int Chunks, bool Ranged>
void select_in_chunks(Problem p) {
    constexpr int64_t kScratchBytes = 64 << 20;
    auto cut_rows = [&](Slab slab) {
        p.slab = slab;
        int warps = p.s.list_warps<unsigned>();
        return launch(cut_kernel<Chunks, Ranged>, dim3(unsigned(ceil_div(slab.queries, warps)), unsigned(slab.batches)),
                      32 * warps, warps * p.s.list_bytes<unsigned>(), p);
    };
    if (p.s.keys <= 2 * kTileKeys) return p.s.each_slab(p.s.largest_slab(INT32_MAX), cut_rows);

    p.segments = int(spi_min(ceil_div(2 * int64_t(p.s.topk), kGroups), ceil_div(p.s.keys, kTileKeys)));
    p.most_masks = int(spi_min(2 * int64_t(p.s.topk) + 64, ceil_div(p.s.keys, 32)));
    int64_t row_bytes = spi_max(p.segments * kGroups * sizeof *p.maxima, p.most_masks * sizeof *p.masks);
    // Whole waves of blocks, unless a row is so long that even one wave would take too much memory.
    int64_t wave = int64_t(sm_count()) * 256, waves = spi_max(kScratchBytes / (row_bytes * wave), 1);
    Slab largest = p.s.largest_slab(spi_min(waves * wave, 8 * kScratchBytes / row_bytes));
    p.maxima =
        static_cast<unsigned *>(spk_scratch(SP_CUDA, largest.rows() * (row_bytes + sizeof(float) + sizeof(int))));
    unsigned tiles = unsigned(ceil_div(p.s.keys, kTileKeys));
    p.plain = scratch<Panel>(2 * largest.batches * tiles * Chunks);
    if (!p.maxima || !p.plain) return;
    p.mixed = p.plain + largest.batches * tiles * Chunks;
    p.masks = reinterpret_cast<KeyMask *>(p.maxima);
    p.bounds = reinterpret_cast<float *>(p.maxima + largest.rows() * row_bytes / sizeof *p.maxima);
    p.mask_counts = reinterpret_cast<int *>(p.bounds + largest.rows());
    p.s.each_slab(largest, [&](Slab slab) {
        p.slab = slab;
        unsigned blocks = unsigned(ceil_div(slab.queries, kScanQueries)), batches = unsigned(slab.batches);
        size_t shared = Scan<Chunks, Ranged>::kSharedBytes;
        return (slab.first_query > 0 ||
                launch(pack_kernel, dim3(tiles, batches, Chunks), kPanelParts, 0, Factors(p), p.plain, p.mixed)) &&
               launch(maxima_kernel<Chunks, Ranged>, dim3(blocks, batches, p.segments), 32 * kScanWarps, shared, p) &&
               launch(bounds_kernel, unsigned(ceil_div(slab.rows(), 8)), 256, 0, p) &&
               launch(candidates_kernel<Chunks, Ranged>, dim3(blocks, batches), 32 * kScanWarps, shared, p) &&
               cut_rows(slab);
    });
}

template <bool Ranged>
void select_by_width(const Problem &p) {
    if (p.width <= 32) return select_in_chunks<1, Ranged>(p);
    p.width <= 64 ? select_in_chunks<2, Ranged>(p) : select_in_chunks<kWidest / 32, Ranged>(p);
}

}  // namespace

bool factor_selection_accepts(const spk_selection &s) {
    constexpr int64_t kMostKeys = 1 << 30;
    return has_bf16_tensor_cores() && !s.scores && !s.sw && s.sq->dtype == SP_BF16 && s.sq->size[2] <= kWidest &&
           has_aligned_rows(*s.sq, 8) && has_aligned_rows(*s.sk, 8) && s.sk->size[1] <= kMostKeys &&
           s.sk->stride[1] <= INT32_MAX && Selection(s).list_bytes<unsigned>() <= shared_limit();
}

void select_from_factors(const spk_selection &selection) {
    Problem p = {
        {Selection(selection), Rows<bf16>(selection.sq), Rows<bf16>(selection.sk), int(selection.sq->size[2]), {}}};
    p.s.ranges ? select_by_width<true>(p) : select_by_width<false>(p);
}
