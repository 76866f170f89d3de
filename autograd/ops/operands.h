// What the built-in ops share. Like ops, these return NULL or do nothing while an error is pending.
#ifndef SPOOL_AUTOGRAD_OPS_OPERANDS_H
#define SPOOL_AUTOGRAD_OPS_OPERANDS_H

#include <inttypes.h>

#include "autograd/modes/mixed_precision.h"
#include "autograd/tape.h"
#include "kernels/pointwise.h"
#include "kernels/table.h"
#include "spool_ops.h"
#include "tensor/checks.h"

// Opens a scope for a function made of recorded ops, on the device of x. Errors name that function, and not those ops.
// Check sp_error() before using x.
sp_scope spi_composite_begin(const char *name, const sp_tensor *x);
// The same for the plain form of a fused op.
sp_scope spi_fallback_begin(const char *name, const sp_tensor *x);
static inline void spi_note_fallback(const char *name) { spi_notify((spi_event){SPI_FELL_BACK, .bytes = name}); }
// Tells the tape's observers of the plain arguments on which the running op's values depend, but for those that show in
// its shapes or strides, or go through another op: spi_note_arguments(axis, eps).
#define spi_note_arguments(...) spi_note_bytes((const double[]){__VA_ARGS__}, sizeof((const double[]){__VA_ARGS__}))
static inline void spi_note_bytes(const void *bytes, size_t size) {
    spi_notify((spi_event){SPI_ARGUMENTS_READ, .bytes = bytes, .size = size});
}
// Records an error, and ends the op. Returns NULL.
#define spi_op_fail(op, ...) sp_op_end(op, sp_fail(__VA_ARGS__))
// sp_op_begin for an op whose backward function is made of ops.
sp_op *spi_differentiable_op_begin(const char *name, void (*backward)(sp_op *op), sp_tensors inputs);
// Whether the tape shows input `part` to be input `whole`, or a view of the start of its last axis. A gradient for
// `part` then reaches the leaves just as well if it is added to that of `whole`. It is false if the running pass is to
// return a gradient that this would change.
bool spi_is_first_features_of(const spi_edge *part, const spi_edge *whole);

// False, with an error about `what`, unless x is a tensor of a float dtype.
bool spi_check_float(const sp_tensor *x, const char *what);
// As in PyTorch, a tensor without axes can be reduced, sorted, squeezed and transposed along axis 0 or -1.
static inline bool spi_is_scalar_axis(const sp_tensor *x, int axis) {
    return x && !sp_ndim(x) && (axis == 0 || axis == -1);
}

// An entry of kernels/pointwise_ops.h that has no public call, as a recorded op.
sp_tensor *spi_binary(spk_pointwise_op op, sp_tensor *a, sp_tensor *b);
// x in the dtype in which it is summed: f32, or f64 for f64.
static inline sp_tensor *spi_widened(sp_tensor *x) { return sp_cast(x, spi_sum_dtype(sp_dtype_of(x))); }
// The largest of x along an axis, which stays, detached; 0 where there is none, or it is not finite.
sp_tensor *spi_finite_peak(sp_tensor *x, int axis);

// ---- Unrecorded writes ----

// Why sp_copy_into would refuse this destination, or NULL.
const char *spi_write_obstacle(const sp_tensor *x);
// out = op(a, b) in the dtype of `out`, to whose shape a and b (which may be NULL) broadcast.
void spi_map(spk_pointwise_op op, sp_tensor *out, sp_tensor *a, sp_tensor *b);
// The same for a + weight (b - a).
void spi_lerp_into(sp_tensor *out, sp_tensor *a, sp_tensor *b, double weight);
// out = the gradient of one operand of op(a, b), given g, that of the result. b may be NULL, and `out` may be g.
void spi_map_gradient(spk_pointwise_op op, spk_pointwise_part part, sp_tensor *out, sp_tensor *a, sp_tensor *b,
                      sp_tensor *g);
// Copies or adds `source` into `out`, on one device, broadcasting and casting.
void spi_store(sp_tensor *out, sp_tensor *source, bool accumulate);
// Writes the slices of `source` to these places along an axis of a contiguous table. `index` is i64 with one axis.
bool spi_index_copy_into(sp_tensor *table, int axis, sp_tensor *index, sp_tensor *source);
// A contiguous copy on the current device, which is that of x.
sp_tensor *spi_copy_as(sp_tensor *x, sp_dtype dtype);

// ---- Readying tensors for kernels, inside an op ----

// x if it is contiguous and of this dtype, else such a copy.
sp_tensor *spi_contiguous_as(sp_tensor *x, sp_dtype dtype);
// The same in the dtype in which kernels take x.
sp_tensor *spi_for_kernel(sp_tensor *x);
// A contiguous x as [rows, last axis].
spi_view spi_as_rows(const sp_tensor *x);
// A contiguous x as [axes before, this axis, axes after].
spi_view spi_around_axis(const sp_tensor *x, int axis);
// An empty [B, H, N, width] of the dtype of x [B, H, N, D]. Heads that lie side by side in a token's row stay so, which
// spares a copy on the way to a Linear.
sp_tensor *spi_empty_heads_like(const sp_tensor *x, int64_t width);
// An integer tensor as i64.
sp_tensor *spi_as_index(sp_tensor *index);

// sp_cast, which reuses a parameter's bf16 copy until the parameter is written.
sp_tensor *spi_cast_cached(sp_tensor *x, sp_dtype dtype);

// The flag of the current device's state, as an i64 tensor to compute with.
sp_tensor *spi_device_error_flag(void);
// Raises this error if `condition`, one bool, holds. It does not wait for the device, which may report it later.
void spi_fail_on_device_if(sp_tensor *condition, const char *message);

// Sums x over the axes along which `shape` was broadcast to make it. bf16 and f16 then give f32.
sp_tensor *spi_sum_to_shape(sp_tensor *x, sp_shape shape);
// Sums the rows of x [rows, width] into the gradient of an op's [width] input.
void spi_add_row_sum_to_grad(sp_op *op, int input, sp_tensor *x);

// LayerNorm if `centred`, else RMSNorm. Under mixed precision the result is f32, or bf16 with `autocast`.
sp_tensor *spi_normalise(bool centred, sp_tensor *x, sp_tensor *weight, sp_tensor *bias, double eps, bool autocast);

#endif
