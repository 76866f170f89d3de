#include "kernels/random.h"

#include "kernels/webgpu/launch.h"

#define WORDS(wide) (uint32_t)(wide), (uint32_t)((uint64_t)(wide) >> 32)

static void fill(const spk_draw *draw, const spi_view *out) {
    static const char *const functions[] = {[SPK_UNIFORM] = "uniform_at",
                                            [SPK_NORMAL] = "normal_at",
                                            [SPK_GUMBEL] = "gumbel_at",
                                            [SPK_INTEGERS] = "integer_at",
                                            [SPK_COUNTING] = "counted_at"};
    LAUNCH_EACH("random.fill", spi_view_numel(out), OUT_TYPED(spk_webgpu_type(out->dtype), out, out->memory),
                IN_AS(vec2u, state, draw->state), U32(bits, draw->bits), VEC4(draw, WORDS(draw->draw)),
                VEC4(range, WORDS(draw->low), WORDS(draw->span)), TEXT(DRAW, functions[draw->distribution]));
}

static void drop(const spk_dropout *dropout, const spi_view *x, spi_memory out) {
    const int64_t count = spi_view_numel(x);
    LAUNCH_EACH("random.dropout", spi_ceil_div(count, 4), IN(x, x->memory), OUT(out, out),
                IN_AS(vec2u, dropout_key, dropout->key), U32(count, count), U32(last_dropped, dropout->last_dropped),
                F32(scale, dropout->scale));
}

const spk_random_kernels spk_random_webgpu = {fill, drop};
