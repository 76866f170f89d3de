// Grid memory: its checks, the fused node, and the same maths in plain ops.
#include "kernels/grid.h"

#include "nn/attention/executor.h"
#include "nn/attention/external.h"
#include "nn/grid/grid.h"

// The positions of the node's inputs, and of what it saves.
enum { Q, V, DECAY, STATE, TABLE };

// ---- Checks ----

static bool check_shapes(const sp_grid_plan *plan, sp_tensor *q, sp_tensor *v, sp_tensor *state, sp_tensor *decay) {
    if (sp_ndim(q) != 4 || sp_size(q, 2) != plan->cells) {
        return sp_fail("q is %s: wanted [B, H, %" PRId64 ", L], for the cells of the plan", SPI_SHAPE_TEXT(q),
                       plan->cells);
    }
    const int64_t batch = sp_size(q, 0), heads = sp_size(q, 1);
    if (sp_ndim(v) != 4 || sp_size(v, 0) != batch || (sp_size(v, 1) != 1 && sp_size(v, 1) != heads) ||
        sp_size(v, 2) != plan->cells) {
        return sp_fail("v is %s for a q of %s: wanted [B, 1 or H, T, E]", SPI_SHAPE_TEXT(v), SPI_SHAPE_TEXT(q));
    }
    const sp_shape wanted = SP_SHAPE(batch, heads, plan->cells, sp_size(q, 3), sp_size(v, 3));
    if (state && !spi_same_shape(sp_shape_of(state), wanted)) {
        return sp_fail("the state is %s: wanted %s", SPI_SHAPE_TEXT(state), spi_shape_text(wanted).text);
    }
    if (sp_numel(decay) != 1 && !spi_same_shape(sp_shape_of(decay), SP_SHAPE(heads))) {
        return sp_fail("decay is %s: wanted one value, or [%" PRId64 "] for the heads", SPI_SHAPE_TEXT(decay), heads);
    }
    return true;
}

static bool check_input(const sp_tensor *x, const char *what, sp_device device) {
    if (!spi_check_float(x, what)) return false;
    if (x->view.device == device || x->is_number) return true;
    return sp_fail("q is on %s and %s on %s", sp_device_name(device), what, sp_device_name(x->view.device));
}

static bool check(const sp_grid_plan *plan, sp_tensor *q, sp_tensor *v, sp_tensor *state, sp_tensor *decay) {
    if (!spi_present_object(plan, "a grid plan", "the plan") || !spi_check_float(q, "q")) return false;
    const sp_device device = sp_device_of(q);
    return check_input(v, "v", device) && (!state || check_input(state, "the state", device)) &&
           (spi_present(decay, "decay") && (decay->is_number || check_input(decay, "decay", device))) &&
           check_shapes(plan, q, v, state, decay);
}

// As in PyTorch, a decay without axes widens nothing.
static sp_dtype result_dtype(sp_tensor *q, sp_tensor *v, sp_tensor *state, sp_tensor *decay) {
    sp_dtype dtype = spi_promote(sp_dtype_of(q), sp_dtype_of(v));
    if (state) dtype = spi_promote(dtype, sp_dtype_of(state));
    if (sp_ndim(decay) > 0) dtype = spi_promote(dtype, sp_dtype_of(decay));
    return spi_current_settings()->mixed_precision ? spi_sum_dtype(dtype) : dtype;
}

static sp_shape state_shape(const sp_tensor *q, const sp_tensor *v) {
    return SP_SHAPE(sp_size(q, 0), sp_size(q, 1), sp_size(q, 2), sp_size(q, 3), sp_size(v, 3));
}

static sp_shape context_shape(const sp_tensor *q, const sp_tensor *v) {
    return SP_SHAPE(sp_size(q, 0), sp_size(q, 1), sp_size(q, 2), sp_size(v, 3));
}

// ---- The reference executor ----

static sp_tensor *edge_ends(sp_tensor *table, int64_t cells, int64_t edges, spi_table_part part) {
    const int64_t first = spi_table_offset(cells, edges, part);
    return sp_slice(table, 0, first, first + edges);
}

// It copies a state for each edge, where a mask over all pairs of cells would rule out large grids.
static sp_grid_result by_plain_ops(sp_tensor *table, int64_t edges, sp_tensor *q, sp_tensor *v, sp_tensor *state,
                                   sp_tensor *decay, sp_dtype dtype) {
    const int64_t cells = sp_size(q, 2);
    sp_tensor *zeros = sp_full(state_shape(q, v), 0, dtype), *column = sp_unsqueeze(sp_cast(q, dtype), -1);
    state = state ? sp_cast(state, dtype) : zeros;
    sp_tensor *sent = sp_index_select(state, 2, edge_ends(table, cells, edges, SPI_SOURCES));  // [B, H, edges, L, E]
    sp_tensor *targets = sp_reshape(edge_ends(table, cells, edges, SPI_TARGETS), SP_SHAPE(edges, 1, 1));
    sp_tensor *pooled = sp_scatter_add(zeros, 2, sp_expand(targets, sp_shape_of(sent)), sent);
    sp_tensor *kept = sp_mul(state, sp_reshape(sp_cast(decay, dtype), SP_SHAPE(sp_numel(decay), 1, 1, 1)));
    return (sp_grid_result){sp_sum(sp_mul(column, pooled), 3), sp_add(kept, sp_mul(column, sp_unsqueeze(v, 3)))};
}

// ---- The fused node ----

static spi_memory part_of(const sp_tensor *table, int64_t cells, int64_t edges, spi_table_part part) {
    return spi_memory_after(spi_memory_of(table), spi_table_offset(cells, edges, part) * (int64_t)sizeof(int32_t));
}

// From the tensors that the node saves.
static spk_grid_problem problem_of(sp_tensor *const inputs[], int64_t edges) {
    const int64_t *size = inputs[Q]->view.size, cells = size[2];
    return (spk_grid_problem){.dtype = sp_dtype_of(inputs[Q]),
                              .batch = size[0],
                              .heads = size[1],
                              .cells = cells,
                              .latent = size[3],
                              .width = sp_size(inputs[V], 3),
                              .shared_v = sp_size(inputs[V], 1) == 1,
                              .shared_decay = sp_numel(inputs[DECAY]) == 1,
                              .sources = {part_of(inputs[TABLE], cells, edges, SPI_SOURCE_STARTS),
                                          part_of(inputs[TABLE], cells, edges, SPI_SOURCES)},
                              .readers = {part_of(inputs[TABLE], cells, edges, SPI_READER_STARTS),
                                          part_of(inputs[TABLE], cells, edges, SPI_READERS)},
                              .q = spi_memory_of(inputs[Q]),
                              .v = spi_memory_of(inputs[V]),
                              .state = spi_memory_of(inputs[STATE]),
                              .decay = spi_memory_of(inputs[DECAY])};
}

static sp_tensor *for_kernel(sp_tensor *x, sp_dtype dtype) { return x ? spi_contiguous_as(x, dtype) : NULL; }

static void grid_backward(sp_op *op) {
    sp_tensor *saved[TABLE + 1], *grads[STATE + 1] = {NULL};
    for (int i = Q; i <= TABLE; i++) saved[i] = sp_op_saved(op, i);
    if (sp_error()) return;
    const spk_grid_problem p = problem_of(saved, *(const int64_t *)sp_op_attributes(op));
    sp_tensor *dcontext = for_kernel(sp_op_upstream(op, 0), p.dtype),
              *dnext = for_kernel(sp_op_upstream(op, 1), p.dtype);
    // v and decay reach only the new state. Their gradients are summed over what shares them as they are added.
    if (sp_op_wants_grad(op, Q)) grads[Q] = sp_empty(sp_shape_of(saved[Q]), p.dtype);
    if (dnext && sp_op_wants_grad(op, V)) grads[V] = sp_empty(context_shape(saved[Q], saved[V]), p.dtype);
    if (dnext && sp_op_wants_grad(op, DECAY)) grads[DECAY] = sp_empty(SP_SHAPE(p.batch, p.cells, p.heads), p.dtype);
    if (sp_op_wants_grad(op, STATE)) grads[STATE] = sp_empty(state_shape(saved[Q], saved[V]), p.dtype);
    if (sp_error()) return;
    const spk_grid_gradients d = {.dcontext = spi_memory_of(dcontext),
                                  .dnext = spi_memory_of(dnext),
                                  .dq = spi_memory_of(grads[Q]),
                                  .dv = spi_memory_of(grads[V]),
                                  .dstate = spi_memory_of(grads[STATE]),
                                  .ddecay = spi_memory_of(grads[DECAY])};
    spk_kernels_for(sp_current_device(), p.dtype).grid->backward(&p, &d);
    for (int input = Q; input <= STATE; input++) {
        if (grads[input]) sp_op_add_grad(op, input, grads[input]);
    }
}

static void plain_form(const sp_op *op, sp_tensor *const *x, sp_tensor **outputs) {
    const int64_t edges = *(const int64_t *)sp_op_attributes(op);
    const sp_grid_result result = by_plain_ops(x[TABLE], edges, x[Q], x[V], x[STATE], x[DECAY], sp_dtype_of(x[Q]));
    outputs[0] = result.out;
    outputs[1] = result.state;
}

// The kernels take f32 and f64, so bf16 goes through f32.
static sp_grid_result by_kernel(const sp_grid_plan *plan, sp_tensor *q, sp_tensor *v, sp_tensor *state,
                                sp_tensor *decay, sp_dtype dtype) {
    sp_op *op = sp_op_begin("grid_memory", grid_backward, SP_TENSORS(q, v, decay));
    if (!op) return (sp_grid_result){NULL, NULL};
    sp_op_add_input(op, state);
    sp_tensor *inputs[] = {q, v, decay, state, spi_grid_table(plan, sp_current_device())};
    sp_op_add_input(op, inputs[TABLE]);
    for (int i = Q; i <= STATE; i++) inputs[i] = for_kernel(inputs[i], spi_sum_dtype(dtype));
    if (sp_error()) return (sp_grid_result){sp_op_end(op, NULL), NULL};

    const spk_grid_problem p = problem_of(inputs, plan->edges);
    sp_tensor *context = sp_empty(context_shape(q, v), p.dtype), *next = sp_empty(state_shape(q, v), p.dtype);
    if (!sp_error() && !spi_is_external_backward())
        spk_kernels_for(sp_current_device(), p.dtype).grid->forward(&p, spi_memory_of(context), spi_memory_of(next));
    // Only the gradients of q and decay read the old state, which is by far the largest input.
    if (!sp_op_wants_grad(op, Q) && !sp_op_wants_grad(op, DECAY)) inputs[STATE] = NULL;
    for (int i = Q; i <= TABLE; i++) sp_op_save_input(op, i, inputs[i]);
    sp_op_set_plain_form(op, plain_form);
    sp_op_set_attributes(op, &plan->edges, sizeof plan->edges);
    context = sp_op_add_output(op, sp_cast(context, dtype));
    return (sp_grid_result){context, sp_op_end(op, sp_cast(next, dtype))};
}

// ---- The op ----

static spk_path path_on(sp_device device, sp_dtype dtype) {
    return spk_kernels_for(device, dtype).grid ? (spk_path){true, "one pass over the state"} : SPI_NO_KERNEL;
}

static bool is_empty(const sp_tensor *q, const sp_tensor *v) { return sp_numel(q) == 0 || sp_numel(v) == 0; }

sp_executor_choice sp_grid_executor(const sp_grid_plan *plan, sp_tensor *q, sp_tensor *v, sp_tensor *state,
                                    sp_tensor *decay) {
    sp_scope scope = sp_scope_open_named("grid_memory");
    sp_executor_choice choice = {SP_REFERENCE, NULL};
    if (check(plan, q, v, state, decay))
        choice = is_empty(q, v) ? SPI_EMPTY_PROBLEM
                                : spi_choose_executor(path_on(sp_device_of(q), result_dtype(q, v, state, decay)));
    sp_scope_close(scope);
    return choice;
}

sp_grid_result sp_grid_memory(const sp_grid_plan *plan, sp_tensor *q, sp_tensor *v, sp_tensor *state,
                              sp_tensor *decay) {
    const sp_executor_choice choice = sp_grid_executor(plan, q, v, state, decay);
    if (!choice.reason) return (sp_grid_result){NULL, NULL};
    const bool fused =
        !is_empty(q, v) && spi_runs_fused("grid_memory", path_on(sp_device_of(q), result_dtype(q, v, state, decay)));
    sp_scope scope = fused ? sp_scope_open() : sp_scope_open_named("grid_memory");  // the node names itself
    sp_use_device(sp_device_of(q));
    const sp_dtype dtype = result_dtype(q, v, state, decay);
    if (decay->is_number) decay = sp_full(SP_NO_AXES, sp_item(decay), spi_sum_dtype(dtype));
    if (fused) return spi_return_grid_result(scope, by_kernel(plan, q, v, state, decay, dtype));
    sp_tensor *table = spi_grid_table(plan, sp_current_device());
    return spi_return_grid_result(scope, by_plain_ops(table, plan->edges, q, v, state, decay, dtype));
}
