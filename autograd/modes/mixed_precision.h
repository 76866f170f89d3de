// Mixed precision: which dtype a product runs in, and the bf16 copies that storages keep so that a cast need not be
// made again. ops/data.c makes the casts.
#ifndef SPOOL_AUTOGRAD_MODES_MIXED_PRECISION_H
#define SPOOL_AUTOGRAD_MODES_MIXED_PRECISION_H

#include "spool_tape.h"
#include "tensor/tensor.h"

// The dtype in which a matmul or attention runs on these, of which any may be NULL. Ask before the op begins.
sp_dtype spi_product_dtype(sp_tensors inputs);

// Whether x views a parameter that keeps a bf16 copy for this thread until it is written.
bool spi_keeps_bf16(const sp_tensor *x);
// The view that such an x has of its storage, over that copy; NULL if there is none, or it is stale.
sp_tensor *spi_kept_bf16(const sp_tensor *x);
// Keeps `copy`, of the whole storage of x, or nothing if that is NULL.
void spi_keep_bf16(const sp_tensor *x, const sp_tensor *copy);
// spi_memory_to_write for a kernel that can renew the kept copy as it writes x. `bf16` takes that copy's memory, or
// none if the next cast is to make another.
spi_memory spi_memory_to_write_with_bf16(sp_tensor *x, spi_memory *bf16);

// For a kernel that is about to write all of x: room for the same values in bf16, which the next cast of x will take
// instead of making a pass of its own. None unless x is f32, fills its storage, and is on a device that takes bf16.
spi_memory spi_prepare_cast(sp_tensor *x);
// Takes that copy; NULL if there is none.
sp_tensor *spi_take_prepared_cast(const sp_tensor *x);

#endif
