// Key ranges, as tiles of queries see them. Whole warps call these, and all lanes get the same.
#pragma once
#include "kernels/cuda/device/warp.cuh"
#include "kernels/heads.h"

// The least range that holds every lane's.
__device__ __forceinline__ spk_range warp_hull(spk_range hull) { return {-warp_max(-hull.start), warp_max(hull.end)}; }

// The same for `count` ranges, `stride` apart. Its start is past its end if all are empty.
__device__ __forceinline__ spk_range hull_of(const spk_range *ranges, int64_t stride, int64_t count) {
    spk_range hull = {INT32_MAX, 0};
    for (int64_t i = threadIdx.x % 32; i < count; i += 32) hull = spk_join_ranges(hull, ranges[i * stride]);
    return warp_hull(hull);
}
