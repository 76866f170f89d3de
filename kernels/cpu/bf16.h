// bf16 is the upper half of an f32.
#ifndef SPOOL_KERNELS_CPU_BF16_H
#define SPOOL_KERNELS_CPU_BF16_H

#include <stdint.h>
#include <string.h>

static inline float from_bf16(uint16_t half) {
    uint32_t bits = (uint32_t)half << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint16_t to_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return value != value ? 0x7FC0 : (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);  // to nearest even
}

#endif
