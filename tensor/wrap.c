// Tensors over memory that the program owns.
#include "tensor/device.h"
#include "tensor/tensor.h"

typedef struct {
    spi_storage storage;
    spi_block block;  // of no pool
    sp_device device;
    void (*release)(void *context);
    void *context;
} wrapped_storage;

static void destroy_wrapped(void *object) {
    wrapped_storage *wrapped = object;
    sp_release(wrapped->storage.bf16);
    if (!wrapped->release) return;
    spi_wait_for(wrapped->device);  // queued work may still use it
    wrapped->release(wrapped->context);
}

static sp_tensor *wrap(void *array, sp_shape shape, sp_dtype dtype, sp_device device) {
    static int64_t no_elements;  // a view always has a buffer
    if (sp_error() || !spi_check_device(device) || !spi_check_dtype_on(device, dtype) || !spi_check_addresses(device) ||
        !spi_check_outside_step("wrapping an array"))
        return NULL;
    int64_t count = spi_checked_numel(shape);
    if (count < 0 || (count && !spi_present(array, "the array"))) return NULL;
    if ((uintptr_t)array % sp_dtype_size(dtype))
        return sp_fail("an array of %s must be aligned to %zu bytes", sp_dtype_name(dtype), sp_dtype_size(dtype));

    wrapped_storage *wrapped = spi_object_new("a storage", sizeof *wrapped, destroy_wrapped);
    if (!wrapped) return NULL;
    wrapped->device = device;
    wrapped->block = (spi_block){.buffer = array ? array : &no_elements, .bytes = count * sp_dtype_size(dtype)};
    wrapped->storage.block = &wrapped->block;
    wrapped->storage.is_exposed = true;
    wrapped->storage.serial = spi_next_serial();
    spi_view view = {.memory = {wrapped->block.buffer, 0}, .dtype = dtype, .device = device};
    spi_view_set_contiguous(&view, shape);
    sp_tensor *x = spi_own(spi_tensor_new(&wrapped->storage, &view));
    sp_release(wrapped);
    return x;
}

sp_tensor *sp_wrap_array(void *array, sp_shape shape, sp_dtype dtype, sp_device device, void (*release)(void *context),
                         void *context) {
    sp_scope scope = sp_scope_open_named("wrap_array");
    sp_tensor *x = sp_scope_return(scope, wrap(array, shape, dtype, device));
    if (!x) return NULL;
    wrapped_storage *wrapped = (wrapped_storage *)x->storage;
    wrapped->release = release;
    wrapped->context = context;
    return x;
}
