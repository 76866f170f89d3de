// Arithmetic on sizes, indices and addresses.
#pragma once
#include <cuda_runtime.h>
#include <stdint.h>

#include "tensor/view.h"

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
