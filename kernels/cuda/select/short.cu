// Selection from bf16 factors in a short context. A warp scores 16 queries against all keys, and the four lanes that
// hold a query's scores find its cut between them.
#include "kernels/cuda/device/ranges.cuh"
#include "kernels/cuda/select/select.cuh"
#include "kernels/cuda/sparse/masked.cuh"

namespace {

constexpr int kWarps = 4, kListBytes = 16 * kMostMaskedKeys;  // topk is below the number of keys

// A lane has four of every 16 keys of its row. Those that it does not see score -inf.
template <int Tiles>
struct RowScores {
    float of[4 * Tiles];

    // Counted in floats, because the units that compare and add integers are the busy ones.
    __device__ float reaching(float bound) const {
        float counts[2] = {};
#pragma unroll
        for (int i = 0; i < 4 * Tiles; i++) counts[i % 2] += of[i] >= bound ? 1.0f : 0.0f;
        return warp_sum(counts[0] + counts[1], 4);
    }

    // Lane i of the four gets a bit for each of the keys 32 i .. 32 i + 31 whose score passes the test.
    template <typename Test>
    __device__ unsigned keys_that(Test test) const {
        unsigned own = 0;
#pragma unroll
        for (int word = 0; word < Tiles / 2; word++) {
            unsigned bits = 0;
#pragma unroll
            for (int i = 0; i < 8; i++)
                if (test(of[8 * word + i])) bits |= 1u << (i / 2 * 8 + i % 2);
            bits = warp_sum(bits << lane_id() % 4 * 2, 4);
            if (lane_id() % 4 == word) own = bits;
        }
        return own;
    }
};

// The bits that the lanes before this one, among its four, have set.
__device__ __forceinline__ int count_before(unsigned bits) {
    int before = 0;
#pragma unroll
    for (int i = 0; i < 3; i++) {
        int count = __shfl_sync(kFullWarp, __popc(bits), i, 4);
        if (i < lane_id() % 4) before += count;
    }
    return before;
}

template <int Tiles, bool Ranged>
__global__ void __launch_bounds__(32 * kWarps) select_kernel(Selection s, Rows<bf16> sq, Rows<bf16> sk, int width) {
    int64_t batch = blockIdx.x, first = (int64_t(blockIdx.y) * blockDim.x + threadIdx.x) / 32 * 16;
    int count = int(min(s.queries - first, int64_t(16)));
    bf16 *memory = dynamic_shared<bf16>();
    Tile keys = Tile::take(memory, 16 * Tiles, width),
         queries = Tile::take(memory, 16 * kWarps, width).from(16 * warp_id());
    int8_t *lists = reinterpret_cast<int8_t *>(memory) + warp_id() * kListBytes;  // [16, topk]
    start_context(keys, sk.row(batch, 0, 0), sk.row_stride, width, s.keys, Tiles);
    start_narrow_rows(queries, sq.row(batch, 0, first), sq.row_stride, width, count);
    cp_async_commit();
    for (int i = lane_id(); i < 4 * s.topk; i += 32) reinterpret_cast<int *>(lists)[i] = -1;
    cp_async_wait<0>();
    __syncthreads();

    Fragment scores[Tiles];
    dot_rows(scores, queries, keys, width);
    RowScores<Tiles> rows[2];
    spk_range ranges[2] = {};
    for (int r = 0; r < 2; r++) {
        int64_t query = first + Fragment::row(r);
        if (Fragment::row(r) < count) ranges[r] = Ranged ? s.range(batch, query) : spk_range{0, s.visible(query)};
    }
    auto keep_within = [&](spk_range first_row, spk_range second_row) {
        each_of(scores, [&](float score, int tile, int r, int c) {
            int key = 16 * tile + Fragment::column(c);
            spk_range range = r ? second_row : first_row;
            rows[r].of[4 * tile + c] = (!Ranged || key >= range.start) && key < range.end ? score : -INFINITY;
        });
    };
    keep_within(ranges[0], ranges[1]);

    // Forced keys are taken first, and the others compete for the places that are left.
    unsigned forced[2] = {};
    int places[2] = {s.topk, s.topk};
    if (Ranged && s.sinks + s.recent > 0) {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            forced[r] = rows[r].keys_that([](float score) { return score > -INFINITY; }) &
                        ~bits_in(s.unforced(ranges[r]), lane_id() % 4 * 32);
            places[r] -= warp_sum(__popc(forced[r]), 4);
        }
        keep_within(s.unforced(ranges[0]), s.unforced(ranges[1]));
    }

    // The cut is the highest rank that as many keys reach. It is found bit by bit, until just that many do. The ranks
    // below that of -FLT_MAX which it tries are NaNs, so it stays 0 if fewer keys can be taken.
    unsigned cut[2] = {};
    bool settled[2] = {ranges[0].end - ranges[0].start <= s.topk, ranges[1].end - ranges[1].start <= s.topk};
    for (unsigned bit = 1u << 31; bit && __ballot_sync(kFullWarp, !settled[0] || !settled[1]); bit >>= 1) {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float reach = rows[r].reaching(score_of(cut[r] | bit));
            if (reach >= float(places[r])) cut[r] |= bit;
            settled[r] |= reach == float(places[r]);
        }
    }

#pragma unroll
    for (int r = 0; r < 2; r++) {
        float least = cut[r] ? score_of(cut[r]) : -INFINITY;
        unsigned taken = rows[r].keys_that([&](float score) { return score > least; });
        unsigned ties = rows[r].keys_that([&](float score) { return cut[r] && score == least; });
        int room = places[r] - warp_sum(__popc(taken), 4) - count_before(ties);
        while (ties && __popc(ties) > room) ties ^= 1u << (31 - __clz(ties));
        taken |= ties | forced[r];
        int8_t *to = lists + Fragment::row(r) * s.topk + count_before(taken);
        for (; taken; taken &= taken - 1) *to++ = int8_t(lane_id() % 4 * 32 + __ffs(taken) - 1);
    }
    __syncwarp();
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): -1 pads
    for (int i = lane_id(); i < count * s.topk; i += 32) s.result(batch, first)[i] = lists[i];
}

}  // namespace

bool short_selection_accepts(const spk_selection &s) {
    return factor_selection_accepts(s) && is_short_context(s.sq->size[1], s.sk->size[1], 0, true) &&
           s.sq->size[2] <= kMostMaskedWidth && s.sq->size[0] <= INT32_MAX;
}

void select_in_short_context(const spk_selection &selection) {
    Selection s(selection);
    int64_t query_tiles = ceil_div(s.queries, 16), blocks = ceil_div(query_tiles, kWarps);
    int width = int(selection.sq->size[2]);
    with_key_tiles(s.keys, [&](auto tiles) {
        launch(s.ranges ? select_kernel<tiles(), true> : select_kernel<tiles(), false>,
               dim3(unsigned(s.batches), unsigned(blocks)), 32 * unsigned(ceil_div(query_tiles, blocks)),
               Tile::bytes(16 * (tiles() + kWarps), width) + kWarps * kListBytes, s, Rows<bf16>(selection.sq),
               Rows<bf16>(selection.sk), width);
    });
}
