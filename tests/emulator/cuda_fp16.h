// Stands in for CUDA's f16 type: storage and conversions. Kernels do their arithmetic in f32.
#pragma once
#include "kernels/cpu/f16.h"

struct __half {
    uint16_t bits;
    __half() = default;
    __half(float x) : bits(to_f16(x)) {}
    operator float() const { return from_f16(bits); }
};
