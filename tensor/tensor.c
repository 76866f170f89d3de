#include "tensor/tensor.h"

#include "tensor/device.h"
#include "tensor/watch.h"

static const char tensor_kind[] = "a tensor";

bool spi_check_tensor(const sp_tensor *x, const char *what) { return spi_check_object(x, tensor_kind, what); }

uint64_t spi_next_serial(void) {
    static uint64_t serials;
    return __atomic_add_fetch(&serials, 1, __ATOMIC_RELAXED);
}

static void destroy_storage(void *object) {
    spi_storage *storage = object;
    spi_block_free(storage->block);
    sp_release(storage->bf16);
}

static void destroy_tensor(void *object) {
    sp_tensor *x = object;
    if (x->is_computed) __atomic_fetch_sub(&x->storage->computed_tensors, 1, __ATOMIC_RELAXED);
    sp_release(x->tape);
    sp_release(x->storage);
}

sp_tensor *spi_tensor_new(spi_storage *storage, const spi_view *view) {
    sp_tensor *x = spi_object_new(tensor_kind, sizeof *x, destroy_tensor);
    if (!x) return NULL;
    sp_retain(storage);
    x->storage = storage;
    x->view = *view;
    return x;
}

sp_tensor *spi_alias(const sp_tensor *x, const spi_view *view) {
    return sp_error() ? NULL : spi_own(spi_tensor_new(x->storage, view));
}

sp_tensor *spi_detached(const sp_tensor *x) {
    sp_tensor *view = spi_tensor_new(x->storage, &x->view);
    if (view) view->is_number = x->is_number;
    return view;
}

bool spi_is_private(const sp_tensor *x) {
    return x && spi_is_sole_owner(x) && spi_is_sole_owner(x->storage) && spi_view_is_contiguous(&x->view) &&
           x->storage->block->pool;  // a wrapped array has none
}

sp_tensor *sp_empty(sp_shape shape, sp_dtype dtype) {
    int64_t count = sp_error() || !spi_check_dtype_on(sp_current_device(), dtype) ? -1 : spi_checked_numel(shape);
    spi_storage *storage = count < 0 ? NULL : spi_object_new("a storage", sizeof *storage, destroy_storage);
    if (!storage) return NULL;
    sp_tensor *x = NULL;
    storage->serial = spi_next_serial();
    storage->block = spi_block_new(sp_current_device(), (size_t)count * sp_dtype_size(dtype));
    if (storage->block) {
        spi_view view = {.memory = {storage->block->buffer, 0}, .dtype = dtype, .device = sp_current_device()};
        spi_view_set_contiguous(&view, shape);
        x = spi_own(spi_tensor_new(storage, &view));
    }
    sp_release(storage);
    return x;
}

static const spi_view nothing;

static const spi_view *view_or_nothing(const sp_tensor *x) {
    return spi_check_tensor(x, "a tensor") ? &x->view : &nothing;
}

int sp_ndim(const sp_tensor *x) { return view_or_nothing(x)->ndim; }
int64_t sp_numel(const sp_tensor *x) { return view_or_nothing(x) == &nothing ? 0 : spi_view_numel(&x->view); }
sp_shape sp_shape_of(const sp_tensor *x) { return spi_view_shape(view_or_nothing(x)); }
sp_dtype sp_dtype_of(const sp_tensor *x) { return view_or_nothing(x)->dtype; }
sp_device sp_device_of(const sp_tensor *x) { return view_or_nothing(x)->device; }
bool sp_is_contiguous(const sp_tensor *x) { return view_or_nothing(x) != &nothing && spi_view_is_contiguous(&x->view); }

int64_t sp_size(const sp_tensor *x, int axis) {
    axis = spi_axis(axis, sp_ndim(x));
    return axis < 0 ? 0 : view_or_nothing(x)->size[axis];
}

int64_t sp_stride(const sp_tensor *x, int axis) {
    axis = spi_axis(axis, sp_ndim(x));
    return axis < 0 ? 0 : view_or_nothing(x)->stride[axis];
}

bool sp_check_shape(const sp_tensor *x, const char *what, sp_shape shape) {
    if (!spi_present(what, "check_shape: the name") || !spi_present(x, what)) return false;
    bool fits = shape.ndim == x->view.ndim, has_any = false;
    for (int axis = 0; axis < shape.ndim && axis < SP_MAX_AXES; axis++) {
        has_any |= shape.size[axis] == -1;
        fits = fits && (shape.size[axis] == -1 || shape.size[axis] == x->view.size[axis]);
    }
    return fits || sp_fail("%s is %s, but must be %s%s", what, SPI_SHAPE_TEXT(x), spi_shape_text(shape).text,
                           has_any ? ", with any size for -1" : "");
}

bool spi_is_aligned(const sp_tensor *x, int64_t bytes) {
    spi_memory memory = x->view.memory;  // a driver's buffers are aligned, and only a wrapped array may not be
    return (x->storage->block->pool ? memory.offset : (intptr_t)spi_address(memory)) % bytes == 0;
}

spi_memory spi_memory_to_write(sp_tensor *x) {
    if (spi_present(x, "a tensor")) spi_watch_note(spi_current_settings()->step_writes, x->storage);
    if (sp_error()) return spi_memory_at(NULL);
    x->storage->version++;
    return x->view.memory;
}

const void *sp_data(const sp_tensor *x) {
    return spi_present(x, "a tensor") && spi_check_addresses(x->view.device) ? spi_address(x->view.memory) : NULL;
}

void *sp_mutable_data(sp_tensor *x) {
    if (!sp_data(x)) return NULL;
    x->storage->is_exposed = true;
    return spi_address(spi_memory_to_write(x));
}
