// Sweeps of 3 x 3 neighbouring taps by Winograd's F(2 x 2, 3 x 3), in 16 products for four pixels instead of 36:
//
//     a square of 2 x 2 results = A' [(G weights G') * (B' the 4 x 4 pixels under them B)] A
//
// Summed over the channels, each of the 16 places in the brackets is one matrix product. Larger squares would save
// more, but round worse, and let a pixel touch results whose window it is not in.
#include "kernels/cpu/conv/sweep.h"

enum {
    PLACES = 16,
    SQUARES = 8 * TILE_ROWS,  // those that are transformed at once, into planes [PLACES, SQUARES, channels]
    BREADTH = 64,             // the channels of a plane of products
    PLANE = SQUARES * BREADTH + LINE_REALS,  // a line more keeps the planes in different sets of the cache
};

static int64_t count_squares(const sweep *s) { return s->batch * ((s->h.count + 1) / 2) * ((s->w.count + 1) / 2); }

static bool axis_suits(const sweep_axis *a) {
    return a->taps == 3 && a->from_step == 1 && a->from_tap == 1 && a->to_step == 1 && a->count > 1;
}

// With fewer channels or squares, the transforms cost more than they save.
bool winograd_suits(const sweep *s) {
    return axis_suits(&s->h) && axis_suits(&s->w) && s->groups == 1 && s->in >= 16 && s->out >= 16 &&
           count_squares(s) >= SQUARES;
}

// ---- Transforms, of `count` channels at a time: along one axis, and then along the other ----

typedef struct {
    int64_t image, y, x;  // of its first result
} square;

static square square_at(const sweep *s, int64_t index) {
    const int64_t across = (s->w.count + 1) / 2, down = (s->h.count + 1) / 2;
    return (square){index / across / down, index / across % down * 2, index % across * 2};
}

static void advance(const sweep *s, square *q) {
    if ((q->x += 2) >= s->w.count) q->x = 0, q->y += 2;
    if (q->y >= s->h.count) q->y = 0, q->image++;
}

// NULL past the edge.
static real *result_at(const sweep *s, square q, int i, int j) {
    if (q.y + i >= s->h.count || q.x + j >= s->w.count) return NULL;
    return s->to + ((q.image * s->h.count + q.y + i) * s->w.count + q.x + j) * s->out;
}

ALWAYS_INLINE void store_places(real *to, int64_t plane, vector v[4][4], int64_t count) {
    UNROLLED for (int place = 0; place < PLACES; place++)
        vector_store_some(to + place * plane, v[place / 4][place % 4], count);
}

ALWAYS_INLINE void load_places(vector v[4][4], const real *from, int64_t plane, int64_t count) {
    UNROLLED for (int place = 0; place < PLACES; place++) v[place / 4][place % 4] =
        vector_load_some(from + place * plane, count);
}

// Applies a step in place to each column of v, and then to each row.
#define BOTH_WAYS(step, v)                                                                     \
    UNROLLED for (int n = 0; n < 4; n++) step(&(v)[0][n], &(v)[1][n], &(v)[2][n], &(v)[3][n]); \
    UNROLLED for (int n = 0; n < 4; n++) step(&(v)[n][0], &(v)[n][1], &(v)[n][2], &(v)[n][3])

ALWAYS_INLINE void set(vector *a, vector *b, vector *c, vector *d, vector w, vector x, vector y, vector z) {
    *a = w, *b = x, *c = y, *d = z;
}

// clang-format off
#define STEP(name, ...) ALWAYS_INLINE void name(vector *pa, vector *pb, vector *pc, vector *pd) { \
    const vector a = *pa, b = *pb, c = *pc, d = *pd, zero = {0}; (void)c, (void)d, (void)zero;    \
    set(pa, pb, pc, pd, __VA_ARGS__);                                                             \
}
STEP(by_b,            a - c,           b + c,           c - b,           b - d)
STEP(by_g,            a,               (a + c + b) / 2, (a + c - b) / 2, c)
STEP(by_a,            a + b + c,       b - c - d,       zero,            zero)
STEP(by_a_transposed, a,               a + b,           a - b,           -b)
STEP(by_g_transposed, a + (b + c) / 2, (b - c) / 2,     (b + c) / 2 + d, zero)
// clang-format on

ALWAYS_INLINE void source_vector(int64_t c, int64_t count, const real *const *pixels, real *to, int64_t plane) {
    vector v[4][4];
    UNROLLED for (int i = 0; i < PLACES; i++) v[i / 4][i % 4] =
        pixels[i] ? vector_load_some(pixels[i] + c, count) : (vector){0};
    BOTH_WAYS(by_b, v);
    store_places(to + c, plane, v, count);
}

// Channels `first` to `first + width` of the source under some squares, to planes with rows of `width`.
static void transform_source(const sweep *s, square q, int64_t squares, int64_t first, int64_t width, real *planes,
                             int64_t plane) {
    for (int64_t row = 0; row < squares; row++, advance(s, &q)) {
        const int64_t y = q.y + s->h.from_first, x = q.x + s->w.from_first;
        const int64_t corner = ((q.image * s->h.from_size + y) * s->w.from_size + x) * s->in + first;
        const real *pixels[PLACES];
        UNROLLED for (int i = 0; i < PLACES; i++) {
            const int64_t at = corner + (i / 4 * s->w.from_size + i % 4) * s->in;
            pixels[i] = sweep_reads(s, y + i / 4, x + i % 4) ? s->from + at : NULL;
        }
        EACH_VECTOR(width, source_vector, pixels, planes + row * width, plane);
    }
}

ALWAYS_INLINE void weight_vector(int64_t c, int64_t count, const sweep *s, const real *from, real *to) {
    vector v[4][4] = {0};
    UNROLLED for (int i = 0; i < 9; i++) v[i / 3][i % 3] =
        vector_load_some(from + sweep_tap(s, i / 3, i % 3) * s->out + c, count);
    BOTH_WAYS(by_g, v);
    const int64_t panel = s->in * TILE_COLUMNS;
    store_places(to + c / TILE_COLUMNS * panel + c % TILE_COLUMNS, s->in * BREADTH + LINE_REALS, v, LANES);
}

ALWAYS_INLINE void result_vector(int64_t c, int64_t count, const sweep *s, const real *from, real *const *pixels,
                                 int64_t first) {
    vector v[4][4];
    load_places(v, from + c, PLANE, count);
    BOTH_WAYS(by_a, v);
    const vector bias = s->bias ? vector_load_some(s->bias + first + c, count) : (vector){0};
    UNROLLED for (int i = 0; i < 4; i++) {
        if (!pixels[i]) continue;
        vector sum = v[i / 2][i % 2] + bias;
        if (s->accumulate) sum += vector_load_some(pixels[i] + first + c, count);
        vector_store_some(pixels[i] + first + c, sum, count);
    }
}

ALWAYS_INLINE void upstream_vector(int64_t c, int64_t count, real *const *pixels, int64_t first, real *to) {
    vector v[4][4] = {0};
    UNROLLED for (int i = 0; i < 4; i++) {
        if (pixels[i]) v[i / 2][i % 2] = vector_load_some(pixels[i] + first + c, count);
    }
    BOTH_WAYS(by_a_transposed, v);
    store_places(to + c, PLANE, v, count);
}

ALWAYS_INLINE void gradient_vector(int64_t c, int64_t count, const real *from, int64_t plane, real *to, int64_t out) {
    vector v[4][4];
    load_places(v, from + c, plane, count);
    BOTH_WAYS(by_g_transposed, v);
    UNROLLED for (int i = 0; i < 9; i++) vector_store_some(to + i * out + c, v[i / 3][i % 3], count);
}

// ---- The sweep ----

// `weights` is [out / BREADTH, PLACES, panels of tiles].
static void sweep_squares(const sweep *s, square first, int64_t squares, const real *weights, real *products) {
    const int64_t source_plane = SQUARES * s->in + LINE_REALS, weight_plane = s->in * BREADTH + LINE_REALS;
    real *sources = products + PLACES * PLANE;
    transform_source(s, first, squares, 0, s->in, sources, source_plane);
    for (int64_t j = 0; j < s->out; j += BREADTH) {
        const int64_t width = spi_min(BREADTH, s->out - j);
        for (int64_t place = 0; place < PLACES; place++) {
            tile_product(&(tile){squares, width, s->in, .a = sources + place * source_plane, .a_row = s->in,
                                 .a_step = 1, .b = weights + (j / BREADTH * PLACES + place) * weight_plane,
                                 .b_row = TILE_COLUMNS, .b_panel = s->in * TILE_COLUMNS, .c = products + place * PLANE,
                                 .c_row = width});
        }
        square q = first;
        for (int64_t row = 0; row < squares; row++, advance(s, &q)) {
            real *pixels[4];
            UNROLLED for (int i = 0; i < 4; i++) pixels[i] = result_at(s, q, i / 2, i % 2);
            EACH_VECTOR(width, result_vector, s, products + row * width, pixels, j);
        }
    }
}

void winograd_sweep(const sweep *s) {
    const int64_t team = sweep_team(s), count = count_squares(s), breadths = spi_ceil_div(s->out, BREADTH);
    const int64_t own = PLACES * (PLANE + SQUARES * s->in + LINE_REALS);
    const int64_t per_breadth = PLACES * (s->in * BREADTH + LINE_REALS);
    real *scratch = spk_scratch(SP_CPU, (size_t)(team * own + breadths * per_breadth) * sizeof(real));
    if (!scratch) return;
    real *weights = scratch + team * own;
    const int64_t even = spi_ceil_div(count, spi_round_up(spi_ceil_div(count, SQUARES), team));
    const int64_t squares = spi_round_up(even, TILE_ROWS);
#pragma omp parallel if (team > 1)
    {
#pragma omp for
        for (int64_t k = 0; k < s->in; k++) {
            for (int64_t j = 0; j < s->out; j += BREADTH) {
                EACH_VECTOR(spi_min(BREADTH, s->out - j), weight_vector, s, s->weights + k * 9 * s->out + j,
                            weights + j / BREADTH * per_breadth + k * TILE_COLUMNS);
            }
        }
#pragma omp for schedule(guided) nowait
        for (int64_t first = 0; first < count; first += squares) {
            sweep_squares(s, square_at(s, first), spi_min(squares, count - first), weights,
                          scratch + omp_get_thread_num() * own);
        }
    }
}

// ---- The weights' gradient: G' [the sum over squares of (A upstream A') * (B' source B)] G ----

enum { SUMS_PLANE = BREADTH * BREADTH + LINE_REALS, GRADIENT_SCRATCH = PLACES * (2 * PLANE + SUMS_PLANE) };

// The block of the gradient from input channel k and output channel j on, over squares `first` to `end`.
static void sum_block(const sweep *s, int64_t k, int64_t j, int64_t first, int64_t end, real *gradient, real *sources) {
    const int64_t height = spi_min(BREADTH, s->in - k), width = spi_min(BREADTH, s->out - j);
    real *upstreams = sources + PLACES * PLANE, *sums = upstreams + PLACES * PLANE;
    for (int64_t next = first; next < end; next += SQUARES) {
        const int64_t squares = spi_min(SQUARES, end - next);
        square q = square_at(s, next);
        transform_source(s, q, squares, k, height, sources, PLANE);
        for (int64_t row = 0; row < squares; row++, advance(s, &q)) {
            real *pixels[4];
            UNROLLED for (int i = 0; i < 4; i++) pixels[i] = result_at(s, q, i / 2, i % 2);
            EACH_VECTOR(width, upstream_vector, pixels, j, upstreams + row * width);
        }
        for (int64_t place = 0; place < PLACES; place++) {
            tile_product(&(tile){height, width, squares, .a = sources + place * PLANE, .a_row = 1, .a_step = height,
                                 .b = upstreams + place * PLANE, .b_row = width, .c = sums + place * SUMS_PLANE,
                                 .c_row = width, .accumulate = next > first});
        }
    }
    for (int64_t i = 0; i < height; i++)
        EACH_VECTOR(width, gradient_vector, sums + i * width, SUMS_PLANE, gradient + (k + i) * 9 * s->out + j, s->out);
}

weight_parts winograd_weight_gradient(const sweep *s) {
    const int64_t team = sweep_team(s), count = count_squares(s), breadths = spi_ceil_div(s->out, BREADTH);
    const int64_t blocks = spi_ceil_div(s->in, BREADTH) * breadths;
    const weight_parts sums = new_weight_parts(s, count_parts(team, blocks, count / SQUARES));
    real *scratch = spk_scratch(SP_CPU, (size_t)(team * GRADIENT_SCRATCH) * sizeof(real));
    if (!scratch || !sums.parts) return (weight_parts){0};
#pragma omp parallel for schedule(dynamic) if (team > 1)
    for (int64_t task = 0; task < blocks * sums.count; task++) {
        const int64_t part = task % sums.count, block = task / sums.count;
        sum_block(s, block / breadths * BREADTH, block % breadths * BREADTH, count * part / sums.count,
                  count * (part + 1) / sums.count, sums.parts + part * sweep_weight_count(s),
                  scratch + omp_get_thread_num() * GRADIENT_SCRATCH);
    }
    return sums;
}
