#include "kernels/softmax.h"

#include "kernels/cpu/vector.h"

// ---- Down columns, many side by side ----

enum { COLUMNS = 256, SHORT_ROW = 32 };

// Rows are `stride` apart. x may be y.
static void forward_columns(const real *x, real *y, int64_t length, int64_t columns, int64_t stride, bool take_log) {
    real shifts[COLUMNS], factors[COLUMNS];
    double sums[COLUMNS];
    for (int64_t c = 0; c < columns; c++) shifts[c] = -INFINITY, sums[c] = 0;
    for (const real *row = x; row < x + length * stride; row += stride) {
        for (int64_t c = 0; c < columns; c++) shifts[c] = row[c] > shifts[c] ? row[c] : shifts[c];
    }
    for (int64_t c = 0; c < columns; c++) shifts[c] = shifts[c] == -INFINITY ? 0 : shifts[c];
    for (int64_t at = 0; at < length * stride; at += stride) {
#pragma omp simd
        for (int64_t c = 0; c < columns; c++) {
            real gap = x[at + c] - shifts[c], weight = spk_exp(gap);
            sums[c] += weight;
            y[at + c] = take_log ? gap : weight;
        }
    }
    for (int64_t c = 0; c < columns; c++) {
        real sum = (real)sums[c] == 0 ? 1 : (real)sums[c];
        factors[c] = take_log ? spk_log(sum) : 1 / sum;
    }
    for (real *row = y; row < y + length * stride; row += stride) {
        for (int64_t c = 0; c < columns; c++) row[c] = take_log ? row[c] - factors[c] : row[c] * factors[c];
    }
}

static void backward_columns(const real *y, const real *dy, real *dx, int64_t length, int64_t columns, int64_t stride,
                             bool take_log) {
    double sums[COLUMNS];
    for (int64_t c = 0; c < columns; c++) sums[c] = 0;
    for (int64_t at = 0; at < length * stride; at += stride) {
        for (int64_t c = 0; c < columns; c++) sums[c] += take_log ? dy[at + c] : dy[at + c] * y[at + c];
    }
    for (int64_t at = 0; at < length * stride; at += stride) {
        for (int64_t c = 0; c < columns; c++) {
            real sum = (real)sums[c];
            dx[at + c] = take_log ? dy[at + c] - spk_exp(y[at + c]) * sum : y[at + c] * (dy[at + c] - sum);
        }
    }
}

// The forward pass if there is no dy, over [outer, length, inner].
static void along_middle_axis(const spi_view *view, bool take_log, const real *dy, real *out) {
    const int64_t length = view->size[1], inner = view->size[2];
    const real *in = spk_data(view);
#pragma omp parallel for collapse(2) if (spi_view_numel(view) >= PARALLEL_ELEMENTS / 4)
    for (int64_t outer = 0; outer < view->size[0]; outer++) {
        for (int64_t first = 0; first < inner; first += COLUMNS) {
            const int64_t at = outer * length * inner + first, columns = spi_min(COLUMNS, inner - first);
            if (dy) {
                backward_columns(in + at, dy + at, out + at, length, columns, inner, take_log);
            } else {
                forward_columns(in + at, out + at, length, columns, inner, take_log);
            }
        }
    }
}

// Short rows would leave most of each vector empty, so they are transposed.
static void forward_short_rows(const real *x, real *y, int64_t rows, int64_t length, bool take_log) {
    enum { ROWS = 64 };
#pragma omp parallel for if (rows * length >= PARALLEL_ELEMENTS / 4)
    for (int64_t first = 0; first < rows; first += ROWS) {
        real transposed[SHORT_ROW * ROWS];
        const int64_t count = spi_min(ROWS, rows - first);
        transpose(transposed, ROWS, x + first * length, length, count, length);
        forward_columns(transposed, transposed, length, count, ROWS, take_log);
        transpose(y + first * length, length, transposed, ROWS, length, count);
    }
}

// ---- Along rows ----

// The row's maximum, or 0 for a row of -inf, whose exponentials are then zeros rather than NaNs.
static real shift_of(const real *x, int64_t length) {
    vector even = vector_of(-INFINITY), odd = even;
    int64_t i = 0;
    for (; i + 2L * LANES <= length; i += 2L * LANES)
        even = vector_max(vector_load(x + i), even), odd = vector_max(vector_load(x + i + LANES), odd);
    real largest = vector_largest(vector_max(even, odd));
    for (; i < length; i++) largest = x[i] > largest ? x[i] : largest;
    return largest == -INFINITY ? 0 : largest;
}

// The exponentials go to `kept`, unless that is NULL.
static real sum_of_exponentials(const real *x, int64_t length, real shift, real *kept) {
    enum { RUN = 4096 };  // runs are added up in f64, so that a long row loses nothing
    double sum = 0;
    for (int64_t first = 0; first < length; first += RUN) {
        const int64_t count = spi_min(RUN, length - first);
        real own[RUN], *weights = kept ? kept + first : own;
#pragma omp simd
        for (int64_t i = 0; i < count; i++) weights[i] = spk_exp(x[first + i] - shift);
        vector run = vector_load_first(weights + count / LANES * LANES, count % LANES);
        for (int64_t i = 0; i + LANES <= count; i += LANES) run += vector_load(weights + i);
        sum += vector_sum(run);
    }
    return (real)sum;
}

static void forward(const spi_view *input, bool take_log, spi_memory output) {
    int64_t rows = input->size[0], length = input->size[1];
    if (input->ndim == 3) {
        along_middle_axis(input, take_log, NULL, spi_address(output));
        return;
    }
    if (length < SHORT_ROW) {
        forward_short_rows(spk_data(input), spi_address(output), rows, length, take_log);
        return;
    }
#pragma omp parallel for if (rows * length >= PARALLEL_ELEMENTS / 4)
    for (int64_t row = 0; row < rows; row++) {
        const real *x = (const real *)spk_data(input) + row * length;
        real *y = (real *)spi_address(output) + row * length;
        real shift = shift_of(x, length), sum = sum_of_exponentials(x, length, shift, take_log ? NULL : y);
        if (sum == 0) sum = 1;
        if (take_log) {
            real log_sum = spk_log(sum);
            for (int64_t i = 0; i < length; i++) y[i] = x[i] - shift - log_sum;
        } else {
            real inverse = 1 / sum;
            for (int64_t i = 0; i < length; i++) y[i] *= inverse;
        }
    }
}

static void backward(const spi_view *output, bool take_log, spi_memory upstream, spi_memory gradient) {
    int64_t rows = output->size[0], length = output->size[1];
    if (output->ndim == 3) {
        along_middle_axis(output, take_log, spi_address(upstream), spi_address(gradient));
        return;
    }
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
        statistics[2 * row + 1] = sum_of_exponentials(logits + row * classes, classes, shift, NULL);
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

CPU_KERNELS(softmax) = {forward, backward, cross_entropy, cross_entropy_backward, .takes_columns = true};
