// A driver: what the library needs of a device beside its kernels.
#ifndef SPOOL_TENSOR_DRIVERS_DRIVER_H
#define SPOOL_TENSOR_DRIVERS_DRIVER_H

#include "tensor/view.h"

#ifdef __cplusplus
extern "C" {
#endif

// A call that fails records an error, but for `allocate`, whose caller may try again.
typedef struct {
    const char *name;
    bool lacks_dtype[SPI_DTYPES];
    bool has_addresses;   // whether its buffers are addresses, which programs may be given
    bool has_one_stream;  // for all threads, so that none need wait for the work of another
    // Returns NULL if the device can be used, and is cheap after the first call. NULL where it always can.
    const char *(*unavailable_reason)(void);
    bool (*is_software)(void);  // whether the CPU only plays the device. NULL where it never does.
    // Makes the process use this one of the machine's devices, modulo their count. Fails once one is in use.
    // NULL where there is only one.
    bool (*choose)(int position);
    int (*position)(void);  // of the one in use, once it is available

    void *(*allocate)(size_t bytes);  // a buffer. An address is aligned to 64 bytes, or 256 on a GPU.
    int64_t (*largest_buffer)(void);  // in bytes. NULL where only the memory limits it.
    void (*free)(void *buffer);       // once all queued work that uses it is done
    // Before a free, gives the pages back to the system. NULL where `free` always does.
    void (*discard)(void *buffer, size_t bytes);
    // `host` may be reused as soon as it returns. On the thread's own stream it does not wait for queued work.
    bool (*upload)(spi_memory to, const void *host, size_t bytes, void *stream);
    bool (*download)(void *host, spi_memory from, size_t bytes, void *stream);  // waits

    // A stream queues one thread's work. These are NULL on a device whose work is done when a kernel returns.
    void *(*stream_new)(void);
    void (*stream_free)(void *stream);
    bool (*synchronize)(void *stream);

    // NULL on a device without graphs. Between begin and end, work on the stream joins the graph and does not run.
    bool (*capture_begin)(void *stream);
    void *(*capture_end)(void *stream);  // NULL if an error is pending
    bool (*graph_launch)(void *graph, void *stream);
    void (*graph_free)(void *graph);
} spi_driver;

extern const spi_driver spi_cpu_driver, spi_cuda_driver, spi_webgpu_driver;

#ifdef __cplusplus
}
#endif

#endif
