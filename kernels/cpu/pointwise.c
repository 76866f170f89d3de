// A map runs in chunks: operands that are not already contiguous reals are converted into small buffers, so one plain
// loop for each op serves every dtype and stride.
#include "kernels/pointwise.h"

#include "kernels/cpu/bf16.h"
#include "kernels/cpu/f16.h"
#include "kernels/cpu/maths.h"

typedef real T;
#define T(x) ((T)(x))

enum { CHUNK = 1024, VIEWS = SPK_OPERANDS + 1 };

// ---- The loops ----

typedef void chunk_loop(T *out, const T *as, const T *bs, const T *gs, int64_t count);

#define LOOP(function, variables, formula)                                               \
    static void function(T *out, const T *as, const T *bs, const T *gs, int64_t count) { \
        (void)as, (void)bs, (void)gs;                                                    \
        _Pragma("omp simd") for (int64_t i = 0; i < count; i++) {                        \
            variables;                                                                   \
            out[i] = (formula);                                                          \
        }                                                                                \
    }

// A gradient has only the variables that the table says it reads, so the compiler objects to one too few or too many.
#define VARIABLES_OF_VALUE __attribute__((unused)) T a = as[i], b = bs[i], g = gs[i]
#define VARIABLES_G T g = gs[i]
#define VARIABLES_A VARIABLES_G, a = as[i]
#define VARIABLES_B VARIABLES_G, b = bs[i]
#define VARIABLES_AB VARIABLES_A, b = bs[i]
#define VARIABLES_Y VARIABLES_G, y = as[i]
#define VARIABLES_SAME VARIABLES_G
#define VARIABLES_ZERO

#ifdef SPK_VARIANT_i64
#define OPS SPK_INTEGER_OPS
#define DEFINE_LOOPS(name, kind, value, ...) LOOP(name##_value, VARIABLES_OF_VALUE, value)
#define LIST_LOOPS(name, ...) [SPK_OP_##name] = {name##_value},
#else
#define OPS SPK_POINTWISE_OPS
#define DEFINE_LOOPS(name, kind, value, reads_a, grad_a, reads_b, grad_b) \
    LOOP(name##_value, VARIABLES_OF_VALUE, value)                         \
    LOOP(name##_grad_a, VARIABLES_##reads_a, grad_a) LOOP(name##_grad_b, VARIABLES_##reads_b, grad_b)
#define LIST_LOOPS(name, ...) [SPK_OP_##name] = {name##_value, name##_grad_a, name##_grad_b},
#endif

OPS(DEFINE_LOOPS)
static chunk_loop *const loops[SPK_OP_COUNT][3] = {OPS(LIST_LOOPS)};

// ---- Conversions ----

// A loop of its own for a stride of 1 lets the compiler vectorise that one.
#define FOR_EACH_ELEMENT(type, statement)                       \
    if (stride == 1) {                                          \
        for (int64_t i = 0; i < count; i++) {                   \
            type *element = (type *)data + offset + i;          \
            statement;                                          \
        }                                                       \
    } else {                                                    \
        for (int64_t i = 0; i < count; i++) {                   \
            type *element = (type *)data + offset + i * stride; \
            statement;                                          \
        }                                                       \
    }

static void load(const spi_view *view, int64_t offset, int64_t count, T *restrict chunk) {
    int64_t stride = view->stride[view->ndim - 1];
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

static void store(const spi_view *view, int64_t offset, int64_t count, const T *restrict chunk) {
    int64_t stride = view->stride[view->ndim - 1];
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

static bool usable_in_place(const spi_view *view) {
    return view->dtype == REAL_DTYPE && view->stride[view->ndim - 1] == 1;
}

// ---- The walk ----

// Elements first .. end - 1, in the order of the simplified views: the result's, and then those of the operands.
static void map_range(const spk_map *map, const spi_view *views, int64_t first, int64_t end) {
    int last = views->ndim - 1;
    int64_t position[SP_MAX_AXES], rest = first;
    for (int axis = last; axis >= 0; rest /= views->size[axis--]) position[axis] = rest % views->size[axis];

    _Alignas(64) T buffers[VIEWS][CHUNK];
    for (int v = 1; v < VIEWS; v++) {
        const spk_operand *operand = &map->operands[v - 1];
        T constant = REAL_DTYPE == SP_I64 ? (T)operand->integer : (T)operand->real;
        for (int64_t i = 0; !operand->view && i < spi_min(CHUNK, views->size[last]); i++) buffers[v][i] = constant;
    }

    for (int64_t count = 0; first < end; first += count) {
        count = spi_min(CHUNK, spi_min(end - first, views->size[last] - position[last]));
        int64_t offsets[VIEWS] = {0};
        T *chunks[VIEWS];
        for (int v = 0; v < VIEWS; v++) {
            chunks[v] = buffers[v];
            if (v > 0 && !map->operands[v - 1].view) continue;
            for (int axis = 0; axis <= last; axis++) offsets[v] += position[axis] * views[v].stride[axis];
            if (usable_in_place(&views[v])) {
                chunks[v] = (T *)spk_data(&views[v]) + offsets[v];
            } else if (v > 0) {
                load(&views[v], offsets[v], count, buffers[v]);
            }
        }
        loops[map->op][map->part](chunks[0], chunks[1], chunks[2], chunks[3], count);
        if (chunks[0] == buffers[0]) store(views, offsets[0], count, buffers[0]);

        position[last] += count;
        for (int axis = last; axis > 0 && position[axis] == views->size[axis]; axis--) {
            position[axis] = 0;
            position[axis - 1]++;
        }
    }
}

static void map(const spk_map *map) {
    int64_t count = spi_view_numel(map->out);
    if (!count) return;
    spi_view views[VIEWS] = {*map->out};
    for (int v = 1; v < VIEWS; v++) views[v] = map->operands[v - 1].view ? *map->operands[v - 1].view : *map->out;
    spi_views_simplify(views, VIEWS);
#pragma omp parallel if (count >= PARALLEL_ELEMENTS)
    {
        int64_t share = spi_round_up(spi_ceil_div(count, omp_get_num_threads()), 64);
        int64_t first = share * omp_get_thread_num();
        if (first < count) map_range(map, views, first, spi_min(first + share, count));
    }
}

CPU_KERNELS(pointwise) = {map};
