// Stands in for CUB's radix sort of pairs. The result is left in either buffer, as CUB may leave it.
#pragma once
#include <cuda_runtime.h>

#include <algorithm>
#include <utility>
#include <vector>

namespace cub {

template <typename T>
struct DoubleBuffer {
    T *d_buffers[2];
    int selector = 0;

    DoubleBuffer(T *current, T *alternate) : d_buffers{current, alternate} {}
    T *Current() { return d_buffers[selector]; }
};

struct DeviceRadixSort {
    template <typename Key, typename Value>
    static void sort_pairs(Key *keys, Value *values, int64_t count, Key *to_keys, Value *to_values) {
        std::vector<std::pair<Key, Value>> pairs(count);
        for (int64_t i = 0; i < count; i++) pairs[i] = {keys[i], std::exchange(values[i], Value())};
        std::stable_sort(pairs.begin(), pairs.end(), [](auto a, auto b) { return a.first < b.first; });
        for (int64_t i = 0; i < count; i++) to_keys[i] = pairs[i].first, to_values[i] = pairs[i].second;
    }

    template <typename Key, typename Value>
    static cudaError_t SortPairs(void *workspace, size_t &bytes, DoubleBuffer<Key> &keys, DoubleBuffer<Value> &values,
                                 int64_t count, int begin_bit, int end_bit, cudaStream_t stream) {
        if (begin_bit != 0 || end_bit != 8 * sizeof(Key) || (workspace && bytes < 1000)) return cudaErrorInvalidValue;
        bytes = 1000;
        if (!workspace) return cudaSuccess;
        Key *from_keys = keys.Current();
        Value *from_values = values.Current();
        keys.selector ^= count % 2, values.selector ^= count % 2;
        cudaLaunchConfig_t config = {1, 1, 0, stream, nullptr, 0};
        return cudaLaunchKernelEx(&config, sort_pairs<Key, Value>, from_keys, from_values, count, keys.Current(),
                                  values.Current());
    }
};

}  // namespace cub
