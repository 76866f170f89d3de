#include "nn/attention/external.h"

#include "nn/attention/heads.h"

_Thread_local const spi_external_pass *spi_external;

bool spi_room_to_save(spi_room room, sp_shape shape, sp_dtype dtype, sp_tensor **x) {
    const sp_tensor *lent = spi_external ? spi_external->rooms[room] : NULL;
    if (!lent || spi_checked_numel(shape) > (int64_t)(spi_bytes_of(lent) / sp_dtype_size(dtype))) {
        *x = sp_empty(shape, dtype);
        return false;
    }
    spi_view view = lent->view;
    view.dtype = dtype;
    spi_view_set_contiguous(&view, shape);
    *x = spi_alias(lent, &view);
    return spi_external->is_backward;
}

void spi_external_results(sp_tensor **out, sp_tensor **lse) {
    if (!*out || !sp_check_shape(spi_external->out, "the saved output", sp_shape_of(*out))) return;
    *out = spi_rows_for_kernel(spi_external->out, sp_dtype_of(*out));
    if (*lse) *lse = spi_contiguous_as(sp_reshape(spi_external->lse, sp_shape_of(*lse)), sp_dtype_of(*lse));
}

sp_tensor *spi_external_draws(sp_shape shape) {
    sp_tensor *draws = spi_external->draws;
    return sp_check_shape(draws, "the tensor of draws", shape) ? spi_contiguous_as(draws, SP_I64) : NULL;
}
