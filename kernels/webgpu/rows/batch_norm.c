#include "kernels/batch_norm.h"

#include <math.h>

#include "kernels/webgpu/rows/rows.h"

enum { COARSE, FINE };  // the passes that measure a batch

#define NORM(r, norm)                                                                     \
    IN_TYPED((r).type, x, (norm)->x), IN_TYPED((r).type, statistics, (norm)->statistics), \
        IN_TYPED((r).type, weight, (norm)->weight), IN_TYPED((r).type, bias, (norm)->bias), FLAG(RELU, (norm)->relu)

static spk_rows rows_of(const spk_batch_normalisation *norm, int64_t offsets) {
    return spk_rows_of(norm->rows, norm->channels,
                       norm->x.offset | norm->statistics.offset | norm->weight.offset | norm->bias.offset | offsets);
}

static void forward(const spk_batch_normalisation *norm, const spk_running_statistics *running, spi_memory residual,
                    spi_memory y) {
    const spk_rows r = rows_of(norm, residual.offset | y.offset);
    const spk_argument statistics = OUT(statistics, norm->statistics), root_eps = F32(root_eps, sqrt(norm->eps)),
                       means = OUT(means, running->mean), variances = OUT(variances, running->variance);
    if (norm->training) {
        const spk_columns c = spk_columns_of(r);
        for (int pass = COARSE; pass <= FINE; pass++) {
            LAUNCH_COLUMNS("batch_norm.sum_columns", r, c, IN_TYPED(r.type, x, norm->x),
                           IN_TYPED(r.type, statistics, norm->statistics), FLAG(COARSE, pass == COARSE));
            LAUNCH_TOTALS(pass == COARSE ? "batch_norm.place_centre" : "batch_norm.measure", norm->channels, c,
                          IN(x, norm->x), statistics, root_eps, means, variances, U32(rows, r.rows),
                          F32(momentum, running->momentum));
        }
    } else {
        LAUNCH_EACH("batch_norm.take_running", norm->channels, U32(width, norm->channels), statistics, root_eps, means,
                    variances);
    }
    LAUNCH_EACH("batch_norm.forward", r.rows * r.width, ROWS(r), NORM(r, norm), IN_TYPED(r.type, residual, residual),
                OUT_TYPED(r.type, y, y));
}

static void backward(const spk_batch_normalisation *norm, const spk_batch_norm_gradients *g) {
    const spk_rows r = rows_of(norm, g->dy.offset | g->y.offset | g->dx.offset | g->dresidual.offset);
    const spk_columns c = spk_columns_of(r);
    const spi_memory means = spk_webgpu_scratch(8 * norm->channels);
    const spk_argument dy = IN_TYPED(r.type, dy, g->dy), y = IN_TYPED(r.type, y, g->y);
    LAUNCH_COLUMNS("batch_norm.sum_columns", r, c, NORM(r, norm), dy, y, OUT_TYPED(r.type, dresidual, g->dresidual));
    LAUNCH_TOTALS("batch_norm.parameter_gradients", norm->channels, c, U32(rows, r.rows), OUT(dweight, g->dweight),
                  OUT(dbias, g->dbias), OUT(means, means));
    if (g->dx.buffer)
        LAUNCH_EACH("batch_norm.backward", r.rows * r.width, ROWS(r), NORM(r, norm), dy, y,
                    IN_TYPED(r.type, means, means), OUT_TYPED(r.type, dx, g->dx), FLAG(TRAINING, norm->training));
}

const spk_batch_norm_kernels spk_batch_norm_webgpu = {forward, backward};
