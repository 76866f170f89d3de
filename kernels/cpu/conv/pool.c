#include "kernels/pool.h"

#include "kernels/cpu/short_rows.h"

typedef int32_t winner_vector __attribute__((vector_size(LANES * sizeof(int32_t))));

// The part of a window that is inside its image.
typedef struct {
    int64_t top, bottom, left, right, width, channels;
    real area;  // of the whole window
} patch;

static patch patch_at(const spk_pooling *pool, int64_t i, int64_t j) {
    const spk_window_axis *h = &pool->window.h, *w = &pool->window.w;
    const int64_t top = i * h->stride - h->padding, left = j * w->stride - w->padding;
    return (patch){
        spi_max(top, 0), spi_min(top + h->taps, h->in), spi_max(left, 0), spi_min(left + w->taps, w->in), w->in,
        pool->channels,  (real)(h->taps * w->taps)};
}

ALWAYS_INLINE void largest(int64_t c, int64_t count, patch p, const real *image, real *y, int32_t *winners) {
    vector best = vector_of(-(real)INFINITY);
    vector_mask winner = (vector_mask){0} + (lane_mask)(p.top * p.width + p.left);
    for (int64_t i = p.top; i < p.bottom; i++) {
        for (int64_t pixel = i * p.width + p.left; pixel < i * p.width + p.right; pixel++) {
            const vector x = vector_load_some(image + pixel * p.channels + c, count);
            const vector_mask wins = (x > best) | (x != x);  // NOLINT(misc-redundant-expression)
            best = vector_where(wins, x, best);
            winner = (wins & (lane_mask)pixel) | (~wins & winner);
        }
    }
    vector_store_some(y + c, best, count);
    const winner_vector narrow = __builtin_convertvector(winner, winner_vector);
    if (winners) memcpy(winners + c, &narrow, (size_t)count * sizeof *winners);
}

ALWAYS_INLINE void average(int64_t c, int64_t count, patch p, const real *image, real *y) {
    vector sum = {0};
    for (int64_t i = p.top; i < p.bottom; i++) {
        for (int64_t pixel = i * p.width + p.left; pixel < i * p.width + p.right; pixel++)
            sum += vector_load_some(image + pixel * p.channels + c, count);
    }
    vector_store_some(y + c, sum / p.area, count);
}

ALWAYS_INLINE void spread(int64_t c, int64_t count, patch p, const real *dy, real *image) {
    const vector share = vector_load_some(dy + c, count) / p.area;
    for (int64_t i = p.top; i < p.bottom; i++) {
        for (int64_t pixel = i * p.width + p.left; pixel < i * p.width + p.right; pixel++) {
            real *dx = image + pixel * p.channels + c;
            vector_store_some(dx, vector_load_some(dx, count) + share, count);
        }
    }
}

static int64_t image_size(const spk_pooling *pool) { return pool->window.h.in * pool->window.w.in * pool->channels; }

static void forward(const spk_pooling *pool, spi_memory x, spi_memory y) {
    const int64_t height = pool->window.h.out, width = pool->window.w.out, channels = pool->channels;
    int32_t *winners = spi_address(pool->winners);
#pragma omp parallel for if (pool->window.batch * image_size(pool) >= PARALLEL_ELEMENTS)
    for (int64_t row = 0; row < pool->window.batch * height; row++) {
        const real *image = (const real *)spi_address(x) + row / height * image_size(pool);
        for (int64_t j = 0, i = row % height; j < width; j++) {
            const int64_t first = (row * width + j) * channels;
            const patch p = patch_at(pool, i, j);
            real *out = (real *)spi_address(y) + first;
            if (pool->by_max) EACH_VECTOR(channels, largest, p, image, out, winners ? winners + first : NULL);
            if (!pool->by_max) EACH_VECTOR(channels, average, p, image, out);
        }
    }
}

// Windows may overlap, so a thread takes whole images. It clears each row just before the first window that reaches it.
static void backward(const spk_pooling *pool, spi_memory dy, spi_memory dx) {
    const int64_t height = pool->window.h.out, width = pool->window.w.out, channels = pool->channels;
    const int64_t row_size = pool->window.w.in * channels;
#pragma omp parallel for if (pool->window.batch * image_size(pool) >= PARALLEL_ELEMENTS)
    for (int64_t b = 0; b < pool->window.batch; b++) {
        real *image = (real *)spi_address(dx) + b * image_size(pool);
        for (int64_t i = 0, cleared = 0; i < height; i++) {
            const int64_t reached = i + 1 < height ? patch_at(pool, i, 0).bottom : pool->window.h.in;
            memset(image + cleared * row_size, 0, (size_t)((reached - cleared) * row_size) * sizeof(real));
            cleared = reached;
            for (int64_t j = 0; j < width; j++) {
                const int64_t first = ((b * height + i) * width + j) * channels;
                const real *upstream = (const real *)spi_address(dy) + first;
                if (pool->by_max) {
                    const int32_t *winners = (const int32_t *)spi_address(pool->winners) + first;
                    for (int64_t c = 0; c < channels; c++) image[winners[c] * channels + c] += upstream[c];
                } else {
                    const patch p = patch_at(pool, i, j);
                    EACH_VECTOR(channels, spread, p, upstream, image);
                }
            }
        }
    }
}

CPU_KERNELS(pool) = {forward, backward};
