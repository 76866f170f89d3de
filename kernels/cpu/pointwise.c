// A map runs in chunks: operands that are not already contiguous reals are converted into small buffers, so one plain
// loop for each op serves every dtype and stride.
#include "kernels/pointwise.h"

#include "kernels/cpu/bf16.h"
#include "kernels/cpu/f16.h"
#include "kernels/cpu/vector.h"

typedef real T;
#define T(x) ((T)(x))

enum { CHUNK = 1024, TILE_HEIGHT = 32, SHORT_ROW = 128, VIEWS = SPK_OPERANDS + 1 };

// ---- The loops ----

typedef void chunk_loop(T *out, const T *as, const T *bs, const T *gs, int64_t count);

ALWAYS_INLINE known_arguments look_at(spk_pointwise_op op, const T *as, const T *bs, int64_t count) {
    if (REAL_DTYPE == SP_I64) return ANY_ARGUMENTS;
    T rare = 0;  // a count, since not every instruction set can turn a comparison of reals into an integer
    if (op == SPK_OP_sin || op == SPK_OP_cos) {
#pragma omp simd reduction(+ : rare)
        for (int64_t i = 0; i < count; i++) rare += is_near_angle(as[i]) ? (T)0 : (T)1;
        return rare ? ANY_ARGUMENTS : COMMON_ARGUMENTS;
    }
    if (op != SPK_OP_pow) return ANY_ARGUMENTS;
    // The gradient has an exponent of one less.
    if (spk_is_small_whole(bs[0]) && bs[0] > -8 && !memcmp(bs, bs + 1, (size_t)(count - 1) * sizeof *bs))
        return ONE_SMALL_EXPONENT;
    if (REAL_DTYPE == SP_F64) return ANY_ARGUMENTS;
#pragma omp simd reduction(+ : rare)
    for (int64_t i = 0; i < count; i++) rare += LIBM(copysign)(1, as[i]) > 0 && bs[i] - bs[i] == 0 ? (T)0 : (T)1;
    return rare ? ANY_ARGUMENTS : COMMON_ARGUMENTS;
}

#define LOOP_IF(kind, formula, ...)                               \
    if (known == (kind)) {                                        \
        enum { KNOWN_ARGUMENTS = (kind) };                        \
        _Pragma("omp simd") for (int64_t i = 0; i < count; i++) { \
            __VA_ARGS__;                                          \
            out[i] = (formula);                                   \
        }                                                         \
    }

// For most ops the compiler sees that only the first loop can run.
#define LOOP(name, part, variables, formula)                                                  \
    static void name##_##part(T *out, const T *as, const T *bs, const T *gs, int64_t count) { \
        const known_arguments known = look_at(SPK_OP_##name, as, bs, count);                  \
        const T first_b = bs[0];                                                              \
        (void)gs, (void)first_b;                                                              \
        LOOP_IF(ANY_ARGUMENTS, formula, variables)                                            \
        LOOP_IF(COMMON_ARGUMENTS, formula, variables)                                         \
        LOOP_IF(ONE_SMALL_EXPONENT, formula, variables)                                       \
    }

// A gradient has only the variables that the table says it reads, so the compiler objects to one too few or too many.
#define THIS_B (KNOWS(ONE_SMALL_EXPONENT) ? first_b : bs[i])
#define VARIABLES_OF_VALUE __attribute__((unused)) T a = as[i], b = THIS_B, g = gs[i]
#define VARIABLES_G T g = gs[i]
#define VARIABLES_A VARIABLES_G, a = as[i]
#define VARIABLES_B VARIABLES_G, b = THIS_B
#define VARIABLES_AB VARIABLES_A, b = THIS_B
#define VARIABLES_Y VARIABLES_G, y = as[i]
#define VARIABLES_SAME VARIABLES_G
#define VARIABLES_ZERO

#ifdef SPK_VARIANT_i64
#define OPS SPK_INTEGER_OPS
#define DEFINE_LOOPS(name, kind, formula, ...) LOOP(name, value, VARIABLES_OF_VALUE, formula)
#define LIST_LOOPS(name, ...) [SPK_OP_##name] = {name##_value},
#else
#define OPS SPK_POINTWISE_OPS
#define DEFINE_LOOPS(name, kind, formula, reads_a, for_a, reads_b, for_b) \
    LOOP(name, value, VARIABLES_OF_VALUE, formula)                        \
    LOOP(name, grad_a, VARIABLES_##reads_a, for_a) LOOP(name, grad_b, VARIABLES_##reads_b, for_b)
#define LIST_LOOPS(name, ...) [SPK_OP_##name] = {name##_value, name##_grad_a, name##_grad_b},
#endif

OPS(DEFINE_LOOPS)
static chunk_loop *const loops[SPK_OP_COUNT][3] = {OPS(LIST_LOOPS)};

// ---- Conversions ----

// A part of a view, which is [rows, columns] in a buffer.
typedef struct {
    int64_t offset, rows, columns, row_stride, column_stride;
} block;

#define FOR_EACH_WITH_STRIDE(type, stride, statement)                                          \
    for (int64_t row = 0; row < part.rows; row++, chunk += part.columns) {                     \
        for (int64_t i = 0; i < part.columns; i++) {                                           \
            type *element = (type *)data + part.offset + row * part.row_stride + i * (stride); \
            statement;                                                                         \
        }                                                                                      \
    }

// A loop of its own for a stride of 1 lets the compiler vectorise that one.
#define FOR_EACH_ELEMENT(type, statement)                         \
    if (part.column_stride == 1) {                                \
        FOR_EACH_WITH_STRIDE(type, 1, statement)                  \
    } else {                                                      \
        FOR_EACH_WITH_STRIDE(type, part.column_stride, statement) \
    }

static void convert(const spi_view *view, block part, T *restrict chunk) {
    void *data = spk_data(view);
    switch (view->dtype) {
        case SP_F32: FOR_EACH_ELEMENT(float, chunk[i] = (T)*element) break;
        case SP_F64: FOR_EACH_ELEMENT(double, chunk[i] = (T)*element) break;
        case SP_BF16: FOR_EACH_ELEMENT(uint16_t, chunk[i] = (T)from_bf16(*element)) break;
        case SP_I32: FOR_EACH_ELEMENT(int32_t, chunk[i] = (T)*element) break;
        case SP_I64: FOR_EACH_ELEMENT(int64_t, chunk[i] = (T)*element) break;
        case SP_BOOL: FOR_EACH_ELEMENT(uint8_t, chunk[i] = *element != 0) break;
        case SP_F16: FOR_EACH_ELEMENT(uint16_t, chunk[i] = (T)from_f16(*element)) break;
        case SP_U8: FOR_EACH_ELEMENT(uint8_t, chunk[i] = (T)*element) break;
    }
}

static void store(const spi_view *view, block part, const T *restrict chunk) {
    void *data = spk_data(view);
    switch (view->dtype) {
        case SP_F32: FOR_EACH_ELEMENT(float, *element = (float)chunk[i]) break;
        case SP_F64: FOR_EACH_ELEMENT(double, *element = (double)chunk[i]) break;
        case SP_BF16: FOR_EACH_ELEMENT(uint16_t, *element = to_bf16((float)chunk[i])) break;
        case SP_I32: FOR_EACH_ELEMENT(int32_t, *element = (int32_t)chunk[i]) break;
        case SP_I64: FOR_EACH_ELEMENT(int64_t, *element = (int64_t)chunk[i]) break;
        case SP_BOOL: FOR_EACH_ELEMENT(uint8_t, *element = chunk[i] != 0) break;
        case SP_F16: FOR_EACH_ELEMENT(uint16_t, *element = to_f16((float)chunk[i])) break;
        case SP_U8: FOR_EACH_ELEMENT(uint8_t, *element = (uint8_t)(int64_t)chunk[i]) break;
    }
}

static void load(const spi_view *view, block part, T *restrict chunk) {
    _Alignas(64) T transposed[CHUNK];
    if (part.column_stride == 0) {
        convert(view, (block){part.offset, 1, part.rows, 0, part.row_stride}, transposed);
        for (int64_t row = 0; row < part.rows; row++) {
            for (int64_t i = 0; i < part.columns; i++) chunk[row * part.columns + i] = transposed[row];
        }
    } else if (part.row_stride != 1 || part.column_stride == 1 || part.rows < SQUARE) {
        convert(view, part, chunk);
    } else if (view->dtype == REAL_DTYPE) {
        transpose(chunk, part.columns, (const T *)spk_data(view) + part.offset, part.column_stride, part.columns,
                  part.rows);
    } else {
        convert(view, (block){part.offset, part.columns, part.rows, part.column_stride, 1}, transposed);
        transpose(chunk, part.columns, transposed, part.rows, part.columns, part.rows);
    }
}

// Asks for the next chunk along the rows, where a chunk is many short runs that the hardware would not follow.
static void fetch_next(const spi_view *view, block part) {
    const int64_t size = (int64_t)sp_dtype_size(view->dtype);
    const bool transposed = part.column_stride != 1;
    const int64_t runs = transposed ? part.columns : part.rows, bytes = (transposed ? part.rows : part.columns) * size;
    const char *run = (const char *)spk_data(view) + (part.offset + part.columns * part.column_stride) * size;
    for (int64_t i = 0; i < runs; i++, run += (transposed ? part.column_stride : part.row_stride) * size) {
        for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(run + at, 0, 2);
    }
}

static bool usable_in_place(const spi_view *view, block part) {
    return view->dtype == REAL_DTYPE && part.column_stride == 1 && (part.rows == 1 || part.row_stride == part.columns);
}

// ---- The walk ----

// A chunk is a piece of one row. But it has several rows if they are short, or if an operand runs across them.
typedef struct {
    int across;  // the axis of a chunk's rows
    int64_t step[SP_MAX_AXES], chunks;
} tiling;

static tiling tiling_of(const spi_view *views) {
    const int last = views->ndim - 1;
    int crossing = -1;
    for (int v = 1; v < VIEWS && crossing < 0; v++) crossing = spk_crossing_axis(&views[v]);
    tiling tiles = {crossing >= 0 ? crossing : last > 0 ? last - 1 : 0, .chunks = 1};
    for (int axis = 0; axis < last; axis++) tiles.step[axis] = 1;
    int64_t widest = crossing < 0 ? CHUNK : CHUNK / spi_min(views->size[crossing], TILE_HEIGHT);
    int64_t columns = spi_min(views->size[last], widest);
    if (crossing >= 0 || columns < SHORT_ROW) tiles.step[tiles.across] = CHUNK / columns;
    tiles.step[last] = columns;
    for (int axis = 0; axis <= last; axis++)
        tiles.chunks *= tiles.step[axis] == 1 ? views->size[axis] : spi_ceil_div(views->size[axis], tiles.step[axis]);
    return tiles;
}

// Chunks first .. end - 1 of the simplified views: the result's, and then those of the operands.
static void map_chunks(const spk_map *map, const spi_view *views, const tiling *tiles, int64_t first, int64_t end) {
    const int last = views->ndim - 1, across = tiles->across;
    const int64_t *size = views->size, *step = tiles->step, most = spi_min(CHUNK, spi_view_numel(views));
    int64_t position[SP_MAX_AXES] = {0};
    for (int64_t axis = last, rest = first; rest > 0; axis--) {
        int64_t count = spi_ceil_div(size[axis], step[axis]);
        position[axis] = rest % count * step[axis];
        rest /= count;
    }

    _Alignas(64) T buffers[VIEWS][CHUNK];
    block loaded[VIEWS] = {0};  // an operand that repeats often has its next chunk in the buffer already
    for (int v = 1; v < VIEWS; v++) {
        const spk_operand *operand = &map->operands[v - 1];
        T constant = REAL_DTYPE == SP_I64 ? (T)operand->integer : (T)operand->real;
        for (int64_t i = 0; !operand->view && i < most; i++) buffers[v][i] = constant;
    }

    for (; first < end; first++) {
        const int64_t rows = last > 0 ? spi_min(step[across], size[across] - position[across]) : 1;
        const int64_t columns = spi_min(step[last], size[last] - position[last]);
        T *chunks[VIEWS];
        for (int v = 0; v < VIEWS; v++) {
            chunks[v] = buffers[v];
            if (v > 0 && !map->operands[v - 1].view) continue;
            block part = {0, rows, columns, views[v].stride[across], views[v].stride[last]};
            for (int axis = 0; axis <= last; axis++) part.offset += position[axis] * views[v].stride[axis];
            if (usable_in_place(&views[v], part)) {
                chunks[v] = (T *)spk_data(&views[v]) + part.offset;
            } else if (part.offset != loaded[v].offset || rows != loaded[v].rows || columns != loaded[v].columns) {
                if (v > 0) load(&views[v], part, buffers[v]);
                loaded[v] = part;
                if (rows > 1 && position[last] + columns < size[last]) fetch_next(&views[v], part);
            }
        }
        const bool is_stored = chunks[0] == buffers[0], is_cast = is_stored && map->op == SPK_OP_copy && !map->part;
        if (!is_cast) loops[map->op][map->part](chunks[0], chunks[1], chunks[2], chunks[3], rows * columns);
        if (is_stored) store(views, loaded[0], chunks[is_cast]);

        for (int axis = last; axis >= 0 && (position[axis] += step[axis]) >= size[axis]; axis--) position[axis] = 0;
    }
}

static void map(const spk_map *map) {
    int64_t count = spi_view_numel(map->out);
    if (!count) return;
    spi_view views[VIEWS] = {*map->out};
    for (int v = 1; v < VIEWS; v++) views[v] = map->operands[v - 1].view ? *map->operands[v - 1].view : *map->out;
    spi_views_simplify(views, VIEWS);
    const tiling tiles = tiling_of(views);
    if (count < PARALLEL_ELEMENTS) {
        map_chunks(map, views, &tiles, 0, tiles.chunks);
        return;
    }
#pragma omp parallel
    {
        int64_t share = spi_ceil_div(tiles.chunks, omp_get_num_threads()), first = share * omp_get_thread_num();
        if (first < tiles.chunks) map_chunks(map, views, &tiles, first, spi_min(first + share, tiles.chunks));
    }
}

CPU_KERNELS(pointwise) = {map};
