#include "kernels/fallback.h"

#include "kernels/batch_norm.h"
#include "kernels/conv.h"
#include "kernels/index.h"
#include "kernels/matmul.h"
#include "kernels/optimizer.h"
#include "kernels/pointwise.h"
#include "kernels/pool.h"
#include "kernels/random.h"
#include "kernels/reduce.h"
#include "kernels/rotary.h"
#include "kernels/sort.h"
#include "kernels/statistics.h"

// The CPU's kernels, to run on what has been fetched; NULL if that has failed.
static const spk_table *on_cpu(sp_dtype dtype) {
    spi_activity()->host_detours++;
    return sp_error() ? NULL : spk_cpu_backend.table_for(spk_kernel_dtype(SP_CPU, dtype));
}

// ---- Copies on the host, which last until the op ends. The op's device is the current one. ----

static spi_memory fetch(spi_memory from, int64_t count, sp_dtype dtype) {
    size_t bytes = (size_t)count * sp_dtype_size(dtype);
    void *copy = from.buffer ? spk_scratch(SP_CPU, bytes) : NULL;
    if (copy) spi_download(sp_current_device(), copy, from, bytes);
    return spi_memory_at(copy);
}

static void send(spi_memory to, spi_memory copy, int64_t count, sp_dtype dtype) {
    if (to.buffer) spi_upload(sp_current_device(), to, spi_address(copy), (size_t)count * sp_dtype_size(dtype));
}

// The elements from a view's first to its last. Outputs are fetched too, so that the gaps between theirs survive.
static int64_t span_of(const spi_view *view) {
    int64_t span = 1;
    for (int axis = 0; axis < view->ndim; axis++) span += (view->size[axis] - 1) * view->stride[axis];
    return spi_view_numel(view) ? span : 0;
}

static spi_view fetch_view(const spi_view *view) {
    spi_view copy = *view;
    copy.device = SP_CPU;
    copy.memory = fetch(view->memory, span_of(view), view->dtype);
    return copy;
}

static void send_view(const spi_view *to, const spi_view *copy) {
    send(to->memory, copy->memory, span_of(to), to->dtype);
}

enum { STATE_WORDS = sizeof(spi_device_state) / sizeof(int64_t) };

// ---- The families ----

static void map(const spk_map *given) {
    spk_map host = *given;
    spi_view out = fetch_view(given->out), operands[SPK_OPERANDS];
    host.out = &out;
    for (int i = 0; i < SPK_OPERANDS; i++) {
        if (!given->operands[i].view) continue;
        operands[i] = fetch_view(given->operands[i].view);
        host.operands[i].view = &operands[i];
    }
    const spk_table *cpu = on_cpu(given->compute);
    if (cpu) cpu->pointwise->map(&host);
    send_view(given->out, &out);
}

static spk_reduction fetch_reduction(spk_reduction r) {
    r.x = fetch(r.x, r.outer * r.length * r.inner, r.dtype);
    return r;
}

static void sum(const spk_reduction *given, double scale, bool accumulate, spi_memory out) {
    spk_reduction host = fetch_reduction(*given);
    spi_memory sums = fetch(out, host.outer * host.inner, host.dtype);
    const spk_table *cpu = on_cpu(host.dtype);
    if (cpu) cpu->reduce->sum(&host, scale, accumulate, sums);
    send(out, sums, host.outer * host.inner, host.dtype);
}

static void extreme(const spk_reduction *given, bool smallest, spi_memory out_values, spi_memory out_positions) {
    spk_reduction host = fetch_reduction(*given);
    int64_t count = host.outer * host.inner;
    spi_memory values = fetch(out_values, count, host.dtype), positions = fetch(out_positions, count, SP_I64);
    const spk_table *cpu = on_cpu(host.dtype);
    if (cpu) cpu->reduce->extreme(&host, smallest, values, positions);
    send(out_values, values, count, host.dtype);
    send(out_positions, positions, count, SP_I64);
}

static void cumsum(const spk_reduction *given, bool reverse, spi_memory out) {
    spk_reduction host = fetch_reduction(*given);
    int64_t count = host.outer * host.length * host.inner;
    spi_memory sums = fetch(out, count, host.dtype);
    const spk_table *cpu = on_cpu(host.dtype);
    if (cpu) cpu->statistics->cumsum(&host, reverse, sums);
    send(out, sums, count, host.dtype);
}

static void spread(const spk_reduction *given, spk_spread form, spi_memory out) {
    spk_reduction host = fetch_reduction(*given);
    spi_memory spreads = fetch(out, host.outer * host.inner, host.dtype);
    const spk_table *cpu = on_cpu(host.dtype);
    if (cpu) cpu->statistics->spread(&host, form, spreads);
    send(out, spreads, host.outer * host.inner, host.dtype);
}

typedef enum { GATHER, SCATTER, SCATTER_ADD } indexing_kind;

static void index_on_cpu(const spk_indexing *given, indexing_kind kind) {
    bool scatters = kind != GATHER;
    spi_view table = fetch_view(given->table), index = fetch_view(given->index), picked = fetch_view(given->picked);
    spk_indexing host = {&table, &index, &picked, fetch(given->state, STATE_WORDS, SP_I64)};
    const spk_table *cpu = on_cpu(table.dtype);
    if (cpu)
        (kind == GATHER ? cpu->index->gather : kind == SCATTER ? cpu->index->scatter : cpu->index->scatter_add)(&host);
    send_view(scatters ? given->table : given->picked, scatters ? &table : &picked);
    send(given->state, host.state, STATE_WORDS, SP_I64);
}

static void gather(const spk_indexing *given) { index_on_cpu(given, GATHER); }
static void scatter(const spk_indexing *given) { index_on_cpu(given, SCATTER); }
static void scatter_add(const spk_indexing *given) { index_on_cpu(given, SCATTER_ADD); }

static void argsort(const spi_view *given, bool descending, int64_t count, spi_memory out) {
    spi_view x = fetch_view(given);
    spi_memory order = fetch(out, x.size[0] * count, SP_I64);
    const spk_table *cpu = on_cpu(x.dtype);
    if (cpu) cpu->sort->argsort(&x, descending, count, order);
    send(out, order, x.size[0] * count, SP_I64);
}

static void fill(const spk_draw *given, const spi_view *out) {
    spk_draw host = *given;
    host.state = fetch(given->state, STATE_WORDS, SP_I64);
    spi_view drawn = fetch_view(out);
    const spk_table *cpu = on_cpu(out->dtype);
    if (cpu) cpu->random->fill(&host, &drawn);
    send_view(out, &drawn);
}

static void drop(const spk_dropout *given, const spi_view *from, spi_memory out) {
    spk_dropout host = *given;
    host.key = fetch(given->key, 1, SP_I64);
    spi_view x = fetch_view(from);
    spi_memory kept = fetch(out, spi_view_numel(&x), x.dtype);
    const spk_table *cpu = on_cpu(x.dtype);
    if (cpu) cpu->random->drop(&host, &x, kept);
    send(out, kept, spi_view_numel(&x), x.dtype);
}

static void multiply(const spk_product *given) {
    spi_view a = fetch_view(given->a), b = fetch_view(given->b), out = fetch_view(given->out);
    spk_product host = {&a, &b, &out, fetch(given->bias, out.size[2], out.dtype),
                        fetch(given->addend, spi_view_numel(&out), out.dtype)};
    const spk_table *cpu = on_cpu(a.dtype);
    if (cpu) cpu->matmul->multiply(&host);
    send_view(given->out, &out);
}

static void rotate(const spk_rotation *rotation, const spi_view *given, const spi_view *out) {
    spi_view x = fetch_view(given), rotated = fetch_view(out);
    spi_view positions, frequencies;
    spk_rotation host = *rotation;
    if (host.positions) positions = fetch_view(host.positions), host.positions = &positions;
    if (host.frequencies) frequencies = fetch_view(host.frequencies), host.frequencies = &frequencies;
    const spk_table *cpu = on_cpu(x.dtype);
    if (cpu) cpu->rotary->rotate(&host, &x, &rotated);
    send_view(out, &rotated);
}

static void step(sp_dtype dtype, const spk_parameter *parameters, int count, const spk_update_rule *given) {
    bool is_wide = spi_holds_dtype(sp_current_device(), SP_F64);
    const void *rate = spi_address(fetch(given->rate, 1, is_wide ? SP_F64 : SP_F32));
    spk_update_rule rule = *given;
    rule.state = fetch(given->state, STATE_WORDS, SP_I64);
    if (sp_error()) return;
    double wide_rate = is_wide ? *(const double *)rate : *(const float *)rate;
    rule.rate = spi_memory_at(&wide_rate);
    for (const spk_parameter *p = parameters; p < parameters + count; p++) {
        spk_parameter host = *p;
        host.value = fetch(p->value, p->count, dtype);
        host.grad = fetch(p->grad, p->count, dtype);
        host.first_moment = fetch(p->first_moment, p->count, dtype);
        host.second_moment = fetch(p->second_moment, p->count, dtype);
        host.direction = fetch(p->direction, p->count, dtype);
        host.step = fetch(p->step, 1, SP_I64);
        const spk_table *cpu = on_cpu(dtype);
        if (cpu) cpu->optimizer->step(dtype, &host, 1, &rule);
        send(p->value, host.value, p->count, dtype);
        send(p->first_moment, host.first_moment, p->count, dtype);
        send(p->second_moment, host.second_moment, p->count, dtype);
        send(p->step, host.step, 1, SP_I64);
    }
}

static void clip(sp_dtype dtype, const spk_parameter *parameters, int count, double max_norm, spi_memory out) {
    spk_parameter *host = spk_scratch(SP_CPU, (size_t)count * sizeof *host);
    if (!host) return;
    for (int i = 0; i < count; i++)
        host[i] = (spk_parameter){.grad = fetch(parameters[i].grad, parameters[i].count, dtype),
                                  .count = parameters[i].count};
    spi_memory norm = fetch(out, 1, dtype);
    const spk_table *cpu = on_cpu(dtype);
    if (cpu) cpu->optimizer->clip(dtype, host, count, max_norm, norm);
    for (int i = 0; i < count; i++) send(parameters[i].grad, host[i].grad, host[i].count, dtype);
    send(out, norm, 1, dtype);
}

static int64_t inner_pixels(const spk_window *window) { return window->batch * window->h.in * window->w.in; }
static int64_t outer_pixels(const spk_window *window) { return window->batch * window->h.out * window->w.out; }

typedef enum { CONV_X, CONV_WEIGHT, CONV_Y, CONV_ARRAYS } conv_array;

// Computes one of the three arrays from the other two.
static void convolve(const spk_convolution *conv, const spi_memory *given, spi_memory bias, conv_array result,
                     bool accumulate) {
    const int64_t in = conv->groups * conv->in, out = conv->groups * conv->out;
    const int64_t counts[] = {inner_pixels(&conv->window) * in,
                              out * conv->in * conv->window.h.taps * conv->window.w.taps,
                              outer_pixels(&conv->window) * out};
    spi_memory host[CONV_ARRAYS];
    for (int i = 0; i < CONV_ARRAYS; i++) host[i] = fetch(given[i], counts[i], conv->dtype);
    bias = fetch(bias, result == CONV_Y ? out : in, conv->dtype);
    const spk_table *cpu = on_cpu(conv->dtype);
    if (!cpu) return;
    const spk_gradient to = {host[result], accumulate};
    if (result == CONV_Y) cpu->conv->forward(conv, host[CONV_X], host[CONV_WEIGHT], bias, to.memory);
    if (result == CONV_X) cpu->conv->input_gradient(conv, host[CONV_Y], host[CONV_WEIGHT], bias, to);
    if (result == CONV_WEIGHT) cpu->conv->weight_gradient(conv, host[CONV_X], host[CONV_Y], to);
    send(given[result], to.memory, counts[result], conv->dtype);
}

static void conv_forward(const spk_convolution *conv, spi_memory x, spi_memory weight, spi_memory bias, spi_memory y) {
    convolve(conv, (spi_memory[]){x, weight, y}, bias, CONV_Y, false);
}

static void conv_input(const spk_convolution *conv, spi_memory dy, spi_memory weight, spi_memory bias,
                       spk_gradient dx) {
    convolve(conv, (spi_memory[]){dx.memory, weight, dy}, bias, CONV_X, dx.accumulate);
}

static void conv_weight(const spk_convolution *conv, spi_memory x, spi_memory dy, spk_gradient dweight) {
    convolve(conv, (spi_memory[]){x, dweight.memory, dy}, spi_memory_at(NULL), CONV_WEIGHT, dweight.accumulate);
}

static void pool_on_cpu(const spk_pooling *given, spi_memory x, spi_memory y, bool backwards) {
    spk_pooling host = *given;
    const int64_t inner = inner_pixels(&host.window) * host.channels,
                  outer = outer_pixels(&host.window) * host.channels;
    host.winners = fetch(given->winners, outer, SP_I32);
    spi_memory host_x = fetch(x, inner, host.dtype), host_y = fetch(y, outer, host.dtype);
    const spk_table *cpu = on_cpu(host.dtype);
    if (cpu && backwards) {
        cpu->pool->backward(&host, host_y, host_x);
        send(x, host_x, inner, host.dtype);
    } else if (cpu) {
        cpu->pool->forward(&host, host_x, host_y);
        send(y, host_y, outer, host.dtype);
        send(given->winners, host.winners, outer, SP_I32);
    }
}

static void pool_forward(const spk_pooling *pool, spi_memory x, spi_memory y) { pool_on_cpu(pool, x, y, false); }
static void pool_backward(const spk_pooling *pool, spi_memory dy, spi_memory dx) { pool_on_cpu(pool, dx, dy, true); }

static spk_batch_normalisation fetch_batch_norm(spk_batch_normalisation norm) {
    norm.x = fetch(norm.x, norm.rows * norm.channels, norm.dtype);
    norm.weight = fetch(norm.weight, norm.channels, norm.dtype);
    norm.bias = fetch(norm.bias, norm.channels, norm.dtype);
    norm.statistics = fetch(norm.statistics, SPK_BATCH_NORM_STATISTICS * norm.channels, norm.dtype);
    return norm;
}

static void batch_norm_forward(const spk_batch_normalisation *given, const spk_running_statistics *running,
                               spi_memory residual, spi_memory y) {
    const spk_batch_normalisation host = fetch_batch_norm(*given);
    const int64_t width = host.channels, size = host.rows * width;
    const spk_running_statistics moved = {fetch(running->mean, width, host.dtype),
                                          fetch(running->variance, width, host.dtype), running->momentum};
    spi_memory host_residual = fetch(residual, size, host.dtype), host_y = fetch(y, size, host.dtype);
    const spk_table *cpu = on_cpu(host.dtype);
    if (cpu) cpu->batch_norm->forward(&host, &moved, host_residual, host_y);
    send(y, host_y, size, host.dtype);
    send(given->statistics, host.statistics, SPK_BATCH_NORM_STATISTICS * width, host.dtype);
    send(running->mean, moved.mean, width, host.dtype);
    send(running->variance, moved.variance, width, host.dtype);
}

static void batch_norm_backward(const spk_batch_normalisation *given, const spk_batch_norm_gradients *to) {
    const spk_batch_normalisation host = fetch_batch_norm(*given);
    const int64_t width = host.channels, size = host.rows * width;
    const spk_batch_norm_gradients found = {
        fetch(to->dy, size, host.dtype),       fetch(to->y, size, host.dtype),
        fetch(to->dx, size, host.dtype),       fetch(to->dresidual, size, host.dtype),
        fetch(to->dweight, width, host.dtype), fetch(to->dbias, width, host.dtype)};
    const spk_table *cpu = on_cpu(host.dtype);
    if (cpu) cpu->batch_norm->backward(&host, &found);
    send(to->dx, found.dx, size, host.dtype);
    send(to->dresidual, found.dresidual, size, host.dtype);
    send(to->dweight, found.dweight, width, host.dtype);
    send(to->dbias, found.dbias, width, host.dtype);
}

const spk_table spk_fallbacks = {
    .pointwise = &(const spk_pointwise_kernels){map},
    .reduce = &(const spk_reduce_kernels){sum, extreme},
    .statistics = &(const spk_statistics_kernels){cumsum, spread},
    .index = &(const spk_index_kernels){gather, scatter, scatter_add, NULL, NULL},
    .sort = &(const spk_sort_kernels){argsort},
    .random = &(const spk_random_kernels){fill, drop},
    .matmul = &(const spk_matmul_kernels){.multiply = multiply},
    .rotary = &(const spk_rotary_kernels){rotate},
    .optimizer = &(const spk_optimizer_kernels){.step = step, .clip = clip},
    .conv = &(const spk_conv_kernels){conv_forward, conv_input, conv_weight},
    .pool = &(const spk_pool_kernels){pool_forward, pool_backward},
    .batch_norm = &(const spk_batch_norm_kernels){batch_norm_forward, batch_norm_backward},
};
