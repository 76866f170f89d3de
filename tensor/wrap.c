// Tensors over memory that the program owns.
#include "tensor/device.h"
#include "tensor/tensor.h"

typedef struct {
    spi_storage storage;
    spi_block block;  // of no pool
    sp_device device;
    bool waits;  // before the release, as queued work may still use it
    void (*release)(void *context);
    void *context;
} wrapped_storage;

static void destroy_wrapped(void *object) {
    wrapped_storage *wrapped = object;
    sp_release(wrapped->storage.bf16);
    if (!wrapped->release) return;
    if (wrapped->waits) spi_wait_for(wrapped->device);
    wrapped->release(wrapped->context);
}

// Gives a view with elements these strides, and returns the bytes that it spans; -1, with an error, if they overflow.
static int64_t set_strides(spi_view *view, const int64_t *strides) {
    __int128_t span = 1;
    for (int axis = 0; axis < view->ndim; axis++) {
        if (view->size[axis] == 1) continue;
        view->stride[axis] = strides[axis];
        span += (__int128_t)strides[axis] * (view->size[axis] - 1);
        if (span <= INT64_MAX / 8) continue;
        sp_fail("the strides overflow");
        return -1;
    }
    return (int64_t)span * (int64_t)sp_dtype_size(view->dtype);
}

sp_tensor *spi_wrap(void *array, sp_shape shape, const int64_t *strides, sp_dtype dtype, sp_device device) {
    static int64_t no_elements;  // a view always has a buffer
    if (sp_error() || !spi_check_device(device) || !spi_check_dtype_on(device, dtype) || !spi_check_addresses(device) ||
        !spi_check_outside_step("wrapping an array"))
        return NULL;
    int64_t count = spi_checked_numel(shape);
    if (count < 0 || (count && !spi_present(array, "the array"))) return NULL;
    if ((uintptr_t)array % sp_dtype_size(dtype))
        return sp_fail("an array of %s must be aligned to %zu bytes", sp_dtype_name(dtype), sp_dtype_size(dtype));

    spi_view view = {.memory = {array ? array : &no_elements, 0}, .dtype = dtype, .device = device};
    spi_view_set_contiguous(&view, shape);
    int64_t bytes = strides && count ? set_strides(&view, strides) : count * (int64_t)sp_dtype_size(dtype);
    wrapped_storage *wrapped = bytes < 0 ? NULL : spi_object_new("a storage", sizeof *wrapped, destroy_wrapped);
    if (!wrapped) return NULL;
    wrapped->device = device;
    wrapped->waits = !spi_programs_stream(device);
    wrapped->block = (spi_block){.buffer = view.memory.buffer, .bytes = bytes};
    wrapped->storage.block = &wrapped->block;
    wrapped->storage.is_exposed = true;
    wrapped->storage.serial = spi_next_serial();
    sp_tensor *x = spi_own(spi_tensor_new(&wrapped->storage, &view));
    sp_release(wrapped);
    return x;
}

void spi_release_with(sp_tensor *wrapped, void (*release)(void *context), void *context) {
    wrapped_storage *storage = (wrapped_storage *)wrapped->storage;
    storage->release = release;
    storage->context = context;
}

sp_tensor *sp_wrap_array(void *array, sp_shape shape, sp_dtype dtype, sp_device device, void (*release)(void *context),
                         void *context) {
    sp_scope scope = sp_scope_open_named("wrap_array");
    sp_tensor *x = sp_scope_return(scope, spi_wrap(array, shape, NULL, dtype, device));
    if (x) spi_release_with(x, release, context);
    return x;
}
