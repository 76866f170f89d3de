// What all CUDA kernels share: launches, device limits, dtypes, vector access, and warp and block reductions.
#pragma once
#include <cuda_bf16.h>
#include <cuda_runtime.h>
#include <math.h>
#include <stdint.h>

#include <type_traits>

#include "kernels/cuda/table.h"
#include "tensor/drivers/cuda.h"

using bf16 = __nv_bfloat16;
constexpr unsigned kFullWarp = 0xffffffffu;

__host__ __device__ constexpr int64_t ceil_div(int64_t n, int64_t step) { return (n + step - 1) / step; }
__host__ __device__ constexpr int64_t round_up(int64_t n, int64_t step) { return ceil_div(n, step) * step; }
__host__ __device__ inline bool is_aligned(const void *pointer, size_t bytes) {
    return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

// Whether a view with a last stride of 1 can be read n elements at a time.
inline bool has_aligned_rows(const spi_view &view, int n) {
    bool aligned =
        view.size[view.ndim - 1] % n == 0 && is_aligned(spi_address(view.memory), n * sp_dtype_size(view.dtype));
    for (int d = 0; d + 1 < view.ndim; d++) aligned = aligned && (view.size[d] == 1 || view.stride[d] % n == 0);
    return aligned;
}

// The first power of two that reaches n, or `most`.
inline unsigned power_of_two_for(int64_t n, unsigned most) {
    unsigned power = 1;
    while (power < n && power < most) power *= 2;
    return power;
}

// Divides numbers below 2^63 by a multiplication and a shift (Granlund and Montgomery, 1994).
struct Divisor {
    int64_t value;
    uint64_t magic;
    int shift;

    Divisor() = default;
    explicit Divisor(int64_t divisor) : value(divisor > 1 ? divisor : 1) {
        shift = value == 1 ? 0 : 64 - __builtin_clzll(value - 1);
        magic = uint64_t((__uint128_t((uint64_t(1) << shift) - value) << 64) / value) + 1;
    }
    // Returns n % value, and leaves n / value in n.
    __device__ int64_t split(int64_t &n) const {
        int64_t whole = n;
        n = (__umul64hi(n, magic) + n) >> shift;
        return whole - n * value;
    }
};

// ---- Launching ----

template <cudaDeviceAttr Attribute>
int device_attribute() {
    static thread_local int value;
    int device = 0;
    if (!value && cudaGetDevice(&device) == cudaSuccess) cudaDeviceGetAttribute(&value, Attribute, device);
    return value;
}

inline int sm_count() { return device_attribute<cudaDevAttrMultiProcessorCount>(); }
// The most shared memory that a block can have, static and dynamic together.
inline size_t shared_limit() { return device_attribute<cudaDevAttrMaxSharedMemoryPerBlockOptin>(); }

// Lets a kernel use all of shared_limit(), and not only the first 48 KB.
inline bool raise_shared_limit(const void *kernel) {
    static thread_local const void *raised[251];  // a collision only repeats the calls below
    const void *&slot = raised[reinterpret_cast<uintptr_t>(kernel) % 251];
    if (slot == kernel) return true;
    cudaFuncAttributes attributes;
    if (!cuda_ok(cudaFuncGetAttributes(&attributes, kernel), "kernel launch")) return false;
    int bytes = static_cast<int>(shared_limit() - attributes.sharedSizeBytes);
    if (!cuda_ok(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes), "kernel launch"))
        return false;
    slot = kernel;
    return true;
}

// Queues a kernel on the thread's stream. An empty grid does nothing. A failure sets the thread's error.
template <typename... Params, typename... Args>
bool launch(void (*kernel)(Params...), dim3 grid, dim3 block, size_t shared_bytes, Args... args) {
    if (grid.x == 0 || grid.y == 0 || grid.z == 0) return true;
    if (shared_bytes > 0 && !raise_shared_limit(reinterpret_cast<const void *>(kernel))) return false;
    cudaLaunchConfig_t config = {grid, block, shared_bytes, static_cast<cudaStream_t>(sp_stream()), nullptr, 0};
    return cuda_ok(cudaLaunchKernelEx(&config, kernel, args...), "kernel launch");
}

// A grid for `items` at `per_block` each, up to `blocks_per_sm` on every SM. The kernel strides over the rest.
inline unsigned grid_for(int64_t items, int64_t per_block, int blocks_per_sm = 64) {
    int64_t wanted = ceil_div(items, per_block), most = int64_t(sm_count()) * blocks_per_sm;
    return static_cast<unsigned>(wanted < most ? wanted : most);
}

__device__ __forceinline__ int64_t grid_thread() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ __forceinline__ int64_t grid_threads() { return int64_t(gridDim.x) * blockDim.x; }

// Device memory until the end of the op; NULL, with an error, on failure.
template <typename T>
T *scratch(int64_t count) {
    return static_cast<T *>(spk_scratch(SP_CUDA, count * sizeof(T)));
}

// Keeps the first bad index for the next read-back.
__device__ inline void report_bad_index(spi_device_state *state, int64_t index, int64_t limit) {
    if (atomicCAS(reinterpret_cast<unsigned long long *>(&state->error), 0ull, SPI_BAD_INDEX) != 0) return;
    state->bad_index = index;
    state->limit = limit;
}

// ---- Dtypes ----

// Calls `body` with a value of the dtype's C++ type: with_float_type(dtype, [&](auto x) { using T = decltype(x); ...
// }).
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

// ---- Reductions. All threads must call them, and all get the same bits. ----

struct Sum {
    template <typename T>
    __device__ T operator()(T a, T b) const {
        return a + b;
    }
};
struct Max {  // passes over NaN
    template <typename T>
    __device__ T operator()(T a, T b) const {
        return max(a, b);
    }
};

// Over each aligned group of `width` lanes, a power of two.
template <typename T, typename Op>
__device__ __forceinline__ T warp_reduce(T value, Op op, int width = 32) {
#pragma unroll
    for (int flip = 16; flip > 0; flip /= 2)
        if (flip < width) value = op(value, __shfl_xor_sync(kFullWarp, value, flip));
    return value;
}

// For one-dimensional blocks of whole warps.
template <typename T, typename Op>
__device__ __forceinline__ T block_reduce(T value, Op op) {
    __shared__ T of_warp[32];
    value = warp_reduce(value, op);
    if (blockDim.x == 32) return value;
    __syncthreads();  // an earlier call may still be reading
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warp[0];
    for (unsigned w = 1; w < blockDim.x / 32; w++) value = op(value, of_warp[w]);
    return value;
}

template <typename T>
__device__ __forceinline__ T warp_sum(T value, int width = 32) {
    return warp_reduce(value, Sum(), width);
}
template <typename T>
__device__ __forceinline__ T warp_max(T value, int width = 32) {
    return warp_reduce(value, Max(), width);
}
template <typename T>
__device__ __forceinline__ T block_sum(T value) {
    return block_reduce(value, Sum());
}
