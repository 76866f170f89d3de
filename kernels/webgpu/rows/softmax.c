#include "kernels/softmax.h"

#include "kernels/webgpu/rows/rows.h"

static spk_rows rows_of(const spi_view *x, int64_t offsets) {
    return spk_rows_of(x->size[0], x->size[1], x->memory.offset | offsets);
}

static void forward(const spi_view *x, bool take_log, spi_memory y) {
    const spk_rows r = rows_of(x, y.offset);
    LAUNCH_ROWS("softmax.forward", r, IN_TYPED(r.type, x, x->memory), OUT_TYPED(r.type, y, y), FLAG(LOG, take_log));
}

static void backward(const spi_view *y, bool take_log, spi_memory dy, spi_memory dx) {
    const spk_rows r = rows_of(y, dy.offset | dx.offset);
    LAUNCH_ROWS("softmax.backward", r, IN_TYPED(r.type, y, y->memory), IN_TYPED(r.type, dy, dy),
                OUT_TYPED(r.type, dx, dx), FLAG(LOG, take_log));
}

static void cross_entropy(const spk_cross_entropy *loss) {
    const spk_rows r = rows_of(loss->logits, 0);
    const spi_memory losses = spk_webgpu_scratch(8 * r.rows), sums = spk_webgpu_scratch(8);
    LAUNCH_ROWS("softmax.row_losses", r, IN_TYPED(r.type, x, loss->logits->memory), IN_AS(vec2u, targets, loss->target),
                OUT_AS(vec2f, statistics, loss->statistics), OUT_AS(vec2f, losses, losses), STATE(loss->state),
                F32(unit, SPK_LOSS_UNIT));
    spk_webgpu_sum(losses, 1, r.rows, 2, 1, false, sums);
    LAUNCH("softmax.mean_loss", 1, 1, IN(sums, sums), OUT(totals, loss->totals), F32(divisor, (double)loss->divisor),
           F32(unit, SPK_LOSS_UNIT));
}

static void cross_entropy_backward(const spk_cross_entropy *loss, spi_memory upstream, spi_memory dlogits) {
    const spk_rows r = rows_of(loss->logits, dlogits.offset);
    LAUNCH_ROWS("softmax.logit_gradients", r, IN_TYPED(r.type, x, loss->logits->memory), OUT_TYPED(r.type, dx, dlogits),
                IN_AS(vec2u, targets, loss->target), IN_AS(vec2f, statistics, loss->statistics),
                IN(totals, loss->totals), IN(upstream, upstream));
}

const spk_softmax_kernels spk_softmax_webgpu = {.forward = forward,
                                                .backward = backward,
                                                .cross_entropy = cross_entropy,
                                                .cross_entropy_backward = cross_entropy_backward};
