#include "autograd/ops/plain.h"

#include <math.h>

#include "autograd/ops/operands.h"

// x with `by` in place of `value`.
static sp_tensor *replaced(sp_tensor *x, double value, double by) {
    return sp_where(sp_eq(x, sp_number(value)), sp_number(by), x);
}

// A row of nothing but -inf has a peak of 0 and a total of 1 here, and so gives zeros.
sp_tensor *spi_plain_softmax(sp_tensor *x, int axis, bool take_log) {
    sp_tensor *rows = sp_transpose(spi_widened(x), axis, -1);
    if (!sp_numel(x)) return sp_clone(x);
    if (!sp_ndim(x)) rows = sp_unsqueeze(rows, 0);
    sp_tensor *shifted = sp_sub(rows, sp_unsqueeze(replaced(sp_max(sp_detach(rows), -1), -INFINITY, 0), -1));
    sp_tensor *powers = sp_exp(shifted), *total = sp_unsqueeze(replaced(sp_sum(powers, -1), 0, 1), -1);
    rows = sp_cast(take_log ? sp_sub(shifted, sp_log(total)) : sp_div(powers, total), sp_dtype_of(x));
    return sp_ndim(x) ? sp_transpose(rows, axis, -1) : sp_squeeze(rows, 0);
}

sp_tensor *spi_plain_cross_entropy(sp_tensor *logits, sp_tensor *target) {
    target = sp_unsqueeze(target, -1);
    sp_tensor *counts = sp_ne(target, sp_integer(SP_IGNORE)), *zero = sp_number(0);
    sp_tensor *log_p = spi_plain_softmax(sp_where(counts, spi_widened(logits), zero), -1, true);
    sp_tensor *losses = sp_where(counts, sp_neg(sp_gather(log_p, -1, sp_where(counts, target, sp_integer(0)))), zero);
    // Over the rows, the sum overflows only where the mean does.
    sp_tensor *rows = sp_integer(sp_numel(target)),
              *counted = sp_cast(sp_sum(counts, SP_ALL_AXES), sp_dtype_of(losses));
    return sp_div(sp_sum(sp_div(losses, rows), SP_ALL_AXES), sp_div(counted, rows));
}

static sp_tensor *row_mean(sp_tensor *x) { return sp_unsqueeze(sp_mean(x, -1), -1); }

// The result does not depend on a row's offset or, with eps in the same unit, on its size. Taking both out first keeps
// the mean exact and the squares in range.
static sp_tensor *normalised(bool centred, sp_tensor *x, double eps) {
    if (centred) {
        sp_tensor *row = sp_detach(x);
        sp_tensor *nearest_to_zero = sp_minimum(sp_relu(sp_min(row, -1)), sp_max(row, -1));
        x = sp_sub(x, sp_unsqueeze(nearest_to_zero, -1));
    }
    sp_tensor *root_eps = sp_number(sqrt(eps));
    sp_tensor *unit = sp_unsqueeze(sp_maximum(sp_max(sp_abs(sp_detach(x)), -1), root_eps), -1);
    x = sp_div(x, unit);
    root_eps = sp_div(root_eps, unit);
    if (centred) x = sp_sub(x, row_mean(sp_detach(x)));  // this mean is rounded, and the next takes out what it leaves
    if (centred) x = sp_sub(x, row_mean(x));
    return sp_div(x, sp_sqrt(sp_add(row_mean(sp_mul(x, x)), sp_mul(root_eps, root_eps))));
}

sp_tensor *spi_plain_norm(bool centred, sp_tensor *x, sp_tensor *weight, sp_tensor *bias, double eps) {
    x = sp_numel(x) ? normalised(centred, spi_widened(x), eps) : sp_clone(spi_widened(x));
    if (weight) x = sp_mul(x, weight);
    return bias ? sp_add(x, bias) : x;
}
