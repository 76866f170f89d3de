// A device with nothing but a driver: no kernels, and buffers that are handles and no addresses.
#ifndef SPOOL_TESTS_SUPPORT_BARE_DEVICE_H
#define SPOOL_TESTS_SUPPORT_BARE_DEVICE_H

#include <stdbool.h>

// Puts it in the place of SP_CUDA for the rest of the process, which must not have used that yet. Unless it has
// `all_dtypes` it lacks f64 and bf16, as WebGPU does.
void install_bare_device(bool all_dtypes);

#endif
