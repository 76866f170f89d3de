// The tensor ops. Programs include <spool.h>, which includes this.
//
// Every op takes any view, runs on the device of its inputs (two devices are an error), broadcasts as NumPy does and
// promotes dtypes as PyTorch does. Float results carry gradients. bf16 and f16 are summed in f32. Each result belongs
// to the current scope, and is NULL on failure. An axis that is out of range is an error.
#ifndef SPOOL_OPS_H
#define SPOOL_OPS_H

#include "spool_tape.h"

SP_PUBLIC_BEGIN

// ---- New tensors, on the current device; of the current float dtype unless one is named ----

sp_tensor *sp_zeros(sp_shape shape);
sp_tensor *sp_ones(sp_shape shape);
sp_tensor *sp_full(sp_shape shape, double value, sp_dtype dtype);  // refuses a value that an integer dtype cannot hold
sp_tensor *sp_arange(int64_t start, int64_t stop, int64_t step);   // i64, without `stop`; the step is not 0
sp_tensor *sp_linspace(double start, double stop, int64_t count);  // evenly spaced, with both ends
// index [...] -> i64 [..., classes], on the device of the index, which is checked as in sp_gather.
sp_tensor *sp_one_hot(sp_tensor *index, int64_t classes);

// A plain number for the pointwise ops, like a Python float or int in PyTorch: it suits any device, and does not
// widen the other operand. sp_gt(x, sp_number(0.5)); sp_floor_div(cell, sp_integer(9)).
sp_tensor *sp_number(double value);
sp_tensor *sp_integer(int64_t value);

// ---- Random tensors ----

sp_tensor *sp_rand(sp_shape shape);                                // uniform in [0, 1)
sp_tensor *sp_uniform(sp_shape shape, double low, double high);    // uniform in [low, high)
sp_tensor *sp_randn(sp_shape shape);                               // standard normal
sp_tensor *sp_randint(sp_shape shape, int64_t low, int64_t high);  // i64, from low to high - 1
sp_tensor *sp_randperm(int64_t count);                             // i64 [count]
// logits [..., classes] -> i64 [...]: a class drawn from each softmax(logits). A row with a NaN, +inf or nothing but
// -inf is an error, which a GPU reports as it does a bad index.
sp_tensor *sp_sample(sp_tensor *logits);
// In training, zeroes each element with probability p and scales the rest by 1 / (1 - p). Otherwise returns x.
// x is of a float dtype, and p from 0 to 1.
sp_tensor *sp_dropout(sp_tensor *x, double p, bool training);

// ---- Data in and out ----

// A copy, on the current device, of a row-major C array.
sp_tensor *sp_from_array(const void *array, sp_shape shape, sp_dtype dtype);
// Writes x in row-major order, cast to `dtype`. `count` must be its number of elements. Waits for the GPU.
bool sp_to_array(sp_tensor *x, void *array, int64_t count, sp_dtype dtype);
// The value of a one-element tensor, or NaN on failure. Waits for the GPU.
double sp_item(sp_tensor *x);
// Raises the error "`what` is not finite" if x holds a NaN or an infinity. It does not wait for the GPU, and works
// inside a step: there the error comes at the next read-back, and no optimiser changes a weight before that.
bool sp_check_finite(sp_tensor *x, const char *what);
// x as NumPy prints it. The text belongs to the current scope. It is NULL on failure, so print with sp_print.
const char *sp_to_string(sp_tensor *x);
// Copies into any view in place, from any device, broadcasting and casting; the tape does not record it. Refuses a
// destination that overlaps itself, or that is or views a recorded result.
bool sp_copy_into(sp_tensor *destination, sp_tensor *source);

// For recurrent state: releases *slot (NULL at first) and puts there a retained, detached view of `next`. On failure
// the slot keeps what it had. Release the slot at the end.
bool sp_swap_state(sp_tensor **slot, sp_tensor *next);

// The next four return x itself where there is nothing to change.
sp_tensor *sp_to_device(sp_tensor *x, sp_device device);
sp_tensor *sp_cast(sp_tensor *x, sp_dtype dtype);  // floats round to nearest even, and truncate to integers
// What matmul would cast x to: bf16 for f32 under mixed precision. A parameter's copy is kept until the parameter is
// written, so a program's own op can take its weights this way for the price that the built-in ones pay.
sp_tensor *sp_autocast(sp_tensor *x);
sp_tensor *sp_contiguous(sp_tensor *x);

sp_tensor *sp_clone(sp_tensor *x);  // always a contiguous copy

// ---- Views: they share the storage of x ----

// One size may be -1. Copies only where strides cannot express the shape.
sp_tensor *sp_reshape(sp_tensor *x, sp_shape shape);
sp_tensor *sp_transpose(sp_tensor *x, int axis, int other_axis);
sp_tensor *sp_permute(sp_tensor *x, sp_shape axes);  // sp_permute(x, SP_SHAPE(2, 0, 1))
// x[start:stop:step] along one axis, as in Python: negative bounds count from the end, and bounds are clamped.
#define SP_END INT64_MAX
sp_tensor *sp_slice(sp_tensor *x, int axis, int64_t start, int64_t stop);
sp_tensor *sp_slice_step(sp_tensor *x, int axis, int64_t start, int64_t stop, int64_t step);  // step >= 1
sp_tensor *sp_select(sp_tensor *x, int axis, int64_t position);  // drops the axis; never clamps
sp_tensor *sp_expand(sp_tensor *x, sp_shape shape);              // -1 keeps a size
sp_tensor *sp_squeeze(sp_tensor *x, int axis);                   // an axis whose size is not 1 stays
sp_tensor *sp_unsqueeze(sp_tensor *x, int axis);
// Cuts the axis into `count` parts of the given sizes, or into equal parts if `sizes` is NULL. They must
// add up to the axis. `parts` has room for `count` tensors, which are all NULL on failure.
bool sp_split(sp_tensor *x, int axis, int count, const int64_t *sizes, sp_tensor **parts);

// [B, N, H * D] -> [B, H, N, D], and back. As with sp_reshape, they copy only where strides cannot express the shape.
sp_tensor *sp_split_heads(sp_tensor *x, int64_t heads);
sp_tensor *sp_merge_heads(sp_tensor *x);

// ---- Joining ----

// One part or more, which differ in size only along the axis: sp_concat(SP_TENSORS(a, b), -1).
sp_tensor *sp_concat(sp_tensors parts, int axis);
// Parts of one shape, along a new axis.
sp_tensor *sp_stack(sp_tensors parts, int axis);

// ---- Rearranging: these copy ----

sp_tensor *sp_flip(sp_tensor *x, int axis);
sp_tensor *sp_roll(sp_tensor *x, int64_t shift, int axis);  // element i goes to i + shift, and round the end
sp_tensor *sp_repeat(sp_tensor *x, sp_shape counts);        // tiles x; counts beyond its axes add axes in front
// x [..., rows, columns] with zeros above a diagonal, or below it: 0 is the main one, and 1 the one above that.
sp_tensor *sp_tril(sp_tensor *x, int64_t diagonal);
sp_tensor *sp_triu(sp_tensor *x, int64_t diagonal);
// x with `source`, broadcast and cast, in place of sp_slice_step(x, axis, start, stop, step). Unlike sp_copy_into, it
// is recorded.
sp_tensor *sp_slice_scatter(sp_tensor *x, sp_tensor *source, int axis, int64_t start, int64_t stop, int64_t step);

// The comments show what goes before 1 2 3 4 for an amount of 2. An amount must be below the size of its axis to
// reflect, and at most that size to be circular.
typedef enum {
    SP_PAD_CONSTANT,   // the value, which in the other modes must be 0
    SP_PAD_REFLECT,    // 3 2
    SP_PAD_REPLICATE,  // 1 1
    SP_PAD_CIRCULAR    // 3 4
} sp_pad_mode;

// The amounts go before and after the last axis, then the one before it, and so on for up to four axes. A negative
// amount crops. sp_pad(image, SP_SHAPE(left, right, top, bottom), SP_PAD_CONSTANT, 0).
sp_tensor *sp_pad(sp_tensor *x, sp_shape amounts, sp_pad_mode mode, double value);

// ---- Pointwise: the result has the shape that the inputs broadcast to ----

sp_tensor *sp_add(sp_tensor *a, sp_tensor *b);
sp_tensor *sp_sub(sp_tensor *a, sp_tensor *b);
sp_tensor *sp_mul(sp_tensor *a, sp_tensor *b);
sp_tensor *sp_div(sp_tensor *a, sp_tensor *b);         // integers give floats
sp_tensor *sp_add_scalar(sp_tensor *x, double value);  // with sp_number(value), so integers give floats
sp_tensor *sp_mul_scalar(sp_tensor *x, double value);
// As Python's // and %. An integer divided by zero gives zero, as in NumPy.
sp_tensor *sp_floor_div(sp_tensor *a, sp_tensor *b);
sp_tensor *sp_remainder(sp_tensor *a, sp_tensor *b);
sp_tensor *sp_pow(sp_tensor *base, sp_tensor *exponent);
sp_tensor *sp_minimum(sp_tensor *a, sp_tensor *b);
sp_tensor *sp_maximum(sp_tensor *a, sp_tensor *b);
// An infinite bound is no bound. Integers stay integers if the bounds are whole.
sp_tensor *sp_clamp(sp_tensor *x, double low, double high);
sp_tensor *sp_where(sp_tensor *condition, sp_tensor *if_true, sp_tensor *if_false);  // the condition is bool
sp_tensor *sp_lerp(sp_tensor *start, sp_tensor *end, sp_tensor *weight);  // start + weight * (end - start), in floats

sp_tensor *sp_neg(sp_tensor *x);
sp_tensor *sp_abs(sp_tensor *x);
sp_tensor *sp_sign(sp_tensor *x);  // 0 for NaN
sp_tensor *sp_floor(sp_tensor *x);
sp_tensor *sp_round(sp_tensor *x);  // halves go to the even neighbour
sp_tensor *sp_exp(sp_tensor *x);
sp_tensor *sp_expm1(sp_tensor *x);
sp_tensor *sp_log(sp_tensor *x);
sp_tensor *sp_log1p(sp_tensor *x);
sp_tensor *sp_sqrt(sp_tensor *x);
sp_tensor *sp_rsqrt(sp_tensor *x);
sp_tensor *sp_erf(sp_tensor *x);
sp_tensor *sp_sin(sp_tensor *x);
sp_tensor *sp_cos(sp_tensor *x);
sp_tensor *sp_tanh(sp_tensor *x);
sp_tensor *sp_sigmoid(sp_tensor *x);
sp_tensor *sp_relu(sp_tensor *x);
sp_tensor *sp_leaky_relu(sp_tensor *x, double negative_slope);
sp_tensor *sp_softplus(sp_tensor *x);  // log(1 + e^x); above 20, x
sp_tensor *sp_silu(sp_tensor *x);
sp_tensor *sp_swiglu(sp_tensor *a, sp_tensor *b);  // silu(a) * b, in one pass
sp_tensor *sp_gelu(sp_tensor *x);                  // with erf
sp_tensor *sp_gelu_tanh(sp_tensor *x);             // GPT-2's approximation

// These give bool. For the last three, whatever is not zero is true.
sp_tensor *sp_isnan(sp_tensor *x);
sp_tensor *sp_eq(sp_tensor *a, sp_tensor *b);
sp_tensor *sp_ne(sp_tensor *a, sp_tensor *b);
sp_tensor *sp_lt(sp_tensor *a, sp_tensor *b);
sp_tensor *sp_le(sp_tensor *a, sp_tensor *b);
sp_tensor *sp_gt(sp_tensor *a, sp_tensor *b);
sp_tensor *sp_ge(sp_tensor *a, sp_tensor *b);
sp_tensor *sp_logical_and(sp_tensor *a, sp_tensor *b);
sp_tensor *sp_logical_or(sp_tensor *a, sp_tensor *b);
sp_tensor *sp_logical_not(sp_tensor *x);

// ---- Reductions: they drop the axis; SP_ALL_AXES reduces to one value ----

#define SP_ALL_AXES INT32_MIN
sp_tensor *sp_sum(sp_tensor *x, int axis);   // integers and bools give i64
sp_tensor *sp_mean(sp_tensor *x, int axis);  // integers and bools give the current float dtype
// NaN wins, ties go to the lower index, which alone gets the gradient, and an empty axis is an error.
sp_tensor *sp_max(sp_tensor *x, int axis);
sp_tensor *sp_min(sp_tensor *x, int axis);
sp_tensor *sp_argmax(sp_tensor *x, int axis);  // i64
sp_tensor *sp_argmin(sp_tensor *x, int axis);
sp_tensor *sp_any(sp_tensor *x, int axis);  // bool
sp_tensor *sp_all(sp_tensor *x, int axis);
// These four give floats, as sp_mean does. Where std or norm is 0, so is its gradient.
sp_tensor *sp_var(sp_tensor *x, int axis);  // over count - 1
sp_tensor *sp_std(sp_tensor *x, int axis);
sp_tensor *sp_norm(sp_tensor *x, int axis);       // the root of the sum of squares
sp_tensor *sp_logsumexp(sp_tensor *x, int axis);  // of nothing but -inf it is -inf, with a gradient of NaN

// Any of these, or a function of your own, over one axis or more as if they were one. With `keepdim` they stay, with a
// size of 1: sp_reduce(images, sp_mean, SP_SHAPE(2, 3), true). SP_SHAPE(SP_ALL_AXES) names them all.
sp_tensor *sp_reduce(sp_tensor *x, sp_tensor *(*reduction)(sp_tensor *x, int axis), sp_shape axes, bool keepdim);

typedef struct {
    sp_shape axes;      // as in sp_reduce
    bool keepdim;       // false
    double correction;  // 1. The sum of squares is divided by the count less this.
} sp_var_options;

sp_var_options sp_var_options_defaults(sp_shape axes);
sp_tensor *sp_var_with(sp_tensor *x, sp_var_options options);
sp_tensor *sp_std_with(sp_tensor *x, sp_var_options options);

// Running sums, of the shape of x; for SP_ALL_AXES, in row-major order. Integers and bools give i64.
sp_tensor *sp_cumsum(sp_tensor *x, int axis);

// ---- Sorting: stable, with NaN above every number ----

sp_tensor *sp_argsort(sp_tensor *x, int axis, bool descending);  // i64
// The k largest along the axis, largest first. Their i64 positions go to *indices, unless that is NULL.
// k is from 0 to the size of the axis.
sp_tensor *sp_topk(sp_tensor *x, int64_t k, int axis, sp_tensor **indices);

// ---- Indexing ----
// Indices are u8, i32 or i64. One outside 0 .. size - 1 is an error, which a GPU reports at the next read-back.

// out[i][j] = x[i][index[i][j]] for axis 1. `index` has the axes of x, and is no larger than x along the others.
sp_tensor *sp_gather(sp_tensor *x, int axis, sp_tensor *index);
// A copy of x with out[i][index[i][j]] += source[i][j] for axis 1. `source` broadcasts to the shape of `index`.
sp_tensor *sp_scatter_add(sp_tensor *x, int axis, sp_tensor *index, sp_tensor *source);
// Whole slices of x: the axes of `index` take the place of `axis`.
sp_tensor *sp_index_select(sp_tensor *x, int axis, sp_tensor *index);

// ---- Matrix products ----

// [..., m, k] x [..., k, n] -> [..., m, n], with batches broadcast and vectors as in NumPy. Floats only.
sp_tensor *sp_matmul(sp_tensor *a, sp_tensor *b);

// ---- What the layers compute ----

// x [..., in], weight [out, in], bias [out] or NULL -> [..., out].
sp_tensor *sp_apply_linear(sp_tensor *x, sp_tensor *weight, sp_tensor *bias);
// weight [count, width], index [...] -> [..., width].
sp_tensor *sp_apply_embedding(sp_tensor *weight, sp_tensor *index);
// Over the last axis. weight and bias are [width] or NULL. Under mixed precision the result is f32.
sp_tensor *sp_apply_layer_norm(sp_tensor *x, sp_tensor *weight, sp_tensor *bias, double eps);
sp_tensor *sp_apply_rms_norm(sp_tensor *x, sp_tensor *weight, double eps);

// Floats only, and the shape stays. A row of nothing but -inf gives zeros (softmax) or -inf (log-softmax).
sp_tensor *sp_softmax(sp_tensor *x, int axis);
sp_tensor *sp_log_softmax(sp_tensor *x, int axis);

// Rotary positions. Rotates the last `width` features of x [..., N, D], whose row n is at position first + n: feature i
// of them pairs with i + width / 2, at an angle of position * base^(-2 i / width). The width is even.
sp_tensor *sp_rotary(sp_tensor *x, int64_t width, int64_t first, double base);

typedef struct {
    int64_t width;
    int64_t first;           // 0
    double base;             // 10000
    sp_tensor *positions;    // NULL. Integers [B or 1, N], for x [B, ..., N, D]: row n is at first + positions[b, n].
    sp_tensor *frequencies;  // NULL. [width / 2], in place of the powers of `base`. It may not want a gradient.
    bool interleaved;        // false. If set, feature 2 i pairs with 2 i + 1.
} sp_rotary_options;

sp_rotary_options sp_rotary_options_defaults(int64_t width);
sp_tensor *sp_rotary_with(sp_tensor *x, sp_rotary_options options);

// ---- Losses, in f32 (f64 for f64) ----

// The mean or the sum, without axes; or one loss for each element, to weight or mask as you like.
typedef enum { SP_REDUCE_MEAN, SP_REDUCE_SUM, SP_REDUCE_NONE } sp_reduction;

// The target has the shape of the prediction, since broadcasting here is nearly always a slip, or is an sp_number.
sp_tensor *sp_mse(sp_tensor *prediction, sp_tensor *target);  // the mean
sp_tensor *sp_mse_loss(sp_tensor *prediction, sp_tensor *target, sp_reduction reduction);
sp_tensor *sp_l1_loss(sp_tensor *prediction, sp_tensor *target, sp_reduction reduction);
// d^2 / 2 for a difference d within delta, and delta (|d| - delta / 2) beyond.
sp_tensor *sp_huber_loss(sp_tensor *prediction, sp_tensor *target, double delta, sp_reduction reduction);
// The binary cross-entropy of sigmoid(logits) against targets from 0 to 1.
sp_tensor *sp_bce_with_logits(sp_tensor *logits, sp_tensor *target, sp_reduction reduction);

// The mean for logits [..., classes]. Targets of floats are probabilities of that shape. Integers [...] are indices
// into the classes, or SP_IGNORE, which counts for nothing; if all are that, the mean is NaN.
#define SP_IGNORE (-100)
sp_tensor *sp_cross_entropy(sp_tensor *logits, sp_tensor *target);

typedef struct {
    sp_tensor *weight;       // NULL, or [classes]. With indices as targets, the mean is over their weights.
    double label_smoothing;  // 0. The share of each target that is spread evenly over the classes.
    sp_reduction reduction;  // SP_REDUCE_MEAN. SP_REDUCE_NONE gives [...], with 0 where a target is ignored.
} sp_cross_entropy_options;

sp_cross_entropy_options sp_cross_entropy_options_defaults(void);
sp_tensor *sp_cross_entropy_with(sp_tensor *logits, sp_tensor *target, sp_cross_entropy_options options);

// sp_cross_entropy(sp_apply_linear(x, weight, bias), target) for a large vocabulary: it holds 2^28 logits at most, and
// finds the gradients in the forward pass. With probabilities as targets it is just those two ops.
sp_tensor *sp_cross_entropy_of_linear(sp_tensor *x, sp_tensor *weight, sp_tensor *bias, sp_tensor *target);

SP_PUBLIC_END

#endif
