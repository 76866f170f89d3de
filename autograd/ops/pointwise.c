// The pointwise ops. Their formulas are in kernels/pointwise_ops.h; here are their dtypes, shapes and tape.
#include <math.h>

#include "autograd/ops/channels_last.h"
#include "autograd/ops/operands.h"
#include "autograd/ops/recorded_gradient.h"

#define DESCRIBE(name, kind, value, reads_a, grad_a, reads_b, grad_b) \
    {#name, SPK_KIND_##kind, {SPK_READS_##reads_a, SPK_READS_##reads_b}},
static const struct {
    const char *name;
    spk_pointwise_kind kind;
    spk_pointwise_reads reads[2];  // of the gradients for a and b
} ops[] = {SPK_POINTWISE_OPS(DESCRIBE)};

// ---- Running a kernel ----

static sp_dtype compute_dtype(sp_dtype dtype) { return spi_is_float(dtype) ? spi_sum_dtype(dtype) : SP_I64; }

static spk_operand number_operand(const sp_tensor *number) {
    if (number->view.dtype == SP_I64) {
        int64_t value = *(const int64_t *)spi_host_data(number);
        return (spk_operand){.real = (double)value, .integer = value};
    }
    double value = *(const double *)spi_host_data(number);
    return (spk_operand){.real = value, .integer = fabs(value) < 0x1p63 ? (int64_t)value : INT64_MIN};
}

// The operands are a, b and g, each of which may be NULL or a number, and must broadcast to the shape of `out`.
static void run_map(spk_pointwise_op op, spk_pointwise_part part, sp_dtype dtype, sp_tensor *out, sp_tensors operands) {
    if (!spi_present(out, "the result")) return;
    spk_map map = {.op = op, .part = part, .compute = compute_dtype(dtype), .out = &out->view};
    spi_view views[SPK_OPERANDS];
    for (int i = 0; i < operands.count; i++) {
        const sp_tensor *x = operands.items[i];
        if (x && x->is_number) {
            map.operands[i] = number_operand(x);
            spi_note_bytes(spi_host_data(x), spi_bytes_of(x));
        } else if (x) {
            views[i] = x->view;
            map.operands[i].view = &views[i];
            if (spi_view_expand(&views[i], sp_shape_of(out))) continue;
            sp_fail("%s does not broadcast to %s", SPI_SHAPE_TEXT(x), SPI_SHAPE_TEXT(out));
            return;
        }
    }
    spk_kernels_for(out->view.device, map.compute).pointwise->map(&map);
}

void spi_map(spk_pointwise_op op, sp_tensor *out, sp_tensor *a, sp_tensor *b) {
    if (!spi_memory_to_write(out).buffer || !spi_present(a, "an operand")) return;
    // A copy is made in its source's dtype, so that the store alone rounds.
    run_map(op, SPK_VALUE, op == SPK_OP_copy ? a->view.dtype : out->view.dtype, out, SP_TENSORS(a, b));
}

void spi_lerp_into(sp_tensor *out, sp_tensor *a, sp_tensor *b, double weight) {
    sp_tensor *number = sp_number(weight);
    if (spi_memory_to_write(out).buffer)
        run_map(SPK_OP_lerp, SPK_VALUE, out->view.dtype, out, SP_TENSORS(a, b, number));
}

void spi_map_gradient(spk_pointwise_op op, spk_pointwise_part part, sp_tensor *out, sp_tensor *a, sp_tensor *b,
                      sp_tensor *g) {
    if (spi_memory_to_write(out).buffer && spi_present(a, "an operand"))
        run_map(op, part, out->view.dtype, out, SP_TENSORS(a, b, g));
}

// ---- Dtypes and shapes ----

static int category(sp_dtype dtype) { return spi_is_float(dtype) ? 2 : dtype != SP_BOOL; }

// As in PyTorch: a tensor with axes outranks one without, and that a number, unless the other is of a higher category.
static sp_dtype result_dtype(const sp_tensor *a, const sp_tensor *b) {
    const sp_tensor *inputs[] = {a, b ? b : a};
    sp_dtype dtypes[2];
    int ranks[2];
    for (int i = 0; i < 2; i++) {
        dtypes[i] = inputs[i]->view.dtype;
        if (inputs[i]->is_number && dtypes[i] == SP_F64) dtypes[i] = spi_current_settings()->dtype;
        ranks[i] = inputs[i]->is_number ? 0 : inputs[i]->view.ndim ? 2 : 1;
    }
    if (ranks[0] == ranks[1] || category(dtypes[0]) != category(dtypes[1])) return spi_promote(dtypes[0], dtypes[1]);
    return dtypes[ranks[1] > ranks[0]];
}

// Adds the operands as inputs, but for numbers, which suit any device. Returns the shape that they broadcast to.
static sp_shape take_operands(sp_op *op, sp_tensors operands) {
    sp_shape shape = SP_NO_AXES;
    for (int i = 0; i < operands.count; i++) {
        sp_tensor *x = operands.items[i];
        if (!x) sp_fail("input %d is NULL", i);
        if (!x || !spi_present(x, "an input")) break;
        sp_op_add_input(op, x->is_number ? NULL : x);
        if (!spi_broadcast(shape, sp_shape_of(x), &shape)) {
            sp_fail("%s and %s do not broadcast", spi_shape_text(shape).text, SPI_SHAPE_TEXT(x));
        }
    }
    return shape;
}

// ---- The op ----

static void pointwise_backward(sp_op *op) {
    spk_pointwise_op which = *(const spk_pointwise_op *)sp_op_attributes(op);
    sp_tensor *g = sp_op_upstream(op, 0);
    for (int i = 0; i < 2; i++) {
        if (!sp_op_wants_grad(op, i)) continue;
        sp_tensor *grad = g;
        if (ops[which].reads[i] != SPK_READS_SAME) {
            sp_tensors operands = SP_TENSORS(sp_op_saved(op, 0), sp_op_saved(op, 1), g);
            grad = spi_empty_like(sp_shape_of(g), g->view.dtype, operands);
            run_map(which, SPK_GRAD_A + i, g->view.dtype, grad, operands);
        }
        sp_op_add_grad(op, i, grad);
    }
}

static void differentiable_pointwise_backward(sp_op *op) {
    spk_pointwise_op which = *(const spk_pointwise_op *)sp_op_attributes(op);
    sp_tensor *a = sp_op_saved(op, 0), *b = sp_op_saved(op, 1), *g = sp_op_upstream(op, 0);
    for (int i = 0; i < 2; i++) {
        if (!sp_op_wants_grad(op, i)) continue;
        sp_op_add_grad(op, i, ops[which].reads[i] == SPK_READS_SAME ? g : spi_recorded_gradient(which, i, a, b, g));
    }
}

// Kernels widen bf16 and f16 to f32, in which 0.3 would not equal such a tensor of 0.3.
static sp_tensor *rounded_to(sp_tensor *x, sp_dtype dtype) {
    if (!x) return NULL;
    return x->is_number ? sp_full(SP_NO_AXES, number_operand(x).real, dtype) : sp_cast(x, dtype);
}

static sp_tensor *pointwise(spk_pointwise_op which, sp_tensors operands) {
    spk_pointwise_kind kind = ops[which].kind;
    sp_op *op = sp_op_begin(ops[which].name, kind == SPK_KIND_TEST ? NULL : pointwise_backward, (sp_tensors){0});
    if (!op) return NULL;
    sp_shape shape = take_operands(op, operands);
    if (sp_error()) return sp_op_end(op, NULL);
    sp_tensor *a = operands.items[0], *b = operands.count > 1 ? operands.items[1] : NULL;
    sp_dtype dtype = result_dtype(a, b);
    if (kind == SPK_KIND_REAL && !spi_is_float(dtype)) dtype = spi_current_settings()->dtype;
    if (dtype == SP_BOOL && (which == SPK_OP_sub || which == SPK_OP_neg)) {
        return spi_op_fail(op, "bools have no negatives; use sp_ne or sp_logical_not");
    }

    if (kind == SPK_KIND_TEST && spi_is_half(dtype)) {
        a = rounded_to(a, dtype);
        b = rounded_to(b, dtype);
    }
    if (dtype == SP_U8) {  // a wider tensor without axes wraps first, while a number keeps its value
        if (!a->is_number) a = sp_cast(a, dtype);
        if (b && !b->is_number) b = sp_cast(b, dtype);
    }

    sp_tensor *out = spi_empty_like(shape, kind == SPK_KIND_TEST ? SP_BOOL : dtype, operands);
    run_map(which, SPK_VALUE, dtype, out, SP_TENSORS(a, b));

    // Only what the wanted gradients read is kept.
    unsigned reads = 0;
    for (int i = 0; i < 2; i++) reads |= sp_op_wants_grad(op, i) ? ops[which].reads[i] : 0;
    sp_op_save(op, reads & SPK_READS_Y ? out : reads & SPK_READS_A ? a : NULL);
    sp_op_save(op, reads & SPK_READS_B ? b : NULL);
    sp_op_set_attributes(op, &which, sizeof which);
    sp_op_set_differentiable_backward(op, differentiable_pointwise_backward);
    return sp_op_end(op, out);
}

// clang-format off
#define UNARY(name) sp_tensor *sp_##name(sp_tensor *x) { return pointwise(SPK_OP_##name, SP_TENSORS(x)); }
#define BINARY(name) sp_tensor *sp_##name(sp_tensor *a, sp_tensor *b) { return pointwise(SPK_OP_##name, SP_TENSORS(a, b)); }

UNARY(neg) UNARY(abs) UNARY(exp) UNARY(log) UNARY(sqrt) UNARY(sin) UNARY(cos) UNARY(tanh) UNARY(sigmoid)
UNARY(relu) UNARY(silu) UNARY(gelu) UNARY(gelu_tanh) UNARY(logical_not)
UNARY(rsqrt) UNARY(log1p) UNARY(expm1) UNARY(erf) UNARY(softplus) UNARY(sign)
BINARY(add) BINARY(sub) BINARY(mul) BINARY(div) BINARY(floor_div) BINARY(remainder) BINARY(pow)
BINARY(minimum) BINARY(maximum) BINARY(swiglu)
BINARY(eq) BINARY(ne) BINARY(lt) BINARY(le) BINARY(gt) BINARY(ge) BINARY(logical_and) BINARY(logical_or)

sp_tensor *sp_add_scalar(sp_tensor *x, double value) { return sp_add(x, sp_number(value)); }
sp_tensor *sp_mul_scalar(sp_tensor *x, double value) { return sp_mul(x, sp_number(value)); }
// clang-format on

sp_tensor *spi_binary(spk_pointwise_op op, sp_tensor *a, sp_tensor *b) { return pointwise(op, SP_TENSORS(a, b)); }

sp_tensor *sp_leaky_relu(sp_tensor *x, double negative_slope) {
    return spi_binary(SPK_OP_leaky_relu, x, sp_number(negative_slope));
}

static sp_tensor *whole(spk_pointwise_op which, sp_tensor *x) {
    return x && !spi_is_float(sp_dtype_of(x)) ? sp_clone(x) : pointwise(which, SP_TENSORS(x));
}

sp_tensor *sp_floor(sp_tensor *x) { return whole(SPK_OP_floor, x); }
sp_tensor *sp_round(sp_tensor *x) { return whole(SPK_OP_round, x); }

sp_tensor *sp_isnan(sp_tensor *x) {
    sp_scope scope = spi_composite_begin("isnan", x);
    return sp_scope_return(scope, sp_ne(x, x));
}

static sp_tensor *bound(double value) {
    return value == trunc(value) && fabs(value) < 0x1p63 ? sp_integer((int64_t)value) : sp_number(value);
}

sp_tensor *sp_clamp(sp_tensor *x, double low, double high) {
    sp_scope scope = spi_composite_begin("clamp", x);
    if (isnan(low) || isnan(high)) sp_fail("a bound is NaN");
    if (low != -INFINITY) x = pointwise(SPK_OP_at_least, SP_TENSORS(x, bound(low)));
    if (high != INFINITY) x = pointwise(SPK_OP_at_most, SP_TENSORS(x, bound(high)));
    return sp_scope_return(scope, x);
}

static void where_backward(sp_op *op) {
    sp_tensor *condition = sp_op_saved(op, 0), *g = sp_op_upstream(op, 0);
    if (sp_op_wants_grad(op, 0)) sp_op_add_grad(op, 0, sp_where(condition, g, sp_number(0)));
    if (sp_op_wants_grad(op, 1)) sp_op_add_grad(op, 1, sp_where(condition, sp_number(0), g));
}

sp_tensor *sp_where(sp_tensor *condition, sp_tensor *if_true, sp_tensor *if_false) {
    sp_op *op = spi_differentiable_op_begin("where", where_backward, (sp_tensors){0});
    if (!op) return NULL;
    sp_shape shape = take_operands(op, SP_TENSORS(if_true, if_false, condition));
    if (sp_error()) return sp_op_end(op, NULL);
    if (condition->view.dtype != SP_BOOL) {
        return spi_op_fail(op, "the condition is %s, but must be bool", sp_dtype_name(condition->view.dtype));
    }
    sp_dtype dtype = result_dtype(if_true, if_false);
    sp_tensor *out = spi_empty_like(shape, dtype, SP_TENSORS(if_true, if_false, condition));
    run_map(SPK_OP_where, SPK_VALUE, dtype, out, SP_TENSORS(if_true, if_false, condition));
    sp_op_save(op, condition);
    return sp_op_end(op, out);
}

static void lerp_backward(sp_op *op) {
    sp_tensor *g = sp_op_upstream(op, 0), *weight = sp_op_saved(op, 2);
    if (sp_op_wants_grad(op, 0)) sp_op_add_grad(op, 0, sp_lerp(g, sp_number(0), weight));
    if (sp_op_wants_grad(op, 1)) sp_op_add_grad(op, 1, sp_mul(g, weight));
    if (!sp_op_wants_grad(op, 2)) return;
    sp_use_dtype(spi_sum_dtype(sp_dtype_of(g)));  // for two plain numbers
    sp_tensor *half = spi_binary(SPK_OP_half_gap, sp_op_saved(op, 1), sp_op_saved(op, 0));
    sp_op_add_grad(op, 2, sp_mul_scalar(sp_mul(g, half), 2));
}

sp_tensor *sp_lerp(sp_tensor *start, sp_tensor *end, sp_tensor *weight) {
    sp_op *op = spi_differentiable_op_begin("lerp", lerp_backward, (sp_tensors){0});
    if (!op) return NULL;
    sp_shape shape = take_operands(op, SP_TENSORS(start, end, weight));
    if (sp_error()) return sp_op_end(op, NULL);
    sp_dtype dtype = result_dtype(result_dtype(start, end) == start->view.dtype ? start : end, weight);
    if (!spi_is_float(dtype)) dtype = spi_current_settings()->dtype;
    sp_tensor *out = spi_empty_like(shape, dtype, SP_TENSORS(start, end, weight));
    run_map(SPK_OP_lerp, SPK_VALUE, dtype, out, SP_TENSORS(start, end, weight));
    sp_op_save(op, sp_op_wants_grad(op, 2) ? start : NULL);
    sp_op_save(op, sp_op_wants_grad(op, 2) ? end : NULL);
    sp_op_save(op, weight);
    return sp_op_end(op, out);
}
