// Variances, norms, log-sum-exps and running sums, and any reduction over several axes.
#include "kernels/statistics.h"
#include "autograd/ops/operands.h"

// Checks the axis, and makes it positive. Without axes, or for SP_ALL_AXES, x becomes one row.
static sp_tensor *with_plain_axis(sp_tensor *x, int *axis) {
    if (*axis == SP_ALL_AXES || spi_is_scalar_axis(x, *axis)) {
        *axis = 0;
        return sp_reshape(x, SP_SHAPE(-1));
    }
    *axis = spi_axis(*axis, sp_ndim(x));
    return sp_error() ? NULL : x;
}

// Of the result: integers and bools give the current float dtype.
static sp_dtype float_dtype_of(const sp_tensor *x) {
    return spi_is_float(sp_dtype_of(x)) ? sp_dtype_of(x) : spi_current_settings()->dtype;
}

static spk_reduction about_axis(const sp_tensor *contiguous, int axis) {
    spi_view view = spi_around_axis(contiguous, axis);
    return (spk_reduction){view.dtype, view.memory, view.size[0], view.size[1], view.size[2]};
}

// ---- Several axes ----

typedef struct {
    sp_tensor *x;  // with the axes merged into one, in the place of the last: neighbours need no copy
    int axis;
    sp_shape result;
} merged;

static merged merge_axes(sp_tensor *x, sp_shape axes, bool keepdim) {
    sp_shape shape = sp_shape_of(x);
    if (axes.ndim < 1 || axes.ndim > SP_MAX_AXES) sp_fail("%d axes were given; wanted 1 to %d", axes.ndim, SP_MAX_AXES);
    bool all = axes.ndim == 1 && axes.size[0] == SP_ALL_AXES, reduced[SP_MAX_AXES] = {false};
    int last = all ? shape.ndim - 1 : 0;
    for (int i = 0; !all && !sp_error() && i < axes.ndim; i++) {
        int axis = spi_axis((int)spi_max(-INT32_MAX, spi_min(axes.size[i], INT32_MAX)), (int)spi_max(shape.ndim, 1));
        if (axis < 0 || reduced[axis])
            return (merged){.x = sp_fail("%s names an axis twice", spi_shape_text(axes).text)};
        reduced[axis] = true;
        last = (int)spi_max(last, axis);
    }
    if (sp_error() || !shape.ndim) return (merged){.x = sp_reshape(x, SP_SHAPE(1))};

    merged m = {0};
    sp_shape order = {0}, sizes = {0};
    int64_t length = 1;
    for (int axis = 0; axis < shape.ndim; axis++) {
        reduced[axis] |= all;
        if (!reduced[axis] || keepdim) m.result.size[m.result.ndim++] = reduced[axis] ? 1 : shape.size[axis];
        if (reduced[axis]) length *= shape.size[axis];
        if (reduced[axis] && axis != last) continue;
        for (int i = 0; axis == last && i < last; i++) {
            if (reduced[i]) order.size[order.ndim++] = i;
        }
        order.size[order.ndim++] = axis;
        if (axis == last) m.axis = sizes.ndim;
        sizes.size[sizes.ndim++] = axis == last ? length : shape.size[axis];
    }
    m.x = sp_reshape(sp_permute(x, order), sizes);
    return m;
}

sp_tensor *sp_reduce(sp_tensor *x, sp_tensor *(*reduction)(sp_tensor *x, int axis), sp_shape axes, bool keepdim) {
    sp_scope scope = spi_composite_begin("reduce", x);
    if (!reduction) return sp_scope_return(scope, sp_fail("the reduction is NULL"));
    merged m = merge_axes(x, axes, keepdim);
    return sp_scope_return(scope, m.x ? sp_reshape(reduction(m.x, m.axis), m.result) : NULL);
}

// ---- Variances and norms ----

typedef struct {
    spk_spread form;
    int axis;
} spread_along;

static sp_tensor *spread_op(const char *name, sp_tensor *x, spread_along how);

// The gradient is 2 (x - mean) / divisor, or for a root (x - mean) / (divisor y), which is taken as 0 where y is.
static void spread_backward(sp_op *op) {
    const spread_along *how = sp_op_attributes(op);
    sp_tensor *x = sp_op_saved(op, 0), *y = sp_op_saved(op, 1), *g = sp_op_upstream(op, 0);
    if (how->form.centred && how->form.root) {
        // The gaps of a tiny x, and its y, may be denormal. Scaling it up does not change the gradient.
        sp_tensor *is_tiny = sp_lt(sp_add(sp_abs(sp_slice(x, how->axis, 0, 1)), y), sp_number(0x1p-60));
        x = sp_mul(x, sp_where(is_tiny, sp_number(0x1p60), sp_full(SP_NO_AXES, 1, sp_dtype_of(x))));
        y = spread_op("std", x, *how);
    }
    // Distances from the first element have an exact enough mean, however far x is from zero.
    if (how->form.centred) x = spi_binary(SPK_OP_half_gap, x, sp_detach(sp_slice(x, how->axis, 0, 1)));
    if (how->form.root) {
        sp_tensor *is_zero = sp_eq(y, sp_number(0));
        x = sp_div(x, sp_where(is_zero, sp_number(1), y));
        g = sp_where(is_zero, sp_number(0), g);
    }
    if (how->form.centred) x = sp_sub(x, sp_unsqueeze(sp_mean(x, how->axis), how->axis));
    double factor = (how->form.centred ? 2 : 1) * (how->form.root ? 1 : 2) / how->form.divisor;
    sp_op_add_grad(op, 0, sp_mul(x, sp_mul_scalar(g, factor)));
}

// The kernel squares in f64. For an f64 x, this power of two keeps the squares in range.
static sp_tensor *unit_for_squares(sp_tensor *x, int axis) {
    sp_tensor *peak = spi_finite_peak(sp_abs(x), axis), *one = sp_full(SP_NO_AXES, 1, SP_F64);
    return sp_where(sp_gt(peak, sp_number(0x1p400)), sp_number(0x1p600),
                    sp_where(sp_lt(peak, sp_number(0x1p-400)), sp_number(0x1p-600), one));
}

// x is f32 or f64. The axis stays, with a size of 1.
static sp_tensor *spread_op(const char *name, sp_tensor *x, spread_along how) {
    sp_op *op = spi_differentiable_op_begin(name, spread_backward, SP_TENSORS(x));
    if (!op) return NULL;
    spi_note_arguments(how.axis, how.form.divisor);
    sp_shape shape = sp_shape_of(x);
    shape.size[how.axis] = 1;
    sp_tensor *unit = x->view.dtype == SP_F64 ? unit_for_squares(x, how.axis) : NULL;
    sp_tensor *scaled = sp_contiguous(unit ? sp_div(x, unit) : x), *y = sp_empty(shape, x->view.dtype);
    if (!y) return sp_op_end(op, NULL);
    spk_reduction reduction = about_axis(scaled, how.axis);
    spk_kernels_for(x->view.device, x->view.dtype).statistics->spread(&reduction, how.form, y->view.memory);
    if (unit) y = sp_mul(how.form.root ? y : sp_mul(y, unit), unit);
    sp_op_save(op, x);
    sp_op_save(op, how.form.root ? y : NULL);
    sp_op_set_attributes(op, &how, sizeof how);
    return sp_op_end(op, y);
}

static sp_tensor *spread(const char *name, sp_tensor *x, sp_var_options options, spk_spread form) {
    sp_scope scope = spi_composite_begin(name, x);
    if (!isfinite(options.correction)) sp_fail("the correction is %g, but must be finite", options.correction);
    sp_dtype dtype = float_dtype_of(x);
    merged m = merge_axes(sp_cast(x, spi_sum_dtype(dtype)), options.axes, options.keepdim);
    form.divisor = form.centred ? fmax((double)sp_size(m.x, m.axis) - options.correction, 0) : 1;
    sp_tensor *y = spread_op(name, m.x, (spread_along){form, m.axis});
    return sp_scope_return(scope, sp_cast(sp_reshape(y, m.result), dtype));
}

sp_var_options sp_var_options_defaults(sp_shape axes) { return (sp_var_options){.axes = axes, .correction = 1}; }

sp_tensor *sp_var_with(sp_tensor *x, sp_var_options options) {
    return spread("var", x, options, (spk_spread){.centred = true});
}

sp_tensor *sp_std_with(sp_tensor *x, sp_var_options options) {
    return spread("std", x, options, (spk_spread){.centred = true, .root = true});
}

sp_tensor *sp_var(sp_tensor *x, int axis) { return sp_var_with(x, sp_var_options_defaults(SP_SHAPE(axis))); }
sp_tensor *sp_std(sp_tensor *x, int axis) { return sp_std_with(x, sp_var_options_defaults(SP_SHAPE(axis))); }

sp_tensor *sp_norm(sp_tensor *x, int axis) {
    return spread("norm", x, sp_var_options_defaults(SP_SHAPE(axis)), (spk_spread){.root = true});
}

// ---- Log-sum-exp ----

sp_tensor *spi_finite_peak(sp_tensor *x, int axis) {
    sp_tensor *peak = sp_unsqueeze((sp_size(x, axis) ? sp_max : sp_sum)(sp_detach(x), axis), axis);
    return sp_where(sp_lt(sp_abs(peak), sp_number(INFINITY)), peak, sp_number(0));
}

sp_tensor *sp_logsumexp(sp_tensor *x, int axis) {
    sp_scope scope = spi_composite_begin("logsumexp", x);
    sp_dtype dtype = float_dtype_of(x);
    x = with_plain_axis(sp_cast(x, spi_sum_dtype(dtype)), &axis);
    sp_tensor *peak = spi_finite_peak(x, axis), *total = sp_sum(spi_binary(SPK_OP_exp_gap, x, peak), axis);
    return sp_scope_return(scope, sp_cast(sp_add(sp_log(total), sp_squeeze(peak, axis)), dtype));
}

// ---- Running sums: those from the end are the gradient of those from the start ----

typedef struct {
    int axis;
    bool reverse;
} scan;

static sp_tensor *running_sums(sp_tensor *x, scan how);

static void cumsum_backward(sp_op *op) {
    const scan *how = sp_op_attributes(op);
    sp_op_add_grad(op, 0, running_sums(sp_op_upstream(op, 0), (scan){how->axis, !how->reverse}));
}

static sp_tensor *running_sums(sp_tensor *x, scan how) {
    sp_op *op = spi_differentiable_op_begin("cumsum", cumsum_backward, SP_TENSORS(x));
    if (!op) return NULL;
    if (spi_is_scalar_axis(x, how.axis)) how.axis = SP_ALL_AXES;
    int axis = how.axis;
    spi_note_arguments(axis, how.reverse);
    sp_tensor *rows = spi_for_kernel(with_plain_axis(x, &axis)), *sums = sp_empty(sp_shape_of(x), sp_dtype_of(rows));
    if (!sums) return sp_op_end(op, NULL);
    spk_reduction reduction = about_axis(rows, axis);
    spk_kernels_for(x->view.device, x->view.dtype).statistics->cumsum(&reduction, how.reverse, sums->view.memory);
    sp_op_set_attributes(op, &how, sizeof how);
    return sp_op_end(op, spi_is_float(x->view.dtype) ? sp_cast(sums, x->view.dtype) : sums);
}

sp_tensor *sp_cumsum(sp_tensor *x, int axis) { return running_sums(x, (scan){axis, false}); }
