// What holds for every family of kernels. Each other header here declares one, as a struct of functions, and table.h
// says which of them a device has.
//
// Kernels know no tape, and trust their arguments. Their outputs are allocated by the caller and hold garbage, unless
// they are said to be added to. Any size may be zero. A kernel that fails (no memory, no launch) calls sp_fail. Where a
// comment allows NULL for an spi_memory, it means one without a buffer.
#ifndef SPOOL_KERNELS_FAMILY_H
#define SPOOL_KERNELS_FAMILY_H

#include "tensor/device.h"
#include "tensor/scope.h"
#include "tensor/view.h"

#ifdef __cplusplus
#define SPK_BEGIN extern "C" {
#define SPK_END }
#else
#define SPK_BEGIN
#define SPK_END
#endif

SPK_BEGIN

// The first element of a view, for the kernels of a device with addresses.
SPI_SHARED void *spk_data(const spi_view *view) { return spi_address(view->memory); }

// A buffer that lasts until the current scope closes, which is the end of the op. NULL, with an error, on failure. Like
// everything of a thread's, it is not for use inside a parallel region.
void *spk_scratch(sp_device device, size_t bytes);

// Where a kernel puts a contiguous gradient.
typedef struct {
    spi_memory memory;  // NULL if not wanted
    bool accumulate;
} spk_gradient;

// What an attention kernel would do with a problem.
typedef struct {
    bool accepts;
    const char *reason;  // the way that it would take, or why it has none
} spk_path;

SPK_END

#endif
