#include "kernels/softmax.h"

#include "kernels/cpu/maths.h"

// The row's maximum, or 0 for a row of -inf, whose exponentials are then zeros rather than NaNs.
static real shift_of(const real *x, int64_t length) {
    real largest = -INFINITY;
#pragma omp simd reduction(max : largest)
    for (int64_t i = 0; i < length; i++) largest = x[i] > largest ? x[i] : largest;
    return largest == -INFINITY ? 0 : largest;
}

static real sum_of_exponentials(const real *x, int64_t length, real shift) {
    enum { RUN = 4096 };  // runs are added up in f64, so that a long row loses nothing
    double sum = 0;
    for (int64_t first = 0; first < length; first += RUN) {
        real run = 0;
#pragma omp simd reduction(+ : run)
        for (int64_t i = first; i < spi_min(first + RUN, length); i++) run += spk_exp(x[i] - shift);
        sum += run;
    }
    return (real)sum;
}

static void forward(const spi_view *input, bool take_log, spi_memory output) {
    int64_t rows = input->size[0], length = input->size[1];
#pragma omp parallel for if (rows * length >= PARALLEL_ELEMENTS / 4)
    for (int64_t row = 0; row < rows; row++) {
        const real *x = (const real *)spk_data(input) + row * length;
        real *y = (real *)spi_address(output) + row * length;
        real shift = shift_of(x, length), sum = sum_of_exponentials(x, length, shift);
        if (sum == 0) sum = 1;
        if (take_log) {
            real log_sum = spk_log(sum);
            for (int64_t i = 0; i < length; i++) y[i] = x[i] - shift - log_sum;
        } else {
            real inverse = 1 / sum;
#pragma omp simd
            for (int64_t i = 0; i < length; i++) y[i] = spk_exp(x[i] - shift) * inverse;
        }
    }
}

static void backward(const spi_view *output, bool take_log, spi_memory upstream, spi_memory gradient) {
    int64_t rows = output->size[0], length = output->size[1];
#pragma omp parallel for if (rows * length >= PARALLEL_ELEMENTS / 4)
    for (int64_t row = 0; row < rows; row++) {
        const real *y = (const real *)spk_data(output) + row * length,
                   *dy = (const real *)spi_address(upstream) + row * length;
        real *dx = (real *)spi_address(gradient) + row * length;
        double sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t i = 0; i < length; i++) sum += take_log ? dy[i] : dy[i] * y[i];
        if (take_log) {
#pragma omp simd
            for (int64_t i = 0; i < length; i++) dx[i] = dy[i] - spk_exp(y[i]) * (real)sum;
        } else {
            for (int64_t i = 0; i < length; i++) dx[i] = y[i] * (dy[i] - (real)sum);
        }
    }
}

static void cross_entropy(const spk_cross_entropy *loss) {
    int64_t rows = loss->logits->size[0], classes = loss->logits->size[1];
    const real *logits = spk_data(loss->logits);
    const int64_t *targets = spi_address(loss->target);
    spi_device_state *state = spi_address(loss->state);
    real *statistics = spi_address(loss->statistics), *totals = spi_address(loss->totals);
#pragma omp parallel for if (rows * classes >= PARALLEL_ELEMENTS / 4)
    for (int64_t row = 0; row < rows; row++) {
        real shift = shift_of(logits + row * classes, classes);
        statistics[2 * row] = shift;
        statistics[2 * row + 1] = sum_of_exponentials(logits + row * classes, classes, shift);
    }
    double sum = 0, counted = 0;
    for (int64_t row = 0; row < rows; row++) {
        int64_t target = targets[row];
        if (target >= 0 && target < classes) {
            real gap = statistics[2 * row] * SPK_LOSS_UNIT - logits[row * classes + target] * SPK_LOSS_UNIT;
            sum += gap + spk_log(statistics[2 * row + 1]) * SPK_LOSS_UNIT;
            counted++;
        } else if (target != SPK_IGNORED_TARGET) {
            state->error = SPI_BAD_INDEX;
            state->bad_index = target;
            state->limit = classes;
        }
    }
    totals[0] = (real)(sum / (loss->divisor ? (double)loss->divisor : counted) / SPK_LOSS_UNIT);
    totals[1] = (real)counted;
}

static void cross_entropy_backward(const spk_cross_entropy *loss, spi_memory upstream, spi_memory dlogits) {
    int64_t rows = loss->logits->size[0], classes = loss->logits->size[1];
    const int64_t *targets = spi_address(loss->target);
    real scale = *(const real *)spi_address(upstream) / ((const real *)spi_address(loss->totals))[1];
#pragma omp parallel for if (rows * classes >= PARALLEL_ELEMENTS / 4)
    for (int64_t row = 0; row < rows; row++) {
        const real *x = (const real *)spk_data(loss->logits) + row * classes;
        const real *statistics = (const real *)spi_address(loss->statistics) + 2 * row;
        const real shift = statistics[0], share = scale / statistics[1];
        real *dx = (real *)spi_address(dlogits) + row * classes;
        if (targets[row] == SPK_IGNORED_TARGET) {
            memset(dx, 0, (size_t)classes * sizeof *dx);
            continue;
        }
#pragma omp simd
        for (int64_t i = 0; i < classes; i++) dx[i] = share * spk_exp(x[i] - shift);
        dx[targets[row]] -= scale;
    }
}

CPU_KERNELS(softmax) = {forward, backward, cross_entropy, cross_entropy_backward};
