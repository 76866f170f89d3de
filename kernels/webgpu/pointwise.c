// The formulas of pointwise_ops.h become WGSL as the preprocessor leaves them.
#include "kernels/pointwise.h"

#include <stdio.h>
#include <string.h>

#include "kernels/webgpu/launch.h"

#define spk_where(condition, yes, no) select(T(no), T(yes), (condition))
#define QUOTED(...) "T(" #__VA_ARGS__ ")"
#define FORMULAS(name, kind, value, reads_a, for_a, reads_b, for_b) {QUOTED(value), QUOTED(for_a), QUOTED(for_b)},
static const char *const formulas[SPK_OP_COUNT][3] = {SPK_POINTWISE_OPS(FORMULAS)};

// Values that overflow if their steps are reordered, as WGSL allows and NVIDIA's compiler does.
static const char *const ordered[SPK_OP_COUNT][3] = {
    [SPK_OP_half_gap] = {"rounded_here(a / 2) - b / 2"}, [SPK_OP_scaled_square] = {"rounded_here(a * b) * a"}};

// Integer ops that need no arithmetic.
static const char *const moves[SPK_OP_COUNT] = {[SPK_OP_copy] = "a", [SPK_OP_where] = "select(b, a, to_bool(g))"};
// Those whose result may not fit the i32 that their operands do.
static const char *const estimates[SPK_OP_COUNT] = {[SPK_OP_add] = "f32(a) + f32(b)",
                                                    [SPK_OP_sub] = "f32(a) - f32(b)",
                                                    [SPK_OP_mul] = "f32(a) * f32(b)",
                                                    [SPK_OP_pow] = "pow(max(abs(f32(a)), 1), f32(b))",
                                                    [SPK_OP_neg] = "f32(a)",
                                                    [SPK_OP_abs] = "f32(a)",
                                                    [SPK_OP_floor_div] = "f32(a) * f32(b == -1)"};

// Those that a compiler may take for min or max, which lose a NaN.
static const bool picks[SPK_OP_COUNT] = {[SPK_OP_relu] = true,
                                         [SPK_OP_at_least] = true,
                                         [SPK_OP_at_most] = true,
                                         [SPK_OP_maximum] = true,
                                         [SPK_OP_minimum] = true};

enum { VIEWS = 1 + SPK_OPERANDS };

// How a view is read or written: by its dtype, or one of these.
enum { AS_VECTORS = SPI_DTYPES, REAL_CONSTANT, INTEGER_CONSTANT, FORMS };

// Of the operand with this number.
static const char *const loads[FORMS] = {
    [SP_F32] = "from_f32(in%1$d[at[%1$d]])",
    [SP_I32] = "from_i32(in%1$d[at[%1$d]])",
    [SP_I64] = "from_i64(in%1$d[at[%1$d]])",
    [SP_BOOL] = "from_i32(i32(in%1$d[at[%1$d]] != 0))",
    [SP_U8] = "from_i32(i32(in%1$d[at[%1$d]]))",
    [AS_VECTORS] = "vec4f(in%1$d[first[%1$d] / 4])[j]",
    [REAL_CONSTANT] = "from_bits(p.constants[%d - 1].z)",
    [INTEGER_CONSTANT] = "from_i64(p.constants[%d - 1].xy)",
};
static const char *const stores[FORMS] = {
    [SP_F32] = "out[first.x] = to_f32(results[0])",
    [SP_I32] = "out[first.x] = i32(to_i64(results[0]).x)",
    [SP_I64] = "out[first.x] = to_i64(results[0])",
    [SP_BOOL] = "out_set(first.x, u32(to_bool(results[0])))",
    [SP_U8] = "out_set(first.x, to_i64(results[0]).x)",
    [AS_VECTORS] = "out[first.x / 4] = vec4f(results[0], results[1], results[2], results[3])",
};

static bool is_made_of_vectors(const spi_view *view) {
    return view->dtype == SP_F32 && view->stride[view->ndim - 1] == 1 && spk_has_vector_rows(view);
}

static void map(const spk_map *map) {
    const int64_t count = spi_view_numel(map->out);
    if (!count || sp_error()) return;  // `out` may be scratch whose allocation failed
    // Only a plain number is copied as f64. It has to reach an integer whole.
    const bool is_real = map->compute == SP_F32 || (map->compute == SP_F64 && !spi_is_integer(map->out->dtype));
    const bool only_moves = !is_real && moves[map->op];
    spi_view views[VIEWS] = {*map->out};
    uint32_t constants[SPK_OPERANDS][4] = {{0}};
    for (int i = 0; i < SPK_OPERANDS; i++) {
        const spk_operand *operand = &map->operands[i];
        views[1 + i] = *(operand->view ? operand->view : map->out);
        if (!operand->view) views[1 + i].memory.buffer = NULL;
        memcpy(&constants[i][0], &operand->integer, 8);
        memcpy(&constants[i][2], &(float){(float)operand->real}, 4);
    }
    spi_views_simplify(views, VIEWS);

    const bool in_vectors = is_real && is_made_of_vectors(&views[0]);
    uint32_t sizes[SP_MAX_AXES] = {0}, strides[SP_MAX_AXES][VIEWS] = {{0}};
    const char *types[VIEWS];
    char access[VIEWS][80];
    for (int i = 0; i < VIEWS; i++) {
        const int form = !views[i].memory.buffer                       ? (is_real ? REAL_CONSTANT : INTEGER_CONSTANT)
                         : in_vectors && is_made_of_vectors(&views[i]) ? AS_VECTORS
                                                                       : (int)views[i].dtype;
        types[i] = form == AS_VECTORS ? "vec4f" : form > AS_VECTORS ? "f32" : spk_webgpu_type(views[i].dtype);
        (void)snprintf(access[i], sizeof access[i], i ? loads[form] : stores[form], i);
        for (int axis = 0; axis < views[i].ndim; axis++)
            sizes[axis] = (uint32_t)views[i].size[axis], strides[axis][i] = (uint32_t)views[i].stride[axis];
    }

    const char *formula = (ordered[map->op][map->part] ? ordered : formulas)[map->op][map->part];
    const bool is_narrow = !is_real && !only_moves && !spi_webgpu.has_int64;
    const char *estimate = is_narrow && map->out->dtype == SP_I64 ? estimates[map->op] : NULL;
    const int64_t run = in_vectors ? 4 : 1;
    LAUNCH_EACH(
        "pointwise.map", count / run, OUT_TYPED(types[0], out, views[0].memory),
        IN_TYPED(types[1], in1, views[1].memory), IN_TYPED(types[2], in2, views[2].memory),
        IN_TYPED(types[3], in3, views[3].memory), U32(last, views[0].ndim - 1), VEC4S(sizes, sizes, SP_MAX_AXES / 4),
        VEC4S(strides, strides[0], SP_MAX_AXES), VEC4S(constants, constants[0], SPK_OPERANDS), CONST(RUN, run),
        FLAG(REAL, is_real), FLAG(MOVES, only_moves), FLAG(DIVIDES, map->op == SPK_OP_div),
        TEXT(FORMULA, only_moves ? moves[map->op] : formula), TEXT(STORE, access[0]), TEXT(LOAD_A, access[1]),
        TEXT(LOAD_B, access[2]), TEXT(LOAD_G, access[3]), FLAG(CHECKS, estimate),
        FLAG(PICKS, map->part == SPK_VALUE && picks[map->op]), TEXT(ESTIMATE, estimate),
        is_narrow ? STATE(spi_state_on(SP_WEBGPU)) : NO_ARGUMENT,
        U32(too_wide, is_narrow ? spi_error_code_for("an i64 needs 64-bit arithmetic, which the adapter lacks") : 0));
    if (is_narrow && !sp_error()) spi_after_checking_kernel(SP_WEBGPU);
}

const spk_pointwise_kernels spk_pointwise_webgpu = {map};
