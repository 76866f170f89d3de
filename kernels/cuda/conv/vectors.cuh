// How a thread reads several channels at once.
#pragma once
#include <initializer_list>

#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/launch.cuh"

// N elements as they were loaded. A Vector of bf16 may take a register for each.
template <typename T, int N>
struct Packed {
    static constexpr bool kPairs = sizeof(T) == 2 && N > 1;
    Vector<std::conditional_t<kPairs, uint32_t, T>, kPairs ? N / 2 : N> words;

    __device__ Acc<T> operator[](int i) const {
        if constexpr (kPairs) {
            return i % 2 ? high_bf16(words.at[i / 2]) : low_bf16(words.at[i / 2]);
        } else {
            return Acc<T>(words.at[i]);
        }
    }
};

template <int N, typename T>
__device__ __forceinline__ Packed<T, N> packed_at(const T *from) {
    return *reinterpret_cast<const Packed<T, N> *>(from);
}

// Zeros where the array is absent.
template <int N, typename T>
__device__ __forceinline__ Packed<T, N> packed_if(const T *array, int64_t at) {
    Packed<T, N> packed = {};
    if (array) packed = packed_at<N>(array + at);
    return packed;
}

// Calls body(element, n). n elements make 16 bytes if the channels and all arrays allow it; else, and for f64, n is 1.
template <typename Body>
void with_vectors(sp_dtype dtype, int64_t channels, std::initializer_list<const void *> arrays, Body body) {
    std::integral_constant<int, 1> one;
    if (dtype == SP_F64) return body(double(), one);
    bool wide = channels * sp_dtype_size(dtype) % 16 == 0;
    for (const void *array : arrays) wide = wide && is_aligned(array, 16);
    if (dtype == SP_F32) return wide ? body(float(), std::integral_constant<int, 4>()) : body(float(), one);
    return wide ? body(bf16(), std::integral_constant<int, 8>()) : body(bf16(), one);
}
