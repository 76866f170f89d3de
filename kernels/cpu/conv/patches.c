// Any sweep, as a matrix product. The left factor has a row for each pixel, with the channels of all its taps side by
// side. It never exists whole: each block is gathered just before the tiles use it.
#include "kernels/cpu/conv/sweep.h"

enum {
    ROWS = 16 * TILE_ROWS,
    DEPTH = 256,
    BREADTH = 1024 / sizeof(real),
    PATCH_ROW = DEPTH + LINE_REALS,  // with room for a vector past the end, and no power of two
    PATCHES = ROWS * PATCH_ROW,
    NARROW = 4,
};

// Some successive pixels of the grid.
typedef struct {
    int64_t first, count;
    int64_t y[ROWS], x[ROWS], from[ROWS];  // the first tap's row, and its element in that and in the whole source
    int64_t to_first;
    int32_t to[ROWS];  // the pixels of the result, counted from `to_first`
} pixels;

static void locate(const sweep *s, int64_t first, int64_t count, pixels *p) {
    const sweep_axis *h = &s->h, *w = &s->w;
    int64_t j = first % w->count, i = first / w->count % h->count, b = first / w->count / h->count;
    const int64_t channels = s->groups * s->in;
    p->first = first, p->count = count;
    for (int64_t r = 0; r < count; r++) {
        p->y[r] = h->from_first + i * h->from_step, p->x[r] = (w->from_first + j * w->from_step) * channels;
        p->from[r] = (b * h->from_size + p->y[r]) * w->from_size * channels + p->x[r];
        const int64_t to = (b * h->to_size + h->to_first + i * h->to_step) * w->to_size + w->to_first + j * w->to_step;
        if (r == 0) p->to_first = to;
        p->to[r] = (int32_t)(to - p->to_first);
        if (++j == w->count) j = 0, i++;
        if (i == h->count) i = 0, b++;
    }
}

static bool reads_in_order(const sweep_axis *a) {
    return a->taps == 1 && a->from_first == 0 && a->from_step == 1 && a->count == a->from_size;
}

// The last vector runs over into the next place, which is filled later.
ALWAYS_INLINE void copy_run(real *to, const real *from, int64_t count, bool zeros) {
    int64_t c = 0;
    for (; c + LANES <= count; c += LANES) {
        vector x = zeros ? (vector){0} : vector_load(from + c);
        KEEP_VECTOR(x);  // or this becomes a call of memcpy
        vector_store(to + c, x);
    }
    if (c < count) vector_store(to + c, zeros ? (vector){0} : vector_load_first(from + c, count - c));
}

// For each pixel, `count` elements from `dy` rows and `shift` elements past its first tap.
ALWAYS_INLINE void copy_runs(const sweep *s, const pixels *p, const real *source, int64_t dy, int64_t shift,
                             int64_t count, real *to, int64_t stride) {
    const int64_t channels = s->groups * s->in, line = s->w.from_size * channels, height = s->h.from_size;
    for (int64_t r = 0, rows = p->count; r < rows; r++, to += stride) {
        const int64_t start = p->x[r] + shift, at = p->from[r] + dy * line + shift;
        const bool has_row = (uint64_t)(p->y[r] + dy) < (uint64_t)height;
        if (has_row && start >= 0 && start + count <= line) {
            copy_run(to, source + at, count, false);
        } else {
            copy_run(to, NULL, count, true);
            for (int64_t c = spi_max(-start, 0); has_row && c < spi_min(count, line - start); c++)
                to[c] = source[at + c];
        }
    }
}

// Columns `first` to `first + depth` of the pixels' rows, which are *row apart.
static const real *gather(const sweep *s, const pixels *p, int64_t group, int64_t first, int64_t depth, real *patches,
                          int64_t *row) {
    const int64_t channels = s->groups * s->in;
    const real *source = s->from + group * s->in;
    *row = channels;
    if (reads_in_order(&s->h) && reads_in_order(&s->w)) return source + p->first * channels + first;
    const int64_t stride = *row = spi_round_up(depth, LINE_REALS) + LINE_REALS;
    // With few channels, taps that lie side by side are copied as one run, which an edge may then cut.
    const int64_t run = s->in < LANES && s->groups == 1 && s->w.from_tap == 1 ? s->w.taps * s->in : s->in;
    for (int64_t done = 0, count = 0; done < depth; done += count) {
        const int64_t k = first + done, tap = k / s->in, dy = tap / s->w.taps * s->h.from_tap;
        const int64_t shift = tap % s->w.taps * s->w.from_tap * channels + k % s->in;
        count = spi_min(run - k % run, depth - done);
        // The first copy knows that it has no whole vector.
        if (count < LANES) copy_runs(s, p, source, dy, shift, spi_min(count, LANES - 1), patches + done, stride);
        if (count >= LANES) copy_runs(s, p, source, dy, shift, count, patches + done, stride);
    }
    return patches;
}

// The size of nearly equal blocks.
static int64_t even_depth(int64_t size) {
    return size ? spi_round_up(spi_ceil_div(size, spi_ceil_div(size, DEPTH)), LINE_REALS) : 1;
}

// So few channels would leave most lanes idle, so vectors then run along the rows of the left factor.
static bool is_narrow(const sweep *s) { return s->out <= NARROW && s->h.taps * s->w.taps * s->in >= 32; }

// ---- The sweep ----

// [groups, count, depth, width]: the right factor, in panels of columns. For a narrow sweep a panel is one column.
typedef struct {
    real *values;
    int64_t count, depth, width;
} panels;

// Row k of every panel of a group.
static void pack_row(const sweep *s, const panels *b, int64_t group, int64_t k) {
    const int64_t tap = sweep_tap(s, k / s->in / s->w.taps, k / s->in % s->w.taps);
    const real *from = s->weights + ((group * s->in + k % s->in) * s->h.all_taps * s->w.all_taps + tap) * s->out;
    for (int64_t panel = 0; panel < b->count; panel++) {
        memcpy(b->values + ((group * b->count + panel) * b->depth + k) * b->width, from + panel * b->width,
               (size_t)spi_min(b->width, s->out - panel * b->width) * sizeof(real));
    }
}

static void multiply_block(const sweep *s, const panels *b, const pixels *p, int64_t group, int64_t j, real *patches) {
    const int64_t depth = even_depth(b->depth), column = group * s->out + j;
    tile t = {p->count,
              spi_min(BREADTH, s->out - j),
              .a_step = 1,
              .b_row = b->width,
              .b_panel = b->depth * b->width,
              .c = s->to + p->to_first * s->groups * s->out + column,
              .c_row = s->groups * s->out,
              .c_index = p->to};
    // With no tap at all, one empty product still writes the bias.
    for (int64_t k = 0; k == 0 || k < b->depth; k += depth) {
        t.k = spi_min(depth, b->depth - k);
        t.a = gather(s, p, group, k, t.k, patches, &t.a_row);
        t.b = b->values + ((group * b->count + j / b->width) * b->depth + k) * b->width;
        t.accumulate = s->accumulate || k > 0;
        t.bias = s->bias && k == 0 ? s->bias + column : NULL;
        tile_product(&t);
    }
}

static void multiply_narrow(const sweep *s, const panels *b, const pixels *p, int64_t group, real *patches) {
    real sums[ROWS][NARROW];
    tile t = {p->count, s->out, .b_row = b->depth, .c = sums[0], .c_row = NARROW};
    for (int64_t k = 0, depth = even_depth(b->depth); k < b->depth; k += depth) {
        t.k = spi_min(depth, b->depth - k);
        t.a = gather(s, p, group, k, t.k, patches, &t.a_row);
        t.b = b->values + group * s->out * b->depth + k;
        t.accumulate = k > 0;
        tile_dots(&t);
    }
    for (int64_t r = 0; r < p->count; r++) {
        real *to = s->to + ((p->to_first + p->to[r]) * s->groups + group) * s->out;
        for (int64_t c = 0; c < s->out; c++)
            to[c] = sums[r][c] + (s->bias ? s->bias[group * s->out + c] : 0) + (s->accumulate ? to[c] : 0);
    }
}

void patch_sweep(const sweep *s) {
    const int64_t team = sweep_team(s), count = sweep_pixels(s), breadths = spi_ceil_div(s->out, BREADTH);
    const int64_t width = is_narrow(s) ? 1 : spi_min(s->out, TILE_COLUMNS);
    panels b = {NULL, spi_ceil_div(s->out, width), s->h.taps * s->w.taps * s->in, width};
    real *patches =
        spk_scratch(SP_CPU, (size_t)(team * PATCHES + s->groups * b.count * b.depth * b.width) * sizeof(real));
    if (!patches) return;
    b.values = patches + team * PATCHES;
    // The results of a block are to be under 2^31 pixels apart.
    const int64_t most = spi_max(1, spi_min(ROWS, INT32_MAX / (s->h.to_size * s->w.to_size) - 1));
    const int64_t even = spi_ceil_div(count, spi_round_up(spi_ceil_div(count, most), team));
    const int64_t rows = spi_min(most, spi_round_up(even, TILE_ROWS)), blocks = spi_ceil_div(count, rows);
#pragma omp parallel if (team > 1)
    {
#pragma omp for
        for (int64_t row = 0; row < s->groups * b.depth; row++) pack_row(s, &b, row / b.depth, row % b.depth);
#pragma omp for schedule(guided) nowait
        for (int64_t task = 0; task < blocks * breadths; task++) {
            const int64_t first = task % blocks * rows;
            pixels p;
            locate(s, first, spi_min(rows, count - first), &p);
            real *own = patches + omp_get_thread_num() * PATCHES;
            for (int64_t group = 0; group < s->groups; group++) {
                if (is_narrow(s)) multiply_narrow(s, &b, &p, group, own);
                if (!is_narrow(s)) multiply_block(s, &b, &p, group, task / blocks * BREADTH, own);
            }
        }
    }
}

// ---- The weights' gradient: the left factor, transposed, times the upstream ----

// A block of the gradient of one group's weights, over some pixels.
typedef struct {
    int64_t group, k, depth, j, first, end;
} gradient_task;

static void sum_block(const sweep *s, gradient_task task, real *gradient, real *patches) {
    const int64_t taps = s->h.taps * s->w.taps, channels = s->groups * s->out;
    real *packed = patches + PATCHES;
    int32_t rows[DEPTH];
    for (int64_t i = 0; i < task.depth; i++) rows[i] = (int32_t)((task.k + i) % s->in * taps + (task.k + i) / s->in);
    tile t = {task.depth,      spi_min(BREADTH, s->out - task.j),
              .a_row = 1,      .c = gradient + task.group * s->in * taps * s->out + task.j,
              .c_row = s->out, .c_index = rows};
    for (int64_t first = task.first; first < task.end; first += ROWS) {
        pixels p;
        locate(s, first, t.k = spi_min(ROWS, task.end - first), &p);
        t.a = gather(s, &p, task.group, task.k, task.depth, patches, &t.a_step);
        t.b = s->to + first * channels + task.group * s->out + task.j, t.b_row = channels;
        if (t.n > TILE_COLUMNS && t.m > 2 * TILE_ROWS) {
            tile_pack(packed, t.b, channels, 1, t.k, t.n);
            t.b = packed, t.b_row = TILE_COLUMNS, t.b_panel = t.k * TILE_COLUMNS;
        }
        t.accumulate = first > task.first;
        tile_product(&t);
    }
}

// The same as its transpose.
static void sum_narrow(const sweep *s, gradient_task task, real *gradient, real *patches) {
    const int64_t taps = s->h.taps * s->w.taps, channels = s->groups * s->out;
    real sums[NARROW][DEPTH] = {0};
    tile t = {s->out, task.depth, .a_row = 1, .a_step = channels, .c = sums[0], .c_row = DEPTH, .accumulate = true};
    for (int64_t first = task.first; first < task.end; first += ROWS) {
        pixels p;
        locate(s, first, t.k = spi_min(ROWS, task.end - first), &p);
        t.a = s->to + first * channels + task.group * s->out;
        t.b = gather(s, &p, task.group, task.k, task.depth, patches, &t.b_row);
        tile_product(&t);
    }
    for (int64_t i = 0, k = task.k; i < task.depth; i++, k++) {
        real *to = gradient + ((task.group * s->in + k % s->in) * taps + k / s->in) * s->out;
        for (int64_t c = 0; c < s->out; c++) to[c] = sums[c][i];
    }
}

weight_parts patch_weight_gradient(const sweep *s) {
    const int64_t team = sweep_team(s), count = sweep_pixels(s), all = s->h.taps * s->w.taps * s->in;
    const int64_t depth = even_depth(all), depths = spi_ceil_div(all, depth), breadths = spi_ceil_div(s->out, BREADTH);
    const int64_t blocks = s->groups * depths * breadths, own = PATCHES + ROWS * BREADTH;
    const weight_parts sums = new_weight_parts(s, count_parts(team, blocks, spi_ceil_div(count, ROWS)));
    real *scratch = spk_scratch(SP_CPU, (size_t)(team * own) * sizeof(real));
    if (!scratch || !sums.parts) return (weight_parts){0};
#pragma omp parallel for schedule(dynamic) if (team > 1)
    for (int64_t task = 0; task < blocks * sums.count; task++) {
        const int64_t part = task % sums.count, block = task / sums.count, k = block / breadths % depths * depth;
        (is_narrow(s) ? sum_narrow : sum_block)(
            s,
            (gradient_task){block / breadths / depths, k, spi_min(depth, all - k), block % breadths * BREADTH,
                            count * part / sums.count, count * (part + 1) / sums.count},
            sums.parts + part * sweep_weight_count(s), scratch + omp_get_thread_num() * own);
    }
    return sums;
}
