#include "kernels/rotary.h"

#include <math.h>

#include "kernels/webgpu/launch.h"

static void rotate(const spk_rotation *r, const spi_view *x, const spi_view *out) {
    const int64_t half = r->width / 2, slots = x->size[3] - half, count = x->size[0] * x->size[2] * slots;
    int exponent = 0;  // of the ratio of one pair's frequency to the last's
    const uint64_t digits = (uint64_t)ldexpl(frexpl(powl(r->base, -1.0L / spi_max(half, 1)), &exponent), 64);
    const uint64_t first = (uint64_t)r->first;
    const spi_view *positions = r->positions;
    spk_limit_in_software("an axis of heads", x->size[1], 60000);
    LAUNCH("rotary.rotate", spi_ceil_div(count, 128), 128, IN(x, x->memory), STRIDES(x, x), OUT(y, out->memory),
           STRIDES(y, out), VEC4(sizes, x->size[0], x->size[1], x->size[2], x->size[3]), U32(pairs, half),
           IN_AS(vec2u, positions, spk_memory_of(positions)),
           U32(batch_positions, positions && positions->size[0] > 1 ? positions->size[1] : 0),
           IN(frequencies, spk_memory_of(r->frequencies)),
           VEC4(ratio_and_first, (uint32_t)digits, digits >> 32, (uint32_t)first, first >> 32), I32(exponent, exponent),
           U32(interleaved, r->interleaved), F32(sign, r->inverse ? -1 : 1));
}

const spk_rotary_kernels spk_rotary_webgpu = {rotate};
