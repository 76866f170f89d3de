#include "tensor/device.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "tensor/allocator.h"
#include "tensor/scope.h"

const spi_driver *spi_drivers[SPI_DEVICES] = {
    [SP_CPU] = &spi_cpu_driver,
#ifdef SPOOL_CUDA
    [SP_CUDA] = &spi_cuda_driver,
#endif
#ifdef SPOOL_WEBGPU
    [SP_WEBGPU] = &spi_webgpu_driver,
#endif
};

// What a thread has on one device.
typedef struct {
    bool entered;
    void *stream;
    spi_memory state;
    bool knows_seed;      // whether the state's seed and first_draw are the thread's
    uint64_t first_draw;  // as in the state
    bool error_unchecked;
} slot;

static _Thread_local slot slots[SPI_DEVICES];
static _Thread_local sp_random_state random_state;

spi_thread_activity *spi_activity(void) {
    static _Thread_local spi_thread_activity activity;
    return &activity;
}

const char *sp_device_unavailable_reason(sp_device device) {
    if ((unsigned)device >= SPI_DEVICES) return "there is no such device";
    const spi_driver *driver = spi_drivers[device];
    if (!driver && device == SP_WEBGPU) return "spool was built without WebGPU (make WEBGPU=1)";
    if (!driver) return "spool was built without CUDA (make CUDA=1)";
    return driver->unavailable_reason ? driver->unavailable_reason() : NULL;
}

bool sp_has_device(sp_device device) { return !sp_device_unavailable_reason(device); }

sp_device sp_best_device(void) { return sp_has_device(SP_CUDA) ? SP_CUDA : SP_CPU; }

sp_device sp_preferred_device(void) {
    if (sp_has_device(SP_CUDA)) return SP_CUDA;
    return sp_has_device(SP_WEBGPU) && !spi_drivers[SP_WEBGPU]->is_software() ? SP_WEBGPU : SP_CPU;
}

const char *sp_device_name(sp_device device) {
    static const char *const names[SPI_DEVICES] = {"cpu", "cuda", "webgpu"};
    return (unsigned)device < SPI_DEVICES ? names[device] : "an unknown device";
}

bool spi_check_device(sp_device device) {
    if (sp_has_device(device)) return true;
    if ((unsigned)device >= SPI_DEVICES) return sp_fail("there is no device %d", (int)device);
    return sp_fail("%s is not available: %s", sp_device_name(device), sp_device_unavailable_reason(device));
}

bool spi_check_dtype_on(sp_device device, sp_dtype dtype) {
    if (!spi_check_dtype(dtype)) return false;
    return spi_holds_dtype(device, dtype) || sp_fail("%s has no %s", spi_drivers[device]->name, sp_dtype_name(dtype));
}

bool spi_check_addresses(sp_device device) {
    return spi_drivers[device]->has_addresses ||
           sp_fail("there are no pointers into the memory of %s", spi_drivers[device]->name);
}

void spi_choose_devices(int position) {
    for (int device = 0; device < SPI_DEVICES; device++) {
        if (spi_drivers[device] && spi_drivers[device]->choose) spi_drivers[device]->choose(position);
    }
}

// ---- Streams ----

void *spi_programs_stream(sp_device device) { return device == SP_CUDA ? spi_current_settings()->stream : NULL; }

// NULL if the thread has none yet.
static void *current_stream(sp_device device) {
    void *stream = spi_programs_stream(device);
    return stream ? stream : slots[device].stream;
}

void *spi_stream_of(sp_device device) {
    slot *own = &slots[device];
    if (own->entered) return current_stream(device);
    spi_thread_enter();
    if (spi_drivers[device]->stream_new) {
        bool refused = spi_allocation_fails && spi_allocation_fails(true);
        own->stream = refused ? sp_fail("out of memory for a stream") : spi_drivers[device]->stream_new();
        if (own->stream) spi_guard_process_exit();
    }
    own->entered = own->stream || !spi_drivers[device]->stream_new;
    return own->stream;
}

bool spi_wait_for(sp_device device) {
    spi_activity()->waits += slots[device].stream != NULL;
    return !slots[device].stream || spi_drivers[device]->synchronize(current_stream(device));
}

void *sp_stream(void) { return slots[SP_CUDA].entered || sp_has_device(SP_CUDA) ? spi_stream_of(SP_CUDA) : NULL; }

void sp_use_stream(void *stream) {
    void *const legacy = (void *)1;  // CUDA's other name for its default stream
    if (!sp_error() && spi_check_device(SP_CUDA) && spi_check_outside_step("changing the stream") && sp_stream())
        spi_current_settings()->stream = stream ? stream : legacy;
}

void spi_devices_leave(void) {
    for (int device = 0; device < SPI_DEVICES; device++) {
        slot *own = &slots[device];
        if (!own->entered) continue;
        spi_wait_for(device);
        if (own->state.buffer) spi_drivers[device]->free(own->state.buffer);
        if (own->stream) spi_drivers[device]->stream_free(own->stream);
        *own = (slot){0};
    }
}

spi_memory spi_state_on(sp_device device) {
    slot *own = &slots[device];
    if (own->state.buffer) return own->state;
    spi_stream_of(device);  // which puts the thread on the process's GPU
    spi_memory state = {spi_drivers[device]->allocate(sizeof(spi_device_state)), 0};
    if (!state.buffer) sp_fail("out of memory on %s", spi_drivers[device]->name);
    if (spi_upload(device, state, &(spi_device_state){0}, sizeof(spi_device_state))) return own->state = state;
    if (state.buffer) spi_drivers[device]->free(state.buffer);
    return own->state;
}

// ---- The error flag ----

enum { MESSAGES = 32 };  // those past that many share the last one
static _Thread_local char messages[MESSAGES][SPI_DEVICE_MESSAGE_SIZE];

int64_t spi_error_code_for(const char *message) {
    int i = 0;
    while (i < MESSAGES - 1 && messages[i][0] && strcmp(messages[i], message) != 0) i++;
    (void)snprintf(messages[i], sizeof messages[i], "%s",
                   i < MESSAGES - 1 ? message : "a checked tensor is not finite, or a cache is full");
    return SPI_FIRST_MESSAGE + i;
}

static void report_error_flag(sp_device device) {
    slot *own = &slots[device];
    spi_device_state state;
    void *stream = current_stream(device);
    if (!own->error_unchecked || !spi_drivers[device]->download(&state, own->state, sizeof state, stream)) return;
    own->error_unchecked = false;
    if (!state.error) return;
    spi_drivers[device]->upload(spi_memory_after(own->state, offsetof(spi_device_state, error)), &(int64_t){0},
                                sizeof(int64_t), stream);
    bool late = stream;
    if (late) ++*spi_failure_count();  // a backward pass may have run since
    const char *when = late ? "in an earlier op on the GPU, " : "";
    if (state.error == SPI_BAD_INDEX && state.bad_index == SPI_NO_CLASS) {
        sp_fail("%sa row of logits to sample from holds a NaN, +inf or nothing but -inf", when);
    } else if (state.error == SPI_BAD_INDEX) {
        sp_fail("%sindex %" PRId64 " is out of range for a size of %" PRId64, when, state.bad_index, state.limit);
    } else if (state.error == SPI_RANKS_LOST) {
        sp_fail("%sanother rank did not answer in time", when);
    } else {
        sp_fail("%s%s", when, messages[state.error - SPI_FIRST_MESSAGE]);
    }
}

void spi_after_checking_kernel(sp_device device) {
    slots[device].error_unchecked = true;
    if (!slots[device].stream) report_error_flag(device);
}

// ---- Transfers ----

bool spi_upload(sp_device device, spi_memory to, const void *host, size_t bytes) {
    void *stream = spi_stream_of(device);
    if (stream && !sp_error()) spi_activity()->bytes_sent += (int64_t)bytes;
    return !sp_error() && (!bytes || spi_drivers[device]->upload(to, host, bytes, stream));
}

bool spi_download(sp_device device, void *host, spi_memory from, size_t bytes) {
    void *stream = spi_stream_of(device);
    spi_activity()->waits += stream && !sp_error() && (bytes || slots[device].error_unchecked);
    if (!sp_error()) report_error_flag(device);
    return !sp_error() && (!bytes || spi_drivers[device]->download(host, from, bytes, stream));
}

bool sp_synchronize(void) {
    if (!spi_check_outside_step("waiting for the device")) return false;
    for (int device = 0; device < SPI_DEVICES; device++) {
        if (slots[device].entered && spi_wait_for(device) && !sp_error()) {
            report_error_flag(device);
        }
    }
    return !sp_error();
}

// ---- Random state ----
// The host counts the draws of all devices, so that a program draws the same numbers wherever its tensors are.

void sp_seed(uint64_t seed) { sp_set_random_state((sp_random_state){seed, 0}); }

sp_random_state sp_get_random_state(void) { return random_state; }

void spi_set_random_state(sp_random_state state) {
    for (int device = 0; device < SPI_DEVICES; device++) slots[device].knows_seed &= state.seed == random_state.seed;
    random_state = state;
}

void sp_set_random_state(sp_random_state state) {
    if (spi_check_outside_step("setting the random state")) spi_set_random_state(state);
}

void spi_count_draws_from_here(sp_device device) {
    slot *own = &slots[device];
    if (!spi_state_on(device).buffer) return;
    own->first_draw = random_state.draws;
    const uint64_t seed_and_first_draw[] = {random_state.seed, own->first_draw};
    own->knows_seed = spi_upload(device, own->state, seed_and_first_draw, sizeof seed_and_first_draw);
}

uint64_t spi_next_draw(sp_device device) {
    if (!slots[device].knows_seed) spi_count_draws_from_here(device);
    return random_state.draws++ - slots[device].first_draw;  // modulo 2^64, so the count may also have gone back
}
