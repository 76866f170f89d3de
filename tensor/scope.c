#include "tensor/scope.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "tensor/allocator.h"
#include "tensor/device.h"
#include "tensor/view.h"

typedef struct {
    uint64_t id;
    const char *name;
    size_t first_owned;
    spi_settings settings_outside;
    bool is_opaque;
} frame;

// The open scopes are a stack, and so is what they own. Below the first frame is what was made outside any scope.
static _Thread_local struct {
    frame *frames;
    size_t depth;
    frame spare;  // for a scope that found no room there: it owns nothing, but its settings are undone
    void **owned;
    size_t owned_count;
    uint64_t scopes_opened, id, failure_count;
    spi_settings settings;
} thread;

// ---- Owning ----

void *spi_own(void *object) {
    if (!object) return NULL;
    if (!thread.owned) spi_thread_enter();
    if (!spi_grow(&thread.owned, thread.owned_count, sizeof *thread.owned)) {
        sp_release(object);
        return NULL;
    }
    return thread.owned[thread.owned_count++] = object;
}

void *spi_share(void *object) {
    sp_retain(object);
    return spi_own(object);
}

void sp_keep(void *object) {
    if (!object || !spi_check_object(object, NULL, "keep: the pointer") || !thread.depth || !spi_share(object)) return;
    // Trading places with the current scope's first object puts it just below that scope.
    size_t first = thread.frames[thread.depth - 1].first_owned++;
    thread.owned[thread.owned_count - 1] = thread.owned[first];
    thread.owned[first] = object;
}

// ---- Scopes ----

static void release_down_to(size_t count) {
    while (thread.owned_count > count) sp_release(thread.owned[--thread.owned_count]);
}

sp_scope sp_scope_open_named(const char *name) {
    if (!thread.frames) spi_thread_enter();
    frame opened = {++thread.scopes_opened, name, thread.owned_count, thread.settings, false};
    if (spi_grow(&thread.frames, thread.depth, sizeof(frame))) {
        thread.frames[thread.depth++] = opened;
    } else if (!thread.spare.id) {
        thread.spare = opened;
    } else {
        opened.id = 0;  // it lies inside the spare one, and ends with it
    }
    return (sp_scope){opened.id};
}

sp_scope sp_scope_open(void) { return sp_scope_open_named(NULL); }

sp_scope spi_scope_open_opaque(const char *name) {
    size_t depth = thread.depth;
    sp_scope scope = sp_scope_open_named(name);
    if (thread.depth > depth) thread.frames[depth].is_opaque = name != NULL;
    return scope;
}

sp_scope spi_scope_open_for_op(const char *name, spi_key *layer, sp_device device) {
    sp_scope scope = sp_scope_open_named(name);
    if (!scope.id) return scope;
    thread.settings.layer = layer;
    thread.settings.device = device;
    thread.settings.no_gradients = true;
    thread.settings.mixed_precision = false;
    thread.settings.nan_search = false;  // an op may have a NaN on the way that it masks again
    return scope;
}

void sp_scope_close(sp_scope scope) {
    if (!scope.id) return;
    size_t depth = thread.depth;
    while (depth && thread.frames[depth - 1].id >= scope.id) depth--;
    const frame *first_closed = depth < thread.depth ? &thread.frames[depth] : NULL;
    const frame *own = scope.id == thread.spare.id ? &thread.spare : first_closed;
    if (!own || own->id != scope.id) {
        sp_fail("scope_close: the scope is not open");
        return;
    }
    thread.depth = depth;
    thread.settings = own->settings_outside;
    if (thread.spare.id >= scope.id) thread.spare.id = 0;
    if (first_closed) release_down_to(first_closed->first_owned);
}

sp_tensor *sp_scope_return(sp_scope scope, sp_tensor *result) {
    if (sp_error() || (result && !spi_check_object(result, NULL, "scope_return: the result"))) result = NULL;
    sp_retain(result);
    sp_scope_close(scope);
    result = spi_own(result);
    return sp_error() ? NULL : result;
}

static size_t append_name(char *text, size_t capacity, size_t length, const char *name) {
    int added = name ? snprintf(text + length, capacity - length, "%s: ", name) : 0;
    return added > 0 && length + (size_t)added < capacity ? length + (size_t)added : length;
}

// The key goes before the name of the scope in which its layer began to run.
size_t spi_scope_names(char *text, size_t capacity) {
    const spi_key *layer = thread.settings.layer;
    size_t length = 0, outside_layer = thread.depth;
    while (outside_layer && thread.frames[outside_layer - 1].settings_outside.layer == layer) outside_layer--;
    for (size_t i = 0; i < thread.depth; i++) {
        if (layer && i + 1 == outside_layer) length = append_name(text, capacity, length, layer->text);
        length = append_name(text, capacity, length, thread.frames[i].name);
        if (thread.frames[i].is_opaque) break;
    }
    return length;
}

// ---- Settings ----

spi_settings *spi_current_settings(void) { return &thread.settings; }

bool spi_check_outside_step(const char *what) {
    return !thread.settings.step || sp_fail("%s is not allowed inside a step, as a replay would leave it out", what);
}

sp_settings sp_current_settings(void) {
    const spi_settings *s = &thread.settings;
    return (sp_settings){s->device, s->dtype,         s->executor,   !s->no_gradients, s->mixed_precision,
                         s->tf32,   s->deterministic, s->nan_search, s->step != NULL};
}

sp_device sp_current_device(void) { return thread.settings.device; }

void sp_use_device(sp_device device) {
    if (spi_check_device(device)) thread.settings.device = device;
}

void sp_use_dtype(sp_dtype dtype) {
    if (!spi_is_float(dtype)) {
        sp_fail("use_dtype: %s is no float dtype", sp_dtype_name(dtype));
    } else {
        thread.settings.dtype = dtype;
    }
}

void sp_use_executor(sp_executor executor) {
    if ((unsigned)executor > SP_REFERENCE) {
        sp_fail("use_executor: there is no executor %d", (int)executor);
    } else {
        thread.settings.executor = executor;
    }
}

void sp_use_grad(bool on) { thread.settings.no_gradients = !on; }
void sp_use_mixed_precision(bool on) { thread.settings.mixed_precision = on; }
void sp_use_tf32(bool on) { thread.settings.tf32 = on; }
void sp_use_deterministic(bool on) { thread.settings.deterministic = on; }

// ---- Threads ----

static pthread_key_t exit_key;

// A thread may end while the process does, as a library's workers do. It must then keep away from the devices'
// runtimes.
static pthread_rwlock_t exit_lock = PTHREAD_RWLOCK_INITIALIZER;
static bool process_is_ending;

static void end_process(void) {
    pthread_rwlock_wrlock(&exit_lock);
    process_is_ending = true;
    pthread_rwlock_unlock(&exit_lock);
}

static void watch_process(void) { (void)atexit(end_process); }

void spi_guard_process_exit(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_process);
}

static void free_thread(void) {
    thread.settings.stream = NULL;  // the program may have destroyed it
    thread.settings.allocator = NULL;
    release_down_to(0);
    free(thread.owned);
    free(thread.frames);
    thread.owned = NULL;
    thread.frames = NULL;
    thread.depth = 0;
    spi_pools_leave();
    spi_devices_leave();
}

static void leave_thread(void *unused) {
    (void)unused;
    pthread_rwlock_rdlock(&exit_lock);
    if (!process_is_ending) free_thread();
    pthread_rwlock_unlock(&exit_lock);
}

static void create_exit_key(void) { pthread_key_create(&exit_key, leave_thread); }

void spi_thread_enter(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, create_exit_key);
    pthread_setspecific(exit_key, &thread);
}

uint64_t spi_thread_id(void) {
    static uint64_t threads;
    if (!thread.id) thread.id = __atomic_add_fetch(&threads, 1, __ATOMIC_RELAXED);
    return thread.id;
}

uint64_t *spi_failure_count(void) { return &thread.failure_count; }
