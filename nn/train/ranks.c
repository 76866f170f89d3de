// Joining and leaving a job, and the collectives that go through the host.
#include "nn/train/ranks.h"

#include <stdlib.h>
#include <string.h>

#include "nn/module.h"

static struct {
    spk_rank_place place;
    uint64_t thread;
    bool joined, finished, out_of_step;
    bool communicator_tried, communicator_open;
} job = {.place.count = 1};

int sp_rank(void) { return job.place.rank; }
int sp_rank_count(void) { return job.place.count; }
bool spi_ranks_have_joined(void) { return job.joined; }

// The step is odd and huge, so the ranks of one seed do not meet those of the next.
uint64_t sp_rank_seed(uint64_t seed) { return seed + (uint64_t)sp_rank() * 0xD1B54A32D192ED03U; }

sp_tensor *sp_rank_share(sp_tensor *x) {
    sp_scope scope = spi_composite_begin("rank_share", x);
    int64_t rows = sp_size(x, 0), share = rows / sp_rank_count();
    if (rows && !share) sp_fail("%" PRId64 " rows are too few for %d ranks", rows, sp_rank_count());
    return sp_scope_return(scope, sp_slice(x, 0, sp_rank() * share, (sp_rank() + 1) * share));
}

// ---- Joining and leaving ----

// How many processes a launcher says that it has started; 0 without one. A lone task of Slurm's counts as none, since
// it may be a shell.
static int launched_count(void) {
    const char *const names[] = {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"};
    for (int i = 0; i < 3; i++) {
        const char *text = getenv(names[i]);
        int count = text ? (int)strtol(text, NULL, 10) : 0;
        if (count > (i > 0)) return count;
    }
    return 0;
}

static void join(int launched, double timeout_seconds) {
    spk_rank_place place = {.timeout_seconds = timeout_seconds};
    if (!spk_hosts->open(&place)) return;
    job.place = place;
    job.joined = true;
    job.thread = spi_thread_id();
    if (place.count < launched) {
        sp_fail("%d processes were started, but MPI joins %d; under Slurm, try srun --mpi=pmix", launched, place.count);
    }
    spi_choose_devices(place.local_rank);
    job.out_of_step = sp_error();
}

bool sp_ranks_start(double timeout_seconds) {
    sp_scope scope = sp_scope_open_named("ranks_start");
    int launched = launched_count();
    if (!(timeout_seconds > 0)) sp_fail("the timeout is %g, but must be above 0", timeout_seconds);
    if (job.joined || job.finished) sp_fail("a process joins a job only once");
    if (launched > 1 && !spk_hosts)
        sp_fail("%d processes were started, but spool was built without MPI (make MPI=1)", launched);
    if (launched && spk_hosts && !sp_error()) join(launched, timeout_seconds);
    sp_scope_close(scope);
    return !sp_error();
}

bool sp_ranks_finish(void) {
    sp_scope scope = sp_scope_open_named("ranks_finish");
    if (job.joined && !sp_error() && sp_synchronize() && spi_collective_begin()) {
        spk_hosts->close();
        job.finished = spi_collective_end();
        job.joined = !job.finished;
        if (job.finished) job.place = (spk_rank_place){.count = 1};
    }
    sp_scope_close(scope);
    return !sp_error();
}

// ---- Collectives ----

bool spi_collective_begin(void) {
    if (job.thread != spi_thread_id()) sp_fail("this call is for the thread that called sp_ranks_start");
    if (!sp_error() && job.out_of_step) sp_fail("the ranks are out of step since an earlier error");
    return !sp_error();
}

bool spi_collective_end(void) {
    job.out_of_step |= sp_error() != NULL;
    return !sp_error();
}

const spk_device_communicator *spi_ranks_communicator(sp_device device) {
    const spk_device_communicator *communicator = spk_communicator_of(device);
    if (!communicator || sp_error()) return NULL;
    if (!job.communicator_tried) job.communicator_open = communicator->open(&job.place);
    job.communicator_tried = true;
    return job.communicator_open ? communicator : NULL;
}

const char *sp_rank_engine(sp_device device) {
    return !job.joined ? "none" : spk_communicator_of(device) && job.communicator_open ? "nccl" : "mpi";
}

// A contiguous copy that nothing else holds.
static sp_tensor *host_copy(sp_tensor *x) {
    x = sp_detach(x);
    return sp_device_of(x) == SP_CPU ? sp_clone(x) : sp_to_device(x, SP_CPU);
}

sp_tensor *sp_ranks_sum(sp_tensor *x) {
    sp_scope scope = spi_composite_begin("ranks_sum", x);
    spi_check_outside_step("a sum over the ranks");
    sp_dtype dtype = sp_dtype_of(x), wide = spi_is_float(dtype) ? SP_F64 : SP_I64;
    sp_tensor *sum = sp_cast(host_copy(x), wide);
    if (job.joined && spi_collective_begin()) {
        if (spk_hosts->begin_sum(sp_mutable_data(sum), sp_numel(sum), wide)) spk_hosts->wait();
        spi_collective_end();
    }
    return sp_scope_return(
        scope, sp_to_device(sp_cast(sum, dtype == SP_BOOL || dtype == SP_U8 ? wide : dtype), sp_device_of(x)));
}

bool spi_ranks_gather(sp_tensor *x, sp_tensor **all) {
    sp_tensor *own = host_copy(x), *joined = own;
    if (job.joined && spi_collective_begin()) {
        sp_scope scope = sp_scope_open();
        sp_use_device(SP_CPU);
        joined = sp_empty(SP_SHAPE(sp_rank() ? 0 : sp_rank_count(), sp_numel(x)), sp_dtype_of(x));
        if (joined) spk_hosts->gather(sp_data(own), sp_mutable_data(joined), spi_bytes_of(x));
        joined = sp_scope_return(scope, joined);
        spi_collective_end();
    }
    for (int rank = 0; rank < sp_rank_count(); rank++)
        all[rank] = sp_rank() ? NULL : job.joined ? sp_reshape(sp_select(joined, 0, rank), sp_shape_of(x)) : own;
    return !sp_error();
}

// ---- Broadcasting a module ----

static uint64_t mix(uint64_t hash, int64_t value) { return (hash ^ (uint64_t)value) * 0x100000001B3U; }

static uint64_t hash_of_layout(const sp_module *module) {
    uint64_t hash = 1;
    for (int i = 0; i < module->entry_count; i++) {
        spi_entry entry = module->entries[i];
        const spi_view *view = &entry.value->view;
        for (const char *letter = entry.key; *letter; letter++) hash = mix(hash, *letter);
        for (int axis = 0; axis < view->ndim; axis++) hash = mix(hash, view->size[axis]);
        hash = mix(mix(mix(mix(hash, view->dtype), view->device), entry.is_repeat), sp_requires_grad(entry.value));
    }
    return hash;
}

// How many ranks have another layout than rank 0.
static int64_t count_other_layouts(const sp_module *module) {
    uint64_t own = hash_of_layout(module), first = own;
    if (!spk_hosts->broadcast(&first, sizeof first)) return 0;
    int64_t others = own != first;
    return spk_hosts->begin_sum(&others, 1, SP_I64) && spk_hosts->wait() ? others : 0;
}

static void broadcast_tensor(sp_tensor *x) {
    sp_scope scope = sp_scope_open();
    spi_ranks_communicator(sp_device_of(x));  // opens it, which takes seconds, before the first step
    sp_use_device(SP_CPU);
    sp_tensor *values = sp_rank() ? sp_empty(sp_shape_of(x), sp_dtype_of(x)) : host_copy(x);
    if (values && spk_hosts->broadcast(sp_mutable_data(values), spi_bytes_of(x)) && sp_rank()) sp_copy_into(x, values);
    sp_scope_close(scope);
}

bool sp_ranks_broadcast(sp_module *module) {
    sp_scope scope = sp_scope_open_named("ranks_broadcast");
    if (spi_present_module(module, "the module") && spi_check_outside_step("a broadcast") && job.joined &&
        spi_collective_begin()) {
        int64_t others = count_other_layouts(module);
        for (int i = 0; i < module->entry_count && !others && !sp_error(); i++) {
            if (!module->entries[i].is_repeat) broadcast_tensor(module->entries[i].value);
        }
        spi_collective_end();
        if (others) sp_fail("%" PRId64 " of %d ranks have another module than rank 0", others, sp_rank_count());
    }
    sp_scope_close(scope);
    return !sp_error();
}
