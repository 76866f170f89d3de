// The module _spool_torch: the forward and backward passes of the ops, whose arguments are as ops.py declares them.
#include "python/binding/call.h"

#include "nn/attention/external.h"
#include "nn/grid/grid.h"

// The inputs and results that can have gradients come first.
enum { INPUTS = 10, GRADIENTS = 6, RESULTS = 6, UPSTREAMS = 3 };
enum { Q, K, V, SQ, SK, SW };
enum { OUT, LSE, LOSS };

typedef struct {
    call call;
    sp_tensor *inputs[INPUTS], *results[RESULTS];
    sp_tensor *like[RESULTS];  // see call_end
    spi_external_pass external;
    int wanted;     // a bit for each input that wants a gradient
    int is_latent;  // v is the first features of k, whose gradient then holds both
} pass;

#define INPUT(i) read_tensor, &p->inputs[i]

// Comes between reading an op's arguments and running it.
static void start(pass *p) {
    call_release_gil(&p->call);
    sp_tensor **x = p->inputs;
    for (int i = 0; i < GRADIENTS; i++) {
        if (p->wanted >> i & 1 && x[i] && spi_is_float(sp_dtype_of(x[i]))) sp_set_requires_grad(x[i], true);
    }
    if (p->is_latent) x[V] = sp_slice(x[K], -1, 0, sp_size(x[V], -1));
}

// ---- The ops. Each returns the number of its results ----

static int attention(pass *p, PyObject *arguments) {
    enum { MASK = V + 1, START, END };
    sp_attention_options options = sp_attention_options_defaults();
    int causal, return_lse;
    if (!PyArg_ParseTuple(arguments, "O&O&O&O&O&O&O&O&pidp", INPUT(Q), INPUT(K), INPUT(V), INPUT(MASK), INPUT(START),
                          INPUT(END), read_tensor, &p->external.draws, read_scale, &options.scale, &causal,
                          &options.cpu_tile, &options.dropout, &return_lse))
        return 0;
    start(p);
    sp_tensor **x = p->inputs, **out = &p->external.out;
    options.causal = causal;
    options.mask = x[MASK];
    options.key_start = x[START];
    options.key_end = x[END];
    options.lse = return_lse ? &p->results[LSE] : NULL;
    if (*out && sp_ndim(*out) == 3) *out = sp_unsqueeze(*out, 1);
    p->results[OUT] = sp_attention_with(x[Q], x[K], x[V], options);
    p->like[OUT] = x[Q];
    return 2;
}

// Without v it is the selector loss alone.
static int sparse_attention(pass *p, PyObject *arguments) {
    sp_dsa_options o = sp_dsa_options_defaults(0);
    int causal, lse, loss, indices, weights;
    if (!PyArg_ParseTuple(arguments, "O&O&O&O&O&O&O&O&O&O&llllpO&pppp", INPUT(Q), INPUT(K), INPUT(V), INPUT(SQ),
                          INPUT(SK), INPUT(SW), read_tensor, &o.scores, read_tensor, &o.indices, read_tensor,
                          &o.key_start, read_tensor, &o.key_end, &o.topk, &o.recent, &o.sinks, &o.key_block, &causal,
                          read_scale, &o.scale, &lse, &loss, &indices, &weights))
        return 0;
    start(p);
    sp_tensor **x = p->inputs, **out = &p->external.out;
    o.sq = x[SQ], o.sk = x[SK], o.sw = x[SW];
    o.causal = causal, o.return_lse = lse, o.return_loss = loss, o.return_indices = indices, o.return_weights = weights;
    if (*out && sp_numel(*out)) *out = sp_split_heads(*out, sp_ndim(x[Q]) == 4 ? sp_size(x[Q], 1) : 1);
    const sp_dsa_result r = x[V] || !loss ? sp_dsa_attention_with(x[Q], x[K], x[V], o)
                                          : (sp_dsa_result){.selector_loss = sp_dsa_selector_loss(x[Q], x[K], o)};
    memcpy(p->results, (sp_tensor *[]){r.out, r.lse, r.selector_loss, r.indices, r.weights}, 5 * sizeof(sp_tensor *));
    return 5;
}

static int select_keys(pass *p, PyObject *arguments) {
    sp_dsa_options o = sp_dsa_options_defaults(0);
    int causal;
    if (!PyArg_ParseTuple(arguments, "O&O&O&O&O&O&llllpl", read_tensor, &o.sq, read_tensor, &o.sk, read_tensor, &o.sw,
                          read_tensor, &o.scores, read_tensor, &o.key_start, read_tensor, &o.key_end, &o.topk,
                          &o.recent, &o.sinks, &o.key_block, &causal, &o.keys))
        return 0;
    start(p);
    o.causal = causal;
    p->results[OUT] = sp_dsa_select(o);
    return 1;
}

// In Python a plan is its table, so that PyTorch can move it and trace it.
static int grid_memory(pass *p, PyObject *arguments) {
    sp_tensor *table, **x = p->inputs;
    int64_t cells;
    if (!PyArg_ParseTuple(arguments, "O&O&O&O&O&l", INPUT(0), INPUT(1), INPUT(2), INPUT(3), read_tensor, &table,
                          &cells))
        return 0;
    start(p);
    sp_grid_plan *plan = spi_own(spi_object_new("a grid plan", sizeof *plan, NULL));
    if (sp_error()) return 0;
    plan->cells = cells;
    plan->edges = (sp_numel(table) - spi_table_offset(cells, 0, SPI_TABLE_END)) / SPI_SOURCE_STARTS;
    plan->tables[sp_current_device()] = table;
    if (plan->edges < 0 || sp_dtype_of(table) != SP_I32 || !sp_is_contiguous(table) ||
        sp_device_of(table) != sp_current_device()) {
        sp_fail("grid_memory: the table is not that of a plan on the device of q");
    }
    const sp_grid_result result = sp_grid_memory(plan, x[0], x[1], x[2], x[3]);
    p->results[0] = result.out;
    p->results[1] = result.state;
    return 2;
}

static int return_table(pass *p, const sp_grid_plan *plan) {
    p->results[OUT] = plan ? plan->tables[SP_CPU] : NULL;
    return 1;
}

static int grid_table(pass *p, PyObject *arguments) {
    sp_grid_config c;
    int diagonals, self_edges;
    if (!PyArg_ParseTuple(arguments, "lllpp", &c.height, &c.width, &c.radius, &diagonals, &self_edges)) return 0;
    c.diagonals = diagonals, c.self_edges = self_edges;
    return return_table(p, sp_grid_plan_new(c));
}

static int listed_table(pass *p, PyObject *arguments) {
    if (!PyArg_ParseTuple(arguments, "O&O&", INPUT(0), INPUT(1))) return 0;
    sp_tensor *starts = p->inputs[0], *neighbours = p->inputs[1];
    return return_table(p, sp_grid_plan_new_from_lists(sp_numel(starts) - 1, sp_data(starts), sp_data(neighbours)));
}

static int run_op(pass *p, const char *name, PyObject *arguments) {
    static const struct {
        const char *name;
        int (*run)(pass *p, PyObject *arguments);
    } ops[] = {{"attention", attention},   {"sparse_attention", sparse_attention},
               {"select", select_keys},    {"grid_memory", grid_memory},
               {"grid_table", grid_table}, {"listed_table", listed_table}};
    for (size_t i = 0; i < sizeof ops / sizeof *ops; i++) {
        if (strcmp(name, ops[i].name) != 0) continue;
        spi_external = &p->external;
        const int results = ops[i].run(p, arguments);
        spi_external = NULL;
        return results;
    }
    sp_fail("there is no op %s", name);
    return 0;
}

// ---- The passes ----

// The first two rooms lie end to end in `saved`. Atomic sums differ from run to run, so the loss's gradients lie apart,
// where PyTorch's checks compare them as floats.
static bool lend_rooms(pass *p, PyObject *tuple) {
    sp_tensor *saved, *gradients, **rooms = p->external.rooms;
    int64_t split;
    if (!PyArg_ParseTuple(tuple, "O&O&l", read_tensor, &saved, read_tensor, &gradients, &split)) return false;
    if (saved && split) rooms[SPI_FOR_SELECTION] = sp_slice(sp_contiguous(saved), 0, 0, split);
    if (saved && split < sp_numel(saved)) rooms[SPI_FOR_KERNEL] = sp_slice(sp_contiguous(saved), 0, split, SP_END);
    if (gradients) rooms[SPI_FOR_SELECTOR_LOSS] = sp_contiguous(gradients);
    return true;
}

// forward(name, context, arguments, (2 saved, the bytes of the selection), waits) -> the op's results
static PyObject *forward(PyObject *module, PyObject *tuple) {
    (void)module;
    const char *name;
    PyObject *context, *arguments, *rooms;
    int waits, count = 0;
    pass p = {0};
    if (!PyArg_ParseTuple(tuple, "sOOOp", &name, &context, &arguments, &rooms, &waits) || !call_begin(&p.call, context))
        return NULL;
    if (lend_rooms(&p, rooms)) {
        sp_tensor *const *lent = p.external.rooms;
        p.external.waits = waits;
        p.wanted = (lent[SPI_FOR_KERNEL] ? 1 << Q : 0) | (lent[SPI_FOR_SELECTOR_LOSS] ? 1 << SQ : 0);
        count = run_op(&p, name, arguments);
    }
    return call_end(&p.call, count, p.results, p.like);
}

static void find_gradients(pass *p, sp_tensor **upstreams, sp_tensor **gradients) {
    sp_tensor *outputs[UPSTREAMS], *inputs[GRADIENTS];
    int output_count = 0, input_count = 0;
    for (int i = 0; i < UPSTREAMS; i++) {
        if (!upstreams[i] || !sp_requires_grad(p->results[i])) continue;
        outputs[output_count] = p->results[i];
        upstreams[output_count++] = upstreams[i];
    }
    for (int i = 0; i < GRADIENTS; i++) {
        if (p->wanted >> i & 1) inputs[input_count++] = p->inputs[i];
    }
    if (output_count && input_count) {
        sp_gradients((sp_tensors){output_count, outputs}, (sp_tensors){output_count, upstreams},
                     (sp_tensors){input_count, inputs}, inputs, (sp_gradients_options){.allow_unused = true});
    }
    for (int i = 0, found = 0; i < GRADIENTS; i++) {
        if (!(p->wanted >> i & 1)) continue;
        gradients[i] =
            output_count ? inputs[found++] : sp_full(sp_shape_of(p->inputs[i]), 0, sp_dtype_of(p->inputs[i]));
    }
}

// backward(name, context, arguments, rooms as above, (out, lse, 3 upstreams, wanted, is_latent)) -> the gradients
static PyObject *backward(PyObject *module, PyObject *tuple) {
    (void)module;
    const char *name;
    PyObject *context, *arguments, *rooms, *rest;
    pass p = {.external.is_backward = true};
    if (!PyArg_ParseTuple(tuple, "sOOOO", &name, &context, &arguments, &rooms, &rest) || !call_begin(&p.call, context))
        return NULL;
    sp_tensor *upstreams[UPSTREAMS], *gradients[GRADIENTS] = {NULL};
    if (lend_rooms(&p, rooms) &&
        PyArg_ParseTuple(rest, "O&O&O&O&O&ip", read_tensor, &p.external.out, read_tensor, &p.external.lse, read_tensor,
                         &upstreams[0], read_tensor, &upstreams[1], read_tensor, &upstreams[2], &p.wanted,
                         &p.is_latent) &&
        run_op(&p, name, arguments) && !sp_error())
        find_gradients(&p, upstreams, gradients);
    return call_end(&p.call, GRADIENTS, gradients, p.inputs);
}

__attribute__((visibility("default"))) PyObject *PyInit__spool_torch(void) {
    static PyMethodDef methods[] = {{"connect", connect_to_torch, METH_VARARGS, NULL},
                                    {"forward", forward, METH_VARARGS, NULL},
                                    {"backward", backward, METH_VARARGS, NULL},
                                    {0}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_spool_torch", .m_size = -1,
                                     .m_methods = methods};
    return PyModule_Create(&definition);
}
