// The exact top k of one long row, by a whole block: a radix selection, from histograms of the ranks' digits.
//
// `each_rank(visit)` calls visit(rank, place) for the thread's share of the row. Warps have consecutive stretches,
// which their lanes walk side by side and in step, with a rank of 0 past the end.
#pragma once
#include "kernels/cuda/select/select.cuh"

template <int Threads>
class DigitSelection {
    static constexpr int kDigitBits = 11, kDigits = 1 << kDigitBits, kOwnDigits = kDigits / Threads;

    // The digit of the k-th best rank, how many ranks have it, and how many of those are wanted.
    struct Found {
        int digit, count, wanted;
    };
    struct Shared {
        int histogram[kDigits];  // from the highest digit down
        int2 of_warp[Threads / 32];
        Found found;
    };
    __device__ static Shared &shared() {
        __shared__ Shared memory;
        return memory;
    }

    // Adds up a pair of counts of each warp: over the warps before this one, and over all.
    __device__ __forceinline__ static void sum_warps(int2 own, int2 &before, int2 &all) {
        if (lane_id() == 0) shared().of_warp[warp_id()] = own;
        __syncthreads();
        int2 other = lane_id() < Threads / 32 ? shared().of_warp[lane_id()] : make_int2(0, 0);
        bool is_before = lane_id() < warp_id();
        before = make_int2(warp_sum_int(is_before ? other.x : 0), warp_sum_int(is_before ? other.y : 0));
        all = make_int2(warp_sum_int(other.x), warp_sum_int(other.y));
    }

    // Reads the histogram, and clears it. The count is 0 if it has fewer ranks than are wanted.
    __device__ __forceinline__ static Found find_digit(int wanted) {
        int counts[kOwnDigits], own = 0;
        __syncthreads();
#pragma unroll
        for (int i = 0; i < kOwnDigits; i++) {
            own += counts[i] = shared().histogram[threadIdx.x * kOwnDigits + i];
            shared().histogram[threadIdx.x * kOwnDigits + i] = 0;
        }
        int2 before, all;
        sum_warps(make_int2(warp_sum_int(own), 0), before, all);
        int left = wanted - before.x - sum_below(own);
#pragma unroll
        for (int i = 0; i < kOwnDigits; left -= counts[i++])
            if (left > 0 && left <= counts[i])
                shared().found = {int(kDigits - 1 - threadIdx.x * kOwnDigits - i), counts[i], left};
        __syncthreads();
        return all.x < wanted ? Found{} : shared().found;
    }

    template <typename EachRank>
    __device__ __forceinline__ static Cut<unsigned> find_cut(int k, EachRank each_rank) {
#pragma unroll
        for (int i = 0; i < kOwnDigits; i++) shared().histogram[threadIdx.x * kOwnDigits + i] = 0;
        __syncthreads();
        Cut<unsigned> cut = {0, k};
#pragma unroll
        for (int known = 0; known < 32; known += kDigitBits) {
            int shift = max(32 - kDigitBits - known, 0);
            each_rank([&](unsigned rank, int) {
                if (known ? (rank ^ cut.rank) >> (32 - known) == 0 : rank != 0)
                    atomicAdd(&shared().histogram[~rank >> shift & (kDigits - 1)], 1);
            });
            Found found = find_digit(cut.ties);
            if (found.count == 0) return {0, 0};
            cut = {cut.rank | unsigned(found.digit) << shift, found.wanted};
            if (found.count == found.wanted) return {cut.rank - 1, 0};  // the lower digits decide nothing
        }
        return cut;
    }

   public:
    // Calls put(n, place) for the n-th of the best k ranks, in the order of their places. Returns how many there were.
    template <typename EachRank, typename Put>
    __device__ __forceinline__ static int take_best(int k, EachRank each_rank, Put put) {
        Cut<unsigned> cut = find_cut(k, each_rank);
        int2 own = make_int2(0, 0), before, all;  // the ranks above the cut, and those at it
        each_rank([&](unsigned rank, int) { own.x += rank > cut.rank; });
        if (cut.ties) each_rank([&](unsigned rank, int) { own.y += rank == cut.rank; });
        sum_warps(make_int2(warp_sum_int(own.x), warp_sum_int(own.y)), before, all);

        int taken = before.x + min(before.y, cut.ties), ties_left = cut.ties - before.y;
        auto take = [&](bool wanted, int place) {
            unsigned takers = __ballot_sync(kFullWarp, wanted);
            if (wanted) put(taken + __popc(takers & lanes_below()), place);
            taken += __popc(takers);
        };
        if (ties_left <= 0) {
            each_rank([&](unsigned rank, int place) { take(rank > cut.rank, place); });
        } else {
            each_rank([&](unsigned rank, int place) {
                unsigned ties = __ballot_sync(kFullWarp, rank == cut.rank);
                take(rank > cut.rank || (rank == cut.rank && __popc(ties & lanes_below()) < ties_left), place);
                ties_left -= __popc(ties);
            });
        }
        __syncthreads();
        return all.x + cut.ties;
    }

    // The same for rank_at(0 .. count - 1). A lane's first ranks stay in registers; the rest are read in every pass.
    template <typename RankAt, typename Put>
    __device__ __forceinline__ static int take_best_of(int count, int k, RankAt rank_at, Put put) {
        constexpr int kHeld = 16;
        if (count == 0) return 0;
        int turns = (count + Threads - 1) / Threads, first = warp_id() * turns * 32 + lane_id();
        auto rank_in = [&](int turn) {
            unsigned rank = rank_at(min(first + 32 * turn, count - 1));
            return first + 32 * turn < count ? rank : 0;
        };
        unsigned held[kHeld];
#pragma unroll
        for (int turn = 0; turn < kHeld; turn++) held[turn] = rank_in(turn);
        auto each_rank = [&](auto visit) {
#pragma unroll
            for (int turn = 0; turn < kHeld; turn++)
                if (turn < turns) visit(held[turn], first + 32 * turn);
#pragma unroll 4
            for (int turn = kHeld; turn < turns; turn++) visit(rank_in(turn), first + 32 * turn);
        };
        return take_best(k, each_rank, put);
    }
};
