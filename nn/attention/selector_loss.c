// The selector loss, as one node. Its kernel finds the gradients while it has the weights at hand, so the node saves
// those and not the weights.
#include "kernels/selector_loss.h"

#include <math.h>

#include "nn/attention/external.h"
#include "nn/attention/reference.h"
#include "nn/attention/sparse.h"

// The node's inputs: the factors, and then those that get no gradient.
enum { SQ, SK, SW, INPUTS, Q = INPUTS, K, INDEX, RANGES };

typedef struct {
    double scale;
    bool causal;
    int64_t key_block;
} loss_call;

typedef struct {
    sp_tensor *q, *k;  // ready for kernels, if the weights have to be found
    double scale;
    sp_tensor *inputs[INPUTS], *gradients[INPUTS];  // NULL where there is none
    sp_tensor *losses;
} loss_parts;

static spk_selector_problem loss_problem(const loss_parts *parts) {
    return (spk_selector_problem){.sq = spi_view_of(parts->inputs[SQ]),
                                  .sk = spi_view_of(parts->inputs[SK]),
                                  .sw = spi_view_of(parts->inputs[SW]),
                                  .scale = 1 / sqrt((double)sp_size(parts->inputs[SQ], -1)),
                                  .losses = spi_memory_of(parts->losses),
                                  .dsq = spi_memory_of(parts->gradients[SQ]),
                                  .dsk = spi_memory_of(parts->gradients[SK]),
                                  .dsw = spi_memory_of(parts->gradients[SW])};
}

static void add_losses(const loss_parts *parts, spi_key_lists lists, sp_tensor *mean_weights) {
    if (!mean_weights) mean_weights = spi_mean_weights(parts->q, parts->k, parts->scale, lists);
    if (sp_error()) return;
    spk_selector_problem problem = loss_problem(parts);
    problem.index = &lists.index->view;
    problem.ordered = lists.ordered;
    problem.target = mean_weights->view.memory;
    problem.has_ranges = lists.ranges;
    spk_kernels_for(sp_current_device(), problem.sq->dtype).selector_loss->over_listed_keys(&problem);
}

// Zeros in place of some queries' rows of x [B, Nq, ...], which may be NULL.
static sp_tensor *zeros_for(sp_tensor *x, int64_t first, int64_t end) {
    return x ? sp_full(sp_shape_of(sp_slice(x, 1, first, end)), 0, sp_dtype_of(x)) : NULL;
}

static void store_queries(sp_tensor *x, int64_t first, int64_t end, sp_tensor *rows) {
    if (x) spi_store(sp_slice(x, 1, first, end), rows, false);
}

// Over all keys the lists would be Nq x Nk. Where no kernel does without them, they are made for a few queries at a
// time.
static void add_losses_over_all_keys(const loss_parts *whole, const spi_selector *selector) {
    if (sp_error()) return;
    const spi_visibility *seen = &selector->keys;
    spk_selector_problem problem = loss_problem(whole);
    const spk_selector_loss_kernels *kernels = spk_kernels_for(sp_current_device(), problem.sq->dtype).selector_loss;
    spk_heads heads = {&whole->q->view, &whole->k->view, NULL, NULL};
    if (kernels->over_all_keys && !problem.sw && !selector->blocks.ranges &&
        kernels->over_all_keys(&problem, &heads, whole->scale, seen->causal)) {
        return;
    }

    enum { LISTED_AT_ONCE = 1 << 22 };
    int64_t step = spi_max(1, LISTED_AT_ONCE / spi_max(1, seen->batch * seen->keys));
    for (int64_t first = 0; first < seen->queries && !sp_error(); first += step) {
        sp_scope scope = sp_scope_open();
        int64_t end = spi_min(first + step, seen->queries);
        spi_visibility some = spi_some_queries(seen, first, end);
        loss_parts part = *whole;
        part.q = sp_slice(whole->q, 2, first, end);
        part.inputs[SQ] = sp_slice(whole->inputs[SQ], 1, first, end);
        if (whole->inputs[SW]) part.inputs[SW] = sp_slice(whole->inputs[SW], 1, first, end);
        part.losses = zeros_for(whole->losses, first, end);
        part.gradients[SQ] = zeros_for(whole->gradients[SQ], first, end);
        part.gradients[SW] = zeros_for(whole->gradients[SW], first, end);
        if (some.keys > 0) add_losses(&part, spi_all_keys(&some, selector->options.key_block), NULL);
        store_queries(whole->losses, first, end, part.losses);
        store_queries(whole->gradients[SQ], first, end, part.gradients[SQ]);
        store_queries(whole->gradients[SW], first, end, part.gradients[SW]);
        sp_scope_close(scope);
    }
}

// sq, sk and, with several heads, sw.
static int count_factors(const sp_op *op) { return sp_op_input_shape(op, SQ).ndim == 4 ? INPUTS : SW; }

// The gradients are saved end to end, so one pass scales them all. This is where one starts.
static int64_t start_of(const sp_op *op, int input) {
    int64_t start = 0;
    for (int i = 0; i < input; i++) start += spi_checked_numel(sp_op_input_shape(op, i));
    return start;
}

static sp_tensor *part_of(sp_tensor *all, const sp_op *op, int input) {
    return sp_reshape(sp_slice(all, 0, start_of(op, input), start_of(op, input + 1)), sp_op_input_shape(op, input));
}

static void selector_loss_backward(sp_op *op) {
    sp_shape shape = sp_op_input_shape(op, SQ);
    sp_tensor *factor = sp_mul_scalar(sp_op_upstream(op, 0), 1 / (double)(shape.size[0] * shape.size[1]));
    sp_dtype dtype = op->inputs[SQ].dtype;
    for (int i = SK; i < count_factors(op); i++) dtype = spi_promote(dtype, op->inputs[i].dtype);
    sp_tensor *saved = sp_op_saved(op, 0), *all = sp_empty(sp_shape_of(saved), dtype);
    spi_map(SPK_OP_mul, all, saved, factor);
    for (int i = SQ; i < count_factors(op); i++) sp_op_add_grad(op, i, part_of(all, op, i));
}

static void plain_form(const sp_op *op, sp_tensor *const *inputs, sp_tensor **outputs) {
    const loss_call *call = sp_op_attributes(op);
    spi_heads heads;
    if (!spi_check_heads(inputs[Q], inputs[K], NULL, call->scale, &heads)) return;
    spi_visibility seen = {heads.batch, heads.queries, heads.keys, call->causal, inputs[RANGES]};
    spi_key_lists lists = {inputs[INDEX], false, call->key_block, spi_ranges_of(&seen)};
    if (!lists.index) lists = spi_all_keys(&seen, call->key_block);
    sp_dsa_options options = {.sq = inputs[SQ], .sk = inputs[SK], .sw = inputs[SW], .return_loss = true};
    outputs[0] = spi_reference_over_lists(&heads, lists, options).selector_loss;
}

sp_tensor *spi_fused_selector_loss(const spi_heads *heads, const spi_selector *selector, spi_key_lists lists,
                                   sp_tensor *mean_weights) {
    sp_tensor *sq = selector->options.sq, *sk = selector->options.sk, *sw = selector->options.sw;
    sp_dtype dtype = spi_product_dtype(SP_TENSORS(sq, sk)), sum_dtype = spi_sum_dtype(heads->dtype);
    if (spi_sum_dtype(dtype) != sum_dtype) dtype = sum_dtype;  // the weights and the factors meet in one kernel
    sp_op *op = sp_op_begin("selector_loss", selector_loss_backward, SP_TENSORS(sq, sk));
    if (!op) return NULL;
    sp_op_add_input(op, sw);
    // The target comes from these, which get no gradient.
    sp_op_add_input(op, sp_detach(heads->q));
    sp_op_add_input(op, sp_detach(heads->k));
    sp_op_add_input(op, lists.index);
    sp_op_add_input(op, selector->keys.ranges);
    spi_note_arguments(heads->scale, selector->options.causal, (double)selector->options.key_block);
    loss_parts parts = {.scale = heads->scale,
                        .inputs = {spi_rows_for_kernel(sq, dtype), spi_rows_for_kernel(sk, dtype)},
                        .losses = sp_empty(SP_SHAPE(heads->batch, heads->queries), sum_dtype)};
    if (sw) parts.inputs[SW] = spi_rows_for_kernel(sw, sum_dtype);
    if (!mean_weights) parts.q = spi_rows_for_kernel(heads->q, heads->dtype);
    if (!mean_weights) parts.k = spi_rows_for_kernel(heads->k, heads->dtype);
    bool is_known = spi_is_external_backward();
    if (op->recording) {
        sp_tensor *all;
        is_known = spi_room_to_save(SPI_FOR_SELECTOR_LOSS, SP_SHAPE(start_of(op, count_factors(op))), sum_dtype, &all);
        for (int i = SQ; i < count_factors(op); i++) parts.gradients[i] = part_of(all, op, i);
        if (!is_known) spi_store(parts.gradients[SK], sp_number(0), false);
        sp_op_save(op, all);
        loss_call call = {heads->scale, selector->keys.causal, selector->options.key_block};
        sp_op_set_attributes(op, &call, sizeof call);
        sp_op_set_plain_form(op, plain_form);
    }
    if (is_known) return sp_op_end(op, sp_empty(SP_NO_AXES, sum_dtype));
    if (lists.index) {
        add_losses(&parts, lists, mean_weights);
    } else {
        add_losses_over_all_keys(&parts, selector);
    }
    return sp_op_end(op, sp_mean(parts.losses, SP_ALL_AXES));
}
