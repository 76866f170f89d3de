// Matrix products of bf16 factors, summed in f32. A task is a block of the result, and no factor is ever copied whole.
//
// Blocks of the factors are packed into words of 32 bits: two neighbours along k where the CPU has AVX-512's dot
// product of such pairs, and elsewhere one element widened, for tile_product. Beside a few rows the other factor is
// read once, where it lies.
#include "kernels/cpu/matmul_bf16.h"

#include "kernels/cpu/bf16.h"
#include "kernels/cpu/tile.h"

#ifdef REAL_IS_FLOAT

enum {
    // A packed block [words, BREADTH] of b stays in the second cache, which has 1 MB or more beside dot products.
    WORDS = 256,
    PAIR_WORDS = 384,
    BREADTH = 256,
    GROUP = 64,               // the columns of one call of a register tile
    HEIGHT = 16 * TILE_ROWS,  // the rows of a column-major a that are packed at once
    MOST_ROWS = 8 * HEIGHT,   // of a task
    FEW_ROWS = 16,
    STREAMED_ROWS = 4,
    THREAD_WORK = 1 << 16,  // the multiply-adds that make a thread worth starting
};

// The rows of a, or the columns of b. One of the strides is 1.
typedef struct {
    const uint16_t *data;
    int64_t lines, depth, line_stride, step_stride;
} factor;

static factor part_of(factor x, int64_t line, int64_t lines, int64_t step, int64_t depth) {
    return (factor){x.data + line * x.line_stride + step * x.step_stride, spi_min(lines, x.lines - line),
                    spi_min(depth, x.depth - step), x.line_stride, x.step_stride};
}

typedef struct {
    const spk_product *product;
    factor a, b;
    bool swapped;                 // a is the right factor, and b the left
    int64_t batch, line, column;  // where its results start
    real *a_words, *b_words, *sums;
    int64_t sums_row;
} task;

// ---- Pairs ----

typedef uint32_t pairs __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t __attribute__((may_alias)) word;

static bool has_dot_products(void) {
#ifdef VECTOR_AVX512
    return __builtin_cpu_supports("avx512bf16");
#else
    return false;
#endif
}

ALWAYS_INLINE pairs load_pairs(const void *from) {
    pairs x;
    memcpy(&x, from, sizeof x);
    return x;
}

// sum + the two products of each lane.
ALWAYS_INLINE vector add_products(vector sum, pairs a, pairs b, bool dots) {
#ifdef VECTOR_AVX512
    if (dots) {  // an intrinsic would need a variant of its own
        __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
        return sum;
    }
#endif
    (void)dots;
    return sum + (vector)(a << 16) * (vector)(b << 16) + (vector)(a & 0xFFFF0000) * (vector)(b & 0xFFFF0000);
}

// ---- Packing ----

static int64_t words_of(int64_t depth, bool paired) { return paired ? (depth + 1) / 2 : depth; }

// Each word is `high` above `low`, or above zeros.
ALWAYS_INLINE void join(word *to, const uint16_t *low, const uint16_t *high, int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++) to[i] = (low ? low[i] : 0) | (high ? (uint32_t)high[i] << 16 : 0);
}

// to [lines, words], for a step stride of 1.
static void pack_lines(real *to, int64_t to_row, factor x, bool paired) {
    for (int64_t line = 0; line < x.lines; line++, to += to_row, x.data += x.line_stride) {
        for (int64_t p = 0; p < x.depth; p += 32) __builtin_prefetch(x.data + TILE_ROWS * x.line_stride + p, 0, 2);
        if (paired) {
            to[(x.depth - 1) / 2] = 0;
            memcpy(to, x.data, (size_t)x.depth * sizeof *x.data);
        } else {
            join((word *)to, NULL, x.data, x.depth);
        }
    }
}

// to [words, lines], for a line stride of 1.
ALWAYS_INLINE void pack_steps_of(real *to, int64_t to_row, factor x, int64_t lines, bool paired) {
    for (int64_t p = 0; p < x.depth; p += 1 + paired, to += to_row) {
        const uint16_t *from = x.data + p * x.step_stride;
        for (int64_t i = 0; i < lines; i += 32) {
            __builtin_prefetch(from + 16 * x.step_stride + i, 0, 2);
            if (paired) __builtin_prefetch(from + 17 * x.step_stride + i, 0, 2);
        }
        if (!paired) {
            join((word *)to, NULL, from, lines);
        } else if (p + 1 < x.depth) {
            join((word *)to, from, from + x.step_stride, lines);
        } else {
            join((word *)to, from, NULL, lines);
        }
    }
}

static void pack_steps(real *to, int64_t to_row, factor x, bool paired) {
    x.lines == TILE_COLUMNS ? pack_steps_of(to, to_row, x, TILE_COLUMNS, paired)
                            : pack_steps_of(to, to_row, x, x.lines, paired);
}

// to [lines, words], for up to HEIGHT lines.
static void pack_left(real *to, int64_t to_row, factor a, bool paired) {
    enum { RUN = 16 };
    _Alignas(64) real steps[RUN * HEIGHT];
    if (a.step_stride == 1) pack_lines(to, to_row, a, paired);
    for (int64_t w = 0; a.step_stride != 1 && w < words_of(a.depth, paired); w += RUN) {
        const factor run = part_of(a, 0, a.lines, w << paired, RUN << paired);
        pack_steps(steps, HEIGHT, run, paired);
        tile_transpose(to + w, to_row, steps, HEIGHT, words_of(run.depth, paired), a.lines);
    }
}

// Into panels [words, TILE_COLUMNS], as from tile_pack.
static void pack_right(real *panels, factor b, bool paired) {
    enum { ROW = PAIR_WORDS + LINE_REALS, RUN = 8 };
    const int64_t words = words_of(b.depth, paired);
    _Alignas(64) real lines[RUN * ROW];
    for (int64_t j = 0; b.step_stride == 1 && j < b.lines; j += RUN) {
        const factor run = part_of(b, j, RUN, 0, b.depth);
        pack_lines(lines, ROW, run, paired);
        tile_transpose(panels + (j - j % TILE_COLUMNS) * words + j % TILE_COLUMNS, TILE_COLUMNS, lines, ROW, run.lines,
                       words);
    }
    // A few steps at a time, so that reads and writes both run along memory.
    for (int64_t w = 0; b.step_stride != 1 && w < words; w += RUN) {
        for (int64_t j = 0; j < b.lines; j += TILE_COLUMNS)
            pack_steps(panels + j * words + w * TILE_COLUMNS, TILE_COLUMNS,
                       part_of(b, j, TILE_COLUMNS, w << paired, RUN << paired), paired);
    }
}

// ---- Results ----

static int64_t place_of(const task *t, int64_t line) {
    const int64_t *stride = t->product->out->stride, across = t->product->out->size[2];
    line += t->line;
    return t->batch * stride[0] + (t->swapped ? t->column * across + line : line * across + t->column);
}

ALWAYS_INLINE void add_elements(real *sums, const void *from, bool narrow, int64_t at, int64_t step, int64_t count) {
    if (from && narrow) {
        for (int64_t j = 0; j < count; j++) sums[j] += from_bf16(((const uint16_t *)from)[at + j * step]);
    } else if (from) {
        for (int64_t j = 0; j < count; j++) sums[j] += ((const real *)from)[at + j * step];
    }
}

ALWAYS_INLINE void write_line(const task *t, int64_t line, real *restrict sums, bool swapped) {
    const spk_product *product = t->product;
    const bool narrow = product->out->dtype == SP_BF16;
    const int64_t at = place_of(t, line), step = swapped ? product->out->size[2] : 1, count = t->b.lines;
    void *out = spk_data(product->out);
    add_elements(sums, spi_address(product->bias), narrow, swapped ? t->line + line : t->column, !swapped, count);
    add_elements(sums, spi_address(product->addend), narrow, at, step, count);
    if (narrow) {
        for (int64_t j = 0; j < count; j++) ((uint16_t *)out)[at + j * step] = to_bf16(sums[j]);
    } else {
        for (int64_t j = 0; j < count; j++) ((real *)out)[at + j * step] = sums[j];
    }
}

// Adds the bias and the addend to some lines of sums, and stores them.
static void write_lines(const task *t, int64_t first, int64_t count, real *sums) {
    for (int64_t i = first; i < first + count; i++, sums += t->sums_row)
        t->swapped ? write_line(t, i, sums, true) : write_line(t, i, sums, false);
}

// ---- Many rows ----

// tile_product for pairs, on one panel. It takes whole vectors and TILE_ROWS rows, for which all three have room.
ALWAYS_INLINE void pair_block(const tile *t, int64_t vectors) {
    vector sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
        UNROLLED for (int64_t v = 0; v < vectors; v++) sums[r][v] = (vector){0};
    }
    const word *a = (const word *)t->a;
    const real *b = t->b;
    for (int64_t left = t->k; left > 0; left--, a++, b += TILE_COLUMNS) {
        pairs x[TILE_VECTORS];
        UNROLLED for (int64_t v = 0; v < vectors; v++) x[v] = load_pairs(b + v * LANES);
        UNROLLED for (int64_t r = 0; r < TILE_ROWS; r++) {
            const pairs own = a[r * (PAIR_WORDS + LINE_REALS)] + (pairs){0};
            UNROLLED for (int64_t v = 0; v < vectors; v++) sums[r][v] = add_products(sums[r][v], own, x[v], true);
        }
    }
    const bool accumulate = t->accumulate;
    const int64_t c_row = t->c_row;
    real *c = t->c;
    UNROLLED for (int r = 0; r < TILE_ROWS; r++, c += c_row) {
        UNROLLED for (int64_t v = 0; v < vectors; v++)
            vector_store(c + v * LANES, accumulate ? sums[r][v] + vector_load(c + v * LANES) : sums[r][v]);
    }
}

static void pair_product(const tile *t) {
    t->n > TILE_COLUMNS / 2 ? pair_block(t, TILE_VECTORS) : pair_block(t, TILE_VECTORS / 2);
}

// Fetches where a group of columns will go, behind its arithmetic.
static void fetch_results(const task *t, const tile *block, int64_t line, int64_t column, bool last) {
    const int64_t size = t->product->out->dtype == SP_BF16 ? 2 : 4, row = t->product->out->size[2] * size;
    const char *out = (const char *)spk_data(t->product->out) + (place_of(t, line) + column) * size;
    for (int64_t r = 0; r < block->m; r++) {
        for (int64_t j = 0; block->accumulate && j < GROUP; j += LINE_REALS)
            __builtin_prefetch(block->c + r * block->c_row + j, 1, 2);
        for (int64_t at = 0; last && !t->swapped && at < GROUP * size; at += 64)
            __builtin_prefetch(out + r * row + at, 1, 2);
    }
}

static void multiply_blocked(const task *t) {
    const bool paired = has_dot_products();
    const int64_t k = t->a.depth, most = paired ? 2 * PAIR_WORDS : WORDS, a_row = PAIR_WORDS + LINE_REALS;
    const int64_t depth = spi_round_up(spi_ceil_div(k, spi_ceil_div(k, most)), 32);
    const int64_t height = t->a.step_stride == 1 ? TILE_ROWS : HEIGHT;
    for (int64_t p = 0; p < k; p += depth) {
        const int64_t words = words_of(spi_min(depth, k - p), paired);
        const bool last = p + depth >= k;
        pack_right(t->b_words, part_of(t->b, 0, t->b.lines, p, depth), paired);
        for (int64_t i = 0; i < t->a.lines; i += TILE_ROWS) {
            if (i % height == 0) pack_left(t->a_words, a_row, part_of(t->a, i, height, p, depth), paired);
            real *sums = t->sums + (depth < k ? i * t->sums_row : 0);
            tile block = {spi_min(TILE_ROWS, t->a.lines - i),
                          .k = words,
                          .a = t->a_words + i % height * a_row,
                          .a_row = a_row,
                          .a_step = 1,
                          .b_row = TILE_COLUMNS,
                          .b_panel = words * TILE_COLUMNS,
                          .c_row = t->sums_row,
                          .accumulate = p > 0};
            for (int64_t j = 0; j < t->b.lines; j += GROUP) {
                block.n = spi_min(GROUP, t->b.lines - j), block.b = t->b_words + j * words, block.c = sums + j;
                fetch_results(t, &block, i, j, last);
                paired ? pair_product(&block) : tile_product(&block);
            }
            if (last) write_lines(t, i, block.m, sums);
        }
    }
}

// ---- A few rows, where the time goes into reading b ----

enum {
    DOT_ROWS = VECTOR_REGISTERS / 8,
    DOT_COLUMNS = 4,
    LEAD = 512,
    DOT_WORDS = 2048,
    DOT_ROW = DOT_WORDS + LINE_REALS
};

// Adds to their sums the dot products of packed rows of a with lines 0, gap, 2 gap and 3 gap of b.
ALWAYS_INLINE void dot_block(real *sums, int64_t sums_row, const real *a, factor b, int64_t gap, int rows, bool dots) {
    const uint16_t *lines[DOT_COLUMNS];  // past the edge the last is read again
    vector totals[DOT_ROWS][DOT_COLUMNS] = {0};
    UNROLLED for (int s = 0; s < DOT_COLUMNS; s++) lines[s] = b.data + spi_min(s * gap, b.lines - 1) * b.line_stride;
    for (int64_t p = 0; p < b.depth; p += 2 * (int64_t)LANES) {
        UNROLLED for (int s = 0; s < DOT_COLUMNS; s++) {
            __builtin_prefetch(lines[s] + p + LEAD);
            const pairs y = load_pairs(lines[s] + p);
            UNROLLED for (int64_t r = 0; r < rows; r++) totals[r][s] =
                add_products(totals[r][s], load_pairs(a + r * DOT_ROW + p / 2), y, dots);
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) {
        quad four;
        vector_sum_four(totals[r], &four);
        UNROLLED for (int s = 0; s < DOT_COLUMNS; s++) {
            if (s * gap < b.lines) sums[r * sums_row + s * gap] += four[s];
        }
    }
}

// As in tile_dots, a block takes a line from each quarter of b.
ALWAYS_INLINE void dot_lines(const task *t, factor b, bool dots) {
    const int64_t gap = spi_ceil_div(b.lines, DOT_COLUMNS);
    for (int64_t j = 0; j < gap; j++) {
        const factor lines = part_of(b, j, b.lines, 0, b.depth);
        for (int64_t i = 0, rows = 0; i < t->a.lines; i += rows) {
            real *sums = t->sums + i * t->sums_row + j;
            const real *a = t->a_words + i * DOT_ROW;
            rows = t->a.lines - i >= DOT_ROWS ? DOT_ROWS : t->a.lines - i >= 2 ? 2 : 1;
            if (rows == 1) dot_block(sums, t->sums_row, a, lines, gap, 1, dots);
            if (rows == 2) dot_block(sums, t->sums_row, a, lines, gap, 2, dots);
            if (rows > 2) dot_block(sums, t->sums_row, a, lines, gap, DOT_ROWS, dots);
        }
    }
}

// For a b whose lines are contiguous, as a Linear's weights are.
static void add_dot_products(const task *t) {
    const int64_t k = t->a.depth, whole = k - k % (2 * (int64_t)LANES), depth = 2 * (int64_t)DOT_WORDS;
    for (int64_t p = 0; p < whole; p += depth) {
        const factor b = part_of(t->b, 0, t->b.lines, p, spi_min(depth, whole - p));
        pack_left(t->a_words, DOT_ROW, part_of(t->a, 0, t->a.lines, p, b.depth), true);
        has_dot_products() ? dot_lines(t, b, true) : dot_lines(t, b, false);
    }
    if (whole == k) return;
    // What fills no vector of pairs is widened.
    enum { REST = 2 * LANES };
    pack_left(t->a_words, REST, part_of(t->a, 0, t->a.lines, whole, REST), false);
    pack_lines(t->b_words, REST, part_of(t->b, 0, t->b.lines, whole, REST), false);
    tile_dots(&(tile){t->a.lines, t->b.lines, k - whole, .a = t->a_words, .a_row = REST, .b = t->b_words, .b_row = REST,
                      .c = t->sums, .c_row = t->sums_row, .accumulate = true});
}

ALWAYS_INLINE void add_steps(const task *t, int64_t p, int count) {
    const uint16_t *b = t->b.data + p * t->b.step_stride;
    const int64_t stride = t->b.step_stride, columns = t->b.lines;
    for (int64_t i = 0; i < t->a.lines; i++) {
        real own[8], *sums = t->sums + i * t->sums_row;
        UNROLLED for (int s = 0; s < count; s++) own[s] =
            from_bf16(t->a.data[i * t->a.line_stride + (p + s) * t->a.step_stride]);
#pragma omp simd
        for (int64_t j = 0; j < columns; j++) {
            real sum = sums[j];
            UNROLLED for (int s = 0; s < count; s++) sum += own[s] * from_bf16(b[s * stride + j]);
            sums[j] = sum;
        }
    }
}

// For the other layout, which goes by in as many streams as the prefetcher can follow.
static void add_streamed_products(const task *t) {
    int64_t p = 0;
    for (; p + 8 <= t->a.depth; p += 8) add_steps(t, p, 8);
    for (; p < t->a.depth; p++) add_steps(t, p, 1);
}

// ---- Tasks ----

typedef enum { BLOCKED, DOTTED, STREAMED } method;

static void run_task(const task *t, method how) {
    if (how == BLOCKED) {
        multiply_blocked(t);
        return;
    }
    memset(t->sums, 0, (size_t)(t->a.lines * t->sums_row) * sizeof(real));
    how == DOTTED ? add_dot_products(t) : add_streamed_products(t);
    write_lines(t, 0, t->a.lines, t->sums);
}

static factor factor_of(const spk_product *product, bool left, int64_t batch) {
    const spi_view *x = left ? product->a : product->b;
    const int across = left ? 1 : 2, along = 3 - across;
    return (factor){(const uint16_t *)spk_data(x) + batch * x->stride[0], x->size[across], x->size[along],
                    x->stride[across], x->stride[along]};
}

void multiply_bf16(const spk_product *product) {
    const int64_t *size = product->out->size, batch = size[0];
    const bool swapped = size[2] <= STREAMED_ROWS && size[2] < size[1];
    const factor a = factor_of(product, !swapped, 0), b = factor_of(product, swapped, 0);
    const method how = a.depth == 0                                ? STREAMED
                       : b.step_stride == 1 && a.lines <= FEW_ROWS ? DOTTED
                       : a.lines <= STREAMED_ROWS                  ? STREAMED
                                                                   : BLOCKED;
    const double work = (double)batch * (double)(a.lines + TILE_ROWS) * (double)(b.lines + LANES) * (double)a.depth;
    const int64_t team = work < 2 * THREAD_WORK ? 1 : omp_get_max_threads();

    // The longer side of a task is cut until the threads have equal shares, or many each.
    int64_t down = spi_ceil_div(a.lines, MOST_ROWS),
            across = spi_ceil_div(b.lines, how == STREAMED && a.depth ? 16 * BREADTH : BREADTH);
    while (batch * down * across % team != 0 && batch * down * across < 4 * team)
        ++*(how == BLOCKED && a.lines / down > b.lines / across ? &down : &across);
    const int64_t rows = spi_round_up(spi_ceil_div(a.lines, down), TILE_ROWS);
    const int64_t columns = spi_round_up(spi_ceil_div(b.lines, across), how == BLOCKED ? GROUP : 2 * LINE_REALS);
    down = spi_ceil_div(a.lines, rows), across = spi_ceil_div(b.lines, columns);

    const int64_t a_words = spi_max((int64_t)HEIGHT * (PAIR_WORDS + LINE_REALS), (int64_t)FEW_ROWS * DOT_ROW);
    const int64_t b_words = (int64_t)PAIR_WORDS * BREADTH, sums_row = columns + LINE_REALS;
    const int64_t reals = a_words + b_words + rows * sums_row, tasks = batch * down * across;
    real *scratch = spk_scratch(SP_CPU, (size_t)(team * reals) * sizeof(real));
    if (!scratch) return;

    // Cores are seldom equally fast, so long tasks go to whichever thread is free. Short ones stream on through b.
    const int64_t together =
        how == BLOCKED && work >= 64.0 * THREAD_WORK * (double)tasks ? 1 : spi_ceil_div(tasks, team);
#pragma omp parallel for schedule(dynamic, together) if (team > 1)
    for (int64_t i = 0; i < tasks; i++) {
        real *mine = scratch + omp_get_thread_num() * reals;
        const int64_t own = i / across / down, line = i / across % down * rows, column = i % across * columns;
        run_task(&(task){product, part_of(factor_of(product, !swapped, own), line, rows, 0, a.depth),
                         part_of(factor_of(product, swapped, own), column, columns, 0, a.depth), swapped, own, line,
                         column, mine, mine + a_words, mine + a_words + b_words, sums_row},
                 how);
    }
}

#endif
