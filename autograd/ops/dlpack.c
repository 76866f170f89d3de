// DLPack import and export, in its two forms: with a version and flags, and the older one without.
#include "spool_dlpack.h"

#include <stdlib.h>

#include "autograd/ops/operands.h"
#include "tensor/device.h"

#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#endif

#if DLPACK_MAJOR_VERSION == 1

static const uint8_t type_codes[SPI_DTYPES] = {
    [SP_F32] = kDLFloat, [SP_F64] = kDLFloat, [SP_BF16] = kDLBfloat, [SP_I32] = kDLInt,
    [SP_I64] = kDLInt,   [SP_BOOL] = kDLBool, [SP_F16] = kDLFloat,   [SP_U8] = kDLUInt};

static int position_of(sp_device device) {
    return spi_driver_of(device)->position ? spi_driver_of(device)->position() : 0;
}

// ---- Import ----

static bool read_dtype(DLDataType type, sp_dtype *dtype) {
    for (*dtype = 0; (int)*dtype < SPI_DTYPES; ++*dtype) {
        if (type.lanes == 1 && type.code == type_codes[*dtype] && type.bits == 8 * sp_dtype_size(*dtype)) return true;
    }
    return sp_fail("spool has no dtype of DLPack's code %d with %d bits and %d lanes", type.code, type.bits,
                   type.lanes);
}

static bool read_device(DLDevice place, sp_device *device) {
    *device = place.device_type == kDLCUDA || place.device_type == kDLCUDAManaged ? SP_CUDA : SP_CPU;
    if (*device == SP_CPU && place.device_type != kDLCPU && place.device_type != kDLCUDAHost)
        return sp_fail("DLPack's device type %d is neither the CPU nor CUDA", (int)place.device_type);
    if (!spi_check_device(*device)) return false;
    return place.device_type != kDLCUDA || place.device_id == position_of(SP_CUDA) ||
           sp_fail("the tensor is on a second GPU, cuda:%d; a process uses one, and this one's is cuda:%d",
                   place.device_id, position_of(SP_CUDA));
}

static sp_tensor *import(const DLTensor *from, bool read_only, void (*release)(void *), void *managed) {
    sp_dtype dtype;
    sp_device device;
    if (!read_dtype(from->dtype, &dtype) || !read_device(from->device, &device)) return NULL;
    sp_shape shape = sp_make_shape(from->ndim, from->shape);
    int64_t count = sp_error() ? -1 : spi_checked_numel(shape), strides[SP_MAX_AXES];
    if (count < 0 || (count && !spi_present(from->data, "the data"))) return NULL;

    // An axis that runs backwards is wrapped from its other end, and then flipped.
    uintptr_t lowest = (uintptr_t)from->data + from->byte_offset;
    bool backwards[SP_MAX_AXES] = {false}, copies = read_only;
    for (int axis = 0; from->strides && axis < shape.ndim; axis++) {
        strides[axis] = llabs(spi_max(from->strides[axis], -INT64_MAX));
        copies |= backwards[axis] = count && shape.size[axis] > 1 && from->strides[axis] < 0;
        if (backwards[axis]) lowest -= (uintptr_t)strides[axis] * (shape.size[axis] - 1) * sp_dtype_size(dtype);
    }
    sp_tensor *wrapped = spi_wrap(count ? (void *)lowest : NULL, shape, from->strides ? strides : NULL, dtype, device);
    sp_tensor *x = wrapped;
    for (int axis = 0; axis < shape.ndim; axis++) {
        if (backwards[axis]) x = sp_flip(x, axis);
    }
    if (copies && x == wrapped) x = sp_clone(x);
    sp_keep(x);  // the last step that can fail
    if (!sp_error()) spi_release_with(wrapped, release, managed);
    return sp_error() ? NULL : x;
}

static void delete_plain(void *context) {
    DLManagedTensor *managed = context;
    if (managed->deleter) managed->deleter(managed);
}

static void delete_versioned(void *context) {
    DLManagedTensorVersioned *managed = context;
    if (managed->deleter) managed->deleter(managed);
}

sp_tensor *sp_from_dlpack(DLManagedTensor *managed) {
    sp_scope scope = sp_scope_open_named("from_dlpack");
    sp_tensor *x =
        spi_present(managed, "the tensor") ? import(&managed->dl_tensor, false, delete_plain, managed) : NULL;
    sp_scope_close(scope);
    return x;
}

sp_tensor *sp_from_dlpack_versioned(DLManagedTensorVersioned *managed) {
    sp_scope scope = sp_scope_open_named("from_dlpack");
    if (spi_present(managed, "the tensor") && managed->version.major != DLPACK_MAJOR_VERSION)
        sp_fail("the tensor is of DLPack %u, and spool reads %d", managed->version.major, DLPACK_MAJOR_VERSION);
    sp_tensor *x = sp_error() ? NULL
                              : import(&managed->dl_tensor, managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY,
                                       delete_versioned, managed);
    sp_scope_close(scope);
    return x;
}

// ---- Export ----

// Only one of the forms is handed out.
typedef struct {
    DLManagedTensor plain;
    DLManagedTensorVersioned versioned;
    sp_tensor *tensor;  // retained; it holds the shape and the strides too
} exported;

static void free_export(exported *self) {
    sp_release(self->tensor);
    free(self);
}

static void free_plain(DLManagedTensor *managed) { free_export(managed->manager_ctx); }
static void free_versioned(DLManagedTensorVersioned *managed) { free_export(managed->manager_ctx); }

static exported *make_export(sp_tensor *x) {
    if (!spi_present(x, "the tensor") || !spi_check_outside_step("sharing a tensor") || !sp_data(x)) return NULL;
    const sp_device device = sp_device_of(x);
    if (device != SP_CPU && !spi_programs_stream(device) && !sp_synchronize()) return NULL;
    exported *self = spi_calloc(1, sizeof *self);
    if (self) self->tensor = spi_detached(x);
    if (!self || !self->tensor) {
        free(self);
        return NULL;
    }
    x->storage->is_exposed = true;
    spi_view *view = &self->tensor->view;
    DLTensor tensor = {.data = sp_numel(x) ? spi_address(view->memory) : NULL,
                       .device = {device == SP_CPU ? kDLCPU : kDLCUDA, position_of(device)},
                       .ndim = view->ndim,
                       .dtype = {type_codes[view->dtype], 8 * sp_dtype_size(view->dtype), 1},
                       .shape = view->size,
                       .strides = view->stride};
    self->plain = (DLManagedTensor){tensor, self, free_plain};
    self->versioned =
        (DLManagedTensorVersioned){{DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION}, self, free_versioned, 0, tensor};
    return self;
}

static exported *export_of(sp_tensor *x) {
    sp_scope scope = sp_scope_open_named("to_dlpack");
    exported *self = make_export(x);
    sp_scope_close(scope);
    return self;
}

DLManagedTensor *sp_to_dlpack(sp_tensor *x) {
    exported *self = export_of(x);
    return self ? &self->plain : NULL;
}

DLManagedTensorVersioned *sp_to_dlpack_versioned(sp_tensor *x) {
    exported *self = export_of(x);
    return self ? &self->versioned : NULL;
}

#else

static void *refuse(const void *argument) {
    (void)argument;
    return sp_fail("spool was built without dlpack.h 1.0 or later; install it, and make with DLPACK_HOME=DIR");
}

sp_tensor *sp_from_dlpack(DLManagedTensor *managed) { return refuse(managed); }
sp_tensor *sp_from_dlpack_versioned(DLManagedTensorVersioned *managed) { return refuse(managed); }
DLManagedTensor *sp_to_dlpack(sp_tensor *x) { return refuse(x); }
DLManagedTensorVersioned *sp_to_dlpack_versioned(sp_tensor *x) { return refuse(x); }

#endif
