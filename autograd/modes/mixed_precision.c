#include "autograd/modes/mixed_precision.h"

#include "kernels/table.h"
#include "tensor/watch.h"

sp_dtype spi_product_dtype(sp_tensors inputs) {
    sp_dtype dtype = SP_BOOL;
    bool mixed = spi_current_settings()->mixed_precision;
    for (int i = 0; i < inputs.count; i++) {
        if (!inputs.items[i]) continue;
        dtype = spi_promote(dtype, sp_dtype_of(inputs.items[i]));
        mixed &= spi_holds_dtype(sp_device_of(inputs.items[i]), SP_BF16);
    }
    return dtype == SP_F32 && mixed ? SP_BF16 : dtype;
}

// A write to either storage makes the copy stale. A step makes its own, so that a replay makes it again.
static sp_tensor *view_if_current(const sp_tensor *x, spi_storage *bf16) {
    const spi_storage *storage = x->storage;
    const spi_watch *step = spi_current_settings()->step_writes;
    if (!bf16 || storage->bf16_version != storage->version + bf16->version || (step && !spi_made_inside(step, bf16)))
        return NULL;
    spi_view view = x->view;
    view.dtype = SP_BF16;
    view.memory = (spi_memory){bf16->block->buffer, x->view.memory.offset / 2};
    return spi_own(spi_tensor_new(bf16, &view));
}

// ---- Parameters ----

bool spi_keeps_bf16(const sp_tensor *x) {
    return x->view.dtype == SP_F32 && x->storage->bf16_thread == spi_thread_id() && !x->storage->is_exposed;
}

sp_tensor *spi_kept_bf16(const sp_tensor *x) { return view_if_current(x, x->storage->bf16); }

void spi_keep_bf16(const sp_tensor *x, const sp_tensor *copy) {
    spi_storage *storage = x->storage;
    sp_release(storage->bf16);
    sp_retain(storage->bf16 = copy ? copy->storage : NULL);
    if (copy) copy->storage->is_bf16_copy = true;
    storage->bf16_version = storage->version + (copy ? copy->storage->version : 0);
}

// Whether a kernel that writes x can write its whole storage in bf16 too.
static bool can_round_whole(const sp_tensor *x) {
    return spk_kernel_dtype(x->view.device, SP_BF16) == SP_BF16 && spi_view_is_contiguous(&x->view) &&
           spi_bytes_of(x) == x->storage->block->bytes;
}

// The kernel may leave x as it was, so the copy must be current. Whoever else holds it must not see it change.
spi_memory spi_memory_to_write_with_bf16(sp_tensor *x, spi_memory *bf16) {
    spi_storage *storage = x->storage, *copy = spi_keeps_bf16(x) ? storage->bf16 : NULL;
    bool renews = copy && storage->bf16_version == storage->version + copy->version && spi_is_sole_owner(copy) &&
                  !copy->is_exposed && !spi_current_settings()->step_writes && can_round_whole(x);
    spi_memory memory = spi_memory_to_write(x);
    if (renews) storage->bf16_version = storage->version + copy->version;
    *bf16 = (spi_memory){renews ? copy->block->buffer : NULL, 0};
    return memory;
}

// ---- Activations ----

static bool can_prepare_cast(const sp_tensor *x) {
    return x && x->view.dtype == SP_F32 && !x->storage->bf16_thread && !x->storage->is_exposed && can_round_whole(x);
}

spi_memory spi_prepare_cast(sp_tensor *x) {
    sp_tensor *copy = can_prepare_cast(x) ? sp_empty(sp_shape_of(x), SP_BF16) : NULL;
    if (copy) spi_keep_bf16(x, copy);
    return spi_memory_of(copy);
}

sp_tensor *spi_take_prepared_cast(const sp_tensor *x) {
    if (!can_prepare_cast(x)) return NULL;
    return view_if_current(x, spi_own(__atomic_exchange_n(&x->storage->bf16, NULL, __ATOMIC_ACQ_REL)));
}
