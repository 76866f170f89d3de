// A program's step as a graph. On CUDA the first run is an ordinary one, which loads kernels and makes whatever lasts;
// the second is captured, with its memory from a private pool; and the rest replay that.
#include <stdlib.h>

#include "autograd/tape.h"
#include "spool_modes.h"
#include "tensor/device.h"
#include "tensor/watch.h"

struct sp_step {
    spi_object object;
    void (*function)(void *context);
    void *context;
    sp_device device;

    // Of the latest run of the function:
    spi_watch writes;
    sp_tensor **leaves;  // retained: those that have got a gradient, while it runs
    size_t leaf_count;
    bool has_run, needs_host;
    spi_settings settings;
    uint64_t changes, draws;

    spi_pool *pool;
    void *graph;
};

static _Thread_local uint64_t changes;

bool sp_invalidate_steps(const char *cause) {
    if (spi_present(cause, "invalidate_steps: the cause") && spi_check_outside_step(cause)) changes++;
    return !sp_error();
}

// ---- Watching the tape ----

static void observe(const spi_event *event) {
    sp_step *step = spi_current_settings()->step;
    sp_tensor *x = (sp_tensor *)event->tensor;
    if (event->kind == SPI_LEAF_SWITCHED) sp_invalidate_steps("freezing or thawing a tensor");
    if (!step) return;
    if (event->kind == SPI_INPUT_READ && !x->is_number && x->view.device != step->device) {
        sp_fail("an input is on %s, inside a step that runs on %s", sp_device_name(x->view.device),
                sp_device_name(step->device));
    } else if (event->kind == SPI_GRAD_USED && !spi_made_inside(&step->writes, spi_leaf_of(x)->grad->storage)) {
        sp_fail("a gradient dates from before the step; call sp_zero_grad first");
    } else if (event->kind == SPI_GRAD_STARTED && spi_grow(&step->leaves, step->leaf_count, sizeof(sp_tensor *))) {
        sp_retain(step->leaves[step->leaf_count++] = x);
    }
}

// ---- Running ----

static void run_function(sp_step *step) {
    sp_scope scope = sp_scope_open();
    if (!scope.id) return;
    uint64_t first_draw = sp_get_random_state().draws;
    spi_watch_start(&step->writes);
    spi_current_settings()->step = step;
    spi_current_settings()->step_writes = &step->writes;
    spi_current_settings()->device = step->device;
    int64_t uses = spi_activity()->host_detours;
    step->function(step->context);
    step->needs_host |= spi_activity()->host_detours > uses;
    // A replay could not give the leaves their gradients, so no run does.
    while (step->leaf_count) {
        sp_tensor *leaf = step->leaves[--step->leaf_count];
        spi_leaf_adopt_grad(leaf, NULL);
        sp_release(leaf);
    }
    step->draws = sp_get_random_state().draws - first_draw;
    sp_scope_close(scope);
}

void sp_step_reset(sp_step *step) {
    if (!step || !spi_check_object(step, "a step", "step_reset: the step")) return;
    if (step->graph) spi_driver_of(step->device)->graph_free(step->graph);
    spi_pool_release(step->pool);
    step->graph = step->pool = NULL;
    step->has_run = false;
}

// Runs nothing: the kernels only join the graph.
static void capture(sp_step *step) {
    const spi_driver *driver = spi_driver_of(step->device);
    sp_random_state random_state = sp_get_random_state();
    sp_release_cached_memory();  // what the first run left, of which the pool is about to want as much again
    step->pool = spi_pool_new(step->device);
    spi_count_draws_from_here(step->device);
    if (sp_error() || !driver->capture_begin(spi_stream_of(step->device))) return;
    spi_use_pool(step->device, step->pool);
    run_function(step);
    spi_use_pool(step->device, NULL);
    step->graph = driver->capture_end(spi_stream_of(step->device));
    spi_set_random_state(random_state);
}

// Does on the host what the function's ops would have done there.
static void replay(sp_step *step) {
    spi_count_draws_from_here(step->device);
    if (sp_error() || !spi_driver_of(step->device)->graph_launch(step->graph, spi_stream_of(step->device))) return;
    sp_random_state random_state = sp_get_random_state();
    random_state.draws += step->draws;
    spi_set_random_state(random_state);
    for (size_t i = 0; i < step->writes.count; i++) step->writes.noted[i].storage->version++;
    spi_after_checking_kernel(step->device);
}

static bool same_settings(const spi_settings *a, const spi_settings *b) {
    return a->dtype == b->dtype && a->executor == b->executor && a->no_gradients == b->no_gradients &&
           a->mixed_precision == b->mixed_precision && a->tf32 == b->tf32 && a->deterministic == b->deterministic;
}

bool sp_step_run(sp_step *step) {
    sp_scope scope = sp_scope_open_named("step");
    if (spi_present_object(step, "a step", "the step") && spi_check_outside_step("running another step")) {
        if (step->changes != changes || !same_settings(&step->settings, spi_current_settings()) ||
            spi_activity()->is_profiled || spi_current_settings()->nan_search || step->needs_host) {
            sp_step_reset(step);
        }
        step->changes = changes;
        step->settings = *spi_current_settings();
        if (step->has_run && !step->graph && spi_driver_of(step->device)->capture_begin) capture(step);
        if (!sp_error()) (step->graph ? replay : run_function)(step);
        step->has_run = true;
        if (sp_error()) sp_step_reset(step);
    }
    sp_scope_close(scope);
    return !sp_error();
}

static void destroy_step(void *object) {
    sp_step *step = object;
    sp_step_reset(step);
    spi_watch_clear(&step->writes);
    free(step->leaves);
}

sp_step *sp_step_new(void (*function)(void *context), void *context) {
    if (!function) return sp_fail("step: the function is NULL");
    spi_observe(observe);
    sp_step *step = sp_error() ? NULL : spi_own(spi_object_new("a step", sizeof *step, destroy_step));
    if (step) *step = (sp_step){step->object, function, context, sp_current_device(), .graph = NULL};
    return step;
}

bool sp_step_is_captured(const sp_step *step) {
    return step && spi_check_object(step, "a step", "step_is_captured: the step") && step->graph;
}
