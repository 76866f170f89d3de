#include "kernels/norm.h"

#include <math.h>

#include "kernels/webgpu/rows/rows.h"

#define NORM(r, norm) \
    IN_TYPED((r).type, x, (norm)->x->memory), IN_TYPED((r).type, weight, (norm)->weight), FLAG(CENTRED, (norm)->centred)

static spk_rows rows_of(const spk_normalisation *norm, int64_t offsets) {
    return spk_rows_of(norm->x->size[0], norm->x->size[1], norm->x->memory.offset | norm->weight.offset | offsets);
}

static void forward(const spk_normalisation *norm, const spi_view *y) {
    const spk_rows r = rows_of(norm, norm->bias.offset | y->memory.offset);
    LAUNCH_ROWS("norm.forward", r, NORM(r, norm), IN_TYPED(r.type, bias, norm->bias), OUT_TYPED(r.type, y, y->memory),
                OUT_AS(vec4f, statistics, norm->statistics), F32(root_eps, sqrt(norm->eps)));
}

static void backward(const spk_normalisation *norm, const spi_view *dy, spk_gradient dx, spk_gradient dweight,
                     spk_gradient dbias) {
    const spk_rows r = rows_of(norm, dy->memory.offset | dx.memory.offset);
    const spk_argument upstream = IN_TYPED(r.type, dy, dy->memory),
                       statistics = IN_AS(vec4f, statistics, norm->statistics);
    if (dweight.memory.buffer || dbias.memory.buffer) {
        const spk_columns c = spk_columns_of(r);
        LAUNCH_COLUMNS("norm.sum_columns", r, c, IN_TYPED(r.type, x, norm->x->memory), upstream, statistics);
        LAUNCH_TOTALS("norm.parameter_gradients", dy->size[1], c, OUT(dweight, dweight.memory),
                      OUT(dbias, dbias.memory), VEC4(accumulate, dweight.accumulate, dbias.accumulate, 0, 0));
    }
    if (dx.memory.buffer)
        LAUNCH_ROWS("norm.backward", r, NORM(r, norm), upstream, statistics, OUT_TYPED(r.type, dx, dx.memory),
                    U32(accumulate, dx.accumulate));
}

const spk_norm_kernels spk_norm_webgpu = {forward, backward};
