// Batch norm and group norm. A few rows at a time are taken as one line, and each channel's numbers are repeated along
// it, so that loops are long however few the channels. Sums are in f64, where no f32 overflows.
#include "kernels/cpu/maths.h"
#include "kernels/group_norm.h"

enum { SHORTEST_LINE = 256 };

// What a line has for each element. Normalised, x is (x unit - centre) scale + offset, as for a row in kernels/norm.h,
// and the first four of these are the saved statistics.
enum { UNIT, CENTRE, SCALE, OFFSET, GAIN, SHIFT, WEIGHT, LEVEL, SLOPE, FACTOR, TERMS };

typedef struct {
    const spk_batch_normalisation *norm;
    int64_t span;                       // the neighbouring channels that share their statistics
    int64_t size, width, lines, parts;  // the elements of x and of a line; the last line may be short
    double *sums;                       // [parts, 2, width]
    real *terms;                        // [TERMS, width]
} plan;

static size_t scratch_bytes(const plan *p) {
    return (size_t)spi_round_up(p->width, 16) * ((size_t)p->parts * 2 * sizeof(double) + TERMS * sizeof(real));
}

static void place_scratch(plan *p, char *scratch) {
    p->sums = (double *)scratch;
    p->terms = scratch ? (real *)(p->sums + p->parts * 2 * p->width) : NULL;
}

// With several `copies` of its scratch memory, it is for as many threads that each run it alone.
static plan new_plan(const spk_batch_normalisation *norm, int64_t span, int64_t copies) {
    plan p = {norm, span, norm->rows * norm->channels, .width = norm->channels};
    while (p.width < SHORTEST_LINE) p.width *= 2;
    p.lines = spi_ceil_div(p.size, p.width);
    p.parts = copies > 1 || p.size < PARALLEL_ELEMENTS ? 1 : omp_get_max_threads();
    place_scratch(&p, spk_scratch(SP_CPU, (size_t)copies * scratch_bytes(&p)));
    return p;
}

static void set_term(const plan *p, int term, int64_t channel, double value) {
    for (int64_t i = channel; i < p->width; i += p->norm->channels) p->terms[term * p->width + i] = (real)value;
}

static double mean_of_sums(const plan *p, int which, int64_t channel) {
    double sum = 0;
    for (int64_t part = 0; part < p->parts; part++) {
        for (int64_t i = channel; i < p->width; i += p->norm->channels)
            sum += p->sums[(part * 2 + which) * p->width + i];
    }
    return sum / (double)p->norm->rows;
}

static double value_or(spi_memory vector, int64_t channel, double otherwise) {
    return vector.buffer ? ((const real *)spi_address(vector))[channel] : otherwise;
}

static real *statistic(const spk_batch_normalisation *norm, int which, int64_t channel) {
    return (real *)spi_address(norm->statistics) + which * norm->channels + channel;
}

// Before the residual and the ReLU, y is (x unit - centre) gain + shift.
static void set_forward_terms(const plan *p, int64_t c) {
    const double weight = value_or(p->norm->weight, c, 1);
    set_term(p, UNIT, c, *statistic(p->norm, UNIT, c));
    set_term(p, CENTRE, c, *statistic(p->norm, CENTRE, c));
    set_term(p, GAIN, c, *statistic(p->norm, SCALE, c) * weight);
    set_term(p, SHIFT, c, *statistic(p->norm, OFFSET, c) * weight + value_or(p->norm->bias, c, 0));
}

#define TERM(which) terms[(which)*width + i]

// Calls `line` for the `count` elements from `first` on, with the sums of the part that they belong to.
typedef void line_function(const plan *p, const void *context, int64_t first, int64_t count, double *sums);

static void each_line(const plan *p, line_function *line, const void *context) {
#pragma omp parallel for if (p->parts > 1)
    for (int64_t part = 0; part < p->parts; part++) {
        double *sums = memset(p->sums + part * 2 * p->width, 0, (size_t)(2 * p->width) * sizeof *sums);
        for (int64_t i = p->lines * part / p->parts; i < p->lines * (part + 1) / p->parts; i++)
            line(p, context, i * p->width, spi_min(p->width, p->size - i * p->width), sums);
    }
}

static real *at(spi_memory memory, int64_t first) { return memory.buffer ? (real *)spi_address(memory) + first : NULL; }

// ---- Forward ----

// The moments about the first row, which is as near to the mean as any.
static void measure_line(const plan *p, const void *context, int64_t first, int64_t count, double *sums) {
    const real *x = at(p->norm->x, first), *terms = p->terms;
    const int64_t width = p->width;
    (void)context;
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        const double deviation = (double)x[i] - TERM(CENTRE);
        sums[i] += deviation;
        sums[width + i] += deviation * deviation;
    }
}

// The mean is pivot + rest.
static void set_statistics(const spk_batch_normalisation *norm, int64_t c, double pivot, double rest, double variance) {
    const double deviation = sqrt(variance + norm->eps), largest = fmax(deviation, fabs(pivot + rest));
    const double unit = largest > 0x1p64 ? 0x1p-64 : largest < 0x1p-64 ? 0x1p64 : 1, scale = 1 / (deviation * unit);
    const real centre = (real)((pivot + rest) * unit);
    *statistic(norm, UNIT, c) = (real)unit;
    *statistic(norm, CENTRE, c) = centre;
    *statistic(norm, SCALE, c) = (real)scale;
    *statistic(norm, OFFSET, c) = (real)((centre - pivot * unit - rest * unit) * scale);
}

static void measure(const plan *p, const spk_running_statistics *running) {
    const spk_batch_normalisation *norm = p->norm;
    const real *pivots = spi_address(norm->x);
    real *means = spi_address(running->mean), *variances = spi_address(running->variance);
    for (int64_t c = 0; c < norm->channels; c++) set_term(p, CENTRE, c, pivots[c - c % p->span]);
    each_line(p, measure_line, NULL);
    for (int64_t c = 0; c < norm->channels; c += p->span) {
        double rest = 0, square = 0;
        for (int64_t i = c; i < c + p->span; i++) rest += mean_of_sums(p, 0, i), square += mean_of_sums(p, 1, i);
        rest /= (double)p->span, square /= (double)p->span;
        const double variance = square < rest * rest ? 0 : square - rest * rest;
        for (int64_t i = c; i < c + p->span; i++) set_statistics(norm, i, pivots[c], rest, variance);
        if (!means) continue;
        const double rows = (double)norm->rows, step = running->momentum;
        means[c] = (real)((1 - step) * means[c] + step * (pivots[c] + rest));
        variances[c] = (real)((1 - step) * variances[c] + step * variance * rows / (rows - 1));
    }
}

static void apply_line(const plan *p, const void *context, int64_t first, int64_t count, double *sums) {
    const spi_memory *residual_and_y = context;
    const real *x = at(p->norm->x, first), *residual = at(residual_and_y[0], first), *terms = p->terms;
    const real least = p->norm->relu ? 0 : -(real)INFINITY;
    const int64_t width = p->width;
    real *y = at(residual_and_y[1], first);
    (void)sums;
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        real value = (x[i] * TERM(UNIT) - TERM(CENTRE)) * TERM(GAIN) + TERM(SHIFT);
        if (residual) value += residual[i];
        y[i] = value < least ? least : value;
    }
}

static void normalise(const plan *p, const spk_running_statistics *running, spi_memory residual, spi_memory y) {
    const spk_batch_normalisation *norm = p->norm;
    if (norm->training) measure(p, running);
    for (int64_t c = 0; c < norm->channels; c++) {
        if (!norm->training)
            set_statistics(norm, c, value_or(running->mean, c, 0), 0, value_or(running->variance, c, 1));
        set_forward_terms(p, c);
    }
    each_line(p, apply_line, (spi_memory[]){residual, y});
}

// ---- Backward ----
// With n the normalised x, g the upstream behind the ReLU and h = g weight: dx = unit scale (h - mean(h) - n mean(h
// n)).

typedef enum { ALWAYS_OPEN, OPEN_BY_X, OPEN_BY_Y } gate;

// The first pass sums g and g (x unit - centre). The second writes dx.
ALWAYS_INLINE void gradient_line(const plan *p, const spk_batch_norm_gradients *gradients, int64_t first, int64_t count,
                                 double *sums, gate relu, bool second) {
    const real *x = at(p->norm->x, first), *y = at(gradients->y, first), *dy = at(gradients->dy, first);
    const real *terms = p->terms;
    const int64_t width = p->width;
    const bool training = p->norm->training;
    real *dx = at(gradients->dx, first), *dresidual = at(gradients->dresidual, first);
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        const real deviation = x[i] * TERM(UNIT) - TERM(CENTRE), upstream = dy[i];
        const real result = relu == OPEN_BY_X ? deviation * TERM(GAIN) + TERM(SHIFT) : relu == OPEN_BY_Y ? y[i] : 1;
        const real g = result <= 0 ? 0 : upstream;
        if (second) {
            const real through_statistics = TERM(LEVEL) + deviation * TERM(SLOPE);
            dx[i] = TERM(FACTOR) * (g * TERM(WEIGHT) - (training ? through_statistics : 0));
        } else {
            sums[i] += g;
            sums[width + i] += (double)g * deviation;
            if (relu == OPEN_BY_Y && dresidual) dresidual[i] = g;
        }
    }
}

#define DEFINE_PASS(name, second)                                                                      \
    static void name(const plan *p, const void *context, int64_t first, int64_t count, double *sums) { \
        const spk_batch_norm_gradients *gradients = context;                                           \
        if (!p->norm->relu)                                                                            \
            gradient_line(p, gradients, first, count, sums, ALWAYS_OPEN, second);                      \
        else if (gradients->y.buffer)                                                                  \
            gradient_line(p, gradients, first, count, sums, OPEN_BY_Y, second);                        \
        else                                                                                           \
            gradient_line(p, gradients, first, count, sums, OPEN_BY_X, second);                        \
    }
DEFINE_PASS(sum_line, false)
DEFINE_PASS(input_line, true)

static void differentiate(const plan *p, const spk_batch_norm_gradients *gradients) {
    const spk_batch_normalisation *norm = p->norm;
    for (int64_t c = 0; c < norm->channels; c++) set_forward_terms(p, c);
    each_line(p, sum_line, gradients);
    for (int64_t first = 0; first < norm->channels; first += p->span) {
        const double scale = *statistic(norm, SCALE, first), offset = *statistic(norm, OFFSET, first);
        double mean_h = 0, mean_hn = 0;
        for (int64_t c = first; c < first + p->span; c++) {
            const double mean_g = mean_of_sums(p, 0, c), mean_gn = mean_of_sums(p, 1, c) * scale + mean_g * offset;
            const double share = value_or(norm->weight, c, 1) / (double)p->span;
            if (gradients->dweight.buffer) *at(gradients->dweight, c) = (real)(mean_gn * (double)norm->rows);
            if (gradients->dbias.buffer) *at(gradients->dbias, c) = (real)(mean_g * (double)norm->rows);
            mean_h += share * mean_g, mean_hn += share * mean_gn;
        }
        for (int64_t c = first; c < first + p->span; c++) {
            set_term(p, WEIGHT, c, value_or(norm->weight, c, 1));
            set_term(p, LEVEL, c, mean_h + offset * mean_hn);
            set_term(p, SLOPE, c, scale * mean_hn);
            set_term(p, FACTOR, c, *statistic(norm, UNIT, c) * scale);
        }
    }
    if (gradients->dx.buffer) each_line(p, input_line, gradients);
}

// ---- The two families ----

static void forward(const spk_batch_normalisation *norm, const spk_running_statistics *running, spi_memory residual,
                    spi_memory y) {
    const plan p = new_plan(norm, 1, 1);
    if (p.sums) normalise(&p, running, residual, y);
}

static void backward(const spk_batch_normalisation *norm, const spk_batch_norm_gradients *gradients) {
    const plan p = new_plan(norm, 1, 1);
    if (p.sums) differentiate(&p, gradients);
}

static spi_memory after(spi_memory memory, int64_t count) { return spi_memory_at(at(memory, count)); }

// Backward if there are gradients. Threads take whole samples if there are enough, and else share each one.
static void each_sample(const spk_group_normalisation *group, spi_memory y, const spk_batch_norm_gradients *gradients) {
    const int64_t channels = group->first.channels, size = group->first.rows * channels,
                  threads = omp_get_max_threads();
    const bool by_samples =
        group->samples * size >= PARALLEL_ELEMENTS && (group->samples >= threads || size < PARALLEL_ELEMENTS);
    const plan first = new_plan(&group->first, channels / group->groups, by_samples ? threads : 1);
    if (!first.sums) return;
#pragma omp parallel for if (by_samples)
    for (int64_t b = 0; b < group->samples; b++) {
        spk_batch_normalisation norm = group->first;
        norm.x = after(norm.x, b * size);
        norm.statistics = after(norm.statistics, b * SPK_BATCH_NORM_STATISTICS * channels);
        plan p = first;
        p.norm = &norm;
        place_scratch(&p, (char *)first.sums + (size_t)omp_get_thread_num() * scratch_bytes(&p));
        if (gradients) {
            differentiate(&p, &(spk_batch_norm_gradients){.dy = after(gradients->dy, b * size),
                                                          .dx = after(gradients->dx, b * size),
                                                          .dweight = after(gradients->dweight, b * channels),
                                                          .dbias = after(gradients->dbias, b * channels)});
        } else {
            normalise(&p, &(spk_running_statistics){0}, spi_memory_at(NULL), after(y, b * size));
        }
    }
}

static void group_forward(const spk_group_normalisation *norm, spi_memory y) { each_sample(norm, y, NULL); }

static void group_backward(const spk_group_normalisation *norm, const spk_batch_norm_gradients *gradients) {
    each_sample(norm, spi_memory_at(NULL), gradients);
}

CPU_KERNELS(batch_norm) = {forward, backward};
CPU_KERNELS(group_norm) = {group_forward, group_backward};
