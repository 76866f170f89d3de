// Constants, and moving data: in and out of C arrays, between devices and dtypes, and into existing tensors.
#include <math.h>

#include "autograd/ops/channels_last.h"
#include "autograd/ops/operands.h"
#include "spool_modes.h"

// ---- New tensors ----

static sp_tensor *number(const void *value, sp_dtype dtype) {
    spi_settings *settings = spi_current_settings();
    sp_device device = settings->device;
    settings->device = SP_CPU;
    sp_tensor *x = sp_empty(SP_NO_AXES, dtype);
    settings->device = device;
    if (!x || !spi_upload(SP_CPU, x->view.memory, value, spi_bytes_of(x))) return NULL;
    x->is_number = true;
    return x;
}

sp_tensor *sp_number(double value) { return number(&value, SP_F64); }
sp_tensor *sp_integer(int64_t value) { return number(&value, SP_I64); }

sp_tensor *sp_full(sp_shape shape, double value, sp_dtype dtype) {
    sp_op *op = sp_op_begin("full", NULL, (sp_tensors){0});
    if (!op) return NULL;
    double limit = dtype == SP_U8 ? 256 : dtype == SP_I32 ? 0x1p31 : 0x1p63;
    if (spi_is_integer(dtype) && !(value >= (dtype == SP_U8 ? 0 : -limit) && value < limit)) {
        return spi_op_fail(op, "%g does not fit in %s", value, sp_dtype_name(dtype));
    }
    sp_tensor *out = sp_empty(shape, dtype);
    spi_store(out, sp_number(value), false);
    return sp_op_end(op, out);
}

sp_tensor *sp_zeros(sp_shape shape) { return sp_full(shape, 0, spi_current_settings()->dtype); }
sp_tensor *sp_ones(sp_shape shape) { return sp_full(shape, 1, spi_current_settings()->dtype); }

sp_tensor *sp_from_array(const void *array, sp_shape shape, sp_dtype dtype) {
    sp_op *op = sp_op_begin("from_array", NULL, (sp_tensors){0});
    if (!op) return NULL;
    sp_tensor *out = spi_check_outside_step("reading an array") ? sp_empty(shape, dtype) : NULL;
    if (out && sp_numel(out) && spi_present(array, "the array")) {
        spi_note_bytes(array, spi_bytes_of(out));
        spi_upload(out->view.device, out->view.memory, array, spi_bytes_of(out));
    }
    return sp_op_end(op, out);
}

// ---- Reading back ----

bool sp_to_array(sp_tensor *x, void *array, int64_t count, sp_dtype dtype) {
    sp_scope scope = spi_composite_begin("to_array", x);
    if (count != sp_numel(x))
        sp_fail("the array holds %" PRId64 " elements, but the tensor is %s", count, SPI_SHAPE_TEXT(x));
    if (count) spi_present(array, "the array");
    spi_check_outside_step("a read-back");
    if (!sp_error() && spi_check_dtype(dtype) && !spi_holds_dtype(x->view.device, dtype)) {
        x = sp_to_device(x, SP_CPU);
        sp_use_device(SP_CPU);
    }
    x = spi_contiguous_as(x, dtype);
    if (x) spi_download(x->view.device, array, x->view.memory, spi_bytes_of(x));
    sp_scope_close(scope);
    return !sp_error();
}

double sp_item(sp_tensor *x) {
    if (spi_present(x, "item: the tensor") && sp_numel(x) != 1) sp_fail("item: %s is not one value", SPI_SHAPE_TEXT(x));
    double value = NAN;
    return sp_to_array(x, &value, 1, SP_F64) ? value : NAN;
}

// ---- Copies ----

sp_tensor *spi_copy_as(sp_tensor *x, sp_dtype dtype) {
    sp_tensor *copy = dtype == SP_BF16 && !sp_error() ? spi_take_prepared_cast(x) : NULL;
    if (copy) return copy;
    copy = sp_empty(sp_shape_of(x), dtype);
    spi_store(copy, x, false);
    return sp_error() ? NULL : copy;
}

sp_tensor *spi_cast_cached(sp_tensor *x, sp_dtype dtype) {
    if (!spi_present(x, "a tensor")) return NULL;
    if (dtype != SP_BF16 || !spi_keeps_bf16(x)) return sp_cast(x, dtype);
    sp_tensor *kept = spi_kept_bf16(x);
    if (kept) return kept;
    spi_view whole = x->view;
    whole.memory.offset = 0;
    spi_view_set_contiguous(&whole, SP_SHAPE((int64_t)(x->storage->block->bytes / sizeof(float))));
    spi_keep_bf16(x, NULL);  // so that the new copy can have its memory
    spi_keep_bf16(x, spi_copy_as(spi_alias(x, &whole), SP_BF16));
    return spi_kept_bf16(x);
}

static sp_tensor *copy(const char *name, sp_tensor *x, sp_dtype dtype) {
    sp_op *op = spi_differentiable_op_begin(name, spi_pass_gradient, SP_TENSORS(x));
    return op ? sp_op_end(op, spi_copy_as(x, dtype)) : NULL;
}

sp_tensor *sp_clone(sp_tensor *x) { return copy("clone", x, x ? sp_dtype_of(x) : SP_F32); }

sp_tensor *sp_cast(sp_tensor *x, sp_dtype dtype) {
    if (x && sp_dtype_of(x) == dtype && !sp_error()) return spi_share(x);
    return x && !sp_error() && spi_is_image(x) ? spi_channels_last_as(x, dtype) : copy("cast", x, dtype);
}

sp_tensor *sp_autocast(sp_tensor *x) {
    if (!spi_present(x, "autocast: the input")) return NULL;
    sp_dtype dtype = spi_product_dtype(SP_TENSORS(x));
    if (dtype == x->view.dtype || !spi_keeps_bf16(x)) return sp_cast(x, dtype);
    sp_op *op = spi_differentiable_op_begin("cast", spi_pass_gradient, SP_TENSORS(x));
    return op ? sp_op_end(op, spi_cast_cached(x, dtype)) : NULL;
}

sp_tensor *sp_contiguous(sp_tensor *x) { return x && sp_is_contiguous(x) && !sp_error() ? spi_share(x) : sp_clone(x); }

sp_tensor *sp_to_device(sp_tensor *x, sp_device device) {
    if (x && sp_device_of(x) == device && !sp_error()) return spi_share(x);
    sp_op *op = spi_differentiable_op_begin("to_device", spi_pass_gradient, SP_TENSORS(x));
    if (!op) return NULL;
    spi_check_outside_step("a copy between devices");
    x = spi_contiguous_as(x, x->view.dtype);
    sp_use_device(device);
    sp_tensor *out = sp_empty(sp_shape_of(x), sp_dtype_of(x));
    if (out && device == SP_CPU) spi_download(x->view.device, spi_host_data(out), x->view.memory, spi_bytes_of(x));
    if (out && device != SP_CPU) x = sp_to_device(x, SP_CPU);  // one end of a transfer is the host
    if (out && device != SP_CPU) spi_upload(device, out->view.memory, spi_host_data(x), spi_bytes_of(out));
    return sp_op_end(op, out);
}

const char *spi_write_obstacle(const sp_tensor *x) {
    if (x->is_number) return "the destination is a plain number";
    if (spi_view_overlaps_itself(&x->view)) return "the destination overlaps itself, as an expanded tensor does";
    if ((x->tape && !spi_leaf_of(x)) || __atomic_load_n(&x->storage->computed_tensors, __ATOMIC_RELAXED)) {
        return "the destination is or views a recorded result; to write to part of a leaf, detach it first";
    }
    return NULL;
}

bool sp_copy_into(sp_tensor *destination, sp_tensor *source) {
    sp_op *op = sp_op_begin("copy_into", NULL, SP_TENSORS(destination));
    if (!op) return false;
    const char *obstacle = spi_write_obstacle(destination);
    if (obstacle) return spi_op_fail(op, "%s", obstacle);
    if (spi_present(source, "the source")) {
        if (!source->is_number && !spi_holds_dtype(destination->view.device, source->view.dtype))
            source = sp_cast(source, destination->view.dtype);
        if (source && !source->is_number) source = sp_to_device(source, destination->view.device);
        if (source && !source->is_number) sp_op_add_input(op, source);
        if (source && source->storage == destination->storage) source = sp_clone(source);  // the two may overlap
        spi_store(destination, source, false);
    }
    return spi_op_close(op);
}

bool sp_swap_state(sp_tensor **slot, sp_tensor *next) {
    if (!spi_present(slot, "swap_state: the slot") || !spi_present(next, "swap_state: the tensor")) return false;
    sp_tensor *detached = sp_invalidate_steps("swapping state") ? spi_detached(next) : NULL;
    if (!detached) return false;
    sp_release(*slot);
    *slot = detached;
    return true;
}
