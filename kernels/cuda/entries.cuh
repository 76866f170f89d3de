// An element's key above its position, in one unsigned number. Entries rise in the order of a stable sort, and no two
// of a row are equal, so kernels need no rule for ties.
#pragma once
#include "kernels/cuda/device/elements.cuh"
#include "kernels/sort.h"

// Rows of 32-bit keys must be no longer than this, so that no entry has all bits set.
constexpr int64_t kLongestRow = UINT32_MAX;

template <typename T>
using KeyOf = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
template <typename T>
using EntryOf = std::conditional_t<sizeof(T) == 8, __uint128_t, uint64_t>;

template <typename T>
__device__ __forceinline__ KeyOf<T> key_of(T x, bool descending) {
    KeyOf<T> flip = descending ? ~KeyOf<T>(0) : 0;
    if constexpr (sizeof(T) < 8) {
        return spk_key_of_f32(float(x)) ^ flip;
    } else {
        return (std::is_integral_v<T> ? spk_key_of_i64(int64_t(x)) : spk_key_of_f64(double(x))) ^ flip;
    }
}

template <typename Entry, typename Key>
__device__ __forceinline__ Entry make_entry(Key key, int64_t position) {
    using Half = std::conditional_t<sizeof(Entry) == 16, uint64_t, uint32_t>;
    return Entry(key) << 8 * sizeof(Half) | Half(position);
}

__device__ __forceinline__ int64_t position_of(uint64_t entry) { return uint32_t(entry); }
__device__ __forceinline__ int64_t position_of(__uint128_t entry) { return int64_t(entry); }
