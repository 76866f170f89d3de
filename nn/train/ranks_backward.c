// The backward pass that averages gradients over the ranks.
//
// The parameters are cut into buckets from the last to the first, which is about the order in which their gradients
// are completed. A hook on each parameter sends the buckets off, always in that order, so the ranks agree on it
// whatever their graphs are. In the end each gradient is a view of its bucket.
#include <stdlib.h>

#include "nn/module.h"
#include "nn/train/ranks.h"

// A sixteenth of the gradients within these bounds: a small sum is all latency, and a large one starts late.
enum { BUCKETS = 16, LEAST_BUCKET_BYTES = 256 << 10, MOST_BUCKET_BYTES = 32 << 20 };

typedef struct {
    int first, end;  // among the members
    int awaited;     // members whose gradient is still to come
    int64_t numel;
    sp_dtype dtype;
    sp_tensor *values;  // retained: where the sum is made, which is on the host unless the GPUs have a communicator
} bucket;

typedef struct {
    struct exchange *exchange;
    sp_tensor *parameter;
    int bucket;
    int64_t offset;
    bool arrived;
    void (*programs_hook)(sp_tensor *leaf, void *context);
    void *programs_context;
} member;

typedef struct exchange {
    sp_device device;
    const spk_device_communicator *communicator;
    member *members;
    bucket *buckets;
    int member_count, bucket_count, sent;
    // What the ranks add up at the end: for each member, whether it has a gradient; then for each bucket, whether one
    // of its gradients grew after it left, which a backward pass inside this one can cause.
    int64_t *votes;
} exchange;

// ---- Planning ----

static void add_member(exchange *e, sp_tensor *parameter, int64_t bucket_bytes) {
    sp_dtype dtype = spi_sum_dtype(sp_dtype_of(parameter));
    bucket *last = e->bucket_count ? &e->buckets[e->bucket_count - 1] : NULL;
    // A parameter that would overfill the bucket starts the next, so that those before it need not wait for it.
    if (!last || last->dtype != dtype ||
        (last->numel + sp_numel(parameter)) * (int64_t)sp_dtype_size(dtype) > bucket_bytes) {
        last = &e->buckets[e->bucket_count++];
        *last = (bucket){.first = e->member_count, .dtype = dtype};
    }
    e->members[e->member_count++] = (member){.exchange = e, parameter, e->bucket_count - 1, last->numel};
    last->numel += sp_numel(parameter);
    last->end = e->member_count;
    last->awaited++;
}

static bool plan(exchange *e, const sp_module *module) {
    size_t count = (size_t)sp_module_parameter_count(module);
    e->members = spi_calloc(count, sizeof *e->members);
    e->buckets = spi_calloc(count, sizeof *e->buckets);
    e->votes = spi_calloc(2 * count, sizeof *e->votes);
    int64_t bucket_bytes = sp_module_numel(module) * (int64_t)sizeof(float) / BUCKETS;
    bucket_bytes = spi_min(spi_max(bucket_bytes, LEAST_BUCKET_BYTES), MOST_BUCKET_BYTES);
    for (int i = (int)count - 1; i >= 0 && !sp_error(); i--) {
        sp_tensor *parameter = sp_module_parameter(module, i);
        if (!sp_requires_grad(parameter)) continue;
        if (!e->member_count) e->device = sp_device_of(parameter);
        if (sp_device_of(parameter) != e->device)
            return sp_fail("%s is not on the device of the other parameters", sp_module_parameter_key(module, i));
        if (spi_grad_is_invalid(spi_leaf_of(parameter)))
            return sp_fail("a gradient dates from before an error; call sp_zero_grad first");
        add_member(e, parameter, bucket_bytes);
    }
    return !sp_error();
}

// ---- Sending ----

static sp_tensor *place_in(sp_tensor *values, const member *m) {
    return sp_reshape(sp_slice(values, 0, m->offset, m->offset + sp_numel(m->parameter)), sp_shape_of(m->parameter));
}

// This rank's part of the mean.
static sp_tensor *pack(const exchange *e, const bucket *b) {
    sp_tensor *values = sp_empty(SP_SHAPE(b->numel), b->dtype);
    for (const member *m = &e->members[b->first]; m < &e->members[b->end]; m++) {
        sp_tensor *grad = spi_current_grad(m->parameter);
        if (grad) spi_map(SPK_OP_mul, place_in(values, m), grad, sp_number(1.0 / sp_rank_count()));
        if (!grad) spi_store(place_in(values, m), sp_number(0), false);
    }
    if (e->device == SP_CPU || e->communicator) return values;
    sp_use_device(SP_CPU);
    sp_tensor *on_host = sp_empty(SP_SHAPE(b->numel), b->dtype);
    if (on_host) spi_download(e->device, spi_host_data(on_host), values->view.memory, spi_bytes_of(values));
    return on_host;
}

static void send_bucket(exchange *e, bucket *b) {
    sp_scope scope = sp_scope_open();
    sp_use_device(e->device);
    sp_release(b->values);
    sp_retain(b->values = pack(e, b));
    spi_memory values = spi_memory_to_write(b->values);
    if (values.buffer && e->communicator)
        e->communicator->begin_sum(values, b->numel, b->dtype, spi_stream_of(e->device));
    if (values.buffer && !e->communicator) spk_hosts->begin_sum(spi_host_data(b->values), b->numel, b->dtype);
    sp_scope_close(scope);
}

static void on_gradient(sp_tensor *parameter, void *context) {
    member *m = context;
    exchange *e = m->exchange;
    if (m->programs_hook) m->programs_hook(parameter, m->programs_context);
    if (m->bucket < e->sent) e->votes[e->member_count + m->bucket] = 1;
    e->buckets[m->bucket].awaited -= !m->arrived;
    m->arrived = true;
    while (e->sent < e->bucket_count && !e->buckets[e->sent].awaited) send_bucket(e, &e->buckets[e->sent++]);
    if (!e->communicator && !sp_error()) spk_hosts->advance();  // MPI works only inside its calls
}

static void backward_with_hooks(exchange *e, sp_tensor *loss) {
    for (member *m = e->members; m < e->members + e->member_count; m++) {
        spi_leaf *leaf = spi_leaf_of(m->parameter);
        m->programs_hook = leaf->hook;
        m->programs_context = leaf->hook_context;
        leaf->hook = on_gradient;
        leaf->hook_context = m;
    }
    sp_backward(loss);
    for (const member *m = e->members; m < e->members + e->member_count; m++) {
        spi_leaf *leaf = spi_leaf_of(m->parameter);
        if (leaf->hook != on_gradient) continue;  // the program's hook has set another
        leaf->hook = m->programs_hook;
        leaf->hook_context = m->programs_context;
    }
}

// ---- Receiving ----

static void wait_for_sums(const exchange *e) {
    if (!sp_error()) spk_hosts->wait();
    if (!e->communicator) return;
    sp_tensor *lost = sp_empty(SP_NO_AXES, SP_I64), *flag = spi_device_error_flag();
    e->communicator->wait(spi_memory_of(lost), spi_stream_of(e->device));
    spi_map(SPK_OP_maximum, flag, flag, lost);
    spi_after_checking_kernel(e->device);
}

// The votes go through the host even inside a captured step, whose replays have the gradients that the capture had.
static void complete_sums(exchange *e) {
    while (e->sent < e->bucket_count && !sp_error()) send_bucket(e, &e->buckets[e->sent++]);
    for (int i = 0; i < e->member_count; i++) e->votes[i] = spi_current_grad(e->members[i].parameter) != NULL;
    if (!sp_error()) spk_hosts->begin_sum(e->votes, e->member_count + e->bucket_count, SP_I64);
    wait_for_sums(e);
    for (int i = 0; i < e->bucket_count && !sp_error(); i++) {
        if (!e->votes[e->member_count + i]) continue;
        send_bucket(e, &e->buckets[i]);
        wait_for_sums(e);
    }
}

static void adopt_means(const exchange *e, const bucket *b) {
    sp_tensor *values = b->values;
    if (sp_device_of(values) != e->device) {
        values = sp_empty(SP_SHAPE(b->numel), b->dtype);
        if (values) spi_upload(e->device, values->view.memory, spi_host_data(b->values), spi_bytes_of(values));
    }
    for (int i = b->first; i < b->end; i++) {
        const member *m = &e->members[i];
        sp_tensor *mean = e->votes[i] ? sp_cast(place_in(values, m), sp_dtype_of(m->parameter)) : NULL;
        if (!mean) continue;
        sp_retain(mean);
        spi_leaf_adopt_grad(m->parameter, mean);
    }
}

static void exchange_gradients(exchange *e, sp_tensor *loss) {
    sp_use_device(e->device);
    sp_use_grad(false);
    e->communicator = spi_ranks_communicator(e->device);
    if (!e->communicator) spi_activity()->host_detours++;
    backward_with_hooks(e, loss);
    complete_sums(e);
    for (int i = 0; i < e->bucket_count && !sp_error(); i++) adopt_means(e, &e->buckets[i]);
}

bool sp_ranks_backward(sp_module *module, sp_tensor *loss) {
    if (!spi_present_module(module, "ranks_backward: the module") || !spi_ranks_have_joined()) return sp_backward(loss);
    sp_scope scope = sp_scope_open_named("ranks_backward");
    exchange e = {0};
    if (plan(&e, module) && spi_collective_begin()) {
        exchange_gradients(&e, loss);
        spi_collective_end();
    }
    // After a failure MPI may still write to the buckets and the votes, so they are never freed.
    if (!sp_error() || !e.sent) {
        for (int i = 0; i < e.bucket_count; i++) sp_release(e.buckets[i].values);
        free(e.votes);
    }
    free(e.members);
    free(e.buckets);
    sp_scope_close(scope);
    if (sp_error()) ++*spi_failure_count();
    return !sp_error();
}
