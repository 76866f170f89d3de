// Tensors [B, C, ...] whose memory is that of a contiguous [B, ..., C].
#ifndef SPOOL_AUTOGRAD_OPS_CHANNELS_LAST_H
#define SPOOL_AUTOGRAD_OPS_CHANNELS_LAST_H

#include "spool_tape.h"
#include "tensor/tensor.h"

bool spi_is_channels_last(const sp_tensor *x);
sp_tensor *spi_empty_channels_last(sp_shape shape, sp_dtype dtype);
// Whether x views the result of an op on images, with the channels still in their place.
static inline bool spi_is_image(const sp_tensor *x) {
    return x->storage->holds_images && x->view.ndim > 2 && x->view.stride[1] == 1;
}
// The result of an op that keeps its operands' layout: channels-last if one of them, of which any may be NULL, is an
// image. Otherwise it is contiguous, as programs without images can rely on.
sp_tensor *spi_empty_like(sp_shape shape, sp_dtype dtype, sp_tensors operands);
// A recorded op: x if it is channels-last and of this dtype, else such a copy.
sp_tensor *spi_channels_last_as(sp_tensor *x, sp_dtype dtype);

// Recorded views: [B, C, ...] as [B, ..., C]; and back.
sp_tensor *spi_channels_to_end(sp_tensor *x);
sp_tensor *spi_channels_from_end(sp_tensor *x);
// The second, after which a contiguous x counts as an image. The first's gradient does too.
sp_tensor *spi_as_images(sp_tensor *x);

#endif
