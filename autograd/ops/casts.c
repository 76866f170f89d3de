// Copies in another dtype, and the bf16 copies that storages keep so that mixed precision need not make them again.
#include "autograd/ops/operands.h"
#include "tensor/watch.h"

static bool can_leave_cast(const sp_tensor *x) {
    return x && spk_kernel_dtype(x->view.device, SP_BF16) == SP_BF16 && x->view.dtype == SP_F32 &&
           !x->storage->bf16_thread && spi_view_is_contiguous(&x->view) &&
           (size_t)sp_numel(x) * sizeof(float) == x->storage->block->bytes;
}

// A step makes its own copy, so that a replay makes it again.
static bool is_current(const spi_storage *storage, const spi_storage *bf16) {
    const spi_watch *step = spi_current_settings()->step_writes;
    return bf16 && storage->bf16_version == storage->version && (!step || spi_made_inside(step, bf16));
}

static void keep_bf16(spi_storage *storage, const sp_tensor *copy) {
    sp_release(storage->bf16);
    storage->bf16 = copy ? copy->storage : NULL;
    storage->bf16_version = storage->version;
    sp_retain(storage->bf16);
}

// The view that x has of its storage, over the copy of that storage.
static sp_tensor *same_view_of(const sp_tensor *x, spi_storage *bf16) {
    spi_view view = x->view;
    view.dtype = SP_BF16;
    view.memory = (spi_memory){bf16->block->buffer, x->view.memory.offset / 2};
    return spi_own(spi_tensor_new(bf16, &view));
}

spi_memory spi_room_for_cast(sp_tensor *x) {
    sp_tensor *copy = can_leave_cast(x) ? sp_empty(sp_shape_of(x), SP_BF16) : NULL;
    if (copy) keep_bf16(x->storage, copy);
    return spi_memory_of(copy);
}

sp_tensor *spi_cast_cached(sp_tensor *x, sp_dtype dtype) {
    if (!spi_present(x, "a tensor")) return NULL;
    spi_storage *storage = x->storage;
    if (x->view.dtype != SP_F32 || dtype != SP_BF16 || storage->bf16_thread != spi_thread_id())
        return sp_cast(x, dtype);
    if (!is_current(storage, storage->bf16)) {
        spi_view whole = x->view;
        whole.memory.offset = 0;
        spi_view_set_contiguous(&whole, SP_SHAPE((int64_t)(storage->block->bytes / sizeof(float))));
        keep_bf16(storage, NULL);  // so that the new copy can have its memory
        keep_bf16(storage, spi_copy_as(spi_alias(x, &whole), SP_BF16));
    }
    return storage->bf16 ? same_view_of(x, storage->bf16) : NULL;
}

sp_tensor *spi_copy_as(sp_tensor *x, sp_dtype dtype) {
    if (dtype == SP_BF16 && !sp_error() && can_leave_cast(x)) {
        spi_storage *left = spi_own(__atomic_exchange_n(&x->storage->bf16, NULL, __ATOMIC_ACQ_REL));
        if (is_current(x->storage, left)) return same_view_of(x, left);
    }
    sp_tensor *copy = sp_empty(sp_shape_of(x), dtype);
    spi_store(copy, x, false);
    return sp_error() ? NULL : copy;
}
