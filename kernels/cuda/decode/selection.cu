// Selection for one query from the factors of one head: many blocks rank the keys, and one takes the best.
#include "kernels/cuda/decode/decode.cuh"
#include "kernels/cuda/device/early_launch.cuh"
#include "kernels/cuda/select/digits.cuh"

namespace {

constexpr int kRankThreads = 256, kKeyLanes = 16, kPickThreads = 512, kHeldRanks = 4,
              kMostKeys = kPickThreads * kHeldRanks;

// Keys out of range get the rank 0, whatever they hold.
template <typename T>
__global__ void __launch_bounds__(kRankThreads)
    rank_kernel(Selection s, Rows<T> sq, Rows<T> sk, int width, unsigned *ranks) {
    constexpr int kWidth = 16 / sizeof(T);
    const int batch = blockIdx.y, key = int(grid_thread() / kKeyLanes), lane = threadIdx.x % kKeyLanes;
    const T *query = sq.row(batch, 0, 0), *row = sk.row(batch, 0, min(key, s.keys - 1));
    if (lane == 0) prefetch_to_l2(row, width * sizeof(T));
    await_earlier_kernels();

    const spk_range range = s.ranges ? s.ranges[batch] : spk_range{0, s.keys};
    float dot = 0;
#pragma unroll 1
    for (int feature = lane * kWidth; feature < width; feature += kKeyLanes * kWidth) {
        const Vector<T> q = vector_at<kWidth>(query + feature), k = vector_at<kWidth>(row + feature);
#pragma unroll
        for (int i = 0; i < kWidth; i++) dot += float(q.at[i]) * float(k.at[i]);
    }
    const unsigned rank = s.with_forced(rank_of(warp_sum(dot, kKeyLanes)), key - range.start, range.end - range.start);
    if (lane == 0 && key < s.keys) ranks[batch * s.keys + key] = key >= range.start && key < range.end ? rank : 0;
}

template <int Held>
__global__ void __launch_bounds__(kPickThreads) pick_kernel(Selection s, const unsigned *ranks) {
    const int first = warp_id() * Held * 32 + lane_id();
    int *row = s.result(blockIdx.x, 0);
    await_earlier_kernels();

    unsigned held[Held];
#pragma unroll
    for (int i = 0; i < Held; i++) held[i] = first + 32 * i < s.keys ? ranks[blockIdx.x * s.keys + first + 32 * i] : 0;
    auto each_rank = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < Held; i++) visit(held[i], first + 32 * i);
    };
    const int taken = DigitSelection<kPickThreads>::take_best(s.topk, each_rank, [&](int n, int key) { row[n] = key; });
#pragma unroll 1
    for (int i = taken + threadIdx.x; i < s.topk; i += kPickThreads) row[i] = -1;
}

}  // namespace

bool decoding_accepts(const spk_selection &s) {
    if (s.scores || s.sw || s.sq->size[1] != 1 || s.sq->dtype == SP_F64) return false;
    const int vector = int(16 / sp_dtype_size(s.sk->dtype));
    return s.sq->size[0] <= sm_count() && s.sk->size[1] <= kMostKeys && s.sk->size[2] <= SPK_MAX_HEAD_WIDTH &&
           has_aligned_rows(*s.sq, vector) && has_aligned_rows(*s.sk, vector);
}

void decode_selection(const spk_selection &selection) {
    const Selection s(selection);
    unsigned *ranks = scratch<unsigned>(s.batches * s.keys);
    auto rank_as = [&](auto element) {
        using T = decltype(element);
        return launch_early(
            rank_kernel<T>, dim3(unsigned(ceil_div(s.keys * kKeyLanes, kRankThreads)), unsigned(s.batches)),
            kRankThreads, s, Rows<T>(selection.sq), Rows<T>(selection.sk), int(selection.sk->size[2]), ranks);
    };
    if (ranks && (selection.sk->dtype == SP_F32 ? rank_as(float()) : rank_as(bf16())))
        launch_early(s.keys <= kMostKeys / 2 ? pick_kernel<kHeldRanks / 2> : pick_kernel<kHeldRanks>,
                     unsigned(s.batches), kPickThreads, s, ranks);
}
