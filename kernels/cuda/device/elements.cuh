// The dtypes as C++ types, and loads and stores of one element or a vector of them.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <math.h>
#include <stdint.h>

#include <type_traits>

#include "spool_tensor.h"

using bf16 = __nv_bfloat16;

// Calls `body` with a value of the dtype's C++ type, which decltype then names. It is one that kernels take: no f16.
template <typename Body>
auto with_float_type(sp_dtype dtype, Body body) {
    return dtype == SP_F32 ? body(float()) : dtype == SP_BF16 ? body(bf16()) : body(double());
}

// The same for floats or i64.
template <typename Body>
auto with_number_type(sp_dtype dtype, Body body) {
    return dtype == SP_I64 ? body(int64_t()) : with_float_type(dtype, body);
}

// Element i of an array whose dtype is known only at run time. This costs a branch, and saves an instantiation.
template <typename T>
__device__ __forceinline__ T load_as(const void *data, sp_dtype dtype, int64_t i) {
    switch (dtype) {
        case SP_F32: return T(static_cast<const float *>(data)[i]);
        case SP_F64: return T(static_cast<const double *>(data)[i]);
        case SP_BF16: return T(float(static_cast<const bf16 *>(data)[i]));
        case SP_I32: return T(static_cast<const int32_t *>(data)[i]);
        case SP_I64: return T(static_cast<const int64_t *>(data)[i]);
        case SP_F16: return T(float(static_cast<const __half *>(data)[i]));
        case SP_U8: return T(static_cast<const uint8_t *>(data)[i]);
        default: return T(static_cast<const uint8_t *>(data)[i] != 0);
    }
}

template <typename T>
__device__ __forceinline__ void store_as(void *data, sp_dtype dtype, int64_t i, T value) {
    switch (dtype) {
        case SP_F32: static_cast<float *>(data)[i] = float(value); break;
        case SP_F64: static_cast<double *>(data)[i] = double(value); break;
        case SP_BF16: static_cast<bf16 *>(data)[i] = bf16(float(value)); break;
        case SP_I32: static_cast<int32_t *>(data)[i] = int32_t(int64_t(value)); break;
        case SP_I64: static_cast<int64_t *>(data)[i] = int64_t(value); break;
        case SP_F16: static_cast<__half *>(data)[i] = __half(float(value)); break;
        case SP_U8: static_cast<uint8_t *>(data)[i] = uint8_t(int64_t(value)); break;
        default: static_cast<uint8_t *>(data)[i] = value != 0;
    }
}

// The type that T's arithmetic and sums use. Acc<T>(x) loads and T(x) stores, rounding to nearest even.
template <typename T>
using Acc = std::conditional_t<std::is_same_v<std::remove_cv_t<T>, bf16>, float, std::remove_cv_t<T>>;

// N elements that move as one access (or as several of 16 bytes), at an address aligned to match.
template <typename T, int N = 16 / sizeof(T)>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Vector {
    T at[N];
};

template <int N, typename T>
__device__ __forceinline__ Vector<T, N> vector_at(const T *from) {
    return *reinterpret_cast<const Vector<T, N> *>(from);
}

template <typename T, typename A, int N>
__device__ __forceinline__ void load_vector(A (&values)[N], const T *from) {
    Vector<T, N> vector = vector_at<N>(from);
#pragma unroll
    for (int i = 0; i < N; i++) values[i] = A(vector.at[i]);
}

template <typename T, typename A, int N>
__device__ __forceinline__ void store_vector(T *to, const A (&values)[N]) {
    Vector<T, N> vector;
#pragma unroll
    for (int i = 0; i < N; i++) vector.at[i] = T(values[i]);
    *reinterpret_cast<Vector<T, N> *>(to) = vector;
}

// The halves of a register that holds two bf16.
__device__ __forceinline__ float low_bf16(uint32_t pair) { return __uint_as_float(pair << 16); }
__device__ __forceinline__ float high_bf16(uint32_t pair) { return __uint_as_float(pair & 0xffff0000u); }
