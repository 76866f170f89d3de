// Stands in for CUDA's language extensions and device functions.
#pragma once
#include "cuda_runtime_api.h"

#ifdef __cplusplus
#include <math.h>
#include <string.h>

#include <type_traits>

#include "emulator.h"

#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __noinline__
#define __shared__ static  // blocks run one after another
#define __align__(bytes) __attribute__((aligned(bytes)))

extern dim3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

template <typename... Params, typename... Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(Params...), Args &&...args) {
    static_assert((sizeof(Params) + ... + 0) <= 32764, "too many bytes of kernel parameters");
    return [&](Params... params) {
        return emulator::launch(*config, (const void *)kernel, [=] { kernel(params...); });
    }(args...);
}

// Vector types. -fsanitize=alignment checks each access against the alignment given here.
#define EMULATED_VECTORS(name, T)                                \
    struct alignas(2 * sizeof(T)) name##2 {                      \
        T x, y;                                                  \
    };                                                           \
    struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { \
        T x, y, z, w;                                            \
    };                                                           \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }   \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMULATED_VECTORS(float, float)
EMULATED_VECTORS(double, double)
EMULATED_VECTORS(int, int)
EMULATED_VECTORS(uint, unsigned)
EMULATED_VECTORS(ushort, unsigned short)
EMULATED_VECTORS(uchar, unsigned char)
EMULATED_VECTORS(longlong, long long)
EMULATED_VECTORS(ulonglong, unsigned long long)

namespace emulator {
template <typename To, typename From>
To bits_as(From from) {
    To to{};
    memcpy((void *)&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
    return to;
}
template <typename T>
T shuffle(unsigned mask, T value, int source) {
    static_assert(sizeof(T) <= 8);
    return bits_as<T>(exchange(mask, bits_as<uint64_t>(value)).of[source]);
}
// Folds step(result, lane, that lane's value) over the lanes in `mask`.
template <typename Result, typename T, typename Step>
Result fold(unsigned mask, T value, Result result, Step step) {
    const LaneValues &values = exchange(mask, bits_as<uint64_t>(value));
    for (int i = 0; i < 32; i++)
        if (values.mask >> i & 1) result = step(result, i, bits_as<T>(values.of[i]));
    return result;
}
template <typename T>
using Same = std::common_type_t<T>;  // keeps an argument out of type deduction
}  // namespace emulator

// clang-format off
template <typename A, typename B> std::common_type_t<A, B> min(A a, B b) { return b < a || a != a ? b : a; }
template <typename A, typename B> std::common_type_t<A, B> max(A a, B b) { return b > a || a != a ? b : a; }

// Barriers and warp collectives.
inline void __syncthreads() { emulator::block_barrier(false); }
inline int __syncthreads_or(int vote) { return emulator::block_barrier(vote) != 0; }
inline void __syncwarp(unsigned mask = ~0u) { emulator::rendezvous(mask, nullptr, nullptr); }

template <typename T> T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
    return emulator::shuffle(mask, value, (emulator::lane() & -width) + (source & (width - 1)));
}
template <typename T> T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
    int lane = emulator::lane(), source = lane ^ (flip & 31);
    return emulator::shuffle(mask, value, source / width > lane / width ? lane : source);
}
template <typename T> T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
    int lane = emulator::lane(), step = delta & 31;
    return emulator::shuffle(mask, value, lane % width < step ? lane : lane - step);
}
inline unsigned __ballot_sync(unsigned mask, int vote) {
    return emulator::fold(mask, vote != 0, 0u, [](unsigned r, int i, bool v) { return r | unsigned(v) << i; });
}
#define EMULATED_REDUCE(name, first, step) \
    template <typename T> T __reduce_##name##_sync(unsigned mask, T value) { \
        static_assert(std::is_integral_v<T> && sizeof(T) == 4); \
        return emulator::fold(mask, value, T(first), [](T r, int, T v) { return step; }); \
    }
EMULATED_REDUCE(add, 0, r + v)
EMULATED_REDUCE(max, value, max(r, v))
EMULATED_REDUCE(or, value, r | v)

// Atomics. Threads give way only at barriers and collectives, so a plain update is atomic.
#define EMULATED_ATOMIC(name, update) \
    template <typename T> T atomic##name(T *address, emulator::Same<T> v) { T old = *address; *address = update; return old; }
EMULATED_ATOMIC(Add, old + v)
EMULATED_ATOMIC(Max, max(old, v))
EMULATED_ATOMIC(Or, old | v)
EMULATED_ATOMIC(Exch, v)
template <typename T> T atomicCAS(T *address, emulator::Same<T> expected, emulator::Same<T> v) {
    return atomicExch(address, *address == expected ? v : *address);
}

// Loads and stores with cache hints.
template <typename T> T __ldg(const T *address) { return *address; }
template <typename T> void __stcs(T *address, T value) { *address = value; }
template <typename T> void __stwb(T *address, T value) { *address = value; }

// Bits and arithmetic.
inline unsigned __float_as_uint(float x) { return emulator::bits_as<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return emulator::bits_as<float>(x); }
inline long long __double_as_longlong(double x) { return emulator::bits_as<long long>(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return __uint128_t(a) * b >> 64; }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
    unsigned r = 0;
    for (int i = 0; i < 4; i++) r |= ((uint64_t(high) << 32 | low) >> 8 * (picks >> 4 * i & 7) & 0xff) << 8 * i;
    return r;
}
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fadd_rn(float a, float b) { return a + b; }
#define __log2f log2f
#define __sincosf sincosf
// clang-format on
#endif
