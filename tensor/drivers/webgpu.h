// What the WebGPU driver offers its kernels. The process has one queue, which all threads share.
#ifndef SPOOL_TENSOR_DRIVERS_WEBGPU_H
#define SPOOL_TENSOR_DRIVERS_WEBGPU_H

#include "tensor/drivers/driver.h"

enum { SPI_WEBGPU_ARRAYS = 16, SPI_WEBGPU_PARAMETER_BYTES = 1024 };  // the most that a launch has

// Set once the adapter has been found. SPOOL_WEBGPU_LIMITS lowers it.
typedef struct {
    struct WGPUDeviceImpl *device;
    int64_t binding_bytes;  // of any buffer, and below 2^31
    int64_t shared_bytes, most_groups, most_arrays;
    bool has_subgroups, has_float_atomics, has_int64, is_software;
} spi_webgpu_adapter;

extern spi_webgpu_adapter spi_webgpu;

const char *spi_webgpu_unavailable_reason(void);
// What has gone wrong in the thread's calls of WebGPU since it last asked, or NULL. A lost device stays lost.
const char *spi_webgpu_take_failure(void);

// Compiles the `main` of a shader, whose binding 0 is a block of parameters and whose others are `count` arrays. Those
// with their bit set in `writable` are read_write. It lasts as long as the process. NULL, with an error, on failure.
typedef struct spi_webgpu_pipeline spi_webgpu_pipeline;
spi_webgpu_pipeline *spi_webgpu_compile(const char *name, const char *source, int count, unsigned writable);
// Queues at least `groups` workgroups, in two axes. A buffer that the shader will not touch may be NULL.
bool spi_webgpu_dispatch(const spi_webgpu_pipeline *pipeline, void *const *buffers, const void *parameters,
                         size_t bytes, int64_t groups);

#endif
