// The cross-entropy of a Linear's result, a few rows at a time. Each chunk's logits turn into their gradient where they
// lie and go into the inputs' gradients at once, so the op saves those, and the backward pass only scales them.
#include <math.h>

#include "autograd/ops/linear.h"
#include "autograd/ops/product.h"
#include "kernels/softmax.h"

enum { X, WEIGHT, BIAS, TARGET, SAVED_COUNT = TARGET };
enum { MOST_LOGITS = 1 << 28 };

typedef struct {
    sp_tensor *x, *weight, *bias, *target;  // cast: [rows, in], [classes, in], [classes] or NULL, and [rows]
    sp_tensor *grads[BIAS + 1];             // of the sum of the losses; NULL where not wanted
    sp_tensor *totals;  // [2]: that sum over the rows, so that it stays finite, and the targets that count
} problem;

static void add_chunk(const problem *p, int64_t first, int64_t end) {
    sp_scope scope = sp_scope_open();
    sp_dtype dtype = sp_dtype_of(p->x), sum_dtype = spi_sum_dtype(dtype);
    sp_tensor *x = sp_slice(p->x, 0, first, end),
              *logits = sp_empty(SP_SHAPE(end - first, sp_size(p->weight, 0)), dtype);
    spi_multiply(x, spi_transposed(p->weight), p->bias, NULL, logits);
    logits = spi_for_kernel(logits);
    sp_tensor *statistics = sp_empty(SP_SHAPE(end - first, 2), sum_dtype), *totals = sp_empty(SP_SHAPE(2), sum_dtype);
    sp_tensor *count = sp_select(totals, 0, 1);
    spk_cross_entropy loss = {spi_view_of(logits),
                              spi_memory_of(sp_slice(p->target, 0, first, end)),
                              spi_memory_of(statistics),
                              spi_memory_of(totals),
                              spi_state_on(sp_current_device()),
                              sp_numel(p->target)};
    const spk_softmax_kernels *kernels = spk_kernels_for(sp_current_device(), dtype).softmax;
    bool trains = p->grads[X] || p->grads[WEIGHT] || p->grads[BIAS],
         in_one_pass = trains && kernels->cross_entropy_in_place;
    if (!sp_error()) {
        (in_one_pass ? kernels->cross_entropy_in_place : kernels->cross_entropy)(&loss);
        spi_after_checking_kernel(sp_current_device());
    }
    if (!sp_error() && trains) {
        // As the upstream gradient, the count undoes the mean.
        if (!in_one_pass) kernels->cross_entropy_backward(&loss, count->view.memory, logits->view.memory);
        sp_tensor *g = sp_cast(logits, dtype), *dweight = p->grads[WEIGHT];
        if (p->grads[X]) spi_multiply(g, p->weight, NULL, NULL, sp_slice(spi_as_matrix(p->grads[X]), 0, first, end));
        if (dweight) spi_multiply(spi_transposed(g), x, NULL, first ? dweight : NULL, dweight);
        if (p->grads[BIAS]) spi_store(p->grads[BIAS], spi_sum_to_shape(g, sp_shape_of(p->bias)), first > 0);
    }
    spi_store(p->totals, totals, first > 0);
    sp_scope_close(scope);
}

static void scale_saved_gradients(sp_op *op) {
    sp_tensor *factor = sp_div(sp_op_upstream(op, 0), sp_clamp(sp_op_saved(op, SAVED_COUNT), 1, INFINITY));
    for (int input = X; input <= BIAS; input++) {
        sp_tensor *grad = sp_op_saved(op, input);
        if (!sp_op_wants_grad(op, input) || !factor) continue;
        sp_tensor *scaled =
            spi_pass_of(op)->options.retain_graph ? sp_empty(sp_shape_of(grad), sp_dtype_of(grad)) : grad;
        spi_map(SPK_OP_mul, scaled, grad, factor);
        sp_op_add_grad(op, input, scaled);
    }
}

static void plain_form(const sp_op *op, sp_tensor *const *inputs, sp_tensor **outputs) {
    (void)op;
    outputs[0] = sp_cross_entropy(sp_apply_linear(inputs[X], inputs[WEIGHT], inputs[BIAS]), inputs[TARGET]);
}

sp_tensor *spi_cross_entropy_in_chunks(sp_tensor *x, spi_affine linear, sp_tensor *target, int64_t most_logits) {
    sp_dtype dtype = spi_product_dtype(SP_TENSORS(x, linear.weight, linear.bias));
    bool are_probabilities = target && spi_is_float(sp_dtype_of(target));  // and as large as all the logits anyway
    if (are_probabilities || (x && !spk_kernels_for(sp_device_of(x), spi_sum_dtype(dtype)).softmax)) {
        sp_scope scope = sp_scope_open();
        return sp_scope_return(scope, sp_cross_entropy(sp_apply_linear(x, linear.weight, linear.bias), target));
    }
    sp_op *op = sp_op_begin("cross_entropy_of_linear", scale_saved_gradients, SP_TENSORS(x, linear.weight));
    if (!op) return NULL;
    sp_op_add_input(op, linear.bias);
    sp_op_add_input(op, target);
    sp_shape logits = spi_linear_shape(x, linear.weight, linear.bias);
    if (!spi_present(target, "the target")) return sp_op_end(op, NULL);
    if (!spi_same_shape(sp_make_shape(logits.ndim - 1, logits.size), sp_shape_of(target))) {
        return spi_op_fail(op, "an input of %s and targets of %s: wanted [..., in] and [...]", SPI_SHAPE_TEXT(x),
                           SPI_SHAPE_TEXT(target));
    }
    int64_t rows = sp_numel(target), chunk = spi_max(most_logits / spi_max(sp_size(linear.weight, 0), 1), 1);
    problem p = {spi_as_matrix(spi_cast_cached(x, dtype)), spi_cast_cached(linear.weight, dtype),
                 linear.bias ? spi_cast_cached(linear.bias, dtype) : NULL,
                 sp_contiguous(sp_reshape(spi_as_index(target), SP_SHAPE(rows))),
                 .totals = sp_empty(SP_SHAPE(2), spi_sum_dtype(dtype))};
    for (int input = X; input <= BIAS; input++) {
        if (sp_op_wants_grad(op, input)) p.grads[input] = sp_empty(sp_op_input_shape(op, input), spi_sum_dtype(dtype));
        sp_op_save(op, p.grads[input]);
    }
    int64_t chunks = spi_max(spi_ceil_div(rows, chunk), 1);
    chunk = spi_ceil_div(rows, chunks);
    for (int64_t i = 0; i < chunks && !sp_error(); i++) add_chunk(&p, i * chunk, spi_min((i + 1) * chunk, rows));
    sp_tensor *count = sp_select(p.totals, 0, 1);
    sp_op_save(op, count);
    sp_op_set_plain_form(op, plain_form);
    return sp_op_end(op, sp_div(sp_select(p.totals, 0, 0), sp_div(count, sp_integer(rows))));
}

sp_tensor *sp_cross_entropy_of_linear(sp_tensor *x, sp_tensor *weight, sp_tensor *bias, sp_tensor *target) {
    const spi_driver *driver = spi_driver_of(sp_device_of(x));
    int64_t most_logits = driver->largest_buffer ? spi_min(driver->largest_buffer() / 8, MOST_LOGITS) : MOST_LOGITS;
    return spi_cross_entropy_in_chunks(x, (spi_affine){weight, bias}, target, most_logits);
}
