// IEEE's binary16: a sign, 5 bits of exponent and 10 of fraction. Neither conversion branches, so loops vectorise.
#ifndef SPOOL_KERNELS_CPU_F16_H
#define SPOOL_KERNELS_CPU_F16_H

#include <stdint.h>

typedef union {
    uint32_t bits;
    float value;
} f32_word;

enum { F16_INFINITY = 0x7C00, F16_NAN = 0x7E00, F16_BIAS_GAP = (127 - 15) << 23 };

static inline float from_f16(uint16_t half) {
    int32_t size = half & 0x7FFF;
    f32_word subnormal, word = {(uint32_t)(size << 13) + (size >= F16_INFINITY ? 2 * F16_BIAS_GAP : F16_BIAS_GAP)};
    subnormal.value = (float)size * 0x1p-24F;
    word.bits = (size < 0x400 ? subnormal.bits : word.bits) | (uint32_t)(half & 0x8000) << 16;
    return word.value;
}

// To nearest even.
static inline uint16_t to_f16(float value) {
    f32_word word;
    word.value = value;
    uint32_t sign = word.bits >> 16 & 0x8000, size = word.bits &= 0x7FFFFFFF;
    word.value += 0.5F;  // whose last bit is worth 2^-24, as a subnormal's is
    uint32_t subnormal = word.bits - 0x3F000000, normal = (size - F16_BIAS_GAP + 0xFFF + (size >> 13 & 1)) >> 13;
    uint32_t rounded = size < F16_BIAS_GAP + (1 << 23) ? subnormal : normal < F16_INFINITY ? normal : F16_INFINITY;
    return (uint16_t)(sign | (size > 0x7F800000 ? F16_NAN : rounded));
}

#endif
