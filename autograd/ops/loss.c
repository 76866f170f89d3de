// The losses that are made of other ops. softmax.c has the fused cross-entropy.
//
// Differences are taken by halves, and terms are scaled before they are summed, so that nothing overflows unless the
// loss does.
#include <math.h>

#include "autograd/ops/operands.h"

static bool check_reduction(sp_reduction reduction) {
    return (unsigned)reduction <= SP_REDUCE_NONE || sp_fail("%d is no sp_reduction", (int)reduction);
}

// What each of `count` terms is multiplied by.
static double share_of(sp_reduction reduction, int64_t count) {
    return reduction == SP_REDUCE_MEAN && count ? 1 / (double)count : 1;
}

// The terms have their shares already. The mean of none is NaN.
static sp_tensor *reduced(sp_tensor *terms, sp_reduction reduction) {
    if (reduction == SP_REDUCE_NONE) return terms;
    return (reduction == SP_REDUCE_MEAN && !sp_numel(terms) ? sp_mean : sp_sum)(terms, SP_ALL_AXES);
}

// ---- Element by element ----

static sp_scope begin_loss(const char *name, sp_tensor *prediction, sp_tensor *target, sp_reduction reduction) {
    sp_scope scope = spi_composite_begin(name, prediction);
    if (spi_present(target, "the target") && !target->is_number &&
        !spi_same_shape(sp_shape_of(prediction), sp_shape_of(target))) {
        sp_fail("a prediction of %s and a target of %s", SPI_SHAPE_TEXT(prediction), SPI_SHAPE_TEXT(target));
    }
    check_reduction(reduction);
    return scope;
}

// The loss of each element is `factor` times its term.
static sp_tensor *end_loss(sp_scope scope, sp_tensor *terms, double factor, sp_reduction reduction) {
    factor *= share_of(reduction, sp_numel(terms));
    return sp_scope_return(scope, reduced(factor == 1 ? terms : sp_mul_scalar(terms, factor), reduction));
}

sp_tensor *sp_mse_loss(sp_tensor *prediction, sp_tensor *target, sp_reduction reduction) {
    sp_scope scope = begin_loss("mse", prediction, target, reduction);
    sp_tensor *difference = sp_sub(spi_widened(prediction), target);
    sp_tensor *terms =
        spi_binary(SPK_OP_scaled_square, difference, sp_number(share_of(reduction, sp_numel(difference))));
    return sp_scope_return(scope, reduced(terms, reduction));
}

sp_tensor *sp_mse(sp_tensor *prediction, sp_tensor *target) { return sp_mse_loss(prediction, target, SP_REDUCE_MEAN); }

sp_tensor *sp_l1_loss(sp_tensor *prediction, sp_tensor *target, sp_reduction reduction) {
    sp_scope scope = begin_loss("l1_loss", prediction, target, reduction);
    return end_loss(scope, sp_abs(spi_binary(SPK_OP_half_gap, spi_widened(prediction), target)), 2, reduction);
}

sp_tensor *sp_huber_loss(sp_tensor *prediction, sp_tensor *target, double delta, sp_reduction reduction) {
    sp_scope scope = begin_loss("huber_loss", prediction, target, reduction);
    if (!(delta > 0 && isfinite(delta))) sp_fail("delta is %g, but must be finite and above 0", delta);
    sp_tensor *half = spi_binary(SPK_OP_half_gap, spi_widened(prediction), target);
    return end_loss(scope, spi_binary(SPK_OP_smooth_l1, half, sp_number(delta / 2)), 2 * delta, reduction);
}

sp_tensor *sp_bce_with_logits(sp_tensor *logits, sp_tensor *target, sp_reduction reduction) {
    sp_scope scope = begin_loss("bce_with_logits", logits, target, reduction);
    spi_check_float(logits, "the logits");
    return end_loss(scope, spi_binary(SPK_OP_bce, spi_widened(logits), target), 1, reduction);
}

// ---- Cross-entropy ----
// -log softmax(x) = (peak - x) + log sum exp(x - peak). The axis of the classes stays throughout, with a size of 1.

static sp_tensor *row_sums(sp_tensor *x) { return sp_unsqueeze(sp_sum(x, -1), -1); }

// The sum over the classes of `shares` times half of -log softmax(x).
static sp_tensor *half_nll(sp_tensor *x, sp_tensor *peak, sp_tensor *half_log_sum, sp_tensor *shares) {
    sp_tensor *gaps = row_sums(sp_mul(spi_binary(SPK_OP_half_gap, peak, x), shares));
    return sp_add(gaps, sp_mul(half_log_sum, row_sums(shares)));
}

static sp_tensor *against_probabilities(sp_tensor *x, sp_tensor *target, sp_cross_entropy_options options) {
    int64_t classes = sp_size(x, -1);
    sp_tensor *peak = spi_finite_peak(x, -1), *shares = sp_cast(target, sp_dtype_of(x));
    sp_tensor *half_log_sum = sp_mul_scalar(sp_log(row_sums(spi_binary(SPK_OP_exp_gap, x, peak))), 0.5);
    if (options.label_smoothing)
        shares = sp_lerp(shares, sp_number(1 / (double)classes), sp_number(options.label_smoothing));
    sp_tensor *factor = sp_number(2 * share_of(options.reduction, sp_numel(peak)));
    shares = sp_mul(shares, options.weight ? sp_mul(options.weight, factor) : factor);
    return reduced(sp_squeeze(half_nll(x, peak, half_log_sum, shares), -1), options.reduction);
}

static sp_tensor *against_classes(sp_tensor *x, sp_tensor *target, sp_cross_entropy_options options) {
    int64_t classes = sp_size(x, -1);
    sp_tensor *zero = sp_integer(0), *one = sp_full(SP_NO_AXES, 1, sp_dtype_of(x));
    target = sp_unsqueeze(spi_as_index(target), -1);
    sp_tensor *counts = sp_ne(target, sp_integer(SP_IGNORE));
    target = sp_where(counts, target, zero);
    sp_tensor *weights = options.weight ? options.weight : sp_expand(one, SP_SHAPE(classes));
    sp_tensor *own_weight = sp_where(counts, options.weight ? sp_index_select(weights, 0, target) : one, zero);
    // A mean is over the weights of the targets that count. With none it is NaN, and its gradient zero.
    sp_tensor *divisor = options.reduction == SP_REDUCE_MEAN ? sp_sum(own_weight, SP_ALL_AXES) : one;
    sp_tensor *is_empty = sp_eq(divisor, zero), *factor = sp_div(sp_integer(2), sp_where(is_empty, one, divisor));

    sp_tensor *peak = spi_finite_peak(x, -1), *picked = sp_where(counts, sp_gather(x, -1, target), peak);
    sp_tensor *sum = sp_where(counts, row_sums(spi_binary(SPK_OP_exp_gap, x, peak)), one);
    sp_tensor *half_log_sum = sp_mul_scalar(sp_log(sum), 0.5);
    sp_tensor *losses = sp_mul(sp_add(spi_binary(SPK_OP_half_gap, peak, picked), half_log_sum),
                               sp_mul(own_weight, sp_mul_scalar(factor, 1 - options.label_smoothing)));
    if (options.label_smoothing) {
        sp_tensor *shares = sp_mul(weights, sp_mul_scalar(factor, options.label_smoothing / (double)classes));
        losses = sp_add(losses, half_nll(x, peak, half_log_sum, shares));
    }
    losses = reduced(sp_squeeze(sp_where(counts, losses, zero), -1), options.reduction);
    return options.reduction == SP_REDUCE_MEAN ? sp_where(is_empty, sp_number(NAN), losses) : losses;
}

static bool check_cross_entropy(const sp_tensor *logits, const sp_tensor *target, sp_cross_entropy_options options) {
    if (!spi_check_float(logits, "the logits") || !spi_present(target, "the target")) return false;
    sp_shape wanted = sp_shape_of(logits);
    if (!wanted.ndim) return sp_fail("the logits are [], not [..., classes]");
    wanted.ndim -= !spi_is_float(target->view.dtype);
    if (!spi_same_shape(wanted, sp_shape_of(target))) {
        return sp_fail("logits of %s and %s targets of %s: wanted i64 classes [...], or probabilities [..., classes]",
                       SPI_SHAPE_TEXT(logits), sp_dtype_name(target->view.dtype), SPI_SHAPE_TEXT(target));
    }
    return spi_check_zero_to_one("label_smoothing", options.label_smoothing) && check_reduction(options.reduction) &&
           (!options.weight || sp_check_shape(options.weight, "the weight", SP_SHAPE(sp_size(logits, -1))));
}

sp_cross_entropy_options sp_cross_entropy_options_defaults(void) {
    return (sp_cross_entropy_options){.reduction = SP_REDUCE_MEAN};
}

sp_tensor *sp_cross_entropy_with(sp_tensor *logits, sp_tensor *target, sp_cross_entropy_options options) {
    sp_scope scope = spi_composite_begin("cross_entropy", logits);
    if (!check_cross_entropy(logits, target, options)) return sp_scope_return(scope, NULL);
    bool are_classes = !spi_is_float(target->view.dtype);
    if (are_classes && !options.weight && !options.label_smoothing && options.reduction == SP_REDUCE_MEAN)
        return sp_scope_return(scope, sp_cross_entropy(logits, target));
    sp_tensor *x = spi_widened(logits);
    if (options.weight) options.weight = sp_cast(options.weight, sp_dtype_of(x));
    if (sp_error()) return sp_scope_return(scope, NULL);
    return sp_scope_return(scope, (are_classes ? against_classes : against_probabilities)(x, target, options));
}
