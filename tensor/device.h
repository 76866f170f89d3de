// The devices, and what each thread has on one: a stream, an error flag and the random state.
#ifndef SPOOL_TENSOR_DEVICE_H
#define SPOOL_TENSOR_DEVICE_H

#include "tensor/drivers/driver.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { SPI_DEVICES = SP_WEBGPU + 1 };

// NULL for a device that this build lacks. Only tests change it.
extern const spi_driver *spi_drivers[SPI_DEVICES];

static inline const spi_driver *spi_driver_of(sp_device device) { return spi_drivers[device]; }
static inline bool spi_holds_dtype(sp_device device, sp_dtype dtype) {
    return !spi_drivers[device]->lacks_dtype[dtype];
}

// These are false, with an error, unless the device is present, holds the dtype, or has addresses.
bool spi_check_device(sp_device device);
bool spi_check_dtype_on(sp_device device, sp_dtype dtype);
bool spi_check_addresses(sp_device device);
// Of each kind of device that the machine may have several of, makes the process use this one.
void spi_choose_devices(int position);

// The calling thread's current stream, made at its first use. NULL on a device without streams.
void *spi_stream_of(sp_device device);
// The stream that the program gave to sp_use_stream; else NULL.
void *spi_programs_stream(sp_device device);
// Waits for the thread's queued work. Unlike sp_synchronize, it leaves the error flag to the program's own read-back.
bool spi_wait_for(sp_device device);

// These do nothing while an error is pending. A download first reports the error flag.
bool spi_upload(sp_device device, spi_memory to, const void *host, size_t bytes);
bool spi_download(sp_device device, void *host, spi_memory from, size_t bytes);

// What a device can find wrong while the host runs ahead. Each code from SPI_FIRST_MESSAGE on has a text.
enum { SPI_BAD_INDEX = 1, SPI_RANKS_LOST, SPI_FIRST_MESSAGE };

// Lives in device memory, where a replayed graph sees it change.
typedef struct {
    uint64_t seed, first_draw;  // a random kernel's draw number counts from first_draw
    // The error flag: the first code since the last report, or 0. While it is set, no weight is stepped.
    int64_t error;
    // A kernel that meets an index outside 0 .. limit - 1 writes it here, and goes on without touching memory for it.
    int64_t bad_index, limit;
} spi_device_state;

// The bad index by which sp_sample reports a row of logits that gives no class.
#define SPI_NO_CLASS (INT64_MIN + 1)

// The calling thread's spi_device_state on the device; no memory on failure.
spi_memory spi_state_on(sp_device device);
// Call after a kernel that may set the error flag: the CPU reports it now, and a GPU at the next read-back.
void spi_after_checking_kernel(sp_device device);
enum { SPI_DEVICE_MESSAGE_SIZE = 80 };
// The code that is reported as this message, which must fit in that size.
int64_t spi_error_code_for(const char *message);
// Takes the next draw of the thread's random stream, as a number to add to first_draw.
uint64_t spi_next_draw(sp_device device);
// Makes the next draw the device's first_draw, so that a graph's kernels, which count from 0, draw new numbers.
void spi_count_draws_from_here(sp_device device);
// sp_set_random_state, allowed inside a step too.
void spi_set_random_state(sp_random_state state);

// What the calling thread's work is like, for steps and the profiler.
typedef struct {
    // How often a device's work went by way of the host, as a kernel that it lacks or a sum over MPI does. A step with
    // such work is never captured.
    int64_t host_detours;
    int64_t launches, bytes_sent, waits;  // of devices that queue their work
    bool is_profiled;                     // each op waits for the device, so no step is captured
} spi_thread_activity;

spi_thread_activity *spi_activity(void);

// Frees the calling thread's streams and states.
void spi_devices_leave(void);

#ifdef __cplusplus
}
#endif

#endif
