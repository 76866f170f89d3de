#include "python/binding/call.h"

#include <math.h>
#include <omp.h>

#include "tensor/tensor.h"

static PyObject *make_capsule, *address_of, *new_result, *byte_dtype;  // see native.py

PyObject *connect_to_torch(PyObject *module, PyObject *parts) {
    (void)module;
    if (!PyArg_ParseTuple(parts, "OOOO", &make_capsule, &address_of, &new_result, &byte_dtype)) return NULL;
    Py_INCREF(parts);  // for good
    return Py_NewRef(Py_None);
}

// ---- Arguments ----

int read_tensor(PyObject *object, sp_tensor **x) {
    *x = NULL;
    if (object == Py_None) return 1;
    PyObject *capsule = PyObject_CallFunctionObjArgs(make_capsule, object, NULL);
    DLManagedTensor *managed = capsule ? PyCapsule_GetPointer(capsule, "dltensor") : NULL;
    if (managed && (*x = sp_from_dlpack(managed))) PyCapsule_SetName(capsule, "used_dltensor");
    Py_XDECREF(capsule);
    return managed != NULL;
}

int read_scale(PyObject *object, double *scale) {
    *scale = object == Py_None ? NAN : PyFloat_AsDouble(object);
    return !PyErr_Occurred();
}

// ---- Memory ----

static void keep_exception(call *self) {
    if (!self->exception[0]) PyErr_Fetch(&self->exception[0], &self->exception[1], &self->exception[2]);
    PyErr_Clear();
}

static void *allocate(size_t bytes, void *context) {
    call *self = context;
    if (self->paused) PyEval_RestoreThread(self->paused);
    const Py_ssize_t size = (Py_ssize_t)((bytes + 7) / 8 * 8);  // which any dtype can view
    PyObject *storage = PyObject_CallFunction(self->empty_strided, "(n)(i)O", size, 1, byte_dtype);
    PyObject *address = storage ? PyObject_CallFunctionObjArgs(address_of, storage, NULL) : NULL;
    void *memory = address && PyDict_SetItem(self->storages, address, storage) == 0 ? PyLong_AsVoidPtr(address) : NULL;
    if (!memory) keep_exception(self);
    Py_XDECREF(address);
    Py_XDECREF(storage);
    if (self->paused) PyEval_SaveThread();
    return memory;
}

// Gives the caller the storage at this address; NULL if there is none, or a result has it.
static PyObject *take_storage(call *self, const void *memory) {
    PyObject *address = PyLong_FromVoidPtr((void *)memory);
    PyObject *storage = address ? Py_XNewRef(PyDict_GetItem(self->storages, address)) : NULL;
    if (storage) PyDict_DelItem(self->storages, address);
    Py_XDECREF(address);
    return storage;
}

static void release(void *memory, size_t bytes, void *context) {
    (void)bytes;
    call *self = context;
    if (self->paused) PyEval_RestoreThread(self->paused);
    Py_XDECREF(take_storage(self, memory));
    if (self->paused) PyEval_SaveThread();
}

// ---- Results ----

static PyObject *tuple_of(const int64_t *values, int count) {
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) PyTuple_SetItem(tuple, i, PyLong_FromLongLong(values[i]));
    return tuple;
}

// Kernels lay their results out in this way, so copies are rare.
static sp_tensor *laid_out(sp_tensor *x, const sp_tensor *like, bool must_copy) {
    const bool swaps = like && sp_ndim(like) == 4 && sp_stride(like, 1) < sp_stride(like, 2);
    if (swaps) x = sp_transpose(x, 1, 2);
    if (x && (must_copy || !sp_is_contiguous(x) || spi_bytes_of(x) != x->storage->block->bytes)) x = sp_clone(x);
    return swaps ? sp_transpose(x, 1, 2) : x;
}

static PyObject *to_python(call *self, sp_tensor *result, const sp_tensor *like) {
    if (!result) return Py_NewRef(Py_None);
    for (int must_copy = 0; must_copy < 2; must_copy++) {
        const sp_tensor *x = laid_out(result, like, must_copy);
        PyObject *storage = x ? take_storage(self, sp_data(x)) : NULL;
        if (!storage) continue;
        const spi_view *view = &x->view;
        return PyObject_CallFunction(new_result, "NiNN", storage, (int)view->dtype, tuple_of(view->size, view->ndim),
                                     tuple_of(view->stride, view->ndim));
    }
    return NULL;
}

// ---- The call ----

bool call_begin(call *self, PyObject *context) {
    int on_gpu, deterministic, threads;
    unsigned long long stream;
    *self = (call){0};
    if (!PyArg_ParseTuple(context, "OpKpi", &self->empty_strided, &on_gpu, &stream, &deterministic, &threads) ||
        !(self->storages = PyDict_New()))
        return false;
    self->scope = sp_scope_open();
    sp_use_device(on_gpu ? SP_CUDA : SP_CPU);
    if (on_gpu) sp_use_stream((void *)(uintptr_t)stream);
    if (!on_gpu) omp_set_num_threads(threads);
    sp_use_allocator(sp_current_device(), (sp_allocator){allocate, release, self});
    sp_use_deterministic(deterministic);
    return true;
}

void call_release_gil(call *self) { self->paused = PyEval_SaveThread(); }

PyObject *call_end(call *self, int count, sp_tensor **results, sp_tensor *const *like) {
    if (self->paused) PyEval_RestoreThread(self->paused);
    self->paused = NULL;
    sp_use_grad(false);
    PyObject *tuple = sp_error() || PyErr_Occurred() ? NULL : PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        PyObject *tensor = to_python(self, results[i], like[i]);
        if (tensor) PyTuple_SetItem(tuple, i, tensor);
        if (!tensor) Py_CLEAR(tuple);
    }
    keep_exception(self);
    sp_scope_close(self->scope);
    Py_DECREF(self->storages);

    // PyTorch's own exception says more than ours, and programs catch its OutOfMemoryError.
    if (self->exception[0]) {
        PyErr_Restore(self->exception[0], self->exception[1], self->exception[2]);
    } else if (!tuple) {
        PyErr_SetString(PyExc_RuntimeError, sp_error() ? sp_error() : "a result is on another device than the call");
    }
    sp_clear_error();
    if (PyErr_Occurred()) Py_CLEAR(tuple);
    return tuple;
}
