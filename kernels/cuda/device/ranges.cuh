// Key ranges, as tiles of queries see them.
#pragma once
#include "kernels/cuda/device/warp.cuh"
#include "kernels/heads.h"

__device__ __forceinline__ bool covers(spk_range range, int first_key, int count) {
    return range.start <= first_key && range.end - first_key >= count;
}

// A bit for each of the 32 keys from `first_key` on that is in the range.
__device__ __forceinline__ uint32_t bits_in(spk_range range, int first_key) {
    auto before = [&](int key) { return uint32_t((uint64_t(1) << min(max(key - first_key, 0), 32)) - 1); };
    return before(range.end) & ~before(range.start);
}

// ---- Over `count` ranges, `stride` apart. Whole warps call these, and all lanes get the same. ----

// Lanes past the end visit the last range again, so that their loads need no branches.
template <typename Visit>
__device__ __forceinline__ void share_ranges(const spk_range *ranges, int64_t stride, int64_t count, Visit visit) {
#pragma unroll 1
    for (int first = 0; first < int(count); first += 128) {
#pragma unroll
        for (int i = 0; i < 128; i += 32)
            visit(ranges[min(first + i + int(threadIdx.x % 32), int(count) - 1) * int(stride)]);
    }
}

__device__ __forceinline__ int warp_min_key(int key) { return int(~warp_max_unsigned(~unsigned(key))); }

// The least range that holds all. Its start is past its end if all are empty.
__device__ __forceinline__ spk_range hull_of(const spk_range *ranges, int64_t stride, int64_t count) {
    spk_range hull = {INT32_MAX, 0};
    share_ranges(ranges, stride, count, [&](spk_range range) { hull = spk_join_ranges(hull, range); });
    return {warp_min_key(hull.start), int(warp_max_unsigned(hull.end))};
}

// The keys that all have. Its start may be past its end.
__device__ __forceinline__ spk_range overlap_of(const spk_range *ranges, int64_t stride, int64_t count) {
    spk_range overlap = {0, INT32_MAX};
    share_ranges(ranges, stride, count, [&](spk_range range) {
        overlap = {max(overlap.start, range.start), min(overlap.end, range.end)};
    });
    return {int(warp_max_unsigned(overlap.start)), warp_min_key(overlap.end)};
}

// A bit for each of the 64 keys from `first_key` on that none has.
__device__ __forceinline__ uint64_t keys_outside(const spk_range *ranges, int64_t stride, int64_t count,
                                                 int first_key) {
    uint32_t low = 0, high = 0;
    share_ranges(ranges, stride, count, [&](spk_range range) {
        low |= bits_in(range, first_key);
        high |= bits_in({range.start - 32, range.end - 32}, first_key);
    });
    return ~(uint64_t(warp_or(high)) << 32 | warp_or(low));
}
